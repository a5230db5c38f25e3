"""Is this point a minimum, a saddle, or neither?"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.checks import MAX_BYTES, Seed
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.calling import Loss
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature import evidence
from jaxopt_notes.curvature.critical import Kind, Point
from jaxopt_notes.curvature.operators import Method, takes_dense_path

_DENSE_UP_TO = 1024  # further than for eigenpairs, since the dense path always has a verdict


def classify(
    loss: Loss,
    params: Tree,
    data: Tree = None,
    batch_size: int | None = None,
    *,
    args: Any = (),
    only: Selection = None,
    mesh: Mesh | None = None,
    gradient_tolerance: float | None = None,
    curvature_tolerance: float | None = None,
    max_products: int = 3000,
    max_bytes: float = MAX_BYTES,
    method: Method = "auto",
    seed: Seed = 0,
) -> Point:
    """Tell a minimum from a saddle by the Hessian's eigenvalues. Arguments are as for ``hessian``.

    Multiplying the loss by a positive constant does not change the verdict.

    Args:
        gradient_tolerance: The gradient norm up to which a point is stationary. By default the
            Newton step decides: it must be shorter than 1e-3 in float32, or 6e-6 in float64, plus
            a share of ‖params‖ for rounding.
        curvature_tolerance: The size up to which an eigenvalue is 0. By default it covers the
            rounding error, and what the eigenvalue changes by along the Newton step.
        method: "dense" is exact and is used up to 1,024 parameters. "lanczos" is matrix-free,
            and stops as soon as it has a verdict.

    >>> jn.classify(lambda w: (1 - w[0] * w[1]) ** 2, [0, 0])
    A saddle: the loss curves up in some directions and down in others.
      loss         1
      gradient     0
      eigenvalues  from -2 to 2; 1 negative, 50% positive
      Next: escape() steps down the negative curvature; then train on.
    """
    objective = Objective.of(loss, params, data, batch_size, args=args, only=only, mesh=mesh)
    given = {"gradient_tolerance": gradient_tolerance, "curvature_tolerance": curvature_tolerance}
    return report(
        objective,
        checks.as_key("seed", seed),
        is_dense=takes_dense_path(objective, method, _DENSE_UP_TO, max_bytes),
        max_products=checks.count("max_products", max_products),
        max_bytes=int(max_bytes),
        **{name: checks.non_negative(name, x) for name, x in given.items() if x is not None},
    )


@analysis
def report(
    objective: Objective,
    key: jax.Array,
    is_dense: bool = True,
    max_products: int = 0,
    max_bytes: int = 0,
    gradient_tolerance: Any = None,
    curvature_tolerance: Any = None,
) -> Point:
    x = objective.point
    local = objective.at(x)
    standard = evidence.Standard.at(x, objective.eps, curvature_tolerance)
    slope = trees.norm(local.gradient)

    def is_moving(scale: jax.Array) -> jax.Array:
        return slope > (
            scale * standard.radius if gradient_tolerance is None else gradient_tolerance
        )

    if is_dense:
        found = evidence.from_matrix(local, standard, key)
    else:
        found = evidence.from_products(local, standard, is_moving, max_products, max_bytes, key)

    near = trees.norm(found.newton_step) <= standard.radius
    stationary = near if gradient_tolerance is None else slope <= gradient_tolerance
    zero = jnp.full(2, found.zero)
    if curvature_tolerance is None:
        zero += jax.lax.cond(
            near & (slope > 0),
            lambda: _drift(objective, x, local.gradient, found),
            lambda: jnp.zeros_like(zero),
        )
    kind, doubt = evidence.verdict(found.ends, found.settled, zero, found.doubt)

    finite = trees.all_finite((local.value, slope, found.ends))
    smallest, largest = jnp.where(finite, found.ends, jnp.nan)
    uphill = found.vectors[0] @ local.gradient > 0
    direction = jnp.where(finite, jnp.where(uphill, -1, 1) * found.vectors[0], jnp.nan)
    spectrum = found.spectrum
    return Point(
        code=jnp.select([~finite, ~stationary], [Kind.UNDETERMINED, Kind.NOT_STATIONARY], kind),
        value=local.value,
        gradient_norm=slope,
        smallest=smallest,
        largest=largest,
        direction=objective.tree(direction),
        tolerance=zero[0],
        confidence=jnp.select([~finite, ~stationary], [0, 1], 1 - doubt),
        products=found.products,
        index=None if spectrum is None else (spectrum < -zero[0]).sum(),
        positive_share=None if spectrum is None else (spectrum > zero[1]).mean(),
    )


def _drift(
    objective: Objective, x: jax.Array, gradient: jax.Array, found: evidence.Evidence
) -> jax.Array:
    """How far each extreme eigenvalue may be from its value at the critical point itself.

    Just beside the flat point of x³ the curvature is positive, yet there is no minimum. A Newton
    step shows that: it halves the curvature, and the steps after it would add as much again.
    """

    def curvature_there(end: tuple[jax.Array, jax.Array]) -> jax.Array:
        value, vector = end
        # The Newton step is held back along faint curvature; here it has to go the whole way.
        missing = jnp.where(
            abs(value) > found.zero, -(vector @ gradient) / value - vector @ step, 0
        )
        return vector @ objective.at(x + step + missing * vector).product(vector)

    step = found.newton_step
    change = abs(jax.lax.map(curvature_there, (found.ends, found.vectors)) - found.ends)
    return jnp.where(change > found.zero, 4 * change, 0)
