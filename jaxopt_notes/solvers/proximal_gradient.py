"""The accelerated proximal gradient method, for a penalty with kinks or for a projection."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes import _tree
from jaxopt_notes.solvers.regions import Proximal
from jaxopt_notes.solvers.surface import Sample, Surface, choose, search_rule
from jaxopt_notes.transforms.rules import Rule
from jaxopt_notes.transforms.value import piece

_MOST_TRIALS = 100


class _Memory(NamedTuple):
    last_step: jax.Array
    streak: jax.Array  # steps since the last restart
    t: jax.Array
    growth: jax.Array  # large until the first failure


@piece
def proximal_gradient() -> Rule:
    """FISTA (Beck and Teboulle, 2009): y = x + β·(x − x_before), then x ← prox(y − t·∇f(y), t).

    The step t is halved until f lies below its quadratic bound, and otherwise grows. The momentum
    β = k / (k + 3) restarts when it opposes the step (O'Donoghue and Candès, 2015) or would raise
    the objective. It is the method of ``minimize`` for ``penalty=`` and ``projection=``.

    >>> lasso = jn.regularizers.l1(1.0)
    >>> f = lambda x: jnp.sum((x - jnp.array([0.25, 3.0])) ** 2) / 2
    >>> print(jn.minimize(f, [1, 1], jn.proximal_gradient(), penalty=lasso).params.round(5))
    [0. 2.]
    """

    def init(x: jax.Array) -> _Memory:
        return _Memory(jnp.zeros_like(x), *(jnp.full((), n, x.dtype) for n in (0, 0, 4)))

    return search_rule(init, _search)


def _search(memory: _Memory, surface: Surface, here: Sample, _: jax.Array) -> Any:
    region = surface.region
    if not isinstance(region, Proximal):
        region = Proximal(lambda x, t: x, lambda x: 0.0, region)
    smooth = Surface(surface.value)

    def attempt(carry: tuple[_Memory, Sample, jax.Array, jax.Array]) -> Any:
        (last_step, streak, t, growth), _, trials, _ = carry
        ahead = smooth.sample(region.enter(here.x + streak / (streak + 3) * last_step))
        there = smooth.sample(region.step(ahead.x - t * ahead.gradient, t))
        step = there.x - ahead.x
        # Where rounding hides the values' difference, the gradients give the curvature.
        excess = there.value - ahead.value - ahead.gradient @ step
        bound = step @ step / (2 * t)
        by_slopes = (there.gradient - ahead.gradient) @ step / 2
        excess = jnp.where(abs(excess - bound) <= 4 * ahead.noise, by_slopes, excess)
        short = (there.finite & (excess <= bound)) | (there.value == -jnp.inf)
        there = there._replace(value=there.value + region.penalty(there.x))
        falls = (streak == 0) | (there.value <= here.value + here.noise)
        shrink = ~short & ahead.finite
        restart = (~falls & short) | ~ahead.finite | (step @ (there.x - here.x) < 0) & short
        memory = _Memory(
            last_step,
            jnp.where(restart, 0, streak + short),
            jnp.where(shrink, t / 2, t),
            jnp.where(shrink, 1.1, growth),
        )
        return memory, there, trials + 1, short & falls

    first = jnp.maximum(abs(here.x).max(), 1) * _tree.reciprocal_scale(abs(here.gradient).max())
    # A step that did not move says nothing on t, which would grow until it overflows.
    t = memory.t * jnp.where(memory.last_step.any(), memory.growth, 1)
    start = memory._replace(t=jnp.where(t > 0, t, first)), here, jnp.int32(0), jnp.array(False)
    memory, there, trials, found = jax.lax.while_loop(
        lambda carry: ~carry[3] & (carry[2] < _MOST_TRIALS), attempt, start
    )
    there = choose(found, there, here)
    return memory._replace(last_step=there.x - here.x), there, 2 * trials
