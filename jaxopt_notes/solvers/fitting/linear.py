"""Linear problems: least squares, and positive definite systems."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import checks, inputs, trees
from jaxopt_notes._core.compilation import precise
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.tracing import trace
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.parameters import as_parameters
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg import cg, exact
from jaxopt_notes.linalg.dense import ScaledSVD
from jaxopt_notes.solvers.fitting.errors import from_jacobian
from jaxopt_notes.solvers.result import Result

_REFINEMENTS = 3


def linear_least_squares(A: Any, b: Any, *, weights: Any = None, ridge: float = 0.0) -> Result:
    """Minimize (Σ weight·(A·x − b)² + ridge·‖x‖²) / 2. Of several solutions, the shortest.

    It uses the singular values of A with columns of equal length, never AᵀA, and then refines the
    solution with residuals in twice the precision. Standard errors are as for ``least_squares``.

    Args:
        A: The matrix.
        b: One number for each of its rows.
        weights: One for each row.
        ridge: The strength of the penalty.

    https://doi.org/10.1007/BF01939321

    >>> found = jn.linear_least_squares(jnp.ones((3, 2)), [2, 2, 2])
    >>> print(found.params.round(5), found.rank)
    [1. 1.] 1
    """
    inputs.check_labels(inputs.label_axes({"A": A, "b": b, "weights": weights}, "the argument"))
    A, b = inputs.as_data(A, "A"), inputs.as_data(b, "b")
    if A.ndim != 2 or b.shape != A.shape[:1] or not A.size:
        raise ValueError(
            f"A must be a matrix with one row for each entry of b, not {A.shape} and {b.shape}"
        )
    if trees.is_complex(A) or trees.is_complex(b):
        raise TypeError("A and b must be real; least_squares takes complex problems")
    if weights is not None:
        weights = checks.non_negative("weights", inputs.as_array(weights, "weights"))
        if np.shape(weights) != b.shape:
            raise ValueError(f"weights {np.shape(weights)} must have the shape of b {b.shape}")
    ridge = checks.non_negative("ridge", ridge)
    return _least_squares(A, b, weights, None if isinstance(ridge, float) and not ridge else ridge)


@precise
def _least_squares(A: jax.Array, b: jax.Array, weights: Any, ridge: Any) -> Result:
    dtype = jnp.result_type(trees.widen(A), trees.widen(b))
    A, b = A.astype(dtype), b.astype(dtype)
    rows, size = A.shape
    if weights is not None:
        roots = trees.sqrt(weights.astype(dtype))
        A, b, rows = A * roots[:, None], b * roots, (weights > 0).sum()
    if ridge is not None:
        A = jnp.concatenate([A, trees.sqrt(trees.cast(ridge, dtype)) * jnp.eye(size, dtype=dtype)])
        b = jnp.pad(b, (0, size))
    x, residuals = _solution(A, b)
    columns, length = ScaledSVD.of(A), trees.norm(residuals)
    uncertainty = from_jacobian(columns, length / jnp.sqrt(rows - columns.rank))
    return Result(
        code=jnp.where(trees.all_finite((x, length)), Status.SUCCESS, Status.NON_FINITE),
        params=x,
        value=length * length / 2,
        steps=jnp.int32(1),
        evaluations=jnp.int32(1),
        standard_errors=uncertainty.errors,
        covariance=uncertainty.covariance,
        rank=columns.rank,
    )


def _shortest(columns: ScaledSVD, x: jax.Array) -> jax.Array:
    """``x`` without its part in the null space, in the original units."""

    def project() -> jax.Array:
        basis, _ = jnp.linalg.qr((columns.right * columns.lengths).T)
        return basis @ jnp.where(columns.values > 0, x @ basis, 0)

    return jax.lax.cond(columns.rank < x.size, project, lambda: x)


def _augmented(columns: ScaledSVD, f: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The x and r with r + A·x = f and Aᵀ·r = g."""
    kept = jnp.where(columns.values > 0, f @ columns.left, 0)
    shift = kept - columns.right @ (g / columns.lengths) * columns.inverses
    return (shift * columns.inverses) @ columns.right / columns.lengths, f - columns.left @ shift


