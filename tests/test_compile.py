import gc
import weakref

import jax.numpy as jnp

import jaxopt_notes as jn
from jaxopt_notes._core.compilation import compiled
from tests.helpers import compilations


def test_old_programs_are_dropped_with_the_closures_that_they_hold():
    x, alive = jnp.ones(2), weakref.WeakSet()
    for factor in range(40):

        def loss(x, factor=factor):
            return factor * x @ x

        alive.add(loss)
        assert (jn.hessian(loss, x) @ x)[0] == 2 * factor
    gc.collect()
    assert len(alive) <= 32


def test_programs_for_old_shapes_are_dropped_and_recent_ones_kept():
    double, vectors = compiled(lambda x: 2 * x), [jnp.ones(n) for n in range(1, 41)]
    for x in vectors:
        double(x)
    with compilations() as seen:
        double(vectors[-20])
        assert not seen
        double(vectors[0])
        assert seen
