"""The compiled programs of training. The length of each is fixed before it starts.

A large model takes one step in each call. A small one would then wait for Python most of the time,
so it takes a chunk of many.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import xla_cpu
from jaxopt_notes._core.compilation import compiled, in_place
from jaxopt_notes._objective.batches import Batches, shuffled
from jaxopt_notes.training import entries
from jaxopt_notes.training.entries import Entry
from jaxopt_notes.training.state import Job, Model, Progress, is_running
from jaxopt_notes.training.steps import advanced, step
from jaxopt_notes.training.timetable import Segment

T = TypeVar("T")

BLOCK = 32
"""The steps in a chunk, where each length needs a program of its own."""

MOST_ENTRIES = 256
"""In one chunk."""

Columns = dict[str, Any]
"""The dtype of each column of the history."""


class AtMost(NamedTuple):
    """A traced count with a known bound, which makes its loop differentiable."""

    times: Any
    bound: int


def _repeat(count: Any, body: Callable[[Any, T], T], carry: T) -> T:
    if isinstance(count, AtMost):
        times, bound = count
        return _repeat(bound, lambda i, x: jax.lax.cond(i < times, body, _kept, i, x), carry)
    if isinstance(count, int) and count < 2:
        return body(0, carry) if count else carry
    return jax.lax.fori_loop(0, count, body, carry)


def _kept(_: Any, carry: T) -> T:
    return carry


def _once(count: Any, body: Callable[[Any, T], T], carry: T) -> T:
    """For a count of 0 or 1. From a loop, XLA would lift out work and do it in either case."""
    return _repeat(AtMost(count, 1) if isinstance(count, jax.Array) else count, body, carry)


def _step(job: Job, short: bool, block: Batches | None, index: Any, progress: Progress) -> Progress:
    """On the job's own data, or else on a block of a stream."""
    if block is None:
        block, index = job.objective.batches, progress.position.batches
    return step(job, progress, block, index, short).placed(job.layout)


def _steps(
    job: Job, short: bool, progress: Progress, block: Batches | None, count: Any
) -> Progress:
    """Only one counter changes in the loop, since each of the position's would take two kernels."""

    def turn(index: Any, carry: tuple[Progress, jax.Array]) -> tuple[Progress, jax.Array]:
        before, taken = carry
        now = before._replace(position=advanced(job, before.position, jnp.int32(index)))
        after = _step(job, short, block, index, now)
        return after._replace(position=before.position), taken + after.finite

    progress, taken = _repeat(count, turn, (progress, jnp.int32(0)))
    position = advanced(job, progress.position, taken)
    return progress._replace(position=job.layout.replicated(position))


def _order(job: Job, epoch: Any) -> jax.Array:
    batches = job.objective.batches
    return job.layout.replicated(shuffled(job.key, batches.rows, epoch, batches.lengths[-1]))


order = compiled(_order)


def segment(job: Job, counts: Segment, progress: Progress, table: Entry) -> tuple[Progress, Entry]:
    """Its entry goes into ``table``, which wraps around."""

    def run(progress: Progress) -> tuple[Progress, Entry]:
        epoch = progress.position.epochs
        progress = progress._replace(
            order=_once(counts.shuffles, lambda *_: _order(job, epoch), progress.order)
        )
        progress = _steps(job, False, progress, None, counts.full)
        progress = _steps(job, True, progress, None, counts.short)
        rest, bulk = _without_bulk(progress)
        rest, filled = _once(counts.records, functools.partial(record, bulk), (rest, table))
        return rest._replace(**bulk), filled

    def record(bulk: Any, _: Any, carry: tuple[Progress, Entry]) -> tuple[Progress, Entry]:
        rest, table = carry
        index = rest.position.entries % len(table["step"])
        rest, entry = _record(job, rest, bulk, None)
        return rest, {name: x.at[index].set(entry[name]) for name, x in table.items()}

    if job.stopping is None:
        return run(progress)
    return jax.lax.cond(is_running(job, progress), run, lambda now: (now, table), progress)


