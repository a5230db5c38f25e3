"""Lanczos' three-term recurrence, which holds three vectors whatever the number of steps.

Nothing keeps its vectors orthogonal. So once an eigenvalue has converged, copies of it appear among
the Ritz values; but none lies outside the spectrum (Paige, 1980).
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes.linalg import vectors
from jaxopt_notes.linalg.lanczos import ROUNDING, Polynomial, resolution
from jaxopt_notes.linalg.vectors import Operator, Vector

_STEPS_PER_LOOK = 1 / 16  # of those so far, since a look takes their number squared


class Recurrence(NamedTuple):
    """A·previous = (the β before)·(the vector before) + α·previous + β·current."""

    previous: Vector
    current: Vector  # zeros after a breakdown
    alpha: jax.Array
    beta: jax.Array
    scale: jax.Array  # a lower bound of ‖A‖
    asymmetry: jax.Array  # the largest departure from symmetry seen

    @classmethod
    def at(cls, unit: Vector, dtype: Any) -> "Recurrence":
        return cls(vectors.times(0.0, unit), unit, *jnp.zeros(4, dtype))


def step(
    matrix: Operator, last: Recurrence, locked: Sequence[Vector] = (), roundings: float = ROUNDING
) -> Recurrence:
    """It stays clear of the ``locked`` orthonormal vectors. A β of that many roundings ends it."""
    image = matrix.product(last.current)
    overlap = vectors.dot(image, last.previous)
    image = vectors.add(image, -last.beta, last.previous)
    alpha = vectors.dot(image, last.current)
    image = vectors.without(vectors.add(image, -alpha, last.current), locked)
    factor, *numbers = _judged(
        last._replace(previous=None, current=None),
        alpha,
        vectors.norm(image),
        overlap,
        float(roundings),
    )
    return Recurrence(last.current, vectors.scale(image, factor), *numbers)


@compiled
def _judged(last: Recurrence, alpha: Any, beta: Any, overlap: Any, roundings: float) -> Any:
    """The factor that normalizes the next vector, and the numbers of the recurrence."""
    scale = jnp.maximum(last.scale, jnp.maximum(abs(alpha), beta))
    beta = jnp.where(
        beta <= jnp.maximum(roundings * resolution(scale), resolution(0 * scale)), 0, beta
    )
    factor = jnp.where(beta == 0, 0, 1 / trees.nonzero(beta))
    return factor, alpha, beta, scale, jnp.maximum(last.asymmetry, abs(overlap - last.beta))


class Ritz(NamedTuple):
    """What some steps have shown, in float64 on the host. All is NaN if a product was."""

    values: np.ndarray  # ascending
    coordinates: np.ndarray  # of the Ritz vectors in the Lanczos vectors, one to a row
    residuals: np.ndarray
    scale: float
    asymmetry: float
    polynomial: Polynomial
    has_ended: bool

    @property
    def steps(self) -> int:
        return len(self.values)


class Passes:
    """One start, from which the recurrence runs for the Ritz values, and again for the vectors."""

    def __init__(self, matrix: Operator, index: int, locked: list[Vector]) -> None:
        self._matrix, self._index, self._locked = matrix, index, locked

    def _begin(self) -> Recurrence:
        start = self._matrix.random(self._index)
        for _ in range(2):  # the second time removes the rounding errors of the first
            start = vectors.normalized(vectors.without(start, self._locked))
        return Recurrence.at(start, self._matrix.dtype)

    def _step(self, last: Recurrence) -> Recurrence:
        """Even a β of rounding size may hold an eigenvector that the start barely sees.

        After so small a β, the last two vectors have to be removed a second time.
        """
        return step(self._matrix, last, [*self._locked, last.previous, last.current], roundings=0)

    def looks(self, max_steps: int) -> Iterator[Ritz]:
        """The last is after ``max_steps``, or at a breakdown."""
        now, seen, due = self._begin(), [], 1.0
        for steps in range(1, max_steps + 1):
            now = self._step(now)
            seen.append((float(now.alpha), float(now.beta)))
            has_ended = not (seen[-1][1] > 0 and np.isfinite(seen[-1]).all())
            if has_ended or steps >= min(due, max_steps):
                due = steps * (1 + _STEPS_PER_LOOK)
                yield self._ritz(np.array(seen), float(now.asymmetry), has_ended, max_steps)
            if has_ended:
                return

    def _ritz(self, seen: np.ndarray, asymmetry: float, has_ended: bool, room: int) -> Ritz:
        from scipy.linalg import eigh_tridiagonal  # here, to keep importing the package quick

        (alphas, betas), dtype = seen.T, self._matrix.dtype
        values, columns = np.full(len(seen), np.nan), np.eye(len(seen))
        if np.isfinite(seen).all():
            unit = abs(seen).max() or 1
            values, columns = eigh_tridiagonal(alphas / unit, betas[:-1] / unit)
            values = values * unit
        scale, info = max(abs(values).max(), betas.max()), np.finfo(dtype)
        roots = np.pad(values, (0, 2 ** room.bit_length() - len(values)), constant_values=np.nan)
        log_betas = np.log(np.maximum(betas, max(info.eps * scale, info.tiny))).sum()
        log_betas = np.float64(-info.max) if has_ended else log_betas  # nothing at all is left
        polynomial = Polynomial(roots.astype(dtype), log_betas.astype(dtype), self._matrix.size)
        residuals = abs(betas[-1] * columns[-1])
        return Ritz(values, columns.T, residuals, scale, asymmetry, polynomial, has_ended)

    def vectors(self, coordinates: list[np.ndarray]) -> list[Vector]:
        """Combinations of the first Lanczos vectors. They take a product less than the longest."""
        now = self._begin()
        sums = [vectors.times(float(row[0]), now.current) for row in coordinates]
        for index in range(1, max(map(len, coordinates))):
            now = self._step(now)
            for i, row in enumerate(coordinates):
                if index < len(row):
                    sums[i] = vectors.add(sums[i], float(row[index]), now.current)
        return [*map(vectors.normalized, sums)]
