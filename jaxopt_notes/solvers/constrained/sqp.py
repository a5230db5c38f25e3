"""Polishing by Newton steps on the KKT conditions (Nocedal and Wright, 18.1)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes.curvature.certify import Trajectory
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.solvers.constrained.constraints import Constraints
from jaxopt_notes.solvers.constrained.tangent import Linearization, Scales, certify_kkt

STEPS = 10
_STEPS_TO_FIND_THE_ACTIVE_SET = 3


class Setting(NamedTuple):
    constraints: Constraints
    rho: jax.Array  # the penalties, which weigh a multiplier against its constraint's slack
    scales: Scales
    trajectory: Trajectory
    tolerances: Tolerances


class Candidate(NamedTuple):
    x: jax.Array
    y: jax.Array
    error: jax.Array  # the Newton step, and the primal and dual infeasibility, in their scales
    stationary: jax.Array
    minimum: jax.Array  # also with multipliers of the right signs, and no way down
    steps: Any = 0


def polish(
    setting: Setting, x: jax.Array, y: jax.Array, most_steps: jax.Array
) -> tuple[Candidate, jax.Array]:
    """Step for as long as that halves the error. Returns the best point, and the evaluations.

    With 0 steps it only judges the point, and with fewer it does nothing.
    """

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        best, x, y, steps, _ = carry
        found, following = _newton_step(setting, x, y)
        improved = (found.error < best.error / 2) | (found.minimum & ~best.minimum)
        best = optax.tree.where(improved, found._replace(steps=steps), best)
        hopeful = improved | ((steps < _STEPS_TO_FIND_THE_ACTIVE_SET) & ~best.minimum)
        goes_on = hopeful & (following != x).any() & (steps < most_steps)
        return best, following, found.y, steps + 1, goes_on

    no, zero = jnp.array(False), jnp.int32(0)
    unknown = Candidate(x, y, jnp.full((), jnp.inf, x.dtype), no, no, zero)
    best, _, _, evaluations, _ = jax.lax.while_loop(
        lambda carry: carry[4], advance, (unknown, x, y, zero, most_steps >= 0)
    )
    return best, evaluations


def _newton_step(setting: Setting, x: jax.Array, y: jax.Array) -> tuple[Candidate, jax.Array]:
    """The point with better multipliers, and the next one."""
    constraints, rho, scales, trajectory, tolerances = setting
    box, active = constraints.box, constraints.equal | (y + rho * constraints.values(x) > 0)
    local = Linearization.at(constraints, x, y * active, scales)
    free = ~box.active_set(x, local.gradient)
    certificate, change = certify_kkt(constraints, local, active, free, tolerances, trajectory)
    step = jnp.nan_to_num(certificate.step, posinf=0, neginf=0)
    better = constraints.admissible(local.y + change)

    # Bounds and inequalities can only push. This is what they would have to pull.
    slope = local.gradient + local.hessian @ step + change @ local.jacobian
    pull = abs(better - local.y - change) @ abs(local.jacobian)
    pull += abs(box.projected_gradient(x, slope)) * ~free
    dual_feasible = (pull <= local.uncertainty(tolerances.rounding * abs(x), tolerances)).all()
    way_down = certificate.model.curves_down | certificate.falls
    minimum = certificate.stationary & dual_feasible & ~way_down

    violation = constraints.violation(x, better) / scales.constraints
    parts = abs(certificate.step) / scales.variables, pull * scales.variables / scales.objective
    error = jnp.concatenate([*parts, violation]).max()
    return Candidate(x, better, error, certificate.stationary, minimum), box.project(x + step)
