"""Newton's method alone, which is all that most small problems need.

It accepts only a plain minimum: the Hessian is clearly positive definite, the step is negligible,
and the gradient on both sides is what the model predicts. That is a special case of ``certify``
with a fifth of its code to compile. Whatever else happens, the solver loop starts over.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import Status
from jaxopt_notes._objective.derivatives import jacobian_of, second_order
from jaxopt_notes.curvature.probing import Sample, Sampler
from jaxopt_notes.curvature.tolerances import PROBE_MARGIN, Tolerances
from jaxopt_notes.linalg.dense import matrix_of
from jaxopt_notes.linalg.newton import signs
from jaxopt_notes.solvers.loop import Options, Outcome
from jaxopt_notes.solvers.surface import Surface

_MOST_TRIALS = 100
_FIRST_DAMPING, _MOST_DAMPING = 1e-3, 1e8  # of a matrix with ones on its diagonal


class _Model(NamedTuple):
    """The function near a point. For a sum of squares the matrix is that of Gauss and Newton."""

    sample: Sample
    matrix: jax.Array
    free: jax.Array  # the variables that no bound holds

    @classmethod
    def at(cls, surface: Surface, x: jax.Array) -> "_Model":
        if surface.residuals is None or not surface.is_nearly_linear:
            value, gradient, product, _ = second_order(surface.value, x, surface.region.inset)
            matrix = matrix_of(product, x)
        else:
            r, jacobian = jacobian_of(surface.residuals, x)
            value, gradient, matrix = r @ r / 2, r @ jacobian, jacobian.T @ jacobian
        free = surface.region.free(x, gradient)
        return cls(Sample(x, value, jnp.where(free, gradient, 0)), matrix, free)

    def resolution(self, tolerances: Tolerances) -> jax.Array:
        """How much a few roundings of every variable raise f."""
        squares = abs(jnp.diag(self.matrix)) * (tolerances.noise * self.sample.x) ** 2
        return jnp.where(self.free, squares, 0).sum()


class _Step(NamedTuple):
    """Levenberg and Marquardt's, with the damping in proportion to the diagonal."""

    to: jax.Array
    decrease: jax.Array  # as predicted
    damping: jax.Array
    share: jax.Array  # of the whole step: less than 1 after a trial has failed
    axes: jax.Array  # rows along which the damped matrix is the identity
    condition: jax.Array  # at least the inverse of its least eigenvalue, once it is scaled

    @classmethod
    def of(
        cls, surface: Surface, model: _Model, damping: jax.Array, share: jax.Array, tolerances: Any
    ) -> "_Step":
        (x, _, gradient), free = model.sample, model.free
        scales, eye = jax.lax.rsqrt(trees.nonzero(abs(jnp.diag(model.matrix)))), jnp.eye(x.size)
        eye = eye.astype(x.dtype)
        scaled = jnp.where(free & free[:, None], model.matrix * scales * scales[:, None], eye)
        factor, damping = damped_cholesky(lambda shift: scaled + shift * eye, damping)
        inverse = jax.scipy.linalg.solve_triangular(factor, eye, lower=True)
        axes = jnp.where(free, inverse * scales, 0)
        to = surface.region.project(landing(x, -share * (axes @ gradient) @ axes, tolerances))
        decrease = -(to - x) @ (gradient + jnp.where(free, model.matrix, 0) @ (to - x) / 2)
        return cls(to, decrease, damping, share, axes, (inverse * inverse).sum())


def damped_cholesky(
    shifted: Callable[[jax.Array], jax.Array], shift: jax.Array, then: Any = 0.0
) -> tuple[jax.Array, jax.Array]:
    """The factor for the first shift that has one, and that shift. After ``then``, they grow."""

    def attempt(carry: Any) -> Any:
        shift = carry[2]
        factor = jax.lax.linalg.cholesky(shifted(shift), symmetrize_input=False)
        return factor, shift, jnp.maximum(5 * shift, jnp.maximum(then, _FIRST_DAMPING**2))

    def failed(carry: tuple[jax.Array, ...]) -> jax.Array:
        return jnp.isnan(carry[0][-1, -1]) & (carry[2] <= _MOST_DAMPING)

    unknown = jnp.full_like(jax.eval_shape(shifted, shift), jnp.nan)
    return jax.lax.while_loop(failed, attempt, (unknown, shift, shift))[:2]


def landing(x: jax.Array, step: jax.Array, tolerances: Tolerances) -> jax.Array:
    """x + step. Steps alone would never bring a variable to exactly 0."""
    return jnp.where(abs(x + step) <= tolerances.half_digits * abs(x), 0, x + step)


def is_negligible(
    step: jax.Array, x: jax.Array, start: jax.Array, lost: Any, improving: Any, tolerances: Any
) -> jax.Array:
    """A large x or f makes much look negligible, so digits are gained for as long as they come."""
    short = (abs(step) <= tolerances.step * abs(x)).all()
    short_for_its_way = (abs(step) <= tolerances.step * abs(x - start)).all()
    return (short & short_for_its_way) | (~improving & (short | lost))


