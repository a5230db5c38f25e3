"""``fit``."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from jaxopt_notes._core.checks import Seed
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.calling import Loss
from jaxopt_notes.training.checkpoints import opened
from jaxopt_notes.training.interrupts import deferred_interrupt
from jaxopt_notes.training.plan import Plan, planned
from jaxopt_notes.training.rounds import Training
from jaxopt_notes.training.run import Run
from jaxopt_notes.transforms.value import Link


def fit(
    loss: Loss,
    params: Tree,
    optimizer: Link,
    data: Tree = None,
    epochs: int = 20,
    batch_size: int | None = 32,
    *,
    args: Any = (),
    only: Selection = None,
    validation: Tree = None,
    metrics: Mapping[str, Loss] | None = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    penalty: Callable[[Tree], jax.Array] | None = None,
    accumulate: int = 1,
    eigenvalues: bool = False,
    callback: Callable[[Run], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    mesh: Mesh | None = None,
    seed: Seed = 0,
    progress: bool | None = None,
) -> Run:
    """Minimize ``loss(params, batch)``, a mean over the batch, by passes over shuffled data.

    Args:
        loss: If it has an argument ``key``, that is a fresh random key at each step. One named
            ``training`` or ``train`` is false in evaluation.
        params: Any pytree, a flax nnx or Equinox model, or a ``Stateful``. It is left unchanged.
            Half precision is trained in float32.
        optimizer: One of ours or of optax's.
        data: A pytree of arrays with one leading axis, or a function that returns a fresh iterator
            of batches. Without it, ``loss`` takes the parameters alone and an epoch is one step.
        epochs: The number of passes. Each uses every row once.
        batch_size: Rows at a time, or ``None`` for all of them.
        args: Further arguments of the loss and the metrics, after the batch.
        only: The leaves to train, chosen as for ``hessian``. The others get no gradient.
        validation: Data of either kind, on which the loss is measured after each epoch.
        metrics: Named functions like the loss, measured after each epoch on the validation data,
            or else on the training data.
        patience: Stop after this many epochs in which the validation loss has not fallen by more
            than ``min_delta``, and return the parameters of the best epoch.
        penalty: One of ``jn.regularizers``, applied through its prox so that zeros are exact.
        accumulate: Batches per step. The gradient is that of one call on all their rows.
        eigenvalues: Whether to record the Hessian's smallest and largest after each epoch.
        callback: Called with the run so far after each epoch. Returning ``True`` stops it.
        checkpoint: A directory to save to, and to resume from if it holds this run.
        checkpoint_every: Epochs between saves. By default saving takes a twentieth of the time.
        mesh: Devices over which each batch is split. Sharded parameters stay so.
        seed: A seed or key for the shuffling and for the loss's keys.
        progress: Whether to draw a progress bar; by default only on a terminal.

    Ctrl-C ends the run with what it has learnt, and the status ``INTERRUPTED``.

    >>> x = jnp.linspace(-1, 1, 100)
    >>> def loss(slope, batch):
    ...     return jn.losses.mse(slope * batch[0], batch[1])
    >>> print(jn.fit(loss, 0.0, jn.sgd(0.5), (x, 3 * x)).params.round(4))
    3.0
    """
    plan = planned(
        loss,
        params,
        optimizer,
        data,
        epochs,
        batch_size,
        args=args,
        only=only,
        validation=validation,
        metrics=metrics,
        patience=patience,
        min_delta=min_delta,
        penalty=penalty,
        accumulate=accumulate,
        eigenvalues=eigenvalues,
        mesh=mesh,
        seed=seed,
        packing=checkpoint is None,  # so that a stored state mirrors the parameters
    )
    return carried_out(plan, progress, callback, checkpoint, checkpoint_every)


def carried_out(
    plan: Plan,
    progress: bool | None,
    callback: Callable[[Run], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
) -> Run:
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the run, not {callback!r}")
    with plan.job.objective.layout.entered():
        beginning = plan.begin()
        if beginning is not None:
            with opened(checkpoint, checkpoint_every, plan) as store, deferred_interrupt() as event:
                return Training(plan, beginning, event, callback, store).run(progress)
    if plan.is_streamed or callback is not None or checkpoint is not None:
        raise TypeError("streams, callback and checkpoint do not work under jit, vmap or grad")
    return plan.run_traced()
