"""The augmented Lagrangian method (Nocedal and Wright, Framework 17.3).

Each round minimizes f + y·c + ρ·c²/2, moves the multipliers y to y + ρ·c, and raises the penalty ρ
of each constraint whose violation has not fallen enough. When that stops helping, a round of
restoration minimizes the violation alone, which shows whether the constraints conflict.

A minimum that meets the constraints is a constrained minimum. Where the KKT matrix can be formed,
its certificate is needed too, since a high penalty can drown the curvature along the constraints.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import Status
from jaxopt_notes.curvature.certify import Trajectory
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.solvers import loop
from jaxopt_notes.solvers.constrained import sqp
from jaxopt_notes.solvers.constrained.constraints import Constraints
from jaxopt_notes.solvers.constrained.tangent import Scales
from jaxopt_notes.solvers.loop import Outcome
from jaxopt_notes.solvers.regions import Function
from jaxopt_notes.solvers.surface import Surface
from jaxopt_notes.solvers.termination import RUNNING, first_of
from jaxopt_notes.transforms.rules import Rule

_FIRST_PENALTY = 10.0  # in the scales: a whole violation then costs more than f can gain
_FIRST_TOLERANCE = 1e-2  # early multipliers are rough, so their minima may be
_FIRST_HORIZON = 100.0
_FAST, _SLOW = 0.1, 0.9  # shares of the violation that a round leaves
_STALLS_BEFORE_RESTORING = 3
_MOST_RESETS = 2
_MOST_ROUNDS = 200


class _Problem(NamedTuple):
    """What stays the same throughout a run."""

    constraints: Constraints
    rule: Rule
    options: loop.Options
    steps_per_round: Any
    start: Sample
    tolerances: Tolerances


class _State(NamedTuple):
    x: jax.Array
    y: jax.Array
    travel: jax.Array
    scales: Scales
    penalty: jax.Array  # of each constraint, in those scales
    violation: jax.Array  # of each constraint, at the last minimum
    tolerance: jax.Array  # for the next one
    horizon: jax.Array  # in those scales, beyond which a minimization counts as diverged
    stalls: jax.Array  # rounds in a row that came no closer to the constraints
    resets: jax.Array  # of the penalty

    @property
    def rho(self) -> jax.Array:
        """The penalties in the user's units."""
        spans = self.scales.constraints
        return self.penalty * (self.scales.objective / spans) / spans

    @property
    def restoring(self) -> jax.Array:
        return self.stalls % (_STALLS_BEFORE_RESTORING + 1) == _STALLS_BEFORE_RESTORING


class _Minimum(NamedTuple):
    """What one minimization found."""

    code: jax.Array
    diverged: jax.Array
    x: jax.Array
    y: jax.Array
    travel: jax.Array
    violation: jax.Array
    allowed: jax.Array  # the violation that errors in x would explain
    share_left: jax.Array  # of the last violation

    @property
    def feasible(self) -> jax.Array:
        return (self.violation <= self.allowed).all()


def solve(
    constraints: Constraints, rule: Rule, options: loop.Options, steps_per_round: Any
) -> tuple[Outcome, jax.Array]:
    """The outcome, and the multipliers."""
    if options.mend:
        constraints, options = constraints.mended(), options._replace(mend=False)
    surface = Surface(constraints.f, region=constraints.region)
    start = surface.sample(constraints.objective.point)
    tolerances = Tolerances.for_solving(start.x, options.tolerance)
    problem = _Problem(constraints, rule, options, steps_per_round, start, tolerances)
    y, zero = jnp.zeros(constraints.equal.size, start.x.dtype), jnp.int32(0)
    state = _State(
        x=start.x,
        y=y,
        travel=jnp.zeros_like(start.x),
        scales=Scales.at(constraints, start.x),
        penalty=y + _FIRST_PENALTY,
        violation=y + jnp.inf,
        tolerance=jnp.maximum(_FIRST_TOLERANCE, tolerances.step).astype(y.dtype),
        horizon=jnp.full_like(start.value, _FIRST_HORIZON),
        stalls=zero,
        resets=zero,
    )
    first = state, Outcome.at(start, options), zero
    state, total, _ = jax.lax.while_loop(
        lambda carry: carry[1].goes_on(options), partial(_round, problem), first
    )
    code = jnp.where(total.code == RUNNING, Status.OUT_OF_STEPS, total.code)
    return total._replace(best=surface.sample(state.x), code=code), state.y


