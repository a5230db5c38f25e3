"""``find_root`` against SciPy and closed forms, and on systems that have no root."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxopt_notes as jn
from jaxopt_notes import Status
from tests.solvers import problems

SCALARS = {
    "simple": (lambda x: jnp.cos(x) - x, 5, 0.7390851332151607),
    "overshooting": (lambda x: jnp.arctan(x - 2), 300, 2),
    "at zero": (jnp.sinh, 3, 0),
    "double": (lambda x: (x - 1) ** 2, 4, 1),
    "triple at zero": (lambda x: x**3, 1, 0),
    "tiny": (lambda x: 1e-20 * (x - 1e-9), 1, 1e-9),
    "far": (lambda x: jnp.log(x) - 30, 1, np.exp(30)),
    "past a NaN": (lambda x: jnp.sqrt(x) - 0.1, 9, 0.01),
    "none": (lambda x: x**2 + 1, 3, Status.INFEASIBLE),
    "nearly one": (lambda x: (x - 1) ** 2 + 1e-4, 3, Status.INFEASIBLE),
    "a cusp": (lambda x: 1 + jnp.cbrt(abs(x - 1)), 3.3, None),
    "a jump": (lambda x: x + jnp.where(x > 0, 1, -1), 3, None),
    "a pole": (lambda x: 1 / (x - 1), 1.001, None),
    "a tail": (lambda x: jnp.exp(-x), 0, None),
    "saturated": (lambda x: 1 - jnp.tanh(x), 0, None),
    "undefined": (jnp.log, -1, Status.NON_FINITE),
}


@pytest.mark.parametrize("name", SCALARS)
def test_success_only_at_a_root(name, dtype):
    def F(x, index):
        return jax.lax.switch(index, [case[0] for case in SCALARS.values()], x)

    _, start, expected = SCALARS[name]
    found = jn.find_root(F, start, np.int32([*SCALARS].index(name)))
    if expected is None or isinstance(expected, Status):
        assert not found.success
        assert expected in (None, found.status)
    else:
        assert found.success
        tolerance = (
            2e-5 if dtype == np.float32 else 1.5e-8
        )  # the default; a double root needs it all
        assert found.params == pytest.approx(
            expected, rel=tolerance, abs=0 if expected else tolerance
        )


@pytest.mark.parametrize(
    "system", [problems.powell_badly_scaled, problems.helical_valley, problems.powell_singular]
)
def test_published_systems_in_any_units(system, float64):
    start = np.array(problems.PROBLEMS[system][0], float)
    exact = scipy.optimize.root(lambda x: np.array(system(x)), start, method="lm", tol=1e-15).x
    for seed in range(10):
        rows, columns = 10 ** np.random.default_rng(seed).uniform(-6, 6, (2, start.size))
        found = jn.find_root(lambda x, r, c: r * system(x / c), start * columns, (rows, columns))
        assert found.success
        np.testing.assert_allclose(found.params / columns, exact, rtol=1e-8, atol=1e-6)


def bratu(u, strength):
    edged = jnp.pad(u, 1)
    around = edged[2:, 1:-1] + edged[:-2, 1:-1] + edged[1:-1, 2:] + edged[1:-1, :-2]
    return (around - 4 * u) * (len(u) + 1) ** 2 + strength * jnp.exp(u)


def test_a_large_system_and_one_past_its_fold(dtype):
    start = np.zeros((40, 40))
    with jax.enable_x64():
        exact = scipy.optimize.newton_krylov(jax.jit(lambda u: bratu(u, 6.0)), start, f_tol=1e-9)
    found = jn.find_root(bratu, start, 6.0)
    assert found.success
    np.testing.assert_allclose(found.params, exact, atol=1e-9 if dtype == np.float64 else 2e-5)
    assert not jn.find_root(bratu, start, 7.5).success  # beyond 6.81 there is no solution


def test_trees_vmap_and_implicit_derivatives(float64):
    def solution(a):
        found = jn.find_root(
            lambda p: {"u": p["x"] ** 2 - a, "v": p["x"] * p["y"] - 1}, {"x": 1, "y": 1}
        )
        return found.params["y"]

    a = jnp.array([4.0, 9.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(solution)))(a)
    np.testing.assert_allclose([values, slopes], [a**-0.5, -(a**-1.5) / 2], rtol=1e-12)


def test_estimating_equations_over_batches_and_a_system_that_is_not_square():
    y = np.arange(7.0)
    assert jn.find_root(
        lambda m, y: (y - m).mean(), 0, data=y, batch_size=3
    ).params == pytest.approx(3)
    with pytest.raises(ValueError, match="3 equations for 2 unknowns"):
        jn.find_root(lambda x: jnp.append(x, 1), [0, 0])
