"""Problems on which a solver or a judge is easily fooled, into success or into failure."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from jax.experimental.ode import odeint
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression, QuantileRegressor

import jaxopt_notes as jn
from jaxopt_notes import Kind, Status


def test_a_large_variable_excuses_no_constraint_on_the_others(dtype):
    def f(z):
        return (z[0] / 1e6 - 1) ** 2 + ((z[1:] - jnp.array([0.6, 0.5, 0.4])) ** 2).sum()

    def solve(low, high):
        def limits(z):
            return [low - z[1:].sum(), z[1:].sum() - high]

        return jn.minimize(f, [2e6, 0.3, 0.3, 0.3], inequalities=limits)

    equal = jn.minimize(f, [2e6, 0.3, 0.3, 0.3], equalities=lambda z: z[1:].sum() - 1)
    for found in equal, solve(-5.0, 1.0):
        assert found.success
        np.testing.assert_allclose(found.params, [1e6, 13 / 30, 10 / 30, 7 / 30], rtol=1e-5)
    assert solve(2.0, 1.0).status is Status.INFEASIBLE


def test_a_landing_in_metres_and_newtons(dtype):
    steps, dt, mass, gravity = 100, 0.3, 1500.0, 9.81

    def dynamics(p):
        height, speed = jnp.append(1000.0, p["height"]), jnp.append(-50.0, p["speed"])
        climb = jnp.diff(height) - dt * speed[:-1]
        push = jnp.diff(speed) - dt * (p["thrust"] / mass - gravity)
        return climb, push, height[-1], speed[-1]

    start = {"height": np.linspace(1000, 0, steps), "speed": np.zeros(steps)}
    start["thrust"] = np.full(steps, mass * gravity)
    found = jn.minimize(lambda p: p["thrust"] @ p["thrust"], start, equalities=dynamics)

    # The last speed and height are linear in the accelerations, so the shortest thrust is known.
    effects = np.stack([np.full(steps, dt), dt**2 * np.arange(steps)[::-1]])
    needed = np.array([50, 50 * dt * steps - 1000]) + gravity * effects.sum(1)
    assert found.success
    np.testing.assert_allclose(
        found.params["thrust"], mass * np.linalg.pinv(effects) @ needed, 2e-4
    )
    assert found.violation < 1000 * 100 * np.finfo(dtype).eps


def test_classify_in_mixed_units():
    x = np.linspace(4.9e4, 5.1e4, 50, dtype=np.float32)
    kinds = [jn.classify(lambda w: jnp.mean((w * x - 1e-4 * x) ** 2), w).kind for w in (0.0, 1e-4)]
    assert kinds == [Kind.NOT_STATIONARY, Kind.MINIMUM]
    for method in "dense", "lanczos":
        point = jn.classify(lambda p: (1000 * p[0]) ** 2 - p[1] ** 2, [0, 0], method=method)
        assert point.kind is Kind.SADDLE
        assert (point.smallest, point.largest) == pytest.approx((-2, 2e6), rel=1e-3)


@pytest.mark.parametrize(("start", "target"), [(1.0, 4e15), (0.0, 1e-9), (1.0, 1e-9), (3e-9, 1e-9)])
def test_a_minimum_far_from_1(start, target, dtype):
    data = target * np.array([0.9, 1.0, 1.1], dtype)
    for found in (
        jn.minimize(lambda c, y: jnp.mean(((c - y) / y[1]) ** 2), start, args=data),
        jn.least_squares(lambda c, y: c - y, start, data),
    ):
        assert found.success
        assert found.params == pytest.approx(target, rel=1e-5, abs=0)


@pytest.mark.parametrize("error", [0, 1e-7, 1e-5, 5e-5, 5e-4, 0.1])
def test_the_judges_agree(error, dtype):
    def f(p):
        return ((p - 1) ** 2).sum()

    expected = (
        Kind.MINIMUM if error < (2e-5 if dtype == np.float32 else 1e-6) else Kind.NOT_STATIONARY
    )
    assert jn.classify(f, [1 + error, 1.0]).kind is expected
    assert jn.check_kkt(f, [1 + error, 1.0]).kind is expected


@pytest.mark.parametrize("first", [0, 500])
def test_a_peak_that_is_out_of_sight_is_found_or_a_plateau(first, dtype):
    def residuals(p, t):
        return p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) - 3 * jnp.exp(-((t - 531) ** 2) / 50)

    t = np.linspace(first, 560, 281, dtype=dtype)
    for found in (
        jn.least_squares(residuals, [1, 0, 1], t),
        jn.minimize(lambda p, t: (residuals(p, t) ** 2).sum(), [1, 0, 1], args=t),
    ):
        assert found.status is (Status.SUCCESS if found.value < 1e-6 else Status.PLATEAU)
    found = jn.least_squares(residuals, [1, 525, 8], t)
    assert found.success
    np.testing.assert_allclose(abs(found.params), [3, 531, 5], rtol=1e-5)


def logit(w, x, y):
    return y * (x @ w) - jax.nn.softplus(x @ w)


@pytest.mark.parametrize("seed", range(4))
def test_separated_classes_have_no_best_logit(seed, dtype):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(60), rng.standard_normal(60), np.arange(60) < 9]).astype(dtype)
    mixed = (rng.random(60) < scipy.special.expit(x[:, 1])).astype(dtype)
    mixed[:2] = 0, 1
    assert jn.maximum_likelihood(logit, np.zeros(3), (x, mixed)).success
    for y in x[:, 1] > 0.2, np.maximum(mixed, x[:, 2]), np.minimum(mixed, 1 - x[:, 2]):
        found = jn.maximum_likelihood(logit, np.zeros(3), (x, y.astype(dtype)))
        assert found.status is Status.PLATEAU
        assert np.isnan(found.standard_errors).all()


def test_a_softmax_has_a_best_fit_despite_its_symmetry_unless_a_class_is_separated(dtype):
    def softmax(w, x):
        return jax.nn.log_softmax(x @ w[1:] + w[0])[np.arange(150), species]

    flowers, species = load_iris(return_X_y=True)
    exact = LogisticRegression(C=1e12, tol=1e-10).fit(flowers[:, 1:2], species)
    found = jn.maximum_likelihood(softmax, np.zeros((2, 3)), flowers[:, 1:2])
    assert found.success
    np.testing.assert_allclose(found.params[1] - found.params[1].mean(), exact.coef_[:, 0], 1e-3)
    assert abs(found.params).max() < 20  # it has not wandered along the symmetry
    assert jn.maximum_likelihood(softmax, np.zeros((5, 3)), flowers).status is Status.PLATEAU


@pytest.mark.parametrize("start", [[10, 5], [0, 0]])
def test_a_saturating_curve_fitted_to_one_that_is_not_has_no_best_fit(start, dtype):
    t = np.linspace(1, 10, 30, dtype=dtype)
    found = jn.least_squares(lambda p: p[0] * t / (p[1] + t) - t - t * t / 50, start)
    assert found.status is Status.PLATEAU


ONE_VARIABLE = {
    "tail": (lambda x: jnp.exp(-x), 0, Status.PLATEAU),
    "raised tail": (lambda x: 1 + jnp.exp(-x), 0, Status.PLATEAU),
    "slow tail": (lambda x: 1 / (1 + x**2), 1, Status.PLATEAU),
    "tanh": (jnp.tanh, 0, Status.PLATEAU),
    "logarithm": (lambda x: -jnp.log(x), 1, Status.UNBOUNDED),
    "inflection": (lambda x: x**3, 0, Status.UNBOUNDED),
    "hinge": (lambda x: jnp.maximum(1 - x, 0) ** 2, -3, Status.SUCCESS),
    "constant": (lambda x: 0 * x + 1, 2, Status.SUCCESS),
    "raised quartic": (lambda x: 1 + x**4, 0.7, Status.SUCCESS),
    "cancelling": (lambda x: jnp.exp(x) - 1 - x, 0.7, Status.SUCCESS),
    "far minimum": (lambda x: jnp.exp(-x) + 1e-9 * x**2, 0, Status.SUCCESS),
}


@pytest.mark.parametrize("name", ONE_VARIABLE)
def test_minima_that_are_not_attained_and_some_that_are(name, dtype):
    def f(x, index):
        return jax.lax.switch(index, [case[0] for case in ONE_VARIABLE.values()], x)

    _, start, status = ONE_VARIABLE[name]
    assert jn.minimize(f, start, args=np.int32([*ONE_VARIABLE].index(name))).status is status


def test_a_regression_of_least_absolute_deviations_goes_on_through_its_kinks(float64):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(21), rng.normal([60, 21, 86], [9, 3, 5], (21, 3))]
    y = x @ [-40, 0.8, 0.6, -0.1] + rng.standard_t(2, 21)
    best = QuantileRegressor(alpha=0, fit_intercept=False).fit(x, y)
    found = jn.minimize(lambda w: abs(x @ w - y).sum(), np.zeros(4))
    assert found.value == pytest.approx(abs(best.predict(x) - y).sum(), rel=1e-3)
    assert found.status in (Status.STALLED, Status.SUCCESS)


@pytest.mark.parametrize("method", [jn.bfgs(), jn.lbfgs()], ids=["bfgs", "lbfgs"])
def test_a_variable_that_ends_far_below_its_start_still_needs_its_digits(method, dtype):
    def brown(x):
        return (x[0] - 1e6) ** 2 + (x[1] - 2e-6) ** 2 + (x[0] * x[1] - 2) ** 2

    found = jn.minimize(brown, [1, 1], method, polish=False)
    assert found.success
    np.testing.assert_allclose(
        found.params, [1e6, 2e-6], rtol=1.5e-8 if dtype is np.float64 else 2e-5
    )


def test_both_sides_of_a_kink_are_tried():
    def f(w):
        return w**2 + 1 - 6 * jax.nn.relu(-w)

    assert jn.classify(f, 0.0).kind is jn.check_kkt(f, 0.0).kind is Kind.NOT_STATIONARY
    found = jn.minimize(f, 0.0)
    assert (found.status, found.params) == (Status.SUCCESS, pytest.approx(-3))
    assert jn.minimize(f, 0.0, polish=False).status is Status.STALLED


def cluster(x):
    i, j = np.triu_indices(len(x), 1)
    inverse = ((x[i] - x[j]) ** 2).sum(1) ** -3
    return 4 * (inverse**2 - inverse).sum()


@pytest.mark.parametrize("atoms", [38, 45])
def test_a_cluster_that_is_free_to_move_and_turn(atoms, dtype):
    for seed in range(4):
        start = np.random.default_rng(seed).uniform(0, 3.8, (atoms, 3))
        found = jn.minimize(cluster, start)
        assert found.success
        with jax.enable_x64():
            x = np.asarray(found.params, float)
            hessian = np.reshape(jax.jit(jax.hessian(cluster))(x), (x.size, -1))
            values = np.linalg.eigvalsh(hessian)
            assert abs(jax.jit(jax.grad(cluster))(x)).max() < 0.02
        assert abs(values[:6]).max() < 0.01 < values[6]


def hill(x, a, b, n):
    return a / (1 + (x / b) ** n)


def doses(power):
    """Data with a dose of 0, at which derivatives are NaN; and SciPy's fit and errors."""
    x = np.array([0, 0.1, 0.3, 1, 3, 10, 30, 100])
    y = hill(x, 100, 4, power) + np.random.default_rng(0).standard_normal(8)
    exact, covariance = scipy.optimize.curve_fit(hill, x, y, [90, 1, 1], xtol=1e-14, ftol=1e-14)
    return (x, y), exact, np.diag(covariance) ** 0.5


