"""``fit`` against a Python loop over a jitted, donated optax step. Arguments name the parts to run.

Both sides use Adam, see the same batches' shapes, and leave the caller's parameters usable. On the
digits, optax also runs as one program with ``lax.scan``, which drops each epoch's last short batch.
"""

import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_notes as jn
from benchmarks import bert
from benchmarks.problems import classifier_loss, digits, mlp, mlp_logits
from benchmarks.timing import (
    against,
    cold_race,
    megabytes,
    memory,
    race,
    row,
    seconds,
    table,
    versus,
)

mlp_loss = classifier_loss(mlp_logits)
adam = optax.adam(1e-3)
PEER = "optax loop", "speed-up"


@jax.jit(static_argnums=0, donate_argnums=(1, 2))
def optax_step(loss, params, state, fixed, batch):
    value, grads = jax.value_and_grad(lambda x: loss(x | fixed if fixed else x, batch))(params)
    updates, state = adam.update(grads, state, params)
    return optax.apply_updates(params, updates), state, value


def batches_of(data, size, epoch):
    """Shuffling and slicing in NumPy is the fastest way to feed such a loop on a CPU."""
    order = np.random.default_rng(epoch).permutation(len(data[0]))
    x, y = (array[order] for array in data)
    return ((x[i : i + size], y[i : i + size]) for i in range(0, len(x), size))


def optax_loop(loss, params, data, epochs, batch_size, only=None):
    fixed = only and {name: x for name, x in params.items() if name not in only}
    params = jax.tree.map(jnp.copy, {name: params[name] for name in only} if only else params)
    state = adam.init(params)
    for epoch in range(epochs):
        for batch in batches_of(data, batch_size, epoch):
            params, state, _ = optax_step(loss, params, state, fixed, batch)
    return params


@jax.jit(static_argnums=0)
def scanned(loss, params, data, batches):
    def step(carry, rows):
        *carry, value = optax_step(loss, *carry, None, tuple(x[rows] for x in data))
        return tuple(carry), value

    return jax.lax.scan(step, (params, adam.init(params)), batches)[0][0]


def optax_scan(loss, params, data, epochs, batch_size):
    rng, rows = np.random.default_rng(0), len(data[0])
    orders = [rng.permutation(rows)[rows % batch_size :] for _ in range(epochs)]
    return scanned(loss, params, data, np.int32(orders).reshape(-1, batch_size))


def fit(loss, params, data, epochs, batch_size, only=None):
    return jn.fit(loss, params, jn.adam(1e-3), data, epochs, batch_size, only=only).params


def fit_on_a_stream(loss, params, data, epochs, batch_size):
    return fit(loss, params, lambda epoch: batches_of(data, batch_size, epoch), epochs, None)


def networks():
    peers = "optax loop", "optax scan"
    table("On the digits", "MLP", "Batch", "Epochs", "Warm", *peers, "Stream", "Cold", *peers)
    for sizes, batch_size, epochs in [
        ((64, 32, 10), 32, 35),
        ((64, 32, 10), 32, 350),
        ((64, 32, 10), 1, 3),
        ((64, 32, 10), 1797, 200),
        ((64, 128, 128, 10), 32, 35),
        ((64, 512, 512, 10), 32, 6),
        ((64, 2048, 2048, 10), 128, 3),
    ]:
        job = mlp_loss, mlp(*sizes), digits(), epochs, batch_size
        ways = fit, optax_loop, optax_scan, fit_on_a_stream
        runs = [functools.partial(run, *job) for run in ways]
        *warm, streamed = race(*runs, rounds=5)
        times = (
            *against(*warm),
            versus(streamed, warm[1])[2],
            *against(*cold_race(*runs[:3], rounds=2)),
        )
        row("-".join(map(str, sizes)), batch_size, epochs, *times)


def residual_logits(layers, x):
    x = x[:, 20:36]
    for layer in layers:
        x = x + jnp.tanh(x @ layer["w"] + layer["b"]) / len(layers)
    return x


def leaves(counts=(4, 20, 200, 2000)):
    table("A residual network of width 16, for 560 steps", "Leaves", "Cold", *PEER, "Warm", *PEER)
    data, loss = tuple(x[:1792] for x in digits()), classifier_loss(residual_logits)
    for count in counts:
        job = loss, mlp(*[16] * (count // 2 + 1)), data, 10, 32
        runs = [functools.partial(run, *job) for run in (fit, optax_loop)]
        cold = cold_race(*runs) if count < 1000 else [*map(seconds, runs)]  # which also warms up
        row(f"{count:,}", *versus(*cold), *versus(*race(*runs, rounds=3, warm_up=1)))


def fine_tuning(train, dtype, only):
    """In a process of its own: the cold time, the warm time, and the peak memory with the model."""
    data, before = bert.sentences(96), memory("VmRSS")
    params = bert.with_adapter(bert.load(dtype)) if only else bert.load(dtype)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
    run = functools.partial(train, bert.loss, params, data, 1, 8, only)
    cold, peak = seconds(run), memory("VmHWM") - before
    return cold, min(seconds(run) for _ in range(3)), peak


def pretrained():
    table(
        "MiniLM, 12 steps of 8 × 32 tokens",
        "Trained",
        "Cold",
        *PEER,
        "Warm",
        *PEER,
        "Memory",
        PEER[0],
    )
    for name, *options in [
        ("all 90 MB", "float32", None),
        ("LoRA", "float32", ["lora", "head"]),
        ("LoRA, on bfloat16", "bfloat16", ["lora", "head"]),
    ]:
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as pool:
            ours, loop = (pool.submit(fine_tuning, x, *options).result() for x in (fit, optax_loop))
        times = *versus(ours[0], loop[0]), *versus(ours[1], loop[1])
        row(name, *times, megabytes(ours[2]), megabytes(loop[2]))


if __name__ == "__main__":
    for part in networks, leaves, pretrained:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
