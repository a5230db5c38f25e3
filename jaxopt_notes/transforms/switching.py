"""Handing over from one optimizer to another, and reading the rate of the one in use."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.trees import Tree
from jaxopt_notes.transforms.algebra import chain, timed
from jaxopt_notes.transforms.rules import Rule, compressible_in, made_of, rate_of, thawed
from jaxopt_notes.transforms.scaling import Rate, learning_rate
from jaxopt_notes.transforms.settings import Decay, NonNegative
from jaxopt_notes.transforms.value import Link, piece, rule_of


class Phases(NamedTuple):
    """The states of two optimizers, and whether the last step came from the second."""

    switched: jax.Array
    first: Any
    second: Any


def _either(switched: Any, first: Link, second: Link) -> Rule:
    """Run one of two transformations. The other costs nothing, and its state stands still."""
    before, after = rule_of(first), rule_of(second)
    switched = trees.cast(switched, bool)

    def init(params: Tree) -> Phases:
        return Phases(jnp.copy(switched), before.init(params), after.init(params))

    def update(updates: Tree, state: Phases, params: Tree, **extra: Any) -> tuple[Tree, Phases]:
        def run(rule: Rule, phase: str) -> tuple[Tree, Phases]:
            output, inner = rule.update(updates, getattr(state, phase), params, **extra)
            return thawed(output, updates), state._replace(switched=switched, **{phase: inner})

        return jax.lax.cond(switched, lambda: run(after, "second"), lambda: run(before, "first"))

    def compressible(state: Phases) -> list[Any]:
        return before.compressible(state.first) + after.compressible(state.second)

    return made_of([before, after], init, update)._replace(compressible=compressible)


@piece
def switch(first: Link, second: Link, *, at: Annotated[Any, checks.non_negative]) -> Link:
    """Take ``at`` steps with ``first``, then go on with ``second``, which starts afresh.

    >>> optimizer = jn.switch(jn.sgd(1.0), jn.sgd(0.5), at=1)
    >>> early, state = optimizer.update(1.0, optimizer.init(0.0))
    >>> print(early, optimizer.update(1.0, state)[0])
    -1.0 -0.5
    """

    def rate(step: jax.Array) -> jax.Array:
        since = jnp.maximum(step - jnp.ceil(at).astype(step.dtype), 0)
        return jnp.where(step >= at, rate_of(rule_of(second), since), rate_of(rule_of(first), step))

    return rule_of(timed(lambda t: _either(t >= at, first, second)))._replace(rate=rate)


@piece
def switch_when_settled(first: Link, second: Link, decay: Decay, tolerance: NonNegative) -> Rule:
    """Step with ``first`` until the SGD rate that would match it settles; then use that rate.

    For a step p and gradient g that rate is γ = pᵀp / −pᵀg. It has settled when its corrected
    moving average Λ is positive and within ``tolerance`` of it. From then on the step is −Λ times
    the output of ``second``, which therefore has no learning rate of its own.

    https://arxiv.org/abs/1712.07628

    >>> optimizer = jn.switch_when_settled(jn.sgd(0.5), jn.scale(2.0), 0.9, 1e-3)
    >>> state = optimizer.init(0.0)
    >>> for _ in range(3):
    ...     step, state = optimizer.update(1.0, state)
    ...     print(f"{step:.2f}")
    -0.50
    -0.50
    -1.00
    """

    def phases(settled: Any, rate: Any) -> Rule:
        return _either(settled, first, chain(direction=second, learning_rate=learning_rate(rate)))

    whole = phases(False, 0.0)  # refuses a second learning rate now

    def init(params: Tree) -> dict[str, Any]:
        estimate = {"mean": jnp.zeros(()), "weight": jnp.zeros(()), "settled": jnp.zeros((), bool)}
        return {"phases": whole.init(params), "estimate": estimate}

    def observe(old: dict[str, jax.Array], step: Tree, grads: Tree) -> dict[str, jax.Array]:
        length = trees.nonzero(trees.norm(step))
        slope = -trees.dot(trees.each(lambda p: p / length, step), grads)
        rate = length / trees.nonzero(slope)
        mean, weight = decay.average(old["mean"], rate), decay.average(old["weight"], 1)
        settled = (old["weight"] > 0) & (mean > 0) & (abs(mean / weight - rate) < tolerance)
        new = {"mean": mean, "weight": weight, "settled": settled}
        return optax.tree.where(slope == 0, old, new)

    def update(grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        old = state["estimate"]
        rule = phases(old["settled"], abs(old["mean"]) / trees.nonzero(old["weight"]))
        step, inner = rule.update(grads, state["phases"], params, **extra)
        new = jax.lax.cond(old["settled"], lambda: old, lambda: observe(old, step, grads))
        return step, {"phases": inner, "estimate": new}

    return Rule(
        init,
        update,
        whole.role,
        obstacle=whole.obstacle,
        compressible=compressible_in({"phases": whole}),
    )


def current_learning_rate(state: Any) -> jax.Array:
    """The learning rate of the latest step, or of the first step for a fresh state.

    It is found at any depth, inside optax's wrappers too. Where a ``partition`` has several, pass
    the part of the state that you mean.

    Returns:
        One number.

    >>> optimizer = jn.adam(optax.linear_schedule(0.5, 0.0, transition_steps=10))
    >>> print(jn.current_learning_rate(optimizer.init(jnp.zeros(3))))
    0.5
    """
    rates = recorded_rates(state)
    if len(rates) != 1:
        places = f", at {', '.join(rates)}; pass one part of it" if rates else ""
        raise ValueError(f"the state records {len(rates)} learning rates{places}")
    return rates.popitem()[1]


def recorded_rates(state: Any) -> dict[str, jax.Array]:
    found = {}
    for path, node in jax.tree.leaves_with_path(state, lambda x: isinstance(x, Rate | Phases)):
        if isinstance(node, Rate):
            found[trees.name_of(path)] = jax.tree.leaves(node)[0]
        elif isinstance(node, Phases) and recorded_rates(tuple(node)):
            before, after = (
                current_learning_rate(s) if recorded_rates(s) else 0.0 for s in node[1:]
            )
            found[trees.name_of(path)] = jnp.where(node.switched[...], after, before)
    return found
