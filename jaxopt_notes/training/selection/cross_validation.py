"""N-fold cross-validation, with one compiled program for all folds."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.checks import Seed
from jaxopt_notes._core.results import HasStatus, Status, result
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.batches import checked_rows, rows_in
from jaxopt_notes._objective.calling import Loss
from jaxopt_notes._objective.streams import as_stream
from jaxopt_notes.training.fitting import execute
from jaxopt_notes.training.plan import make_plan
from jaxopt_notes.training.run import Run
from jaxopt_notes.training.selection.splits import dealt, rows_of
from jaxopt_notes.transforms.value import Link


@result
class CrossValidation(HasStatus):
    """The outcome of ``cross_validate``. Its means are NaN unless every fold succeeded.

    >>> loss = lambda x, rows: ((x - rows) ** 2).mean()
    >>> jn.cross_validate(loss, 0.0, jn.sgd(0.5), [0.0, 2.0], epochs=2, folds=2)
    Cross-validation over 2 folds.
      training loss    0
      validation loss  4 ± 0
    """

    code: Any
    runs: tuple[Run, ...]
    """One for each fold, validated on that fold. After Ctrl-C there are fewer."""
    fold: Any
    """The fold of each row."""

    def _mean(self, values: list[Any]) -> Any:
        xp = jnp if trees.is_traced(self) else np
        rows = xp.asarray([run.validation_rows for run in self.runs])
        return xp.where(self.success, xp.average(xp.asarray(values), 0, rows), np.nan)[()]

    @property
    def train_loss(self) -> Any:
        return self._mean([run.train_loss for run in self.runs])

    @property
    def validation_loss(self) -> Any:
        """The mean over all rows, each judged by the model that was not trained on it."""
        return self._mean([run.validation_loss for run in self.runs])

    @property
    def metrics(self) -> dict[str, Any]:
        """Likewise for each metric."""
        each = [run.metrics for run in self.runs]
        return {name: self._mean([metrics[name] for metrics in each]) for name in each[0]}

    @property
    def standard_error(self) -> Any:
        """Of the validation loss, from its spread over the folds. It errs on the low side."""
        mean = self.validation_loss
        spread = self._mean([(run.validation_loss - mean) ** 2 for run in self.runs])
        return (spread / max(len(self.runs) - 1, 1)) ** 0.5

    def _describe(self) -> str:
        if not self.success:
            index = [run.success for run in self.runs].index(False)
            return f"Cross-validation has no result. Fold {index}: {self.runs[index]!r}"
        lines = [
            f"Cross-validation over {len(self.runs)} folds.",
            f"  training loss    {self.train_loss:.4g}",
            f"  validation loss  {self.validation_loss:.4g} ± {self.standard_error:.2g}",
        ]
        return "\n".join(lines + [f"  {name:<15}  {x:.4g}" for name, x in self.metrics.items()])


def cross_validate(
    loss: Loss,
    params: Tree,
    optimizer: Link | None = None,
    data: Tree = None,
    epochs: int | None = None,
    batch_size: int | None = 32,
    *,
    folds: int = 5,
    stratify: Any = None,
    groups: Any = None,
    split_seed: Seed = 0,
    progress: bool | None = None,
    **options: Any,
) -> CrossValidation:
    """``fit`` from the same start once for each fold, which is held out as its validation data.

    Args:
        data: A pytree of arrays with one leading axis of rows.
        folds: How many. Every row is in exactly one, also where they cannot be equal.
        stratify, groups: As for ``split``.
        split_seed: For the folds. It is apart from ``seed``, so that runs compare on equal folds.
        options: Those of ``fit``, except ``validation``, ``callback`` and ``checkpoint``.
            ``patience`` picks the best epoch on the held-out fold, which flatters the result.

    >>> loss = lambda x, rows: ((x - rows) ** 2).mean()
    >>> print(jn.cross_validate(loss, 0.0, jn.sgd(0.5), [0.0, 3.0, 6.0], folds=3).validation_loss)
    13.5
    """
    if refused := sorted(
        {"validation", "callback", "checkpoint", "checkpoint_every", "resume"} & {*options}
    ):
        raise TypeError(f"cross_validate does not take {refused[0]}")
    if data is None or as_stream(data, "data"):
        raise TypeError("cross_validate needs data, in memory and not as a stream")
    data, folds = checked_rows(data), checks.count("folds", folds, minimum=2)
    fold = dealt(rows_in(data), [1 / folds] * folds, stratify, groups, split_seed)
    held = np.bincount(fold)
    options["lengths"] = (len(fold) - held).tolist(), held.tolist()
    runs = []
    for index in range(folds):
        train, validation = rows_of(data, fold != index), rows_of(data, fold == index)
        plan = make_plan(
            loss, params, optimizer, train, epochs, batch_size, validation=validation, **options
        )
        runs.append(dataclasses.replace(execute(plan, progress), optimizer_state=None))
        if runs[-1].status is Status.INTERRUPTED:
            break
    maximum: Any = jnp.maximum if trees.is_traced(runs) else np.maximum
    return CrossValidation(functools.reduce(maximum, [run.code for run in runs]), tuple(runs), fold)
