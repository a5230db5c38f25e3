import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxopt_notes as jn
from jaxopt_notes import Reason, Verdict
from tests.training.line import START, TRAIN, errors, loss, noisy_loss, stream


def noisy(value, error):
    return jn.Score(value, 99 * error**2, 100)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize(
    ("losses", "converged", "verdict", "advice"),
    [
        ({"train": 9, "simpler": 5, "target": 2}, None, Verdict.OPTIMIZATION, "classify"),
        ({"train": 9, "simpler": 5}, None, Verdict.OPTIMIZATION, "classify"),
        ({"train": np.nan}, None, Verdict.OPTIMIZATION, "lower the learning rate"),
        ({"train": 9, "simpler": 8.9, "target": 2}, True, Verdict.MODEL_BIAS, "more flexible"),
        ({"train": 1, "validation": 9, "target": 2}, None, Verdict.OVERFITTING, "more data"),
        ({"train": 1, "validation": 9}, None, Verdict.OVERFITTING, "more data"),
        ({"train": 1, "validation": 1, "test": 9, "target": 2}, None, Verdict.MISMATCH, "distrib"),
        ({"train": 1, "validation": 3, "test": 9, "target": 2}, None, Verdict.MISMATCH, "distrib"),
        ({"train": 0.1, "validation": 1, "test": 1.5, "target": 2}, None, Verdict.HEALTHY, "use"),
        ({"train": 1, "validation": 1, "simpler": 0, "target": 2}, None, Verdict.HEALTHY, "use"),
        ({"train": 9, "validation": 9}, None, Verdict.UNDETERMINED, "target="),
        ({"train": 9, "target": 2}, True, Verdict.UNDETERMINED, "simpler="),
        ({"train": 9, "simpler": 9, "target": 2}, None, Verdict.UNDETERMINED, "converged="),
        ({"train": 9, "simpler": 9, "target": 2}, False, Verdict.UNDETERMINED, "train longer"),
        ({"train": 1, "test": 9, "target": 2}, None, Verdict.UNDETERMINED, "hold rows out"),
        ({"train": 1, "validation": np.nan, "target": 2}, None, Verdict.UNDETERMINED, "NaN"),
    ],
)
def test_verdicts_from_plain_losses(losses, converged, verdict, advice, scale):
    found = jn.diagnose(**{name: scale * x for name, x in losses.items()}, converged=converged)
    assert found.verdict is verdict
    assert advice in found.advice
    assert f"{scale * losses['train']:.4g}" in repr(found)


def test_a_mismatch_must_be_beyond_sampling_noise():
    assert jn.diagnose(1, noisy(1, 0.1), noisy(3, 0.5), target=2).verdict is Verdict.MISMATCH
    assert jn.diagnose(1, noisy(1, 0.5), noisy(3, 0.5), target=2).reason is Reason.WITHIN_NOISE
    assert jn.diagnose(1, 1, jn.Score.of([9]), target=2).reason is Reason.WITHIN_NOISE


@pytest.mark.parametrize(
    ("rate", "epochs", "reason"),
    [
        (0.1, 60, Reason.CONVERGED_HIGH),
        (0.02, 20, Reason.STILL_FALLING),
        (1e-5, 60, Reason.STILL_FALLING),
        (0.1, 3, Reason.NO_CONVERGENCE),
        (50.0, 60, Reason.DIVERGED),
    ],
)
def test_a_runs_curve_tells_whether_it_has_converged(rate, epochs, reason):
    run = jn.fit(loss, START, jn.sgd(rate), TRAIN, epochs, None)
    assert jn.diagnose(run, simpler=100, target=0.1).reason is reason


def test_a_huge_loss_at_the_start_does_not_make_a_poor_run_healthy():
    def train(start, rate):
        return jn.fit(loss, START | {"b": start}, jn.sgd(rate), TRAIN, 60, None, validation=TRAIN)

    poor, good = train(100.0, 0.02), train(0.0, 0.1)
    assert poor.train_loss < poor.initial_loss / 10
    assert jn.diagnose(poor, simpler=good).verdict is Verdict.OPTIMIZATION
    assert jn.diagnose(poor, simpler=good.train_loss).verdict is Verdict.OPTIMIZATION


def line(p, batch):
    return jn.losses.mse(p[0] + p[1] * batch[0], batch[1])


@pytest.mark.parametrize("offset", [0, 20, 1000])
@pytest.mark.parametrize(
    ("bend", "noise", "with_target"), [(3, 0.1, Verdict.MODEL_BIAS), (0, 2, Verdict.HEALTHY)]
)
def test_only_a_target_tells_model_bias_from_label_noise(offset, bend, noise, with_target):
    x = np.linspace(-1, 1, 400)
    y = offset + x + bend * x**2 + noise * np.random.default_rng(0).standard_normal(400)
    train, held = jn.split((x, y))
    run, constant = jn.fit(line, [0, 0], jn.sgd(0.1), train, 40, validation=held), train[1].var()
    found = jn.diagnose(run, simpler=constant)
    assert (found.reason, found.target, found.converged) == (Reason.NO_TARGET, None, True)
    assert "noise in the labels" in found.advice
    assert jn.diagnose(run, simpler=constant, target=1.5 * noise**2).verdict is with_target


