"""What the dense matrix, or Lanczos iteration, shows about a point; and the verdict from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.curvature.critical import Kind
from jaxopt_notes.curvature.memory import most_bytes
from jaxopt_notes.curvature.tolerances import ACCURATE, MISS_PROBABILITY, SETTLED, Tolerances
from jaxopt_notes.linalg import eigen, lanczos
from jaxopt_notes.linalg.lanczos import Krylov, Polynomial, Product
from jaxopt_notes.linalg.recurrence import Passes
from jaxopt_notes.linalg.vectors import Operator

_PRODUCTS_FOR_ENDS = 300  # once there is a verdict, or none is needed, the ends get no more
_FEWEST_PRODUCTS = 16
_OUTWARD = np.array([-1, 1], np.int32)


class Extremes(NamedTuple):
    """Fields with two entries describe the lower and the upper end of the spectrum."""

    ends: jax.Array
    vectors: Any
    settled: jax.Array
    accurate: jax.Array
    zero: jax.Array
    miss_probability: Callable[[jax.Array], jax.Array]  # of an eigenvalue beyond a limit
    products: jax.Array
    spectrum: jax.Array | None


def verdict(
    ends: jax.Array, settled: jax.Array, zero: jax.Array, miss: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The kind of a stationary point, and the chance that it is wrong. ``zero`` is for each end.

    A Ritz value of either sign is proof. That there is none of some sign takes convergence.
    """
    reach = _OUTWARD * ends  # how far each end lies past zero, on its own side
    definite = (reach < -zero) & settled
    flat = abs(reach) <= zero
    misses = miss(jnp.where(flat, 2, -1) * _OUTWARD * zero)
    sure = misses <= MISS_PROBABILITY
    cases = [(reach > zero).all(), *(definite & sure), (flat & sure).any()]
    kinds = [Kind.SADDLE, Kind.MINIMUM, Kind.MAXIMUM, Kind.DEGENERATE]
    chances = [0.0, *misses, jnp.where(flat, misses, 1).min()]
    return jnp.select(cases, kinds, Kind.UNDETERMINED), jnp.select(cases, chances, 1.0)


def from_matrix(matrix: jax.Array, tolerances: Tolerances, key: jax.Array) -> Extremes:
    values, vectors = eigen.eigh(matrix)
    zero = tolerances.zero_eigenvalue(abs(values).max(), abs(matrix - matrix.T).max())
    # A random mix of tied eigenvectors breaks every symmetry of a network at once, whereas one of
    # them may wake a single hidden unit.
    mix = jax.random.normal(key, values.shape, values.dtype) * (values <= values[0] + zero)
    return Extremes(
        ends=values[jnp.array([0, -1])],
        vectors=jnp.stack([mix / jnp.linalg.norm(mix) @ vectors, vectors[-1]]),
        settled=jnp.ones(2, bool),
        accurate=jnp.ones(2, bool),
        zero=zero,
        miss_probability=jnp.zeros_like,
        products=jnp.int32(0),
        spectrum=values,
    )


def _from_both_ends(values: jax.Array) -> jax.Array:
    """Orders Ritz values as: smallest, largest, second smallest, second largest, and so on."""
    below = jnp.arange(len(values))
    above = jnp.sum(~jnp.isnan(values)) - 1 - below
    return -jnp.minimum(2 * below, 2 * above + 1).astype(values.dtype)


class _Look(NamedTuple):
    """Both ends of the spectrum after some products."""

    ends: jax.Array
    residuals: jax.Array
    scale: jax.Array
    asymmetry: jax.Array
    polynomial: Polynomial
    products: jax.Array

    def extremes(self, tolerances: Tolerances, vectors: Any = None) -> Extremes:
        zero, miss = (
            tolerances.zero_eigenvalue(self.scale, self.asymmetry),
            self.polynomial.miss_probability,
        )
        beyond = self.ends + _OUTWARD * (ACCURATE * abs(self.ends) + zero)
        return Extremes(
            ends=jnp.where(jnp.isfinite(self.scale), self.ends, jnp.nan),
            vectors=vectors,
            settled=self.residuals <= SETTLED * abs(self.ends) + zero,
            accurate=miss(beyond) <= eigen.MISS_PROBABILITY,
            zero=zero,
            miss_probability=miss,
            products=self.products,
            spectrum=None,
        )

    def is_enough(
        self, tolerances: Tolerances, is_moving: jax.Array, is_level: jax.Array
    ) -> jax.Array:
        found = self.extremes(tolerances)
        kind, _ = verdict(found.ends, found.settled, found.zero, found.miss_probability)
        # Close to a critical point but not on it, the faintest curvature may not be the point's.
        firm = (abs(found.ends) > 4 * self.scale * tolerances.degenerate) | found.settled | is_level
        decided = (kind != Kind.UNDETERMINED) & ((kind != Kind.SADDLE) | firm.all())
        return (decided | is_moving) & (
            found.accurate.all() | (self.products >= _PRODUCTS_FOR_ENDS)
        )


