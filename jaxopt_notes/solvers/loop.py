"""The one solver loop. Each round iterates the method, certifies the point, and polishes it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.results import Status
from jaxopt_notes.curvature.certify import Certificate, certify
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg import newton
from jaxopt_notes.linalg.dense import STEP, is_dense
from jaxopt_notes.solvers import termination
from jaxopt_notes.solvers.methods.line_search import HALVINGS
from jaxopt_notes.solvers.polish import polish
from jaxopt_notes.solvers.stepping import Method, normalized
from jaxopt_notes.solvers.surface import Surface
from jaxopt_notes.solvers.termination import RUNNING, Progress
from jaxopt_notes.transforms.rules import Rule

_STEPS_PER_ROUND = 200


class Subproblem(NamedTuple):
    """What an outer method knows about the problem that it poses."""

    travel: jax.Array  # of each variable so far
    horizon: jax.Array  # how far each may go before the run has diverged
    products: int  # about how many an iterative Newton step would take


class Options(NamedTuple):
    max_steps: Any
    tolerance: Any  # of each coordinate's Newton step, relative to the coordinate
    escape_saddles: bool
    path_length: int  # 0 if none is recorded
    polish: bool = True
    equilibrate: bool = False  # whether the method works in variables of equal curvature
    shortcut: bool = False  # whether Newton's method alone is tried first
    rounds: bool = True  # whether this loop runs, if that has failed
    mend: bool = False  # whether differences replace derivatives that are not finite
    subproblem: Subproblem | None = None


class Outcome(NamedTuple):
    best: Sample
    code: jax.Array
    steps: jax.Array
    polish_steps: jax.Array
    evaluations: jax.Array
    path: jax.Array

    @classmethod
    def at(cls, start: Sample, options: Options) -> "Outcome":
        code = termination.first_of((~start.finite, Status.NON_FINITE))
        path = jnp.broadcast_to(start.x, (options.path_length, start.x.size))
        return cls(start, code, jnp.int32(0), jnp.int32(0), jnp.int32(1), path)

    def goes_on(self, options: Options) -> jax.Array:
        return (self.code == RUNNING) & (self.steps < options.max_steps)

    def after(self, steps: Any, x: jax.Array) -> "Outcome":
        steps += self.steps
        return self._replace(
            steps=steps, path=self.path.at[steps].set(x) if len(self.path) else self.path
        )

    def padded(self, x: jax.Array) -> "Outcome":
        """With ``x`` for the rest of the path."""
        ahead = jnp.arange(len(self.path))[:, None] > self.steps
        return self._replace(path=jnp.where(ahead, x, self.path))


class _Problem(NamedTuple):
    """What stays the same throughout a run."""

    surface: Surface
    method: Method
    options: Options
    tolerances: Tolerances


class _Run(NamedTuple):
    here: Sample
    state: Any  # of the method
    progress: Progress
    outcome: Outcome
    fewest_steps: Any = np.int32(0)  # in a round, so that certificates do not dominate the cost
    most_steps: Any = np.int32(_STEPS_PER_ROUND)


def solve(
    surface: Surface, x0: jax.Array, rule: Rule, coordinates: Coordinates, options: Options
) -> Outcome:
    """Minimize from ``x0``. The rule works on the trees of ``coordinates``."""
    method = Method(rule, coordinates, options.equilibrate and surface.region.smooth)
    surface = surface.mended() if options.mend else surface
    start, factor = surface.sample(x0), jnp.ones((), x0.dtype)
    if method.searches:
        surface, start, factor = normalized(surface, start)
    problem = _Problem(surface, method, options, Tolerances.for_solving(x0, options.tolerance))

    travel = options.subproblem.travel if options.subproblem else jnp.zeros_like(x0)
    run = _Run(start, method.init(start.x), Progress.at(start, travel), Outcome.at(start, options))
    run = jax.lax.while_loop(lambda r: r.outcome.goes_on(options), partial(_round, problem), run)

    here, outcome = run.here, run.outcome
    code = jnp.where(outcome.code == RUNNING, Status.OUT_OF_STEPS, outcome.code)
    if options.subproblem is None:
        code = termination.explained(code, here, run.progress, problem.tolerances)
    best = here if method.searches else optax.tree.where(code == Status.SUCCESS, here, outcome.best)
    best = Sample(best.x, best.value / factor, best.gradient / factor)
    return outcome.padded(here.x)._replace(best=best, code=code)


def _round(problem: _Problem, before: _Run) -> _Run:
    iterated, slow = _iterate(problem, before)
    certificate = _certify(problem, iterated.here, iterated.progress)
    code = termination.status(iterated.here, certificate, iterated.progress, problem.tolerances)
    run = _polish(problem, iterated, certificate, code) if problem.options.polish else iterated

    # Where a Newton step does more than a whole round of the method, more of them follow.
    outdone = iterated.here.value - run.here.value > before.here.value - iterated.here.value
    outcome = run.outcome._replace(
        code=jnp.where(run.outcome.code == RUNNING, code, run.outcome.code),
        evaluations=run.outcome.evaluations + certificate.evaluations,
    )
    progress, products = (
        run.progress.after_round(run.here, certificate, slow),
        certificate.model.products,
    )
    return run._replace(
        progress=progress,
        outcome=outcome,
        # After a stall, a method may need a step across each kink before it moves again.
        fewest_steps=jnp.where(progress.stalls > 0, jnp.minimum(2 * products, STEP), products // 2),
        most_steps=jnp.where(outdone, 1, _STEPS_PER_ROUND).astype(jnp.int32),
    )


def _iterate(problem: _Problem, first: _Run) -> tuple[_Run, jax.Array]:
    """Let the method step until it slows down, or the round is over. Also returns which."""
    surface, method, options, tolerances = problem

    def step(carry: tuple[_Run, jax.Array, jax.Array]) -> tuple[_Run, jax.Array, jax.Array]:
        run, steps, _ = carry
        there, state, evaluations = method.step(surface, run.here, run.state)
        # Without a line search, a short step may only mean a small rate.
        share = tolerances.step if method.searches else tolerances.eps
        slow = (
            abs(there.x - run.here.x) <= share * run.progress.trajectory.sizes(run.here.x)
        ).all()
        return _moved(problem, run._replace(state=state), there, evaluations), steps + 1, slow

    def goes_on(carry: tuple[_Run, jax.Array, jax.Array]) -> jax.Array:
        run, steps, slow = carry
        return (
            run.outcome.goes_on(options)
            & (steps < run.most_steps)
            & ~(slow & (steps > run.fewest_steps))
        )

    state = method.rescaled(surface, first.here.x, first.state, first.outcome.steps > 0)
    start = first._replace(state=state), jnp.int32(0), jnp.array(False)
    run, _, slow = jax.lax.while_loop(goes_on, step, start)
    return run, slow


def _certify(problem: _Problem, here: Sample, progress: Progress) -> Certificate:
    surface, _, options, tolerances = problem
    region, trajectory = surface.region, progress.trajectory
    # The Hessian of abs(z)² is NaN at 0 alone, so after a NaN it is taken a rounding away.
    nudge = tolerances.noise * jnp.where(here.x == 0, tolerances.eps, here.x)
    beside = region.inset(here.x + nudge * newton.signs(nudge), abs(nudge))
    x = jnp.where(jnp.isnan(progress.decrease), beside, here.x)
    gradient, product, eps = surface.derivatives(x)
    gradient = jnp.where((here.gradient == 0) & (x != here.x), 0, gradient)

    # A bound may block the way down that was found, and leave another one open in the interior.
    system = region.newton_system(here.x, gradient, product, interior=trajectory.stalled)
    purpose: newton.Purpose = "search" if options.escape_saddles else "step"
    products = options.subproblem.products if options.subproblem else STEP
    model = newton.solve(system, eps, purpose, is_dense(x.size, products))
    found = certify(surface.sample, here, system, model, tolerances, trajectory, region.smooth)
    return found._replace(
        way_down=found.way_down * options.escape_saddles,
        # A subproblem is level in a variable for as long as its constraints are slack.
        saturated=found.saturated & (options.subproblem is None),
    )


def _polish(problem: _Problem, run: _Run, certificate: Certificate, code: jax.Array) -> _Run:
    """One polishing step. At a solution it is taken whole or not at all."""
    surface, _, options, tolerances = problem
    tries = jnp.select([code == RUNNING, code == Status.SUCCESS], [HALVINGS, 1], 0)
    tries = jnp.where(run.outcome.goes_on(options), tries, 0)
    there, evaluations = polish(
        surface, run.here, certificate, run.progress.trajectory, tolerances, tries
    )
    moved = (there.x != run.here.x).any()
    outcome = run.outcome._replace(polish_steps=run.outcome.polish_steps + moved)
    return _moved(problem, run._replace(outcome=outcome), there, evaluations, moved)


def _moved(problem: _Problem, run: _Run, there: Sample, evaluations: Any, steps: Any = 1) -> _Run:
    """The run after a step to ``there``."""
    old, (_, method, options, tolerances) = run.outcome, problem
    horizon = options.subproblem and options.subproblem.horizon
    code = termination.divergence(there, run.progress.start, horizon, tolerances)
    there = optax.tree.where(there.value == -jnp.inf, run.here, there)
    outcome = old.after(steps, there.x)._replace(
        best=old.best
        if method.searches
        else optax.tree.where(there.value < old.best.value, there, old.best),
        code=jnp.where(old.code == RUNNING, code, old.code),
        evaluations=old.evaluations + evaluations,
    )
    progress = run.progress.after_step(run.here, there, tolerances)
    return run._replace(here=there, progress=progress, outcome=outcome)
