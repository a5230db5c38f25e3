"""The largest stable rate, against published limits and against running at it."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.curvature.network import DATA, loss, start
from tests.training.line import stream

_ROOT = np.random.default_rng(0).standard_normal((5, 5))
MATRIX = np.float32(_ROOT @ _ROOT.T + np.eye(5))
START = {"a": np.float32([1, -2]), "b": np.float32([0.5, 3, -1])}


def bowl(params):
    x = jnp.concatenate([params["a"], params["b"]])
    return x @ MATRIX @ x / 2


def after(optimizer, steps, params=START, state=None, every=None):
    return jn.fit(bowl, params, optimizer, steps=steps, every=every or steps, optimizer_state=state)


def own_momentum(rate):
    """Quasi-hyperbolic momentum, written with the public pieces alone."""
    blend = jn.recurrence(lambda m, g: (m := 0.8 * m + 0.2 * g, 0.3 * g + 0.7 * m))
    return jn.chain(blend, jn.learning_rate(rate))


@pytest.mark.parametrize(
    ("optimizer", "product"),
    [
        (jn.sgd(0.01), 2),
        (jn.sgd(optax.linear_schedule(0.01, 0, 2), 0.9), 2 + 2 * 0.9),
        (jn.sgd(0.01, 0.9, nesterov=True), (2 + 2 * 0.9) / (1 + 2 * 0.9)),
        (jn.rmsprop(0.01), 2),
        (jn.adam(0.01), (2 + 2 * 0.9) / (1 - 0.9)),
        (jn.packed(jn.amsgrad(0.01, 0.5)), (2 + 2 * 0.5) / (1 - 0.5)),
    ],
)
def test_rate_times_sharpness_is_the_published_number(optimizer, product):
    limit = jn.stability(bowl, START, optimizer, after(optimizer, 3).optimizer_state)
    assert limit.success
    assert limit.sharpness * limit.largest_rate == pytest.approx(product, rel=1e-4)


def test_adams_sharpness_is_that_of_the_preconditioned_hessian():
    run, peer = after(jn.adam(0.01), 5), after(optax.adam(0.01), 5).optimizer_state[0]
    divisor = np.sqrt(np.r_[peer.nu["a"], peer.nu["b"]] / (1 - 0.999**5))
    expected = np.linalg.eigvals(MATRIX / divisor[:, None]).max()
    for call in jn.stability, jax.jit(jn.stability, static_argnums=0):
        limit = call(bowl, run.params, jn.adam(0.01), run.optimizer_state)
        assert limit.sharpness == pytest.approx(expected, rel=1e-4)
    fresh = jn.stability(bowl, START, jn.adam(0.01), jn.adam(0.01).init(START))
    gradient = MATRIX @ np.r_[START["a"], START["b"]]
    assert fresh.sharpness == pytest.approx(
        np.linalg.eigvals(MATRIX / abs(gradient)).max(), rel=1e-4
    )


SLOW = 1 - 1e-6  # a second moment that the test leaves as it is


@pytest.mark.parametrize(
    "make",
    [
        jn.sgd,
        lambda rate: jn.sgd(rate, 0.9),
        lambda rate: jn.adamw(rate, 0.8, weight_decay=3.0, b2=SLOW),
        lambda rate: jn.nadam(rate, 0.8, SLOW),
        jn.adagrad,
        own_momentum,
        lambda rate: jn.partition({"a": jn.sgd(rate / 3), "b": jn.sgd(rate, 0.5)}),
        lambda rate: jn.chain(
            jn.heavy_ball(0.5), jn.partition({"a": jn.frozen(), "b": jn.sgd(rate)})
        ),
    ],
)
def test_runs_shrink_just_below_the_limit_and_grow_just_above_it(make):
    state = after(make(1e-6), 20_000).optimizer_state  # so that bias corrections change no more
    limit = float(jn.stability(bowl, START, make(1e-6), state).largest_rate)
    near = {"a": 0 * START["a"], "b": 1e-4 * START["b"]}

    def at_rest(path, x):
        return 0 * x if re.search("momentum|ball|recurrence", str(path)) else x

    still = jax.tree.map_with_path(at_rest, state)
    below, above = (after(make(share * limit), 300, near, still, every=5) for share in (0.97, 1.03))
    assert below.train_loss < bowl(near) < np.nanmax(above.history.train_loss) / 1e4


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (jn.lion(0.1), "(?s)lion.*not in proportion"),
        (jn.muon(0.1), "(?s)muon.*not in proportion"),
        (jn.sophia(0.1), "(?s)sophia.*looks at the loss"),
        (jn.compressed(jn.adam(0.1)), "rounded at random"),
        (optax.adam(0.1), "no learning_rate piece"),
        (jn.chain(optax.scale_by_adam(), jn.learning_rate(0.1)), "a link of optax's"),
    ],
)
def test_an_optimizer_without_such_a_limit_is_refused_by_name(optimizer, message):
    with pytest.raises(ValueError, match=message):
        jn.stability(loss, start(), optimizer, optimizer.init(start()), DATA)
    with pytest.raises(ValueError, match=message):
        jn.fit(loss, start(), optimizer, DATA, stability=True)


@pytest.mark.parametrize("data", [DATA, stream(DATA, 53)])
def test_fit_records_it(data, tmp_path):
    def train(epochs, **options):
        return jn.fit(loss, start(), jn.adamw(0.03), data, epochs, stability=True, **options)

    run = train(6)
    limit = jn.stability(loss, run.params, jn.adamw(0.03), run.optimizer_state, DATA)
    assert run.history.sharpness[-1] == pytest.approx(float(limit.sharpness), rel=0.01)
    assert run.history.largest_rate[-1] == pytest.approx(float(limit.largest_rate), rel=0.01)
    train(3, checkpoint=tmp_path)
    chex.assert_trees_all_equal(train(6, checkpoint=tmp_path), run)


def test_a_bias_that_batch_norm_cancels_does_not_set_the_limit():
    def centred(model, batch, training):
        outputs = batch[0] @ model.params["w"] + model.params["bias"]
        mean = outputs.mean() if training else model.state
        return jn.losses.mse(outputs - mean, batch[0][:, 0]), mean

    def limit(only):
        model, options = jn.Stateful({"w": np.ones(6), "bias": 0.0}, 0.0), {"only": only}
        run = jn.fit(centred, model, jn.adam(0.01), DATA, 5, None, stability=True, **options)
        found = jn.stability(
            centred, run.params, jn.adam(0.01), run.optimizer_state, DATA, **options
        )
        return [found.largest_rate, run.history.largest_rate[-1]]

    np.testing.assert_allclose(limit(None), limit("params/w"), rtol=0.05)


def test_gradient_descent_settles_at_the_edge_and_the_plot_shows_it():
    run = jn.fit(
        lambda w: (w[0] * w[1] - 1) ** 2 / 2,
        [3.2, 0.3],
        jn.sgd(0.2),
        steps=600,
        every=100,
        stability=True,
    )
    assert run.history.sharpness[-1] == pytest.approx(2 / 0.2, rel=0.05)
    sharpness, edge = jn.plots.edge_of_stability(run).axes[0].lines
    np.testing.assert_allclose(edge.get_ydata(), 10, rtol=1e-4)
    np.testing.assert_array_equal(sharpness.get_xdata(), run.history.step)


def test_diagnose_judges_the_rate_by_the_optimizers_own_limit():
    top = np.linalg.eigvalsh(MATRIX)[-1]
    run = jn.fit(bowl, START, jn.sgd(3 / top, 0.9), epochs=9, stability=True)
    assert jn.diagnose(run).sharpness == pytest.approx(2 * 3 / 3.8, rel=1e-3)
