"""Escaping, searching for critical points, the Taylor model and convexity."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_notes as jn
from tests.curvature.network import DATA, loss, start
from tests.curvature.test_classification import HIMMELBLAU, himmelblau, product


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_escape_goes_to_the_first_minimum_along_the_way_down(scale):
    moved = jn.escape(lambda w, s: s[0] * product(w), [0, 0], np.array([scale]))
    np.testing.assert_allclose(abs(moved), 1, rtol=0.05)
    assert abs(jn.escape(lambda x: jnp.cos(x) - 1e-3 * x**2, 0)) == pytest.approx(np.pi, rel=0.05)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_escape_never_raises_the_loss(dtype):
    points = jax.random.uniform(jax.random.key(0), (200, 2), minval=-5, maxval=5).astype(dtype)
    moved = jax.vmap(lambda x: jn.escape(himmelblau, x))(points)
    before, after = (jax.jit(jax.vmap(himmelblau))(x) for x in (points, moved))
    assert moved.dtype == dtype
    assert (after <= before).all()
    assert (after < before).mean() > 0.3


def test_escape_leaves_a_minimum_alone_keeps_in_reach_and_refuses_nan():
    np.testing.assert_array_equal(jn.escape(himmelblau, [3, 2]), [3, 2])
    assert 1 < abs(jn.escape(lambda x: -(x**2), 0.0)) < 40
    assert 0.5 < abs(jn.escape(lambda x: jnp.sqrt(1 - x**2), 0.0)) <= 1
    with pytest.raises(ValueError, match="NaN"):
        jn.escape(jnp.log, -1.0)


def test_escape_wakes_every_hidden_unit_of_a_network_at_zero():
    zeros = {**jax.tree.map(np.zeros_like, start()), "name": "tiny"}
    moved = jn.escape(loss, zeros, DATA, batch_size=20)
    assert loss(moved, DATA) < loss(zeros, DATA) - 0.01
    assert (abs(moved["w1"]).max(0) > 1e-4).all()
    assert moved["name"] == "tiny"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("index", "kind"), [(0, jn.Kind.MINIMUM), (1, jn.Kind.SADDLE), (2, jn.Kind.MAXIMUM)]
)
def test_all_critical_points_of_himmelblau_are_found_by_index(index, kind, dtype):
    others = [point for points in HIMMELBLAU.values() for point in points]
    starts = np.concatenate([np.random.default_rng(0).uniform(-5, 5, (60, 2)), others]).astype(
        dtype
    )
    with jax.enable_x64(dtype == np.float64):
        found = jax.device_get(
            jax.vmap(lambda x: jn.find_critical_point(himmelblau, x, index))(starts)
        )
    assert found.success.all()
    assert (found.point.kind == kind).all()
    distances = np.linalg.norm(found.params[:, None] - np.array(HIMMELBLAU[kind]), axis=-1)
    assert distances.min(1).max() < 1e-5
    assert distances.min(0).max() < 1e-5


def test_a_saddle_of_higher_index_in_a_pytree():
    def f(p):
        return 1e-9 * (jnp.cos(p["a"]) * jnp.arange(1, 6)).sum() + 1e-9 * p["b"] ** 2

    found = jn.find_critical_point(f, {"a": np.linspace(0.5, 2.5, 5), "b": 1}, index=3)
    assert found.success
    np.testing.assert_allclose(np.sort(np.cos(found.params["a"])), [-1, -1, 1, 1, 1], atol=1e-6)


def test_a_search_that_fails_says_so():
    found = jn.find_critical_point(lambda x: x @ x, [1, 2], index=1, max_steps=150)
    assert found.status is jn.Status.OUT_OF_STEPS
    assert "NO critical point" in repr(found)
    assert jn.find_critical_point(jnp.log, -1.0).status is jn.Status.NON_FINITE
    with pytest.raises(ValueError, match="index 3 exceeds"):
        jn.find_critical_point(himmelblau, [0, 0], index=3)


def test_the_taylor_model_errs_at_third_order(float64):
    center, way = start(), start(seed=1)
    model = jn.taylor(loss, center, DATA)
    points = [jax.tree.map(lambda c, d, t=t: c + t * d, center, way) for t in (2e-3, 1e-3)]
    errors = [model(point) - loss(point, DATA) for point in points]
    assert errors[0] / errors[1] == pytest.approx(8, rel=0.05)
    chex.assert_trees_all_close(jax.grad(model)(center), jax.grad(loss)(center, DATA))


@pytest.mark.parametrize("size", [2, 200])
def test_convexity_constants(size):
    scales = np.linspace(0.5, 3, size)
    found = jn.check_convexity(
        lambda x: scales @ x**2 / 2 + 1e4, -np.ones(size), np.ones(size), samples=20
    )
    assert not found.refuted
    assert (found.strong_convexity, found.smoothness) == pytest.approx((0.5, 3), rel=1e-2)
    assert "prove nothing" in repr(found)


@pytest.mark.parametrize(
    "f", [jax.nn.logsumexp, lambda x: abs(x).sum(), lambda x: x.sum() / 3, jnp.linalg.norm]
)
def test_flat_and_kinked_convex_functions_are_not_refuted(f):
    assert not jn.check_convexity(f, [-3, -3, -3], [3, 3, 3]).refuted


def test_a_witness_of_non_convexity():
    found = jn.check_convexity(himmelblau, [-5, -5], [5, 5])
    assert found.refuted
    assert np.linalg.eigvalsh(jax.hessian(himmelblau)(found.witness))[0] < 0
    assert jn.check_convexity(lambda x: -abs(x), -1, 1).refuted
    assert jn.check_convexity(lambda x: -jnp.log(x), -1, 1).skipped > 0
    with pytest.raises(ValueError, match="upper − lower"):
        jn.check_convexity(jnp.cos, 1, 0)
