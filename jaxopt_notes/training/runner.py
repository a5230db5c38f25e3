"""The part of training that runs in Python.

It works in rounds. Within one it only hands chunks to the device, and never waits for it. Between
two it fetches the new entries, calls back, saves, draws the bar and notices Ctrl-C.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxopt_notes._core.compilation import compiled, lenient
from jaxopt_notes._core.results import Status
from jaxopt_notes.training import chunks, divergence, entries
from jaxopt_notes.training.checkpoints.directory import Checkpoints
from jaxopt_notes.training.display import Display
from jaxopt_notes.training.entries import Entry
from jaxopt_notes.training.history import Log, with_gaps_marked
from jaxopt_notes.training.outcome import handed_back, run_of
from jaxopt_notes.training.plan import Plan
from jaxopt_notes.training.run import Run
from jaxopt_notes.training.sources import source_of
from jaxopt_notes.training.state import Progress, is_running
from jaxopt_notes.training.timetable import Position

_SECONDS_PER_ROUND = 0.25
_GROWTH = 64  # from round to round, since a short one may have met no validation
_MOST_STEPS = 2**24

_scores_on = compiled(entries.scores_of)


class Runner:
    """A run under way."""

    def __init__(
        self,
        plan: Plan,
        progress: Progress,
        interrupt: threading.Event,
        callback: Callable[[Run], Any] | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self._plan, self._job, self._timetable = plan, plan.job, plan.timetable
        self._interrupt, self._callback, self._checkpoints = interrupt, callback, checkpoints
        self._source, self._programs = source_of(plan), chunks.Chunks(plan.job)
        table = {name: np.zeros(0, dtype) for name, dtype in plan.columns.items()}
        self._validation_rows, self._called_off = plan.validation_rows, False
        if checkpoints is not None and (saved := checkpoints.resumed(progress)):
            progress, history, outcome = saved
            table = history or table
            self._validation_rows = plan.validation_rows or np.int32(outcome["validation_rows"])
        self._progress, self._log = progress, Log(table)
        self._position = Position()
        self._unfetched: list[tuple[Entry, range]] = []  # tables, and the entries that they hold
        self._fetch()

    def run(self, bar: bool | None) -> Run:
        try:
            with contextlib.closing(Display(bar, self._timetable, self._position)) as display:
                self._train(display)
            run = self._judged(self._result())
            self._save(run)
        except BaseException as error:
            self._rescue(error)
            raise
        return run

    def _train(self, display: Display) -> None:
        agreed = self._job.layout.agreed
        steps, (stop,) = 1, agreed(self._interrupt.is_set())
        while not stop and self._goes_on():
            began, before = time.perf_counter(), self._position
            self._guarded_round(steps)
            rate = max(self._position.steps - before.steps, 1) / (time.perf_counter() - began)
            steps = int(min(max(1, rate * _SECONDS_PER_ROUND), _GROWTH * steps, _MOST_STEPS))
            due = self._checkpoints is not None and self._checkpoints.is_due(before, self._position)
            steps, due, stop, off = agreed(steps, due, self._interrupt.is_set(), self._called_off)  # type: ignore[assignment]
            self._called_off = bool(off)
            if due and self._goes_on():
                self._save()
            display.show(self._position, self._log)

    def _goes_on(self) -> bool:
        now = self._position
        is_over = self._timetable.is_over(now) and not now.unrecorded
        return not is_over and self._is_running and not self._called_off

    def _guarded_round(self, steps: int) -> None:
        """A round and the callback. The user's code in either may raise a KeyboardInterrupt."""
        try:
            before = self._position.entries
            self._round(steps)
            self._fetch()
            if self._callback is not None and self._position.entries > before:
                self._call_back(self._callback)
        except KeyboardInterrupt:
            if self._interrupt.is_set():
                raise
            self._interrupt.set()
            self._fetch()

    def _round(self, steps: int) -> None:
        """About that many steps, but none beyond an entry that Python has to see."""
        last_step = self._position.steps + steps
        last_entry = self._position.entries + self._entries_ahead()
        while self._goes_on() and (now := self._position).entries < last_entry:
            if self._timetable.is_due(now):
                self._record(now)
                if self._job.stopping is not None:
                    break
            elif now.steps < last_step:
                chunk = self._source.next_chunk(
                    now, last_step - now.steps, last_entry - now.entries
                )
                self._progress, table = chunk.run(self._progress)
                self._position = chunk.end
                if table is not None and chunk.end.entries > now.entries:
                    self._unfetched.append((table, range(now.entries, chunk.end.entries)))
            else:
                break
        self._source.prefetch(self._position)

    def _entries_ahead(self) -> int:
        most = 1 if self._callback is not None else chunks.MOST_ENTRIES
        return most if self._checkpoints is None else self._checkpoints.limit(self._position, most)

    def _record(self, now: Position) -> None:
        self._progress, entry = self._programs.record(self._progress, self._streamed_scores(now))
        self._position = now.recorded()
        self._unfetched.append((entry, range(1)))

    @lenient
    def _streamed_scores(self, now: Position) -> Entry | None:
        if self._plan.scores is None:
            return None
        model, epoch = self._progress.evaluated, now.epochs - (now.batches == 0)
        scores, sizes = self._plan.scores.measured(_scores_on, model[:2], epoch)
        self._validation_rows = np.int32(sizes.sum() * ("validation_loss" in scores))
        dtype = self._plan.columns["train_loss"]
        return {name: np.average(x, 0, sizes).astype(dtype) for name, x in scores.items()}

    def _fetch(self) -> None:
        """Wait for the device. After a failure or an early stop, it is behind the host's count."""
        now = self._on_host()
        self._position = Position(*map(int, now.position))
        self._is_finite, self._is_running = bool(now.finite), bool(is_running(self._job, now))
        for table, numbers in self._unfetched:
            found = {k: np.take(np.asarray(x), numbers, mode="wrap") for k, x in table.items()}
            self._log.extend({name: x[found["step"] >= 0] for name, x in found.items()})
        self._unfetched.clear()

    def _on_host(self) -> Progress:
        """The progress, with its counters and flags copied to the host."""

        def fetched(record: Any, *names: str) -> Any:
            small = {name: getattr(record, name) for name in names}
            return record._replace(**jax.tree.map(lambda x: np.array(x)[()], small))

        now = fetched(self._progress, "position", "finite", "initial_loss")
        return now._replace(best=now.best and fetched(now.best, "value", "entry", "waited"))

    @lenient
    def _result(self, is_final: bool = True) -> Run:
        table = self._log.table
        if not self._is_finite:
            table = with_gaps_marked(
                {k: np.pad(x, (0, 1), constant_values=-1) for k, x in table.items()}
            )
        run = run_of(self._job, self._plan.start, self._on_host(), table, self._validation_rows)
        if not is_final:  # the next round overwrites the buffers
            run = dataclasses.replace(run, params=jax.tree.map(lambda x: x.copy(), run.params))
        if not (is_final and self._is_finite):
            run = dataclasses.replace(run, optimizer_state=None)
        if self._called_off:
            run = dataclasses.replace(run, stopped_early=np.True_)
        return handed_back(run, self._plan)

    @lenient
    def _judged(self, run: Run) -> Run:
        """With the statuses that only the end of a run can have."""
        if self._goes_on():
            return dataclasses.replace(run, code=np.int32(Status.INTERRUPTED))
        if run.success and self._has_diverged(run):
            return dataclasses.replace(run, code=np.int32(Status.DIVERGED))
        return run

    def _has_diverged(self, run: Run) -> bool:
        if not divergence.has_grown(float(run.train_loss), float(run.initial_loss)):
            return False
        best, sample = self._progress.best, self._source.sample()
        final = self._progress.evaluated if best is None else best.model
        return sample is None or bool(
            divergence.has_diverged(*sample, self._plan.start.params, final)
        )

    def _call_back(self, callback: Callable[[Run], Any]) -> None:
        """Only ``True`` stops the run."""
        answer = callback(self._result(is_final=False))
        is_flag = getattr(answer, "dtype", type(answer)) == np.bool_ or answer is True
        self._called_off = bool(is_flag and np.ndim(answer) == 0 and answer)

    def _save(self, final: Run | None = None) -> None:
        """In the background, unless the run has ended. A failed run keeps its earlier saves."""
        if self._checkpoints is None:
            return
        if self._is_finite:
            outcome = {
                "code": int(Status.INTERRUPTED if final is None else final.code),
                "stopped_early": final is not None and bool(final.stopped_early),
                "every": self._timetable.every or 0,
                "validation_rows": int(self._validation_rows),
            }
            self._checkpoints.save(self._progress, self._position, self._log.table, outcome)
        if final is not None:
            self._checkpoints.wait()

    def _rescue(self, error: BaseException) -> None:
        """Leave what has been learnt on the exception, and on the disk if that is possible."""
        with contextlib.suppress(Exception):  # a failed program has taken the buffers with it
            self._fetch()
            if not self._position.steps:  # a save would only refuse the corrected call
                return
            error.run = run = self._judged(self._result())  # type: ignore[attr-defined]
            error.add_note(
                f"fit had taken {self._position.steps:,} steps; the exception's .run has them"
            )
            if not self._job.layout.spans_processes:  # the others would not join in
                self._save(run)
