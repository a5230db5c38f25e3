"""A matrix–vector product as if computed in twice the precision (Ogita, Rump and Oishi, 2005)."""

import jax
import jax.numpy as jnp

_Pair = tuple[jax.Array, jax.Array]


def _halves(x: jax.Array) -> _Pair:
    """Two numbers with half the digits each, so that products of them are exact."""
    info = jnp.finfo(x.dtype)
    high = jax.lax.reduce_precision(x, info.nexp, (info.nmant - 1) // 2)
    return high, x - high


def _add(a: _Pair, b: _Pair) -> _Pair:
    """Add two sums, each with the rounding errors that it has gathered."""
    total = a[0] + b[0]
    from_b = total - a[0]
    return total, (a[0] - (total - from_b)) + (b[0] - from_b) + (a[1] + b[1])


def product(matrix: jax.Array, vector: jax.Array, *offsets: jax.Array) -> jax.Array:
    """matrix·vector plus the offsets, rounded only once."""
    (a, small_a), (v, small_v) = _halves(matrix), _halves(vector)
    zero = jnp.zeros((), matrix.dtype)
    terms = _add(_add((a * v, small_a * small_v), (a * small_v, zero)), (small_a * v, zero))
    total = jax.lax.reduce(terms, (zero, zero), _add, [1])
    for offset in offsets:
        total = _add(total, (offset, zero))
    return total[0] + total[1]
