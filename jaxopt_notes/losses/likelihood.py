"""Negative log-likelihoods. Classes lie along the last axis, and 0·log 0 is 0."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees
from jaxopt_notes.losses import _inputs
from jaxopt_notes.losses._inputs import DISTRIBUTIONS, PROBABILITIES, WEIGHTS, ArrayLike, alike
from jaxopt_notes.losses._reduce import Counted, Reduction, product, reduced
from jaxopt_notes.losses._stable import (
    below_largest,
    expected,
    log_sum_exp,
    relative_entropy,
    softplus_pair,
    surprisal,
)


def binary_cross_entropy(
    probabilities: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """−t·log p − (1 − t)·log(1 − p). With logits at hand, ``sigmoid_cross_entropy`` is safer.

    Args:
        probabilities: The model's probabilities of class 1.

    >>> print(jn.losses.binary_cross_entropy([0.0, 0.5], [0, 1], reduction="sum").round(3))
    0.693
    """
    p, t = alike(probabilities=probabilities, targets=targets)
    inputs = [PROBABILITIES("probabilities", p), PROBABILITIES("targets", t)]
    return reduced(_binary_cross_entropy, inputs, weights, reduction)


def _binary_cross_entropy(p: jax.Array, t: jax.Array) -> jax.Array:
    t = t.astype(p.dtype)
    unused = (t == 0) & (p * p == 0)  # where 1 / p² would make the second derivative 0·∞
    log_p = jnp.log(jnp.where(unused, 1, p))
    log_rest = jnp.log1p(-jnp.where((t == 1) & (p == 1), 0, p))
    return -t * log_p - (1 - t) * log_rest


def sigmoid_cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
    *,
    positive_weight: ArrayLike = None,
) -> jax.Array:
    """−w·t·log σ(x) − (1 − t)·log σ(−x), for targets between 0 and 1.

    ``positive_weight`` w is a number, or one for each position of the last axis.

    >>> print(jn.losses.sigmoid_cross_entropy(0.0, 1, positive_weight=2).round(3))
    1.386
    """
    logits, targets = alike(logits=logits, targets=targets)
    if positive_weight is not None:
        positive_weight = WEIGHTS(
            "positive_weight", _inputs.array(positive_weight, "positive_weight")
        )
        if positive_weight.shape not in ((), (1,), logits.shape[-1:]):
            raise ValueError(
                f"positive_weight {positive_weight.shape} must be a number "
                f"or match the last axis of logits {logits.shape}"
            )
    inputs = [logits, PROBABILITIES("targets", targets)]
    return reduced(_sigmoid_cross_entropy, inputs, weights, reduction, positive=positive_weight)


def _sigmoid_cross_entropy(x: jax.Array, t: jax.Array, positive: jax.Array | None) -> jax.Array:
    t = t.astype(x.dtype)
    if_one, if_zero = softplus_pair(x)
    return product(t if positive is None else positive * t, if_one) + product(1 - t, if_zero)


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
    *,
    class_weights: ArrayLike = None,
    ignore_label: int | None = None,
    label_smoothing: float = 0.0,
) -> jax.Array:
    """−log softmax(logits)[label], for class ids.

    Args:
        class_weights: One weight for each class. The mean divides by the labels' total weight.
        ignore_label: Examples with this label are skipped, and left out of the mean.
        label_smoothing: The share of the target spread evenly over the classes. A class masked
            by a logit of −∞ gets none.

    >>> print(jn.losses.cross_entropy([[0, 0, -jnp.inf], [1, 2, 3]], [0, -1], ignore_label=-1))
    0.6931472
    """
    smoothing = checks.fraction("label_smoothing", label_smoothing)
    inputs, settings = _classes("logits", logits, labels, class_weights, ignore_label)
    settings["smoothing"] = None if isinstance(smoothing, float) and not smoothing else smoothing
    return reduced(_cross_entropy, inputs, weights, reduction, **settings)


def _cross_entropy(
    logits: jax.Array,
    labels: jax.Array,
    class_weights: jax.Array | None,
    ignored: jax.Array | None,
    smoothing: jax.Array | None,
) -> jax.Array | Counted:
    kept = None if ignored is None else labels != ignored
    losses, spread = surprisal(logits, labels.astype(int), kept), None
    if smoothing is not None:
        logits = logits if kept is None else jnp.where(kept[..., None], logits, 0)
        possible = logits > -jnp.inf
        shifted = below_largest(logits)
        logs = jnp.where(possible, shifted - log_sum_exp(shifted)[..., None], 0)
        logs = logs if class_weights is None else logs * class_weights
        losses, spread = (1 - smoothing) * losses, -smoothing * logs.sum(-1) / possible.sum(-1)
    return _by_class(losses, labels, logits.shape[-1], class_weights, ignored, spread)


def nll(
    log_probabilities: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
    *,
    class_weights: ArrayLike = None,
    ignore_label: int | None = None,
) -> jax.Array:
    """−log_probabilities[label], for class ids. The options are those of ``cross_entropy``.

    Args:
        log_probabilities: The model's, with the classes along the last axis.

    >>> print(jn.losses.nll([-0.5, -1.5, -2.0], 1))
    1.5
    """
    inputs, settings = _classes(
        "log_probabilities", log_probabilities, labels, class_weights, ignore_label
    )
    return reduced(_nll, inputs, weights, reduction, **settings)


def _nll(
    logs: jax.Array, labels: jax.Array, class_weights: jax.Array | None, ignored: jax.Array | None
) -> jax.Array | Counted:
    return _by_class(-_inputs.pick(logs, labels), labels, logs.shape[-1], class_weights, ignored)


def _classes(
    name: str,
    rows: ArrayLike,
    labels: ArrayLike,
    class_weights: ArrayLike,
    ignore_label: int | None,
) -> tuple[list[ArrayLike], dict[str, ArrayLike]]:
    """The checked inputs and settings of a loss on class ids."""
    rows, labels = _inputs.per_row(name, rows, labels)
    _inputs.class_ids(labels, rows.shape[-1], ignore_label)
    if class_weights is not None:
        class_weights = WEIGHTS("class_weights", _inputs.array(class_weights, "class_weights"))
        if class_weights.shape != rows.shape[-1:]:
            raise ValueError(
                f"class_weights {class_weights.shape} must match "
                f"the last axis of {name} {rows.shape}"
            )
    return [rows, labels], {"class_weights": class_weights, "ignored": ignore_label}


def _by_class(
    losses: jax.Array,
    labels: jax.Array,
    classes: int,
    class_weights: jax.Array | None,
    ignored: jax.Array | None,
    spread: jax.Array | None = None,
) -> jax.Array | Counted:
    """Apply the class weights, add what smoothing spread out, and drop the ignored examples."""
    counts = jnp.ones_like(losses)
    if class_weights is not None:
        counts = (
            trees.in_precision_of(class_weights, losses).at[labels.astype(int)].get(mode="clip")
        )
        losses = product(counts, losses)
    losses = losses if spread is None else losses + spread
    validity = _inputs.nan_unless_class(labels, classes)
    if ignored is None:
        return losses * validity if class_weights is None else Counted(losses * validity, counts)
    kept = labels != ignored
    return Counted(jnp.where(kept, losses, 0) * jnp.where(kept, validity, 0), counts * kept)


def soft_cross_entropy(
    logits: ArrayLike, targets: ArrayLike, weights: ArrayLike = None, reduction: Reduction = "mean"
) -> jax.Array:
    """−Σ target·log softmax(logits), where each target is a distribution over the classes.

    >>> print(jn.losses.soft_cross_entropy([0, 0, -jnp.inf], [1, 0, 0]))
    0.6931472
    """
    logits, targets = _distributions(logits=logits, targets=targets)
    inputs, valid = _checked_rows(DISTRIBUTIONS, weights, targets=targets)
    return reduced(_soft_cross_entropy, [logits, *inputs], weights, reduction, valid=valid)


def _soft_cross_entropy(logits: jax.Array, targets: jax.Array, valid: list[Any]) -> jax.Array:
    targets = targets.astype(jnp.result_type(logits, targets))
    losses = targets.sum(-1) * log_sum_exp(below_largest(logits)) - expected(targets, logits)
    return _if_valid(losses, valid)


def kl(
    p: ArrayLike,
    q: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
    *,
    log: bool = False,
) -> jax.Array:
    """The Kullback–Leibler divergence Σ p·log(p / q). With ``log``, both are log-probabilities.

    Args:
        p: The true distributions, along the last axis.
        q: The model's.

    >>> print(jn.losses.kl([1.0, 0.0], [0.5, 0.5]))
    0.6931472
    """
    p, q = _distributions(p=p, q=q)
    domain = _inputs.LOG_DISTRIBUTIONS if log else DISTRIBUTIONS
    inputs, valid = _checked_rows(domain, weights, p=p, q=q)
    return reduced(_kl_of_logs if log else _kl, inputs, weights, reduction, valid=valid)


def _kl(p: jax.Array, q: jax.Array, valid: list[Any]) -> jax.Array:
    return _if_valid(relative_entropy(p, q.astype(jnp.result_type(p, q))).sum(-1), valid)


def _kl_of_logs(log_p: jax.Array, log_q: jax.Array, valid: list[Any]) -> jax.Array:
    terms = jnp.exp(log_p) * jnp.where(log_p == -jnp.inf, 0, log_p - log_q)
    return _if_valid(terms.sum(-1), valid)


def _checked_rows(
    domain: _inputs.Domain, weights: ArrayLike, **named: ArrayLike
) -> tuple[list[ArrayLike], list[Any]]:
    """The arrays, and factors that make the loss of a bad row NaN, which saves a pass over them.

    With weights the rows themselves become NaN, so that those of weight 0 can be excused.
    """
    if weights is not None:
        return [domain(name, x) for name, x in named.items()], []
    return [*named.values()], [domain.factor(name, x) for name, x in named.items()]


def _if_valid(losses: jax.Array, valid: list[Any]) -> jax.Array:
    return losses * math.prod(valid, start=jnp.ones(1, losses.dtype))[..., 0]


def _distributions(**named: ArrayLike) -> list[ArrayLike]:
    arrays = alike(**named)
    if arrays[0].ndim == 0:
        raise ValueError(f"{' and '.join(named)} need a last axis of classes")
    return arrays
