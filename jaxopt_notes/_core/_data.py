"""Data sets held in memory: pytrees of arrays that share their leading axis."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.trees import Path, Tree, each


def is_number_list(node: Any) -> bool:
    """Whether a node is a list or plain tuple of scalars, or a list of those."""
    if type(node) not in (list, tuple) or not node:
        return False
    first = node[0]
    # A pair (inputs, targets) of lists is not one array, so only lists nest.
    if type(node) is list and is_number_list(first):
        return all(type(row) in (list, tuple) and len(row) == len(first) for row in node)
    return all(isinstance(x, int | float | complex | np.number) for x in node)


def is_table(node: Any) -> bool:
    return hasattr(node, "to_numpy")


def with_arrays(tree: Tree) -> Tree:
    """``tree`` with an array for each list of numbers, and for each pandas object."""
    return jax.tree.map(
        lambda x: as_numpy(x) if is_number_list(x) or is_table(x) else x,
        tree,
        is_leaf=is_number_list,
    )


def checked_rows(data: Tree, name: str = "data") -> Tree:
    """``data`` as NumPy or JAX arrays, checked to have one and the same positive number of rows."""

    def convert(path: Path, leaf: Any) -> Any:
        array = leaf if isinstance(leaf, jax.Array) else as_numpy(leaf)
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSUMm":
            raise TypeError(f"{name} '{trees.name_of(path)}' holds {array.dtype}, not numbers")
        if isinstance(array, np.ndarray) and _overflows(array):
            raise ValueError(
                f"{name} '{trees.name_of(path)}' holds integers beyond 32 bits, which JAX would "
                "wrap around; convert them to floats, or number them from 0"
            )
        return array

    data = with_arrays(data)
    common_rows(data, name)
    return jax.tree.map_with_path(convert, data)


def common_rows(data: Tree, name: str = "data") -> int:
    """The positive number of rows that all arrays have."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(data):
        if not np.ndim(leaf):
            raise ValueError(
                f"{name} must be arrays with a leading axis of rows, "
                f"but '{trees.name_of(path)}' is {leaf!r}"
            )
        lengths[trees.name_of(path)] = len(leaf)
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the arrays in {name} have different numbers of rows: {lengths}")
    if not any(lengths.values()):
        raise ValueError(f"{name} is empty")
    return max(lengths.values())


def _overflows(array: np.ndarray) -> bool:
    if array.dtype.kind not in "iu" or not array.size:
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    return bool(array.min() < limits.min or array.max() > limits.max)


