"""Whether a given point is a constrained minimum, by the Karush–Kuhn–Tucker conditions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.results import member, result
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature import Kind
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import REMAINING_STEPS, Tolerances
from jaxopt_notes.linalg.dense import ScaledSVD, column_lengths
from jaxopt_notes.linalg.eigen import eigh
from jaxopt_notes.solvers.bounds import bounded
from jaxopt_notes.solvers.constrained.constraints import Constraint, Constraints, Given
from jaxopt_notes.solvers.constrained.tangent import Linearization, Scales, certify_kkt
from jaxopt_notes.solvers.methods import recipes
from jaxopt_notes.solvers.minimize import minimize
from jaxopt_notes.solvers.regions import Box, Region
from jaxopt_notes.solvers.result import Multipliers

_VERDICTS = {
    Kind.MINIMUM: "A constrained local minimum.",
    Kind.MAXIMUM: "NOT a minimum: a constrained local maximum.",
    Kind.SADDLE: "NOT a minimum: the Lagrangian curves down along the constraints.",
    Kind.DEGENERATE: "The KKT conditions hold, but curvature cannot tell: some direction is flat.",
    Kind.NOT_STATIONARY: "NOT a minimum: the KKT conditions fail.",
    Kind.UNDETERMINED: "Undetermined: not finite, or the ways down found are blocked.",
}
_CONDITIONS = "stationarity", "primal_infeasibility", "dual_infeasibility", "complementarity"


@result
class KKTReport:
    """The outcome of ``check_kkt``. Each of the four errors is 0 at an exact solution.

    >>> report = jn.check_kkt(jnp.square, 2.0, bounds=(1, 3))
    >>> print(report.satisfied, report.stationarity)
    False 4.0
    """

    code: jax.Array
    stationarity: jax.Array
    """The largest entry of the Lagrangian's gradient."""
    primal_infeasibility: jax.Array
    """The most by which a constraint or a bound fails."""
    dual_infeasibility: jax.Array
    """The size of the most negative multiplier of an inequality or a bound."""
    complementarity: jax.Array
    """The largest product of such a multiplier with its slack."""
    holds: dict[str, jax.Array]
    """For each of those names, whether the error is within the tolerance."""
    curvature: jax.Array
    """The Lagrangian's least curvature along the binding constraints; infinite if they fix x."""
    multipliers: Multipliers

    @property
    def kind(self) -> Kind:
        return member(Kind, self.code)

    @property
    def satisfied(self) -> jax.Array:
        """Whether all four conditions hold. They also do at some saddles and maxima."""
        return jnp.stack(list(self.holds.values())).all(0)

    def _describe(self) -> str:
        lines = [
            f"  {name.replace('_', ' '):21} {getattr(self, name):<9.3g} "
            + ("holds" if self.holds[name] else "FAILS")
            for name in _CONDITIONS
        ]
        return "\n".join([_VERDICTS[self.kind], *lines, f"  {'curvature':21} {self.curvature:.4g}"])


def check_kkt(
    f: Callable[..., Any],
    x: Tree,
    args: Any = (),
    *,
    bounds: Any = None,
    equalities: Constraint = None,
    inequalities: Constraint = None,
    data: Tree = None,
    batch_size: int | None = None,
    only: Selection = None,
    mesh: Mesh | None = None,
    multipliers: Multipliers | None = None,
    tolerance: float | None = None,
) -> KKTReport:
    """Check ∇L = 0, h = 0, g ≤ 0, μ ≥ 0, μ·g = 0, and the curvature of L along the constraints.

    The problem is given as for ``minimize``. The Jacobian and the Hessian are dense.

    Args:
        multipliers: By default, those that come closest to making the point stationary.
        tolerance: A condition holds if moving each variable by this share of itself could
            account for its error. The default is 1e-6 in float64 and 2e-5 in float32.

    Nocedal and Wright, chapter 12: https://doi.org/10.1007/978-0-387-40065-5

    >>> circle = lambda p: p @ p - 2
    >>> [jn.check_kkt(jnp.sum, p, equalities=circle).kind.name for p in ([-1, -1], [1, 1])]
    ['MINIMUM', 'MAXIMUM']
    """
    tolerance = None if tolerance is None else checks.positive("tolerance", tolerance)
    objective = Objective.of(f, x, data, batch_size, args=args, only=only, mesh=mesh)
    given = Given.of(equalities, inequalities).traced(objective)
    return _check(objective, bounded(objective, bounds, x), given, multipliers, tolerance)


