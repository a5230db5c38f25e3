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
from jaxopt_notes.linalg.dense import Columns, column_lengths, matrix_of
from jaxopt_notes.linalg.eigen import ROUNDING, eigh
from jaxopt_notes.linalg.lanczos import irregular
from jaxopt_notes.solvers.bounds import bounded
from jaxopt_notes.solvers.constrained.constraints import Constraint, Constraints, Given
from jaxopt_notes.solvers.methods.recipes import newton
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
        tolerance: A condition holds if moving each variable by this share of max(|x|, 1) could
            account for its error. The default is 1e-6 in float64 and 3e-4 in float32.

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
    count = constraints.equal.size
    checks.matrix_fits(count + x.size, x.size, x.dtype, "the status of minimize() needs none")
    if tolerance is None:
        tolerance = max(1e-6, float(jnp.finfo(x.dtype).eps) ** 0.5)
    side = jnp.where(box.lower - x >= x - box.upper, -1, 1).astype(x.dtype)
    rows = _Rows(
        jnp.append(constraints.values(x), jnp.maximum(box.lower - x, x - box.upper)),
        jnp.vstack([jax.jacrev(constraints.values)(x), jnp.diag(side)]),
        jnp.append(constraints.equal, box.lower == box.upper),
    )
    moves = tolerance * jnp.maximum(abs(x), 1)
    slack = abs(rows.jacobian) @ moves
    active = rows.equal | (rows.values >= -slack)
    gradient = jax.grad(objective.value)(x)

    if multipliers is None:
        y = _estimated(gradient, rows, active, tolerance)
    else:
        y = constraints.flat(multipliers)
        pushes = -side * (gradient + y @ rows.jacobian[:count])
        y = jnp.append(y, jnp.where(active[count:], pushes, 0))

    def hessian(x: jax.Array, y: jax.Array) -> jax.Array:
        surface = Surface(lambda x: constraints.lagrangian(x, y[:count]), region=box)
        return matrix_of(surface.derivatives(x)[1], x)

    nearby = box.enter(x + 4 * moves * jnp.sign(irregular(x))), y * (1 + 4 * tolerance)
    matrix, shaken = jax.lax.map(
        lambda point: hessian(*point), jax.tree.map(lambda *p: jnp.stack(p), (x, y), nearby)
    )
    residual = abs(gradient + y @ rows.jacobian)
    allowed = tolerance * (abs(gradient) + abs(y) @ abs(rows.jacobian)) + abs(matrix) @ moves
    allowed += ROUNDING * jnp.finfo(x.dtype).eps * abs(gradient).max()
    binding = (abs(y[:, None] * rows.jacobian) > allowed).any(1)
    signed = jnp.where(rows.equal, 0, y)
    excess = jnp.where(rows.equal, abs(rows.values), jnp.maximum(rows.values, 0))
    errors = residual, excess, jnp.maximum(-signed, 0), abs(jnp.where(signed, y * rows.values, 0))
    passes = residual <= allowed, excess <= slack, ~binding | (signed >= 0), ~binding | active
    holds = {name: passed.all() for name, passed in zip(_CONDITIONS, passes, strict=True)}

    kind, curvature = _kind(matrix, shaken, rows, active, binding | rows.equal, signed * binding)
    stationary = holds["stationarity"] & holds["primal_infeasibility"] & holds["complementarity"]
    kind = jnp.where(stationary, kind, Kind.NOT_STATIONARY)
    kind = jnp.where(
        trees.all_finite((objective.value(x), residual, matrix)), kind, Kind.UNDETERMINED
    )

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
    columns = Columns.of(matrix)
    free = columns.solve(-gradient) * active
    factor = trees.reciprocal_scale(abs(gradient).max())

    def misfit(y: jax.Array) -> jax.Array:
        return jnp.square(matrix / columns.lengths @ y + gradient * factor).sum()

    units = factor * columns.lengths
    bounds = jnp.where(rows.equal, -np.inf, 0), jnp.where(active, np.inf, 0)
    signed = minimize(misfit, free * units, newton(), bounds=bounds, escape_saddles=False)
    as_good = jnp.sqrt(signed.value) <= jnp.sqrt(misfit(free * units)) + tolerance
    return jnp.where(as_good, signed.params / units, free)


def _kind(
    hessian: jax.Array,
    shaken: jax.Array,
    rows: _Rows,
    active: jax.Array,
    binding: jax.Array,
    pushes: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The kind of a stationary point, and its least curvature. ``shaken`` is a Hessian nearby."""
    normals = rows.jacobian / trees.nonzero(column_lengths(rows.jacobian.T))[:, None]
    eps = jnp.finfo(hessian.dtype).eps

    def along(kept: jax.Array) -> tuple[jax.Array, ...]:
        """The extreme curvatures that keep those constraints, the way down, and their error."""
        columns = Columns.of(normals * kept[:, None], jnp.ones_like(hessian[0]))
        tangent = columns.values <= eps**0.5
        basis = columns.right * tangent[:, None]
        reduced = basis @ hessian @ basis.T
        # The mean lies between the extremes, so it can stand in for the other directions.
        values, vectors = eigh(reduced + jnp.diag(~tangent * jnp.trace(reduced) / tangent.sum()))
        error = trees.norm(basis @ (shaken - hessian) @ basis.T)
        error += ROUNDING * eps * abs(hessian).max()
        lowest = jnp.where(tangent.any(), values[0], jnp.inf)
        return lowest, jnp.where(tangent.any(), values[-1], -jnp.inf), vectors[0] @ basis, error

    lowest, highest, ways, errors = jax.vmap(along)(jnp.stack([binding, active]))
    leaving = normals @ ways[0] * active
    is_open = (leaving <= eps**0.5).all() | (leaving >= -(eps**0.5)).all()
    down = lowest < -errors
    verdicts = {
        Kind.MINIMUM: (pushes >= 0).all() & (lowest[0] > errors[0]),
        Kind.MAXIMUM: (pushes <= 0).all() & (highest[0] < -errors[0]),
        Kind.NOT_STATIONARY: (pushes < 0).any(),
        Kind.SADDLE: down[1] | (down[0] & is_open),
        Kind.DEGENERATE: ~down[0],
    }
    return jnp.select(list(verdicts.values()), list(verdicts), Kind.UNDETERMINED), lowest[0]
