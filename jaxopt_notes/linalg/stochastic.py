"""Estimates of a symmetric matrix's spectrum and diagonal from random ±1 probes."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes.linalg import eigen, lanczos
from jaxopt_notes.linalg.lanczos import Product


def quadrature(
    product: Product, like: jax.Array, steps: int, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Nodes and weights of the Gauss rule for the spectrum, as one probe sees it.

    There is no reorthogonalization: without it, copies of a node appear, but share its weight.
    So the memory is three vectors, whatever the number of steps.
    """

    def step(carry: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], tuple[Any, Any]]:
        previous, current, beta, scale = carry
        image = product(current) - beta * previous
        alpha = (image * current).sum()
        image -= alpha * current
        beta = trees.norm(image)
        scale = jnp.maximum(scale, jnp.maximum(abs(alpha), beta))
        # After a breakdown the rule is exact, and all further rows are zero.
        ended = beta <= eigen.ROUNDING * lanczos.resolution(scale)
        following = jnp.where(ended, 0, image / trees.nonzero(beta))
        beta = jnp.where(ended, 0, beta)
        return (current, following, beta, scale), (alpha, beta)

    probe = jax.random.rademacher(key, like.shape, like.dtype) / like.size**0.5
    zero = jnp.zeros((), like.dtype)
    _, (alphas, betas) = jax.lax.scan(step, (0 * probe, probe, zero, zero), length=steps)
    tridiagonal = jnp.diag(alphas) + jnp.diag(betas[:-1], 1) + jnp.diag(betas[:-1], -1)
    nodes, vectors = eigen.eigh(tridiagonal)
    weights = vectors[:, 0] ** 2
    return jnp.where(weights == 0, nodes[weights.argmax()], nodes), weights


def diagonal_and_trace(
    product: Product, like: jax.Array, probes: int, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Hutchinson's estimate of the diagonal with the trace appended, and the standard errors."""

    def step(carry: tuple[jax.Array, jax.Array], seen: jax.Array) -> tuple[Any, None]:
        mean, spread = carry  # Welford's update, on the root so that no square overflows
        probe = jax.random.rademacher(jax.random.fold_in(key, seen), like.shape, like.dtype)
        sample = probe * product(probe)
        change = jnp.append(sample, sample.sum()) - mean
        count = (seen + 1).astype(like.dtype)
        return (mean + change / count, jnp.hypot(spread, change * jnp.sqrt(1 - 1 / count))), None

    zeros = jnp.zeros(like.size + 1, like.dtype)
    (mean, spread), _ = jax.lax.scan(step, (zeros, zeros), jnp.arange(probes))
    return mean, spread / (probes * (probes - 1)) ** 0.5
