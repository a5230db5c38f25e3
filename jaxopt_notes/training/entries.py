"""An entry in the history: what is measured for it, and whether it is the best so far."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.curvature.evidence import spectrum_ends
from jaxopt_notes.curvature.stability import followed
from jaxopt_notes.training.state import Best, Job, Model, Progress, Stopping, Tally
from jaxopt_notes.transforms.scaling import learning_rate_at

Entry = dict[str, Any]
"""A number for each column of the history. A ``step`` of −1 marks one that was not made."""


def scores_of(objective: Objective, sums: Any = None) -> Entry:
    return objective.layout.replicated(objective.mean(objective.params, sums=sums)[0])


def record(job: Job, progress: Progress, scores: Entry | None = None) -> tuple[Progress, Entry]:
    """Make an entry. ``scores`` are given if they come from a stream."""
    model, position = progress.evaluated, progress.position
    if scores is None:
        scores = {} if job.scores is None else scores_of(job.scores.with_model(*model[:2]))
    (norms, rows), sums = progress.tally.sums[:2], progress.tally.sums[2:]
    squares = progress.tally.squares.sum()
    finite = (
        progress.finite
        & (rows > 0)
        & trees.all_finite(trees.joined(trees.float_arrays(model.narrowed(job.dtypes))))
    )
    names = ["train_loss", *(f"metrics/{name}" for name in job.tallied)]
    entry = {
        "step": jnp.where(finite, position.steps, -1),
        "gradient_norm": trees.sqrt(squares / trees.nonzero(norms)),
        "learning_rate": learning_rate_at(job.optimizer, position.steps - 1),
        **dict(zip(names, sums / trees.nonzero(rows), strict=True)),
        **_eigenvalues(job, model),
        **scores,
    }
    if job.probe is not None:
        entry["sharpness"], entry["largest_rate"], sharpest = _stability(job, progress)
        progress = progress._replace(sharpest=sharpest)
    best = progress.best
    if best is not None and job.stopping is not None:
        challenged = _challenged(best, job.stopping, model, entry, position.entries)
        best = optax.tree.where(finite, challenged, best)
    spoils_epoch = progress.finite & ~finite & (position.batches == 0)
    position = position._replace(
        epochs=position.epochs - spoils_epoch,
        unrecorded=jnp.int32(0),
        entries=position.entries + finite,
    )
    progress = progress._replace(
        best=best, tally=Tally.empty(job), position=position, finite=finite
    )
    return progress, job.layout.replicated(entry)


def _eigenvalues(job: Job, model: Model) -> Entry:
    if job.curvature is None:
        return {}
    with jax.default_matmul_precision("highest"):
        ends = spectrum_ends(job.curvature.with_model(*model[:2]), job.key).astype(float)
    return {"smallest_eigenvalue": ends[0], "largest_eigenvalue": ends[1]}


def _stability(job: Job, progress: Progress) -> tuple[jax.Array, ...]:
    """At the parameters that the optimizer steps from."""
    assert job.probe is not None
    assert progress.sharpest is not None
    objective, response = job.probe
    params, state, _ = progress.model
    key = jax.random.fold_in(job.key, progress.position.steps)
    with jax.default_matmul_precision("highest"):
        found = response(progress.optimizer, params)
        *numbers, direction = followed(
            objective.with_model(params, state), found, progress.sharpest, key
        )
    return *(x.astype(float) for x in numbers), direction


def _challenged(best: Best, stopping: Stopping, model: Model, entry: Entry, index: Any) -> Best:
    """NaN is no improvement. Until some value is finite, the latest model counts as the best."""
    value = stopping.sign * entry[stopping.column]
    value = jnp.where(jnp.isfinite(value), value, jnp.inf)
    wins, gains = (
        jnp.isinf(best.value) | (value < best.value),
        value < best.bar - stopping.min_delta,
    )
    return Best(
        *optax.tree.where(wins, (model, value, index), best[:3]),
        *optax.tree.where(gains, (value, jnp.int32(0)), (best.bar, best.waited + 1)),
    )
