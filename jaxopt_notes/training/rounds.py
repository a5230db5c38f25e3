"""The part of training that runs in Python, between rounds of compiled work."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core.compilation import lenient
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.batches import Batches, resized, rows_in
from jaxopt_notes._objective.passes import Streamed
from jaxopt_notes.training import epochs
from jaxopt_notes.training.checkpoints import Checkpoints
from jaxopt_notes.training.plan import MOST_PER_ROUND, Plan
from jaxopt_notes.training.run import History, Run
from jaxopt_notes.training.steps import Job, Progress

# Training returns to Python about this often, to draw the bar, to save and to notice Ctrl-C.
_SECONDS_PER_ROUND = 0.25
_SECONDS_PER_ROW = 1e-6  # more for each row, so that shuffling them again takes a small share
_MOST_STEPS = 2**24


def progress_bar(wanted: bool | None, **options: Any) -> Any:
    """By default it is drawn only on a terminal, and only by the first process."""
    from tqdm import tqdm  # here, to keep importing the package quick

    quiet = None if wanted is None and jax.process_index() == 0 else not wanted
    return tqdm(disable=quiet, **options)


class Training:
    """A run under way."""

    def __init__(
        self,
        plan: Plan,
        progress: Progress,
        interrupt: threading.Event,
        callback: Callable[[Run], Any] | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self.plan, self.job, self.layout = plan, plan.job, plan.job.objective.layout
        self.interrupt, self.callback, self.checkpoints = interrupt, callback, checkpoints
        self.validation_rows, self.called_off = plan.validation_rows, False
        self.groups: Iterator[list[Tree]] | None = None  # the rest of a streamed epoch
        self.progress = progress
        self.table = np.zeros((0, len(plan.columns)), jnp.result_type(float))
        if checkpoints is not None:
            self.progress, self.table = checkpoints.resumed(self.progress, self.table)
        self.rows = len(self.table)  # in use; the table grows by doubling

    def _now(self) -> Progress:
        """The progress, with its counters and flags on the host."""
        now: Any = self.progress
        names = "batches", "steps", "epochs", "finite", "initial_loss"
        now = now._replace(**{name: np.asarray(getattr(now, name)).copy()[()] for name in names})
        if now.best is None:
            return now
        best = now.best._replace(epoch=np.int32(now.best.epoch), waited=np.int32(now.best.waited))
        return now._replace(best=best)

    def _goes_on(self) -> bool:
        now = self._now()
        unfinished = now.epochs < self.plan.epochs and not self.called_off
        return bool(unfinished and epochs.is_running(self.job, now))

    def run(self, bar: bool | None) -> Run:
        held = 0 if self.plan.data else self.job.objective.batches.lengths[-1]
        seconds = _SECONDS_PER_ROUND + _SECONDS_PER_ROW * held
        count, (stop,) = 1, self.layout.agreed(self.interrupt.is_set())
        with progress_bar(bar, total=self.plan.epochs, initial=self.rows, unit="epoch") as display:
            while not stop and self._goes_on():
                began, rows = time.perf_counter(), self.rows
                done = self._guarded_round(count)
                fitting = max(done, 1) * seconds / (time.perf_counter() - began)
                due = self.checkpoints is not None and self.checkpoints.is_due(rows, self.rows)
                count, due, stop, self.called_off = self.layout.agreed(  # type: ignore[assignment]
                    int(min(max(1, fitting), _MOST_STEPS)),
                    due,
                    self.interrupt.is_set(),
                    self.called_off,
                )
                if due:
                    self._save()
                self._show(display)
        self._save()
        run = self._result(self._now())
        interrupted = self._goes_on()
        return dataclasses.replace(run, code=np.int32(Status.INTERRUPTED)) if interrupted else run

    def _guarded_round(self, count: int) -> int:
        """A round and the callback. The user's code in either may raise a KeyboardInterrupt."""
        try:
            rows = self.rows
            done = self._streamed(count) if self.plan.is_streamed else self._in_memory(count)
            if self.callback is not None and self.rows > rows and self._now().finite:
                self._call_back(self.callback)
            return done
        except KeyboardInterrupt:
            if self.interrupt.is_set() or self.progress.steps.is_deleted():
                raise
            self.interrupt.set()
            return 0

    def _in_memory(self, count: int) -> int:
        """Up to ``count`` steps, but none beyond an epoch whose end Python has to see."""
        most = 1 if self.callback is not None else min(MOST_PER_ROUND, self.plan.epochs - self.rows)
        if self.checkpoints is not None:
            most = self.checkpoints.limit(self.rows, most)
        steps = self._now().steps
        self.progress, table = self.plan.advance(self.progress, self.rows + most, steps + count)
        now = self._now()
        self._record(np.asarray(table)[: now.epochs + ~now.finite - self.rows])
        return int(now.steps - steps)

    def _streamed(self, count: int) -> int:
        """Up to ``count`` steps, and the end of the epoch if they reach it."""
        plan, done, steps = self.plan, 0, int(self._now().batches)
        if plan.data is not None:
            if self.groups is None:
                self.groups = plan.data.stream.groups(
                    plan.accumulate, self.layout, self.rows, steps
                )
            for group in itertools.islice(self.groups, count):
                job = self._job_for(plan.data, group)
                self.progress, done = epochs.step_on(self.progress, job, group), done + 1
            if self._now().finite and done == count:
                return done
            self.groups = None
        elif not steps:
            self.progress = epochs.one_pass(self.progress, self.job)
        self.progress, row = epochs.close(self.progress, self.job, self._streamed_scores())
        self._record(np.asarray(row)[None])
        return done

    def _job_for(self, data: Streamed, group: list[Tree]) -> Job:
        """The job with its loss traced for these batches, joined and cut into equal parts."""
        sizes = [*map(rows_in, group)]
        parts = Batches.of(resized(group[0], sum(sizes)), max(sizes))
        objective = data.traced(parts.examples).with_model(None, {})
        return self.job._replace(objective=objective, batch_size=parts.size)

    def _streamed_scores(self) -> np.ndarray | None:
        """The validation loss and the metrics, unless they come from data in memory."""
        if self.plan.scores is None:
            return None
        model = epochs.evaluated(self.progress)
        scores, sizes = self.plan.scores.measured(epochs.scores_on, model, self.rows)
        self.validation_rows = np.int32(sizes.sum() * ("validation_loss" in self.plan.columns))
        return np.average(scores, 0, sizes).astype(self.table.dtype)

    def _record(self, rows: np.ndarray) -> None:
        end = self.rows + len(rows)
        if end > len(self.table):
            self.table = np.pad(self.table, ((0, end), (0, 0)))
        self.table[self.rows : end], self.rows = rows, end

    def _result(self, now: Progress) -> Run:
        history = History.of(self.table[: self.rows], self.plan.columns)
        run = Run.of(self.job, now, history, self.validation_rows).handed_back(self.plan.objective)
        return dataclasses.replace(run, stopped_early=np.True_) if self.called_off else run

    def _call_back(self, callback: Callable[[Run], Any]) -> None:
        """It gets copies, since the next round overwrites the buffers. Only ``True`` stops."""
        now = self._now()
        now = now._replace(model=_copied(now.model), best=_copied(now.best))
        answer = callback(self._result(now))
        is_flag = getattr(answer, "dtype", type(answer)) == np.bool_ or answer is True
        self.called_off = bool(is_flag and np.ndim(answer) == 0 and answer)

    def _save(self) -> None:
        if self.checkpoints is not None and self._now().finite:
            self.checkpoints.save(self.progress, self.table[: self.rows])

    def _show(self, display: Any) -> None:
        if not display.disable:
            latest = (
                zip(self.plan.columns, self.table[self.rows - 1], strict=True) if self.rows else ()
            )
            shown = {
                name.removeprefix("metrics/"): f"{value:.4g}"
                for name, value in latest
                if name.endswith("_loss") or name.startswith("metrics/")
            }
            display.set_postfix({**shown, "step": str(self._now().steps)}, refresh=False)
            display.update(self.rows - display.n)


@lenient
def _copied(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.copy(), tree)
