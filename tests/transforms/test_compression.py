"""``compressed`` halves the state, and is right on average."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.helpers import compilations, outputs, random_tree, train

SHAPES = [(40, 30), (30,), ()]


def size(state):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state) if leaf.ndim)


@pytest.mark.parametrize(
    "optimizer",
    [
        jn.adamw(0.01),
        jn.sgd(0.01, 0.9),
        jn.amsgrad(0.01),
        optax.adam(0.01),
        jn.packed(jn.adam(0.01)),
    ],
    ids=["two memories", "one", "three", "optax", "packed"],
)
def test_half_the_state_and_nearly_the_same_steps(optimizer):
    params, grads = random_tree(SHAPES), random_tree(SHAPES, seed=1, steps=20)
    (exact, whole), (end, half) = (
        train(o, params, grads) for o in (optimizer, jn.compressed(optimizer))
    )
    assert size(half) == size(whole) / 2
    error, moved = (optax.tree.norm(optax.tree.sub(exact, x)) for x in (end, params))
    assert 0 < error < 0.01 * moved


def test_a_slow_second_moment_rises_and_decays():
    gradients = np.float32([1.0] * 1000 + [0.01] * 3000)[:, None] * np.ones(500, "f")
    for memories in (
        jn.mean_square(0.999),
        jn.variance(jn.mean_square(0.999), jn.momentum(1 - 1e-9)),
    ):
        v, _ = outputs(jn.compressed(memories), gradients)
        assert v[999].mean() == pytest.approx(0.632, rel=0.01)
        assert v[-1].mean() == pytest.approx(0.0315, rel=0.02)


def remembered(memory, x):
    return (x, -x, 2 * x), memory[0] - memory[1] + memory[2]


def test_rounding_is_unbiased_for_every_number_and_keeps_special_values():
    payload = np.uint32(0xFFFFFFFF).view("f")  # a NaN that a carry would turn into 0
    x = np.float32([1.001, -3e-20, 7e30, 0, 0.5, np.inf, payload])
    optimizer = jn.compressed(jn.recurrence(remembered, (0.0, 0.0, 0.0)))
    found = np.float64(outputs(optimizer, np.tile(x, (4000, 1)))[0][1:]) / 4
    assert (found[:, :3] != x[:3]).all()
    np.testing.assert_allclose(found.mean(0), x, rtol=2e-4)


def test_the_key_sets_the_rounding():
    def steps(optimizer):
        return outputs(optimizer, np.linspace(1, 2, 40, dtype="f").reshape(2, 20))[0]

    first, again, other = (jax.jit(steps)(jn.compressed(jn.momentum(0.9), k)) for k in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


def test_a_step_has_the_derivative_of_the_exact_one():
    def slope(optimizer):
        return jax.grad(lambda g: outputs(optimizer, g)[0][-1].sum())(jnp.ones((1, 3)))

    np.testing.assert_allclose(slope(jn.compressed(jn.momentum(0.9))), 0.1, rtol=1e-6)


def test_averages_bases_and_snapshots_keep_their_digits():
    w = jnp.ones((4, 6))
    for optimizer, saved in (jn.schedule_free_adamw(), 1), (jn.soap(), 2), (jn.svrg(0.1), 0):
        whole, half = (jax.eval_shape(o.init, w) for o in (optimizer, jn.compressed(optimizer)))
        assert size(whole) - size(half) == saved * w.nbytes / 2


def test_the_average_and_the_rate_can_be_read_from_the_state():
    params, grads = random_tree([(5,)]), random_tree([(5,)], seed=1, steps=9)
    optimizer = jn.schedule_free_adamw(0.25)
    ends = [train(o, params, grads) for o in (optimizer, jn.compressed(optimizer))]
    chex.assert_trees_all_close(*(jn.evaluation_params(s, end) for end, s in ends), atol=5e-3)
    assert jn.current_learning_rate(ends[1][1]) == 0.25


def test_eager_steps_with_a_fresh_loss_compile_only_at_first():
    optimizer, x = jn.compressed(jn.sophia(0.5, weight_decay=0.0)), jnp.ones(3)
    state = optimizer.init(x)
    for _ in range(3):
        with compilations() as compiled:
            step, state = optimizer.update(2 * x, state, x, value_fn=lambda x: x @ x)
    assert not compiled
    np.testing.assert_allclose(step, -0.5)


def test_mistakes_name_their_cause():
    with pytest.raises(ValueError, match="cannot be compressed"):
        jn.compressed(jn.lbfgs())
    with pytest.raises(ValueError, match="not the state of a compressed"):
        jn.compressed(jn.adam(0.1)).update(1.0, jn.adam(0.1).init(1.0))