@jax.custom_jvp
def _solution(A: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The solution and its residual, refined together (Björck, 1967)."""
    columns = ScaledSVD.of(A)

    def refine(_: Any, old: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, r = old
        dx, dr = _augmented(columns, -exact.product(A, x, r, -b), -exact.product(A.T, r))
        usable = trees.all_finite((dx, dr))
        return jnp.where(usable, x + dx, x), jnp.where(usable, r + dr, r)

    x, r = jax.lax.fori_loop(0, _REFINEMENTS, refine, _augmented(columns, b, 0 * A[0]))
    return _shortest(columns, x), r


@_solution.defjvp
def _solution_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    (A, _), (dA, db), (x, r) = primals, tangents, _solution(*primals)
    columns = ScaledSVD.of(A)
    dx, dr = _augmented(columns, db - dA @ x, -r @ dA)
    return (x, r), (dx * jnp.where(columns.rank < x.size, jnp.nan, 1), dr)


def conjugate_gradient(
    A: Any,
    b: Tree,
    *,
    preconditioner: Any = None,
    tolerance: float | None = None,
    max_steps: int | None = None,
) -> Result:
    """Solve A·x = b for a symmetric positive definite A. The value is xᵀAx/2 − bᵀx.

    Args:
        b: An array or a tree.
        A: A matrix, an operator such as ``jn.hessian(...)``, or a function from a tree to a tree.
        preconditioner: An approximation of A⁻¹, in any of those forms.
        tolerance: For the true residual, relative to ‖b‖. The default is 6e-6 in float32 and
            2e-12 in float64; with it, a residual at the level of rounding is a success too.
        max_steps: By default, ten for each unknown.

    https://doi.org/10.6028/jres.049.044

    >>> print(jn.conjugate_gradient([[2, 0], [0, 4]], [2, 2]).params.round(5))
    [1.  0.5]
    >>> jn.conjugate_gradient([[1, 0], [0, -1]], [1, 1]).status.name
    'NEGATIVE_CURVATURE'
    """
    tolerance = None if tolerance is None else checks.positive("tolerance", tolerance)
    limit = None if max_steps is None else np.int32(checks.count("max_steps", max_steps))
    b = as_parameters(b)
    inverse = None if preconditioner is None else _operator(preconditioner, "the preconditioner", b)
    return _conjugate_gradient(_operator(A, "A", b), b, inverse, tolerance, limit)


def _operator(given: Any, name: str, like: Tree) -> Any:
    """Something to multiply by, or a function as it is now."""
    if not callable(given):
        return inputs.with_arrays(given, name) if inputs.is_array_like(given) else given
    with jax.default_matmul_precision("highest"):
        return trace(given, (trees.each(trees.widen, like),))


@precise
def _conjugate_gradient(A: Any, b: Tree, inverse: Any, tolerance: Any, max_steps: Any) -> Result:
    coordinates = Coordinates(b)
    right = coordinates.flat(b)
    tolerances = Tolerances.for_solving(right)

    def on_vectors(operator: Any) -> Callable[[jax.Array], jax.Array]:
        apply = operator if callable(operator) else lambda tree: operator @ tree
        return lambda v: coordinates.flat(apply(coordinates.tree(v)))

    goal = tolerances.residual if tolerance is None else tolerance
    limit = 10 * right.size if max_steps is None else max_steps
    precondition = None if inverse is None else on_vectors(inverse)

    def solve(product: Any, right: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        found = cg.solve(product, right, goal / 2, limit, precondition)
        rounding = tolerances.rounding * found.scale * trees.norm(found.x) * (tolerance is None)
        true = trees.norm(right - product(found.x)) <= goal * trees.norm(right) + rounding
        code = jnp.where((found.code == Status.SUCCESS) & ~true, Status.STALLED, found.code)
        return found.x, (code, found.steps)

    x, (code, steps) = jax.lax.custom_linear_solve(
        on_vectors(A), right, solve, symmetric=True, has_aux=True
    )
    x = trees.straight_through(x * jnp.where(code == Status.SUCCESS, 1, jnp.nan), x)
    return Result(code, coordinates.tree(x), -(x @ right) / 2, steps, steps + 1)
