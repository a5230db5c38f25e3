"""Pieces that evaluate another point than the one at which gradients are taken."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.transforms.algebra import recurrence, timed, zeros_for
from jaxopt_notes.transforms.rules import (
    ELEMENTWISE,
    Offset,
    Role,
    Rule,
    compressible_in,
    counted,
    role_of,
    thawed,
    when,
)
from jaxopt_notes.transforms.scaling import times
from jaxopt_notes.transforms.settings import Decay, DType, Fraction, NonNegative, Period
from jaxopt_notes.transforms.value import Link, piece, rule_of


class Average(NamedTuple):
    """The state of ``averaging``. It holds z − x in place of z, which keeps more digits."""

    lead: Tree
    b1: jax.Array
    largest_rate: jax.Array
    total_weight: jax.Array  # in units of the latest weight


@piece(ELEMENTWISE)
def averaging(
    rate: NonNegative,
    b1: Annotated[Any, checks.fraction] = 0.9,
    power: NonNegative = 2.0,
    dtype: DType = None,
) -> Rule:
    """Turn finished steps u into those of schedule-free learning (Defazio et al., 2024):

        z ← z + u,    x ← (1 − c)·x + c·z,    parameters = (1 − β₁)·z + β₁·x.

    The average x, which ``evaluation_params`` gives, weights each z by (largest rate so far)^power.

    Args:
        rate: The learning rate of the steps, or its schedule.
        b1: β₁.
        power: Of the rate, in the weights.

    https://arxiv.org/abs/2405.15682

    >>> mean, x = jn.averaging(1.0, b1=1.0), 0.0
    >>> state = mean.init(x)
    >>> for step in 2.0, 2.0:
    ...     update, state = mean.update(step, state)
    ...     x += update
    >>> print(x)
    3.0
    """

    def leading(share: Any) -> Rule:
        of_lead, of_step, left = map(times, (b1 * share, 1 - b1 + b1 * share, 1 - share))
        follow = recurrence(
            lambda lead, u: (left(lead + u), of_lead(lead) + of_step(u)),
            lambda param: jnp.zeros_like(param, dtype),
        )
        return rule_of(follow)

    def init(params: Tree) -> Average:
        return Average(
            leading(0.0).init(params), jnp.array(b1, float), jnp.zeros(()), jnp.zeros(())
        )

    def update(steps: Tree, state: Average, params: Tree, **_: Any) -> tuple[Tree, Average]:
        largest = jnp.maximum(state.largest_rate, rate)
        total = 1 + state.total_weight * (state.largest_rate / trees.nonzero(largest)) ** power
        steps, lead = leading(1 / total).update(steps, state.lead, params)
        return steps, Average(lead, *map(trees.in_precision_of, (b1, largest, total), state[1:]))

    return Rule(init, update, Role.AVERAGE)


@piece
def evaluated_at(step: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]) -> Rule:
    """Keep the point that ``evaluation_params`` gives, and that ``fit`` validates and returns.

    That point is the parameters plus an offset, which starts at 0. For each finished step u,
    ``offset, u = step(offset, u)``. It belongs at the end of a chain.

    >>> start = jn.evaluated_at(lambda offset, u: (offset - u, u))
    >>> step, state = start.update(2.0, start.init(5.0))
    >>> print(jn.evaluation_params(state, 5.0 + step))
    5.0
    """
    inner = rule_of(recurrence(step))

    def update(steps: Tree, state: Offset, params: Tree, **_: Any) -> tuple[Tree, Offset]:
        steps, offset = inner.update(steps, state.offset, params)
        return steps, Offset(offset)

    return Rule(
        lambda params: Offset(inner.init(params)), update, Role.AVERAGE, obstacle=inner.obstacle
    )


@piece(ELEMENTWISE)
def weight_average(decay: Decay = 0.999) -> Link:
    """Pass finished steps on, and evaluate the moving average of the parameters after each.

    It is corrected for bias, so it holds no share of the start. Chain it after an optimizer.

    >>> optimizer = jn.chain(jn.sgd(1.0), jn.weight_average(0.5))
    >>> x, state = 0.0, optimizer.init(0.0)
    >>> for gradient in 3.0, 3.0:
    ...     step, state = optimizer.update(gradient, state, x)
    ...     x += step
    >>> print(x, jn.evaluation_params(state, x).round(4))
    -6.0 -5.0
    """

    def at(t: jax.Array) -> Link:
        weight = -jnp.expm1((t.astype(float) + 1) * jnp.log1p(-decay.rest))
        kept = times(1 - decay.rest / weight)
        return evaluated_at(lambda offset, u: (kept(offset - u), u))

    return timed(at)


@piece(ELEMENTWISE)
def slow_weights(sync_period: Period, slow_step_size: Fraction) -> Rule:
    """Lookahead's outer loop: every few finished steps, go back part of the way that they came.

    The points of return are the slow weights, which are evaluated (Zhang et al., 2019).

    https://arxiv.org/abs/1907.08610

    >>> halfway = jn.slow_weights(2, 0.5)
    >>> _, state = halfway.update(3.0, halfway.init(0.0))
    >>> print(halfway.update(5.0, state)[0])
    1.0
    """

    def at(t: jax.Array) -> Link:
        syncs = (t + 1) % sync_period == 0
        kept, undone = times(~syncs * 1.0), times(syncs * (1 - slow_step_size))
        return evaluated_at(lambda offset, u: (kept(offset - u), u + undone(offset - u)))

    rule = rule_of(timed(at))
    return rule._replace(role=rule.role | Role.IRREGULAR)


@piece
def excursion(away: Link, optimizer: Link, period: Period) -> Rule:
    """Take ``period`` − 1 steps with ``away``, and one with ``optimizer`` from where they began.

    So ``optimizer`` gets the gradient at the far point, which is never evaluated.

    >>> probe = jn.excursion(jn.scale(0.5), jn.sgd(0.25), 2)
    >>> out, state = probe.update(2.0, probe.init(1.0), 1.0)
    >>> print(out, probe.update(4.0, state, 1.0 + out)[0])
    1.0 -2.0
    """
    rules = {"away": rule_of(away), "optimizer": rule_of(optimizer)}

    def init(params: Tree) -> Offset:
        return Offset(zeros_for(params), {name: rule.init(params) for name, rule in rules.items()})

    def at(t: jax.Array) -> Rule:
        def update(grads: Tree, state: Offset, params: Tree, **extra: Any) -> tuple[Tree, Offset]:
            def run(name: str, point: Tree) -> tuple[Tree, Any]:
                steps, new = rules[name].update(grads, state.inner[name], point, **extra)
                return thawed(steps, grads), state.inner | {name: new}

            def outward() -> tuple[Tree, Offset]:
                steps, inner = run("away", params)
                offset = trees.merge(each(jnp.subtract, state.offset, steps), state.offset)
                return steps, Offset(offset, inner)

            def back() -> tuple[Tree, Offset]:
                steps, inner = run(
                    "optimizer", params if params is None else each(jnp.add, params, state.offset)
                )
                return each(jnp.add, steps, state.offset), Offset(
                    each(jnp.zeros_like, state.offset), inner
                )

            return when((t + 1) % period == 0, back, outward)

        role = role_of(rules.values()) | Role.AVERAGE | Role.IRREGULAR
        return Rule(
            init, update, role, compressible=lambda state: compressible_in(rules)(state.inner)
        )

    return counted(at)
