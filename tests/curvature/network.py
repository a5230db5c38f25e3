"""A small classifier, and its Hessian by ``jax.hessian``."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxopt_notes as jn

rng = np.random.default_rng(0)
X = rng.standard_normal((53, 6))
DATA = X, (X[:, 0] * X[:, 1] > 0) + (rng.random(53) > 0.7).astype(int)


def start(hidden=14, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"w1": (6, hidden), "b1": (hidden,), "w2": (hidden, 3), "b2": (3,)}
    return {name: 0.5 * rng.standard_normal(shape) for name, shape in shapes.items()}


def logits(params, batch):
    return jnp.tanh(batch[0] @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def loss(params, batch):
    return jn.losses.cross_entropy(logits(params, batch), batch[1])


def flat(tree):
    return np.asarray(ravel_pytree(tree)[0])


def exact_hessian(params, loss=loss):
    with jax.enable_x64():
        x, unravel = ravel_pytree(jax.tree.map(lambda leaf: np.asarray(leaf, float), params))
        return np.asarray(jax.jit(jax.hessian(lambda x: loss(unravel(x), DATA)))(x))
