"""Polishing: the steps that are not the method's. They finish the digits, and leave saddles."""

import jax
import jax.numpy as jnp

from jaxopt_notes._core.trees import choose
from jaxopt_notes.curvature.certify import Certificate, History
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.solvers.methods.line_search import HALVINGS, halve_until
from jaxopt_notes.solvers.surface import Surface


def polish(
    surface: Surface,
    here: Sample,
    certificate: Certificate,
    history: History,
    tolerances: Tolerances,
    last: jax.Array,
    wanted: jax.Array,
) -> tuple[Sample, jax.Array]:
    """Go where a probe found a way down, or else take the Newton step, shortened until it helps.

    The ``last`` step is taken whole or not at all. Returns the point and the evaluations.
    """
    step = certificate.step
    # Steps alone would never bring a variable to exactly 0.
    cancelled = abs(here.x + step) <= tolerances.rounding * abs(step)
    dwindled = (abs(here.x) <= tolerances.eps * history.travel) & ~last & ~history.stuck
    step = jnp.where(cancelled | (dwindled & (abs(here.x + step) < abs(here.x))), -here.x, step)

    size = jnp.maximum(abs(here.x), history.travel)
    short = (abs(step) <= tolerances.degenerate * size).all()  # which needs less proof

    # A value near 0 may be what is left of terms as large as the fall.
    noise = here.blur + tolerances.eps * (history.start.value - here.value)
    noise = jnp.where(short, noise, here.noise)

    def improves(there: Sample) -> jax.Array:
        change = there.value - here.value
        flatter = abs(there.gradient @ step) < abs(here.gradient @ step)
        tied = abs(change) <= noise
        return jnp.where(tied, flatter | (not surface.region.smooth), change < 0)

    tries = (wanted & ~certificate.falls) * jnp.where(last, 1, HALVINGS)
    there, evaluations = halve_until(improves, surface, here, step, tries)
    return choose(wanted & certificate.falls, certificate.lower, there), evaluations
