"""Weighting and reduction, and the one place where losses are compiled."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees, xla_cpu
from jaxopt_notes._core.compilation import lenient
from jaxopt_notes._core.forms import marked_mean
from jaxopt_notes.losses._inputs import WEIGHTS, ArrayLike, array

Reduction = Literal["mean", "sum", "none"]


class Counted(NamedTuple):
    """What a formula returns when its examples do not each count as 1 in the mean."""

    losses: jax.Array
    counts: jax.Array


@lenient
def reduced(
    formula: Callable[..., jax.Array | Counted],
    inputs: list[Any],
    weights: ArrayLike,
    reduction: Reduction,
    *,
    degree: int = 0,
    **settings: Any,
) -> jax.Array:
    """Compute ``formula(*inputs, **settings)`` in float32 or wider, then weigh and reduce it.

    The inputs share their leading axes with the losses. A formula that scales as a power of its
    inputs states that ``degree``; it may also be given complex inputs if the degree is 2.
    """
    checks.one_of("reduction", reduction, ("mean", "sum", "none"))
    if degree != 2 and any(map(trees.is_complex, inputs)):
        raise TypeError("this loss needs real inputs; only mse takes complex ones")
    if weights is not None:
        weights = WEIGHTS("weights", array(weights, "weights"))
    return _reduced(formula, reduction, degree, inputs, weights, settings)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _reduced(
    formula: Callable[..., Any],
    reduction: Reduction,
    degree: int,
    inputs: list[jax.Array],
    weights: jax.Array | None,
    settings: dict[str, Any],
) -> jax.Array:
    inputs = [trees.widen(x) if trees.is_float(x) or x is inputs[0] else x for x in inputs]
    formula = functools.partial(formula, **settings)
    if weights is not None:
        shape = jax.tree.leaves(jax.eval_shape(formula, *inputs))[0].shape
        weights = _aligned(trees.in_precision_of(weights, inputs[0]), shape)
        inputs = [_excused(x, weights) for x in inputs]

    scale: Any = 1.0
    if weights is not None and reduction == "mean":  # which does not depend on the weights' scale
        scale = trees.reciprocal_scale(weights.max(initial=0))

    def terms(*inputs: jax.Array) -> tuple[jax.Array, Any]:
        """Weighted losses, and their total weight."""
        outcome = formula(*inputs)
        losses, counts = outcome if isinstance(outcome, Counted) else (outcome, None)
        if weights is not None:
            factor = weights * scale
            losses = factor * _excused(losses, factor)
            counts = jnp.broadcast_to(factor if counts is None else factor * counts, losses.shape)
        return losses, float(losses.size) if counts is None else counts.sum()

    if reduction != "mean":
        losses, _ = terms(*inputs)
        return losses if reduction == "none" else losses.sum()
    losses, weight = terms(*inputs)
    divisor = max(weight, 1.0) if isinstance(weight, float) else trees.nonzero(weight)
    mean = losses.sum() / divisor

    # If the sum overflows, the terms are divided first; if they may overflow too, the inputs are.
    plain, losses, divisor, inputs = jax.lax.stop_gradient((mean, losses, divisor, inputs))

    def without_overflow() -> jax.Array:
        unit = 2.0**32
        scaled = terms(*[x / unit for x in inputs])[0] if degree else losses
        return (scaled / divisor).sum() * unit**degree

    if xla_cpu.branch_beats_a_pass(losses):
        safe = jax.lax.cond(jnp.isfinite(plain), lambda: plain, without_overflow)
    else:
        safe = jnp.where(jnp.isfinite(plain), plain, without_overflow())
    return marked_mean(
        trees.straight_through(mean, safe), trees.in_precision_of(weight / scale, mean)
    )


def weighted_mean(values: ArrayLike, weights: ArrayLike = None) -> jax.Array:
    """Σ weight·value / Σ weight, for a loss of your own. The weights may be a mask.

    Like the mean in any loss here, it is combined over batches by its weights and not by rows.

    Args:
        values: The numbers to average.

    >>> print(jn.losses.weighted_mean([1.0, 2.0, jnp.nan], [True, True, False]))
    1.5
    """
    return reduced(jnp.positive, [array(values, "values")], weights, "mean")


def _aligned(weights: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Weights for the leading axes of losses of the given shape, ready to broadcast."""
    padded = _padded(weights, len(shape))
    if weights.ndim > len(shape) or any(
        w not in (1, n) for w, n in zip(padded.shape, shape, strict=True)
    ):
        raise ValueError(
            f"weights of shape {weights.shape} do not match the leading axes of the losses {shape}"
        )
    return padded


def _padded(x: jax.Array, rank: int) -> jax.Array:
    return x.reshape(x.shape + (1,) * (rank - x.ndim))


def _excused(x: jax.Array, weights: jax.Array) -> jax.Array:
    """``x`` without NaN or infinity where the weight is 0, so that padding may hold anything."""
    if not trees.is_float(x):
        return x
    return jnp.where(_padded(weights == 0, x.ndim) & ~jnp.isfinite(x), 0, x)


def product(weight: jax.Array, x: jax.Array) -> jax.Array:
    """weight·x, where 0·∞ is 0 in the value and in every derivative."""
    return weight * jnp.where((weight == 0) & jnp.isinf(x), 0, x)
