"""Losses on pairs of embeddings, with label +1 for a pair that belongs together, else −1."""

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees
from jaxopt_notes.losses._inputs import SIGNS, ArrayLike, alike, per_row
from jaxopt_notes.losses._reduce import Reduction, reduced


def _pairs(first: ArrayLike, second: ArrayLike, labels: ArrayLike) -> list[ArrayLike]:
    first, second = alike(first=first, second=second)
    first, labels = per_row("the embeddings", first, labels)
    return [first, second, SIGNS("labels", labels)]


def _by_label(labels: jax.Array, together: jax.Array, apart: jax.Array) -> jax.Array:
    # The factor is 1, or the NaN of a bad label.
    return abs(labels) * jnp.where(labels > 0, together, jnp.maximum(0, apart))


def l1_hinge_embedding(
    first: ArrayLike,
    second: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
    *,
    margin: float = 1.0,
) -> jax.Array:
    """The L1 distance d for label +1, and max(0, margin − d) for label −1.

    >>> print(jn.losses.l1_hinge_embedding([0.25, 0.0], [0.0, 0.5], -1))
    0.25
    """
    margin = checks.non_negative("margin", margin)
    return reduced(_l1_hinge, _pairs(first, second, labels), weights, reduction, margin=margin)


def _l1_hinge(a: jax.Array, b: jax.Array, labels: jax.Array, margin: jax.Array) -> jax.Array:
    distance = trees.magnitude(a - b).sum(-1)
    return _by_label(labels, distance, margin - distance)


def cosine_embedding(
    first: ArrayLike,
    second: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
    *,
    margin: float = 0.0,
) -> jax.Array:
    """1 − cos for label +1, and max(0, cos − margin) for label −1. A zero vector has cosine 0.

    >>> print(jn.losses.cosine_embedding([1.0, 0.0], [0.0, 2.0], 1))
    1.0
    """
    margin = checks.Range(-1, 1, "[]")("margin", margin)
    return reduced(_cosine, _pairs(first, second, labels), weights, reduction, margin=margin)


def _near_one(x: jax.Array) -> jax.Array:
    return trees.rescaled(x, trees.reciprocal_scale(abs(x).max(-1, keepdims=True)))


def _cosine(a: jax.Array, b: jax.Array, labels: jax.Array, margin: jax.Array) -> jax.Array:
    a, b = _near_one(a), _near_one(trees.widen(b))
    squares = (a * a).sum(-1) * (b * b).sum(-1)
    cosine = (a * b).sum(-1) * jax.lax.rsqrt(trees.nonzero(squares)) * (squares != 0)
    return _by_label(labels, 1 - cosine, cosine - margin)
