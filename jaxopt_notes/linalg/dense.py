"""Dense symmetric matrices and least squares, made insensitive to the units of the variables."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes.linalg import eigen
from jaxopt_notes.linalg.lanczos import Product

_ROWS_PER_BLOCK = 32

STEP, QUICK, THOROUGH = 64, 128, 1024
"""About how many products iteration takes: for a Newton step, for a quick look at a spectrum, and
if nothing faint may be missed."""


def is_dense(size: int, products: int = QUICK) -> bool:
    """Whether to form a matrix: if that takes no more products than iteration would."""
    return size <= products


def matrix_of(product: Product, like: jax.Array) -> jax.Array:
    """The matrix of a product: what ``jax.hessian`` computes, but a block of rows at a time."""
    size, block = like.size, _ROWS_PER_BLOCK
    if size <= block:
        return jax.vmap(product)(jnp.eye(size, dtype=like.dtype))

    def fill(index: jax.Array, matrix: jax.Array) -> jax.Array:
        start = jnp.minimum(index * block, size - block)
        units = jax.nn.one_hot(start + jnp.arange(block), size, dtype=like.dtype)
        return jax.lax.dynamic_update_slice_in_dim(matrix, jax.vmap(product)(units), start, 0)

    return jax.lax.fori_loop(0, -(-size // block), fill, jnp.zeros((size, size), like.dtype))


def equilibrate(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """D·A·D with entries of at most about 1, and the diagonal of D. It has the inertia of A."""
    diagonal, sizes = abs(jnp.diag(matrix)), abs(matrix)
    largest = trees.nonzero(sizes.max())
    # A diagonal entry of a definite matrix is at least aᵢⱼ² / aⱼⱼ; others are raised to that.
    least = (sizes * (sizes / trees.nonzero(jnp.maximum(sizes, diagonal)))).max(1)
    # A row of exact zeros holds no rounding error, so it counts as far flatter than the rest.
    scales = jnp.where(
        least > 0, jax.lax.rsqrt(least), jax.lax.rsqrt(largest) / jnp.finfo(matrix).eps
    )
    return matrix * scales * scales[:, None], scales


class ScaledEigh(NamedTuple):
    """The eigendecomposition of an equilibrated matrix, with vectors in the original units."""

    values: jax.Array
    vectors: jax.Array
    rounding: Any  # the size of one rounding error among the values
    scales: jax.Array

    @classmethod
    def of(cls, matrix: jax.Array, eps: float | None = None) -> "ScaledEigh":
        matrix, scales = equilibrate(matrix)
        values, vectors = eigen.eigh(matrix)
        eps = eps or float(jnp.finfo(matrix.dtype).eps)
        rounding = eps * jnp.maximum(abs(values).max(), 1) + abs(matrix - matrix.T).max() / 4
        return cls(values, vectors * scales, rounding, scales)

    def solve_unsigned(self, b: jax.Array) -> jax.Array:
        """|A|⁻¹·b, where |A| has the absolute eigenvalues, raised to the rounding error."""
        return (self.vectors @ b / jnp.maximum(abs(self.values), self.rounding)) @ self.vectors


class ScaledSVD(NamedTuple):
    """The singular value decomposition of a matrix whose columns were divided by ``lengths``."""

    left: jax.Array
    values: jax.Array  # 0 for those that are rounding error
    right: jax.Array  # one vector to a row
    lengths: jax.Array

    @classmethod
    def of(cls, matrix: jax.Array, lengths: Any = None) -> "ScaledSVD":
        lengths = trees.nonzero(column_lengths(matrix) if lengths is None else lengths)
        finite = jnp.isfinite(matrix).all()
        left, values, right = jnp.linalg.svd(jnp.where(finite, matrix / lengths, 0), False)
        cutoff = 4 * matrix.shape[1] ** 0.5 * jnp.finfo(matrix.dtype).eps * values.max(initial=0)
        values = jnp.where(finite, jnp.where(values > cutoff, values, 0), jnp.nan)
        return cls(left, values, right, lengths)

    @property
    def rank(self) -> jax.Array:
        return (self.values > 0).sum()

    @property
    def inverses(self) -> jax.Array:
        return jnp.where(self.values == 0, 0, 1 / self.values)

    def solve(self, b: jax.Array) -> jax.Array:
        """A least-squares solution."""
        return (b @ self.left * self.inverses) @ self.right / self.lengths

    def deviations(self) -> jax.Array:
        """The roots of the diagonal of (AᵀA)⁻¹; infinite for a variable that A leaves open."""
        kept, eps = self.right * (self.values > 0)[:, None], jnp.finfo(self.right.dtype).eps
        deviations = jnp.linalg.norm(self.inverses[:, None] * self.right, axis=0)
        if len(kept) == len(kept.T):
            # The null space may add any variance to a variable, unless only rounding mixed it in.
            share = jnp.linalg.norm(self.right - kept, axis=0)
            left_open = share > eigen.ROUNDING * eps * self.values.max() * deviations
        else:
            left_open = (kept * kept).sum(0) < 1 - eigen.ROUNDING * eps
        return jnp.where(left_open, jnp.inf, deviations / self.lengths)


def column_lengths(matrix: jax.Array) -> jax.Array:
    factors = trees.reciprocal_scale(abs(matrix).max(0, initial=0))
    return jnp.linalg.norm(trees.rescaled(matrix, factors), axis=0) / factors
