"""What a run's training curve shows: divergence, a smaller rise, or convergence."""

from typing import NamedTuple

import numpy as np

from jaxopt_notes.training.run import Run

STANDARD_ERRORS = 3  # a smaller difference may be noise
_FEWEST_EPOCHS = 8  # two in each quarter

# Growth is a rise as a multiple of the size of the loss that it started from.
_DIVERGENCE = 10
_DIVERGENCE_FROM_A_BATCH = 1e4  # a small batch can by chance lie far below the mean of all rows
_RISE = 1


class Rise(NamedTuple):
    """An earlier training loss, and that of the last epoch."""

    start: float
    end: float

    def exceeds(self, growth: float) -> bool:
        return self.end - self.start > growth * abs(self.start)


def _curve(run: Run) -> np.ndarray:
    return np.asarray(run.history.train_loss, float)[: int(run.entries)]


def divergence(run: Run) -> Rise | None:
    """A huge rise since the first batch or epoch. From exactly zero, no rise has a size."""
    curve = _curve(run)
    rises = (
        (Rise(float(run.initial_loss), curve[-1]), _DIVERGENCE_FROM_A_BATCH),
        (Rise(curve[0], curve[-1]), _DIVERGENCE),
    )
    return next((rise for rise, growth in rises if rise.start and rise.exceeds(growth)), None)


def rise_since_first_batch(run: Run) -> Rise | None:
    rise = Rise(float(run.initial_loss), _curve(run)[-1])
    return rise if rise.exceeds(_RISE) else None


def rise_since_best_epoch(run: Run) -> Rise | None:
    """One that is also beyond the usual change from one epoch to the next."""
    curve = _curve(run)
    rise = Rise(curve.min(), curve[-1])
    if not rise.exceeds(_RISE):
        return None
    jitter = np.median(abs(np.diff(curve)))
    return rise if rise.end - rise.start > STANDARD_ERRORS * jitter else None


def has_converged(run: Run, target: float | None) -> bool | None:
    """Whether the last quarter of the run gained next to nothing on the quarter before it.

    The gain must be small beside the way still to go, or with no target beside the loss. Unless it
    is mere jitter, it must also be small beside the whole fall, or else a tiny rate would pass for
    convergence. A steady climb is not convergence either.
    """
    curve = _curve(run)
    if len(curve) < _FEWEST_EPOCHS:
        return None
    quarter = len(curve) // 4
    before, last = curve[-2 * quarter : -quarter].mean(), curve[-quarter:].mean()
    jitter = np.diff(curve[-2 * quarter :]).std() / quarter**0.5
    to_go = abs(last) if target is None else max(last - target, abs(target))
    slowed = abs(before - last) <= max(STANDARD_ERRORS * jitter, 0.1 * (curve[0] - last))
    return bool(slowed and before - last <= 0.05 * to_go)
