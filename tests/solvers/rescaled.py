"""Problems with known answers, in other units: x = shift + scale·u, and a factor for each function.

The units are arguments, so that each problem compiles once.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxopt_notes as jn
from jaxopt_notes import Kind
from tests.solvers import constrained_problems, problems
from tests.solvers.constrained_problems import Problem


def _squares(residuals):
    start, minima = problems.PROBLEMS[residuals]
    return Problem(lambda u: problems.sum_of_squares(u, residuals), start, minima)


UNCONSTRAINED = "rosenbrock freudenstein_roth beale jennrich_sampson helical_valley box"
UNCONSTRAINED += " powell_singular wood kowalik_osborne brown_dennis"
PROBLEMS = {name: _squares(getattr(problems, name)) for name in UNCONSTRAINED.split()}
PROBLEMS |= {f"hs{number}": problem for number, problem in constrained_problems.PROBLEMS.items()}

# Curvature vanishes at these minima, so only the exact point is stationary in all units.
SINGULAR = {"powell_singular": [0, 0, 0, 0], "hs26": [1, 1, 1]}


def _waves(u):
    return jnp.cos(u[0] + u[1] / 2) + 2 * jnp.cos(u[1]) + u[2] ** 2 * jnp.cos(u[1])


# Problems with stationary points of every kind, which can be checked by hand.
LANDSCAPES = {
    "waves": (
        Problem(_waves, [1, 1, 1], None),
        {
            Kind.SADDLE: [(0, 0, 0), (np.pi, 0, 0), (np.pi / 2, np.pi, 0)],
            Kind.NOT_STATIONARY: [(0.2, 0, 0), (np.pi, 0, 0.2)],
        },
    ),
    "hills": (
        Problem(lambda u: _waves(jnp.append(u, 0)), [1, 1], None),
        {
            Kind.MINIMUM: [(np.pi / 2, np.pi)],
            Kind.MAXIMUM: [(0, 0)],
            Kind.SADDLE: [(np.pi, 0), (-np.pi / 2, np.pi)],
        },
    ),
    "sphere": (
        Problem(lambda u: u**2 @ np.arange(1, 4), [1, 1, 1], None, lambda u: u @ u - 1),
        {
            Kind.MINIMUM: [(1, 0, 0)],
            Kind.SADDLE: [(0, 1, 0)],
            Kind.MAXIMUM: [(0, 0, 1)],
            Kind.NOT_STATIONARY: [(0.6, 0.8, 0), (1.2, 0, 0)],
        },
    ),
}


class Units(NamedTuple):
    scale: np.ndarray
    shift: np.ndarray
    f: np.ndarray
    equalities: np.ndarray
    inequalities: np.ndarray

    @classmethod
    def drawn(cls, problem, seed, dtype):
        """Factors from 1e-6 to 1e6. A shift leaves at least half of each variable's digits."""
        rng, start = np.random.default_rng(seed), np.array(problem.start, float)
        shapes = [np.shape(fn(start)) if fn else () for fn in problem[3:5]]
        scale, *factors = (10 ** rng.uniform(-6, 6, shape) for shape in (start.shape, (), *shapes))
        digits = rng.uniform(-1, 2 if dtype == np.float32 else 6, start.shape)
        shift = scale * rng.choice([-1, 0, 1], start.shape) * 10**digits
        return cls(*(np.asarray(x, dtype) for x in (scale, shift, *factors)))

    def x(self, u):
        return (self.shift + self.scale * np.asarray(u, float)).astype(self.scale.dtype)

    def u(self, x):
        return (x - self.shift) / self.scale


class Rescaled:
    """The functions of (x, units)."""

    def __init__(self, problem):
        def rescaled(name):
            fn = getattr(problem, name)
            return fn and (lambda x, units: getattr(units, name) * fn(units.u(x)))

        self.problem, self.f = problem, rescaled("f")
        self.constraints = {name: rescaled(name) for name in ("equalities", "inequalities")}

    def bounds(self, units):
        return self.problem.bounds and tuple(map(units.x, self.problem.bounds))

    def minimize(self, units):
        start, bounds = units.x(self.problem.start), self.bounds(units)
        return jn.minimize(self.f, start, args=(units,), bounds=bounds, **self.constraints)

    def kinds(self, x, units):
        """What ``check_kkt`` says, and ``classify`` where there is no constraint."""
        reports = [jn.check_kkt(self.f, x, (units,), bounds=self.bounds(units), **self.constraints)]
        if all(given is None for given in self.problem.constraints.values()):
            reports.append(jn.classify(self.f, x, args=(units,)))
        return [report.kind for report in reports]

    def is_solved(self, x, units):
        """Whether the value is a published minimum and the constraints hold, in the old units."""
        u, accuracy = jnp.asarray(units.u(np.asarray(x))), 1e-6 if x.dtype == np.float64 else 2e-3
        equal, below = (fn(u) if fn else 0.0 for fn in self.problem[3:5])
        value, minima = self.problem.f(u), self.problem.optimum
        close = np.isclose(value, minima, rtol=max(accuracy, 1e-5), atol=accuracy / 100).any()
        return bool(close and max(np.max(abs(equal)), np.max(below)) <= 10 * accuracy)


def outcomes(name, seeds, dtype):
    """For each seed: the result, whether it is right, and pairs of a kind and the true one."""
    posed = Rescaled(PROBLEMS[name])
    for seed in seeds:
        units = Units.drawn(posed.problem, seed, dtype)
        found = posed.minimize(units)
        solved = posed.is_solved(found.params, units)
        points = {Kind.NOT_STATIONARY: units.x(posed.problem.start)}
        if name in SINGULAR:
            points[Kind.DEGENERATE] = units.x(SINGULAR[name])
        elif solved and found.success:
            points[Kind.MINIMUM] = found.params
        kinds = [(kind, true) for true, x in points.items() for kind in posed.kinds(x, units)]
        yield found, solved, kinds


def landscape_kinds(name, seeds, dtype):
    """Pairs of a kind and the true one."""
    problem, points = LANDSCAPES[name]
    posed = Rescaled(problem)
    for seed in seeds:
        units = Units.drawn(problem, seed, dtype)
        for true, places in points.items():
            yield from ((kind, true) for u in places for kind in posed.kinds(units.x(u), units))


def is_wrong(kind, true):
    """To say that curvature cannot tell is not wrong, at a stationary point."""
    return kind is not true and (kind is not Kind.DEGENERATE or true is Kind.NOT_STATIONARY)
