import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import jaxopt_notes as jn
from jaxopt_notes._objective.batches import shuffled
from tests.helpers import compilations

RNG = np.random.default_rng(0)
X = RNG.integers(-3, 4, (50, 3))
Y = X @ [1, -2, 3] + 4
START = {"w": np.zeros(3, np.float32), "b": np.float32(0)}


def loss(params, batch):
    return jn.losses.mse(batch[0] @ params["w"] + params["b"], batch[1])


@pytest.mark.parametrize("batch_size", [1, 16, 50, 1000, None])
def test_finds_the_least_squares_solution(batch_size):
    run = jn.fit(loss, START, jn.sgd(0.02), (X, Y), epochs=400, batch_size=batch_size)
    np.testing.assert_allclose([*run.params["w"], run.params["b"]], [1, -2, 3, 4], atol=1e-3)
    assert run.status is jn.Status.SUCCESS
    assert run.history.train_loss.shape == (400,)
    assert "400 epochs" in repr(run)


def test_full_batch_training_is_the_plain_loop(float64):
    params, optimizer, losses = {"w": np.zeros(3), "b": np.zeros(())}, optax.adam(0.1), []
    run = jn.fit(loss, params, jn.adam(0.1), (X, Y), epochs=10, batch_size=None)
    state = optimizer.init(params)
    for _ in range(10):
        value, grads = jax.value_and_grad(loss)(params, (X, Y))
        updates, state = optimizer.update(grads, state)
        params = optax.apply_updates(params, updates)
        losses.append(value)
    chex.assert_trees_all_close(run.params, params, atol=1e-12)
    np.testing.assert_allclose(run.history.train_loss, losses)


def test_every_row_is_used_once_an_epoch_in_a_new_order():
    def count_rows(visits, rows):
        return -visits[rows].sum()

    run = jn.fit(count_rows, jnp.zeros(23), jn.sgd(1.0), np.arange(23), epochs=3, batch_size=5)
    np.testing.assert_array_equal(run.params, 3)

    def order(epochs, seed=0):
        by_step = jn.chain(jn.timed(lambda t: jn.scale(t % 23)), jn.sgd(1.0))
        return jn.fit(
            count_rows, jnp.zeros(23), by_step, np.arange(23), epochs, 1, seed=seed
        ).params

    first = order(1)
    assert sorted(first) == list(range(23))
    assert (order(2) - first != first).any()
    assert (order(1, seed=1) != first).any()
    np.testing.assert_array_equal(order(1, seed=jax.random.PRNGKey(0)), first)


def test_all_orders_are_equally_likely():
    orders = jax.vmap(lambda key: shuffled(key, 5))(jax.random.split(jax.random.key(0), 24_000))
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 120
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


def test_a_long_order_has_no_trend_and_splits_neighbours():
    order = np.asarray(shuffled(jax.random.key(0), 100_003))
    np.testing.assert_array_equal(np.sort(order), np.arange(100_003))
    assert abs(np.corrcoef(order, np.arange(100_003))[0, 1]) < 0.01
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01


def test_the_epoch_loss_weighs_a_short_batch_by_its_rows():
    run = jn.fit(loss, START, jn.sgd(0.0), (X, Y), epochs=1, batch_size=49)
    assert run.history.train_loss[0] == pytest.approx(np.mean(Y**2), rel=1e-6)


def test_the_callers_arrays_stay_usable_and_a_second_call_compiles_nothing():
    params, data = jax.tree.map(jnp.array, (START, (X, Y)))
    jn.fit(loss, params, jn.adam(0.1), data, epochs=2)
    with compilations() as compiled:
        jn.fit(loss, params, jn.adam(0.3), data, epochs=9, seed=5)
    assert not compiled
    chex.assert_trees_all_equal((params, data), (START, (X, Y)))


@pytest.mark.parametrize(
    ("params", "data"),
    [
        ({"w": [0, 0, 0], "b": 0}, (X.tolist(), Y.tolist())),
        ({"w": np.zeros(3, int), "b": np.zeros((), int)}, [X, Y]),
        ({"w": np.zeros(3), "b": 0}, (X.astype(float), Y.astype(float))),
    ],
)
def test_input_as_users_hold_it(params, data):
    clean = jn.fit(loss, START, jn.adam(0.1), (jnp.float32(X), jnp.float32(Y)))
    chex.assert_trees_all_close(
        jn.fit(loss, params, jn.adam(0.1), data).params, clean.params, rtol=1e-5
    )


def test_small_steps_add_up_in_half_precision():
    def slope_one(w):
        assert w.dtype == jnp.bfloat16
        return w

    run = jn.fit(slope_one, jnp.bfloat16(1), jn.sgd(0.001), epochs=100)
    assert run.params.dtype == jnp.bfloat16
    assert float(run.params) == pytest.approx(0.9, abs=4e-3)


@pytest.mark.parametrize("optimizer", [jn.sgd(0.1), jn.adam(0.05), optax.sgd(0.1), optax.lbfgs()])
def test_complex_parameters_go_downhill(optimizer):
    assert abs(jn.fit(lambda z: (z * z.conj()).real, 1 + 1j, optimizer, epochs=300).params) < 1e-4


