"""Models and data that several suites use."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits


def digits():
    images, labels = load_digits(return_X_y=True)
    return (images / 16).astype(np.float32), labels.astype(np.int32)


def mlp(*sizes):
    rng = np.random.default_rng(0)
    return [
        {"w": jnp.array(rng.standard_normal((m, n), "f") / m**0.5), "b": jnp.zeros(n)}
        for m, n in itertools.pairwise(sizes)
    ]


def mlp_logits(layers, x):
    for layer in layers[:-1]:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


def classifier_loss(logits_of):
    """The same loss for us and for the peers, so that only the thing under test differs."""

    def loss(params, batch):
        logits = logits_of(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return loss