class _Rows(NamedTuple):
    """The constraints, and after them the nearer bound of each variable, all as c ≤ 0 or c = 0."""

    values: jax.Array
    jacobian: jax.Array
    equal: jax.Array
    side: jax.Array  # for each variable: −1 if that is the lower bound, and else 1

    @classmethod
    def at(cls, constraints: Constraints, x: jax.Array) -> "_Rows":
        lower, upper = constraints.box.bounds
        side = jnp.where(lower - x >= x - upper, -1, 1).astype(x.dtype)
        values = jnp.append(constraints.values(x), jnp.maximum(lower - x, x - upper))
        jacobian = jnp.vstack([constraints.jacobian(x), jnp.diag(side)])
        return cls(values, jacobian, jnp.append(constraints.equal, lower == upper), side)


@analysis
def _check(
    objective: Objective,
    region: Region,
    given: Objective | None,
    multipliers: Multipliers | None,
    tolerance: Any,
) -> KKTReport:
    constraints, x = Constraints.of(objective, region, given), objective.point
    count, tolerances = constraints.equal.size, Tolerances.for_judging(x, tolerance)
    checks.matrix_fits(count + x.size, x.size, x.dtype, "the status of minimize() needs none")
    here = Sample(x, *jax.value_and_grad(objective.value)(x))
    rows, scales = _Rows.at(constraints, x), Scales.at(constraints, x)
    moves = _negligible_moves(here, scales, tolerances)
    slack = abs(rows.jacobian) @ moves
    active = rows.equal | (rows.values >= -slack)
    if multipliers is None:
        balanced = rows._replace(jacobian=rows.jacobian * scales.variables)
        y = _estimated(here.gradient * scales.variables, balanced, active, tolerances.step)
    else:
        y = constraints.flat(multipliers)
        pushes = -rows.side * (here.gradient + y @ rows.jacobian[:count])
        y = jnp.append(y, jnp.where(active[count:], pushes, 0))

    # Feasibility is a condition of its own, so the Newton step is taken along the constraints.
    local = Linearization.at(constraints, x, y[:count], scales)._replace(values=0 * y[:count])
    certificate, change = certify_kkt(
        constraints, local, active[:count], ~active[count:], tolerances
    )
    allowed = local.uncertainty(moves + abs(certificate.step), tolerances)
    right_multipliers = (multipliers is None) | (abs(change @ local.jacobian) <= allowed).all()
    binding = (abs(y[:, None] * rows.jacobian) > allowed).any(1)
    mu, residual = jnp.where(rows.equal, 0, y), abs(here.gradient + y @ rows.jacobian)
    excess = jnp.where(rows.equal, abs(rows.values), jnp.maximum(rows.values, 0))
    # An offset makes any violation look slight, but cannot hide what it is worth.
    rounding = tolerances.rounding * abs(y) * (abs(rows.jacobian) @ abs(x))
    is_slight = ~tolerances.is_visible(abs(y) * excess, here.value, rounding)
    conditions = {
        "stationarity": (residual, certificate.stationary & right_multipliers),
        "primal_infeasibility": (excess, (excess <= slack) & is_slight),
        "dual_infeasibility": (jnp.maximum(-mu, 0), ~binding | (mu >= 0)),
        "complementarity": (abs(jnp.where(mu, y * rows.values, 0)), ~binding | active),
    }
    holds = {name: passes.all() for name, (_, passes) in conditions.items()}

    beyond = constraints.box.project(x + REMAINING_STEPS * certificate.step)
    nearby = Linearization.at(constraints, beyond, local.y * (1 + 4 * tolerances.step), scales)
    kind, curvature = _kind(local, nearby.hessian, rows, active, binding | rows.equal, mu * binding)
    critical = holds["stationarity"] & holds["primal_infeasibility"] & holds["complementarity"]
    kinked = certificate.falls & (kind == Kind.MINIMUM)
    finite = trees.all_finite((here.value, residual, local.hessian))
    return KKTReport(
        jnp.select([~finite, ~critical | kinked], [Kind.UNDETERMINED, Kind.NOT_STATIONARY], kind),
        holds=holds,
        curvature=curvature,
        multipliers=_as_trees(constraints, rows, y),
        **{name: errors.max() for name, (errors, _) in conditions.items()},
    )


def _negligible_moves(here: Sample, scales: Scales, tolerances: Tolerances) -> jax.Array:
    """A variable at 0 has no size, but a rounding error of the way that changes f is nothing."""
    slopes = jnp.maximum(abs(here.gradient), scales.objective / scales.variables)
    way = jnp.minimum(abs(here.value) / slopes, scales.variables)
    return tolerances.step * abs(here.x) + tolerances.rounding * way


