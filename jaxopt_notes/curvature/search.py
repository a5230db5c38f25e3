"""Finding a critical point with a given number of downhill directions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.checks import MAX_BYTES, Seed
from jaxopt_notes._core.results import HasStatus, Status, result
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.calling import Loss
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature.certify import certify
from jaxopt_notes.curvature.classification import report
from jaxopt_notes.curvature.critical import Kind, Point
from jaxopt_notes.curvature.memory import check_dense_fits
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg import eigen, newton
from jaxopt_notes.linalg.dense import equilibrate, matrix_of
from jaxopt_notes.linalg.newton import NewtonSystem

_STEPS_PER_START = 100
_FIRST_TRUST = 0.1
_FARTHEST = 1e3  # in the units of the search: a climb that gets this far has left the landscape


@result
class Search(HasStatus):
    """The outcome of ``find_critical_point``.

    >>> found = jn.find_critical_point(jnp.cos, 0.5, index=1)
    >>> print(found.success, found.point.kind.name, abs(found.params) < 1e-3)
    True MAXIMUM True
    """

    code: jax.Array
    params: Tree
    """The critical point; after a failure, the point with the smallest gradient seen."""
    point: Point
    """What ``classify`` says of it."""
    steps: jax.Array

    @property
    def value(self) -> jax.Array:
        return self.point.value

    def _describe(self) -> str:
        found = "Found a" if self.success else "Found NO"
        return f"{found} critical point of that index in {self.steps} steps.\n{self.point}"


def find_critical_point(
    f: Loss,
    x0: Tree,
    index: int = 1,
    data: Tree = None,
    batch_size: int | None = None,
    *,
    args: Any = (),
    only: Selection = None,
    mesh: Mesh | None = None,
    max_steps: int = 5000,
    seed: Seed = 0,
) -> Search:
    """Search from ``x0`` for a stationary point whose Hessian has ``index`` negative eigenvalues.

    It climbs along the lowest ``index`` eigenvectors and descends along the rest, within a trust
    region, and ends as Newton's method (eigenvector following; Cerjan and Miller, 1981). A climb
    that leads nowhere is retried from a random point near ``x0``. Each step forms the Hessian.

    https://doi.org/10.1063/1.442352

    >>> found = jn.find_critical_point(lambda p: jnp.cos(p[0]) + p[1] ** 2, [2.0, 1.0], index=1)
    >>> print(found.point.kind.name, abs(found.params).round(4))
    SADDLE [0. 0.]
    """
    objective = Objective.of(f, x0, data, batch_size, args=args, only=only, mesh=mesh)
    check_dense_fits(objective, MAX_BYTES)
    if checks.count("index", index, minimum=0) > objective.size:
        raise ValueError(f"index {index} exceeds the number of parameters, {objective.size}")
    limit = checks.count("max_steps", max_steps)
    code, moved, point, steps = _search(objective, int(index), limit, checks.as_key("seed", seed))
    return Search(code, objective.whole(moved), point, steps)


class _Place(NamedTuple):
    """A point, with the Hessian's eigenpairs in the units of the search."""

    x: jax.Array
    values: jax.Array
    vectors: jax.Array
    slopes: jax.Array  # the gradient in their basis
    zero: jax.Array
    negatives: jax.Array
    stationary: jax.Array
    decrease: jax.Array


class _Walk(NamedTuple):
    place: _Place
    trust: jax.Array
    best: jax.Array
    best_slope: jax.Array
    steps: jax.Array
    steps_from_start: jax.Array
    starts: jax.Array
    found: jax.Array


def _step(place: _Place, index: int, trust: jax.Array) -> jax.Array:
    """A step in the eigenbasis: Newton's near the goal, and at most ``trust`` along each mode."""
    sign = jnp.where(jnp.arange(len(place.values)) < index, -1, 1)
    slopes, curvatures = sign * place.slopes, sign * place.values
    sizes = jnp.maximum(abs(curvatures), place.zero)
    damped = -2 * slopes / (sizes + jnp.hypot(sizes, 2 * slopes / trust))
    # Where the curvature has the wrong sign, leave at full speed, even from a zero slope.
    wrong = curvatures < -sign * place.zero
    return jnp.where(wrong, jnp.where(slopes > 0, -trust, trust), damped)


def _units(objective: Objective) -> jax.Array:
    """A length for each variable, over which all have the same effect on f at the start.

    Together they reach as far as the start is from 0, or else as changes f by its own size.
    """
    x, (value, gradient, product, _) = objective.point, objective.at(objective.point)
    matrix = matrix_of(product, x)
    scales = equilibrate(matrix)[1] * matrix.any(1)
    size = trees.norm(jnp.where(scales > 0, x / scales, 0))
    change = jnp.maximum(jnp.sqrt(abs(value)), trees.norm(gradient * scales))
    reach = trees.nonzero(jnp.maximum(size, change))
    # Near an inflection the curvature says little, and the slope limits the length.
    lengths = jnp.where(scales > 0, reach * scales, jnp.inf)
    lengths = jnp.minimum(lengths, 4 * reach * (reach / abs(gradient)))
    return jnp.where(lengths < jnp.inf, lengths, trees.nonzero(abs(x)))


