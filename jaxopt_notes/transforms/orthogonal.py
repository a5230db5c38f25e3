"""Muon's pieces: matrices of updates made nearly orthogonal, and scaled for their shape."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.compilation import Skeleton, separate
from jaxopt_notes._core.select import spread
from jaxopt_notes._core.trees import Path, Tree, each
from jaxopt_notes.transforms import printing
from jaxopt_notes.transforms.rules import Rule
from jaxopt_notes.transforms.scaling import at_least_tiny, times
from jaxopt_notes.transforms.settings import Count, Flag, NonNegative
from jaxopt_notes.transforms.value import piece

QUINTIC = (3.4445, -4.7750, 2.0315)
_PRESETS = {
    "standard": QUINTIC,
    "dion": (  # Ahn et al., 2025
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


def _as_coefficients(name: str, value: Any) -> Any:
    if isinstance(value, str):
        checks.one_of(name, value, _PRESETS)
        return _PRESETS[value]
    shape = jax.eval_shape(lambda: jnp.asarray(value)).shape
    if len(shape) not in (1, 2) or shape[-1] != 3:
        raise ValueError(f"{name} must have shape (3,) or (steps, 3), not {shape}")
    if len(shape) == 2:
        return tuple(_as_coefficients(name, row) for row in value)
    return tuple(checks.finite(name, x) for x in value)


def _as_norm(name: str, value: Any) -> str:
    checks.one_of(name, value, ("frobenius", "spectral", "aol", "schatten"))
    return value


@dataclasses.dataclass(frozen=True)
class _Sides:
    """The axes of a leaf that make up the rows and the columns of its matrices."""

    rows: Any = 0
    columns: Any = 1

    def matrices(self, path: Path, x: jax.Array) -> tuple[jax.Array, Callable[[Any], jax.Array]]:
        """``x`` with shape (*other axes, rows, columns), and the way back."""
        axes = [int(axis) for side in (self.rows, self.columns) for axis in np.ravel(side)]
        if len({a % x.ndim for a in axes if -x.ndim <= a < x.ndim}) != len(axes):
            raise ValueError(
                f"leaf '{trees.name_of(path)}' of shape {x.shape} cannot have axes {self.rows} as "
                f"its rows and {self.columns} as its columns"
            )
        last = range(x.ndim - len(axes), x.ndim)
        moved, cut = jnp.moveaxis(x, axes, last), last[np.size(self.rows)]
        sides = math.prod(moved.shape[last[0] : cut]), math.prod(moved.shape[cut:])
        stack = moved.reshape(*moved.shape[: last[0]], *sides)
        return stack, lambda y: jnp.moveaxis(y.reshape(moved.shape), last, axes)


@dataclasses.dataclass(frozen=True, repr=False)
class Matrices:
    """Which leaves are matrices, and along which axes. Called, it labels them for ``partition``.

    It holds a tree of optax's ``MuonDimensionNumbers`` or a function that gives one, in a form that
    can be hashed. ``None`` stands for all leaves with two axes.
    """

    numbers: Skeleton

    @classmethod
    def of(cls, name: str, numbers: Any) -> "Matrices":
        if isinstance(numbers, Matrices):
            return numbers
        arrays, skeleton = separate(numbers)
        if arrays:
            raise TypeError(f"{name} must give its axes as Python integers")
        return cls(skeleton)

    def sides(self, tree: Tree) -> Tree:
        numbers = self.numbers.fill(())
        if numbers is None:
            return each(lambda x: _Sides() if x.ndim == 2 else None, tree)

        def is_numbers(node: Any) -> bool:
            return isinstance(node, optax.contrib.MuonDimensionNumbers)

        if jax.tree.leaves(numbers) == [numbers] and callable(numbers):
            numbers = numbers(tree)
        return spread(jax.tree.map(lambda x: _Sides(*x), numbers, is_leaf=is_numbers), tree)

    def __call__(self, tree: Tree) -> Tree:
        labels = each(lambda _: "muon", self.sides(tree))
        return trees.merge(labels, each(lambda _: "adam", tree))

    def __repr__(self) -> str:
        return f"Matrices({printing.render(self.numbers.fill(()))})"


Coefficients = Annotated[Any, _as_coefficients]
Norm = Annotated[str, _as_norm]
Axes = Annotated[Any, Matrices.of]


def _on_matrices(fn: Callable[[jax.Array], jax.Array], axes: Matrices | None) -> Rule:
    """The rule that applies ``fn`` to each leaf as a stack of matrices, and passes the others."""
    by_shape = jax.jit(fn)

    def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        def apply(path: Path, x: Any, sides: _Sides | None) -> Any:
            if x is None or sides is None or not x.size:
                return x
            stack, restore = sides.matrices(path, x)
            return restore((by_shape if trees.is_traced(x) else fn)(stack))

        found = (axes or Matrices.of("axes", None)).sides(updates if params is None else params)
        return jax.tree.map_with_path(apply, updates, found, is_leaf=trees.is_none), state

    return Rule(lambda params: (), update)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def _length(x: jax.Array) -> jax.Array:
    return trees.sqrt(trees.abs_square(x).sum((-2, -1), keepdims=True))


def _normalized(x: jax.Array, norm: str, eps: Any) -> jax.Array:
    """``x``, scaled so that no singular value is above 1."""
    unit = trees.reciprocal_scale(abs(x).max((-2, -1), keepdims=True))
    x = trees.rescaled(x, unit)  # so that its squares neither overflow nor vanish
    if norm in ("frobenius", "spectral"):
        size = _length(x) if norm == "frobenius" else jnp.linalg.norm(x, 2, (-2, -1), keepdims=True)
        return x / (size + at_least_tiny(eps * unit, x, power=0.5))
    gram = _product(x, x.mT.conj())
    square = trees.magnitude(gram).sum(-1, keepdims=True) if norm == "aol" else _length(gram)
    return x * jax.lax.rsqrt(jnp.maximum(square, at_least_tiny(1e-8 * unit**2, x)))


def _newton_schulz(x: jax.Array, coefficients: Sequence[Any]) -> jax.Array:
    """X ← (a + b·A + c·A²)·X with A = X·Xᴴ, for each (a, b, c). X has no more rows than columns.

    For a wide X, up to three steps are taken on the small A alone. More would lose digits.
    """
    rows, columns = x.shape[-2:]
    at_once, eye = 3 if columns >= 2 * rows else 1, jnp.eye(rows, dtype=x.dtype)
    for start in range(0, len(coefficients), at_once):
        gram, factors = _product(x, x.mT.conj()), list[jax.Array]()
        for a, b, c in coefficients[start : start + at_once]:
            if factors:
                gram = _product(_product(factors[-1], gram), factors[-1])
            factors.append(times(a)(eye) + times(b)(gram) + times(c)(_product(gram, gram)))
        x = _product(functools.reduce(_product, reversed(factors)), x)
    return x


@piece
def orthogonalize(
    coefficients: Coefficients = QUINTIC,
    steps: Count = 5,
    eps: NonNegative = 1e-8,
    norm: Norm = "frobenius",
    adaptive: Flag = False,
    axes: Axes = None,
) -> Rule:
    """Bring the singular values of each matrix close to 1: UΣVᵀ → about UVᵀ (Jordan et al., 2024).

    After division by its ``norm`` + ε, it takes Newton–Schulz steps σ ← aσ + bσ³ + cσ⁵, or one
    for each row of a table of ``coefficients``. ``adaptive`` multiplies by the dual norm, ⟨G, UVᵀ⟩.
    Only leaves with two axes change, unless ``axes`` has optax's ``MuonDimensionNumbers``.

    >>> polar = jn.orthogonalize((1.5, -0.5, 0.0), steps=12)
    >>> print(polar.update(jnp.diag(jnp.array([5.0, -0.5])), ())[0].diagonal().round(4))
    [ 1. -1.]
    """
    table = coefficients if isinstance(coefficients[0], tuple) else [coefficients] * steps

    def polar(g: jax.Array) -> jax.Array:
        tall = g.shape[-2] > g.shape[-1]
        x = _newton_schulz(_normalized(g.mT if tall else g, norm, eps), table)
        x = x.mT if tall else x
        return jnp.vdot(g, x, precision="highest") * x if adaptive else x

    return _on_matrices(polar, axes)


@piece
def scale_by_shape(
    weight_dimension_numbers: Axes = None, consistent_rms: NonNegative = None
) -> Rule:
    """Multiply each matrix by √max(1, columns / rows), as Muon does.

    With ``consistent_rms``, the factor gives an orthogonal matrix that root mean square whatever
    its shape: it is consistent_rms·√max(rows, columns) (Liu et al., 2025).

    >>> print(jn.scale_by_shape().update(jnp.ones((1, 4)), ())[0])
    [[2. 2. 2. 2.]]
    """

    def scaled(x: jax.Array) -> jax.Array:
        rows, columns = x.shape[-2:]
        unit = rows**-0.5 if consistent_rms is None else consistent_rms
        return times(unit * max(rows, columns) ** 0.5)(x)

    return _on_matrices(scaled, weight_dimension_numbers)
