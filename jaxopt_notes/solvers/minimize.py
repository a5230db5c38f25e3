"""``minimize``, and what the other solvers share with it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.mending import may_need_mending
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.linalg.dense import STEP, is_dense
from jaxopt_notes.solvers import loop, shortcut
from jaxopt_notes.solvers.bounds import bounded
from jaxopt_notes.solvers.constrained import augmented, interior
from jaxopt_notes.solvers.constrained.constraints import (
    Constraint,
    Constraints,
    Given,
    has_shortcut,
)
from jaxopt_notes.solvers.implicit import as_root, detached
from jaxopt_notes.solvers.methods.proximal_gradient import proximal_gradient
from jaxopt_notes.solvers.methods.recipes import LBFGS, bfgs, newton
from jaxopt_notes.solvers.regions import Box, Proximal, Region
from jaxopt_notes.solvers.result import Result, whole
from jaxopt_notes.solvers.surface import Surface
from jaxopt_notes.transforms.captures import traced_link
from jaxopt_notes.transforms.value import Link, rule_of

Stage = tuple[loop.Outcome, Any]

MAX_STEPS = 5000
_BFGS, _NEWTON, _PROXIMAL = bfgs(), newton(), proximal_gradient()
_NEWTON_STEPS_PER_ROUND = 50  # beyond that, steps on the KKT system do better


def options(
    objective: Objective, max_steps: Any, tolerance: Any, escape_saddles: bool, record_path: bool
) -> loop.Options:
    max_steps = min(checks.count("max_steps", max_steps, minimum=0), 2**31 - 2)
    path_length = (max_steps + 1) * bool(record_path)
    if record_path:
        advice = "lower max_steps to record the path"
        checks.matrix_fits(path_length, objective.size, objective.dtype, advice)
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
    data: Tree = None,
    batch_size: int | None = None,
    only: Selection = None,
    mesh: Mesh | None = None,
    max_steps: int = MAX_STEPS,
    tolerance: float | None = None,
    escape_saddles: bool = True,
    polish: bool = True,
    record_path: bool = False,
) -> Result:
    """Find a local minimum of ``f(params, *args)``, starting from the pytree ``x0``.

    When the method slows down, the point is judged as ``classify`` and ``check_kkt`` judge one.
    Success means that its Newton step is negligible, that the constraints hold, and that no way
    down was found. It works under ``jit`` and ``vmap``, and the solution has derivatives with
    respect to ``args``, the bounds and the penalty's strength.

    Args:
        method: Any method or first-order optimizer. By default, Newton's method is tried first
            where its matrix pays, and then a quasi-Newton method in variables of equal curvature.
            A penalty or a projection takes ``proximal_gradient()``, and no other.
        bounds: ``(lower, upper)``, each a number or a tree like the parameters, with infinity or
            ``None`` for no bound. No function is evaluated outside them.
        equalities: A function h(params, *args) whose values must be 0, or a list of such.
        inequalities: Likewise, with values that must be 0 or less.
        penalty: One of ``jn.regularizers``, added to f through its prox so that zeros are exact.
        projection: A function from parameters to the nearest allowed ones, such as one of
            ``optax.projections``.
        data, batch_size, mesh: As for ``hessian``. What is minimized is then the mean of
            ``f(params, batch, *args)`` over all rows. Constraints take no batch.
        only: Path patterns for the leaves to vary. The others stay as they are.
        tolerance: For the Newton step relative to each parameter, before that step is taken. The
            default is 1.5e-8 in float64 and 2e-5 in float32.
        escape_saddles: Whether to look for negative curvature at the end, step off, and go on.
        polish: Whether Newton steps, and steps off a saddle, may help the method. Without them
            only the method moves the point, as a comparison of methods needs.
        record_path: Whether to keep every point in ``result.path``.

    Nocedal and Wright, chapters 6, 17 and 19: https://doi.org/10.1007/978-0-387-40065-5

    >>> found = jn.minimize(lambda p: 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2, [-1.2, 1])
    >>> print(found.success, found.params.round(4))
    True [1. 1.]
    >>> found = jn.minimize(jnp.sum, [1, 0], equalities=lambda p: p @ p - 2)
    >>> print(found.params.round(4), found.multipliers.equalities.round(4))
    [-1. -1.] 0.5
    """
    objective = Objective.of(f, x0, data, batch_size, args=args, only=only, mesh=mesh)
    region, given = bounded(objective, bounds, x0), Given.of(equalities, inequalities)
    chosen = options(objective, max_steps, tolerance, escape_saddles, record_path)
    chosen = chosen._replace(polish=bool(polish), equilibrate=method is None)
    check_proximal(penalty, projection)
    if penalty is not None or projection is not None:
        _check_combination(region, given, method, penalty)
        method, region = _PROXIMAL, Proximal.of(penalty, projection, objective.coordinates, region)
    is_default = method is None and chosen.polish
    if method is not None:
        method = traced_method(method, objective.params)
    if given:
        traced = given.traced(objective)
        chosen = chosen._replace(shortcut=is_default and has_shortcut(objective, traced))
        return solved(_constrained, objective, region, method, traced, chosen=chosen)
    chosen = chosen._replace(shortcut=is_default and is_dense(objective.size, STEP))
    method = _default(objective, region) if method is None else method
    return solved(_minimize, objective, region, method, chosen=chosen)


def solved(
    solver: Callable[..., Result],
    objective: Objective,
    *args: Any,
    chosen: loop.Options,
    mends: bool = True,
) -> Result:
    """The user's result. An eager call compiles each stage only after the one before has failed.

    They are the shortcut, the solver loop, and the loop with derivatives mended where they are NaN
    and the function is not. Under ``jit``, the function's operations decide about the last.
    """
    mendable = mends and is_dense(objective.size)
    if not trees.is_traced((objective, args, chosen)):
        found = solver(objective, *args, chosen._replace(rounds=not chosen.shortcut))
        if not trees.is_traced(found):
            chosen, tried = chosen._replace(shortcut=False), chosen.shortcut
            if tried and not found.success:
                found = solver(objective, *args, chosen)
            if mendable and found.status is Status.NON_FINITE and np.isfinite(found.value):
                found = solver(objective, *args, chosen._replace(mend=True))
            return whole(objective, found)
    functions = [x.terms for x in (objective, *args) if isinstance(x, Objective)]
    mend = mendable and any(may_need_mending(fn, objective.point) for fn in functions)
    return whole(objective, solver(objective, *args, chosen._replace(mend=mend)))


def _staged(
    first: Callable[[loop.Options], Stage],
    then: Callable[[loop.Options], Stage],
    chosen: loop.Options,
) -> Stage:
    """The outcome and the multipliers of the shortcut, or else of the loop."""
    if not chosen.shortcut:
        return then(chosen)
    found = first(chosen)
    if not chosen.rounds:
        return found
    solved = found[0].code == Status.SUCCESS
    # Under vmap both branches run, so the loop also gets no steps where it is not needed.
    chosen = chosen._replace(max_steps=jnp.where(solved, 0, chosen.max_steps))
    return jax.lax.cond(solved, lambda: found, lambda: then(chosen))


def traced_method(method: Link, params: Tree) -> Link:
    with jax.default_matmul_precision("highest"):
        return traced_link(method, params)


def _default(objective: Objective, region: Region) -> Link:
    return _BFGS if not isinstance(region, Box) and is_dense(objective.size, STEP) else LBFGS


def check_proximal(penalty: Any, projection: Any) -> None:
    if penalty is not None and projection is not None:
        raise ValueError("a penalty cannot be combined with a projection")
    if penalty is not None and not hasattr(penalty, "prox"):
        raise TypeError(f"the penalty needs a prox, as jn.regularizers have, but is {penalty!r}")
    if projection is not None and not callable(projection):
        raise TypeError(f"projection must be a function of the parameters, not {projection!r}")


def _check_combination(region: Region, given: Given, method: Link | None, penalty: Any) -> None:
    what = "a projection" if penalty is None else f"the penalty {penalty!r}"
    if given:
        raise ValueError(f"{what} cannot be combined with equalities or inequalities")
    if isinstance(region, Box) and not getattr(penalty, "separable", False):
        raise ValueError(f"{what} cannot be combined with bounds; l1, ridge and elastic_net can")
    if method is not None and method != _PROXIMAL:
        raise ValueError(f"{what} needs method=proximal_gradient(), which is its default")


@analysis
def _minimize(objective: Objective, region: Region, method: Link, chosen: loop.Options) -> Result:
    return run(objective, Surface(objective.value, region=region), method, chosen)[1]


def run(
    objective: Objective, surface: Surface, method: Link, chosen: loop.Options
) -> tuple[jax.Array, Result]:
    """Minimize over a surface. Returns the flat solution and the result."""
    region, rule = surface.region, rule_of(method)
    outcome, _ = detached(
        lambda: _staged(
            lambda chosen: (shortcut.solve(surface, objective.point, chosen), None),
            lambda chosen: (
                loop.solve(surface, objective.point, rule, objective.coordinates, chosen),
                None,
            ),
            chosen,
        )
    )
    code = _code(region, outcome)
    x = as_root(
        lambda found: region.conditions(jax.grad(surface.value), found),
        outcome.best.x,
        code,
        definite=region.smooth,
    )
    found = result_of(objective, lambda x: surface.value(x) + region.penalty(x), x, code, outcome)
    if not isinstance(region, Box):
        return x, found
    bounds = Constraints.of(objective, region, None)._replace(f=surface.value)
    multipliers, active = bounds.report(x, x[:0])
    return x, replace(found, multipliers=multipliers, active=active)


@analysis
def _constrained(
    objective: Objective, region: Region, method: Any, given: Objective, chosen: loop.Options
) -> Result:
    constraints, size = Constraints.of(objective, region, given), objective.size
    if not constraints.equal.size:
        raise ValueError("the equalities and inequalities return no values")
    steps = chosen.max_steps
    if method is None and constraints.is_dense and is_dense(size, constraints.products):
        method, steps = _NEWTON, _NEWTON_STEPS_PER_ROUND if chosen.polish else steps
    rule = rule_of(method or LBFGS)
    outcome, y = detached(
        lambda: _staged(
            lambda chosen: interior.solve(constraints, chosen),
            lambda chosen: augmented.solve(constraints, rule, chosen, steps),
            chosen,
        )
    )

    def conditions(found: jax.Array) -> Callable[[jax.Array], jax.Array]:
        saddle = constraints.saddle_function((found[size:] > 0) | constraints.equal)
        return constraints.widened(constraints.box).conditions(jax.grad(saddle), found)

    code = _code(region, outcome)
    point = as_root(conditions, jnp.append(outcome.best.x, y), code, definite=False)
    x, y = point[:size], point[size:]
    multipliers, active = constraints.report(x, y)
    found = result_of(objective, objective.value, x, code, outcome)
    violation = constraints.excess(objective.coordinates.flat(found.params)).max()
    return replace(found, multipliers=multipliers, active=active, violation=violation)


def _code(region: Region, outcome: loop.Outcome) -> jax.Array:
    box = region.within if isinstance(region, Proximal) else region
    if not isinstance(box, Box):
        return outcome.code
    return jnp.where((box.lower <= box.upper).all(), outcome.code, Status.INFEASIBLE)


def result_of(
    objective: Objective,
    f: Callable[..., Any],
    x: jax.Array,
    code: jax.Array,
    outcome: loop.Outcome,
) -> Result:
    params = objective.rounded(x)
    if any(leaf.dtype.itemsize < 4 for leaf in jax.tree.leaves(params)):
        value = f(objective.coordinates.flat(params))  # rounding has moved the point
    else:
        value = trees.straight_through(f(x), outcome.best.value)
    path = jax.vmap(objective.coordinates.tree)(outcome.path) if len(outcome.path) else None
    counts = outcome.steps, outcome.evaluations
    return Result(code, params, value, *counts, path, polish_steps=outcome.polish_steps)
