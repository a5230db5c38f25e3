"""``auto`` trains whatever it is given, and ``fit`` takes it by default."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.helpers import random_tree, train
from tests.training.line import START, TRAIN, loss, stream


@pytest.mark.parametrize(("start", "best"), [(0, 3), (0, 1000), (0, 1e-3), (1000, 1), (1, -5)])
def test_a_minimum_is_found_at_any_distance(start, best):
    run = jn.fit(lambda x: (x - best) ** 2, start, steps=1000)
    assert run.params == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, 40),
        ({"epochs": 3, "batch_size": 8, "accumulate": 2, "drop_last": True}, 9),
        ({"steps": 7}, 7),
        ({"data": stream(TRAIN, 10), "epochs": 4, "accumulate": 2}, 12),
    ],
)
def test_fit_gives_it_the_length_of_the_run(options, steps):
    default, given = (
        jn.fit(loss, START, x, **{"data": TRAIN} | options) for x in (None, jn.auto(steps))
    )
    assert default.steps == steps
    chex.assert_trees_all_equal(default.params, given.params)


def test_a_regression_is_solved_and_cross_validated_without_an_optimizer():
    best = np.linalg.lstsq(np.c_[TRAIN[0], np.ones(50)], TRAIN[1])[0]
    run = jn.fit(loss, START, data=TRAIN, epochs=200, batch_size=None)
    np.testing.assert_allclose(np.append(run.params["w"], run.params["b"]), best, atol=1e-3)
    folds, exact = (
        jn.cross_validate(loss, START, x, TRAIN, 200, None, folds=2) for x in (None, jn.sgd(0.2))
    )
    assert folds.validation_loss == pytest.approx(exact.validation_loss, rel=1e-2)
    with pytest.raises(ValueError, match="needs the optimizer that made it"):
        jn.fit(loss, START, data=TRAIN, optimizer_state=run.optimizer_state)


@pytest.mark.parametrize(
    "shapes",
    [[(64, 64)], [(32, 32)] * 5 + [(16, 64)], [(3, 3, 16, 32), (2, 40, 40), (999, 4), (0, 3)]],
)
def test_any_shapes_move_with_at_most_three_times_the_state_of_adamw(shapes):
    params, grads = random_tree(shapes), random_tree(shapes, 1, steps=4)
    end, state = train(jn.auto(100), params, grads)
    sizes = [
        sum(x.nbytes for x in jax.tree.leaves(s)) for s in (state, optax.adamw(1).init(params))
    ]
    assert sizes[0] <= 3 * sizes[1]
    assert all(0.02 < np.std(end[k] - x) < 0.5 for k, x in params.items() if x.size)


def test_steps_follow_the_scale_of_each_layer_and_not_that_of_the_loss(float64):
    shapes = [(20, 20), (70, 30), (5,)]
    params, grads = (random_tree(shapes, i, n, "float64") for i, n in enumerate([None, 25]))
    factors = dict(zip(params, [1e-3, 40.0, 7.0], strict=True))

    def scaled(tree, power=1):
        return {k: x * factors[k] ** power for k, x in tree.items()}

    expected = scaled(train(jn.auto(25), params, grads)[0])
    found = train(jn.auto(25), scaled(params), scaled(grads, -2))[0]
    chex.assert_trees_all_close(found, expected, rtol=1e-6)


def test_weights_that_have_been_trained_move_less():
    rng = np.random.default_rng(0)
    fresh, gradients = rng.standard_normal((80, 80), "f"), rng.standard_normal((1, 80, 80), "f")
    trained = fresh * np.geomspace(1, 0.03, 80, dtype="f")
    moves = [
        jnp.std(train(jn.auto(100), w, gradients)[0] - w) / np.std(w) for w in (fresh, trained)
    ]
    assert moves[1] / moves[0] == pytest.approx(0.15, rel=0.01)
