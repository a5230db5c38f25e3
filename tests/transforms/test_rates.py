import jax
import numpy as np
import optax
import pytest

import jaxopt_notes as jn
from jaxopt_notes.transforms.scaling import learning_rate_at

FALLING = optax.linear_schedule(1.0, 0.0, 4)


@pytest.mark.parametrize(
    ("optimizer", "rates"),
    [
        (jn.packed(jn.adam(0.5)), [0.5, 0.5, 0.5]),
        (jn.chain(optax.clip(1.0), jn.adam(FALLING)), [1, 0.75, 0.5]),
        (jn.proximal(jn.sgd(FALLING), jn.regularizers.l1(1.0)), [1, 0.75, 0.5]),
        (jn.schedule_free_sgd(1.0, warmup_steps=2), [0, 0.5, 1]),
        (jn.switch(jn.sgd(0.25), jn.sgd(FALLING), at=1), [0.25, 1, 0.75]),
        (jn.partition({"a": jn.frozen(), "b": jn.sgd(0.5)}), [0.5, 0.5, 0.5]),
        (jn.partition({"a": jn.sgd(FALLING), "b": jn.sgd(0.5)}), [np.nan, np.nan, 0.5]),
        (jn.swats(), [np.nan] * 3),
        (optax.adam(0.5), [np.nan] * 3),
    ],
)
def test_the_rate_at_a_traced_step(optimizer, rates):
    found = jax.jit(jax.vmap(lambda step: learning_rate_at(optimizer, step)))(np.arange(3))
    np.testing.assert_array_equal(found, rates)
