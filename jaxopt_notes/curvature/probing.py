"""Looking at the function itself on both sides of a point, where derivatives can mislead."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes.curvature.tolerances import Tolerances

GROWTH = 4
MOST_STEPS = 64  # they span 38 orders of magnitude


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
    def cancellation(self) -> jax.Array:
        """One that may be rounding error if terms cancel inside the function."""
        return Tolerances.for_judging(self.x).cancellation * abs(self.value)

    def in_units(self, units: jax.Array) -> "Sample":
        return Sample(self.x / units, self.value, self.gradient * units)


Sampler = Callable[[jax.Array], Sample]


class Ray(NamedTuple):
    """What the function does along one side of a direction."""

    level_steps: jax.Array  # how many steps it stayed level for
    length: jax.Array  # the multiple of the direction at which its fall ends; 0 if there is none
    lowest: jax.Array  # the value there
    slope: jax.Array  # along the first step, at its end; NaN if a bound bent it
    evaluations: jax.Array


def probe(
    sample: Sampler, here: Sample, directions: jax.Array, level: jax.Array, smooth: bool
) -> Ray:
    """Follow each direction forward and backward. Those are the two axes of each field."""

    def follow(index: jax.Array) -> Ray:
        sign = jnp.where(index % 2, -1, 1).astype(level.dtype)
        return _follow(sample, here, directions[index // 2], sign, level, smooth)

    rays = jax.lax.map(follow, jnp.arange(2 * len(directions)))
    return jax.tree.map(lambda field: field.reshape(-1, 2), rays)


def _follow(
    sample: Sampler, here: Sample, way: jax.Array, sign: jax.Array, level: jax.Array, smooth: bool
) -> Ray:
    """Take ever longer steps until the function rises, or has stopped falling.

    A change counts if it exceeds ``level`` over the first step. Slopes decide, since a constant
    added to the function hides nothing from them; unless it is not ``smooth``, and has none.
    """

    def extend(carry: tuple[Ray, jax.Array, jax.Array]) -> tuple[Ray, jax.Array, jax.Array]:
        ray, t, _ = carry
        target, least = here.x + t * way, abs(t) * level
        there = sample(target)
        change = there.value - here.value
        slope = there.gradient @ (there.x - here.x) if smooth else change
        lower = (there.value <= ray.lowest + here.noise) & (there.value > -jnp.inf)
        falls = lower & (slope < -least)
        flat = (abs(slope) <= least) & (change <= here.cancellation + least)
        stays_level = flat & (there.x != here.x).any() & (ray.length == 0)
        straight = jnp.where(smooth & (there.x == target).all(), slope, jnp.nan)
        ray = Ray(
            level_steps=ray.level_steps + stays_level,
            length=jnp.where(falls, t, ray.length),
            lowest=jnp.where(falls, there.value, ray.lowest),
            slope=jnp.where(ray.evaluations == 0, straight, ray.slope),
            evaluations=ray.evaluations + 1,
        )
        return ray, GROWTH * t, (falls | stays_level) & (ray.evaluations < MOST_STEPS)

    ray = Ray(jnp.int32(0), 0 * sign, here.value, sign * jnp.nan, jnp.int32(0))
    return jax.lax.while_loop(lambda carry: carry[2], extend, (ray, sign, way.any()))[0]
