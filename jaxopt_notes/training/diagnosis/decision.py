"""Why is the loss too high? A decision tree over the training, validation and test losses."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from jaxopt_notes._core import checks
from jaxopt_notes._core.results import Status
from jaxopt_notes.curvature import Kind, Point
from jaxopt_notes.training.diagnosis import curves
from jaxopt_notes.training.diagnosis.verdicts import Diagnosis, Reason
from jaxopt_notes.training.run import Run
from jaxopt_notes.training.scores import Score

_MARGIN = 0.1  # a loss is above another only if by this share of it
_LARGE_GAP = 0.5  # the same, where no target says that the gap matters
_REPORTED = [field.name for field in dataclasses.fields(Diagnosis) if field.name != "code"]


class _Evidence(NamedTuple):
    train: float
    simpler: float | None
    validation: float | None
    test: float | None
    validation_noise: float | None
    noise: float | None
    target: float | None
    converged: bool | None
    rise: curves.Rise | None = None
    diverged: bool = False
    sharpness: float | None = None
    validates_best: bool = False
    """Whether no other epoch, and no simpler run, had a clearly lower validation loss."""
    stopped_in_time: bool = False
    """Whether it stopped early, and the simpler run's lower training loss gained it nothing."""

    @property
    def overshoots(self) -> bool:
        return (self.sharpness or 0) > 2

    @property
    def is_above_simpler(self) -> bool:
        return self.simpler is not None and _is_above(self.train, self.simpler)

    def is_low(self, loss: float) -> bool:
        return self.target is not None and loss <= self.target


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
        target: The loss that would be good enough; anything above it is high. Without it no loss
            is high or low, so the verdict is never ``HEALTHY`` or ``MODEL_BIAS``.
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
    rows = 0
    if isinstance(train, Run) and validation is None:
        validation, rows = train.validation_loss, int(train.validation_rows)
    found = _Evidence(
        train=_number("train", train),
        simpler=_number("simpler", simpler),
        validation=_number("validation", validation),
        test=_number("test", test),
        validation_noise=_rough_error(validation, rows) if rows else _standard_error(validation),
        noise=_noise_between(validation, test, rows),
        target=None if target is None else checks.finite("target", _number("target", target)),
        converged=converged,
    )
    if not math.isfinite(found.train):
        found = found._replace(diverged=True, converged=False)
    elif isinstance(train, Run):
        found = _with_trend(found, train)._replace(sharpness=_sharpness(train, point))
        if target is None:
            found = _with_rivals(found, train, simpler)
    numbers = {name: getattr(found, name) for name in _REPORTED}
    return Diagnosis(np.int32(_reason(found, point)), **numbers)


def _number(name: str, loss: Any) -> Any:
    if isinstance(loss, Run):
        if name not in ("train", "simpler"):
            raise TypeError(f"{name} must be a number or a result of evaluate, not a run")
        if loss.status == Status.NON_FINITE:
            return math.nan
        if not loss.entries:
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


def _with_trend(found: _Evidence, run: Run) -> _Evidence:
    """Add what the run's curve shows, unless the caller has said that it converged."""
    if rise := curves.divergence(run):
        return found._replace(rise=rise, diverged=not found.is_low(found.train), converged=False)
    if found.converged is not None:
        return found
    rise = curves.rise_since_best_epoch(run)
    if found.simpler is None or found.is_above_simpler:
        # One batch is weak evidence, which a simpler model's loss on all rows overrules.
        rise = rise or curves.rise_since_first_batch(run)
    converged = False if rise else curves.has_converged(run, found.target)
    return found._replace(rise=rise, converged=converged)


def _with_rivals(found: _Evidence, run: Run, simpler: Any) -> _Evidence:
    """With no target, a run's flaw is known to matter only if something else validates better."""
    if run.validation_loss is None:
        return found
    rivals = list(run.history.validation_loss[: int(run.entries)])
    has_rival_run = isinstance(simpler, Run) and simpler.validation_loss is not None
    if has_rival_run:
        rivals.append(simpler.validation_loss)
    is_best = not any(_is_above(float(run.validation_loss), float(loss)) for loss in rivals)
    in_time = is_best and has_rival_run and bool(run.stopped_early)
    return found._replace(validates_best=is_best, stopped_in_time=in_time)


def _rough_error(loss: Any, rows: int) -> float:
    """A run keeps no spread of its rows' losses, so take it to be as large as their mean."""
    return abs(float(loss)) / rows**0.5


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


def _sharpness(run: Run, point: Point | None) -> float | None:
    """Rate × curvature, whose limit is 2. A limit that the run has recorded is scaled to that."""
    rate, limits = float(run.history.learning_rate[run.params_epoch]), run.history.largest_rate
    if limits is not None:
        sharpness = 2 * rate / float(limits[run.params_epoch])
    else:
        sharpness = math.nan if point is None else rate * float(point.largest)
    return sharpness if math.isfinite(sharpness) else None


def _is_above(loss: float, other: float, margin: float = _MARGIN, noise: Any = None) -> bool:
    return loss - other > max(margin * abs(other), curves.STANDARD_ERRORS * (noise or 0))


def _reason(found: _Evidence, point: Point | None) -> Reason:
    if found.diverged:
        return Reason.RATE_TOO_LARGE if found.overshoots else Reason.DIVERGED
    if not all(math.isfinite(x or 0) for x in (found.simpler, found.validation, found.test)):
        return Reason.NOT_FINITE
    if found.is_low(found.train):
        return _gap(found, _MARGIN) or _without_gap(found)
    if found.is_above_simpler and not found.stopped_in_time:
        return Reason.WORSE_THAN_SIMPLER if point is None else _obstacle(found, point)
    if found.target is None:
        return _gap(found, _LARGE_GAP) or _unsettled(found, point) or Reason.NO_TARGET
    return _unsettled(found, point) or _why_high(found)


def _gap(found: _Evidence, margin: float) -> Reason | None:
    """Of the held-out losses that are not low and clearly above the one before, the larger jump."""
    if found.validation is None:
        return None
    steps = [(Reason.TEST_HIGH, found.test, found.validation, found.noise)]
    if not found.validates_best:
        steps += [(Reason.VALIDATION_HIGH, found.validation, found.train, found.validation_noise)]
    jumps = [
        (loss - before, reason)
        for reason, loss, before, noise in steps
        if loss is not None and not found.is_low(loss) and _is_above(loss, before, margin, noise)
    ]
    return max(jumps)[1] if jumps else None


def _without_gap(found: _Evidence) -> Reason:
    if found.validation is None:
        return Reason.NO_VALIDATION
    held_out = [loss for loss in (found.validation, found.test) if loss is not None]
    return Reason.ALL_LOW if all(map(found.is_low, held_out)) else Reason.WITHIN_NOISE


def _unsettled(found: _Evidence, point: Point | None) -> Reason | None:
    """Signs that the model can do better, which need neither a target nor another model."""
    if point is not None and point.kind in (Kind.SADDLE, Kind.MAXIMUM):
        return Reason.SADDLE
    return Reason.RISEN if found.rise else None


def _why_high(found: _Evidence) -> Reason:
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
    if found.overshoots:
        return Reason.RATE_TOO_LARGE
    # The best step of gradient descent gains about ‖g‖² / 2λ.
    gain = float(point.gradient_norm) ** 2 / max(2 * float(point.largest), 1e-300)
    share = 1e-4 if found.converged is False else 0.01
    is_flat = point.kind == Kind.DEGENERATE or gain < share * (found.train - (found.simpler or 0))
    return Reason.PLATEAU if is_flat else Reason.TOO_SLOW
