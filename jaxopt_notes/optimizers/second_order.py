"""Optimizers that take fewer steps by using the shape of a layer, or the curvature of the loss."""

from jaxopt_notes import transforms as t
from jaxopt_notes.optimizers._shared import decay_weights, mean, rms, series
from jaxopt_notes.transforms.orthogonal import QUINTIC, Axes, Coefficients, Matrices, Norm
from jaxopt_notes.transforms.scaling import report_within
from jaxopt_notes.transforms.settings import (
    Count,
    Decay,
    DType,
    LimitOrNone,
    Mask,
    NonNegative,
    checked,
)
from jaxopt_notes.transforms.value import Link, Transformation


@checked
def soap(
    learning_rate: NonNegative = 3e-3,
    b1: Decay = 0.95,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
    mask: Mask = None,
    *,
    shampoo_beta: Decay = None,
    precondition_frequency: Count = 10,
    max_precond_dim: Count = 10_000,
    precondition_1d: bool = False,
) -> Transformation:
    """SOAP: AdamW in the eigenbases of G·Gᵀ and Gᵀ·G, for each matrix G (Vyas et al., 2024).

    The defaults are the authors'. Those two averages decay by ``shampoo_beta``, or else by β₂, and
    their bases are renewed every ``precondition_frequency`` steps. An axis of length n costs 2n²
    numbers of state, and n³ time for each renewal; one over ``max_precond_dim`` is not rotated.

    >>> optimizer, g = jn.soap(1.0, weight_decay=0.0), jnp.array([[2.0, 1.0], [0.0, 0.0]])
    >>> _, state = optimizer.update(g, optimizer.init(g))  # the first step only finds the bases
    >>> print(f"{optimizer.update(g.at[1, 1].set(1.0), state)[0][1, 1]:.2f}")
    -1.34
    """
    decay = b2 if shampoo_beta is None else shampoo_beta
    return series(
        soap=t.in_eigenbasis(
            mean(b1), rms(b2, eps), decay, precondition_frequency, max_precond_dim, precondition_1d
        ),
        weight_decay=decay_weights(weight_decay, mask),
        learning_rate=t.learning_rate(learning_rate),
    )


@checked
def muon(
    learning_rate: NonNegative,
    ns_coeffs: Coefficients = QUINTIC,
    ns_steps: Count = 5,
    beta: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: DType = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Norm = "frobenius",
    adam_b1: Decay = 0.9,
    adam_b2: Decay = 0.999,
    adam_eps_root: NonNegative = 0.0,
    adam_weight_decay: NonNegative = 0.0,
    adam_learning_rate: NonNegative = None,
    muon_weight_dimension_numbers: Axes = None,
    consistent_rms: NonNegative = None,
) -> Transformation:
    """Muon: step = −rate·UVᵀ, for the momentum UΣVᵀ of each matrix (Jordan et al., 2024).

    See ``orthogonalize`` and ``scale_by_shape``. Leaves that do not have two axes get AdamW, unless
    ``muon_weight_dimension_numbers`` says which are matrices. The arguments are optax's.

    >>> optimizer, g = jn.muon(1.0), jnp.diag(jnp.array([100.0, 1.0]))
    >>> print(optimizer.update(g, optimizer.init(g))[0].diagonal().round(1))
    [-0.7 -0.7]
    """
    axes, shared = muon_weight_dimension_numbers, adam_learning_rate is None
    matrices = series(
        momentum=mean(beta, nesterov, mu_dtype),
        orthogonalize=t.orthogonalize(ns_coeffs, ns_steps, eps, preconditioning, adaptive, axes),
        scale_by_shape=t.scale_by_shape(axes, consistent_rms),
        weight_decay=decay_weights(weight_decay, weight_decay_mask),
        learning_rate=None if shared else t.learning_rate(learning_rate),
    )
    others = series(
        adam=t.ratio(mean(adam_b1, nesterov, mu_dtype), rms(adam_b2, eps, adam_eps_root)),
        weight_decay=decay_weights(adam_weight_decay),
        learning_rate=None if shared else t.learning_rate(adam_learning_rate),
    )
    return series(
        partition=t.partition({"muon": matrices, "adam": others}, Matrices.of("axes", axes)),
        learning_rate=t.learning_rate(learning_rate) if shared else None,
    )


@checked
def sophia(
    learning_rate: NonNegative,
    b1: Decay = 0.965,
    b2: Decay = 0.99,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-4,
    weight_decay_mask: Mask = None,
    gamma: NonNegative = 0.01,
    clip_threshold: LimitOrNone = 1.0,
    update_interval: Count = 10,
    hessian_diagonal_fn: Link | None = None,
    mu_dtype: DType = None,
    verbose: bool = False,
    print_win_rate_every_n_steps: int = 0,
) -> Transformation:
    """Sophia: step = −rate·(clip(m̂ / max(γ·h, ε)) + λ·parameter) (Liu et al., 2023).

    h is the Hessian's diagonal from ``running_curvature``, for which ``update`` needs the batch's
    loss as ``value_fn``; ``fit`` supplies it. ``verbose`` prints the share of numbers that are not
    clipped, which γ should bring to between 0.1 and 0.5. The arguments are optax's.

    >>> optimizer = jn.sophia(optax.linear_schedule(0.1, 0.0, 300), b1=0.5)
    >>> print(jn.fit(lambda x: (x - 3) ** 2, 0.0, optimizer, epochs=300).params.round(2))
    3.0
    """
    h = t.running_curvature(b2, update_interval, hessian_diagonal_fn)
    clips, interval = clip_threshold is not None, print_win_rate_every_n_steps
    return series(
        sophia=t.ratio(mean(b1, dtype=mu_dtype), t.chain(h, t.scale(gamma), t.at_least(eps))),
        report=report_within(clip_threshold, interval) if clips and verbose and interval else None,
        clip=t.clip(clip_threshold) if clips else None,
        weight_decay=decay_weights(weight_decay, weight_decay_mask),
        learning_rate=t.learning_rate(learning_rate),
    )
