"""Data sets held in memory: pytrees of arrays that share their leading axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes import _checks, _tree
from jaxopt_notes._tree import Path, Tree


def is_number_list(node: Any) -> bool:
    """Whether a node is a list or plain tuple of scalars, or a list of those."""
    if type(node) not in (list, tuple) or not node:
        return False
    first = node[0]
    # A pair (inputs, targets) of lists is not one array, so only lists nest.
    if type(node) is list and is_number_list(first):
        return all(type(row) in (list, tuple) and len(row) == len(first) for row in node)
    return all(isinstance(x, int | float | complex | np.number) for x in node)


def with_arrays(tree: Tree) -> Tree:
    """``tree`` with an array for each list of numbers."""
    return jax.tree.map(
        lambda x: np.asarray(x) if is_number_list(x) else x, tree, is_leaf=is_number_list
    )


def as_rows(data: Tree) -> Tree:
    """``data`` as JAX arrays, checked to have one and the same positive number of rows."""

    def convert(path: Path, leaf: Any) -> jax.Array:
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if array.ndim == 0:
            raise ValueError(
                f"data must be arrays with a leading axis of rows, "
                f"but '{_tree.name_of(path)}' is {leaf!r}"
            )
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSUMm":
            raise TypeError(f"data '{_tree.name_of(path)}' holds {array.dtype}, not numbers")
        return jnp.asarray(array)

    data = jax.tree.map_with_path(convert, data, is_leaf=is_number_list)
    lengths = {_tree.name_of(path): len(x) for path, x in jax.tree.leaves_with_path(data)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the arrays in data have different numbers of rows: {lengths}")
    if not any(lengths.values()):
        raise ValueError("data is empty")
    return data


def rows_in(data: Tree) -> int:
    """The number of rows. With no data, the objective itself counts as one."""
    return 1 if data is None else len(jax.tree.leaves(data)[0])


def rows_per_batch(batch_size: Any, data: Tree) -> int:
    """The checked batch size, where ``None`` stands for all rows."""
    rows = rows_in(data)
    return rows if batch_size is None else min(rows, _checks.count("batch_size", batch_size))


def shuffled(key: jax.Array, rows: int) -> jax.Array:
    """A random permutation, by the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012).

    ``jax.random.permutation`` sorts, which on a CPU takes as long as an epoch of a small model.
    Here each round pairs every position x with pivot − x, and a hash decides whether they swap.
    """

    def swap_or_not(x: jax.Array, draw: jax.Array) -> tuple[jax.Array, None]:
        pivot, salt = draw[0] % rows, draw[1]
        partner = jnp.where(x <= pivot, pivot - x, pivot + rows - x)
        coin = _tree.scrambled(jnp.maximum(x, partner) ^ salt)
        return jnp.where(coin >> 31, partner, x), None

    draws = jax.random.bits(key, (rows.bit_length() + 24, 2), np.uint32)
    return jax.lax.scan(swap_or_not, jnp.arange(rows, dtype=np.uint32), draws)[0].astype(np.int32)


def fold_batches(
    step: Callable[[Any, Tree, float], Any],
    carry: Any,
    data: Tree,
    batch_size: int,
    order: jax.Array | None = None,
) -> Any:
    """Run ``carry = step(carry, batch, share)`` over every row once, in ``order`` if one is given.

    ``share`` is the batch's fraction of the rows; the last batch may be short.
    """
    rows = rows_in(data)
    if batch_size == rows:
        return step(carry, data, 1.0)

    def visit(carry: Any, start: Any, size: int) -> Any:
        def window(x: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)

        def take(x: jax.Array) -> jax.Array:
            if order is None:
                return window(x)
            return x.at[window(order)].get(mode="promise_in_bounds", wrap_negative_indices=False)

        return step(carry, jax.tree.map(take, data), size / rows)

    whole, rest = divmod(rows, batch_size)
    carry = jax.lax.fori_loop(0, whole, lambda i, c: visit(c, i * batch_size, batch_size), carry)
    return visit(carry, rows - rest, rest) if rest else carry
