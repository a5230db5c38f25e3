"""The second-order model of a function."""

from typing import Any

import jax
from jax.sharding import Mesh

from jaxopt_notes._core import inputs
from jaxopt_notes._core.results import result
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree, norm
from jaxopt_notes._objective.calling import Loss
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature.operators import Curvature, hessian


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
        return _evaluate(
            self.hessian.objective,
            self.value,
            self.gradient,
            inputs.with_arrays(point, "the point", inputs.as_array),
        )

    def _describe(self) -> str:
        return (
            f"Second-order model in {self.hessian.shape[0]:,} parameters.\n"
            f"  value     {self.value:.6g}\n"
            f"  gradient  {norm(self.gradient):.3g}"
        )


def taylor(
    f: Loss,
    x: Tree,
    data: Tree = None,
    batch_size: int | None = None,
    *,
    args: Any = (),
    only: Selection = None,
    mesh: Mesh | None = None,
) -> Taylor:
    """The quadratic that matches ``f`` at ``x``. It is matrix-free, and can be differentiated.

    >>> model = jn.taylor(jnp.exp, 0.0)
    >>> print(model(1.0))
    2.5
    """
    operator = hessian(f, x, data, batch_size, args=args, only=only, mesh=mesh)
    return Taylor(*_value_and_gradient(operator.objective), operator)


@analysis
def _value_and_gradient(objective: Objective) -> tuple[jax.Array, Tree]:
    local = objective.at(objective.point)
    return local.value, objective.tree(local.gradient)


@analysis
def _evaluate(objective: Objective, value: jax.Array, gradient: Tree, point: Tree) -> jax.Array:
    way = objective.flat(point) - objective.point
    curve = objective.at(objective.point).product(way)
    return value + way @ (objective.flat(gradient) + curve / 2)
