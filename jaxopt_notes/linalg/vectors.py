"""Vectors that may be trees, and matrices that are known by their products with them.

Outside a compiled program each operation is a call of its own, which takes over the buffers of its
first argument. So an algorithm holds no more vectors than it names.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import jax

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import compiled, in_place
from jaxopt_notes._core.trees import Tree

T = TypeVar("T")
Vector = Tree


class Operator(Protocol):
    """A symmetric matrix."""

    size: int
    dtype: Any
    eps: float  # the relative error of a product

    @property
    def product(self) -> Callable[[Vector], Vector]: ...

    def random(self, index: Any, signs: bool = False) -> Vector:
        """Normal numbers, or ±1. The same index gives the same vector."""

    def loop(
        self, goes_on: Callable[[T], Any], step: Callable[[T], T], start: Callable[[], T]
    ) -> T:
        """``jax.lax.while_loop``, or Python's. Nothing else holds on to what ``start`` makes."""


def donating(fn: Callable[..., T]) -> Callable[..., T]:
    return functools.wraps(fn)(lambda *args: in_place(fn)(*args))


dot, norm = compiled(trees.dot), compiled(trees.norm)


@donating
def add(x: Vector, factor: Any, y: Vector) -> Vector:
    """x + factor·y."""
    return jax.tree.map(lambda x, y: x + trees.in_precision_of(factor, y) * y, x, y)


@donating
def scale(x: Vector, factor: Any) -> Vector:
    return times(factor, x)


@compiled
def times(factor: Any, x: Vector) -> Vector:
    """A new vector."""
    return jax.tree.map(lambda x: trees.in_precision_of(factor, x) * x, x)


def normalized(x: Vector) -> Vector:
    return scale(x, 1 / trees.nonzero(norm(x)))


def without(x: Vector, units: Sequence[Vector]) -> Vector:
    """What is left of x when its parts along some orthonormal vectors are removed."""
    for unit in units:
        x = add(x, -dot(x, unit), unit)
    return x
