"""Derivatives of a solution by the implicit function theorem, not through the solver's steps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._results import Status
from jaxopt_notes._tree import Tree
from jaxopt_notes.linalg import cg
from jaxopt_notes.linalg.dense import Modes, matrix_of
from jaxopt_notes.linalg.lanczos import Product
from jaxopt_notes.solvers.inspection import DENSE_UP_TO

Function = Callable[[jax.Array], jax.Array]


def differentiably(
    solver: Callable[[Function, Tree], tuple[jax.Array, jax.Array, Tree]],
    fn: Function,
    like: jax.Array,
    inputs: Tree,
    objective: Function = lambda value: value,
) -> tuple[jax.Array, Tree]:
    """Run ``x, code, rest = solver(fn, inputs)``, where x minimizes ``objective(fn(x))``.

    The x returned has the derivative −H⁻¹·∂g/∂θ in whatever θ ``fn`` closes over, or NaN if the
    code is not SUCCESS. ``inputs``, the solver's other numbers, do not count as changing it.
    """
    program = jax.make_jaxpr(fn)(like)

    def closed(constants: list[Any]) -> Function:
        return lambda x: jax.core.eval_jaxpr(program.jaxpr, constants, x)[0]

    @jax.custom_jvp
    def solution(constants: list[Any], inputs: Tree) -> tuple[jax.Array, jax.Array, Tree]:
        return solver(closed(constants), inputs)

    @solution.defjvp
    def solution_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        x, code, rest = solution(*primals)

        def gradient(constants: list[Any], x: jax.Array) -> jax.Array:
            return jax.grad(lambda x: objective(closed(constants)(x)))(x)

        _, push = jax.jvp(lambda constants: gradient(constants, x), primals[:1], tangents[:1])
        _, product = jax.linearize(lambda x: gradient(primals[0], x), x)
        change = jax.lax.custom_linear_solve(product, -push, _solve, symmetric=True)
        change *= jnp.where(code == Status.SUCCESS, 1, jnp.nan)
        return (x, code, rest), (change, *jax.tree.map(_no_change, (code, rest)))

    x, _, rest = solution(program.consts, jax.lax.stop_gradient(inputs))
    return x, rest


def _no_change(x: jax.Array) -> Any:
    return jax.custom_derivatives.zero_from_primal(x)


def _solve(product: Product, b: jax.Array) -> jax.Array:
    """NaN if the system has no solution, as where a minimum is not isolated."""
    eps = float(jnp.finfo(b.dtype).eps)
    if b.size > DENSE_UP_TO:
        found = cg.solve(product, b, eps**0.75, 20 * b.size)
        return jnp.where(found.code == Status.SUCCESS, found.x, jnp.nan)
    modes = Modes.of(matrix_of(product, b))
    along, firm = modes.vectors @ b, modes.values > 4 * modes.rounding
    solvable = (firm | (abs(along) <= eps**0.5 * abs(along).max())).all()
    return jnp.where(solvable, jnp.where(firm, along / modes.values, 0) @ modes.vectors, jnp.nan)
