"""Composable optimizers, compiled training and Hessian analysis for JAX."""

import importlib
from types import ModuleType

from jaxopt_notes import curvature, losses, optimizers, regularizers, solvers, training, transforms
from jaxopt_notes._core.results import Status
from jaxopt_notes.curvature import *
from jaxopt_notes.optimizers import *
from jaxopt_notes.solvers import *
from jaxopt_notes.training import *
from jaxopt_notes.transforms import *

__all__ = ["Status", "losses", "regularizers"]
__all__ += curvature.__all__ + optimizers.__all__ + solvers.__all__
__all__ += training.__all__ + transforms.__all__


def __getattr__(name: str) -> ModuleType:
    if name == "plots":  # on first use, since matplotlib is optional and slow to import
        return importlib.import_module(f"{__name__}.plots")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
