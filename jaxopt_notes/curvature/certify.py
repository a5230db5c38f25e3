"""The one judge of a point. Its verdict does not depend on the units of any variable, or of f."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes.curvature.probing import RUNGS, Sample, follow
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg.newton import Newton, NewtonSystem, signs

_MARGIN = 64  # a probe looks for a change this many times what an error in x could explain
_LOPSIDED = 3  # rungs by which a side must stay level for longer than the other


class History(NamedTuple):
    """What a solver knows besides the point: the only scale of a variable that goes to 0."""

    start: Sample
    travel: jax.Array  # the farthest that each variable has been from its start
    stuck: jax.Array  # whether progress has ended


class Certificate(NamedTuple):
    stationary: jax.Array
    step: jax.Array  # Newton's
    gain: jax.Array  # how much that would lower f
    grain: jax.Array  # how much rounding the variables may raise it
    falls: jax.Array  # whether a probe found a way down: off a saddle, or past a kink
    lower: Sample  # where it leads
    one_sided: jax.Array  # whether f stays level one way, and rises the other way
    idle: jax.Array  # whether f depends on some variable, but not near this point
    evaluations: jax.Array


def certify(
    sample: Callable[[jax.Array], Sample],
    here: Sample,
    system: NewtonSystem,
    newton: Newton,
    tolerances: Tolerances,
    history: History | None = None,
    smooth: bool = True,
) -> Certificate:
    """Judge a point by its Newton step, and check that against the function on both sides.

    It is stationary if one of these holds:

    - The gradient is no more than rounding the variables makes it.
    - The step is short beside each variable, or its gain is lost in the rounding of f; and the
      quadratic model holds well beyond it, so that a critical point is really there.
    - A solver has all but arrived at a degenerate minimum, where no quadratic model holds.
    """
    step = system.offset + system.lift(newton.step)
    own_gain = -system.gradient @ newton.step / 2
    gain = system.offset_gain + own_gain
    size = abs(here.x) if history is None else jnp.maximum(abs(here.x), history.travel)

    # What f gains from an error of a few roundings in every variable.
    spacing = tolerances.noise * system.point / trees.nonzero(newton.scales) * (newton.scales > 0)
    grain = spacing @ spacing
    rounded = (abs(system.gradient) <= tolerances.rounding * newton.reach).all() & (gain <= grain)
    rounded &= newton.doubtful_gain <= here.noise + tolerances.degenerate * grain
    rounded |= (abs(step) <= tolerances.noise * abs(here.x)).all()
    short = (abs(step) <= tolerances.step * size).all()
    invisible = gain <= tolerances.gain * abs(here.value)
    arrived = history is not None and _arrived(here, step, gain, tolerances, history)
    plausible = newton.reliable & (rounded | short | invisible | arrived)

    level = _level(here, _MARGIN * gain + grain, newton, tolerances, smooth)
    stretch = jnp.sqrt(level) * jnp.where(own_gain > 0, jax.lax.rsqrt(own_gain), 0)
    steps = [system.lift(stretch * newton.step), *_local_steps(system, newton, level, tolerances)]
    wanted = plausible
    if history is not None:
        unfelt = _unfelt(here, newton, history)
        span = trees.nonzero(jnp.where(history.travel > 0, history.travel, size))
        steps += [unfelt * span * signs(span) / 2, (here.x - history.start.x) / 16]
        wanted |= history.stuck
    both = jnp.where(wanted, jnp.stack(steps), 0)
    rays = jax.lax.map(
        lambda step: follow(sample, here, step, level / 4, smooth), jnp.concatenate([both, -both])
    )
    rungs, falls, work = (x.reshape(2, -1) for x in (rays.rungs, rays.falls, rays.work))

    predicted = stretch * (stretch * newton.bend + jnp.array([-2, 2]) * own_gain)
    quadratic = ~(abs(work[:, 0] - predicted) > level).any()
    stationary = rounded | arrived | (quadratic & short)
    stationary |= invisible & (quadratic | newton.singular)

    idle = jnp.array(False)
    if history is not None:
        matters = (rungs[:, 3] < RUNGS).any() | (unfelt * history.start.gradient).any()
        idle = (rungs[:, 3] > 0).any() & matters
        # A fall beyond a plateau, or along the way here, belongs to another basin.
        falls &= jnp.array([True, ~idle | newton.curves_down, ~idle, ~idle, False])
    lowest = jnp.where(falls.ravel(), rays.lowest.value, jnp.inf).argmin()
    return Certificate(
        stationary=plausible & stationary,
        step=step,
        gain=gain,
        grain=grain,
        falls=falls.any(),
        lower=jax.tree.map(lambda x: x[lowest], rays.lowest),
        one_sided=((abs(rungs[0] - rungs[1]) >= _LOPSIDED) & ~jnp.isnan(work.sum(0))).any(),
        idle=idle,
        evaluations=rays.evaluations.sum(dtype=jnp.int32),
    )


def _arrived(
    here: Sample, step: jax.Array, gain: jax.Array, tolerances: Tolerances, history: History
) -> jax.Array:
    """Whether next to nothing is left of the way and of the fall, as toward the minimum of x⁴.

    In a curved valley, steps are short as well, but each gains only a small share of f.
    """
    value, fallen = abs(here.value), history.start.value - here.value
    vanished = (gain <= tolerances.vanishing * fallen) & (
        (value <= tolerances.vanishing * fallen) | (gain <= tolerances.vanishing * value)
    )
    share = jnp.where(history.stuck, tolerances.degenerate, tolerances.eps**2)
    near = abs(step) <= share * history.travel + tolerances.rounding * abs(here.x)
    return vanished & near.all() & (history.stuck | (gain >= value / 4) | (gain <= here.noise))


def _level(
    here: Sample, explained: jax.Array, newton: Newton, tolerances: Tolerances, smooth: bool
) -> jax.Array:
    """The least change of f that a probe can trust. If all is exactly 0, any small one serves."""
    level = jnp.nan_to_num(explained, posinf=0)
    level += tolerances.vanishing * abs(here.value) if smooth else 4 * here.blur
    small = (tolerances.eps**2 / trees.nonzero(newton.scales.max())) ** 2
    return jnp.where(level > 0, level, small) + jnp.finfo(level.dtype).tiny / tolerances.eps


def _local_steps(
    system: NewtonSystem, newton: Newton, level: jax.Array, tolerances: Tolerances
) -> list[Any]:
    """Along the least curvature, and in all variables at once, far enough for f to change so."""
    flat = tolerances.eps**0.5 * trees.nonzero(abs(system.point))
    lengths = jnp.where(newton.scales > 0, newton.scales * jnp.sqrt(level), flat)
    return [system.lift(newton.lowest * jnp.sqrt(level)), system.lift(lengths * signs(lengths))]


def _unfelt(here: Sample, newton: Newton, history: History) -> jax.Array:
    """The variables whose curvature, over their whole way, is nothing to f or its first slope."""
    span = history.travel / trees.nonzero(newton.scales)
    faded = span < jnp.finfo(span.dtype).eps ** 0.5 * abs(history.start.gradient) * newton.scales
    return (newton.scales == 0) | (faded & (span * span <= here.noise))
