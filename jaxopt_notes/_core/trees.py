"""Pytree arithmetic, overflow-safe norms and leaf checks.

Throughout the package, a leaf that takes no part in a computation is replaced by ``None``.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Tree = Any
Path = jax.tree_util.KeyPath

SMALL_LEAF = 1024
"""Copying a larger leaf into a vector costs more than the operations that it saves."""


def is_none(leaf: Any) -> bool:
    return leaf is None


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_float(leaf: Any) -> bool:
    """Whether a leaf holds real or complex floating-point numbers."""
    if is_array(leaf):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def is_complex(leaf: Any) -> bool:
    return leaf.dtype.kind == "c" if is_array(leaf) else isinstance(leaf, complex)


def is_integer(leaf: Any) -> bool:
    if is_array(leaf):
        return jnp.issubdtype(leaf.dtype, jnp.integer)
    return type(leaf) is int


def is_key(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def name_of(path: Path) -> str:
    """A leaf's path as patterns and messages spell it: ``encoder/0/bias``."""
    return jax.tree_util.keystr(path, simple=True, separator="/") or "(root)"


def named(tree: Tree) -> dict[str, Any]:
    """The leaves by their names, in order. Where paths read alike, the later ones are marked."""
    found: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = name_of(path)
        while name in found:
            name += "'"
        found[name] = leaf
    return found


def by_name(leaves: dict[str, Any], like: Tree, what: str) -> Tree:
    """A tree with the structure, shapes and dtypes of ``like``, out of named leaves."""

    def typed(x: Any, dtype: Any) -> Any:
        return x if is_array(x) and x.dtype == dtype else cast(x, dtype)

    wanted = named(like)
    for name in sorted(wanted.keys() ^ leaves.keys()):
        fault = "lacks" if name in wanted else "has an unexpected"
        raise ValueError(f"{what} {fault} leaf '{name}'; it is of another optimizer or model")
    for name, x in wanted.items():
        if np.shape(leaves[name]) != x.shape:
            shapes = f"has shape {np.shape(leaves[name])}, not {x.shape}"
            raise ValueError(
                f"leaf '{name}' of {what} {shapes}; it is of another optimizer or model"
            )
    return jax.tree.unflatten(
        jax.tree.structure(like), (typed(leaves[k], x.dtype) for k, x in wanted.items())
    )


