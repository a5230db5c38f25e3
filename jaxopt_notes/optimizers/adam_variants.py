"""Later relatives of Adam, which wire their moments differently. The arguments are optax's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes import transforms as t
from jaxopt_notes._core.trees import abs_square, in_precision_of, nonzero
from jaxopt_notes.optimizers._shared import decay_weights, mean, rms, series
from jaxopt_notes.transforms.rules import MOMENT, Role, Rule, Traits
from jaxopt_notes.transforms.scaling import root_of
from jaxopt_notes.transforms.settings import (
    Decay,
    Decays,
    DType,
    Flag,
    Forgetting,
    Mask,
    NonNegative,
    checked,
)
from jaxopt_notes.transforms.value import Link, Transformation, piece, rule_of


@piece(Traits(elementwise=True, keeps_sign=True))
def adan_direction(
    b1: Decay, b2: Decay, b3: Decay, eps: NonNegative, eps_root: NonNegative
) -> Link:
    """With d the change of the gradient: (ĝ + (1 − β₂)·d̂) / rms(g + (1 − β₂)·d)."""
    change = t.timed(
        lambda step: t.recurrence(lambda last, g: (g, jnp.where(step > 0, g - last, 0)))
    )
    ahead = t.chain(t.recall("change"), t.scale(b2.rest))
    numerator = t.parallel(jnp.add, gradient=mean(b1), change=t.chain(ahead, mean(b2)))
    denominator = t.chain(t.parallel(jnp.add, t.identity(), ahead), rms(b3, eps, eps_root))
    return t.let(t.ratio(numerator, denominator), change=change)


@checked
def adan(
    learning_rate: NonNegative,
    b1: Decay = 0.98,
    b2: Decay = 0.92,
    b3: Decay = 0.99,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    mask: Mask = None,
) -> Transformation:
    """Adan: Adam that also averages the change of the gradient, to look ahead (Xie et al., 2022).

    Args:
        b2: The decay of the average of the gradient's change.
        b3: That of the mean square.

    https://arxiv.org/abs/2208.06677

    >>> optimizer = jn.adan(0.1)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.1
    """
    return series(
        adan=adan_direction(b1, b2, b3, eps, eps_root),
        weight_decay=decay_weights(weight_decay, mask),
        learning_rate=t.learning_rate(learning_rate),
    )


@piece(MOMENT)
def fast_and_slow(b1: Decay, b3: Decay, alpha: NonNegative, dtype: DType = None) -> Link:
    """The corrected mean, plus α times a slower one that is not corrected."""
    slow = t.chain(t.momentum(b3, dtype), t.scale(alpha))
    return t.parallel(jnp.add, fast=mean(b1, dtype=dtype), slow=slow)


@checked
def ademamix(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    b3: Decay = 0.9999,
    alpha: NonNegative = 5.0,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType = None,
    weight_decay: NonNegative = 0.0,
    mask: Mask = None,
) -> Transformation:
    """AdEMAMix: Adam with α times a much slower mean added to m̂ (Pagliardini et al., 2024).

    Args:
        b3: The decay of the slow mean.
        alpha: α.

    https://arxiv.org/abs/2409.03137

    >>> optimizer = jn.ademamix(0.1, b3=0.8)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.2
    """
    return series(
        ademamix=t.ratio(fast_and_slow(b1, b3, alpha, mu_dtype), rms(b2, eps, eps_root)),
        weight_decay=decay_weights(weight_decay, mask),
        learning_rate=t.learning_rate(learning_rate),
    )


@piece(MOMENT)
def earlier_rms(decay: Decay, floor: NonNegative) -> Rule:
    """The root mean square before this step, and at least ``floor``."""

    def at(step: jax.Array) -> Link:
        average = Forgetting(jnp.where(step > 0, decay.rest, 1)).average
        return t.recurrence(
            lambda v, g: (
                average(v, abs_square(g)),
                jnp.maximum(root_of(v, 0.0), in_precision_of(floor, v)),
            ),
            lambda param: jnp.zeros_like(param.real),
        )

    return rule_of(t.timed(at))._replace(role=Role.SQUARING)


@piece(MOMENT)
def mean_after_first(decay: Decay, nesterov: Flag, dtype: DType = None) -> Link:
    """The moving average, without the first input."""
    return t.chain(
        t.scale(lambda step: decay.rest * (step > 0)), t.heavy_ball(decay, nesterov, dtype=dtype)
    )


def _fourth_root(step: jax.Array) -> jax.Array:
    return step**0.25


@checked
def adopt(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.9999,
    eps: NonNegative = 1e-6,
    mu_dtype: DType = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: Callable[[jax.Array], Any] | None = None,
) -> Transformation:
    """ADOPT: the mean of each gradient over the rms of those before it (Taniguchi et al., 2024).

    It converges for any β₂. The quotients are clipped at ``clip_value_fn(step)``, by default the
    fourth root of the step. The first step is 0.

    Args:
        use_clipping: Whether to clip the quotients.

    https://arxiv.org/abs/2411.02853

    >>> optimizer = jn.adopt(1.0)
    >>> _, state = optimizer.update(4.0, optimizer.init(0.0))
    >>> print(f"{optimizer.update(2.0, state)[0]:.4g}")
    -0.05
    """
    return series(
        normalized=t.ratio(t.identity(), earlier_rms(b2, eps)),
        clip=t.clip(clip_value_fn or _fourth_root) if use_clipping else None,
        mean=mean_after_first(b1, nesterov, mu_dtype),
        learning_rate=t.learning_rate(learning_rate),
    )


@piece(Traits(keeps_sign=True))
def prodigy_step(
    rate: NonNegative,
    b1: Decay,
    b2: Decay,
    eps: NonNegative,
    first: NonNegative,
    factor: NonNegative,
    safeguard: Flag,
    decay: Link,
    b3: Decay = None,
) -> Rule:
    """Adam's step times d, a lower bound on the distance to the solution that grows on the way."""
    b3 = Forgetting(b2.rest / (1 + b2.keep**0.5)) if b3 is None else b3
    drift = t.chain(t.parameters(), t.recurrence(lambda start, x: (start, start - x), lambda x: x))
    progress = t.parallel(lambda g, way: g.conj() * way, t.identity(), drift)

    def length(memory: dict[str, jax.Array]) -> jax.Array:
        return memory["d"] * rate * b2.average(memory["b2"], 1) ** 0.5 / b1.average(memory["b1"], 1)

    def terms(memory: dict[str, jax.Array]) -> dict[str, Link]:
        weight = memory["d"] / first * (memory["d"] if safeguard else length(memory))
        return {
            "progress": progress,
            "mass": t.chain(t.scale(weight), t.heavy_ball(b3), t.pointwise(abs)),
        }

    def step(
        memory: dict[str, jax.Array], progress: jax.Array, mass: jax.Array
    ) -> tuple[Any, Link]:
        gain = b3.keep * memory["gain"] + memory["d"] / first * length(memory) * progress
        d = jnp.maximum(memory["d"], factor * gain / nonzero(mass))
        adam = t.ratio(t.momentum(b1), t.chain(t.mean_square(b2), t.root(d * eps)))
        weights = {"b1": b1.average(memory["b1"], 1), "b2": b2.average(memory["b2"], 1)}
        link = t.chain(t.scale(memory["d"]), adam, decay, t.learning_rate(length(memory)))
        return {"d": d, "gain": gain, **weights}, link

    return rule_of(t.feedback(terms, step, {"d": first, "gain": 0.0, "b1": 0.0, "b2": 0.0}))


