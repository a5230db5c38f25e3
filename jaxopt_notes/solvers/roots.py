"""Square systems F(x) = 0, by Newton steps in a trust region (Powell's dogleg, 1970)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.sparse import linalg as sparse
from jax.sharding import Mesh

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.calling import any_tree
from jaxopt_notes._objective.derivatives import Function, jacobian_of, linearized
from jaxopt_notes._objective.mending import mended
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg.dense import THOROUGH, column_lengths, is_dense
from jaxopt_notes.linalg.newton import EVEN, row_lengths
from jaxopt_notes.solvers.constrained.constraints import negligible_moves
from jaxopt_notes.solvers.implicit import as_root, detached
from jaxopt_notes.solvers.loop import Options, Outcome
from jaxopt_notes.solvers.methods.trust_region import Proposal, trusted_step
from jaxopt_notes.solvers.minimize import MAX_STEPS, options, result_of, solved
from jaxopt_notes.solvers.result import Result
from jaxopt_notes.solvers.surface import Surface
from jaxopt_notes.solvers.termination import RUNNING, first_of

_FORCING = 1e-3  # the share of F that an iterative Newton step may leave
_STEADY = 0.9  # toward a multiple root, each step is at most this share of the last
_SLOW, _MOST_SLOW_STEPS = 0.999, 30  # the share of ‖F‖² that a step leaves


def find_root(
    F: Callable[..., Tree],
    x0: Tree,
    args: Any = (),
    *,
    data: Tree = None,
    batch_size: int | None = None,
    only: Selection = None,
    mesh: Mesh | None = None,
    max_steps: int = MAX_STEPS,
    tolerance: float | None = None,
    record_path: bool = False,
) -> Result:
    """Solve ``F(params, *args) = 0``, with as many equations as unknowns, in any trees.

    Up to 1,024 unknowns the Jacobian is dense, and beyond that Newton's steps come from Krylov
    iteration. Success means a root: rounding its own variables would explain what is left of each
    equation. Where ‖F‖ has a local minimum instead, the status is ``INFEASIBLE``.

    The result's ``violation`` is the largest |F|, and its value half the sum of the squares. With
    ``data``, F is the mean over all rows. The other arguments are those of ``minimize``.

    Nocedal and Wright, chapter 11: https://doi.org/10.1007/978-0-387-40065-5

    >>> print(jn.find_root(lambda x: jnp.cos(x) - x, 0.0).params.round(3))
    0.739
    >>> jn.find_root(lambda x: x**2 + 1, 3.0).status.name
    'INFEASIBLE'
    """
    objective = Objective.of(
        F, x0, data, batch_size, args=args, only=only, mesh=mesh, output=any_tree
    )
    return solved(
        _find_root, objective, chosen=options(objective, max_steps, tolerance, False, record_path)
    )


@analysis
def _find_root(objective: Objective, chosen: Options) -> Result:
    def equations(x: jax.Array) -> jax.Array:
        flat = objective.flat_output(x)
        if flat.size != x.size:
            raise ValueError(
                f"there are {flat.size} equations for {x.size} unknowns; find_root needs as many, "
                "and least_squares does not"
            )
        return flat

    steady = mended(equations, orders=1) if chosen.mend else equations
    outcome = detached(lambda: _solve(steady, objective.point, chosen))
    x = as_root(lambda _: equations, outcome.best.x, outcome.code, definite=False)
    found = result_of(objective, lambda x: _half_square(equations(x)), x, outcome.code, outcome)
    violation = abs(equations(objective.coordinates.flat(found.params))).max()
    return replace(found, violation=violation, polish_steps=None)


def _half_square(r: jax.Array) -> jax.Array:
    return r @ r / 2


class _Linear(NamedTuple):
    """F near a point."""

    values: jax.Array
    push: Function
    pull_back: Function
    jacobian: jax.Array | None

    @classmethod
    def at(cls, equations: Function, x: jax.Array) -> "_Linear":
        if is_dense(x.size, THOROUGH):
            values, matrix = jacobian_of(equations, x)
            return cls(values, lambda v: matrix @ v, lambda w: w @ matrix, matrix)
        pull_back = jax.vjp(equations, x)[1]
        return cls(*linearized(equations, x), lambda w: pull_back(w)[0], None)

    def rows(self, moves: jax.Array) -> jax.Array:
        """How much each equation changes with such moves of the variables."""
        if self.jacobian is None:
            return row_lengths(self.push, moves)
        return column_lengths((self.jacobian * moves).T)

    def columns(self, weights: jax.Array) -> jax.Array:
        if self.jacobian is None:
            return row_lengths(self.pull_back, weights)
        return column_lengths(self.jacobian * weights[:, None])

    def spans(self, x: jax.Array) -> jax.Array:
        """How much each equation changes, or has to. A variable at 0 gets a size from that."""
        known = jnp.hypot(self.rows(abs(x)), self.values)
        lengths = self.columns(jnp.where(known > 0, 1 / known, 0))
        moves = jnp.where(x == 0, 1 / trees.nonzero(lengths), abs(x))
        return _evened(jnp.hypot(self.rows(moves), self.values))

    def newton_step(self, weights: jax.Array) -> jax.Array:
        """If the Jacobian is singular, one of the solutions or a long step."""
        b, lengths = -weights * self.values, _evened(self.columns(weights))
        if self.jacobian is not None:
            matrix = self.jacobian * weights[:, None] / lengths
            nudge = jnp.finfo(b.dtype).eps * trees.nonzero(abs(matrix).max(1))
            return jnp.linalg.solve(matrix + jnp.diag(nudge), b) / lengths

        def product(v: jax.Array) -> jax.Array:
            return weights * self.push(v / lengths)

        # BiCGSTAB needs no basis, which makes it several times faster where it works.
        step = sparse.bicgstab(product, b, tol=_FORCING, maxiter=min(b.size, 5000))[0]
        step = jax.lax.cond(
            trees.norm(product(step) - b) <= trees.norm(b) / 2,
            lambda: step,
            lambda: sparse.gmres(product, b, tol=_FORCING, restart=50, maxiter=20)[0],
        )
        return step / lengths


def _evened(sizes: jax.Array) -> jax.Array:
    """Sizes to divide by. Rough ones of a large system count only if they differ greatly."""
    largest = trees.nonzero(sizes.max())
    counts = is_dense(sizes.size, THOROUGH) | (sizes < largest / EVEN)
    return jnp.where((sizes > 0) & counts, sizes, largest)


class _Run(NamedTuple):
    x: jax.Array
    spans: jax.Array  # of the equations
    lengths: jax.Array  # of the Jacobian's columns: the largest so far
    radius: jax.Array
    newton: jax.Array  # the length of the last Newton step
    moved: jax.Array  # by the last step
    travel: jax.Array
    slow_steps: jax.Array
    has_fallen: jax.Array  # whether F has lost half the digits of its first size
    outcome: Outcome


def _solve(equations: Function, x0: jax.Array, chosen: Options) -> Outcome:
    tolerances = Tolerances.for_solving(x0, chosen.tolerance)

    def step(run: _Run) -> _Run:
        x, local = run.x, _Linear.at(equations, run.x)
        # Equations fall at different rates, until the rounding of one would hide another.
        fell = (abs(local.values) < tolerances.half_digits * run.spans).all()
        spans, lengths, radius = jax.lax.cond(
            fell | (run.outcome.steps == 0), lambda: (local.spans(x), zeros, far), lambda: run[1:4]
        )
        lengths = jnp.maximum(lengths, local.columns(1 / spans))
        # In units of what is left of F, so that no square vanishes.
        size = trees.nonzero(abs(local.values / spans).max())
        weights, scales = 1 / spans / size, _evened(lengths) / size
        newton = local.newton_step(weights) * scales

        r = weights * local.values
        here = Sample(x, _half_square(r), local.pull_back(weights * r))
        surface = Surface(lambda x: _half_square(weights * equations(x)))
        propose = _dogleg(r, lambda v: weights * local.push(v), here.gradient, newton, scales)
        radius, there, trials = trusted_step(surface, here, radius / size, propose)

        is_slow = there.value > _SLOW * here.value
        slow_steps = jnp.where(
            (there.x == x).all(), _MOST_SLOW_STEPS, is_slow * (run.slow_steps + 1)
        )
        length = trees.norm(newton / scales / trees.nonzero(jnp.maximum(run.travel, abs(x))))
        run = run._replace(slow_steps=slow_steps, has_fallen=run.has_fallen | fell)
        code = _status(run, local, newton / scales, length / run.newton, tolerances)
        outcome = run.outcome.after(1, there.x)
        outcome = outcome._replace(code=code, evaluations=outcome.evaluations + trials)
        travel = jnp.maximum(run.travel, abs(there.x - x0))
        return _Run(
            there.x,
            spans,
            lengths,
            radius * size,
            length,
            there.x - x,
            travel,
            slow_steps,
            run.has_fallen,
            outcome,
        )

    zeros, far = jnp.zeros_like(x0), jnp.full((), jnp.inf, x0.dtype)
    outcome = Outcome.at(Sample(x0, zeros[0], zeros), chosen)
    first = _Run(x0, zeros, zeros, far, far, zeros, zeros, jnp.int32(0), jnp.array(False), outcome)
    run = jax.lax.while_loop(lambda run: run.outcome.goes_on(chosen), step, first)
    code = jnp.where(run.outcome.code == RUNNING, Status.OUT_OF_STEPS, run.outcome.code)
    best = Sample(run.x, _half_square(equations(run.x)), zeros)
    return run.outcome.padded(run.x)._replace(best=best, code=code)


def _dogleg(
    r: jax.Array, push: Function, gradient: jax.Array, newton: jax.Array, scales: jax.Array
) -> Callable[[jax.Array], Proposal]:
    """The path runs down the gradient to the model's minimum there, and on to the Newton step."""
    down = -gradient / scales
    cauchy = down * jnp.square(trees.norm(down) / trees.nonzero(trees.norm(push(down / scales))))
    onward = jnp.where(jnp.isfinite(newton).all(), newton - cauchy, 0)
    first, second = trees.norm(cauchy), trees.norm(onward)
    heading = onward / trees.nonzero(second)

    def propose(radius: jax.Array) -> Proposal:
        along, room = cauchy @ heading, jnp.maximum((radius - first) * (radius + first), 0)
        further = jnp.minimum(jnp.sqrt(along * along + room) - along, second) * (room > 0)
        step = cauchy * jnp.minimum(1, radius / first) + further * heading
        change = push(step / scales)
        return Proposal(step / scales, trees.norm(step), -change @ (r + change / 2))

    return propose


