"""Estimates of a symmetric matrix's spectrum, diagonal and trace from random ±1 probes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.trees import Tree
from jaxopt_notes.linalg import eigen, recurrence, vectors
from jaxopt_notes.linalg.recurrence import Recurrence
from jaxopt_notes.linalg.vectors import Operator, Vector

SKETCH = 1 / 4
"""The share of its products that a trace spends on looking for a few large eigenvalues."""


def repeated(
    matrix: Operator,
    stop: Any,
    step: Callable[[Any, Any], Any],
    start: Callable[[], Any],
    first: Any = 0,
) -> Any:
    """``jax.lax.fori_loop``, in the operator's kind of loop."""
    return matrix.loop(
        lambda x: x[0] < stop, lambda x: (x[0] + 1, step(*x)), lambda: (jnp.int32(first), start())
    )[1]


def tridiagonals(matrix: Operator, steps: int, probes: int) -> jax.Array:
    """For each probe and each step, the α and the β of its recurrence."""

    def advance(index: jax.Array, carry: tuple[Recurrence, jax.Array]) -> Any:
        now = recurrence.step(matrix, carry[0])
        return now, carry[1].at[index].set(jnp.stack([now.alpha, now.beta]))

    def probe(index: jax.Array, found: jax.Array) -> jax.Array:
        def start() -> Any:
            unit = vectors.scale(matrix.random(index, signs=True), matrix.size**-0.5)
            return Recurrence.at(unit, matrix.dtype), found[0]

        return found.at[index].set(repeated(matrix, steps, advance, start)[1])

    return repeated(matrix, probes, probe, lambda: jnp.zeros((probes, steps, 2), matrix.dtype))


@compiled
def gauss_rules(found: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Nodes and weights for the spectrum, as each probe sees it. Copies share a weight."""

    def rule(pairs: jax.Array) -> tuple[jax.Array, jax.Array]:
        alphas, betas = pairs[:, 0], pairs[:-1, 1]
        nodes, rows = eigen.eigh(jnp.diag(alphas) + jnp.diag(betas, 1) + jnp.diag(betas, -1))
        weights = rows[:, 0] ** 2  # 0 for the rows after a breakdown
        return jnp.where(weights == 0, nodes[weights.argmax()], nodes), weights

    return jax.vmap(rule)(found)


@vectors.donating
def _seen(moments: tuple[Tree, Tree], sample: Tree, index: jax.Array) -> tuple[Tree, Tree]:
    """Welford's update of a mean and a spread, on the root so that no square overflows."""

    def update(mean: jax.Array, spread: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        count = (index + 1).astype(x.dtype)
        return mean + (x - mean) / count, jnp.hypot(spread, (x - mean) * jnp.sqrt(1 - 1 / count))

    structure = jax.tree.structure(sample)
    return jax.tree.transpose(
        structure, jax.tree.structure((0, 0)), jax.tree.map(update, *moments, sample)
    )


@vectors.donating
def _entrywise(x: Vector, y: Vector) -> Vector:
    return jax.tree.map(jnp.multiply, x, y)


Sums = Callable[[Vector], Tree]
"""A linear function of a diagonal, such as its sum."""


def hutchinson(
    matrix: Operator,
    sums: Sums,
    probes: Any,
    first: int = 0,
    project: Callable[[Vector], Vector] = lambda x: x,
) -> tuple[Tree, Tree]:
    """``sums`` of the diagonal of A·``project``, and their standard errors (Hutchinson, 1989)."""

    def step(index: jax.Array, moments: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        probe = matrix.random(first + index, signs=True)
        return _seen(moments, sums(_entrywise(matrix.product(project(probe)), probe)), index)

    def start() -> tuple[Tree, Tree]:
        like = sums(matrix.random(first, signs=True))
        return vectors.times(0.0, like), vectors.times(0.0, like)

    mean, spread = repeated(matrix, probes, step, start)
    return mean, vectors.scale(spread, (probes * (probes - 1.0)) ** -0.5)


def deflated(matrix: Operator, sums: Sums, products: int) -> tuple[Tree, Tree]:
    """Hutch++ (Meyer, Musco, Musco and Woodruff, 2021) where it wins, and else ``hutchinson``.

    The first products are a sketch of the range. If most of each lies in the span of the others,
    the diagonal is exact on that span, and only the rest is probed. Vectors must be flat.
    """
    rank = int(SKETCH * products)
    probes = jax.vmap(lambda index: matrix.random(index, signs=True))(jnp.arange(rank))
    images = jax.lax.map(matrix.product, probes)
    samples = jax.vmap(sums)(probes * images)
    unit = trees.reciprocal_scale(abs(images).max())
    basis, triangle = jnp.linalg.qr(unit * images.T)
    # How far each image is from the span of the others estimates the Frobenius norm that is left.
    inverse = jax.scipy.linalg.solve_triangular(triangle, jnp.eye(rank, dtype=matrix.dtype))
    left = jnp.nan_to_num(1 / (inverse * inverse).sum(1)).mean()
    wins = (
        2 * left / (products - 2 * rank) < (unit * (probes * images).sum(1)).var(ddof=1) / products
    )

    def add(index: jax.Array, total: Tree) -> Tree:
        return vectors.add(total, 1.0, sums(basis[:, index] * matrix.product(basis[:, index])))

    exact = repeated(matrix, wins * rank, add, lambda: sums(0 * probes[0]))
    count = products - rank - wins * rank
    mean, error = hutchinson(matrix, sums, count, rank, lambda x: x - wins * (basis @ (x @ basis)))
    # Otherwise the sketch's products are samples too.
    share = jnp.where(wins, 1, count / products).astype(matrix.dtype)
    value = jax.tree.map(
        lambda a, b, c: a + share * b + (1 - share) * c.mean(0), exact, mean, samples
    )
    return value, vectors.scale(error, jnp.sqrt(share))
