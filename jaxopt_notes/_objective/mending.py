"""Derivatives that are NaN where the function is smooth, as that of (x/b)ⁿ for a datum x = 0."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import jaxprs, trees
from jaxopt_notes._objective.derivatives import Function, jacobian_of, linearized

Inset = Callable[[jax.Array, Any], jax.Array]

# Operations with an infinite slope at the edge of their domain, which a factor of 0 makes NaN.
_SINGULAR = {"pow", "sqrt", "rsqrt", "cbrt", "log", "asin", "acos", "acosh", "atan2"}


def may_need_mending(fn: Function, x: jax.Array) -> bool:
    return bool(_SINGULAR & jaxprs.primitives(jax.make_jaxpr(fn)(x)))


def mended(fn: Function, inset: Inset = lambda x, _: x, orders: int = 2) -> Function:
    """``fn``, with central differences for those of its derivatives that are not finite.

    That holds for the first ``orders`` derivatives. ``inset`` is as for ``second_order``.
    """
    if not orders:
        return fn

    @jax.jit
    def derivatives(x: jax.Array) -> jax.Array:
        """One row for each variable. The loop stands for a cond, which vmap would always run."""
        is_scalar = not jax.eval_shape(fn, x).shape
        exact = jax.grad(fn)(x) if is_scalar else jnp.moveaxis(jacobian_of(fn, x)[1], 1, 0)
        return jax.lax.while_loop(
            lambda carry: carry[1],
            lambda _: (_by_variable(fn, inset, x), jnp.array(False)),
            (exact, ~jnp.isfinite(exact).all()),
        )[0]

    def rule(primals: tuple[Any], tangents: tuple[Any]) -> tuple[jax.Array, jax.Array]:
        rows = mended(derivatives, inset, orders - 1)(*primals)
        return wrapped(*primals), jnp.tensordot(tangents[0], rows, 1)

    wrapped = jax.custom_jvp(lambda x: fn(x))
    wrapped.defjvp(rule)
    return wrapped


def _by_variable(fn: Function, inset: Inset, x: jax.Array) -> jax.Array:
    """Forward mode, which a NaN in a branch that is not taken leaves alone; or else differences."""
    steps = float(jnp.finfo(x.dtype).eps) ** (1 / 3) * trees.nonzero(abs(x))
    push = linearized(fn, x)[1]

    def along(unit: jax.Array) -> jax.Array:
        ends = jnp.stack([inset(x + sign * steps * unit, 0 * x) for sign in (1, -1)])
        ahead, behind = jax.lax.map(fn, ends)
        exact = push(unit)
        difference = (ahead - behind) / trees.nonzero((ends[0] - ends[1]) @ unit)
        return jnp.where(jnp.isfinite(exact), exact, difference)

    return jax.lax.map(along, jnp.eye(x.size, dtype=x.dtype))
