"""Dividing rows into parts: for holding data out, and for folds."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxopt_notes._core import checks, inputs, trees
from jaxopt_notes._core.checks import Seed
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.batches import common_rows


def split(
    data: Tree,
    held_out: float | Sequence[float] = 0.2,
    *,
    stratify: Any = None,
    groups: Any = None,
    seed: Seed = 0,
) -> tuple[Tree, ...]:
    """The training rows, and then a random part for each fraction in ``held_out``.

    Every row is in exactly one part. Rows keep their order, and pandas objects their labels.

    Args:
        data: A pytree of arrays or tables with one leading axis of rows.
        stratify: A class for each row. Each part gets its share of each class.
        groups: A label for each row, such as the patient. A group is never divided.

    >>> train, validation, test = jn.split(jnp.arange(100), (0.2, 0.1))
    >>> len(train), len(validation), len(test)
    (70, 20, 10)
    """
    fractions = [checks.Range(0, 1, "()")("held_out", x) for x in np.atleast_1d(held_out).tolist()]
    if sum(fractions) >= 1:
        raise ValueError(f"held_out must leave rows to train on, but adds up to {sum(fractions):g}")
    data = jax.tree.map(_indexable, data, is_leaf=inputs.is_number_list)
    inputs.check_labels(inputs.label_axes(data, "data"))
    rows = common_rows(data)
    part = dealt(rows, [1 - sum(fractions), *fractions], stratify, groups, seed)
    return tuple(rows_of(data, part == index) for index in range(1 + len(fractions)))


def _indexable(leaf: Any) -> Any:
    return np.asarray(leaf) if inputs.is_number_list(leaf) else leaf


def rows_of(data: Tree, mask: np.ndarray) -> Tree:
    rows = np.flatnonzero(mask)
    return jax.tree.map(lambda x: x.iloc[rows] if hasattr(x, "iloc") else x[rows], data)


def dealt(rows: int, shares: list[float], stratify: Any, groups: Any, seed: Seed) -> np.ndarray:
    """The part that each row goes to, for parts of the given relative sizes."""
    if trees.is_traced((seed, stratify, groups)):
        raise TypeError("the seed and the labels of a split must be concrete, not traced")
    with jax.ensure_compile_time_eval():
        rng = np.random.default_rng(np.asarray(jax.random.key_data(checks.as_key("seed", seed))))
    classes = np.zeros(rows, int) if stratify is None else _numbered("stratify", stratify, rows)
    if groups is None:
        part = _by_rows(classes, np.array(shares), rng)
    else:
        part = _by_groups(_numbered("groups", groups, rows), classes, np.array(shares), rng)
    if not np.bincount(part, minlength=len(shares)).all():
        what = f"{rows} rows" if groups is None else "groups"
        raise ValueError(f"the {what} are too few: one of the {len(shares)} parts would be empty")
    return part


def _numbered(name: str, labels: Any, rows: int) -> np.ndarray:
    """Labels of any kind as 0, 1, 2, …"""
    labels = np.asarray(labels)
    if labels.shape[:1] != (rows,):
        raise ValueError(f"{name} needs a label for each of {rows} rows, not shape {labels.shape}")
    if labels.dtype.kind == "f" and (labels != labels.round()).any():
        raise ValueError(f"{name} needs labels, but holds fractions or NaN; put them in bins")
    labels = labels.astype(str) if labels.dtype == object else labels
    return np.unique(labels, return_inverse=True, axis=0 if labels.ndim > 1 else None)[1].ravel()


def _by_rows(classes: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Line the rows up by class and deal them out, each part taking turns at its own pace."""
    rows = len(classes)
    turns = [(np.arange(int(rows * share) + len(shares)) + 0.5) / share for share in shares]
    owners = np.repeat(np.arange(len(shares)), [*map(len, turns)])
    part = np.empty(rows, int)
    line = np.lexsort((rng.permutation(rows), classes))
    part[line] = owners[np.argsort(np.concatenate(turns), kind="stable")[:rows]]
    return part


def _by_groups(
    groups: np.ndarray, classes: np.ndarray, shares: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """In random order, each group joins the part that is shortest of its classes."""
    content = np.zeros((groups.max() + 1, classes.max() + 1))
    np.add.at(content, (groups, classes), 1)
    content /= content.sum(0)
    filled, part = np.zeros((len(shares), content.shape[1])), np.empty(len(content), int)
    for group in rng.permutation(len(content)):
        part[group] = np.lexsort((filled.sum(1) / shares, filled @ content[group] / shares))[0]
        filled[part[group]] += content[group]
    return part[groups]
