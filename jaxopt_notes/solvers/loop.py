"""The one solver loop: the method steps until it slows down, and then the point is inspected."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.trees import choose
from jaxopt_notes.linalg.lanczos import irregular
from jaxopt_notes.solvers.inspection import Inspection, inspect
from jaxopt_notes.solvers.methods.line_search import halve_until
from jaxopt_notes.solvers.surface import OverTrees, Sample, Surface
from jaxopt_notes.transforms.rules import Role, Rule, landing_in

RUNNING = -1
_STEPS_BETWEEN_INSPECTIONS = 200
_HALVINGS = 30


class Options(NamedTuple):
    max_steps: Any
    tolerance: Any  # of each coordinate's Newton step, relative to the coordinate
    escape_saddles: bool
    path_length: int  # 0 if none is recorded

    def accuracy(self, x: jax.Array) -> Any:
        return float(jnp.finfo(x.dtype).eps) ** 0.5 if self.tolerance is None else self.tolerance


class Outcome(NamedTuple):
    best: Sample
    code: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    path: jax.Array


class _State(NamedTuple):
    here: Sample
    best: Sample | None  # None where every step descends
    memory: Any
    code: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    path: jax.Array
    inspected_value: jax.Array
    inspected_gain: jax.Array
    fruitless: jax.Array  # inspections in a row that saw no progress
    patience: jax.Array  # steps to take before the next one, so that they do not dominate the cost


def _power_of_two(x: jax.Array) -> jax.Array:
    return jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, 0)


def solve(
    surface: Surface, x0: jax.Array, method: Rule, coordinates: Coordinates, options: Options
) -> Outcome:
    """Minimize from ``x0``. The method works on the trees of ``coordinates``."""
    eps = float(jnp.finfo(x0.dtype).eps)
    searches = Role.SEARCH in method.role
    start, unit = surface.sample(x0), jnp.ones((), x0.dtype)
    x0 = start.x
    if searches:
        # Such methods do not depend on the scale of f, so it is set to keep all products in range.
        size = jnp.maximum(abs(start.gradient).max(), eps * abs(start.value))
        root = _power_of_two(jnp.sqrt(jnp.where(start.finite, trees.reciprocal_scale(size), 1)))
        unit, surface = root * root, surface.scaled(root)
        start = Sample(x0, start.value * unit, start.gradient * unit)
    extent, probe = abs(x0).max(), options.escape_saddles
    tolerance = options.accuracy(x0)

    def arrive(state: _State, there: Sample, evaluations: jax.Array) -> _State:
        steps = state.steps + 1
        gone = (there.value == -jnp.inf) | (abs(there.x).max() > jnp.maximum(extent, 1) / eps**2)
        there = choose(there.value == -jnp.inf, state.here, there) if not searches else there
        failure = jnp.where(there.value < start.value, Status.UNBOUNDED, Status.NON_FINITE)
        return state._replace(
            here=there,
            best=state.best and choose(there.value < state.best.value, there, state.best),
            code=jnp.where(gone, failure, state.code).astype(jnp.int32),
            steps=steps,
            evaluations=state.evaluations + evaluations,
            path=state.path.at[steps].set(there.x) if options.path_length else state.path,
        )

    def advance(carry: tuple[_State, jax.Array, jax.Array]) -> tuple[_State, jax.Array, jax.Array]:
        state, taken, _ = carry
        there, memory, evaluations = _step(surface, method, coordinates, state.here, state.memory)
        moved, size = abs(there.x - state.here.x).max(), abs(there.x).max()
        halted = moved <= eps * extent
        slow = halted | (searches & (moved <= tolerance * size) & (taken >= state.patience))
        return arrive(state._replace(memory=memory), there, evaluations), taken + 1, slow

    def in_budget(state: _State) -> jax.Array:
        return (state.code == RUNNING) & (state.steps < options.max_steps)

    def round_(state: _State) -> _State:
        state, _, slow = jax.lax.while_loop(
            lambda c: in_budget(c[0]) & (c[1] < _STEPS_BETWEEN_INSPECTIONS) & ~c[2],
            advance,
            (state, jnp.int32(0), jnp.array(False)),
        )
        here, size = state.here, jnp.maximum(abs(state.here.x).max(), extent)
        # The Hessian of abs(z)² is NaN at 0 alone, so after a NaN it is taken a rounding away.
        beside = surface.region.inset(
            here.x + eps * (8 * here.x + size / 2 * irregular(x0)), 0 * size
        )
        point = jnp.where(jnp.isnan(state.inspected_gain), beside, here.x)
        # At a bound, a way down may be blocked. Its opposite is tried next, and then the interior.
        found = inspect(surface, point, probe, state.fruitless >= 2)
        step, gain = found.newton_step, jnp.asarray(found.gain)
        lingering = ~(gain < state.inspected_gain / 2)
        stuck = lingering & ~(here.value < state.inspected_value - here.noise)
        stationary = found.reliable & _is_stationary(
            here, found, start.value - here.value, extent, tolerance, lingering, stuck
        )
        solved = stationary & ~found.curves_down

        # The method gets help only where it is close, or has come to a halt by itself.
        leave = found.curves_down & (stationary | (slow & (state.fruitless % 2 == 0)))
        way_down = found.way_down * (jnp.maximum(size, 1) / abs(found.way_down).max())
        reverse = (way_down @ here.gradient > 0) ^ (state.fruitless == 1)
        step = jnp.where(leave, jnp.where(reverse, -way_down, way_down), step)
        helped = in_budget(state) & (slow | leave | (abs(step).max() <= 0.01 * size))
        tries = helped * jnp.where(solved, 1, _HALVINGS)
        improves = _improves(here, step, leave, surface.region.smooth)
        there, evaluations = halve_until(improves, surface, here, step, tries)
        moved = (there.x != here.x).any()

        fruitless = (state.fruitless + 1) * (
            stuck & slow & (there.value >= here.value - here.noise)
        )
        code = jnp.select(
            [state.code != RUNNING, solved, fruitless >= 3],
            [state.code, Status.SUCCESS, Status.STALLED],
            RUNNING,
        )
        state = state._replace(
            code=code.astype(jnp.int32),
            steps=state.steps - 1 + moved,
            inspected_value=here.value,
            inspected_gain=gain,
            fruitless=fruitless,
            patience=found.products // 2,
        )
        return arrive(state, there, evaluations)

    unknown = jnp.full_like(start.value, jnp.inf)
    state = _State(
        here=start,
        best=None if searches else start,
        memory=method.init(coordinates.tree(x0)),
        code=jnp.where(start.finite, RUNNING, Status.NON_FINITE).astype(jnp.int32),
        steps=jnp.int32(0),
        evaluations=jnp.int32(1),
        path=jnp.broadcast_to(x0, (options.path_length, x0.size)),
        inspected_value=unknown,
        inspected_gain=unknown,
        fruitless=jnp.int32(0),
        patience=jnp.int32(0),
    )
    state = jax.lax.while_loop(in_budget, round_, state)

    code = jnp.where(state.code == RUNNING, Status.OUT_OF_STEPS, state.code)
    best = state.here if searches else choose(code == Status.SUCCESS, state.here, state.best)
    path = jnp.where(
        jnp.arange(options.path_length)[:, None] > state.steps, state.here.x, state.path
    )
    best = Sample(best.x, best.value / unit, best.gradient / unit)
    return Outcome(best, code, state.steps, state.evaluations, path)


def _step(
    surface: Surface, method: Rule, coordinates: Coordinates, here: Sample, memory: Any
) -> tuple[Sample, Any, jax.Array]:
    """One step of the method, and how many evaluations it took."""
    params, grads = coordinates.tree(here.x), coordinates.tree(here.gradient)
    f = OverTrees(surface, coordinates)
    updates, new = method.update(grads, memory, params, value=here.value, grad=grads, value_fn=f)
    f.check_whole(updates)
    before, after = landing_in(memory), landing_in(new)
    searched = jnp.int32(0) if after is None else after.evaluations - before.evaluations
    if Role.SEARCH in method.role:
        there = Sample(coordinates.flat(after.params), after.value, coordinates.flat(after.grad))
        return there, new, searched
    step = coordinates.flat(updates)
    there, evaluations = halve_until(lambda _: jnp.array(True), surface, here, step, _HALVINGS)
    return there, new, searched + evaluations


def _is_stationary(
    here: Sample,
    found: Inspection,
    fallen: jax.Array,
    extent: jax.Array,
    tolerance: Any,
    lingering: jax.Array,
    stuck: jax.Array,
) -> jax.Array:
    """Whether the Newton step, and the gain that it promises, are too small to matter.

    ``lingering`` means that the gain has not halved since the last inspection, and ``stuck`` that
    the value has not fallen either. No clause changes if f is multiplied by a constant, and a
    large one that is added cannot excuse a long step.
    """
    step, gain, eps = found.newton_step, found.gain, float(jnp.finfo(here.x.dtype).eps)
    length, size = abs(step).max(), abs(here.x).max()
    extent = jnp.maximum(extent, size)
    each_small = (abs(step) <= tolerance * abs(here.x) + eps * extent).all()
    # In a curved valley, short steps go on lowering f. They may only if it is heading for zero.
    each_small &= (gain <= tolerance * abs(here.value)) | (gain >= abs(here.value) / 4)
    small = length <= tolerance * size
    invisible = gain <= jnp.minimum(here.noise, 80 * eps * fallen)
    # Toward a minimum like that of x⁴, the curvature drowns in rounding before the step is small.
    # So does that of a narrow valley, which is why the value must have vanished too.
    vanished = jnp.maximum(gain, abs(here.value)) <= eps**1.5 * fallen
    degenerate = vanished & (length <= eps ** (1 / 3) * extent)
    return each_small | (small & (invisible | stuck)) | (lingering & (invisible | degenerate))


def _improves(
    here: Sample, step: jax.Array, leave: jax.Array, smooth: bool
) -> Callable[[Sample], jax.Array]:
    """A lower value; or an equal one with a flatter slope, or off a saddle a steeper one.

    Unless the objective is ``smooth``, the gradient is not its slope, and an equal value will do.
    """
    eps = float(jnp.finfo(step.dtype).eps)
    short = ~leave & (abs(step).max() <= eps ** (1 / 3) * abs(here.x).max())
    noise = jnp.where(short, here.blur, here.noise)  # a short Newton step needs less proof

    def accept(there: Sample) -> jax.Array:
        before, after = here.gradient @ step, there.gradient @ step
        by_slope = jnp.where(leave, after < before, abs(after) < abs(before))
        by_slope = by_slope if smooth else ~leave
        change = there.value - here.value
        return jnp.where(abs(change) <= noise, by_slope, change < 0)

    return accept
