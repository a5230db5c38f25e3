"""Simulated annealing: a global search that needs no derivatives."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxopt_notes._core import checks, inputs, trees
from jaxopt_notes._core.checks import Seed, count
from jaxopt_notes._core.compilation import precise
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.tracing import Traced, trace
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.calling import scalar
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes._objective.reading import arguments
from jaxopt_notes.solvers.bounds import bounded
from jaxopt_notes.solvers.minimize import minimize
from jaxopt_notes.solvers.regions import Box, Region
from jaxopt_notes.solvers.result import Result, whole

_STAGES = 100
_COLDEST = 1e-5
# The temperature as a share of the first one, when a given share of the run has passed.
_COOLING = {
    "geometric": lambda progress: _COLDEST**progress,
    "linear": lambda progress: 1 - (1 - _COLDEST) * progress,
    "inverse": lambda progress: 1 / (1 + 1000 * progress),
}


class _Schedule(NamedTuple):
    chains: int
    steps_per_stage: int
    temperature: Any
    cooling: Callable[[jax.Array], jax.Array]
    key: jax.Array


class _Walker(NamedTuple):
    x: Tree
    value: jax.Array
    best: Tree
    best_value: jax.Array


def anneal(
    f: Callable[..., Any],
    x0: Tree,
    args: Any = (),
    *,
    bounds: tuple[Tree, Tree] | None = None,
    move: Callable[[jax.Array, Tree], Tree] | None = None,
    data: Tree = None,
    batch_size: int | None = None,
    only: Selection = None,
    mesh: Mesh | None = None,
    steps: int = 4000,
    chains: int = 32,
    temperature: float | None = None,
    cooling: str | Callable[[jax.Array], jax.Array] = "geometric",
    polish: bool | None = None,
    seed: Seed = 0,
) -> Result:
    """Search for the global minimum of ``f(params, *args)``, and return the best point seen.

    A move that raises f by Δ is accepted with probability exp(−Δ / T). At each of 100 stages, T
    falls and the chains are resampled toward the lower ones (Hukushima and Iba, 2003). Success
    means that the search ran to its end and found a finite value; nothing proves it the lowest.

    Args:
        chains: How many walk side by side.
        bounds: (lower, upper), each a number or a tree like ``x0``. f is never evaluated outside.
        move: ``move(key, x)`` proposes a neighbour, symmetrically; for discrete problems. The
            default changes one coordinate or all, by lengths that adapt to the acceptance rate.
        steps: For each chain.
        temperature: The first one. By default, the typical change of f in free moves from ``x0``.
        cooling: "geometric", "linear", "inverse", or a function from the share of the run that has
            passed to the share of the first temperature.
        polish: Whether to finish with ``minimize``, which needs derivatives. By default it does,
            unless there is a ``move``.

    https://doi.org/10.1063/1.1632130

    >>> found = jn.anneal(lambda x: x**2 - 10 * jnp.cos(2 * jnp.pi * x), 4.0, bounds=(-5, 5))
    >>> print(found.value)
    -10.0
    """
    if not callable(cooling):
        checks.one_of("cooling", cooling, _COOLING)
        cooling = _COOLING[cooling]
    else:
        cooling = trace(cooling, (0.5,))
    plan = _Schedule(
        count("chains", chains),
        -(-count("steps", steps) // _STAGES),
        None if temperature is None else checks.positive("temperature", temperature),
        cooling,
        checks.as_key("seed", seed),
    )
    if move is None:
        objective = Objective.of(f, x0, data, batch_size, args=args, only=only, mesh=mesh)
        region, polish = bounded(objective, bounds, x0), polish is None or bool(polish)
        return whole(objective, _continuous(objective, region, plan, polish))
    if polish or any(x is not None for x in (bounds, data, only, mesh)):
        raise ValueError("bounds, polish, data, only and mesh cannot go with a move of your own")
    start, args = jax.tree.map(jnp.asarray, inputs.with_arrays(x0, "x0")), arguments(args)
    with jax.default_matmul_precision("highest"):
        value = trace(lambda x: scalar(trees.widen(f(x, *args))), (start,))
        return _discrete(value, start, trace(move, (plan.key, start)), plan)


@precise
def _discrete(value: Traced, start: Tree, move: Traced, plan: _Schedule) -> Result:
    def draw(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.split(key, shape)

    return _search(value, start, draw, lambda key, x, _: move(key, x), plan)


@analysis
def _continuous(objective: Objective, region: Region, plan: _Schedule, polish: bool) -> Result:
    lower, upper = Box.of(region, objective.point).bounds
    x0 = jnp.clip(objective.point, lower, upper) * jnp.where(lower <= upper, 1, jnp.nan)
    reach = jnp.where(jnp.isfinite(upper - lower), upper - lower, 10 * jnp.maximum(abs(x0), 1))
    positions = jnp.arange(x0.size, dtype=jnp.uint32)

    def draw(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.bits(key, (*shape, 3), jnp.uint32)

    def move(bits: jax.Array, x: jax.Array, shortest: jax.Array) -> jax.Array:
        """Lengths are log-uniform up to the whole reach, so that jumps between basins go on."""
        length = shortest ** (bits[0] / 2.0**32).astype(x.dtype)
        offsets = trees.scrambled(positions + bits[1]).astype(x.dtype) / 2.0**31 - 1
        one = jnp.where(positions == (bits[2] >> 2) % x.size, jnp.sign(offsets), 0)
        x += reach * length * jnp.where(bits[2] & 3, one, offsets / x.size**0.5)
        x = jnp.where(x < lower, 2 * lower - x, jnp.where(x > upper, 2 * upper - x, x))
        return jnp.clip(x, lower, upper)

    found = _search(objective.value, x0, draw, move, plan)
    if polish:
        local = minimize(objective.value, found.params, bounds=region.bounds)
        better = (local.value <= found.value) & jnp.isfinite(local.value)
        found = replace(
            found,
            code=jnp.where(local.code == Status.UNBOUNDED, local.code, found.code),
            params=jnp.where(better, local.params, found.params),
            value=jnp.where(better, local.value, found.value),
            evaluations=found.evaluations + local.evaluations,
        )
    return replace(found, params=objective.rounded(found.params))


def _search(
    f: Callable[[Tree], jax.Array],
    start: Tree,
    draw: Callable[[jax.Array, tuple[int, ...]], jax.Array],
    move: Callable[[jax.Array, Tree, jax.Array], Tree],
    plan: _Schedule,
) -> Result:
    """Stage 0 accepts every finite move, which spreads the chains and measures f's changes."""
    shape = plan.steps_per_stage, plan.chains
    first_value = f(start)
    dtype = first_value.dtype

    def stage(carry: tuple[Any, ...], index: jax.Array) -> tuple[tuple[Any, ...], None]:
        walkers, hottest, shortest = carry
        keys = jax.random.split(jax.random.fold_in(plan.key, index), 2)
        now, following = hottest * jnp.stack(
            [plan.cooling((index + i).astype(float) / _STAGES) for i in (0, 1)]
        )
        now = jnp.where(index == 0, jnp.inf, now)
        luck = jax.random.uniform(keys[0], (shape[0] + 1, shape[1]), dtype)

        def step(walker: _Walker, drawn: tuple[jax.Array, jax.Array]) -> tuple[_Walker, Any]:
            x = move(drawn[0], walker.x, shortest)
            value = f(x)
            rise = value - walker.value
            accept = (rise < -now * jnp.log(drawn[1])) | (rise <= 0)
            here = optax.tree.where(accept, (x, value), walker[:2])
            best = optax.tree.where(value < walker.best_value, (x, value), walker[2:])
            return _Walker(*here, *best), (accept, jnp.where(jnp.isfinite(rise), abs(rise), 0))

        walkers, (accepted, changes) = jax.lax.scan(
            jax.vmap(step), walkers, (draw(keys[1], shape), luck[1:])
        )
        if plan.temperature is None:
            hottest = jnp.where(index == 0, _typical(changes), hottest)
        shortest = jnp.clip(shortest * jnp.exp(4 * (accepted.mean() - 0.25)), 1e-7, 0.1).astype(
            dtype
        )

        weights = jnp.exp(
            -(walkers.value - walkers.value.min()) * jnp.maximum(1 / following - 1 / now, 0)
        )
        shares = jnp.cumsum(weights) / weights.sum()
        parents = (shares < (jnp.arange(plan.chains)[:, None] + luck[0, 0]) / plan.chains).sum(1)
        x, value = jax.tree.map(lambda leaf: leaf.at[parents].get(mode="clip"), walkers[:2])
        return (walkers._replace(x=x, value=value), hottest, shortest), None

    walkers = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (plan.chains, *x.shape)), _Walker(*(start, first_value) * 2)
    )
    hottest = jnp.asarray(1.0 if plan.temperature is None else plan.temperature, dtype)
    (walkers, _, _), _ = jax.lax.scan(
        stage, (walkers, hottest, jnp.asarray(0.01, dtype)), jnp.arange(_STAGES + 1)
    )
    winner = walkers.best_value.argmin()
    params, value = jax.tree.map(lambda leaf: leaf[winner], walkers[2:])
    failure = jnp.where(value == -jnp.inf, Status.UNBOUNDED, Status.NON_FINITE)
    steps = (_STAGES + 1) * plan.steps_per_stage
    code = jnp.where(jnp.isfinite(value), Status.SUCCESS, failure)
    return Result(
        code, params, value, jnp.int32(steps), jnp.int32(min(steps * plan.chains + 1, 2**31 - 1))
    )


def _typical(changes: jax.Array) -> jax.Array:
    """Ten times the geometric mean of the changes that are not 0: a few huge ones do not count."""
    logs = jnp.log(trees.nonzero(changes))
    return 10 * jnp.exp(logs.sum() / jnp.maximum((changes > 0).sum(), 1))