def each(fn: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Map ``fn`` over matching leaves; where any of them is ``None``, so is the result."""

    def apply(*leaves: Any) -> Any:
        return None if any(map(is_none, leaves)) else fn(*leaves)

    return jax.tree.map(apply, tree, *others, is_leaf=is_none)


def merge(tree: Tree, fallback: Tree) -> Tree:
    """Fill the ``None`` leaves of ``tree`` from ``fallback``."""
    return jax.tree.map(lambda a, b: b if a is None else a, tree, fallback, is_leaf=is_none)


def without(tree: Tree, part: Tree) -> Tree:
    """The leaves of ``tree`` that ``part`` leaves out."""
    return jax.tree.map(lambda a, b: b if a is None else None, part, tree, is_leaf=is_none)


def float_arrays(tree: Tree) -> Tree:
    return each(lambda leaf: leaf if is_array(leaf) and is_float(leaf) else None, tree)


def movable(tree: Tree) -> Tree:
    """The leaves that an optimizer may change: the floats, or the integers if there is no float."""
    keep = is_float if any(map(is_float, jax.tree.leaves(tree))) else is_integer
    return jax.tree.map(lambda leaf: leaf if keep(leaf) else None, tree)


def cast(x: Any, dtype: Any) -> jax.Array:
    """``jnp.asarray(x, dtype)``, at no tracing cost when there is nothing to convert."""
    done = isinstance(x, jax.Array) and x.dtype == dtype and not x.weak_type
    return x if done else jnp.asarray(x, dtype)


def float_dtype(x: Any) -> Any:
    """The dtype that JAX gives ``x``, or its default float if ``x`` is not floating point."""
    if not is_float(x):
        return jnp.result_type(float)
    return x.dtype if isinstance(x, jax.Array) else jnp.result_type(x)


def widen(x: Any) -> jax.Array:
    """Convert to the type that arithmetic is done in: floating point, float32 or wider."""
    dtype = float_dtype(x)
    return cast(x, np.float32 if dtype.itemsize < 4 else dtype)


def in_precision_of(x: Any, model: jax.Array) -> jax.Array:
    """Convert ``x`` to the precision of ``model``; a real ``x`` stays real."""
    dtype = jnp.finfo(model.dtype).dtype
    return cast(x, np.result_type(dtype, np.complex64) if is_complex(x) else dtype)


def check_shape(path: Path, what: str, leaf: Any, parameter: Any) -> None:
    """Refuse a leaf that would broadcast against its parameter."""
    if np.shape(leaf) != np.shape(parameter):
        raise ValueError(
            f"the {what} for leaf '{name_of(path)}' has shape {np.shape(leaf)}, "
            f"but the parameter has shape {np.shape(parameter)}"
        )


def abs_square(x: jax.Array) -> jax.Array:
    return x.real * x.real + x.imag * x.imag if is_complex(x) else x * x


def root_mean_square(x: jax.Array) -> jax.Array:
    return sqrt(abs_square(x).sum() / max(x.size, 1))


def lengths(x: jax.Array, axis: Any = None) -> jax.Array:
    """Along an axis, which is kept. Their derivative is 0 at 0."""
    return sqrt(abs_square(x).sum(axis, keepdims=True))


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """With the precision that accelerators would lower."""
    return jnp.matmul(a, b, precision="highest")


def magnitude(x: jax.Array) -> jax.Array:
    """|x|, with derivative 0 at 0."""
    return abs(x) if is_complex(x) else jnp.sign(x) * x


def reciprocal_scale(largest: jax.Array) -> jax.Array:
    """A constant, finite and positive factor that brings numbers up to ``largest`` close to 1."""
    tiny = jnp.finfo(largest.dtype).tiny
    return jax.lax.stop_gradient(1 / jnp.clip(nonzero(largest), tiny, 0.5 / tiny))


def rescaled(x: jax.Array, factor: jax.Array) -> jax.Array:
    """x·factor, about to be squared. For a constant x, XLA would square each part and overflow."""
    return jax.lax.optimization_barrier(x * factor)


def plus(x: jax.Array, offset: Any) -> jax.Array:
    """x + offset. A concrete 0 adds no operation to the program, which keeps compiling short."""
    return x if isinstance(offset, float) and offset == 0 else x + offset


def nonzero(x: jax.Array) -> jax.Array:
    """A divisor that makes 0 / 0 come out as 0, with finite derivatives."""
    return jnp.where(x == 0, 1, x)


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    """The square root, with derivative 0 instead of infinity at 0."""
    return jax.lax.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    root = sqrt(*primals)
    return root, tangents[0] * jnp.where(root == 0, 0, 0.5 / nonzero(root))


@jax.custom_jvp
def straight_through(expression: jax.Array, value: jax.Array) -> jax.Array:
    """``value``, with the derivatives of ``expression``."""
    return value


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


def scrambled(x: jax.Array) -> jax.Array:
    """A quick hash of 32-bit integers, whose high bits look random. The constants are Murmur's."""
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 15)) * np.uint32(multiplier)
    return x


def total(tree: Tree) -> jax.Array:
    """The sum of every number in a tree."""
    return jnp.asarray(optax.tree.sum(tree))


def dot(a: Tree, b: Tree) -> jax.Array:
    """The real inner product."""
    return total(each(lambda x, y: (x.conj() * y).real, a, b))


def joined(tree: Tree) -> list[jax.Array]:
    """The numbers of a tree, with its small leaves as one vector, to reduce in few operations."""
    leaves = jax.tree.leaves(tree)
    small = [jax.lax.reshape(x, (x.size,)) for x in leaves if x.size <= SMALL_LEAF]
    large = [x for x in leaves if x.size > SMALL_LEAF]
    return [*large, jnp.concatenate(small)] if small else large


def all_finite(tree: Tree) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def norm_in_units(tree: Tree) -> tuple[jax.Array, jax.Array]:
    """``(length, unit)``: ``length`` is the norm of ``tree / unit``, and is always representable.

    The unit is 1 unless the squares overflow or vanish; only then is there a second pass.
    """
    tree = each(widen, tree)
    squares = widen(total(each(abs_square, tree)))
    info = jnp.finfo(squares.dtype)
    factor = 2.0 ** (3 * info.maxexp // 4)
    vanish = squares < info.tiny / info.eps**2
    unit = jnp.where(jnp.isinf(squares), factor, jnp.where(vanish, 1 / factor, 1.0))
    unit = unit.astype(squares.dtype)
    squares = jax.lax.cond(
        unit == 1,
        lambda: squares,
        lambda: widen(total(each(lambda x: abs_square(rescaled(x, 1 / unit)), tree))),
    )
    return sqrt(squares), unit


def norm(tree: Tree) -> jax.Array:
    """The Euclidean norm over all leaves: right whenever it is representable, flat at 0."""
    length, unit = norm_in_units(tree)
    return length * unit
