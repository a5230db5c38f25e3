"""``split``, ``cross_validate`` and ``sweep``."""

import dataclasses

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_notes as jn
from jaxopt_notes.training.selection.splits import dealt
from tests.helpers import compilations
from tests.training.line import START, TRAIN, VALIDATION, X, Y, absolute_error, loss


@given(st.integers(2, 7), st.lists(st.integers(0, 3), min_size=7, max_size=60))
def test_folds_and_their_classes_differ_by_at_most_one_row(folds, labels):
    fold = dealt(len(labels), [1 / folds] * folds, labels, None, 0)
    counts = pandas.crosstab(fold, np.array(labels)).to_numpy()
    assert counts.sum() == len(labels)
    assert max(np.ptp(counts.sum(1)), *np.ptp(counts, axis=0)) <= 1


def test_a_split_is_random_loses_no_row_and_keeps_pandas_labels():
    table = pandas.DataFrame({"kind": ["rare"] * 10 + ["usual"] * 90}, index=np.arange(100) + 500)
    parts = jn.split((table, list(range(100))), (0.2, 0.1), stratify=table["kind"])
    assert [len(rows) for _, rows in parts] == [70, 20, 10]
    assert [(part["kind"] == "rare").sum() for part, _ in parts] == [7, 2, 1]
    assert sorted(np.concatenate([rows for _, rows in parts])) == list(range(100))
    assert all((part.index == rows + 500).all() for part, rows in parts)
    held = np.concatenate([jn.split(np.arange(10), seed=seed)[1] for seed in range(300)])
    assert 35 < np.bincount(held).min() < np.bincount(held).max() < 85


def test_groups_stay_whole_and_classes_even():
    patients = np.random.default_rng(0).integers(0, 60, 600)
    train, held = jn.split(patients, 0.25, groups=patients + 10**12, stratify=patients < 12)
    assert not set(train) & set(held)
    assert len(train) + len(held) == 600
    assert len(held) == pytest.approx(150, abs=25)
    assert (held < 12).mean() == pytest.approx((patients < 12).mean(), abs=0.07)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"held_out": 20}, r"held_out must lie in \(0, 1\)"),
        ({"held_out": (0.5, 0.5)}, "adds up to 1"),
        ({"held_out": 0.001}, "70 rows are too few"),
        ({"groups": np.zeros(70)}, "groups are too few"),
        ({"groups": [1, 2]}, "a label for each of 70 rows"),
        ({"stratify": Y}, "fractions or NaN"),
    ],
)
def test_a_bad_split_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        jn.split((X, Y), **options)


def test_cross_validation_is_least_squares_on_each_fold():
    found = jn.cross_validate(
        loss, START, jn.sgd(0.2), (X, Y), 200, None, folds=4, metrics={"error": absolute_error}
    )
    design, errors = np.c_[X, np.ones(70)], np.empty(70)
    for index in range(4):
        held = found.fold == index
        errors[held] = design[held] @ np.linalg.lstsq(design[~held], Y[~held])[0] - Y[held]
    assert found.validation_loss == pytest.approx(np.mean(errors**2), rel=1e-4)
    assert found.metrics["error"] == pytest.approx(np.mean(abs(errors)), rel=1e-4)


def test_uneven_folds_use_their_own_rows_once_an_epoch_in_one_program():
    def visit(visits, rows):
        return -visits[rows].sum()

    groups = np.repeat(np.arange(5), [9, 1, 4, 6, 3])
    with compilations() as compiled:
        found = jn.cross_validate(
            visit, np.zeros(23), jn.sgd(1.0), np.arange(23), 2, 4, folds=3, groups=groups
        )
    assert sum("segments" in each["fun_name"] for each in compiled) == 1
    for index, run in enumerate(found.runs):
        np.testing.assert_array_equal(run.params, 2 * (found.fold != index))


