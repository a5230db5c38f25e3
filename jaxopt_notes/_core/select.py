"""Choosing leaves of a parameter tree, by path pattern or by mask."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax

from jaxopt_notes._core.trees import Path, Tree, each, is_none, name_of

Selection = Any
"""A path pattern, a list of them, a tree of booleans, or a function that returns such a tree."""


def first_match(patterns: Sequence[str], tree: Tree) -> Tree:
    """For each leaf, the first pattern that matches its path or a branch that holds it.

    Patterns are shell-style, and ``*`` also crosses ``/``. One that wins no leaf is an error.
    """

    def winner(path: Path, _: Any) -> str | None:
        name = name_of(path)
        matching = (p for p in patterns if fnmatchcase(name, p) or fnmatchcase(name, p + "/*"))
        return next(matching, None)

    winners = jax.tree.map_with_path(winner, tree, is_leaf=is_none)
    for pattern in patterns:
        if pattern not in jax.tree.leaves(winners):
            names = [name_of(path) for path, _ in jax.tree.leaves_with_path(tree)]
            listed = ", ".join(names[:12]) + (", …" if len(names) > 12 else "")
            raise ValueError(
                f"the pattern '{pattern}' matches no leaf, or none that earlier patterns leave "
                f"over; the leaves are {listed}"
            )
    return winners


def spread(labels: Any, tree: Tree) -> Tree:
    """One label for each leaf, from a prefix of the tree or from a function that returns one."""
    if callable(labels) and all(map(callable, jax.tree.leaves(labels))):  # not a model of labels
        labels = labels(tree)
    return each(lambda label, branch: jax.tree.map(lambda _: label, branch), labels, tree)


def as_selection(name: str, selection: Selection) -> Selection:
    """Make the flags of a mask Python booleans, so that they stay static under ``jit``."""
    return jax.tree.map(lambda x: x if callable(x) or isinstance(x, str) else bool(x), selection)


def chosen(selection: Selection, tree: Tree) -> Tree:
    """``tree`` with ``None`` for every leaf that is not selected. ``None`` selects all."""
    if selection is None:
        return tree
    entries = jax.tree.leaves(selection)
    by_pattern = entries and all(isinstance(entry, str) for entry in entries)
    flags = first_match(entries, tree) if by_pattern else spread(selection, tree)
    return each(lambda leaf, flag: leaf if flag else None, tree, flags)
