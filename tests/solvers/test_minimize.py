import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import jaxopt_notes as jn
from tests.helpers import compilations
from tests.solvers import problems
from tests.solvers.problems import PROBLEMS, at_a_minimum, sum_of_squares


@pytest.mark.parametrize(
    "residuals",
    [problems.powell_badly_scaled, problems.meyer, problems.powell_singular, problems.watson],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hard_published_problems(residuals, dtype):
    with jax.enable_x64(dtype == np.float64):
        found = jn.minimize(sum_of_squares, PROBLEMS[residuals][0], args=residuals)
    assert found.success
    assert at_a_minimum(found.value, residuals, dtype)


def test_creeping_along_a_valley_is_no_success_until_polishing_finishes():
    def solve(polish):
        start, method = PROBLEMS[problems.meyer][0], jn.steepest_descent()
        return jn.minimize(sum_of_squares, start, method, problems.meyer, polish=polish)

    alone, helped = solve(False), solve(True)
    assert alone.status in (jn.Status.STALLED, jn.Status.OUT_OF_STEPS)
    assert 100 * helped.value < alone.value < 1e8  # it starts at 1.7e9
    assert (alone.polish_steps, helped.status) == (0, jn.Status.SUCCESS)
    assert at_a_minimum(helped.value, problems.meyer, np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unscaled_logistic_regression(dtype):
    x, y = load_breast_cancer(return_X_y=True)
    exact = LogisticRegression(solver="newton-cholesky", tol=1e-12, fit_intercept=False).fit(x, y)

    def f(w, x, y):
        return jn.losses.sigmoid_cross_entropy(x @ w, y, reduction="sum") + w @ w / 2

    with jax.enable_x64(dtype == np.float64):
        found = jn.minimize(f, np.zeros(30), args=(x, y))
    assert found.success
    np.testing.assert_allclose(
        found.params, exact.coef_[0], atol=1e-3 if dtype == np.float32 else 1e-8
    )


def test_a_large_problem_leaves_a_saddle_unless_told_not_to():
    def f(x):
        return (np.linspace(1, 9, 999) * (x[1:] - 1) ** 2).sum() + (x[0] ** 2 - 1) ** 2

    found = jn.minimize(f, np.zeros(1000))
    assert found.success
    np.testing.assert_allclose(abs(found.params), 1, rtol=1e-5)
    assert jn.minimize(f, np.zeros(1000), escape_saddles=False).value == pytest.approx(1)


@pytest.mark.parametrize("size", [2, 100])
def test_a_function_with_first_derivatives_only(size):
    def on_host(fn, like, x):
        return jax.pure_callback(lambda x: fn(np.asarray(x)), jax.typeof(like), x)

    @jax.custom_vjp
    def f(x):
        return on_host(lambda x: ((x**2 - 1) ** 2).sum(), x[0], x)

    f.defvjp(lambda x: (f(x), x), lambda x, ct: (ct * on_host(lambda x: 4 * x * (x**2 - 1), x, x),))
    found = jn.minimize(f, np.arange(size) / size)
    assert found.success
    np.testing.assert_allclose(abs(found.params), 1, rtol=1e-4)


def test_pytrees_with_complex_half_and_other_leaves():
    def f(p):
        return abs(p["z"] - 2j) ** 2 + ((p["half"] - 1.001) ** 2).sum() * p["count"]

    start = {"z": 1 + 1j, "half": jnp.zeros(2, jnp.bfloat16), "count": np.int32(2), "name": "a"}
    found = jn.minimize(f, start)
    assert found.success
    assert found.params["z"] == pytest.approx(2j, abs=1e-6)
    assert (found.params["half"].dtype, found.params["name"]) == (jnp.bfloat16, "a")
    assert found.value == pytest.approx(4e-6, rel=1e-3)
    assert "Solved" in repr(found)


def shifted(x, target):
    return (jnp.cosh(x - target**2) * jnp.arange(1, x.size + 1)).sum() + target


def test_jit_vmap_the_path_and_no_second_compilation():
    batch = jax.jit(jax.vmap(lambda t: jn.minimize(shifted, np.zeros(2), args=t)))(jnp.arange(3.0))
    assert batch.success.all()
    np.testing.assert_allclose(batch.params[:, 0], [0, 1, 4], atol=1e-6)

    jn.minimize(shifted, np.zeros(2), jn.lbfgs(), (1.0,), record_path=True, max_steps=50)
    with compilations() as compiled:
        found = jn.minimize(shifted, np.ones(2), jn.lbfgs(), (2.0,), record_path=True, max_steps=50)
    assert not compiled
    np.testing.assert_array_equal(found.path[0], 1)
    assert (found.path[int(found.steps) :] == found.params).all()
    assert (np.diff([shifted(x, 2.0) for x in found.path]) <= 1e-5).all()


@pytest.mark.parametrize("size", [2, 100])
def test_the_solution_is_differentiated_implicitly(size, float64):
    def solution(target):
        found = jn.minimize(shifted, np.zeros(size), args=target)
        return jnp.array([found.params[0], found.value])

    np.testing.assert_allclose(jax.jit(jax.jacrev(solution))(1.5), [3, 1], rtol=1e-8)


def test_closures_second_derivatives_and_failures_under_differentiation(float64):
    def solution(target, max_steps=100):
        return jn.minimize(lambda x: shifted(x, target), [0.0], max_steps=max_steps).params[0]

    assert jax.jit(jax.jacfwd(jax.grad(solution)))(1.5) == pytest.approx(2)
    assert np.isnan(jax.jvp(lambda t: solution(t, max_steps=1), (3.0,), (1.0,))[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"f": lambda x: x}, "one real floating-point scalar"),
        ({"method": "lbfgs"}, "expected a transformation"),
        ({"max_steps": -1}, "max_steps"),
        ({"x0": np.zeros(100_000), "method": jn.bfgs()}, "lbfgs"),
        ({"x0": np.zeros(1_000_000), "record_path": True}, "lower max_steps"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jn.minimize(**{"f": jnp.sum, "x0": np.zeros(2), **change})


def test_only_the_chosen_leaves_move_and_a_method_cannot_freeze_any():
    def f(p):
        return (p["a"] - p["b"]) ** 2 + p["a"] ** 2

    start = {"a": 0.0, "b": 2.0}
    found = jn.minimize(f, start, only="a", bounds=({"a": 0, "b": 0}, 5))
    assert found.params == pytest.approx({"a": 1, "b": 2})
    for method in jn.adam(0.1), jn.lbfgs():
        with pytest.raises(ValueError, match=r"leaves out leaf 'b'.*only="):
            jn.minimize(f, start, jn.partition({"a": method, "b": jn.frozen()}))


def test_pandas_objects_count_as_arrays():
    table = pd.DataFrame({"x": [1.0, 0.0], "y": [1, 2]})
    found = jn.minimize(
        lambda w, A, b: jnp.sum((A @ w - b) ** 2), pd.Series([0, 0]), args=(table, table["y"])
    )
    np.testing.assert_allclose(found.params, [0, 1], atol=1e-6)


def test_a_model_keeps_its_weights_shared_and_is_solved_without_dropout():
    nnx = pytest.importorskip("flax.nnx")
    layer = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    twice = nnx.Sequential(layer, nnx.Dropout(0.5, rngs=nnx.Rngs(0)), layer)
    first, _, second = jn.minimize(lambda m: (m(jnp.ones(1))[0] - 4) ** 2, twice).params.layers
    assert first.kernel is second.kernel
    assert abs(first.kernel[0, 0]) == pytest.approx(2)


@pytest.mark.parametrize("size", [1, 100])
def test_a_hessian_that_is_not_finite_at_one_point_is_taken_beside_it(size):
    def well(x, sign):
        return jnp.sum(sign * abs(x - 1) ** 1.5 + (x - 1) ** 2)

    assert not jnp.isfinite(jax.hessian(well)(1.0, 1.0))
    bottom, top = (jn.minimize(well, np.ones(size), args=sign) for sign in (1.0, -1.0))
    assert bottom.success
    assert top.success
    assert (bottom.value, top.value) == pytest.approx((0, -27 / 256 * size), abs=1e-4)
