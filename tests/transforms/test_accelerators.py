"""Steps lower for GPUs and TPUs, with no float64, host call or low-precision product."""

import jax
import jax.numpy as jnp
import pytest

import jaxopt_notes as jn

METHODS = {
    "packed": jn.packed(jn.adam(0.1)),
    "compressed": jn.compressed(jn.amsgrad(0.1)),
    "soap": jn.soap(),
    "muon": jn.muon(0.1, adaptive=True),
    "sophia": jn.sophia(0.1),
    "schedule_free": jn.schedule_free_adamw(warmup_steps=5),
    "svrg": jn.svrg(0.1),
}


def loss(params):
    return jnp.sum((params["w"] + params["b"] + params["c"]) ** 4)


@pytest.mark.parametrize("name", METHODS)
def test_a_step_lowers(name):
    def step(params, state):
        grads = jax.grad(loss)(params)
        return METHODS[name].update(grads, state, params, value_fn=loss, full_value_fn=loss)

    params = {"w": jnp.ones((2, 5)), "b": jnp.ones(5), "c": jnp.ones(5)}
    state = jax.eval_shape(METHODS[name].init, params)
    for platform in "cuda", "tpu":
        text = jax.export.export(jax.jit(step), platforms=[platform])(params, state).mlir_module()
        assert "xf64>" not in text
        assert "callback" not in text
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert bool(products) == (name in ("soap", "muon"))
        assert all("HIGHEST" in line for line in products)
