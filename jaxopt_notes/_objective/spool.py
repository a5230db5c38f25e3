"""One pass of a stream, kept in a temporary file for programs that need the same rows many times.

A compiled loop cannot wait for a user's loader, which may call JAX itself; and Lanczos iteration
and line searches fail on a function that changes between passes, as an augmented stream would.
"""

import dataclasses
import functools
import itertools
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.batches import Batched, resized, rows_in


class File:
    """The bytes of the batches, sorted by shape. The file goes when this object does."""

    def __init__(self, batches: Iterable[Tree]) -> None:
        places: dict[Hashable, list[int]] = defaultdict(list)
        with tempfile.TemporaryFile() as file:
            for batch in batches:
                leaves, structure = jax.tree.flatten(resized(batch, rows_in(batch)))
                places[structure, tuple(leaves)].append(file.tell())
                file.writelines(np.asarray(x).tobytes() for x in jax.tree.leaves(batch))
            file.flush()
            self._bytes = np.memmap(file, mode="r")
        self._starts = [*itertools.chain(*places.values())]
        number = next(_numbers)
        _files[number] = self
        self.spool = Spool(np.int32(number), tuple((len(x), key) for key, x in places.items()))

    def read(self, index: int, leaves: Iterable[jax.ShapeDtypeStruct]) -> list[np.ndarray]:
        start, arrays = self._starts[min(index, len(self._starts) - 1)], []
        for x in leaves:
            arrays.append(np.ndarray(x.shape, x.dtype, self._bytes, start).copy())
            start += arrays[-1].nbytes
        return arrays


# Programs find a file by its number, so that the same program serves another stream.
_files: weakref.WeakValueDictionary[int, File] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _fetch(leaves: list[jax.ShapeDtypeStruct], number: Any, index: Any) -> list[np.ndarray]:
    return _files[np.asarray(number).item()].read(np.asarray(index).item(), leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Spool(Batched):
    """The batches of a ``File``, as a compiled program sees them."""

    number: Any
    shapes: tuple[tuple[int, Any], ...] = dataclasses.field(metadata={"static": True})

    @property
    def runs(self) -> list[tuple[int, Tree]]:
        return [(count, structure.unflatten(leaves)) for count, (structure, leaves) in self.shapes]

    @property
    def rows(self) -> int:
        return sum(count * rows_in(example) for count, example in self.runs)

    def _kind_at(self, index: Any) -> Any:
        return (index >= np.cumsum([count for count, _ in self.shapes], dtype=np.int32)).sum()

    def rows_at(self, index: Any) -> Any:
        return jnp.array([*map(rows_in, self.examples), 0])[self._kind_at(index)]

    def take(self, index: Any, example: Tree, order: jax.Array | None = None) -> Tree:
        leaves, structure = jax.tree.flatten(example)
        fetch = functools.partial(_fetch, leaves)
        return jax.tree.unflatten(
            structure,
            jax.pure_callback(fetch, leaves, self.number, index, vmap_method="sequential"),
        )
