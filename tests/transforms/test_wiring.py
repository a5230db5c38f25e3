"""Published optimizers written with the public pieces, against loops in NumPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.helpers import outputs, random_tree, train, trajectory

pytestmark = pytest.mark.usefixtures("float64")

GRADIENTS = np.random.default_rng(0).standard_normal((12, 4)) + 0.5
START = np.array([1.0, -2.0, 0.5, 3.0])


def end_of(optimizer):
    return trajectory(optimizer, GRADIENTS, START)[-1]


def test_one_momentum_serves_two_branches():
    """AdaBelief's core: the mean over the root mean square of the surprise."""
    surprise = jn.parallel(jnp.subtract, jn.identity(), jn.recall("m"))
    spread = jn.chain(surprise, jn.mean_square(0.9), jn.root(1e-3))
    belief = jn.let(jn.ratio(jn.recall("m"), spread), m=jn.momentum(0.8))
    x, m, s = START, 0, 0
    for g in GRADIENTS:
        m = 0.8 * m + 0.2 * g
        s = 0.9 * s + 0.1 * (g - m) ** 2
        x = x - 0.1 * m / (np.sqrt(s) + 1e-3)
    np.testing.assert_allclose(end_of(jn.chain(belief, jn.learning_rate(0.1))), x)
    assert len(jax.tree.leaves(belief.init(START))) == 2


def test_sums_over_the_tree_feed_back():
    """Distance over gradients (Ivgi et al., 2023), which also needs the parameters."""
    away = jn.recurrence(lambda start, x: (start, (x - start) ** 2), lambda x: x)
    terms = {"distance": jn.chain(jn.parameters(), away), "squares": jn.sum_of_squares()}

    def step(farthest, distance, squares):
        farthest = jnp.maximum(farthest, distance**0.5)
        return farthest, jn.learning_rate(farthest / squares**0.5)

    x, farthest, squares = START, 0.01, 0
    for g in GRADIENTS:
        farthest, squares = max(farthest, np.linalg.norm(x - START)), squares + g @ g
        x = x - farthest / squares**0.5 * g
    found, _ = train(jn.feedback(terms, step, 0.01), np.split(START, 2), np.hsplit(GRADIENTS, 2))
    np.testing.assert_allclose(np.concatenate(found), x)


def test_a_link_holds_its_state_between_its_steps():
    inputs = np.arange(1.0, 8.0)
    total = jn.recurrence(lambda s, x: (s + x, s + x))
    for optimizer, expected in [
        (jn.every(3, total), [1, 1, 1, 5, 5, 5, 12]),
        (jn.every(3, total, otherwise=jn.scale(-1.0)), [1, -2, -3, 5, -5, -6, 12]),
        (jn.every(lambda t: t > 4, total), [0, 0, 0, 0, 0, 6, 13]),
        (jn.restarted(3, total), [1, 3, 6, 4, 9, 15, 7]),
    ]:
        assert outputs(optimizer, inputs)[0].tolist() == expected


def test_a_link_runs_on_a_condition_of_the_whole_tree():
    def unless_spike(memory, squares):
        return memory, jn.every(squares < 10, jn.momentum(0.5), otherwise=jn.scale(0.0))

    guarded = jn.feedback({"squares": jn.pointwise(jnp.square)}, unless_spike)
    assert outputs(guarded, np.array([2.0, 100.0, 2.0]))[0].tolist() == [1, 0, 1.5]


def test_memory_has_the_shape_of_its_space():
    """A second moment for each row, as in Adam-mini."""
    rows = jn.in_space(
        jn.chain(jn.momentum(0.5), jn.root()),
        lambda g, _: (g**2).mean(1, keepdims=True),
        lambda root, g: g / root,
    )
    gradients, v = GRADIENTS.reshape(4, 3, 4), 0
    found, state = outputs(rows, gradients)
    for g in gradients:
        v = (v + (g**2).mean(1, keepdims=True)) / 2
    np.testing.assert_allclose(found[-1], gradients[-1] / np.sqrt(v))
    assert [x.shape for x in jax.tree.leaves(state)] == [(3, 1)]


def test_each_leaf_and_step_has_a_key_of_its_own():
    noise = jn.randomized(lambda key, g: jax.random.normal(key, g.shape))
    found, _ = outputs(noise, {"a": np.zeros((3, 5)), "b": np.zeros((3, 5))})
    assert len(np.unique([*found.values()])) == 30


def test_an_outer_optimizer_is_not_refused():
    """DiLoCo's outer step: Nesterov's momentum on the inner optimizer's steps."""
    outer = jn.chain(jn.sgd(0.1), jn.scale(-1.0), jn.sgd(0.7, 0.9, nesterov=True))
    np.testing.assert_allclose(end_of(outer), end_of(optax.sgd(0.07, 0.9, nesterov=True)))
    with pytest.raises(ValueError, match="both apply a learning rate"):
        jn.chain(jn.sgd(0.1), jn.scale(2.0), jn.sgd(0.7))


def test_fit_validates_and_returns_the_average_of_the_weights():
    def loss(x, rows):
        return jnp.mean((x - rows) ** 2)

    given = {"data": GRADIENTS, "epochs": 6, "batch_size": None, "validation": GRADIENTS[:3]}
    run = jn.fit(loss, START, jn.chain(jn.sgd(0.5), jn.weight_average(0.8)), **given)
    path = GRADIENTS.mean(0) + 0.75 ** np.arange(1, 7)[:, None] * (START - GRADIENTS.mean(0))
    average = np.average(path, 0, 0.8 ** np.arange(6)[::-1])
    np.testing.assert_allclose(run.params, average)
    assert run.validation_loss == pytest.approx(loss(average, GRADIENTS[:3]))


def test_cautious_steps_follow_the_paper():
    x, m = START, 0
    for g in GRADIENTS:
        m = 0.9 * m + g
        mask = m * g > 0
        x = x - 0.1 * m * mask / max(mask.mean(), 1e-3)
    direction = jn.chain(jn.cautious(jn.heavy_ball(0.9)), jn.learning_rate(0.1))
    for optimizer in direction, jn.cautious(jn.sgd(0.1, 0.9)), jn.cautious(optax.sgd(0.1, 0.9)):
        np.testing.assert_allclose(end_of(optimizer), x)


def test_a_declared_trait_decides_what_may_be_packed():
    def sorted_size():
        return jn.pointwise(lambda g: jnp.sort(jnp.stack([g, -g]), 0)[1])

    params, grads = random_tree([(3,), (2,)]), random_tree([(3,), (2,)], 1, steps=2)
    with pytest.raises(ValueError, match="pointwise"):
        jn.packed(jn.piece(sorted_size)()).init(params)
    declared = jn.piece(jn.Traits(elementwise=True))(sorted_size)()
    chex.assert_trees_all_close(
        *(train(x, params, grads)[0] for x in (jn.packed(declared), jn.pointwise(abs)))
    )


def test_mistakes_name_their_cause():
    with pytest.raises(ValueError, match=r"no let around recall\('m'\)"):
        jn.recall("m").update(1.0, ())
    with pytest.raises(ValueError, match="needs the parameters"):
        jn.parameters().update(1.0, ())
    with pytest.raises(ValueError, match="both say which point to evaluate"):
        jn.chain(jn.schedule_free_sgd(0.1), jn.weight_average())