def probed(
    sample: Sampler, centre: jax.Array, ways: jax.Array, images: jax.Array
) -> tuple[Sample, jax.Array]:
    """The sample at the centre; and there and at ± each way, the gradient less the ± image."""

    def mirrored(rows: jax.Array) -> jax.Array:
        return jnp.vstack([jnp.zeros_like(centre), rows, -rows])

    found = jax.lax.map(sample, centre + mirrored(ways))
    return jax.tree.map(lambda x: x[0], found), found.gradient - mirrored(images)


class _Run(NamedTuple):
    model: _Model
    step: _Step
    arrived: jax.Array
    outcome: Outcome


def solve(surface: Surface, x0: jax.Array, options: Options) -> Outcome:
    """The code is SUCCESS at a plain minimum, and else means nothing."""
    x0, tolerances = surface.region.project(x0), Tolerances.for_solving(x0, options.tolerance)
    zero, square = jnp.zeros((), x0.dtype), jnp.zeros((x0.size, x0.size), x0.dtype)

    def trial(run: _Run) -> _Run:
        old, outcome = run.model, run.outcome
        new, is_first = _Model.at(surface, run.step.to), outcome.steps < 0
        quality = jnp.where(is_first, 0.5, _quality(old, new, run.step.decrease, tolerances))
        accepted = quality > 0.1
        model = optax.tree.where(accepted, new, old)
        was_whole = run.step.share == 1
        factor = jnp.select([~accepted, was_whole & (quality > 0.75)], [3, 0.03], 1)
        least = jnp.where(accepted, tolerances.eps, 0.1 / run.step.condition)
        damping = jnp.maximum(factor * run.step.damping, least)
        step = _Step.of(
            surface, model, damping, jnp.where(accepted, 1, run.step.share / 2), tolerances
        )

        x, improving = model.sample.x, is_first | (step.decrease < run.step.decrease / 2)
        lost = abs(step.decrease) <= model.sample.noise + model.resolution(tolerances)
        arrived = accepted & is_negligible(step.to - x, x, x0, lost, improving, tolerances)
        # Damping also shortens a step. If that is all that is left, the Hessian is singular.
        arrived &= (step.damping * step.condition < 0.01) | (step.damping <= tolerances.rounding)
        outcome = outcome.after(accepted, x)._replace(evaluations=outcome.evaluations + 1)
        return _Run(model, step, arrived, outcome)

    def goes_on(run: _Run) -> jax.Array:
        steps, trials = run.outcome.steps + 1, run.outcome.evaluations
        hopeful = jnp.isfinite(run.step.to).all() & (trials < _MOST_TRIALS)
        return ~run.arrived & hopeful & (steps < options.max_steps)

    nowhere = Sample(x0, zero, jnp.zeros_like(x0))
    first = _Run(
        _Model(nowhere, square, jnp.ones(x0.size, bool)),
        _Step(x0, zero, zero + _FIRST_DAMPING, zero, square, zero),
        jnp.array(False),
        Outcome.at(nowhere, options)._replace(steps=jnp.int32(-1), evaluations=jnp.int32(0)),
    )
    return _judged(surface, jax.lax.while_loop(goes_on, trial, first), tolerances)


def _quality(old: _Model, new: _Model, predicted: jax.Array, tolerances: Tolerances) -> jax.Array:
    """The share of the predicted decrease that came true. It is 1 if rounding hides both."""
    fall = old.sample.value - new.sample.value
    noise = old.sample.cancellation + old.resolution(tolerances)
    hidden = (abs(predicted) <= noise) & (abs(fall) <= noise)
    return jnp.where(hidden, 1, jnp.where(new.sample.finite & (predicted > 0), fall / predicted, 0))


def _judged(surface: Surface, run: _Run, tolerances: Tolerances) -> Outcome:
    """Take the last step, and check the model around its end.

    A Gauss–Newton matrix is checked along every axis. Errors whose squares add up to less than
    that of one probe's length show that the true Hessian is positive definite as well.
    """
    model, step, x = run.model, run.step, run.model.sample.x
    is_approximate = surface.residuals is not None and surface.is_nearly_linear
    axes = step.axes if is_approximate else (signs(x) @ step.axes)[None]
    share = tolerances.vanishing + tolerances.rounding**2 * step.condition
    level = PROBE_MARGIN * abs(step.decrease) + model.resolution(tolerances)
    level = len(axes) * (level + share * abs(model.sample.value))
    smallest = jnp.finfo(x.dtype).tiny / tolerances.eps
    is_plain = run.arrived & (step.condition * tolerances.cancellation < 1)
    is_plain &= (level > smallest) | (step.to == x).all()

    ways = jnp.where(is_plain, axes * jnp.sqrt(level + smallest), 0)
    images = ways @ jnp.where(model.free & model.free[:, None], model.matrix, 0)
    # Curvature that only the damping supplies then shows as an error.
    images += step.damping * trees.nonzero(abs(jnp.diag(model.matrix))) * ways
    best, errors = probed(surface.sample, jnp.where(is_plain, step.to, x), ways, images)
    is_plain &= jnp.square(errors @ step.axes.T).sum() <= level + smallest
    is_plain &= best.finite & (model.free | (best.gradient == 0)).all()
    outcome = run.outcome.after((best.x != x).any(), best.x).padded(best.x)
    return outcome._replace(
        best=best,
        code=jnp.where(is_plain, Status.SUCCESS, Status.STALLED).astype(jnp.int32),
        evaluations=outcome.evaluations + len(errors),
    )
