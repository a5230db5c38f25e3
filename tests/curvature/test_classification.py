import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree

import jaxopt_notes as jn
from jaxopt_notes import Kind
from tests.curvature.network import DATA, exact_hessian, flat, loss, start
from tests.curvature.spectra import awkward_matrix, check_verdict, quadratic

both_paths = pytest.mark.parametrize("method", ["dense", "lanczos"])


def product(w):
    return (1 - w[0] * w[1]) ** 2


def himmelblau(p):
    return (p[0] ** 2 + p[1] - 11) ** 2 + (p[0] + p[1] ** 2 - 7) ** 2


def ill_conditioned(p):
    return 1e4 * p[0] ** 2 + p[1] ** 2


def cubic(p):
    return p[0] ** 3 + p[1] ** 2


HIMMELBLAU = {
    Kind.MINIMUM: [(3, 2), (-2.805118, 3.131312), (-3.779310, -3.283186), (3.584428, -1.848126)],
    Kind.SADDLE: [
        (3.385154, 0.073852),
        (0.086678, 2.884255),
        (-3.073026, -0.081353),
        (-0.127961, -1.953715),
    ],
    Kind.MAXIMUM: [(-0.270845, -0.923039)],
}
KNOWN = [
    (product, (0, 0), Kind.SADDLE),
    (product, (1, 1), Kind.DEGENERATE),
    (product, (2, 0.50001), Kind.DEGENERATE),
    (product, (2, 0.49999), Kind.DEGENERATE),
    (product, (0.5, 0.1), Kind.NOT_STATIONARY),
    (lambda p: p[0] ** 3 - 3 * p[0] * p[1] ** 2, (0, 0), Kind.DEGENERATE),
    (cubic, (0, 0), Kind.DEGENERATE),
    (lambda p: cubic(jnp.array(p) - 1), (1 + 2e-7, 1), Kind.DEGENERATE),
    (lambda p: cubic(jnp.array(p) - 1), (1 - 2e-7, 1), Kind.DEGENERATE),
    # In other units these are the points (±1, 0) and (1, 1) of the same functions.
    (cubic, (1e-4, 0), Kind.NOT_STATIONARY),
    (cubic, (-3e-6, 0), Kind.NOT_STATIONARY),
    (ill_conditioned, (1e-5, 1e-5), Kind.NOT_STATIONARY),
    (ill_conditioned, (0, 1), Kind.NOT_STATIONARY),
    (lambda p: 1 + ill_conditioned(p), (1e-6, 1e-5), Kind.MINIMUM),
    (lambda p: ill_conditioned(jnp.array(p) - 1), (1 + 1e-5, 1 + 1e-5), Kind.MINIMUM),
    (jnp.sum, (0, 0), Kind.NOT_STATIONARY),
    (lambda x: (jnp.arange(1, 6) / 7 @ x) ** 2 / 2, (0,) * 5, Kind.DEGENERATE),
    *[(himmelblau, point, kind) for kind, points in HIMMELBLAU.items() for point in points],
]


@both_paths
@pytest.mark.parametrize(("f", "point", "kind"), KNOWN)
def test_known_points(f, point, kind, method):
    assert jn.classify(f, point, method=method).kind is kind


def test_the_report_of_a_saddle():
    point = jn.classify(product, [0, 0])
    assert (point.smallest, point.largest) == pytest.approx((-2, 2))
    assert (point.index, point.positive_share, point.gradient_norm) == (1, 0.5, 0)
    np.testing.assert_allclose(abs(point.direction.sum()), 2**0.5, rtol=1e-6)


