"""The one result of all solvers."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import HasStatus, Status, result
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.objective import Objective

_MOST_ROWS = 40
_HEADLINES = {
    Status.SUCCESS: "Solved",
    Status.OUT_OF_STEPS: "NOT solved: out of steps. Raise max_steps, or try a second-order method",
    Status.STALLED: "NOT solved: no step makes progress: a kink, or too few digits (try float64)",
    Status.NON_FINITE: "NOT solved: a value or a derivative is not finite, or the steps diverged",
    Status.UNBOUNDED: "NOT solved: the function seems to fall without limit",
    Status.NEGATIVE_CURVATURE: "NOT solved: the matrix is not positive definite",
    Status.INFEASIBLE: "NOT solved: the constraints or equations conflict, at least near here",
    Status.PLATEAU: "NOT solved: the function levels off. Start elsewhere, or add a penalty",
}


class Multipliers(NamedTuple):
    """One number for each constraint, in L = f + λ·h + μ·g + a·(lower − x) + b·(x − upper).

    Each is shaped as its function's value, or for bounds as the parameters; ``None`` if absent.
    Loosening a constraint by δ lowers the optimum by δ times its multiplier.

    >>> found = jn.minimize(jnp.square, 3.0, inequalities=lambda x: 1 - x)
    >>> print(found.multipliers.inequalities.round(4), found.active.inequalities)
    2.0 True
    """

    equalities: Tree = None
    inequalities: Tree = None
    lower: Tree = None
    upper: Tree = None


@result
class Result(HasStatus):
    """What a solver found.

    >>> found = jn.linear_least_squares([[1, 1], [1, 1]], [2, 2])
    >>> print(found.status.name, found.params.round(4), found.rank)
    SUCCESS [1. 1.] 1
    """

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
    multipliers: Multipliers | None = None
    """For bounds, equalities and inequalities."""
    active: Multipliers | None = None
    """In the same form, whether each of those holds with equality."""
    violation: jax.Array | None = None
    """The most by which an equality or an inequality fails; for ``find_root``, the largest |F|."""
    gap: jax.Array | None = None
    """For ``dual_ascent``, the value less that of the dual function."""
    primal_residual: jax.Array | None = None
    """For ``admm``, ‖Ax − z‖."""
    dual_residual: jax.Array | None = None
    """For ``admm``, ‖∇f(x) + Aᵀy‖."""
    polish_steps: jax.Array | None = None
    """How many of the steps were not the method's: Newton steps, and steps off a saddle."""
    covariance: jax.Array | None = None
    """For statistical fits, a matrix over the varied numbers in the order of ``ravel_pytree``."""

    def _describe(self) -> str:
        lines = [f"{_HEADLINES[self.status]}.", f"  value   {self.value:.8g}"]
        is_fit = self.standard_errors is not None
        lines += _table(self) if is_fit else [f"  params  {_brief(self.params)}"]
        for name in ("violation", "gap", "primal_residual", "dual_residual"):
            if getattr(self, name) is not None:
                lines.append(f"  {name.replace('_', ' '):7} {getattr(self, name):.3g}")
        return "\n".join([*lines, f"  after {self.steps} steps and {self.evaluations} evaluations"])


def whole(objective: Objective, found: Result) -> Result:
    """A result for the moving leaves, with the other leaves put back."""
    return dataclasses.replace(found, params=objective.whole(found.params))


def _table(found: Result) -> list[str]:
    """A row for each number that was varied."""
    params, rows = trees.named(found.params), [("parameter", "estimate", "standard error", "")]
    sides = [trees.named(side) for side in found.active[2:]] if found.active else []
    errors = trees.named(found.standard_errors)
    for name, leaf in errors.items():
        values, leaf = np.asarray(params[name]), np.asarray(leaf)
        for index in itertools.islice(np.ndindex(leaf.shape), _MOST_ROWS + 1 - len(rows)):
            label = name.replace("(root)", "x") + (str([*index]) if index else "")
            note = "at a bound" * any(bool(side[name][index]) for side in sides)
            rows.append((label, f"{values[index].item():.6g}", f"{leaf[index].item():.3g}", note))
    a, b, c = (max(len(row[i]) for row in rows) for i in range(3))
    lines = [f"  {w:{a}}  {x:>{b}}  {y:>{c}}  {z}".rstrip() for w, x, y, z in rows]
    hidden = sum(leaf.size for leaf in errors.values()) + 1 - len(rows)
    return lines + [f"  … and {hidden:,} more"] * (hidden > 0)


def _brief(tree: Tree) -> str:
    def show(leaf: Any) -> str:
        text = np.array2string(np.asarray(leaf), precision=6, threshold=8, edgeitems=2)
        return " ".join(text.split())

    leaves = jax.tree.leaves(tree)
    return ", ".join(map(show, leaves[:4])) + (", …" if len(leaves) > 4 else "")
