"""Optimizers are values."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.helpers import compilations, hard_gradients, trajectory


@pytest.mark.parametrize(
    "optimizer", [jn.adamw(0.1, b1=0.1), jn.swats(), jn.like_torch.nadam(), jn.adabelief(0.1)]
)
def test_the_printed_recipe_rebuilds_the_optimizer(optimizer):
    assert eval(repr(optimizer), vars(jn).copy()) == optimizer


def test_equal_settings_make_equal_optimizers():
    assert {jn.adam(0.1), jn.adam(0.1), jn.adam(0.2)} == {jn.adam(0.2), jn.adam(0.1)}
    assert jn.adam(0.1) != jn.nadam(0.1)


def test_lambdas_schedules_and_optax_links_survive_pickling():
    optimizer = jn.chain(
        optax.clip(1.0), jn.pointwise(lambda g: 2 * g), jn.adam(optax.linear_schedule(1, 0, 9))
    )
    paths = [
        trajectory(o, hard_gradients(9)) for o in (optimizer, pickle.loads(pickle.dumps(optimizer)))
    ]
    np.testing.assert_array_equal(*paths)


def test_a_new_rate_compiles_nothing_in_an_eager_call():
    params = jnp.ones(3)
    init, update = jn.adam(0.1)
    _, state = update(params, init(params))
    with compilations() as compiled:
        updates, _ = jn.adam(0.5).update(params, state)
    assert not compiled
    np.testing.assert_allclose(updates, -0.5, rtol=1e-5)


def test_stacked_optimizers_run_under_vmap():
    optimizers = [jn.adam(0.1, b1=0.5), jn.adam(0.3, b1=0.9)]
    stacked = jax.tree.map(lambda *settings: jnp.array(settings), *optimizers)
    gradients = hard_gradients(9)
    paths = jax.vmap(trajectory, (0, None))(stacked, gradients)
    for path, optimizer in zip(paths, optimizers, strict=True):
        np.testing.assert_allclose(path, trajectory(optimizer, gradients), atol=1e-6)


def test_a_step_is_differentiable_in_its_settings():
    def final(rate):
        return trajectory(jn.sgd(rate, 0.5), np.ones((2, 1)))[-1, 0]

    assert jax.grad(final)(0.1) == pytest.approx(-2.5)
