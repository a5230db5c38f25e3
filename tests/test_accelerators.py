"""The entry points lower for GPUs and TPUs, with no float64, host call or low-precision product."""

import jax
import jax.numpy as jnp
import pytest

import jaxopt_notes as jn
from jaxopt_notes._core import compilation
from tests.calls import CALLS, DATA, SMALL, model


@pytest.fixture(autouse=True)
def _without_the_cpus_workarounds(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(compilation, "_programs", compilation._Programs())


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


METHODS = {
    "packed": jn.packed(jn.adam(0.1)),
    "compressed": jn.compressed(jn.amsgrad(0.1)),
    "soap": jn.soap(),
    "muon": jn.muon(0.1, adaptive=True),
    "sophia": jn.sophia(0.1),
    "schedule_free": jn.schedule_free_adamw(warmup_steps=5),
    "svrg": jn.svrg(0.1),
}


def quartic(params):
    return jnp.sum((params["w"] + params["b"] + params["c"]) ** 4)


@pytest.mark.parametrize("name", METHODS)
def test_an_optimizer_step_lowers(name):
    def step(params, state):
        grads = jax.grad(quartic)(params)
        return METHODS[name].update(grads, state, params, value_fn=quartic, full_value_fn=quartic)

    params = {"w": jnp.ones((2, 5)), "b": jnp.ones(5), "c": jnp.ones(5)}
    products = lowered_products(lambda p: jax.tree.leaves(step(p, METHODS[name].init(p))), params)
    assert bool(products) == (name in ("soap", "muon"))
    assert all("HIGHEST" in line for line in products)
