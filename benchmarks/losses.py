"""Jitted value and gradient of each loss that optax has too, on a small and a large input."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from optax import losses

import jaxopt_notes as jn
from benchmarks.timing import megabytes, race, row, table, versus

# Our loss, optax's, and the kinds of the two inputs.
PAIRS = {
    "mse": (losses.squared_error, "real", "real"),
    "huber": (losses.huber_loss, "real", "real"),
    "hinge": (losses.hinge_loss, "real", "sign"),
    "multiclass_hinge": (losses.multiclass_hinge_loss, "real", "id"),
    "sigmoid_cross_entropy": (losses.sigmoid_binary_cross_entropy, "real", "bit"),
    "cross_entropy": (losses.softmax_cross_entropy_with_integer_labels, "real", "id"),
    "soft_cross_entropy": (losses.softmax_cross_entropy, "real", "distribution"),
    "kl": (lambda p, q: losses.kl_divergence(jnp.log(q), p), "distribution", "distribution"),
    "cosine_embedding": (losses.cosine_distance, "real", "real"),
}


def draw(kind, shape, seed):
    x = jnp.array(np.random.default_rng(seed).standard_normal(shape, "f"))
    kinds = {
        "real": lambda: x,
        "sign": lambda: jnp.sign(x + 1e-9),
        "bit": lambda: (x > 0).astype(float),
        "id": lambda: x.argmax(-1),
        "distribution": lambda: jax.nn.softmax(x),
    }
    return kinds[kind]()


def compare(name, shape):
    peer, *kinds = PAIRS[name]
    inputs = [draw(kind, shape, seed) for seed, kind in enumerate(kinds)]
    labels = [np.ones(shape[0])] if name == "cosine_embedding" else []
    programs = [
        jax.jit(jax.value_and_grad(f))
        for f in (lambda *x: getattr(jn.losses, name)(*x, *labels), lambda *x: peer(*x).mean())
    ]
    times = race(*[lambda p=p: jax.block_until_ready(p(*inputs)) for p in programs], rounds=11)
    memory = [p.lower(*inputs).compile().memory_analysis().temp_size_in_bytes for p in programs]
    row(name, "{:,} × {:,}".format(*shape), *versus(*times), *map(megabytes, memory))


def main(names):
    table("Losses", "Loss", "Shape", "Ours", "optax", "speed-up", "Temporary", "optax")
    for shape in (32, 10), (2048, 1000):
        for name in names:
            compare(name, shape)
    if "cross_entropy" in names:
        compare("cross_entropy", (4096, 32_000))


if __name__ == "__main__":
    main(sys.argv[1:] or PAIRS)
