"""Laws of the algebra, on random compositions."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_notes as jn
from tests.helpers import hard_gradients, outputs

pytestmark = pytest.mark.usefixtures("float64")
INPUTS = hard_gradients(steps=12)
decays = st.floats(0, 0.99)
linear = st.one_of(
    st.builds(jn.momentum, decays),
    st.builds(jn.heavy_ball, decays, st.booleans()),
    st.builds(jn.scale, st.floats(-2, 2)),
)
links = st.one_of(linear, st.builds(jn.rms_scale, decays), st.builds(jn.bias_correction, decays))


def run(transformation, inputs=INPUTS):
    return outputs(transformation, inputs)[0]


def assert_same(a, b):
    np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-10)


@given(links, links, links)
def test_chain_is_associative_composition(a, b, c):
    expected = run(c, run(b, run(a)))
    assert_same(run(jn.chain(jn.chain(a, b), c)), expected)
    assert_same(run(jn.chain(a, jn.chain(b, jn.identity(), jn.chain(), c))), expected)


@given(links, links, links)
def test_a_link_before_a_fork_distributes_over_its_branches(a, b, c):
    forked = jn.parallel(jnp.subtract, x=jn.chain(a, b), y=jn.chain(a, c))
    assert_same(run(jn.chain(a, jn.parallel(jnp.subtract, x=b, y=c))), run(forked))


@given(linear, linear)
def test_linear_pieces_commute(a, b):
    assert_same(run(jn.chain(a, b)), run(jn.chain(b, a)))


@given(st.lists(decays, min_size=12, max_size=12))
def test_a_corrected_average_of_a_constant_is_that_constant_under_any_schedule(values):
    def schedule(t):
        return jnp.array(values)[t]

    mean = jn.chain(jn.momentum(schedule), jn.bias_correction(schedule))
    assert_same(run(mean, np.full(12, 3.0)), 3.0)


@given(decays, st.floats(1e-3, 1e3))
def test_rms_scaling_ignores_the_scale_of_the_gradient(decay, factor):
    normalize = jn.rms_scale(decay, eps=0)
    assert_same(run(normalize, factor * INPUTS), run(normalize))


def test_adam_is_a_fork_and_not_a_series():
    mean = jn.chain(jn.momentum(0.9), jn.bias_correction(0.9))
    rms = jn.chain(jn.mean_square(0.999), jn.bias_correction(0.999), jn.root(eps=1e-8))
    expected = run(optax.scale_by_adam())
    assert_same(run(jn.ratio(mean, rms)), expected)
    assert not np.allclose(run(jn.chain(mean, jn.ratio(jn.identity(), rms))), expected, rtol=0.1)


def test_a_join_gets_its_branches_by_name_when_it_names_them():
    fork = jn.parallel(lambda top, bottom: top - bottom, bottom=jn.identity(), top=jn.scale(3))
    assert_same(run(fork), 2 * INPUTS)


def test_a_recurrence_can_hold_several_memories_and_start_from_the_parameter():
    delay = jn.recurrence(lambda m, x: ((m[1], x), m[0]), initial=(5.0, 7.0))
    assert_same(run(delay, np.arange(4.0)), [5, 7, 0, 1])
    start = jn.recurrence(lambda m, x: (m, m), initial=lambda param: 2 * param)
    assert_same(run(start, np.array([3.0, 4.0])), [6, 6])
