"""Optimizers with the arguments, the defaults and the numbers of ``torch.optim``.

Complex gradients are the exception: these scale by the modulus, as optax does, while torch treats
the real and imaginary parts as separate parameters.

>>> optimizer = jn.like_torch.adam(lr=0.5, betas=(0.9, 0.99), amsgrad=True)
>>> print(optimizer.update(3.0, optimizer.init(0.0))[0].round(5))
-0.5
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxopt_notes import transforms as t
from jaxopt_notes.optimizers import _shared
from jaxopt_notes.optimizers._shared import is_off, mean, rms, series, velocity
from jaxopt_notes.transforms.settings import Decay, Decays, Fraction, NonNegative, checked
from jaxopt_notes.transforms.value import Link, Transformation

__all__ = ["adadelta", "adagrad", "adam", "adamax", "adamw", "nadam", "radam", "rmsprop", "sgd"]


def _optimizer(
    lr: Any, weight_decay: Any, maximize: bool, decoupled: bool = False, **direction: Link | None
) -> Transformation:
    decay = _shared.decay_weights(weight_decay)
    return series(
        maximize=t.scale(-1.0) if maximize else None,
        l2_penalty=None if decoupled else decay,
        **direction,
        weight_decay=decay if decoupled else None,
        learning_rate=t.learning_rate(lr),
    )


def _after_first_step(value: Any, step: jax.Array) -> jax.Array:
    return jnp.where(step > 0, value, 0.0)


def _inverse_time(decay: Any, step: jax.Array) -> jax.Array:
    return 1 / (1 + step.astype(float) * decay)


@checked
def sgd(
    lr: NonNegative = 1e-3,
    momentum: Decay = 0.0,
    dampening: Fraction = 0.0,
    weight_decay: NonNegative = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Transformation:
    """``torch.optim.SGD``: v ← β·v + (1 − dampening)·g, where the first v is g itself.

    >>> optimizer = jn.like_torch.sgd(0.1, momentum=0.5, dampening=0.5)
    >>> _, state = optimizer.update(2.0, optimizer.init(0.0))
    >>> print(f"{optimizer.update(2.0, state)[0]:.4g}")
    -0.2
    """
    if not is_off(dampening):
        if nesterov:
            raise ValueError("nesterov=True needs dampening=0")
        dampening = Partial(_after_first_step, dampening)
    heavy_ball = velocity(momentum, nesterov, dampening=dampening)
    return _optimizer(lr, weight_decay, maximize, heavy_ball=heavy_ball)


@checked
def adagrad(
    lr: NonNegative = 1e-2,
    lr_decay: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    initial_accumulator_value: NonNegative = 0.0,
    eps: NonNegative = 1e-10,
    *,
    maximize: bool = False,
) -> Transformation:
    """``torch.optim.Adagrad``: step = −lr·g / (√s + ε), where the sum s of squares starts at 0.

    >>> optimizer = jn.like_torch.adagrad(0.1)
    >>> _, state = optimizer.update(3.0, optimizer.init(0.0))
    >>> print(f"{optimizer.update(4.0, state)[0]:.4g}")
    -0.08
    """
    direction = t.ratio(
        t.identity(), t.chain(t.sum_of_squares(initial_accumulator_value), t.root(eps))
    )
    fading = None if is_off(lr_decay) else t.scale(Partial(_inverse_time, lr_decay))
    return _optimizer(lr, weight_decay, maximize, adagrad=direction, lr_decay=fading)


@checked
def adadelta(
    lr: NonNegative = 1.0,
    rho: Decay = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    *,
    maximize: bool = False,
) -> Transformation:
    """``torch.optim.Adadelta``: step = −lr·g·√(u + ε) / √(v + ε), as in ``restore_units``.

    >>> optimizer = jn.like_torch.adadelta(rho=0.0)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.001
    """
    return _optimizer(lr, weight_decay, maximize, adadelta=_shared.adadelta_direction(rho, eps))


@checked
def rmsprop(
    lr: NonNegative = 1e-2,
    alpha: Decay = 0.99,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    momentum: Decay = 0.0,
    centered: bool = False,
    *,
    maximize: bool = False,
) -> Transformation:
    """``torch.optim.RMSprop``: step = −lr·g / (√v + ε); momentum comes before the rate.

    >>> optimizer = jn.like_torch.rmsprop(0.1, alpha=0.75)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.2
    """
    spread = t.mean_square(alpha)
    if centered:
        spread = t.variance(spread, t.momentum(alpha))
    direction = t.ratio(t.identity(), t.chain(spread, t.root(eps)))
    return _optimizer(lr, weight_decay, maximize, rmsprop=direction, heavy_ball=velocity(momentum))


@checked
def adam(
    lr: NonNegative = 1e-3,
    betas: Decays = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> Transformation:
    """``torch.optim.Adam``: step = −lr·m̂ / (√v̂ + ε). Its AMSGrad takes the largest v, not v̂.

    >>> optimizer = jn.like_torch.adam(0.1, maximize=True)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    0.1
    """
    b1, b2 = betas
    largest = [t.running_max()] if amsgrad else []
    spread = t.chain(t.mean_square(b2), *largest, t.bias_correction(b2), t.root(eps))
    direction = t.ratio(mean(b1), spread)
    return _optimizer(lr, weight_decay, maximize, decoupled_weight_decay, adam=direction)


def adamw(
    lr: NonNegative = 1e-3,
    betas: Decays = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
) -> Transformation:
    """``torch.optim.AdamW``: Adam's step − lr·λ·parameter, with 100 times optax's default λ.

    >>> optimizer = jn.like_torch.adamw(0.1)
    >>> print(f"{optimizer.update(3.0, optimizer.init(2.0), 2.0)[0]:.4g}")
    -0.102
    """
    return adam(
        lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True
    )


@checked
def adamax(
    lr: NonNegative = 2e-3,
    betas: Decays = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    *,
    maximize: bool = False,
) -> Transformation:
    """``torch.optim.Adamax``: step = −lr·m̂ / u, with u ← max(β₂·u, |g| + ε).

    >>> optimizer = jn.like_torch.adamax(0.1)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.1
    """
    b1, b2 = betas
    return _optimizer(lr, weight_decay, maximize, adamax=_shared.adamax_direction(b1, b2, eps))


@checked
def nadam(
    lr: NonNegative = 2e-3,
    betas: Decays = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    momentum_decay: NonNegative = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
) -> Transformation:
    """``torch.optim.NAdam``: the look-ahead's decay warms up from β₁ / 2.

    >>> optimizer = jn.like_torch.nadam(0.1)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.1056
    """
    b1, b2 = betas
    direction = t.ratio(t.nesterov(b1, warmup=momentum_decay), rms(b2, eps))
    return _optimizer(lr, weight_decay, maximize, decoupled_weight_decay, nadam=direction)


@checked
def radam(
    lr: NonNegative = 1e-3,
    betas: Decays = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
) -> Transformation:
    """``torch.optim.RAdam``: ε is added before the bias correction.

    >>> optimizer = jn.like_torch.radam(0.1)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.3
    """
    b1, b2 = betas
    spread = t.chain(
        t.mean_square(b2), t.root(eps), t.bias_correction(b2, after_root=True), t.rectification(b2)
    )
    direction = t.ratio(mean(b1), spread)
    return _optimizer(lr, weight_decay, maximize, decoupled_weight_decay, radam=direction)
