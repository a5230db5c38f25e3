"""One step of training. It has no loop and no branch, at which a GPU would wait for the host."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees, xla_cpu
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective.batches import Batches, rows_in
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.training.state import Job, Model, Progress, Tally
from jaxopt_notes.training.timetable import NEVER, Position
from jaxopt_notes.transforms import apply_updates
from jaxopt_notes.transforms.rules import Role
from jaxopt_notes.transforms.value import rule_of

_STEPS_PER_NORM = 8  # at every step, the gradient's norm would slow a CPU by a third or more

FULL, SHORT = slice(-1, None), slice(-1)
"""Among the shapes of the batches."""


class Gradient(NamedTuple):
    """What the loss gave on some rows."""

    grads: Tree
    means: jax.Array  # the loss, and then the tallied metrics
    rows: Any
    states: tuple[Any, Any]  # of the model and of its average, after those rows


def key_of(job: Job, progress: Progress) -> jax.Array | None:
    return jax.random.fold_in(job.key, progress.position.steps) if job.objective.takes_key else None


def gradient(job: Job, progress: Progress, objective: Objective, key: Any) -> Gradient:
    params, state, average_state = progress.model
    (output, grads), state = objective.with_model(None, state).value_and_gradient(params, key)
    if average_state is not None:
        average = progress.evaluated.params
        _, average_state = objective.with_model(None, average_state).mean(average, key)
    means = jnp.array([output.value, *(output.metrics[name] for name in job.tallied)], float)
    rows = jnp.asarray(rows_in(objective.batches.data), float)
    return Gradient(each(jnp.conj, grads), means, rows, (state, average_state))


def step(job: Job, progress: Progress, batches: Batches, index: Any, short: bool) -> Progress:
    """A step on one of ``batches``, which are all of the data or else a part of a stream."""
    objective, key = job.objective.with_model(None, progress.model.state), key_of(job, progress)

    def on_batch(fn: Callable[[Batches], Any]) -> Any:
        def cut(rows: Tree) -> Any:
            return fn(Batches.of(rows, job.batch_size))

        return batches.apply(cut, index, progress.order, SHORT if short else FULL)

    def loss_on(batches: Batches, params: Tree) -> jax.Array:
        return trees.cast(objective.over(batches).mean(params, key)[0].value, float)

    def loss(params: Tree, full_value_fn: Any = None) -> jax.Array:
        """optax's line searches refuse any extra argument that this does not name."""
        return on_batch(lambda rows: loss_on(rows, params))

    losses = {"value_fn": loss}
    if job.objective.batches is not None:
        losses["full_value_fn"] = functools.partial(loss_on, batches.resized(job.batch_size))
    found = on_batch(lambda rows: gradient(job, progress, objective.over(rows), key))
    return update(job, progress, found, **losses)


def update(job: Job, progress: Progress, found: Gradient, **losses: Any) -> Progress:
    """Apply a gradient, and keep the last model whose loss was finite."""
    model, grads, value = progress.model, found.grads, found.means[0]
    updates, optimizer = job.optimizer.update(
        grads, progress.optimizer, model.params, value=value, grad=grads, **losses
    )
    states, tally = found.states, _tallied(job, progress, found)
    finite = progress.finite & jnp.isfinite(value)
    if Role.GUARDED in rule_of(job.optimizer).role:
        # The optimizer decides what becomes of a bad batch, which leaves no other trace.
        is_good = jnp.isfinite(value) & jnp.isfinite(tally.squares).all()
        states, tally = _choose(is_good, (states, tally), (model[1:], progress.tally))
        finite = progress.finite & trees.all_finite(model.params)
    return _moved(
        job, progress, Model(apply_updates(model.params, updates), *states), finite
    )._replace(
        optimizer=optimizer,
        tally=tally,
        position=advanced(job, progress.position, finite),
        initial_loss=jnp.where(progress.position.steps == 0, value, progress.initial_loss),
        finite=finite,
    )


def _moved(job: Job, progress: Progress, new: Model, finite: jax.Array) -> Progress:
    """A small model is copied. A large one takes turns in two buffers, and so is never copied.

    Its step writes over the model before last, so after a failure it has to write that again.
    """
    if job.is_small:
        return progress._replace(
            model=new, previous=_choose(finite, progress.model, progress.previous)
        )
    model = _choose(finite, new, last_good(job, progress))
    return progress._replace(model=model, previous=progress.model, rolled_back=~finite)


def last_good(job: Job, progress: Progress) -> Model:
    """The model to keep if the latest has failed."""
    if job.is_small:
        return progress.previous
    return _choose(progress.rolled_back, progress.model, progress.previous)


def _choose(flag: jax.Array, yes: Tree, no: Tree) -> Tree:
    """``jnp.where`` takes longer to trace."""
    return jax.tree.map(functools.partial(jax.lax.select, flag), yes, no)


def _tallied(job: Job, progress: Progress, found: Gradient) -> Tally:
    tally, grads = progress.tally, jax.lax.stop_gradient(found.grads)
    sampled = jax.lax.rem(progress.position.unrecorded, np.int32(_STEPS_PER_NORM)) == 0
    added = jnp.hstack([sampled, found.rows, found.rows * found.means]) - tally.roundoff
    sums = tally.sums + added
    squares = xla_cpu.only_if(
        sampled, lambda x: x + job.layout.shares(_sum_of_squares, grads), tally.squares
    )
    return Tally(sums, (sums - tally.sums) - added, squares)


def _sum_of_squares(tree: Tree) -> jax.Array:
    parts = trees.joined(tree)
    return trees.dot(parts, parts).astype(float)


def advanced(job: Job, position: Position, taken: jax.Array) -> Position:
    batches, per_epoch = job.objective.batches, NEVER
    if batches is not None:
        per_epoch = batches.rows // batches.size if job.drop_last else batches.count
    return position.after(taken, per_epoch)  # type: ignore[arg-type]
