"""Where batches come from. A source cuts the rest of a run into chunks of work."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import xla_cpu
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._objective.batches import Batches, is_ragged, rows_in
from jaxopt_notes.training import accumulation, chunks
from jaxopt_notes.training.chunks import BLOCK, Chunks
from jaxopt_notes.training.entries import Entry
from jaxopt_notes.training.feed import Group, Groups
from jaxopt_notes.training.plan import Plan
from jaxopt_notes.training.state import Job, Progress
from jaxopt_notes.training.timetable import Position, Segment

_BYTES_PER_BLOCK = 2**18  # for larger batches, joining them costs more than a call for each
_SHAPES_AT_HAND = 32
_SAMPLED_ROWS = 64


class Chunk(NamedTuple):
    """Work that has yet to be done, and where the run will then stand."""

    run: Callable[[Progress], tuple[Progress, Entry | None]]  # with a table, if it makes entries
    end: Position


class Chunker(Protocol):
    def next_chunk(self, now: Position, steps: int, entries: int) -> Chunk:
        """Of about that many steps or fewer, and at most that many entries."""

    def prefetch(self, now: Position) -> None:
        """Use the time in which the device is busy."""

    def sample(self) -> tuple[Job, Batches] | None:
        """Some of the data, and the job that can read it."""


def source_of(plan: Plan) -> Chunker:
    return InMemory(plan) if plan.stream is None else FromStream(plan)


def _longest(job: Job, steps: int) -> int:
    """The most steps in a chunk. Where each length needs its own program, timing has no say."""
    if not job.is_small:
        return 1
    return steps if xla_cpu.has_free_loops() else BLOCK


class InMemory:
    def __init__(self, plan: Plan) -> None:
        assert plan.epoch is not None
        self._job, self._timetable, self._epoch = plan.job, plan.timetable, plan.epoch
        has_short = len(plan.job.objective.batches.examples) > 1 and not plan.job.drop_last
        possible = Segment(int(plan.epoch.is_shuffled), 1, int(has_short), 1)
        self._chunks = Chunks(plan.job, plan.columns, possible)
        self._lacks_order = plan.epoch.is_shuffled  # as it may, if resumed within an epoch
        can_record = plan.job.is_small and plan.scores is None
        self._by_segments = can_record and (xla_cpu.has_free_loops() or self._is_regular)

    @property
    def _is_regular(self) -> bool:
        """Whether all segments are short and alike, so that few programs serve them."""
        if self._timetable.every is None:
            return self._epoch.steps <= BLOCK
        return self._timetable.every <= BLOCK and not self._epoch.is_shuffled

    def sample(self) -> tuple[Job, Batches]:
        return self._job, self._job.objective.batches

    def prefetch(self, now: Position) -> None:
        """The data is on the device already."""

    def next_chunk(self, now: Position, steps: int, entries: int) -> Chunk:
        lacks_order, self._lacks_order = self._lacks_order and now.batches, False
        if lacks_order:
            return Chunk(lambda progress: (self._shuffled(progress), None), now)
        longest = _longest(self._job, steps)
        segments = self._timetable.segments(now, self._epoch, longest)
        counts, end = next(segments)
        if not self._by_segments:
            end = now.after(counts.steps, self._epoch.steps)
            return Chunk(functools.partial(self._steps, counts), end)
        most = longest // counts.steps
        following = itertools.islice(segments, (min(most, entries) if counts.records else most) - 1)
        ends = [end, *(x for _, x in itertools.takewhile(lambda x: x[0] == counts, following))]
        times = len(ends) if xla_cpu.has_free_loops() or len(ends) == most else 1
        return Chunk(lambda x: self._chunks.segments(x, counts, times), ends[times - 1])

    def _shuffled(self, progress: Progress) -> Progress:
        return progress._replace(order=chunks.order(self._job, progress.position.epochs))

    def _steps(self, counts: Segment, progress: Progress) -> tuple[Progress, None]:
        if counts.shuffles:
            progress = self._shuffled(progress)
        if (
            counts.full
            and self._job.is_small
            and (counts.full == BLOCK or xla_cpu.has_free_loops())
        ):
            progress = self._chunks.steps(progress, counts.full)
        else:
            for _ in range(counts.full):
                progress = self._chunks.step(progress)
        return self._chunks.step(progress, short=True) if counts.short else progress, None


class FromStream:
    def __init__(self, plan: Plan) -> None:
        assert plan.stream is not None
        self._plan, self._stream = plan, plan.stream
        self._groups: Groups | None = None  # the rest of the epoch
        rows = rows_in(plan.stream.example) * plan.accumulate
        self._recent = collections.deque[Group](maxlen=-(-_SAMPLED_ROWS // rows))
        self._chunks_for = functools.lru_cache(_SHAPES_AT_HAND)(self._new_chunks)

    def sample(self) -> tuple[Job, Batches] | None:
        if not self._recent:
            return None
        firsts = [Group.of(group.batches[:1]) for group in self._recent]
        alike = [group for group in firsts if group.shapes == firsts[-1].shapes]
        return self._stream.job_for(self._plan.job, alike[0].batches), _joined(alike)

    def _epoch(self, now: Position) -> Groups:
        if self._groups is None:
            self._groups = self._stream.groups(now, self._plan.job.drop_last)
        return self._groups

    def prefetch(self, now: Position) -> None:
        if not self._plan.timetable.is_over(now):
            self._epoch(now).peek()

    def next_chunk(self, now: Position, steps: int, entries: int) -> Chunk:
        groups = self._epoch(now)
        if (first := groups.take()) is None:
            if not now.batches:
                raise ValueError("with drop_last, the stream has too few batches for one step")
            self._groups = None
            return Chunk(self._end_epoch, now._replace(epochs=now.epochs + 1, batches=0))
        self._recent.append(first)
        if len(first.batches) > 1 and is_ragged(first.batches):
            jobs = [self._stream.job_for(self._plan.job, [batch]) for batch in first.batches]
            return Chunk(lambda x: (accumulation.step(jobs, x, first.batches), None), now.after(1))
        programs, room = self._chunks_for(first.shapes)
        most = min(room, self._plan.timetable.room(now), _longest(self._plan.job, steps))
        block = [first]
        while len(block) < most and getattr(groups.peek(), "shapes", None) == first.shapes:
            block.append(groups.take())  # type: ignore[arg-type]
        self._recent.extend(block[1:])
        return Chunk(functools.partial(_steps_on, programs, block, room), now.after(len(block)))

    def _new_chunks(self, _: Any) -> tuple[Chunks, int]:
        """For groups like the latest: their programs, and how many make a block."""
        arrays = jax.tree.leaves(batches := self._recent[-1].batches)
        joins = self._plan.job.is_small and all(isinstance(x, np.ndarray) for x in arrays)
        room = min(BLOCK, _BYTES_PER_BLOCK // max(sum(x.nbytes for x in arrays), 1)) if joins else 1
        return Chunks(self._stream.job_for(self._plan.job, batches)), max(room, 1)

    def _end_epoch(self, progress: Progress) -> tuple[Progress, None]:
        position = _next_epoch(self._plan.job.layout, progress.position, progress.finite)
        return progress._replace(position=position), None


def _steps_on(
    programs: Chunks, block: list[Group], room: int, progress: Progress
) -> tuple[Progress, None]:
    if room > 1 and (len(block) == room or xla_cpu.has_free_loops()):
        padded = block + block[-1:] * (room - len(block))
        return programs.steps(progress, len(block), _joined(padded)), None
    for group in block:
        progress = programs.step(progress, block=_joined([group]))
    return progress, None


def _joined(block: list[Group]) -> Batches:
    """With one batch for each group."""

    def join(*parts: Any) -> Any:
        is_numpy = all(isinstance(x, np.ndarray) for x in parts)
        return parts[0] if len(parts) == 1 else (np if is_numpy else jnp).concatenate(parts)

    data = jax.tree.map(join, *(batch for group in block for batch in group.batches))
    return Batches(data, rows_in(data) // len(block), (rows_in(data),))


@compiled
def _next_epoch(layout: Any, position: Position, finite: jax.Array) -> Position:
    return layout.replicated(
        position._replace(epochs=position.epochs + finite, batches=0 * position.batches)
    )
