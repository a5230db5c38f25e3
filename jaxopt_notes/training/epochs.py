"""The compiled part of training: steps, epochs, and rounds of epochs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes import _data, _tree
from jaxopt_notes._compile import compiled
from jaxopt_notes._convolutions import with_fast_convolutions
from jaxopt_notes._objective import Objective
from jaxopt_notes._results import Status
from jaxopt_notes._tree import Tree, each
from jaxopt_notes.transforms import Transformation, apply_updates


class Job(NamedTuple):
    """What stays the same throughout a run."""

    objective: Objective
    optimizer: Transformation
    dtypes: Tree  # of the parameters, as the loss expects them
    key: jax.Array

    def narrowed(self, params: Tree) -> Tree:
        return each(_tree.cast, params, self.dtypes)


class Progress(NamedTuple):
    """What changes. The parameters are float32 or wider, so that small steps add up."""

    params: Tree
    state: Any
    epochs: jax.Array  # those that ended with finite numbers
    code: jax.Array  # a Status


@compiled
def start(optimizer: Transformation, params: Tree) -> Progress:
    """A beginning with buffers of its own, which can be donated."""
    params = each(lambda x: jnp.copy(_tree.widen(x)), params)
    return Progress(params, optimizer.init(params), jnp.int32(0), jnp.int32(Status.SUCCESS))


def _step(job: Job, carry: tuple[Tree, Any, jax.Array], batch: Tree, share: float) -> Any:
    params, state, total = carry

    def loss(params: Tree) -> jax.Array:
        return job.objective.on(job.narrowed(params), batch)

    value, grads = jax.value_and_grad(loss)(params)
    grads = each(jnp.conj, grads)
    updates, state = job.optimizer.update(
        grads, state, params, value=value, grad=grads, value_fn=loss
    )
    return (
        apply_updates(params, _after(grads, updates)),
        state,
        total + share * value.astype(total.dtype),
    )


def _after(grads: Tree, updates: Tree) -> Tree:
    """``updates``, made to depend on every gradient.

    Otherwise XLA may update a weight that the backward pass has yet to read, and so copies it.
    """
    sample = sum(g.ravel()[:1].real.sum() for g in jax.tree.leaves(grads))
    return each(lambda u: jnp.where(jnp.isnan(sample), jnp.nan, u), updates)


def _epoch(job: Job, before: Progress) -> tuple[Progress, jax.Array]:
    """One pass over the data. If it ends in NaN or infinity, the parameters stay as they were."""
    data, batch_size = job.objective.data, job.objective.batch_size
    order = _data.shuffled(jax.random.fold_in(job.key, before.epochs), _data.rows_in(data))
    carry = before.params, before.state, jnp.zeros(())
    step = functools.partial(_step, job)
    params, state, loss = _data.fold_batches(step, carry, data, batch_size, order)
    finite = (before.code == Status.SUCCESS) & _tree.all_finite((loss, job.narrowed(params)))
    params = each(lambda new, old: jnp.where(finite, new, old), params, before.params)
    code = jnp.where(finite, before.code, jnp.int32(Status.NON_FINITE))
    return Progress(params, state, before.epochs + finite, code), jnp.where(finite, loss, jnp.nan)


@functools.partial(compiled, donate_first=True)
@with_fast_convolutions
def advance(progress: Progress, job: Job, epochs: Any, room: int) -> tuple[Progress, jax.Array]:
    """Train for some epochs, whose losses fill the start of an array of length ``room``."""

    def body(index: jax.Array, carry: tuple[Progress, jax.Array]) -> tuple[Progress, jax.Array]:
        progress, loss = _epoch(job, carry[0])
        return progress, carry[1].at[index].set(loss)

    return jax.lax.fori_loop(0, epochs, body, (progress, jnp.zeros(room)))
