import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import jaxopt_notes as jn
from jaxopt_notes import Status


def squares(x, matrix, targets):
    return jnp.square(matrix @ x - targets).sum() / 2


@pytest.mark.parametrize(
    ("size", "method"),
    [(10, None), (200, None), (10, jn.newton()), (10, jn.newton_cg()), (10, jn.adam(0.05))],
)
def test_bounded_least_squares_as_scipy_solves_it(size, method, float64):
    rng = np.random.default_rng(0)
    data = rng.standard_normal((2 * size, size)), 3 * rng.standard_normal(2 * size)
    bounds = np.where(np.arange(size) % 3, -0.1, -np.inf), 0.2
    exact = scipy.optimize.lsq_linear(*data, bounds, method="bvls", tol=1e-14)
    options = {} if method is None else {"polish": False, "tolerance": 1e-10}
    found = jn.minimize(squares, np.ones(size), method, data, bounds=bounds, **options)
    assert found.success
    np.testing.assert_allclose(found.params, exact.x, atol=1e-9)
    np.testing.assert_array_equal(found.active.upper * 1 - found.active.lower, exact.active_mask)
    gradient = data[0].T @ (data[0] @ exact.x - data[1])
    np.testing.assert_allclose(
        found.multipliers.lower - found.multipliers.upper, gradient, atol=1e-7
    )


def test_the_function_is_never_evaluated_outside_even_for_differences():
    seen = []

    def on_host(fn, like, x):
        return jax.pure_callback(
            lambda x: seen.append(np.array(x)) or fn(seen[-1]), jax.typeof(like), x
        )

    target = np.float32([-1, 0.5, 3])

    @jax.custom_vjp
    def f(x):
        return on_host(lambda x: np.cosh(x - target).sum(), x[0], x)

    f.defvjp(
        lambda x: (f(x), x), lambda x, ct: (ct * on_host(lambda x: np.sinh(x - target), x, x),)
    )
    found = jn.minimize(f, [5, -5, 0.5], bounds=(0, 1))
    assert found.success
    np.testing.assert_allclose(found.params, [0, 0.5, 1], atol=1e-5)
    assert (np.min(seen), np.max(seen)) == (0, 1)


def test_bounds_as_trees_lists_and_none():
    def f(p):
        return ((p["w"] - 3) ** 2).sum() + (p["b"] + 3) ** 2

    bounds = {"w": None, "b": -1}, {"w": [1, None], "b": np.inf}
    found = jn.minimize(f, {"w": [0, 0], "b": 0}, bounds=bounds)
    np.testing.assert_allclose([*found.params["w"], found.params["b"]], [1, 3, -1], rtol=1e-6)
    assert found.multipliers.lower["b"] == pytest.approx(4)


def quadratic(x, matrix, slope):
    return x @ matrix @ x / 2 + slope @ x


@pytest.mark.parametrize(
    ("matrix", "slope", "lower", "upper", "status", "value"),
    [
        (-np.eye(2), [0, 0], 0, 1, Status.SUCCESS, -1),  # a maximum in a corner
        (-np.eye(2), [0, 0], -1, 0, Status.SUCCESS, -1),
        ([[0.1, 1], [1, 0.1]], [0, 0], 0, 1, Status.SUCCESS, 0),  # every way down is blocked
        (np.zeros((2, 2)), [1, -1], -2, 3, Status.SUCCESS, -5),
        (np.eye(2), [1, -1], 2, 2, Status.SUCCESS, 4),
        (1e-12 * np.eye(2), [-3e-12, 1e-12], 0, 5, Status.SUCCESS, -4.5e-12),
        (np.zeros((2, 2)), [1, -1], 0, np.inf, Status.UNBOUNDED, None),
    ],
)
def test_corners(matrix, slope, lower, upper, status, value):
    args = np.float32(matrix), np.float32(slope)
    found = jn.minimize(quadratic, [0, 0], args=args, bounds=(lower, upper))
    assert found.status == status
    assert value is None or found.value == pytest.approx(value, rel=1e-6, abs=0)


def test_traced_bounds_have_derivatives_and_an_empty_box_is_infeasible():
    def solve(upper):
        found = jn.minimize(
            lambda x: (x[0] - 3) ** 2 + (x[1] - 2 * x[0]) ** 2, [0, 0], bounds=(0, [upper, 9])
        )
        return found.params, found.code

    slopes, codes = jax.vmap(jax.jacfwd(solve, has_aux=True))(jnp.array([1.0, 4.0, -1.0]))
    np.testing.assert_allclose(slopes, [[1, 2], [0, 0], [np.nan, np.nan]], atol=1e-5)
    assert list(codes) == [Status.SUCCESS, Status.SUCCESS, Status.INFEASIBLE]


@pytest.mark.parametrize("name", ["simplex", "l1_ball", "l2_ball", "l2_sphere", "hypercube"])
def test_projections(name, float64):
    """A convex problem is solved where a projected gradient step stays."""
    project = getattr(optax.projections, f"projection_{name}")
    rng = np.random.default_rng(0)
    data = rng.standard_normal((12, 6)), 5 * rng.standard_normal(12)
    found = jn.minimize(squares, np.ones(6), args=data, projection=project)
    assert found.success
    x = np.asarray(found.params)
    step = jax.jit(project)(x - 0.01 * data[0].T @ (data[0] @ x - data[1]))
    np.testing.assert_allclose(step, x, atol=1e-12)
    np.testing.assert_array_equal(step == 0, x == 0)


def test_a_maximum_on_a_sphere_is_left():
    sphere = optax.projections.projection_l2_sphere
    found = jn.minimize(lambda x: x**2 @ np.arange(1, 4), [0, 0, 1], projection=sphere)
    assert found.success
    assert found.value == pytest.approx(1)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((1, 0), "no room"),
        ((np.nan, 1), "no room"),
        ([(0, 1), (0, 1)], r"\(lower, upper\)"),
        ((0, 1, 2), r"\(lower, upper\)"),
        ((np.zeros(3), 1), "shape"),
        (({"w": 0}, 1), "a tree like the parameters"),
    ],
)
def test_bad_bounds(bounds, message):
    with pytest.raises(ValueError, match=message):
        jn.minimize(jnp.sum, [0, 0], bounds=bounds)
