"""The extreme eigenpairs of a symmetric matrix, with their multiplicities."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes.linalg import lanczos
from jaxopt_notes.linalg.lanczos import ROUNDING, Krylov, Priority, Product

Which = Literal["largest", "smallest", "magnitude"]
SIGNS: dict[str, tuple[int, ...]] = {"largest": (1,), "smallest": (-1,), "magnitude": (1, -1)}

# Convergence includes showing that an eigenvalue more than MARGIN tolerances beyond the last one
# returned could have stayed hidden only with a chance below MISS_PROBABILITY.
MARGIN, MISS_PROBABILITY = 2, 1e-3


class Pairs(NamedTuple):
    values: jax.Array
    vectors: Any  # one to a row
    residuals: jax.Array
    converged: jax.Array
    is_noisy: jax.Array  # whether only the noise of the products keeps them from the tolerance
    products: jax.Array
    scale: jax.Array


class Accuracy(NamedTuple):
    tolerance: Any  # of a residual, relative to its eigenvalue
    eps: float  # of the products
    tiny: float
    noise: float = 0.0  # of products that pass through half precision, relative to ‖A‖

    def needed(self, values: Any, scale: Any) -> Any:
        return self.tolerance * abs(values) + 2 * ROUNDING * (self.eps * scale + self.tiny)

    def judged(
        self, vectors: Any, values: Any, residuals: Any, scale: Any, complete: Any, products: Any
    ) -> Pairs:
        """By their true residuals."""
        excess = (residuals - self.needed(values, scale)).max()
        converged = complete & (excess <= self.noise * scale)
        return Pairs(
            values, vectors, residuals, converged, converged & (excess > 0), products, scale
        )


def rows_for(k: int) -> tuple[int, int]:
    """How many the basis should have, and the fewest with which it works."""
    return max(48, 3 * k + 16), 3 * k + 4


def _priority(which: Which) -> Priority:
    return lambda values: jnp.stack([sign * values for sign in SIGNS[which]]).max(0)


def _checked(
    values: jax.Array,
    vectors: jax.Array,
    images: jax.Array,
    scale: jax.Array,
    accuracy: Accuracy,
    complete: jax.Array,
    products: jax.Array,
) -> Pairs:
    """Pairs with their true residuals. All is NaN if a product was not finite."""
    valid = jnp.where(jnp.isfinite(scale), 1.0, jnp.nan)
    factor = trees.reciprocal_scale(scale)
    residuals = jnp.linalg.norm((images - values[:, None] * vectors) * factor, axis=1) / factor
    return accuracy.judged(
        vectors * valid, values * valid, residuals * valid, scale, complete, products
    )


def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Ascending eigenvalues and row eigenvectors at any scale; NaN if the matrix is not finite."""
    factor = trees.reciprocal_scale(abs(matrix).max())
    valid = jnp.isfinite(matrix).all()
    values, vectors = jnp.linalg.eigh(jnp.where(valid, matrix * factor, 0))
    return jnp.where(valid, values / factor, jnp.nan), vectors.T


def of_matrix(matrix: jax.Array, k: int, which: Which, accuracy: Accuracy) -> Pairs:
    """The k most extreme pairs of a dense matrix."""
    values, vectors = eigh(matrix)
    order = jnp.argsort(-_priority(which)(values))[:k]
    found = values[order], vectors[order], vectors[order] @ matrix
    return _checked(*found, abs(values).max(), accuracy, jnp.array(True), jnp.int32(len(matrix)))


def of_product(
    product: Product,
    like: jax.Array,
    k: int,
    which: Which,
    accuracy: Accuracy,
    max_products: int,
    max_bytes: float,
    key: jax.Array,
) -> Pairs:
    """The k most extreme pairs, by Lanczos iteration on vectors shaped as ``like``.

    One start vector sees each eigenspace as a single direction. So converged pairs are locked and
    the search starts anew beside them, until it shows that nothing there beats the k-th.
    """
    priority = _priority(which)
    rows = lanczos.rows_within(max_bytes, *rows_for(k), like)
    positions = jnp.arange(rows)

    def limit(scores: jax.Array, scale: jax.Array) -> jax.Array:
        """What a score must exceed to be clearly better than the k-th best."""
        bar = jax.lax.top_k(jnp.nan_to_num(scores, nan=-jnp.inf), k)[0][-1]
        return bar + MARGIN * accuracy.needed(bar, scale)

    def assess(space: Krylov) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Which active pairs are wanted; whether this start has given all; whether that is all."""
        held = jnp.where(positions < space.locked, priority(jnp.diag(space.projected)), jnp.nan)
        scores = priority(space.values)
        wanted = (positions < k) & ((space.locked == 0) | (scores > limit(held, space.scale)))
        accurate = space.residuals <= accuracy.needed(space.values, space.scale) / 2
        settled = (space.size > space.locked) & (accurate | ~wanted).all()

        beyond = limit(jnp.concatenate([held, scores]), space.scale)
        chance = space.polynomial.miss_probability(jnp.array(SIGNS[which]) * beyond).sum()
        may_repeat = (scores[0] > beyond) & (space.size < like.size)
        complete = settled & ~may_repeat & (chance <= MISS_PROBABILITY)
        return wanted, complete | (settled & may_repeat), complete

    def search(carry: tuple[Krylov, jax.Array]) -> tuple[Krylov, jax.Array]:
        keep = None if rows == like.size else (rows + k) // 2
        space = lanczos.run(product, carry[0], priority, lambda s: assess(s)[1], keep)
        wanted, _, complete = assess(space)
        candidates = lanczos.locked_then_ritz(space)
        used = positions < jnp.minimum(space.locked + wanted.sum(), space.size)
        _, best = lanczos.ritz_pairs(candidates @ space.projected @ candidates.T, used, priority)
        return lanczos.lock(space, best[:k] @ candidates), complete

    start = lanczos.begin(jnp.zeros_like(like), rows, max_products, key), jnp.array(False)
    space, complete = jax.lax.while_loop(lambda c: lanczos.can_go_on(c[0]) & ~c[1], search, start)

    lengths = jnp.sqrt((space.basis[:k] ** 2).sum(1, keepdims=True))
    vectors, images = space.basis[:k] / lengths, space.images[:k] / lengths
    values = (vectors * images).sum(1)
    order = jnp.argsort(-priority(values))
    found = values[order], vectors[order], images[order]
    return _checked(*found, space.scale, accuracy, complete, space.products)
