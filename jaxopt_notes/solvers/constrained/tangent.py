"""The certificate of a constrained point: its scales, and its Newton system in the null space."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._objective.derivatives import Function, linearized, second_order
from jaxopt_notes.curvature.certify import Certificate, Trajectory, certify
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg import newton
from jaxopt_notes.linalg.dense import ScaledSVD, column_lengths, matrix_of
from jaxopt_notes.linalg.newton import NewtonSystem, row_lengths, signs
from jaxopt_notes.solvers.constrained.constraints import Constraints
from jaxopt_notes.solvers.surface import Surface

_SWEEPS = 8


class Scales(NamedTuple):
    """A length for each variable, and how much each function changes over those lengths."""

    variables: jax.Array
    objective: jax.Array
    constraints: jax.Array

    @classmethod
    def at(cls, constraints: Constraints, x: jax.Array) -> "Scales":
        """Balance the rows and columns of all first derivatives (Sinkhorn), from |x| on.

        No length exceeds the one over which its derivatives change. That corrects a size which
        says nothing, being 0 or mostly offset. A variable that no scale reaches is tried at 1.
        """
        functions = _functions(constraints)
        values, pull_back = jax.vjp(functions, x)

        def sweep(seed: int, old: Scales) -> Scales:
            known = jnp.where(seed == _SWEEPS // 2, trees.nonzero(old.variables), old.variables)
            spans = _spans(constraints, x, known, seed)
            spans = jnp.where(spans > 0, spans, abs(values).at[0].set(0))  # a slack is a scale too
            weights = jnp.where(spans > 0, 1 / spans, 0)
            slopes = row_lengths(lambda y: pull_back(y)[0], weights, seed, constraints.is_dense)
            slopes *= jnp.sqrt((slopes > 0).sum() / (spans > 0).sum()).astype(x.dtype)
            lengths = jnp.where(slopes > 0, 1 / slopes, known)
            mixed = weights * signs(weights)
            product = second_order(lambda x: mixed @ functions(x), x, constraints.region.inset)[2]
            curvatures = lengths * row_lengths(product, lengths, seed)
            return cls(lengths * jax.lax.rsqrt(jnp.fmax(curvatures, 1)), spans[0], spans[1:])

        found = jax.lax.fori_loop(0, _SWEEPS, sweep, cls(abs(x), values[0], values[1:]))
        found = found.otherwise(found._replace(variables=jnp.ones_like(x)))
        # At a stationary point of f, only a step shows its scale.
        beside = constraints.region.project(x + found.variables * signs(x))
        change = abs(constraints.f(beside) - values[0])
        found = found.otherwise(found._replace(objective=change))
        return found.otherwise(jax.tree.map(jnp.ones_like, found))

    def moved(self, constraints: Constraints, x: jax.Array, travel: jax.Array) -> "Scales":
        """At a later point. Near a solution the slopes may vanish, so the lengths only grow."""
        lengths = jnp.maximum(self.variables, travel)
        spans = _spans(constraints, x, lengths)
        return Scales(lengths, spans[0], spans[1:]).otherwise(self)

    def otherwise(self, old: "Scales") -> "Scales":
        return jax.tree.map(lambda a, b: jnp.where((a > 0) & (a < jnp.inf), a, b), self, old)


def _functions(constraints: Constraints) -> Function:
    return lambda x: jnp.append(constraints.f(x), constraints.values(x))


def _spans(constraints: Constraints, x: jax.Array, lengths: jax.Array, seed: int = 0) -> jax.Array:
    """How much f and each constraint change over those lengths, or have to."""
    values, push = linearized(_functions(constraints), x)
    changes = row_lengths(push, lengths, seed, constraints.is_dense)
    return jnp.hypot(changes, jnp.append(0, constraints.admissible(values[1:])))


class Linearization(NamedTuple):
    """The Lagrangian to second order at (x, y), and the constraints to first."""

    x: jax.Array
    y: jax.Array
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
        hessian, jacobian = matrix_of(product, x), constraints.jacobian(x)
        terms = abs(gradient - y @ jacobian) + abs(y) @ abs(jacobian)
        penalty = column_lengths(jacobian / scales.constraints[:, None])
        curvature = abs(jnp.diag(hessian)) + scales.objective * penalty * penalty
        curvature += (terms + eps * scales.objective / scales.variables) / scales.variables
        values = constraints.values(x)
        return cls(x, y, gradient, terms, hessian, values, jacobian, jax.lax.rsqrt(curvature), eps)

    def uncertainty(self, moves: jax.Array, tolerances: Tolerances) -> jax.Array:
        """How much of the gradient may be due to errors in the multipliers, and to such moves."""
        return tolerances.step * self.terms + abs(self.hessian) @ moves


def certify_kkt(
    constraints: Constraints,
    local: Linearization,
    active: jax.Array,
    free: jax.Array,
    tolerances: Tolerances,
    trajectory: Trajectory | None = None,
) -> tuple[Certificate, jax.Array]:
    """``certify`` for the Lagrangian along the active constraints, in the free variables.

    Also returns the Newton step of the multipliers.
    """
    system, normals = _tangent_system(local, active, free, tolerances)
    model = newton.solve(system, local.eps, "search", dense=True)
    surface = Surface(lambda x: constraints.lagrangian(x, local.y), region=constraints.region)
    here = Sample(local.x, surface.value(local.x), local.gradient)
    certificate = certify(surface.sample, here, system, model, tolerances, trajectory)
    slope = local.gradient + local.hessian @ jnp.nan_to_num(certificate.step, posinf=0, neginf=0)
    return certificate, normals.solve(-local.units * free * slope) * active


def _tangent_system(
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
        offset_decrease=jnp.square(trees.norm(offset)) / 2,
    )
    return system, normals
