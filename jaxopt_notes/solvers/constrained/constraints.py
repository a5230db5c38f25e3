"""Equalities h(x) = 0 and inequalities g(x) ≤ 0 as one vector, and their KKT conditions."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import inputs, trees
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective.batches import Batches
from jaxopt_notes._objective.calling import any_tree
from jaxopt_notes._objective.derivatives import jacobian_of, linearized
from jaxopt_notes._objective.mending import mended
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg.dense import QUICK, STEP, THOROUGH, is_dense
from jaxopt_notes.linalg.newton import row_lengths
from jaxopt_notes.solvers.regions import Box, Function, Region
from jaxopt_notes.solvers.result import Multipliers

_LARGEST_KKT_MATRIX = 8192  # rows: half a gigabyte in float64, and several copies are made

Constraint = Callable[..., Tree] | list[Callable[..., Tree]] | None
"""A function of ``(params, *args)`` that returns numbers in any tree; or a list of them."""


class Given(NamedTuple):
    """The user's functions."""

    equalities: Any
    inequalities: Any

    @classmethod
    def of(cls, equalities: Constraint, inequalities: Constraint) -> "Given":
        for name, given in zip(cls._fields, (equalities, inequalities), strict=True):
            if not all(map(callable, jax.tree.leaves(given, callable))):
                raise TypeError(f"{name} must be a function or a list of functions, not {given!r}")
        return cls(equalities, inequalities)

    def __bool__(self) -> bool:
        return bool(jax.tree.leaves(tuple(self), callable))

    def traced(self, objective: Objective) -> Objective | None:
        """Their values, as a function of the objective's parameters and arguments."""
        if not self:
            return None
        alone = dataclasses.replace(objective, batches=Batches.of(None, None), file=None)
        return alone.changed(fn=self._values, output=any_tree).traced()

    def _values(self, *arguments: Any) -> list[Tree]:
        def evaluate(fn: Callable[..., Tree]) -> Tree:
            values = fn(*arguments)
            if any(jnp.result_type(leaf) == np.bool_ for leaf in jax.tree.leaves(values)):
                raise TypeError(
                    "a constraint must return numbers, not a comparison: for a ≤ b or a = b, "
                    "return a - b"
                )
            return each(trees.widen, values)

        return jax.tree.map(evaluate, list(self), is_leaf=callable)


