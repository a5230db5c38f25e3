"""Data that arrives in batches, because it does not fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_notes._core import inputs
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.batches import checked_rows
from jaxopt_notes._objective.calling import keywords_of
from jaxopt_notes._objective.devices import Layout


class Stream(NamedTuple):
    """A function that returns a fresh iterator of batches, and may take the ``epoch``."""

    source: Callable[..., Iterable[Tree]]
    name: str
    columns: dict[str, Any]  # of the first table seen at each place, in this or the training data

    def batches(self, layout: Layout, epoch: int = 0, skip: int = 0) -> Iterator[Tree]:
        """One pass, of which the first ``skip`` batches were already used."""
        found = self.source(epoch=epoch) if "epoch" in keywords_of(self.source) else self.source()
        if isinstance(found, dict | np.ndarray | jax.Array) or not isinstance(found, Iterable):
            raise TypeError(f"{self.name}() must return an iterator of batches, not {type(found)}")
        seen = 0
        for seen, batch in enumerate(found, 1):
            if seen > skip:
                yield layout.put(self._checked(batch))
        if not seen:
            raise ValueError(
                f"{self.name}() gave no batches in epoch {epoch + 1}; "
                "it must return a fresh iterator at every call"
            )

    def _checked(self, batch: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(batch)
        name = f"a batch of {self.name}"
        if _is_plain(leaves):  # the whole check would take longer than a small model's step
            for x in leaves:
                if x.itemsize > 4:
                    inputs.check_32_bits(x, name)
        else:
            check_columns(batch, name, self.columns)
            leaves, structure = jax.tree.flatten(checked_rows(batch, name))
        return jax.tree.unflatten(structure, map(_detached, leaves))


def _is_plain(leaves: list[Any]) -> bool:
    """Whether they are arrays of numbers, with one and the same positive number of rows."""
    if not all(type(x) is np.ndarray or isinstance(x, jax.Array) for x in leaves):
        return False
    rows = {x.shape[0] if x.ndim and getattr(x.dtype, "kind", "") in "biufc" else 0 for x in leaves}
    return len(rows) == 1 and 0 not in rows


def _detached(x: Any) -> Any:
    """A copy, since a loader may refill its buffer while the step is still waiting to run."""
    return x if isinstance(x, jax.Array) else np.array(x, jax.dtypes.canonicalize_dtype(x.dtype))


def check_columns(data: Tree, name: str, known: dict[str, Any]) -> None:
    """Refuse a table with the columns of a ``known`` one in another order, or note its own."""
    for words, axis in inputs.label_axes(data, name):
        if words.startswith("the columns"):
            inputs.check_labels(
                [known.setdefault(words.partition(name)[2], (words, axis)), (words, axis)]
            )


def as_stream(data: Any, name: str, columns: dict[str, Any] | None = None) -> Stream | None:
    """``None`` for data in memory."""
    is_leaf = jax.tree_util.all_leaves([data]) and not inputs.is_array_like(data)
    if is_leaf and isinstance(data, Iterable) and not isinstance(data, str | range):
        raise TypeError(
            f"{name} must be arrays, or a function that returns a fresh iterator of batches, "
            f"not a {type(data).__name__}; pass the generator function, or lambda: iter(loader)"
        )
    return Stream(data, name, {} if columns is None else columns) if callable(data) else None
