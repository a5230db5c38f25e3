"""The second-order model of a function."""

import jax
from jax.sharding import Mesh

from jaxopt_notes._core import _data
from jaxopt_notes._core.results import result
from jaxopt_notes._core.trees import Tree, norm
from jaxopt_notes._objective.objective import Loss
from jaxopt_notes.curvature.operators import Curvature, hessian
from jaxopt_notes.curvature.problem import Problem, analysis


@result
class Taylor:
    """f(x) + gᵀd + ½·dᵀHd, with d the way from x to the point that it is called with.

    >>> model = jn.taylor(jnp.exp, 0.0)
    >>> print(model.value, model.gradient, model(1.0))
    1.0 1.0 2.5
    """

    value: jax.Array
    gradient: Tree
    hessian: Curvature

    def __call__(self, point: Tree) -> jax.Array:
        return _evaluate(self.hessian.problem, self.value, self.gradient, _data.with_arrays(point))

    def _describe(self) -> str:
        return (
            f"Second-order model in {self.hessian.shape[0]:,} parameters.\n"
            f"  value     {self.value:.6g}\n"
            f"  gradient  {norm(self.gradient):.3g}"
        )


def taylor(
    f: Loss, x: Tree, data: Tree = None, batch_size: int | None = None, *, mesh: Mesh | None = None
) -> Taylor:
    """The quadratic that matches ``f`` at ``x``. It is matrix-free, and can be differentiated.

    >>> model = jn.taylor(jnp.exp, 0.0)
    >>> print(model(1.0))
    2.5
    """
    operator = hessian(f, x, data, batch_size, mesh=mesh)
    return Taylor(*_value_and_gradient(operator.problem), operator)


@analysis
def _value_and_gradient(problem: Problem) -> tuple[jax.Array, Tree]:
    local = problem.at(problem.point)
    return local.value, problem.tree(local.gradient)


@analysis
def _evaluate(problem: Problem, value: jax.Array, gradient: Tree, point: Tree) -> jax.Array:
    way = problem.flat(point) - problem.point
    curve = problem.at(problem.point).product(way)
    return value + way @ (problem.flat(gradient) + curve / 2)
