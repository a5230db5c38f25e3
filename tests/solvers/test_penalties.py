import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet

import jaxopt_notes as jn
from jaxopt_notes.regularizers import elastic_net, exclusive_lasso, group_lasso, l0, l1, l2

START = {"w": np.zeros(10), "b": 0.0}


def regression(p, x, y):
    return jnp.square(x @ p["w"] + p["b"] - y).mean() / 2


def distance(x, target):
    return jnp.square(x - target).sum() / 2


@pytest.mark.parametrize(("dtype", "accuracy"), [(np.float64, 1e-7), (np.float32, 0.02)])
@pytest.mark.parametrize(("strength", "ratio"), [(0.1, 1.0), (1.0, 1.0), (0.02, 0.9), (9.0, 1.0)])
@pytest.mark.parametrize("positive", [False, True])
def test_lasso_and_elastic_net_as_in_scikit_learn(strength, ratio, positive, dtype, accuracy):
    data = load_diabetes(return_X_y=True)
    exact = ElasticNet(strength, l1_ratio=ratio, positive=positive, tol=1e-15, max_iter=10**5)
    exact.fit(*data)
    penalty, bounds = elastic_net(strength, ratio, only="w"), (0 if positive else None, None)
    with jax.enable_x64(dtype == np.float64):
        found = jn.minimize(regression, START, args=data, penalty=penalty, bounds=bounds)
    assert found.success
    np.testing.assert_allclose(found.params["w"], exact.coef_, atol=accuracy)
    np.testing.assert_array_equal(np.asarray(found.params["w"]) == 0, exact.coef_ == 0)


@pytest.mark.parametrize(
    "penalty", [l2(2.0), group_lasso(2.0), exclusive_lasso(0.2)], ids=lambda p: p.form.name
)
def test_the_distance_to_a_point_is_minimized_by_the_prox(penalty):
    target = 2 * np.random.default_rng(0).standard_normal((40, 2))
    found, exact = jn.minimize(distance, target, args=target, penalty=penalty), penalty.prox(target)
    assert found.success
    np.testing.assert_allclose(found.params, exact, atol=1e-5)
    np.testing.assert_array_equal(found.params == 0, exact == 0)
    assert found.value == pytest.approx(float(distance(exact, target) + penalty(exact)), rel=1e-5)


def test_l0_keeps_the_large_entries_unshrunk():
    found = jn.minimize(distance, np.ones(4), args=np.array([3, 0.1, -2, -0.2]), penalty=l0(0.5))
    assert found.success
    np.testing.assert_allclose(found.params, [3, 0, -2, 0], rtol=1e-6)
    assert found.value == pytest.approx(1.025)


def test_the_solution_has_a_derivative_in_the_strength():
    def solve(strength):
        found = jn.minimize(distance, [0, 0], args=np.array([3, 0.5]), penalty=l1(strength))
        return jnp.append(found.params, found.value)

    np.testing.assert_allclose(jax.jit(jax.jacrev(solve))(1.0), [-1, 0, 2], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": l1(1), "method": jn.lbfgs()}, "proximal_gradient"),
        ({"penalty": l1(1), "equalities": jnp.sum}, "cannot be combined"),
        ({"penalty": l2(1), "bounds": (0, 1)}, "cannot be combined"),
        ({"penalty": l1(1), "projection": abs}, "cannot be combined"),
        ({"projection": optax.projections.projection_simplex, "bounds": (0, 1)}, "cannot be"),
        ({"penalty": jnp.sum}, "needs a prox"),
    ],
)
def test_what_is_not_supported_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jn.minimize(jnp.sum, [0, 0], **options)
