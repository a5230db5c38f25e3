import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxopt_notes as jn
from jaxopt_notes import Kind, Status
from tests.solvers.constrained_problems import PROBLEMS, double_integrator


@pytest.mark.parametrize("number", PROBLEMS)
def test_published_problems(number, float64):
    problem = PROBLEMS[number]
    found = jn.minimize(problem.f, problem.start, **problem.constraints)
    assert found.success
    assert found.value == pytest.approx(problem.optimum, abs=1e-6)
    x = np.asarray(found.params)
    assert problem.equalities is None or np.max(abs(problem.equalities(x))) < 1e-8
    assert problem.inequalities is None or np.max(problem.inequalities(x)) < 1e-8


def loosened(slack):
    """Problem 71 with its equality, its inequality and its first lower bound loosened."""
    problem = PROBLEMS[71]
    return jn.minimize(
        problem.f,
        problem.start,
        equalities=lambda x: problem.equalities(x) - slack[0],
        inequalities=lambda x: problem.inequalities(x) - slack[1],
        bounds=(jnp.ones(4).at[0].add(-slack[2]), 5),
    )


def test_multipliers_and_derivatives_are_the_sensitivities(float64):
    def outputs(slack):
        found = loosened(slack)
        return jnp.append(found.params, found.value), found

    shifts = 1e-5 * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])
    both = jax.jit(jax.vmap(jax.jacrev(outputs, has_aux=True)))
    jacobians, found = jax.device_get(both(shifts))
    values = np.column_stack([found.params, found.value])
    differences = (values[1:4] - values[4:]).T / 2e-5
    equality, inequality, lower, upper = (side[0] for side in found.multipliers)
    np.testing.assert_allclose([equality, inequality, lower[0]], -differences[-1], rtol=1e-7)
    np.testing.assert_allclose(jacobians[0], differences, atol=1e-7)
    assert not upper.any()
    assert found.active.lower[0].tolist() == [True, False, False, False]


def quadratics(x, rows):
    """Each row holds the factors of x², y², x, y and 1."""
    return rows @ jnp.concatenate([x**2, x, jnp.ones(1)])


def solve(start, f, equalities=(), inequalities=(), **options):
    """Any such problem in one program: two rows of each, padded with ones that always hold."""
    rows = [f, *[*equalities, *2 * [[0] * 5]][:2], *[*inequalities, *2 * [[0, 0, 0, 0, -1]]][:2]]
    return jn.minimize(
        objective, start, args=np.float32(rows), equalities=zeros, inequalities=limits, **options
    )


def objective(x, rows):
    return quadratics(x, rows)[0]


def zeros(x, rows):
    return quadratics(x, rows)[1:3]


def limits(x, rows):
    return quadratics(x, rows)[3:]


NORM, SUM, CIRCLE, LINE = [1, 1, 0, 0, 0], [0, 0, 1, 1, 0], [1, 1, 0, 0, -2], [0, 0, 1, 1, -1]


@pytest.mark.parametrize(("f_unit", "unit"), [(1, 1), (1e-9, 1e6), (1e9, 1e-6)])
@pytest.mark.parametrize(
    ("start", "f", "equalities", "inequalities", "value"),
    [
        ([1, 1], SUM, [CIRCLE], [], -2),  # from the maximum
        ([0, 0], NORM, [CIRCLE], [], 2),  # from where both gradients vanish
        ([3, 0], NORM, [LINE, 2 * np.array(LINE)], [LINE], 0.5),  # redundant
        ([3, 0], NORM, [], [CIRCLE], 0),  # inactive
        ([0, 0], [-1, 1, 0, 0, 0], [], [[0, 0, -1, 0, 0], [0, 0, 1, 0, -1]], -1),  # blocked one way
        ([1, 1], NORM, [[0, 0, 1, 0, -1e4]], [], 1e8),  # far away
        ([3, 0], [0] * 5, [CIRCLE, LINE], [], 0),  # nothing to minimize
    ],
)
def test_hard_starts_in_any_units(start, f, equalities, inequalities, value, f_unit, unit):
    rows = (unit * np.reshape(side, (-1, 5)) for side in (equalities, inequalities))
    found = solve(start, f_unit * np.array(f), *rows)
    assert found.success
    assert found.value / f_unit == pytest.approx(value, rel=1e-5, abs=1e-9)
    assert found.violation / unit < 1e-5 * max(1, value**0.5 if value > 0 else 1)


@pytest.mark.parametrize(
    ("f", "equalities", "inequalities", "status"),
    [
        (NORM, [LINE, [0, 0, 1, 1, -2]], [], Status.INFEASIBLE),
        (SUM, [], [CIRCLE, [0, 0, -1, 0, 3]], Status.INFEASIBLE),
        (SUM, [[1, 1, 0, 0, 1]], [], Status.INFEASIBLE),
        ([0, 0, -1, 0, 0], [[0, 0, 0, 1, -3]], [], Status.UNBOUNDED),
        ([0, 0, 0, 0, np.nan], [LINE], [], Status.NON_FINITE),
    ],
)
def test_failures_are_named(f, equalities, inequalities, status):
    found = solve([0.3, 1], f, equalities, inequalities)
    assert found.status == status
    assert "NOT solved" in repr(found)


