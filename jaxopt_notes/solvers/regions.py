"""Where a solver may go, and the part of the objective that has kinks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.tracing import trace
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg.lanczos import Product, irregular
from jaxopt_notes.linalg.newton import NewtonSystem

Function = Callable[[jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Region:
    """All of space, with nothing added to the function."""

    smooth = True

    @property
    def bounds(self) -> tuple[jax.Array, jax.Array] | None:
        return None

    def project(self, x: jax.Array) -> jax.Array:
        """The nearest point of the region."""
        return x

    def inset(self, x: jax.Array, margin: jax.Array) -> jax.Array:
        """The nearest point with ``margin`` to spare on each side, where there is room."""
        return x

    def penalty(self, x: jax.Array) -> Any:
        return 0.0

    def projected_gradient(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        """The part of the gradient that no bound takes up."""
        return gradient

    def free(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        """Which variables no bound holds."""
        return jnp.ones(x.shape, bool)

    def passable(self, x: jax.Array, way: jax.Array) -> jax.Array:
        """The part of a direction that does not lead out."""
        return way

    def breakpoint(self, x: jax.Array, way: jax.Array) -> Any:
        """The step along a direction at which it first meets a bound, and lands on it exactly."""
        return jnp.inf

    def usable(self, x: jax.Array, gradient: jax.Array, direction: jax.Array) -> jax.Array:
        """An uphill direction, less what would move the active set or lead out when reversed."""
        return direction

    def scaled(self, factor: jax.Array) -> "Region":
        """The region for the objective times ``factor``."""
        return self

    def in_units(self, units: jax.Array) -> "Region":
        """The region of x / units, if it is smooth."""
        return self

    def newton_system(
        self, x: jax.Array, gradient: jax.Array, hessian: Product, interior: Any
    ) -> NewtonSystem:
        """With ``interior``, a variable stays on a bound even if the gradient in it is 0."""
        return NewtonSystem(hessian, gradient, x)

    def conditions(self, gradient: Function, solution: jax.Array) -> Function:
        """A function that is zero at the solution, and at that of any nearby problem."""
        return gradient


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Box(Region):
    """Bounds. A variable that the gradient presses against one is in the active set."""

    lower: jax.Array
    upper: jax.Array

    @classmethod
    def of(cls, region: Region, like: jax.Array) -> "Box":
        """The region if it is a box, and else an infinite one."""
        far = jnp.full_like(like, jnp.inf)
        return region if isinstance(region, cls) else cls(-far, far)

    @property
    def bounds(self) -> tuple[jax.Array, jax.Array]:
        return self.lower, self.upper

    def project(self, x: jax.Array) -> jax.Array:
        return jnp.where(x < self.lower, self.lower, jnp.where(x > self.upper, self.upper, x))

    def inset(self, x: jax.Array, margin: jax.Array) -> jax.Array:
        return self.project(jnp.clip(x, self.lower + margin, self.upper - margin))

    def in_units(self, units: jax.Array) -> "Box":
        return Box(self.lower / units, self.upper / units)

    def active_set(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        low, high = x <= self.lower, x >= self.upper
        return (low & (gradient > 0)) | (high & (gradient < 0)) | (low & high)

    def free(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        return ~self.active_set(x, gradient)

    def touches(self, x: jax.Array) -> jax.Array:
        return (x <= self.lower) | (x >= self.upper)

    def projected_gradient(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        return jnp.where(self.active_set(x, gradient), 0, gradient)

    def passable(self, x: jax.Array, way: jax.Array) -> jax.Array:
        return -self.projected_gradient(x, -way)

    def breakpoint(self, x: jax.Array, way: jax.Array) -> jax.Array:
        steps = (jnp.where(way > 0, self.upper, self.lower) - x) / way
        return jnp.where(steps > 0, steps, jnp.inf).min() * (1 + Tolerances.for_judging(x).noise)

    def usable(self, x: jax.Array, gradient: jax.Array, direction: jax.Array) -> jax.Array:
        direction = jnp.where(self.touches(x) & (gradient == 0), 0, direction)
        return self.projected_gradient(x, jnp.sign(gradient @ direction) * direction)

    def newton_system(
        self, x: jax.Array, gradient: jax.Array, hessian: Product, interior: Any
    ) -> NewtonSystem:
        active = self.active_set(x, gradient) | (interior & self.touches(x) & (gradient == 0))

        def free(v: jax.Array) -> jax.Array:
            return jnp.where(active, 0, v)

        def product(v: jax.Array) -> jax.Array:
            return jnp.where(active, v, hessian(free(v)))

        return NewtonSystem(product, free(gradient), free(x), free)

    def conditions(self, gradient: Function, solution: jax.Array) -> Function:
        slope = gradient(solution)
        active = self.active_set(solution, slope)
        bound = jnp.where(active, jnp.where(slope > 0, self.lower, self.upper), 0)
        return lambda x: jnp.where(active, x - bound, gradient(jnp.where(active, bound, x)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Proximal(Region):
    """A set or a penalty φ, known through ``prox(x, t)``: the minimizer of t·φ + ‖· − x‖²/2."""

    prox: Callable[[jax.Array, Any], jax.Array]
    value: Callable[[jax.Array], Any] | None = None  # None for a set
    within: Region = dataclasses.field(default_factory=Region)
    convex: bool = True
    factor: Any = 1.0
    smooth = False

    @classmethod
    def of(cls, penalty: Any, projection: Any, like: Coordinates, within: Region) -> "Proximal":
        """Of a user's penalty or projection, as it is now, on trees of those coordinates."""

        def prox(x: jax.Array, t: jax.Array) -> jax.Array:
            tree = like.tree(x)
            return like.flat(projection(tree) if penalty is None else penalty.prox(tree, t))

        def value(x: jax.Array) -> jax.Array:
            return trees.cast(penalty(like.tree(x)), x.dtype)

        x, t = jax.ShapeDtypeStruct((like.size,), like.dtype), jax.ShapeDtypeStruct((), like.dtype)
        with jax.default_matmul_precision("highest"):
            traced = trace(prox, (x, t)), None if penalty is None else trace(value, (x,))
        return cls(*traced, within, bool(getattr(penalty, "convex", True)))

    def step(self, x: jax.Array, t: jax.Array) -> jax.Array:
        return self.within.project(self.prox(x, trees.cast(t * self.factor, x.dtype)))

    def project(self, x: jax.Array) -> jax.Array:
        if self.value is not None:
            return self.within.project(x)
        inside = self.prox(x, jnp.zeros((), x.dtype))
        rounding = Tolerances.for_judging(x).noise * abs(x).max()
        return jnp.where((x == 0) & (abs(inside) <= rounding), 0, inside)

    def inset(self, x: jax.Array, margin: jax.Array) -> jax.Array:
        return self.within.inset(x, margin)

    def penalty(self, x: jax.Array) -> Any:
        if self.value is None:
            return 0.0
        return self.factor * self.value(x if self.convex else jax.lax.stop_gradient(x))

    def scaled(self, factor: jax.Array) -> "Proximal":
        return dataclasses.replace(self, factor=factor * self.factor)

    def _natural_step(self, x: jax.Array, gradient: jax.Array, hessian: Product) -> jax.Array:
        """About one over the curvature. Any step has the same fixed points, if φ is convex."""
        probe = irregular(x)
        curvature = trees.norm(hessian(probe)) / trees.norm(probe)
        slope = trees.norm(gradient) / trees.nonzero(trees.norm(x))
        t = 0.25 / trees.nonzero(jnp.maximum(curvature, slope))
        return jax.lax.stop_gradient(t if self.convex else t * jnp.finfo(x.dtype).eps)

    def newton_system(
        self, x: jax.Array, gradient: jax.Array, hessian: Product, interior: Any
    ) -> NewtonSystem:
        """Newton's method on x = prox(x − t·g), made symmetric.

        With D the prox's Jacobian and r its step, the Newton step is r + D·w, where
        (D·H·D + D·(1 − D)/t)·w = −D·(g + ∇φ + H·r). The second term is the curvature of φ.
        """
        t = self._natural_step(x, gradient, hessian)
        landing, lift = jax.linearize(lambda u: self.step(u, t), x - t * gradient)
        offset = landing - x
        # This lifts the directions that D removes above the rounding error of the others.
        floor = 64 * jnp.finfo(x.dtype).eps

        def product(w: jax.Array) -> jax.Array:
            kept = lift(w)
            return lift(hessian(kept) + (w - kept) / t) + floor * (w - kept) / t

        slope = jax.grad(self.penalty)(landing) if self.value else 0
        total = lift(gradient + slope + hessian(offset))
        return NewtonSystem(product, total, lift(x), lift, offset, offset @ offset / t)

    def conditions(self, gradient: Function, solution: jax.Array) -> Function:
        def residual(x: jax.Array) -> jax.Array:
            slope, pull_back = jax.vjp(gradient, x)
            t = self._natural_step(x, slope, lambda v: pull_back(v)[0])
            return x - self.step(x - t * slope, t)

        return residual
