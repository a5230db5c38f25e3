"""Rows of data, visited a batch at a time inside a compiled program."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_notes._core import checks, inputs, trees
from jaxopt_notes._core.trees import Tree, each

_TERMS_PER_SUM = 1024  # longer sums are nested, or else a float32 total would swallow its terms


def checked_rows(data: Tree, name: str = "data") -> Tree:
    """``data`` as NumPy or JAX arrays, checked to have one and the same positive number of rows."""
    inputs.check_labels(inputs.label_axes(data, name))
    if type(data) is list and inputs.is_number_list(data) and inputs.is_number_list(data[0]):
        _check_not_columns(data, name)
    data = inputs.with_arrays(data, name)
    common_rows(data, name)
    return jax.tree.map(lambda x: inputs.as_array(x, name), data)


def _check_not_columns(data: list[Any], name: str) -> None:
    if 1 < len(data) < len(data[0]):
        raise ValueError(
            f"{name} is a list of {len(data)} lists of {len(data[0])}, which may be its rows or "
            "its arrays; pass a tuple such as (xs, ys) for arrays, or np.array(rows) for rows"
        )


def common_rows(data: Tree, name: str = "data") -> int:
    """The positive number of rows that all arrays have."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(data):
        if not np.ndim(leaf):
            raise ValueError(
                f"{name} must be arrays with a leading axis of rows, "
                f"but '{trees.name_of(path)}' is {leaf!r}"
            )
        lengths[trees.name_of(path)] = np.shape(leaf)[0]
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the arrays in {name} have different numbers of rows: {lengths}")
    if not any(lengths.values()):
        raise ValueError(f"{name} is empty")
    return max(lengths.values())


def rows_in(data: Tree) -> int:
    """The number of rows. With no data, the objective itself counts as one."""
    return 1 if data is None else jax.tree.leaves(data)[0].shape[0]


