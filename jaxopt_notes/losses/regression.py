"""Losses on the residual r = prediction − target, averaged over all elements."""

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees
from jaxopt_notes.losses._inputs import ArrayLike, alike
from jaxopt_notes.losses._reduce import Reduction, reduced


def mse(
    predictions: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """Mean squared error: |r|².

    >>> print(jn.losses.mse([1, 2], [1, 5]))
    4.5
    """
    pair = alike(predictions=predictions, targets=targets)
    return reduced(_squared, pair, weights, reduction, degree=2)


def _squared(predictions: jax.Array, targets: jax.Array) -> jax.Array:
    return trees.abs_square(predictions - targets)


def mae(
    predictions: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """Mean absolute error: |r|, with gradient 0 at 0.

    >>> print(jn.losses.mae([1, 2], [2, 0]))
    1.5
    """
    pair = alike(predictions=predictions, targets=targets)
    return reduced(_absolute, pair, weights, reduction, degree=1)


def _absolute(predictions: jax.Array, targets: jax.Array) -> jax.Array:
    return trees.magnitude(predictions - targets)


def mbe(
    predictions: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """Mean bias error: r. It measures a model, but has no minimum to train for.

    >>> print(jn.losses.mbe([1, 2], [2, 0]))
    0.5
    """
    pair = alike(predictions=predictions, targets=targets)
    return reduced(jnp.subtract, pair, weights, reduction, degree=1)


def huber(
    predictions: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
    *,
    delta: float = 1.0,
) -> jax.Array:
    """Huber's loss: r²/2 up to |r| = δ, and δ·(|r| − δ/2) beyond.

    https://doi.org/10.1214/aoms/1177703732

    >>> print(jn.losses.huber([0.5, 3], [0, 0], reduction="none"))
    [0.125 2.5  ]
    """
    pair = alike(predictions=predictions, targets=targets)
    return reduced(_huber, pair, weights, reduction, delta=checks.positive("delta", delta))


def _huber(predictions: jax.Array, targets: jax.Array, delta: jax.Array) -> jax.Array:
    r = predictions - targets
    slope = jnp.where(abs(r) < delta, r, jnp.sign(r) * delta)
    return slope * (r - slope / 2)


def smooth_l1(
    predictions: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
    *,
    beta: float = 1.0,
) -> jax.Array:
    """Huber's loss with slope 1: r²/2β up to |r| = β, and |r| − β/2 beyond. β = 0 gives ``mae``.

    Args:
        beta: β.

    >>> print(jn.losses.smooth_l1([1, 3], [0, 0], reduction="none", beta=2))
    [0.25 2.  ]
    """
    pair = alike(predictions=predictions, targets=targets)
    return reduced(_smooth_l1, pair, weights, reduction, beta=checks.non_negative("beta", beta))


def _smooth_l1(predictions: jax.Array, targets: jax.Array, beta: jax.Array) -> jax.Array:
    r = predictions - targets
    inside = abs(r) < beta
    slope = jnp.where(inside, jnp.where(inside, r, 0) / trees.nonzero(beta), jnp.sign(r))
    return slope * (r - slope * beta / 2)


def pseudo_huber(
    predictions: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike = None,
    reduction: Reduction = "mean",
    *,
    delta: float = 1.0,
) -> jax.Array:
    """A smooth Huber loss: δ²·(√(1 + (r/δ)²) − 1), accurate for tiny and for huge r.

    >>> print(f"{jn.losses.pseudo_huber(1e-10, 0.0):.3g}")
    5e-21
    """
    pair = alike(predictions=predictions, targets=targets)
    return reduced(_pseudo_huber, pair, weights, reduction, delta=checks.positive("delta", delta))


def _pseudo_huber(predictions: jax.Array, targets: jax.Array, delta: jax.Array) -> jax.Array:
    # The same as δ·r² / (√(r² + δ²) + δ), which has no cancellation.
    r = predictions - targets
    per_unit = trees.reciprocal_scale(jnp.maximum(abs(r), delta))
    a, b = r * per_unit, delta * per_unit
    return delta * (a / (jnp.sqrt(a * a + b * b) + b)) * r
