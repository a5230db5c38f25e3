"""The entry points lower for GPUs and TPUs, with no float64, host call or low-precision product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_notes as jn
from jaxopt_notes._core import compilation
from tests.calls import CALLS, DATA, SMALL, chained, gradient, model, total
from tests.losses.catalogue import INPUTS, loss_named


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


@pytest.mark.parametrize("name", ["minimize", "minimize, equalities", "least_squares", "find_root"])
def test_implicit_derivatives_lower_with_full_precision(name):
    def solution(factor):
        def scaled(f):
            return lambda x: f(x * factor)

        if name in ("least_squares", "find_root"):
            return getattr(jn, name)(scaled(gradient), jnp.ones(8)).params.sum()
        constraint = scaled(total) if "equalities" in name else None
        return jn.minimize(scaled(chained), jnp.ones(8), equalities=constraint).params.sum()

    assert all("HIGHEST" in line for line in lowered_products(jax.grad(solution), 2.0))


@pytest.mark.parametrize(
    "method", [jn.lbfgs(), jn.bfgs(), jn.newton()], ids=["lbfgs", "bfgs", "newton"]
)
def test_methods_stepped_by_hand_lower_with_full_precision(method):
    def step(x, value, grad):
        return method.update(grad, method.init(x), x, value=value, grad=grad, value_fn=chained)[0]

    products = lowered_products(step, jnp.ones(8), 1.0, jnp.ones(8))
    assert products
    assert all("HIGHEST" in line for line in products)


def test_training_lowers_in_the_users_precision():
    def loss(x, batch):
        return jn.losses.mse(model(x, batch), batch[1])

    def train(x):
        return jn.fit(loss, x, jn.adamw(0.1), DATA, 3, 3, validation=DATA, patience=1).params

    assert any("HIGHEST" not in line for line in lowered_products(train, jnp.ones(8)))


@pytest.mark.parametrize(
    "name", ["mse", "cross_entropy", "soft_cross_entropy", "kl", "cosine_embedding"]
)
def test_a_large_loss_does_not_branch_and_gives_the_cpus_numbers(name, monkeypatch):
    inputs = [np.repeat(x, 2**13, 0) for x in INPUTS[name]]
    both = jax.value_and_grad(lambda *x: loss_named(name)(*x))
    jax.clear_caches()
    assert "stablehlo.case" not in jax.jit(both).lower(*inputs).as_text()
    value, gradient = both(*inputs)
    monkeypatch.undo()
    jax.clear_caches()
    on_a_cpu = both(*inputs)
    np.testing.assert_allclose(value, on_a_cpu[0], rtol=1e-5)
    np.testing.assert_allclose(gradient, on_a_cpu[1], rtol=1e-5)


METHODS = {
    "packed": jn.packed(jn.adam(0.1)),
    "compressed": jn.compressed(jn.amsgrad(0.1)),
    "soap": jn.soap(),
    "muon": jn.muon(0.1, adaptive=True),
    "auto": jn.auto(100),
    "shampoo": jn.shampoo(0.1),
    "kl_shampoo": jn.kl_shampoo(0.1),
    "normuon": jn.normuon(0.1),
    "galore": jn.galore(0.1, 1),
    "eight bits": jn.compressed(jn.adam(0.1), bits=8),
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

    params = {"w": jnp.ones((16, 20)), "b": jnp.ones(20), "c": jnp.ones(20)}
    products = lowered_products(lambda p: jax.tree.leaves(step(p, METHODS[name].init(p))), params)
    assert bool(products) == name.endswith(("soap", "muon", "shampoo", "galore", "auto"))
    assert all("HIGHEST" in line for line in products)
