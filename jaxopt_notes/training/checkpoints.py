"""Saving a run and resuming it, through Orbax, which makes each save all or nothing."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxopt_notes._core import checks, trees
from jaxopt_notes.training import identity
from jaxopt_notes.training.plan import Plan
from jaxopt_notes.training.steps import Progress

FORMAT = 1
"""Raised whenever what is stored changes its meaning."""

_WORK_PER_SAVE = 20  # by default, training goes on for this many times as long as a save takes


class Checkpoints:
    """The saves of one run. Each holds the progress, the history, and what identifies the run."""

    def __init__(self, orbax: Any, directory: Path, every: int | None, plan: Plan) -> None:
        self.orbax, self.directory, self.every, self.plan = orbax, directory, every, plan
        self.identity = identity.of(plan)
        self.saved: tuple[int, int] | None = None  # the steps and epochs of the last save
        self.due_at = 0.0
        options = orbax.CheckpointManagerOptions(
            max_to_keep=2, step_prefix="save", enable_async_checkpointing=False
        )
        self.manager = orbax.CheckpointManager(directory, options=options)

    def resumed(self, fresh: Progress, table: np.ndarray) -> tuple[Progress, np.ndarray]:
        """The latest save, or else the arguments."""
        args, number = self.orbax.args, self.manager.latest_step()
        if number is None:
            return fresh, table
        about = self._checked_description(number)
        self.saved = about["steps"], about["epochs"]
        roundoff = np.array(about.get("roundoff", [0, 0]), fresh.roundoff.dtype)
        rows = np.zeros((about["epochs"], table.shape[1]), table.dtype)
        target = args.StandardRestore(_stored(fresh, rows))
        arrays = self._read(number, "arrays", target)

        def restored(path: trees.Path, like: jax.Array) -> jax.Array:
            if not like.size:
                return like
            x = arrays[_label(path)]
            return (
                jax.random.wrap_key_data(x, impl=jax.random.key_impl(like))
                if trees.is_key(like)
                else x
            )

        progress = jax.tree.map_with_path(restored, fresh._replace(roundoff=None))
        progress = progress._replace(roundoff=jax.device_put(roundoff, fresh.roundoff.sharding))
        return progress, np.array(arrays.get("history", rows))

    def _read(self, number: int, item: str, how: Any) -> Any:
        try:
            return self.manager.restore(number, args=self.orbax.args.Composite(**{item: how}))[item]
        except Exception as error:  # TensorStore's errors reach us as plain Exception
            raise ValueError(
                f"the checkpoint {self.directory / f'save_{number}'} is damaged or was not written "
                "by fit. Nothing was changed; move it away to resume from the save before it, "
                "or choose another directory"
            ) from error

    def _checked_description(self, number: int) -> dict[str, Any]:
        refusal = f"the checkpoint in {self.directory}"
        about = self._read(number, "run", self.orbax.args.JsonRestore())
        found = about.get("format") if isinstance(about, dict) else None
        if found != FORMAT:
            raise ValueError(
                f"{refusal} has format {found}, but this version reads format {FORMAT}. "
                "Nothing was changed; use the version that wrote it, or choose another directory"
            )
        if difference := identity.difference(about["identity"], self.identity):
            raise ValueError(
                f"{refusal} is of another {difference}. Nothing was changed; choose another "
                "directory, or delete this one to start afresh"
            )
        if about["begun"] > self.plan.epochs:
            raise ValueError(
                f"{refusal} has reached epoch {about['begun']}, but epochs is {self.plan.epochs}"
            )
        return about

    def limit(self, epochs: int, count: int) -> int:
        """How many of ``count`` further epochs may run before the next save."""
        return count if self.every is None else min(count, self.every - epochs % self.every)

    def is_due(self, epochs_before: int, epochs: int) -> bool:
        if self.every is None:
            return time.perf_counter() >= self.due_at
        return epochs > epochs_before and epochs % self.every == 0

    def save(self, progress: Progress, table: np.ndarray) -> None:
        began, position = time.perf_counter(), (int(progress.steps), len(table))
        if position == self.saved:
            return
        about = {"format": FORMAT, "identity": self.identity}
        about |= {"steps": position[0], "epochs": position[1]}
        about["roundoff"] = np.asarray(progress.roundoff).tolist()
        about["begun"] = len(table) + bool(progress.batches)
        args = self.orbax.args
        items = args.Composite(
            arrays=args.StandardSave(_stored(progress, table)), run=args.JsonSave(about)
        )
        self.manager.save((self.manager.latest_step() or 0) + 1, args=items, force=True)
        now = time.perf_counter()
        self.saved, self.due_at = position, now + _WORK_PER_SAVE * (now - began)


def _label(path: trees.Path) -> str:
    return jax.tree_util.keystr(path).replace("/", "|")


def _stored(progress: Progress, table: np.ndarray) -> dict[str, Any]:
    """Plain arrays by name. Orbax refuses empty ones."""
    arrays = {
        _label(path): jax.random.key_data(x) if trees.is_key(x) else x
        for path, x in jax.tree.leaves_with_path(progress._replace(roundoff=None))
    }
    return {name: x for name, x in {**arrays, "history": table}.items() if x.size}


@contextlib.contextmanager
def opened(directory: Any, every: Any, plan: Plan) -> Iterator[Checkpoints | None]:
    if directory is None:
        if every is not None:
            raise ValueError("checkpoint_every needs checkpoint, the directory to save to")
        yield None
        return
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a directory, not {directory!r}")
    directory = Path(directory).expanduser().resolve()
    if directory.is_file():
        raise NotADirectoryError(f"checkpoint must be a directory, but {directory} is a file")
    try:
        import orbax.checkpoint
    except ModuleNotFoundError as error:
        error.add_note("checkpoint= needs the 'checkpoints' extra: pip install '.[checkpoints]'")
        raise
    every = None if every is None else checks.count("checkpoint_every", every)
    store = Checkpoints(orbax.checkpoint, directory, every, plan)
    with contextlib.closing(store.manager):
        yield store