def test_the_scale_of_the_loss_changes_nothing_under_jit_and_vmap():
    def kinds(scale, x):
        return jn.classify(lambda p: scale * himmelblau(p), x).kind

    points = jnp.array([(3, 2), (3.385154, 0.073852), (3, 2.1)])
    found = jax.jit(jax.vmap(jax.vmap(kinds, (None, 0)), (0, None)))(
        jnp.array([1e-25, 1e25]), points
    )
    np.testing.assert_array_equal(found, [[Kind.MINIMUM, Kind.SADDLE, Kind.NOT_STATIONARY]] * 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_wrong_verdict_on_awkward_spectra(dtype):
    with jax.enable_x64(dtype == np.float64):
        outcomes = [check_verdict(awkward_matrix(seed, 100, dtype), seed) for seed in range(300)]
    clear = [decided for decided, gap in outcomes if gap > 1e-3]
    assert len(clear) > 100
    assert np.mean(clear) >= 0.95


@pytest.mark.parametrize("max_products", [3, 15, 3000])
def test_faint_negative_curvature_is_never_called_a_minimum(max_products):
    matrix = np.diag([-1e-4, *np.linspace(0.01, 1, 1999)])[None]
    point = jn.classify(quadratic, np.zeros(2000), matrix, max_products=max_products)
    assert point.kind is (Kind.SADDLE if max_products == 3000 else Kind.UNDETERMINED)
    assert point.status is (jn.Status.SUCCESS if max_products == 3000 else jn.Status.OUT_OF_STEPS)


def test_a_saddle_has_both_ends_and_a_minimum_states_its_confidence():
    x = np.zeros(2000)
    saddle = jn.classify(quadratic, x, np.diag(np.linspace(-1, 2, 2000))[None])
    assert (saddle.smallest, saddle.largest) == pytest.approx((-1, 2), rel=0.03)
    assert saddle.products < 60
    minimum = jn.classify(quadratic, x, np.diag(np.linspace(1, 2, 2000))[None])
    assert minimum.kind is Kind.MINIMUM
    assert minimum.confidence > 0.99999
    assert "confidence" in repr(minimum)


@both_paths
def test_trained_networks(method, float64):
    def penalized(params, batch):
        return loss(params, batch) + jn.regularizers.ridge(0.02)(params)

    x, unravel = ravel_pytree(start())
    both = jax.jit(jax.value_and_grad(lambda x: penalized(unravel(x), DATA)))
    for x0, kind in (x, Kind.MINIMUM), (0 * x, Kind.SADDLE):
        params = unravel(scipy.optimize.minimize(both, x0, jac=True, tol=1e-12).x)
        values = np.linalg.eigvalsh(exact_hessian(params, penalized))
        assert (values[0] > 0) == (kind is Kind.MINIMUM)
        assert jn.classify(penalized, params, DATA, method=method).kind is kind


@both_paths
def test_the_way_down_is_given_where_the_gradient_is_not_zero(method):
    params = start()
    point = jn.classify(loss, params, DATA, method=method)
    direction = flat(point.direction)
    assert point.kind is Kind.NOT_STATIONARY
    assert direction @ exact_hessian(params) @ direction == pytest.approx(
        float(point.smallest), abs=1e-5
    )
    assert point.smallest < 0
    assert direction @ flat(jax.grad(loss)(params, DATA)) <= 0
    assert "escape()" in repr(point)


def test_thresholds_can_be_overridden():
    assert jn.classify(product, [0.1, 0], gradient_tolerance=1).kind is Kind.SADDLE
    assert jn.classify(product, [0, 0], curvature_tolerance=3).kind is Kind.DEGENERATE


@both_paths
@pytest.mark.parametrize("f", [lambda x: x @ x + jnp.nan, jnp.linalg.norm])
def test_nan_is_reported(f, method):
    point = jn.classify(f, [0, 0], method=method)
    assert (point.kind, point.status) == (Kind.UNDETERMINED, jn.Status.NON_FINITE)
    assert "NaN" in repr(point)


def test_a_loss_with_a_custom_vjp():
    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (x**2, x), lambda x, g: (2 * x * g,))

    def loss(x):
        return square(x) @ jnp.array([1, -1]) + jnp.sum(x**4) / 2

    assert jn.classify(loss, [0, 0]).kind is jn.Kind.SADDLE
    assert loss(jn.escape(loss, [0, 0])) < -0.4
