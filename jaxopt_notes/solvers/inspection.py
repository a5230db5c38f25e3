"""Whether a point is a minimum, judged by second derivatives and not by the method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes import _tree
from jaxopt_notes._results import Status
from jaxopt_notes.linalg import cg
from jaxopt_notes.linalg.dense import Modes, matrix_of
from jaxopt_notes.linalg.eigen import ROUNDING
from jaxopt_notes.linalg.lanczos import Product
from jaxopt_notes.solvers.surface import Sample, Surface

DENSE_UP_TO = 64
_NEWTON_PRODUCTS = 500
_PROBE_PRODUCTS = 64


class Inspection(NamedTuple):
    newton_step: jax.Array  # leads downhill, even where the Hessian is indefinite
    reliable: jax.Array  # whether that step is about right
    curves_down: jax.Array
    way_down: jax.Array
    products: jax.Array


def inspect(surface: Surface, here: Sample, probe: bool) -> Inspection:
    """With ``probe``, also look for negative curvature."""
    product, eps = surface.curvature(here)
    if here.x.size > DENSE_UP_TO:
        return _by_products(product, eps, here.gradient, probe)
    modes = Modes.of(matrix_of(product, here.x), eps)
    negative = modes.values < -ROUNDING * modes.rounding
    # A mix of all the ways down breaks every symmetry at once.
    way_down = jnp.where(negative, modes.values * _irregular(here.x), 0) @ modes.vectors
    step = -modes.solve_unsigned(here.gradient)
    return Inspection(
        step, jnp.isfinite(step).all(), probe & negative.any(), way_down, jnp.int32(step.size)
    )


def _irregular(like: jax.Array) -> jax.Array:
    """A fixed vector without structure. Drawing one would take longer to compile than a solver."""
    bits = _tree.scrambled(jnp.arange(1, like.size + 1, dtype=jnp.uint32))
    return bits.astype(like.dtype) / 2.0**31 - 1


def _by_products(product: Product, eps: float, gradient: jax.Array, probe: bool) -> Inspection:
    """Conjugate gradients for the Newton step, and from an irregular vector for the probe.

    Until it meets negative curvature, the residual keeps its component along any direction that
    has some. So a residual below what the start holds of each direction shows that there is none.
    """
    jobs = [(-gradient, eps ** (1 / 3), _NEWTON_PRODUCTS)]
    if probe:
        jobs.append((_irregular(gradient), 1e-3 / gradient.size**0.5, _PROBE_PRODUCTS))
    stacked = jax.tree.map(lambda *parts: jnp.array(parts), *jobs)
    found = jax.lax.map(lambda job: cg.solve(product, *job), stacked)

    negative = found.curvature < -ROUNDING * eps * found.scale.max()
    reliable = _tree.norm(found.residual[0]) <= 0.1 * _tree.norm(gradient)
    step = jnp.where(found.x[0].any(), found.x[0], -gradient)
    way_down = found.direction[found.curvature.argmin()]
    reliable &= found.code[0] != Status.NON_FINITE
    return Inspection(
        step, reliable, probe & negative.any(), way_down, found.steps.sum(dtype=jnp.int32)
    )
