"""Losses that score each label against a few sampled classes instead of the whole vocabulary.

The score of class c is ``embeddings @ table[c] + bias[c]``. One draw of negatives, made with
replacement, serves the whole batch, so time and memory grow with batch × ``num_sampled``.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.checks import Seed
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes.losses import _inputs
from jaxopt_notes.losses._inputs import WEIGHTS, ArrayLike
from jaxopt_notes.losses._reduce import Reduction, reduced
from jaxopt_notes.losses._stable import softplus


class _Vocabulary(NamedTuple):
    table: jax.Array
    bias: jax.Array | None
    noise: jax.Array | None

    def probability(self, ids: jax.Array) -> jax.Array:
        """The chance that the noise draws each of ``ids``."""
        if self.noise is None:
            return jnp.log1p(1 / (ids.astype(float) + 1)) / math.log1p(len(self.table))
        noise = trees.widen(self.noise)
        return noise[ids] / noise.sum()

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        size = len(self.table)
        if self.noise is None:
            ids = jnp.expm1(jax.random.uniform(key, (count,)) * math.log1p(size))
            return jnp.minimum(ids.astype(int), size - 1)
        return jax.random.choice(key, size, (count,), p=trees.widen(self.noise))

    def scores(self, x: jax.Array, labels: jax.Array, drawn: jax.Array) -> tuple[Any, Any]:
        own = (x * trees.widen(self.table[labels])).sum(-1)
        others = x @ trees.widen(self.table[drawn]).T
        if self.bias is None:
            return own, others
        return own + self.bias[labels], others + self.bias[drawn]


_draw = compiled(_Vocabulary.draw)


def nce(
    embeddings: ArrayLike,
    labels: ArrayLike,
    table: ArrayLike,
    bias: ArrayLike = None,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
    *,
    num_sampled: int,
    key: Seed,
    noise: ArrayLike = None,
) -> jax.Array:
    """Noise-contrastive estimation: scores become log-probabilities (Mnih and Teh, 2012).

    With k negatives from the noise q and Δ = score − log(k·q), the loss is −log σ(Δ) for the
    label plus −log σ(−Δ) for each negative. A negative that happens to be the label is removed.
    That alone would drive exp(score) to p / (1 − p), so the expected value of the removed terms
    is added back, which keeps the estimate unbiased and normalized.

    Args:
        table: One output vector for each class.
        key: Needs to be fresh at each step, and so has no default.
        noise: Probabilities or counts of the classes. The default is log-uniform,
            q(c) ∝ log((c + 2) / (c + 1)), which suits classes sorted by falling frequency.

    https://arxiv.org/abs/1206.6426

    >>> table = jnp.zeros((50_000, 8))
    >>> jn.losses.nce(jnp.ones((2, 8)), [7, 31], table, num_sampled=64, key=0).shape
    ()
    """
    vocabulary = _vocabulary(table, bias, noise)
    return _sampled(_nce, embeddings, labels, vocabulary, num_sampled, key, weights, reduction)


def _nce(x: jax.Array, labels: jax.Array, vocabulary: _Vocabulary, drawn: jax.Array) -> jax.Array:
    ids = labels.astype(int)
    own, others = vocabulary.scores(x, ids, drawn)
    hits = len(drawn) * vocabulary.probability(ids)  # as many as are expected
    own = own - jnp.log(jnp.where(hits > 0, hits, jnp.nan))
    others = others - jnp.log(len(drawn) * vocabulary.probability(drawn))
    losses = _contrast(own, others, ids, drawn) + hits * softplus(own)
    return losses * _inputs.nan_unless_class(labels, len(vocabulary.table))


def negative_sampling(
    embeddings: ArrayLike,
    labels: ArrayLike,
    table: ArrayLike,
    bias: ArrayLike = None,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
    *,
    num_sampled: int,
    key: Seed,
    noise: ArrayLike = None,
) -> jax.Array:
    """word2vec's loss: −log σ(score of the label) − Σ log σ(−score of a negative).

    The arguments are those of ``nce``. There is no correction, so it learns embeddings but not
    probabilities. word2vec's noise is ``counts ** 0.75`` (Mikolov et al., 2013).

    https://arxiv.org/abs/1310.4546

    >>> table, noise = jnp.zeros((2, 8)), [0, 1]
    >>> print(jn.losses.negative_sampling(jnp.ones(8), 0, table, num_sampled=1, key=0, noise=noise))
    1.3862944
    """
    vocabulary = _vocabulary(table, bias, noise)
    return _sampled(_word2vec, embeddings, labels, vocabulary, num_sampled, key, weights, reduction)


def _word2vec(
    x: jax.Array, labels: jax.Array, vocabulary: _Vocabulary, drawn: jax.Array
) -> jax.Array:
    ids = labels.astype(int)
    losses = _contrast(*vocabulary.scores(x, ids, drawn), ids, drawn)
    validity = _inputs.nan_unless_class(labels, len(vocabulary.table))
    return losses * validity * jnp.where(vocabulary.probability(drawn[0]) > 0, 1, jnp.nan)


def _contrast(own: jax.Array, others: jax.Array, labels: jax.Array, drawn: jax.Array) -> jax.Array:
    return softplus(-own) + jnp.where(drawn == labels[..., None], 0, softplus(others)).sum(-1)


def _vocabulary(table: ArrayLike, bias: ArrayLike, noise: ArrayLike) -> _Vocabulary:
    table = _inputs.array(table, "table")
    bias, noise = (
        None if x is None else _inputs.array(x, name)
        for name, x in (("bias", bias), ("noise", noise))
    )
    for name, x in (("bias", bias), ("noise", noise)):
        if x is not None and x.shape != table.shape[:1]:
            raise ValueError(
                f"{name} {x.shape} needs one entry for each row of table {table.shape}"
            )
    if noise is not None:
        noise = WEIGHTS("noise", noise)
        _inputs.Domain("above 0 somewhere", lambda q: q.max(keepdims=True) > 0)("noise", noise)
    return _Vocabulary(table, bias, noise)


def _sampled(
    formula: Callable[..., jax.Array],
    embeddings: ArrayLike,
    labels: ArrayLike,
    vocabulary: _Vocabulary,
    num_sampled: int,
    key: Seed,
    weights: ArrayLike,
    reduction: Reduction,
) -> jax.Array:
    embeddings, labels = _inputs.per_row("embeddings", embeddings, labels)
    if vocabulary.table.shape[1:] != embeddings.shape[-1:]:
        raise ValueError(
            f"table {vocabulary.table.shape} needs rows as long as embeddings {embeddings.shape}"
        )
    _inputs.class_ids(labels, len(vocabulary.table))
    drawn = _draw(vocabulary, checks.as_key("key", key), checks.count("num_sampled", num_sampled))
    inputs = [embeddings, labels]
    return reduced(formula, inputs, weights, reduction, vocabulary=vocabulary, drawn=drawn)
