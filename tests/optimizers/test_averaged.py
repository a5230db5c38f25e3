import chex
import jax
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.helpers import hard_gradients, random_tree, train

START = np.linspace(-1, 2, 6)


def with_average(optimizer, params, gradients):
    params, state = train(optimizer, params, gradients)
    return params, jn.evaluation_params(state, params)


@pytest.mark.parametrize("b1", [0.0, 0.9])
def test_schedule_free_follows_the_paper(b1, float64):
    gradients = hard_gradients(50)
    x = z = START
    for t, g in enumerate(gradients, 1):
        z = z - 0.1 * (g + 0.2 * ((1 - b1) * z + b1 * x))
        x = (1 - 1 / t) * x + z / t
    ours = with_average(jn.schedule_free_sgd(0.1, b1=b1, weight_decay=0.2), START, gradients)
    np.testing.assert_allclose(ours, [(1 - b1) * z + b1 * x, x], rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "make",
    [
        lambda library: library.schedule_free_adamw(0.5, 16, 0.8, 0.9, 1e-4, 0.1, 1.0),
        lambda library: library.schedule_free(optax.rmsprop(0.01), lambda t: 0.5 ** (t - 5.0) ** 2),
    ],
)
def test_schedule_free_follows_optax(make, float64):
    gradients = hard_gradients(100)
    y, state = train(make(optax.contrib), START, gradients)
    x = optax.contrib.schedule_free_eval_params(state, y)
    np.testing.assert_allclose(with_average(make(jn), START, gradients), [y, x], rtol=0, atol=1e-10)
    np.testing.assert_allclose(jn.evaluation_params(state, y), x, rtol=0, atol=1e-12)


@pytest.mark.parametrize("library", [jn, optax])
def test_the_average_is_found_under_a_partition(library):
    params, grads = random_tree([(3,)] * 2), random_tree([(3,)] * 2, seed=1, steps=4)
    free = jn.schedule_free_sgd(0.5)
    both = library.partition({"a": free, "b": jn.sgd(0.5)}, {"leaf0": "a", "leaf1": "b"})
    end, average = with_average(both, params, grads)
    z = params["leaf0"] - 0.5 * grads["leaf0"].cumsum(0)
    chex.assert_trees_all_close(average, {"leaf0": z.mean(0), "leaf1": end["leaf1"]}, atol=1e-6)


@pytest.mark.parametrize(("at", "expected"), [(2, -3.5), (9, -4.0)])
def test_averaging_that_starts_late_starts_where_the_parameters_are(at, expected):
    optimizer = jn.switch(jn.sgd(1.0), jn.schedule_free_sgd(1.0), at=at)
    assert with_average(optimizer, np.float32(0), np.ones(4, "f"))[1] == pytest.approx(expected)


def test_other_optimizers_are_evaluated_where_they_are():
    assert jn.evaluation_params(jax.eval_shape(jn.adam(0.1).init, START), START) is START


def test_schedule_free_refuses_what_it_cannot_honour():
    with pytest.raises(ValueError, match="no prox has seen"):
        jn.proximal(jn.schedule_free_sgd(), jn.regularizers.l1(0.1))
    with pytest.raises(ValueError, match="warmup_steps needs a constant"):
        jn.schedule_free_sgd(optax.constant_schedule(0.1), warmup_steps=5)
