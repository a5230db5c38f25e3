"""Pieces that scale or shift an update without remembering past gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._core.select import chosen
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.transforms.algebra import modulated, pointwise, timed
from jaxopt_notes.transforms.rules import (
    ELEMENTWISE,
    Probe,
    Role,
    Rule,
    Traits,
    rate_of,
    require_params,
    when,
    when_probed,
)
from jaxopt_notes.transforms.settings import Limit, Mask, NonNegative, Period, Real
from jaxopt_notes.transforms.value import Link, piece, rule_of


class Rate(NamedTuple):
    """The state of ``learning_rate``: a record of the rate, which is never read back."""

    rate: jax.Array


def times(factor: Any) -> Callable[[jax.Array], jax.Array]:
    """Multiplication of a leaf by ``factor``, in the leaf's precision."""
    if isinstance(factor, float):
        return lambda x: x if factor == 1 else factor * x
    return lambda x: trees.in_precision_of(factor, x) * x


def at_least_tiny(eps: Any, x: jax.Array, power: float = 1) -> Any:
    """``eps``, but no less than a power of the smallest number that ``x``'s dtype can hold."""
    tiny = (4 * float(jnp.finfo(x.dtype).tiny)) ** power
    return max(eps, tiny) if isinstance(eps, float) else jnp.maximum(eps, tiny)


def root_of(x: jax.Array, eps_root: Any) -> jax.Array:
    """√(x + eps_root). Even for x = eps_root = 0 it is positive and has a finite derivative."""
    return jax.lax.sqrt(x + at_least_tiny(eps_root, x))


@piece(ELEMENTWISE)
def identity() -> Link:
    """Pass the input on unchanged: the g of g / rms.

    >>> print(jn.identity().update(3.0, ())[0])
    3.0
    """
    return pointwise(lambda x: x)


@piece(Traits(elementwise=True))
def scale(step_size: Real) -> Rule:
    """Multiply by a number.

    Args:
        step_size: The factor, or a schedule.

    >>> print(jn.scale(0.5).update(3.0, ())[0])
    1.5
    """
    is_positive = isinstance(step_size, float) and step_size >= 0
    return Traits(keeps_sign=is_positive).given_to(rule_of(pointwise(times(step_size))))


@piece(ELEMENTWISE)
def root(eps: NonNegative = 0.0, eps_root: NonNegative = 0.0) -> Link:
    """√(x + eps_root) + eps. It is never 0, so a zero gradient gives a zero step.

    >>> print(jn.root(eps=0.5).update(9.0, ())[0])
    3.5
    """
    return pointwise(lambda x: trees.plus(root_of(x, eps_root), eps))


@piece(ELEMENTWISE)
def at_least(floor: NonNegative) -> Link:
    """max(x, floor) for a real x. It is never 0, so it can be a divisor.

    Args:
        floor: The least output.

    >>> print(jn.at_least(0.5).update(jnp.array([-1.0, 2.0]), ())[0])
    [0.5 2. ]
    """
    return pointwise(lambda x: jnp.maximum(x.real, at_least_tiny(floor, x, power=0.5)))


@piece(ELEMENTWISE)
def clip(max_delta: Limit) -> Link:
    """Limit the size of every number. A complex one keeps its phase.

    Args:
        max_delta: The largest size.

    >>> print(jn.clip(1.0).update(jnp.array([-3.0, 0.5]), ())[0])
    [-1.   0.5]
    """

    def clipped(x: jax.Array) -> jax.Array:
        limit = trees.in_precision_of(max_delta, x)
        if trees.is_complex(x):
            return jnp.where(abs(x) > limit, limit * (x / trees.nonzero(abs(x))), x)
        return jnp.clip(x, -limit, limit)

    return pointwise(clipped)


@piece
def report_within(limit: Limit, interval: Period) -> Link:
    """Pass the input on, and print every ``interval`` steps what share of it is below ``limit``."""

    def at(t: jax.Array) -> Rule:
        def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
            def report() -> None:
                within = trees.total(each(lambda x: (abs(x) < limit).astype(float), updates))
                share = within / float(optax.tree.size(updates))
                jax.debug.print("step {}: {:.3f} of the numbers are not clipped", t + 1, share)

            when((t + 1) % interval == 0, report, lambda: None)
            return updates, state

        return Rule(lambda params: (), update)

    return timed(at)


