"""``fit(penalty=...)`` minimizes loss + penalty, whatever the optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet, Lasso, MultiTaskLasso, Ridge

import jaxopt_notes as jn

X, Y = load_diabetes(return_X_y=True)
X, Y = X / X.std(0), (Y - Y.mean()) / Y.std()
STEPS = 4000


def half_squares(w, batch):
    return jn.losses.mse(batch[0] @ w, batch[1], reduction="sum") / (2 * len(batch[0]))


def fading(rate, steps=STEPS):
    return optax.cosine_decay_schedule(rate, steps)


def assert_solution(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, atol=tolerance)
    np.testing.assert_array_equal(found == 0, expected == 0)


OPTIMIZERS = {
    "sgd": jn.sgd(0.2),
    "momentum": jn.sgd(0.05, 0.9),
    "adagrad": jn.adagrad(0.1),
    "rmsprop": jn.rmsprop(fading(0.01)),
    "adam": jn.adam(fading(0.01)),
    "constant amsgrad": jn.amsgrad(0.1),
    "lion": jn.lion(fading(0.003), weight_decay=0),
    "optax adam": optax.adam(fading(0.01)),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_lasso_matches_scikit_learn(optimizer):
    penalty = jn.regularizers.l1(0.05)
    run = jn.fit(
        half_squares, np.ones(10), OPTIMIZERS[optimizer], (X, Y), STEPS, None, penalty=penalty
    )
    assert_solution(run.params, Lasso(0.05, tol=1e-12).fit(X, Y).coef_, 1e-4)


@pytest.mark.parametrize(
    ("penalty", "model"),
    [
        (jn.regularizers.elastic_net(0.2, 0.4), ElasticNet(0.2, l1_ratio=0.4, tol=1e-12)),
        (jn.regularizers.ridge(0.5), Ridge(0.5 * len(X))),
        (jn.regularizers.l1(5.0), Lasso(5.0)),
    ],
)
def test_other_penalties_under_adam(penalty, model):
    run = jn.fit(
        half_squares, np.ones(10), OPTIMIZERS["adam"], (X, Y), STEPS, None, penalty=penalty
    )
    assert_solution(run.params, model.fit(X, Y).coef_, 1e-4)


def test_group_lasso_drops_whole_rows():
    targets = np.stack([Y, X[:, 0] * X[:, 2] + 0.5 * Y], axis=1)
    penalty = jn.regularizers.group_lasso(0.1)
    run = jn.fit(
        half_squares,
        np.ones((10, 2)),
        OPTIMIZERS["adam"],
        (X, targets),
        STEPS,
        None,
        penalty=penalty,
    )
    assert_solution(run.params, MultiTaskLasso(0.1, tol=1e-12).fit(X, targets).coef_.T, 1e-4)


@pytest.mark.parametrize("optimizer", [jn.adam(0.002), jn.sgd(0.005)], ids=["adam", "sgd"])
def test_zeros_survive_the_noise_of_mini_batches(optimizer):
    penalty = jn.regularizers.l1(0.1)
    run = jn.fit(half_squares, np.zeros(10), optimizer, (X, Y), 400, 34, penalty=penalty)
    assert_solution(run.params, Lasso(0.1, tol=1e-12).fit(X, Y).coef_, 0.02)


@pytest.mark.parametrize("optimizer", [jn.sgd(0.5), jn.adam(0.05)], ids=["sgd", "adam"])
def test_l0_finds_the_support_and_does_not_shrink_it(optimizer):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 8))
    y = x[:, :3] @ [2.0, -3.0, 1.5] + 0.1 * rng.standard_normal(200)
    run = jn.fit(
        half_squares, np.ones(8), optimizer, (x, y), 500, None, penalty=jn.regularizers.l0(0.05)
    )
    assert_solution(run.params, np.append(np.linalg.lstsq(x[:, :3], y)[0], np.zeros(5)), 1e-3)


@pytest.mark.parametrize("freeze", [jn.frozen(), optax.set_to_zero()])
def test_a_penalty_spares_frozen_and_unchosen_leaves(freeze):
    def distance(params):
        return sum((x - 1) ** 2 / 2 for x in params.values())

    start = dict.fromkeys(["frozen", "free", "penalized"], 0.3)
    optimizer = jn.partition({"frozen": freeze, "*": jn.adam(0.02)})
    penalty = jn.regularizers.l1(0.25, only=["frozen", "penalized"])
    found = jax.tree.map(
        float, jn.fit(distance, start, optimizer, epochs=500, penalty=penalty).params
    )
    assert found == pytest.approx({"frozen": 0.3, "free": 1, "penalized": 0.75}, abs=1e-4)
    assert found["frozen"] == jnp.float32(0.3)
