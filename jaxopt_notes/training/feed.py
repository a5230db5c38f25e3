"""A stream of training data, read one step ahead."""

import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax

from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.batches import Batches, resized, rows_in
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes._objective.passes import Streamed
from jaxopt_notes._objective.streams import Stream
from jaxopt_notes.training.state import Job
from jaxopt_notes.training.timetable import Position


class Group(NamedTuple):
    """The batches of one step."""

    batches: list[Tree]
    shapes: Hashable

    @classmethod
    def of(cls, batches: list[Tree]) -> "Group":
        arrays, structure = jax.tree.flatten(batches)
        return cls(batches, (structure, *((x.shape, x.dtype) for x in arrays)))

    @property
    def rows(self) -> int:
        return sum(map(rows_in, self.batches))


class Groups:
    """An iterator that can be read ahead. What it raises is held back until its turn."""

    def __init__(self, groups: Iterator[Group]) -> None:
        self._groups = groups
        self._ahead: list[Group | BaseException | None] = []

    def peek(self) -> Group | BaseException | None:
        if not self._ahead:
            try:
                self._ahead.append(next(self._groups, None))
            except BaseException as error:
                self._ahead.append(error)
        return self._ahead[0]

    def take(self) -> Group | None:
        found = self.peek()
        self._ahead.clear()
        if isinstance(found, BaseException):
            raise found
        return found


class Feed:
    """Its first batch is read at once, to show what the loss returns."""

    def __init__(self, objective: Objective, stream: Stream, accumulate: int) -> None:
        self._streamed, self._accumulate = Streamed(objective, stream), accumulate
        batches = stream.batches(objective.layout)
        self.first = first = next(batches)
        self.example = resized(first, rows_in(first))
        self._begun: Iterator[Tree] | None = itertools.chain([first], batches)

    def traced(self, examples: list[Tree]) -> Objective:
        return self._streamed.traced(examples).with_model(None, {})

    def job_for(self, job: Job, batches: list[Tree]) -> Job:
        """``job`` with its loss traced for these batches, joined and cut into equal parts."""
        sizes = [*map(rows_in, batches)]
        parts = Batches.of(resized(batches[0], sum(sizes)), max(sizes))
        return job._replace(objective=self.traced(parts.examples), batch_size=parts.size)

    def groups(self, now: Position, drop_last: bool) -> Groups:
        """The rest of an epoch."""
        skip, begun, self._begun = now.batches * self._accumulate, self._begun, None
        if begun is not None and now.epochs == 0:
            batches: Iterator[Tree] = itertools.islice(begun, skip, None)
        else:
            layout = self._streamed.objective.layout
            batches = self._streamed.stream.batches(layout, now.epochs, skip)
        groups = map(Group.of, iter(lambda: [*itertools.islice(batches, self._accumulate)], []))
        full = rows_in(self.example) * self._accumulate
        return Groups(_without_short_end(groups, full) if drop_last else groups)


def _without_short_end(groups: Iterator[Group], full: int) -> Iterator[Group]:
    short: list[Group] = []
    for group in groups:
        yield from short
        short = [group] if group.rows < full else []
        if not short:
            yield group
