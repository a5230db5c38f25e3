"""Why is the loss too high? A decision tree over the training, validation and test losses."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxopt_notes._core import checks
from jaxopt_notes._core.results import Status
from jaxopt_notes.curvature import Kind, Point
from jaxopt_notes.training.diagnosis.verdicts import Diagnosis, Reason
from jaxopt_notes.training.run import Run
from jaxopt_notes.training.scores import Score

_ASSUMED_TARGET = 0.1  # of the loss at the start
_ASSUMED_SLACK = 2  # such a guess is rough, so a held-out loss may be this many times as high
_MARGIN = 0.1  # a loss is above another only if by this share of it
_LARGE_GAP = 0.5  # the same, where no target says that the gap matters
_STANDARD_ERRORS = 3
_FEWEST_EPOCHS = 8


class _Evidence(NamedTuple):
    train: float
    simpler: float | None
    validation: float | None
    test: float | None
    validation_noise: float | None
    noise: float | None
    target: float | None
    target_is_assumed: bool
    converged: bool | None
    sharpness: float | None

    def is_high(self, held_out: float | None) -> bool:
        if held_out is None or self.target is None:
            return held_out is not None
        return held_out > self.target * (_ASSUMED_SLACK if self.target_is_assumed else 1)


def diagnose(
    train: Run | Score | float,
    validation: Score | float | None = None,
    test: Score | float | None = None,
    *,
    simpler: Run | Score | float | None = None,
    target: float | None = None,
    converged: bool | None = None,
    point: Point | None = None,
) -> Diagnosis:
    """Say why a loss is too high, or else what to measure next.

    Args:
        train: The training loss, or a run, which also brings its validation loss and its curve.
        validation, test: Losses on held-out data. Those from ``evaluate`` know their sampling
            noise; plain numbers are taken as exact.
        simpler: The training loss, or the run, of a simpler model that this one contains.
        target: The loss that would be good enough; anything above it is high. For a run, the
            default is a tenth of the loss at its start, and twice that for held-out data.
        converged: Whether the training loss has stopped falling. A run's curve tells.
        point: What ``classify`` says of the parameters, to name the kind of optimization issue.

    >>> jn.diagnose(0.02, validation=0.9, target=0.2)
    Overfitting: the loss is much higher on validation data than on training data.
      training loss    0.02
      validation loss  0.9
      target           0.2
      Next: try more data, augmentation, fewer or shared parameters, fewer features, early
            stopping, regularization or dropout.
    """
    if not isinstance(point, Point | None):
        raise TypeError(f"point must be a result of classify, not {type(point)}")
    run = train if isinstance(train, Run) else None
    target = None if target is None else checks.finite("target", _number("target", target))
    is_assumed, sharpness, rows = False, None, 0
    if run is not None:
        if target is None:
            target = _assumed_target(run, simpler)
            is_assumed = target is not None
        if validation is None:
            validation, rows = run.validation_loss, int(run.validation_rows)
        converged = _has_converged(run, target) if converged is None else converged
        sharpness = _sharpness(run, point)
    evidence = _Evidence(
        _number("train", train),
        _number("simpler", simpler),
        _number("validation", validation),
        _number("test", test),
        _standard_error(validation),
        _noise_between(validation, test, rows),
        target,
        is_assumed,
        converged,
        sharpness,
    )
    numbers = evidence._asdict()
    del numbers["validation_noise"]
    return Diagnosis(np.int32(_reason(evidence, point)), **numbers)


def _number(name: str, loss: Any) -> Any:
    if isinstance(loss, Run):
        if name not in ("train", "simpler"):
            raise TypeError(f"{name} must be a number or a result of evaluate, not a run")
        if loss.status == Status.NON_FINITE:
            return math.nan
        if not loss.epochs:
            raise ValueError(f"the run given as {name} has finished no epoch")
        return float(loss.train_loss)
    if isinstance(loss, Score) or (np.ndim(loss) == 0 and np.asarray(loss).dtype.kind in "iufV"):
        return float(loss)
    if loss is None and name != "train":
        return None
    raise TypeError(
        f"{name} must be one number, not {type(loss)}; for a loss on each row pass "
        "jn.Score.of(losses), and for a curve pass its last value"
    )


def _assumed_target(run: Run, simpler: Any) -> float | None:
    """A bad start can have a huge loss, which must not make a poor result look low."""
    start = float(run.initial_loss)
    if isinstance(simpler, Run):
        start = min(start, 2 * float(simpler.initial_loss))
    if not 0 < start < math.inf:
        return None
    target = _ASSUMED_TARGET * start
    if isinstance(simpler, Run | None):
        return target
    return None if _is_above(_number("train", run), _number("simpler", simpler)) else target


def _standard_error(score: Any) -> float | None:
    if not isinstance(score, Score):
        return None
    return float(np.nan_to_num(score.standard_error, nan=math.inf))


def _noise_between(validation: Any, test: Any, validation_rows: int) -> float | None:
    """If the two sets are alike, either one's spread serves for both."""
    of_validation, of_test = _standard_error(validation), _standard_error(test)
    if of_test is None:
        return of_validation
    if of_validation is None:
        of_validation = (
            of_test * (int(test.rows) / validation_rows) ** 0.5 if validation_rows else 0
        )
    return math.hypot(of_validation, of_test)


