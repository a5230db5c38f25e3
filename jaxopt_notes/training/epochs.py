"""The compiled part of training: epochs, what is recorded after each, and rounds of them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._core.xla_cpu import with_fast_convolutions
from jaxopt_notes._objective.batches import Batches
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.curvature.evidence import spectrum_ends
from jaxopt_notes.training.steps import Best, Job, Progress, Snapshot, select, start, step
from jaxopt_notes.transforms.scaling import learning_rate_at


def _in_place(fn: Callable[..., Any]) -> Callable[..., Any]:
    return compiled(with_fast_convolutions(fn), donate_first=True)


def is_running(job: Job, progress: Progress) -> Any:
    if job.patience is None or progress.best is None:
        return progress.finite
    return progress.finite & (progress.best.waited < job.patience.epochs)


def _rest_of_pass(progress: Progress, job: Job, until: Any = None) -> Progress:
    """The steps of this epoch that remain, or those before the run has taken ``until`` in all."""
    batches = job.objective.batches
    order = batches.order(job.key, progress.epochs)
    first: Any = 0
    last = batches.count
    if until is not None and not batches.is_single:
        first = progress.batches
        last = first + jnp.minimum(last - first, until - progress.steps)
    return jax.lax.fori_loop(
        first, last, lambda i, now: step(job, now, batches, i, order, whole=True), progress
    )


def _scores(objective: Objective, sums: Any = None) -> jax.Array:
    return objective.layout.replicated(objective.mean(objective.params, sums=sums)[0])


def _scores_in_memory(progress: Progress, job: Job) -> jax.Array:
    return (
        jnp.zeros(0) if job.scores is None else _scores(job.scores.with_model(*progress.evaluated))
    )


def _eigenvalues(job: Job, model: Snapshot) -> jax.Array:
    if job.curvature is None:
        return jnp.zeros(0)
    with jax.default_matmul_precision("highest"):
        return spectrum_ends(job.curvature.with_model(*model), job.key).astype(float)


def _challenged(best: Best, model: Snapshot, loss: jax.Array, epoch: Any, delta: Any) -> Best:
    """Until some validation loss is finite, the latest model counts as the best."""
    first = ~jnp.isfinite(best.loss)
    loss = jnp.where(jnp.isfinite(loss), loss, jnp.inf)
    return Best(
        *select(first | (loss < best.loss), (model, loss, epoch), best[:3]),
        *select(first | (loss < best.bar - delta), (loss, 0 * epoch), (best.bar, best.waited + 1)),
    )


def _close(progress: Progress, job: Job, scores: Any = None) -> tuple[Progress, jax.Array]:
    """End an epoch, and give its row of the history in the order of ``History.of``."""
    scores = _scores_in_memory(progress, job) if scores is None else scores
    model, best = progress.evaluated, progress.best
    numbers = trees.float_arrays((job.narrowed(model.params), model.state))
    finite = progress.finite & trees.all_finite(numbers)
    if best is not None and job.patience is not None:
        challenged = _challenged(best, model, scores[0], progress.epochs, job.patience.min_delta)
        best = select(finite, challenged, best)
    row = jnp.hstack(
        [
            progress.losses[0] / progress.losses[1],
            trees.sqrt(progress.norms[0] / progress.norms[1]),
            learning_rate_at(job.optimizer, progress.steps - 1),
            _eigenvalues(job, model),
            scores,
        ]
    )
    progress = progress._replace(
        best=best,
        losses=jnp.zeros(2),
        roundoff=jnp.zeros(2),
        norms=jnp.zeros(2),
        batches=jnp.int32(0),
        epochs=progress.epochs + finite,
        finite=finite,
    )
    return job.objective.layout.like_params((progress, jnp.where(finite, row, jnp.nan)))


def _close_if_over(progress: Progress, job: Job, columns: int) -> tuple[Progress, jax.Array]:
    batches = job.objective.batches
    if batches.is_single:
        return _close(progress, job)
    bulk = {name: getattr(progress, name) for name in ("model", "optimizer", "fallback")}

    def light(progress: Any, row: jax.Array) -> tuple[Progress, jax.Array]:
        return progress._replace(**dict.fromkeys(bulk)), row  # a cond copies what it returns

    rest, row = jax.lax.cond(
        (progress.batches == batches.count) | ~progress.finite,
        lambda: light(*_close(progress, job)),
        lambda: light(progress, jnp.full(columns, jnp.nan, float)),
    )
    return rest._replace(**bulk), row


@_in_place
def advance(
    progress: Progress, job: Job, epochs: Any, until: Any, room: tuple[int, int]
) -> tuple[Progress, jax.Array]:
    """Train until the run ends, or has had ``epochs`` epochs or ``until`` steps in all.

    The rows of the epochs that end start a table of shape ``room``.
    """
    first = progress.epochs

    def epoch(carry: tuple[Progress, jax.Array]) -> tuple[Progress, jax.Array]:
        before, table = carry
        after, row = _close_if_over(_rest_of_pass(before, job, until), job, room[1])
        return after, table.at[before.epochs - first].set(row)

    def goes_on(carry: tuple[Progress, jax.Array]) -> jax.Array:
        now = carry[0]
        return (now.epochs < epochs) & (now.steps < until) & is_running(job, now)

    carry = jax.lax.while_loop(goes_on, epoch, (progress, jnp.full(room, jnp.nan, float)))
    return job.objective.layout.like_params(carry)


def all_epochs(job: Job, params: Tree, room: tuple[int, int]) -> tuple[Progress, jax.Array]:
    """A whole run and its table, in a loop of fixed length, which can be differentiated."""

    def epoch(progress: Progress, _: None) -> tuple[Progress, jax.Array]:
        return jax.lax.cond(
            is_running(job, progress),
            lambda: _close(_rest_of_pass(progress, job), job),
            lambda: (progress, jnp.full(room[1], jnp.nan, float)),
        )

    return jax.lax.scan(epoch, start(job, params), length=room[0])


# The parts of an epoch on their own, for when some of the data is streamed.
one_pass = _in_place(_rest_of_pass)
close = _in_place(_close)
evaluated = compiled(Progress.evaluated.fget)  # type: ignore[attr-defined]
scores_on = compiled(with_fast_convolutions(_scores))


@_in_place
def step_on(progress: Progress, job: Job, group: list[Tree]) -> Progress:
    """One step on the rows of one or more batches."""
    data = jax.tree.map(lambda *parts: jnp.concatenate(parts), *group)
    return step(job, progress, Batches.of(data, None), 0, None, whole=False)
