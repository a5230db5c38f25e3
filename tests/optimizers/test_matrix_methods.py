"""SOAP and Muon against their papers and optax, and on the inputs that trouble matrix methods."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxopt_notes as jn
from jaxopt_notes._core.xla_cpu import orthonormalized
from tests.helpers import outputs, random_tree, train

Axes = optax.contrib.MuonDimensionNumbers


def soap_of_the_paper(w, gradients, sides, rate=0.1, b1=0.9, b2=0.8, eps=1e-3, decay=0.2, every=3):
    """Algorithms 3 and 4 of Vyas et al., started and sorted as their implementation is."""

    def products(g):
        return [g @ g.conj().T, g.T @ g.conj()]

    grams = [(1 - b2) * x for x in products(gradients[0])]
    q = [
        np.linalg.eigh(x)[1][:, ::-1] if i in sides else np.eye(len(x)) for i, x in enumerate(grams)
    ]
    w, m, v = (1 - rate * decay) * w, 0, 0
    for t, g in enumerate(gradients[1:], 1):
        m = b1 * m + (1 - b1) * g
        turned_g, turned_m = (q[0].conj().T @ x @ q[1].conj() for x in (g, m))
        v = b2 * v + (1 - b2) * abs(turned_g) ** 2
        direction = turned_m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
        w = w - rate * (q[0] @ direction @ q[1].T + decay * w)
        grams = [b2 * old + (1 - b2) * new for old, new in zip(grams, products(g), strict=True)]
        for i in sides if t % every == 0 else ():
            order = np.argsort(-np.diag(q[i].conj().T @ grams[i] @ q[i]).real)
            q[i], v = np.linalg.qr(grams[i] @ q[i][:, order])[0], v.take(order, i)
    return w


@pytest.mark.parametrize(
    ("shape", "sides", "unit"), [((4, 3), (0, 1), 0), ((3, 4), (0, 1), 1j), ((6, 3), (1,), 0)]
)
def test_soap_follows_the_paper(shape, sides, unit, float64):
    rng = np.random.default_rng(0)
    w, *gradients = rng.standard_normal((30, *shape)) + unit * rng.standard_normal((30, *shape))
    optimizer = jn.soap(0.1, 0.9, 0.8, 1e-3, 0.2, precondition_frequency=3, max_precond_dim=4)
    ours, _ = train(optimizer, w, np.array(gradients))
    np.testing.assert_allclose(ours, soap_of_the_paper(w, gradients, sides), rtol=0, atol=1e-10)


@pytest.mark.parametrize(("size", "unit"), [(90, 1j), (128, 0), (256, 0)])
def test_bases_found_by_panels_are_those_of_lapack_at_any_rank(size, unit, float64):
    real, imaginary = np.random.default_rng(0).standard_normal((2, size, size))
    matrix = real + unit * imaginary
    np.testing.assert_allclose(orthonormalized(matrix), np.linalg.qr(matrix)[0], atol=1e-10)
    basis = orthonormalized(matrix * (np.arange(size) < 5))
    np.testing.assert_allclose(basis.T.conj() @ basis, np.eye(size), atol=1e-12)


def test_soap_is_adamw_on_leaves_without_a_basis():
    shapes = [(3,), (), (5, 6), (0, 5)]
    params, grads = random_tree(shapes), random_tree(shapes, seed=1, steps=12)
    ours, _ = train(jn.soap(max_precond_dim=4), params, grads)
    theirs, _ = train(optax.adamw(3e-3, 0.95, 0.95, weight_decay=0.01), params, grads)
    chex.assert_trees_all_close(ours, theirs, atol=1e-6)


def test_soap_does_not_depend_on_the_coordinates_of_any_axis(float64):
    rng = np.random.default_rng(0)
    turns = [np.linalg.qr(rng.standard_normal((n, n)))[0] for n in (2, 3, 4)]

    def turned(x):
        return np.einsum("tabc,ia,jb,kc->tijk", x, *turns)

    gradients, optimizer = rng.standard_normal((8, 2, 3, 4)), jn.soap(1.0, weight_decay=0.0)
    steps = jax.vmap(lambda x: outputs(optimizer, x)[0])(np.stack([gradients, turned(gradients)]))
    assert abs(steps[0, 1:]).mean() > 0.1
    np.testing.assert_allclose(turned(steps[0]), steps[1], atol=1e-9)


def test_muon_follows_the_paper(float64):
    """With steps that converge, it is steepest descent in the spectral norm."""
    w, *gradients = np.random.default_rng(0).standard_normal((6, 3, 12))
    optimizer = jn.muon(0.1, (1.5, -0.5, 0.0), 14, beta=0.9, nesterov=False)
    ours, m = train(optimizer, w, np.array(gradients))[0], 0
    for g in gradients:
        m = 0.9 * m + g
        u, _, vt = np.linalg.svd(m, full_matrices=False)
        w = w - 0.1 * np.sqrt(12 / 3) * u @ vt
    np.testing.assert_allclose(ours, w, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ns_coeffs": "dion", "preconditioning": "aol", "consistent_rms": 0.2, "nesterov": False},
        {"preconditioning": "schatten", "adaptive": True, "adam_learning_rate": 0.3, "beta": 0.5},
        {
            "preconditioning": "spectral",
            "weight_decay": 0.5,
            "adam_weight_decay": 0.1,
            "muon_weight_dimension_numbers": {
                "leaf0": None,
                "leaf1": Axes(1, 0),
                "leaf2": Axes(2, 0),
            },
        },
    ],
)
def test_muon_follows_optax(settings, float64):
    is_named = "muon_weight_dimension_numbers" in settings
    shapes = [(4, 3), (2, 7), (2, 3, 4) if is_named else (4,)]
    params, grads = (random_tree(shapes, i, n, "float64") for i, n in enumerate([None, 20]))
    ends = [train(lib.muon(0.01, **settings), params, grads)[0] for lib in (jn, optax.contrib)]
    chex.assert_trees_all_close(*ends, rtol=0, atol=1e-10)


def test_orthogonalizing_in_float32_is_accurate_at_any_scale():
    rng = np.random.default_rng(0)
    u, _, vt = np.linalg.svd(rng.standard_normal((16, 64)), full_matrices=False)
    values = np.geomspace(1, 1e-6, 16)
    g, values = (u * values) @ vt, values / np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    for size in 1e-30, 1.0, 1e30:
        found, _ = jn.orthogonalize(eps=0.0).update(np.float32(size * g), ())
        np.testing.assert_allclose(found, (u * values) @ vt, atol=1e-4)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: jn.muon(0.1, ns_coeffs=(1.0, 2.0)), r"ns_coeffs must have shape \(3,\)"),
        (lambda: jn.muon(0.1, ns_coeffs="best"), "ns_coeffs"),
        (lambda: jn.muon(0.1, preconditioning="nuclear"), "preconditioning"),
        (lambda: jn.muon(0.1, beta=1.0), "beta must lie in"),
        (lambda: jn.soap(precondition_frequency=0), "precondition_frequency"),
        (lambda: jn.packed(jn.soap()), "in_eigenbasis"),
        (lambda: jn.packed(jn.orthogonalize()), "orthogonalize"),
        (lambda: jn.orthogonalize(axes=Axes()).update({"b": jnp.ones(3)}, ()), "leaf 'b' of shape"),
    ],
)
def test_mistakes_name_their_cause(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()


@pytest.fixture(params=[jn.soap(0.1, precondition_frequency=2), jn.muon(0.1)], ids=["soap", "muon"])
def method(request):
    return request.param


def test_half_precision_and_degenerate_gradients(method):
    """Zero, rank one, and squares beyond float16: steps stay bounded, and frozen leaves still."""
    rank_one = np.outer([0, 1e-3, 300], [1, -1, 0])
    grads = {"zero": 0 * rank_one, "half": rank_one, "frozen": rank_one}
    grads = jax.tree.map(lambda g: np.float16([g, 0 * g, g.T, g]), grads)
    params = jax.tree.map(lambda g: 0 * g[0], grads)
    optimizer = jn.chain(jn.partition({"frozen": jn.frozen(), "*": jn.identity()}), method)
    end, state = train(optimizer, params, grads)
    chex.assert_trees_all_equal_dtypes(end, params)
    chex.assert_tree_all_finite(state)
    assert not end["zero"].any()
    assert not end["frozen"].any()
    assert 0.05 < abs(end["half"]).max() < 1


def test_steps_are_differentiable_at_a_zero_gradient(method):
    def moved(gradients):
        return outputs(method, gradients)[0].sum()

    chex.assert_tree_all_finite(jax.jit(jax.grad(moved))(jnp.zeros((3, 2, 2))))


def test_a_sharded_matrix_keeps_its_memories_sharded(method):
    split = NamedSharding(Mesh(jax.devices("cpu"), "x"), PartitionSpec("x"))
    w, *gradients = np.random.default_rng(0).standard_normal((5, 4, 3), "f")
    end, state = train(method, jax.device_put(w, split), np.array(gradients))
    memories = [leaf for leaf in jax.tree.leaves(state) if leaf.shape == w.shape]
    assert memories
    assert all(leaf.sharding.is_equivalent_to(split, 2) for leaf in [end, *memories])
    np.testing.assert_allclose(end, train(method, w, np.array(gradients))[0], atol=1e-4)


def root(matrix, power):
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values**power) @ vectors.T


def test_shampoo_follows_the_paper(float64):
    w, *gradients = np.random.default_rng(0).standard_normal((8, 3, 3))
    optimizer = jn.shampoo(0.1, 0.8, 0.9, 0.0, matrix_eps=0.0, precondition_frequency=2)
    ours, m, v, left, right = train(optimizer, w, np.array(gradients))[0], 0, 0, 0, 0
    for t, g in enumerate(gradients, 1):
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g**2
        left, right = 0.9 * left + 0.1 * g @ g.T, 0.9 * right + 0.1 * g.T @ g
        if t % 2:
            roots = root(left, -0.25), root(right, -0.25)
        direction, adam = roots[0] @ m @ roots[1], m / (1 - 0.8**t) / np.sqrt(v / (1 - 0.9**t))
        w = w - 0.1 * direction * np.linalg.norm(adam) / np.linalg.norm(direction)
    np.testing.assert_allclose(ours, w, rtol=0, atol=1e-9)


def test_normuon_follows_the_paper(float64):
    w, *gradients = np.random.default_rng(0).standard_normal((6, 3, 5))
    ours, m, v = train(jn.normuon(0.1, 0.8, 0.9, 0.0), w, np.array(gradients))[0], 0, 0
    for g in gradients:
        m = 0.8 * m + 0.2 * g
        u, values, vt = np.linalg.svd(m / np.linalg.norm(m), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        polar = (u * values) @ vt
        v = 0.9 * v + 0.1 * (polar**2).mean(0)
        direction = polar / np.sqrt(v)
        w = w - 0.1 * 0.2 * direction / np.sqrt((direction**2).mean())
    np.testing.assert_allclose(ours, w, rtol=0, atol=1e-6)


def test_kl_shampoo_whitens_gradients_whose_covariance_is_a_kronecker_product(float64):
    """Shampoo's fourth roots would leave them correlated."""
    rng = np.random.default_rng(0)
    left, right = (np.diag(0.3 ** np.arange(n)) @ rng.standard_normal((n, n)) for n in (3, 2))
    gradients = left @ rng.standard_normal((10_000, 3, 2)) @ right.T
    steps, _ = outputs(jn.kl_shampoo(1.0, b1=0.0, b2=0.998), gradients)
    np.testing.assert_allclose(np.cov(steps[6000:].reshape(-1, 6).T), np.eye(6), atol=0.1)


