"""Pieces that remember past gradients: momentum, second moments and their bias."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core.trees import Tree, abs_square, each, plus, widen
from jaxopt_notes.transforms.algebra import modulated, recurrence
from jaxopt_notes.transforms.rules import (
    ELEMENTWISE,
    MOMENT,
    Probe,
    Role,
    Rule,
    when_probed,
)
from jaxopt_notes.transforms.scaling import at_least_tiny, root_of, times
from jaxopt_notes.transforms.settings import (
    Decay,
    DType,
    Flag,
    Fraction,
    NonNegative,
)
from jaxopt_notes.transforms.value import Link, piece, rule_of


def _tracking(step: Callable[[Any, Any], Any], initial: Any) -> Rule:
    """A recurrence whose output is its memory."""

    def held(updates: Tree, memory: Tree, probe: Probe) -> tuple[Tree, Tree] | None:
        return (each(lambda _, x: widen(x), updates, memory), memory) if probe.holds else None

    tracker = recurrence(lambda memory, x: (new := step(memory, x), new), initial)
    return when_probed(rule_of(tracker), held)


def _tracking_squares(step: Callable[[Any, Any], Any], initial: Any) -> Rule:
    rule = _tracking(step, _real(initial))
    return rule._replace(role=rule.role | Role.SQUARING)


def _zeros(dtype: Any) -> Callable[[jax.Array], jax.Array]:
    return lambda param: jnp.zeros_like(param, dtype)


def _real(value: Any) -> Callable[[jax.Array], jax.Array]:
    """The start of a memory of magnitudes, which is real even for complex parameters."""
    return lambda param: jnp.full_like(param.real, value)


@piece(MOMENT)
def momentum(decay: Decay, dtype: DType = None) -> Link:
    """The moving average m ← β·m + (1 − β)·g, stored in ``dtype`` if one is given.

    >>> mean = jn.momentum(0.75)
    >>> print(f"{mean.update(8.0, mean.init(0.0))[0]:.4g}")
    2
    """
    return _tracking(decay.average, _zeros(dtype))


@piece(MOMENT)
def heavy_ball(
    decay: Decay, nesterov: Flag = False, dampening: Fraction = 0.0, dtype: DType = None
) -> Link:
    """Polyak's momentum v ← β·v + (1 − dampening)·g.

    The output is v, or with ``nesterov`` the look-ahead g + β·v (Sutskever et al., 2013).

    Args:
        dampening: The share of each gradient that is left out.

    https://proceedings.mlr.press/v28/sutskever13.pdf

    >>> velocity = jn.heavy_ball(0.5)
    >>> _, state = velocity.update(4.0, velocity.init(0.0))
    >>> print(f"{velocity.update(4.0, state)[0]:.4g}")
    6
    """
    keep, damped = decay.keep, times(1 - dampening)

    def step(v: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
        v = keep * v + damped(g)
        return v, g + keep * v if nesterov else v

    return recurrence(step, _zeros(dtype))


@piece(MOMENT)
def mean_square(decay: Decay, initial: NonNegative = 0.0, floor: NonNegative = 0.0) -> Link:
    """The moving average v ← β·v + (1 − β)·|g|² + floor, starting from ``initial``.

    Args:
        floor: Added at every step, as AdaBelief does.

    >>> square = jn.mean_square(0.75)
    >>> print(f"{square.update(4.0, square.init(0.0))[0]:.4g}")
    4
    """

    def step(v: jax.Array, g: jax.Array) -> jax.Array:
        # With the floor added last, XLA computes v twice and keeps a copy of the old one.
        return decay.keep * v + plus(decay.rest * abs_square(g), floor)

    return _tracking_squares(step, initial)


@piece(MOMENT)
def additive_mean_square(decay: Decay, initial: NonNegative = 0.0) -> Link:
    """Yogi's second moment v ← v − (1 − β)·sign(v − |g|²)·|g|² (Zaheer et al., 2018).

    https://proceedings.neurips.cc/paper/2018/file/90365351ccc7437a1309dc64e4db32a3-Paper.pdf

    >>> square = jn.additive_mean_square(0.75, initial=10.0)
    >>> print(f"{square.update(2.0, square.init(0.0))[0]:.4g}")
    9
    """

    def step(v: jax.Array, g: jax.Array) -> jax.Array:
        square = abs_square(g)
        return v - decay.rest * jnp.sign(v - square) * square

    return _tracking_squares(step, initial)


@piece(MOMENT)
def sum_of_squares(initial: NonNegative = 0.0) -> Link:
    """The running sum s ← s + |g|².

    >>> total = jn.sum_of_squares(initial=1.0)
    >>> print(f"{total.update(3.0, total.init(0.0))[0]:.4g}")
    10
    """
    return _tracking_squares(lambda s, g: s + abs_square(g), initial)


@piece(MOMENT)
def running_max() -> Link:
    """The largest input so far, for inputs that are not negative, such as a second moment.

    >>> largest = jn.running_max()
    >>> _, state = largest.update(5.0, largest.init(0.0))
    >>> print(f"{largest.update(2.0, state)[0]:.4g}")
    5
    """
    return _tracking(lambda largest, x: jnp.maximum(largest, x.real), _real(0))


@piece(MOMENT)
def decaying_max(decay: Decay, eps: NonNegative = 0.0) -> Link:
    """AdaMax's infinity norm u ← max(β·u, |g| + ε).

    https://arxiv.org/abs/1412.6980

    >>> largest = jn.decaying_max(0.5)
    >>> _, state = largest.update(-8.0, largest.init(0.0))
    >>> print(f"{largest.update(1.0, state)[0]:.4g}")
    4
    """

    def step(u: jax.Array, g: jax.Array) -> jax.Array:
        return jnp.maximum(decay.keep * u, abs(g) + at_least_tiny(eps, u, power=0.5))

    return _tracking(step, _real(0))


@piece(ELEMENTWISE)
def bias_correction(decay: Decay, after_root: Flag = False) -> Link:
    """Divide by 1 − βᵗ, undoing the zero start of a moving average with the same decay.

    With ``after_root`` the input is the root of such an average, and the divisor is √(1 − βᵗ).
    1 − βᵗ is found as that average of the constant 1, so it stays right when β is scheduled.

    https://arxiv.org/abs/1412.6980

    >>> mean = jn.chain(jn.momentum(0.75), jn.bias_correction(0.75))
    >>> print(f"{mean.update(8.0, mean.init(0.0))[0]:.4g}")
    8
    """

    def undoing(weight: jax.Array) -> Callable[[jax.Array], jax.Array]:
        return times(1 / (jnp.sqrt(weight) if after_root else weight))

    def step(weight: jax.Array) -> tuple[jax.Array, Any]:
        return (new := decay.average(weight, 1)), undoing(new)

    def probed(updates: Tree, weight: jax.Array, probe: Probe) -> tuple[Tree, jax.Array]:
        """Outside a denominator it only fades, which has no say in the long run."""
        return each(undoing(weight), updates) if probe.holds else updates, weight

    return when_probed(rule_of(modulated(step)), probed)


@piece(MOMENT)
def restore_units(decay: Decay, eps: NonNegative) -> Link:
    """Adadelta's numerator: y = √(u + ε)·x, then u ← β·u + (1 − β)·|y|² (Zeiler, 2012).

    https://arxiv.org/abs/1212.5701

    >>> units = jn.restore_units(0.9, eps=0.25)
    >>> print(f"{units.update(3.0, units.init(0.0))[0]:.4g}")
    1.5
    """

    def step(u: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = root_of(u, eps) * x
        return decay.average(u, abs_square(y)), y

    return recurrence(step, _real(0))


@piece(MOMENT)
def sign_momentum(b1: Decay, b2: Decay, dtype: DType = None) -> Link:
    """Lion's rule: output sign(β₁·m + (1 − β₁)·g), then m ← β₂·m + (1 − β₂)·g.

    https://arxiv.org/abs/2302.06675

    >>> sign = jn.sign_momentum(0.9, 0.5)
    >>> _, state = sign.update(4.0, sign.init(0.0))
    >>> print(f"{sign.update(-1.0, state)[0]:.4g}")
    1
    """

    def step(m: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
        return b2.average(m, g), jnp.sign(b1.average(m, g))

    return recurrence(step, _zeros(dtype))
