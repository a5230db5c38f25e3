"""What the dense matrix, or Lanczos iteration, shows about a point; and the verdict from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.checks import MAX_BYTES
from jaxopt_notes._objective.derivatives import Local
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.curvature.critical import Kind
from jaxopt_notes.linalg import eigen, lanczos
from jaxopt_notes.linalg.dense import matrix_of
from jaxopt_notes.linalg.lanczos import Krylov

_DOUBT = 1e-6  # the chance, at most, that a verdict of "no such eigenvalue" is wrong
_SETTLED = 1e-2  # the relative residual at which an extreme eigenvalue is worth reporting
_PRODUCTS_WHEN_MOVING = 100  # where the gradient already decides, the spectrum gets no more
_NEWTON_PRODUCTS = 16
_FEWEST_PRODUCTS, _PRODUCTS_FOR_ENDS = 16, 300


class Standard(NamedTuple):
    """What counts as zero at a point."""

    eps: float
    radius: jax.Array  # stationary means that the Newton step is no longer than this
    curvature: Any  # the user's tolerance for eigenvalues, or None

    @classmethod
    def at(cls, x: jax.Array, eps: float, curvature: Any = None) -> "Standard":
        return cls(eps, _slack(eps) + eps ** (2 / 3) * trees.norm(x), curvature)

    def zero(self, scale: jax.Array, asymmetry: jax.Array) -> jax.Array:
        """The size below which an eigenvalue may be rounding error."""
        if self.curvature is not None:
            return jnp.maximum(self.curvature, lanczos.resolution(scale, self.eps))
        return eigen.ROUNDING * lanczos.resolution(scale, self.eps) + 4 * asymmetry

    def floor(self, ends: jax.Array, zero: jax.Array) -> jax.Array:
        """The least curvature that a Newton step divides by. Flat directions need one."""
        definite = (ends[0] > zero) | (ends[1] < -zero)
        least = lanczos.resolution(abs(ends).max(), _slack(self.eps))
        return jnp.where(definite, abs(ends).min(), least)


def _slack(eps: float) -> float:
    return min(eps ** (1 / 3), 1e-3)


class Evidence(NamedTuple):
    """Fields with two entries describe the lower and the upper end of the spectrum."""

    ends: jax.Array
    vectors: jax.Array
    settled: jax.Array
    zero: jax.Array
    doubt: Callable[[jax.Array], jax.Array]  # the chance of an eigenvalue beyond a limit
    newton_step: jax.Array
    products: jax.Array
    spectrum: jax.Array | None


def verdict(
    ends: jax.Array, settled: jax.Array, zero: jax.Array, doubt: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The kind of a stationary point, and the chance that it is wrong. ``zero`` is for each end.

    A Ritz value of either sign is proof. That there is none of some sign takes convergence.
    """
    outward = jnp.array([-1, 1], ends.dtype)
    reach = outward * ends  # how far each end lies past zero, on its own side
    definite = (reach < -zero) & settled
    flat = abs(reach) <= zero
    doubts = jax.vmap(doubt)(jnp.where(flat, 2, -1) * outward * zero)
    sure = doubts <= _DOUBT
    cases = [(reach > zero).all(), *(definite & sure), (flat & sure).any()]
    kinds = [Kind.SADDLE, Kind.MINIMUM, Kind.MAXIMUM, Kind.DEGENERATE]
    chances = [0.0, *doubts, jnp.where(flat, doubts, 1).min()]
    return jnp.select(cases, kinds, Kind.UNDETERMINED), jnp.select(cases, chances, 1.0)


class Spectrum(NamedTuple):
    """A whole eigendecomposition, and the gradient in its basis."""

    values: jax.Array
    vectors: jax.Array
    slopes: jax.Array
    zero: jax.Array
    floor: jax.Array

    @classmethod
    def of(cls, local: Local, standard: Standard) -> "Spectrum":
        matrix = matrix_of(local.product, local.gradient)
        values, vectors = eigen.eigh(matrix)
        zero = standard.zero(abs(values).max(), abs(matrix - matrix.T).max())
        floor = standard.floor(values[jnp.array([0, -1])], zero)
        return cls(values, vectors, vectors @ local.gradient, zero, floor)

    @property
    def newton_step(self) -> jax.Array:
        return _newton(self.slopes, self.values, abs(self.values), self.floor) @ self.vectors


def _newton(slopes: jax.Array, values: jax.Array, sizes: jax.Array, floor: jax.Array) -> jax.Array:
    return jnp.where(values < 0, slopes, -slopes) / jnp.maximum(sizes, floor)


