"""No verdict depends on the units. ``benchmarks/rescaled.py`` runs more problems and seeds."""

import numpy as np
import pytest

import jaxopt_notes as jn
from tests.solvers import rescaled

SEEDS = range(20)


@pytest.mark.parametrize("name", ["helical_valley", "wood", "hs14", "hs71"])
def test_rescaled_problems_are_solved_and_their_points_judged_rightly(name, dtype):
    for seed, (found, right, kinds) in enumerate(rescaled.outcomes(name, SEEDS, dtype)):
        assert (found.success, right) == (True, True), seed
        assert not any(rescaled.is_wrong(*pair) for pair in kinds), (seed, kinds)


def test_a_slope_beside_a_zero_on_the_diagonal_of_the_hessian_is_seen(dtype):
    posed = rescaled.Rescaled(rescaled.PROBLEMS["beale"])
    for seed in range(800):
        units = rescaled.Units.drawn(posed.problem, seed, dtype)
        assert posed.kinds(units.x([1, 1]), units) == [jn.Kind.NOT_STATIONARY] * 2, seed


@pytest.mark.parametrize(
    ("problem", "point"),
    [(rescaled.PROBLEMS["rosenbrock"], [-1.2, 1]), (rescaled.LANDSCAPES["sphere"][0], [1.2, 0, 0])],
    ids=["slope", "violation"],
)
def test_an_offset_of_a_million_scales_hides_nothing(problem, point, float64):
    posed = rescaled.Rescaled(problem)
    units = rescaled.Units.drawn(problem, 0, np.float64)
    units = units._replace(shift=1e6 * units.scale)
    assert {*posed.kinds(units.x(point), units)} == {jn.Kind.NOT_STATIONARY}


@pytest.mark.parametrize("name", ["hills", "sphere"])
def test_rescaled_points_keep_their_kind(name, dtype):
    kinds = [*rescaled.landscape_kinds(name, SEEDS, dtype)]
    assert not any(rescaled.is_wrong(*pair) for pair in kinds)
    assert np.mean([kind is true for kind, true in kinds]) > 0.95  # the others are DEGENERATE
