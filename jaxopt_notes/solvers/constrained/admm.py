"""The alternating direction method of multipliers, for a penalty on a linear map of x."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import _data, trees
from jaxopt_notes._core.compilation import precise
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.trees import Tree
from jaxopt_notes.solvers import loop
from jaxopt_notes.solvers.implicit import as_root, detached
from jaxopt_notes.solvers.loop import RUNNING
from jaxopt_notes.solvers.methods.recipes import LBFGS
from jaxopt_notes.solvers.minimize import MAX_STEPS, check_proximal, options
from jaxopt_notes.solvers.regions import Function, Proximal
from jaxopt_notes.solvers.result import Multipliers, Result
from jaxopt_notes.solvers.surface import Surface
from jaxopt_notes.solvers.task import Task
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
    task = Task.of(f, x0, args)
    chosen = options(task, max_steps, tolerance, False, False)
    return task.whole(_admm(task, penalty, projection, _data.with_arrays(operator), method, chosen))


@precise
def _admm(
    task: Task,
    penalty: Any,
    projection: Any,
    operator: Any,
    method: Link | None,
    chosen: loop.Options,
) -> Result:
    def image(x: jax.Array) -> Tree:
        params = task.coordinates.tree(x)
        if operator is None:
            return params
        return operator(params) if callable(operator) else operator @ params

    split = Task.of(task.fn, image(task.x0), ())
    region, size = split.region(penalty, projection), task.x0.size
    assert isinstance(region, Proximal)

    def linear(x: jax.Array) -> jax.Array:
        return split.coordinates.flat(image(x))

    end = detached(
        lambda: _iterate(task, linear, region, LBFGS if method is None else method, chosen)
    )

    def conditions(point: jax.Array, rho: jax.Array) -> jax.Array:
        x, y = point[:size], point[size:]
        slope = jax.grad(lambda x: task.scalar(x) + y @ linear(x))(x)
        return jnp.append(slope / rho, linear(x) - region.step(linear(x) + y / rho, 1 / rho))

    point = jnp.append(end.z if operator is None else end.x, end.y)
    point = as_root(lambda _: lambda p: conditions(p, end.rho), point, end.code, definite=False)
    x, y = point[:size], point[size:]
    return Result(
        end.code,
        task.params(x),
        task.scalar(x) + region.penalty(linear(x)),
        end.steps,
        end.evaluations,
        multipliers=Multipliers(equalities=split.coordinates.tree(y)),
        primal_residual=end.residuals[0],
        dual_residual=end.residuals[1],
    )


def _iterate(
    task: Task, linear: Function, region: Proximal, method: Link, chosen: loop.Options
) -> _State:
    x0, eps = task.x0, float(jnp.finfo(task.x0.dtype).eps)
    tolerance = eps**0.6 if chosen.tolerance is None else chosen.tolerance
    inner_options = chosen._replace(max_steps=jnp.int32(MAX_STEPS), tolerance=None)

    def step(old: _State) -> _State:
        def augmented(x: jax.Array) -> jax.Array:
            apart = linear(x) - old.z
            return task.scalar(x) + apart @ (old.y + old.rho * apart / 2)

        inner = loop.solve(
            Surface(augmented), old.x, rule_of(method), task.coordinates, inner_options
        )
        x = inner.best.x
        mapped, transpose = jax.vjp(linear, x)
        z = region.step(mapped + old.y / old.rho, 1 / old.rho)
        y = old.y + old.rho * (mapped - z)
        pull = transpose(y)[0]

        residuals = jnp.stack([trees.norm(mapped - z), trees.norm(jax.grad(task.scalar)(x) + pull)])
        sizes = jnp.stack([trees.norm((mapped, z)), trees.norm(pull)])
        largest = jnp.maximum(old.largest, sizes)
        # Either size can tend to 0, so it counts as no less than a share of its largest.
        relative = residuals / trees.nonzero(jnp.maximum(sizes, eps**0.25 * largest))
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

    z, slope = region.enter(linear(x0)), trees.norm(jax.grad(task.scalar)(x0))
    rho = trees.nonzero(slope) / jnp.maximum(trees.norm(z), 1)
    unknown, largest = jnp.full(2, jnp.inf, x0.dtype), jnp.stack([trees.norm(z), slope])
    counts = jnp.int32(RUNNING), jnp.int32(0), jnp.int32(0)
    end = jax.lax.while_loop(
        lambda state: (state.code == RUNNING) & (state.steps < chosen.max_steps),
        step,
        _State(x0, z, jnp.zeros_like(z), rho, unknown, largest, *counts),
    )
    return end._replace(code=jnp.where(end.code == RUNNING, Status.OUT_OF_STEPS, end.code))
