"""A user's bounds, checked and brought into the coordinates of the moving leaves."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import inputs, trees
from jaxopt_notes._core.select import spread
from jaxopt_notes._core.trees import Path, Tree, each
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.solvers.regions import Box, Region


def bounded(objective: Objective, bounds: Any, x0: Tree) -> Region:
    """All of space if ``bounds`` is ``None``. ``x0`` is the start as the user gave it."""
    if bounds is None:
        return Region()
    inputs.check_labels(inputs.label_axes(x0, "the start") + inputs.label_axes(bounds, "bounds"))
    xp: Any = jnp if trees.is_traced(bounds) else np

    def flat(side: Tree) -> jax.Array:
        whole = each(lambda x, b: xp.broadcast_to(b, x.shape).ravel(), objective.params, side)
        with np.errstate(over="ignore"):
            return xp.concatenate(jax.tree.leaves(whole)).astype(objective.dtype)

    return Box(*map(flat, _checked_bounds(bounds, objective.params)))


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


def _as_array(bound: Any) -> Any:
    array = inputs.as_array(bound, "a bound")
    if trees.is_integer(array):
        inputs.check_32_bits(array, "a bound")
    return array


def _side(bound: Tree, absent: float, start: Tree) -> Tree:
    """One bound for each moving leaf, where ``None`` stands for no bound."""
    bound = jax.tree.map(lambda b: absent if b is None else b, bound, is_leaf=trees.is_none)
    bound = jax.tree.map(lambda b: float(b) if type(b) is int else b, bound)
    bound = jax.tree.map(_as_array, bound)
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