def test_a_fold_that_fails_leaves_no_plausible_mean():
    found = jn.cross_validate(loss, START, jn.sgd(5.0), (X, Y), 200, None, folds=4)
    assert found.status is jn.Status.NON_FINITE
    assert np.isnan(found.validation_loss)
    assert "no result" in repr(found)


def train(rate, decay, seed):
    """It makes a new loss and a new schedule at every call."""

    def penalized(params, batch):
        return loss(params, batch) + decay * params["w"] @ params["w"]

    optimizer = optax.sgd(optax.cosine_decay_schedule(rate, 20))
    return jn.fit(penalized, START, optimizer, TRAIN, 4, 10, validation=VALIDATION, seed=seed)


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_sweep_compiles_once_and_equals_single_runs(vectorize):
    with compilations() as compiled:
        found = jn.sweep(
            train, rate=np.array([1e4, 0.1]), decay=[1, 0.0], seeds=2, vectorize=vectorize
        )
    assert sum("run" in each["fun_name"] for each in compiled) == 1
    alone = dataclasses.replace(train(0.1, 1.0, 1), optimizer_state=None)
    chex.assert_trees_all_close(found.runs[2][1], alone, rtol=1e-4, atol=1e-6)
    assert found.best == {"rate": 0.1, "decay": 0}
    assert found.best_run.validation_loss == found.validation_loss[3].min()
    assert np.isnan(found.validation_loss[:2]).all()
    assert repr(found).endswith("met NaN or infinity")


def test_a_second_sweep_compiles_nothing_and_sees_new_data():
    def train(rate):
        return jn.cross_validate(loss, START, jn.sgd(rate), data, 3, None, folds=2)

    data = X, Y
    first = jn.sweep(train, rate=[0.1, 0.2])
    data = X, 2 * Y
    with compilations() as compiled:
        second = jn.sweep(train, rate=[0.1, 0.2])
    assert not compiled
    np.testing.assert_allclose(second.validation_loss, 4 * first.validation_loss, rtol=1e-5)


def test_every_run_of_a_sweep_keeps_the_callers_precision(float64):
    found = jn.sweep(lambda rate: jn.fit(abs, 1.0, jn.sgd(rate), epochs=1), rate=[1e-12, 2e-12])
    assert [float(runs[0].params) for runs in found.runs] == [1 - 1e-12, 1 - 2e-12]


def test_a_sweep_over_sizes_and_named_optimizers_returns_usable_models():
    def square(model):
        return model(jnp.ones(1)) ** 2

    def train(width, optimizer, seed):
        model = eqx.nn.MLP(1, "scalar", width, 1, key=jax.random.key(seed))
        return jn.fit(square, model, optimizer, epochs=30)

    found = jn.sweep(train, width=[2, 3], optimizer={"still": jn.sgd(0.0), "fast": jn.sgd(0.2)})
    assert found.labels[1] == "width=2, optimizer=fast"
    assert found.runs[2][0].params.layers[0].weight.shape == (3, 1)
    assert square(found.best_run.params) < 1e-6 < found.train_loss[0, 0]


def test_ctrl_c_keeps_the_finished_settings_of_an_untraced_sweep():
    def train(rate, seed):
        if (rate, seed) == (0.2, 1):
            raise KeyboardInterrupt
        return jn.fit(jnp.square, 1.0, jn.sgd(rate), epochs=2)

    with pytest.raises(TypeError, match="jit=False"):
        jn.sweep(train, rate=[0.1, 0.2, 0.3], seeds=2)
    found = jn.sweep(train, rate=[0.1, 0.2, 0.3], seeds=2, jit=False)
    assert (found.status, found.settings) == (jn.Status.INTERRUPTED, ({"rate": 0.1},))
    np.testing.assert_allclose(found.train_loss, [[0.64, 0.64]], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0.1}, "rate must be a list"),
        ({"rate": []}, "no values of rate"),
        ({"rate": [0.1], "seeds": 2}, "an argument named seed"),
        ({"rate": [0.1]}, "must return the result of fit"),
    ],
)
def test_a_bad_sweep_names_its_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jn.sweep(lambda rate: rate, **options)
