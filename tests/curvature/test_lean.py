"""Analyses that store no basis give dense algebra's answers, in the memory of a few vectors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxopt_notes as jn
from jaxopt_notes.curvature import memory, products
from tests.curvature.network import DATA, exact_hessian, flat, loss, start
from tests.curvature.spectra import awkward_matrix, check_pairs, check_verdict, quadratic
from tests.training.line import stream
from tests.training.sharded import START, split_over

both_ways = pytest.mark.parametrize("method", ["lanczos", "lean"])


def diagonal_form(x, values):
    return (values * x * x).sum() / 2


def with_spectrum(values):
    return jn.hessian(diagonal_form, np.zeros(len(values)), args=np.float32(values))


@pytest.mark.parametrize(("which", "first"), [("largest", 0), ("smallest", 12), ("magnitude", 24)])
def test_converged_is_never_false_on_awkward_spectra(which, first):
    """``benchmarks/spectra.py`` runs all 300."""
    seeds = range(first, first + 12)
    flags = [
        check_pairs(
            awkward_matrix(s, 100, np.float32), s, 3, which, method="lean", max_products=600
        )
        for s in seeds
    ]
    assert np.mean(flags) > 0.6


def test_no_wrong_verdict_on_awkward_spectra():
    cramped = {"max_bytes": 4000, "max_products": 600}
    outcomes = [check_verdict(awkward_matrix(s, 100, np.float32), s, **cramped) for s in range(24)]
    assert np.mean([decided for decided, gap in outcomes if gap > 1e-2]) > 0.9


@pytest.mark.parametrize("values", [[2, 2, 2], [0, 0, 0], [7, 0, 0], [5, 5, 5, 1, 0.5]])
def test_repeated_eigenvalues_are_all_found(values):
    pairs = with_spectrum(values + values[-1:] * 500).eigenpairs(4, method="lean")
    assert pairs.converged
    np.testing.assert_allclose(
        pairs.values, (values * 2)[:3] + (values + values[-1:])[3:4], atol=1e-5
    )


def test_a_small_budget_or_a_nan_is_reported():
    hurried = with_spectrum(np.linspace(0, 1, 1000)).eigenpairs(2, max_products=30, method="lean")
    assert (hurried.converged, hurried.products <= 30) == (False, True)
    H = jn.hessian(lambda x: x @ x + jnp.nan, np.ones(300))
    assert "NaN" in repr(H.eigenpairs(method="lean"))
    assert (
        jn.classify(lambda x: x @ x + jnp.nan, np.ones(300), method="lean").status
        is jn.Status.NON_FINITE
    )


@pytest.fixture
def held(monkeypatch):
    """The most bytes that were alive around a product, in vectors of 200,000 numbers."""
    seen, usual = [], products._product

    def counting(*args):
        image = usual(*args)
        seen.append(sum(x.nbytes for x in jax.live_arrays()) / 800_000)
        return image

    monkeypatch.setattr(products, "_product", counting)
    monkeypatch.setattr(memory, "device_memory", lambda: 30 * 800_000)
    before = sum(x.nbytes for x in jax.live_arrays()) / 800_000
    return lambda: max(seen) - before


SPIKED = np.r_[9, 8, 7, 6, 5, -4, np.linspace(-1, 1, 200_000 - 6)].astype("f")


@pytest.mark.parametrize(
    ("call", "vectors"),
    [
        (lambda: with_spectrum(SPIKED).eigenpairs(1), 4),
        (lambda: with_spectrum(SPIKED).eigenpairs(5), 9),
        (lambda: with_spectrum(SPIKED).density(8, 2), 3),
        (lambda: with_spectrum(SPIKED).solve(SPIKED, 5), 8),
        (lambda: jn.classify(diagonal_form, np.ones(200_000), args=SPIKED), 4),
        (lambda: jn.escape(diagonal_form, np.zeros(200_000), args=SPIKED), 4),
    ],
)
def test_a_model_too_large_for_a_basis_takes_a_few_vectors(held, call, vectors):
    call()
    assert held() <= vectors + 2.1  # the parameters, and the argument


@both_ways
def test_classify_gives_both_ends_to_a_few_percent(method):
    """The start barely sees the two that stand apart from a bulk of both signs."""
    values = np.r_[100, -75, np.linspace(-1e-3, 7, 50_000)].astype("f")
    for x in np.zeros(len(values)), np.ones(len(values)):
        point = jn.classify(diagonal_form, x, args=values, method=method)
        assert point.kind is (jn.Kind.NOT_STATIONARY if x.any() else jn.Kind.SADDLE)
        assert (point.smallest, point.largest) == pytest.approx((-75, 100), rel=0.03)
        assert point.accurate.all()
        assert 2 * diagonal_form(point.direction, values) == pytest.approx(-75, rel=0.03)
        assert point.direction @ (values * x) <= 0


def test_a_point_that_needs_the_certificate_gets_it_or_is_refused():
    values = np.linspace(1, 2, 2000, dtype="f")

    def kind(**options):
        return jn.classify(
            lambda x: diagonal_form(x - 1, values), np.full(2000, 1 + 1e-6), **options
        ).kind

    assert kind(method="lean") is kind(max_bytes=50_000, gradient_tolerance=1) is jn.Kind.MINIMUM
    with pytest.raises(ValueError, match="give gradient_tolerance"):
        kind(max_bytes=50_000)


def test_on_four_devices_each_holds_a_quarter_of_each_vector(monkeypatch):
    mesh = jax.make_mesh((1, 4), ("data", "model"), (AxisType.Auto,) * 2)
    shards, usual = set(), products._product

    def spy(objective, by, vector):
        image = usual(objective, by, vector)
        shards.update(x["w1"].addressable_shards[0].data.shape for x in (vector, image))
        return image

    monkeypatch.setattr(products, "_product", spy)
    pairs = jn.hessian(loss, split_over(mesh, "model"), DATA, mesh=mesh).eigenpairs(2)
    assert shards == {(6, 4)}
    assert pairs.vectors["w1"].addressable_shards[0].data.shape == (2, 6, 4)
    np.testing.assert_allclose(pairs.values, np.linalg.eigvalsh(exact_hessian(START))[:-3:-1], 1e-4)


def test_a_stream_and_complex_parameters():
    pairs = jn.hessian(loss, start(), stream(DATA, 20)).eigenpairs(2, method="lean")
    exact, vector = exact_hessian(start()), flat(pairs.vector(1))
    np.testing.assert_allclose(exact @ vector, pairs.values[1] * vector, atol=1e-3)
    H = jn.hessian(lambda z: (z * z).real.sum() + (z.imag**2).sum() / 2, np.zeros(3, complex))
    pairs = H.eigenpairs(1, "smallest", method="lean")
    assert (pairs.values[0], abs(pairs.vectors.real).max()) == pytest.approx((-1, 0), abs=1e-5)


@both_ways
def test_half_precision_inside_the_loss_converges_as_far_as_it_can(method):
    def mixed(params, batch):
        return loss(
            *jax.tree.map(
                lambda x: x.astype(jnp.bfloat16) if x.dtype.kind == "f" else x, (params, batch)
            )
        )

    pairs = jn.hessian(mixed, start(30), DATA).eigenpairs(3, method=method)
    assert pairs.converged
    assert "half precision" in repr(pairs)
    np.testing.assert_allclose(
        pairs.values, np.linalg.eigvalsh(exact_hessian(start(30)))[:-4:-1], 0.02
    )


@pytest.mark.parametrize("method", ["dense", "lanczos", "lean"])
@pytest.mark.parametrize("damping", [0.03, 3])
def test_solve_inverts_definite_and_indefinite_matrices(method, damping):
    H, exact = jn.hessian(loss, start(), DATA), exact_hessian(start())
    found = H.solve(start(seed=1), damping, method=method)
    expected = np.linalg.solve(exact + damping * np.eye(len(exact)), flat(start(seed=1)))
    assert found.success
    assert np.linalg.norm(flat(found.params) - expected) < 2e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("method", ["dense", "lanczos"])
def test_solve_says_when_it_cannot(method):
    H, b = with_spectrum(np.linspace(0, 1, 200)), np.ones(200)
    assert not H.solve(b, method=method).success
    assert H.solve(b * np.nan, 1, method=method).status is jn.Status.NON_FINITE
    assert not H.solve(0 * b, method=method).params.any()
    assert H.solve(b, 0.01, max_products=3).status is jn.Status.OUT_OF_STEPS


@pytest.mark.parametrize("method", ["dense", "lanczos", "lean"])
@pytest.mark.parametrize("damping", [1, 1e-4])
def test_logdet_is_within_its_error(method, damping):
    def outputs(params, batch):
        return jnp.tanh(batch[0] @ params["w1"] + params["b1"]) @ params["w2"]

    H = jn.gauss_newton(outputs, start(), DATA)
    expected = np.linalg.slogdet(np.float64(H.dense()) + damping * np.eye(H.shape[0]))[1]
    found = H.logdet(damping, 32, method=method)
    assert abs(found.value - expected) <= 3 * found.standard_error + 1e-3 * abs(expected)
    assert found.standard_error < 0.3 * abs(expected)
    with pytest.raises(ValueError, match="no log-determinant"):
        jn.hessian(loss, start(), DATA).logdet(1e-3, 8, 2, method=method)


@pytest.mark.parametrize("method", ["dense", "lanczos", "lean"])
def test_the_trace_by_leaf_and_the_diagonal(method):
    H, diagonal = jn.hessian(loss, start(), DATA), np.diag(exact_hessian(start()))
    parts = H.trace(by_leaf=True, method=method)
    expected = [x.sum() for x in np.split(diagonal, [14, 17, 17 + 84])]
    assert (abs(flat(parts.value) - expected) <= 4 * flat(parts.standard_error) + 1e-5).all()
    assert flat(parts.value).sum() == pytest.approx(float(H.trace(method=method)), abs=1e-4)
    found = H.diagonal(method=method)
    assert (abs(flat(found.value) - diagonal) <= 5 * flat(found.standard_error) + 1e-6).all()


@pytest.mark.parametrize(("power", "gain"), [(2, 10), (0.1, 0.8)])
def test_the_trace_beats_hutchinsons_where_few_eigenvalues_dominate(power, gain):
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((400, 400)))[0]
    matrix = (rotation * np.arange(1.0, 401) ** -power) @ rotation.T
    H = jn.hessian(quadratic, np.zeros(400), matrix[None])
    found = [H.trace(seed=seed) for seed in range(40)]
    error = np.sqrt(np.mean([(x.value - matrix.trace()) ** 2 for x in found]))
    hutchinson = np.sqrt(2 * ((matrix - np.diag(np.diag(matrix))) ** 2).sum() / 128)
    assert error < hutchinson / gain
    assert np.mean([x.standard_error for x in found]) == pytest.approx(error, rel=0.35)
