"""What a training run consists of, and one step of it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core._data import Batches
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective import models
from jaxopt_notes._objective.models import State
from jaxopt_notes._objective.objective import Function, Objective
from jaxopt_notes.transforms import Transformation, apply_updates, evaluation_params

# At every step, the gradient's norm would slow a small model by a tenth, and a copy of the
# parameters would slow a large one by a fifth.
_STEPS_PER_SAMPLE = 8
_ALWAYS_COPIED = 10_000


class Patience(NamedTuple):
    epochs: Any
    min_delta: Any


class Job(NamedTuple):
    """What stays the same throughout a run."""

    objective: Objective  # each of its batches is one step
    optimizer: Transformation
    dtypes: Tree  # of the parameters, as the loss expects them
    key: jax.Array
    batch_size: int  # the most rows that the loss sees at once
    validation: Batches | None
    metrics: dict[str, Function]
    patience: Patience | None
    eigenvalues: bool

    def narrowed(self, params: Tree) -> Tree:
        return each(trees.cast, params, self.dtypes)


class Snapshot(NamedTuple):
    """A model at one moment. The parameters are float32 or wider, so that small steps add up."""

    params: Tree
    state: State


class Best(NamedTuple):
    """The epoch with the lowest validation loss so far."""

    model: Snapshot
    loss: jax.Array
    epoch: jax.Array
    bar: jax.Array  # the loss at the last improvement of more than min_delta
    waited: jax.Array  # the epochs since then


class Progress(NamedTuple):
    """What changes. It is all that a checkpoint needs beside the history."""

    model: Snapshot
    optimizer: Any
    fallback: Snapshot  # where the last finite loss was met
    best: Best | None
    initial_loss: jax.Array
    losses: jax.Array  # this epoch's weighted sum, and the sum of the weights
    norms: jax.Array  # this epoch's sum of squared gradient norms, and their number
    batches: jax.Array  # the steps of this epoch
    steps: jax.Array  # of all epochs, up to a failure
    epochs: jax.Array
    finite: jax.Array

    @property
    def evaluated(self) -> Snapshot:
        return self.model._replace(params=evaluation_params(self.optimizer, self.model.params))


def select(flag: Any, yes: Tree, no: Tree) -> Tree:
    """``choose``, which leaves concrete results on the host."""
    if not trees.is_traced(flag):
        return yes if flag else no
    return trees.choose(flag, yes, no)


@compiled
def start(job: Job, params: Tree) -> Progress:
    """A beginning with buffers of its own, which can be donated."""
    model = Snapshot(each(trees.widen, params), models.state_of(job.objective.fixed))
    zero, highest = jnp.int32(0), jnp.full((), jnp.inf, float)
    progress = Progress(
        model=model,
        optimizer=job.optimizer.init(model.params),
        fallback=model,
        best=None if job.patience is None else Best(model, highest, zero - 1, highest, zero),
        initial_loss=highest * jnp.nan,
        losses=jnp.zeros(2),
        norms=jnp.zeros(2),
        batches=zero,
        steps=zero,
        epochs=zero,
        finite=jnp.array(True),
    )
    return job.objective.layout.like_params(jax.tree.map(jnp.copy, progress))


Measure = Callable[[Tree, State, Tree, Any], tuple[Tree, State]]
"""Maps parameters, state, a batch and a key to a mean over the batch, and the new state."""


def _value(job: Job, params: Tree, state: State, batch: Tree, key: Any) -> tuple[jax.Array, State]:
    value, state = job.objective.with_state(state).in_training(job.narrowed(params), batch, key)
    return trees.cast(value, float), state


def _value_and_gradient(job: Job, *arguments: Any) -> tuple[tuple[jax.Array, Tree], State]:
    (value, state), grads = jax.value_and_grad(_value, 1, has_aux=True)(job, *arguments)
    return (value, each(jnp.conj, grads)), state


def _accumulated(
    measure: Measure, zero: Tree, model: Snapshot, batches: Batches, key: Any
) -> tuple[Tree, State]:
    """The mean over several batches. Each gets a key of its own and the state of the one before."""

    def on(carry: tuple[State, Any], batch: Tree) -> tuple[tuple[State, Any], Tree]:
        state, key = carry
        key, now = (key, key) if key is None or batches.is_single else jax.random.split(key)
        result, state = measure(model.params, state, batch, now)
        return (state, key), result

    (state, _), mean = batches.mean(on, (model.state, key), zero)
    return mean, state


def step(
    job: Job, progress: Progress, batches: Batches, index: Any, order: Any, *, whole: bool
) -> Progress:
    """A step on one of ``batches``. With ``whole``, they are all of the training data."""
    params, state = progress.model
    key = jax.random.fold_in(job.key, progress.steps) if job.objective.loss.takes_key else None

    def loss_on(batches: Batches, params: Tree) -> jax.Array:
        measure: Measure = functools.partial(_value, job)
        if not batches.is_single:  # so that differentiating it takes the memory of one batch
            measure = jax.checkpoint(measure, prevent_cse=False)
        return _accumulated(measure, jnp.zeros(()), Snapshot(params, state), batches, key)[0]

    def loss(params: Tree, full_value_fn: Any = None) -> jax.Array:
        """optax's line searches refuse any extra argument that this does not name."""
        return batches.apply(lambda x: loss_on(Batches.of(x, job.batch_size), params), index, order)

    def gradient(batch: Tree) -> tuple[Tree, State]:
        zero = jnp.zeros(()), each(jnp.zeros_like, params)
        measure = functools.partial(_value_and_gradient, job)
        return _accumulated(measure, zero, progress.model, Batches.of(batch, job.batch_size), key)

    (value, grads), new_state = batches.apply(gradient, index, order)
    extras = {"value": value, "grad": grads, "value_fn": loss}
    if whole:
        extras["full_value_fn"] = functools.partial(loss_on, batches.resized(job.batch_size))
    updates, optimizer = job.optimizer.update(grads, progress.optimizer, params, **extras)

    finite = progress.finite & jnp.isfinite(value)
    sampled = progress.batches % _STEPS_PER_SAMPLE == 0
    weight = batches.rows_at(index) / (batches.rows if whole else 1)
    fallback = _fallback(job, progress, finite, sampled)
    progress = progress._replace(
        model=Snapshot(apply_updates(params, _after((grads, fallback.params), updates)), new_state),
        optimizer=optimizer,
        fallback=fallback,
        initial_loss=jnp.where(progress.steps == 0, value, progress.initial_loss),
        losses=progress.losses + weight.astype(float) * jnp.stack([value, 1]),
        norms=jax.lax.cond(
            sampled,
            lambda: progress.norms + jnp.stack([trees.dot(grads, grads).astype(float), 1]),
            lambda: progress.norms,
        ),
        batches=progress.batches + 1,
        steps=progress.steps + finite,
        finite=finite,
    )
    return job.objective.layout.like_params(progress)


def _fallback(job: Job, progress: Progress, finite: jax.Array, sampled: jax.Array) -> Snapshot:
    """The model if its loss was finite, but without any NaN that the loss did not notice."""
    model, earlier = jax.lax.stop_gradient((progress.model, progress.fallback))

    def keep(new: jax.Array, seen: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(finite & jnp.isfinite(seen) if trees.is_float(seen) else finite, new, old)

    def renew(_: Any, old: Snapshot) -> Snapshot:
        return jax.tree.map(keep, model, model._replace(params=job.narrowed(model.params)), old)

    if sum(x.size for x in jax.tree.leaves(model)) <= _ALWAYS_COPIED:
        return renew(0, earlier)
    return jax.lax.fori_loop(0, sampled.astype(int), renew, earlier)  # a cond would copy as well


def _after(earlier: Tree, updates: Tree) -> Tree:
    """``updates``, made to depend on every ``earlier`` array through a condition that never holds.

    Otherwise XLA may update a weight that something else has yet to read, and so copies it.
    """
    sample = sum(abs(x.ravel()[:1]).sum() for x in jax.tree.leaves(earlier))
    return each(lambda u: jnp.where(sample < 0, jnp.nan, u), updates)
