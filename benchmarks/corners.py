"""Regularizers, sampled losses, ``evaluate`` and saving, against what one would write by hand.

The peers are jitted, and make none of our checks.
"""

import functools
import itertools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint

import jaxopt_notes as jn
from benchmarks.fit import mlp_loss
from benchmarks.problems import digits, mlp
from benchmarks.timing import race, row, table, versus

RNG = np.random.default_rng(0)


def normal(*shape):
    return jnp.array(RNG.standard_normal(shape, "f"))


def compare(title, size, *runs):
    row(title, size, *versus(*race(*(lambda r=r: jax.block_until_ready(r()) for r in runs))))


def regularizers(rows):
    def by_rows(x):
        return x * jnp.maximum(1 - 0.1 / jnp.linalg.norm(x, axis=1, keepdims=True), 0)

    x = normal(rows, rows)
    for name, prox in {"l1": lambda x: x - x.clip(-0.1, 0.1), "group_lasso": by_rows}.items():
        pair = functools.partial(getattr(jn.regularizers, name)(1.0).prox, step=0.1), prox
        runs = (functools.partial(jax.jit(f), x) for f in pair)
        compare(f"Prox of {name}", f"{rows:,} × {rows:,}", *runs)


def sampled(rows, classes, count=64):
    def ours(x, table, labels, key):
        return jn.losses.nce(x, labels, table, num_sampled=count, key=key)

    def plain(x, table, labels, key):
        def log_expected(ids):
            return jnp.log(count * jnp.log1p(1 / (ids + 1)) / np.log1p(classes))

        drawn = jnp.expm1(jax.random.uniform(key, (count,)) * np.log1p(classes)).astype(int)
        own = (x * table[labels]).sum(1) - log_expected(labels)
        others = x @ table[drawn].T - log_expected(drawn)
        return jnp.mean(jax.nn.softplus(-own) + jax.nn.softplus(others).sum(1))

    labels = jnp.array(RNG.integers(classes, size=rows))
    job = normal(rows, 64), normal(classes, 64), labels, jax.random.key(0)
    runs = (functools.partial(jax.jit(jax.value_and_grad(f, (0, 1))), *job) for f in (ours, plain))
    compare("NCE with its gradient", f"{rows:,} of {classes:,}", *runs)


def evaluating(copies, width):
    """The loop gives no standard error."""
    params, loss = mlp(64, width, 10), jax.jit(mlp_loss)
    x, y = (np.concatenate([part] * copies) for part in digits())

    def loop():
        starts = range(0, len(x), 256)
        return np.mean([loss(params, (x[i : i + 256], y[i : i + 256])) for i in starts])

    compare("evaluate", f"{len(x):,} rows", lambda: jn.evaluate(mlp_loss, params, (x, y)), loop)


def saving(width):
    """One step and a save, against a save of as many arrays by Orbax alone."""
    params, data = mlp(64, width, width, 10), jax.tree.map(lambda x: x[:8], digits())
    with tempfile.TemporaryDirectory() as root, orbax.checkpoint.StandardCheckpointer() as saver:
        paths = (Path(root, str(i)) for i in itertools.count())

        def ours():
            return jn.fit(mlp_loss, params, jn.adam(1e-3), data, 1, checkpoint=next(paths)).params

        def plain():
            saver.save(next(paths), [params] * 3)
            saver.wait_until_finished()

        compare("A step and a checkpoint", f"width {width:,}", ours, plain)


if __name__ == "__main__":
    table("Against code written by hand", "Work", "Size", "Ours", "Peer", "speed-up")
    regularizers(16), regularizers(2000)
    sampled(32, 1000), sampled(4096, 100_000)
    evaluating(1, 32), evaluating(50, 512)
    saving(32), saving(2048)
