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
from jaxopt_notes.curvature.certify import certify
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg import newton
from jaxopt_notes.linalg.dense import ScaledSVD, column_lengths
from jaxopt_notes.linalg.eigen import ROUNDING, eigh
from jaxopt_notes.solvers.bounds import bounded
from jaxopt_notes.solvers.constrained.constraints import Constraint, Constraints, Given
from jaxopt_notes.solvers.constrained.tangent import Linearization, Scales, tangent_system
from jaxopt_notes.solvers.methods import recipes
from jaxopt_notes.solvers.minimize import minimize
from jaxopt_notes.solvers.regions import Box, Region
from jaxopt_notes.solvers.result import Multipliers
from jaxopt_notes.solvers.surface import Surface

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


@analysis
def _check(
    objective: Objective,
    region: Region,
    given: Objective | None,
    multipliers: Multipliers | None,
    tolerance: Any,
) -> KKTReport:
    constraints, x = Constraints.of(objective, region, given), objective.point
    box = constraints.box
    count, tolerances = constraints.equal.size, Tolerances.for_judging(x, tolerance)
    checks.matrix_fits(count + x.size, x.size, x.dtype, "the status of minimize() needs none")
    side = jnp.where(box.lower - x >= x - box.upper, -1, 1).astype(x.dtype)
    rows = _Rows(
        jnp.append(constraints.values(x), jnp.maximum(box.lower - x, x - box.upper)),
        jnp.vstack([jax.jacrev(constraints.values)(x), jnp.diag(side)]),
        jnp.append(constraints.equal, box.lower == box.upper),
    )
    value, gradient = jax.value_and_grad(objective.value)(x)
    scales = Scales.at(constraints, x)
    # A variable at 0 has no size, but f cannot feel a rounding error of the way that changes f.
    felt = abs(value) / jnp.maximum(abs(gradient), scales.objective / scales.variables)
    moves = tolerances.step * abs(x) + tolerances.rounding * jnp.minimum(felt, scales.variables)
    slack = abs(rows.jacobian) @ moves
    active = rows.equal | (rows.values >= -slack)

    if multipliers is None:
        balanced = rows._replace(jacobian=rows.jacobian * scales.variables)
        y = _estimated(gradient * scales.variables, balanced, active, tolerances.step)
    else:
        y = constraints.flat(multipliers)
        pushes = -side * (gradient + y @ rows.jacobian[:count])
        y = jnp.append(y, jnp.where(active[count:], pushes, 0))

    local = Linearization.at(constraints, x, y[:count], scales)
    on_them = local._replace(values=0 * local.values)
    system, normals = tangent_system(on_them, active[:count], ~active[count:], tolerances)
    model = newton.solve(system, local.eps, "step", dense=True)
    surface = Surface(lambda x: constraints.lagrangian(x, y[:count]), region=constraints.region)
    here = Sample(x, constraints.lagrangian(x, y[:count]), local.gradient)
    certificate = certify(surface.sample, here, system, model, tolerances)

    allowed = local.uncertainty(moves + abs(certificate.step), tolerances)
    balanced_by_y = jnp.array(True)
    if multipliers is not None:
        missing = normals.solve(local.units * local.gradient * ~active[count:])
        balanced_by_y = (abs(missing @ local.jacobian) <= allowed).all()
    binding = (abs(y[:, None] * rows.jacobian) > allowed).any(1)
    signed = jnp.where(rows.equal, 0, y)
    residual = abs(gradient + y @ rows.jacobian)
    excess = jnp.where(rows.equal, abs(rows.values), jnp.maximum(rows.values, 0))
    errors = residual, excess, jnp.maximum(-signed, 0), abs(jnp.where(signed, y * rows.values, 0))
    level = certificate.stationary & balanced_by_y
    passes = level, excess <= slack, ~binding | (signed >= 0), ~binding | active
    holds = {name: passed.all() for name, passed in zip(_CONDITIONS, passes, strict=True)}

    nearby = box.project(x + 4 * certificate.step), y[:count] * (1 + 4 * tolerances.step)
    shaken = Linearization.at(constraints, *nearby, scales).hessian
    kind, curvature = _kind(local, shaken, rows, active, binding | rows.equal, signed * binding)
    stationary = holds["stationarity"] & holds["primal_infeasibility"] & holds["complementarity"]
    stationary &= ~(certificate.falls & (kind == Kind.MINIMUM))
    kind = jnp.where(stationary, kind, Kind.NOT_STATIONARY)
    kind = jnp.where(trees.all_finite((value, residual, local.hessian)), kind, Kind.UNDETERMINED)

    parts = constraints.coordinates.tree(y[:count])
    if isinstance(region, Box):
        push = y[count:] * side
        outward = jnp.where(rows.equal[count:], push, side) > 0
        parts += tuple(
            map(objective.coordinates.tree, (jnp.where(outward, 0, -push), push * outward))
        )
    worst = {name: error.max() for name, error in zip(_CONDITIONS, errors, strict=True)}
    return KKTReport(
        kind, holds=holds, curvature=curvature, multipliers=Multipliers(*parts), **worst
    )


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
    shaken: jax.Array,
    rows: _Rows,
    active: jax.Array,
    binding: jax.Array,
    pushes: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The kind of a stationary point, and its least curvature. ``shaken`` is a Hessian nearby."""
    eps = jnp.finfo(shaken.dtype).eps

    def along(kept: jax.Array, units: jax.Array) -> tuple[jax.Array, ...]:
        """The extreme curvatures that keep those constraints, how the way down moves all the
        constraints, and the error of the curvatures."""
        hessian, nearby = (matrix * units * units[:, None] for matrix in (local.hessian, shaken))
        normals = rows.jacobian * units
        normals /= trees.nonzero(column_lengths(normals.T))[:, None]
        columns = ScaledSVD.of(normals * kept[:, None], jnp.ones_like(hessian[0]))
        tangent = columns.values <= eps**0.5
        basis = columns.right * tangent[:, None]
        reduced = basis @ hessian @ basis.T
        # The mean lies between the extremes, so it can stand in for the other directions.
        values, vectors = eigh(reduced + jnp.diag(~tangent * jnp.trace(reduced) / tangent.sum()))
        error = trees.norm(basis @ (nearby - hessian) @ basis.T)
        error += ROUNDING * eps * abs(hessian).max()
        lowest = jnp.where(tangent.any(), values[0], jnp.inf)
        highest = jnp.where(tangent.any(), values[-1], -jnp.inf)
        return lowest, highest, normals @ (vectors[0] @ basis), error

    # The last case is in the user's units, for the report alone.
    units = jnp.stack([local.units, local.units, jnp.ones_like(local.units)])
    lowest, highest, ways, errors = jax.vmap(along)(jnp.stack([binding, active, binding]), units)
    leaving = ways[0] * active
    is_open = (leaving <= eps**0.5).all() | (leaving >= -(eps**0.5)).all()
    down = lowest < -errors
    verdicts = {
        Kind.MINIMUM: (pushes >= 0).all() & (lowest[0] > errors[0]),
        Kind.MAXIMUM: (pushes <= 0).all() & (highest[0] < -errors[0]),
        Kind.NOT_STATIONARY: (pushes < 0).any(),
        Kind.SADDLE: down[1] | (down[0] & is_open),
        Kind.DEGENERATE: ~down[0],
    }
    return jnp.select(list(verdicts.values()), list(verdicts), Kind.UNDETERMINED), lowest[2]
