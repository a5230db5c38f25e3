"""The dense KKT system of ``interior.py``: its rows, its units and its factors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._objective.derivatives import second_order
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg.dense import matrix_of
from jaxopt_notes.solvers.constrained.constraints import Constraints, negligible_moves
from jaxopt_notes.solvers.regions import Box
from jaxopt_notes.solvers.shortcut import damped_cholesky

_SWEEPS = 6


class Expansion(NamedTuple):
    """f, the Lagrangian's first two derivatives, and the constraints to first order."""

    x: jax.Array
    value: jax.Array
    gradient: jax.Array
    hessian: jax.Array
    values: jax.Array
    jacobian: jax.Array

    @classmethod
    def at(cls, constraints: Constraints, x: jax.Array, y: jax.Array) -> "Expansion":
        local = second_order(lambda x: constraints.lagrangian(x, y), x, constraints.region.inset)
        values, hessian = constraints.values(x), matrix_of(local.product, x)
        return cls(x, constraints.f(x), local.gradient, hessian, values, constraints.jacobian(x))

    def allowance(self, travel: jax.Array, tolerances: Tolerances) -> jax.Array:
        return jnp.linalg.norm(self.jacobian * negligible_moves(self.x, travel, tolerances), axis=1)


class Units(NamedTuple):
    """Those in which the Jacobian is balanced (Ruiz, 2001). They only steer the path."""

    variables: jax.Array
    constraints: jax.Array
    objective: jax.Array

    @classmethod
    def unknown(cls, constraints: Constraints, x: jax.Array) -> "Units":
        return cls(jnp.ones_like(x), jnp.ones(constraints.equal.size, x.dtype), jnp.ones_like(x[0]))

    @classmethod
    def of(cls, local: Expansion, box: Box) -> "Units":
        """From the widths of the bounds, or else the sizes of the start."""
        widths = trees.nonzero(box.upper - box.lower)

        def sweep(_: int, lengths: jax.Array) -> jax.Array:
            sizes = abs(local.jacobian) * lengths
            columns = (sizes / trees.nonzero(sizes.max(1, keepdims=True))).max(0)
            return jnp.minimum(lengths * jax.lax.rsqrt(trees.nonzero(columns)), widths)

        lengths = jnp.where(jnp.isfinite(widths), widths, trees.nonzero(abs(local.x)))
        lengths = jax.lax.fori_loop(0, _SWEEPS, sweep, lengths)
        spans = trees.nonzero((abs(local.jacobian) * lengths).max(1))
        # Most of a size may be an offset. A common factor brings it down to the way ahead.
        slope = abs(local.gradient * lengths).max()
        curvature = (abs(jnp.diag(local.hessian)) * lengths * lengths).max()
        ahead = jnp.maximum(abs(local.values / spans).max(), jnp.fmin(slope / curvature, 1))
        size = jnp.minimum(trees.nonzero(ahead), (widths / lengths).min())
        objective = trees.nonzero(size * jnp.maximum(slope, size * curvature))
        return cls(size * lengths, size * spans, objective)

    def scaled(self, local: Expansion) -> Expansion:
        lengths, per_f = self.variables, self.variables / self.objective
        return Expansion(
            x=local.x / lengths,
            value=local.value / self.objective,
            gradient=local.gradient * per_f,
            hessian=local.hessian * per_f * lengths[:, None],
            values=local.values / self.constraints,
            jacobian=local.jacobian * lengths / self.constraints[:, None],
        )

    def multipliers(self, y: jax.Array) -> jax.Array:
        """The constraints' own, from those of all rows."""
        return y[: self.constraints.size] * self.objective / self.constraints


