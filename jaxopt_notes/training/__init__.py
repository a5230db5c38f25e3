"""Training: whole epochs in one compiled loop."""

from jaxopt_notes.training.fitting import History, Run, fit

__all__ = ["History", "Run", "fit"]
