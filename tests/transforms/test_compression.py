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


@jn.piece(jn.Traits(compressible=True))
def three_memories():
    return jn.recurrence(lambda m, x: ((x, -x, 2 * x), m[0] - m[1] + m[2]), (0.0, 0.0, 0.0))


def test_rounding_is_unbiased_for_every_number_and_keeps_special_values():
    payload = np.uint32(0xFFFFFFFF).view("f")  # a NaN that a carry would turn into 0
    x = np.float32([1.001, -3e-20, 7e30, 0, 0.5, np.inf, payload])
    optimizer = jn.compressed(three_memories())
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


def test_only_memories_that_are_known_to_be_safe_are_rounded():
    w, grads = jnp.ones((4, 4)), 1 + 1e-3 * random_tree([(4, 4)], steps=30)["leaf0"]
    gram = jn.recurrence(lambda total, g: (total + g @ g.T, g / total.trace().clip(1)))
    for optimizer in (
        jn.rmsprop(0.01, centered=True),
        optax.contrib.dog(),
        optax.contrib.mechanize(optax.sgd(1.0)),
        gram,
    ):
        exact, found = (train(o, w, grads)[0] for o in (optimizer, jn.compressed(optimizer)))
        np.testing.assert_allclose(found, exact, rtol=1e-5)


def test_eight_bits_take_a_quarter_and_train_as_well():
    rng = np.random.default_rng(0)
    target, sizes = rng.standard_normal((50, 41), "f"), 10 ** rng.uniform(-2, 2, (50, 41))
    adam = jn.adam(optax.linear_schedule(0.1, 0.0, 300))
    whole, small = (
        jn.fit(lambda w: jnp.mean(sizes * (w - target) ** 2), 0 * target, o, steps=300)
        for o in (adam, jn.compressed(adam, bits=8))
    )
    assert size(small.optimizer_state) < 0.26 * size(whole.optimizer_state)
    np.testing.assert_allclose(small.params, target, atol=0.02)


def test_rounding_to_eight_bits_is_unbiased_and_keeps_small_divisors_above_zero():
    x = np.float32(np.random.default_rng(0).standard_normal(1100))
    found, _ = outputs(jn.compressed(three_memories(), bits=8), np.tile(x, (2000, 1)))
    assert abs(found[1] / 4 - x).max() > 1e-3
    np.testing.assert_allclose(np.float64(found[1:]).mean(0) / 4, x, rtol=0.01, atol=1e-4)
    squares, _ = outputs(jn.compressed(jn.sum_of_squares(), bits=8), np.tile(x**7, (2, 1)))
    assert (squares[-1][abs(x) > 0.01] > 0).all()
