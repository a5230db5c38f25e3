"""Models with dropout, batch statistics and shared weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_digits

import jaxopt_notes as jn

IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = (IMAGES / 16).astype("float32")
TRAIN, VALIDATION = (IMAGES[:640], LABELS[:640]), (IMAGES[640:768], LABELS[640:768])


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx")


def test_an_nnx_cnn_trains_and_is_evaluated_without_dropout(nnx):
    rngs = nnx.Rngs(0)
    cnn = nnx.Sequential(
        nnx.Conv(1, 4, (3, 3), rngs=rngs),
        nnx.BatchNorm(4, momentum=0.9, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.2, rngs=rngs),
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(256, 10, rngs=rngs),
    )

    def loss(model, batch):
        return jn.losses.cross_entropy(model(batch[0].reshape(-1, 8, 8, 1)), batch[1])

    run = jn.fit(loss, cnn, jn.adamw(0.01), TRAIN, 4, validation=VALIDATION)
    model = run.params
    assert run.validation_loss < 0.6
    assert model.layers[3].rngs.count[...] == run.steps
    assert model.layers[1].mean[...].any()
    assert not cnn.layers[1].mean[...].any()
    assert not model.layers[3].deterministic

    hessian = jn.hessian(loss, model, VALIDATION, only="layers/5/bias")
    point = jn.classify(loss, model, VALIDATION, only="layers/5/bias")
    model.eval()
    assert run.validation_loss == pytest.approx(float(loss(model, VALIDATION)), rel=1e-4)
    assert point.value == pytest.approx(run.validation_loss, rel=1e-4)
    p = np.asarray(jax.nn.softmax(model(VALIDATION[0].reshape(-1, 8, 8, 1))))
    np.testing.assert_allclose(hessian.dense(), np.diag(p.mean(0)) - p.T @ p / len(p), atol=1e-6)


def test_shared_nnx_weights_stay_shared(nnx):
    layer = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    twice = nnx.Sequential(layer, layer)
    run = jn.fit(lambda model: model(jnp.ones(1))[0], twice, jn.sgd(0.1), epochs=1)
    first, second = run.params.layers
    assert first.kernel is second.kernel
    assert first.kernel[0, 0] == pytest.approx(0.8)


def test_an_equinox_mlp_with_dropout_and_batch_norm():
    keys = jax.random.split(jax.random.key(0))
    layers = [
        eqx.nn.Linear(64, 16, key=keys[0]),
        eqx.nn.BatchNorm(16, "rows", mode="batch"),
        eqx.nn.Dropout(0.1),
        eqx.nn.MLP(16, 10, 16, 1, key=keys[1]),
    ]
    start = jn.Stateful(*eqx.nn.make_with_state(eqx.nn.Sequential)(layers))

    def loss(model, batch, key):
        forward = jax.vmap(model.params, (0, None), (0, None), "rows")
        logits, state = forward(batch[0], model.state, key=jax.random.split(key, len(batch[0])))
        return jn.losses.cross_entropy(logits, batch[1]), state

    run = jn.fit(loss, start, jn.adam(0.01), TRAIN, 5, validation=VALIDATION)
    quiet = eqx.nn.inference_mode(run.params)
    expected = float(jax.jit(lambda: loss(quiet, VALIDATION, jax.random.key(7))[0])())
    assert run.validation_loss == pytest.approx(expected, rel=1e-4)
    assert expected < 0.7
    point = jn.classify(loss, run.params, VALIDATION, only="params/layers/0/bias")
    assert point.value == pytest.approx(expected, rel=1e-4)


def test_each_batch_gets_a_fresh_key_and_the_state_of_the_one_before():
    def loss(model, batch, key):
        calls, draws = model.state
        return model.params**2, (calls + 1, draws.at[calls].set(jax.random.uniform(key)))

    def draws(seed):
        start = jn.Stateful(1.0, (0, jnp.zeros(10)))
        run = jn.fit(loss, start, jn.sgd(0.1), np.arange(9), 2, 2, accumulate=2, seed=seed)
        return run.params.state[1].tolist()

    assert len({0, *draws(0), *draws(1)}) == 21
    assert draws(0) == draws(0)


def test_a_stateful_loss_must_return_its_state():
    with pytest.raises(TypeError, match=r"must return \(value, new state\)"):
        jn.fit(lambda model: model.params**2, jn.Stateful(1.0, 0), jn.sgd(0.1))


def test_a_model_left_in_evaluation_trains_with_its_statistics_but_a_chosen_layer_stays(nnx):
    model = nnx.Sequential(*(nnx.BatchNorm(64, momentum=0.5, rngs=nnx.Rngs(0)) for _ in "ab"))

    def moved():
        run = jn.fit(lambda model, rows: model(rows).mean(), model, jn.sgd(0.1), IMAGES[:64], 1)
        return [bool((layer.var[...] != 1).any()) for layer in run.params.layers]

    model.layers[0].eval()
    assert moved() == [False, True]
    model.eval()
    assert moved() == [True, True]


def test_linen_statistics_and_a_train_state_are_not_weights(nnx):
    from flax import linen
    from flax.training.train_state import TrainState

    layer, rows = linen.BatchNorm(use_running_average=True), IMAGES[:8, 20:23]
    variables = layer.init(jax.random.key(0), rows)
    state = TrainState.create(apply_fn=layer.apply, params=variables["params"], tx=jn.adam(0.1))

    def loss(variables, rows):
        return (layer.apply(variables, rows) ** 2).mean()

    def state_loss(state, rows):
        return loss({**variables, "params": state.params}, rows)

    assert jn.hessian(loss, variables, rows).shape == jn.hessian(state_loss, state, rows).shape
    assert jn.hessian(loss, variables, rows).shape == (6, 6)
    with pytest.raises(ValueError, match="'batch_stats', which are not weights"):
        jn.fit(loss, variables, jn.sgd(0.1), rows)
    with pytest.raises(TypeError, match=r"pass state\.params"):
        jn.fit(state_loss, state, jn.sgd(0.1), rows)
    run = jn.fit(loss, variables, jn.sgd(0.1), rows, only="params")
    assert (run.params["batch_stats"]["var"] == 1).all()
    assert run.train_loss < run.initial_loss
