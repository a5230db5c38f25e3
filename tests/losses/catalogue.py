"""Every loss with valid inputs, for the tests that run over all of them."""

import functools

import numpy as np
from scipy.special import expit, log_softmax, softmax

import jaxopt_notes as jn

rng = np.random.default_rng(0)
ROWS, CLASSES = 6, 4
A, B = 2 * rng.standard_normal((2, ROWS, CLASSES))
SIGNS = np.array([1, -1, -1, 1, -1, 1])
IDS = np.array([0, 3, 1, 1, 2, 3])
SAMPLING = {"table": rng.standard_normal((9, CLASSES)), "num_sampled": 5, "key": 0}
REGRESSION = ["mse", "mae", "mbe", "huber", "smooth_l1", "pseudo_huber"]
MARGIN = ["zero_one", "hinge", "soft_margin", "exponential"]

# The first input is differentiated; the last is the target.
INPUTS = {
    **dict.fromkeys(REGRESSION, (A[:, 0], B[:, 0])),
    **dict.fromkeys(MARGIN, (A[:, 0], SIGNS)),
    **dict.fromkeys(["multiclass_hinge", "cross_entropy", "nce", "negative_sampling"], (A, IDS)),
    **dict.fromkeys(["l1_hinge_embedding", "cosine_embedding"], (A / 20, B / 20, SIGNS)),
    "binary_cross_entropy": (expit(A[:, 0]), expit(B[:, 0])),
    "sigmoid_cross_entropy": (A[:, 0], expit(B[:, 0])),
    "nll": (log_softmax(A, -1), IDS),
    "soft_cross_entropy": (A, softmax(B, -1)),
    "kl": (softmax(A / 4, -1), softmax(B / 4, -1)),
}


def loss_named(name):
    loss = getattr(jn.losses, name)
    return functools.partial(loss, **SAMPLING) if name in ("nce", "negative_sampling") else loss
