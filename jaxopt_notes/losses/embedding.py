"""Losses on pairs of embeddings, with label +1 for a pair that belongs together, else −1."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees, xla_cpu
from jaxopt_notes.losses._inputs import SIGNS, ArrayLike, alike, per_row
from jaxopt_notes.losses._reduce import Reduction, reduced

_Arrays = tuple[jax.Array, ...]
_MODERATE = 2.0**40  # a length within this factor of 1 loses nothing to overflow or underflow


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


def _cosine(a: jax.Array, b: jax.Array, labels: jax.Array, margin: jax.Array) -> jax.Array:
    cosine = _angle(a, trees.widen(b))[0]
    return _by_label(labels, 1 - cosine, cosine - margin)


def _scaled_angle(a: jax.Array, b: jax.Array, for_a: Any, for_b: Any) -> _Arrays:
    """``_angle``, from vectors that have been multiplied by those factors."""
    squares = (a * a).sum(-1), (b * b).sum(-1)
    of_a, of_b = (jax.lax.rsqrt(trees.nonzero(x)) * (x != 0) for x in squares)
    return (a * b).sum(-1) * of_a * of_b, of_a * for_a, of_b * for_b


@jax.custom_jvp
def _angle(a: jax.Array, b: jax.Array) -> _Arrays:
    """The cosine, and one over the length of each vector. For a zero vector both are 0."""

    def near_one() -> _Arrays:
        factors = [trees.reciprocal_scale(abs(x).max(-1)) for x in (a, b)]
        scaled = (trees.rescaled(x, k[..., None]) for x, k in zip((a, b), factors, strict=True))
        return _scaled_angle(*scaled, *factors)

    if not xla_cpu.branch_beats_a_pass(a):
        return near_one()
    plain = _scaled_angle(a, b, 1, 1)
    inverses = jnp.stack(plain[1:])
    in_range = ((inverses > 1 / _MODERATE) & (inverses < _MODERATE)).all()
    return jax.lax.cond(in_range, lambda: plain, near_one)


@_angle.defjvp
def _angle_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[_Arrays, _Arrays]:
    cosine, *inverses = outputs = _angle(*primals)
    units = [x * inverse[..., None] for x, inverse in zip(primals, inverses, strict=True)]
    turns, stretches = [], []
    for own, other, change, inverse in zip(units, units[::-1], tangents, inverses, strict=True):
        turns.append(((other - cosine[..., None] * own) * change).sum(-1) * inverse)
        stretches.append(-((own * change).sum(-1) * inverse) * inverse)
    return outputs, (turns[0] + turns[1], *stretches)
