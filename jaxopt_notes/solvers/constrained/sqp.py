"""Certifying a constrained point, and polishing it by Newton steps on its KKT conditions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core.trees import choose
from jaxopt_notes.curvature.certify import History, certify
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg import newton
from jaxopt_notes.solvers.constrained.constraints import Constraints
from jaxopt_notes.solvers.constrained.tangent import Linearization, Scales, tangent_system
from jaxopt_notes.solvers.surface import Surface

STEPS = 10


class Candidate(NamedTuple):
    x: jax.Array
    y: jax.Array
    error: jax.Array  # the Newton step and the violation, in their scales
    stationary: jax.Array
    minimum: jax.Array  # also with multipliers of the right signs, and no way down
    steps: jax.Array


def polish(
    constraints: Constraints,
    x: jax.Array,
    y: jax.Array,
    penalties: jax.Array,
    scales: Scales,
    history: History,
    tolerances: Tolerances,
    most_steps: jax.Array,
) -> tuple[Candidate, jax.Array]:
    """Step for as long as that halves the error. Returns the best point, and the evaluations."""
    box = constraints.box

    def examine(x: jax.Array, y: jax.Array, steps: jax.Array) -> tuple[Candidate, jax.Array]:
        """The point with better multipliers, and the next one."""
        active = constraints.equal | (y + penalties * constraints.values(x) > 0)
        y = y * active
        local = Linearization.at(constraints, x, y, scales)
        free = ~box.active_set(x, local.gradient)
        system, normals = tangent_system(local, active, free, tolerances)
        model = newton.solve(system, local.eps, "search", dense=True)
        sample = Surface(lambda x: constraints.lagrangian(x, y), region=box).sample
        here = history.start._replace(x=x, value=constraints.lagrangian(x, y))
        certificate = certify(sample, here, system, model, tolerances, history)

        step = jnp.nan_to_num(certificate.step, posinf=0, neginf=0)
        slope = local.gradient + local.hessian @ step
        change = normals.solve(-local.units * free * slope) * active
        better = constraints.admissible(y + change)
        # What the bounds and inequalities would have to pull, when they can only push.
        pull = abs(better - y - change) @ abs(local.jacobian)
        pull += abs(box.projected_gradient(x, slope + change @ local.jacobian)) * ~free
        pushing = (pull <= local.uncertainty(tolerances.rounding * abs(x), tolerances)).all()
        minimum = certificate.stationary & pushing & ~model.curves_down & ~certificate.falls
        violation = constraints.violation(x, better) / scales.constraints
        error = jnp.append(abs(certificate.step) / scales.variables, violation).max()
        candidate = Candidate(x, better, error, certificate.stationary, minimum, steps)
        return candidate, box.project(x + step)

    def advance(carry: tuple) -> tuple:
        best, x, y, steps, _ = carry
        found, following = examine(x, y, steps)
        improved = (found.error < best.error / 2) | (found.minimum & ~best.minimum)
        best = choose(improved, found, best)
        # The first steps may have to find the active set.
        going = (improved | ((steps < 3) & ~best.minimum)) & (following != x).any()
        return best, following, found.y, steps + 1, going & (steps < most_steps)

    no, zero = jnp.array(False), jnp.int32(0)
    unknown = Candidate(x, y, jnp.full((), jnp.inf, x.dtype), no, no, zero)
    best, _, _, evaluations, _ = jax.lax.while_loop(
        lambda carry: carry[4], advance, (unknown, x, y, zero, most_steps >= 0)
    )
    return best, evaluations
