"""What can be learnt of an operator's spectrum: the results, and the programs that find them."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.results import result
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.curvature.memory import Method, Needs, most_bytes, way_of
from jaxopt_notes.curvature.products import InProgram, Lean, Rescaling, either_way
from jaxopt_notes.linalg import eigen, lean, stochastic
from jaxopt_notes.linalg.dense import QUICK
from jaxopt_notes.linalg.lanczos import VECTORS_PER_ROW

MAX_PRODUCTS = 3000

_NOT_FINITE = "The loss or its derivatives are NaN or infinite here."


def _listed(values: jax.Array, digits: int) -> str:
    shown = ", ".join(f"{value:.{digits}g}" for value in values[:10].tolist())
    return shown + (", …" if len(values) > 10 else "")


@result
class Eigenpairs:
    """Extreme eigenvalues and their eigenvectors, the most extreme first.

    >>> pairs = jn.hessian(lambda x: x[0] ** 2 - 3 * x[1] ** 2, [0, 0]).eigenpairs(1, "smallest")
    >>> print(pairs.values, abs(pairs.vector(0)), pairs.converged)
    [-6.] [0. 1.] True
    """

    converged: jax.Array
    """Whether every residual meets the tolerance and no more extreme eigenvalue was missed."""
    values: jax.Array
    vectors: Tree
    """A tree like the parameters, each leaf with a leading axis over the orthonormal vectors."""
    residuals: jax.Array
    """‖H·v − λ·v‖ for each pair. There is an eigenvalue within that distance of λ."""
    products: jax.Array
    is_noisy: jax.Array
    """Whether half precision in the function kept a residual above the tolerance."""
    scale: jax.Array
    """A lower bound of ‖H‖."""

    def vector(self, index: int) -> Tree:
        """The eigenvector at that ``index``, shaped like the parameters."""
        index = range(self.values.shape[-1])[index]
        return jax.tree.map(lambda leaf: leaf[index], self.vectors)

    def _describe(self) -> str:
        if jnp.isnan(self.values).any():
            return f"No eigenvalues. {_NOT_FINITE}"
        verdict = "Converged" if self.converged else "NOT converged"
        advice = "" if self.converged else "\n  Raise max_products or the tolerance."
        if self.is_noisy:
            advice = "\n  That is as far as the half precision inside the function allows."
        return (
            f"{verdict} after {self.products} products.\n"
            f"  eigenvalues  {_listed(self.values, 5)}\n"
            f"  residuals    {_listed(self.residuals, 2)}{advice}"
        )


@result
class Density:
    """The distribution of the eigenvalues, as weighted points.

    >>> density = jn.hessian(lambda x: x[0] ** 2 - 3 * x[1] ** 2, [0, 0]).density()
    >>> print(density.nodes.ravel(), density.weights.ravel())
    [-6.  2.] [0.5 0.5]
    """

    products: jax.Array
    nodes: jax.Array
    weights: jax.Array
    """They sum to 1, so Σ weight·f(node) estimates the mean of f over the eigenvalues."""

    def __call__(self, at: Any, width: Any = None) -> jax.Array:
        """The density smoothed by a Gaussian, whose ``width`` defaults to 1% of the range."""
        if width is None:
            width = 0.01 * jnp.maximum(jnp.ptp(self.nodes), trees.nonzero(abs(self.nodes).max()))
        width = checks.positive("width", width)
        distances = (jnp.asarray(at)[..., None] - self.nodes) / width
        return (jnp.exp(-(distances**2) / 2) * self.weights).sum(-1) / width / math.tau**0.5

    def _describe(self) -> str:
        if jnp.isnan(self.nodes).any():
            return f"No spectral density. {_NOT_FINITE}"
        return (
            f"Spectral density from {self.products} products.\n"
            f"  range  {self.nodes.min():.4g} to {self.nodes.max():.4g}\n"
            f"  mean   {self.nodes @ self.weights:.4g}"
        )


def accuracy_of(objective: Objective, tolerance: Any) -> eigen.Accuracy:
    eps, tiny = objective.eps, float(jnp.finfo(objective.dtype).tiny)
    return eigen.Accuracy(eps**0.5 if tolerance is None else tolerance, eps, tiny, objective.noise)


def eigenpairs(
    objective: Objective,
    k: int,
    which: eigen.Which,
    tolerance: Any,
    *,
    key: jax.Array,
    max_products: int = MAX_PRODUCTS,
    max_bytes: float | None = None,
    method: Method = "auto",
    by: Rescaling | None = None,
) -> Eigenpairs:
    most, fewest = (VECTORS_PER_ROW * min(rows, objective.size) for rows in eigen.rows_for(k))
    needs = Needs(lean=2 * k + 3, in_program=fewest, fastest=most)
    way = way_of(objective, method, max(QUICK, 6 * k), needs, max_bytes, (key, tolerance, by))
    limits = accuracy_of(objective, tolerance), max_products, most_bytes(max_bytes)
    return _eigenpairs(objective, way, key, k, which, *limits, by=by)


@either_way
def _eigenpairs(
    matrix: InProgram | Lean,
    is_dense: bool,
    k: int,
    which: eigen.Which,
    accuracy: eigen.Accuracy,
    max_products: int,
    max_bytes: int,
) -> Eigenpairs:
    if isinstance(matrix, Lean):
        pairs = lean.eigenpairs(matrix, k, which, accuracy, max_products)
        vectors = _stacked([*map(matrix.tree, pairs.vectors)])
    else:
        if is_dense:
            pairs = eigen.of_matrix(matrix.dense(), k, which, accuracy)
        else:
            limits = max_products, max_bytes, matrix.key
            pairs = eigen.of_product(matrix.product, matrix.point, k, which, accuracy, *limits)
        vectors = jax.vmap(matrix.tree)(pairs.vectors)
    found = pairs.values, vectors, pairs.residuals, pairs.products
    return Eigenpairs(pairs.converged, *found, pairs.is_noisy, pairs.scale)


@compiled
def _stacked(vectors: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *vectors)


@either_way
def density(matrix: InProgram | Lean, is_dense: bool, steps: int, probes: int) -> Density:
    if isinstance(matrix, InProgram) and is_dense:
        nodes, _ = eigen.eigh(matrix.dense())
        return Density(jnp.int32(matrix.size), nodes, jnp.full_like(nodes, 1 / matrix.size))
    nodes, weights = stochastic.gauss_rules(stochastic.tridiagonals(matrix, steps, probes))
    return Density(jnp.int32(steps * probes), nodes.ravel(), weights.ravel() / probes)
