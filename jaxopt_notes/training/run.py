"""What ``fit`` returns."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import HasStatus, Status, result
from jaxopt_notes._core.trees import Tree
from jaxopt_notes.training.history import History

_ADVICE = "Lower the learning rate, or clip the gradient."


@result
class Run(HasStatus):
    """The outcome of ``fit``: ``SUCCESS``, ``NON_FINITE``, ``DIVERGED`` or ``INTERRUPTED``.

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

    After a failure, the last is the last whose loss was finite.
    """
    history: History
    params_epoch: Any
    """The index in the history that describes ``params``; −1 if it has no entry."""
    stopped_early: Any
    """Whether ``patience`` or the callback ended the run."""
    initial_loss: Any
    """On the first batch, before any step."""
    validation_rows: Any
    code: Any
    optimizer_state: Any = None
    """After the last step. It is ``None`` in a callback, a sweep or a fold, and after a failure."""
    every: Any = 0
    """The steps from one entry of the history to the next; 0 for an epoch."""

    @property
    def _arrays(self) -> Any:
        return jnp if trees.is_traced(self) else np

    @property
    def entries(self) -> Any:
        """How many entries of the history were completed."""
        return (self.history.step >= 0).sum(-1)

    @property
    def is_by_epoch(self) -> bool:
        """Whether the history has one entry for each epoch."""
        return bool(self.every == 0 and self.entries == self.epochs)

    def _final(self, values: Any) -> Any:
        if values is None:
            return None
        xp = self._arrays
        padded = xp.concatenate(
            [values, xp.full((*values.shape[:-1], 1), np.nan, values.dtype)], -1
        )
        return xp.take_along_axis(padded, xp.asarray(self.params_epoch)[..., None], -1)[..., 0][()]

    @property
    def train_loss(self) -> Any:
        """The training loss in the entry that ``params`` come from."""
        return self._final(self.history.train_loss)

    @property
    def validation_loss(self) -> Any:
        """The validation loss in that entry."""
        return self._final(self.history.validation_loss)

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics in that entry."""
        return {name: self._final(values) for name, values in self.history.metrics.items()}

    def _describe(self) -> str:
        verbs = {Status.INTERRUPTED: "Interrupted after", Status.DIVERGED: "Diverged in"}
        verb = verbs.get(
            self.status, "Stopped early after" if self.stopped_early else "Trained for"
        )
        epochs = f"{_counted(self.epochs, 'epoch')}, " if self.epochs or self.is_by_epoch else ""
        lines, history = [f"{verb} {epochs}{_counted(self.steps, 'step')}."], self.history
        curves = [
            ("training loss", history.train_loss),
            ("validation loss", history.validation_loss),
        ]
        for name, values in [*curves, *history.metrics.items()]:
            if values is not None and self.entries:
                lines.append(f"  {name:<15}  {values[0]:.4g} → {self._final(values):.4g}")
        if (index := self.params_epoch) != self.entries - 1:
            when = f"epoch {index + 1}" if self.is_by_epoch else f"step {history.step[index]:,}"
            lines.append(f"  These are the parameters from {when}, the best.")
        return "\n".join(lines + [f"  {line}" for line in self._trouble()])

    def _trouble(self) -> list[str]:
        if self.status == Status.DIVERGED:
            return [f"The loss rose from {self.initial_loss:.4g}.", _ADVICE]
        if self.status != Status.NON_FINITE:
            return []
        watched = [x for x in (self.validation_loss, *self.metrics.values()) if x is not None]
        if self.entries and not np.isfinite(watched).all():
            return ["Validation or a metric met NaN or infinity. Check its data."]
        return [
            f"Step {self.steps + 1:,} met NaN or infinity; the parameters are from before it.",
            f"Check the data for NaN. {_ADVICE}",
        ]


def _counted(number: Any, noun: str) -> str:
    return f"{int(number):,} {noun}{'s' * int(number != 1)}"
