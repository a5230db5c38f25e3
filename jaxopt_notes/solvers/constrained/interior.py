"""Newton steps on the KKT conditions: the shortcut for a constrained problem.

A primal-dual interior-point method (Nocedal and Wright, 19.3) finds the active set, and SQP steps
on that set finish (18.1). Without inequalities and bounds, only the second part runs. As in
``shortcut.py``, only a plain minimum is accepted, and the augmented Lagrangian takes all else.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import Status
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import PROBE_MARGIN, Tolerances
from jaxopt_notes.linalg.newton import signs
from jaxopt_notes.solvers.constrained.constraints import Constraints
from jaxopt_notes.solvers.constrained.system import Expansion, Factors, Rows, Units
from jaxopt_notes.solvers.loop import Options, Outcome
from jaxopt_notes.solvers.shortcut import is_negligible, landing, probed

_MOST_STEPS, _MOST_HALVINGS = 120, 20
_FIRST_BARRIER = _FIRST_SLACK = 0.1
_TO_BOUNDARY = 0.995
_PENALTY = 10.0  # of the merit function, at the least


class _Problem(NamedTuple):
    constraints: Constraints
    rows: Rows
    start: jax.Array
    tolerances: Tolerances


class _Iterate(NamedTuple):
    """All but x are in the ``Units``, and have an entry for each of the ``Rows``."""

    x: jax.Array
    y: jax.Array
    slack: jax.Array  # positive for the rows under the barrier, and 0 for the others
    active: jax.Array  # the rows that are treated as equalities
    barrier: jax.Array


class _Direction(NamedTuple):
    x: jax.Array  # in the units
    y: jax.Array
    slack: jax.Array
    curvature: jax.Array  # of the Lagrangian and the barrier along it


class _Run(NamedTuple):
    point: _Iterate
    units: Units
    travel: jax.Array
    factors: Factors
    decrease: jax.Array  # as last predicted
    is_over: jax.Array
    outcome: Outcome


def solve(constraints: Constraints, options: Options) -> tuple[Outcome, jax.Array]:
    """The outcome, whose code is SUCCESS at a plain minimum, and the multipliers."""
    rows, x = Rows.of(constraints), constraints.region.project(constraints.objective.point)
    problem = _Problem(constraints, rows, x, Tolerances.for_solving(x, options.tolerance))
    y, zero = jnp.zeros(rows.equal.size, x.dtype), jnp.zeros((), x.dtype)
    outcome = Outcome.at(Sample(x, zero, jnp.zeros_like(x)), options)
    point, units = _Iterate(x, y, y, rows.equal, zero), Units.unknown(constraints, x)
    run = jax.lax.while_loop(
        lambda run: (
            ~run.is_over & (run.outcome.steps < jnp.minimum(options.max_steps, _MOST_STEPS))
        ),
        lambda run: _step(problem, run),
        _Run(
            point,
            units,
            jnp.zeros_like(x),
            Factors.blank(rows, x),
            zero + jnp.inf,
            jnp.array(False),
            outcome,
        ),
    )
    x, y = run.point.x, run.units.multipliers(run.point.y)
    best = Sample(x, constraints.f(x), jnp.zeros_like(x))
    return run.outcome.padded(x)._replace(best=best), constraints.admissible(y)


def _step(problem: _Problem, run: _Run) -> _Run:
    constraints, rows, start, tolerances = problem
    point, x, is_first = run.point, run.point.x, run.outcome.steps == 0
    given = Expansion.at(constraints, x, run.units.multipliers(point.y))
    units = jax.lax.cond(is_first, lambda: Units.of(given, constraints.box), lambda: run.units)
    local = units.scaled(given)
    factors = run.factors.renewed(local, rows, _weights(point, rows, tolerances), tolerances)
    way = _direction(point, local, rows, factors, units)

    travel = jnp.maximum(run.travel, abs(x - start))
    allowed = given.allowance(travel + tolerances.half_digits * units.variables, tolerances)
    active = _active_set(point, way, local, rows, units, allowed)
    feasible = (
        jnp.where(point.active[: rows.functions], abs(given.values), given.values) <= allowed
    ).all()
    decrease = abs(way.curvature) / 2
    resolution = abs(jnp.diag(local.hessian)) @ (tolerances.noise * local.x) ** 2
    lost = decrease <= tolerances.noise * abs(local.value) + resolution
    # A decrease that falls by all its digits at once is that of a quadratic program.
    improving = (tolerances.eps * run.decrease < decrease) & (decrease < run.decrease / 2)
    step = way.x * units.variables
    arrived = is_negligible(step, x, start, lost, improving | is_first, tolerances)
    arrived &= feasible & ~point.slack.any() & (active == point.active).all()
    arrived &= ~is_first | ~rows.has_inequalities

    level = PROBE_MARGIN * decrease + resolution + tolerances.vanishing * abs(local.value)
    judged = problem, point._replace(y=point.y + way.y), way, local, factors, units, level
    solved = jax.lax.cond(arrived, lambda: _is_plain(*judged), lambda: jnp.array(False))
    moved, evaluations = _searched(problem, point, way, local, units, arrived)
    stuck = (moved.x == x).all() & (moved.y == point.y).all() & (active == point.active).all()
    moved = _with_barrier_lowered(problem, point, moved._replace(active=active), local, units)
    if rows.has_inequalities:
        moved, stuck = (
            optax.tree.where(is_first, _inside(problem, local, units), moved),
            stuck & ~is_first,
        )

    outcome = run.outcome.after(1, moved.x)._replace(
        code=jnp.where(solved, Status.SUCCESS, Status.STALLED).astype(jnp.int32),
        evaluations=run.outcome.evaluations + evaluations,
    )
    is_over = arrived | stuck | ~trees.all_finite((moved.x, moved.y))
    return _Run(moved, units, travel, factors, decrease, is_over, outcome)


def _inside(problem: _Problem, local: Expansion, units: Units) -> _Iterate:
    """The start of the barrier's path, which is strictly within the bounds."""
    rows, (lower, upper) = problem.rows, problem.constraints.box.bounds
    margin = jnp.minimum(_FIRST_SLACK * units.variables, (upper - lower) / 4)
    x = problem.constraints.region.inset(problem.start, margin)
    values = rows.values(-jnp.maximum(abs(local.values), _FIRST_SLACK), x, units)
    slack = jnp.where(rows.unequal, -values, 0)
    y = jnp.where(rows.unequal, _FIRST_BARRIER / slack, 0)
    return _Iterate(x, y, slack, rows.equal, jnp.full_like(local.value, _FIRST_BARRIER))


