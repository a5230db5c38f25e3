import math

import numpy as np
import pytest

import jaxopt_notes as jn


def test_the_bound_is_its_formula_and_the_others_invert_it():
    assert jn.hoeffding_bound(10_000, 500, 0.1) == pytest.approx(20_000 * math.exp(-10))
    assert jn.samples_needed(10_000, 0.1, 0.1) == 611
    below, above = jn.hoeffding_bound(10_000, [611, 610], 0.1)
    assert below <= 0.1 < above
    assert jn.hoeffding_bound(7, 300, jn.hoeffding_epsilon(7, 300, 0.05)) == pytest.approx(0.05)


def test_astronomical_numbers_of_hypotheses():
    needed = math.ceil((100_000 * math.log(10) + math.log(20)) / 0.02)
    assert jn.samples_needed(10**100_000, 0.1, 0.1) == needed
    assert jn.samples_needed(100_000 * math.log2(10), 0.1, 0.1, in_bits=True) == needed
    assert jn.hoeffding_bound(10**100_000, [10, 10**30], 0.1).tolist() == [1, 0]


@pytest.mark.parametrize(("samples", "epsilon"), [(100, 0.18), (400, 0.09), (400, 0.11)])
def test_a_threshold_classifier_fails_no_more_often_than_the_bound_says(samples, epsilon):
    """Labels are x > 0.5, flipped three times in ten."""
    rng, thresholds = np.random.default_rng(0), np.linspace(0, 1, 21)
    x = rng.random((2000, samples, 1))
    labels = (x > 0.5) ^ (rng.random(x.shape) < 0.3)
    seen, true = ((x > thresholds) != labels).mean(1), 0.3 + 0.4 * abs(thresholds - 0.5)
    bound = jn.hoeffding_bound(len(thresholds), samples, epsilon)
    assert (abs(seen - true).max(1) > epsilon).mean() <= bound < 0.1
    assert (true[seen.argmin(1)] > 0.3 + 2 * epsilon).mean() <= bound


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((0, 0.1, 0.1), "hypotheses"),
        ((math.inf, 0.1, 0.1), "hypotheses"),
        ((10, 0, 0.1), "epsilon"),
        ((10, 0.1, 5), "delta"),
    ],
)
def test_bad_arguments_are_named(arguments, name):
    with pytest.raises(ValueError, match=name):
        jn.samples_needed(*arguments)