def _as_trees(constraints: Constraints, rows: _Rows, y: jax.Array) -> Multipliers:
    count = constraints.equal.size
    parts = constraints.coordinates.tree(y[:count])
    if isinstance(constraints.region, Box):
        push = y[count:] * rows.side
        upward = jnp.where(rows.equal[count:], push, rows.side) > 0
        sides = jnp.where(upward, 0, -push), push * upward
        parts += tuple(map(constraints.objective.coordinates.tree, sides))
    return Multipliers(*parts)


def _estimated(gradient: jax.Array, rows: _Rows, active: jax.Array, tolerance: Any) -> jax.Array:
    """The least-squares multipliers. Where redundancy leaves a choice, those with μ ≥ 0."""
    matrix = (rows.jacobian * active[:, None]).T
    columns = ScaledSVD.of(matrix)
    free = columns.solve(-gradient) * active
    factor = trees.reciprocal_scale(abs(gradient).max())

    def misfit(y: jax.Array) -> jax.Array:
        return jnp.square(matrix / columns.lengths @ y + gradient * factor).sum()

    units = factor * columns.lengths
    bounds = jnp.where(rows.equal, -np.inf, 0), jnp.where(active, np.inf, 0)
    signed = minimize(misfit, free * units, recipes.newton(), bounds=bounds, escape_saddles=False)
    as_good = jnp.sqrt(signed.value) <= jnp.sqrt(misfit(free * units)) + tolerance
    return jnp.where(as_good, signed.params / units, free)


def _kind(
    local: Linearization,
    nearby: jax.Array,
    rows: _Rows,
    active: jax.Array,
    binding: jax.Array,
    pushes: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The kind of a stationary point, and its least curvature. ``nearby`` is another Hessian."""
    tolerances = Tolerances.for_judging(local.x)

    def along(kept: jax.Array, units: jax.Array) -> tuple[jax.Array, ...]:
        """The extreme curvatures that keep those constraints, how the way down moves all the
        constraints, the error of the curvatures, and whether one is surely positive."""
        hessian, other = (matrix * units * units[:, None] for matrix in (local.hessian, nearby))
        normals = rows.jacobian * units
        normals /= trees.nonzero(column_lengths(normals.T))[:, None]
        columns = ScaledSVD.of(normals * kept[:, None], jnp.ones_like(hessian[0]))
        tangent = columns.values <= tolerances.half_digits
        basis = columns.right * tangent[:, None]
        reduced = basis @ hessian @ basis.T
        # The mean lies between the extremes, so it can stand in for the other directions.
        values, vectors = eigh(reduced + jnp.diag(~tangent * jnp.trace(reduced) / tangent.sum()))
        drift, top = basis @ (other - hessian) @ basis.T, vectors[-1] @ basis
        error = trees.norm(drift) + tolerances.rounding * abs(hessian).max()
        # One direction is proof, so only the error along it counts.
        terms = abs(top) @ abs(hessian) @ abs(top)
        rises = (
            top @ hessian @ top > abs(top @ (other - hessian) @ top) + tolerances.rounding * terms
        )
        lowest = jnp.where(tangent.any(), values[0], jnp.inf)
        highest = jnp.where(tangent.any(), values[-1], -jnp.inf)
        return lowest, highest, normals @ (vectors[0] @ basis), error, rises

    # The last case is in the user's units, for the report alone.
    units = jnp.stack([local.units, local.units, jnp.ones_like(local.units)])
    kept = jnp.stack([binding, active, binding])
    lowest, highest, ways, errors, rises = jax.vmap(along)(kept, units)
    leaving = ways[0] * active
    is_open = jnp.minimum(leaving.max(), -leaving.min()) <= tolerances.half_digits
    down, up = lowest < -errors, rises[0] | (pushes > 0).any()
    verdicts = {
        Kind.MINIMUM: (pushes >= 0).all() & (lowest[0] > errors[0]),
        Kind.MAXIMUM: (pushes <= 0).all() & (highest[0] < -errors[0]),
        Kind.NOT_STATIONARY: (pushes < 0).any(),
        Kind.SADDLE: up & (down[1] | (down[0] & is_open)),
        Kind.DEGENERATE: ~down[0] | ~up,
    }
    return jnp.select(list(verdicts.values()), list(verdicts), Kind.UNDETERMINED), lowest[2]
