"""An objective over a stream that is read as it goes, one compiled call for each batch."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.replay import Replacement
from jaxopt_notes._core.tracing import signature
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective import means
from jaxopt_notes._objective.batches import Batches, is_ragged, resized
from jaxopt_notes._objective.means import Sums
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes._objective.streams import Stream

Measure = Callable[[Objective, Sequence[Sums | None]], Tree]
"""A compiled function of the objective on one batch, and of the means that are pooled."""


class _NeedsPooling(Exception):
    """A batch has shown that a plain average will not do. Usually it is the first."""


class Streamed:
    """Traces an objective for each new shape of batch. With ``by_row``, for single rows as well."""

    def __init__(self, objective: Objective, stream: Stream, by_row: bool = False) -> None:
        self.objective, self.stream, self._by_row = objective, stream, by_row
        self._traces: dict[Hashable, Objective] = {}
        self._examples: list[Tree] = []

    def traced(self, examples: list[Tree]) -> Objective:
        if (key := signature(tuple(examples))) not in self._traces:
            found = self.objective.traced([resized(examples[0], 1)] * self._by_row + examples)
            for first in [*self._traces.values()][:1]:
                found = dataclasses.replace(found, function=found.function.sharing(first.function))
            self._traces[key], self._examples = found.on_device(), self._examples + examples
        return self._traces[key]

    @property
    def _structures(self) -> list[means.Structure]:
        return [x.structure for x in self._traces.values()]

    @property
    def _to_pool(self) -> tuple[bool, ...]:
        """As far as the batches so far show."""
        return self._structures[0].to_pool(is_ragged(self._examples))

    def measured(self, measure: Measure, model: Any, epoch: int = 0) -> tuple[Tree, np.ndarray]:
        """``measure`` of each batch, stacked in float64, and the batches' numbers of rows.

        It takes one pass, and two or more if means have to be pooled.
        """

        def each_batch() -> Iterator[Objective]:
            for batch in self.stream.batches(self.objective.layout, epoch):
                batches = Batches.of(batch, None)
                objective = self.traced(batches.examples)
                if any(self._to_pool):
                    means.check_alike(self._structures)
                yield objective.over(batches).with_model(*model)

        def one_pass(fn: Callable[[Objective], Tree]) -> tuple[Tree, np.ndarray]:
            found, rows = zip(*((fn(x), x.batches.rows) for x in each_batch()), strict=True)
            stacked = jax.tree.map(lambda *x: np.array(x, float), *jax.device_get(found))
            return stacked, np.array(rows)

        def plainly(objective: Objective) -> Tree:
            if any(self._to_pool):
                raise _NeedsPooling
            return measure(objective, ())

        with contextlib.suppress(_NeedsPooling):
            return one_pass(plainly)
        wanted = self._to_pool

        def average(given: list[Replacement]) -> Sequence[Sums | None]:
            sums, rows = one_pass(lambda objective: _sums(objective, wanted, given))
            return jax.tree.map(lambda x: np.asarray(np.average(x, 0, rows)), sums)

        sums = means.pooled(average, self._structures[0])
        return one_pass(lambda objective: measure(objective, sums))


@compiled
def _sums(objective: Objective, wanted: Sequence[bool], given: list[Replacement]) -> Any:
    params = trees.each(trees.widen, objective.params)
    return objective.layout.replicated(objective.sums(params, None, wanted, given))
