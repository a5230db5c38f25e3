"""A noisy linear regression that the training tests share."""

import jax
import numpy as np

import jaxopt_notes as jn

rng = np.random.default_rng(0)
X = rng.standard_normal((70, 4)).astype("float32")
Y = (X @ [1, -2, 3, 0] + rng.standard_normal(70)).astype("float32")
TRAIN, VALIDATION = (X[:50], Y[:50]), (X[50:], Y[50:])
START = {"w": np.zeros(4, "float32"), "b": np.float32(0)}


def errors(params, batch):
    return batch[0] @ params["w"] + params["b"] - batch[1]


def loss(params, batch):
    return (errors(params, batch) ** 2).mean()


def absolute_error(params, batch):
    return abs(errors(params, batch)).mean()


def noisy_loss(params, batch, key, training):
    return loss(params, (batch[0] + training * 0.1 * jax.random.normal(key, (4,)), batch[1]))


def stream(data, size):
    return lambda: (
        (data[0][i : i + size], data[1][i : i + size]) for i in range(0, len(data[0]), size)
    )


def resumable(**changes):
    """A run with every kind of state: moments, a count, keys, an order and a best epoch."""
    arguments = {"loss": noisy_loss, "params": START, "optimizer": jn.adam(0.05), "data": TRAIN}
    arguments |= {"epochs": 8, "batch_size": 16, "validation": VALIDATION, "patience": 5}
    return jn.fit(**arguments | changes)
