"""What the dense matrix, or Lanczos iteration, shows about a point; and the verdict from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core.checks import MAX_BYTES
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.curvature.critical import Kind
from jaxopt_notes.curvature.tolerances import MISS_PROBABILITY, SETTLED, Tolerances
from jaxopt_notes.linalg import eigen, lanczos
from jaxopt_notes.linalg.lanczos import Krylov, Product

_PRODUCTS_WHEN_MOVING = 100  # where the gradient already decides, the spectrum gets no more
_FEWEST_PRODUCTS, _PRODUCTS_FOR_ENDS = 16, 300


class Extremes(NamedTuple):
    """Fields with two entries describe the lower and the upper end of the spectrum."""

    ends: jax.Array
    vectors: jax.Array
    settled: jax.Array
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
    outward = jnp.array([-1, 1], ends.dtype)
    reach = outward * ends  # how far each end lies past zero, on its own side
    definite = (reach < -zero) & settled
    flat = abs(reach) <= zero
    misses = jax.vmap(miss)(jnp.where(flat, 2, -1) * outward * zero)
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


def from_products(
    product: Product,
    gradient: jax.Array,
    tolerances: Tolerances,
    is_moving: Callable[[jax.Array], jax.Array],
    max_products: int,
    max_bytes: int,
    key: jax.Array,
) -> Extremes:
    """Iterate until there is a verdict. ``is_moving(‖H‖)`` is whether the gradient rules it out."""
    rows = lanczos.rows_within(max_bytes, 48, 8, gradient)

    def read(space: Krylov) -> tuple[Any, ...]:
        both = jnp.minimum(jnp.arange(2), space.size - 1)
        ends, zero = space.values[both], tolerances.zero_eigenvalue(space.scale, space.asymmetry)
        settled = space.residuals[both] <= SETTLED * abs(ends) + zero
        return both, ends, settled, zero

    def done(space: Krylov) -> jax.Array:
        _, ends, settled, zero = read(space)
        kind, _ = verdict(ends, settled, zero, lambda limit: lanczos.miss_probability(space, limit))
        # Close to a critical point but not on it, the faintest curvature may not be the point's.
        firm = (abs(ends) > 4 * space.scale * tolerances.degenerate) | settled | ~gradient.any()
        moving = is_moving(space.scale)
        decided = (kind != Kind.UNDETERMINED) & ((kind != Kind.SADDLE) | firm.all() | moving)
        return decided | (moving & (space.products >= _PRODUCTS_WHEN_MOVING))

    space = lanczos.begin(jnp.zeros_like(gradient), rows, max_products, key)
    keep = None if rows == gradient.size else rows // 2
    space = lanczos.run(product, space, _from_both_ends, done, keep)
    both, ends, settled, zero = read(space)
    return Extremes(
        ends=jnp.where(jnp.isfinite(space.scale), ends, jnp.nan),
        vectors=space.combine(space.vectors[both]),
        settled=settled,
        zero=zero,
        miss_probability=lambda limit: lanczos.miss_probability(space, limit),
        products=space.products,
        spectrum=None,
    )


def spectrum_ends(objective: Objective, key: jax.Array) -> jax.Array:
    """The smallest and the largest eigenvalue, each to 1% plus 0.1% of ‖H‖; NaN if unsettled."""
    x = objective.point
    rows = lanczos.rows_within(MAX_BYTES, 48, 8, x)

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