MATRIX_METHODS = {
    "muon": lambda axes: jn.muon(0.1, muon_weight_dimension_numbers=axes),
    "normuon": lambda axes: jn.normuon(0.1, axes=axes),
    "shampoo": lambda axes: jn.shampoo(0.1, axes=axes),
    "kl_shampoo": lambda axes: jn.kl_shampoo(0.1, axes=axes),
    "soap": lambda axes: jn.soap(0.1, axes=axes),
}


@pytest.mark.parametrize("name", MATRIX_METHODS)
def test_named_axes_give_each_layout_the_steps_of_its_matrices(name, float64):
    layouts = {
        "conv": lambda g: g.reshape(3, 2, 2, 4),
        "torch": lambda g: g.mT.reshape(3, 4, 2, 2),
        "blocks": lambda g: jnp.stack([g, g], 1),
    }
    gradients = np.random.default_rng(0).standard_normal((3, 4, 4))
    optimizer = MATRIX_METHODS[name]({"conv": "iio", "torch": "oii", "blocks": "sio"})
    found, _ = outputs(optimizer, {k: f(gradients) for k, f in layouts.items()})
    expected, _ = outputs(MATRIX_METHODS[name](None), gradients)
    chex.assert_trees_all_close(found, {k: f(expected) for k, f in layouts.items()}, atol=1e-9)


def test_muon_gives_a_layer_of_equinox_the_step_that_it_has_in_flax():
    layer = eqx.nn.Linear(4, 36, key=jax.random.key(0))
    kernel, muon = layer.weight.T, jn.muon(0.1)
    steps = [muon.update(x, muon.init(x), x)[0] for x in (layer, kernel)]
    np.testing.assert_allclose(steps[0].weight.T, steps[1], atol=1e-5)


def test_ambiguous_axes_are_refused_until_they_are_named():
    blocks = {"w": jnp.ones((2, 3, 4)), "b": jnp.ones((2, 4))}
    with pytest.raises(ValueError, match=r"'w' of shape \(2, 3, 4\) are ambiguous"):
        jn.muon(0.1).init(blocks)
    with pytest.raises(ValueError, match=r"'b' of shape \(2, 4\) are ambiguous"):
        jn.normuon(0.1, axes={"w": "sio"}).init(blocks)
    optimizer = jn.normuon(0.1, axes={"*": "sio"})
    steps, _ = optimizer.update(blocks, optimizer.init(blocks))
    np.testing.assert_allclose(steps["b"], -0.1, rtol=1e-5)  # Adam's
