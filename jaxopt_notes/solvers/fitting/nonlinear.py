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
from jaxopt_notes.linalg.dense import STEP, ScaledSVD, is_dense
from jaxopt_notes.solvers import loop
from jaxopt_notes.solvers.bounds import bounded
from jaxopt_notes.solvers.fitting.errors import Uncertainty, from_hessian, from_jacobian
from jaxopt_notes.solvers.fitting.robust import Robust
from jaxopt_notes.solvers.implicit import detached
from jaxopt_notes.solvers.methods.line_search import strong_wolfe
from jaxopt_notes.solvers.methods.recipes import LBFGS
from jaxopt_notes.solvers.methods.trust_region import gauss_newton_direction, levenberg_marquardt
from jaxopt_notes.solvers.minimize import MAX_STEPS, options, run, solved, traced_method
from jaxopt_notes.solvers.regions import Region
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
    bounds: Any = None,
    loss: str = "linear",
    f_scale: float = 1.0,
    absolute_sigma: bool = False,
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

    The result's ``covariance`` is s²·(JᵀJ)⁻¹, with s² the sum of squares over the degrees of
    freedom, and its ``standard_errors`` are the roots of the diagonal. They are infinite for a
    parameter that the data leave open, and take no account of bounds. The Jacobian J is dense.

    Args:
        method: "levenberg_marquardt", or "gauss_newton" with a line search.
        loss: SciPy's "linear", "soft_l1", "huber", "cauchy" or "arctan". All but the first resist
            outliers. Their covariance is Huber's (1981, 7.6), which outliers do not inflate.
        f_scale: The size of a residual at which such a loss stops being quadratic.
        absolute_sigma: Whether the residuals are already divided by their true errors, so that s
            is 1 and not estimated.
        data: The residuals of all batches count. See ``minimize`` for this and the others.

    https://doi.org/10.1007/BFb0067700

    >>> t = jnp.arange(5.0)
    >>> print(jn.least_squares(lambda k: jnp.exp(-k * t) - 0.5**t, 1.0).params.round(4))
    0.6931
    """
    checks.one_of("method", method, _METHODS)
    objective = Objective.of(
        residuals, x0, data, batch_size, args=args, only=only, mesh=mesh, output=any_tree
    )
    robust = Robust.of(loss, f_scale)
    has_shortcut = method == "levenberg_marquardt" and (
        robust is None or is_dense(objective.size, STEP)
    )
    chosen = options(objective, max_steps, tolerance, True, record_path)
    given = bounded(objective, bounds, x0), _METHODS[method], robust, bool(absolute_sigma)
    return solved(_least_squares, objective, *given, chosen=chosen._replace(shortcut=has_shortcut))


def _check_fits(rows: int, x: jax.Array) -> None:
    checks.matrix_fits(max(rows, x.size), x.size, x.dtype, "minimize() needs none")


@analysis
def _least_squares(
    objective: Objective,
    region: Region,
    method: Link,
    robust: Robust | None,
    absolute: bool,
    chosen: loop.Options,
) -> Result:
    def residuals(x: jax.Array) -> jax.Array:
        flat = objective.terms(x)
        if not flat.size:
            raise ValueError("there are no residuals")
        _check_fits(flat.size, x)
        return flat

    def softened(x: jax.Array) -> jax.Array:
        return robust.softened(residuals(x)) if robust else residuals(x)

    surface = Surface(lambda x: jnp.square(softened(x)).sum() / 2, softened, region, not robust)
    x, found = run(objective, surface, method, chosen)
    plain = surface._replace(residuals=residuals)
    r, jacobian = _derived(lambda s: jacobian_of(s.residuals, x), plain, chosen)
    columns = ScaledSVD.of(jacobian)
    influence, slope = robust.influence(r) if robust else (r, 1.0)
    spread = slope**0.5 if absolute else trees.norm(influence) / jnp.sqrt(r.size - columns.rank)
    uncertainty = from_jacobian(columns, spread / slope)
    return replace(_with_errors(objective, found, uncertainty), rank=columns.rank)


def _derived(compute: Callable[[Any], Tree], surface: Surface, chosen: loop.Options) -> Any:
    """Something from the surface's derivatives. Mended ones cannot be differentiated further."""
    if not chosen.mend:
        return compute(surface)
    mended = detached(lambda: compute(surface.mended()))
    return jax.tree.map(trees.straight_through, compute(surface), mended)


def _with_errors(objective: Objective, found: Result, uncertainty: Uncertainty) -> Result:
    uncertainty = uncertainty.if_solved(found.success)
    errors = objective.coordinates.tree(uncertainty.errors)
    return replace(found, standard_errors=errors, covariance=uncertainty.covariance)


def maximum_likelihood(
    log_likelihood: Callable[..., Any],
    x0: Tree,
    args: Any = (),
    *,
    bounds: Any = None,
    data: Tree = None,
    batch_size: int | None = None,
    only: Selection = None,
    mesh: Mesh | None = None,
    method: Link | None = None,
    max_steps: int = MAX_STEPS,
) -> Result:
    """Maximize ``log_likelihood(params, *args)``: the total, or one term for each observation.

    The result's value is the negative log-likelihood, and its ``covariance`` the inverse of that
    one's Hessian, so a mean in place of the total would make the ``standard_errors`` √N too large.
    They are infinite for a parameter that the data leave open, and take no account of bounds.
    With ``data``, the batches add up. The other arguments are those of ``minimize``.

    >>> data = jnp.array([1.0, 2.0, 3.0, 6.0])
    >>> found = jn.maximum_likelihood(lambda mean: -((data - mean) ** 2) / 2, 0.0)
    >>> print(found.params, found.standard_errors)
    3.0 0.5
    """
    objective = Objective.of(
        log_likelihood, x0, data, batch_size, args=args, only=only, mesh=mesh, output=trees.total
    )
    chosen = options(objective, max_steps, None, True, False)._replace(equilibrate=method is None)
    chosen = chosen._replace(shortcut=method is None and is_dense(objective.size, STEP))
    method = LBFGS if method is None else traced_method(method, objective.params)
    region = bounded(objective, bounds, x0)
    return solved(_maximum_likelihood, objective, region, method, chosen=chosen)


@analysis
def _maximum_likelihood(
    objective: Objective, region: Region, method: Link, chosen: loop.Options
) -> Result:
    def negative(x: jax.Array) -> jax.Array:
        _check_fits(x.size, x)
        return -objective.terms(x).sum()

    surface = Surface(negative, region=region)
    x, found = run(objective, surface, method, chosen)
    return _with_errors(objective, found, _derived(lambda s: from_hessian(s, x), surface, chosen))
