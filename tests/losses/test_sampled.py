import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_expit

import jaxopt_notes as jn

TRUTH = np.array([0.45, 0.05, 0.2, 0.02, 0.18, 0.1])


@pytest.mark.parametrize("noise", [None, [1, 1, 2, 3, 1, 2]], ids=["log-uniform", "given"])
def test_nce_recovers_a_normalized_distribution(noise):
    def loss(bias, keys):
        zeros, ids = jnp.zeros((6, 1)), jnp.arange(6)
        return jn.losses.nce(
            zeros, ids, zeros, bias, TRUTH, num_sampled=500, key=keys[0], noise=noise
        )

    optimizer = jn.adam(optax.cosine_decay_schedule(0.1, 2000))
    run = jn.fit(loss, jnp.zeros(6), optimizer, np.arange(2000), epochs=1, batch_size=1)
    np.testing.assert_allclose(np.exp(run.params), TRUTH, rtol=0.02)


def test_the_formulas_when_the_noise_has_one_class(float64):
    x, table, bias = np.array([[0.5, -1.0]] * 2), np.array([[1.0, 2], [3, 4]]), np.array([0.1, 0.2])
    scores = x[0] @ table.T + bias
    options = {"num_sampled": 3, "key": 0, "noise": [0, 1], "reduction": "none"}
    np.testing.assert_allclose(
        jn.losses.negative_sampling(x, [0, 1], table, bias, **options),
        # The second example's negatives are all accidental hits.
        [-log_expit(scores[0]) - 3 * log_expit(-scores[1]), -log_expit(scores[1])],
    )
    delta = scores[1] - np.log(3)
    losses = jn.losses.nce(x, [0, 1], table, bias, **options)
    assert np.isnan(losses[0])  # the noise never draws this label, so it cannot be learnt
    assert losses[1] == pytest.approx(-log_expit(delta) - 3 * log_expit(-delta))


def test_the_logits_of_the_whole_vocabulary_are_never_formed():
    def loss(x, table):
        return jn.losses.nce(x, jnp.arange(2048), table, num_sampled=16, key=0)

    program = jax.jit(jax.grad(loss, (0, 1))).lower(jnp.ones((2048, 4)), jnp.ones((100_000, 4)))
    assert program.compile().memory_analysis().temp_size_in_bytes < 2048 * 100_000 / 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table": np.ones((5, 3))}, "rows as long"),
        ({"bias": np.ones(4)}, "one entry for each row"),
        ({"noise": np.zeros(5)}, "above 0"),
        ({"num_sampled": 0}, "num_sampled"),
    ],
)
def test_bad_input(change, message):
    arguments = {"table": np.ones((5, 2)), "num_sampled": 3, "key": 0}
    with pytest.raises(ValueError, match=message):
        jn.losses.nce(np.ones(2), 1, **{**arguments, **change})