def test_other_leaves_pass_through():
    others = {"order": np.array([2, 0, 1]), "flag": True, "name": "tiny", "none": None}

    def reordered(params, batch):
        return loss({**params, "w": params["w"][params["order"]]}, batch)

    run = jn.fit(reordered, {**START, **others}, jn.adamw(0.1), (X, Y), epochs=200)
    assert all(run.params[name] is leaf for name, leaf in others.items())
    np.testing.assert_allclose(run.params["w"], [-2, 3, 1], atol=0.01)


def test_a_model_keeps_its_python_settings():
    dropout = eqx.nn.Dropout(0.25, inference=True)
    model = eqx.nn.Sequential([eqx.nn.MLP(3, "scalar", 8, 1, key=jax.random.key(0)), dropout])

    def model_loss(model, batch):
        return jn.losses.mse(jax.vmap(model)(batch[0]), batch[1])

    run = jn.fit(model_loss, model, jn.adamw(0.03), (1.0 * X, Y), epochs=100)
    assert run.params.layers[1].p == 0.25
    assert model_loss(run.params, (X, Y)) < 0.5


def test_divergence_stops_with_the_last_finite_parameters():
    run = jn.fit(loss, START, jn.sgd(1.0), (X, Y), epochs=100_000)
    assert run.status is jn.Status.NON_FINITE
    assert "NaN or infinity" in repr(run)
    assert len(run.history.train_loss) == run.epochs + 1
    chex.assert_tree_all_finite(run.params)
    assert np.isfinite(loss(run.params, (X, Y)))


@pytest.mark.parametrize("size", [1, 200_000])
def test_a_failure_names_its_step_and_keeps_the_last_parameters_with_a_finite_loss(size):
    def falls_by_one(w, batch):
        return w[0] + 0 * jnp.log(w[0])

    run = jn.fit(falls_by_one, jnp.full(size, 10.5), jn.sgd(1.0), np.arange(20), 2, 1)
    assert (run.steps, run.epochs, run.params[0]) == (11, 0, 0.5)
    assert "Step 12 met NaN" in repr(run)


def test_a_gradient_of_nan_under_a_finite_loss_is_a_failure():
    run = jn.fit(lambda x: jnp.sqrt(abs(x)), 0.0, jn.adam(0.1), epochs=1)
    assert (run.status, run.params) == (jn.Status.NON_FINITE, 0)


def test_fit_works_under_jit_vmap_and_grad():
    def train(rate):
        return jn.fit(loss, START, jn.sgd(rate), (X, Y), epochs=3)

    runs = jax.jit(jax.vmap(train))(jnp.array([0.01, 0.02]))
    np.testing.assert_allclose(runs.params["w"][1], train(0.02).params["w"], rtol=1e-5)
    assert runs.success.all()
    assert "history" in repr(runs)

    def reached(target):
        return jn.fit(lambda x: (x - target) ** 2, 0.0, jn.sgd(0.25), epochs=2).params

    assert jax.grad(reached)(1.0) == pytest.approx(0.75)


def test_zero_epochs_change_nothing():
    run = jn.fit(loss, START, jn.sgd(0.1), (X, Y), epochs=0)
    chex.assert_trees_all_equal(run.params, START)
    assert len(run.history.train_loss) == 0


def test_the_bar_is_drawn_only_on_a_terminal_or_on_request(capsys):
    jn.fit(loss, START, jn.sgd(0.01), (X, Y), epochs=3)
    assert not capsys.readouterr().err
    jn.fit(loss, START, jn.sgd(0.01), (X, Y), epochs=3, progress=True)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (X[:0], Y[:0])}, "data is empty"),
        ({"data": {"x": X, "y": Y[1:]}}, "different numbers of rows.*'y': 49"),
        ({"data": (X, 3)}, "leading axis"),
        ({"data": (X, Y.astype(str))}, "not numbers"),
        (
            {"loss": lambda p, b: b[0] @ p["w"]},
            r"one real floating-point scalar, not float32\[\d+\]",
        ),
        ({"data": (X, Y + 2**40)}, "'1' holds integers beyond 32 bits"),
        ({"data": iter([(X, Y)])}, "function that returns a fresh iterator"),
        ({"validation": (X, Y[1:])}, "arrays in validation have different numbers"),
        ({"patience": 3}, "patience needs validation"),
        ({"metrics": [loss]}, "metrics must be a dict"),
        ({"metrics": {"raw": lambda p, b: b[1] * 1.0}}, "the metric 'raw' must return one"),
        ({"checkpoint_every": 2}, "checkpoint_every needs checkpoint"),
        ({"mesh": 4}, "mesh must be a jax.sharding.Mesh"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"epochs": 2.5}, "epochs must be a concrete integer"),
        ({"params": {"name": "x"}}, "no floating-point numbers"),
        ({"optimizer": jn.adam}, "expected a transformation"),
        ({"penalty": 0.1}, "needs a prox"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    arguments = {"loss": loss, "params": START, "optimizer": jn.sgd(0.1), "data": (X, Y)}
    with pytest.raises((ValueError, TypeError), match=message):
        jn.fit(**{**arguments, **change})