def _round(problem: _Problem, carry: tuple[_State, Outcome, jax.Array]) -> tuple[Any, ...]:
    state, total, rounds = carry
    budget = problem.options.max_steps - total.steps
    inner = _minimize(problem, state, budget)
    found = _assessed(problem, state, inner)
    outcome = inner._replace(code=_status(state, found, rounds, problem.tolerances))
    new = optax.tree.where(found.diverged, _retried(state, found), _updated(problem, state, found))
    if problem.constraints.is_dense:
        wanted = ~state.restoring & (found.code <= Status.STALLED)
        steps = jnp.minimum(sqp.STEPS * problem.options.polish, budget - inner.steps)
        new, outcome = _certified(problem, new, outcome, jnp.where(wanted, steps, -1), state.resets)
    return new, _joined(total, outcome, new.x, problem.options.max_steps), rounds + 1


def _augmented_lagrangian(constraints: Constraints, state: _State) -> Function:
    """A slack inequality counts as no lower than −y/ρ (17.64 in the book)."""
    y = jnp.where(state.restoring, 0, state.y)
    rho = state.rho / jnp.where(state.restoring, state.penalty, 1)

    def value(x: jax.Array) -> jax.Array:
        c = constraints.values(x)
        c = jnp.where(~constraints.equal & (y + rho * c <= 0), -y / rho, c)
        return ~state.restoring * constraints.f(x) + c @ (y + rho * c / 2)

    return value


def _minimize(problem: _Problem, state: _State, budget: jax.Array) -> Outcome:
    constraints, horizon = problem.constraints, state.horizon * state.scales.variables
    options = problem.options._replace(
        max_steps=jnp.where(state.restoring, budget, jnp.minimum(budget, problem.steps_per_round)),
        tolerance=jnp.where(state.restoring, problem.tolerances.step, state.tolerance),
        subproblem=loop.Subproblem(state.travel, horizon, constraints.products),
    )
    surface = Surface(_augmented_lagrangian(constraints, state), region=constraints.region)
    return loop.solve(surface, state.x, problem.rule, constraints.objective.coordinates, options)


def _assessed(problem: _Problem, state: _State, inner: Outcome) -> _Minimum:
    constraints, x = problem.constraints, inner.best.x
    y = constraints.admissible(state.y + state.rho * constraints.values(x))
    violation = constraints.violation(x, jnp.where(state.restoring, 0, y))
    now, before = (trees.norm(v / state.scales.constraints) for v in (violation, state.violation))
    # Far out, rounding would excuse any violation.
    diverged = (inner.code == Status.UNBOUNDED) | (inner.code == Status.NON_FINITE)
    near = jnp.where(diverged, state.x, x)
    travel = jnp.maximum(state.travel, abs(near - problem.start.x))
    allowed = constraints.allowance(near, travel, problem.tolerances)
    return _Minimum(inner.code, diverged, x, y, travel, violation, allowed, now / before)


def _status(state: _State, found: _Minimum, rounds: jax.Array, tolerances: Tolerances) -> jax.Array:
    halted = ~found.diverged & (found.code != Status.OUT_OF_STEPS)
    finished = halted & found.feasible & (state.tolerance <= tolerances.step)
    no_closer = halted & ~found.feasible & ~(found.share_left < _SLOW)
    conflict = ~(found.violation <= tolerances.conflict * found.allowed).all()
    return first_of(
        ((rounds == 0) & (found.code == Status.NON_FINITE), Status.NON_FINITE),
        (state.restoring & no_closer, jnp.where(conflict, Status.INFEASIBLE, Status.STALLED)),
        (rounds >= _MOST_ROUNDS, Status.STALLED),
        (state.restoring, RUNNING),
        (finished & (found.code == Status.STALLED), _uncertified(state.resets)),
        (finished, found.code),
        (found.diverged & (state.horizon > 1 / tolerances.extreme), found.code),
    )


def _uncertified(resets: jax.Array) -> jax.Array:
    """A feasible point without a certificate gets more rounds, with the penalty reset."""
    return jnp.where(resets < _MOST_RESETS, RUNNING, Status.STALLED)


