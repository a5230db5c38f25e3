"""What ``fit`` measures, and what ends a run."""

import os
import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas
import pytest

import jaxopt_notes as jn
from jaxopt_notes.training import runner
from tests.training.line import START, TRAIN, VALIDATION, absolute_error, loss, resumable, stream


def test_the_history_holds_what_a_plain_loop_measures():
    rates, seen = optax.linear_schedule(0.1, 0.02, 4), []
    run = jn.fit(
        loss,
        START,
        jn.sgd(rates),
        TRAIN,
        4,
        None,
        validation=VALIDATION,
        metrics={"error": absolute_error},
        eigenvalues=True,
        callback=seen.append,
    )
    design = np.c_[TRAIN[0], np.ones(50)]
    ends = np.linalg.eigvalsh(2 * design.T @ design / 50)[[0, -1]]
    params, history = START, run.history
    for epoch, so_far in enumerate(seen):
        value, grads = jax.value_and_grad(loss)(params, TRAIN)
        params = optax.tree.add_scale(params, -rates(epoch), grads)
        expected = [value, optax.tree.norm(grads), rates(epoch), *ends, loss(params, VALIDATION)]
        np.testing.assert_allclose([column[epoch] for column in history[:6]], expected, rtol=1e-4)
        assert so_far.metrics["error"] == pytest.approx(
            float(absolute_error(params, VALIDATION)), 1e-5
        )
        chex.assert_trees_all_close(so_far.params, params, atol=1e-5)
    assert len(seen) == 4
    assert run.initial_loss == history.train_loss[0]


def distance(x, batch):
    return ((x - batch) ** 2).mean()


@pytest.mark.parametrize("traced", [False, True])
def test_early_stopping_returns_the_best_parameters(traced):
    def train(start):
        """x goes 4, 6, 7, 7.5, … towards 8, and the validation data wants 6.1."""
        return jn.fit(distance, start, jn.sgd(0.25), [8.0], 50, validation=[6.1], patience=3)

    run = (jax.jit(train) if traced else train)(0.0)
    assert (run.params, run.params_epoch, run.epochs, run.stopped_early) == (6, 1, 5, True)
    assert run.validation_loss == pytest.approx(0.01, rel=1e-4)
    assert "from epoch 2, the best" in repr(run)


def test_gains_below_min_delta_are_kept_but_do_not_renew_the_patience():
    run = jn.fit(distance, 0.0, jn.sgd(0.25), [8.0], 50, validation=[8.0], patience=2, min_delta=2)
    assert (run.epochs, run.params) == (5, 7.75)  # the losses are 16, 4, 1, 1/4 and 1/16


def test_only_true_from_a_callback_stops_the_run():
    run = resumable(callback=lambda run: run.epochs == 3 or "a truthy log line")
    assert (run.epochs, run.stopped_early, run.success) == (3, True, True)


def test_accumulating_batches_is_a_larger_batch():
    small = jn.fit(loss, START, jn.adam(0.1), TRAIN, 3, 7, accumulate=3)
    large = jn.fit(loss, START, jn.adam(0.1), TRAIN, 3, 21)
    chex.assert_trees_all_close(small, large, rtol=1e-4)


def test_the_length_of_a_round_changes_nothing(monkeypatch):
    whole = resumable()
    monkeypatch.setattr(runner, "_MOST_STEPS", 3)
    chex.assert_trees_all_equal(resumable(), whole)


def test_ctrl_c_keeps_the_progress():
    def press(run):
        if run.epochs == 3:
            os.kill(os.getpid(), signal.SIGINT)

    run = resumable(callback=press)
    assert run.status is jn.Status.INTERRUPTED
    chex.assert_trees_all_equal(run.params, resumable(epochs=3).params)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_stream_is_the_plain_loop_over_its_batches(accumulate):
    run = jn.fit(
        loss,
        START,
        jn.sgd(0.1),
        stream(TRAIN, 20),
        2,
        validation=stream(VALIDATION, 13),
        accumulate=accumulate,
    )
    params = START
    for batch in 2 * list(stream(TRAIN, 20 * accumulate)()):
        params = optax.tree.add_scale(params, -0.1, jax.grad(loss)(params, batch))
    chex.assert_trees_all_close(run.params, params, atol=1e-5)
    assert run.validation_loss == pytest.approx(float(loss(params, VALIDATION)), rel=1e-5)


def test_a_stream_that_runs_dry_is_an_error():
    once = stream(TRAIN, 20)()
    with pytest.raises(ValueError, match="no batches in epoch 2"):
        jn.fit(loss, START, jn.sgd(0.1), lambda: once, 2)


def test_pandas_objects_are_arrays():
    table = pandas.DataFrame(TRAIN[0], index=np.arange(50)[::-1]).astype({0: "Float64"})
    run = jn.fit(loss, START, jn.adam(0.1), (table, pandas.Series(TRAIN[1], table.index)), 2)
    chex.assert_trees_all_equal(run, jn.fit(loss, START, jn.adam(0.1), TRAIN, 2))


def test_the_optimizer_gets_both_losses():
    def update(grads, state, params, *, value, grad, value_fn, full_value_fn):
        return jnp.array([value_fn(params) - value, full_value_fn(params)]) - params, state

    probe = optax.GradientTransformationExtraArgs(lambda _: (), update)
    run = jn.fit(lambda x, rows: rows.mean(), jnp.ones(2), probe, np.arange(7.0), 1, 3)
    np.testing.assert_allclose(run.params, [0, 3], atol=1e-6)


def test_a_schedule_free_run_validates_and_returns_the_average():
    optimizer = jn.schedule_free_sgd(1.0, b1=0.5)
    run = jn.fit(lambda x, rows: 2 * x, 0.0, optimizer, [0.0], 2, validation=[0.0])
    assert (run.params, run.validation_loss) == (-3, -6)  # the mean of −2 and −4
