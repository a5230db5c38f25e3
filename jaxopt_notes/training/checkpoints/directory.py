"""The saves of one run: when to make one, which to delete, and whether to resume from one."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxopt_notes._core import checks
from jaxopt_notes.training.checkpoints import contents, format_1, identity
from jaxopt_notes.training.checkpoints.contents import Named, Saved
from jaxopt_notes.training.checkpoints.storage import Storage, is_remote, location
from jaxopt_notes.training.plan import Plan
from jaxopt_notes.training.state import Progress
from jaxopt_notes.training.timetable import Position

_WORK_PER_SAVE = 20  # by default, training goes on for this many times as long as a save stops it
_IN_USE = "another run is saving to {}; wait for it to end, or choose another directory"


class Checkpoints:
    def __init__(self, storage: Storage, every: int | None, may_differ: bool, plan: Plan) -> None:
        self._storage, self._every, self._may_differ, self._plan = storage, every, may_differ, plan
        self._identity: identity.Identity = {}
        self._latest: int | None = None
        self._own: list[int] = []  # the saves that this run wrote, before being resumed too
        self._saved: Any = None  # the position and the outcome of the last
        self._due_at = 0.0

    def resumed(self, fresh: Progress) -> tuple[Progress, Named, Named] | None:
        """The progress, the history and the outcome of the latest save, if there is one."""
        self._latest = self._storage.latest()
        if self._latest is None:
            self._identity = identity.of(self._plan)
            return None
        saved = self._storage.read(self._latest)
        if self._latest in saved.about["saves"]:  # or else someone has put it there
            self._own = saved.about["saves"]
        if difference := self._compared(saved):
            if not self._may_differ:
                raise ValueError(
                    f"the checkpoint in {self._storage.directory} is of another {difference}. "
                    "Nothing was changed; choose another directory, or pass resume='changed' to go "
                    "on from its weights"
                )
            saved = self._changed(saved)
        else:
            self._saved = saved.position, saved.about["outcome"]
        self._check_length(saved.position)
        return contents.progress_of(saved, fresh), saved.group("history"), saved.about["outcome"]

    def _compared(self, saved: Saved) -> str | None:
        if saved.about["format"] == 1:
            self._identity = identity.of(self._plan)
            return format_1.adopted(saved, self._plan)
        self._identity = identity.of(self._plan, saved.about["identity"])
        difference = identity.difference(saved, self._identity)
        starts = saved.about["identity"]["starts"] + self._identity["starts"]
        self._identity["starts"] = [*dict.fromkeys(starts)]
        return difference

    def _changed(self, saved: Saved) -> Saved:
        """Without what was measured by the old standard."""
        position, epoch = saved.position._replace(unrecorded=0), self._plan.epoch
        if epoch is not None and position.batches >= epoch.steps:
            position = position._replace(batches=0)
        forgotten = {"best": None, "tally": None, "position": position._asdict()}
        return saved._replace(about=saved.about | forgotten)

    def _check_length(self, now: Position) -> None:
        reached = {"epoch": now.epochs + bool(now.batches), "step": now.steps}
        for (unit, done), wanted in zip(reached.items(), self._plan.timetable, strict=False):
            if done > wanted:
                raise ValueError(
                    f"the checkpoint in {self._storage.directory} has reached {unit} {done}, but "
                    f"{unit}s is {wanted}"
                )

    def limit(self, now: Position, entries: int) -> int:
        """How many of that many further entries may be made before the next save."""
        return (
            entries
            if self._every is None
            else min(entries, self._every - now.entries % self._every)
        )

    def is_due(self, before: Position, now: Position) -> bool:
        if self._every is not None:
            return now.entries > before.entries and now.entries % self._every == 0
        return (
            time.perf_counter() >= self._due_at
            and not self._storage.manager.is_saving_in_progress()
        )

    def save(self, progress: Progress, now: Position, history: Named, outcome: Named) -> None:
        """The save before it stays, and this run's older ones go."""
        if (now, outcome) == self._saved:
            return
        began, storage = time.perf_counter(), self._storage
        self.wait()
        # A bucket has no lock. And no process may delete a save before all have listed them.
        if any(self._plan.job.layout.agreed(storage.latest() != self._latest)):
            raise RuntimeError(_IN_USE.format(storage.directory))
        for number in sorted({*self._own[:-1]} & {*storage.manager.all_steps()}):
            storage.manager.delete(number)
        number, saved = storage.free_number(), contents.saved_of(self._plan.job, progress, history)
        own = [*self._own[-1:], number]
        saved.about.update(identity=self._identity, outcome=outcome, saves=own)
        storage.write(number, saved)
        self._latest, self._own, self._saved = number, own, (now, outcome)
        self._due_at = began + (1 + _WORK_PER_SAVE) * (time.perf_counter() - began)

    def wait(self) -> None:
        """Until the last save is complete. It raises what went wrong in the background."""
        self._storage.manager.wait_until_finished()


@contextlib.contextmanager
def opened(directory: Any, every: Any, resume: Any, plan: Plan) -> Iterator[Checkpoints | None]:
    checks.one_of("resume", resume, ("same", "changed"))
    if directory is None:
        if every is not None or resume != "same":
            name = "resume" if every is None else "checkpoint_every"
            raise ValueError(f"{name} needs checkpoint, the directory to save to")
        yield None
        return
    every = None if every is None else checks.count("checkpoint_every", every)
    storage = Storage(location(directory))
    with _locked(storage.directory, plan), contextlib.closing(storage.manager):
        yield Checkpoints(storage, every, resume == "changed", plan)


@contextlib.contextmanager
def _locked(directory: str, plan: Plan) -> Iterator[None]:
    """By a lock of the operating system's, which ends with the process that holds it."""
    import filelock

    with contextlib.ExitStack() as held:
        is_taken = False
        if not is_remote(directory) and jax.process_index() == 0:
            try:
                held.enter_context(filelock.FileLock(Path(directory, "lock"), blocking=False))
            except filelock.Timeout:
                is_taken = True
        if any(plan.job.layout.agreed(is_taken)):
            raise RuntimeError(_IN_USE.format(directory))
        yield