def _updated(problem: _Problem, state: _State, found: _Minimum) -> _State:
    """The next multipliers, penalties and tolerance. Restoration changes none but the point."""
    tolerances = problem.tolerances
    fast = found.feasible | (found.share_left <= _FAST) | state.restoring
    lagging = ~fast & (found.violation > jnp.maximum(_FAST * state.violation, found.allowed))
    growth = jnp.where(lagging, jnp.where(found.share_left < _SLOW, 10, 100), 1)
    # A penalty can be too high for the precision, so it starts anew at a feasible point.
    reset = found.feasible & ~state.restoring & (state.tolerance <= tolerances.step)

    # The slope of f may vanish on the way, which must not take the penalties with it.
    scales = state.scales.moved(problem.constraints, found.x, found.travel)
    least = state.scales.objective * jnp.select([reset, fast], [tolerances.half_digits, _FAST], 1)
    error = jnp.where(found.feasible, 0, trees.norm(found.violation / scales.constraints))
    closer = found.feasible | ((found.share_left < _SLOW) & ~state.restoring)
    return _State(
        x=found.x,
        y=jnp.where(state.restoring, state.y, found.y),
        travel=found.travel,
        scales=scales._replace(objective=jnp.maximum(scales.objective, least)),
        penalty=jnp.where(reset, _FIRST_PENALTY, state.penalty * growth),
        violation=jnp.where(state.restoring, state.violation, found.violation),
        tolerance=_tightened(state, error, tolerances),
        horizon=state.horizon,
        stalls=jnp.where(closer, 0, state.stalls + 1),
        resets=state.resets + reset,
    )


def _tightened(state: _State, error: jax.Array, tolerances: Tolerances) -> jax.Array:
    """The next minimum has to be only as exact as the multipliers will be after it."""
    return jnp.clip(_FAST * error, tolerances.step, state.tolerance)


def _retried(state: _State, found: _Minimum) -> _State:
    """After a divergence: more room if it kept to the constraints, and else a higher penalty."""
    along_constraints = found.feasible & (found.x != state.x).any()
    return state._replace(
        penalty=state.penalty * jnp.where(along_constraints, 1, 10),
        horizon=state.horizon * jnp.where(along_constraints, _FIRST_HORIZON, 10),
        stalls=state.stalls + ~found.feasible,
    )


def _certified(
    problem: _Problem, state: _State, outcome: Outcome, most_steps: jax.Array, resets: jax.Array
) -> tuple[_State, Outcome]:
    """Polish by Newton steps on the KKT conditions, whose certificate has the last word."""
    constraints, tolerances = problem.constraints, problem.tolerances
    claimed = outcome.code == Status.SUCCESS
    trajectory = Trajectory(problem.start, state.travel, stalled=claimed)
    setting = sqp.Setting(constraints, state.rho, state.scales, trajectory, tolerances)
    best, evaluations = sqp.polish(setting, state.x, state.y, most_steps)

    allowed = constraints.allowance(best.x, state.travel, tolerances)
    feasible = (constraints.violation(best.x, best.y) <= allowed).all()
    solved = feasible & (best.minimum | (best.stationary & claimed))
    code = first_of((solved, Status.SUCCESS), (claimed, _uncertified(resets)), (True, outcome.code))
    # These steps have no line search, so they count only where they were converging.
    converging = (code == RUNNING) & (best.error <= _FIRST_TOLERANCE)
    kept = solved | (converging & problem.options.polish)
    tolerance = _tightened(state, best.error, tolerances)
    state = optax.tree.where(kept, state._replace(x=best.x, y=best.y, tolerance=tolerance), state)
    return state, outcome._replace(
        code=code,
        steps=outcome.steps + kept * best.steps,
        polish_steps=outcome.polish_steps + kept * best.steps,
        evaluations=outcome.evaluations + evaluations,
    )


def _joined(total: Outcome, last: Outcome, x: jax.Array, max_steps: jax.Array) -> Outcome:
    """The counts and the path of all rounds, after one more that ended at ``x``."""
    steps = jnp.minimum(total.steps + jnp.maximum(last.steps, 1), max_steps)
    index = jnp.arange(len(total.path))[:, None]
    path = jnp.where(index > total.steps, jnp.roll(last.path, total.steps, 0), total.path)
    return total._replace(
        code=last.code,
        steps=steps,
        polish_steps=total.polish_steps + last.polish_steps,
        evaluations=total.evaluations + last.evaluations,
        path=jnp.where(index >= steps, x, path),
    )
