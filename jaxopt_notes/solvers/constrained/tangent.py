"""Scales for a constrained problem, and its Newton system by the null-space method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._objective.derivatives import linearized
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg.dense import ScaledSVD, column_lengths, matrix_of
from jaxopt_notes.linalg.newton import NewtonSystem, row_lengths
from jaxopt_notes.solvers.constrained.constraints import Constraints
from jaxopt_notes.solvers.surface import Surface

_SWEEPS = 4


class Scales(NamedTuple):
    """A length for each variable, and how much each function changes over those lengths."""

    variables: jax.Array
    objective: jax.Array
    constraints: jax.Array

    @classmethod
    def at(cls, constraints: Constraints, x: jax.Array, size: jax.Array) -> "Scales":
        """Balance the rows and columns of all first derivatives (Sinkhorn), from ``size`` on.

        That corrects a size which says nothing, being 0 or mostly offset. A scale is 0 if the
        problem offers none here.
        """

        def functions(x: jax.Array) -> jax.Array:
            return jnp.append(constraints.objective.value(x), constraints.values(x))

        values, pull_back = jax.vjp(functions, x)
        push = linearized(functions, x)[1]
        to_remove = abs(jnp.append(0, constraints.admissible(values[1:])))

        def sweep(_: int, old: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            spans = jnp.hypot(row_lengths(push, old[0]), to_remove)
            effects = row_lengths(lambda y: pull_back(y)[0], jnp.where(spans > 0, 1 / spans, 0))
            lengths = jnp.sqrt((spans > 0).sum() / (effects > 0).sum()).astype(x.dtype) / effects
            return jnp.where(effects > 0, lengths, old[0]), spans

        lengths, spans = jax.lax.fori_loop(0, _SWEEPS, sweep, (size, values))
        return cls(lengths, spans[0], spans[1:])

    def otherwise(self, old: "Scales") -> "Scales":
        return jax.tree.map(lambda a, b: jnp.where((a > 0) & (a < jnp.inf), a, b), self, old)

    def or_one(self) -> "Scales":
        return self.otherwise(jax.tree.map(jnp.ones_like, self))


class Linearization(NamedTuple):
    """The Lagrangian to second order at (x, y), and the constraints to first."""

    x: jax.Array
    gradient: jax.Array
    terms: jax.Array  # the sizes of those that cancel in the gradient
    hessian: jax.Array
    values: jax.Array
    jacobian: jax.Array
    units: jax.Array  # of the variables, in which each has a curvature of about 1
    eps: float  # the error of the Hessian

    @classmethod
    def at(
        cls, constraints: Constraints, x: jax.Array, y: jax.Array, scales: Scales
    ) -> "Linearization":
        surface = Surface(lambda x: constraints.lagrangian(x, y), region=constraints.region)
        gradient, product, eps = surface.derivatives(x)
        hessian, jacobian = matrix_of(product, x), jax.jacrev(constraints.values)(x)
        terms = abs(gradient - y @ jacobian) + abs(y) @ abs(jacobian)
        penalty = column_lengths(jacobian / scales.constraints[:, None])
        curvature = abs(jnp.diag(hessian)) + scales.objective * penalty * penalty
        curvature += (terms + eps * scales.objective / scales.variables) / scales.variables
        values = constraints.values(x)
        return cls(x, gradient, terms, hessian, values, jacobian, jax.lax.rsqrt(curvature), eps)

    def uncertainty(self, moves: jax.Array, tolerances: Tolerances) -> jax.Array:
        """How much of the gradient may be due to errors in the multipliers, and to such moves."""
        return tolerances.step * self.terms + abs(self.hessian) @ moves


def tangent_system(
    local: Linearization, active: jax.Array, free: jax.Array, tolerances: Tolerances
) -> tuple[NewtonSystem, ScaledSVD]:
    """A step onto the active constraints, and Newton's along them (Nocedal and Wright, 16.2).

    The decomposition gives the change of multipliers for a gradient in ``local.units``.
    """
    units = local.units * free
    normals = ScaledSVD.of((local.jacobian * active[:, None] * units).T)
    basis = normals.left * (normals.values > 0) * free[:, None]
    offset = -basis @ (normals.right @ (local.values * active / normals.lengths) * normals.inverses)
    tangent = jnp.diag(free.astype(units.dtype)) - basis @ basis.T
    hessian = local.hessian * units * units[:, None]
    reduced = tangent @ hessian @ tangent + jnp.eye(units.size, dtype=units.dtype) - tangent
    gradient = tangent @ (units * local.gradient + hessian @ offset)
    noise = tolerances.eps * (abs(tangent) @ (units * local.terms))
    system = NewtonSystem(
        product=lambda w: reduced @ w,
        gradient=jnp.where(abs(gradient) <= noise, 0, gradient),
        point=local.x * free / local.units,
        lift=lambda w: units * (tangent @ w),
        offset=units * offset,
        offset_gain=jnp.square(trees.norm(offset)) / 2,
    )
    return system, normals
