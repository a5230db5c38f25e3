"""What a training run consists of, and one step of it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective.batches import Batches
from jaxopt_notes._objective.models import State
from jaxopt_notes._objective.objective import Objective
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
    batch_size: int | None  # the most rows that the loss sees at once
    scores: Objective | None  # the validation loss if there is one, and then each metric
    curvature: Objective | None  # whose eigenvalues are recorded
    patience: Patience | None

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
    roundoff: Any  # what rounding has added to those two (Kahan, 1965)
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
    model = Snapshot(each(trees.widen, params), job.objective.state)
    zero, highest = jnp.int32(0), jnp.full((), jnp.inf, float)
    progress = Progress(
        model=model,
        optimizer=job.optimizer.init(model.params),
        fallback=model,
        best=None if job.patience is None else Best(model, highest, zero - 1, highest, zero),
        initial_loss=highest * jnp.nan,
        losses=jnp.zeros(2),
        roundoff=jnp.zeros(2),
        norms=jnp.zeros(2),
        batches=zero,
        steps=zero,
        epochs=zero,
        finite=jnp.array(True),
    )
    return job.objective.layout.like_params(jax.tree.map(jnp.copy, progress))


def step(
    job: Job, progress: Progress, batches: Batches, index: Any, order: Any, *, whole: bool
) -> Progress:
    """A step on one of ``batches``. With ``whole``, they are all of the training data."""
    params, state = progress.model
    key = jax.random.fold_in(job.key, progress.steps) if job.objective.takes_key else None

    def over(batches: Batches) -> Objective:
        return job.objective.over(batches).with_model(None, state)

    def loss_on(batches: Batches, params: Tree) -> jax.Array:
        return trees.cast(over(batches).mean(params, key)[0], float)

    def loss(params: Tree, full_value_fn: Any = None) -> jax.Array:
        """optax's line searches refuse any extra argument that this does not name."""
        return batches.apply(lambda x: loss_on(Batches.of(x, job.batch_size), params), index, order)

    def gradient(batch: Tree) -> tuple[Tree, State]:
        (value, grads), new = over(Batches.of(batch, job.batch_size)).value_and_gradient(
            params, key
        )
        return (trees.cast(value, float), each(jnp.conj, grads)), new

    (value, grads), new_state = batches.apply(gradient, index, order)
    extras = {"value": value, "grad": grads, "value_fn": loss}
    if whole:
        extras["full_value_fn"] = functools.partial(loss_on, batches.resized(job.batch_size))
    updates, optimizer = job.optimizer.update(grads, progress.optimizer, params, **extras)

    finite = progress.finite & jnp.isfinite(value)
    sampled = progress.batches % _STEPS_PER_SAMPLE == 0
    weight = batches.rows_at(index) / (batches.rows if whole else 1)
    added = trees.cast(weight, float) * jnp.stack([value, 1]) - progress.roundoff
    losses = progress.losses + added
    fallback = _fallback(job, progress, finite, sampled)
    progress = progress._replace(
        model=Snapshot(apply_updates(params, _after((grads, fallback.params), updates)), new_state),
        optimizer=optimizer,
        fallback=fallback,
        initial_loss=jnp.where(progress.steps == 0, value, progress.initial_loss),
        losses=losses,
        roundoff=(losses - progress.losses) - added,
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
