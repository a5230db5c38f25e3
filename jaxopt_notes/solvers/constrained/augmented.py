"""The augmented Lagrangian method: rounds of the solver loop, with multipliers updated between.

A minimum of the augmented Lagrangian that meets the constraints is a constrained minimum, so the
loop's verdict carries over, curvature included. Newton steps on the KKT system only speed it up.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.trees import choose
from jaxopt_notes.linalg.dense import balanced, matrix_of
from jaxopt_notes.solvers import loop
from jaxopt_notes.solvers.constrained.constraints import Constraints
from jaxopt_notes.solvers.loop import RUNNING
from jaxopt_notes.solvers.surface import Surface
from jaxopt_notes.transforms.rules import Rule

_KKT_UP_TO = 256  # variables and constraints together
_KKT_STEPS = 10
_FIRST_STIFFNESS = 10.0
_FIRST_TOLERANCE = 1e-2
_MOST_SOFTENINGS = 2
_MOST_ROUNDS = 200


class _Scales(NamedTuple):
    """How much each function changes over the size of x, which makes their units comparable."""

    length: jax.Array
    objective: jax.Array
    constraints: jax.Array


class _State(NamedTuple):
    x: jax.Array
    y: jax.Array
    scales: _Scales
    stiffness: jax.Array  # ρ, in those scales
    shortfall: jax.Array  # of each constraint, after the last round
    tolerance: jax.Array  # for the next round
    extent: jax.Array
    idle: jax.Array  # rounds in a row that came no closer
    softened: jax.Array
    rounds: jax.Array
    code: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    path: jax.Array


def solve(
    constraints: Constraints, method: Rule, options: loop.Options
) -> tuple[loop.Outcome, jax.Array]:
    """The outcome, and the multipliers."""
    objective, region = constraints.objective, constraints.region
    x0 = region.enter(objective.point)
    eps = float(jnp.finfo(x0.dtype).eps)
    final = options.accuracy(x0)

    def round_(state: _State) -> _State:
        # After three idle rounds, one without the objective shows whether the constraints conflict.
        searching = state.idle % 4 == 3
        weights = state.stiffness * state.scales.objective / state.scales.constraints
        weights /= state.scales.constraints
        y = jnp.where(searching, 0, state.y)
        tolerance = jnp.where(searching, final, state.tolerance)
        inner = loop.solve(
            Surface(_augmented(constraints, y, weights, ~searching), region=region),
            state.x,
            method,
            objective.coordinates,
            options._replace(max_steps=options.max_steps - state.steps, tolerance=tolerance),
        )
        x, values = inner.best.x, constraints.values(inner.best.x)
        updated = constraints.admissible(y + weights * values)
        lost = (inner.code == Status.UNBOUNDED) | (inner.code == Status.NON_FINITE)
        # Far out, rounding excuses any shortfall. That counts only if no stiffness holds x back.
        excused = ~lost | (state.stiffness > 1 / eps)
        extent = jnp.maximum(state.extent, abs(x).max() * excused)
        shortfall = constraints.shortfall(x, updated)
        allowed = constraints.allowance(x, jnp.minimum(final**1.5, 1e-6), extent)
        feasible = (shortfall <= allowed).all()

        now, before = (
            trees.norm(short / state.scales.constraints) for short in (shortfall, state.shortfall)
        )
        closer = now < 0.9 * before
        halted = (inner.code == Status.SUCCESS) | (inner.code == Status.STALLED)
        near = (shortfall <= allowed / eps**0.25).all()
        # A round may stall because it is too stiff for the precision, so a softer one follows.
        soften = feasible & (inner.code == Status.STALLED) & (state.softened < _MOST_SOFTENINGS)
        code = jnp.select(
            [
                (inner.code == Status.NON_FINITE) & (state.rounds == 0),
                feasible & ~searching & (lost | (halted & ~soften & (tolerance <= final))),
                searching & halted & ~closer & ~feasible,
                state.rounds >= _MOST_ROUNDS,
            ],
            [
                inner.code,
                inner.code,
                jnp.where(near, Status.STALLED, Status.INFEASIBLE),
                Status.STALLED,
            ],
            RUNNING,
        ).astype(jnp.int32)

        fast = ~lost & (feasible | (now <= 0.1 * before))
        growth = jnp.where(fast | searching, 1, jnp.where(closer | lost, 10, 100))
        scales = _measured(constraints, x, state.scales)
        lowest = state.scales.objective * jnp.where(soften, 0, jnp.where(fast, 0.1, 1))
        scales = scales._replace(objective=jnp.maximum(scales.objective, lowest))
        y, evaluations = jnp.where(searching, state.y, updated), inner.evaluations
        if x.size + y.size <= _KKT_UP_TO:
            wanted = ~lost & ~searching & ((code == RUNNING) | (code == Status.SUCCESS))
            *polished, tries, error = _newton_steps(constraints, x, y, weights, scales, wanted)
            # A solution must not trade feasibility for stationarity.
            harmless = (code == RUNNING) | (constraints.shortfall(*polished) <= allowed).all()
            x, y = choose(harmless, polished, [x, y])
            evaluations, now = evaluations + tries, jnp.minimum(now, error)

        after = state._replace(
            x=x,
            y=y,
            scales=scales,
            shortfall=jnp.where(searching, state.shortfall, shortfall),
            tolerance=jnp.clip(jnp.where(feasible, 0, now / 10), final, state.tolerance),
            extent=extent,
            idle=jnp.where((closer & ~searching) | feasible, 0, state.idle + 1),
        )
        after = choose(lost & (code != Status.UNBOUNDED), state, after)
        steps = jnp.minimum(state.steps + jnp.maximum(inner.steps, 1), options.max_steps)
        index = jnp.arange(options.path_length)[:, None]
        path = jnp.where(index > state.steps, jnp.roll(inner.path, state.steps, 0), state.path)
        return after._replace(
            stiffness=jnp.where(soften, _FIRST_STIFFNESS, state.stiffness * growth),
            softened=state.softened + soften,
            rounds=state.rounds + 1,
            code=code,
            steps=steps,
            evaluations=state.evaluations + evaluations,
            path=jnp.where(index >= steps, after.x, path),
        )

    one, y = jnp.ones((), x0.dtype), jnp.zeros(constraints.equal.size, x0.dtype)
    state = _State(
        x=x0,
        y=y,
        scales=_measured(constraints, x0, _Scales(one, one, y + 1)),
        stiffness=one * _FIRST_STIFFNESS,
        shortfall=y + jnp.inf,
        tolerance=jnp.maximum(one * _FIRST_TOLERANCE, final),
        extent=abs(x0).max(),
        idle=jnp.int32(0),
        softened=jnp.int32(0),
        rounds=jnp.int32(0),
        code=jnp.int32(RUNNING),
        steps=jnp.int32(0),
        evaluations=jnp.int32(1),
        path=jnp.broadcast_to(x0, (options.path_length, x0.size)),
    )
    state = jax.lax.while_loop(
        lambda state: (state.code == RUNNING) & (state.steps < options.max_steps), round_, state
    )
    code = jnp.where(state.code == RUNNING, Status.OUT_OF_STEPS, state.code)
    best = Surface(objective.value).sample(state.x)
    return loop.Outcome(best, code, state.steps, state.evaluations, state.path), state.y


def _augmented(constraints: Constraints, y: jax.Array, weights: jax.Array, on: jax.Array) -> Any:
    """f + Σ (y·c + ρ·c²/2), where a slack inequality counts as no lower than −y/ρ."""

    def value(x: jax.Array) -> jax.Array:
        c = constraints.values(x)
        c = jnp.where(~constraints.equal & (y + weights * c <= 0), -y / weights, c)
        return on * constraints.objective.value(x) + c @ (y + weights * c / 2)

    return value


def _measured(constraints: Constraints, x: jax.Array, old: _Scales) -> _Scales:
    """The scales at x. One that cannot be measured there stays as it was."""
    length = jnp.maximum(abs(x).max(), 1)
    slope = trees.norm(jax.grad(constraints.objective.value)(x))
    spans = jnp.maximum(constraints.reach(x, length), abs(constraints.values(x)))
    new = _Scales(length, slope * length, spans)
    return jax.tree.map(lambda a, b: jnp.where((a > 0) & (a < jnp.inf), a, b), new, old)


def _newton_steps(
    constraints: Constraints,
    x: jax.Array,
    y: jax.Array,
    weights: jax.Array,
    scales: _Scales,
    wanted: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Newton's method on the KKT conditions, for as long as it halves their error.

    Returns the best x and y, the number of steps, and the error there.
    """
    box = constraints.widened(constraints.box)
    eps, size = float(jnp.finfo(x.dtype).eps), x.size
    units = jnp.append(jnp.full_like(x, scales.objective / scales.length), scales.constraints)
    even = jnp.sqrt(scales.objective) / units
    # Redundant constraints and flat directions make the matrix singular; this damping does not.
    damping = eps ** (2 / 3) * jnp.diag(jnp.append(jnp.ones_like(x), -jnp.ones_like(y)))

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        point, best, least, tries, _ = carry
        x, y = point[:size], point[size:]
        active = constraints.equal | (y + weights * constraints.values(x) > 0)
        point = jnp.append(x, jnp.where(active, y, 0))
        system, _ = Surface(constraints.saddle_function(active), region=box).newton_system(point)
        error = abs(system.gradient / units).max()
        improved = error < least / 2
        best, least = choose(improved, (point, error), (best, least))

        matrix, factors = balanced(matrix_of(system.product, point) * even * even[:, None])
        factors *= even
        change = factors * jnp.linalg.solve(matrix + damping, -factors * system.gradient)
        point = box.enter(point + system.lift(jnp.where(jnp.isfinite(change), change, 0)))
        point = jnp.append(point[:size], constraints.admissible(point[size:]))
        going = (improved | (tries < 2)) & (least > 4 * eps) & (tries < _KKT_STEPS)
        return point, best, least, tries + 1, going

    point = jnp.append(x, y)
    start = point, point, jnp.full((), jnp.inf, x.dtype), jnp.int32(0), wanted
    _, best, least, tries, _ = jax.lax.while_loop(lambda carry: carry[4], step, start)
    return best[:size], best[size:], tries, least
