"""A sweep over 16 rates and 5-fold cross-validation, against loops over a jitted optax step.

The model is an MLP 64-32-10 on the digits, with Adam and batches of 32. Everyone measures the
validation loss after each epoch. The loops donate their buffers and slice their batches in NumPy,
which is the fastest way to feed them on a CPU. The last peers are ``fit`` itself under ``jax.jit``
and ``jax.vmap``, which shows what a sweep gains by its recording and its threads. A sweep gets a
new function at each call, as in a cell that is run again; the kept peers are jitted only once.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_notes as jn
from benchmarks.problems import classifier_loss, digits, mlp, mlp_logits
from benchmarks.timing import cold_race, duration, race, row, table

loss = classifier_loss(mlp_logits)
START, DATA = mlp(64, 32, 10), digits()
TRAIN, VALIDATION = jn.split(DATA)
EPOCHS = 50
RATES = np.geomspace(1e-4, 1e-1, 16).tolist()
FOLD = np.random.default_rng(0).permutation(len(DATA[0])) % 5
FOLDS = [[tuple(x[rows] for x in DATA) for rows in (k != FOLD, k == FOLD)] for k in range(5)]


def step(params, state, batch, rate):
    value, grads = jax.value_and_grad(loss)(params, batch)
    updates, state = optax.adam(rate).update(grads, state, params)
    return optax.apply_updates(params, updates), state, value


init = optax.adam(1.0).init
jitted = functools.partial(jax.jit, donate_argnums=(0, 1))
shared_step, validate = jitted(step), jax.jit(loss)


def loop(step, validate, params, state, train, validation, epochs, axis=0):
    rng, validation = np.random.default_rng(0), jax.device_put(validation)
    rows, lead = train[1].shape[axis], (slice(None),) * axis
    for _ in range(epochs):
        order = rng.permutation(rows)
        x, y = (array.take(order, axis) for array in train)
        for start in range(0, rows, 32):
            window = (*lead, slice(start, start + 32))
            params, state, _ = step(params, state, (x[window], y[window]))
        found = validate(params, validation)
    return found


def usual(jobs, epochs):
    """Each run makes its optimizer and jits its step, as a function train(rate, data) does."""
    return [
        loop(jitted(functools.partial(step, rate=rate)), validate, *fresh(), *data, epochs)
        for rate, data in jobs
    ]


def careful(jobs, epochs):
    """One jitted step for all runs, with the rate as an argument."""

    def at(rate):
        return lambda *arguments: shared_step(*arguments, rate)

    return [loop(at(jnp.float32(rate)), validate, *fresh(), *data, epochs) for rate, data in jobs]


def fresh(copies=None):
    if copies is None:
        return jax.tree.map(jnp.copy, START), init(START)
    return jax.tree.map(lambda x: jnp.array(np.stack([x] * copies)), (START, init(START)))


rates_step = jitted(lambda *a: jax.vmap(step, (0, 0, None, 0))(*a, jnp.array(RATES)))
rates_validate = jax.jit(jax.vmap(loss, (0, None)))
folds_step = jitted(jax.vmap(functools.partial(step, rate=1e-3)))
folds_validate = jax.jit(jax.vmap(loss))


def vmapped_rates(epochs):
    return loop(rates_step, rates_validate, *fresh(16), TRAIN, VALIDATION, epochs)


def vmapped_folds(epochs):
    """It drops the rows that make the folds uneven."""
    data = jax.tree.map(lambda *xs: np.stack([x[: min(map(len, xs))] for x in xs]), *FOLDS)
    return loop(folds_step, folds_validate, *fresh(5), *data, epochs, axis=1)


def trainer(epochs):
    return lambda rate: jn.fit(loss, START, jn.adam(rate), TRAIN, epochs, validation=VALIDATION)


def sweep(epochs):
    return jn.sweep(trainer(epochs), rate=RATES, progress=False).validation_loss


def fit_under_jit(epochs):
    return [*map(jax.jit(trainer(epochs)), RATES)]


def fit_under_vmap(epochs):
    return jax.vmap(trainer(epochs))(jnp.array(RATES))


@functools.cache
def kept(epochs, transform=lambda f: f):
    return jax.jit(transform(trainer(epochs)))


def kept_jit(epochs):
    return [*map(kept(epochs), RATES)]


def kept_vmap(epochs):
    return kept(epochs, jax.vmap)(jnp.array(RATES))


def cross_validate(epochs):
    return jn.cross_validate(loss, START, jn.adam(1e-3), DATA, epochs, progress=False)


def main():
    peers = "Usual loop", "Loop with one jitted step", "Hand-vmapped loop"
    peers += "jit", "vmap", "Kept jit", "Kept jit of vmap"
    table(f"Model selection, {EPOCHS} epochs", "Work", "Compile time", "Ours", *peers)
    rates, folds = [(rate, (TRAIN, VALIDATION)) for rate in RATES], [(1e-3, x) for x in FOLDS]
    for name, ours, jobs, others in [
        (
            "16 rates",
            sweep,
            rates,
            [vmapped_rates, fit_under_jit, fit_under_vmap, kept_jit, kept_vmap],
        ),
        ("5 folds", cross_validate, folds, [vmapped_folds]),
    ]:
        loops = [functools.partial(kind, jobs) for kind in (usual, careful)]
        runs = [functools.partial(run, EPOCHS) for run in (ours, *loops, *others)]
        report(name, "included", cold_race(*runs, rounds=2))
        report(name, "second call", race(*runs, rounds=2, warm_up=1))


def report(name, kind, times):
    ours, *peers = times
    row(name, kind, duration(ours), *(f"{duration(t)} ({t / ours:.1f}×)" for t in peers))


if __name__ == "__main__":
    main()
