"""Data that arrives in batches, because it does not fit in memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_notes._core import inputs
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.batches import checked_rows, is_ragged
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
                check_columns(batch, f"a batch of {self.name}", self.columns)
                batch = checked_rows(batch, f"a batch of {self.name}")
                yield layout.put(jax.tree.map(_detached, batch))
        if not seen:
            raise ValueError(
                f"{self.name}() gave no batches in epoch {epoch + 1}; "
                "it must return a fresh iterator at every call"
            )

    def groups(self, size: int, layout: Layout, epoch: int, skip: int) -> Iterator[list[Tree]]:
        """The batches of each step, from step ``skip`` of the epoch on."""
        batches = self.batches(layout, epoch, skip * size)
        while group := list(itertools.islice(batches, size)):
            if is_ragged(group):
                shapes = {tuple(x.shape[1:] for x in jax.tree.leaves(batch)) for batch in group}
                raise ValueError(
                    f"with accumulate, batches may differ only in their number of rows, "
                    f"but their rows have the shapes {sorted(shapes)}; pad them"
                )
            yield group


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
