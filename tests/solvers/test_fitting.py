"""Least squares, maximum likelihood and linear systems."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from jax.test_util import check_grads
from sklearn.linear_model import Ridge

import jaxopt_notes as jn
from jaxopt_notes import Status
from tests.solvers import problems

rng = np.random.default_rng(0)
T = np.linspace(0, 4, 40)
Y = 2 * np.exp(-0.7 * T) + 0.02 * rng.standard_normal(40)
A, B = rng.standard_normal((12, 3)), rng.standard_normal(12)


@pytest.mark.parametrize("method", ["levenberg_marquardt", "gauss_newton"])
def test_a_curve_fit_and_its_errors_match_scipy(method, float64):
    exact, covariance = scipy.optimize.curve_fit(
        lambda t, a, k: a * np.exp(-k * t), T, Y, ftol=1e-15, xtol=1e-15
    )
    found = jn.least_squares(
        lambda p, y: p["a"] * jnp.exp(-p["k"] * T) - y, {"a": 1, "k": 3}, Y, method=method
    )
    assert (found.status, found.rank) == (Status.SUCCESS, 2)
    np.testing.assert_allclose(jax.tree.leaves(found.params), exact, rtol=1e-7)
    np.testing.assert_allclose(
        jax.tree.leaves(found.standard_errors), np.diag(covariance) ** 0.5, rtol=1e-5
    )


def decay(p, y=Y):
    return p[0] * jnp.exp(-p[1] * T) - y


@pytest.mark.parametrize("absolute", [False, True])
def test_the_covariance_matches_scipy(absolute, float64):
    sigma = 0.02 * (1 + T)
    _, expected = scipy.optimize.curve_fit(
        lambda t, a, k: a * np.exp(-k * t), T, Y, None, sigma, absolute, ftol=1e-15, xtol=1e-15
    )
    found = jn.least_squares(lambda p: decay(p) / sigma, [1, 1], absolute_sigma=absolute)
    np.testing.assert_allclose(found.covariance, expected, rtol=1e-5)
    if absolute:  # the Hessian also has a term from the residuals' curvature
        found = jn.maximum_likelihood(lambda p: -((decay(p) / sigma) ** 2) / 2, [1, 1])
        np.testing.assert_allclose(found.covariance, expected, rtol=0.02)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_robust_losses_match_scipy_and_outliers_do_not_inflate_the_errors(loss, float64):
    spoiled, settings = Y + 3 * (np.arange(40) % 13 == 5), {"loss": loss, "f_scale": 0.05}
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
    expected = scipy.optimize.least_squares(decay, [2, 1], args=(spoiled,), **settings, **tight)
    found = jn.least_squares(decay, [2, 1], spoiled, **settings)
    assert found.success
    np.testing.assert_allclose(found.params, expected.x, rtol=1e-6)
    assert found.value == pytest.approx(expected.cost)
    clean, plain = (jn.least_squares(decay, [2, 1], y).standard_errors for y in (Y, spoiled))
    assert (clean < found.standard_errors).all()
    assert (found.standard_errors < np.minimum(2 * clean, plain / 10)).all()


def test_fits_take_bounds_and_only_and_print_a_table(dtype):
    def residuals(p):
        return decay([p["size"], p["rate"]]) + p["offset"]

    expected = scipy.optimize.least_squares(lambda a: a * np.exp(-0.5 * T) - Y, 1.0).x[0]
    start = {"size": 1.0, "rate": 0.1, "offset": 0.0}
    options = {"bounds": (0, {"size": 9, "rate": 0.5, "offset": 9}), "only": ["size", "rate"]}
    for found in (
        jn.least_squares(residuals, start, **options),
        jn.maximum_likelihood(lambda p: -(residuals(p) ** 2), start, **options),
    ):
        assert found.success
        assert found.params == {"size": pytest.approx(expected, 1e-5), "rate": 0.5, "offset": 0}
        assert found.covariance.shape == (2, 2)
        rows = [line.split() for line in repr(found).splitlines()[3:5]]
        assert rows[0] == [
            "rate",
            "0.5",
            f"{found.standard_errors['rate']:.3g}",
            "at",
            "a",
            "bound",
        ]
        assert rows[1][:2] == ["size", f"{found.params['size']:.6g}"]


def test_a_hard_fit_and_one_with_open_parameters(float64):
    found = jn.least_squares(problems.meyer, [2, 400_000, 25_000])
    assert found.success
    assert 2 * found.value == pytest.approx(87.9458, rel=1e-5)

    found = jn.least_squares(lambda p: p[0] * p[1] * jnp.exp(-p[2] * T) - Y, [1, 1, 1])
    assert (found.status, found.rank) == (Status.SUCCESS, 2)
    np.testing.assert_array_equal(np.isinf(found.standard_errors), [True, True, False])


def test_a_fit_is_differentiable_in_its_data():
    slope = jax.grad(lambda b: jn.least_squares(lambda x: A.copy() @ x - b, np.zeros(3)).params[0])(
        B.copy()
    )
    np.testing.assert_allclose(slope, np.linalg.pinv(A)[0], atol=1e-5)


def test_maximum_likelihood_of_a_normal_sample():
    found = jn.maximum_likelihood(lambda p, y: jax.scipy.stats.norm.logpdf(y, *p), [0, 1], Y.copy())
    assert found.success
    np.testing.assert_allclose(found.params, [Y.mean(), Y.std()], rtol=1e-5)
    np.testing.assert_allclose(found.standard_errors, Y.std() / np.sqrt([40, 80]), rtol=1e-4)


def test_linear_regression_with_errors_weights_and_ridge(float64):
    line, found = scipy.stats.linregress(T, Y), jn.linear_least_squares(np.vander(T, 2), Y)
    np.testing.assert_allclose(found.params, [line.slope, line.intercept])
    np.testing.assert_allclose(found.standard_errors, [line.stderr, line.intercept_stderr])
    exact = Ridge(0.7, fit_intercept=False).fit(A, B, np.arange(12)).coef_
    np.testing.assert_allclose(
        jn.linear_least_squares(A, B, weights=np.arange(12), ridge=0.7).params, exact
    )
    check_grads(lambda A, b: jn.linear_least_squares(A, b).params, (A.copy(), B.copy()), order=1)


def test_nearly_collinear_columns_keep_all_digits_in_float32():
    powers = np.vander(np.arange(21), 6)
    np.testing.assert_allclose(jn.linear_least_squares(powers, powers.sum(1)).params, 1, rtol=1e-6)


@pytest.mark.parametrize(
    "matrix", [np.ones((3, 2)), np.outer([1, 2, 3], [1, 50]), A[:2], np.zeros((3, 2))]
)
def test_of_several_solutions_the_shortest(matrix):
    b = np.full(len(matrix), 2)
    found = jn.linear_least_squares(matrix, b)
    np.testing.assert_allclose(found.params, np.linalg.pinv(matrix) @ b, rtol=1e-4)
    assert found.rank == np.linalg.matrix_rank(matrix)


def test_bad_linear_input():
    assert jn.linear_least_squares(A * np.nan, B).status is Status.NON_FINITE
    with pytest.raises(ValueError, match="one row for each"):
        jn.linear_least_squares(A, B[:, None])
    with pytest.raises(ValueError, match="weights"):
        jn.linear_least_squares(A, B, weights=-np.ones(12))


@pytest.mark.parametrize("scale", [0, 1e-25, 1, 1e20])
def test_conjugate_gradient_at_any_scale(scale):
    found = jn.conjugate_gradient(A.T @ A, scale * B[:3])
    assert found.success
    np.testing.assert_allclose(found.params, scale * np.linalg.solve(A.T @ A, B[:3]), rtol=1e-4)


def test_conjugate_gradient_statuses_operators_and_derivatives():
    values, b = np.logspace(0, 4, 50), np.ones(50)
    assert jn.conjugate_gradient(np.diag([1, -1]), [1, 2]).status is Status.NEGATIVE_CURVATURE
    assert jn.conjugate_gradient(np.diag(values), b, max_steps=5).status is Status.OUT_OF_STEPS
    H = jn.hessian(lambda p: values @ p["x"] ** 2 / 2, {"x": b})
    found = jn.conjugate_gradient(H, {"x": b}, preconditioner=lambda r: {"x": r["x"] / values})
    assert (found.status, found.steps) == (Status.SUCCESS, 1)
    np.testing.assert_allclose(found.params["x"], 1 / values, rtol=1e-5)
    slope = jax.grad(lambda b: jn.conjugate_gradient(np.diag([2, 4]), b).params.sum())(jnp.ones(2))
    np.testing.assert_allclose(slope, [0.5, 0.25], rtol=1e-5)