@checked
def prodigy(
    learning_rate: NonNegative = 1.0,
    betas: Decays = (0.9, 0.999),
    beta3: Decay = None,
    eps: NonNegative = 1e-8,
    estim_lr0: NonNegative = 1e-6,
    estim_lr_coef: NonNegative = 1.0,
    weight_decay: NonNegative = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: Mask = None,
) -> Transformation:
    """Prodigy: AdamW that estimates its own learning rate (Mishchenko and Defazio, 2023).

    Leave ``learning_rate`` at 1, or make it a schedule with that peak. ``current_learning_rate``
    gives the rate that was found.

    Args:
        beta3: The decay of the sums behind the estimate; by default √β₂.
        estim_lr0: The first estimate.
        estim_lr_coef: A factor for the estimate.
        safeguard_warmup: Whether to keep a warm-up from inflating it.

    https://arxiv.org/abs/2306.06101

    >>> print(jn.fit(lambda x: (x - 3) ** 2, 0.0, jn.prodigy(), steps=500).params.round(1))
    3.0
    """
    decay = decay_weights(weight_decay, weight_decay_mask) or t.identity()
    settings = eps, estim_lr0, estim_lr_coef, safeguard_warmup, decay, beta3
    return series(prodigy=prodigy_step(learning_rate, betas[0], betas[1], *settings))