def as_numpy(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    # A pandas table whose columns are all numeric gives objects if they are of different kinds.
    if array.dtype == object and hasattr(leaf, "dtypes"):
        columns = leaf.dtypes if leaf.ndim == 2 else [leaf.dtype]
        if all(column.kind in "biuf" for column in columns):
            return leaf.to_numpy(float, na_value=np.nan)
    return array


def rows_in(data: Tree) -> int:
    """The number of rows. With no data, the objective itself counts as one."""
    return 1 if data is None else len(jax.tree.leaves(data)[0])


def shuffled(key: jax.Array, rows: Any, epoch: Any = 0, room: int | None = None) -> jax.Array:
    """A random permutation, by the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012).

    ``jax.random.permutation`` sorts, which on a CPU takes as long as an epoch of a small model.
    Here each round pairs every position x with pivot − x, and a hash decides whether they swap.
    A traced number of ``rows`` needs the ``room`` for them, of which the rest holds nothing useful.
    """
    room, rows = room or rows, jnp.asarray(rows).astype(np.uint32)

    def swap_or_not(x: jax.Array, draw: jax.Array) -> tuple[jax.Array, None]:
        pivot, salt = draw[0] % rows, draw[1]
        partner = jnp.where(x <= pivot, pivot - x, pivot + rows - x)
        coin = trees.scrambled(jnp.maximum(x, partner) ^ salt)
        return jnp.where(coin >> 31, partner, x), None

    # Hashing the key compiles in a fraction of the time that jax.random.bits would.
    draws = jnp.arange(2 * (room.bit_length() + 24), dtype=np.uint32).reshape(-1, 2)
    for word in (*jax.random.key_data(key), jnp.asarray(epoch).astype(np.uint32)):
        draws = trees.scrambled(draws + np.uint32(0x9E3779B9)) ^ word
    draws = trees.scrambled(trees.scrambled(draws))
    return jax.lax.scan(swap_or_not, jnp.arange(room, dtype=np.uint32), draws)[0].astype(np.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Batches:
    """Rows that are visited ``size`` at a time. The last batch may be short.

    Sets of different lengths can share one compiled program. Each is then padded to the longest,
    ``lengths`` lists them all, and ``used`` is its own.
    """

    data: Tree
    size: int = dataclasses.field(metadata={"static": True})
    lengths: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    used: Any = None

    @classmethod
    def of(cls, data: Tree, size: Any, lengths: Collection[int] = ()) -> "Batches":
        """Of checked data. A ``size`` of ``None`` stands for all rows."""
        rows = rows_in(data)
        lengths = tuple(sorted({rows, *lengths}))
        if len(lengths) > 1:
            data = jax.tree.map(lambda x: x[np.arange(lengths[-1]) % rows], data)
        return cls(data, 0, lengths, np.int32(rows) if len(lengths) > 1 else None).resized(size)

    def resized(self, size: int | None) -> "Batches":
        size = self.lengths[-1] if size is None else checks.count("batch_size", size)
        return dataclasses.replace(self, size=min(self.lengths[-1], size))

    @property
    def rows(self) -> Any:
        return self.lengths[0] if self.used is None else self.used

    @property
    def count(self) -> Any:
        return -(-self.rows // self.size)

    @property
    def is_single(self) -> bool:
        return self.lengths == (self.size,)

    def order(self, key: jax.Array, epoch: Any) -> jax.Array | None:
        """A new order for each epoch, unless there is only one batch."""
        room = self.lengths[-1]
        return None if self.size == room else shuffled(key, self.rows, epoch, room)

    def rows_at(self, index: Any) -> Any:
        return jnp.clip(self.rows - index * self.size, 0, self.size)

    def apply(self, fn: Callable[[Tree], Any], index: Any, order: jax.Array | None = None) -> Any:
        """``fn`` of one batch. Only ``fn`` is compiled again for a short batch, not its caller."""
        if self.is_single:
            return fn(self.data)

        def on(size: int) -> Any:
            def window(x: jax.Array) -> jax.Array:
                start = index * self.size
                return jax.lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)

            def take(x: jax.Array) -> jax.Array:
                if order is None:
                    return window(x)
                return (
                    jnp.asarray(x)
                    .at[window(order)]
                    .get(mode="promise_in_bounds", wrap_negative_indices=False)
                )

            return fn(jax.tree.map(take, self.data))

        sizes = sorted({self.size, *(n % self.size or self.size for n in self.lengths)})
        which = sum(jnp.int32(self.rows_at(index) >= size) for size in sizes[1:])
        return jax.lax.switch(which, [functools.partial(on, size) for size in sizes])

    def mean(self, fn: Callable[[Any, Tree], tuple[Any, Tree]], carry: Any, zero: Tree) -> Any:
        """Run ``carry, y = fn(carry, batch)`` over the batches: the carry, and y's mean by rows."""

        def cast(y: Tree) -> Tree:
            return each(lambda y, z: trees.cast(y, z.dtype), y, zero)

        def add(index: Any, state: tuple[Any, Tree]) -> tuple[Any, Tree]:
            carry, y = self.apply(functools.partial(fn, state[0]), index)
            rows = self.rows_at(index)

            def share(x: jax.Array) -> jax.Array:
                real = jnp.finfo(x.dtype).dtype
                return x * (rows.astype(real) / jnp.asarray(self.rows, real))

            return carry, each(lambda total, y: total + share(y), state[1], cast(y))

        if self.is_single:
            carry, y = fn(carry, self.data)
            return carry, cast(y)
        # A fixed number of turns keeps this differentiable. Those in the padding weigh nothing.
        return jax.lax.fori_loop(0, -(-self.lengths[-1] // self.size), add, (carry, zero))
