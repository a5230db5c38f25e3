"""One step on batches of different lengths, which cannot be joined. Each shape has one program."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled, in_place
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective import means
from jaxopt_notes._objective.batches import Batches, rows_in
from jaxopt_notes._objective.means import Need
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.training import steps
from jaxopt_notes.training.chunks import stepped, stepping
from jaxopt_notes.training.state import Job, Model, Progress
from jaxopt_notes.training.steps import Gradient

_REFUSAL = "accumulate cannot combine batches of different lengths, because {}; pad them alike"


def step(jobs: list[Job], progress: Progress, batches: list[Tree]) -> Progress:
    """Each job has the loss traced for its batch."""
    structures = [job.objective.structure for job in jobs]
    if any(Need.VALUE in structure.needs for structure in structures):
        raise ValueError(_REFUSAL.format("the loss is not linear in its means"))
    means.check_alike(structures)
    rows = sum(map(rows_in, batches))
    parts = [(job, batch, rows_in(batch) / rows) for job, batch in zip(jobs, batches, strict=True)]
    weights = None
    if any(structures[0].needs):
        for job, batch, share in parts:
            weights = _add_weights(job, progress, batch, share, weights)
    # The update needs no loss, and without one its program serves all shapes.
    plain = jobs[0]._replace(objective=Objective(None, {}, None, jobs[0].layout), batch_size=None)
    total = _nothing(plain, progress.model)
    for index, (job, batch, share) in enumerate(parts):
        total = in_place(_add_gradient, job)(total, progress, batch, share, weights, index)
    return stepped(plain, in_place(stepping, plain, _update, None), progress, total)


@compiled
def _add_weights(job: Job, progress: Progress, batch: Tree, share: float, total: Any) -> Any:
    objective = job.objective.over(Batches.of(batch, None)).with_model(None, progress.model.state)
    wanted = objective.structure.to_pool(ragged=True)
    sums = objective.sums(progress.model.params, steps.key_of(job, progress), wanted)
    weights = [x and share * x.weight for x in sums]
    return job.layout.replicated(weights if total is None else each(jnp.add, total, weights))


@compiled
def _nothing(job: Job, model: Model) -> Gradient:
    zeros, states = each(jnp.zeros_like, model.params), jax.tree.map(jnp.copy, model[1:])
    return job.layout.like_params(
        Gradient(zeros, jnp.zeros(1 + len(job.tallied)), jnp.zeros(()), states)
    )


def _add_gradient(
    job: Job, total: Gradient, progress: Progress, batch: Tree, share: Any, weights: Any, index: Any
) -> Gradient:
    objective = job.objective.over(Batches.of(batch, None))
    objective = dataclasses.replace(objective, weights=weights and each(trees.nonzero, weights))
    key = steps.key_of(job, progress)
    progress = progress._replace(model=Model(progress.model.params, *total.states))
    found = steps.gradient(
        job, progress, objective, None if key is None else jax.random.fold_in(key, index)
    )
    grads, averages = each(lambda sum, x: sum + share * x, total[:2], found[:2])
    return job.layout.like_params(Gradient(grads, averages, total.rows + found.rows, found.states))


def _update(job: Job, _: None, progress: Progress, total: Gradient) -> Progress:
    def refuse(params: Tree, full_value_fn: Any = None) -> NoReturn:
        raise ValueError(_REFUSAL.format("the optimizer calls the loss"))

    return steps.update(job, progress, total, value_fn=refuse).placed(job.layout)
