"""Ways to divide the numbers of a parameter tree into groups."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxopt_notes._core import trees
from jaxopt_notes._core.inputs import as_array, with_arrays
from jaxopt_notes._core.select import spread
from jaxopt_notes._core.trees import Path, Tree


class Block(NamedTuple):
    """An array of grouped numbers. Its reductions give each member the value for its group."""

    values: jax.Array
    sum: Callable[[jax.Array], jax.Array]
    max: Callable[[jax.Array], jax.Array]

    def total(self, per_group: jax.Array) -> jax.Array:
        """The sum over groups of a value that each member holds for its group."""
        members = self.sum(jnp.ones(self.values.shape, per_group.dtype))
        return jnp.broadcast_to(per_group / members, self.values.shape).sum()


Rebuild = Callable[[list[jax.Array]], Tree]


class ByAxis(NamedTuple):
    """Within each leaf, a group runs along ``axis``."""

    axis: int | tuple[int, ...]

    def blocks(self, tree: Tree) -> tuple[list[Block], Rebuild]:
        def block(path: Path, leaf: jax.Array) -> Block:
            axis = self.axis if leaf.ndim else None
            if axis is not None and not all(-leaf.ndim <= a < leaf.ndim for a in np.ravel(axis)):
                raise ValueError(
                    f"leaf '{trees.name_of(path)}' of shape {leaf.shape} has no axis {axis}; "
                    "choose the leaves with only="
                )
            return Block(
                leaf, lambda x: x.sum(axis, keepdims=True), lambda x: x.max(axis, keepdims=True)
            )

        leaves, structure = jax.tree.flatten_with_path(tree)
        return [block(*leaf) for leaf in leaves], functools.partial(jax.tree.unflatten, structure)


class ById(NamedTuple):
    """Numbers with the same id form a group, across leaves too. Ids count from 0."""

    ids: Tree
    groups: int

    @classmethod
    def of(cls, ids: Tree) -> "ById":
        """Renumber any concrete integer ids."""
        ids = jax.tree.map(np.asarray, with_arrays(ids, "groups", as_array))
        if not all(map(trees.is_integer, jax.tree.leaves(ids))):
            raise TypeError("groups must hold integer ids")
        known = np.unique(np.concatenate([x.ravel() for x in jax.tree.leaves(ids)]))
        return cls(jax.tree.map(lambda x: np.searchsorted(known, x), ids), len(known))

    def blocks(self, tree: Tree) -> tuple[list[Block], Rebuild]:
        def ids_of(path: Path, leaf: jax.Array, ids: Any) -> jax.Array:
            shape = np.shape(ids)
            matches = len(shape) == leaf.ndim and all(
                n in (1, m) for n, m in zip(shape, leaf.shape, strict=True)
            )
            if ids is None or (shape and not matches):
                raise ValueError(
                    f"groups needs ids of shape {leaf.shape} for leaf '{trees.name_of(path)}', "
                    f"not {None if ids is None else shape}; choose the leaves with only="
                )
            return jnp.broadcast_to(ids, leaf.shape)

        ids, _ = ravel_pytree(jax.tree.map_with_path(ids_of, tree, spread(self.ids, tree)))
        values, unravel = ravel_pytree(tree)
        block = Block(
            values,
            lambda x: jax.ops.segment_sum(x, ids, self.groups)[ids],
            lambda x: jax.ops.segment_max(x, ids, self.groups)[ids],
        )
        return [block], lambda parts: unravel(parts[0])
