"""``minimize``, and what the other solvers share with it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_notes import _checks, _data, _tree
from jaxopt_notes._compile import precise, separate
from jaxopt_notes._coordinates import Coordinates
from jaxopt_notes._objective import checked_scalar, split
from jaxopt_notes._tree import Tree, each
from jaxopt_notes.solvers import loop
from jaxopt_notes.solvers.implicit import Function, differentiably
from jaxopt_notes.solvers.methods import lbfgs
from jaxopt_notes.solvers.result import Result
from jaxopt_notes.solvers.surface import Surface
from jaxopt_notes.transforms.value import Link, rule_of

MAX_STEPS = 5000
_LBFGS = lbfgs()


class Task(NamedTuple):
    """A user's function ``fn(params, *args)`` and its start."""

    fn: Callable[..., Any]
    start: Tree  # the moving leaves
    fixed: Tree
    args: tuple[Any, ...]

    @classmethod
    def of(cls, fn: Callable[..., Any], x0: Tree, args: Any) -> "Task":
        if not callable(fn):
            raise TypeError(f"expected a function, not {fn!r}")
        args = args if type(args) is tuple else (args,)
        return cls(fn, *split(x0), tuple(map(_data.with_arrays, args)))

    @property
    def coordinates(self) -> Coordinates:
        return Coordinates(self.start)

    def __call__(self, x: jax.Array) -> Any:
        return self.fn(_tree.merge(self.coordinates.tree(x), self.fixed), *self.args)

    def scalar(self, x: jax.Array) -> jax.Array:
        return checked_scalar(self(x)).astype(x.dtype)

    def whole(self, found: Result) -> Result:
        """A result for the moving leaves, with the other leaves put back."""
        return replace(found, params=_tree.merge(found.params, self.fixed))


def options(
    task: Task, max_steps: Any, tolerance: Any, escape_saddles: bool, record_path: bool
) -> loop.Options:
    max_steps = min(_checks.count("max_steps", max_steps, minimum=0), 2**31 - 2)
    path_length = (max_steps + 1) * bool(record_path)
    if record_path:
        x0 = task.coordinates.flat(task.start)
        _checks.matrix_fits(path_length, x0.size, x0.dtype, "lower max_steps to record the path")
    tolerance = None if tolerance is None else _checks.positive("tolerance", tolerance)
    return loop.Options(np.int32(max_steps), tolerance, bool(escape_saddles), path_length)


def minimize(
    f: Callable[..., Any],
    x0: Tree,
    method: Link | None = None,
    args: Any = (),
    *,
    max_steps: int = MAX_STEPS,
    tolerance: float | None = None,
    escape_saddles: bool = True,
    record_path: bool = False,
) -> Result:
    """Find a local minimum of ``f(params, *args)``, starting from the pytree ``x0``.

    When the method slows down, the point is judged by its Newton step, which also finishes the
    job. Success means that this step is negligible and that no negative curvature was found. It
    works under ``jit`` and ``vmap``, and the solution has derivatives with respect to ``args``.

    Args:
        method: ``lbfgs()`` by default; any other method, or any first-order optimizer.
        tolerance: For the Newton step relative to each parameter, before that step is taken. The
            default is the root of the precision.
        escape_saddles: Whether to look for negative curvature at the end, step off, and go on.
        record_path: Whether to keep every point in ``result.path``.

    >>> found = jn.minimize(lambda p: 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2, [-1.2, 1])
    >>> print(found.success, found.params.round(4))
    True [1. 1.]
    """
    task = Task.of(f, x0, args)
    chosen = options(task, max_steps, tolerance, escape_saddles, record_path)
    return task.whole(_minimize(task, method_or_default(method), chosen))


def method_or_default(method: Link | None) -> Link:
    return _LBFGS if method is None else method


@precise
def _minimize(task: Task, method: Link, chosen: loop.Options) -> Result:
    return run(task, task.scalar, method, chosen)[1]


def half_squares(residuals: jax.Array) -> jax.Array:
    return (residuals * residuals).sum() / 2


def run(
    task: Task, fn: Function, method: Link, chosen: loop.Options, squares: bool = False
) -> tuple[jax.Array, Result]:
    """Minimize ``fn``, or half its sum of ``squares``. Returns the flat solution and the result."""
    objective = half_squares if squares else lambda value: value
    x0 = task.coordinates.flat(task.start)
    numbers, skeleton = separate((x0, task.start, method, chosen))

    def solver(fn: Function, numbers: list[Any]) -> tuple[jax.Array, jax.Array, loop.Outcome]:
        x0, start, method, chosen = skeleton.fill(numbers)
        surface = Surface(lambda x: objective(fn(x)), fn if squares else None)
        outcome = loop.solve(surface, x0, rule_of(method), Coordinates(start), chosen)
        return outcome.best.x, outcome.code, outcome

    x, outcome = differentiably(solver, fn, x0, numbers, objective)
    params = each(lambda new, old: new.astype(old.dtype), task.coordinates.tree(x), task.start)
    if any(leaf.dtype.itemsize < 4 for leaf in jax.tree.leaves(params)):
        value = objective(fn(task.coordinates.flat(params)))  # rounding has moved the point
    else:
        value = _tree.valued(objective(fn(x)), outcome.best.value)
    path = jax.vmap(task.coordinates.tree)(outcome.path) if chosen.path_length else None
    return x, Result(outcome.code, params, value, outcome.steps, outcome.evaluations, path)
