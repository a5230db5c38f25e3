"""Pieces that measure a step against its whole leaf, or against the weights that it changes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import (
    Tree,
    abs_square,
    each,
    lengths,
    matmul,
    nonzero,
    root_mean_square,
)
from jaxopt_notes.transforms.algebra import parallel, pointwise
from jaxopt_notes.transforms.rules import LAYERWISE, Rule, require_params
from jaxopt_notes.transforms.scaling import identity, times
from jaxopt_notes.transforms.settings import Limit, NonNegative
from jaxopt_notes.transforms.value import Link, piece
from jaxopt_notes.transforms.wiring import parameters

_LEARNT = 1.25  # times the spread of a random matrix's singular values
_OUTWARD = 0.8  # of the input along the weights: nearly every number has to agree
_FEWEST_TO_TELL = 16  # rows and columns


@piece(LAYERWISE)
def trust_ratio(trust_coefficient: NonNegative = 1.0, eps: NonNegative = 0.0) -> Link:
    """Scale each leaf x by coefficient·‖parameter‖ / (‖x‖ + ε), unless either norm is 0.

    https://arxiv.org/abs/1708.03888

    >>> trust = jn.trust_ratio(0.5)
    >>> print(trust.update(jnp.array([3.0, 4.0]), trust.init(jnp.ones(2)), jnp.array([0, 10.0]))[0])
    [3. 4.]
    """

    def scaled(x: jax.Array, param: jax.Array) -> jax.Array:
        own, size = lengths(x), lengths(param)
        ratio = trust_coefficient * size / nonzero(own + eps)
        return times(jnp.where((own == 0) | (size == 0), 1, ratio))(x)

    return parallel(scaled, identity(), parameters())


@piece(LAYERWISE)
def clip_by_block_rms(threshold: Limit) -> Link:
    """Scale each leaf down to a root mean square of at most ``threshold``.

    https://arxiv.org/abs/1804.04235

    >>> print(jn.clip_by_block_rms(1.0).update(jnp.array([4.0, -4.0]), ())[0])
    [ 1. -1.]
    """
    return pointwise(lambda x: times(1 / jnp.maximum(1, root_mean_square(x) / threshold))(x))


@piece(LAYERWISE)
def adaptive_grad_clip(clipping: Limit, eps: NonNegative = 1e-3, axis: Any = None) -> Link:
    """Limit each unit's gradient to ``clipping`` times its weights' norm (Brock et al., 2021).

    That norm counts as at least ε. It is taken along ``axis``, by default as in optax: over a whole
    vector, the first of two or three axes, or all but the last of more.

    Args:
        eps: ε.

    https://arxiv.org/abs/2102.06171

    >>> limit, w = jn.adaptive_grad_clip(0.5), jnp.array([3.0, 4.0])
    >>> print(limit.update(jnp.array([10.0, 0.0]), limit.init(w), w)[0])
    [2.5 0. ]
    """

    def clipped(g: jax.Array, param: jax.Array) -> jax.Array:
        usual = None if g.squeeze().ndim < 2 else tuple(range(1 if g.ndim < 4 else g.ndim - 1))
        own, size = (lengths(x, usual if axis is None else axis) for x in (g, param))
        limit = clipping * jnp.maximum(size, eps)
        return times(jnp.where(own < limit, 1, limit / jnp.maximum(own, 1e-6)))(g)

    return parallel(clipped, identity(), parameters())


@piece(LAYERWISE)
def scale_by_weights(
    floor: NonNegative = 0.1, learnt: NonNegative = 1.0, boost: NonNegative = 1.0
) -> Rule:
    """Multiply each leaf by the root mean square of its weights: now, or at the start if larger.

    A rate then means a share of the weights. The input is a direction uphill, of a size near 1.

    Args:
        floor: The size of a leaf that starts at 0; or 1/√n for its longest axis n, if that is less.
        learnt: A further factor for weights that have been trained before. A matrix shows that by
            singular values that are more spread out than those of any random start. Smaller leaves
            count as trained if most of the matrices' numbers do, unless they are 0.
        boost: The most by which steps are lengthened while they keep making the weights grow, as
            they do from a start that is far too small.

    >>> relative, w = jn.scale_by_weights(), jnp.array([2.0, -2.0])
    >>> print(relative.update(jnp.ones(2), relative.init(w), w)[0])
    [2. 2.]
    """

    def init(params: Tree) -> Tree:
        shown = each(_looks_trained, params)
        votes = each(lambda x, flag: x.size * (flag - 0.5), params, shown)
        usual = sum(jax.tree.leaves(votes), jnp.zeros(())) > 0

        def start(param: jax.Array, is_trained: jax.Array) -> jax.Array:
            size, least = (
                root_mean_square(param),
                jnp.minimum(floor, max((1, *param.shape)) ** -0.5),
            )
            factor = jnp.where(is_trained & (size > 0), learnt, 1)
            return jnp.array([jnp.where(size > 0, size, least), factor, 1], size.dtype)

        return each(start, params, trees.merge(shown, each(lambda _: usual, params)))

    def advanced(x: jax.Array, param: jax.Array, memory: jax.Array) -> jax.Array:
        outward = -(x.conj() * param).real.sum() / max(x.size, 1)
        outward /= nonzero(root_mean_square(param)) * jnp.maximum(root_mean_square(x), 1)
        gain = memory[2] * jnp.exp(2 * (outward - _OUTWARD))
        return memory.at[2].set(trees.in_precision_of(jnp.clip(gain, 1, boost), memory))

    def scaled(x: jax.Array, param: jax.Array, memory: jax.Array) -> jax.Array:
        start, factor, gain = memory
        return jnp.maximum(root_mean_square(param), start) * factor * gain * x

    def update(updates: Tree, state: Tree, params: Tree, **_: Any) -> tuple[Tree, Tree]:
        require_params(updates, params)
        state = trees.merge(each(advanced, updates, params, state), state)
        return each(scaled, updates, params, state), state

    return Rule(init, update)


def _looks_trained(param: jax.Array) -> jax.Array | None:
    """``None`` if too small to tell. For m × n independent numbers, Σσ⁴/(Σσ²)² ≈ 1/m + 1/n."""
    if param.ndim < 2 or not param.size:
        return None
    matrix = (
        param.reshape(len(param), -1)
        if len(param) > param.shape[-1]
        else param.reshape(-1, param.shape[-1])
    )
    if min(matrix.shape) < _FEWEST_TO_TELL:
        return None
    return _is_spread(jax.lax.stop_gradient(matrix[:512, :512]))


@functools.partial(jax.jit, inline=True)
def _is_spread(matrix: jax.Array) -> jax.Array:
    matrix -= matrix.mean()
    matrix /= nonzero(lengths(matrix))
    gram = matmul(matrix, matrix.T.conj())
    return abs_square(gram).sum() > _LEARNT * (sum(matrix.shape) + 1) / matrix.size
