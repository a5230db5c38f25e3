import gc
import weakref

import jax.numpy as jnp
import numpy as np

import jaxopt_notes as jn
from jaxopt_notes._core import compilation
from tests.helpers import compilations


def test_no_program_keeps_a_closure_or_its_data_alive():
    x, alive = jnp.ones(3), []
    for size in range(2, 6):
        data = jnp.ones((size, 3))

        def loss(x, data=data):
            return (data @ x) @ (data @ x)

        alive += weakref.ref(loss), weakref.ref(data)
        assert (jn.hessian(loss, x) @ x)[0] == 6 * size
    del loss, data
    gc.collect()
    assert [ref() for ref in alive] == [None] * 8


def test_all_functions_share_one_budget_in_which_recent_programs_are_kept(monkeypatch):
    monkeypatch.setattr(compilation, "_EQUATIONS_KEPT", 12 * 201)
    double, negate = compilation.compiled(lambda x: 2 * x), compilation.compiled(lambda x: -x)
    vectors = [np.ones(n, "float32") for n in range(1, 11)]
    for fn in double, negate:
        for x in vectors:
            fn(x)
    with compilations() as seen:
        negate(vectors[0]), double(vectors[-1])
        assert not seen
        double(vectors[0])
        assert seen