def from_matrix(local: Local, standard: Standard, key: jax.Array) -> Evidence:
    spectrum = Spectrum.of(local, standard)
    values = spectrum.values
    # A random mix of tied eigenvectors breaks every symmetry of a network at once, whereas one of
    # them may wake a single hidden unit.
    mix = jax.random.normal(key, values.shape, values.dtype) * (values <= values[0] + spectrum.zero)
    lowest = (mix / jnp.linalg.norm(mix)) @ spectrum.vectors
    return Evidence(
        ends=values[jnp.array([0, -1])],
        vectors=jnp.stack([lowest, spectrum.vectors[-1]]),
        settled=jnp.ones(2, bool),
        zero=spectrum.zero,
        doubt=jnp.zeros_like,
        newton_step=spectrum.newton_step,
        products=jnp.int32(len(values)),
        spectrum=values,
    )


def _from_both_ends(values: jax.Array) -> jax.Array:
    """Orders Ritz values as: smallest, largest, second smallest, second largest, and so on."""
    below = jnp.arange(len(values))
    above = jnp.sum(~jnp.isnan(values)) - 1 - below
    return -jnp.minimum(2 * below, 2 * above + 1).astype(values.dtype)


def from_products(
    local: Local,
    standard: Standard,
    is_moving: Callable[[jax.Array], jax.Array],
    max_products: int,
    max_bytes: int,
    key: jax.Array,
) -> Evidence:
    """Iterate until there is a verdict. ``is_moving(‖H‖)`` is whether the gradient rules it out."""
    gradient = local.gradient
    rows = lanczos.rows_within(max_bytes, 48, 8, gradient)

    def read(space: Krylov) -> tuple[Any, ...]:
        both = jnp.minimum(jnp.arange(2), space.size - 1)
        ends, zero = space.values[both], standard.zero(space.scale, space.asymmetry)
        settled = space.residuals[both] <= _SETTLED * abs(ends) + zero
        return both, ends, settled, zero

    def done(space: Krylov) -> jax.Array:
        _, ends, settled, zero = read(space)
        kind, _ = verdict(ends, settled, zero, lambda limit: lanczos.doubt(space, limit))
        # Close to a critical point but not on it, the faintest curvature may not be the point's.
        firm = (abs(ends) > 4 * space.scale * standard.radius) | settled | ~gradient.any()
        moving = is_moving(space.scale)
        decided = (kind != Kind.UNDETERMINED) & ((kind != Kind.SADDLE) | firm.all() | moving)
        return decided | (moving & (space.products >= _PRODUCTS_WHEN_MOVING))

    space = lanczos.begin(jnp.zeros_like(gradient), rows, max_products, key)
    keep = None if rows == gradient.size else rows // 2
    space = lanczos.run(local.product, space, _from_both_ends, done, keep)
    both, ends, settled, zero = read(space)
    step, products = _newton_by_products(local, standard, standard.floor(ends, zero), rows, key)
    return Evidence(
        ends=jnp.where(jnp.isfinite(space.scale), ends, jnp.nan),
        vectors=space.combine(space.vectors[both]),
        settled=settled,
        zero=zero,
        doubt=lambda limit: lanczos.doubt(space, limit),
        newton_step=step,
        products=space.products + products,
        spectrum=None,
    )


def spectrum_ends(objective: Objective, key: jax.Array) -> jax.Array:
    """The smallest and the largest eigenvalue, each to 1% plus 0.1% of ‖H‖; NaN if unsettled."""
    x = objective.point
    rows = lanczos.rows_within(MAX_BYTES, 48, 8, x)

    def read(space: Krylov) -> tuple[jax.Array, jax.Array]:
        both = jnp.minimum(jnp.arange(2), space.size - 1)
        ends = space.values[both]
        settled = space.residuals[both] <= _SETTLED * (abs(ends) + space.scale / 10)
        return ends, settled & (space.products >= min(x.size, _FEWEST_PRODUCTS))

    space = lanczos.begin(jnp.zeros_like(x), rows, _PRODUCTS_FOR_ENDS, key)
    keep = None if rows == x.size else rows // 2
    product = objective.at(x).product
    ends, settled = read(
        lanczos.run(product, space, _from_both_ends, lambda s: read(s)[1].all(), keep)
    )
    return jnp.where(settled, ends, jnp.nan)


def _newton_by_products(
    local: Local, standard: Standard, floor: jax.Array, rows: int, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The Newton step within a small Krylov space of the gradient, and the products it took."""
    length = trees.norm(local.gradient)
    rows = min(rows, _NEWTON_PRODUCTS)

    def coordinates(space: Krylov) -> jax.Array:
        values = jnp.nan_to_num(space.values)
        sizes = jnp.hypot(values, space.residuals)  # ‖H·y‖, which no cancellation makes small
        return _newton(length * space.vectors[:, 0], values, sizes, floor) @ space.vectors

    def done(space: Krylov) -> jax.Array:
        return ~space.following.any() | ~(jnp.linalg.norm(coordinates(space)) <= standard.radius)

    space = lanczos.begin(local.gradient / trees.nonzero(length), rows, rows, key)
    space = lanczos.run(local.product, space, jnp.abs, done)
    return space.combine(coordinates(space)), space.products
