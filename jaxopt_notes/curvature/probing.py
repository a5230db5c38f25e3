"""Looking at the function itself on both sides of a point, where derivatives can mislead."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core.trees import choose
from jaxopt_notes.curvature.tolerances import Tolerances

_GROWTH = 4
RUNGS = 64  # they span 38 orders of magnitude


class Sample(NamedTuple):
    x: jax.Array
    value: jax.Array
    gradient: jax.Array

    @property
    def finite(self) -> jax.Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.gradient).all()

    @property
    def noise(self) -> jax.Array:
        """A change in the value that may be rounding error."""
        return Tolerances.for_judging(self.x).noise * abs(self.value)

    @property
    def blur(self) -> jax.Array:
        """One that may be rounding error if terms cancel inside the function."""
        return Tolerances.for_judging(self.x).cancellation * abs(self.value)

    def in_units(self, units: jax.Array) -> "Sample":
        return Sample(self.x / units, self.value, self.gradient * units)


class Ray(NamedTuple):
    """What the function does along one side of a direction."""

    rungs: jax.Array  # how many steps it stayed level for
    falls: jax.Array
    lowest: Sample  # the end of the fall
    work: jax.Array  # the slope times the first step, at its end; NaN if a bound bent it
    evaluations: jax.Array


def follow(
    sample: Callable[[jax.Array], Sample],
    here: Sample,
    step: jax.Array,
    level: jax.Array,
    smooth: bool,
) -> Ray:
    """Take ever longer steps until the function rises, or has stopped falling.

    A change counts if it exceeds ``level`` over the first step. Slopes decide, since a constant
    added to the function hides nothing from them; unless it is not ``smooth``, and has none.
    """

    def climb(carry: tuple[Ray, jax.Array, jax.Array, jax.Array]) -> tuple[Any, ...]:
        ray, step, level, _ = carry
        there = sample(here.x + step)
        change = there.value - here.value
        work = there.gradient @ (there.x - here.x) if smooth else change
        falls = (work < -level) & (there.value <= ray.lowest.value + here.noise)
        falls &= there.value > -jnp.inf
        flat = (abs(work) <= level) & (change <= here.blur + level) & (there.x != here.x).any()
        flat &= ~ray.falls
        straight = jnp.where(smooth & (there.x == here.x + step).all(), work, jnp.nan)
        ray = Ray(
            rungs=ray.rungs + flat,
            falls=ray.falls | falls,
            lowest=choose(falls, there, ray.lowest),
            work=jnp.where(ray.evaluations == 0, straight, ray.work),
            evaluations=ray.evaluations + 1,
        )
        return ray, _GROWTH * step, _GROWTH * level, (falls | flat) & (ray.evaluations < RUNGS)

    ray = Ray(jnp.int32(0), jnp.array(False), here, level * jnp.nan, jnp.int32(0))
    return jax.lax.while_loop(lambda carry: carry[3], climb, (ray, step, level, step.any()))[0]
