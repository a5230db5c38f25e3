"""Logarithms and exponentials that keep their digits, and their derivatives, at the extremes."""

import jax
import jax.numpy as jnp

from jaxopt_notes.losses._inputs import one_hot, pick
from jaxopt_notes.losses._reduce import LARGE

_Arrays = tuple[jax.Array, ...]
_HUGE = 2.0**100


def softplus_pair(x: jax.Array) -> _Arrays:
    """log(1 + exp(−x)) and log(1 + exp(x)). Each side of 0 has a smooth formula of its own."""
    positive = x > 0
    tail = jnp.log1p(jnp.exp(jnp.where(positive, -x, x)))
    return tail - jnp.where(positive, 0, x), tail + jnp.where(positive, x, 0)


def softplus(x: jax.Array) -> jax.Array:
    return softplus_pair(x)[1]


def step(x: jax.Array) -> jax.Array:
    """1 for x > 0 and 0 for x = 0. On a CPU, XLA fuses arithmetic into a sum, but not a select."""
    return jax.lax.stop_gradient(jnp.minimum(x * (1 / jnp.finfo(x.dtype).tiny), 1))


def _capped(logits: jax.Array) -> jax.Array:
    """+∞ counts as the largest float, so that it wins outright."""
    return jnp.minimum(logits, jnp.finfo(logits.dtype).max)


@jax.custom_jvp
def log_softmax(logits: jax.Array) -> jax.Array:
    """Log-probabilities, with full relative accuracy even for a probability close to 1."""
    shifted = _capped(logits) - _capped(logits.max(-1, keepdims=True))
    below = step(-shifted)
    others = (jnp.exp(shifted) * below).sum(-1, keepdims=True)
    return shifted - jnp.log1p(others + ((1 - below).sum(-1, keepdims=True) - 1))


@log_softmax.defjvp
def _log_softmax_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[jax.Array, jax.Array]:
    logs = log_softmax(*primals)
    return logs, tangents[0] - (jnp.exp(logs) * tangents[0]).sum(-1, keepdims=True)


def surprisal(logits: jax.Array, labels: jax.Array, kept: jax.Array | None) -> jax.Array:
    """−log softmax(logits)[label], and 0 for rows that are not ``kept``, whatever they hold."""
    if logits.shape[-1] > 2**24:
        raise ValueError("cross_entropy takes at most 2²⁴ classes; sample them with nce")
    return _surprisal(logits, labels.astype(int), kept)[0]


@jax.custom_jvp
def _surprisal(logits: jax.Array, labels: jax.Array, kept: jax.Array | None) -> _Arrays:
    """The loss, a shift for each row, and log Σ exp(logits − shift)."""
    own = _capped(pick(logits, labels))
    kept = jnp.ones(labels.shape, bool) if kept is None else kept

    def others(logits: jax.Array, shift: jax.Array) -> jax.Array:
        """The other classes are summed without the label, whose term would swallow small ones."""
        classes = jnp.arange(logits.shape[-1], dtype=logits.dtype)
        ceiling = abs(_HUGE * classes - _HUGE * labels.astype(logits.dtype)[..., None])
        return jnp.minimum(jnp.exp(logits - shift[..., None]), ceiling).sum(-1)

    def from_largest() -> _Arrays:
        largest = _capped(logits.max(-1))
        return largest, others(_capped(logits), largest)

    if logits.size < LARGE:
        shift, rest = from_largest()
    else:
        # Shifting by the label's logit saves the pass for the largest, and only a loss above 69
        # reaches the ceiling.
        quick = others(logits, own)
        fits = ((quick < _HUGE) | ~kept).all()
        shift, rest = jax.lax.cond(fits, lambda: (own, quick), from_largest)
    log_sum = jnp.log1p(rest + jnp.expm1(own - shift))
    loss = log_sum + (shift - own)
    return tuple(jnp.where(kept, x, 0) for x in (loss, shift, log_sum))


@_surprisal.defjvp
def _surprisal_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[_Arrays, _Arrays]:
    logits, labels, kept = primals
    loss, shift, log_sum = outputs = _surprisal(*primals)
    shifted = _capped(logits) - shift[..., None]
    if kept is not None:
        shifted = jnp.where(kept[..., None], shifted, -jnp.inf)
    is_label, others = one_hot(labels, logits.shape[-1]), jnp.exp(shifted - log_sum[..., None])
    change = (jnp.where(is_label, jnp.expm1(-loss)[..., None], others) * tangents[0]).sum(-1)
    return outputs, (change, jnp.zeros_like(shift), change + pick(tangents[0], labels))
