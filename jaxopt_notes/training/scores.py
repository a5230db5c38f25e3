"""A mean loss together with its sampling noise."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled, lenient
from jaxopt_notes._core.replay import Mean, Replacement
from jaxopt_notes._core.results import result
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.batches import resized
from jaxopt_notes._objective.calling import Loss, Mode
from jaxopt_notes._objective.means import Sums, replacing
from jaxopt_notes._objective.models import State
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes._objective.passes import Streamed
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
        """From ``losses``, one for each row."""
        losses = np.asarray(losses, float)
        if losses.ndim != 1 or not losses.size:
            raise ValueError(f"expected one loss for each row, not shape {losses.shape}")
        return cls(losses.mean(), losses.var(), np.int32(len(losses)))

    @property
    @lenient
    def standard_error(self) -> Any:
        """Of ``value``, for independent rows. It is NaN for a single row."""
        with np.errstate(invalid="ignore"):
            return (self.variance / (self.rows - 1)) ** 0.5

    def __float__(self) -> float:
        return float(self.value)

    def _describe(self) -> str:
        return f"{self.value:.4g} ± {self.standard_error:.2g}, over {self.rows:,} rows"


def evaluate(
    loss: Loss,
    params: Tree,
    data: Tree,
    batch_size: int | None = 256,
    *,
    args: Any = (),
    mesh: Mesh | None = None,
) -> Score:
    """The mean of ``loss(params, batch)`` over all rows, without dropout, and its standard error.

    Arguments are as for ``fit``. The error comes from the loss on each row alone, and for a
    weighted mean from each row's pull on it.

    >>> jn.evaluate(lambda x, rows: (x * rows).mean(), 1.0, [1, 2, 3, 6])
    3 ± 1.1, over 4 rows
    """
    if data is None:
        raise ValueError("evaluate needs data")
    objective = Objective.read(
        loss, params, data, batch_size, args=args, mesh=mesh, mode=Mode.EVALUATION
    )
    with objective.layout.entered():
        if (stream := as_stream(data, "data")) is None:
            examples = objective.batches.examples
            score = _score(objective.traced([resized(examples[0], 1), *examples]))
            return objective.layout.handed_back(score)
        streamed = Streamed(objective, stream, by_row=True)
        (values, first, second), rows = streamed.measured(
            _moments_on, (objective.params, objective.state)
        )
    mean = np.average(values, weights=rows)
    shifts = values - mean
    return Score(
        mean, np.average(second + shifts * (2 * first + shifts), weights=rows), int(rows.sum())
    )


def _moments(objective: Objective, sums: Sequence[Sums | None]) -> tuple[jax.Array, ...]:
    """The value, and the mean and the mean square of the rows' deviations from it."""
    params, given = trees.each(trees.widen, objective.params), replacing(sums) or None
    value, state = objective.mean(params, sums=sums)

    def deviation(row: Tree) -> jax.Array:
        def alone(given: Any) -> tuple[jax.Array, list[Mean]]:
            batch = jax.tree.map(lambda x: x[None], row)
            (own, _), means = objective.function.with_means(given, params, state, batch, None)
            return trees.widen(own), means

        own, means = alone(given)
        if given is None:
            return own - value
        # The delta method: a row moves a pooled mean toward its own, by its share of the weight.
        pulls = [
            Replacement(x and (mean.value - x.mean) * mean.weights / trees.nonzero(x.weight))
            for x, mean in zip(sums, means, strict=True)
        ]
        return own - value + jax.jvp(lambda given: alone(given)[0], (given,), (pulls,))[1]

    def powers(state: State, batch: Tree, _: None) -> tuple[Any, State]:
        deviations = jax.vmap(deviation)(objective.layout.by_rows(batch))
        return (deviations.mean(), (deviations**2).mean()), state

    return objective.layout.replicated((value, *objective.average(powers)[0]))


_moments_on = compiled(_moments)


@compiled
def _score(objective: Objective) -> Score:
    value, _, variance = _moments(
        objective, objective.pooled(trees.each(trees.widen, objective.params))
    )
    return Score(value, variance, objective.layout.replicated(jnp.int32(objective.batches.rows)))