def _status(
    run: _Run,
    local: _Linear,
    step: jax.Array,
    rate: jax.Array,
    tolerances: Tolerances,
) -> jax.Array:
    """``rate`` compares this Newton step with the last."""
    allowed = local.rows(negligible_moves(run.x, run.travel, tolerances))
    explained = (abs(local.values) <= allowed).all()
    short = (abs(step) <= tolerances.step * abs(run.x) + tolerances.rounding * run.travel).all()
    short &= abs(local.values + local.push(step)).max() <= abs(local.values).max() / 2
    stalled = run.slow_steps >= _MOST_SLOW_STEPS
    conflict = (abs(local.values) > tolerances.conflict * allowed).any()
    # F may be noisier than its slopes explain.
    noisy = short & ~(rate < _STEADY) & run.has_fallen
    # Along a tail, F and its slope both round to 0 while the steps are still long.
    vanished = (local.values == 0) & (local.rows(jnp.ones_like(step)) == 0)
    is_moving = (abs(run.moved) > tolerances.half_digits * run.travel).any()
    on_a_tail = explained & vanished.any() & is_moving
    return first_of(
        (~trees.all_finite((local.values, allowed)), Status.NON_FINITE),
        (on_a_tail, Status.PLATEAU),
        ((explained & (short | ~(rate < 0.5))) | noisy, Status.SUCCESS),
        (stalled & (short | ~conflict), Status.STALLED),
        (stalled, Status.INFEASIBLE),
    )
