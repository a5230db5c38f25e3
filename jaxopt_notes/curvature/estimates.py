"""Sums over the whole spectrum: the trace, the diagonal and the log-determinant."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.results import result
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.curvature.products import InProgram, Lean, either_way
from jaxopt_notes.linalg import eigen, stochastic, vectors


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


def _exactly(matrix: Any, value: Tree) -> Estimate:
    return Estimate(jnp.int32(matrix.size), value, each(lambda x: 0 * abs(x), value))


@either_way
def diagonal(matrix: InProgram | Lean, is_dense: bool, probes: int) -> Estimate:
    if isinstance(matrix, InProgram) and is_dense:
        return _exactly(matrix, matrix.tree(jnp.diag(matrix.dense())))
    return Estimate(
        jnp.int32(probes), *map(matrix.tree, stochastic.hutchinson(matrix, lambda x: x, probes))
    )


@compiled
def _by_leaf(tree: Tree) -> Tree:
    """A complex number stands for two real ones."""
    return each(lambda x: (x.real + x.imag).sum() if trees.is_complex(x) else x.sum(), tree)


_total = compiled(trees.total)


@either_way
def trace(
    matrix: InProgram | Lean, is_dense: bool, probes: int, by_leaf: bool, deflates: bool
) -> Estimate:
    def sums(diagonal: vectors.Vector) -> Tree:
        return _by_leaf(matrix.tree(diagonal)) if by_leaf else _total(diagonal)

    if isinstance(matrix, InProgram) and is_dense:
        return _exactly(matrix, sums(jnp.diag(matrix.dense())))
    estimator: Any = stochastic.deflated if deflates else stochastic.hutchinson
    return Estimate(jnp.int32(probes), *estimator(matrix, sums, probes))


@either_way
def logdet(
    matrix: InProgram | Lean, is_dense: bool, damping: Any, steps: int, probes: int
) -> tuple[Estimate, jax.Array]:
    """Also the smallest eigenvalue seen. The estimate is NaN unless the damping outweighs it."""
    if isinstance(matrix, InProgram) and is_dense:
        values, _ = eigen.eigh(matrix.dense())
        return _exactly(matrix, jnp.log(values + damping).sum()), values[0]
    value, error, smallest = _mean_logarithm(
        stochastic.tridiagonals(matrix, steps, probes), damping
    )
    size = float(matrix.size)
    return Estimate(jnp.int32(steps * probes), size * value, size * error), smallest


@compiled
def _mean_logarithm(found: jax.Array, damping: Any) -> tuple[jax.Array, ...]:
    """By stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017).

    The rule errs on the high side. Its change since half the steps is counted into the error.
    """
    probes, steps, _ = found.shape
    rules = [*map(stochastic.gauss_rules, (found, found[:, : -(-steps // 2)]))]
    samples, rough = ((weights * jnp.log(nodes + damping)).sum(1) for nodes, weights in rules)
    error = jnp.hypot(samples.std(ddof=1) / probes**0.5, (samples - rough).mean())
    return samples.mean(), error, rules[0][0].min()
