"""From the progress of a run to its ``Run``, on the host or in a compiled program."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.training.history import History
from jaxopt_notes.training.plan import Plan
from jaxopt_notes.training.run import Run
from jaxopt_notes.training.state import Job, Model, Progress, is_running
from jaxopt_notes.training.steps import last_good
from jaxopt_notes.transforms.packing import unpacked


def _select(flag: Any, yes: Any, no: Any) -> Tree:
    """``yes()`` or ``no()``. A flag on the host computes only one of them."""
    if trees.is_traced(flag):
        return optax.tree.where(flag, yes(), no())
    return yes() if flag else no()


@compiled
def _salvaged(job: Job, progress: Progress, start: Model) -> Model:
    """The last good model. A NaN that no loss has noticed goes back to its starting value."""

    def finite(x: jax.Array, seen: jax.Array, first: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(seen), x, first.astype(x.dtype)) if trees.is_float(x) else x

    model = Model(*last_good(job, progress)[:2])
    return job.layout.like_params(each(finite, model, model.narrowed(job.dtypes), start))


def run_of(
    job: Job, start: Model, progress: Progress, table: dict[str, Any], validation_rows: Any
) -> Run:
    """With a ``Model`` for ``params``, until it is ``handed_back``."""
    position, best, finite = progress.position, progress.best, progress.finite

    def last() -> Model:
        return _select(finite, lambda: progress.evaluated, lambda: _salvaged(job, progress, start))

    if best is None:
        model, index, succeeded = last(), position.entries - 1, finite
    else:
        model, index = _select(best.entry >= 0, lambda: best.model, last), best.entry
        succeeded = finite & ((best.entry < 0) | (best.value < np.inf))
    return Run(
        epochs=position.epochs,
        steps=position.steps,
        params=model.narrowed(job.dtypes),
        history=History.of(table),
        params_epoch=index,
        stopped_early=finite & ~is_running(job, progress),
        initial_loss=_select(
            (position.steps > 0) | ~finite,
            lambda: progress.initial_loss,
            lambda: np.array(np.nan, progress.initial_loss.dtype)[()],
        ),
        validation_rows=validation_rows,
        code=_select(
            succeeded, lambda: np.int32(Status.SUCCESS), lambda: np.int32(Status.NON_FINITE)
        ),
        optimizer_state=progress.optimizer,
    )


def handed_back(run: Run, plan: Plan) -> Run:
    """With the model as the user wrote it, and the state as the user's optimizer has it."""
    state = run.optimizer_state
    if plan.job.is_packed and state is not None:
        state = unpacked(state, run.params.params)
    return dataclasses.replace(
        run,
        params=plan.objective.whole(*run.params[:2]),
        optimizer_state=plan.job.layout.handed_back(state),
        every=np.int32(plan.timetable.every or 0),
    )
