"""What can be learnt of an operator's spectrum: the results, and the programs that find them."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.results import result
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.linalg import eigen, stochastic
from jaxopt_notes.linalg.dense import matrix_of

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

    def vector(self, index: int) -> Tree:
        """One eigenvector, shaped like the parameters."""
        index = range(self.values.shape[-1])[index]
        return jax.tree.map(lambda leaf: leaf[index], self.vectors)

    def _describe(self) -> str:
        if jnp.isnan(self.values).any():
            return f"No eigenvalues. {_NOT_FINITE}"
        verdict = "Converged" if self.converged else "NOT converged"
        advice = "" if self.converged else "\n  Raise max_products or the tolerance."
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


@result
class Estimate:
    """A number, or a tree of numbers, with standard errors. They are 0 where it is exact.

    >>> trace = jn.hessian(lambda x: x[0] ** 2 - 3 * x[1] ** 2, [0, 0]).trace()
    >>> print(trace.value, trace.standard_error)
    -4.0 0.0
    """

    products: jax.Array
    value: Tree
    standard_error: Tree

    def __float__(self) -> float:
        return float(self.value)

    def _describe(self) -> str:
        if trees.is_array(self.value) and self.value.ndim == 0:
            return f"{self.value:.6g} ± {self.standard_error:.2g}, from {self.products} products"
        return f"From {self.products} products: {self.value}\n± {self.standard_error}"


def extreme_pairs(
    objective: Objective,
    k: int,
    which: eigen.Which,
    tolerance: float | None,
    max_products: int,
    max_bytes: int,
    is_dense: bool,
    key: jax.Array,
) -> eigen.Pairs:
    x, eps = objective.point, objective.eps
    product = objective.at(x).product
    accuracy = eigen.Accuracy(eps**0.5 if tolerance is None else tolerance, eps)
    if is_dense:
        return eigen.of_matrix(matrix_of(product, x), k, which, accuracy)
    return eigen.of_product(product, x, k, which, accuracy, max_products, max_bytes, key)


@analysis
def eigenpairs(objective: Objective, *options: Any) -> Eigenpairs:
    pairs = extreme_pairs(objective, *options)
    vectors = jax.vmap(objective.tree)(pairs.vectors)
    return Eigenpairs(pairs.converged, pairs.values, vectors, pairs.residuals, pairs.products)


@analysis
def density(
    objective: Objective, steps: int, probes: int, is_dense: bool, key: jax.Array
) -> Density:
    x = objective.point
    product = objective.at(x).product
    if is_dense:
        nodes, _ = eigen.eigh(matrix_of(product, x))
        return Density(jnp.int32(x.size), nodes, jnp.full_like(nodes, 1 / x.size))
    nodes, weights = jax.lax.map(
        lambda key: stochastic.quadrature(product, x, steps, key), jax.random.split(key, probes)
    )
    return Density(jnp.int32(steps * probes), nodes.ravel(), weights.ravel() / probes)


@analysis
def diagonal_and_trace(
    objective: Objective, probes: int, is_dense: bool, key: jax.Array
) -> tuple[Estimate, Estimate]:
    x = objective.point
    product = objective.at(x).product
    if is_dense:
        diagonal = jnp.diag(matrix_of(product, x))
        mean = jnp.append(diagonal, diagonal.sum())
        error, products = 0 * abs(mean), jnp.int32(x.size)
    else:
        mean, error = stochastic.diagonal_and_trace(product, x, probes, key)
        products = jnp.int32(probes)
    return (
        Estimate(products, objective.tree(mean[:-1]), objective.tree(error[:-1])),
        Estimate(products, mean[-1], error[-1]),
    )
