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


@pytest.mark.parametrize("data", [TRAIN, stream(TRAIN, 30)], ids=["arrays", "stream"])
def test_evaluate_gives_the_mean_and_its_standard_error_without_noise(data):
    params = START | {"w": np.ones(4)}
    score, rows = jn.evaluate(noisy_loss, params, data, 30), errors(params, TRAIN) ** 2
    found = score.value, score.standard_error, score.rows
    np.testing.assert_allclose(found, (rows.mean(), scipy.stats.sem(rows), 50), rtol=1e-5)


def test_an_array_of_losses_is_not_guessed_at():
    with pytest.raises(TypeError, match=r"validation must be one number.*Score\.of"):
        jn.diagnose(0.1, [0.5, 0.2])
