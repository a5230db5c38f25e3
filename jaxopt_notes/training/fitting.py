"""``fit``."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from jaxopt_notes._core import trees
from jaxopt_notes._core.checks import Seed
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.calling import Loss
from jaxopt_notes.training.checkpoints.directory import opened
from jaxopt_notes.training.interrupts import deferred_signals
from jaxopt_notes.training.plan import Plan, make_plan
from jaxopt_notes.training.run import Run
from jaxopt_notes.training.runner import Runner
from jaxopt_notes.training.state import start
from jaxopt_notes.training.traced import run_traced
from jaxopt_notes.transforms.value import Link


def fit(
    loss: Loss,
    params: Tree,
    optimizer: Link | None = None,
    data: Tree = None,
    epochs: int | None = None,
    batch_size: int | None = 32,
    *,
    steps: int | None = None,
    every: int | None = None,
    drop_last: bool = False,
    args: Any = (),
    only: Selection = None,
    optimizer_state: Any = None,
    validation: Tree = None,
    metrics: Mapping[str, Loss] | None = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    monitor: str | None = None,
    mode: str | None = None,
    penalty: Callable[[Tree], jax.Array] | None = None,
    accumulate: int = 1,
    eigenvalues: bool = False,
    stability: bool | int = False,
    callback: Callable[[Run], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    resume: str = "same",
    mesh: Mesh | None = None,
    seed: Seed = 0,
    progress: bool | None = None,
) -> Run:
    """Minimize ``loss(params, batch)``, a mean over the batch, by passes over shuffled data.

    Args:
        loss: It may return ``(value, {name: number})``, whose numbers become metrics. If it has an
            argument ``key``, that is a fresh random key at each step. One named ``training`` or
            ``train`` is false in evaluation.
        params: Any pytree, a flax nnx or Equinox model, or a ``Stateful``. It is left unchanged.
            Half precision is trained in float32.
        optimizer: One of ours or of optax's. By default it is ``auto`` for the length of this run.
        data: A pytree of arrays with one leading axis, or a function that returns a fresh iterator
            of batches. Without it, ``loss`` takes the parameters alone and an epoch is one step.
        epochs: The number of passes, 20 by default. Each uses every row once.
        batch_size: Rows at a time, or ``None`` for all of them.
        steps: The length of the run, in place of ``epochs``. A stream may then be endless.
        every: Steps from one entry of the history to the next; by default an epoch. The end of the
            run has an entry too.
        drop_last: Whether to leave out a last step of an epoch that has fewer rows.
        args: Further arguments of the loss and the metrics, after the batch.
        only: The leaves to train: patterns, a mask or an nnx filter. The others get no gradient.
        optimizer_state: That of an earlier run, to go on from.
        validation: Data of either kind, on which the loss is measured for each entry.
        metrics: Named functions like the loss, measured for each entry on the validation data,
            or else on the training data.
        patience: Stop after this many entries in which the validation loss has not improved,
            and return the parameters of the best.
        min_delta: By how much it has to improve.
        monitor, mode: A metric to watch instead, and whether its "max" or its "min" is best.
        penalty: One of ``jn.regularizers``, applied through its prox so that zeros are exact.
        accumulate: Batches per step. The gradient is that of one call on all their rows.
        eigenvalues: Whether to record the Hessian's smallest and largest in each entry.
        stability: Whether to record what ``jn.stability`` gives, on 256 rows or on that many.
        callback: Called with the run so far after each entry. Returning ``True`` stops it.
        checkpoint: A directory to save to, and to resume from if it holds this run.
        checkpoint_every: Entries between saves. By default saving takes a twentieth of the time.
        resume: "changed" goes on from the weights and optimizer state of a run that differs.
        mesh: Devices over which each batch is split. Sharded parameters stay so.
        seed: A seed or key for the shuffling and for the loss's keys.
        progress: Whether to draw a progress bar; by default on a terminal or in a notebook.

    Ctrl-C ends the run with what it has learnt, and the status ``INTERRUPTED``. An exception that
    ends it has that run as its attribute ``run``.

    >>> x = jnp.linspace(-1, 1, 100)
    >>> def loss(slope, batch):
    ...     return jn.losses.mse(slope * batch[0], batch[1])
    >>> print(jn.fit(loss, 0.0, jn.sgd(0.5), (x, 3 * x)).params.round(4))
    3.0
    """
    plan = make_plan(
        loss,
        params,
        optimizer,
        data,
        epochs,
        batch_size,
        steps=steps,
        every=every,
        drop_last=drop_last,
        args=args,
        only=only,
        optimizer_state=optimizer_state,
        validation=validation,
        metrics=metrics,
        patience=patience,
        min_delta=min_delta,
        monitor=monitor,
        mode=mode,
        penalty=penalty,
        accumulate=accumulate,
        eigenvalues=eigenvalues,
        stability=stability,
        mesh=mesh,
        seed=seed,
        packing=checkpoint is None,  # so that a stored state mirrors the parameters
    )
    return execute(plan, progress, callback, checkpoint, checkpoint_every, resume)


def execute(
    plan: Plan,
    progress: bool | None,
    callback: Callable[[Run], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    resume: str = "same",
) -> Run:
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the run, not {callback!r}")
    with plan.job.layout.entered():
        given = plan.job, plan.start, plan.optimizer_state
        # Inside jit, even a function of concrete arguments gives a traced result.
        if not trees.is_traced(given) and not trees.is_traced(beginning := start(*given)):
            with (
                deferred_signals(saves=checkpoint is not None) as interrupt,
                opened(checkpoint, checkpoint_every, resume, plan) as checkpoints,
            ):
                runner = Runner(plan, beginning, interrupt, callback, checkpoints)
                del beginning  # a checkpoint may have replaced it
                return runner.run(progress)
        if plan.is_streamed or callback is not None or checkpoint is not None:
            raise TypeError("streams, callback and checkpoint do not work under jit, vmap or grad")
    return run_traced(plan)
