"""Averaging of the iterates, which takes the place of a decaying learning rate."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.trees import Tree
from jaxopt_notes.transforms.algebra import recurrence
from jaxopt_notes.transforms.rules import Role, Rule
from jaxopt_notes.transforms.scaling import times
from jaxopt_notes.transforms.settings import DType, NonNegative
from jaxopt_notes.transforms.value import packable, piece, rule_of


class Average(NamedTuple):
    """The state of ``averaging``. It holds z − x in place of z, which keeps more digits."""

    lead: Tree
    b1: jax.Array
    largest_rate: jax.Array
    total_weight: jax.Array  # in units of the latest weight


@piece
def averaging(
    rate: NonNegative,
    b1: Annotated[Any, checks.fraction] = 0.9,
    power: NonNegative = 2.0,
    dtype: DType = None,
) -> Rule:
    """Turn finished steps u into those of schedule-free learning (Defazio et al., 2024):

        z ← z + u,    x ← (1 − c)·x + c·z,    parameters = (1 − β₁)·z + β₁·x.

    The average x, which ``evaluation_params`` gives, weights each z by (largest rate so far)^power.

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

    return packable(Rule(init, update, Role.AVERAGE))
