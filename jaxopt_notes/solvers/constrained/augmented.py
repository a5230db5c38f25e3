"""The augmented Lagrangian method (Nocedal and Wright, Framework 17.3).

Each round minimizes f + y·c + ρ·c²/2, moves the multipliers y to y + ρ·c, and raises the penalty ρ
of each constraint whose violation has not fallen enough. A minimum that meets the constraints is a
constrained minimum. Where the KKT matrix can be formed, its certificate is needed too, since a
high penalty can drown the curvature along the constraints.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.trees import choose
from jaxopt_notes.curvature.certify import History
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.solvers import loop
from jaxopt_notes.solvers.constrained import sqp
from jaxopt_notes.solvers.constrained.constraints import Constraints
from jaxopt_notes.solvers.constrained.tangent import Scales
from jaxopt_notes.solvers.loop import RUNNING, Outcome
from jaxopt_notes.solvers.regions import Function
from jaxopt_notes.solvers.surface import Surface
from jaxopt_notes.transforms.rules import Rule

_FIRST_PENALTY = 10.0  # in the scales: a whole violation then costs more than f can gain
_FIRST_TOLERANCE = 1e-2  # early multipliers are rough, so their minima may be
_FIRST_HORIZON = 100.0
_FAST, _SLOW = 0.1, 0.9  # shares of the violation that a round leaves
_ROUNDS_BEFORE_RESTORING = 3
_STEPS = 50  # of the default method in a round, if Newton steps on the KKT system follow
_MOST_RESETS = 2
_MOST_ROUNDS = 200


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
    def penalties(self) -> jax.Array:
        """In the user's units."""
        spans = self.scales.constraints
        return self.penalty * (self.scales.objective / spans) / spans

    @property
    def restoring(self) -> jax.Array:
        """Whether to minimize the violation alone, which shows if the constraints conflict."""
        return self.stalls % (_ROUNDS_BEFORE_RESTORING + 1) == _ROUNDS_BEFORE_RESTORING


class _Round(NamedTuple):
    """What one minimization found."""

    code: jax.Array
    x: jax.Array
    y: jax.Array
    violation: jax.Array
    allowed: jax.Array  # the violation that errors in x would explain
    progress: jax.Array  # the share of the violation that is left

    @property
    def diverged(self) -> jax.Array:
        return (self.code == Status.UNBOUNDED) | (self.code == Status.NON_FINITE)

    @property
    def feasible(self) -> jax.Array:
        return (self.violation <= self.allowed).all()


def solve(
    constraints: Constraints, method: Rule, options: loop.Options
) -> tuple[Outcome, jax.Array]:
    """The outcome, and the multipliers."""
    objective, region = constraints.objective, constraints.region
    surface = Surface(objective.value, region=region)
    start = surface.sample(objective.point)
    tolerances = Tolerances.for_solving(start.x, options.tolerance)
    options = options._replace(idle_variables=True, dense=constraints.suits_newton)

    hurried = constraints.suits_newton and options.polish and options.equilibrate

    def round_(carry: tuple[_State, Outcome, jax.Array]) -> tuple[_State, Outcome, jax.Array]:
        state, total, rounds = carry
        tolerance = jnp.where(state.restoring, tolerances.step, state.tolerance)
        budget = options.max_steps - total.steps
        inner = loop.solve(
            Surface(_augmented_lagrangian(constraints, state), region=region),
            state.x,
            method,
            objective.coordinates,
            options._replace(
                max_steps=jnp.where(
                    hurried & ~state.restoring, jnp.minimum(budget, _STEPS), budget
                ),
                tolerance=tolerance,
                horizon=state.horizon * state.scales.variables,
            ),
        )
        found = _assessed(constraints, state, inner, start.x, tolerances)
        code = _verdict(state, found, rounds, tolerances)
        new = _updated(constraints, state, found, start.x, tolerances)
        if constraints.is_dense:
            history = History(start, new.travel, stuck=code == Status.SUCCESS)
            wanted = ~state.restoring & (inner.code <= Status.STALLED)
            most = jnp.minimum(sqp.STEPS * options.polish, budget - inner.steps)
            most = jnp.where(wanted, most, -1)
            best, evaluations = sqp.polish(
                constraints, new.x, new.y, new.penalties, new.scales, history, tolerances, most
            )
            allowed = constraints.allowance(best.x, new.travel, tolerances)
            feasible = (constraints.violation(best.x, best.y) <= allowed).all()
            certified = feasible & (best.minimum | (best.stationary & (code == Status.SUCCESS)))
            code = jnp.where(code == Status.SUCCESS, _unless_stuck(state), code)
            code = jnp.where(certified, Status.SUCCESS, code).astype(jnp.int32)
            kept = certified | ((code == RUNNING) & options.polish)
            new = choose(kept, _polished(new, best, tolerances), new)
            inner = inner._replace(
                steps=inner.steps + kept * best.steps,
                polish_steps=inner.polish_steps + kept * best.steps,
                evaluations=inner.evaluations + evaluations,
            )
        return new, _joined(total, inner, new.x, code, options.max_steps), rounds + 1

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
    path = jnp.broadcast_to(start.x, (options.path_length, start.x.size))
    total = Outcome(start, zero + RUNNING, zero, zero, zero + 1, path)
    state, total, _ = jax.lax.while_loop(
        lambda c: (c[1].code == RUNNING) & (c[1].steps < options.max_steps),
        round_,
        (state, total, zero),
    )
    code = jnp.where(total.code == RUNNING, Status.OUT_OF_STEPS, total.code)
    return total._replace(best=surface.sample(state.x), code=code), state.y


