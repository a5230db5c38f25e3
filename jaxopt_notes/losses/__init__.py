"""Losses. Each takes predictions first, is compiled, and computes in float32 or wider.

``weights`` match the leading axes of the losses: one for each example, or one for each element.
``reduction`` is "mean" (Σ weight·loss / Σ weight, or 0 if all weights are 0), "sum" or "none".
A wrong shape is an error. So is a label outside its range, or if it is traced, the value and
the gradient are NaN.
"""

from jaxopt_notes.losses._reduce import weighted_mean
from jaxopt_notes.losses.embedding import cosine_embedding, l1_hinge_embedding
from jaxopt_notes.losses.likelihood import (
    binary_cross_entropy,
    cross_entropy,
    kl,
    nll,
    sigmoid_cross_entropy,
    soft_cross_entropy,
)
from jaxopt_notes.losses.margin import exponential, hinge, multiclass_hinge, soft_margin, zero_one
from jaxopt_notes.losses.regression import huber, mae, mbe, mse, pseudo_huber, smooth_l1
from jaxopt_notes.losses.sampled import nce, negative_sampling

__all__ = [
    "binary_cross_entropy",
    "cosine_embedding",
    "cross_entropy",
    "exponential",
    "hinge",
    "huber",
    "kl",
    "l1_hinge_embedding",
    "mae",
    "mbe",
    "mse",
    "multiclass_hinge",
    "nce",
    "negative_sampling",
    "nll",
    "pseudo_huber",
    "sigmoid_cross_entropy",
    "smooth_l1",
    "soft_cross_entropy",
    "soft_margin",
    "weighted_mean",
    "zero_one",
]
