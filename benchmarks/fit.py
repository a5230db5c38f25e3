"""``fit`` against a Python loop over a jitted, donated optax step, on the digits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_notes as jn
from benchmarks.problems import classifier_loss, digits, mlp, mlp_logits
from benchmarks.timing import cold_race, race, row, table, versus

loss = classifier_loss(mlp_logits)
adam = optax.adam(1e-3)


@jax.jit(donate_argnums=(0, 1))
def optax_step(params, state, batch):
    value, grads = jax.value_and_grad(loss)(params, batch)
    updates, state = adam.update(grads, state, params)
    return optax.apply_updates(params, updates), state, value


def optax_loop(params, data, epochs, batch_size):
    """Shuffling and slicing in NumPy is the fastest way to feed such a loop on a CPU."""
    rng = np.random.default_rng(0)
    params, state = jax.tree.map(jnp.copy, params), adam.init(params)
    for _ in range(epochs):
        order = rng.permutation(len(data[0]))
        x, y = (array[order] for array in data)
        for start in range(0, len(x), batch_size):
            batch = x[start : start + batch_size], y[start : start + batch_size]
            params, state, _ = optax_step(params, state, batch)
    return params


def fit(params, data, epochs, batch_size):
    return jn.fit(loss, params, jn.adam(1e-3), data, epochs, batch_size, progress=False)


def main():
    columns = ("optax loop", "speed-up")
    table("fit", "MLP", "Batch", "Epochs", "Warm", *columns, "Cold", *columns)
    for sizes, batch_size, epochs in [
        ((64, 32, 10), 32, 35),
        ((64, 32, 10), 1, 3),
        ((64, 32, 10), 1797, 200),
        ((64, 128, 128, 10), 32, 35),
        ((64, 2048, 2048, 10), 128, 3),
    ]:
        job = mlp(*sizes), digits(), epochs, batch_size
        runs = [functools.partial(run, *job) for run in (fit, optax_loop)]
        times = *versus(*race(*runs, rounds=11)), *versus(*cold_race(*runs))
        row("-".join(map(str, sizes)), batch_size, epochs, *times)


if __name__ == "__main__":
    main()
