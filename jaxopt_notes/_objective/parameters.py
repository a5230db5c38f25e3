"""A user's parameters: which leaves are varied, and in what type."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import inputs, trees
from jaxopt_notes._core.select import Selection, chosen
from jaxopt_notes._core.trees import Path, Tree, each
from jaxopt_notes._objective import models
from jaxopt_notes._objective.models import Stateful


def _is_leaf(node: Any) -> bool:
    """A callable node is a model, such as an Equinox module, whose Python numbers are settings."""
    return callable(node) or inputs.is_number_list(node)


def as_parameters(params: Tree) -> Tree:
    """Turn Python numbers, lists, other libraries' arrays and integer starts into floats."""
    if isinstance(params, Stateful):
        state = jax.tree.map(jnp.asarray, inputs.with_arrays(params.state, "the state"))
        return Stateful(as_parameters(params.params), state)

    def convert(path: Path, node: Any) -> Any:
        if isinstance(node, jax.Array | np.generic) or type(node) is np.ndarray:
            return node
        if inputs.is_number_list(node) or type(node) in (int, float, complex):
            return np.asarray(node) * 1.0
        if inputs.is_array_like(node):
            array = inputs.as_array(node, f"the parameter '{trees.name_of(path)}'")
            return array * 1.0 if inputs.is_table(node) else array
        return node

    params = jax.tree.map_with_path(convert, params, is_leaf=_is_leaf)
    arrays = each(lambda x: x if trees.is_array(x) else None, params)
    floats = each(lambda x: trees.cast(x, trees.float_dtype(x)), trees.movable(arrays))
    return trees.merge(floats, params)


def split(params: Tree, only: Selection = None) -> tuple[Tree, Tree]:
    """Two trees: the float arrays to differentiate by, and all other leaves."""
    params = as_parameters(params)
    weights = trees.float_arrays(models.trainable(params))
    moving = models.filtered(weights, only) if models.is_filter(only) else chosen(only, weights)
    if not any(leaf.size for leaf in jax.tree.leaves(moving)):
        raise ValueError("the parameters hold no floating-point numbers to work on")
    return moving, trees.without(params, moving)


def plain_integers(params: Tree, scalars: bool) -> list[str]:
    """The paths of what may be a start written without a point: not in a model, and not narrow."""
    leaves = jax.tree.leaves_with_path(models.trainable(params), callable)
    return [
        trees.name_of(path)
        for path, x in leaves
        if trees.is_array(x) and x.dtype in (np.int32, np.int64)
        if scalars or not isinstance(x, np.generic)
    ]


def with_floats_at(names: list[str], params: Tree) -> Tree:
    return jax.tree.map_with_path(
        lambda path, x: trees.widen(x) if trees.name_of(path) in names else x, params
    )
