"""The accelerated proximal gradient method, for a penalty with kinks or for a projection."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import trees
from jaxopt_notes.solvers.regions import Proximal
from jaxopt_notes.solvers.surface import Sample, Surface, search_rule
from jaxopt_notes.transforms.rules import Rule
from jaxopt_notes.transforms.value import piece

_MOST_TRIALS = 100


class _Memory(NamedTuple):
    last_step: jax.Array
    last_turn: jax.Array  # of the gradient, over that step
    streak: jax.Array  # steps since the last restart
    t: jax.Array
    growth: jax.Array  # large until the first failure


@piece
def proximal_gradient() -> Rule:
    """FISTA (Beck and Teboulle, 2009): y = x + β·(x − x_before), then x ← prox(y − t·∇f(y), t).

    ∇f(y) is extrapolated as y is, which is exact for a quadratic and halves the evaluations. The
    step t is halved until it is below one over the curvature, and otherwise grows. The momentum
    β = k / (k + 3) restarts when it opposes the step (O'Donoghue and Candès, 2015) or would raise
    the objective. It is the method of ``minimize`` for ``penalty=`` and ``projection=``.

    https://doi.org/10.1137/080716542

    >>> lasso = jn.regularizers.l1(1.0)
    >>> f = lambda x: jnp.sum((x - jnp.array([0.25, 3.0])) ** 2) / 2
    >>> print(jn.minimize(f, [1, 1], jn.proximal_gradient(), penalty=lasso).params.round(5))
    [0. 2.]
    """

    def init(x: jax.Array) -> _Memory:
        numbers = (jnp.full((), n, x.dtype) for n in (0, 0, 4))
        return _Memory(jnp.zeros_like(x), jnp.zeros_like(x), *numbers)

    return search_rule(init, _search)


def _search(memory: _Memory, surface: Surface, here: Sample, _: jax.Array) -> Any:
    region = surface.region
    if not isinstance(region, Proximal):
        region = Proximal(lambda x, t: x, lambda x: 0.0, region)

    def attempt(carry: tuple[_Memory, Sample, jax.Array, jax.Array]) -> Any:
        (last_step, last_turn, streak, t, growth), _, trials, _ = carry
        momentum = streak / (streak + 3)
        ahead, slope = here.x + momentum * last_step, here.gradient + momentum * last_turn
        there = surface.sample(region.step(ahead - t * slope, t))
        step = there.x - ahead
        short = there.finite & (t * (there.gradient - slope) @ step <= step @ step)
        # Without momentum the slope is exact, so a rise can only mean that t is too long.
        rises = ~(there.value <= here.value + jnp.where(streak == 0, here.cancellation, here.noise))
        shrink = ~short | (rises & (streak == 0))
        restart = (rises & short) | ~there.finite | (short & (step @ (there.x - here.x) < 0))
        memory = _Memory(
            last_step,
            last_turn,
            jnp.where(restart, 0, streak + short),
            jnp.where(shrink, t / 2, t),
            jnp.where(shrink, 1.1, growth),
        )
        return memory, there, trials + 1, (short & ~rises) | (there.value == -jnp.inf)

    first = trees.nonzero(abs(here.x).max()) * trees.reciprocal_scale(abs(here.gradient).max())
    # A step that did not move says nothing on t, which would grow until it overflows.
    t = memory.t * jnp.where(memory.last_step.any(), memory.growth, 1)
    start = memory._replace(t=jnp.where(t > 0, t, first)), here, jnp.int32(0), jnp.array(False)
    memory, there, trials, found = jax.lax.while_loop(
        lambda carry: ~carry[3] & (carry[2] < _MOST_TRIALS), attempt, start
    )
    there = optax.tree.where(found, there, here)
    changes = {"last_step": there.x - here.x, "last_turn": there.gradient - here.gradient}
    return memory._replace(**changes), there, trials