def _weights(point: _Iterate, rows: Rows, tolerances: Tolerances) -> jax.Array:
    """How each multiplier answers its row. An active bound is a diagonal entry of any size."""
    stiff = jnp.where(rows.is_bound, 1 / tolerances.extreme, 1 / tolerances.half_digits)
    loose = jnp.where(point.slack > 0, point.y / point.slack, 0)
    return jnp.where(point.active, stiff.astype(loose.dtype), loose)


def _direction(
    point: _Iterate, local: Expansion, rows: Rows, factors: Factors, units: Units
) -> _Direction:
    """Newton's, for ∇L = 0, c + s = 0 and s·y = μ."""
    inside, values = point.slack > 0, rows.values(local.values, point.x, units)
    targets = values + jnp.where(inside, point.barrier / point.y, 0)
    dx, dy = factors.solve(rows, local.gradient + rows.pressure(point.y), targets)
    ds = jnp.where(inside, -(values + point.slack) - rows.push(local.jacobian, dx), 0)
    curvature = dx @ (local.hessian @ dx + factors.shift * dx)
    curvature += jnp.where(inside, factors.weights * ds * ds, 0).sum()
    return _Direction(jnp.where(rows.held(point.active), 0, dx), dy, ds, curvature)


def _active_set(
    point: _Iterate, way: _Direction, local: Expansion, rows: Rows, units: Units, allowed: Any
) -> jax.Array:
    """Once the barrier is gone: a row leaves if it would pull, and enters if it would fail."""
    ahead = rows.values(local.values - allowed / units.constraints, point.x, units)
    enters = rows.unequal & ~point.slack.any() & (ahead + rows.push(local.jacobian, way.x) > 0)
    return rows.equal | jnp.where(point.active, point.y + way.y >= 0, enters)


