"""Logarithms and exponentials that keep their digits, and their derivatives, at the extremes."""

import jax
import jax.numpy as jnp

from jaxopt_notes.losses._inputs import one_hot, pick

_Arrays = tuple[jax.Array, ...]


@jax.custom_jvp
def softplus(x: jax.Array) -> jax.Array:
    """log(1 + exp(x))."""
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-abs(x)))


softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


def _shifted(logits: jax.Array) -> jax.Array:
    """Logits whose largest is 0. +∞ counts as the largest float, so that it wins outright."""
    logits = jnp.minimum(logits, jnp.finfo(logits.dtype).max)
    return logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))


@jax.custom_jvp
def log_softmax(logits: jax.Array) -> jax.Array:
    """Log-probabilities, with full relative accuracy even for a probability close to 1."""
    shifted = _shifted(logits)
    below = jnp.where(shifted == 0, 0, jnp.exp(shifted)).sum(-1, keepdims=True)
    ties = (shifted == 0).sum(-1, keepdims=True, dtype=logits.dtype) - 1
    return shifted - jnp.log1p(below + ties)


@log_softmax.defjvp
def _log_softmax_jvp(primals: _Arrays, tangents: _Arrays) -> _Arrays:
    logs = log_softmax(*primals)
    return logs, tangents[0] - (jnp.exp(logs) * tangents[0]).sum(-1, keepdims=True)


def _surprisal_and_gradient(logits: jax.Array, labels: jax.Array) -> _Arrays:
    shifted, is_label = _shifted(logits), one_hot(labels, logits.shape[-1])
    # The other classes are summed apart from the label, whose term would swallow small ones.
    others = jnp.exp(jnp.where(is_label, -jnp.inf, shifted))
    rest, own = others.sum(-1), pick(shifted, labels)
    excess = jnp.where(is_label, -rest[..., None], others) / (rest + jnp.exp(own))[..., None]
    return jnp.log1p(rest + jnp.expm1(own)) - own, excess


@jax.custom_jvp
def surprisal(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """−log softmax(logits)[label], without forming the log-probabilities of the other classes."""
    return _surprisal_and_gradient(logits, labels)[0]


@surprisal.defjvp
def _surprisal_jvp(primals: _Arrays, tangents: _Arrays) -> _Arrays:
    value, gradient = _surprisal_and_gradient(*primals)
    return value, (gradient * tangents[0]).sum(-1)
