"""Symmetric systems that may be indefinite, by MINRES (Paige and Saunders, 1975)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes.linalg import recurrence, vectors
from jaxopt_notes.linalg.recurrence import Recurrence
from jaxopt_notes.linalg.vectors import Operator, Vector


class _Rotations(NamedTuple):
    """The QR factorization of the tridiagonal matrix, as far as its next column needs it."""

    cos: jax.Array
    sin: jax.Array
    above: jax.Array  # the next column's entry above the diagonal, rotated once
    two_above: jax.Array
    residual: jax.Array


class Solution(NamedTuple):
    x: Vector
    steps: jax.Array
    scale: jax.Array  # a lower bound of ‖A‖


def solve(matrix: Operator, b: Vector, shift: Any, tolerance: Any, max_steps: int) -> Solution:
    """(A + shift)·x = b, until the recurrence puts the residual below ``tolerance``·‖b‖."""
    length, zero = vectors.norm(b), jnp.zeros((), matrix.dtype)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        lanczos, rotations, x, older, old, steps = carry
        lanczos = recurrence.step(matrix, lanczos)
        rotations, factors = _rotated(rotations, lanczos.alpha + shift, lanczos.beta)
        direction = vectors.add(vectors.scale(older, factors[0]), factors[1], old)
        direction = vectors.add(direction, factors[2], lanczos.previous)
        return lanczos, rotations, vectors.add(x, factors[3], direction), old, direction, steps + 1

    def goes_on(carry: tuple[Any, ...]) -> jax.Array:
        return (carry[1].residual > tolerance * length) & (carry[-1] < max_steps)

    def start() -> tuple[Any, ...]:
        lanczos = Recurrence.at(vectors.times(1 / trees.nonzero(length), b), matrix.dtype)
        zeros = (vectors.times(0.0, b) for _ in range(3))
        return lanczos, _Rotations(zero - 1, zero, zero, zero, length), *zeros, jnp.int32(0)

    lanczos, _, x, _, _, steps = matrix.loop(goes_on, step, start)
    return Solution(x, steps, lanczos.scale + abs(shift))


@compiled
def _rotated(last: _Rotations, alpha: jax.Array, beta: jax.Array) -> tuple[_Rotations, Any]:
    """Also the new direction's parts of the last two and of the Lanczos vector, and its length."""
    above = last.cos * last.above + last.sin * alpha
    diagonal = last.sin * last.above - last.cos * alpha
    pivot = jnp.hypot(diagonal, beta)
    inverse = jnp.where(pivot == 0, 0, 1 / trees.nonzero(pivot))
    cos, sin = diagonal * inverse, beta * inverse
    factors = -last.two_above * inverse, -above * inverse, inverse, cos * last.residual
    return _Rotations(cos, sin, -last.cos * beta, last.sin * beta, sin * last.residual), factors
