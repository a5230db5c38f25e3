"""Problems with known answers, in other units: x = shift + scale·u, and a factor for each function.

The units are arguments, so that each problem compiles once.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxopt_notes as jn
from tests.solvers import constrained_problems, problems
from tests.solvers.constrained_problems import Problem


def _squares(residuals):
    start, minima = problems.PROBLEMS[residuals]
    return Problem(lambda u: problems.sum_of_squares(u, residuals), start, minima)


UNCONSTRAINED = "rosenbrock freudenstein_roth beale jennrich_sampson helical_valley box"
UNCONSTRAINED += " powell_singular wood kowalik_osborne brown_dennis"
PROBLEMS = {name: _squares(getattr(problems, name)) for name in UNCONSTRAINED.split()}
PROBLEMS |= {f"hs{number}": problem for number, problem in constrained_problems.PROBLEMS.items()}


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

    def check_kkt(self, x, units):
        return jn.check_kkt(self.f, x, (units,), bounds=self.bounds(units), **self.constraints)

    def is_solved(self, x, units):
        """Whether the value is a published minimum and the constraints hold, in the old units."""
        u, accuracy = jnp.asarray(units.u(np.asarray(x))), 1e-6 if x.dtype == np.float64 else 2e-3
        equal, below = (fn(u) if fn else 0.0 for fn in self.problem[3:5])
        value, minima = self.problem.f(u), self.problem.optimum
        close = np.isclose(value, minima, rtol=max(accuracy, 1e-5), atol=accuracy / 100).any()
        return bool(close and max(np.max(abs(equal)), np.max(below)) <= 10 * accuracy)
