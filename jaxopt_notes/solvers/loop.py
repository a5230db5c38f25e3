"""The one solver loop. Each round iterates the method, certifies the point, and polishes it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.trees import choose
from jaxopt_notes.curvature.certify import Certificate, History, certify
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg import newton
from jaxopt_notes.linalg.dense import is_dense
from jaxopt_notes.solvers.methods.line_search import HALVINGS, halve_until
from jaxopt_notes.solvers.polish import polish
from jaxopt_notes.solvers.surface import OverTrees, Surface
from jaxopt_notes.transforms.rules import Role, Rule, landing_in

RUNNING = -1
_STEPS_PER_ROUND = 200
_STALLS = 3  # one round to try each of: a second look, the interior of the bounds, a last look
_UNEVEN = 32
_FEW = 10
_LONG = 0.01  # of a variable's travel


class Options(NamedTuple):
    max_steps: Any
    tolerance: Any  # of each coordinate's Newton step, relative to the coordinate
    escape_saddles: bool
    path_length: int  # 0 if none is recorded
    polish: bool = True
    dense: bool | None = None  # whether to form the Hessian; by default, if it is small
    idle_variables: bool = False  # whether it is normal for f to ignore some of them locally
    equilibrate: bool = False  # whether the method works in variables of equal curvature
    mend: bool = False  # whether differences replace derivatives that are not finite
    horizon: Any = None  # how far each variable may go before the run counts as diverged


class Outcome(NamedTuple):
    best: Sample
    code: jax.Array
    steps: jax.Array
    polish_steps: jax.Array
    evaluations: jax.Array
    path: jax.Array


class _Run(NamedTuple):
    """The sequence of iterates."""

    here: Sample
    best: Sample | None  # None where every step descends
    travel: jax.Array
    fruitful: jax.Array  # the travel at the latest step that gained something
    code: jax.Array
    steps: jax.Array
    polish_steps: jax.Array
    evaluations: jax.Array
    path: jax.Array

    @property
    def coasting(self) -> jax.Array:
        """Whether it has gone on for a long way without gaining anything."""
        return (self.travel > (1 + _LONG) * self.fruitful).any()


class _Method(NamedTuple):
    memory: Any
    units: Any  # of the variables as the method sees them, or None for the user's own


class _Round(NamedTuple):
    """What one round leaves for the next."""

    value: jax.Array
    gain: jax.Array
    stalls: jax.Array  # rounds in a row without progress
    fewest_steps: jax.Array  # so that certificates do not dominate the cost
    most_steps: jax.Array


def solve(
    surface: Surface, x0: jax.Array, method: Rule, coordinates: Coordinates, options: Options
) -> Outcome:
    """Minimize from ``x0``. The method works on the trees of ``coordinates``."""
    searches, tolerances = Role.SEARCH in method.role, Tolerances.for_solving(x0, options.tolerance)
    start, unit = surface.sample(x0), jnp.ones((), x0.dtype)
    if searches:
        surface, start, unit = _normalized(surface, start)

    def going(run: _Run) -> jax.Array:
        return (run.code == RUNNING) & (run.steps < options.max_steps)

    def iterate(run: _Run, state: _Method, last: _Round) -> tuple[_Run, _Method, jax.Array]:
        """Step until the method slows down. Also returns whether it did."""

        def advance(carry: tuple[_Run, Any, jax.Array]) -> tuple[_Run, Any, jax.Array]:
            old, state, _ = carry
            there, state, evaluations = _step(surface, method, coordinates, old.here, state)
            patient = searches & (old.steps - run.steps >= last.fewest_steps)
            share = jnp.where(patient, tolerances.step, tolerances.eps)
            slow = (abs(there.x - old.here.x) <= share * _size(old)).all()
            return _moved(old, start, there, evaluations, options.horizon), state, slow

        return jax.lax.while_loop(
            lambda c: going(c[0]) & (c[0].steps - run.steps < last.most_steps) & ~c[2],
            advance,
            (run, state, jnp.array(False)),
        )

    def round_(carry: tuple[_Run, Any, _Round]) -> tuple[_Run, Any, _Round]:
        before, state, last = carry
        if state.units is not None:
            state = _equilibrated(state, surface, before, method, coordinates)
        run, state, slow = iterate(before, state, last)
        here, history = run.here, History(start, run.travel, last.stalls > 0)
        certificate, model = _examine(surface, here, history, last, tolerances, options)
        code = _verdict(run, certificate, model, history, last, tolerances, options)
        run = run._replace(evaluations=run.evaluations + certificate.evaluations)
        if options.polish:
            solved = code == Status.SUCCESS
            wanted = going(run) & (solved | (code == RUNNING))
            found = polish(surface, here, certificate, history, tolerances, solved, wanted)
            moved = (found[0].x != here.x).any()
            run = _moved(run, start, *found, options.horizon, moved)
            run = run._replace(polish_steps=run.polish_steps + moved)

        progress = (certificate.gain < last.gain / 2) | (run.here.value < last.value - here.noise)
        progress &= ~jnp.isnan(certificate.gain)
        # Where a Newton step does more than a whole round of the method, more of them follow.
        outdone = here.value - run.here.value > before.here.value - here.value
        following = _Round(
            value=run.here.value,
            gain=certificate.gain,
            stalls=jnp.where(progress | ~(slow | certificate.stationary), 0, last.stalls + 1),
            fewest_steps=model.products // 2,
            most_steps=jnp.where(outdone, 1, _STEPS_PER_ROUND).astype(jnp.int32),
        )
        return run._replace(code=jnp.where(run.code == RUNNING, code, run.code)), state, following

    zero, unknown = jnp.int32(0), jnp.full_like(start.value, jnp.inf)
    run = _Run(
        here=start,
        best=None if searches else start,
        travel=jnp.zeros_like(x0),
        fruitful=jnp.zeros_like(x0),
        code=jnp.where(start.finite, RUNNING, Status.NON_FINITE).astype(jnp.int32),
        steps=zero,
        polish_steps=zero,
        evaluations=zero + 1,
        path=jnp.broadcast_to(start.x, (options.path_length, x0.size)),
    )
    first = _Round(unknown, unknown, zero, zero, zero + _STEPS_PER_ROUND)
    units = jnp.zeros_like(x0) if options.equilibrate and surface.region.smooth else None
    state = _Method(method.init(coordinates.tree(start.x)), units)
    run, _, _ = jax.lax.while_loop(lambda c: going(c[0]), round_, (run, state, first))

    code = _final_code(run, start, tolerances, options)
    best = run.here if searches else choose(code == Status.SUCCESS, run.here, run.best)
    best = Sample(best.x, best.value / unit, best.gradient / unit)
    path = jnp.where(jnp.arange(options.path_length)[:, None] > run.steps, run.here.x, run.path)
    return Outcome(best, code, run.steps, run.polish_steps, run.evaluations, path)


def _power_of_two(x: jax.Array) -> jax.Array:
    """The nearest one. Scaling by it is exact."""
    return jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, 0)


def _equilibrated(
    old: _Method, surface: Surface, run: _Run, method: Rule, coordinates: Coordinates
) -> _Method:
    """The method, started anew in variables of even curvature if its own are far from that."""
    x = run.here.x
    gradient, product, _ = surface.derivatives(x)
    scales, lengths, _ = newton.equilibrate_product(product, x)
    scales = jnp.where(lengths > 0, scales, 0)
    # A first step of 1 is then about Newton's, unless f is so nearly linear that this is wild.
    reach = jnp.minimum(abs(scales * gradient).max(), (jnp.maximum(abs(x), 1) / scales).min())
    units = _power_of_two(scales * reach)
    known = (units > 0) & (units < jnp.inf)
    change = jnp.where(known, units / old.units, jnp.nan)
    stale = ~old.units.any() | (jnp.nanmax(change) > _UNEVEN * jnp.nanmin(change))
    # Among many variables, some curvatures at the start are accidents, as of two atoms that touch.
    known &= (run.steps > 0) | (x.size <= _FEW)
    units = jnp.where(known, units, trees.nonzero(old.units))
    return choose(stale, _Method(method.init(coordinates.tree(x / units)), units), old)


def _normalized(surface: Surface, start: Sample) -> tuple[Surface, Sample, jax.Array]:
    """f times a power of two that keeps all products in range. A line search does not notice."""
    info = jnp.finfo(start.x.dtype)
    size = jnp.maximum(abs(start.gradient).max(), info.eps * abs(start.value))
    root = jnp.sqrt(jnp.where(start.finite, trees.reciprocal_scale(size), 1))
    root = _power_of_two(root)
    unit = root * root
    return surface.scaled(root), Sample(start.x, start.value * unit, start.gradient * unit), unit


def _size(run: _Run) -> jax.Array:
    return jnp.maximum(abs(run.here.x), run.travel)


def _step(
    surface: Surface, method: Rule, coordinates: Coordinates, here: Sample, state: _Method
) -> tuple[Sample, _Method, jax.Array]:
    """One step of the method, and how many evaluations it took."""
    memory, units = state
    if units is not None:
        scaled = surface.in_units(units), method, coordinates, here.in_units(units)
        there, state, evaluations = _step(*scaled, _Method(memory, None))
        return there.in_units(1 / units), state._replace(units=units), evaluations
    params, grads = coordinates.tree(here.x), coordinates.tree(here.gradient)
    f = OverTrees(surface, coordinates)
    updates, new = method.update(grads, memory, params, value=here.value, grad=grads, value_fn=f)
    f.check_whole(updates)
    before, after = landing_in(memory), landing_in(new)
    searched = jnp.int32(0) if after is None else after.evaluations - before.evaluations
    if Role.SEARCH in method.role:
        there = Sample(coordinates.flat(after.params), after.value, coordinates.flat(after.grad))
        return there, _Method(new, None), searched
    step = coordinates.flat(updates)
    there, evaluations = halve_until(lambda _: jnp.array(True), surface, here, step, HALVINGS)
    return there, _Method(new, None), searched + evaluations


def _moved(
    run: _Run, start: Sample, there: Sample, evaluations: Any, horizon: Any, steps: Any = 1
) -> _Run:
    """The run after a step. It ends at the horizon, which by default is where squares overflow."""
    tolerances = Tolerances.for_solving(there.x)
    if horizon is None:
        horizon = float(jnp.finfo(there.x.dtype).max) ** 0.5 / 16 + abs(start.x) / tolerances.eps
    gone = (there.value == -jnp.inf) | (abs(there.x - start.x) > horizon).any()
    there = choose(there.value == -jnp.inf, run.here, there)
    travel = jnp.maximum(run.travel, abs(there.x - start.x))
    fall, fallen = run.here.value - there.value, start.value - there.value
    # Toward a value of 0, each step may gain much of what is left, and still nothing to speak of.
    reference = jnp.where(
        fall >= abs(there.value) / 64, fallen, jnp.minimum(fallen, abs(there.value))
    )
    failure = jnp.where(fallen >= 0, Status.UNBOUNDED, Status.NON_FINITE)
    return run._replace(
        here=there,
        best=run.best and choose(there.value < run.best.value, there, run.best),
        travel=travel,
        fruitful=jnp.where(fall > tolerances.cancellation * reference, travel, run.fruitful),
        code=jnp.where(gone, failure, run.code).astype(jnp.int32),
        steps=run.steps + steps,
        evaluations=run.evaluations + evaluations,
        path=run.path.at[run.steps + steps].set(there.x) if len(run.path) else run.path,
    )


def _examine(
    surface: Surface,
    here: Sample,
    history: History,
    last: _Round,
    tolerances: Tolerances,
    options: Options,
) -> tuple[Certificate, newton.Newton]:
    # The Hessian of abs(z)² is NaN at 0 alone, so after a NaN it is taken a rounding away.
    nudge = tolerances.noise * jnp.where(here.x == 0, tolerances.eps, here.x)
    beside = surface.region.inset(here.x + nudge * newton.signs(nudge), abs(nudge))
    x = jnp.where(jnp.isnan(last.gain), beside, here.x)
    gradient, product, eps = surface.derivatives(x)
    gradient = jnp.where(here.gradient == 0, gradient * (x == here.x), gradient)
    # A bound may block the way down that was found, and leave another one open in the interior.
    system = surface.region.newton_system(here.x, gradient, product, interior=last.stalls > 0)
    model = newton.solve(system, eps, "search" if options.escape_saddles else "step", options.dense)
    smooth = surface.region.smooth
    certificate = certify(surface.sample, here, system, model, tolerances, history, smooth)
    return certificate._replace(falls=certificate.falls & options.escape_saddles), model


def _verdict(
    run: _Run,
    certificate: Certificate,
    model: newton.Newton,
    history: History,
    last: _Round,
    tolerances: Tolerances,
    options: Options,
) -> jax.Array:
    """The status that a certificate supports, or RUNNING."""
    here, gain = run.here, certificate.gain
    fallen = history.start.value - here.value
    # A large x or f makes much look negligible, so digits are gained for as long as they come.
    converged = (abs(certificate.step) <= tolerances.step * run.travel).all()
    converged |= ~(gain < last.gain / 2) & ((gain <= tolerances.noise * fallen) | history.stuck)
    # Negative curvature along which f does not fall is blocked, or is that of a symmetry.
    minimum = ~certificate.falls & (~model.curves_down | history.stuck)
    settled, stalled = certificate.stationary & converged & minimum, last.stalls >= _STALLS
    plateau = _levels_off(run, certificate, model, history.start, tolerances, options)
    plateau = (plateau & (settled | stalled)) | (certificate.one_sided & stalled)
    plateau |= certificate.one_sided & run.coasting & (gain <= here.noise) & ~certificate.stationary
    return jnp.select(
        [plateau, settled, stalled & jnp.isnan(gain), stalled],
        [Status.PLATEAU, Status.SUCCESS, Status.NON_FINITE, Status.STALLED],
        RUNNING,
    ).astype(jnp.int32)


def _is_far(run: _Run, start: Sample, factor: float) -> jax.Array:
    return abs(run.here.x) > factor * trees.nonzero(abs(start.x))


def _levels_off(
    run: _Run,
    certificate: Certificate,
    model: newton.Newton,
    start: Sample,
    tolerances: Tolerances,
    options: Options,
) -> jax.Array:
    here = run.here
    # A valley that leads to infinity looks like a symmetry, except that the run followed it.
    singular = model.singular & is_dense(here.x.size)
    faint = run.travel <= model.scales * here.noise**0.5
    valley = (_is_far(run, start, 1 / tolerances.eps) & (singular | faint)).any()
    # Or it has narrowed until rounding the variables blurs a visible share of the whole descent.
    blurred = certificate.grain > tolerances.eps**0.5 * (start.value - here.value)
    valley |= singular & blurred & (run.travel > 4 * trees.nonzero(abs(start.x))).any()
    idle = certificate.idle & (not options.idle_variables)
    # Where f has fallen to 0, as a hinge loss does, there is nothing left to do.
    something_left = (here.value < 0) | (here.value > tolerances.eps * (start.value - here.value))
    return (certificate.one_sided & run.coasting) | ((idle | valley) & something_left)


def _final_code(run: _Run, start: Sample, tolerances: Tolerances, options: Options) -> jax.Array:
    """A run that has failed very far from its start has run away: down a slope, or along a tail."""
    code = jnp.where(run.code == RUNNING, Status.OUT_OF_STEPS, run.code)
    if options.horizon is not None:
        return code
    ran_away = (code == Status.STALLED) | (code == Status.NON_FINITE)
    ran_away &= _is_far(run, start, 1 / tolerances.vanishing).any() & (run.here.value < start.value)
    tail = run.coasting | (run.here.value > 0)
    ran_away |= (code == Status.UNBOUNDED) & _is_far(run, start, 1 / tolerances.eps).any()
    return jnp.where(ran_away, jnp.where(tail, Status.PLATEAU, Status.UNBOUNDED), code)