def test_the_budget_and_the_path():
    assert solve([3, 0], SUM, [CIRCLE], max_steps=1).status == Status.OUT_OF_STEPS
    found = solve([3, 0], SUM, [CIRCLE], max_steps=100, record_path=True)
    np.testing.assert_array_equal(found.path[0], [3, 0])
    assert (found.path[int(found.steps) :] == found.params).all()


def test_a_linear_program_whose_steps_meet_bound_after_bound(float64):
    costs, amounts = np.random.default_rng(0).uniform(1, 9, 30), [600] * 5 + [500] * 6
    sums = np.vstack([np.kron(np.eye(5), np.ones(6)), np.kron(np.ones(5), np.eye(6))])
    found = jn.minimize(
        lambda x: costs @ x,
        np.zeros(30),
        bounds=(0, None),
        equalities=lambda x: sums @ x - np.array(amounts),
    )
    assert found.success
    assert found.value == pytest.approx(
        scipy.optimize.linprog(costs, None, None, sums, amounts).fun
    )


def test_hundreds_of_equalities_take_a_few_steps(float64):
    problem = double_integrator(250)
    found = jn.minimize(problem.f, problem.start, **problem.constraints, max_steps=10)
    assert found.success
    assert found.value == pytest.approx(problem.optimum, rel=1e-9)


def test_a_large_problem_with_trees_of_constraints(float64):
    """The distribution of greatest entropy with a given mean is geometric."""
    levels = np.arange(300) / 300
    found = jn.minimize(
        lambda p: (p["mass"] * jnp.log(p["mass"])).sum(),
        {"mass": np.ones(300)},
        bounds=(1e-12, None),
        equalities=[lambda p: p["mass"].sum() - 1, lambda p: {"mean": p["mass"] @ levels - 0.3}],
    )
    assert found.success
    assert found.violation < 1e-10
    rate = found.multipliers.equalities[1]["mean"]
    np.testing.assert_allclose(found.params["mass"], jax.nn.softmax(-rate * levels), rtol=1e-7)


@pytest.mark.parametrize(
    ("x", "f", "equalities", "inequalities", "kind", "failing"),
    [
        ([-1, -1], SUM, CIRCLE, None, Kind.MINIMUM, None),
        ([-1, -1], SUM, None, CIRCLE, Kind.MINIMUM, None),
        ([1, 1], SUM, CIRCLE, None, Kind.MAXIMUM, None),
        ([1, 1], SUM, None, CIRCLE, Kind.MAXIMUM, "dual_infeasibility"),
        ([1, -1], SUM, CIRCLE, None, Kind.NOT_STATIONARY, "stationarity"),
        ([-2, -2], SUM, CIRCLE, None, Kind.NOT_STATIONARY, "primal_infeasibility"),
        ([1, 1], NORM, CIRCLE, None, Kind.DEGENERATE, None),
        ([0, 0], [1, -1, 0, 0, 0], [0, 0, 0, 1, 0], None, Kind.MINIMUM, None),
        ([0, 0], [-1, 0, 0, 1, 0], None, [0, 0, 0, -1, 0], Kind.SADDLE, None),
        ([0, 0], [1, -1, 0, 0, 0], None, [0, 0, 0, -1, 0], Kind.SADDLE, None),
        ([0, 0], [1, 0, 0, 1, 0], [0, 0, 0, 1, 0], [0, 0, 0, 1, 0], Kind.MINIMUM, None),
    ],
)
def test_kkt_verdicts(x, f, equalities, inequalities, kind, failing):
    always = [0, 0, 0, 0, -1]
    rows = np.float32([f, equalities or [0] * 5, [0] * 5, inequalities or always, always])
    report = jn.check_kkt(objective, x, rows, equalities=zeros, inequalities=limits)
    assert report.kind == kind
    assert [name for name, holds in report.holds.items() if not holds] == [failing] * bool(failing)
    assert ("FAILS" in repr(report)) == (not report.satisfied)


def test_kkt_at_a_published_solution_with_given_and_estimated_multipliers(float64):
    problem, x = PROBLEMS[71], [1, 4.7429996, 3.8211500, 1.3794083]
    report = jn.check_kkt(problem.f, x, **problem.constraints)
    assert report.kind == Kind.MINIMUM
    estimated = *report.multipliers[:2], report.multipliers.lower[0]
    np.testing.assert_allclose(estimated, [0.1614686, 0.5522937, 1.0878712], atol=1e-6)

    given = jn.Multipliers(inequalities=2.0)
    report = jn.check_kkt(lambda x: -2 * x, 0.0, inequalities=lambda x: x - 3, multipliers=given)
    assert (report.stationarity, report.complementarity, report.satisfied) == (0, 6, False)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [(lambda x: x[0] <= 1, "not a comparison"), ({"type": "eq"}, "must be a function")],
)
def test_bad_constraints(constraint, message):
    with pytest.raises(TypeError, match=message):
        jn.minimize(jnp.sum, [0, 0], inequalities=constraint)
