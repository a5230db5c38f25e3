"""Linear conjugate gradients, with an optional trust region (Steihaug, 1983)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import Status
from jaxopt_notes.linalg.lanczos import Product


class Solution(NamedTuple):
    x: jax.Array
    residual: jax.Array  # b − A·x, by the recurrence
    direction: jax.Array  # the last one searched
    curvature: jax.Array  # along it
    bend: jax.Array  # xᵀ·A·x
    scale: jax.Array  # an estimate of ‖A‖
    steps: jax.Array
    code: jax.Array  # a Status


def solve(
    product: Product,
    b: jax.Array,
    tolerance: Any,
    max_steps: Any,
    precondition: Product | None = None,
    radius: Any = None,
    unsigned: Any = False,
) -> Solution:
    """Minimize xᵀAx/2 − bᵀx until the residual is below ``tolerance``·‖b‖.

    It stops at a direction without positive curvature. Given a ``radius``, it follows that
    direction, or any step that would leave the ball, to the boundary. If ``unsigned``, it goes on
    and counts negative curvature as positive in x, which then leads downhill.
    """
    factor = trees.reciprocal_scale(abs(b).max())
    b = trees.rescaled(b, factor)
    goal = tolerance**2 * (b @ b)

    def step(carry: tuple[Solution, jax.Array]) -> tuple[Solution, jax.Array]:
        (x, r, p, _, total, scale, steps, _), previous = carry
        z = r if precondition is None else precondition(r)
        rz = r @ z
        p = z + (rz / previous) * p
        image = product(p)
        bend, pp = p @ image, p @ p
        scale = jnp.maximum(scale, abs(image).max() / abs(p).max())
        convex = ((bend > 0) | (unsigned & (bend < 0))) & (rz > 0)
        length, halt = jnp.where(convex, rz / bend, 0), ~convex
        if radius is not None:
            xp, room = x @ p, (radius * factor) ** 2 - x @ x
            to_boundary = room / (xp + jnp.sqrt(xp * xp + pp * room))
            halt |= length >= to_boundary
            length = jnp.where(halt, to_boundary, length)
        x, r, total = x + abs(length) * p, r - length * image, total + length * length * bend
        code = jnp.select(
            [~jnp.isfinite(bend), ~convex, halt | (r @ r <= goal)],
            [Status.NON_FINITE, Status.NEGATIVE_CURVATURE, Status.SUCCESS],
            Status.OUT_OF_STEPS,
        )
        return Solution(x, r, p, bend / pp, total, scale, steps + 1, code.astype(jnp.int32)), rz

    def unfinished(carry: tuple[Solution, jax.Array]) -> jax.Array:
        return (carry[0].code == Status.OUT_OF_STEPS) & (carry[0].steps < max_steps)

    zeros, one = jnp.zeros_like(b), jnp.ones((), b.dtype)
    code = jnp.where(b.any(), Status.OUT_OF_STEPS, Status.SUCCESS).astype(jnp.int32)
    start = Solution(zeros, b, zeros, one, 0 * one, 0 * one, jnp.int32(0), code)
    end, _ = jax.lax.while_loop(unfinished, step, (start, one))
    x, residual, bend = end.x / factor, end.residual / factor, end.bend / factor / factor
    return end._replace(x=x, residual=residual, bend=bend)
