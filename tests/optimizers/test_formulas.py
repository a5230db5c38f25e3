"""Optimizers that no peer has, against their published formulas in NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_notes as jn
from tests.helpers import hard_gradients, outputs

pytestmark = pytest.mark.usefixtures("float64")
GRADIENTS = hard_gradients()


def assert_outputs(transformation, expected):
    np.testing.assert_allclose(outputs(transformation, GRADIENTS)[0], list(expected), atol=1e-12)


def averages(values, decay, start=0.0):
    for value in values:
        start = decay * start + (1 - decay) * value
        yield start


def corrected(values, decay):
    return np.array([x / (1 - decay**t) for t, x in enumerate(averages(values, decay), 1)])


def test_momentum_is_a_moving_average():
    assert_outputs(jn.momentum(0.9), averages(GRADIENTS, 0.9))


def test_rmsprop_can_start_from_the_first_square():
    rmsprop = jn.rms_scale(lambda t: jnp.where(t == 0, 0.0, 0.9))
    squares = np.array(list(averages(GRADIENTS**2, 0.9, start=GRADIENTS[0] ** 2)))
    assert_outputs(rmsprop, GRADIENTS / (np.sqrt(squares) + 1e-8))


def test_amsgrad_of_the_paper():
    amsgrad = jn.ratio(
        jn.momentum(0.9), jn.chain(jn.mean_square(0.99), jn.running_max(), jn.root(eps=1e-8))
    )
    largest = np.maximum.accumulate(list(averages(GRADIENTS**2, 0.99)))
    assert_outputs(amsgrad, list(averages(GRADIENTS, 0.9)) / (np.sqrt(largest) + 1e-8))


def test_laprop():
    normalized = GRADIENTS / (np.sqrt(corrected(GRADIENTS**2, 0.999)) + 1e-15)
    assert_outputs(jn.laprop(0.1), -0.1 * corrected(normalized, 0.9))


def test_swats_follows_the_paper_through_its_switch():
    rate, b1, b2, eps, tolerance = 0.01, 0.9, 0.999, 1e-9, 2e-5
    gradients = 1 + 0.3 * np.random.default_rng(0).standard_normal((300, 6))
    m = a = v = mean_rate = 0.0
    sgd_rate, steps = None, []
    for k, g in enumerate(gradients, 1):
        if sgd_rate is not None:
            v = b1 * v + g
            steps.append(-(1 - b1) * sgd_rate * v)
            continue
        m, a = b1 * m + (1 - b1) * g, b2 * a + (1 - b2) * g**2
        p = -rate * np.sqrt(1 - b2**k) / (1 - b1**k) * m / (np.sqrt(a) + eps)
        steps.append(p)
        gamma = p @ p / -(p @ g)
        mean_rate = b2 * mean_rate + (1 - b2) * gamma
        if k > 1 and abs(mean_rate / (1 - b2**k) - gamma) < tolerance:
            sgd_rate, switched_at = mean_rate / (1 - b2**k), k

    assert 5 < switched_at < 250
    ours, state = outputs(jn.swats(rate, tolerance=tolerance), gradients)
    np.testing.assert_allclose(ours, steps, atol=1e-12)
    assert jn.current_learning_rate(state) == pytest.approx(sgd_rate)
