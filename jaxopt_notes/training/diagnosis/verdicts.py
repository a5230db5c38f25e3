"""What ``diagnose`` can conclude, and its report."""

import enum
import textwrap
from typing import Any

import numpy as np

from jaxopt_notes._core.results import member, result


class Verdict(enum.IntEnum):
    """Why a loss is too high.

    >>> jn.diagnose(0.02, validation=0.9, target=0.2).verdict.name
    'OVERFITTING'
    """

    HEALTHY = 0
    """It is not."""
    OPTIMIZATION = 1
    """The model could fit better, but training did not get there."""
    MODEL_BIAS = 2
    """The model cannot fit the training data."""
    OVERFITTING = 3
    """It fits the training data but not new data."""
    MISMATCH = 4
    """The test data comes from another distribution."""
    UNDETERMINED = 5
    """There is too little evidence."""


class Reason(enum.IntEnum):
    """The finding behind a verdict. Its tens digit is the ``Verdict``.

    >>> jn.diagnose(0.9, simpler=0.3).reason.name
    'WORSE_THAN_SIMPLER'
    """

    ALL_LOW = 0
    WORSE_THAN_SIMPLER = 10
    DIVERGED = 11
    SADDLE = 12
    MINIMUM = 13
    PLATEAU = 14
    RATE_TOO_LARGE = 15
    TOO_SLOW = 16
    CONVERGED_HIGH = 20
    VALIDATION_HIGH = 30
    TEST_HIGH = 40
    NO_TARGET = 50
    NO_SIMPLER = 51
    NO_CONVERGENCE = 52
    STILL_FALLING = 53
    NO_VALIDATION = 54
    WITHIN_NOISE = 55
    NOT_FINITE = 56
    RISEN = 57


# For each reason, what was found and what to do next.
_TEXTS = {
    Reason.ALL_LOW: ("every loss that was given is low", "use the model, or lower the target"),
    Reason.WORSE_THAN_SIMPLER: (
        "a simpler model reaches a lower training loss, so this one could too",
        "pass point=classify(loss, params, data) to tell a saddle, a minimum, a plateau and too "
        "large a rate apart; then try escape(), momentum, smaller batches or another rate",
    ),
    Reason.DIVERGED: (
        "training diverged: the loss grew hugely, or met NaN or infinity",
        "lower the learning rate, clip the gradient, or check the data for NaN",
    ),
    Reason.SADDLE: (
        "training is stuck at a saddle",
        "step off it with escape(), or start from random weights; then train on",
    ),
    Reason.MINIMUM: (
        "training is stuck in a local minimum, above a simpler model's loss",
        "start elsewhere, or try momentum, smaller batches or a larger rate",
    ),
    Reason.PLATEAU: (
        "training is on a plateau, where the gradient is too small to get anywhere",
        "try escape(), momentum or Adam, a larger rate, or a start that keeps signals from fading",
    ),
    Reason.RATE_TOO_LARGE: (
        "the rate is above 2 / the largest eigenvalue, where gradient descent overshoots",
        "lower the rate, or let it decay",
    ),
    Reason.TOO_SLOW: (
        "the loss is above a simpler model's, though there is still a slope to follow",
        "train longer, or try momentum, smaller batches or another rate",
    ),
    Reason.CONVERGED_HIGH: (
        "the training loss has converged high, and a simpler model does no better",
        "use a more flexible model or more features. If that does not help, the rest is noise in "
        "the data, and the target is out of reach",
    ),
    Reason.VALIDATION_HIGH: (
        "the loss is much higher on validation data than on training data",
        "try more data, augmentation, fewer or shared parameters, fewer features, early stopping, "
        "regularization or dropout",
    ),
    Reason.TEST_HIGH: (
        "the test loss is above the validation loss by more than sampling noise",
        "the two sets come from different distributions: find out how, and train and validate on "
        "data like the test set",
    ),
    Reason.NO_TARGET: (
        "nothing says whether these losses are high",
        "pass target=, the loss that would be good enough. To find one, measure the noise in the "
        "labels, or the validation loss of a more flexible model, and allow a margin above it",
    ),
    Reason.NO_SIMPLER: (
        "the training loss is high, through model bias or an optimization issue",
        "train a simpler model that this one contains, and pass it as simpler=",
    ),
    Reason.NO_CONVERGENCE: (
        "the training loss is high, and it is not known whether it has stopped falling",
        "pass a run of at least 8 epochs, or converged=True",
    ),
    Reason.STILL_FALLING: ("the training loss is high but has not converged", "train longer"),
    Reason.NO_VALIDATION: (
        "the training loss is low, but there is no validation loss",
        "hold rows out with split(), and pass their loss",
    ),
    Reason.WITHIN_NOISE: (
        "a held-out loss is above the target, but too close to the loss before it to say why",
        "measure on more rows, or use cross_validate()",
    ),
    Reason.NOT_FINITE: (
        "a loss other than the training loss is NaN or infinite",
        "check that data for NaN, and the loss for log(0)",
    ),
    Reason.RISEN: (
        "the training loss has risen, through too large a rate or by chance",
        "train again at a lower or decaying rate, or evaluate() earlier parameters on the training "
        "data, and pass that loss as simpler=",
    ),
}


@result
class Diagnosis:
    """The outcome of ``diagnose``. A number that was not given is ``None``.

    >>> jn.diagnose(0.9, simpler=1.0, target=0.1, converged=True).verdict
    <Verdict.MODEL_BIAS: 2>
    """

    code: Any
    train: Any
    simpler: Any
    validation: Any
    test: Any
    noise: Any
    """The standard error of the test loss minus the validation loss, if it is known."""
    target: Any
    converged: Any
    rise: Any
    """If a run's training loss has risen, its earlier value and its last."""
    sharpness: Any
    """The learning rate times the sharpness, scaled so that above 2 it is unstable."""

    @property
    def verdict(self) -> Verdict:
        return member(Verdict, self.code // 10)

    @property
    def reason(self) -> Reason:
        return member(Reason, self.code)

    @property
    def advice(self) -> str:
        """What to try or to measure next."""
        return _TEXTS[self.reason][1]

    def _trend(self) -> str:
        if self.rise is not None:
            return "rose from {:.4g} to {:.4g}".format(*self.rise)
        return "" if self.converged is None else "converged" if self.converged else "not converged"

    def _describe(self) -> str:
        name = self.verdict.name.capitalize().replace("_", " ")
        name += " issue" * (self.verdict == Verdict.OPTIMIZATION)
        noise = "taken as exact; evaluate() gives its noise"
        numbers = [
            ("training loss", self.train, self._trend()),
            ("simpler model", self.simpler, ""),
            ("validation loss", self.validation, ""),
            ("test loss", self.test, noise if self.noise is None else f"noise {self.noise:.2g}"),
            ("target", self.target, ""),
            ("rate × curvature", self.sharpness, ""),
        ]
        lines = [textwrap.fill(f"{name}: {_TEXTS[self.reason][0]}.", 92, subsequent_indent="  ")]
        for label, value, remark in numbers:
            if value is not None:
                lines.append(
                    f"  {label:<16} {np.float64(value):.4g}" + f" ({remark})" * bool(remark)
                )
        advice = textwrap.fill(f"  Next: {self.advice}.", 92, subsequent_indent=" " * 8)
        return "\n".join([*lines, advice])