@piece(ELEMENTWISE)
def learning_rate(learning_rate: NonNegative) -> Rule:
    """Multiply by −rate, which turns a gradient into a step downhill. Takes any optax schedule.

    >>> step = jn.learning_rate(optax.linear_schedule(0.5, 0.0, transition_steps=10))
    >>> print(step.update(2.0, step.init(0.0))[0])
    -1.0
    """
    record = Rate(learning_rate)
    stepping = modulated(lambda _: (record, times(-learning_rate)), record)

    def in_units(updates: Tree, state: Rate, probe: Probe) -> tuple[Tree, Rate]:
        share = jnp.where(probe.unit > 0, learning_rate / trees.nonzero(probe.unit), 1)
        return each(times(-share), updates), Rate(trees.in_precision_of(learning_rate, state.rate))

    rule = when_probed(rule_of(stepping), in_units)
    return rule._replace(role=Role.LEARNING_RATE, rate=lambda step: learning_rate)


def learning_rate_at(optimizer: Link, step: Any) -> jax.Array:
    """The learning rate after ``step`` steps, or NaN if there is no single one that we can see.

    >>> print(learning_rate_at(jn.adam(optax.linear_schedule(0.5, 0.0, 10)), 5))
    0.25
    """
    return jnp.asarray(rate_of(rule_of(optimizer), jnp.asarray(step)), float)


@piece
def weight_decay(strength: NonNegative, mask: Mask = None) -> Rule:
    """Add strength·parameter, for all leaves or those that ``mask`` selects.

    First in a chain it is an L2 penalty; just before the learning rate it is decoupled, as in
    AdamW. ``mask`` is a path pattern, a list of them, a tree of booleans or a function giving one.

    Args:
        strength: A number, or a schedule.

    https://arxiv.org/abs/1711.05101

    >>> print(jn.weight_decay(0.5).update(1.0, (), 4.0)[0])
    3.0
    """

    def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        require_params(updates, params, "weight decay")
        decayed = each(lambda g, p: g + strength * p, updates, chosen(mask, params))
        return trees.merge(decayed, updates), state

    obstacle = None if mask is None else "weight_decay with a mask"
    return Rule(lambda params: (), update, Role.WEIGHT_DECAY, obstacle=lambda leaves: obstacle)


@piece(ELEMENTWISE)
def clip_by_global_norm(max_norm: Limit) -> Rule:
    """Scale all leaves by min(1, max_norm / ‖g‖), even where ‖g‖² would overflow or vanish.

    Args:
        max_norm: The largest norm of all leaves together.

    https://arxiv.org/abs/1211.5063

    >>> print(jn.clip_by_global_norm(1.0).update(jnp.array([3e30, 4e30]), ())[0].round(6))
    [0.6 0.8]
    """

    def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        length, unit = trees.norm_in_units(updates)
        within = length <= max_norm / unit
        # Three factors, since their product can be out of range when the result is not.
        in_units, to_unit_length, to_limit = (
            times(jnp.where(within, 1, factor))
            for factor in (1 / unit, 1 / jnp.where(within, 1, length), max_norm)
        )
        return each(lambda x: to_limit(to_unit_length(in_units(x))), updates), state

    return Rule(lambda params: (), update)


@piece(ELEMENTWISE)
def normalize() -> Rule:
    """Divide all leaves by their joint norm. Zeros stay zeros.

    >>> print(jn.normalize().update(jnp.array([3.0, 4.0]), ())[0])
    [0.6 0.8]
    """

    def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        length, unit = trees.norm_in_units(updates)
        in_units, to_unit_length = times(1 / unit), times(1 / trees.nonzero(length))
        return each(lambda x: to_unit_length(in_units(x)), updates), state

    return Rule(lambda params: (), update)