def _has_converged(run: Run, target: float | None) -> bool | None:
    """Whether the last quarter of the run gained next to nothing on the quarter before it.

    The gain must be small beside the way still to go. Unless it is mere jitter, it must also be
    small beside the whole fall, or else a tiny rate would pass for convergence.
    """
    curve = np.asarray(run.history.train_loss, float)[: int(run.epochs)]
    if len(curve) < _FEWEST_EPOCHS:
        return None
    quarter = len(curve) // 4
    before, last = curve[-2 * quarter : -quarter], curve[-quarter:]
    gain = before.mean() - last.mean()
    jitter = np.diff(curve[-2 * quarter :]).std() / quarter**0.5
    to_go = max(last.mean() - (target or 0), abs(target or 0))
    slowed = gain <= max(_STANDARD_ERRORS * jitter, 0.1 * (curve[0] - last.mean()))
    return bool(slowed and gain <= 0.05 * to_go)


def _sharpness(run: Run, point: Point | None) -> float | None:
    if point is None or not run.epochs:
        return None
    sharpness = float(run.history.learning_rate[run.params_epoch]) * float(point.largest)
    return sharpness if math.isfinite(sharpness) else None


def _is_above(loss: float, other: float, margin: float = _MARGIN, noise: Any = None) -> bool:
    return loss - other > max(margin * abs(other), _STANDARD_ERRORS * (noise or 0))


def _reason(found: _Evidence, point: Point | None) -> Reason:
    if not math.isfinite(found.train):
        return Reason.DIVERGED
    if not all(math.isfinite(x or 0) for x in (found.simpler, found.validation, found.test)):
        return Reason.NOT_FINITE
    is_low = found.target is not None and found.train <= found.target
    if not is_low and found.simpler is not None and _is_above(found.train, found.simpler):
        return Reason.WORSE_THAN_SIMPLER if point is None else _obstacle(found, point)
    is_high = not (is_low or found.target is None or found.target_is_assumed)
    if not is_high and (gap := _gap(found, is_low)) is not None:
        return gap
    if found.target is None:
        return Reason.NO_TARGET
    if not is_low:
        return _why_high(found, point)
    if found.validation is None:
        return Reason.NO_VALIDATION
    some_high = found.is_high(found.validation) or found.is_high(found.test)
    return Reason.WITHIN_NOISE if some_high else Reason.ALL_LOW


def _gap(found: _Evidence, is_low: bool) -> Reason | None:
    """Of the held-out losses that are high and clearly above the one before, the larger jump."""
    if found.validation is None:
        return None
    margin = _MARGIN if is_low else _LARGE_GAP
    jumps = [
        (loss - before, reason)
        for reason, loss, before, noise in (
            (Reason.VALIDATION_HIGH, found.validation, found.train, found.validation_noise),
            (Reason.TEST_HIGH, found.test, found.validation, found.noise),
        )
        if loss is not None and found.is_high(loss) and _is_above(loss, before, margin, noise)
    ]
    return max(jumps)[1] if jumps else None


def _why_high(found: _Evidence, point: Point | None) -> Reason:
    if point is not None and point.kind in (Kind.SADDLE, Kind.MAXIMUM):
        return Reason.SADDLE
    if found.converged is not None and not found.converged:
        return Reason.STILL_FALLING
    if found.simpler is None:
        return Reason.NO_SIMPLER
    return Reason.CONVERGED_HIGH if found.converged else Reason.NO_CONVERGENCE


def _obstacle(found: _Evidence, point: Point) -> Reason:
    """What keeps the loss above the simpler model's."""
    if point.kind == Kind.UNDETERMINED:
        return Reason.WORSE_THAN_SIMPLER
    if point.kind in (Kind.SADDLE, Kind.MAXIMUM):
        return Reason.SADDLE
    if point.kind == Kind.MINIMUM:
        return Reason.MINIMUM
    if (found.sharpness or 0) > 2:
        return Reason.RATE_TOO_LARGE
    # The best step of gradient descent gains about ‖g‖² / 2λ.
    gain = float(point.gradient_norm) ** 2 / max(2 * float(point.largest), 1e-300)
    share = 1e-4 if found.converged is False else 0.01
    is_flat = point.kind == Kind.DEGENERATE or gain < share * (found.train - (found.simpler or 0))
    return Reason.PLATEAU if is_flat else Reason.TOO_SLOW
