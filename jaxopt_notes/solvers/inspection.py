"""Whether a point is a minimum, judged by second derivatives and not by the method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import Status
from jaxopt_notes.linalg import cg
from jaxopt_notes.linalg.dense import Modes, matrix_of
from jaxopt_notes.linalg.eigen import ROUNDING
from jaxopt_notes.linalg.lanczos import irregular
from jaxopt_notes.solvers.regions import NewtonSystem
from jaxopt_notes.solvers.surface import Surface

DENSE_UP_TO = 64
_NEWTON_PRODUCTS = 500
_PROBE_PRODUCTS = 64


class Inspection(NamedTuple):
    newton_step: jax.Array  # leads downhill, even where the Hessian is indefinite
    reliable: jax.Array  # whether that step is about right
    curves_down: jax.Array
    way_down: jax.Array
    products: jax.Array
    gain: jax.Array | float = 0.0  # how much the step would lower the objective


def inspect(surface: Surface, x: jax.Array, probe: bool, interior: jax.Array) -> Inspection:
    """With ``probe``, also look for negative curvature; with ``interior``, only off the bounds."""
    system, eps = surface.newton_system(x, interior)
    found = (_by_products if x.size > DENSE_UP_TO else _by_matrix)(system, eps, probe)
    return found._replace(
        newton_step=system.offset + system.lift(found.newton_step),
        way_down=system.lift(found.way_down),
        gain=system.offset_gain - system.gradient @ found.newton_step / 2,
    )


def _by_matrix(system: NewtonSystem, eps: float, probe: bool) -> Inspection:
    gradient = system.gradient
    modes = Modes.of(matrix_of(system.product, gradient), eps)
    negative = modes.values < -ROUNDING * modes.rounding
    # A mix of all the ways down breaks every symmetry at once.
    way_down = jnp.where(negative, modes.values * irregular(gradient), 0) @ modes.vectors
    step = -modes.solve_unsigned(gradient)
    return Inspection(
        step, jnp.isfinite(step).all(), probe & negative.any(), way_down, jnp.int32(step.size)
    )


def _by_products(system: NewtonSystem, eps: float, probe: bool) -> Inspection:
    """Conjugate gradients for the Newton step, and from an irregular vector for the probe.

    Until it meets negative curvature, the residual keeps its component along any direction that
    has some. So a residual below what the start holds of each direction shows that there is none.
    """
    product, gradient = system.product, system.gradient
    jobs = [(-gradient, eps ** (1 / 3), _NEWTON_PRODUCTS)]
    if probe:
        start = system.lift(irregular(gradient))
        jobs.append((start, 1e-3 / gradient.size**0.5, _PROBE_PRODUCTS))
    stacked = jax.tree.map(lambda *parts: jnp.array(parts), *jobs)
    found = jax.lax.map(lambda job: cg.solve(product, *job), stacked)

    negative = found.curvature < -ROUNDING * eps * found.scale.max()
    reliable = trees.norm(found.residual[0]) <= 0.1 * trees.norm(gradient)
    step = jnp.where(found.x[0].any(), found.x[0], -gradient)
    way_down = found.direction[found.curvature.argmin()]
    finite = (found.code != Status.NON_FINITE).all()
    step, reliable = jnp.where(finite, step, jnp.nan), reliable & finite
    return Inspection(
        step, reliable, probe & negative.any(), way_down, found.steps.sum(dtype=jnp.int32)
    )
