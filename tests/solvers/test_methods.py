"""Every method on the inputs that solvers commonly get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from jaxopt_notes import Status

METHODS = {
    "steepest_descent": jn.steepest_descent(jn.backtracking(scaled=False)),
    "newton": jn.newton(),
    "saddle_free_newton": jn.saddle_free_newton(),
    "newton_cg": jn.newton_cg(),
    "bfgs": jn.bfgs(),
    "dfp": jn.dfp(),
    "lbfgs": jn.lbfgs(),
    "fletcher_reeves": jn.nonlinear_cg("fletcher_reeves"),
    "polak_ribiere": jn.nonlinear_cg("polak_ribiere"),
    "hager_zhang": jn.nonlinear_cg(),
}


def distance(p):
    return ((p - 3) ** 2).sum()


def rosenbrock(p):
    return 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2


FUNCTIONS = {
    "distance": distance,
    "rosenbrock": rosenbrock,
    "domain": lambda p: (100 * p - jnp.log(p)).sum(),
    "nan": lambda p: distance(p) + jnp.nan,
    "well": lambda p: p[0] ** 2 - p[1] ** 2 + p[1] ** 4 / 2,
    "product": lambda p: (1 - p[0] * p[1]) ** 2,
    "cos": lambda p: jnp.cos(p[0]) + p[1] ** 2,
    "slope": lambda p: p[0] ** 2 - p[1],
    "quartic": lambda p: (p**4).sum(),
    "kink": lambda p: abs(p - 0.3).sum(),
}


def any_function(p, index, factor, offset):
    """All the functions as one, so that each method is compiled once."""
    return factor * jax.lax.switch(index, list(FUNCTIONS.values()), p) + offset


def solve(method, name, start, factor=1.0, offset=0.0, polish=False, **options):
    """Unless it is asked to polish, only the method moves the point."""
    args = np.int32(list(FUNCTIONS).index(name)), factor, offset
    return jax.device_get(jn.minimize(any_function, start, method, args, polish=polish, **options))


def check(found, minimum, **closeness):
    assert (found.status, found.polish_steps) == (Status.SUCCESS, 0)
    np.testing.assert_allclose(found.params, minimum, **closeness)


def any_factor(method):
    for factor in 1e-30, 1e-8, 1.0, 1e30:
        check(solve(method, "distance", [0, 0], factor), 3, rtol=2e-5)


def any_offset(method):
    for offset in 1e4, 1e9:
        check(solve(method, "distance", [-1.2, 1], offset=offset), 3, rtol=2e-5)


def a_curved_valley(method):
    check(solve(method, "rosenbrock", [-1.2, 1], tolerance=1e-3), 1, rtol=2e-3)


def a_domain(method):
    check(solve(method, "domain", [0.5, 2]), 0.01, rtol=1e-3)


def a_flat_minimum(method):
    check(solve(method, "quartic", [1, -0.7]), 0, atol=0.01)


def a_budget(method):
    found = solve(method, "rosenbrock", [-1.2, 1], max_steps=3)
    assert (found.status, found.steps) == (Status.OUT_OF_STEPS, 3)
    assert found.value == pytest.approx(rosenbrock(found.params), rel=1e-5)
    assert found.value < 10


def no_minimum(method):
    assert solve(method, "slope", [1, 1]).status is Status.UNBOUNDED


def a_kink(method):
    found = solve(method, "kink", [1, 2])
    assert found.value < (1e-5 if found.success else 1.5)


TRIALS = [
    any_factor,
    any_offset,
    a_curved_valley,
    a_domain,
    a_flat_minimum,
    a_budget,
    no_minimum,
    a_kink,
]


@pytest.mark.parametrize("trial", TRIALS)
@pytest.mark.parametrize("name", METHODS)
def test_each_method_by_itself(name, trial):
    trial(METHODS[name])


@pytest.mark.parametrize("trial", TRIALS)
def test_a_method_that_does_not_move_fails_each_trial(trial):
    with pytest.raises(AssertionError):
        trial(jn.sgd(0.0))


def test_a_method_that_does_not_move_has_stalled_and_met_no_plateau():
    def f(x):
        return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2 + 5

    for start in np.random.default_rng(0).uniform(-2, 2, (10, 2)):
        assert jn.minimize(f, start, jn.sgd(0.0), polish=False).status is Status.STALLED


@pytest.mark.parametrize("name", METHODS)
def test_a_start_that_is_nan_or_a_saddle_is_no_success(name):
    found = solve(METHODS[name], "nan", [0, 0])
    assert (found.status, found.steps) == (Status.NON_FINITE, 0)
    found = solve(METHODS[name], "well", [1, 0])
    assert (found.status, found.value) == (Status.STALLED, pytest.approx(0, abs=1e-9))


@pytest.mark.parametrize("method", [METHODS["newton"], METHODS["lbfgs"], jn.sgd(0.1)])
def test_polishing_leaves_saddles_and_is_counted(method):
    for name, start, value in [
        ("well", [1, 0], -0.5),
        ("well", [0, 0], -0.5),
        ("product", [1, -1], 0),
        ("cos", [0, 1], -1),
    ]:
        found = solve(method, name, start, polish=True)
        assert found.status is Status.SUCCESS, name
        assert found.value == pytest.approx(value, abs=2e-7), name
        assert found.polish_steps < found.steps
        assert found.polish_steps > 0 or name == "product"


@pytest.mark.parametrize("name", ["newton", "newton_cg", "bfgs", "lbfgs", "hager_zhang"])
def test_stepping_by_hand_with_optax_arguments(name, float64):
    def f(p):
        return rosenbrock([p["x"], p["y"]])

    @jax.jit
    def step(params, state):
        value, grad = optax.value_and_grad_from_state(f)(params, state=state)
        updates, state = METHODS[name].update(
            grad, state, params, value=value, grad=grad, value_fn=f
        )
        return optax.apply_updates(params, updates), state

    params = {"x": np.float64(-1.2), "y": np.float64(1)}
    state = METHODS[name].init(params)
    for _ in range(100):
        params, state = step(params, state)
    np.testing.assert_allclose([params["x"], params["y"]], 1, atol=1e-8)


def test_lbfgs_gives_the_direction_of_the_two_loop_recursion(float64):
    rng = np.random.default_rng(0)
    ours, theirs = jn.limited_inverse_hessian(3), optax.scale_by_lbfgs(3)
    states = [method.init(np.zeros(6)) for method in (ours, theirs)]
    for step, x in enumerate(rng.standard_normal((9, 6))):
        gradient = jnp.sinh(x) * np.arange(1, 7)
        (a, states[0]), (b, states[1]) = (
            m.update(gradient, s, x) for m, s in zip((ours, theirs), states, strict=True)
        )
        if step:
            np.testing.assert_allclose(a, b, rtol=1e-9)


@pytest.mark.parametrize("dfp", [False, True])
def test_quasi_newton_matrices_satisfy_the_secant_equation(dfp, float64):
    piece, points = jn.inverse_hessian(dfp), np.random.default_rng(0).standard_normal((4, 3))
    state = piece.init(points[0])
    for x in points:
        _, state = piece.update(np.sinh(x), state, x)
    change = np.sinh(points[3]) - np.sinh(points[2])
    np.testing.assert_allclose(state["memory"]["matrix"] @ change, points[3] - points[2])


def test_a_link_after_the_line_search_makes_the_next_step_evaluate_afresh():
    method = jn.chain(jn.newton(), jn.scale(0.5))
    found = jn.minimize(distance, [0, 0], method, max_steps=2, polish=False)
    np.testing.assert_allclose(found.params, 2.25, rtol=1e-6)
    assert found.value == pytest.approx(2 * 0.75**2, rel=1e-5)

    x = jnp.zeros(2)
    updates, state = method.update(
        2 * x - 6, method.init(x), x, value=18.0, grad=2 * x - 6, value_fn=distance
    )
    assert optax.value_and_grad_from_state(distance)(x + updates, state=state)[0] == pytest.approx(
        4.5
    )


@pytest.mark.parametrize("optimizer", [jn.adam(0.05), optax.sgd(0.1), optax.lbfgs()])
def test_any_optimizer_is_a_method(optimizer):
    check(solve(optimizer, "distance", [0, 0]), 3, rtol=2e-5)


def test_a_diverging_optimizer_returns_the_best_point_seen():
    found = jn.minimize(distance, [0, 0], jn.sgd(2.0), polish=False)
    assert found.status is Status.NON_FINITE
    assert (found.value, *found.params) == (18, 0, 0)


@pytest.mark.parametrize(
    "arguments",
    [
        (0.1, 3, True, None),
        (0.05, 3, False, None),
        (None, 3, True, optax.scale_by_zoom_linesearch(9)),
    ],
)
def test_lbfgs_takes_the_arguments_of_optax_and_gives_its_numbers(arguments, float64):
    def f(x):
        return jnp.sum(jnp.cosh(x - 1) * jnp.arange(1, 6))

    def steps(method):
        def step(carry, _):
            x, state = carry
            value, grad = jax.value_and_grad(f)(x)
            updates, state = method.update(grad, state, x, value=value, grad=grad, value_fn=f)
            return (x + updates, state), x

        x = jnp.linspace(-1, 2, 5)
        return jax.lax.scan(step, (x, method.init(x)), length=8)[1]

    np.testing.assert_allclose(steps(jn.lbfgs(*arguments)), steps(optax.lbfgs(*arguments)), 1e-9)
