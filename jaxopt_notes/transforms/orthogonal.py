"""Muon's pieces: matrices of updates made nearly orthogonal, and scaled for their shape."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.trees import lengths, matmul
from jaxopt_notes.transforms.algebra import pointwise
from jaxopt_notes.transforms.matrices import Axes, Matrices, on_matrices
from jaxopt_notes.transforms.rules import LAYERWISE, Rule
from jaxopt_notes.transforms.scaling import at_least_tiny, times
from jaxopt_notes.transforms.settings import Flag, NonNegative, Period
from jaxopt_notes.transforms.value import piece, rule_of

QUINTIC = (3.4445, -4.7750, 2.0315)
PRESETS = {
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
        checks.one_of(name, value, PRESETS)
        return PRESETS[value]
    shape = jax.eval_shape(lambda: jnp.asarray(value)).shape
    if len(shape) not in (1, 2) or shape[-1] != 3:
        raise ValueError(f"{name} must have shape (3,) or (steps, 3), not {shape}")
    if len(shape) == 2:
        return tuple(_as_coefficients(name, row) for row in value)
    return tuple(checks.finite(name, x) for x in value)


def _as_norm(name: str, value: Any) -> str:
    checks.one_of(name, value, ("frobenius", "spectral", "aol", "schatten"))
    return value


Coefficients = Annotated[Any, _as_coefficients]
Norm = Annotated[str, _as_norm]


def _each_matrix(fn: Callable[[jax.Array], jax.Array], axes: Matrices | None) -> Rule:
    """The rule that applies ``fn`` to each matrix or stack of them, and passes the other leaves."""
    by_shape = jax.jit(fn)

    def apply(x: jax.Array) -> jax.Array:
        if x.ndim < 2:
            return x
        run = by_shape if trees.is_traced(x) else fn
        return run(x[0])[None] if len(x) == 1 else run(x)

    return rule_of(on_matrices(pointwise(apply), axes))


def _normalized(x: jax.Array, norm: str, eps: Any) -> jax.Array:
    """``x``, scaled so that no singular value is above 1."""
    unit = trees.reciprocal_scale(abs(x).max((-2, -1), keepdims=True))
    x = trees.rescaled(x, unit)  # so that its squares neither overflow nor vanish
    both = -2, -1
    if norm in ("frobenius", "spectral"):
        size = lengths(x, both) if norm == "frobenius" else jnp.linalg.norm(x, 2, both, True)
        return x / (size + at_least_tiny(eps * unit, x, power=0.5))
    gram = matmul(x, x.mT.conj())
    square = trees.magnitude(gram).sum(-1, keepdims=True) if norm == "aol" else lengths(gram, both)
    return x * jax.lax.rsqrt(jnp.maximum(square, at_least_tiny(1e-8 * unit**2, x)))


def _newton_schulz(x: jax.Array, coefficients: Sequence[Any]) -> jax.Array:
    """X ← (a + b·A + c·A²)·X with A = X·Xᴴ, for each (a, b, c). X has no more rows than columns.

    For a wide X, up to three steps are taken on the small A alone. More would lose digits.
    """
    rows, columns = x.shape[-2:]
    at_once, eye = 3 if columns >= 2 * rows else 1, jnp.eye(rows, dtype=x.dtype)
    for start in range(0, len(coefficients), at_once):
        gram, factors = matmul(x, x.mT.conj()), list[jax.Array]()
        for a, b, c in coefficients[start : start + at_once]:
            if factors:
                gram = matmul(matmul(factors[-1], gram), factors[-1])
            factors.append(times(a)(eye) + times(b)(gram) + times(c)(matmul(gram, gram)))
        x = matmul(functools.reduce(matmul, reversed(factors)), x)
    return x


@piece(LAYERWISE)
def orthogonalize(
    coefficients: Coefficients = QUINTIC,
    steps: Period = 5,
    eps: NonNegative = 1e-8,
    norm: Norm = "frobenius",
    adaptive: Flag = False,
    axes: Axes = None,
) -> Rule:
    """Bring the singular values of each matrix close to 1: UΣVᵀ → about UVᵀ (Jordan et al., 2024).

    After division by its ``norm`` + ε, it takes Newton–Schulz steps σ ← aσ + bσ³ + cσ⁵, or one
    for each row of a table of ``coefficients``. ``adaptive`` multiplies by the dual norm, ⟨G, UVᵀ⟩.
    ``axes`` says which leaves are matrices, as for ``on_matrices``.

    https://kellerjordan.github.io/posts/muon

    >>> polar = jn.orthogonalize((1.5, -0.5, 0.0), steps=12)
    >>> print(polar.update(jnp.diag(jnp.array([5.0, -0.5])), ())[0].diagonal().round(4))
    [ 1. -1.]
    """

    def iterated(x: jax.Array) -> jax.Array:
        if isinstance(coefficients[0], tuple):
            return _newton_schulz(x, coefficients)
        if trees.is_traced(steps):
            return jax.lax.fori_loop(0, steps, lambda _, x: _newton_schulz(x, [coefficients]), x)
        return _newton_schulz(x, [coefficients] * steps)

    def polar(g: jax.Array) -> jax.Array:
        tall = g.shape[-2] > g.shape[-1]
        x = iterated(_normalized(g.mT if tall else g, norm, eps))
        x = x.mT if tall else x
        return jnp.vdot(g, x, precision="highest") * x if adaptive else x

    return _each_matrix(polar, axes)


@piece(LAYERWISE)
def scale_by_shape(
    weight_dimension_numbers: Axes = None, consistent_rms: NonNegative = None
) -> Rule:
    """Multiply each matrix by √max(1, columns / rows), as Muon does.

    With ``consistent_rms``, the factor gives an orthogonal matrix that root mean square whatever
    its shape: it is consistent_rms·√max(rows, columns) (Liu et al., 2025).

    https://arxiv.org/abs/2502.16982

    >>> print(jn.scale_by_shape().update(jnp.ones((1, 4)), ())[0])
    [[2. 2. 2. 2.]]
    """

    def scaled(x: jax.Array) -> jax.Array:
        rows, columns = x.shape[-2:]
        unit = rows**-0.5 if consistent_rms is None else consistent_rms
        return times(unit * max(rows, columns) ** 0.5)(x)

    return _each_matrix(scaled, weight_dimension_numbers)
