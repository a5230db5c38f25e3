"""The parameters to evaluate, where they differ from those at which gradients are taken."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._core.boxes import boxed_like, unboxed
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.transforms.averaging import Average
from jaxopt_notes.transforms.packing import Packed, Packing
from jaxopt_notes.transforms.rules import Offset, apply_updates, nodes_in
from jaxopt_notes.transforms.switching import Phases

AVERAGES = Average | Offset | optax.contrib.ScheduleFreeState


def evaluation_params(state: Any, params: Tree) -> Tree:
    """The parameters to validate and to keep: an average of them, or else ``params`` itself.

    The average is found at any depth in the state, and so is that of optax's ``schedule_free``.

    Returns:
        A tree like ``params``.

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
    offsets = _offsets(unboxed(state), each(trees.widen, trees.movable(unboxed(params))))
    return apply_updates(params, boxed_like(offsets, params))


def has_average(state: Any) -> bool:
    return bool(nodes_in(state, AVERAGES))


def training_params(state: Any, average: Tree) -> Tree:
    """The inverse of ``evaluation_params``, which is affine in each number."""
    if not has_average(state):
        return average
    ones = each(jnp.ones_like, average)
    image, slopes = jax.jvp(lambda x: evaluation_params(state, x), (average,), (ones,))
    return each(lambda x, y, slope: x + (x - y) / slope, average, image, slopes)


def _offsets(state: Any, params: Tree) -> Tree:
    """From the parameters to their average, with ``None`` for each leaf that has none."""
    offsets = each(lambda _: None, params)
    for node in nodes_in(state, AVERAGES | Packed | Phases):
        if nodes_in(node, AVERAGES):
            offsets = trees.merge(offsets, _offsets_in(node, params))
    return offsets


def _offsets_in(node: Any, params: Tree) -> Tree:
    if isinstance(node, Packed):
        layout = Packing(params, node.sharded)
        return layout.unpack(_offsets(node.inner, layout.pack(params)))
    if isinstance(node, Phases):
        zeros = each(jnp.zeros_like, params)
        first, second = (trees.merge(_offsets(phase, params), zeros) for phase in node[1:])
        return each(lambda a, b: jnp.where(node.switched, b, a), first, second)

    def offset(y: jax.Array, kept: Any) -> jax.Array | None:
        if not trees.is_array(kept):  # optax's mark for a leaf that is masked out
            return None
        if isinstance(node, Offset):
            return kept
        lead = kept if isinstance(node, Average) else (kept - y) / node.b1
        return (node.b1 - 1) * trees.widen(lead)

    kept = node[0] if isinstance(node, Average | Offset) else node.z
    return each(offset, params, kept)
