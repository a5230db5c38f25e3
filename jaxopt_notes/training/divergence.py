"""Whether a run whose numbers stayed finite has blown up all the same."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective.batches import Batches
from jaxopt_notes.training.state import Job, Model
from jaxopt_notes.training.steps import FULL

_GROWTH = 1e3
_SAMPLED_BATCHES = 64


def has_grown(loss: Any, start: Any) -> Any:
    return loss - start > _GROWTH * abs(start)


@compiled
def has_diverged(job: Job, batches: Batches, start: Tree, final: Model) -> jax.Array:
    """The losses are compared on the same rows, since one batch can by chance lie far below all.

    The last must also exceed that of all-zero parameters. Otherwise a start at a perfect fit would
    diverge with the first noise or penalty.
    """
    objective = job.objective.with_model(None, final.state)
    count = batches.lengths[-1] // batches.size
    indices = jnp.arange(0, count, -(-count // _SAMPLED_BATCHES))
    key = job.key if objective.takes_key else None

    def loss(which: jax.Array) -> jax.Array:
        params = each(
            lambda x, y: jnp.where(which == 2, y, which * trees.widen(x)), start, final.params
        )

        def on(rows: Tree) -> jax.Array:
            return objective.over(Batches.of(rows, job.batch_size)).mean(params, key)[0].value

        return jax.lax.map(lambda index: batches.apply(on, index, among=FULL), indices).mean()

    at_zero, first, last = jax.lax.map(loss, jnp.arange(3))
    return job.layout.replicated(has_grown(last, first) & ~(last <= at_zero))
