"""Inputs on which optimizers commonly go wrong without a word."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from tests.helpers import outputs


def first_update(transformation, grads):
    return transformation.update(grads, transformation.init(grads), grads)[0]


def test_float16_adam_step():
    updates = first_update(jn.adam(0.01), jnp.array([0, 0.001, 1, 300], jnp.float16))
    assert updates.dtype == jnp.float16
    np.testing.assert_allclose(updates, [0, -0.01, -0.01, -0.01], rtol=1e-3)


def test_bfloat16_second_moment_rises_and_decays():
    gradients = jnp.array([1.0] * 1000 + [0.01] * 3000, jnp.bfloat16)
    for steps, expected in [(1000, 0.632), (4000, 0.0315)]:
        _, state = outputs(jn.adam(1e-3), gradients[:steps])
        assert state["adam"]["denominator"]["mean_square"] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("recipe", [jn.adam, jn.amsgrad, jn.laprop, jn.radam, jn.swats])
def test_decay_near_one_survives_float32_and_jit(recipe):
    assert jax.jit(first_update)(recipe(1.0, b2=0.99999999), 1.0) == pytest.approx(-1, rel=1e-5)


def test_radam_in_float32_follows_float64():
    gradients = np.ones(30)
    single, _ = outputs(jn.radam(1.0, b2=0.99999), gradients)
    with jax.enable_x64():
        double, _ = outputs(optax.radam(1.0, b2=0.99999), gradients)
    np.testing.assert_allclose(single, double, rtol=1e-4)


@pytest.mark.parametrize(
    ("grads", "dtype", "limit", "expected"),
    [
        ([300, 400], "float16", 1, [0.6, 0.8]),
        ([2.4e38, 3.2e38], "float32", 1, [0.6, 0.8]),
        ([3e18, 4e18], "float32", 1e-30, [6e-31, 8e-31]),
        ([3e-30, 4e-30], "float32", 1e-31, [6e-32, 8e-32]),
        ([3e-30, 4e-30], "float32", 1, [3e-30, 4e-30]),
        ([3e30, 4e30], "float32", np.inf, [3e30, 4e30]),
        ([0, 0], "float32", 0, [0, 0]),
        ([3j, 4], "complex64", 1, [0.6j, 0.8]),
    ],
)
def test_clipping_at_any_scale(grads, dtype, limit, expected):
    clipped = first_update(jn.clip_by_global_norm(limit), jnp.array(grads, dtype))
    np.testing.assert_allclose(clipped, expected, rtol=1e-6)


@pytest.mark.parametrize("recipe", [jn.adam, jn.adamax, jn.rmsprop, jn.adadelta, jn.laprop])
def test_a_zero_gradient_gives_a_zero_step_without_epsilon(recipe):
    assert first_update(recipe(0.1, eps=0), 0.0) == 0


def test_centered_rmsprop_survives_a_constant_gradient():
    gradients = jnp.tile(jnp.linspace(50, 900, 40), (400, 1))
    assert np.isfinite(outputs(jn.rmsprop(1e-3, centered=True), gradients)[0]).all()


def test_adadelta_without_arguments_goes_downhill():
    assert first_update(jn.adadelta(), 1.0) < 0


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: jn.adam(-1e-3), "learning_rate must lie in"),
        (lambda: jn.adam(np.nan), "learning_rate must lie in"),
        (lambda: jn.adam(optax.constant_schedule(-0.1)), "learning_rate must lie in"),
        (lambda: jn.adam(1e-3, b2=1), r"b2 must lie in \[0, 1\)"),
        (lambda: jn.nadam(1e-3, b1=jnp.array(1.5)), "b1 must lie in"),
        (lambda: jn.like_torch.adam(betas=(0.9, 1.0)), r"betas\[1\]"),
        (lambda: jn.sgd(0.1, nesterov=True), "needs a momentum"),
        (lambda: jn.rmsprop(0.1, momentum=0, nesterov=True), "needs a momentum"),
        (lambda: jn.like_torch.sgd(0.1, 0.9, 0.5, nesterov=True), "dampening"),
        (lambda: jn.clip_by_global_norm(-1), "max_norm"),
        (lambda: jn.chain(jn.adam(0.1), jn.weight_decay(0.1)), "after the learning rate"),
        (lambda: jn.chain(jn.sgd(lambda t: 0.1), jn.learning_rate(0.1)), "both apply"),
        (lambda: jn.chain(jn.switch(jn.sgd(1), jn.sgd(2), at=1), jn.adam(0.1)), "both apply"),
        (lambda: jn.switch_when_settled(jn.adam(0.1), jn.sgd(0.1), 0.9, 0.1), "both apply"),
    ],
)
def test_bad_settings_are_refused_at_construction(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()


@pytest.mark.parametrize("construct", [lambda: jn.adam("1e-3"), lambda: jn.chain(jn.momentum)])
def test_settings_of_the_wrong_type_are_refused(construct):
    with pytest.raises(TypeError, match=r"real number|expected a transformation"):
        construct()


def test_a_bad_traced_setting_gives_nan_in_value_and_gradient():
    assert np.isnan(jax.jit(jax.value_and_grad(lambda x: first_update(jn.sgd(x), 1.0)))(-0.1)).all()


def test_a_schedule_that_rounds_below_zero_stops_at_zero():
    steps, _ = outputs(jn.sgd(lambda t: 0.1 - t * (0.1 + 1e-8)), jnp.ones(2))
    np.testing.assert_allclose(steps, [-0.1, 0])


def test_the_count_stops_at_its_largest_value():
    optimizer = jn.timed(lambda t: jn.scale(jnp.sign(t)))
    state = {**optimizer.init(0.0), "count": jnp.int32(2**31 - 1)}
    for _ in range(2):
        updates, state = optimizer.update(1.0, state)
        assert updates == 1
    assert state["count"] == 2**31 - 1


@pytest.mark.parametrize("shape", [(3, 1), (1,), (), (4,)])
def test_a_wrong_shape_is_found_without_parameters(shape):
    optimizer = jn.adam(0.1)
    with pytest.raises((ValueError, TypeError), match="leaf 'layer/w'"):
        optimizer.update(
            {"layer": {"w": jnp.ones(shape)}}, optimizer.init({"layer": {"w": jnp.ones(3)}})
        )


def test_other_mistakes_in_an_update_name_their_cause():
    optimizer = jn.adamw(0.1)
    state = optimizer.init(1.0)
    with pytest.raises(ValueError, match="needs the parameters"):
        optimizer.update(1.0, state)
    with pytest.raises(TypeError, match="gradient is complex"):
        optimizer.update(1j, state, 1.0)
    with pytest.raises(ValueError, match="not the state of these links"):
        optimizer.update(1.0, jn.sgd(0.1).init(1.0), 1.0)
    with pytest.raises(ValueError, match="leaf 'w'"):
        jn.apply_updates({"w": jnp.ones(3)}, {"w": jnp.ones((3, 1))})


@pytest.mark.parametrize("convert", [np.array, lambda x: np.array(x, float), list, jnp.array])
def test_numpy_lists_and_integer_starts_give_the_same_step(convert):
    params, grads = convert([1, 2]), convert([3, -4])
    optimizer = jn.adamw(np.float64(0.5), weight_decay=1)
    updates, _ = optimizer.update(grads, optimizer.init(params), params)
    np.testing.assert_allclose(jn.apply_updates(params, updates), [0, 1.5], atol=1e-6)


def test_a_missing_gradient_leaves_its_leaf_and_state_alone():
    optimizer, params = jn.adamw(0.1), {"a": 1.0, "b": 2.0}
    updates, state = optimizer.update({"a": 1.0, "b": None}, optimizer.init(params), params)
    assert jn.apply_updates(params, updates)["b"] == 2.0
    assert state["adam"]["numerator"]["momentum"]["b"] == 0


def test_state_can_be_narrow_on_request():
    _, state = outputs(jn.adam(0.1, mu_dtype=jnp.bfloat16), jnp.ones((2, 3)))
    assert state["adam"]["numerator"]["momentum"].dtype == jnp.bfloat16


def test_a_memory_that_starts_at_a_plain_zero_is_a_float():
    total = jn.recurrence(lambda s, g: (s + g, s + g), lambda p: 0)
    assert outputs(total, np.float32([0.25, 0.5]))[0].tolist() == [0.25, 0.75]


@pytest.mark.parametrize("name", ["adam", "adabelief", "adagrad", "lamb", "novograd", "soap"])
def test_a_parameter_moves_on_after_a_gradient_whose_square_overflows(name):
    gradients = np.full((4, 2, 2), 1e18, "float32")
    gradients[1, 0, 0] = 1e25
    steps, _ = outputs(getattr(jn, name)(0.1), gradients)
    assert np.isfinite(steps).all()
    assert abs(steps[-1, 0, 0]) > 1e-3
    gradients[1, 0, 0] = np.inf
    assert np.isnan(outputs(getattr(jn, name)(0.1), gradients)[0][1, 0, 0])
