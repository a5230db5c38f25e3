import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_notes as jn


def rastrigin(x):
    return jnp.sum(x * x + 10 - 10 * jnp.cos(2 * np.pi * x))


def ackley(x):
    bowl = 20 - 20 * jnp.exp(-0.2 * jnp.sqrt(jnp.mean(x * x)))
    return bowl + np.e - jnp.exp(jnp.mean(jnp.cos(2 * np.pi * x)))


@pytest.mark.parametrize(
    ("f", "bounds"), [(rastrigin, (-5.12, 5.12)), (ackley, (-20, 32.768)), (rastrigin, None)]
)
def test_the_global_minimum_in_ten_dimensions(f, bounds):
    values = [jn.anneal(f, np.full(10, 4.0), bounds=bounds, seed=seed).value for seed in range(10)]
    assert np.sum(np.array(values) < 1e-3) >= 9


def test_bounds_hold_for_every_evaluation():
    def f(p):
        inside = (p["x"] >= 1) & (p["y"] <= 0)
        return jnp.where(inside, p["x"] ** 2 + (p["y"] + 2) ** 2, -1.0)

    bounds = {"x": 1, "y": -np.inf}, {"x": 5, "y": 0}
    found = jn.anneal(f, {"x": 9, "y": 0}, bounds=bounds, cooling="linear", steps=500)
    assert found.params == pytest.approx({"x": 1, "y": -2}, abs=1e-2)
    assert found.value == pytest.approx(1, abs=1e-3)
    with pytest.raises(ValueError, match="leave no room"):
        jn.anneal(f, {"x": 0, "y": 0}, bounds=(1, 0))


def test_a_tour_with_a_move_of_ones_own():
    cities = jnp.exp(2j * np.pi * jnp.arange(12) / 12)

    def length(order):
        return abs(cities[order] - cities[jnp.roll(order, 1)]).sum()

    def swap(key, order):
        pair = jax.random.randint(key, (2,), 0, 12)
        return order.at[pair].set(order[pair[::-1]])

    found = jn.anneal(length, np.random.default_rng(0).permutation(12), move=swap, steps=2000)
    assert found.value == pytest.approx(24 * np.sin(np.pi / 12))
    assert sorted(found.params) == list(range(12))


def test_nan_regions_are_avoided_and_a_nan_start_is_reported():
    def search(start):
        return jn.anneal(lambda x: x - jnp.log(x), start, polish=False, steps=500)

    found = jax.vmap(search)(jnp.array([5.0, -1.0]))
    assert found.params[0] == pytest.approx(1, abs=1e-2)
    np.testing.assert_array_equal(found.status, [jn.Status.SUCCESS, jn.Status.NON_FINITE])
