"""Logarithms and exponentials that keep their digits, and their derivatives, at the extremes."""

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees, xla_cpu
from jaxopt_notes.losses._inputs import pick
from jaxopt_notes.losses._reduce import product

_Arrays = tuple[jax.Array, ...]
_HUGE = 2.0**100


def softplus_pair(x: jax.Array) -> _Arrays:
    """log(1 + exp(−x)) and log(1 + exp(x)). Each side of 0 has a smooth formula of its own."""
    positive = x > 0
    tail = jnp.log1p(jnp.exp(jnp.where(positive, -x, x)))
    return tail - jnp.where(positive, 0, x), tail + jnp.where(positive, x, 0)


def softplus(x: jax.Array) -> jax.Array:
    return softplus_pair(x)[1]


def _capped(logits: jax.Array) -> jax.Array:
    """+∞ counts as the largest float, so that it wins outright."""
    return jnp.minimum(logits, jnp.finfo(logits.dtype).max)


def below_largest(logits: jax.Array) -> jax.Array:
    """The logits less the largest of their row, which counts as a constant."""
    shifted = _capped(logits) - _capped(logits.max(-1, keepdims=True))
    return trees.straight_through(logits, shifted)


@jax.custom_jvp
def log_sum_exp(shifted: jax.Array) -> jax.Array:
    """For rows whose largest entry is 0, with full relative accuracy however small the rest is."""
    terms = jnp.exp(shifted)
    rest = jnp.minimum(terms, _HUGE * abs(1 - terms)).sum(-1)  # of those that are not 1
    return jnp.log1p(rest + (jnp.round(terms.sum(-1) - rest) - 1))


@log_sum_exp.defjvp
def _log_sum_exp_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[jax.Array, jax.Array]:
    terms = jnp.exp(*primals)
    return log_sum_exp(*primals), (terms * tangents[0]).sum(-1) / terms.sum(-1)


def _apart(logits: jax.Array, labels: jax.Array, kept: jax.Array | None) -> _Arrays:
    """The label's shifted logit, and the exponentials of the others, which it would swallow."""
    largest = jax.lax.stop_gradient(_capped(logits.max(-1)))
    own, shifted = _capped(pick(logits, labels)) - largest, _capped(logits) - largest[..., None]
    if kept is not None:
        own, shifted = jnp.where(kept, own, 0), jnp.where(kept[..., None], shifted, -jnp.inf)
    return own, xla_cpu.zeroed_at(jnp.exp(shifted), labels)


@jax.custom_jvp
def surprisal(logits: jax.Array, labels: jax.Array, kept: jax.Array | None) -> jax.Array:
    """−log softmax(logits)[label], and 0 for rows that are not ``kept``, whatever they hold."""
    own, others = _apart(logits, labels, kept)
    return jnp.log1p(others.sum(-1) + jnp.expm1(own)) - own


@surprisal.defjvp
def _surprisal_jvp(primals: _Arrays, tangents: _Arrays) -> tuple[jax.Array, jax.Array]:
    own, others = _apart(*primals)
    rest = others.sum(-1)
    change = (others * tangents[0]).sum(-1) - rest * pick(tangents[0], primals[1])
    return surprisal(*primals), change / (rest + jnp.exp(own))


@jax.custom_jvp
def expected(targets: jax.Array, logits: jax.Array) -> jax.Array:
    """Σ target·``below_largest(logits)``. Only 0·∞ needs the slower, guarded sum."""

    def guarded() -> jax.Array:
        return product(targets, below_largest(logits)).sum(-1)

    if not xla_cpu.branch_beats_a_pass(logits):
        return guarded()
    plain = (targets * (logits - logits.max(-1, keepdims=True))).sum(-1)
    return jax.lax.cond(jnp.isnan(plain).any(), guarded, lambda: plain)


expected.defjvps(
    lambda dt, _, t, x: (dt * jnp.where((t == 0) & (x == -jnp.inf), 0, below_largest(x))).sum(-1),
    lambda dx, _, t, x: (t * dx).sum(-1),
)


def _ratio(p: jax.Array, q: jax.Array) -> jax.Array:
    return jnp.where(p == 0, 1, p) / jnp.where(p == 0, 1, q)


def _log_ratio(p: jax.Array, q: jax.Array) -> jax.Array:
    return jnp.where(p == 0, -1, jnp.log(_ratio(p, q)))


@jax.custom_jvp
def relative_entropy(p: jax.Array, q: jax.Array) -> jax.Array:
    """p·log(p / q), which is 0 and flat where p is 0."""
    return p * _log_ratio(p, q)


relative_entropy.defjvps(
    lambda dp, _, p, q: dp * (_log_ratio(p, q) + 1),
    lambda dq, _, p, q: -dq * jnp.where(p == 0, 0, _ratio(p, q)),
)
