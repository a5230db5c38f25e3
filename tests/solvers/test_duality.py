import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import Lasso, LinearRegression
from sklearn.svm import SVC

import jaxopt_notes as jn
from jaxopt_notes import Status


def test_an_svm_in_the_primal_and_in_the_dual(float64):
    x, y = (part[50:] for part in load_iris(return_X_y=True))
    y = 2.0 * y - 3
    exact = SVC(kernel="linear", C=1, tol=1e-10).fit(x, y)
    primal = jn.minimize(
        lambda p: p["w"] @ p["w"] / 2 + p["slack"].sum(),
        {"w": np.zeros(4), "b": 0.0, "slack": np.zeros(100)},
        bounds=({"w": None, "b": None, "slack": 0}, None),
        inequalities=lambda p: 1 - p["slack"] - y * (x @ p["w"] + p["b"]),
    )
    dual = jn.minimize(
        lambda a: jnp.square((a * y) @ x).sum() / 2 - a.sum(),
        np.zeros(100),
        bounds=(0, 1),
        equalities=lambda a: a @ y,
    )
    assert primal.success
    assert dual.success
    assert abs(primal.value + dual.value) < 1e-9
    for weights in primal.params["w"], (dual.params * y) @ x:
        np.testing.assert_allclose(weights, exact.coef_[0], atol=1e-4)
    np.testing.assert_allclose(dual.multipliers.equalities, primal.params["b"], atol=1e-7)


def distance(x, limit):
    return jnp.square(x - np.array([2, 2, 1])).sum() / 2


CONSTRAINTS = {
    "equalities": lambda x, limit: x[0] - x[2],
    "inequalities": lambda x, limit: jnp.array([x.sum() - limit, -x[1] - 5, 1 - x.sum()]),
}


def test_dual_ascent_closes_the_gap_or_finds_the_conflict(float64):
    found = jn.dual_ascent(distance, np.zeros(3), args=2.0, **CONSTRAINTS)
    assert found.success
    np.testing.assert_allclose(found.params, [0.5, 1, 0.5], atol=1e-9)
    np.testing.assert_allclose(found.multipliers.inequalities, [1, 0, 0], atol=1e-9)
    assert abs(found.gap) < 1e-9
    assert not jn.dual_ascent(distance, np.zeros(3), args=0.0, **CONSTRAINTS).success


def test_the_dual_function_bounds_the_optimum_and_has_the_constraints_as_its_gradient():
    multipliers = jn.Multipliers(1.0, jnp.array([2.0, 0, 0]))
    x = np.array([2 - 1 - 2, 2 - 2, 1 + 1 - 2.0])
    q = jn.dual_function(distance, np.zeros(3), **CONSTRAINTS)
    value, slopes = jax.value_and_grad(q)(multipliers, 2.0)
    assert value == pytest.approx(jn.lagrangian(distance, **CONSTRAINTS)(x, multipliers, 2.0))
    assert value == pytest.approx(7 - 1 - 6, abs=1e-5)
    np.testing.assert_allclose(slopes.inequalities, [-3, -5, 2], atol=1e-5)
    with pytest.raises(ValueError, match="3 inequalities, but 1 multipliers"):
        q(jn.Multipliers(1.0, 2.0), 2.0)


def test_the_dual_function_of_a_linear_problem_can_be_infinite():
    q = jn.dual_function(lambda x: x, 0.0, inequalities=lambda x: 1 - x)
    assert [q(jn.Multipliers(inequalities=mu)) for mu in (0.5, 1.0)] == [-np.inf, 1]


@pytest.mark.parametrize("strength", [0.1, 9.0, 0.0])
def test_admm_solves_the_lasso(strength, float64):
    x, y = load_diabetes(return_X_y=True)
    exact = Lasso(strength, tol=1e-15, max_iter=10**5) if strength else LinearRegression()
    exact = exact.fit(x, y).coef_
    found = jn.admm(squares, np.zeros(10), args=(x, y), penalty=jn.regularizers.l1(strength))
    assert found.success
    np.testing.assert_allclose(found.params, exact, atol=1e-4)
    np.testing.assert_array_equal(found.params == 0, exact == 0)
    assert max(found.primal_residual, found.dual_residual) < 1e-5


def squares(w, x, y):
    return jnp.square(x @ w - y).mean() / 2


def test_admm_with_an_operator_does_isotonic_regression():
    y = np.linspace(0, 3, 20) + np.random.default_rng(0).standard_normal(20)
    rising = {"projection": optax.projections.projection_non_negative, "operator": jnp.diff}
    found = jn.admm(squares, np.zeros(20), args=(np.eye(20), y), **rising)
    assert found.success
    np.testing.assert_allclose(found.params, scipy.optimize.isotonic_regression(y).x, atol=1e-3)
    short = jn.admm(squares, np.zeros(20), args=(np.eye(20), y), max_steps=2, **rising)
    assert short.status == Status.OUT_OF_STEPS
