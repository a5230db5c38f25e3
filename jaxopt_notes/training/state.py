"""What a training run consists of: the job, which stays the same, and the progress."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.tracing import Traced
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective.devices import Layout
from jaxopt_notes._objective.models import State
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.training.timetable import Position
from jaxopt_notes.transforms import Transformation, evaluation_params
from jaxopt_notes.transforms.evaluation import has_average, training_params


class Stopping(NamedTuple):
    """When to stop early."""

    patience: Any
    min_delta: Any
    column: str  # of the history
    sign: int  # that makes lower better


class Job(NamedTuple):
    objective: Objective  # each of its batches is one step; of a stream it has none
    optimizer: Transformation
    is_packed: bool  # by us, so that its state has to be unpacked for the user
    dtypes: Tree  # of the parameters, as the loss expects them
    key: jax.Array
    batch_size: int | None  # the most rows that the loss sees at once
    drop_last: bool
    is_small: bool  # whether the model is, so that a call takes many steps
    tallied: tuple[str, ...]  # the loss's own metrics, unless validation measures them
    scores: Objective | None  # the validation loss and the metrics, from data in memory
    curvature: Objective | None  # whose eigenvalues are recorded
    probe: tuple[Objective, Traced] | None  # a few rows, and the optimizer's response
    stopping: Stopping | None

    @property
    def layout(self) -> Layout:
        return self.objective.layout


class Model(NamedTuple):
    """The trained leaves are float32 or wider, so that small steps add up."""

    params: Tree
    state: State
    average_state: State | None = None  # the batch statistics of a schedule-free average

    def narrowed(self, dtypes: Tree) -> "Model":
        return self._replace(params=each(trees.cast, self.params, dtypes))


class Best(NamedTuple):
    """The entry with the lowest monitored value so far."""

    model: Model
    value: jax.Array
    entry: jax.Array
    bar: jax.Array  # the value at the last improvement of more than min_delta
    waited: jax.Array  # the entries since then


class Tally(NamedTuple):
    """Sums over the steps since the last entry."""

    sums: jax.Array  # the norms taken, the rows, and then by rows the loss and each of its metrics
    roundoff: jax.Array  # what rounding has added to those (Kahan, 1965)
    squares: jax.Array  # of the gradients' norms, in the layout's shares

    @classmethod
    def empty(cls, job: Job) -> "Tally":
        zeros = jnp.zeros(3 + len(job.tallied))
        return cls(zeros, zeros, job.layout.as_shares(jnp.zeros(())))


class Progress(NamedTuple):
    model: Model
    previous: Model  # the model before the last step
    optimizer: Any
    best: Best | None
    sharpest: jax.Array | None  # the direction at the last entry, from which the next search starts
    tally: Tally
    position: Position  # it stands still after a failure
    order: jax.Array | None  # of the rows in this epoch
    initial_loss: jax.Array
    finite: jax.Array
    rolled_back: Any  # for a large model: whether the last good one is back in ``model``

    @property
    def evaluated(self) -> Model:
        """What is validated and returned."""
        params, state, average_state = self.model
        params = evaluation_params(self.optimizer, params)
        return Model(params, state if average_state is None else average_state)

    def placed(self, layout: Layout) -> "Progress":
        """Under ``jit``: with each array on the devices that it started on."""
        tally = self.tally._replace(squares=None)  # type: ignore[arg-type]
        placed = layout.like_params(self._replace(tally=tally))
        squares = layout.as_shares(self.tally.squares)
        return placed._replace(tally=placed.tally._replace(squares=squares))


def is_running(job: Job, progress: Progress) -> Any:
    if job.stopping is None or progress.best is None:
        return progress.finite
    return progress.finite & (progress.best.waited < job.stopping.patience)


@compiled
def start(job: Job, model: Model, optimizer: Any = None) -> Progress:
    """A beginning with buffers of its own, which can be donated."""
    params, state = each(trees.widen, model.params), model.state
    if optimizer is None:
        optimizer = job.optimizer.init(params)
    else:
        params = training_params(optimizer, params)
    has_statistics = any(map(trees.is_float, state.values()))
    model = Model(params, state, state if has_statistics and has_average(optimizer) else None)
    zero, highest = jnp.int32(0), jnp.full((), jnp.inf, float)
    batches = job.objective.batches
    is_shuffled = batches is not None and not batches.is_single
    progress = Progress(
        model=model,
        previous=model,
        optimizer=optimizer,
        best=job.stopping and Best(Model(params, state), highest, zero - 1, highest, zero),
        sharpest=job.probe and jnp.zeros(Coordinates(params).size, Coordinates(params).dtype),
        tally=Tally.empty(job),
        position=Position(*[zero] * len(Position._fields)),
        order=jnp.zeros(batches.lengths[-1], np.int32) if is_shuffled else None,
        initial_loss=jnp.zeros(()),
        finite=jnp.array(True),
        rolled_back=None if job.is_small else jnp.array(False),
    )
    return jax.tree.map(jnp.copy, progress).placed(job.layout)
