"""What the progress bar of a run shows."""

from jaxopt_notes._core.bars import progress_bar
from jaxopt_notes.training.history import METRIC, Log
from jaxopt_notes.training.timetable import NEVER, Position, Timetable


class Display:
    """A bar over the epochs, or over the steps of a run that is counted in those."""

    def __init__(self, wanted: bool | None, timetable: Timetable, now: Position) -> None:
        self._unit = "epoch" if timetable.steps == NEVER else "step"
        total, done = (getattr(x, f"{self._unit}s") for x in (timetable, now))
        self._bar = progress_bar(wanted, total=total, initial=done, unit=self._unit)

    def show(self, now: Position, log: Log) -> None:
        if self._bar.disable:
            return
        shown = {
            name.removeprefix(METRIC): f"{values[-1]:.4g}"
            for name, values in sorted(log.table.items())
            if len(log) and (name.endswith("_loss") or name.startswith(METRIC))
        }
        steps = {"step": str(now.steps)} if self._unit == "epoch" else {}
        self._bar.set_postfix(shown | steps, refresh=False)
        self._bar.update(getattr(now, f"{self._unit}s") - self._bar.n)

    def close(self) -> None:
        self._bar.close()