IsMoving = Callable[[jax.Array], jax.Array]
"""For a norm of the Hessian, whether the gradient rules out a verdict."""


def from_products(
    product: Product,
    gradient: jax.Array,
    tolerances: Tolerances,
    is_moving: IsMoving,
    max_products: int,
    max_bytes: int,
    key: jax.Array,
) -> Extremes:
    """Iterate until there is a verdict, and both ends are known to a few percent."""
    rows = lanczos.rows_within(max_bytes, 48, 8, gradient)

    def both(space: Krylov) -> jax.Array:
        return jnp.minimum(jnp.arange(2), space.size - 1)

    def look(space: Krylov) -> _Look:
        ends = space.values[both(space)], space.residuals[both(space)]
        return _Look(*ends, space.scale, space.asymmetry, space.polynomial, space.products)

    def done(space: Krylov) -> jax.Array:
        return look(space).is_enough(tolerances, is_moving(space.scale), ~gradient.any())

    space = lanczos.begin(jnp.zeros_like(gradient), rows, max_products, key)
    keep = None if rows == gradient.size else rows // 2
    space = lanczos.run(product, space, _from_both_ends, done, keep)
    return look(space).extremes(tolerances, space.combine(space.vectors[both(space)]))


def from_recurrence(
    matrix: Operator,
    tolerances: Tolerances,
    is_moving: IsMoving,
    is_level: jax.Array,
    max_products: int,
) -> Extremes:
    """Likewise, the lean way. Only the lower end gets a vector, which takes a second pass."""
    passes, lowest = Passes(matrix, 0, []), None
    for ritz in passes.looks(-(-max_products // 2)):
        numbers = ritz.values[[0, -1]], ritz.residuals[[0, -1]], ritz.scale, ritz.asymmetry
        ends, residuals, scale, asymmetry = (jnp.asarray(x, matrix.dtype) for x in numbers)
        look = _Look(ends, residuals, scale, asymmetry, ritz.polynomial, jnp.int32(ritz.steps))
        # A vector is taken as it was when it settled, before copies of it could appear.
        zero = float(tolerances.zero_eigenvalue(scale, asymmetry))
        if lowest is None or not lowest[0] or ritz.values[0] < lowest[1]:
            slack = SETTLED * abs(ritz.values[0]) + zero
            lowest = ritz.residuals[0] <= slack, ritz.values[0] - slack, ritz.coordinates[0]
        if look.is_enough(tolerances, is_moving(scale), is_level):
            break
    assert lowest is not None
    found = look.extremes(tolerances, passes.vectors([lowest[2]]))
    return found._replace(products=found.products + len(lowest[2]) - 1)


def spectrum_ends(objective: Objective, key: jax.Array) -> jax.Array:
    """The smallest and the largest eigenvalue, each to 1% plus 0.1% of ‖H‖; NaN if unsettled."""
    x = objective.point
    rows = lanczos.rows_within(most_bytes(None), 48, 8, x)

    def read(space: Krylov) -> tuple[jax.Array, jax.Array]:
        both = jnp.minimum(jnp.arange(2), space.size - 1)
        ends = space.values[both]
        settled = space.residuals[both] <= SETTLED * (abs(ends) + space.scale / 10)
        return ends, settled & (space.products >= min(x.size, _FEWEST_PRODUCTS))

    space = lanczos.begin(jnp.zeros_like(x), rows, _PRODUCTS_FOR_ENDS, key)
    keep = None if rows == x.size else rows // 2
    product = objective.at(x).product
    ends, settled = read(
        lanczos.run(product, space, _from_both_ends, lambda s: read(s)[1].all(), keep)
    )
    return jnp.where(settled, ends, jnp.nan)
