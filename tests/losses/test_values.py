"""Values and gradients against torch, optax, scikit-learn and the formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics

import jaxopt_notes as jn
from tests.fixtures.record_torch_losses import CASES, FILE
from tests.losses.catalogue import INPUTS

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case[0] for case in CASES])
def test_agrees_with_recorded_torch(index):
    name, options, _ = CASES[index]
    with np.load(FILE) as recorded:
        inputs = [recorded[f"{index}/input{i}"] for i in range(len(INPUTS[name]))]
        value, gradient = jax.value_and_grad(getattr(jn.losses, name))(*inputs, **options)
        # torch adds 1e-12 to the squared norms in its cosine.
        np.testing.assert_allclose(value, recorded[f"{index}/value"], rtol=1e-9)
        np.testing.assert_allclose(gradient, recorded[f"{index}/gradient"], rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "options", "reference"),
    [
        ("hinge", {}, optax.losses.hinge_loss),
        ("multiclass_hinge", {}, optax.losses.multiclass_hinge_loss),
        ("huber", {}, optax.losses.huber_loss),
        ("sigmoid_cross_entropy", {}, optax.losses.sigmoid_binary_cross_entropy),
        ("mbe", {}, lambda x, y: x - y),
        ("exponential", {}, lambda x, y: jnp.exp(-x * y)),
        ("pseudo_huber", {"delta": 2}, lambda x, y: 4 * (jnp.sqrt(1 + ((x - y) / 2) ** 2) - 1)),
    ],
)
def test_agrees_with_optax_or_the_formula(name, options, reference):
    ours = jax.value_and_grad(getattr(jn.losses, name))(*INPUTS[name], **options)
    theirs = jax.value_and_grad(lambda *x: reference(*x).mean())(*map(jnp.array, INPUTS[name]))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("mse", metrics.mean_squared_error),
        ("hinge", metrics.hinge_loss),
        ("multiclass_hinge", metrics.hinge_loss),
        ("zero_one", lambda y, x, **weights: metrics.zero_one_loss(y, np.sign(x), **weights)),
    ],
)
def test_weighted_means_agree_with_scikit_learn(name, reference):
    (x, y), weights = INPUTS[name], np.arange(6.0)
    assert getattr(jn.losses, name)(x, y, weights) == pytest.approx(
        reference(y, x, sample_weight=weights), rel=1e-12
    )


def test_kl_of_logarithms_is_the_same_divergence():
    p, q = INPUTS["kl"]
    assert jn.losses.kl(np.log(p), np.log(q), log=True) == pytest.approx(jn.losses.kl(p, q))
