"""Stepping off a saddle."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.checks import Seed
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective.calling import Loss, Mode
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature import spectra
from jaxopt_notes.curvature.tolerances import Tolerances

_TOLERANCE = 0.1  # of the eigenvector: a rough one leads down just as well
_REACH = 16  # times ‖params‖: where to stop if the loss has no minimum along the line


def escape(
    loss: Loss,
    params: Tree,
    data: Tree = None,
    batch_size: int | None = None,
    *,
    args: Any = (),
    only: Selection = None,
    mesh: Mesh | None = None,
    max_products: int = 300,
    max_bytes: float | None = None,
    seed: Seed = 0,
) -> Tree:
    """New parameters, from a line search along the direction of most negative curvature.

    It goes to the first minimum along that line, on whichever side is lower. The loss never rises:
    where there is no way down, the parameters come back unchanged. The gradient need not be zero.
    Arguments are as for ``hessian``.

    >>> print(abs(jn.escape(lambda p: p[0] ** 2 - p[1] ** 2 + p[1] ** 4 / 2, [0, 0])).round(3))
    [0. 1.]
    """
    objective = Objective.of(loss, params, data, batch_size, args=args, only=only, mesh=mesh)
    # Lanczos at any size: its random start mixes tied eigenvectors, which breaks all symmetries.
    pair = spectra.eigenpairs(
        objective,
        1,
        "smallest",
        _TOLERANCE,
        key=checks.as_key("seed", seed),
        max_products=checks.count("max_products", max_products),
        max_bytes=max_bytes,
        method="lanczos",
    )
    # In the user's own dtypes too, since that is the loss which must not rise.
    with jax.default_matmul_precision("highest"):
        as_given = objective.changed(mode=Mode.EVALUATION).traced()
    moved, finite = _escape(objective, as_given, pair)
    if not trees.is_traced(finite) and not finite:
        raise ValueError("the loss or its derivatives are NaN or infinite at these parameters")
    return objective.whole(moved)


@analysis
def _escape(
    objective: Objective, as_given: Objective, pair: spectra.Eigenpairs
) -> tuple[Tree, jax.Array]:
    curvature, direction = pair.values[0], pair.vector(0)
    tolerances = Tolerances.for_judging(curvature, eps=objective.eps)

    def moved(step: Any) -> Tree:
        return each(lambda p, d: (p + step * d).astype(p.dtype), objective.params, direction)

    def loss(step: jax.Array) -> jax.Array:
        return as_given.mean(each(trees.widen, moved(step)))[0].astype(step.dtype)

    step = jax.lax.cond(
        curvature <= spectra.accuracy_of(objective, 0).needed(0, pair.scale),
        lambda: _line_search(loss, trees.nonzero(trees.norm(objective.params)), tolerances),
        lambda: jnp.zeros((), objective.dtype),
    )
    result = each(lambda new, old: jnp.where(step == 0, old, new), moved(step), objective.params)
    finite = jnp.isfinite(curvature)
    return each(lambda leaf: jnp.where(finite, leaf, jnp.nan), result), finite


def _line_search(
    loss: Callable[[jax.Array], jax.Array], unit: jax.Array, tolerances: Tolerances
) -> jax.Array:
    """The signed step to the lower of the two nearest minima, or 0 if nothing is clearly lower."""

    def losses(steps: jax.Array) -> jax.Array:
        values = jax.lax.map(loss, steps.ravel()).reshape(steps.shape)
        return jnp.where(jnp.isfinite(values), values, jnp.inf)

    lengths = unit * jnp.append(0, 2.0 ** jnp.arange(-30, 41)).astype(unit.dtype)
    steps = jnp.stack([lengths, -lengths])
    values = losses(steps)
    start = values[0, 0]
    noise = tolerances.noise * abs(start)
    lowest = jax.lax.cummin(values, axis=1)
    # A side ends once it has gone down, and then rises again; or if it never does, out of reach.
    fallen, rises = lowest < start - noise, values > lowest + noise
    has_minimum = (fallen & rises & (values < jnp.inf)).any(1, keepdims=True)
    ends = fallen & (rises | (~has_minimum & (lengths >= _REACH * unit)))
    values = jnp.where(jnp.cumsum(ends, axis=1) > ends, jnp.inf, values)

    nearby = steps.ravel()[values.argmin()] * 2 ** (jnp.arange(-7, 8, dtype=unit.dtype) / 8)
    values = losses(nearby)
    return jnp.where(values.min() < start - noise, nearby[values.argmin()], 0)
