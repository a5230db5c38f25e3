import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_notes as jn
from tests.curvature.network import DATA, exact_hessian, flat, loss, start
from tests.curvature.spectra import awkward_matrix, check_pairs


def diagonal_form(x, rows):
    return (rows[0] * x * x).sum() / 2


def with_spectrum(values):
    return jn.hessian(diagonal_form, np.zeros(len(values)), np.asarray(values)[None])


@pytest.mark.parametrize("which", ["largest", "smallest", "magnitude"])
def test_converged_is_never_false_on_awkward_spectra(which):
    flags = [
        check_pairs(awkward_matrix(seed, 100, np.float32), seed, 3, which) for seed in range(100)
    ]
    assert np.mean(flags) > 0.9


@pytest.mark.parametrize("size", [5, 2000])
@pytest.mark.parametrize(
    ("first", "rest"), [(2, 2), (0, 0), (7, 0)], ids=["2I", "zero", "rank one"]
)
def test_breakdown_gives_only_true_eigenvalues_with_their_multiplicities(first, rest, size):
    H = with_spectrum([first] + [rest] * (size - 1))
    pairs = H.eigenpairs(3, method="lanczos")
    assert pairs.converged
    np.testing.assert_allclose(pairs.values, [first, rest, rest], atol=1e-5)
    np.testing.assert_allclose(pairs.vectors @ pairs.vectors.T, np.eye(3), atol=1e-5)
    nodes = H.density(method="lanczos").nodes
    assert (np.minimum(abs(nodes - first), abs(nodes - rest)) < 1e-4).all()


@pytest.mark.parametrize("method", ["dense", "lanczos"])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_which_end_at_any_scale(method, scale):
    H = with_spectrum(scale * np.array([3, -10, 3, *np.linspace(0.1, 1, 300)]))
    for which, values in {"largest": [3, 3], "smallest": [-10, 0.1], "magnitude": [-10, 3]}.items():
        pairs = H.eigenpairs(2, which, method=method)
        assert pairs.converged
        np.testing.assert_allclose(pairs.values / scale, values, rtol=1e-4)


def test_ties_in_magnitude_and_an_all_negative_spectrum():
    bulk = np.linspace(0.1, 1, 301)
    np.testing.assert_allclose(
        np.sort(with_spectrum([5, -5, *bulk]).eigenpairs(2, "magnitude").values), [-5, 5], rtol=1e-5
    )
    np.testing.assert_allclose(
        with_spectrum([-5, -5, *-bulk]).eigenpairs(2).values, -bulk[:2], rtol=1e-4
    )


@pytest.mark.parametrize("size", [1, 2, 1_000_000])
def test_an_eigenvalue_that_the_start_barely_sees_is_found_at_any_size(size):
    pairs = with_spectrum(np.append(2.05, np.full(size - 1, 2.0))).eigenpairs(1, method="lanczos")
    assert pairs.converged
    assert pairs.values[0] == pytest.approx(2.05, rel=1e-5)
    assert pairs.products < 10


def test_a_small_memory_budget_restarts_and_a_small_product_budget_says_so():
    H = with_spectrum(np.linspace(0, 1, 1000))
    cramped = H.eigenpairs(2, max_bytes=130_000)
    assert cramped.converged
    np.testing.assert_allclose(cramped.values, [1, 998 / 999], rtol=1e-4)
    hurried = H.eigenpairs(2, max_products=10)
    assert (hurried.converged, hurried.products) == (False, 10)
    assert "NOT converged" in repr(hurried)


@pytest.mark.parametrize("which", ["largest", "smallest"])
def test_a_trained_network_under_jit(which):
    params = jn.fit(loss, start(30), jn.adam(0.01), DATA).params
    pairs = jax.jit(lambda p: jn.hessian(loss, p, DATA, 20).eigenpairs(4, which))(params)
    pairs, exact = jax.device_get(pairs), exact_hessian(params)
    values = np.linalg.eigvalsh(exact)
    assert pairs.converged
    np.testing.assert_allclose(
        pairs.values, values[:4] if which == "smallest" else values[:-5:-1], rtol=1e-4
    )
    vector = flat(pairs.vector(-1))
    assert np.linalg.norm(exact @ vector - pairs.values[3] * vector) == pytest.approx(
        pairs.residuals[3], abs=2e-6
    )


@pytest.mark.parametrize("size", [3, 300])
def test_nan_is_reported(size):
    H = jn.hessian(lambda x: x @ x + jnp.nan, np.ones(size))
    assert not H.eigenpairs().converged
    assert "NaN" in repr(H.eigenpairs())
    assert "NaN" in repr(H.density())
    assert np.isnan([H.trace().value, H.trace().standard_error]).all()