def repeated(job: Job, counts: Segment, times: Any, *carry: Any) -> tuple[Progress, Entry]:
    return _repeat(times, lambda _, carry: segment(job, counts, *carry), carry)


def empty_table(columns: Columns, length: int) -> Entry:
    return {name: jnp.full(length, -1, dtype) for name, dtype in columns.items()}


class Chunks:
    """Calls the programs of one job. Each takes over the buffers of the progress."""

    def __init__(self, job: Job, columns: Columns | None = None, possible: Any = None) -> None:
        """``possible`` has 1 for whatever a segment may hold."""
        self._columns, self._possible = (*(columns or {}).items(),), possible
        self._job = job
        self._bound = functools.cache(lambda fn, *options: in_place(fn, job, *options))

    def step(self, progress: Progress, short: bool = False, block: Any = None) -> Progress:
        return stepped(self._job, self._bound(stepping, _step_on, short), progress, block)

    def steps(self, progress: Progress, count: int, block: Any = None) -> Progress:
        if xla_cpu.has_free_loops():
            return self._bound(_steps, False)(progress, block, np.int32(count))
        return self._bound(_fixed_steps, count)(progress, block)

    def segments(self, progress: Progress, counts: Segment, times: int) -> tuple[Progress, Entry]:
        if xla_cpu.has_free_loops():
            program = self._bound(_any_segments, self._columns, self._possible)
            return program(progress, np.array([*counts, times], np.int32))
        return self._bound(_fixed_segments, self._columns, counts, times)(progress)

    def record(self, progress: Progress, scores: Entry | None) -> tuple[Progress, Entry]:
        rest, bulk = _without_bulk(progress)
        rest, entry = self._bound(_record)(rest, bulk, scores)
        return rest._replace(**bulk), entry


def _without_bulk(progress: Progress) -> tuple[Progress, dict[str, Any]]:
    """What an entry only reads is kept apart, since a call or a branch copies what it returns."""
    bulk = {name: getattr(progress, name) for name in ("model", "previous", "optimizer", "order")}
    absent: dict[str, Any] = dict.fromkeys(bulk)
    return progress._replace(**absent), bulk


def stepped(job: Job, program: Callable[..., Progress], progress: Progress, given: Any) -> Progress:
    """Call a compiled ``stepping``. A large model gives it the buffers of the model before last."""
    if job.is_small:
        return program(progress, None, given)
    donated = progress._replace(model=progress.previous, previous=None)  # type: ignore[arg-type]
    return program(donated, progress.model, given)._replace(previous=progress.model)


def stepping(
    job: Job, fn: Any, option: Any, donated: Progress, model: Model, given: Any
) -> Progress:
    """``fn(job, option, progress, given)``, for the arguments that ``stepped`` passes."""
    if job.is_small:
        return fn(job, option, donated, given)
    progress = donated._replace(model=model, previous=donated.model)
    return fn(job, option, progress, given)._replace(previous=None)


def _step_on(job: Job, short: bool, progress: Progress, block: Any) -> Progress:
    return _step(job, short, block, 0, progress)


def _fixed_steps(job: Job, count: int, progress: Progress, block: Any) -> Progress:
    return _steps(job, False, progress, block, count)


def _fixed_segments(job: Job, columns: Any, counts: Segment, times: Any, progress: Progress) -> Any:
    progress, table = repeated(
        job, counts, times, progress, empty_table(dict(columns), MOST_ENTRIES)
    )
    return progress.placed(job.layout), job.layout.replicated(table)


def _any_segments(job: Job, columns: Any, possible: Segment, progress: Progress, given: Any) -> Any:
    counts = Segment(*(can and given[i] for i, can in enumerate(possible)))
    return _fixed_segments(job, columns, counts, given[-1], progress)


def _record(job: Job, rest: Progress, bulk: dict[str, Any], scores: Any) -> tuple[Progress, Entry]:
    progress, entry = entries.record(job, rest._replace(**bulk), scores)
    return _without_bulk(progress)[0].placed(job.layout), entry