def run_with(first_batch, curve, validation=None, **fields):
    """A run that met these losses."""
    run = jn.fit(jnp.square, 1.0, jn.sgd(0.1), epochs=len(curve))
    history = run.history._replace(
        train_loss=np.array(curve, float),
        validation_loss=validation and np.array(validation, float),
    )
    return dataclasses.replace(run, history=history, initial_loss=first_batch, **fields)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize(
    ("first_batch", "curve", "reason", "converged"),
    [
        (13, [4e8] * 20, Reason.DIVERGED, False),
        (13, [4e8], Reason.DIVERGED, False),
        (13, np.geomspace(13, 4e8, 20), Reason.DIVERGED, False),
        (13, [13] + [1] * 18 + [500], Reason.DIVERGED, False),
        (-13, [-13] + [4e8] * 19, Reason.DIVERGED, False),
        (13, [500] * 20, Reason.RISEN, False),
        (0, [1] * 20, Reason.RISEN, False),
        (400, [400] + [1] * 18 + [300], Reason.RISEN, False),
        (13, np.linspace(13, 14, 20), Reason.NO_TARGET, False),
        (13, [13] + [1, 3, 1, 3, 3] * 3 + [1, 3, 1, 3], Reason.NO_TARGET, True),
        (-1, [-1] + [-50] * 19, Reason.NO_TARGET, True),
    ],
)
def test_a_loss_that_rose_has_not_converged(first_batch, curve, reason, converged, scale):
    found = jn.diagnose(run_with(scale * first_batch, scale * np.array(curve)))
    assert (found.reason, found.converged) == (reason, converged)
    assert ("rose from" in repr(found)) == (reason is not Reason.NO_TARGET)


@pytest.mark.parametrize("known", [{}, {"target": 1, "simpler": 1e30, "converged": True}])
@pytest.mark.parametrize("optimizer", [jn.sgd(1.0), jn.adam(1e5)], ids=["sgd", "adam"])
def test_a_run_that_blew_up_within_finite_numbers_has_diverged(optimizer, known):
    found = jn.diagnose(jn.fit(loss, START, optimizer, TRAIN, 10), **known)
    assert found.reason is Reason.DIVERGED
    assert "converged" not in repr(found)
    assert jax.jit(lambda x: x)(found).rise.end == pytest.approx(found.rise.end)


def test_better_evidence_overrules_a_rise():
    assert jn.diagnose(run_with(0.01, [1] * 20), simpler=2, target=0.5).converged
    assert jn.diagnose(run_with(0.01, [1] * 20), simpler=0.1).verdict is Verdict.OPTIMIZATION
    assert jn.diagnose(run_with(1e-14, [1e-7] * 20), 1e-7, target=1e-3).verdict is Verdict.HEALTHY


@pytest.mark.parametrize(("rows", "reason"), [(10, Reason.NO_TARGET), (99, Reason.VALIDATION_HIGH)])
def test_a_gap_on_few_validation_rows_may_be_chance(rows, reason):
    assert jn.diagnose(run_with(1, [1, 1], [1, 2], validation_rows=rows)).reason is reason


def test_with_no_target_a_runs_gap_matters_only_if_something_validates_better():
    run, better = run_with(9, [5, 1], [5, 3]), run_with(9, [5, 2], [5, 2])
    assert jn.diagnose(run).reason is Reason.NO_TARGET
    assert jn.diagnose(run, target=2).verdict is Verdict.OVERFITTING
    assert jn.diagnose(run, simpler=better).verdict is Verdict.OVERFITTING
    assert jn.diagnose(run, test=9).verdict is Verdict.MISMATCH


@pytest.mark.parametrize(
    ("stopped_early", "simpler_validation", "reason"),
    [
        (True, 4, Reason.NO_TARGET),
        (True, 2, Reason.WORSE_THAN_SIMPLER),
        (False, 4, Reason.WORSE_THAN_SIMPLER),
    ],
)
def test_stopping_early_is_no_optimization_issue(stopped_early, simpler_validation, reason):
    run = run_with(9, [5, 3], [5, 3], stopped_early=stopped_early)
    assert jn.diagnose(run, simpler=run_with(9, [5, 1], [5, simpler_validation])).reason is reason


def wells(p):
    """A saddle at 0, a high minimum and a low one along p[0], and a plateau far out."""
    x = 2 * jnp.tanh(p[0] / 2)
    return 3 + x**4 - x**3 / 2 - 2 * x**2 + p[1] ** 2


@pytest.mark.parametrize(
    ("start", "rate", "reason"),
    [
        ([0, 1], 0.1, Reason.SADDLE),
        ([-1, 1], 0.1, Reason.MINIMUM),
        ([12, 0], 0.01, Reason.PLATEAU),
        ([0, 1], 1.01, Reason.RATE_TOO_LARGE),
        ([1, 3], 1e-3, Reason.TOO_SLOW),
    ],
)
def test_classify_names_the_kind_of_optimization_issue(start, rate, reason):
    run = jn.fit(wells, start, jn.sgd(rate), epochs=100)
    found = jn.diagnose(run, simpler=1.5, point=jn.classify(wells, run.params))
    assert (found.verdict, found.reason) == (Verdict.OPTIMIZATION, reason)
    assert jax.jit(lambda x: x)(found).reason is reason


def test_a_saddle_needs_no_target_and_no_simpler_model():
    run = jn.fit(wells, [0, 1], jn.sgd(0.1), epochs=100)
    assert jn.diagnose(run, point=jn.classify(wells, run.params)).reason is Reason.SADDLE


@pytest.mark.parametrize("data", [TRAIN, stream(TRAIN, 30)], ids=["arrays", "stream"])
def test_evaluate_gives_the_mean_and_its_standard_error_without_noise(data):
    params = START | {"w": np.ones(4)}
    score, rows = jn.evaluate(noisy_loss, params, data, 30), errors(params, TRAIN) ** 2
    found = score.value, score.standard_error, score.rows
    np.testing.assert_allclose(found, (rows.mean(), scipy.stats.sem(rows), 50), rtol=1e-5)


def test_an_array_of_losses_is_not_guessed_at():
    with pytest.raises(TypeError, match=r"validation must be one number.*Score\.of"):
        jn.diagnose(0.1, [0.5, 0.2])
