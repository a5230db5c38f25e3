"""Pieces that draw random numbers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.transforms.algebra import timed
from jaxopt_notes.transforms.rules import LAYERWISE, Role, Rule
from jaxopt_notes.transforms.scaling import times
from jaxopt_notes.transforms.settings import Key, NonNegative, key_of
from jaxopt_notes.transforms.value import Link, piece


def with_fresh_keys(draw: Callable[..., Tree], key: Any, role: Role) -> Rule:
    """The rule whose output is ``draw(key, updates, params, extra)``."""
    start = key_of(key)

    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        current = jax.random.wrap_key_data(state["key"], impl=jax.random.key_impl(start))
        following, now = jax.random.split(current)
        return draw(now, updates, params, extra), {"key": jax.random.key_data(following)}

    return Rule(lambda params: {"key": jnp.copy(jax.random.key_data(start))}, update, role)


@piece
def randomized(fn: Callable[[jax.Array, jax.Array], jax.Array], key: Key = 0) -> Rule:
    """Apply ``fn(key, x)`` to every leaf, with a fresh random key for each leaf and step.

    >>> drop = jn.randomized(lambda key, g: g * jax.random.bernoulli(key, 0.5, g.shape))
    >>> print(drop.update(jnp.ones(1000), drop.init(jnp.ones(1000)))[0].mean().round(1))
    0.5
    """

    def draw(now: jax.Array, updates: Tree, *_: Any) -> Tree:
        return each(fn, optax.tree.split_key_like(now, updates), updates)

    return with_fresh_keys(draw, key, Role.TURNING)


@piece(LAYERWISE)
def add_noise(eta: NonNegative, gamma: NonNegative, key: Key = 0) -> Link:
    """Add Gaussian noise of variance η / t^γ at step t = 1, 2, … (Neelakantan et al., 2015).

    ``key`` is a seed or a random key.

    Args:
        eta: η.
        gamma: γ.

    https://arxiv.org/abs/1511.06807

    >>> noise, g = jn.add_noise(4.0, 0.55), jnp.zeros(1000)
    >>> print(noise.update(g, noise.init(g))[0].std().round())
    2.0
    """

    def noise(t: jax.Array) -> Link:
        deviation = times(trees.sqrt(eta / (t.astype(float) + 1) ** gamma))
        return randomized(lambda k, g: g + deviation(jax.random.normal(k, g.shape, g.dtype)), key)

    return timed(noise)