@pytest.mark.parametrize("how", ["eagerly", "under jit"])
def test_a_fit_whose_derivatives_are_nan(how):
    def fit(data):
        return jn.least_squares(lambda p, x, y: hill(x, *p) - y, [90, 1, 1], data)

    fit = fit if how == "eagerly" else jax.jit(fit)
    for data, exact, errors in map(doses, (0.7, 1.6)):
        found = fit(data)
        assert found.success
        np.testing.assert_allclose(found.params, exact, rtol=1e-3)
        np.testing.assert_allclose(found.standard_errors, errors, rtol=1e-3)


def test_a_likelihood_whose_derivatives_are_nan(float64):
    data, exact, _ = doses(0.7)
    found = jn.maximum_likelihood(lambda p, x, y: -((hill(x, *p) - y) ** 2), [90, 1, 1], data)
    assert found.success
    assert np.isfinite(found.standard_errors).all()
    np.testing.assert_allclose(found.params, exact, rtol=1e-6)


def test_standard_errors_through_an_ode_with_parameters_of_many_sizes(float64):
    t, true = np.linspace(0, 200, 21), np.array([100, 0.02, 0.004])

    def closed_form(p):
        return p[0] * p[1] / (p[1] - p[2]) * (jnp.exp(-p[2] * t) - jnp.exp(-p[1] * t))

    def integrated(p):
        def rates(z, _, p):
            return jnp.array([-p[1] * z[0], p[1] * z[0] - p[2] * z[1]])

        return odeint(rates, jnp.array([p[0], 0]), t, p, rtol=1e-10, atol=1e-10)[:, 1]

    y = closed_form(true) + np.random.default_rng(0).standard_normal(t.size)
    found = jn.maximum_likelihood(lambda p: -((integrated(p) - y) ** 2) / 2, 1.1 * true)
    hessian = jax.hessian(lambda p: ((closed_form(p) - y) ** 2).sum() / 2)(found.params)
    assert found.success
    np.testing.assert_allclose(found.standard_errors, np.diag(np.linalg.inv(hessian)) ** 0.5, 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_standard_errors_beside_a_calendar_year(seed, dtype):
    rng = np.random.default_rng(seed)
    year = rng.integers(2000, 2021, 2000)
    treated = rng.random(2000) < scipy.special.expit((year - 2010) / 2)
    x = np.column_stack([np.ones(2000), year, treated])
    y = rng.random(2000) < scipy.special.expit(0.05 * (year - 2010) + 0.5 * treated)
    found = jn.maximum_likelihood(logit, np.zeros(3), (x.astype(dtype), y.astype(dtype)))
    chance = scipy.special.expit(x @ np.asarray(found.params, float))
    covariance = np.linalg.inv(x.T * chance * (1 - chance) @ x)
    assert found.success
    resolved = np.sqrt(16 * np.finfo(dtype).eps * found.value)  # in errors, by the value
    assert max(abs(covariance @ x.T @ (y - chance)) / np.diag(covariance) ** 0.5) < resolved
    np.testing.assert_allclose(found.standard_errors, np.diag(covariance) ** 0.5, rtol=0.01)


@pytest.mark.parametrize("share", [0, 1e-3])
def test_an_error_is_infinite_if_an_open_direction_touches_it_at_all(share, dtype):
    a, b, c, y = np.random.default_rng(0).integers(-9, 9, (4, 50))
    x = np.column_stack([a, a + round(1024 * share) / 1024 * b, b, c]).astype(dtype)
    exact = np.linalg.norm(np.linalg.pinv(np.column_stack([a, b, c])), axis=1)
    expected = [np.inf, np.inf, np.inf if share else exact[1], exact[2]]
    found = jn.maximum_likelihood(lambda w, x: -((x @ w - y) ** 2) / 2, np.zeros(4), x)
    np.testing.assert_allclose(found.standard_errors, expected, rtol=1e-3)
    fit = jn.linear_least_squares(x, y.astype(dtype))
    np.testing.assert_allclose(fit.standard_errors / np.sqrt(2 * fit.value / 47), expected, 1e-3)
