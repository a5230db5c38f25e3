"""The Hessian as an operator: inside one compiled program, or lean, with a call for each product.

One program is the faster way for a small model. The lean way takes the memory of a few vectors,
keeps them split like the parameters, and can show its progress.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.bars import progress_bar
from jaxopt_notes._core.compilation import compiled, lenient, precise
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature.memory import Way
from jaxopt_notes.linalg.dense import matrix_of
from jaxopt_notes.linalg.vectors import Vector

T = TypeVar("T")

_QUIET_SECONDS = 3  # before a progress bar appears


class Rescaling(NamedTuple):
    """Turns H into scales·H·scales + shift, with diagonal matrices that are trees."""

    scales: Tree
    shift: Tree


def _rescaled(
    objective: Objective, product: Any, by: Rescaling | None, as_vector: Any
) -> Callable[[Vector], Vector]:
    if by is None:
        return product
    scales, shift = map(as_vector, map(objective.coordinates.twice, by))

    def rescaled(v: Vector) -> Vector:
        image = product(each(jnp.multiply, scales, v))
        return each(lambda s, y, c, x: s * y + c * x, scales, image, shift, v)

    return rescaled


class InProgram:
    """For use under ``jit``. Its vectors are flat, and all products share one linearization."""

    def __init__(self, objective: Objective, key: jax.Array, by: Rescaling | None = None) -> None:
        self.size, self.dtype, self.eps = objective.size, objective.dtype, objective.eps
        self.point, self.vector, self.tree, self.key = (
            objective.point,
            objective.flat,
            objective.tree,
            key,
        )
        self.product = _rescaled(objective, objective.at(self.point).product, by, self.vector)

    def dense(self) -> jax.Array:
        return matrix_of(self.product, self.point)

    def random(self, index: Any, signs: bool = False) -> jax.Array:
        draw: Any = jax.random.rademacher if signs else jax.random.normal
        return draw(jax.random.fold_in(self.key, index), (self.size,), self.dtype)

    def loop(
        self, goes_on: Callable[[T], Any], step: Callable[[T], T], start: Callable[[], T]
    ) -> T:
        return jax.lax.while_loop(goes_on, step, start())


class Lean:
    """For use outside ``jit``. Its vectors are trees of real numbers."""

    def __init__(
        self, objective: Objective, key: jax.Array, by: Rescaling | None, bar: Any
    ) -> None:
        self.size, self.dtype, self.eps = objective.size, objective.dtype, objective.eps
        self._objective, self._by, self._bar = objective, by, bar
        self._seed = np.asarray(jax.random.key_data(key)).tolist()

    def vector(self, tree: Tree) -> Vector:
        return _as_vector(self._objective, self._objective.layout.put(tree))

    def tree(self, vector: Vector) -> Tree:
        return self._objective.coordinates.complex(vector)

    def product(self, vector: Vector) -> Vector:
        """Nothing is queued around it, since each call that waits holds its vectors."""
        self._bar.update()
        return jax.block_until_ready(
            _product(self._objective, self._by, jax.block_until_ready(vector))
        )

    def random(self, index: Any, signs: bool = False) -> Vector:
        """By NumPy, since JAX would compile a generator for each leaf."""
        rng = np.random.default_rng([*self._seed, int(index)])

        def draw(path: trees.Path, like: Any) -> jax.Array:
            x = np.asarray(rng.standard_normal(like.shape, like.dtype))
            return self._objective.layout.put_like_param(
                path, np.copysign(1, x, out=x) if signs else x
            )

        real = jax.eval_shape(lambda x: self._objective.coordinates.real(x), self._objective.params)
        return jax.tree.map_with_path(draw, real)

    def loop(
        self, goes_on: Callable[[T], Any], step: Callable[[T], T], start: Callable[[], T]
    ) -> T:
        carry = start()
        while goes_on(carry):
            carry = step(carry)
        return carry


@compiled
def _as_vector(objective: Objective, tree: Tree) -> Vector:
    return objective.layout.like_params(objective.coordinates.real(tree))


@precise
def _product(objective: Objective, by: Rescaling | None, vector: Vector) -> Vector:
    product = _rescaled(objective, objective.near_params().product, by, objective.coordinates.real)
    return objective.layout.like_params(product(vector))


@contextlib.contextmanager
def lean(objective: Objective, key: jax.Array, by: Rescaling | None = None) -> Iterator[Lean]:
    bar = progress_bar(None, unit=" products", delay=_QUIET_SECONDS, leave=False)
    with objective.layout.entered(), bar:
        yield Lean(objective, key, by, bar)


def either_way(fn: Callable[..., T]) -> Callable[..., T]:
    """``fn(operator, is_dense, *options)`` as a function of ``(objective, way, key, *options)``."""

    @analysis
    @functools.wraps(fn)
    def in_program(objective: Objective, key: jax.Array, by: Any, *options: Any) -> T:
        return fn(InProgram(objective, key, by), *options)

    @lenient
    def run(objective: Objective, way: Way, key: jax.Array, *options: Any, by: Any = None) -> T:
        if way is not Way.LEAN:
            return in_program(objective, key, by, way is Way.DENSE, *options)
        with lean(objective, key, by) as matrix:
            found = fn(matrix, False, *options)
        return objective.layout.handed_back(found)

    return run
