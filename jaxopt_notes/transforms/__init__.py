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
from jaxopt_notes.transforms.averaging import (
    averaging,
    evaluated_at,
    excursion,
    slow_weights,
    weight_average,
)
from jaxopt_notes.transforms.compression import compressed
from jaxopt_notes.transforms.eigenbasis import in_eigenbasis, in_kl_basis
from jaxopt_notes.transforms.evaluation import evaluation_params
from jaxopt_notes.transforms.layerwise import (
    adaptive_grad_clip,
    clip_by_block_rms,
    scale_by_weights,
    trust_ratio,
)
from jaxopt_notes.transforms.matrices import on_matrices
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
from jaxopt_notes.transforms.noise import add_noise, randomized
from jaxopt_notes.transforms.orthogonal import orthogonalize, scale_by_shape
from jaxopt_notes.transforms.pacing import every, restarted
from jaxopt_notes.transforms.packing import packed
from jaxopt_notes.transforms.partitioning import frozen, partition
from jaxopt_notes.transforms.probing import (
    gradient_at,
    hutchinson,
    running_curvature,
    variance_reduction,
)
from jaxopt_notes.transforms.proximal import proximal
from jaxopt_notes.transforms.rules import Traits, apply_updates
from jaxopt_notes.transforms.scaling import (
    at_least,
    clip,
    clip_by_global_norm,
    identity,
    learning_rate,
    normalize,
    root,
    scale,
    weight_decay,
)
from jaxopt_notes.transforms.spaces import in_space
from jaxopt_notes.transforms.switching import current_learning_rate, switch, switch_when_settled
from jaxopt_notes.transforms.value import Transformation, piece
from jaxopt_notes.transforms.wiring import feedback, let, masked, parameters, recall

__all__ = [
    "Traits",
    "Transformation",
    "adaptive_grad_clip",
    "add_noise",
    "additive_mean_square",
    "apply_updates",
    "at_least",
    "averaging",
    "belief",
    "bias_correction",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "compressed",
    "current_learning_rate",
    "decaying_max",
    "evaluated_at",
    "evaluation_params",
    "every",
    "excursion",
    "feedback",
    "frozen",
    "gradient_at",
    "heavy_ball",
    "hutchinson",
    "identity",
    "in_eigenbasis",
    "in_kl_basis",
    "in_space",
    "learning_rate",
    "let",
    "masked",
    "mean_square",
    "modulated",
    "momentum",
    "nesterov",
    "normalize",
    "on_matrices",
    "orthogonalize",
    "packed",
    "parallel",
    "parameters",
    "partition",
    "piece",
    "pointwise",
    "proximal",
    "randomized",
    "ratio",
    "recall",
    "rectification",
    "recurrence",
    "restarted",
    "restore_units",
    "rms_scale",
    "root",
    "running_curvature",
    "running_max",
    "scale",
    "scale_by_shape",
    "scale_by_weights",
    "sign_momentum",
    "slow_weights",
    "sum_of_squares",
    "switch",
    "switch_when_settled",
    "timed",
    "trust_ratio",
    "variance",
    "variance_reduction",
    "weight_average",
    "weight_decay",
]
