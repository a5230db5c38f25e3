"""The Lagrangian, the dual function, and solving a problem through its dual."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxopt_notes._core.results import Status
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg.dense import STEP, is_dense
from jaxopt_notes.solvers import loop
from jaxopt_notes.solvers.bounds import bounded
from jaxopt_notes.solvers.constrained.constraints import Constraint, Constraints, Given
from jaxopt_notes.solvers.methods.recipes import LBFGS
from jaxopt_notes.solvers.minimize import MAX_STEPS, options, run, solved, traced_method
from jaxopt_notes.solvers.regions import Box, Region
from jaxopt_notes.solvers.result import Multipliers, Result
from jaxopt_notes.solvers.surface import Surface
from jaxopt_notes.transforms.value import Link


def lagrangian(
    f: Callable[..., Any], *, equalities: Constraint = None, inequalities: Constraint = None
) -> Callable[..., jax.Array]:
    """The function L(params, multipliers, *args) = f + λ·h + μ·g.

    >>> L = jn.lagrangian(jnp.square, inequalities=lambda x: 1 - x)
    >>> print(L(3.0, jn.Multipliers(inequalities=2.0)))
    5.0
    """
    given = Given.of(equalities, inequalities)

    def value(params: Tree, multipliers: Multipliers, *args: Any) -> jax.Array:
        objective = Objective.of(f, params, args=args)
        return _lagrangian(objective, given.traced(objective), multipliers)

    return value


@analysis
def _lagrangian(objective: Objective, given: Objective | None, multipliers: Multipliers) -> Any:
    constraints = Constraints.of(objective, Region(), given)
    return constraints.lagrangian(objective.point, constraints.flat(multipliers))


def dual_function(
    f: Callable[..., Any],
    x0: Tree,
    *,
    bounds: Any = None,
    equalities: Constraint = None,
    inequalities: Constraint = None,
    data: Tree = None,
    batch_size: int | None = None,
    only: Selection = None,
    mesh: Mesh | None = None,
) -> Callable[..., jax.Array]:
    """The function q(multipliers, *args), the least value of the Lagrangian within the bounds.

    For μ ≥ 0 it is a lower bound on the optimum. Each call minimizes from ``x0``, so that holds
    only if the Lagrangian is convex. It is −∞ where that has no minimum, and NaN on a failure.

    >>> q = jn.dual_function(jnp.square, 0.0, inequalities=lambda x: 1 - x)
    >>> print(q(jn.Multipliers(inequalities=1.0)), q(jn.Multipliers(inequalities=2.0)))
    0.75 1.0
    """
    given = Given.of(equalities, inequalities)

    def value(multipliers: Multipliers, *args: Any) -> jax.Array:
        objective = Objective.of(f, x0, data, batch_size, args=args, only=only, mesh=mesh)
        region = bounded(objective, bounds, x0)
        return _dual_value(objective, region, given.traced(objective), multipliers)

    return value


@analysis
def _dual_value(
    objective: Objective, region: Region, given: Objective | None, multipliers: Multipliers
) -> jax.Array:
    constraints = Constraints.of(objective, region, given)
    found = _relaxed(constraints, constraints.flat(multipliers))
    failure = jnp.where(found.code == Status.UNBOUNDED, -jnp.inf, jnp.nan)
    return jnp.where(found.success, found.value, failure)


def _relaxed(constraints: Constraints, y: jax.Array, by_shortcut: bool = False) -> Result:
    """By the shortcut or the loop and never both, since an outer loop holds several copies."""
    objective = constraints.objective
    surface = Surface(lambda x: constraints.lagrangian(x, y), region=constraints.region)
    chosen = options(objective, MAX_STEPS, None, True, False)
    chosen = chosen._replace(equilibrate=True, shortcut=by_shortcut, rounds=not by_shortcut)
    x, found = run(objective, surface, LBFGS, chosen)
    return replace(found, params=x, multipliers=None, active=None)


def dual_ascent(
    f: Callable[..., Any],
    x0: Tree,
    method: Link | None = None,
    args: Any = (),
    *,
    bounds: Any = None,
    equalities: Constraint = None,
    inequalities: Constraint = None,
    data: Tree = None,
    batch_size: int | None = None,
    only: Selection = None,
    mesh: Mesh | None = None,
    max_steps: int = MAX_STEPS,
    tolerance: float | None = None,
) -> Result:
    """Solve a strictly convex problem by maximizing its dual function over λ and μ ≥ 0.

    The dual function's gradient is the constraints' value at the Lagrangian's minimum. ``method``
    climbs it: ``lbfgs()`` by default, and ``sgd(rate)`` is the textbook method. Success means that
    the minimum meets the constraints, so that ``result.gap`` proves it optimal. If the Lagrangian
    has no single minimum, as for a linear f, use ``minimize``, which takes the same arguments.

    https://doi.org/10.1561/2200000016

    >>> found = jn.dual_ascent(jnp.square, 0.0, inequalities=lambda x: 1 - x)
    >>> print(found.params.round(4), found.multipliers.inequalities.round(4), abs(found.gap) < 1e-6)
    1.0 2.0 True
    """
    objective = Objective.of(f, x0, data, batch_size, args=args, only=only, mesh=mesh)
    region, given = bounded(objective, bounds, x0), Given.of(equalities, inequalities)
    if not given:
        raise ValueError("dual_ascent needs equalities or inequalities")
    chosen = options(objective, max_steps, tolerance, False, False)
    traced = given.traced(objective)
    if method is not None:
        method = traced_method(method, jax.eval_shape(_no_multipliers, objective, traced))
    chosen = chosen._replace(shortcut=is_dense(objective.size, STEP))
    return solved(
        _dual_ascent, objective, region, traced, method or LBFGS, chosen=chosen, mends=False
    )


def _no_multipliers(objective: Objective, given: Objective | None) -> jax.Array:
    return jnp.zeros(Constraints.of(objective, Region(), given).equal.size, objective.dtype)


@analysis
def _dual_ascent(
    objective: Objective,
    region: Region,
    given: Objective | None,
    method: Link,
    chosen: loop.Options,
) -> Result:
    constraints, x0 = Constraints.of(objective, region, given), objective.point
    # The stage is that of the inner problem. Under jit, its many uses share one trace.
    relaxed = jax.jit(partial(_relaxed, constraints, by_shortcut=not chosen.rounds))
    chosen = chosen._replace(shortcut=False, rounds=True)

    def negative(y: jax.Array) -> jax.Array:
        found = relaxed(y)
        return jnp.where(found.success, -found.value, jnp.inf)

    start = _no_multipliers(objective, given)
    signs = Box(jnp.where(constraints.equal, -np.inf, start), start + np.inf)
    _, dual = run(objective.with_model(start, {}), Surface(negative, region=signs), method, chosen)
    primal = relaxed(dual.params)
    x, y = primal.params, dual.params
    tolerances = Tolerances.for_judging(x, chosen.tolerance)
    allowed = tolerances.conflict * constraints.allowance(x, abs(x - x0), tolerances)
    unmet = dual.success & (constraints.violation(x, y) > allowed).any()
    # A Lagrangian without a minimum says nothing about the problem itself.
    code = jnp.where(unmet | (primal.code == Status.UNBOUNDED), Status.STALLED, dual.code)
    code = jnp.where(dual.code == Status.UNBOUNDED, Status.INFEASIBLE, code)
    value = objective.value(x)
    multipliers, active = constraints.report(x, y)
    found = replace(
        dual, code=code, params=objective.rounded(x), value=value, gap=value + dual.value
    )
    return replace(
        found, multipliers=multipliers, active=active, violation=constraints.excess(x).max()
    )
