"""Extreme eigenpairs with no stored basis: three vectors, and two more for each pair.

Each start sees an eigenspace as one direction. So its converged pairs are locked and the search
starts anew beside them, until it shows that nothing there beats the k-th. It runs in Python.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core.compilation import compiled
from jaxopt_notes.linalg import vectors
from jaxopt_notes.linalg.eigen import MARGIN, MISS_PROBABILITY, SIGNS, Accuracy, Pairs, Which
from jaxopt_notes.linalg.lanczos import Polynomial
from jaxopt_notes.linalg.recurrence import Passes, Ritz
from jaxopt_notes.linalg.vectors import Operator, Vector

# A copy that is still on its way to an eigenvalue has next to no share in the start (Cullum and
# Willoughby, 1985). This is of the usual share; a true value below it needs a new start.
_LEAST_SHARE = 1e-4

_miss_probability = compiled(Polynomial.miss_probability)


class _Found(NamedTuple):
    """A Ritz pair as it was when it converged, before any copy of it could appear."""

    value: float
    residual: float
    coordinates: np.ndarray


class _Search(NamedTuple):
    k: int
    which: Which
    accuracy: Accuracy

    def scores(self, values: np.ndarray | list[float]) -> np.ndarray:
        return np.max([sign * np.asarray(values, float) for sign in SIGNS[self.which]], 0)

    def best(self, values: np.ndarray | list[float]) -> list[int]:
        return np.argsort(-self.scores(values), kind="stable")[: self.k].tolist()

    def bar(self, values: list[float], scale: float, margin: float = MARGIN) -> float:
        """What a score must exceed to be better than the k-th best, by that many tolerances."""
        if len(values) < self.k:
            return -np.inf
        score = np.sort(self.scores(values))[-self.k]
        return score + margin * self.accuracy.needed(score, scale)


def eigenpairs(
    matrix: Operator, k: int, which: Which, accuracy: Accuracy, max_products: int
) -> Pairs:
    """Its ``vectors`` are a list."""
    units: list[Vector] = []
    values: list[float] = []
    search, products, scale = _Search(k, which, accuracy), 0, 0.0
    for index in itertools.count():
        passes = Passes(matrix, index, units)
        left = (max_products - products) // 2 - k
        ritz, found, complete = _first_pass(
            passes, search, values, scale, max(left, 1), matrix.size
        )
        products, scale = products + ritz.steps, max(ritz.scale, scale)
        if not np.isfinite(scale):
            units, values = [vectors.times(np.nan, matrix.random(0))] * k, [np.nan] * k
            break
        kept = search.best(values + [x.value for x in found])
        if new := [found[i - len(values)] for i in kept if i >= len(values)]:
            fresh = passes.vectors([x.coordinates for x in new])
            units = [units[i] for i in kept if i < len(values)] + fresh
            del passes, fresh
            values = _rayleigh_ritz(matrix, units) if len(units) > 1 else [new[0].value]
            products += max(len(x.coordinates) for x in new) - 1 + len(units) * (len(units) > 1)
        complete |= len(units) == matrix.size
        if len(units) == k and (complete or ritz.steps >= left):
            break
    measured = np.array([_value_and_residual(matrix, unit) for unit in units])
    order = search.best(measured[:, 0])
    numbers, residuals = jnp.asarray(measured[order].T, matrix.dtype)
    whole = jnp.asarray(scale, matrix.dtype), complete, jnp.int32(products + k)
    return accuracy.judged([units[i] for i in order], numbers, residuals, *whole)


def _first_pass(
    passes: Passes, search: _Search, locked: list[float], scale: float, max_steps: int, size: int
) -> tuple[Ritz, list[_Found], bool]:
    """The pairs that beat the locked ones, and whether with them nothing is missed."""
    found: list[_Found] = []
    for ritz in passes.looks(max_steps):
        if not np.isfinite(scale := max(ritz.scale, scale)):
            return ritz, [], False
        scores = search.scores(ritz.values)
        wanted = scores > search.bar(locked, scale)
        converged = ritz.residuals <= search.accuracy.needed(ritz.values, scale) / 2
        for i in sorted(np.flatnonzero(wanted & converged), key=lambda i: -scores[i]):
            is_copy = _are_copies(ritz.values[i], ritz.residuals[i], found, search.accuracy, scale)
            if not is_copy and scores[i] > search.bar([x.value for x in found], scale, 0):
                found.append(_Found(ritz.values[i], ritz.residuals[i], ritz.coordinates[i]))

        values = locked + [x.value for x in found]
        is_true = ritz.coordinates[:, 0] ** 2 > _LEAST_SHARE / size
        is_true &= ~_are_copies(ritz.values, 0, found, search.accuracy, scale)
        pending = wanted & ~converged & is_true & (scores > search.bar(values, scale, 0))
        if not pending.any():
            beyond = search.bar(values, scale)
            if scores.max() > beyond:  # such a value may have copies
                return ritz, found, False
            limits = np.array(SIGNS[search.which]) * beyond
            if _miss_probability(ritz.polynomial, limits).sum() <= MISS_PROBABILITY:
                return ritz, found, True
    unfinished = zip(
        ritz.values[pending], ritz.residuals[pending], ritz.coordinates[pending], strict=True
    )
    return ritz, [*found, *itertools.starmap(_Found, unfinished)], False


def _are_copies(
    values: np.ndarray,
    residuals: np.ndarray | float,
    found: list[_Found],
    accuracy: Accuracy,
    scale: float,
) -> np.ndarray:
    """Whether each may stand for the same eigenvalue as one that was found."""
    slack = residuals + accuracy.needed(0, scale) + accuracy.noise * scale
    return np.any([abs(values - x.value) <= slack + x.residual for x in found], 0)


def _rayleigh_ritz(matrix: Operator, units: list[Vector]) -> list[float]:
    """Turn the vectors, in their list, into the best eigenvectors in their span."""
    for i in range(len(units)):
        for _ in range(2):
            units[i] = vectors.normalized(vectors.without(units[i], units[:i]))
    images = map(matrix.product, units)
    projected = np.array([[float(vectors.dot(image, x)) for x in units] for image in images])
    values, columns = np.linalg.eigh(projected / 2 + projected.T / 2)

    def combined(factors: list[float]) -> Vector:
        total = vectors.times(factors[0], units[0])
        for factor, unit in zip(factors[1:], units[1:], strict=True):
            total = vectors.add(total, factor, unit)
        return total

    units[:] = [*map(combined, columns.T.tolist())]
    return values.tolist()


def _value_and_residual(matrix: Operator, unit: Vector) -> tuple[float, float]:
    image = matrix.product(unit)
    value = vectors.dot(image, unit)
    return float(value), float(vectors.norm(vectors.add(image, -value, unit)))
