"""When a run ends, and with which status."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import Status
from jaxopt_notes.curvature.certify import Certificate, Trajectory
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import DRIFT, FAR, VISIBLE, Tolerances
from jaxopt_notes.linalg.dense import STEP, is_dense

RUNNING = -1
_MOST_STALLS = 3  # one round to try each of: a second look, the interior of the bounds, a last look


def first_of(*cases: tuple[Any, Any]) -> jax.Array:
    """The status of the first pair (condition, status) that holds, or else RUNNING."""
    conditions, codes = zip(*cases, strict=True)
    return jnp.select(conditions, codes, RUNNING).astype(jnp.int32)


class Progress(NamedTuple):
    """How a run has gone so far."""

    start: Sample
    travel: jax.Array  # the farthest that each variable has been from its start
    useful_travel: jax.Array  # the same, at the latest step that lowered f
    value: jax.Array  # the lowest at the end of a round
    decrease: jax.Array  # as the last certificate predicted it
    stalls: jax.Array  # rounds in a row in which neither of those fell

    @classmethod
    def at(cls, start: Sample, travel: jax.Array) -> "Progress":
        unknown = jnp.full_like(start.value, jnp.inf)
        return cls(start, travel, travel, unknown, unknown, jnp.int32(0))

    @property
    def trajectory(self) -> Trajectory:
        return Trajectory(self.start, self.travel, self.stalls > 0)

    @property
    def has_drifted(self) -> jax.Array:
        """Whether the run has gone on for a long way without lowering f."""
        return (self.travel > (1 + DRIFT) * self.useful_travel).any()

    def is_improved_by(self, here: Sample, decrease: jax.Array) -> jax.Array:
        return (decrease < self.decrease / 2) | (here.value < self.value - here.noise)

    def after_step(self, here: Sample, there: Sample, tolerances: Tolerances) -> "Progress":
        travel = jnp.maximum(self.travel, abs(there.x - self.start.x))
        fall, descent, left = (
            here.value - there.value,
            self.trajectory.descent(there),
            abs(there.value),
        )
        # Toward a value of 0, each step may take much of what is left, and still next to nothing.
        reference = jnp.where(fall >= DRIFT * left, descent, jnp.minimum(descent, left))
        useful = jnp.where(fall > tolerances.cancellation * reference, travel, self.useful_travel)
        return self._replace(travel=travel, useful_travel=useful)

    def after_round(self, there: Sample, certificate: Certificate, slow: jax.Array) -> "Progress":
        decrease = certificate.decrease
        improved = self.is_improved_by(there, decrease) & ~jnp.isnan(decrease)
        stalled = (slow | certificate.stationary) & ~improved
        stalls = jnp.where(stalled, self.stalls + 1, 0)
        return self._replace(
            value=jnp.fmin(self.value, there.value), decrease=decrease, stalls=stalls
        )


def status(
    here: Sample, certificate: Certificate, progress: Progress, tolerances: Tolerances
) -> jax.Array:
    """The status that a certificate supports, or RUNNING."""
    # Negative curvature along which f does not fall is blocked, or is that of a symmetry.
    way_down = certificate.falls | (certificate.model.curves_down & (progress.stalls == 0))
    stalled = progress.stalls >= _MOST_STALLS
    converged = stalled | _has_converged(here, certificate, progress, tolerances)
    solved = certificate.stationary & converged & ~way_down
    # At a kink the predicted decrease is so large that the probes take anything for level.
    kink = certificate.decrease > abs(here.value) + progress.trajectory.descent(here)
    # A method that never moved, though there is much to gain, has met no plateau either.
    unmoved = ~progress.travel.any() & (certificate.decrease > VISIBLE * abs(here.value))
    halted = solved | (stalled & ~kink & ~unmoved)
    # On a tail like that of exp(−x), Newton's steps stay long while their decrease fades.
    fading = ~certificate.stationary & (certificate.decrease <= here.noise)
    on_a_tail = (halted & stalled) | (progress.has_drifted & (solved | fading))
    return first_of(
        (certificate.one_sided & on_a_tail, Status.PLATEAU),
        (halted & _is_plateau(here, certificate, progress, tolerances), Status.PLATEAU),
        (solved, Status.SUCCESS),
        (stalled & jnp.isnan(certificate.decrease), Status.NON_FINITE),
        (stalled, Status.STALLED),
    )


def _has_converged(
    here: Sample, certificate: Certificate, progress: Progress, tolerances: Tolerances
) -> jax.Array:
    """A large x or f makes much look negligible, so digits are gained for as long as they come."""
    short = (abs(certificate.step) <= tolerances.step * progress.travel).all()
    improving = progress.is_improved_by(here, certificate.decrease)
    invisible = certificate.decrease <= tolerances.noise * progress.trajectory.descent(here)
    return short | (~improving & (invisible | (progress.stalls > 0)))


def _is_plateau(
    here: Sample, certificate: Certificate, progress: Progress, tolerances: Tolerances
) -> jax.Array:
    """Whether f is level because some variables have gone where they no longer matter."""
    # Where f has fallen to 0, as a hinge loss does, there is nothing left to do.
    descent = progress.trajectory.descent(here)
    vanished = (here.value >= 0) & (here.value <= tolerances.eps * descent)
    valley = _is_endless_valley(here, certificate, progress, tolerances)
    return (certificate.saturated | valley) & ~vanished


def _is_endless_valley(
    here: Sample, certificate: Certificate, progress: Progress, tolerances: Tolerances
) -> jax.Array:
    """A valley that leads to infinity looks like a symmetry, except that the run followed it."""
    model, trajectory = certificate.model, progress.trajectory
    singular = model.singular & is_dense(here.x.size, STEP)  # iteration cannot tell
    unimportant = (progress.travel <= model.scales * here.noise**0.5) & ~certificate.quadratic
    far = abs(trajectory.start.x) < tolerances.half_digits * abs(here.x)
    followed = (progress.travel > FAR * progress.useful_travel) & (singular | unimportant)
    # Or one leap took a variable to where its whole way is next to nothing to f.
    faint = progress.travel < model.scales * (VISIBLE * abs(here.value)) ** 0.5
    followed |= faint & (trajectory.start.x != 0) & ~certificate.quadratic
    # Or it curves, and has narrowed until rounding the variables hides a visible share of f.
    narrow = certificate.resolution > tolerances.cancellation * abs(here.value)
    # If it hides all of f, the probes cannot even tell whether the valley curves.
    hidden = abs(here.value) + tolerances.half_digits * trajectory.descent(here)
    curves = ~certificate.quadratic | (certificate.resolution > hidden)
    left_start = (progress.travel > FAR * abs(trajectory.start.x)).any()
    return (far & followed).any() | (narrow & curves & left_start)


def divergence(there: Sample, start: Sample, horizon: Any, tolerances: Tolerances) -> jax.Array:
    """RUNNING, unless a step passed the horizon. By default that is where squares overflow."""
    if horizon is None:
        horizon = float(jnp.finfo(there.x.dtype).max) ** 0.5 / 16 + abs(start.x) / tolerances.eps
    gone = (there.value == -jnp.inf) | (abs(there.x - start.x) > horizon).any()
    return first_of(
        (gone & (there.value <= start.value), Status.UNBOUNDED), (gone, Status.NON_FINITE)
    )


def explained(
    code: jax.Array, here: Sample, progress: Progress, tolerances: Tolerances
) -> jax.Array:
    """A run that has failed very far from its start has run away: down a slope, or along a tail."""
    start = progress.start
    growth = (abs(here.x) / trees.nonzero(abs(start.x))).max()
    halted = ((code == Status.STALLED) | (code == Status.NON_FINITE)) & (here.value < start.value)
    ran_away = halted & (growth > 1 / tolerances.vanishing)
    ran_away |= (code == Status.UNBOUNDED) & (growth > 1 / tolerances.eps)
    tail = progress.has_drifted | (here.value > 0)
    return jnp.where(ran_away, jnp.where(tail, Status.PLATEAU, Status.UNBOUNDED), code)
