"""``fit``, and the result that it returns."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_notes import _checks, _tree
from jaxopt_notes._checks import Seed
from jaxopt_notes._objective import Loss, Objective, split
from jaxopt_notes._results import HasStatus, Status, result
from jaxopt_notes._tree import Tree
from jaxopt_notes.training.epochs import Job, Progress, advance, start
from jaxopt_notes.transforms import chain, proximal
from jaxopt_notes.transforms.value import Link

# Training returns to Python about this often, to draw the bar and to notice Ctrl-C.
_SECONDS_PER_ROUND = 0.25
_MOST_EPOCHS_PER_ROUND = 4096


class History(NamedTuple):
    """One entry for each epoch."""

    train_loss: jax.Array
    """The mean over all rows of the loss met during the epoch, without the penalty."""


@result
class Run(HasStatus):
    """The outcome of ``fit``. Its status is ``SUCCESS`` if all epochs ran, else ``NON_FINITE``."""

    epochs: jax.Array
    """How many epochs ended with finite numbers."""
    params: Tree
    """The parameters after the last of those epochs, in the dtypes that were given."""
    history: History
    code: jax.Array

    def _describe(self) -> str:
        losses = self.history.train_loss[: self.epochs]
        lines = [f"Trained for {self.epochs} epoch{'s' * int(self.epochs != 1)}."]
        if len(losses):
            lines.append(f"  training loss  {losses[0]:.4g} → {losses[-1]:.4g}")
        if not self.success:
            lines.append(
                "  The next epoch gave NaN or infinity, so these are the parameters from before it."
                "\n  Check the data for NaN, lower the learning rate, or clip the gradient."
            )
        return "\n".join(lines)


def fit(
    loss: Loss,
    params: Tree,
    optimizer: Link,
    data: Tree = None,
    epochs: int = 20,
    batch_size: int | None = 32,
    *,
    penalty: Callable[[Tree], jax.Array] | None = None,
    seed: Seed = 0,
    progress: bool | None = None,
) -> Run:
    """Minimize ``loss(params, batch)``, a mean over the batch, by passes over shuffled data.

    Args:
        loss: It is compiled once for each function object, as by ``jax.jit``.
        params: Any pytree. Its arrays stay usable, and half precision is trained in float32.
        optimizer: One of ours or of optax's.
        data: A pytree of arrays with one leading axis. Without it, ``loss`` takes the parameters
            alone and an epoch is one step.
        epochs: The number of passes. Each uses every row once.
        batch_size: Rows per step, or ``None`` for all of them.
        penalty: One of ``jn.regularizers``, applied through its prox so that zeros are exact.
        seed: A seed or key for the shuffling.
        progress: Whether to draw a progress bar; by default only on a terminal.

    >>> x = jnp.linspace(-1, 1, 100)
    >>> def loss(slope, batch):
    ...     return jn.losses.mse(slope * batch[0], batch[1])
    >>> print(jn.fit(loss, 0.0, jn.sgd(0.5), (x, 3 * x)).params.round(4))
    3.0
    """
    epochs = _checks.count("epochs", epochs, minimum=0)
    moving, fixed = split(params)
    optimizer = chain(optimizer) if penalty is None else proximal(optimizer, penalty)
    job = Job(
        Objective.of(loss, fixed, data, batch_size),
        optimizer,
        _tree.each(lambda x: x.dtype, moving),
        _checks.as_key("seed", seed),
    )
    watched = None if _tree.is_traced((moving, job)) else _watch(job, moving, epochs, progress)
    end, losses = watched or advance(start(optimizer, moving), job, epochs, max(epochs, 1))
    return Run(
        epochs=end.epochs,
        params=job.objective.whole(job.narrowed(end.params)),
        history=History(jax.device_put(losses[:epochs])),
        code=end.code,
    )


def _watch(job: Job, params: Tree, epochs: int, bar: bool | None) -> tuple[Progress, Any] | None:
    """Train in rounds, stopping at a failure. ``None`` means that the results are traced."""
    from tqdm import tqdm  # here, to keep importing the package quick

    progress, history, count = start(job.optimizer, params), [np.zeros(0, np.float32)], 1
    with tqdm(total=epochs, unit="epoch", disable=None if bar is None else not bar) as display:
        while epochs:
            began, count = time.perf_counter(), min(count, epochs, _MOST_EPOCHS_PER_ROUND)
            progress, losses = advance(progress, job, np.int32(count), _MOST_EPOCHS_PER_ROUND)
            if _tree.is_traced(progress):
                return None
            latest = np.asarray(losses)[:count]
            if int(progress.code) != Status.SUCCESS:
                history.append(latest[: np.isfinite(latest).sum() + 1])
                break
            history.append(latest.copy())
            display.set_postfix(loss=f"{latest[-1]:.4g}", refresh=False)
            display.update(count)
            epochs -= count
            count = max(1, int(count * _SECONDS_PER_ROUND / (time.perf_counter() - began)))
    return progress, np.concatenate(history)
