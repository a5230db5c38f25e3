"""Gradient transformations: the algebra, and the pieces that optimizers are made of."""

from jaxopt_notes.transforms.adaptive import belief, nesterov, rectification, rms_scale, variance
from jaxopt_notes.transforms.algebra import (
    chain,
    modulated,
    parallel,
    pointwise,
    ratio,
    recurrence,
    timed,
)
from jaxopt_notes.transforms.averaging import averaging
from jaxopt_notes.transforms.compression import compressed
from jaxopt_notes.transforms.eigenbasis import in_eigenbasis
from jaxopt_notes.transforms.evaluation import evaluation_params
from jaxopt_notes.transforms.moments import (
    additive_mean_square,
    bias_correction,
    decaying_max,
    heavy_ball,
    mean_square,
    momentum,
    restore_units,
    running_max,
    sign_momentum,
    sum_of_squares,
)
from jaxopt_notes.transforms.orthogonal import orthogonalize, scale_by_shape
from jaxopt_notes.transforms.packing import packed
from jaxopt_notes.transforms.partitioning import frozen, partition
from jaxopt_notes.transforms.probing import hutchinson, running_curvature, variance_reduction
from jaxopt_notes.transforms.proximal import proximal
from jaxopt_notes.transforms.rules import apply_updates
from jaxopt_notes.transforms.scaling import (
    add_noise,
    at_least,
    clip,
    clip_by_global_norm,
    identity,
    learning_rate,
    root,
    scale,
    weight_decay,
)
from jaxopt_notes.transforms.switching import current_learning_rate, switch, switch_when_settled
from jaxopt_notes.transforms.value import Transformation, piece

__all__ = [
    "Transformation",
    "add_noise",
    "additive_mean_square",
    "apply_updates",
    "at_least",
    "averaging",
    "belief",
    "bias_correction",
    "chain",
    "clip",
    "clip_by_global_norm",
    "compressed",
    "current_learning_rate",
    "decaying_max",
    "evaluation_params",
    "frozen",
    "heavy_ball",
    "hutchinson",
    "identity",
    "in_eigenbasis",
    "learning_rate",
    "mean_square",
    "modulated",
    "momentum",
    "nesterov",
    "orthogonalize",
    "packed",
    "parallel",
    "partition",
    "piece",
    "pointwise",
    "proximal",
    "ratio",
    "rectification",
    "recurrence",
    "restore_units",
    "rms_scale",
    "root",
    "running_curvature",
    "running_max",
    "scale",
    "scale_by_shape",
    "sign_momentum",
    "sum_of_squares",
    "switch",
    "switch_when_settled",
    "timed",
    "variance",
    "variance_reduction",
    "weight_decay",
]
