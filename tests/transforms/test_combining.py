"""Partitions, switches, and reading the learning rate."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.helpers import hard_gradients, outputs

PARAMS = {
    "body": [{"w": jnp.array([-0.0, 0.0, 0.1]), "bias": jnp.ones(2)}],
    "head": {"w": jnp.ones(3), "bias": jnp.ones(2)},
}
FREEZE_BODY = {"body": jn.frozen(), "*": jn.identity()}


def stepped(optimizer, steps=1):
    params, state = PARAMS, optimizer.init(PARAMS)
    for _ in range(steps):
        updates, state = optimizer.update(jax.tree.map(jnp.ones_like, params), state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize(
    "optimizer",
    [
        jn.partition({"body/*": jn.frozen(), "head/*": jn.adamw(0.1, weight_decay=0.5)}),
        jn.chain(jn.partition(FREEZE_BODY), jn.add_noise(1, 0), jn.adamw(0.1)),
        jn.chain(jn.partition(FREEZE_BODY), optax.adamw(0.1)),
        jn.chain(jn.weight_decay(0.5), jn.partition(FREEZE_BODY), jn.learning_rate(0.1)),
        jn.partition({0: jn.frozen(), 1: optax.adamw(0.1)}, {"body": 0, "head": 1}),
    ],
)
def test_frozen_leaves_keep_their_bits(optimizer):
    params = stepped(optimizer, steps=3)
    assert (
        np.asarray(params["body"][0]["w"]).tobytes() == np.asarray(PARAMS["body"][0]["w"]).tobytes()
    )
    assert (params["head"]["w"] != 1).all()


def test_the_first_matching_pattern_wins_also_through_jit():
    optimizer = jn.partition({"head/bias": jn.sgd(1.0), "*/bias": jn.sgd(0.5), "*": jn.sgd(0.25)})
    params = jax.jit(stepped)(optimizer)
    assert params["head"]["bias"][0] == 0
    assert params["body"][0]["bias"][0] == 0.5
    assert params["head"]["w"][0] == 0.75


def test_frozen_leaves_have_no_state():
    state = jn.partition({"body": jn.frozen(), "head": jn.sgd(0.1, 0.9)}).init(PARAMS)
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) == 5 + 1


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["body", "head/w"], "covers leaf 'head/bias'"),
        (["haed", "*"], "'haed' matches no leaf.*head/bias"),
        (["*", "head"], "'head' matches no leaf"),
    ],
)
def test_patterns_must_cover_and_match(patterns, message):
    with pytest.raises(ValueError, match=message):
        jn.partition({pattern: jn.sgd(0.1) for pattern in patterns}).init(PARAMS)


@pytest.mark.parametrize(
    "mask",
    [
        "*/w",
        ["head/w", "body/0/w"],
        lambda params: jax.tree.map(lambda x: x.size == 3, params),
        {"body": False, "head": {"w": np.True_, "bias": False}},
    ],
)
def test_weight_decay_masks(mask):
    params = stepped(jn.chain(jn.weight_decay(1.0, mask), jn.learning_rate(0.25)))
    assert (params["head"]["w"][0], params["head"]["bias"][0]) == (0.5, 0.75)


def test_switch_runs_one_optimizer_and_then_a_fresh_other(float64):
    gradients = hard_gradients(steps=20)
    steps, _ = outputs(jn.switch(jn.adam(0.1), optax.sgd(0.01, 0.9), at=8), gradients)
    np.testing.assert_allclose(steps[:8], outputs(optax.adam(0.1), gradients[:8])[0])
    np.testing.assert_allclose(steps[8:], outputs(optax.sgd(0.01, 0.9), gradients[8:])[0])


@pytest.mark.parametrize(
    ("optimizer", "rate"),
    [
        (jn.adam(0.25), 0.25),
        (jn.rmsprop(optax.linear_schedule(1.0, 0.0, 10), momentum=0.9), 0.7),
        (optax.chain(optax.clip(1.0), jn.adam(0.25)), 0.25),
        (jn.switch(jn.adam(0.5), jn.sgd(0.25), at=4), 0.5),
        (jn.switch(jn.adam(0.5), jn.sgd(0.25), at=3), 0.25),
        (jn.switch(jn.frozen(), jn.sgd(0.25), at=9), 0.0),
    ],
)
def test_the_rate_of_the_fourth_step_can_be_read(optimizer, rate):
    assert jn.current_learning_rate(outputs(optimizer, jnp.ones(4))[1]) == pytest.approx(rate)


def test_several_rates_are_listed():
    state = jn.partition({"body": jn.sgd(0.5), "head": jn.sgd(0.25)}).init(PARAMS)
    with pytest.raises(ValueError, match="2 learning rates, at body/learning_rate, head/"):
        jn.current_learning_rate(state)
    assert jn.current_learning_rate(state["head"]) == 0.25
