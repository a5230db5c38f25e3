"""Composite pieces that adaptive optimizers share."""

import dataclasses
import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks
from jaxopt_notes._core.trees import Tree, abs_square, each, in_precision_of
from jaxopt_notes.transforms.algebra import chain, modulated, parallel, pointwise, ratio, timed
from jaxopt_notes.transforms.moments import bias_correction, mean_square, momentum
from jaxopt_notes.transforms.rules import (
    ELEMENTWISE,
    MOMENT,
    Probe,
    Rule,
    Traits,
    squarable,
    when_probed,
)
from jaxopt_notes.transforms.scaling import identity, root, times
from jaxopt_notes.transforms.settings import Decay, DType, Flag, Forgetting, NonNegative
from jaxopt_notes.transforms.value import Link, piece, rule_of

Threshold = Annotated[Any, checks.Range(4, math.inf)]


@piece
def rms_scale(decay: Decay, eps: NonNegative = 1e-8, eps_root: NonNegative = 0.0) -> Link:
    """Divide the input by its own root mean square: g / (√(v + eps_root) + eps).

    >>> normalize = jn.rms_scale(0.75)
    >>> print(normalize.update(3.0, normalize.init(0.0))[0])
    2.0
    """
    return ratio(identity(), chain(mean_square(decay), root(eps, eps_root)))


@piece(Traits(compressible=False, keeps_sign=True))
def variance(square: Link, mean: Link) -> Link:
    """E|g|² − |E g|² from two estimates of the moments; rounding cannot make it negative.

    Args:
        square: The link that estimates E|g|².
        mean: The one that estimates E g.

    >>> spread = jn.variance(jn.mean_square(0.5), jn.momentum(0.5))
    >>> print(f"{spread.update(4.0, spread.init(0.0))[0]:.4g}")
    4
    """
    return parallel(lambda v, m: jnp.maximum(v - abs_square(m), 0), square=square, mean=mean)


@dataclasses.dataclass(frozen=True)
class _Averaged:
    """One leaf's gradient and its moving average, travelling down a chain as a single leaf."""

    gradient: jax.Array
    mean: jax.Array


def _with_mean(decay: Forgetting, dtype: Any = None) -> Link:
    return parallel(_Averaged, gradient=identity(), mean=momentum(decay, dtype))


def _look_ahead(now: Forgetting, following: Forgetting) -> Link:
    """The next step's corrected mean, guessing that the gradient repeats."""

    def step(weight: jax.Array) -> tuple[jax.Array, Any]:
        weight = now.average(weight, 1)
        of_mean = times(following.keep / following.average(weight, 1))
        of_gradient = times(now.rest / weight)
        return weight, lambda x: of_mean(x.mean) + of_gradient(x.gradient)

    def in_the_long_run(updates: Tree, weight: jax.Array, _: Probe) -> tuple[Tree, jax.Array]:
        return each(step(jnp.ones_like(weight))[1], updates), weight

    return when_probed(rule_of(modulated(step)), in_the_long_run)


@piece(MOMENT)
def nesterov(decay: Decay, warmup: NonNegative = None, dtype: DType = None) -> Link:
    """Nadam's bias-corrected look-ahead β·m / (1 − βᵗ⁺¹) + (1 − β)·g / (1 − βᵗ) (Dozat, 2016).

    With ``warmup`` ψ, the look-ahead uses μₜ = β·(1 − ½·0.96^(ψt)) for β, as torch does. For
    Nesterov's momentum in plain SGD, see ``heavy_ball``.

    https://openreview.net/pdf?id=OM0jvwB8jIp57ZJjtNEZ

    >>> ahead = jn.nesterov(0.5)
    >>> print(f"{ahead.update(3.0, ahead.init(0.0))[0]:.4g}")
    4
    """

    def warm(t: jax.Array) -> Forgetting:
        return Forgetting(decay.rest + decay.keep / 2 * 0.96 ** (warmup * t))

    def warmed(t: jax.Array) -> Link:
        return _look_ahead(warm(t.astype(float) + 1), warm(t.astype(float) + 2))

    ahead = _look_ahead(decay, decay) if warmup is None else timed(warmed)
    return chain(momentum=_with_mean(decay, dtype), look_ahead=ahead)


@piece(Traits(keeps_sign=True))
def belief(decay: Decay, spread: Link, nesterov: Flag = False) -> Rule:
    """The corrected mean m̂, divided by ``spread`` applied to the surprise g − m.

    Both use one moving average m (Zhuang et al., 2020).

    https://arxiv.org/abs/2010.07468

    >>> trust = jn.belief(0.5, jn.pointwise(jnp.abs))
    >>> print(f"{trust.update(4.0, trust.init(0.0))[0]:.4g}")
    2
    """
    corrected = chain(pointwise(lambda x: x.mean), bias_correction(decay))
    surprise = pointwise(lambda x: x.gradient - x.mean)
    whole = chain(
        momentum=_with_mean(decay),
        ratio=ratio(
            _look_ahead(decay, decay) if nesterov else corrected,
            chain(surprise=surprise, spread=spread),
        ),
    )
    rule = rule_of(whole)
    return rule._replace(
        update=lambda g, *rest, **extra: rule.update(squarable(g, [rule]), *rest, **extra),
        obstacle=rule_of(spread).obstacle,
    )


@piece(ELEMENTWISE)
def rectification(decay: Decay, threshold: Threshold = 5.0) -> Link:
    """RAdam's correction of a root mean square that has seen few gradients (Liu et al., 2020).

    The output is 1 while the average's effective length ρ is below ``threshold``, and then x / r
    with r² = h(ρ) / h(ρ∞), h(ρ) = (ρ − 4)(ρ − 2) / ρ.

    https://arxiv.org/abs/1908.03265

    >>> rectify = jn.rectification(0.999)
    >>> print(f"{rectify.update(7.0, rectify.init(0.0))[0]:.4g}")
    1
    """

    def h(length: Any) -> Any:
        return (length - 4) * (length - 2) / length

    def step(memory: dict[str, jax.Array]) -> tuple[dict[str, jax.Array], Any]:
        # ρ is 1 + twice the mean age of the averaged terms. The paper's closed form,
        # ρ∞ − 2tβᵗ / (1 − βᵗ), loses most of its digits in float32.
        age = decay.keep * (memory["age"] + memory["weight"])
        weight = decay.average(memory["weight"], 1)
        length = 1 + 2 * age / weight
        early = length < threshold
        squared = h(2 / decay.rest - 1) / h(jnp.where(early, 5, length))
        gain = times(jnp.where(early, 0, jnp.sqrt(jnp.where(early, 1, squared))))
        return {"age": age, "weight": weight}, lambda x: gain(x) + in_precision_of(early, x)

    return modulated(step, {"age": 0.0, "weight": 0.0})
