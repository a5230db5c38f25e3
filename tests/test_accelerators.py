"""The entry points lower for GPUs and TPUs, with no float64, host call or low-precision product."""

import jax
import jax.numpy as jnp
import pytest

import jaxopt_notes as jn
from tests.calls import CALLS, DATA, SMALL, model


def lowered_products(fn, *args):
    text = jax.export.export(jax.jit(fn), platforms=["cuda", "tpu"])(*args).mlir_module()
    assert "f64>" not in text
    assert "callback" not in text
    return [line for line in text.splitlines() if "stablehlo.dot_general" in line]


@pytest.mark.parametrize("name", CALLS)
def test_solvers_and_analyses_lower_with_full_precision(name):
    size = 8 if name in SMALL else 2000  # so that dense and matrix-free paths are both met
    products = lowered_products(lambda x: jax.tree.leaves(CALLS[name](x)), jnp.ones(size))
    assert products
    assert [line for line in products if "HIGHEST" not in line] == []


def test_training_lowers_in_the_users_precision():
    def loss(x, batch):
        return jn.losses.mse(model(x, batch), batch[1])

    def train(x):
        return jn.fit(loss, x, jn.adamw(0.1), DATA, 3, 3, validation=DATA, patience=1).params

    assert any("HIGHEST" not in line for line in lowered_products(train, jnp.ones(8)))
