"""Losses on the margin m = label·score, for labels −1 and +1; and their multiclass relative."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxopt_notes.losses import _inputs
from jaxopt_notes.losses._inputs import SIGNS, ArrayLike, alike
from jaxopt_notes.losses._reduce import Reduction, reduced
from jaxopt_notes.losses._stable import softplus


def _on_margins(
    formula: Callable[..., jax.Array],
    scores: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike,
    reduction: Reduction,
) -> jax.Array:
    scores, labels = alike(scores=scores, labels=labels)
    return reduced(formula, [scores, SIGNS("labels", labels)], weights, reduction)


def zero_one(
    scores: ArrayLike, labels: ArrayLike, weights: ArrayLike = None, reduction: Reduction = "mean"
) -> jax.Array:
    """The error rate: 1 where m ≤ 0. Its gradient is 0, so train with one of the others.

    >>> print(jn.losses.zero_one([2.0, 0.5], [1, -1]))
    0.5
    """
    return _on_margins(_zero_one, scores, labels, weights, reduction)


def _zero_one(scores: jax.Array, labels: jax.Array) -> jax.Array:
    margins = labels * scores
    return jnp.where(jnp.isnan(margins), margins, margins <= 0)


def hinge(
    scores: ArrayLike, labels: ArrayLike, weights: ArrayLike = None, reduction: Reduction = "mean"
) -> jax.Array:
    """The support vector machine's loss: max(0, 1 − m).

    >>> print(jn.losses.hinge([2.0, 0.5], [1, -1]))
    0.75
    """
    return _on_margins(_hinge, scores, labels, weights, reduction)


def _hinge(scores: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.maximum(0, 1 - labels * scores)


def soft_margin(
    scores: ArrayLike, labels: ArrayLike, weights: ArrayLike = None, reduction: Reduction = "mean"
) -> jax.Array:
    """The logistic loss: log(1 + exp(−m)).

    >>> print(jn.losses.soft_margin(0.0, 1).round(3))
    0.693
    """
    return _on_margins(_soft_margin, scores, labels, weights, reduction)


def _soft_margin(scores: jax.Array, labels: jax.Array) -> jax.Array:
    return softplus(-(labels * scores))


def exponential(
    scores: ArrayLike, labels: ArrayLike, weights: ArrayLike = None, reduction: Reduction = "mean"
) -> jax.Array:
    """AdaBoost's loss: exp(−m).

    >>> print(jn.losses.exponential(0.0, -1))
    1.0
    """
    return _on_margins(_exponential, scores, labels, weights, reduction)


def _exponential(scores: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.exp(-(labels * scores))


def multiclass_hinge(
    scores: ArrayLike, labels: ArrayLike, weights: ArrayLike = None, reduction: Reduction = "mean"
) -> jax.Array:
    """max(0, 1 + best other score − the label's score), for class ids (Crammer and Singer, 2001).

    Args:
        labels: A class id for each example.

    https://www.jmlr.org/papers/v2/crammer01a.html

    >>> print(jn.losses.multiclass_hinge([1.0, 2.0, 2.5], 1))
    1.5
    """
    scores, labels = _inputs.per_row("scores", scores, labels)
    _inputs.class_ids(labels, scores.shape[-1])
    return reduced(_multiclass_hinge, [scores, labels], weights, reduction)


def _multiclass_hinge(scores: jax.Array, labels: jax.Array) -> jax.Array:
    classes = scores.shape[-1]
    rival = jnp.where(_inputs.one_hot(labels, classes), -jnp.inf, scores).max(-1)
    lead = _inputs.pick(scores, labels) - rival
    return jnp.maximum(0, 1 - lead) * _inputs.nan_unless_class(labels, classes)
