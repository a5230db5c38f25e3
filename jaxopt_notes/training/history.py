"""The numbers that a run records as it goes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees

METRIC = "metrics/"
"""How the column of a metric starts."""


class History(NamedTuple):
    """One entry for each epoch, or for each ``every`` steps; ``None`` for what was not asked for.

    An entry that met NaN or infinity has NaN throughout.

    >>> print(jn.fit(jnp.square, 1.0, jn.sgd(0.25), epochs=3).history.gradient_norm)
    [2.  1.  0.5]
    """

    train_loss: Any
    """The mean over all rows of the loss met since the entry before, without the penalty."""
    gradient_norm: Any
    """The root mean square of the norm of the batch's gradient, at every eighth step."""
    learning_rate: Any
    """At the last of them; NaN if the optimizer is optax's or has several."""
    smallest_eigenvalue: Any
    """Of the training loss's Hessian. This and the rest are measured after those steps."""
    largest_eigenvalue: Any
    validation_loss: Any
    metrics: dict[str, Any]
    """On the validation data, or on the training data if there is none."""
    step: Any
    """How many steps had been taken; −1 for an entry that was not completed."""
    sharpness: Any
    """As ``stability`` has it, on a few rows of the training data."""
    largest_rate: Any

    @classmethod
    def of(cls, table: dict[str, Any]) -> "History":
        metrics = {k.removeprefix(METRIC): x for k, x in table.items() if k.startswith(METRIC)}
        return cls(**{name: table.get(name) for name in cls._fields} | {"metrics": metrics})  # type: ignore[arg-type]


def with_gaps_marked(table: dict[str, Any]) -> dict[str, Any]:
    """NaN for the entries that were not completed."""
    xp, made = jnp if trees.is_traced(table) else np, table["step"] >= 0
    return {k: x if k == "step" else xp.where(made, x, np.nan) for k, x in table.items()}


class Log:
    """A table on the host that grows by doubling, so that looking at it copies nothing."""

    def __init__(self, table: dict[str, np.ndarray]) -> None:
        self._columns, self._length = table, len(table["step"])

    def __len__(self) -> int:
        return self._length

    @property
    def table(self) -> dict[str, np.ndarray]:
        return {name: x[: self._length] for name, x in self._columns.items()}

    def extend(self, table: dict[str, np.ndarray]) -> None:
        """A column has NaN wherever it was not measured."""
        start, end = self._length, self._length + len(table["step"])
        for name, like in (table | self._columns).items():
            if name not in self._columns or len(like) < end:
                grown = np.full(2 * end, -1 if name == "step" else np.nan, like.dtype)
                grown[:start] = self._columns.get(name, grown)[:start]
                self._columns[name] = grown
            if name in table:
                self._columns[name][start:end] = table[name]
        self._length = end