def _augmented_lagrangian(constraints: Constraints, state: _State) -> Function:
    """A slack inequality counts as no lower than −y/ρ (17.64 in the book)."""
    y = jnp.where(state.restoring, 0, state.y)
    penalties = state.penalties / jnp.where(state.restoring, state.penalty, 1)

    def value(x: jax.Array) -> jax.Array:
        c = constraints.values(x)
        c = jnp.where(~constraints.equal & (y + penalties * c <= 0), -y / penalties, c)
        return ~state.restoring * constraints.objective.value(x) + c @ (y + penalties * c / 2)

    return value


def _assessed(
    constraints: Constraints, state: _State, inner: Outcome, x0: jax.Array, tolerances: Tolerances
) -> _Round:
    x = inner.best.x
    y = constraints.admissible(state.y + state.penalties * constraints.values(x))
    violation = constraints.violation(x, jnp.where(state.restoring, 0, y))
    now, before = (trees.norm(v / state.scales.constraints) for v in (violation, state.violation))
    # Far out, rounding would excuse any violation.
    diverged = (inner.code == Status.UNBOUNDED) | (inner.code == Status.NON_FINITE)
    near = jnp.where(diverged, state.x, x)
    allowed = constraints.allowance(near, jnp.maximum(state.travel, abs(near - x0)), tolerances)
    return _Round(inner.code, x, y, violation, allowed, now / before)


def _verdict(state: _State, found: _Round, rounds: jax.Array, tolerances: Tolerances) -> jax.Array:
    halted = ~found.diverged & (found.code != Status.OUT_OF_STEPS)
    finished = found.feasible & halted & (state.tolerance <= tolerances.step)
    unstoppable = state.horizon > tolerances.eps**-2
    conflict = state.restoring & halted & ~found.feasible & ~(found.progress < _SLOW)
    nearly = (found.violation <= found.allowed / tolerances.eps**0.25).all()
    cases = [
        ((found.code == Status.NON_FINITE) & (rounds == 0), found.code),
        (conflict, jnp.where(nearly, Status.STALLED, Status.INFEASIBLE)),
        (rounds >= _MOST_ROUNDS, Status.STALLED),
        (state.restoring, RUNNING),
        (finished & (found.code == Status.STALLED), _unless_stuck(state)),
        (finished | (found.diverged & unstoppable), found.code),
    ]
    return jnp.select(*zip(*cases, strict=True), RUNNING).astype(jnp.int32)


def _unless_stuck(state: _State) -> jax.Array:
    """A feasible point that is not certified gets more rounds, with the penalty reset."""
    return jnp.where(state.resets < _MOST_RESETS, RUNNING, Status.STALLED)


def _updated(
    constraints: Constraints, state: _State, found: _Round, x0: jax.Array, tolerances: Tolerances
) -> _State:
    """The next multipliers, penalties and tolerance. After a divergence, it tries again."""
    travel = jnp.maximum(state.travel, abs(found.x - x0))
    fast = found.feasible | (found.progress <= _FAST) | state.restoring
    lagging = found.violation > jnp.maximum(_FAST * state.violation, found.allowed)
    growth = jnp.where(fast | ~lagging, 1, jnp.where(found.progress < _SLOW, 10, 100))
    # A penalty can be too high for the precision, so it starts anew at a feasible point.
    reset = found.feasible & ~state.restoring & (state.tolerance <= tolerances.step)
    scales = state.scales.moved(constraints, found.x, travel)
    # The slope of f may vanish on the way, which must not take the penalties with it.
    least = state.scales.objective * jnp.where(reset, tolerances.eps**0.5, jnp.where(fast, 0.1, 1))
    error = trees.norm(found.violation / scales.constraints) * ~found.feasible
    closer = found.feasible | ((found.progress < _SLOW) & ~state.restoring)
    new = _State(
        x=found.x,
        y=jnp.where(state.restoring, state.y, found.y),
        travel=travel,
        scales=scales._replace(objective=jnp.maximum(scales.objective, least)),
        penalty=jnp.where(reset, _FIRST_PENALTY, state.penalty * growth),
        violation=jnp.where(state.restoring, state.violation, found.violation),
        tolerance=jnp.clip(error / 10, tolerances.step, state.tolerance),
        horizon=state.horizon,
        stalls=jnp.where(closer, 0, state.stalls + 1),
        resets=state.resets + reset,
    )
    along_constraints = found.feasible & (found.x != state.x).any()
    retry = state._replace(
        penalty=state.penalty * jnp.where(along_constraints, 1, 10),
        horizon=state.horizon * jnp.where(along_constraints, _FIRST_HORIZON, 10),
        stalls=state.stalls + ~found.feasible,
    )
    return choose(found.diverged, retry, new)


def _polished(state: _State, best: sqp.Candidate, tolerances: Tolerances) -> _State:
    tolerance = jnp.clip(best.error / 10, tolerances.step, state.tolerance)
    return state._replace(x=best.x, y=best.y, tolerance=tolerance)


def _joined(
    total: Outcome, inner: Outcome, x: jax.Array, code: jax.Array, max_steps: jax.Array
) -> Outcome:
    """The counts and the path of all rounds, after one more that ended at ``x``."""
    steps = jnp.minimum(total.steps + jnp.maximum(inner.steps, 1), max_steps)
    index = jnp.arange(len(total.path))[:, None]
    path = jnp.where(index > total.steps, jnp.roll(inner.path, total.steps, 0), total.path)
    return total._replace(
        code=code,
        steps=steps,
        polish_steps=total.polish_steps + inner.polish_steps,
        evaluations=total.evaluations + inner.evaluations,
        path=jnp.where(index >= steps, x, path),
    )
