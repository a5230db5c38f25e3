"""Derivatives of a solution by the implicit function theorem, not through the solver's steps."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import with_full_precision
from jaxopt_notes._core.results import Status
from jaxopt_notes._objective.derivatives import linearized
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg import cg
from jaxopt_notes.linalg.dense import (
    THOROUGH,
    ScaledEigh,
    ScaledSVD,
    column_lengths,
    is_dense,
    matrix_of,
)
from jaxopt_notes.linalg.lanczos import Product
from jaxopt_notes.solvers.regions import Function

T = TypeVar("T")


def detached(compute: Callable[[], T]) -> T:
    """The result of ``compute()``, without derivatives in anything that it closes over."""
    program, shapes = jax.make_jaxpr(compute, return_shape=True)()
    constants = [jax.lax.stop_gradient(x) if trees.is_traced(x) else x for x in program.consts]
    results = jax.core.eval_jaxpr(program.jaxpr, constants)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def as_root(
    conditions: Callable[[jax.Array], Function], point: jax.Array, code: jax.Array, definite: bool
) -> jax.Array:
    """``point``, with the derivatives of a root of F = ``conditions(point)``.

    They are −(∂F/∂x)⁻¹·∂F/∂θ in whatever θ the conditions close over, or NaN if the code is not
    SUCCESS. ``definite`` says that ∂F/∂x is symmetric and positive definite.
    """
    program = jax.make_jaxpr(lambda found, x: conditions(found)(x))(point, point)

    @jax.custom_jvp
    def root(constants: list[Any], found: jax.Array, code: jax.Array) -> jax.Array:
        return found

    @functools.partial(root.defjvp, symbolic_zeros=True)
    @with_full_precision
    def root_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        constants, found, code = primals
        x = root(*primals)

        def residual(constants: list[Any], x: jax.Array) -> jax.Array:
            return jax.core.eval_jaxpr(program.jaxpr, constants, found, x)[0]

        # A constant that is not varied may have an infinite slope, which a zero would make NaN.
        changes = [None if isinstance(t, SymbolicZero) else t for t in tangents[0]]
        varied = trees.each(lambda _, constant: constant, changes, constants)
        push = jnp.zeros_like(x)
        if jax.tree.leaves(varied):
            push = linearized(lambda v: residual(trees.merge(v, constants), x), varied)[1](changes)
        _, product = linearized(lambda x: residual(constants, x), x)
        solve = _solve_definite if definite else _solve_general
        change = jax.lax.custom_linear_solve(product, -push, solve, solve, symmetric=definite)
        return x, change * jnp.where(code == Status.SUCCESS, 1, jnp.nan)

    return root(program.consts, point, code)


def _solve_definite(product: Product, b: jax.Array) -> jax.Array:
    """NaN if the system has no solution, as where a minimum is not isolated."""
    tolerances = Tolerances.for_solving(b)
    if not is_dense(b.size):
        found = cg.solve(product, b, tolerances.residual, 20 * b.size)
        return jnp.where(found.code == Status.SUCCESS, found.x, jnp.nan)
    modes = ScaledEigh.of(matrix_of(product, b))
    along, firm = modes.vectors @ b, modes.values > 4 * modes.rounding
    solvable = (firm | (abs(along) <= tolerances.half_digits * abs(along).max())).all()
    return jnp.where(solvable, jnp.where(firm, along / modes.values, 0) @ modes.vectors, jnp.nan)


def _solve_general(product: Product, b: jax.Array) -> jax.Array:
    """Likewise for any matrix. Redundant constraints make it singular, but leave a solution."""
    tolerances = Tolerances.for_solving(b)
    if not is_dense(b.size, THOROUGH):
        allowed = tolerances.half_digits * trees.norm(b)
        x, _ = jax.scipy.sparse.linalg.gmres(
            product, b, tol=tolerances.residual, restart=100, maxiter=50, solve_method="incremental"
        )
        return jnp.where(trees.norm(product(x) - b) <= allowed, x, jnp.nan)
    transposed = matrix_of(product, b)
    lengths = trees.nonzero(column_lengths(transposed))
    columns, b = ScaledSVD.of((transposed / lengths).T), b / lengths
    unmet = jnp.where(columns.values == 0, b @ columns.left, 0)
    solvable = trees.norm(unmet) <= tolerances.half_digits * trees.norm(b)
    return jnp.where(solvable, columns.solve(b), jnp.nan)
