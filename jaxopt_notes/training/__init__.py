"""Training: whole epochs in one compiled loop, model selection, and why a loss is too high."""

from jaxopt_notes._models import Stateful
from jaxopt_notes.training.bounds import hoeffding_bound, hoeffding_epsilon, samples_needed
from jaxopt_notes.training.cross_validation import CrossValidation, cross_validate
from jaxopt_notes.training.diagnosis import diagnose
from jaxopt_notes.training.fitting import fit
from jaxopt_notes.training.run import History, Run
from jaxopt_notes.training.scores import Score, evaluate
from jaxopt_notes.training.splits import split
from jaxopt_notes.training.sweeps import Sweep, sweep
from jaxopt_notes.training.verdicts import Diagnosis, Reason, Verdict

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
    "samples_needed",
    "split",
    "sweep",
]
