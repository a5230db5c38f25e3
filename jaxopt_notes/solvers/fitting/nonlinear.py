"""Fitting models: nonlinear least squares and maximum likelihood, with standard errors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.calling import any_tree
from jaxopt_notes._objective.derivatives import jacobian_of
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.linalg.dense import ScaledSVD
from jaxopt_notes.solvers import loop
from jaxopt_notes.solvers.fitting.errors import deviations as hessian_deviations
from jaxopt_notes.solvers.implicit import detached
from jaxopt_notes.solvers.methods.line_search import strong_wolfe
from jaxopt_notes.solvers.methods.recipes import LBFGS
from jaxopt_notes.solvers.methods.trust_region import gauss_newton_direction, levenberg_marquardt
from jaxopt_notes.solvers.minimize import MAX_STEPS, options, run, solved, traced_method
from jaxopt_notes.solvers.result import Result
from jaxopt_notes.solvers.surface import Surface
from jaxopt_notes.transforms import chain
from jaxopt_notes.transforms.value import Link

_METHODS = {
    "levenberg_marquardt": levenberg_marquardt(),
    "gauss_newton": chain(gauss_newton_direction(), strong_wolfe()),
}


def least_squares(
    residuals: Callable[..., Tree],
    x0: Tree,
    args: Any = (),
    *,
    data: Tree = None,
    batch_size: int | None = None,
    only: Selection = None,
    mesh: Mesh | None = None,
    method: Literal["levenberg_marquardt", "gauss_newton"] = "levenberg_marquardt",
    max_steps: int = MAX_STEPS,
    tolerance: float | None = None,
    record_path: bool = False,
) -> Result:
    """Minimize half the sum of the squares of ``residuals(params, *args)``, an array or a tree.

    The standard errors are the roots of the diagonal of s²·(JᵀJ)⁻¹, with s² the sum of squares
    over the degrees of freedom. They are infinite for a parameter that the data leave open. The
    Jacobian J is dense. With ``data``, the residuals of all batches count. See ``minimize``.

    >>> t = jnp.arange(5.0)
    >>> print(jn.least_squares(lambda k: jnp.exp(-k * t) - 0.5**t, 1.0).params.round(4))
    0.6931
    """
    checks.one_of("method", method, _METHODS)
    objective = Objective.of(
        residuals, x0, data, batch_size, args=args, only=only, mesh=mesh, output=any_tree
    )
    chosen = options(objective, max_steps, tolerance, True, record_path)
    return solved(_least_squares, objective, _METHODS[method], chosen=chosen)


def _check_fits(rows: int, x: jax.Array) -> None:
    checks.matrix_fits(max(rows, x.size), x.size, x.dtype, "minimize() needs none")


@analysis
def _least_squares(objective: Objective, method: Link, chosen: loop.Options) -> Result:
    def residuals(x: jax.Array) -> jax.Array:
        flat = objective.terms(x)
        if not flat.size:
            raise ValueError("there are no residuals")
        _check_fits(flat.size, x)
        return flat

    surface = Surface(lambda x: jnp.square(residuals(x)).sum() / 2, residuals)
    x, found = run(objective, surface, method, chosen)
    jacobian = _derived(lambda s: jacobian_of(s.residuals, x)[1], surface, chosen)
    columns = ScaledSVD.of(jacobian)
    spread = jnp.sqrt(2 * found.value / (len(jacobian) - columns.rank))
    errors = jnp.where(found.success, standard_errors(columns, spread), jnp.nan)
    return replace(found, standard_errors=objective.coordinates.tree(errors), rank=columns.rank)


def _derived(compute: Callable[[Any], jax.Array], surface: Surface, chosen: loop.Options) -> Any:
    """Something from the surface's derivatives. Mended ones cannot be differentiated further."""
    if not chosen.mend:
        return compute(surface)
    return trees.straight_through(compute(surface), detached(lambda: compute(surface.mended())))


def standard_errors(columns: ScaledSVD, spread: jax.Array) -> jax.Array:
    deviations = columns.deviations()
    return jnp.where(jnp.isinf(deviations), jnp.inf, spread * deviations)


def maximum_likelihood(
    log_likelihood: Callable[..., Any],
    x0: Tree,
    args: Any = (),
    *,
    data: Tree = None,
    batch_size: int | None = None,
    only: Selection = None,
    mesh: Mesh | None = None,
    method: Link | None = None,
    max_steps: int = MAX_STEPS,
) -> Result:
    """Maximize ``log_likelihood(params, *args)``: the total, or one term for each observation.

    The result's value is the negative log-likelihood. The standard errors are the roots of the
    diagonal of its inverse Hessian, so a mean in place of the total would make them √N too large.
    They are infinite for a parameter that the data leave open. With ``data``, the batches add up.

    >>> data = jnp.array([1.0, 2.0, 3.0, 6.0])
    >>> found = jn.maximum_likelihood(lambda mean: -((data - mean) ** 2) / 2, 0.0)
    >>> print(found.params, found.standard_errors)
    3.0 0.5
    """
    objective = Objective.of(
        log_likelihood, x0, data, batch_size, args=args, only=only, mesh=mesh, output=trees.total
    )
    chosen = options(objective, max_steps, None, True, False)._replace(equilibrate=method is None)
    method = LBFGS if method is None else traced_method(method, objective.params)
    return solved(_maximum_likelihood, objective, method, chosen=chosen)


@analysis
def _maximum_likelihood(objective: Objective, method: Link, chosen: loop.Options) -> Result:
    def negative(x: jax.Array) -> jax.Array:
        _check_fits(x.size, x)
        return -objective.terms(x).sum()

    surface = Surface(negative)
    x, found = run(objective, surface, method, chosen)
    deviations = _derived(lambda s: hessian_deviations(s, x), surface, chosen)
    errors = jnp.where(found.success, deviations, jnp.nan)
    return replace(found, standard_errors=objective.coordinates.tree(errors))