def resized(batch: Tree, rows: int) -> Tree:
    """The shapes of a batch like this one, with that many rows."""

    def shape(x: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct((rows, *x.shape[1:]), dtype)

    return jax.tree.map(shape, batch)


def is_ragged(batches: Collection[Tree]) -> bool:
    """Whether batches differ in more than their number of rows."""
    return len({tuple(x.shape[1:] for x in jax.tree.leaves(batch)) for batch in batches}) > 1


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


class Batched(abc.ABC):
    """Numbered batches, of a few shapes that are known in advance."""

    @property
    @abc.abstractmethod
    def rows(self) -> Any: ...

    @property
    @abc.abstractmethod
    def runs(self) -> list[tuple[int, Tree]]:
        """In order, each number of batches that have the same shapes, and those shapes."""

    @property
    def examples(self) -> list[Tree]:
        return [example for _, example in self.runs]

    @property
    def is_single(self) -> bool:
        return [count for count, _ in self.runs] == [1]

    @abc.abstractmethod
    def rows_at(self, index: Any) -> Any:
        """0 past the last batch."""

    @abc.abstractmethod
    def take(self, index: Any, example: Tree, order: jax.Array | None = None) -> Tree:
        """The batch at ``index``, which has the shapes of ``example``."""

    @abc.abstractmethod
    def _kind_at(self, index: Any) -> Any:
        """Which of the examples a batch is like."""

    def apply(
        self, fn: Callable[[Tree], Any], index: Any, order: Any = None, among: slice = slice(None)
    ) -> Any:
        """``fn`` of one batch, whose shape is ``among`` the examples: the first few, or one."""

        def on(example: Tree) -> Any:
            return fn(self.take(index, example, order))

        branches = [functools.partial(on, example) for example in self.examples[among]]
        return jax.lax.switch(self._kind_at(index), branches)

    def mean(self, fn: Callable[[Any, Tree], tuple[Any, Tree]], carry: Any) -> tuple[Any, Tree]:
        """Run ``carry, y = fn(carry, batch)`` over the batches: the carry, and y's mean by rows.

        Its derivatives take the memory of one batch.
        """

        def wide(carry: Any, batch: Tree) -> tuple[Any, Tree]:
            carry, y = fn(carry, batch)
            return carry, each(trees.widen, y)

        if self.is_single:
            return wide(carry, self.take(0, self.examples[0]))
        # Shares of a power of two are exact, and their sum cannot overflow.
        unit = 2.0 ** sum(count * rows_in(batch) for count, batch in self.runs).bit_length()

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def term(carry: Any, index: jax.Array) -> tuple[Any, Tree]:
            rows = self.rows_at(index)
            after, y = self.apply(functools.partial(wide, carry), index)
            shares = each(lambda x: x * (trees.in_precision_of(rows, x) / unit), y)
            return optax.tree.where(rows > 0, after, carry), shares

        carry, total = _sum(term, carry, sum(count for count, _ in self.runs))
        return carry, each(lambda x: x / (trees.in_precision_of(self.rows, x) / unit), total)

    def concatenated(self, fn: Callable[[Tree], jax.Array]) -> jax.Array:
        """The vectors that ``fn`` gives for the batches, one after the other."""

        def on(example: Tree, index: Any) -> jax.Array:
            return fn(self.take(index, example))

        if self.is_single:
            return on(self.examples[0], 0)
        parts, first = [], 0
        for count, example in self.runs:
            one = jax.checkpoint(functools.partial(on, example), prevent_cse=False)
            parts.append(jax.lax.map(one, first + jnp.arange(count, dtype=np.int32)).ravel())
            first += count
        return jnp.concatenate(parts)


def _sum(term: Callable[[Any, jax.Array], tuple[Any, Tree]], carry: Any, count: int) -> Any:
    """The carry after ``count`` terms, and their sum. Terms past the last must be 0."""
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, carry, np.int32(0))[1])
    levels = max(1, math.ceil(math.log(count, _TERMS_PER_SUM)))
    length = math.ceil(count ** (1 / levels))

    def block(level: int, carry: Any, number: jax.Array) -> tuple[Any, Tree]:
        def add(turn: jax.Array, state: tuple[Any, Tree]) -> tuple[Any, Tree]:
            index = number * length + trees.cast(turn, np.int32)
            carry, y = block(level - 1, state[0], index) if level > 1 else term(state[0], index)
            return carry, each(jnp.add, state[1], y)

        return jax.lax.fori_loop(0, length, add, (carry, zero))

    return block(levels, carry, jnp.int32(0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Batches(Batched):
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
    def runs(self) -> list[tuple[int, Tree]]:
        full, rest = divmod(self.lengths[-1], self.size)
        return [(full, resized(self.data, self.size))] + [(1, resized(self.data, rest))] * (
            rest > 0
        )

    @property
    def examples(self) -> list[Tree]:
        return [resized(self.data, size) for size in self._sizes]

    @property
    def _sizes(self) -> list[int]:
        return sorted({self.size, *(n % self.size or self.size for n in self.lengths)})

    @property
    def is_single(self) -> bool:
        return self.lengths == (self.size,)

    def order(self, key: jax.Array, epoch: Any) -> jax.Array | None:
        """A new order for each epoch, unless there is only one batch."""
        room = self.lengths[-1]
        return None if self.size == room else shuffled(key, self.rows, epoch, room)

    def rows_at(self, index: Any) -> Any:
        return jnp.clip(self.rows - index * self.size, 0, self.size)

    def take(self, index: Any, example: Tree, order: jax.Array | None = None) -> Tree:
        def window(x: Any) -> jax.Array:
            start, size = index * self.size, rows_in(example)
            return jax.lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)

        def gathered(x: jax.Array) -> jax.Array:
            chosen = jnp.asarray(x).at[window(order)]
            return chosen.get(mode="promise_in_bounds", wrap_negative_indices=False)

        if self.is_single:
            return self.data
        return jax.tree.map(window if order is None else gathered, self.data)

    def _kind_at(self, index: Any) -> Any:
        return sum(jnp.int32(self.rows_at(index) >= size) for size in self._sizes[1:])
