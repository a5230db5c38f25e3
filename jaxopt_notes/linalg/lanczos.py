"""Lanczos iteration with full reorthogonalization and thick restarts (Wu and Simon, 2000).

It goes on with a random vector after a breakdown, and can say how unlikely it is that an
eigenvalue beyond the ones found is still hidden. Callers decide what to keep and when to stop.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees

Product = Callable[[jax.Array], jax.Array]
Priority = Callable[[jax.Array], jax.Array]
"""Maps ascending Ritz values, NaN past the last, to scores. The highest are kept at a restart."""


ROUNDING = 16
"""Eigenvalues closer than this many roundings of ‖A‖ cannot be told apart."""

VECTORS_PER_ROW = 2.5
"""Each row of a basis takes itself, its image, and half a vector to restart."""


class Polynomial(NamedTuple):
    """The p for which the next Lanczos vector is p(A)·start."""

    roots: Any  # NaN where there is none
    log_betas: Any  # of the product of the βs, by which it is divided
    dimension: int

    def miss_probability(self, limit: Any) -> jax.Array:
        """The chance that the random start hides an eigenvalue at or beyond each ``limit``.

        That must lie outside the roots. The vector has length 1, so such an eigenvector's share of
        the start is below 1 / |p(limit)| (van Dorsselaer, Hochstenbach and van der Vorst, 2000).
        """
        log_growth = jnp.nansum(jnp.log(abs(limit[..., None] - self.roots)), -1) - self.log_betas
        return jnp.exp(jnp.minimum(0, math.log(2 * self.dimension / math.pi) / 2 - log_growth))


class Krylov(NamedTuple):
    """An orthonormal basis and what is known of the matrix A on it.

    Of the first ``size`` rows, the first ``locked`` are finished eigenvectors, which the search
    only stays clear of. The others are the active ones.
    """

    basis: jax.Array
    images: jax.Array  # A times each row, so that true residuals need no further product
    projected: jax.Array  # basis · A · basisᵀ
    size: jax.Array
    locked: jax.Array
    following: jax.Array  # the next row, or zeros if it has to be drawn at random
    coupling: jax.Array  # basis · A · following, as the symmetry of A predicts it
    values: jax.Array  # the active Ritz values by falling priority, then NaN
    vectors: jax.Array  # their coordinates in the basis, one to a row
    discarded: jax.Array  # Ritz values dropped at restarts, else NaN
    log_betas: jax.Array
    scale: jax.Array  # a lower bound of ‖A‖, and NaN once a product was not finite
    asymmetry: jax.Array  # the largest departure from symmetry seen: the noise of the products
    products: jax.Array
    key: jax.Array

    @property
    def residuals(self) -> jax.Array:
        """‖A·y − θ·y‖ for each active Ritz pair, by the Lanczos relation."""
        return abs(self.vectors @ self.coupling)

    @property
    def polynomial(self) -> Polynomial:
        """A basis of the whole space hides nothing."""
        dimension = self.basis.shape[1]
        log_betas = jnp.where(
            self.size == dimension, -jnp.finfo(self.log_betas.dtype).max, self.log_betas
        )
        return Polynomial(jnp.concatenate([self.values, self.discarded]), log_betas, dimension)

    def combine(self, coordinates: jax.Array) -> jax.Array:
        return coordinates @ self.basis


def rows_within(max_bytes: float, wanted: int, needed: int, like: jax.Array) -> int:
    """How many rows the basis may have."""
    per_row = VECTORS_PER_ROW * like.size * like.dtype.itemsize
    rows = min(wanted, like.size, int(max_bytes / per_row))
    if rows < min(needed, like.size):
        raise ValueError(
            f"{needed} Lanczos vectors of {like.size:,} numbers need {needed * per_row:.3g} bytes, "
            f"but max_bytes is {max_bytes:.3g}; raise it, or choose fewer leaves with only="
        )
    return rows


def begin(first: jax.Array, rows: int, max_products: int, key: jax.Array) -> Krylov:
    """An empty basis that will start with the unit vector ``first``, or at random if it is 0."""

    def zeros(*shape: int) -> jax.Array:
        return jnp.zeros(shape, first.dtype)

    count = jnp.int32(0)
    return Krylov(
        basis=zeros(rows, first.size),
        images=zeros(rows, first.size),
        projected=zeros(rows, rows),
        size=count,
        locked=count,
        following=first,
        coupling=zeros(rows),
        values=zeros(rows) + jnp.nan,
        vectors=zeros(rows, rows),
        discarded=zeros(max_products + rows) + jnp.nan,
        log_betas=zeros(),
        scale=zeros(),
        asymmetry=zeros(),
        products=count,
        key=key,
    )


def can_go_on(space: Krylov) -> jax.Array:
    rows, dimension = space.basis.shape
    max_products = len(space.discarded) - rows
    return (space.products < max_products) & (space.size < dimension) & jnp.isfinite(space.scale)


def run(
    product: Product,
    space: Krylov,
    priority: Priority,
    done: Callable[[Krylov], jax.Array],
    keep: int | None = None,
) -> Krylov:
    """Extend the basis until ``done``. A full one is cut down to ``keep`` rows, if given."""

    def step(space: Krylov) -> Krylov:
        if keep is not None:
            space = _when(lambda s: s.size == len(s.basis), lambda s: _restart(s, keep), space)
        return _extend(product, space, priority)

    return jax.lax.while_loop(lambda s: can_go_on(s) & ~done(s), step, space)


# A loop that runs once or not at all changes the basis in place, whereas lax.cond copies it.
_when = jax.lax.while_loop


def ritz_pairs(matrix: jax.Array, used: jax.Array, priority: Priority) -> tuple[Any, Any]:
    """Eigenvalues and row eigenvectors of the ``used`` part of a matrix, by falling priority."""
    matrix = jnp.where(used[:, None] & used, matrix, 0)
    factor = trees.reciprocal_scale(abs(matrix).sum(1).max())
    # The unused part gets eigenvalues above all others, which marks them.
    values, vectors = jnp.linalg.eigh(matrix * factor + jnp.diag(4 * ~used).astype(matrix.dtype))
    real = jnp.arange(len(used)) < used.sum()
    values = jnp.where(real, values / factor, jnp.nan)
    order = jnp.argsort(jnp.where(real, -priority(values), jnp.inf))
    return values[order], jnp.where(real[:, None] & used, vectors.T[order], 0)


def rotate(space: Krylov, coordinates: jax.Array) -> Krylov:
    """Shrink the basis to the given orthonormal combinations of its rows."""
    size, rows = coordinates.shape
    basis, images = coordinates @ space.basis, coordinates @ space.images
    projected = basis @ images.T  # measured afresh, so that rounding errors do not pile up
    return space._replace(
        basis=space.basis.at[:size].set(basis),
        images=space.images.at[:size].set(images),
        projected=jnp.pad(projected / 2 + projected.T / 2, (0, rows - size)),
        coupling=jnp.pad(coordinates @ space.coupling, (0, rows - size)),
        size=jnp.int32(size),
    )


def lock(space: Krylov, coordinates: jax.Array) -> Krylov:
    """Set the given vectors aside, and start anew at random in the space that they leave."""
    space = rotate(space, coordinates)
    return space._replace(
        locked=space.size,
        following=jnp.zeros_like(space.following),
        coupling=jnp.zeros_like(space.coupling),
        values=jnp.full_like(space.values, jnp.nan),
        discarded=jnp.full_like(space.discarded, jnp.nan),
        log_betas=jnp.zeros_like(space.log_betas),
    )


def locked_then_ritz(space: Krylov) -> jax.Array:
    """The coordinates of the locked rows, followed by those of the active Ritz vectors."""
    rows = len(space.basis)
    is_locked = jnp.arange(rows)[:, None] < space.locked
    ritz = jnp.roll(space.vectors, space.locked, axis=0)
    return jnp.where(is_locked, jnp.eye(rows, dtype=ritz.dtype), ritz)


def _restart(space: Krylov, keep: int) -> Krylov:
    dropped = jnp.roll(space.values, space.locked)[keep:]
    discarded = jax.lax.dynamic_update_slice(space.discarded, dropped, (space.products,))
    return rotate(space, locked_then_ritz(space)[:keep])._replace(discarded=discarded)


def _extend(product: Product, space: Krylov, priority: Priority) -> Krylov:
    def draw(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        key, now = jax.random.split(carry[1])
        fresh = jax.random.normal(now, carry[0].shape, carry[0].dtype)
        return _orthonormalize(fresh, space.basis, space.size)[0], key

    row, key = _when(lambda carry: (carry[0] == 0).all(), draw, (space.following, space.key))
    image = product(row)
    index, size = space.size, space.size + 1
    basis = space.basis.at[index].set(row)
    following, overlaps, beta = _orthonormalize(image, basis, size)

    positions = jnp.arange(len(basis))
    active = (positions >= space.locked) & (positions < size)
    projected = space.projected.at[index].set(overlaps).at[:, index].set(overlaps)
    values, vectors = ritz_pairs(projected, active, priority)
    scale = jnp.maximum(jnp.maximum(space.scale, beta), jnp.nanmax(abs(values)))
    scale = jnp.where(jnp.isfinite(scale), scale, jnp.nan)
    surprise = jnp.where(active & (positions < index), abs(overlaps - space.coupling), 0).max()
    rounding = resolution(scale)
    breakdown = beta <= rounding
    return space._replace(
        basis=basis,
        images=space.images.at[index].set(image),
        projected=projected,
        size=size,
        following=jnp.where(breakdown, 0, following),
        coupling=jnp.where((positions == index) & ~breakdown, beta, 0),
        values=values,
        vectors=vectors,
        log_betas=space.log_betas + jnp.log(jnp.maximum(beta, rounding)),
        scale=scale,
        asymmetry=jnp.maximum(space.asymmetry, surprise),
        products=space.products + 1,
        key=key,
    )


def resolution(scale: jax.Array, eps: float | None = None) -> jax.Array:
    """One rounding error of a number of size ``scale``; never 0."""
    info = jnp.finfo(scale.dtype)
    return jnp.maximum((eps or float(info.eps)) * scale, info.tiny)


def _orthonormalize(vector: jax.Array, basis: jax.Array, size: jax.Array) -> tuple[Any, Any, Any]:
    """Split a vector into a unit vector, its overlaps with the first rows, and the length left."""

    def remove(vector: jax.Array, start: Any, count: int) -> tuple[jax.Array, jax.Array]:
        rows = jax.lax.dynamic_slice_in_dim(basis, start, count)
        found = jnp.where(start + jnp.arange(count) < size, rows @ vector, 0)
        overlaps = jax.lax.dynamic_update_slice(jnp.zeros(len(basis), found.dtype), found, [start])
        return vector - found @ rows, overlaps

    def normalized(vector: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        left = jnp.sqrt((vector * vector).sum())
        return vector / trees.nonzero(left), length * left, left

    def sweep(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        vector, overlaps, length, _, sweeps = carry
        vector, found = remove(vector, 0, len(basis))
        vector, remaining, left = normalized(vector, length)
        # If most of the vector cancelled, its rounding errors are large and need another sweep.
        again = (left < 0.7) & (left > 0) & (sweeps < 3)
        return vector, overlaps + length * found, remaining, again, sweeps + 1

    # The last two rows hold nearly all of a Lanczos vector's overlap. With those removed first,
    # one sweep over the basis is usually enough.
    factor = trees.reciprocal_scale(abs(vector).max())
    vector, found = remove(vector * factor, jnp.maximum(size - 2, 0), min(2, len(basis)))
    vector, length, _ = normalized(vector, 1 / factor)
    start = vector, found / factor, length, jnp.array(True), 0
    return jax.lax.while_loop(lambda carry: carry[3], sweep, start)[:3]


def irregular(like: jax.Array, index: Any = 0) -> jax.Array:
    """A fixed vector without structure. Drawing one would take longer to compile than a solver."""
    first = jnp.asarray(index, jnp.uint32) * like.size + 1
    bits = trees.scrambled(first + jnp.arange(like.size, dtype=jnp.uint32))
    return bits.astype(like.dtype) / 2.0**31 - 1
