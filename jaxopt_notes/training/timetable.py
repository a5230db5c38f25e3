"""Where a run stands, when it makes an entry in its history, and when it ends."""

from collections.abc import Iterator
from typing import Any, NamedTuple

NEVER = 2**31 - 1


class Position(NamedTuple):
    """Python integers on the host, and arrays in a compiled program."""

    steps: Any = 0
    epochs: Any = 0
    batches: Any = 0  # the steps of the epoch under way
    unrecorded: Any = 0  # the steps since the last entry
    entries: Any = 0

    def after(self, steps: int, per_epoch: int = NEVER) -> "Position":
        epochs, batches = divmod(self.batches + steps, per_epoch)
        return Position(
            self.steps + steps, self.epochs + epochs, batches, self.unrecorded + steps, self.entries
        )

    def recorded(self) -> "Position":
        return Position(*self[:3], 0, self.entries + 1)


class Segment(NamedTuple):
    """How often each thing happens, in this order. Only ``full`` is ever more than 1."""

    shuffles: Any = 0
    full: Any = 0  # steps on batches of the full size
    short: Any = 0  # and on the last of an epoch, if that is smaller
    records: Any = 0

    @property
    def steps(self) -> int:
        return self.full + self.short


class Epoch(NamedTuple):
    """One pass over data in memory."""

    steps: int
    ends_short: bool
    is_shuffled: bool


class Timetable(NamedTuple):
    epochs: int
    steps: int
    every: int | None  # steps from one entry to the next, or None for one entry an epoch

    def is_over(self, now: Position) -> bool:
        return now.epochs >= self.epochs or now.steps >= self.steps

    def is_due(self, now: Position) -> bool:
        """Whether an entry has to be made."""
        on_time = now.steps % self.every == 0 if self.every else now.batches == 0
        return now.unrecorded > 0 and (on_time or self.is_over(now))

    def room(self, now: Position, per_epoch: int = NEVER) -> int:
        """The steps that may be taken before an entry is due."""
        if self.is_due(now):
            return 0
        to_entry = self.every - now.steps % self.every if self.every else per_epoch - now.batches
        to_end = (self.epochs - now.epochs) * per_epoch - now.batches
        return min(to_entry, to_end, self.steps - now.steps)

    def segments(
        self, now: Position, epoch: Epoch, longest: int = NEVER
    ) -> Iterator[tuple[Segment, Position]]:
        """The rest of a run on data in memory, and the position after each piece of it."""
        while now.unrecorded or not self.is_over(now):
            left = epoch.steps - now.batches if epoch.is_shuffled else NEVER
            steps = min(self.room(now, epoch.steps), left, longest)
            shuffles = epoch.is_shuffled and steps > 0 and now.batches == 0
            short = epoch.ends_short and steps == left
            now = now.after(steps, epoch.steps)
            records = self.is_due(now)
            now = now.recorded() if records else now
            yield Segment(int(shuffles), steps - short, int(short), int(records)), now
