"""Derivatives that are NaN where the function is smooth, as that of (x/b)ⁿ for a datum x = 0."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._objective.derivatives import Function, linearized


def mended(fn: Function, inset: Callable[[jax.Array, Any], jax.Array] = lambda x, _: x) -> Function:
    """``fn``, with central differences for those of its derivatives that are not finite.

    ``inset`` is as for ``second_order``.
    """

    def derivatives(x: jax.Array) -> jax.Array:
        steps = float(jnp.finfo(x.dtype).eps) ** (1 / 3) * trees.nonzero(abs(x))
        push = linearized(fn, x)[1]

        def along(unit: jax.Array) -> jax.Array:
            ends = jnp.stack([inset(x + sign * steps * unit, 0 * x) for sign in (1, -1)])
            ahead, behind = jax.lax.map(fn, ends)
            exact = push(unit)
            difference = (ahead - behind) / trees.nonzero((ends[0] - ends[1]) @ unit)
            return jnp.where(jnp.isfinite(exact), exact, difference)

        return jax.lax.map(along, jnp.eye(x.size, dtype=x.dtype))

    def rule(primals: tuple[Any], tangents: tuple[Any]) -> tuple[jax.Array, jax.Array]:
        rows = mended(derivatives, inset)(*primals)
        return wrapped(*primals), jnp.tensordot(tangents[0], rows, 1)

    wrapped = jax.custom_jvp(lambda x: fn(x))
    wrapped.defjvp(rule)
    return wrapped
