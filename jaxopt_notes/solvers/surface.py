"""A function of one real vector, as methods and the solver loop see it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import with_full_precision
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.derivatives import second_order
from jaxopt_notes._objective.mending import mended
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.linalg.lanczos import Product
from jaxopt_notes.solvers.regions import Function, Region
from jaxopt_notes.transforms.rules import Landing, Role, Rule


class Surface(NamedTuple):
    value: Function
    residuals: Function | None = None  # for a sum of squares
    region: Region = Region()
    is_nearly_linear: bool = True  # whether the residuals' own curvature is likely to be slight

    def sample(self, x: jax.Array) -> Sample:
        """At the nearest point of the region. The value includes the penalty, the gradient not."""
        x = self.region.project(x)
        value, gradient = jax.value_and_grad(self.value)(x)
        value = trees.plus(value.astype(x.dtype), self.region.penalty(x))
        return Sample(x, value, self.region.projected_gradient(x, gradient))

    def scaled(self, root: jax.Array) -> "Surface":
        """The surface times ``root`` squared."""
        residuals = self.residuals
        return Surface(
            lambda x: self.value(x) * (root * root),
            None if residuals is None else lambda x: residuals(x) * root,
            self.region.scaled(root * root),
        )

    def mended(self) -> "Surface":
        """With differences in place of derivatives that are not finite."""
        residuals = self.residuals and mended(self.residuals, orders=1)
        return Surface(mended(self.value, self.region.inset), residuals, self.region)

    def in_units(self, units: jax.Array) -> "Surface":
        """The surface as a function of x / units. It is for methods that need no residuals."""
        return Surface(lambda z: self.value(units * z), region=self.region.in_units(units))

    def derivatives(self, x: jax.Array) -> tuple[jax.Array, Product, float]:
        """The gradient, products with the Hessian, and their relative error."""
        return second_order(self.value, x, self.region.inset)[1:]

    def curvature(self, here: Sample) -> tuple[Product, float]:
        """Products with the Hessian in the variables that are free to move, and their error."""
        gradient, hessian, eps = self.derivatives(here.x)
        return self.region.newton_system(here.x, gradient, hessian, False).product, eps


class OverTrees(NamedTuple):
    """A surface as the ``value_fn`` of a method. optax's would refuse any further arguments."""

    surface: Surface
    coordinates: Coordinates

    def __call__(self, params: Tree) -> jax.Array:
        return self.surface.value(self.coordinates.flat(params))

    def check_whole(self, tree: Tree) -> None:
        """The solver's own Newton steps would move a leaf that the method leaves out."""
        for path, _ in jax.tree.leaves_with_path(trees.without(self.coordinates.model, tree)):
            raise ValueError(
                f"the method leaves out leaf '{trees.name_of(path)}'; a solver needs one method "
                "for all that it varies, so choose those leaves with minimize(..., only=)"
            )


def _context(params: Tree, extra: dict[str, Any]) -> tuple[Coordinates, Surface, jax.Array]:
    """The coordinates, the function over them, and the point."""
    if params is None:
        raise ValueError("this method needs the parameters: call update(grads, state, params, ...)")
    coordinates, value_fn = Coordinates(params), extra.get("value_fn")

    def value(x: jax.Array) -> jax.Array:
        if value_fn is None:
            raise TypeError("this method needs update(..., value=, grad=, value_fn=)")
        return value_fn(coordinates.tree(x))

    surface = Surface(value)
    if isinstance(value_fn, OverTrees):
        surface = value_fn.surface
        value_fn.check_whole(params)
    return coordinates, surface, coordinates.flat(params)


def direction_rule(
    init: Callable[[jax.Array], Any], step: Callable[[Any, Surface, Sample], tuple[Any, jax.Array]]
) -> Rule:
    """The rule of ``memory, direction = step(memory, surface, here)``, on flat vectors.

    Like a gradient, the direction points uphill.
    """

    @with_full_precision
    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        coordinates, surface, x = _context(params, extra)
        here = Sample(x, extra.get("value", jnp.nan), coordinates.flat(updates))
        memory, direction = step(state, surface, here)
        return coordinates.tree(direction), memory

    return Rule(lambda params: init(Coordinates(params).flat(params)), update)


def search_rule(
    init: Callable[[jax.Array], Any],
    search: Callable[[Any, Surface, Sample, jax.Array], tuple[Any, Sample, jax.Array]],
) -> Rule:
    """The rule of ``memory, there, evaluations = search(memory, surface, here, direction)``."""

    def start(params: Tree) -> Landing:
        x = Coordinates(params).flat(params)
        point, grad = (trees.each(jnp.zeros_like, params) for _ in range(2))
        return Landing(point, grad, jnp.full((), jnp.inf, x.dtype), jnp.int32(0), init(x))

    @with_full_precision
    def update(updates: Tree, state: Landing, params: Tree, **extra: Any) -> tuple[Tree, Landing]:
        coordinates, surface, x = _context(params, extra)
        if "value" not in extra or "grad" not in extra:
            raise TypeError("this method needs update(..., value=, grad=, value_fn=)")
        here = Sample(x, trees.cast(extra["value"], x.dtype), coordinates.flat(extra["grad"]))
        memory, there, evaluations = search(state.memory, surface, here, coordinates.flat(updates))
        landing = Landing(
            params=coordinates.tree(there.x),
            grad=coordinates.tree(there.gradient),
            value=there.value,
            evaluations=state.evaluations + evaluations,
            memory=memory,
        )
        return coordinates.tree(there.x - x), landing

    return Rule(start, update, Role.LEARNING_RATE | Role.SEARCH)
