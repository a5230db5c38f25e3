"""Training: whole epochs in one compiled loop, model selection, and why a loss is too high."""

from jaxopt_notes._models import Stateful
from jaxopt_notes.training.fitting import fit
from jaxopt_notes.training.run import History, Run

__all__ = ["History", "Run", "Stateful", "fit"]
