"""Runs whose checkpoints are kept in ``tests/fixtures``, as each released format wrote them."""

import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_notes as jn
from tests.training.line import START, TRAIN, VALIDATION, absolute_error, errors, loss, stream


def _weighted(params, batch):
    return jn.losses.mse(errors(params, batch), 0 * batch[1], weights=1.0 + (batch[1] > 0))


def _counting(model, batch):
    return loss(model.params, batch), model.state + 1


def _interrupted(epoch):
    for index, batch in enumerate(stream(TRAIN, 10)()):
        if (epoch, index) == (2, 3):
            raise KeyboardInterrupt
        yield batch


_HALF = {name: jnp.asarray(x, jnp.bfloat16) for name, x in START.items()}
_FROZEN = jn.chain(jn.heavy_ball(0.5), jn.partition({"b": jn.frozen(), "*": jn.sgd(0.01)}))
RUNS = {
    "optax": {"optimizer": optax.adamw(optax.cosine_decay_schedule(0.1, 20)), "accumulate": 2},
    "half": {"params": _HALF, "penalty": jn.regularizers.l1(0.1), "validation": VALIDATION},
    "frozen": {"optimizer": _FROZEN, "metrics": {"error": absolute_error}},
    "stateful": {"loss": _counting, "params": jn.Stateful(START, np.int32(0))},
    "average": {"optimizer": jn.schedule_free_sgd(0.05), "validation": VALIDATION, "patience": 9},
    "search": {"optimizer": jn.lbfgs(), "batch_size": None},
    "weighted": {"loss": _weighted, "batch_size": None},
    "compressed": {"optimizer": jn.compressed(jn.rmsprop(0.01, centered=True, momentum=0.5))},
    "stream": {"data": stream(TRAIN, 10)},
}


def train(name, **changes):
    arguments = {"loss": loss, "params": START, "optimizer": jn.adam(0.05), "data": TRAIN}
    return jn.fit(**arguments | {"epochs": 5, "batch_size": 16} | RUNS[name] | changes)


def begin(name, directory):
    """Stop early: after three epochs, or for the stream in the middle of the third."""
    changes = {"data": _interrupted} if name == "stream" else {"epochs": 3}
    return train(name, checkpoint=directory, checkpoint_every=9, **changes)
