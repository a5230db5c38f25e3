"""Every operator against its dense matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.sparse.linalg import eigsh

import jaxopt_notes as jn
from tests.curvature.network import DATA, exact_hessian, flat, logits, loss, start
from tests.helpers import compilations

PARAMS = start()


@pytest.fixture(scope="module")
def exact():
    return exact_hessian(PARAMS)


@pytest.mark.parametrize("batch_size", [None, 1, 10, 52])
def test_dense_and_products_for_any_batch_size(batch_size, exact, float64):
    H, vector = jn.hessian(loss, PARAMS, DATA, batch_size), start(seed=1)
    np.testing.assert_allclose(H.dense(), exact, atol=1e-13)
    np.testing.assert_allclose(flat(H @ vector), exact @ flat(vector), atol=1e-13)


def test_memory_follows_the_batch_and_not_the_data():
    def temporary_bytes(rows):
        H = jn.hessian(loss, PARAMS, (np.zeros((rows, 6)), np.zeros(rows, int)), batch_size=50)
        product = jax.jit(lambda H: H @ PARAMS).lower(H).compile()
        return product.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(50_000) <= 1.1 * temporary_bytes(500)


@pytest.mark.parametrize("batch_size", [None, 20])
def test_gauss_newton(batch_size, float64):
    x, unravel = ravel_pytree(PARAMS)
    jacobian = jax.jacobian(lambda x: logits(unravel(x), DATA))(x)
    p = jax.nn.softmax(logits(PARAMS, DATA))
    middle = jax.vmap(lambda p: jnp.diag(p) - jnp.outer(p, p))(p)

    def of_outputs(outputs, batch):
        return jn.losses.cross_entropy(outputs, batch[1])

    G = jn.gauss_newton(logits, PARAMS, DATA, batch_size, loss=of_outputs)
    expected = jnp.einsum("nai,nab,nbj->ij", jacobian, middle, jacobian) / 53
    np.testing.assert_allclose(G.dense(), expected, atol=1e-13)
    squares = jn.gauss_newton(logits, PARAMS, DATA, batch_size).dense()
    np.testing.assert_allclose(
        squares, jnp.einsum("nai,naj->ij", jacobian, jacobian) / 53, atol=1e-13
    )


def test_chosen_leaves(exact, float64):
    H = jn.hessian(loss, {**PARAMS, "step": jnp.int32(3)}, DATA, only="b*")
    np.testing.assert_allclose(H.dense(), exact[:17, :17], atol=1e-13)
    product = H @ {**PARAMS, "step": 3}
    assert product["w1"] is product["step"] is None
    np.testing.assert_allclose(flat(product), exact[:17, :17] @ flat(PARAMS)[:17], atol=1e-13)


def test_scipy_can_use_the_operator(exact, float64):
    operator = jn.hessian(loss, PARAMS, DATA).as_linear_operator()
    np.testing.assert_allclose(eigsh(operator, 2, which="LA")[0], np.linalg.eigvalsh(exact)[-2:])


def test_complex_and_half_precision_parameters():
    H = jn.hessian(lambda z: (z * z).real + 3 * z.imag * z.real, 1 + 2j)
    np.testing.assert_allclose(H.dense(), [[2, 3], [3, -2]])
    assert H @ (1 + 1j) == 5 + 1j
    half = jn.hessian(lambda x: (x**4).sum(), jnp.array([300, 0.001], jnp.float16)).dense()
    np.testing.assert_allclose(np.diag(half), [12 * 300**2, 12e-6], rtol=1e-3)


def test_trace_and_diagonal_with_honest_errors(exact):
    H = jn.hessian(loss, PARAMS, DATA)
    traces = jax.vmap(lambda seed: H.trace(20, seed=seed))(jnp.arange(100))
    scores = (traces.value - np.trace(exact)) / traces.standard_error
    assert abs(scores.mean()) < 0.5
    assert 0.7 < scores.std() < 1.5
    diagonal = H.diagonal(100)
    assert (
        0.8 < ((flat(diagonal.value) - np.diag(exact)) / flat(diagonal.standard_error)).std() < 1.2
    )
    assert float(H.trace(200)) == pytest.approx(np.trace(exact), rel=1e-5)
    assert H.trace(200).standard_error == 0


def test_density_has_the_moments_and_the_range_of_the_spectrum(exact):
    values = np.linalg.eigvalsh(exact)
    density = jn.hessian(loss, PARAMS, DATA).density(30, 400)
    for power in 1, 2:
        assert density.weights @ density.nodes**power == pytest.approx(
            np.mean(values**power), rel=0.05
        )
    np.testing.assert_allclose(
        [density.nodes.min(), density.nodes.max()], values[[0, -1]], rtol=1e-4
    )
    grid = np.linspace(-2, 5, 3000)
    assert np.trapezoid(density(grid), grid) == pytest.approx(1, rel=1e-3)
    assert "12000 products" in repr(density)


def test_a_matrix_that_cannot_fit_is_refused_at_once():
    H = jn.hessian(jnp.sum, jnp.zeros(1_000_000))
    with compilations() as compiled, pytest.raises(ValueError, match=r"1,000,000.*eigenpairs"):
        H.dense()
    assert not compiled
    with pytest.raises(ValueError, match="max_bytes"):
        H.eigenpairs(max_bytes=1e6)


def test_a_second_analysis_compiles_nothing():
    jn.hessian(loss, PARAMS, DATA).eigenpairs(1, tolerance=0.1)
    with compilations() as compiled:
        jn.hessian(loss, start(seed=1), DATA).eigenpairs(1, tolerance=0.01, seed=3)
    assert not compiled


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda H: H @ {**PARAMS, "b2": np.ones((3, 1))}, "leaf 'b2'"),
        (lambda H: H.eigenpairs(0), "k must be"),
        (lambda H: H.eigenpairs(which="LA"), "which must be one of"),
        (lambda H: H.density(method="exact"), "method must be"),
    ],
)
def test_bad_input(use, message):
    with pytest.raises(ValueError, match=message):
        use(jn.hessian(loss, PARAMS, DATA))
