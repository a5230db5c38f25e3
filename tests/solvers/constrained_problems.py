"""Problems of Hock and Schittkowski (1981), with their starts and published optima."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Problem(NamedTuple):
    f: Any
    start: list
    optimum: float
    equalities: Any = None
    inequalities: Any = None
    bounds: Any = None

    @property
    def constraints(self):
        return {name: getattr(self, name) for name in self._fields[3:]}


def hs113(x):
    weights, centre = np.array([1, 4, 1, 2, 5, 7, 2, 1]), np.array([10, 5, 3, 1, 0, 11, 10, 7])
    first = x[0] ** 2 + x[1] ** 2 + x[0] * x[1] - 14 * x[0] - 16 * x[1]
    return first + (weights * (x[2:] - centre) ** 2).sum() + 45


def hs113_limits(x):
    a, b, c, d, e, f, g, h, i, j = x
    limits = [
        4 * a + 5 * b - 3 * g + 9 * h - 105,
        10 * a - 8 * b - 17 * g + 2 * h,
        -8 * a + 2 * b + 5 * i - 2 * j - 12,
        3 * (a - 2) ** 2 + 4 * (b - 3) ** 2 + 2 * c**2 - 7 * d - 120,
        5 * a**2 + 8 * b + (c - 6) ** 2 - 2 * d - 40,
        (a - 8) ** 2 / 2 + 2 * (b - 4) ** 2 + 3 * e**2 - f - 30,
        a**2 + 2 * (b - 2) ** 2 - 2 * a * b + 14 * e - 6 * f,
        -3 * a + 6 * b + 12 * (i - 8) ** 2 - 7 * j,
    ]
    return jnp.array(limits)


def wood(x):
    a, b, c, d = x
    valleys = 100 * (b - a**2) ** 2 + (1 - a) ** 2 + 90 * (d - c**2) ** 2 + (1 - c) ** 2
    return valleys + 10.1 * ((b - 1) ** 2 + (d - 1) ** 2) + 19.8 * (b - 1) * (d - 1)


def double_integrator(steps):
    """Bring a mass to rest one unit away, with the least effort. Its dynamics are equalities."""

    def parts(z):
        return jnp.split(z, [steps + 1, 2 * steps + 2])

    def equalities(z):
        x, v, u = parts(z)
        moves = jnp.diff(x) - (v[:-1] + u / steps / 2) / steps, jnp.diff(v) - u / steps
        return jnp.hstack([*moves, x[0], v[0], x[-1] - 1, v[-1]])

    optimum = 12 * steps**2 / (steps**2 - 1)
    return Problem(
        lambda z: jnp.mean(parts(z)[2] ** 2), np.zeros(3 * steps + 2), optimum, equalities
    )


PROBLEMS = {
    6: Problem(lambda x: (1 - x[0]) ** 2, [-1.2, 1], 0, lambda x: 10 * (x[1] - x[0] ** 2)),
    14: Problem(
        lambda x: (x[0] - 2) ** 2 + (x[1] - 1) ** 2,
        [2, 2],
        1.393464980689302,
        lambda x: x[0] - 2 * x[1] + 1,
        lambda x: x[0] ** 2 / 4 + x[1] ** 2 - 1,
    ),
    26: Problem(
        lambda x: (x[0] - x[1]) ** 2 + (x[1] - x[2]) ** 4,
        [-2.6, 2, 2],
        0,
        lambda x: (1 + x[1] ** 2) * x[0] + x[2] ** 4 - 3,
    ),
    28: Problem(
        lambda x: (x[0] + x[1]) ** 2 + (x[1] + x[2]) ** 2,
        [-4, 1, 1],
        0,
        lambda x: x[0] + 2 * x[1] + 3 * x[2] - 1,
    ),
    38: Problem(wood, [-3, -1, -3, -1], 0, bounds=(-10, 10)),
    40: Problem(
        lambda x: -x[0] * x[1] * x[2] * x[3],
        [0.8] * 4,
        -0.25,
        lambda x: jnp.array([x[0] ** 3 + x[1] ** 2 - 1, x[0] ** 2 * x[3] - x[2], x[3] ** 2 - x[1]]),
    ),
    45: Problem(
        lambda x: 2 - x[0] * x[1] * x[2] * x[3] * x[4] / 120,
        [2] * 5,
        1,
        bounds=(0, np.arange(1, 6)),
    ),
    71: Problem(
        lambda x: x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2],
        [1, 5, 5, 1],
        17.0140173,
        lambda x: (x**2).sum() - 40,
        lambda x: 25 - x[0] * x[1] * x[2] * x[3],
        (1, 5),
    ),
    78: Problem(
        lambda x: x[0] * x[1] * x[2] * x[3] * x[4],
        [-2, 1.5, 2, -1, -1],
        -2.91970041,
        lambda x: jnp.array(
            [(x**2).sum() - 10, x[1] * x[2] - 5 * x[3] * x[4], x[0] ** 3 + x[1] ** 3 + 1]
        ),
    ),
    113: Problem(hs113, [2, 3, 5, 5, 1, 2, 7, 3, 6, 10], 24.3062091, inequalities=hs113_limits),
}
