"""Problems of Moré, Garbow and Hillstrom (1981): residuals, a start, and the published minima."""

import jax.numpy as jnp
import numpy as np


def rosenbrock(x):
    return jnp.concatenate([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


def freudenstein_roth(x):
    return (
        x[0]
        + x[1] * jnp.array([(5 - x[1]) * x[1] - 2, (x[1] + 1) * x[1] - 14])
        - np.array([13, 29])
    )


def powell_badly_scaled(x):
    return jnp.array([1e4 * x[0] * x[1] - 1, jnp.exp(-x).sum() - 1.0001])


def brown_badly_scaled(x):
    return jnp.array([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


def beale(x):
    return np.array([1.5, 2.25, 2.625]) - x[0] * (1 - jnp.array([x[1], x[1] ** 2, x[1] ** 3]))


def jennrich_sampson(x):
    i = np.arange(1, 11)
    return 2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])


def helical_valley(x):
    turn = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + 0.5 * (x[0] < 0)
    return jnp.array([10 * (x[2] - 10 * turn), 10 * (jnp.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]])


def gaussian(x):
    half = [0.0009, 0.0044, 0.0175, 0.0540, 0.1295, 0.2420, 0.3521]
    t = (8 - np.arange(1, 16)) / 2
    return x[0] * jnp.exp(-x[1] * (t - x[2]) ** 2 / 2) - np.array([*half, 0.3989, *half[::-1]])


def meyer(x):
    y = [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744]
    y += [8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872]
    return x[0] * jnp.exp(x[1] / (45 + 5 * np.arange(1, 17) + x[2])) - np.array(y)


def gulf(x):
    t = np.arange(1, 100) / 100
    return jnp.exp(-(abs(25 + (-50 * np.log(t)) ** (2 / 3) - x[1]) ** x[2]) / x[0]) - t


def box(x):
    t = np.arange(1, 11) / 10
    return jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


def powell_singular(x):
    a, b, c, d = x
    return jnp.array([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


def wood(x):
    a, b, c, d = x
    coupling = [10**0.5 * (b + d - 2), (b - d) / 10**0.5]
    return jnp.array([10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c, *coupling])


def kowalik_osborne(x):
    y = np.array([1957, 1947, 1735, 1600, 844, 627, 456, 342, 323, 235, 246]) / 1e4
    u = np.array([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


def brown_dennis(x):
    t = np.arange(1, 21) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


def osborne_1(x):
    y = [844, 908, 932, 936, 925, 908, 881, 850, 818, 784, 751, 718, 685, 658, 628, 603, 580]
    y += [558, 538, 522, 506, 490, 478, 467, 457, 448, 438, 431, 424, 420, 414, 411, 406]
    t = 10 * np.arange(33)
    return np.array(y) / 1e3 - (x[0] + x[1] * jnp.exp(-t * x[3]) + x[2] * jnp.exp(-t * x[4]))


def watson(x):
    powers = np.vander(np.arange(1, 30) / 29, len(x), increasing=True)
    fit = powers[:, :-1] @ (np.arange(1, len(x)) * x[1:]) - (powers @ x) ** 2 - 1
    return jnp.append(fit, jnp.array([x[0], x[1] - x[0] ** 2 - 1]))


def penalty_1(x):
    return jnp.append(1e-5**0.5 * (x - 1), x @ x - 0.25)


def variably_dimensioned(x):
    total = np.arange(1, len(x) + 1) @ (x - 1)
    return jnp.append(x - 1, jnp.array([total, total**2]))


def brown_almost_linear(x):
    return jnp.append(x[:-1] + x.sum() - len(x) - 1, x.prod() - 1)


PROBLEMS = {
    rosenbrock: ([-1.2, 1], [0]),
    freudenstein_roth: ([0.5, -2], [0, 48.9842]),
    powell_badly_scaled: ([0, 1], [0]),
    brown_badly_scaled: ([1, 1], [0]),
    beale: ([1, 1], [0]),
    jennrich_sampson: ([0.3, 0.4], [124.362]),
    helical_valley: ([-1, 0, 0], [0]),
    gaussian: ([0.4, 1, 0], [1.12793e-8]),
    meyer: ([0.02, 4000, 250], [87.9458]),
    gulf: ([5, 2.5, 0.15], [0]),
    box: ([0, 10, 20], [0]),
    powell_singular: ([3, -1, 0, 1], [0]),
    wood: ([-3, -1, -3, -1], [0]),
    kowalik_osborne: ([0.25, 0.39, 0.415, 0.39], [3.07505e-4, 1.02734e-3]),
    brown_dennis: ([25, 5, -5, -1], [85822.2]),
    osborne_1: ([0.5, 1.5, -1, 0.01, 0.02], [5.46489e-5]),
    watson: ([0] * 9, [1.39976e-6]),
    penalty_1: (list(range(1, 11)), [7.08765e-5]),
    variably_dimensioned: ([1 - i / 10 for i in range(1, 11)], [0]),
    brown_almost_linear: ([0.5] * 10, [0, 1]),
}


def sum_of_squares(x, residuals):
    return (residuals(x) ** 2).sum()


def at_a_minimum(value, residuals, dtype):
    """Whether a value is a published minimum, to the digits that are published or can be held."""
    relative, absolute = (1e-5, 1e-13) if dtype == np.float64 else (1e-2, 1e-8)
    return np.isclose(value, PROBLEMS[residuals][1], rtol=relative, atol=absolute).any()