class Rows(NamedTuple):
    """The equalities, the inequalities, and any lower and upper bounds, as c = 0 or c ≤ 0."""

    box: Box | None
    equalities: int
    functions: int  # the rows before the bounds
    equal: jax.Array  # equalities, and the lower bound of a variable whose bounds meet
    unequal: jax.Array  # inequalities, and the other finite bounds

    @classmethod
    def of(cls, constraints: Constraints) -> "Rows":
        box, equal = constraints.region, constraints.equal
        counts = int(equal.sum()), equal.size
        if not isinstance(box, Box):
            return cls(None, *counts, jnp.asarray(equal), jnp.asarray(~equal))
        pinned = box.lower == box.upper
        finite = (jnp.isfinite(side) & ~pinned for side in box.bounds)
        return cls(
            box, *counts, jnp.hstack([equal, pinned, pinned & False]), jnp.hstack([~equal, *finite])
        )

    @property
    def has_inequalities(self) -> np.bool_:
        return np.bool_(self.equal.size > self.equalities)

    @property
    def is_bound(self) -> np.ndarray:
        return np.arange(self.equal.size) >= self.functions

    def sides(self, entries: jax.Array) -> jax.Array:
        """Those of the lower and of the upper bounds; zeros if there are none."""
        if self.box is None:
            return jnp.zeros((2, 1), entries.dtype)
        return entries[self.functions :].reshape(2, -1)

    def values(self, own: jax.Array, x: jax.Array, units: Units) -> jax.Array:
        if self.box is None:
            return own
        sides = jnp.stack([self.box.lower - x, x - self.box.upper]) / units.variables
        return jnp.append(own, jnp.where(jnp.isfinite(sides), sides, -1))

    def push(self, jacobian: jax.Array, step: jax.Array) -> jax.Array:
        return jnp.hstack([jacobian @ step, *(() if self.box is None else (-step, step))])

    def pressure(self, y: jax.Array) -> jax.Array:
        """What the bounds add to the Lagrangian's gradient."""
        lower, upper = self.sides(y)
        return upper - lower

    def held(self, active: jax.Array) -> jax.Array:
        return self.sides(active).any(0)

    def onto(self, active: jax.Array, x: jax.Array) -> jax.Array:
        """``x`` with the active bounds met exactly."""
        return x if self.box is None else jnp.select([*self.sides(active)], self.box.bounds, x)


class Factors(NamedTuple):
    """Of [[H + shift + AᵀWA, Jᵀ], [J, 0]], where J has the equalities and A the other rows.

    LU does not square the condition of J, as eliminating the equalities would. It shows no
    inertia, so a Cholesky factorization finds the shift that makes H definite along them.
    """

    hessian: jax.Array
    jacobian: jax.Array
    weights: jax.Array
    shift: jax.Array
    lu: tuple[jax.Array, jax.Array]

    @classmethod
    def blank(cls, rows: Rows, x: jax.Array) -> "Factors":
        size = x.size + rows.equalities
        shapes = (x.size, x.size), (rows.functions, x.size), rows.equal.shape, (), (size, size)
        hessian, jacobian, weights, shift, lu = (jnp.zeros(shape, x.dtype) for shape in shapes)
        return cls(hessian + jnp.nan, jacobian, weights, shift, (lu, jnp.zeros(size, jnp.int32)))

    def renewed(
        self, local: Expansion, rows: Rows, weights: jax.Array, given: Tolerances
    ) -> "Factors":
        """Those of a quadratic program change only with its active set."""
        pairs = zip(self[:3], (local.hessian, local.jacobian, weights), strict=True)
        same = jnp.array([(old == new).all() for old, new in pairs]).all()
        return jax.lax.cond(same, lambda: self, lambda: self._of(local, rows, weights, given))

    def _of(self, local: Expansion, rows: Rows, weights: jax.Array, given: Tolerances) -> "Factors":
        equal, others = jnp.split(local.jacobian, [rows.equalities])
        matrix = local.hessian + others.T * weights[rows.equalities : rows.functions] @ others
        eye = jnp.eye(len(matrix), dtype=matrix.dtype)
        matrix += eye * rows.sides(weights).sum(0)
        penalized = matrix + equal.T @ equal / given.degenerate
        penalized += eye * given.rounding * abs(jnp.diag(penalized))
        shift = damped_cholesky(
            lambda shift: penalized + shift * eye, 0 * self.shift, self.shift / 16
        )[1]

        def factored(carry: Any) -> Any:
            corner = -carry[2] * jnp.eye(rows.equalities, dtype=matrix.dtype)
            whole = jnp.block([[matrix + 2 * shift * eye, equal.T], [equal, corner]])
            lu, pivots = jax.scipy.linalg.lu_factor(whole)
            # Redundant equalities make it singular, until the corner is not quite 0.
            again = ~(abs(jnp.diag(lu)) > given.rounding).all() & (carry[2] == 0)
            return lu, pivots, carry[2] + given.cancellation, again

        start = *self.lu, jnp.zeros_like(shift), jnp.array(True)
        lu = jax.lax.while_loop(lambda carry: carry[3], factored, start)[:2]
        return Factors(local.hessian, local.jacobian, weights, 2 * shift, lu)

    def solve(
        self, rows: Rows, gradient: jax.Array, values: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The steps of x and y that cancel a gradient of the Lagrangian and values of the rows."""
        first, pulls = rows.equalities, self.weights * values
        gradient += pulls[first : rows.functions] @ self.jacobian[first:] + rows.pressure(pulls)
        both = jax.scipy.linalg.lu_solve(self.lu, -jnp.append(gradient, values[:first]))
        dx, dy = jnp.split(both, [gradient.size])
        return dx, jnp.append(dy, (pulls + self.weights * rows.push(self.jacobian, dx))[first:])
