"""What the programs of ``fit`` hold, as an accelerator would get them."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxopt_notes as jn
from jaxopt_notes._core import compilation
from jaxopt_notes._core.jaxprs import primitives
from jaxopt_notes.training import plan
from tests.curvature.network import DATA, loss
from tests.training.line import stream
from tests.training.sharded import START, split_over

ROWS = DATA[0][:48].astype("float32"), DATA[1][:48].astype("float32")


@pytest.fixture(params=["small", "large"])
def programs(request, monkeypatch):
    """Collects the traces of the programs that take steps."""
    found, usual = {}, compilation._program

    def spy(fn, owner, fixed, passed, *options):
        program = usual(fn, owner, fixed, passed, *options)
        if re.search("step|segments", owner.__name__):
            found[program.func] = program.func.trace(*program.args, *passed)
        return program

    monkeypatch.setattr(compilation, "_program", spy)
    monkeypatch.setattr(compilation, "_programs", compilation._Programs())
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    if request.param == "large":
        monkeypatch.setattr(plan, "_SMALL_MODEL", 0)
    return found.values()


@pytest.mark.parametrize(
    "options",
    [
        {"data": ROWS, "epochs": 12, "batch_size": 20},
        {"data": ROWS, "steps": 70, "every": 50, "batch_size": 1},
        {"data": stream(ROWS, 1), "epochs": 1},
    ],
)
def test_a_plain_step_has_no_loop_or_branch_that_depends_on_data(programs, options):
    """A ``scan`` has a fixed length, whereas a ``while`` asks its data."""
    assert jn.fit(loss, START, jn.adamw(0.01), **options).success
    assert programs
    for traced in programs:
        assert not primitives(traced.jaxpr.jaxpr) & {"while", "cond"}
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert not re.search(r"stablehlo\.(case|if)\b|0x7FC00000> : tensor<\d|callback", text)


def collectives(compiled):
    """How many numbers each kind moves."""
    moved = collections.Counter()
    pattern = (
        r"= (\S+|\(.*\)) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\("
    )
    for shapes, kind in re.findall(pattern, compiled.as_text()):
        for shape in re.findall(r"\w\[([\d,]*)\]", shapes):
            moved[kind] += int(np.prod([*map(int, re.findall(r"\d+", shape))]))
    return moved


@pytest.mark.parametrize("shape", [(4, 1), (2, 2), (1, 4)])
def test_a_step_has_no_collective_that_an_optax_step_lacks(programs, shape):
    mesh = jax.make_mesh(shape, ("data", "model"), (AxisType.Auto,) * 2)
    params, adam = split_over(mesh, "model" if shape[1] > 1 else None), optax.adam(0.01)

    def step(params, state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, state = adam.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    batch = jax.device_put(
        jax.tree.map(lambda x: x[:4], ROWS), NamedSharding(mesh, PartitionSpec("data"))
    )
    allowed = collectives(jax.jit(step).lower(params, adam.init(params), batch).compile())
    tiled = jax.tree.map(lambda x: jnp.concatenate([x] * 3), ROWS)
    run = jn.fit(loss, params, jn.adam(0.01), tiled, 1, 4, mesh=mesh)
    assert allowed
    assert programs
    for traced in programs:
        assert collectives(traced.lower().compile()) <= allowed
    alone = jn.fit(loss, START, jn.adam(0.01), tiled, 1, 4)
    np.testing.assert_allclose(run.history.gradient_norm, alone.history.gradient_norm, rtol=1e-4)
