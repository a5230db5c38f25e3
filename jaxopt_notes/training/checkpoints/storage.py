"""A directory of numbered saves, through Orbax, which makes each all or nothing."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxopt_notes.training.checkpoints import format_1
from jaxopt_notes.training.checkpoints.contents import FORMAT, Saved


def location(directory: Any) -> str:
    """A URL as it is, and a local path made absolute, as Orbax needs it."""
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a directory, not {directory!r}")
    if is_remote(os.fspath(directory)):
        return os.fspath(directory)
    path = Path(directory).expanduser().resolve()
    if path.is_file():
        raise NotADirectoryError(f"checkpoint must be a directory, but {path} is a file")
    return str(path)


def is_remote(directory: str) -> bool:
    return "://" in directory


def _orbax() -> Any:
    try:
        import orbax.checkpoint
    except ModuleNotFoundError as error:
        error.add_note("checkpoint= needs the 'checkpoints' extra: pip install '.[checkpoints]'")
        raise
    return orbax.checkpoint


class Storage:
    def __init__(self, directory: str, create: bool = True) -> None:
        orbax = _orbax()
        self.directory, self._args = directory, orbax.args
        options = orbax.CheckpointManagerOptions(step_prefix="save", create=create)
        handlers = {
            "arrays": orbax.StandardCheckpointHandler(),
            "run": orbax.JsonCheckpointHandler(),
        }
        self.manager = orbax.CheckpointManager(directory, options=options, item_handlers=handlers)

    def _path(self, number: int) -> Any:
        return self.manager.directory / f"save_{number}"

    def latest(self) -> int | None:
        """Whatever else has the name of a save is passed over."""
        self.manager.reload()
        numbers = sorted(self.manager.all_steps(), reverse=True)
        ours = (
            n for n in numbers if any((self._path(n) / item).is_dir() for item in ("arrays", "run"))
        )
        return next(ours, None)

    def read(self, number: int) -> Saved:
        """In today's format, and on the host."""
        about = self._item(number, "run", self._args.JsonRestore)
        found = about.get("format") if isinstance(about, dict) else None
        if found not in (1, FORMAT):
            raise ValueError(
                f"the checkpoint in {self.directory} has format {found}, but this version reads "
                f"up to format {FORMAT}. Nothing was changed; use the version that wrote it, or "
                "choose another directory"
            )

        def on_host() -> Any:
            stored = self.manager.item_metadata(number)["arrays"].tree
            return self._args.StandardRestore(
                {k: np.empty(x.shape, x.dtype) for k, x in stored.items()}
            )

        arrays = self._item(number, "arrays", on_host)
        if found == 1:
            return format_1.migrated(about, arrays)
        return Saved(
            about,
            {
                group: {name: np.asarray(arrays[f"{group}.{i}"]) for i, name in enumerate(names)}
                for group, names in about["names"].items()
            },
        )

    def _item(self, number: int, item: str, how: Any) -> Any:
        try:
            return self.manager.restore(number, args=self._args.Composite(**{item: how()}))[item]
        except Exception as error:  # TensorStore's errors reach us as plain Exception
            raise ValueError(
                f"the checkpoint {self._path(number)} is damaged or was not written by fit. "
                "Nothing was changed; move it away to resume from the save before it, or choose "
                "another directory"
            ) from error

    def free_number(self) -> int:
        number = max(self.manager.all_steps(), default=0) + 1
        while self._path(number).exists():
            number += 1
        return number

    def write(self, number: int, saved: Saved) -> None:
        """It returns once the arrays are on the host, and goes on in the background."""
        groups = saved.arrays.items()
        arrays = {
            f"{group}.{i}": x for group, found in groups for i, x in enumerate(found.values())
        }
        about = saved.about | {"names": {group: [*found] for group, found in groups}}
        items = {"arrays": self._args.StandardSave(arrays), "run": self._args.JsonSave(about)}
        self.manager.save(number, args=self._args.Composite(**items), force=True)
