"""Polishing: the steps that are not the method's. They finish the digits, and leave saddles."""

import jax
import jax.numpy as jnp

from jaxopt_notes.curvature.certify import Certificate, Trajectory
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.solvers.methods.line_search import halve_until
from jaxopt_notes.solvers.surface import Surface


def polish(
    surface: Surface,
    here: Sample,
    certificate: Certificate,
    trajectory: Trajectory,
    tolerances: Tolerances,
    tries: jax.Array,
) -> tuple[Sample, jax.Array]:
    """Go where a probe found a way down, or else take the Newton step, shortened until it helps.

    Returns the point and the evaluations.
    """
    # Steps alone would never bring a variable to exactly 0.
    step, landing = certificate.step, abs(here.x + certificate.step)
    cancelled = landing <= tolerances.rounding * abs(step)
    dwindling = (landing < abs(here.x)) & (abs(here.x) <= tolerances.eps * trajectory.travel)
    step = jnp.where(cancelled | (dwindling & (tries > 1) & ~trajectory.stalled), -here.x, step)

    # A short step needs less proof. A value near 0 may be what is left of much larger terms.
    short = (abs(step) <= tolerances.degenerate * trajectory.sizes(here.x)).all()
    noise = jnp.where(
        short, here.cancellation + tolerances.eps * trajectory.descent(here), here.noise
    )

    def improves(there: Sample) -> jax.Array:
        change = there.value - here.value
        flatter = abs(there.gradient @ step) < abs(here.gradient @ step)
        better = jnp.where(abs(change) <= noise, flatter | (not surface.region.smooth), change < 0)
        return better | certificate.falls

    way = jnp.where(certificate.falls, certificate.way_down, step)
    return halve_until(improves, surface, here, way, tries)
