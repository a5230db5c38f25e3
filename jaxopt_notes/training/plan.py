"""``fit``'s arguments, checked and brought into the form that the compiled code takes."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.checks import Seed
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.batches import Batches, checked_rows, rows_in
from jaxopt_notes._objective.calling import Loss, Mode, measured, scalar
from jaxopt_notes._objective.means import Need
from jaxopt_notes._objective.objective import Objective, placed
from jaxopt_notes._objective.passes import Streamed
from jaxopt_notes._objective.streams import Stream, as_stream, check_columns
from jaxopt_notes.optimizers import auto
from jaxopt_notes.training import monitoring
from jaxopt_notes.training.chunks import Columns
from jaxopt_notes.training.feed import Feed
from jaxopt_notes.training.state import Job, Model
from jaxopt_notes.training.timetable import NEVER, Epoch, Timetable
from jaxopt_notes.transforms import Transformation, proximal
from jaxopt_notes.transforms.captures import frozen_leaves, traced_link
from jaxopt_notes.transforms.packing import packed_if_faster
from jaxopt_notes.transforms.rules import Role
from jaxopt_notes.transforms.value import Link, rule_of

_DEFAULT_EPOCHS = 20
_SMALL_MODEL = 500_000  # numbers; for a larger one, a step takes longer than calling it


class Plan(NamedTuple):
    """A job, where it starts, how long it runs, and the data that it does not hold."""

    job: Job
    start: Model
    optimizer_state: Any  # to start from, if not the optimizer's own
    timetable: Timetable
    epoch: Epoch | None  # of data in memory
    stream: Feed | None
    scores: Streamed | None  # where the validation loss or the metrics come from a stream
    accumulate: int
    columns: Columns
    objective: Objective  # with the user's own objects, which the job leaves out
    optimizer: Link  # likewise

    @property
    def is_streamed(self) -> bool:
        return self.stream is not None or self.scores is not None

    @property
    def validation_rows(self) -> Any:
        held = self.job.scores if "validation_loss" in self.columns else None
        return np.int32(0) + (0 if held is None else held.batches.rows)


def make_plan(
    loss: Loss,
    params: Tree,
    optimizer: Link | None,
    data: Tree,
    epochs: int | None,
    batch_size: int | None,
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
    stream = as_stream(data, "data", tables)
    validation_stream = as_stream(validation, "validation", tables)
    check_columns(data, "data", tables)
    check_columns(validation, "validation", tables)
    timetable, metrics = _timetable(epochs, steps, every), monitoring.checked_metrics(metrics)
    if data is None and validation is not None:
        raise ValueError("validation needs data, and a loss that takes a batch")
    if eigenvalues and stream:
        raise ValueError("eigenvalues needs the training data in memory, not a stream")
    if metrics and stream and validation is None and steps is not None:
        raise ValueError(
            "metrics would take a whole pass over a stream that may never end; pass validation "
            "data, or return them from the loss as (value, {name: number})"
        )
    if optimizer is None and optimizer_state is not None:
        raise ValueError("optimizer_state needs the optimizer that made it; pass that too")
    accumulate, key = checks.count("accumulate", accumulate), checks.as_key("seed", seed)

    given = {"args": args, "only": only, "mesh": mesh, "key": key, "lengths": lengths[0]}
    read = Objective.read(
        loss, params, data, batch_size, mode=Mode.TRAINING, output=measured, **given
    )
    rows = 0 if stream else rows_in(data) if lengths[0] else read.batches.rows
    if optimizer is None:
        length = timetable.steps
        if length == NEVER:
            length = timetable.epochs * _steps_of_epoch(read, rows, stream, accumulate, drop_last)
        optimizer = auto(max(length, 1))
    optimizer = optimizer if penalty is None else proximal(optimizer, penalty)
    read, link = _with_optimizer(read, optimizer)
    key, feed, epoch = read.layout.put(key), None, None
    if stream:
        feed = Feed(read, stream, accumulate)
        training = feed.traced([feed.example])
    else:
        training = _in_memory(read, link, key, accumulate, drop_last)
        epoch = _epoch(training.batches, rows, drop_last)

    own = tuple(training.output_names.metrics)
    scoring = monitoring.scoring(read, loss, metrics, own, validates=validation is not None)
    scored = stream if validation is None else validation_stream
    if scoring and validation is not None and not scored:
        held = Batches.of(checked_rows(validation, "validation"), batch_size, lengths[1])
        scoring = scoring.over(placed(held, read.layout))
    scores = _for_job(scoring) if scoring and not scored else None
    columns = monitoring.columns(
        own, metrics, scores, validation is not None, bool(eigenvalues), bool(stability)
    )
    is_small = _is_small(read)
    is_packed = packing and is_small and optimizer_state is None and mesh is None and not stability
    running = packed_if_faster(link, read.params) if is_packed else link
    job = Job(
        objective=training,
        optimizer=running,
        is_packed=running is not link,
        dtypes=read.source.dtypes,
        key=key,
        batch_size=None if stream else read.batches.size,
        drop_last=bool(drop_last),
        is_small=is_small,
        tallied=own if validation is None else (),
        scores=scores,
        curvature=_for_job(read.changed(mode=Mode.ANALYSIS, output=scalar))
        if eigenvalues
        else None,
        probe=monitoring.probe(read, feed and feed.first, stability, optimizer)
        if stability
        else None,
        stopping=monitoring.stopping(columns, patience, min_delta, monitor, mode),
    )
    return Plan(
        job,
        Model(read.params, read.state),
        None if optimizer_state is None else _matched(optimizer_state, link, read),
        timetable,
        epoch,
        feed,
        Streamed(scoring, scored) if scoring and scored else None,
        accumulate,
        columns,
        read,
        optimizer,
    )


def _timetable(epochs: Any, steps: Any, every: Any) -> Timetable:
    every = None if every is None else checks.count("every", every)
    if steps is None:
        epochs = _DEFAULT_EPOCHS if epochs is None else checks.count("epochs", epochs, minimum=0)
        return Timetable(epochs, NEVER, every)
    if epochs is not None:
        raise ValueError("give epochs or steps, not both")
    if (steps := checks.count("steps", steps, minimum=0)) >= NEVER:
        raise ValueError(f"steps must be below {NEVER:,}")
    return Timetable(NEVER, steps, every)


def _steps_of_epoch(
    read: Objective, rows: int, stream: Stream | None, accumulate: int, drop_last: bool
) -> int:
    """A stream takes a pass to count."""
    if stream:
        return -(-sum(1 for _ in stream.batches(read.layout)) // accumulate)
    batches = read.batches.resized(read.batches.size * accumulate)
    return _epoch(batches, rows, drop_last).steps


def _with_optimizer(objective: Objective, optimizer: Link) -> tuple[Objective, Transformation]:
    """What the optimizer freezes is left out, as by ``only``, unless nothing would remain."""
    with objective.layout.entered():
        link = traced_link(optimizer, objective.params)
        frozen = frozen_leaves(link, objective.params)
        if 0 < len(jax.tree.leaves(frozen)) < len(jax.tree.leaves(objective.params)):
            objective = objective.holding(frozen)
            link = traced_link(optimizer, objective.params)
    return objective, link


def _in_memory(
    read: Objective, link: Link, key: jax.Array, accumulate: int, drop_last: bool
) -> Objective:
    """The traced objective, with a batch for each step."""
    batches = read.batches
    if drop_last and batches.size * accumulate > batches.lengths[0]:
        raise ValueError(f"with drop_last, {batches.lengths[0]:,} rows are too few for one step")
    # The short batch is left untraced if nothing will see it: the loss may take one size only.
    objective = read.traced(batches.examples[-1:] if drop_last else None)
    is_weighted = not batches.is_single and Need.WEIGHTS in objective.structure.needs
    if drop_last and (is_weighted or Role.OBJECTIVE in rule_of(link).role):
        objective = read.traced()
    objective = objective.on_device()
    if is_weighted:
        with objective.layout.entered():
            weights = _weights(objective, key if objective.takes_key else None)
        objective = dataclasses.replace(objective, weights=weights)
    return objective.over(batches.resized(batches.size * accumulate)).with_model(None, {})


def _is_small(objective: Objective) -> bool:
    leaves = jax.tree.leaves((objective.params, objective.source.fixed))
    return sum(x.size for x in leaves if trees.is_array(x)) <= _SMALL_MODEL


def _epoch(batches: Batches, rows: int, drop_last: bool) -> Epoch:
    full, rest = divmod(rows, batches.size)
    ends_short = bool(rest) and not drop_last
    return Epoch(full + ends_short, ends_short, not batches.is_single)


def _for_job(objective: Objective) -> Objective:
    """The model is in the progress, and a second one would be passed with every call."""
    return objective.traced().on_device().with_model(None, {})


@compiled
def _weights(objective: Objective, key: jax.Array | None) -> Any:
    weighed = objective.weighed(trees.each(trees.widen, objective.params), key)
    return objective.layout.replicated(weighed.weights)


def _matched(given: Tree, link: Transformation, objective: Objective) -> Tree:
    """A user's optimizer state, in the structure that ``link`` has for the trained leaves."""
    with objective.layout.entered():
        like = jax.eval_shape(link.init, objective.params)
    return objective.layout.put(trees.by_name(trees.named(given), like, "optimizer_state"))
