"""Runs that are counted in steps, and every way in which the loop can cut a run into chunks."""

import itertools
import sys
import types

import chex
import jax
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from jaxopt_notes._core import xla_cpu
from jaxopt_notes.training import plan
from tests.helpers import random_tree
from tests.training.line import START, TRAIN, VALIDATION, X, Y, absolute_error, loss, stream


@pytest.fixture(params=["small", "large", "small, on an accelerator"])
def each_loop(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(plan, "_SMALL_MODEL", 0)
    if "accelerator" in request.param:
        monkeypatch.setattr(xla_cpu, "is_in_use", lambda: False)


def plain_loop(batches, optimizer=None, loss=loss, params=START):
    """The parameters after each step, and the loss before it."""
    optimizer = optimizer or optax.adam(0.05)
    state, found = optimizer.init(params), []

    @jax.jit
    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    for batch in batches:
        params, state, value = step(params, state, batch)
        found.append((params, value))
    return zip(*found, strict=True)


def endless():
    for i in itertools.count():
        yield X[i % 60 :][:10], Y[i % 60 :][:10]


def test_an_endless_stream_is_the_plain_loop_and_is_read_no_further(each_loop):
    batches, seen = endless(), []
    options = {"steps": 90, "every": 40, "validation": VALIDATION, "callback": seen.append}
    run = jn.fit(loss, START, jn.adam(0.05), lambda: batches, **options)
    params, losses = plain_loop(itertools.islice(endless(), 90))
    chex.assert_trees_all_close(
        [x.params for x in seen], [params[i] for i in (39, 79, 89)], atol=1e-4
    )
    assert (run.steps, run.epochs, run.history.step.tolist()) == (90, 0, [40, 80, 90])
    means = [np.mean(part) for part in np.split(np.array(losses), [40, 80])]
    np.testing.assert_allclose(run.history.train_loss, means, rtol=1e-4)
    assert run.validation_loss == pytest.approx(float(loss(params[-1], VALIDATION)), rel=1e-4)
    np.testing.assert_array_equal(next(batches)[0], X[30:40])
    assert repr(run).startswith("Trained for 90 steps.")


@pytest.mark.parametrize(("batch_size", "per_epoch"), [(1, 50), (16, 4), (None, 1)])
def test_steps_take_the_batches_that_epochs_do(each_loop, batch_size, per_epoch):
    def train(**options):
        return jn.fit(loss, START, jn.adam(0.05), TRAIN, batch_size=batch_size, **options)

    steps = 20 * per_epoch
    expected = jax.jit(lambda: train(epochs=20))()
    chex.assert_trees_all_close(train(steps=steps), expected, rtol=1e-3, atol=1e-5)
    run = train(steps=steps, every=7)
    assert run.history.step.tolist() == [*range(7, steps, 7), steps]
    chex.assert_trees_all_close(run.params, expected.params, atol=1e-4)


@pytest.mark.parametrize(("steps", "every"), [(8, 4), (10, None), (30, 7)])
def test_steps_work_under_jit_and_grad(steps, every):
    def train(rate):
        return jn.fit(loss, START, jn.sgd(rate), TRAIN, None, 16, steps=steps, every=every)

    chex.assert_trees_all_close(jax.jit(train)(0.02), train(0.02), rtol=1e-4, atol=1e-6)
    slope = (train(0.021).train_loss - train(0.019).train_loss) / 0.002
    assert jax.grad(lambda rate: train(rate).train_loss)(0.02) == pytest.approx(slope, rel=0.02)


def test_a_stream_that_ends_starts_again_until_the_steps_are_taken(each_loop):
    run = jn.fit(loss, START, jn.adam(0.05), stream(TRAIN, 20), steps=7)
    params, _ = plain_loop((3 * [*stream(TRAIN, 20)()])[:7])
    assert (run.epochs, run.history.step.tolist()) == (2, [3, 6, 7])
    chex.assert_trees_all_close(run.params, params[-1], atol=1e-5)


def test_the_next_batch_is_read_before_the_callback_and_its_error_waits():
    events = []

    def batches():
        for index, batch in enumerate(itertools.islice(endless(), 4)):
            events.append(index)
            yield batch
        raise OSError("the disk has gone")

    with pytest.raises(OSError, match="disk") as caught:
        jn.fit(
            loss,
            START,
            jn.sgd(0.1),
            batches,
            steps=9,
            every=2,
            callback=lambda _: events.append("back"),
        )
    assert events == [0, 1, 2, "back", 3, "back"]
    assert (caught.value.run.steps, caught.value.run.status) == (4, jn.Status.INTERRUPTED)


@pytest.mark.parametrize(
    "data", [np.arange(23), lambda: iter(np.split(np.arange(23), [5, 10, 15, 20]))]
)
def test_drop_last_shows_the_loss_only_full_batches(data):
    def visit(visits, rows):
        return -visits[rows.reshape(5)].sum()

    run = jn.fit(visit, np.zeros(23), jn.sgd(1.0), data, 1, 5, drop_last=True)
    assert (run.steps, run.epochs, sorted(run.params)) == (4, 1, [0] * 3 + [1] * 20)


def tokens_loss(logits, labels):
    return jn.losses.cross_entropy(logits + 0 * labels[..., None], labels, ignore_label=-1)


def test_accumulate_weighs_batches_of_different_lengths_by_their_tokens(each_loop):
    rng = np.random.default_rng(0)
    batches = [rng.integers(-1, 3, shape) for shape in [(2, 3), (4, 9), (1, 5), (3, 3), (3, 7)]]
    start = np.float32([1, 0, -1])
    run = jn.fit(tokens_loss, start, jn.sgd(1.0), lambda: iter(batches), 1, accumulate=3)
    joined = [np.concatenate([x.ravel() for x in part]) for part in (batches[:3], batches[3:])]
    params, _ = plain_loop(joined, optax.sgd(1.0), tokens_loss, start)
    np.testing.assert_allclose(run.params, params[-1], atol=1e-6)
    with pytest.raises(ValueError, match="the optimizer calls the loss"):
        jn.fit(tokens_loss, start, jn.lbfgs(), lambda: iter(batches), 1, accumulate=3)


def test_a_failure_keeps_the_last_good_parameters_however_far_the_host_has_run(each_loop):
    def batches():
        for index, (x, y) in enumerate(endless()):
            yield x, y * (np.nan if index == 70 else 1)

    run = jn.fit(loss, START, jn.adam(0.05), batches, steps=200, every=20)
    params, _ = plain_loop(itertools.islice(endless(), 69))
    assert (run.status, run.steps, run.optimizer_state) == (jn.Status.NON_FINITE, 70, None)
    assert run.history.step.tolist() == [20, 40, 60, -1]
    chex.assert_trees_all_close(run.params, params[-1], atol=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    [optax.apply_if_finite(optax.adam(0.05), 3), optax.chain(optax.zero_nans(), optax.sgd(0.05))],
)
def test_an_optimizer_that_skips_a_bad_batch_trains_on(each_loop, optimizer):
    batches = [
        (x, y * (np.nan if i == 2 else 1)) for i, (x, y) in zip(range(9), endless(), strict=False)
    ]
    run = jn.fit(loss, START, optimizer, lambda: iter(batches), 1)
    params, losses = plain_loop(batches, optimizer)
    assert (run.success, run.steps) == (True, 9)
    chex.assert_trees_all_close(run.params, params[-1], atol=1e-5)
    assert run.train_loss == pytest.approx(np.nanmean(losses), rel=1e-5)


def test_early_stopping_on_a_metric(each_loop):
    def closeness(x, rows):
        return -abs(x - rows).mean()

    def train(**options):
        """x goes 4, 6, 7, 7.5, … towards 8, and the metric wants 6.1."""
        metrics = {"closeness": lambda x, rows: closeness(x, rows - 1.9)}
        options |= {"steps": 99, "every": 1, "validation": [8.0], "metrics": metrics, "patience": 2}
        return jn.fit(lambda x, rows: ((x - rows) ** 2).mean(), 0.0, jn.sgd(0.25), [8.0], **options)

    run = train(monitor="closeness", mode="max")
    assert (run.params, run.steps, run.stopped_early) == (6, 4, True)
    with pytest.raises(ValueError, match="mode='max' or 'min'"):
        train(monitor="closeness")
    with pytest.raises(ValueError, match=r"monitor must be one of.*'closeness'"):
        train(monitor="accuracy", mode="max")


def with_error(params, batch):
    return loss(params, batch), {"error": absolute_error(params, batch), "one": 1}


def test_the_numbers_that_a_loss_returns_are_metrics(each_loop):
    run = jn.fit(with_error, START, jn.sgd(0.0), TRAIN, 2, 16)
    assert run.metrics == pytest.approx({"error": abs(TRAIN[1]).mean(), "one": 1}, rel=1e-5)
    for validation in VALIDATION, stream(VALIDATION, 7):
        run = jn.fit(with_error, START, jn.adam(0.1), TRAIN, 2, validation=validation)
        expected = float(absolute_error(run.params, VALIDATION))
        assert run.metrics["error"] == pytest.approx(expected, rel=1e-5)
    chex.assert_trees_all_close(run.params, jn.fit(loss, START, jn.adam(0.1), TRAIN, 2).params)


def test_a_loss_with_metrics_works_wherever_a_loss_does():
    assert jn.evaluate(with_error, START, TRAIN).value == jn.evaluate(loss, START, TRAIN).value
    assert jn.hessian(with_error, START, TRAIN).dense()[0, 0] == pytest.approx(2)


def test_a_masked_metric_is_that_of_all_rows():
    def loss(w, rows):
        return (w * rows).mean(), {"positive": jn.losses.weighted_mean(rows, rows > 0)}

    run = jn.fit(loss, 0.0, jn.sgd(0.0), TRAIN[1], 1, 3)
    assert run.metrics["positive"] == pytest.approx(TRAIN[1][TRAIN[1] > 0].mean(), rel=1e-5)


@pytest.mark.parametrize(
    "optimizer",
    [
        jn.adamw(optax.linear_schedule(0.1, 0, 12)),
        optax.adam(0.1),
        jn.schedule_free_adamw(0.1),
        optax.contrib.schedule_free_sgd(0.1),
    ],
)
def test_a_run_goes_on_from_its_optimizer_state(optimizer):
    first = jn.fit(loss, START, optimizer, TRAIN, 4, None)
    chex.assert_trees_all_equal_structs(first.optimizer_state, optimizer.init(START))
    options = {"optimizer_state": first.optimizer_state}
    rest = [jn.fit(loss, first.params, optimizer, TRAIN, 6, None, **options) for _ in range(2)]
    whole = jn.fit(loss, START, optimizer, TRAIN, 10, None)
    chex.assert_trees_all_close(whole.params, *(run.params for run in rest), atol=1e-5)
    with pytest.raises(ValueError, match=r"optimizer_state .* of another optimizer or model"):
        jn.fit(loss, START, jn.lion(0.1), TRAIN, **options)


@pytest.mark.parametrize("optimizer", [jn.adam(0.1), jn.packed(jn.adam(0.1))])
def test_the_state_of_many_small_leaves_is_that_of_the_plain_loop(optimizer):
    def bowl(params):
        return optax.tree.norm(params, squared=True)

    start = random_tree([(3,), (2, 2)] * 9)
    _, expected = optimizer.update(jax.grad(bowl)(start), optimizer.init(start), start)
    chex.assert_trees_all_close(jn.fit(bowl, start, optimizer, steps=1).optimizer_state, expected)


def test_a_loss_that_blows_up_but_stays_finite_has_diverged():
    def train(rate, start=START):
        return jn.fit(loss, start, jn.sgd(rate), TRAIN, 8, None)

    run = train(2.0)
    assert np.isfinite(run.train_loss)
    assert run.status is jn.Status.DIVERGED is jax.jit(train)(2.0).status
    assert "The loss rose from" in repr(run)
    assert jax.jit(train)(0.1).success


def test_a_lucky_first_batch_or_a_perfect_start_is_no_divergence():
    def distance(x, rows):
        return ((x - rows) ** 2).mean()

    assert jn.fit(distance, 0.0, jn.sgd(0.01), lambda: iter([[1e-4], [50.0], [-50.0]]), 2).success
    assert jn.fit(distance, 3.000001, jn.adam(0.1), [3.0], 3).success


def test_validation_that_is_never_finite_is_no_success():
    spoiled = VALIDATION[0], np.r_[np.nan, VALIDATION[1][1:]]
    run = jn.fit(loss, START, jn.adam(0.1), TRAIN, 50, validation=spoiled, patience=3)
    assert (run.status, run.epochs) == (jn.Status.NON_FINITE, 3)
    assert "Validation or a metric met NaN" in repr(run)


def test_a_notebook_gets_a_bar(monkeypatch, capsys):
    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    jn.fit(loss, START, jn.sgd(0.01), TRAIN, steps=9)
    assert "9/9" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 2, "steps": 5}, "epochs or steps, not both"),
        ({"every": 0}, "every must be at least 1"),
        ({"batch_size": 30, "accumulate": 2, "drop_last": True}, "50 rows are too few"),
        ({"data": stream(TRAIN, 30), "accumulate": 3, "drop_last": True}, "too few batches"),
        ({"data": endless, "steps": 5, "metrics": {"error": absolute_error}}, "may never end"),
        ({"loss": with_error, "metrics": {"error": absolute_error}}, "both in metrics and"),
        ({"loss": lambda p, b: (loss(p, b), {"raw": b[1]})}, "metric 'raw' must be one real"),
        ({"monitor": "train_loss"}, "need patience"),
        ({"resume": "changed"}, "resume needs checkpoint"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    arguments = {"loss": loss, "params": START, "optimizer": jn.sgd(0.1), "data": TRAIN}
    with pytest.raises((ValueError, TypeError), match=message):
        jn.fit(**arguments | change)
