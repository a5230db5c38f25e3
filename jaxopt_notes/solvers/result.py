"""The one result of all solvers."""

from typing import Any

import jax
import numpy as np

from jaxopt_notes._results import HasStatus, Status, result
from jaxopt_notes._tree import Tree

_HEADLINES = {
    Status.SUCCESS: "Solved",
    Status.OUT_OF_STEPS: "NOT solved: out of steps. Raise max_steps, or try a second-order method",
    Status.STALLED: "NOT solved: no step makes progress. Try float64, or rescale the variables",
    Status.NON_FINITE: "NOT solved: NaN or infinity at the start, or the steps diverged",
    Status.UNBOUNDED: "NOT solved: the function seems to fall without limit",
    Status.NEGATIVE_CURVATURE: "NOT solved: the matrix is not positive definite",
}


@result
class Result(HasStatus):
    """What a solver found."""

    code: jax.Array
    params: Tree
    """The solution; after a failure, the best point seen."""
    value: jax.Array
    """The objective at ``params``."""
    steps: jax.Array
    evaluations: jax.Array
    """Of the function with its gradient. Products with the Hessian are not counted."""
    path: Tree = None
    """If recorded: the start and each step along a leading axis, padded with the last point."""
    standard_errors: Tree = None
    """For statistical fits, a tree like ``params``."""
    rank: jax.Array | None = None
    """For least squares, the rank of the matrix or of the Jacobian."""

    def _describe(self) -> str:
        lines = [
            f"{_HEADLINES[self.status]}.",
            f"  value   {self.value:.8g}",
            f"  params  {_brief(self.params)}",
        ]
        if self.standard_errors is not None:
            lines.append(f"  errors  {_brief(self.standard_errors)}")
        return "\n".join([*lines, f"  after {self.steps} steps and {self.evaluations} evaluations"])


def _brief(tree: Tree) -> str:
    def show(leaf: Any) -> str:
        return np.array2string(np.asarray(leaf), precision=6, threshold=8, max_line_width=1000)

    leaves = jax.tree.leaves(tree)
    return ", ".join(map(show, leaves[:4])) + (", …" if len(leaves) > 4 else "")
