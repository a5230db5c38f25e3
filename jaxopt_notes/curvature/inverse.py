"""Products with the inverse of a damped operator."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import HasStatus, Status, result
from jaxopt_notes._core.trees import Tree
from jaxopt_notes.curvature.products import InProgram, Lean, either_way
from jaxopt_notes.linalg import minres, vectors
from jaxopt_notes.linalg.dense import ScaledEigh
from jaxopt_notes.linalg.lanczos import ROUNDING

_MOST_LEFT = 1e-2  # of the right-hand side: rounding that excuses more shows a singular matrix

_ADVICE = {
    Status.OUT_OF_STEPS: "Raise max_products or the damping.",
    Status.STALLED: "The matrix is singular in this precision; raise the damping.",
    Status.NON_FINITE: "The loss, its derivatives or the vector are NaN or infinite.",
}


@result
class InverseProduct(HasStatus):
    """The outcome of ``H.solve``.

    >>> jn.hessian(lambda x: x @ x, [0, 0]).solve([4, 8], damping=2)
    Solved after 2 products, to a residual of 0.
    """

    code: jax.Array
    params: Tree
    """(H + damping)⁻¹ times the tree that was given."""
    residual: jax.Array
    """‖(H + damping)·params − tree‖ / ‖tree‖, from a product of its own."""
    products: jax.Array

    def _describe(self) -> str:
        verdict = "Solved" if self.success else "NOT solved"
        text = f"{verdict} after {self.products} products, to a residual of {self.residual:.2g}."
        return text if self.success else f"{text}\n  {_ADVICE[self.status]}"


@either_way
def solve(
    matrix: InProgram | Lean,
    is_dense: bool,
    tree: Tree,
    damping: Any,
    tolerance: Any,
    max_products: int,
    noise: float,
) -> InverseProduct:
    b = matrix.vector(tree)
    if isinstance(matrix, InProgram) and is_dense:
        dense = matrix.dense() + damping * jnp.eye(matrix.size, dtype=matrix.dtype)
        modes = ScaledEigh.of(dense, matrix.eps)
        kept = abs(modes.values) > modes.rounding
        x = jnp.where(kept, modes.vectors @ b / modes.values, 0) @ modes.vectors
        products, terms = jnp.int32(matrix.size), trees.norm(abs(dense) @ abs(x))
    else:
        x, steps, scale = minres.solve(matrix, b, damping, tolerance / 2, max_products - 1)
        products, terms = steps + 1, scale * vectors.norm(x)
    left = vectors.add(vectors.add(matrix.product(x), damping, x), -1.0, b)
    length = trees.nonzero(vectors.norm(b))
    residual, rounding = (
        vectors.norm(left) / length,
        (ROUNDING * matrix.eps + noise) * terms / length,
    )
    cases = {
        Status.NON_FINITE: ~jnp.isfinite(residual),
        Status.SUCCESS: residual <= tolerance + jnp.minimum(rounding, _MOST_LEFT + noise),
        Status.OUT_OF_STEPS: (products >= max_products) & (not is_dense),
    }
    code = jnp.select([*cases.values()], [*cases], Status.STALLED).astype(jnp.int32)
    return InverseProduct(code, matrix.tree(x), residual, products)
