"""``fit``'s arguments, checked and brought into the form that the compiled code takes."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxopt_notes._core import _data, checks, trees
from jaxopt_notes._core._data import Batches
from jaxopt_notes._core.checks import Seed
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._core.xla_cpu import with_fast_convolutions
from jaxopt_notes._objective.objective import Function, Loss, Objective, placed
from jaxopt_notes._objective.streams import PLACEHOLDER, Stream, as_stream
from jaxopt_notes.training.epochs import advance, all_epochs
from jaxopt_notes.training.run import History, Run, columns_of
from jaxopt_notes.training.steps import Job, Patience, Progress, start
from jaxopt_notes.transforms import chain, proximal
from jaxopt_notes.transforms.packing import packed_if_faster
from jaxopt_notes.transforms.value import Link

MOST_PER_ROUND = 4096
"""The most epochs in one call of the compiled loop."""


class Plan(NamedTuple):
    """A job, where it starts, how long it runs, and the data that it does not hold."""

    job: Job
    params: Tree
    epochs: int
    data: Stream | None
    validation: Stream | None
    accumulate: int

    @property
    def is_streamed(self) -> bool:
        return self.data is not None or self.validation is not None

    @property
    def columns(self) -> list[str]:
        return columns_of(self.job, self.job.validation is not None or self.validation is not None)

    @property
    def validation_rows(self) -> Any:
        return np.int32(0) + (0 if self.job.validation is None else self.job.validation.rows)

    def advance(self, progress: Progress, epochs: int, steps: Any) -> tuple[Progress, jax.Array]:
        room = MOST_PER_ROUND, len(self.columns)
        return advance(progress, self.job, np.int32(epochs), np.int32(steps), room)

    def begin(self) -> Progress | None:
        """The start, with the loop compiled; or ``None`` under ``jit``, ``vmap`` and ``grad``."""
        if trees.is_traced((self.job, self.params)):
            return None
        progress = start(self.job, self.params)
        if not (self.is_streamed or trees.is_traced(progress)):
            progress = self.advance(progress, 0, 0)[0]  # the loss may hold tracers
        return None if trees.is_traced(progress) else progress

    def run_traced(self) -> Run:
        """All epochs as one compiled loop."""
        run = _whole_run(self.job, self.params, self.epochs, self.columns, self.validation_rows)
        return run.handed_back(self.job)


@compiled
@with_fast_convolutions
def _whole_run(job: Job, params: Tree, epochs: int, columns: list[str], rows: Any) -> Run:
    progress, table = all_epochs(job, params, (epochs, len(columns)))
    return Run.of(job, progress, History.of(table, columns), rows)


def planned(
    loss: Loss,
    params: Tree,
    optimizer: Link,
    data: Tree,
    epochs: int,
    batch_size: int | None,
    *,
    validation: Tree = None,
    metrics: Mapping[str, Loss] | None = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    penalty: Callable[[Tree], jax.Array] | None = None,
    accumulate: int = 1,
    eigenvalues: bool = False,
    mesh: Mesh | None = None,
    seed: Seed = 0,
    packing: bool = True,
    lengths: tuple[Collection[int], Collection[int]] = ((), ()),
) -> Plan:
    """The plan for ``fit``'s arguments.

    Plans share one compiled program if their numbers of training and validation rows are among the
    same two ``lengths``.
    """
    stream, validation_stream = as_stream(data, "data"), as_stream(validation, "validation")
    if data is None and validation is not None:
        raise ValueError("validation needs data, and a loss that takes a batch")
    if patience is not None and validation is None:
        raise ValueError("patience needs validation data, whose loss it watches")
    if eigenvalues and stream:
        raise ValueError("eigenvalues needs the training data in memory, not a stream")
    accumulate = checks.count("accumulate", accumulate)
    per_step = None if batch_size is None else checks.count("batch_size", batch_size) * accumulate

    held = PLACEHOLDER if stream else data
    objective, moving = Objective.of(loss, params, held, per_step, mesh=mesh, lengths=lengths[0])
    if validation is not None and not validation_stream:
        validation = _data.checked_rows(validation, "validation")
        validation = placed(Batches.of(validation, batch_size, lengths[1]), objective.layout)

    optimizer = chain(optimizer) if penalty is None else proximal(optimizer, penalty)
    job = Job(
        objective=objective,
        optimizer=packed_if_faster(optimizer, moving) if packing else optimizer,
        dtypes=trees.each(lambda x: x.dtype, moving),
        key=objective.layout.put(checks.as_key("seed", seed)),
        batch_size=objective.batches.resized(batch_size).size,
        validation=None if validation_stream else validation,
        metrics=_as_metrics(metrics, data is not None),
        patience=None if patience is None else _as_patience(patience, min_delta),
        eigenvalues=bool(eigenvalues),
    )
    epochs = checks.count("epochs", epochs, minimum=0)
    return Plan(job, moving, epochs, stream, validation_stream, accumulate)


def _as_metrics(metrics: Any, has_data: bool) -> dict[str, Function]:
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"metrics must be a dict from names to functions, not {metrics!r}")
    return {str(name): Function.of(fn, has_data) for name, fn in (metrics or {}).items()}


def _as_patience(patience: Any, min_delta: Any) -> Patience:
    epochs = np.int32(checks.count("patience", patience))
    return Patience(epochs, checks.non_negative("min_delta", min_delta))
