"""What ``fit`` returns."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import HasStatus, Status, result
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.training.epochs import is_running
from jaxopt_notes.training.steps import Job, Progress, select


class History(NamedTuple):
    """One entry for each epoch, or ``None`` for what was not asked for.

    An epoch that met NaN or infinity has NaN throughout.

    >>> print(jn.fit(jnp.square, 1.0, jn.sgd(0.25), epochs=3).history.gradient_norm)
    [2.  1.  0.5]
    """

    train_loss: Any
    """The mean over all rows of the loss met during the epoch, without the penalty."""
    gradient_norm: Any
    """The root mean square, over every eighth step, of the norm of the batch's gradient."""
    learning_rate: Any
    """At the epoch's last step; NaN if the optimizer is optax's or has several."""
    smallest_eigenvalue: Any
    """Of the training loss's Hessian. This and the rest are measured after the epoch."""
    largest_eigenvalue: Any
    validation_loss: Any
    metrics: dict[str, Any]
    """On the validation data, or on the training data if there is none."""

    @classmethod
    def of(cls, table: Any, columns: list[str]) -> "History":
        found = dict(zip(columns, table.T, strict=True))
        plain = [found.pop(name, None) for name in cls._fields[:-1]]
        metrics = {name.removeprefix("metrics/"): values for name, values in found.items()}
        return cls._make([*plain, metrics])


def columns_of(eigenvalues: bool, validating: bool, metrics: Iterable[str]) -> list[str]:
    """The names of the numbers in a row of the history."""
    wanted = [True] * 3 + [eigenvalues] * 2 + [validating]
    plain = [name for name, kept in zip(History._fields[:-1], wanted, strict=True) if kept]
    return plain + [f"metrics/{name}" for name in metrics]


@result
class Run(HasStatus):
    """The outcome of ``fit``. Its status is ``SUCCESS``, ``NON_FINITE`` or ``INTERRUPTED``.

    >>> jn.fit(jnp.square, 1.0, jn.sgd(0.25), epochs=3)
    Trained for 3 epochs, 3 steps.
      training loss    1 → 0.0625
    """

    epochs: Any
    """How many epochs ended with finite numbers."""
    steps: Any
    """How many steps had a finite loss. After a failure, the next one is the step that failed."""
    params: Tree
    """The model, in the dtypes that were given: the last, or with ``patience`` the best.

    After a failure, the last is the last whose loss was finite. For a model of over 10,000
    numbers it may be up to seven steps older.
    """
    history: History
    params_epoch: Any
    """The index in the history that describes ``params``; −1 if no epoch was finished."""
    stopped_early: Any
    """Whether ``patience`` or the callback ended the run."""
    initial_loss: Any
    """On the first batch, before any step."""
    validation_rows: Any
    code: Any

    @classmethod
    def of(cls, job: Job, progress: Progress, history: History, validation_rows: Any) -> "Run":
        """With the moving leaves and the state for ``params``, until ``handed_back``."""
        model = select(progress.finite, progress.evaluated, progress.fallback)
        if progress.best is None:
            epoch = progress.epochs - 1
        else:
            epoch = progress.best.epoch
            model = select(epoch >= 0, progress.best.model, model)
        return cls(
            epochs=progress.epochs,
            steps=progress.steps,
            params=model._replace(params=job.narrowed(model.params)),
            history=history,
            params_epoch=epoch,
            stopped_early=progress.finite & ~is_running(job, progress),
            initial_loss=progress.initial_loss,
            validation_rows=validation_rows,
            code=select(progress.finite, np.int32(Status.SUCCESS), np.int32(Status.NON_FINITE)),
        )

    def handed_back(self, objective: Objective) -> "Run":
        return dataclasses.replace(self, params=objective.whole(*self.params))

    def _final(self, values: Any) -> Any:
        if values is None:
            return None
        xp = jnp if trees.is_traced(self) else np
        padded = xp.concatenate(
            [values, xp.full((*values.shape[:-1], 1), np.nan, values.dtype)], -1
        )
        return xp.take_along_axis(padded, xp.asarray(self.params_epoch)[..., None], -1)[..., 0][()]

    @property
    def train_loss(self) -> Any:
        """The training loss in the epoch that ``params`` come from."""
        return self._final(self.history.train_loss)

    @property
    def validation_loss(self) -> Any:
        """The validation loss after that epoch."""
        return self._final(self.history.validation_loss)

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics after that epoch."""
        return {name: self._final(values) for name, values in self.history.metrics.items()}

    def _describe(self) -> str:
        verb = "Stopped early after" if self.stopped_early else "Trained for"
        verb = "Interrupted after" if self.status == Status.INTERRUPTED else verb
        lines = [f"{verb} {_counted(self.epochs, 'epoch')}, {_counted(self.steps, 'step')}."]
        history = self.history
        curves = [
            ("training loss", history.train_loss),
            ("validation loss", history.validation_loss),
        ]
        for name, values in [*curves, *history.metrics.items()]:
            if values is not None and self.epochs:
                lines.append(f"  {name:<15}  {values[0]:.4g} → {self._final(values):.4g}")
        if self.params_epoch != self.epochs - 1:
            lines.append(
                f"  These are the parameters from epoch {self.params_epoch + 1}, the best."
            )
        if self.status == Status.NON_FINITE:
            lines.append(
                f"  Step {self.steps + 1:,} met NaN or infinity; the parameters are from before it."
                "\n  Check the data for NaN, lower the learning rate, or clip the gradient."
            )
        return "\n".join(lines)


def _counted(number: Any, noun: str) -> str:
    return f"{int(number):,} {noun}{'s' * int(number != 1)}"