class Constraints(NamedTuple):
    """An objective with its constraints c(x), the equalities first."""

    objective: Objective
    region: Region  # a box if there are bounds
    f: Function
    values: Function
    equal: np.ndarray  # which entries are equalities
    coordinates: Coordinates  # of the constraints' values, and so of their multipliers

    @classmethod
    def of(cls, objective: Objective, region: Region, given: Objective | None) -> "Constraints":
        def output(x: jax.Array) -> tuple[Tree, Tree]:
            return (None, None) if given is None else tuple(given.output(x))

        x0 = objective.point
        shapes = jax.eval_shape(output, x0)
        if any(jnp.issubdtype(leaf, jnp.complexfloating) for leaf in jax.tree.leaves(shapes)):
            raise TypeError("constraints must be real; return the real and imaginary parts apart")
        coordinates = Coordinates(each(lambda leaf: np.zeros(leaf.shape, x0.dtype), shapes))
        equal = np.repeat([True, False], _counts(shapes))

        def values(x: jax.Array) -> jax.Array:
            return coordinates.flat(output(x)).astype(x.dtype)

        return cls(objective, region, objective.value, values, equal, coordinates)

    @property
    def box(self) -> Box:
        return Box.of(self.region, self.objective.point)

    def flat(self, multipliers: Multipliers) -> jax.Array:
        """The vector of a user's multipliers."""
        given = multipliers.equalities, multipliers.inequalities
        return self.coordinates.flat(_shaped(given, self.coordinates.model))

    def mended(self) -> "Constraints":
        inset = self.region.inset
        return self._replace(f=mended(self.f, inset), values=mended(self.values, inset))

    @property
    def products(self) -> int:
        """About how many an iterative step takes: each constraint adds a stiff direction."""
        return min(STEP + 4 * self.equal.size, THOROUGH)

    @property
    def is_dense(self) -> bool:
        """Whether to form the KKT matrix. That is done once for several steps."""
        return is_dense(self.objective.size + self.equal.size, 2 * self.products + QUICK)

    def jacobian(self, x: jax.Array) -> jax.Array:
        if self.equal.size <= x.size:
            return jax.jacrev(self.values)(x)
        return jacobian_of(self.values, x)[1]

    def lagrangian(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return self.f(x) + y @ self.values(x)

    def admissible(self, y: jax.Array) -> jax.Array:
        return jnp.where(self.equal | (y > 0), y, 0)

    def excess(self, x: jax.Array) -> jax.Array:
        """By how much each constraint is violated."""
        return abs(self.admissible(self.values(x)))

    def violation(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """The excess; and for an inequality with a multiplier, also its slack."""
        return jnp.where(y > 0, abs(self.values(x)), self.excess(x))

    def allowance(self, x: jax.Array, travel: jax.Array, tolerances: Tolerances) -> jax.Array:
        """The violation that errors in a constraint's own variables would explain."""
        moves = negligible_moves(x, travel, tolerances)
        return row_lengths(linearized(self.values, x)[1], moves, dense=is_dense(x.size))

    def widened(self, box: Box) -> Box:
        """The bounds of a point (x, y)."""
        far = jnp.full(self.equal.size, jnp.inf, box.lower.dtype)
        return Box(jnp.append(box.lower, -far), jnp.append(box.upper, far))

    def saddle_function(self, active: jax.Array) -> Function:
        """The Lagrangian of (x, y), whose gradient is 0 if the inactive multipliers are, too."""

        def value(point: jax.Array) -> jax.Array:
            x, y = jnp.split(point, [point.size - active.size])
            inactive = jnp.where(active, 0, y)
            return self.lagrangian(x, y - inactive) - inactive @ inactive / 2

        return value

    def report(self, x: jax.Array, y: jax.Array) -> tuple[Multipliers, Multipliers]:
        """The multipliers in the user's shapes, with those of the bounds; and which are active."""
        active = (y > 0) | (self.values(x) >= 0) | self.equal
        parts = [self.coordinates.tree(y), self.coordinates.tree(active.astype(y.dtype))]
        if isinstance(self.region, Box):
            box, slope = self.region, jax.grad(self.lagrangian)(x, y)
            for touches, push in (x <= box.lower, slope), (x >= box.upper, -slope):
                parts[0] += (
                    self.objective.coordinates.tree(jnp.where(touches & (push > 0), push, 0)),
                )
                parts[1] += (self.objective.coordinates.tree(touches.astype(x.dtype)),)
        return Multipliers(*parts[0]), each(lambda flag: flag > 0, Multipliers(*parts[1]))


def has_shortcut(objective: Objective, given: Any) -> bool:
    """Whether to factorize the KKT matrix at every step. With few constraints, iteration wins."""
    size, (equalities, inequalities) = objective.size, _counts(given.output_shapes)
    count = equalities + inequalities
    fits = max((size + equalities) ** 2, size * count) <= _LARGEST_KKT_MATRIX**2
    return fits and is_dense(size + count, 2 * (STEP + 4 * count) + QUICK)


def negligible_moves(x: jax.Array, travel: jax.Array, tolerances: Tolerances) -> jax.Array:
    """A variable that ends at 0 keeps a rounding error of the way that it came.

    The cap on that way only keeps a far start from excusing anything.
    """
    way = jnp.minimum(travel, abs(x).max() + tolerances.eps * travel)
    return tolerances.feasibility * abs(x) + tolerances.rounding * way


def _counts(shapes: Tree) -> list[int]:
    return [sum(leaf.size for leaf in jax.tree.leaves(part)) for part in shapes]


def _shaped(given: Tree, model: Tree) -> Tree:
    """A user's multipliers as a tree like the constraints' values. Lists and arrays both serve."""
    converted = []
    for name, part, shaped in zip(Given._fields, given, model, strict=True):
        size = sum(leaf.size for leaf in jax.tree.leaves(shaped))
        part = each(trees.widen, inputs.with_arrays(part, "multipliers", inputs.as_array))
        flat = Coordinates(part).flat(part)
        if flat.size != size:
            raise ValueError(f"there are {size} {name}, but {flat.size} multipliers for them")
        converted.append(Coordinates(shaped).tree(flat) if size else shaped)
    return tuple(converted)
