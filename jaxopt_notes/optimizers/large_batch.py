"""Optimizers that size each layer's step as a whole. Arguments and defaults are optax's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes import transforms as t
from jaxopt_notes._core.trees import abs_square, nonzero, root_mean_square
from jaxopt_notes.optimizers._shared import decay_weights, is_off, mean, rms, series, velocity
from jaxopt_notes.transforms.rules import LAYERWISE, Role, Rule
from jaxopt_notes.transforms.scaling import root_of
from jaxopt_notes.transforms.settings import (
    Count,
    Decay,
    DType,
    Flag,
    Forgetting,
    LimitOrNone,
    Mask,
    NonNegative,
    Real,
    checked,
)
from jaxopt_notes.transforms.value import Link, Transformation, piece, rule_of


@checked
def lamb(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    mask: Mask = None,
) -> Transformation:
    """LAMB: AdamW's direction, with each leaf scaled to the norm of its weights (You et al., 2019).

    https://arxiv.org/abs/1904.00962

    >>> optimizer = jn.lamb(0.1)
    >>> print(f"{optimizer.update(3.0, optimizer.init(5.0), 5.0)[0]:.4g}")
    -0.5
    """
    return series(
        adam=t.ratio(mean(b1), rms(b2, eps, eps_root)),
        weight_decay=decay_weights(weight_decay, mask),
        trust_ratio=t.trust_ratio(),
        learning_rate=t.learning_rate(learning_rate),
    )


@checked
def lars(
    learning_rate: NonNegative,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask = True,
    trust_coefficient: NonNegative = 0.001,
    eps: NonNegative = 0.0,
    trust_ratio_mask: Mask = True,
    momentum: Decay = 0.9,
    nesterov: bool = False,
) -> Transformation:
    """LARS: momentum SGD, with each leaf scaled to a share of its weights' norm (You et al., 2017).

    Args:
        trust_ratio_mask: The leaves that are scaled, given as for the decay.

    https://arxiv.org/abs/1708.03888

    >>> optimizer = jn.lars(10.0)
    >>> print(f"{optimizer.update(3.0, optimizer.init(5.0), 5.0)[0]:.4g}")
    -0.05
    """
    return series(
        weight_decay=decay_weights(weight_decay, weight_decay_mask),
        trust_ratio=t.masked(t.trust_ratio(trust_coefficient, eps), trust_ratio_mask),
        learning_rate=t.learning_rate(learning_rate),
        heavy_ball=velocity(momentum, nesterov),
    )


@piece(LAYERWISE)
def layer_norms(decay: Decay, eps: NonNegative, eps_root: NonNegative) -> Link:
    """The root of a moving average of each leaf's ‖g‖², which starts at the first.

    A norm that overflows makes the output infinite for that step alone.
    """

    def square(g: jax.Array, _: Any) -> jax.Array:
        return jnp.minimum(abs_square(g).sum(), jnp.finfo(g.dtype).max / 2)

    def spread(norm: jax.Array, g: jax.Array) -> jax.Array:
        return jnp.broadcast_to(jnp.where(jnp.isinf(abs_square(g).sum()), jnp.inf, norm), g.shape)

    average = t.timed(lambda step: t.momentum(Forgetting(jnp.where(step == 0, 1, decay.rest))))
    return t.in_space(t.chain(average, t.root(eps, eps_root)), square, spread)


@checked
def novograd(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.25,
    eps: NonNegative = 1e-6,
    eps_root: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
) -> Transformation:
    """NovoGrad: momentum of the gradient over its layer's mean norm (Ginsburg et al., 2019).

    https://arxiv.org/abs/1905.11286

    >>> optimizer = jn.novograd(0.1)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.1
    """
    return series(
        novograd=t.ratio(t.identity(), layer_norms(b2, eps, eps_root)),
        weight_decay=decay_weights(weight_decay),
        heavy_ball=t.heavy_ball(b1),
        learning_rate=t.learning_rate(learning_rate),
    )


def _factored_axes(x: jax.Array, shortest: int | None) -> tuple[int, ...]:
    """The two longest, unless one is too short."""
    axes = tuple(np.argsort(x.shape)[-2:].tolist())
    return axes if shortest and len(axes) == 2 and x.shape[axes[0]] >= shortest else ()


@piece(LAYERWISE)
def factored_rms(power: NonNegative, offset: Real, eps: NonNegative, shortest: int | None) -> Rule:
    """The root mean square, from means along rows and columns, with a decay of 1 − t^−power."""

    def factors(g: jax.Array, _: Any) -> tuple[jax.Array, ...]:
        squares, axes = abs_square(g) + eps, _factored_axes(g, shortest)
        return tuple(squares.mean(axis, keepdims=True) for axis in axes) or (squares,)

    def product(means: tuple[jax.Array, ...], g: jax.Array) -> jax.Array:
        if axes := _factored_axes(g, shortest):
            means = means[0], means[1] / nonzero(means[1].mean(axes[0], keepdims=True))
        return jnp.broadcast_to(
            functools.reduce(jnp.multiply, (root_of(x, 0.0) for x in means)), g.shape
        )

    average = t.timed(
        lambda step: t.momentum(Forgetting((step.astype(float) + 1 - offset) ** -power))
    )
    return rule_of(t.in_space(average, factors, product))._replace(role=Role.SQUARING)


def _times_rms(x: jax.Array, param: jax.Array) -> jax.Array:
    return x * jnp.maximum(root_mean_square(param), 1e-3)


@checked
def adafactor(
    learning_rate: NonNegative = None,
    min_dim_size_to_factor: Count = 128,
    decay_rate: NonNegative = 0.8,
    decay_offset: Real = 0,
    multiply_by_parameter_scale: Flag = True,
    clipping_threshold: LimitOrNone = 1.0,
    momentum: Decay = None,
    dtype_momentum: DType = jnp.float32,
    weight_decay_rate: NonNegative = None,
    eps: NonNegative = 1e-30,
    factored: Flag = True,
    weight_decay_mask: Mask = None,
) -> Transformation:
    """Adafactor: RMSprop that keeps a row and a column for each matrix (Shazeer and Stern, 2018).

    As in optax, the weight decay is not multiplied by the rate, and no rate means 1.

    Args:
        min_dim_size_to_factor: A leaf is factored if two of its axes are at least this long.
        decay_rate, decay_offset: The mean square decays by 1 − (t − offset)^−rate at step t.
        multiply_by_parameter_scale: Whether steps are in proportion to each leaf's root mean
            square.
        clipping_threshold: The largest root mean square of a leaf's direction, or ``None``.
        dtype_momentum: The type in which the momentum is stored.
        weight_decay_rate: The share by which the weights shrink at each step.
        factored: Whether to factor any leaf.

    https://arxiv.org/abs/1804.04235

    >>> optimizer = jn.adafactor(0.1)
    >>> print(f"{optimizer.update(3.0, optimizer.init(5.0), 5.0)[0]:.4g}")
    -0.5
    """
    spread = factored_rms(
        decay_rate, decay_offset, eps, min_dim_size_to_factor if factored else None
    )
    relative = t.parallel(_times_rms, t.identity(), t.parameters())
    decay = decay_weights(weight_decay_rate, weight_decay_mask)
    return series(
        adafactor=t.ratio(t.identity(), spread),
        clip=None if clipping_threshold is None else t.clip_by_block_rms(clipping_threshold),
        learning_rate=t.learning_rate(1.0 if learning_rate is None else learning_rate),
        relative=relative if multiply_by_parameter_scale else None,
        mean=None if is_off(momentum) else t.momentum(momentum, dtype_momentum),
        shrink=decay and t.chain(t.scale(-1.0), decay, t.scale(-1.0)),
    )
