"""Leaves that are left out of training cost nothing."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.training.line import START, TRAIN, loss

FROZEN = jn.partition({"table": jn.frozen(), "*": jn.adam(0.1)})
WAYS = [{"optimizer": FROZEN}, {"optimizer": optax.adam(0.1), "only": "adapter"}]


@jax.custom_vjp
def without_gradient(x):
    return x


without_gradient.defvjp(lambda x: (x, None), lambda _, g: (np.nan * g,))


def lookup(params, rows):
    assert params["table"].dtype == jnp.bfloat16
    return ((without_gradient(params["table"])[rows] @ params["adapter"] - 1) ** 2).mean()


@pytest.mark.parametrize("way", WAYS)
def test_a_frozen_table_has_no_gradient_copy_or_place_in_a_checkpoint(way, tmp_path):
    table = jax.random.normal(jax.random.key(0), (100_000, 8), jnp.bfloat16)
    start, copies = {"table": table, "adapter": jnp.zeros(8)}, []

    def count_copies(_):
        arrays = (x for x in jax.live_arrays() if x.shape == table.shape)
        copies.append(len({x.unsafe_buffer_pointer() for x in arrays}))

    count_copies(None)
    run = jn.fit(
        lookup, start, data=np.arange(4), callback=count_copies, checkpoint=tmp_path, **way
    )
    assert run.train_loss < 0.3
    assert np.isfinite(run.history.gradient_norm).all()
    assert run.params["table"] is table
    assert max(copies) == copies[0]
    assert sum(x.stat().st_size for x in tmp_path.rglob("*") if x.is_file()) < table.nbytes / 20
    chex.assert_trees_all_equal(jn.load(tmp_path, like=start).params, run.params)
    with pytest.raises(ValueError, match="not those of the saved run"):
        jn.load(tmp_path, like=start | {"table": -table})
    with pytest.raises(ValueError, match="another frozen base"):
        jn.fit(lookup, start | {"table": -table}, data=np.arange(4), checkpoint=tmp_path, **way)


def test_only_trained_gradients_count_in_a_global_norm():
    rest = jn.partition({"w": jn.frozen(), "*": jn.sgd(1.0)})
    data = TRAIN[0], TRAIN[1] + 3
    run = jn.fit(loss, START, jn.chain(jn.clip_by_global_norm(1.0), rest), data, 1, None)
    chex.assert_trees_all_close(run.params, START | {"b": 1.0})


def test_an_nnx_filter_chooses_the_leaves():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Sequential(nnx.LoRALinear(4, 1, lora_rank=2, rngs=nnx.Rngs(0)))

    def model_loss(model, batch):
        return jn.losses.mse(model(batch[0])[:, 0], batch[1])

    def moved(only):
        trained = jn.fit(model_loss, model, jn.adam(0.1), TRAIN, 3, only=only).params
        pairs = zip(*(nnx.to_flat_state(nnx.state(x)) for x in (model, trained)), strict=True)
        return {path[-1] for (path, old), (_, new) in pairs if (old[...] != new[...]).any()}

    assert moved(nnx.LoRAParam) == {"lora_a", "lora_b"}
    assert moved([nnx.LoRAParam, nnx.PathContains("bias")]) == {"lora_a", "lora_b", "bias"}
    assert moved(nnx.Not(nnx.LoRAParam)) == {"kernel", "bias"}


def test_the_statistics_belong_to_the_average_that_is_returned():
    def tracked(model):
        return (model.params - 3) ** 2, model.params

    def train(steps):
        return jn.fit(
            tracked, jn.Stateful(0.0, 0.0), jn.schedule_free_sgd(0.2, b1=0.5), steps=steps
        )

    assert train(6).params.state == pytest.approx(float(train(5).params.params))
