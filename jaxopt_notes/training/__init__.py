"""Training: the loop, checkpoints, model selection, and why a loss is too high."""

from jaxopt_notes._objective.models import Stateful
from jaxopt_notes.training.checkpoints.loading import load
from jaxopt_notes.training.diagnosis.decision import diagnose
from jaxopt_notes.training.diagnosis.verdicts import Diagnosis, Reason, Verdict
from jaxopt_notes.training.fitting import fit
from jaxopt_notes.training.history import History
from jaxopt_notes.training.run import Run
from jaxopt_notes.training.scores import Score, evaluate
from jaxopt_notes.training.selection.bounds import (
    hoeffding_bound,
    hoeffding_epsilon,
    samples_needed,
)
from jaxopt_notes.training.selection.cross_validation import CrossValidation, cross_validate
from jaxopt_notes.training.selection.splits import split
from jaxopt_notes.training.selection.sweeps import Sweep, sweep

__all__ = [
    "CrossValidation",
    "Diagnosis",
    "History",
    "Reason",
    "Run",
    "Score",
    "Stateful",
    "Sweep",
    "Verdict",
    "cross_validate",
    "diagnose",
    "evaluate",
    "fit",
    "hoeffding_bound",
    "hoeffding_epsilon",
    "load",
    "samples_needed",
    "split",
    "sweep",
]
