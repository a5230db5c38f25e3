"""``packed`` gives the same numbers, or refuses."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxopt_notes as jn
from jaxopt_notes.transforms.packing import packed_if_faster
from tests.helpers import random_tree, train

SHAPES = [(2, 3), (), (3,), (2, 3), (1025,), (0,), (3,), (3,)]
MANY = {f"leaf{i}": np.ones((2, 3) if i % 2 else 3, "f") for i in range(16)}


def soft_sign(m):
    return jnp.where(m > 0, jnp.tanh(m), jax.nn.relu(m + 1) - 1).clip(-0.5, 0.5)


@pytest.mark.parametrize(
    "optimizer",
    [
        jn.chain(jn.clip_by_global_norm(1.0), jn.adamw(optax.linear_schedule(0.1, 0, 9))),
        jn.chain(jn.momentum(0.5), jn.pointwise(soft_sign), jn.learning_rate(0.1)),
        jn.switch(jn.adabelief(0.1), jn.schedule_free_sgd(0.1), at=2),
    ],
)
def test_gives_the_same_numbers(optimizer):
    params, grads = random_tree(SHAPES), random_tree(SHAPES, seed=1, steps=5)
    params["leaf2"], params["leaf6"] = params["leaf2"] * 1j, params["leaf6"] + 1j
    if "soft_sign" in repr(optimizer):
        params = jax.tree.map(np.real, params)
    ends = [train(o, params, grads) for o in (optimizer, jn.packed(optimizer))]
    plain, packed = ((end, jn.evaluation_params(state, end)) for end, state in ends)
    chex.assert_trees_all_close(packed, plain, rtol=0, atol=1e-6)
    assert len(jax.tree.leaves(ends[1][1])) < len(jax.tree.leaves(ends[0][1]))
    assert jn.current_learning_rate(ends[1][1]) == jn.current_learning_rate(ends[0][1])


def test_every_elementwise_recipe_is_accepted():
    names = ["sgd", "adagrad", "adadelta", "rmsprop", "adamax", "nadam", "amsgrad", "radam", "yogi"]
    recipes = [getattr(jn, name)(0.1) for name in [*names, "lion", "laprop", "swats"]]
    for recipe in *recipes, jn.rmsprop(0.1, centered=True), jn.like_torch.nadam():
        state = jax.eval_shape(jn.packed(recipe).init, MANY)
        assert {leaf.shape for leaf in jax.tree.leaves(state)} <= {(), (72,)}


@pytest.mark.parametrize(
    ("link", "name"),
    [
        (jn.adamw(0.1, mask="leaf0"), "weight_decay with a mask"),
        (jn.partition({"*": jn.sgd(0.1)}), "partition"),
        (jn.chain(jn.add_noise(0.1, 0.5), jn.sgd(0.1)), "add_noise"),
        (jn.proximal(jn.sgd(0.1), jn.regularizers.l1(0.1)), "proximal"),
        (optax.lamb(0.1), "an optax transformation"),
        (jn.lbfgs(), ""),
        (jn.pointwise(lambda g: g / jnp.linalg.norm(g)), "pointwise"),
        (jn.pointwise(lambda g: g / g.size), "pointwise"),
        (jn.pointwise(lambda g: g if g.ndim > 1 else 2 * g), "pointwise"),
        (jn.pointwise(lambda g: g * np.arange(3)), "pointwise"),
        (jn.recurrence(lambda m, g: (m + g, g - m.mean())), "recurrence"),
        (jn.recurrence(lambda m, g: (m, m * g), lambda p: p / len(p)), "recurrence"),
        (jn.modulated(lambda m: (m, lambda g: g[::-1])), "modulated"),
        (jn.parallel(lambda a, b: a / b.max(), jn.identity(), jn.identity()), "parallel"),
        (jn.timed(lambda t: jn.belief(0.9, jn.pointwise(jnp.cumsum))), "pointwise"),
    ],
)
def test_refuses_what_it_could_change(link, name):
    with pytest.raises(ValueError, match=f"could change the numbers of {name}"):
        jax.eval_shape(lambda: jn.packed(link).init(MANY))
    with_memories = jn.chain(jn.momentum(0.5), jn.momentum(0.5), link)
    assert packed_if_faster(with_memories, MANY) is with_memories


def test_a_missing_gradient_and_a_foreign_state_are_errors():
    optimizer = jn.packed(jn.sgd(0.1))
    with pytest.raises(ValueError, match="'leaf3' has no gradient"):
        optimizer.update({**MANY, "leaf3": None}, optimizer.init(MANY), MANY)
    with pytest.raises(ValueError, match="not the state of a packed"):
        optimizer.update(MANY, jn.sgd(0.1).init(MANY))


def test_sharded_leaves_stay_apart():
    mesh = Mesh(jax.devices("cpu"), "x")
    split, copied = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["x"], []))
    params = jax.device_put(
        random_tree([(8,)] * 3), {"leaf0": split, "leaf1": copied, "leaf2": copied}
    )
    optimizer = jn.packed(jn.momentum(0.5))
    updates, state = jax.jit(optimizer.update)(params, optimizer.init(params))
    assert state.inner.joined["float32"].shape == (16,)
    for leaf in updates["leaf0"], state.inner.apart["leaf0"]:
        assert leaf.sharding.is_equivalent_to(split, 1)
    chex.assert_trees_all_close(updates, jax.tree.map(lambda x: x / 2, params))


def test_packs_by_itself_only_where_it_pays():
    adam, sgd = jn.adam(0.1), jn.sgd(0.1)
    assert packed_if_faster(adam, MANY) == jn.packed(adam)
    assert packed_if_faster(sgd, MANY) is sgd
    assert packed_if_faster(adam, random_tree([(3,)] * 4)) is adam
    assert packed_if_faster(adam, random_tree([(2000,)] * 16)) is adam