def _searched(
    problem: _Problem, point: _Iterate, way: _Direction, local: Expansion, units: Units, whole: Any
) -> tuple[_Iterate, jax.Array]:
    """Backtrack on the augmented Lagrangian, which lets whole steps pass near a solution."""
    constraints, rows, _, tolerances = problem
    inside, y = point.slack > 0, point.y + way.y

    def residuals(values: jax.Array, x: jax.Array, slack: jax.Array) -> jax.Array:
        return jnp.where(inside | point.active, rows.values(values, x, units) + slack, 0)

    first = residuals(local.values, point.x, point.slack)
    penalty = jnp.maximum(_PENALTY, -4 * way.curvature / trees.nonzero(first @ first))
    slope = -way.curvature - penalty * first @ first
    noise = tolerances.cancellation * abs(local.value) + tolerances.rounding * (
        abs(y[: rows.functions]) @ abs(local.jacobian) @ abs(local.x)
    )

    def room(positive: jax.Array, change: jax.Array) -> jax.Array:
        return jnp.where(inside & (change < 0), -_TO_BOUNDARY * positive / change, 1).min(initial=1)

    def moved(t: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = landing(point.x, t * way.x * units.variables, tolerances)
        return constraints.region.project(x), point.slack + t * way.slack

    def attempt(carry: Any) -> Any:
        t, trials = carry[0] / 2, carry[1] + 1
        x, slack = moved(t)
        r = residuals(constraints.values(x) / units.constraints, x, slack)
        change = constraints.f(x) / units.objective - local.value
        change -= point.barrier * jnp.where(inside, jnp.log(slack / point.slack), 0).sum()
        change += (r - first) @ (y + penalty * (r + first) / 2)
        is_short = t * abs(way.x).max() <= tolerances.half_digits
        return t, trials, (change <= 1e-4 * t * slope + noise) | (is_short & (trials == 1))

    usable = trees.all_finite(way)
    t, trials, found = jax.lax.while_loop(
        lambda carry: ~carry[2] & usable & (carry[1] < _MOST_HALVINGS),
        attempt,
        (room(point.slack, way.slack) * jnp.where(whole, 1, 2), jnp.int32(0), whole),
    )
    x, slack = moved(t)
    y = point.y + jnp.where(inside, room(point.y, way.y), t) * way.y
    return optax.tree.where(found, point._replace(x=x, y=y, slack=slack), point), trials + 1


def _with_barrier_lowered(
    problem: _Problem, old: _Iterate, new: _Iterate, local: Expansion, units: Units
) -> _Iterate:
    """At its end, the active rows are those whose slack falls faster than their multiplier."""
    rows, inside = problem.rows, new.slack > 0
    if not rows.has_inequalities:
        return new
    products = new.slack * new.y
    gap = products.sum() / trees.nonzero(inside.sum()).astype(products.dtype)
    centrality = jnp.where(inside, products, jnp.inf).min() / gap
    centering = jnp.clip(0.1 * (0.05 * (1 - centrality) / centrality) ** 3, 0.05, 0.8)  # LOQO's
    failing = jnp.where(inside | old.active, rows.values(local.values, old.x, units) + old.slack, 0)
    slope = local.gradient + rows.pressure(old.y)
    error = jnp.maximum(abs(failing).max(), abs(slope).max())
    barrier = jnp.maximum(centering * gap, jnp.minimum(old.barrier, 1e-3 * error * error))
    ends = inside.any() & (jnp.maximum(gap, barrier) <= problem.tolerances.cancellation)
    active = new.active | (ends & inside & (new.slack * old.y < new.y * old.slack))
    inside &= ~ends
    return _Iterate(
        x=rows.onto(active, new.x),
        y=jnp.where(active | inside, new.y, 0),
        slack=jnp.where(inside, new.slack, 0),
        active=active,
        barrier=jnp.where(inside.any(), barrier, 0),
    )


def _is_plain(
    problem: _Problem,
    point: _Iterate,
    way: _Direction,
    local: Expansion,
    factors: Factors,
    units: Units,
    level: jax.Array,
) -> jax.Array:
    """Whether the model holds along the active rows: for the step, and in all variables at once."""
    constraints, rows, _, tolerances = problem
    y, held = units.multipliers(point.y), rows.held(point.active)

    def along(gradient: jax.Array) -> jax.Array:
        return -factors.solve(rows, jnp.where(held, 0, gradient), jnp.zeros_like(point.y))[0]

    def sample(x: jax.Array) -> Sample:
        x = constraints.region.project(x)
        value, gradient = jax.value_and_grad(constraints.lagrangian)(x, y)
        return Sample(x, value, gradient * units.variables / units.objective)

    pushes = jnp.stack([signs(point.x), local.hessian @ way.x])
    ways = jax.vmap(along)(pushes)
    bends, level = (ways * pushes).sum(1), level + tolerances.extreme
    # Where the rows leave no freedom, that is rounding error, and there is nothing to probe.
    is_fixed = abs(bends) <= tolerances.rounding * (pushes * pushes).sum(1)
    ways *= jnp.where(is_fixed, 0, jnp.sqrt(level / bends))[:, None]
    centre = point.x + way.x * units.variables
    best, errors = probed(sample, centre, ways * units.variables, ways @ local.hessian)
    error = abs((jax.vmap(along)(errors) * errors).sum(1)).sum()
    return (factors.shift == 0) & best.finite & (error <= level)
