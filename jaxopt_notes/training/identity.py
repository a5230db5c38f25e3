"""What tells one run from another, so that a checkpoint is never resumed by the wrong one.

Shapes and settings are compared as text. Functions cannot be, so the loss and the optimizer are
also tried on made-up parameters. None of this depends on the start, or on the devices.
"""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import precise
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective.devices import Layout
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.training.plan import Plan
from jaxopt_notes.training.steps import Job
from jaxopt_notes.transforms import apply_updates
from jaxopt_notes.transforms.scaling import learning_rate_at

_ROUNDINGS = 1000  # by which the numbers from other hardware may differ, up to 5%


def of(plan: Plan) -> dict[str, Any]:
    """A description that JSON can hold. Its keys complete "the checkpoint is of another …"."""
    job, batches = plan.job, plan.job.objective.batches
    wide = jax.eval_shape(lambda: each(trees.widen, plan.params))
    eps = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(plan.params))
    streamed = plan.data is not None
    settings = {
        "batch_size": None if streamed else job.batch_size,
        "accumulate": plan.accumulate,
        "seed": np.asarray(jax.random.key_data(job.key)).tolist(),
        "early stopping": job.patience is not None,
        "history": plan.columns,
        "precision": str(jnp.result_type(float)),
    }
    texts = {
        "model": _shapes(trees.merge(plan.params, plan.objective.source.given)),
        "optimizer": {
            "its recipe": re.sub(r"\s+| at 0x\w+", " ", repr(plan.optimizer)),
            **_shapes(jax.eval_shape(job.optimizer.init, wide)),
        },
        "data set": {"its kind": "a stream"} if streamed else _shapes(batches.data),
        "kind of run": {name: str(value) for name, value in settings.items()},
    }
    trials = {"optimizer or schedule": _optimizer_trial(job, plan.params)}
    if not streamed:
        with jax.default_matmul_precision("highest"):
            objective = plan.objective.traced()
        trials["model, loss or data set"] = _loss_trial(objective, job.key)
    return {
        "texts": texts,
        "trials": {name: np.asarray(x, float).tolist() for name, x in trials.items()},
        "tolerance": min(0.05, _ROUNDINGS * max(eps, float(np.finfo(np.float32).eps))),
    }


def difference(stored: dict[str, Any], given: dict[str, Any]) -> str | None:
    """The first thing that differs, in words."""
    for part, new in given["texts"].items():
        old = stored["texts"][part]
        for name in {**new, **old}:
            if old.get(name) != new.get(name):
                there, here = old.get(name, "missing"), new.get(name, "missing")
                return f"{part}: {name} is {there} there, but {here} here"
    for part, new in given["trials"].items():
        if not np.allclose(stored["trials"][part], new, given["tolerance"], 0, equal_nan=True):
            return f"{part}: the shapes agree, but a trial gives other numbers"
    return None


def _shapes(tree: Tree) -> dict[str, str]:
    return {
        f"'{trees.name_of(path)}'": f"{jax.dtypes.canonicalize_dtype(x.dtype, True)}{list(x.shape)}"
        for path, x in jax.tree.leaves_with_path(tree)
        if hasattr(x, "shape")
    }


def _made_up(layout: Layout, params: Tree, salt: int) -> Tree:
    """Parameters that look random, of the size that a network would start with."""
    salts = iter(range(salt << 16, (salt + 1) << 16))

    def noise(x: jax.Array) -> jax.Array:
        bits = trees.scrambled(trees.scrambled(jnp.arange(x.size, dtype=np.uint32)) + next(salts))
        fan = x.size // max(x.shape[-1], 1) if x.ndim > 1 else 1
        values = (bits.reshape(x.shape) / 2.0**31 - 1) / max(fan, 1) ** 0.5
        return values.astype(trees.widen(x).dtype)

    return layout.like_params(each(noise, params))


@precise
def _loss_trial(objective: Objective, key: jax.Array) -> jax.Array:
    """The means over the batches of the loss, and of its gradient's norm."""
    params = _made_up(objective.layout, objective.params, 1)

    def loss(x: Tree, state: Any, batch: Tree) -> jax.Array:
        return objective.on(x, state, batch, key if objective.takes_key else None)[0][0]

    def on(state: Any, batch: Tree, _: None) -> tuple[jax.Array, Any]:
        value, grads = jax.value_and_grad(loss)(params, state, batch)
        return jnp.array([value, trees.norm(grads)], float), state

    return objective.layout.replicated(objective.average(on)[0])


@precise
def _optimizer_trial(job: Job, params: Tree) -> jax.Array:
    """The lengths of a few steps on a bowl, and the learning rate far ahead."""
    center = _made_up(job.objective.layout, params, 2)

    def bowl(x: Tree) -> jax.Array:
        way = each(jnp.subtract, x, center)
        return trees.dot(way, way).astype(float) / 2

    def step(carry: tuple[Tree, Any], size: jax.Array) -> tuple[tuple[Tree, Any], jax.Array]:
        x, state = carry
        grads = each(lambda x, c: trees.in_precision_of(size, x) * (x - c), x, center)
        extras = {"value": bowl(x), "grad": grads, "value_fn": bowl, "full_value_fn": bowl}
        updates, state = job.optimizer.update(grads, state, x, **extras)
        return (apply_updates(x, updates), state), trees.norm(updates).astype(float)

    x = _made_up(job.objective.layout, params, 1)
    lengths = jax.lax.scan(step, (x, job.optimizer.init(x)), jnp.array([1, 0.1, 3, 0.01]))[1]
    rates = jax.vmap(lambda t: learning_rate_at(job.optimizer, t))(4 ** jnp.arange(13))
    return job.objective.layout.replicated(jnp.concatenate([lengths, rates + 1e-3 * rates.max()]))
