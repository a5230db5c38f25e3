"""However the rows are batched, a loss built from ``jn.losses`` is that of one call on them all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_notes as jn
from tests.training.line import stream

rng = np.random.default_rng(0)
X = rng.standard_normal((11, 5, 3)).astype("float32")
LABELS = np.where(np.arange(5) < rng.integers(0, 6, (11, 1)), rng.integers(0, 3, (11, 5)), -1)
DATA, W = (X, LABELS), rng.standard_normal((3, 3)).astype("float32")


def tokens(w, x, labels):
    return jn.losses.cross_entropy(x @ w, labels, ignore_label=-1)


def by_step(w, batch):
    def step(total, column):
        return total + tokens(w, *column), None

    return jax.lax.scan(step, 0.0, jax.tree.map(lambda x: x.swapaxes(0, 1), batch))[0]


def variance(w, batch):
    values, real = (batch[0] @ w)[..., 0], batch[1] >= 0
    return jn.losses.weighted_mean((values - jn.losses.weighted_mean(values, real)) ** 2, real)


LOSSES = {
    "padded": lambda w, b: tokens(w, *b),
    "with a penalty": lambda w, b: (
        tokens(w, *b) + jn.losses.mse(w, 0 * w, [1, 2, 3]) + jn.regularizers.ridge(0.1)(w)
    ),
    "jit and checkpoint": jax.jit(jax.checkpoint(lambda w, b: tokens(w, *b))),
    "a branch": lambda w, b: jax.lax.cond(w[0, 0] < 9, tokens, lambda w, *_: w.sum(), w, *b),
    "a scan over time": by_step,
    "an ensemble": lambda w, b: jax.vmap(tokens, (0, None, None))(jnp.stack([w, -w]), *b).sum(),
    "within each row": lambda w, b: jax.vmap(tokens, (None, 0, 0))(w, *b).mean(),
    "perplexity": lambda w, b: jnp.exp(tokens(w, *b) / 4),
    "a root": lambda w, b: jnp.sqrt(jn.losses.mse(b[0] @ w, b[0])),
    "learnt weights": lambda w, b: jn.losses.mse(b[0] @ w, b[0], jnp.exp(b[0] @ w[0])),
    "a mean of a mean": variance,
}


@pytest.mark.parametrize("name", LOSSES)
def test_value_gradient_and_hessian_are_those_of_one_call(name):
    loss = LOSSES[name]
    value, gradient = jax.jit(jax.value_and_grad(loss))(W, DATA)
    hessian = jax.jit(jax.hessian(loss))(W, DATA).reshape(9, 9)
    close = {"rtol": 1e-4, "atol": 1e-5}
    for data, size in (DATA, 4), (stream(DATA, 4), None):
        run = jn.fit(loss, W, jn.sgd(1.0), data, 1, size, accumulate=3)
        np.testing.assert_allclose(W - run.params, gradient, **close)
        np.testing.assert_allclose(jn.evaluate(loss, W, data, size).value, value, **close)
    np.testing.assert_allclose(jn.hessian(loss, W, DATA, 4).dense(), hessian, **close)


def test_the_gauss_newton_matrix_of_a_linear_model_is_its_hessian():
    def outer(logits, batch):
        return jn.losses.cross_entropy(logits, batch[1], ignore_label=-1)

    found = jn.gauss_newton(lambda w, batch: batch[0] @ w, W, DATA, 4, loss=outer).dense()
    np.testing.assert_allclose(found, jax.hessian(tokens)(W, *DATA).reshape(9, 9), atol=1e-6)


def test_on_a_mesh_and_in_folds():
    loss, mesh = LOSSES["padded"], jax.make_mesh((4,), ("data",))
    run = jn.fit(loss, W, jn.sgd(0.0), DATA, 1, 4, validation=DATA, mesh=mesh)
    found = (
        run.train_loss,
        run.validation_loss,
        jn.taylor(loss, W, stream(DATA, 4), mesh=mesh).value,
    )
    np.testing.assert_allclose([*map(float, found)], float(loss(W, DATA)), rtol=1e-5)
    folds = jn.cross_validate(loss, W, jn.sgd(0.0), DATA, 1, 2, folds=3)
    for index, run in enumerate(folds.runs):
        held = folds.fold == index
        assert run.validation_loss == pytest.approx(
            float(loss(W, (X[held], LABELS[held]))), rel=1e-5
        )
        assert run.train_loss == pytest.approx(float(loss(W, (X[~held], LABELS[~held]))), rel=1e-5)


def test_an_accumulated_step_weighs_each_label_alike():
    labels = np.where(np.arange(20) < [[2], [18], [3], [20]], [[0], [1], [0], [2]], -1)

    def loss(logits, rows):
        return jn.losses.cross_entropy(logits + jnp.zeros((*rows.shape, 1)), rows, ignore_label=-1)

    start = np.array([1.0, 0.0, -1.0])
    run = jn.fit(loss, start, jn.sgd(1.0), labels, 1, 1, accumulate=4)
    np.testing.assert_allclose(run.params - start, [-0.549, 0.174, 0.375], atol=1e-3)


def test_mini_batches_go_to_the_minimum_of_the_weighted_loss():
    def loss(logits, labels):
        rows = jnp.broadcast_to(logits, (len(labels), 2))
        return jn.losses.cross_entropy(rows, labels, class_weights=[1, 49])

    run = jn.fit(loss, [1, 0], jn.sgd(lambda t: 3 / (t + 30)), np.arange(2000) // 1960, 30)
    assert jax.nn.softmax(run.params)[1] == pytest.approx(0.5, abs=0.01)


def test_batches_of_different_lengths_count_by_their_elements():
    batches = [np.ones((2, 1)), np.ones((2, 1)), 3 * np.ones((1, 8))]

    def loss(w, y):
        return jn.losses.mse(w * y, 0 * y)

    expected = np.mean(np.concatenate([x.ravel() for x in batches]) ** 2)
    assert jn.evaluate(loss, 1.0, lambda: iter(batches)).value == pytest.approx(expected)
    assert jn.hessian(loss, 1.0, lambda: iter(batches)) @ 1.0 == pytest.approx(2 * expected)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_standard_error_is_that_of_a_ratio(streamed):
    values, weights = np.random.default_rng(1).exponential(size=(2, 50))
    mean = np.average(values, weights=weights)
    expected = np.sqrt(np.sum((weights * (values - mean)) ** 2) * 50 / 49) / weights.sum()
    data = stream((values, weights), 7) if streamed else (values, weights)
    score = jn.evaluate(lambda w, b: jn.losses.weighted_mean(w * b[0], b[1]), 1.0, data, 7)
    assert (score.value, score.standard_error) == pytest.approx((mean, expected), rel=1e-5)


def test_millions_of_batches_add_up():
    rows = np.full(3_000_000, 0.1, "float32")

    def loss(w, batch):
        return (w * batch).mean()

    assert jn.evaluate(loss, 1.0, rows, 1).value == pytest.approx(0.1, rel=1e-5)
    assert jn.fit(loss, 1.0, jn.sgd(0.0), rows, 1, 1).train_loss == pytest.approx(0.1, rel=1e-5)


def test_a_mean_of_more_numbers_than_an_int32_counts():
    many = jax.ShapeDtypeStruct((2**16, 2**15), "float32")
    assert "2.14748365E+9" in jax.jit(jn.losses.mse).lower(many, many).as_text()
