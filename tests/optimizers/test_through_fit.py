"""The wrappers and the methods that need more than a gradient all train through ``fit``."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn

RNG = np.random.default_rng(0)
X = RNG.standard_normal((50, 3), "f")
Y = X @ RNG.standard_normal((3, 2), "f") + 1 + 0.3 * RNG.standard_normal((50, 2), "f")
BEST = np.linalg.lstsq(np.c_[X, np.ones(50)], Y)[0]
FALLING = optax.linear_schedule(0.05, 0.0, 400)


def loss(params, batch):
    return jn.losses.mse(batch[0] @ params["w"] + params["b"], batch[1])


@pytest.mark.parametrize(
    ("optimizer", "accuracy"),
    [
        pytest.param(jn.compressed(jn.packed(jn.adam(FALLING))), 0.03, id="compressed"),
        pytest.param(jn.soap(FALLING, weight_decay=0.0), 0.03, id="soap"),
        pytest.param(jn.muon(FALLING), 0.03, id="muon"),
        pytest.param(jn.sophia(FALLING, b1=0.9, gamma=1.0), 0.03, id="sophia"),
        pytest.param(jn.schedule_free_adamw(0.2), 0.03, id="schedule_free"),
        pytest.param(jn.svrg(0.1, 8), 1e-5, id="svrg"),
    ],
)
def test_mini_batches_of_uneven_size_lead_to_the_least_squares_solution(optimizer, accuracy):
    start = {"w": jnp.zeros((3, 2)), "b": jnp.zeros(2)}
    run = jn.fit(loss, start, optimizer, (X, Y), epochs=100, batch_size=13)
    np.testing.assert_allclose(np.vstack([run.params["w"], run.params["b"]]), BEST, atol=accuracy)


def test_svrg_says_that_it_cannot_use_a_stream():
    start = {"w": jnp.zeros((3, 2)), "b": jnp.zeros(2)}
    with pytest.raises(TypeError, match="unless the data is streamed"):
        jn.fit(loss, start, jn.svrg(0.1), lambda: iter([(X, Y)]), epochs=1)
