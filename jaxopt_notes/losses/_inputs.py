"""Checks of what losses are given. A concrete mistake raises; a traced one becomes NaN."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import inputs, trees
from jaxopt_notes._core.compilation import lenient

ArrayLike = Any
"""A JAX or NumPy array, a list or a number."""


def array(x: ArrayLike, name: str) -> Any:
    """An array, left on the host if that is where it is."""
    if isinstance(x, jax.Array):
        return x
    return jnp.asarray(x) if trees.is_traced(x) else inputs.as_data(x, name)


def _check_labels(named: dict[str, ArrayLike]) -> None:
    tables = {name: x for name, x in named.items() if inputs.is_table(x)}
    inputs.check_labels([axis for name, x in tables.items() for axis in inputs.label_axes(x, name)])


def alike(**named: ArrayLike) -> list[Any]:
    """The arrays, which must have one shape: broadcasting would compare all rows with all rows."""
    _check_labels(named)
    arrays = [array(x, name) for name, x in named.items()]
    if len({x.shape for x in arrays}) > 1:
        shapes = " and ".join(f"{name} {x.shape}" for name, x in zip(named, arrays, strict=True))
        raise ValueError(f"the shapes of {shapes} must be equal")
    return arrays


def per_row(name: str, rows: ArrayLike, labels: ArrayLike) -> list[Any]:
    """Vectors along the last axis, and one label for each of them."""
    _check_labels({name: rows, "labels": labels})
    rows, labels = array(rows, name), array(labels, "labels")
    if rows.ndim == 0 or rows.shape[:-1] != labels.shape:
        raise ValueError(
            f"labels must have the shape of {name} {rows.shape} without its last axis, "
            f"but have shape {labels.shape}"
        )
    return [rows, labels]


class Domain(NamedTuple):
    """The values that an argument may hold. Calling it checks an array and returns it."""

    description: str
    holds: Callable[[Any], Any]  # works on NumPy and on JAX arrays

    @lenient
    def __call__(self, name: str, x: Any) -> Any:
        factor = self.factor(name, x)
        return x * factor if trees.is_traced(x) else x

    @lenient
    def factor(self, name: str, x: Any) -> Any:
        """1 where a traced ``x`` is valid, and else NaN."""
        if trees.is_traced(x):
            return jnp.where(self.holds(trees.widen(x)), 1.0, jnp.nan)
        self.require(name, x)
        return 1.0

    def require(self, name: str, x: Any) -> None:
        values = np.asarray(x)
        wrong = ~self.holds(values if values.dtype.kind in "iu" else values.astype(float))
        if wrong.any():
            index = np.unravel_index(wrong.argmax(), wrong.shape)
            found = values[index if wrong.shape == values.shape else index[:-1]]
            raise ValueError(f"{name} must be {self.description}, but hold {found}")


def _is_distribution(p: Any) -> Any:
    """The slack is for half precision and for probabilities written with few digits."""
    huge = 1e30 + p[..., :1]  # XLA would store a constant that two arrays share, in their size
    spoiled_if_negative = p.__array_namespace__().minimum(p, huge * p)
    return abs(spoiled_if_negative.sum(-1, keepdims=True) - 1) < 0.02


SIGNS = Domain("−1 or +1", lambda y: abs(y) == 1)
PROBABILITIES = Domain("between 0 and 1", lambda p: (p >= 0) & (p <= 1))
DISTRIBUTIONS = Domain("probabilities that sum to 1 along the last axis", _is_distribution)
LOG_DISTRIBUTIONS = Domain(
    "logarithms of " + DISTRIBUTIONS.description,
    lambda logs: _is_distribution(logs.__array_namespace__().exp(logs)),
)
WEIGHTS = Domain("finite and not negative", lambda w: (w >= 0) & (w < np.inf))


def class_ids(labels: Any, classes: int, ignore_label: int | None = None) -> None:
    """Refuse concrete labels that name no class. ``nan_unless_class`` deals with traced ones."""
    if not trees.is_traced(labels):
        ids = Domain(
            f"class ids from 0 to {classes - 1}",
            lambda y: is_class(y, classes) | (y == ignore_label),
        )
        ids.require("labels", labels)


def is_class(labels: Any, classes: int) -> Any:
    known = (labels >= 0) & (labels < classes)
    return known & (labels % 1 == 0) if trees.is_float(labels) else known


def nan_unless_class(labels: jax.Array, classes: int) -> jax.Array:
    """1 for a label that names a class, else NaN: a factor that reaches value and gradient."""
    return jnp.where(is_class(labels, classes), 1.0, jnp.nan)


def one_hot(labels: jax.Array, classes: int) -> jax.Array:
    return jax.nn.one_hot(labels.astype(int), classes, dtype=bool)


def pick(rows: jax.Array, labels: jax.Array) -> jax.Array:
    """Each row's entry at its label."""
    index = labels[..., None].astype(int)
    return jnp.take_along_axis(rows, index, axis=-1, mode="clip")[..., 0]
