"""``fit``'s arguments, checked and brought into the form that the compiled code takes."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.checks import Seed
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._core.xla_cpu import with_fast_convolutions
from jaxopt_notes._objective.batches import Batches, checked_rows
from jaxopt_notes._objective.calling import Loss, Mode, any_tree, checked_function, evaluate, scalar
from jaxopt_notes._objective.means import Need
from jaxopt_notes._objective.objective import Objective, placed
from jaxopt_notes._objective.passes import Streamed
from jaxopt_notes._objective.streams import as_stream, check_columns
from jaxopt_notes.training.epochs import advance, all_epochs
from jaxopt_notes.training.run import History, Run, columns_of
from jaxopt_notes.training.steps import Job, Patience, Progress, start
from jaxopt_notes.transforms import chain, proximal
from jaxopt_notes.transforms.captures import traced_link
from jaxopt_notes.transforms.packing import packed_if_faster
from jaxopt_notes.transforms.value import Link

MOST_PER_ROUND = 4096
"""The most epochs in one call of the compiled loop."""


class Plan(NamedTuple):
    """A job, where it starts, how long it runs, and the data that it does not hold."""

    job: Job
    params: Tree
    epochs: int
    data: Streamed | None
    scores: Streamed | None  # where the validation loss or the metrics come from a stream
    accumulate: int
    columns: list[str]
    objective: Objective  # with the user's own objects, which the job leaves out
    optimizer: Link  # likewise

    @property
    def is_streamed(self) -> bool:
        return self.data is not None or self.scores is not None

    @property
    def validation_rows(self) -> Any:
        held = self.job.scores if "validation_loss" in self.columns else None
        return np.int32(0) + (0 if held is None else held.batches.rows)

    def advance(self, progress: Progress, epochs: int, steps: Any) -> tuple[Progress, jax.Array]:
        room = MOST_PER_ROUND, len(self.columns)
        return advance(progress, self.job, np.int32(epochs), np.int32(steps), room)

    def begin(self) -> Progress | None:
        """The start, with the loop compiled; or ``None`` under ``jit``, ``vmap`` and ``grad``."""
        if trees.is_traced((self.job, self.params)):
            return None
        progress = start(self.job, self.params)
        if not (self.is_streamed or trees.is_traced(progress)):
            progress = self.advance(progress, 0, 0)[0]
        return None if trees.is_traced(progress) else progress

    def run_traced(self) -> Run:
        """All epochs as one compiled loop."""
        run = _whole_run(self.job, self.params, self.epochs, self.columns, self.validation_rows)
        return run.handed_back(self.objective)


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
    args: Any = (),
    only: Selection = None,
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
    tables: dict[str, Any] = {}
    stream, validation_stream = (
        as_stream(data, "data", tables),
        as_stream(validation, "validation", tables),
    )
    check_columns(data, "data", tables)
    check_columns(validation, "validation", tables)
    if data is None and validation is not None:
        raise ValueError("validation needs data, and a loss that takes a batch")
    if patience is not None and validation is None:
        raise ValueError("patience needs validation data, whose loss it watches")
    if eigenvalues and stream:
        raise ValueError("eigenvalues needs the training data in memory, not a stream")
    accumulate = checks.count("accumulate", accumulate)
    metrics, key = _checked_metrics(metrics), checks.as_key("seed", seed)
    given = {"args": args, "only": only, "mesh": mesh, "key": key, "lengths": lengths[0]}
    read = Objective.read(loss, params, data, batch_size, mode=Mode.TRAINING, output=_LOSS, **given)
    layout, key = read.layout, read.layout.put(key)

    training, size = read, None
    if not stream:
        size = read.batches.size
        training = _weighed(read.traced().on_device(), key)
        training = training.over(read.batches.resized(size * accumulate))

    measures = {"the loss": loss} if validation is not None else {}
    measures |= {f"the metric '{name}'": fn for name, fn in metrics.items()}
    scoring = read.changed(
        fn=functools.partial(_measured, measures), output=any_tree, mode=Mode.EVALUATION
    )
    scored = stream if validation is None else validation_stream
    if validation is not None and not scored:
        held = Batches.of(checked_rows(validation, "validation"), batch_size, lengths[1])
        scoring = scoring.over(placed(held, layout))

    optimizer = chain(optimizer) if penalty is None else proximal(optimizer, penalty)
    with layout.entered():
        link = traced_link(optimizer, read.params)
    job = Job(
        objective=_without_model(training),
        optimizer=packed_if_faster(link, read.params) if packing else link,
        dtypes=read.source.dtypes,
        key=key,
        batch_size=size,
        scores=_without_model(scoring.traced().on_device()) if measures and not scored else None,
        curvature=_without_model(read.changed(mode=Mode.ANALYSIS).traced().on_device())
        if eigenvalues
        else None,
        patience=None if patience is None else _as_patience(patience, min_delta),
    )
    return Plan(
        job,
        read.params,
        checks.count("epochs", epochs, minimum=0),
        data=Streamed(read, stream) if stream else None,
        scores=Streamed(scoring, scored) if measures and scored else None,
        accumulate=accumulate,
        columns=columns_of(bool(eigenvalues), validation is not None, metrics),
        objective=read,
        optimizer=optimizer,
    )


_LOSS = functools.partial(scalar, name="the loss")


def _without_model(objective: Objective) -> Objective:
    """The parameters are in the progress, and a second set would be passed with every call."""
    return objective.with_model(None, objective.state)


def _weighed(objective: Objective, key: jax.Array) -> Objective:
    if objective.batches.is_single or Need.WEIGHTS not in objective.structure.needs:
        return objective
    with objective.layout.entered():
        weights = _weights(objective, key if objective.takes_key else None)
    return dataclasses.replace(objective, weights=weights)


@compiled
def _weights(objective: Objective, key: jax.Array | None) -> Any:
    weighed = objective.weighed(trees.each(trees.widen, objective.params), key)
    return objective.layout.replicated(weighed.weights)


def _measured(measures: dict[str, Loss], model: Tree, *rest: Any) -> jax.Array:
    """In one function, so that XLA finds the forward pass that they share."""
    copies = (jax.tree.map(lambda x: x, model) for _ in measures)
    pairs = zip(measures.items(), copies, strict=True)
    return jnp.array([scalar(evaluate(fn, copy, *rest), name) for (name, fn), copy in pairs], float)


def _checked_metrics(metrics: Any) -> dict[str, Loss]:
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"metrics must be a dict from names to functions, not {metrics!r}")
    return dict(sorted((str(k), checked_function(fn)) for k, fn in (metrics or {}).items()))


def _as_patience(patience: Any, min_delta: Any) -> Patience:
    epochs = np.int32(checks.count("patience", patience))
    return Patience(epochs, checks.non_negative("min_delta", min_delta))
