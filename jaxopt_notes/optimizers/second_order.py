"""An optimizer that measures the curvature of the loss."""

from jaxopt_notes import transforms as t
from jaxopt_notes.optimizers._shared import decay_weights, mean, series
from jaxopt_notes.transforms.scaling import report_within
from jaxopt_notes.transforms.settings import (
    Decay,
    DType,
    LimitOrNone,
    Mask,
    NonNegative,
    Period,
    checked,
)
from jaxopt_notes.transforms.value import Link, Transformation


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
    update_interval: Period = 10,
    hessian_diagonal_fn: Link | None = None,
    mu_dtype: DType = None,
    verbose: bool = False,
    print_win_rate_every_n_steps: int = 0,
) -> Transformation:
    """Sophia: step = −rate·(clip(m̂ / max(γ·h, ε)) + λ·parameter) (Liu et al., 2023).

    h is the Hessian's diagonal from ``running_curvature``, for which ``update`` needs the batch's
    loss as ``value_fn``; ``fit`` supplies it. ``verbose`` prints the share of numbers that are not
    clipped, which γ should bring to between 0.1 and 0.5. The arguments are optax's.

    Args:
        gamma: γ.
        clip_threshold: The limit of each quotient, or ``None``.
        update_interval: Steps from one estimate of h to the next.
        hessian_diagonal_fn: The estimator; by default ``hutchinson()``.
        print_win_rate_every_n_steps: How often ``verbose`` prints.

    https://arxiv.org/abs/2305.14342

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
