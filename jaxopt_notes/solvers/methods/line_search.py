"""Line searches. Each turns a direction that points uphill into a step down, as a rate would."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import checks, trees
from jaxopt_notes.solvers.surface import Sample, Surface, search_rule
from jaxopt_notes.transforms.rules import Rule
from jaxopt_notes.transforms.settings import Flag
from jaxopt_notes.transforms.value import piece

_Share = Annotated[Any, checks.Range(0, 1, "()")]
_MOST_TRIALS, _TRIALS_FOR_A_FLAT_SLOPE = 40, 3
_TIGHT = 0.5  # below this c₂, a method relies on the flat slope that it asks for
_STEADY = 0.1  # of a slope, from one trial to a shorter one
HALVINGS = 30


class _Trial(NamedTuple):
    """A step length, with the value and the slope along the line there."""

    t: jax.Array
    value: jax.Array
    slope: jax.Array


def _decreases(
    here: Sample, start: _Trial, trial: _Trial, share: Any, promised: jax.Array
) -> jax.Array:
    """Armijo's condition. Where rounding hides the change, the slopes decide, as for a quadratic.

    That is Hager and Zhang's approximate condition (2005). Without it, float32 stops at half its
    digits.
    """
    change = trial.value - start.value
    by_value = change <= share * promised
    by_slope = trial.slope <= (2 * share - 1) * start.slope
    finite = jnp.isfinite(trial.slope) & ~jnp.isnan(change)
    return (finite & jnp.where(abs(change) <= here.noise, by_slope, by_value)) | (
        change == -jnp.inf
    )


def _between(low: _Trial, high: _Trial, noise: jax.Array) -> jax.Array:
    """The minimum of the cubic through two trials, kept away from both."""
    width, rise = high.t - low.t, high.value - low.value
    chord = jnp.where(abs(rise) <= noise, (low.slope + high.slope) / 2, rise / width)
    a, b, chord = (x / -low.slope for x in (low.slope, high.slope, chord))
    excess = a + b - 3 * chord
    root = jnp.sqrt(excess * excess - a * b)
    share = 1 - (b + root - excess) / (b - a + 2 * root)
    return low.t + width * jnp.where(jnp.isfinite(share), jnp.clip(share, 0.01, 0.9), 0.1)


def _bracketing(
    surface: Surface, here: Sample, way: jax.Array, t: jax.Array, c1: Any, c2: Any
) -> tuple[Sample, _Trial, jax.Array]:
    """Search until the value has fallen enough, and the slope is within ``c2`` of the first.

    If no trial succeeds, the last one goes back to the lowest point that was good.
    """
    start = _Trial(jnp.zeros_like(t), here.value, here.gradient @ way)
    corner = surface.region.breakpoint(here.x, way)

    def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        _, following, low, high, trials, _ = carry
        last = (trials >= _MOST_TRIALS) | (high.t - low.t <= 1e-3 * low.t)
        t = jnp.where(last, low.t, following.t)
        # Creeping up to a bound would jam the method, so a search that has passed one tries it.
        at_corner = (t < corner) & (corner < high.t) & (high.t < jnp.inf)
        t = jnp.where(at_corner, corner, t)
        there = surface.sample(here.x + t * way)
        onward = surface.region.passable(there.x, way)
        trial = _Trial(t, there.value, there.gradient @ onward)
        promised, bent = t * start.slope, jnp.array(False)
        if onward is not way:
            # A path that bends along a bound has a kink, where no slope may be flat enough.
            promised = jnp.minimum(here.gradient @ (there.x - here.x), 0)
            bent = (onward != way).any()
        good = _decreases(here, start, trial, c1, promised)
        good = (good | (at_corner & there.finite)) & (trial.value <= low.value + here.noise)
        # A step across a kink of f shows BFGS where that is, even if it gains nothing (Lewis and
        # Overton, 2013).
        across = (trial.slope > 0) & there.finite & (trials >= _TRIALS_FOR_A_FLAT_SLOPE)
        level = (low.t == 0) & (abs(trial.value - low.value) <= here.noise)
        jumps = abs(trial.slope - high.slope) <= _STEADY * trial.slope  # a smooth one would fall
        across &= (good & (c2 > _TIGHT)) | (level & jumps)
        flat = ~(abs(trial.slope) > -c2 * start.slope)
        done = (last & ~at_corner) | across | (good & (bent | at_corner | flat))
        short = good & (trial.slope < 0)
        farther = t - trial.slope * (t - low.t) / (trial.slope - low.slope)
        farther = jnp.where(trial.slope > low.slope, jnp.clip(farther, 1.5 * t, 100 * t), 10 * t)
        low, high = optax.tree.where(short, trial, low), optax.tree.where(short, high, trial)
        t = jnp.where(jnp.isinf(high.t), farther, _between(low, high, here.noise))
        return there, trial._replace(t=jnp.where(done, trial.t, t)), low, high, trials + 1, done

    unknown = jax.tree.map(lambda x: jnp.full_like(x, jnp.inf), start)
    carry = here, start._replace(t=t), start, unknown, jnp.int32(0), ~(start.slope < 0)
    there, trial, _, _, trials, _ = jax.lax.while_loop(lambda c: ~c[-1], attempt, carry)
    return there, trial._replace(slope=start.slope), trials


def _searching(c1: Any, c2: Any, scaled: bool, growth: float) -> Rule:
    def search(fall: jax.Array, surface: Surface, here: Sample, direction: jax.Array) -> Any:
        direction = surface.region.usable(here.x, here.gradient, direction)
        slope = here.gradient @ direction
        usable = jnp.isfinite(slope) & (slope != 0)
        way = jnp.where(usable, -jnp.sign(slope) * direction, -here.gradient)
        if scaled:
            t = jnp.ones_like(slope)
        else:  # expect to fall as far as last time
            way *= trees.reciprocal_scale(abs(way).max())
            t = growth * fall / (here.gradient @ way)
            t = jnp.where((t > 0) & jnp.isfinite(t), t, 1)
        there, taken, trials = _bracketing(surface, here, way, t, c1, c2)
        return taken.t * taken.slope, there, trials

    return search_rule(lambda x: jnp.zeros((), x.dtype), search)


@piece
def strong_wolfe(decrease: _Share = 1e-4, flatness: _Share = 0.9, scaled: Flag = True) -> Rule:
    """Find t with f(t) ≤ f(0) + decrease·t·f′(0) and |f′(t)| ≤ flatness·|f′(0)|.

    These are Wolfe's c₁ and c₂. It steps back from NaN and infinity. ``scaled`` says that the
    direction has about the right length, as Newton's has; otherwise the first trial comes from the
    previous step.

    Args:
        flatness: Wolfe's c₂: the share of the first slope that may be left.

    Nocedal and Wright, chapter 3: https://doi.org/10.1007/978-0-387-40065-5

    >>> method = jn.chain(jn.rms_scale(0.9), jn.strong_wolfe(scaled=False))
    >>> print(jn.minimize(lambda x: (x - 3) ** 2, 0.0, method).params)
    3.0
    """
    return _searching(decrease, flatness, scaled, growth=1)


@piece
def backtracking(decrease: _Share = 1e-4, scaled: Flag = True) -> Rule:
    """Shorten the step until f(t) ≤ f(0) + decrease·t·f′(0). See ``strong_wolfe`` for the rest.

    Nocedal and Wright, chapter 3: https://doi.org/10.1007/978-0-387-40065-5

    >>> print(jn.minimize(jnp.cosh, 2.0, jn.newton(jn.backtracking())).value)
    1.0
    """
    return _searching(decrease, jnp.inf, scaled, growth=2)


def halve_until(
    accept: Callable[[Sample], jax.Array],
    surface: Surface,
    here: Sample,
    step: jax.Array,
    tries: Any,
) -> tuple[Sample, jax.Array]:
    """The first of here + step, here + step / 2, … that is finite and accepted; else ``here``."""

    def attempt(carry: tuple[Sample, jax.Array, jax.Array]) -> tuple[Sample, jax.Array, jax.Array]:
        trials = carry[1].astype(step.dtype)
        halvings = trials + jnp.maximum(trials - 4, 0) ** 2 // 4  # a wild step shrinks faster
        there = surface.sample(here.x + step * 0.5**halvings)
        return there, carry[1] + 1, (there.finite & accept(there)) | (there.value == -jnp.inf)

    start = here, jnp.int32(0), jnp.array(False)
    there, trials, found = jax.lax.while_loop(lambda c: ~c[2] & (c[1] < tries), attempt, start)
    return optax.tree.where(found, there, here), trials
