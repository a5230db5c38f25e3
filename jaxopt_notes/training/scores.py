"""A mean loss together with its sampling noise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.results import result
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._core.xla_cpu import with_fast_convolutions
from jaxopt_notes._objective.devices import Layout
from jaxopt_notes._objective.objective import Loss, Objective
from jaxopt_notes._objective.streams import as_stream


@result
class Score:
    """The mean of a loss or metric over some rows.

    >>> jn.Score.of([1, 2, 3, 6])
    3 ± 1.1, over 4 rows
    """

    value: Any
    variance: Any
    """Of a single row's loss."""
    rows: Any

    @classmethod
    def of(cls, losses: Any) -> "Score":
        """From the loss of each row."""
        losses = np.asarray(losses, float)
        if losses.ndim != 1 or not losses.size:
            raise ValueError(f"expected one loss for each row, not shape {losses.shape}")
        return cls(losses.mean(), losses.var(), np.int32(len(losses)))

    @property
    def standard_error(self) -> Any:
        """Of ``value``, for independent rows. It is NaN for a single row."""
        with np.errstate(invalid="ignore"):
            return (self.variance / (self.rows - 1)) ** 0.5

    def __float__(self) -> float:
        return float(self.value)

    def _describe(self) -> str:
        return f"{self.value:.4g} ± {self.standard_error:.2g}, over {self.rows:,} rows"


def evaluate(
    loss: Loss, params: Tree, data: Tree, batch_size: int | None = 256, *, mesh: Mesh | None = None
) -> Score:
    """The mean of ``loss(params, batch)`` over all rows, without dropout, and its standard error.

    Arguments are as for ``fit``. The error comes from the loss on each row alone.

    >>> jn.evaluate(lambda x, rows: (x * rows).mean(), 1.0, [1, 2, 3, 6])
    3 ± 1.1, over 4 rows
    """

    def score(data: Tree, size: int | None) -> Score:
        objective, moving = Objective.of(loss, params, data, size, mesh=mesh)
        with objective.layout.entered():
            return objective.layout.handed_back(_score(objective, moving))

    if data is None:
        raise ValueError("evaluate needs data")
    if (stream := as_stream(data, "data")) is None:
        return score(data, batch_size)
    parts = [jax.tree.leaves(score(batch, None)) for batch in stream.batches(Layout())]
    values, variances, rows = np.array(jax.device_get(parts), float).T
    mean = np.average(values, weights=rows)
    return Score(mean, np.average(variances + (values - mean) ** 2, weights=rows), int(rows.sum()))


@compiled
@with_fast_convolutions
def _score(objective: Objective, moving: Tree) -> Score:
    mean = objective.mean(lambda batch: objective.on(moving, batch), jnp.zeros(()))

    def deviation(row: Tree) -> jax.Array:
        alone = jax.tree.map(lambda x: x[None], row)
        return (objective.loss.evaluate(objective.whole(moving), alone) - mean) ** 2

    def spread(batch: Tree) -> jax.Array:
        return jax.vmap(deviation)(objective.layout.by_rows(batch)).mean()

    found = Score(mean, objective.mean(spread, jnp.zeros(())), jnp.int32(objective.batches.rows))
    return objective.layout.replicated(found)
