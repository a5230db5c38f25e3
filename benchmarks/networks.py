"""Three digit classifiers, each written once for both JAX and torch."""

import functools
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxopt_notes as jn
from benchmarks.problems import classifier_loss, digits

JAX = SimpleNamespace(
    tanh=jnp.tanh,
    softmax=jax.nn.softmax,
    conv=functools.partial(jax.lax.conv, window_strides=(1, 1), padding="SAME"),
)
TORCH = SimpleNamespace(
    tanh=torch.tanh,
    softmax=lambda x: torch.softmax(x, -1),
    conv=functools.partial(torch.nn.functional.conv2d, padding=1),
)


def mlp(ops, params, x):
    w1, b1, w2, b2, w3, b3 = params
    return ops.tanh(ops.tanh(x @ w1 + b1) @ w2 + b2) @ w3 + b3


def cnn(ops, params, x):
    k1, k2, w, b = params
    x = ops.tanh(ops.conv(ops.tanh(ops.conv(x.reshape(-1, 1, 8, 8), k1)), k2))
    return x.reshape(len(x), -1) @ w + b


def transformer(ops, params, x):
    """Each row of an image is a token."""
    embed, position, *blocks, head = params
    x = x.reshape(-1, 8, 8) @ embed + position
    for query, key, value, up, down in (blocks[:5], blocks[5:]):
        x = x + ops.softmax((x @ query) @ (x @ key).mT / 32**0.5) @ (x @ value)
        x = x + ops.tanh(x @ up) @ down
    return x.mean(1) @ head


BLOCK = [(32, 32), (32, 32), (32, 32), (32, 64), (64, 32)]
# The function, the parameters' shapes, and how many rows of the digits it sees.
NETWORKS = {
    "MLP": (mlp, [(64, 256), (256,), (256, 256), (256,), (256, 10), (10,)], 1797),
    "CNN": (cnn, [(8, 1, 3, 3), (16, 8, 3, 3), (1024, 10), (10,)], 256),
    "Transformer": (transformer, [(8, 32), (8, 32), *BLOCK, *BLOCK, (32, 10)], 256),
}


def trained(name):
    """The loss, the parameters after a few epochs, and the data."""
    network, shapes, rows = NETWORKS[name]
    rng = np.random.default_rng(0)
    fans = [math.prod(shape[1:]) if len(shape) == 4 else shape[0] for shape in shapes]
    params = [rng.standard_normal(s, "f") / fan**0.5 for s, fan in zip(shapes, fans, strict=True)]
    loss = classifier_loss(functools.partial(network, JAX))
    data = tuple(jnp.array(x[:rows]) for x in digits())
    return loss, jn.fit(loss, params, jn.adam(1e-3), data, epochs=10, progress=False).params, data


class TorchTwin(torch.nn.Module):
    def __init__(self, name, params):
        super().__init__()
        self.network = NETWORKS[name][0]
        self.weights = torch.nn.ParameterList(torch.tensor(np.array(x)) for x in params)

    def forward(self, x):
        return self.network(TORCH, list(self.weights), x)
