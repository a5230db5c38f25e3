"""The one judge of a point. Its verdict does not depend on the units of any variable, or of f."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes.curvature.probing import GROWTH, MOST_STEPS, Ray, Sample, Sampler, probe
from jaxopt_notes.curvature.tolerances import (
    DRIFT,
    FAR,
    ONE_SIDED,
    PROBE_MARGIN,
    REMAINING_STEPS,
    Tolerances,
)
from jaxopt_notes.linalg.newton import Newton, NewtonSystem, signs

# The directions that are probed. The last two need a trajectory.
_NEWTON, _LEAST_CURVATURE, _ALL_VARIABLES, _INSENSITIVE, _PATH = range(5)


class Trajectory(NamedTuple):
    """What a solver knows besides the point: the only scale of a variable that goes to 0."""

    start: Sample
    travel: jax.Array  # the farthest that each variable has been from its start
    stalled: jax.Array  # whether progress has ended

    def sizes(self, x: jax.Array) -> jax.Array:
        return jnp.maximum(abs(x), self.travel)

    def descent(self, here: Sample) -> jax.Array:
        return self.start.value - here.value


class Certificate(NamedTuple):
    stationary: jax.Array
    step: jax.Array  # Newton's
    decrease: jax.Array  # of f, as predicted for that step
    resolution: jax.Array  # how much a few roundings of every variable raise f
    quadratic: jax.Array  # whether the model holds well beyond the step
    way_down: jax.Array  # a step off a saddle, or past a kink; 0 if the probes found none
    one_sided: jax.Array  # whether f stays level one way, and rises the other way
    saturated: jax.Array  # whether f depends on some variable, but not near this point
    model: Newton
    evaluations: jax.Array

    @property
    def falls(self) -> jax.Array:
        return self.way_down.any()


def certify(
    sample: Sampler,
    here: Sample,
    system: NewtonSystem,
    model: Newton,
    tolerances: Tolerances,
    trajectory: Trajectory | None = None,
    smooth: bool = True,
) -> Certificate:
    """Judge a point by its Newton step, and check that against the function on both sides.

    It is stationary if one of these holds:

    - The step is no more than a rounding of each variable.
    - A solver has all but arrived at a degenerate minimum, where no quadratic model holds.
    - The step is short beside each variable, or its decrease is lost in the rounding of f or of x;
      and the quadratic model holds well beyond it, so that a critical point is really there.
    - The decrease is lost like that, and the Hessian is singular, as it is at a symmetry.
    """
    step = system.offset + system.lift(model.step)
    free_decrease = -system.gradient @ model.step / 2
    decrease = system.offset_decrease + free_decrease
    roundings = tolerances.noise * jnp.where(model.scales > 0, system.point / model.scales, 0)
    resolution = roundings @ roundings

    exact = (abs(step) <= tolerances.noise * abs(here.x)).all()
    if trajectory is not None:
        exact |= _is_degenerate_limit(here, step, decrease, trajectory, tolerances)
    sizes = abs(here.x) if trajectory is None else trajectory.sizes(here.x)
    # Only a variable that may be on its way to 0 is measured by how far it has come.
    may_vanish = model.singular | (abs(here.x) <= REMAINING_STEPS * abs(step))
    short = (abs(step) <= tolerances.step * jnp.where(may_vanish, sizes, abs(here.x))).all()
    if trajectory is None:  # an offset makes any step look short, but cannot hide what it gains
        short &= ~tolerances.is_visible(decrease, here.value, resolution)
    invisible = _is_invisible(here, system, model, decrease, resolution, tolerances)
    reliable = model.reliable & ~_misses_a_slope(here, system, model, decrease, tolerances)
    candidate = reliable & (exact | short | invisible)

    level = _level(here, PROBE_MARGIN * decrease + resolution, model, tolerances, smooth)
    stretch = jnp.sqrt(level) * jnp.where(free_decrease > 0, jax.lax.rsqrt(free_decrease), 0)
    directions = _directions(system, model, stretch, level, tolerances)
    if trajectory is not None:
        insensitive = _insensitive(here, model, trajectory, tolerances)
        directions += _far_directions(here, insensitive, trajectory)
    wanted = candidate if trajectory is None else candidate | trajectory.stalled
    ways = jnp.where(wanted, jnp.stack(directions), 0)
    rays = probe(sample, here, ways, level / 4, smooth)

    predicted = stretch * (stretch * model.curvature + jnp.array([-2, 2]) * free_decrease)
    allowed = level + _slope_error(here, stretch * model.step, model, tolerances)
    quadratic = ~(abs(rays.slope[_NEWTON] - predicted) > allowed).any()
    saturated = jnp.array(False)
    if trajectory is not None:
        saturated = _is_saturated(rays, insensitive * trajectory.start.gradient)
    way_down = _way_down(here, rays, ways, saturated, model.curves_down)
    # Negative curvature along which f does not fall is as doubtful as none.
    singular = model.singular | (model.curves_down & ~way_down.any())
    # Along a symmetry the step is noise divided by noise, and would only make the point wander.
    wanders = singular & (decrease <= here.noise)
    return Certificate(
        stationary=candidate & (exact | quadratic | (invisible & singular)),
        step=jnp.where(wanders, system.offset + system.lift(model.damped), step),
        decrease=decrease,
        resolution=resolution,
        quadratic=quadratic,
        way_down=way_down,
        one_sided=_is_one_sided(rays, ways.at[_NEWTON].multiply(~wanders), sizes, model.scales),
        saturated=saturated,
        model=model,
        evaluations=rays.evaluations.sum(dtype=jnp.int32),
    )


def _misses_a_slope(
    here: Sample, system: NewtonSystem, model: Newton, decrease: jax.Array, tolerances: Tolerances
) -> jax.Array:
    """Whether a modest move of one variable alone gains far more than the step.

    An indefinite Hessian has no natural scales, and in poor ones that can happen. A variable may be
    near 0 by accident, so a slope that no error in x explains is followed much farther.
    """
    slopes, sizes, alone = abs(system.gradient), abs(system.point), model.coordinate_steps
    is_explained = slopes <= tolerances.step * model.sensitivity
    reach = jnp.where(is_explained, REMAINING_STEPS, 1 / tolerances.half_digits) * sizes
    gain = jnp.where(alone < reach, alone * slopes, 0).max() / 2
    by_rounding = (tolerances.noise * sizes) @ (tolerances.noise * model.sensitivity)
    return gain > PROBE_MARGIN * decrease + by_rounding + here.noise


def _is_invisible(
    here: Sample,
    system: NewtonSystem,
    model: Newton,
    decrease: jax.Array,
    resolution: jax.Array,
    tolerances: Tolerances,
) -> jax.Array:
    """Whether the decrease is lost in the rounding of f, or of x.

    For the second, rounding x must explain the gradient, and leave no slope along flat directions.
    """
    explained = abs(system.gradient) <= tolerances.rounding * model.sensitivity
    # A variable that goes to 0 has no size. It may matter as much as one rounding of the others.
    vanishes = abs(system.point + model.step) <= tolerances.degenerate * abs(system.point)
    explained |= vanishes & (decrease <= resolution * (tolerances.eps / tolerances.noise) ** 2)
    level = model.singular_decrease <= here.noise + tolerances.degenerate * resolution
    by_x = (decrease <= resolution) & explained.all() & level
    return by_x | (decrease <= tolerances.decrease * abs(here.value))


def _is_degenerate_limit(
    here: Sample,
    step: jax.Array,
    decrease: jax.Array,
    trajectory: Trajectory,
    tolerances: Tolerances,
) -> jax.Array:
    """Whether next to nothing is left of the way and of the descent, as toward the minimum of x⁴.

    In a curved valley, steps are short as well, but each takes only a small share of f.
    """
    value, descent = abs(here.value), trajectory.descent(here)
    left = jnp.where(decrease <= tolerances.vanishing * value, decrease, jnp.fmax(decrease, value))
    share = jnp.where(trajectory.stalled, tolerances.degenerate, tolerances.extreme)
    near = (abs(step) <= share * trajectory.travel + tolerances.rounding * abs(here.x)).all()
    creeping = (here.noise < decrease) & (decrease < value / 4) & ~trajectory.stalled
    return near & (left <= tolerances.vanishing * descent) & ~creeping


def _level(
    here: Sample, explained: jax.Array, model: Newton, tolerances: Tolerances, smooth: bool
) -> jax.Array:
    """The least change of f that a probe can trust. If all is exactly 0, any small one serves."""
    level = jnp.nan_to_num(explained, posinf=0)
    level += tolerances.vanishing * abs(here.value) if smooth else 4 * here.cancellation
    small = (tolerances.extreme / trees.nonzero(model.scales.max())) ** 2
    return jnp.where(level > 0, level, small) + jnp.finfo(level.dtype).tiny / tolerances.eps


def _slope_error(here: Sample, way: jax.Array, model: Newton, tolerances: Tolerances) -> jax.Array:
    """The rounding in wayᵀ·H·way and in two of gᵀ·way, whose scaled terms are about 1 and √f."""
    length = jnp.where(model.scales > 0, abs(way) / model.scales, 0).sum()
    return tolerances.rounding * length * (length + 2 * jnp.sqrt(abs(here.value)))


def _directions(
    system: NewtonSystem,
    model: Newton,
    stretch: jax.Array,
    level: jax.Array,
    tolerances: Tolerances,
) -> list[jax.Array]:
    """The first three, each long enough for the model to change by ``level``."""
    flat = tolerances.half_digits * trees.nonzero(abs(system.point))
    lengths = jnp.where(model.scales > 0, model.scales * jnp.sqrt(level), flat)
    ways = stretch * model.step, model.lowest * jnp.sqrt(level), lengths * signs(lengths)
    return [system.lift(way) for way in ways]


def _far_directions(
    here: Sample, insensitive: jax.Array, trajectory: Trajectory
) -> list[jax.Array]:
    """The last two. They are on the scale of the run, where a plateau shows its edge."""
    path = here.x - trajectory.start.x
    onward = jnp.where(path != 0, path, trees.nonzero(trajectory.sizes(here.x)) * signs(path))
    return [insensitive * onward / 2, path / 16]


def _insensitive(
    here: Sample, model: Newton, trajectory: Trajectory, tolerances: Tolerances
) -> jax.Array:
    """The variables whose curvature, over their whole way, is nothing to f or its first slope."""
    span = trajectory.travel / trees.nonzero(model.scales)
    faded = span < tolerances.half_digits * abs(trajectory.start.gradient) * model.scales
    return (model.scales == 0) | (faded & (span * span <= here.noise))


def _is_saturated(rays: Ray, first_slopes: jax.Array) -> jax.Array:
    """Whether f is level in the insensitive variables here, but not everywhere."""
    steps = rays.level_steps[_INSENSITIVE]
    return (steps > 0).any() & ((steps < MOST_STEPS).any() | first_slopes.any())


def _is_one_sided(rays: Ray, ways: jax.Array, sizes: jax.Array, scales: jax.Array) -> jax.Array:
    """Whether f stays level much longer on one side, and for more than a few roundings of x."""
    forward, backward = rays.level_steps.T
    comparable = (~jnp.isnan(rays.slope) & (rays.length == 0)).all(1)  # neither bent nor falling
    growth = GROWTH ** jnp.maximum(forward, backward).astype(ways.dtype)
    far = (abs(ways) * growth[:, None] > DRIFT * sizes).any(1)
    # Where both sides stay level far beyond the run, as along a symmetry, rounding has ended them.
    fewest, scales = jnp.minimum(forward, backward).astype(ways.dtype), trees.nonzero(scales)
    reach = (abs(ways) / scales).max(1) * GROWTH ** (fewest - 1)
    near = (fewest == 0) | (reach <= FAR * (sizes / scales).max())
    return (comparable & far & near & (abs(forward - backward) >= ONE_SIDED)).any()


def _way_down(
    here: Sample, rays: Ray, ways: jax.Array, saturated: jax.Array, curves_down: jax.Array
) -> jax.Array:
    """The best one. A fall beyond a plateau, or along the path, belongs to another basin."""
    local = jnp.array([True, curves_down | ~saturated, ~saturated, ~saturated, False])
    # A slope that neither the values nor the curvature confirm may be noise.
    confirmed = curves_down | (rays.lowest < here.value - here.noise)
    lengths = jnp.where(local[: len(ways), None] & confirmed, rays.length, 0).ravel()
    best = jnp.where(lengths != 0, rays.lowest.ravel(), jnp.inf).argmin()
    return jnp.where(lengths[best] != 0, lengths[best] * ways[best // 2], 0)
