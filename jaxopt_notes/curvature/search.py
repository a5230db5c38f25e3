"""Finding a critical point with a given number of downhill directions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.checks import MAX_BYTES, Seed
from jaxopt_notes._core.results import HasStatus, Status, result
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.calling import Loss
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature.classification import report
from jaxopt_notes.curvature.critical import Kind, Point
from jaxopt_notes.curvature.evidence import Spectrum, Standard
from jaxopt_notes.curvature.operators import check_dense_fits

_STEPS_PER_START = 100
_FARTHEST = 1e3  # times max(1, ‖x0‖): a climb that gets this far has left the landscape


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
    x: jax.Array
    spectrum: Spectrum
    distance: jax.Array  # the length of the Newton step, in radii of stationarity


class _Walk(NamedTuple):
    place: _Place
    trust: jax.Array
    best: jax.Array
    best_slope: jax.Array
    steps: jax.Array
    steps_from_start: jax.Array
    starts: jax.Array
    found: jax.Array


def _step(spectrum: Spectrum, index: int, trust: jax.Array) -> jax.Array:
    """A step in the eigenbasis: Newton's near the goal, and at most ``trust`` along each mode."""
    sign = jnp.where(jnp.arange(len(spectrum.values)) < index, -1, 1)
    slopes, curvatures = sign * spectrum.slopes, sign * spectrum.values
    sizes = jnp.maximum(abs(curvatures), spectrum.floor)
    damped = -2 * slopes / (sizes + jnp.hypot(sizes, 2 * slopes / trust))
    # Where the curvature has the wrong sign, leave at full speed, even from a zero slope.
    wrong = curvatures < -sign * spectrum.zero
    return jnp.where(wrong, jnp.where(slopes > 0, -trust, trust), damped)


@analysis
def _search(objective: Objective, index: int, max_steps: int, key: jax.Array) -> tuple[Any, ...]:
    x0, eps = objective.point, objective.eps
    unit = jnp.maximum(1, trees.norm(x0))

    def look(x: jax.Array) -> _Place:
        standard = Standard.at(x, eps)
        spectrum = Spectrum.of(objective.at(x), standard)
        return _Place(x, spectrum, trees.norm(spectrum.newton_step) / standard.radius)

    def advance(walk: _Walk) -> _Walk:
        here, old = walk.place, walk.place.spectrum
        lost = ~(trees.norm(here.x - x0) < _FARTHEST * unit) | ~jnp.isfinite(here.distance)
        lost |= walk.steps_from_start >= _STEPS_PER_START * jnp.where(here.distance <= 1, 2, 1)
        noise = jax.random.normal(jax.random.fold_in(key, walk.starts), x0.shape, x0.dtype)
        anew = x0 + noise * unit * 2 ** (walk.starts % 4) / (4 * x0.size**0.5)
        step = _step(old, index, walk.trust)
        there = look(jnp.where(lost, anew, here.x + step @ old.vectors))

        # The quadratic model is trusted as far as it predicts the gradient.
        new = there.spectrum
        change = old.values * step
        miss = trees.norm(new.slopes @ new.vectors - (old.slopes + change) @ old.vectors)
        error = miss / trees.nonzero(jnp.maximum(trees.norm(old.slopes), trees.norm(change)))
        taken = abs(step).max()
        trust = jnp.where(error < 0.1, jnp.maximum(walk.trust, 2 * taken), walk.trust)
        trust = jnp.where(error < 0.5, trust, taken / 4)

        arrived = (here.distance <= 1) & ((old.values < -old.zero).sum() == index)
        found = arrived & ~(there.distance < 0.9 * here.distance)  # no more digits to gain
        accept = ~found & (lost | (error < 0.5) | arrived)
        place = jax.tree.map(lambda a, b: jnp.where(accept, a, b), there, here)
        slope = trees.norm(place.spectrum.slopes)
        better = found | arrived | (slope < walk.best_slope)
        return _Walk(
            place=place,
            trust=jnp.where(lost, unit / 10, trust),
            best=jnp.where(better, place.x, walk.best),
            best_slope=jnp.where(better, slope, walk.best_slope),
            steps=walk.steps + 1,
            steps_from_start=jnp.where(lost, 0, walk.steps_from_start + 1),
            starts=walk.starts + lost,
            found=found | (arrived & (walk.steps_from_start >= _STEPS_PER_START)),
        )

    first, zero = look(x0), jnp.int32(0)
    slope = trees.norm(first.spectrum.slopes)
    finite = trees.all_finite((first.spectrum.values, slope))
    walk = _Walk(first, unit / 10, x0, slope, zero, zero, zero, jnp.array(False))
    walk = jax.lax.while_loop(lambda w: finite & ~w.found & (w.steps < max_steps), advance, walk)

    moved = objective.rounded(walk.best)
    point = report(objective.with_model(moved, objective.state), key)
    success = walk.found & (point.index == index) & (point.code < Kind.NOT_STATIONARY)
    cases = [success, ~finite, walk.found]
    code = jnp.select(
        cases, [Status.SUCCESS, Status.NON_FINITE, Status.STALLED], Status.OUT_OF_STEPS
    )
    return code, moved, point, walk.steps
