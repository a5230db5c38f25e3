"""How an optimizer answers small gradients while its second moments are held fixed.

Near a minimum with Hessian H, it is then a linear filter in a loop with H. Such a loop first
becomes unstable in an oscillation that changes sign at every step. If the step answers a gradient g
of that kind with −gain·g, and parameters x with −decay·x, that happens once gain·H + decay has an
eigenvalue of 2.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import boxes, trees
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.transforms.rules import Probe, Role, thawed
from jaxopt_notes.transforms.switching import recorded_rates
from jaxopt_notes.transforms.value import Link, rule_of

_HALVINGS = 24  # of the error in the oscillating state, at the least
_MIXING = 0.02  # of a gain: more than memories in half precision explain


class Response(NamedTuple):
    """Trees like the parameters, for a learning rate of 1."""

    gain: Tree
    decay: Tree
    preconditioner: Tree  # the part of the gain that comes from dividing by second moments
    rate: jax.Array  # the one in use; of several, the largest, and the others stay in proportion
    is_linear: jax.Array  # whether the step is in proportion to the gradient, number by number


def refusal(optimizer: Link, reason: str) -> ValueError:
    return ValueError(f"no largest stable rate can be derived for {optimizer!r}: {reason}")


def response(optimizer: Link, state: Any, params: Tree) -> Response:
    """``params`` are the trained leaves, in float32 or wider."""
    rule, state = rule_of(optimizer), boxes.uncrated(state, params)
    if rule.role & (Role.OBJECTIVE | Role.SEARCH):
        raise refusal(optimizer, "it looks at the loss itself")
    if Role.IRREGULAR in rule.role:
        raise refusal(optimizer, "its steps are not all alike")
    if Role.ROUNDING in rule.role:
        raise refusal(optimizer, "its memories are rounded at random; leave out compressed")
    if Role.LEARNING_RATE not in rule.role:
        raise refusal(optimizer, "it has no learning_rate piece; optax's have none, so use ours")
    zeros, ones = each(jnp.zeros_like, params), each(jnp.ones_like, params)
    _, after = rule.update(zeros, state, params, probe=Probe())
    rate = jnp.max(jnp.array([*recorded_rates(after).values()]))
    memories = trees.float_arrays(state)

    def update(probe: Probe, grads: Tree, params: Tree, memories: Tree) -> tuple[Tree, Tree]:
        steps, after = rule.update(grads, trees.merge(memories, state), params, probe=probe)
        return thawed(steps, params), trees.float_arrays(after)

    def linear(divides: bool) -> Any:
        return jax.linearize(
            functools.partial(update, Probe(rate, divides)), zeros, params, memories
        )[1]

    def answer(push: Any, grads: Tree, shift: Tree) -> Tree:
        """The state s of the oscillation has the successor −s."""

        def halve(_: Any, s: Tree) -> Tree:
            return each(lambda now, following: (now - following) / 2, s, push(grads, shift, s)[1])

        swing = jax.lax.fori_loop(0, _HALVINGS, halve, still)
        return each(lambda x: -x.real, push(grads, shift, swing)[0])

    push, still = linear(divides=True), each(jnp.zeros_like, memories)
    gain, undivided = answer(push, ones, zeros), answer(linear(divides=False), ones, zeros)
    uneven = each(
        lambda x: jnp.cos(jnp.arange(x.size, dtype=x.real.dtype)).reshape(x.shape) + 0 * x, params
    )
    even_step, uneven_step = (push(x, zeros, still)[0] for x in (ones, uneven))

    def is_linear(gain: Any, x: Any, even: Any, uneven: Any) -> jax.Array:
        return (
            (gain >= 0) & (abs(uneven - even * x) <= _MIXING * abs(even)) & jnp.isfinite(gain)
        ).all()

    checks = jax.tree.leaves(each(is_linear, gain, uneven, even_step, uneven_step))
    return Response(
        gain=gain,
        decay=answer(push, zeros, ones)
        if Role.WEIGHT_DECAY in rule.role
        else each(jnp.real, zeros),
        preconditioner=each(lambda x, y: x / trees.nonzero(y), gain, undivided),
        rate=rate,
        is_linear=jnp.array(checks).all() & (trees.total(gain) > 0),
    )
