"""The parameters to evaluate, where they differ from those at which gradients are taken."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.transforms.averaging import Average
from jaxopt_notes.transforms.packing import Layout, Packed
from jaxopt_notes.transforms.rules import apply_updates
from jaxopt_notes.transforms.switching import Phases

AVERAGES = Average | optax.contrib.ScheduleFreeState


def evaluation_params(state: Any, params: Tree) -> Tree:
    """The parameters to validate and to keep: a schedule-free average, or else ``params`` itself.

    The average is found at any depth in the state, and so is that of optax's ``schedule_free``.

    >>> optimizer = jn.schedule_free_sgd(1.0, b1=0.5)
    >>> x, state = 0.0, optimizer.init(0.0)
    >>> for gradient in 2.0, 2.0:
    ...     step, state = optimizer.update(gradient, state, x)
    ...     x += step
    >>> print(x, jn.evaluation_params(state, x))
    -3.5 -3.0
    """
    if not has_average(state):
        return params
    return apply_updates(params, _offsets(state, each(trees.widen, trees.movable(params))))


def has_average(state: Any) -> bool:
    return bool(_nodes(state, AVERAGES))


def training_params(state: Any, average: Tree) -> Tree:
    """The inverse of ``evaluation_params``, which is affine in each number."""
    if not has_average(state):
        return average
    ones = each(jnp.ones_like, average)
    image, slopes = jax.jvp(lambda x: evaluation_params(state, x), (average,), (ones,))
    return each(lambda x, y, slope: x + (x - y) / slope, average, image, slopes)


def _nodes(state: Any, kinds: Any) -> list[Any]:
    found = jax.tree.leaves(state, lambda node: isinstance(node, kinds))
    return [node for node in found if isinstance(node, kinds)]


def _offsets(state: Any, params: Tree) -> Tree:
    """From the parameters to their average, with ``None`` for each leaf that has none."""
    offsets = each(lambda _: None, params)
    for node in _nodes(state, AVERAGES | Packed | Phases):
        if _nodes(node, AVERAGES):
            offsets = trees.merge(offsets, _offsets_in(node, params))
    return offsets


def _offsets_in(node: Any, params: Tree) -> Tree:
    if isinstance(node, Packed):
        layout = Layout(params, node.sharded)
        return layout.unpack(_offsets(node.inner, layout.pack(params)))
    if isinstance(node, Phases):
        zeros = each(jnp.zeros_like, params)
        first, second = (trees.merge(_offsets(phase, params), zeros) for phase in node[1:])
        return each(lambda a, b: jnp.where(node.switched, b, a), first, second)

    def offset(y: jax.Array, kept: Any) -> jax.Array | None:
        if not trees.is_array(kept):  # optax's mark for a leaf that is masked out
            return None
        lead = kept if isinstance(node, Average) else (kept - y) / node.b1
        return (node.b1 - 1) * trees.widen(lead)

    return each(offset, params, node.lead if isinstance(node, Average) else node.z)
