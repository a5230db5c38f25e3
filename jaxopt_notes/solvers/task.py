"""A user's problem, and its parts as functions of one real vector."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import _data, trees
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.select import Selection, spread
from jaxopt_notes._core.trees import Path, Tree, each
from jaxopt_notes._objective import models
from jaxopt_notes._objective.objective import checked_scalar, split
from jaxopt_notes.solvers.regions import Box, Proximal, Region
from jaxopt_notes.solvers.result import Result


class Task(NamedTuple):
    """A user's function ``fn(params, *args)``, its start, and its bounds."""

    fn: Callable[..., Any]
    start: Tree  # the moving leaves
    fixed: Tree
    args: tuple[Any, ...]
    bounds: tuple[Tree, Tree] | None  # each with an array for every moving leaf

    @classmethod
    def of(
        cls, fn: Callable[..., Any], x0: Tree, args: Any, bounds: Any = None, only: Selection = None
    ) -> "Task":
        if not callable(fn):
            raise TypeError(f"expected a function, not {fn!r}")
        args = args if type(args) is tuple else (args,)
        start, fixed = split(models.untied(x0), only)
        bounds = None if bounds is None else _checked_bounds(bounds, start)
        return cls(fn, start, fixed, tuple(map(_data.with_arrays, args)), bounds)

    @property
    def coordinates(self) -> Coordinates:
        return Coordinates(self.start)

    @property
    def x0(self) -> jax.Array:
        return self.coordinates.flat(self.start)

    @property
    def box(self) -> Box:
        """Infinite where no bounds were given."""
        if self.bounds is None:
            return Box(jnp.full_like(self.x0, -jnp.inf), jnp.full_like(self.x0, jnp.inf))
        lower, upper = (
            self.coordinates.flat(each(lambda x, b: jnp.broadcast_to(b, x.shape), self.start, side))
            for side in self.bounds
        )
        return Box(lower, upper)

    def region(self, penalty: Any = None, projection: Any = None) -> Region:
        tree, flat = self.coordinates.tree, self.coordinates.flat
        if projection is not None:
            return Proximal(lambda x, _: flat(projection(tree(x))))
        within = Region() if self.bounds is None else self.box
        if penalty is None:
            return within
        return Proximal(
            lambda x, t: flat(penalty.prox(tree(x), t)),
            lambda x: trees.cast(penalty(tree(x)), x.dtype),
            within,
            getattr(penalty, "convex", True),
        )

    def at(self, fn: Callable[..., Any], x: jax.Array) -> Any:
        """Another function of the same arguments."""
        model = models.tied(trees.merge(self.coordinates.tree(x), self.fixed))
        return fn(models.for_evaluation(model), *self.args)

    def __call__(self, x: jax.Array) -> Any:
        return self.at(self.fn, x)

    def scalar(self, x: jax.Array) -> jax.Array:
        return checked_scalar(self(x)).astype(x.dtype)

    def params(self, x: jax.Array) -> Tree:
        """The moving leaves, in the dtypes that they were given in."""
        return each(lambda new, old: new.astype(old.dtype), self.coordinates.tree(x), self.start)

    def whole(self, found: Result) -> Result:
        """A result for the moving leaves, with the other leaves put back."""
        return replace(found, params=models.tied(trees.merge(found.params, self.fixed)))


def _checked_bounds(bounds: Any, start: Tree) -> tuple[Tree, Tree]:
    pairs = type(bounds) is list and all(type(side) is tuple for side in bounds)
    if pairs or not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(
            "bounds must be the pair (lower, upper), each a number or a tree like the parameters; "
            "convert one pair for each variable with tuple(zip(*pairs))"
        )
    lower, upper = _side(bounds[0], -np.inf, start), _side(bounds[1], np.inf, start)

    def check(path: Path, x: jax.Array, low: Any, high: Any) -> None:
        name = trees.name_of(path)
        if trees.is_complex(x):
            raise TypeError(f"leaf '{name}' is complex, so it cannot have bounds")
        for bound in low, high:
            if np.ndim(bound) > x.ndim or any(
                n not in (1, m) for n, m in zip(np.shape(bound)[::-1], x.shape[::-1], strict=False)
            ):
                trees.check_shape(path, "bound", bound, x)
        if trees.is_traced((low, high)):
            return
        low, high = np.asarray(low), np.asarray(high)
        if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
            raise ValueError(f"the bounds of leaf '{name}' leave no room: from {low} to {high}")

    jax.tree.map_with_path(check, start, lower, upper)
    return lower, upper


def _is_sequence(node: Any) -> bool:
    """Whether a node is a list or a tuple of scalars, which may be traced."""
    return type(node) in (list, tuple) and not any(map(np.ndim, jax.tree.leaves(node)))


def _side(bound: Tree, absent: float, start: Tree) -> Tree:
    """One bound for each moving leaf, where ``None`` stands for no bound."""
    bound = jax.tree.map(lambda b: absent if b is None else b, bound, is_leaf=trees.is_none)
    bound = jax.tree.map(lambda b: float(b) if type(b) is int else b, bound)
    if len({jax.tree.structure(bound), jax.tree.structure(start)}) > 1:
        bound = jax.tree.map(
            lambda b: (jnp if trees.is_traced(b) else np).asarray(b), bound, is_leaf=_is_sequence
        )
    try:
        return spread(bound, start)
    except ValueError as error:
        raise ValueError(
            f"a bound must be a number or a tree like the parameters: {error}"
        ) from None