@analysis
def _search(objective: Objective, index: int, max_steps: int, key: jax.Array) -> tuple[Any, ...]:
    x0, units = objective.point, _units(objective)
    tolerances = Tolerances.for_judging(x0, eps=objective.eps)

    def sample(x: jax.Array) -> Sample:
        return Sample(x, *objective.at(x)[:2])

    def look(x: jax.Array) -> _Place:
        value, gradient, product, _ = objective.at(x)
        matrix = matrix_of(product, x)
        system = NewtonSystem(lambda v: v @ matrix, gradient, x)
        model = newton.solve(system, tolerances.eps, "step", dense=True)
        found = certify(sample, Sample(x, value, gradient), system, model, tolerances)
        scaled = matrix * units * units[:, None]
        values, vectors = eigen.eigh(scaled)
        zero = tolerances.zero_eigenvalue(abs(values).max(), abs(scaled - scaled.T).max())
        slopes, count = vectors @ (units * gradient), (values < -zero).sum()
        return _Place(x, values, vectors, slopes, zero, count, found.stationary, found.decrease)

    def advance(walk: _Walk) -> _Walk:
        here = walk.place
        lost = ~(trees.norm((here.x - x0) / units) < _FARTHEST) | ~jnp.isfinite(here.slopes).all()
        lost |= walk.steps_from_start >= _STEPS_PER_START * jnp.where(here.stationary, 2, 1)
        noise = jax.random.normal(jax.random.fold_in(key, walk.starts), x0.shape, x0.dtype)
        # Curvature at the start may be an accident, so every other restart goes by the sizes.
        spread = jnp.where((walk.starts % 2 == 1) & (x0 != 0), abs(x0), units)
        anew = x0 + noise * spread * 2 ** (walk.starts // 2 % 4) / (4 * x0.size**0.5)
        step = _step(here, index, walk.trust)
        move = units * (step @ here.vectors)
        # Steps alone would never bring a variable to exactly 0.
        target = jnp.where(abs(here.x + move) <= tolerances.rounding * abs(move), 0, here.x + move)
        there = look(jnp.where(lost, anew, target))

        # The quadratic model is trusted as far as it predicts the gradient.
        change = here.values * step
        miss = trees.norm(there.slopes @ there.vectors - (here.slopes + change) @ here.vectors)
        error = miss / trees.nonzero(jnp.maximum(trees.norm(here.slopes), trees.norm(change)))
        taken = abs(step).max()
        trust = jnp.where(error < 0.1, jnp.maximum(walk.trust, 2 * taken), walk.trust)
        trust = jnp.where(error < 0.5, trust, taken / 4)

        arrived = here.stationary & (here.negatives == index)
        found = arrived & ~(
            there.stationary & (there.decrease < here.decrease / 2)
        )  # no more digits
        accept = ~found & (lost | (error < 0.5) | arrived)
        place = optax.tree.where(accept, there, here)
        slope = trees.norm(place.slopes)
        better = found | arrived | (slope < walk.best_slope)
        return _Walk(
            place=place,
            trust=jnp.where(lost, _FIRST_TRUST, trust),
            best=jnp.where(better, place.x, walk.best),
            best_slope=jnp.where(better, slope, walk.best_slope),
            steps=walk.steps + 1,
            steps_from_start=jnp.where(lost, 0, walk.steps_from_start + 1),
            starts=walk.starts + lost,
            found=found | (arrived & (walk.steps_from_start >= _STEPS_PER_START)),
        )

    first, zero = look(x0), jnp.int32(0)
    slope = trees.norm(first.slopes)
    finite = trees.all_finite((first.values, slope))
    walk = _Walk(
        first, jnp.full_like(slope, _FIRST_TRUST), x0, slope, zero, zero, zero, jnp.array(False)
    )
    walk = jax.lax.while_loop(lambda w: finite & ~w.found & (w.steps < max_steps), advance, walk)

    moved = objective.rounded(walk.best)
    point = report(objective.with_model(moved, objective.state), key)
    success = walk.found & (point.index == index) & (point.code < Kind.NOT_STATIONARY)
    cases = [success, ~finite, walk.found]
    code = jnp.select(
        cases, [Status.SUCCESS, Status.NON_FINITE, Status.STALLED], Status.OUT_OF_STEPS
    )
    return code, moved, point, walk.steps
