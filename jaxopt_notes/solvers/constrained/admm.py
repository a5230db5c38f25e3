"""The alternating direction method of multipliers, for a penalty on a linear map of x."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxopt_notes._core import inputs, trees
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.tracing import Traced, trace
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.solvers import loop
from jaxopt_notes.solvers.implicit import as_root, detached
from jaxopt_notes.solvers.methods.recipes import LBFGS
from jaxopt_notes.solvers.minimize import MAX_STEPS, check_proximal, options, traced_method
from jaxopt_notes.solvers.regions import Function, Proximal, Region
from jaxopt_notes.solvers.result import Multipliers, Result, whole
from jaxopt_notes.solvers.surface import Surface
from jaxopt_notes.solvers.termination import RUNNING
from jaxopt_notes.transforms.value import Link, rule_of

_STEPS_BETWEEN_BALANCING = 10
_IMBALANCE = 3


class _State(NamedTuple):
    x: jax.Array
    z: jax.Array
    y: jax.Array
    rho: jax.Array
    residuals: jax.Array  # primal and dual
    largest: jax.Array  # of the sizes that they are measured against
    code: jax.Array
    steps: jax.Array
    evaluations: jax.Array


def admm(
    f: Callable[..., Any],
    x0: Tree,
    method: Link | None = None,
    args: Any = (),
    *,
    penalty: Any = None,
    projection: Callable[[Tree], Tree] | None = None,
    operator: Any = None,
    data: Tree = None,
    batch_size: int | None = None,
    only: Selection = None,
    mesh: Mesh | None = None,
    max_steps: int = MAX_STEPS,
    tolerance: float | None = None,
) -> Result:
    """Minimize a convex f(x) + φ(A·x), where φ is a ``penalty`` or the set of a ``projection``.

        x ← argmin f(x) + y·Ax + ρ‖Ax − z‖²/2,   z ← prox(Ax + y/ρ, 1/ρ),   y ← y + ρ·(Ax − z)

    ρ adapts to keep the two residuals in balance. The result holds them, and y as the multipliers
    of the equalities Ax = z.

    Args:
        method: For the step in x; ``lbfgs()`` by default.
        operator: A: a matrix, or a linear function of the parameters, such as ``jnp.diff`` for
            total variation. Without one, the result is z, whose zeros are exact.
        tolerance: For each residual, relative to its terms: 4e-10 in float64 and 7e-5 in float32.

    https://doi.org/10.1561/2200000016

    >>> f = lambda x: jnp.sum((x - jnp.array([0.0, 0.2, 3.0])) ** 2) / 2
    >>> found = jn.admm(f, [0, 0, 0], penalty=jn.regularizers.l1(0.4), operator=jnp.diff)
    >>> print(*(f"{x:.2f}" for x in found.params))
    0.30 0.30 2.60
    """
    check_proximal(penalty, projection)
    if penalty is None and projection is None:
        raise ValueError("admm needs a penalty or a projection")
    if not getattr(penalty, "convex", True):
        raise ValueError(f"admm needs a convex penalty, which {penalty!r} is not; use minimize")
    objective = Objective.of(f, x0, data, batch_size, args=args, only=only, mesh=mesh)
    chosen = options(objective, max_steps, tolerance, False, False)
    operator = inputs.with_arrays(operator, "the operator")

    def image(x: jax.Array) -> Tree:
        params = objective.coordinates.tree(x)
        if operator is None:
            return params
        return operator(params) if callable(operator) else operator @ params

    x = jax.ShapeDtypeStruct((objective.size,), objective.dtype)
    with jax.default_matmul_precision("highest"):
        mapping = trace(image, (x,))
    like = Coordinates(jax.tree.map(jnp.zeros_like, jax.eval_shape(Traced.__call__, mapping, x)))
    region = Proximal.of(penalty, projection, like, Region())
    method = LBFGS if method is None else traced_method(method, objective.params)
    return whole(objective, _admm(objective, region, mapping, operator is None, method, chosen))


@analysis
def _admm(
    objective: Objective,
    region: Proximal,
    image: Traced,
    is_identity: bool,
    method: Link,
    chosen: loop.Options,
) -> Result:
    split, size = Coordinates(image(objective.point)), objective.size

    def linear(x: jax.Array) -> jax.Array:
        return split.flat(image(x))

    end = detached(lambda: _iterate(objective, linear, region, method, chosen))

    def conditions(point: jax.Array, rho: jax.Array) -> jax.Array:
        x, y = point[:size], point[size:]
        slope = jax.grad(lambda x: objective.value(x) + y @ linear(x))(x)
        return jnp.append(slope / rho, linear(x) - region.step(linear(x) + y / rho, 1 / rho))

    point = jnp.append(end.z if is_identity else end.x, end.y)
    point = as_root(lambda _: lambda p: conditions(p, end.rho), point, end.code, definite=False)
    x, y = point[:size], point[size:]
    return Result(
        end.code,
        objective.rounded(x),
        objective.value(x) + region.penalty(linear(x)),
        end.steps,
        end.evaluations,
        multipliers=Multipliers(equalities=split.tree(y)),
        primal_residual=end.residuals[0],
        dual_residual=end.residuals[1],
    )


def _iterate(
    objective: Objective, linear: Function, region: Proximal, method: Link, chosen: loop.Options
) -> _State:
    x0, tolerances = objective.point, Tolerances.for_solving(objective.point)
    tolerance = tolerances.first_order if chosen.tolerance is None else chosen.tolerance
    inner_options = chosen._replace(max_steps=jnp.int32(MAX_STEPS), tolerance=None)

    def step(old: _State) -> _State:
        def augmented(x: jax.Array) -> jax.Array:
            apart = linear(x) - old.z
            return objective.value(x) + apart @ (old.y + old.rho * apart / 2)

        inner = loop.solve(
            Surface(augmented), old.x, rule_of(method), objective.coordinates, inner_options
        )
        x = inner.best.x
        mapped, transpose = jax.vjp(linear, x)
        z = region.step(mapped + old.y / old.rho, 1 / old.rho)
        y = old.y + old.rho * (mapped - z)
        pull = transpose(y)[0]

        residuals = jnp.stack(
            [trees.norm(mapped - z), trees.norm(jax.grad(objective.value)(x) + pull)]
        )
        sizes = jnp.stack([trees.norm((mapped, z)), trees.norm(pull)])
        largest = jnp.maximum(old.largest, sizes)
        # Either size can tend to 0, so it counts as no less than a share of its largest.
        relative = residuals / trees.nonzero(jnp.maximum(sizes, largest / tolerances.conflict))
        factor = jnp.clip(jnp.sqrt(relative[0] / relative[1]), 0.01, 100)
        due = (old.steps < _STEPS_BETWEEN_BALANCING) | (old.steps % _STEPS_BETWEEN_BALANCING == 0)
        rho = old.rho * jnp.where(due & (abs(jnp.log(factor)) > jnp.log(_IMBALANCE)), factor, 1)
        lost = (inner.code == Status.NON_FINITE) | (inner.code == Status.UNBOUNDED)
        code = jnp.where(
            lost, inner.code, jnp.where(relative.max() <= tolerance, Status.SUCCESS, RUNNING)
        )
        evaluations = old.evaluations + inner.evaluations
        return _State(
            x, z, y, rho, residuals, largest, code.astype(jnp.int32), old.steps + 1, evaluations
        )

    z, slope = region.project(linear(x0)), trees.norm(jax.grad(objective.value)(x0))
    rho = trees.nonzero(slope) / trees.nonzero(trees.norm(z))
    unknown, largest = jnp.full(2, jnp.inf, x0.dtype), jnp.stack([trees.norm(z), slope])
    counts = jnp.int32(RUNNING), jnp.int32(0), jnp.int32(0)
    end = jax.lax.while_loop(
        lambda state: (state.code == RUNNING) & (state.steps < chosen.max_steps),
        step,
        _State(x0, z, jnp.zeros_like(z), rho, unknown, largest, *counts),
    )
    return end._replace(code=jnp.where(end.code == RUNNING, Status.OUT_OF_STEPS, end.code))
