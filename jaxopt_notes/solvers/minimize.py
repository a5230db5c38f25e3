"""``minimize``, and what the other solvers share with it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.compilation import precise
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes.solvers import loop
from jaxopt_notes.solvers.constrained import augmented
from jaxopt_notes.solvers.constrained.constraints import Constraint, Constraints, Given
from jaxopt_notes.solvers.implicit import as_root, detached
from jaxopt_notes.solvers.inspection import DENSE_UP_TO
from jaxopt_notes.solvers.methods.proximal_gradient import proximal_gradient
from jaxopt_notes.solvers.methods.recipes import LBFGS, bfgs, newton
from jaxopt_notes.solvers.result import Result
from jaxopt_notes.solvers.surface import Surface
from jaxopt_notes.solvers.task import Task
from jaxopt_notes.transforms.value import Link, rule_of

MAX_STEPS = 5000
_BFGS, _NEWTON, _PROXIMAL = bfgs(), newton(), proximal_gradient()
_BFGS_UP_TO = 10  # its matrix is then smaller than the history of L-BFGS


def options(
    task: Task, max_steps: Any, tolerance: Any, escape_saddles: bool, record_path: bool
) -> loop.Options:
    max_steps = min(checks.count("max_steps", max_steps, minimum=0), 2**31 - 2)
    path_length = (max_steps + 1) * bool(record_path)
    if record_path:
        x0 = task.x0
        checks.matrix_fits(path_length, x0.size, x0.dtype, "lower max_steps to record the path")
    tolerance = None if tolerance is None else checks.positive("tolerance", tolerance)
    return loop.Options(np.int32(max_steps), tolerance, bool(escape_saddles), path_length)


def minimize(
    f: Callable[..., Any],
    x0: Tree,
    method: Link | None = None,
    args: Any = (),
    *,
    bounds: Any = None,
    equalities: Constraint = None,
    inequalities: Constraint = None,
    penalty: Any = None,
    projection: Callable[[Tree], Tree] | None = None,
    only: Selection = None,
    max_steps: int = MAX_STEPS,
    tolerance: float | None = None,
    escape_saddles: bool = True,
    record_path: bool = False,
) -> Result:
    """Find a local minimum of ``f(params, *args)``, starting from the pytree ``x0``.

    When the method slows down, the point is judged by its Newton step, which also finishes the
    job. Success means that this step is negligible, that the constraints hold, and that no negative
    curvature was found. It works under ``jit`` and ``vmap``, and the solution has derivatives with
    respect to ``args``, the bounds and the penalty's strength.

    Args:
        method: Any method or first-order optimizer. The default is ``lbfgs()``; ``bfgs()`` for up
            to 10 free parameters; ``newton()`` for up to 64 with equalities or inequalities; and
            ``proximal_gradient()``, and no other, for a penalty or a projection.
        bounds: ``(lower, upper)``, each a number or a tree like the parameters, with infinity or
            ``None`` for no bound. No function is evaluated outside them.
        equalities: A function h(params, *args) whose values must be 0, or a list of such.
        inequalities: Likewise, with values that must be 0 or less.
        penalty: One of ``jn.regularizers``, added to f through its prox so that zeros are exact.
        projection: A function from parameters to the nearest allowed ones, such as one of
            ``optax.projections``.
        only: Path patterns for the leaves to vary. The others stay as they are.
        tolerance: For the Newton step relative to each parameter, before that step is taken. The
            default is the root of the precision.
        escape_saddles: Whether to look for negative curvature at the end, step off, and go on.
        record_path: Whether to keep every point in ``result.path``.

    >>> found = jn.minimize(lambda p: 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2, [-1.2, 1])
    >>> print(found.success, found.params.round(4))
    True [1. 1.]
    >>> found = jn.minimize(jnp.sum, [1, 0], equalities=lambda p: p @ p - 2)
    >>> print(found.params.round(4), found.multipliers.equalities.round(4))
    [-1. -1.] 0.5
    """
    task, given = Task.of(f, x0, args, bounds, only), Given.of(equalities, inequalities)
    chosen = options(task, max_steps, tolerance, escape_saddles, record_path)
    check_proximal(penalty, projection)
    if penalty is not None or projection is not None:
        _check_combination(task, given, method, penalty)
        method = _PROXIMAL
    method = _default(task, given) if method is None else method
    if given:
        return task.whole(_constrained(task, given, method, chosen))
    return task.whole(_minimize(task, method, chosen, penalty, projection))


def _default(task: Task, given: Given) -> Link:
    size = task.coordinates.size
    if given and size <= DENSE_UP_TO:
        return _NEWTON
    return _BFGS if task.bounds is None and size <= _BFGS_UP_TO else LBFGS


def check_proximal(penalty: Any, projection: Any) -> None:
    if penalty is not None and projection is not None:
        raise ValueError("a penalty cannot be combined with a projection")
    if penalty is not None and not hasattr(penalty, "prox"):
        raise TypeError(f"the penalty needs a prox, as jn.regularizers have, but is {penalty!r}")
    if projection is not None and not callable(projection):
        raise TypeError(f"projection must be a function of the parameters, not {projection!r}")


def _check_combination(task: Task, given: Given, method: Link | None, penalty: Any) -> None:
    what = "a projection" if penalty is None else f"the penalty {penalty!r}"
    if given:
        raise ValueError(f"{what} cannot be combined with equalities or inequalities")
    if task.bounds is not None and not getattr(penalty, "separable", False):
        raise ValueError(f"{what} cannot be combined with bounds; l1, ridge and elastic_net can")
    if method is not None and method != _PROXIMAL:
        raise ValueError(f"{what} needs method=proximal_gradient(), which is its default")


@precise
def _minimize(
    task: Task, method: Link, chosen: loop.Options, penalty: Any, projection: Any
) -> Result:
    region = task.region(penalty, projection)
    x, found = run(task, Surface(task.scalar, region=region), method, chosen)
    if task.bounds is None or not region.smooth:
        return found
    multipliers, active = Constraints.of(task, Given(None, None)).report(x, x[:0])
    return replace(found, multipliers=multipliers, active=active)


def run(
    task: Task, surface: Surface, method: Link, chosen: loop.Options
) -> tuple[jax.Array, Result]:
    """Minimize over a surface. Returns the flat solution and the result."""
    region, rule = surface.region, rule_of(method)
    outcome = detached(lambda: loop.solve(surface, task.x0, rule, task.coordinates, chosen))
    code = _code(task, outcome)
    x = as_root(
        lambda found: region.conditions(jax.grad(surface.value), found),
        outcome.best.x,
        code,
        definite=region.smooth,
    )
    return x, _result(task, lambda x: surface.value(x) + region.penalty(x), x, code, outcome)


@precise
def _constrained(task: Task, given: Given, method: Link, chosen: loop.Options) -> Result:
    constraints, size = Constraints.of(task, given), task.coordinates.size
    if not constraints.equal.size:
        raise ValueError("the equalities and inequalities return no values")
    outcome, y = detached(lambda: augmented.solve(constraints, rule_of(method), chosen))

    def conditions(found: jax.Array) -> Callable[[jax.Array], jax.Array]:
        saddle = constraints.saddle_function((found[size:] > 0) | constraints.equal)
        return constraints.widened(task.box).conditions(jax.grad(saddle), found)

    code = _code(task, outcome)
    point = as_root(conditions, jnp.append(outcome.best.x, y), code, definite=False)
    x, y = point[:size], point[size:]
    multipliers, active = constraints.report(x, y)
    found = _result(task, task.scalar, x, code, outcome)
    violation = constraints.excess(task.coordinates.flat(found.params)).max()
    return replace(found, multipliers=multipliers, active=active, violation=violation)


def _code(task: Task, outcome: loop.Outcome) -> jax.Array:
    if task.bounds is None:
        return outcome.code
    return jnp.where((task.box.lower <= task.box.upper).all(), outcome.code, Status.INFEASIBLE)


def _result(
    task: Task, objective: Callable[..., Any], x: jax.Array, code: jax.Array, outcome: loop.Outcome
) -> Result:
    params = task.params(x)
    if any(leaf.dtype.itemsize < 4 for leaf in jax.tree.leaves(params)):
        value = objective(task.coordinates.flat(params))  # rounding has moved the point
    else:
        value = trees.valued(objective(x), outcome.best.value)
    path = jax.vmap(task.coordinates.tree)(outcome.path) if len(outcome.path) else None
    return Result(code, params, value, outcome.steps, outcome.evaluations, path)
