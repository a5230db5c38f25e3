"""A loss near one point, as a function of one real vector."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxopt_notes import _data, _tree
from jaxopt_notes._compile import compiled
from jaxopt_notes._convolutions import with_fast_convolutions
from jaxopt_notes._objective import Loss, Objective, split
from jaxopt_notes._select import Selection
from jaxopt_notes._tree import Path, Tree, each
from jaxopt_notes.linalg.lanczos import Product

P = ParamSpec("P")
R = TypeVar("R")

MAX_BYTES = 2.0**31
"""The default budget for a dense matrix, or for a Lanczos basis."""

_ROWS_PER_BLOCK = 32


def precise(fn: Callable[P, R]) -> Callable[P, R]:
    """Compile ``fn`` with full precision in matrix products, which accelerators would lower."""

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.default_matmul_precision("highest"):
            return fn(*args, **kwargs)

    return compiled(with_fast_convolutions(run))


class Local(NamedTuple):
    """The value, the gradient and the product with the Hessian at one point."""

    value: jax.Array
    gradient: jax.Array
    product: Product


class Problem(NamedTuple):
    """An objective and a point. All is computed in float32 or wider.

    The coordinates are those of ``ravel_pytree``; a complex number has two, side by side.
    """

    objective: Objective
    params: Tree  # the moving leaves, in the user's dtypes

    @classmethod
    def of(
        cls,
        loss: Loss,
        params: Tree,
        data: Tree = None,
        batch_size: int | None = None,
        only: Selection = None,
    ) -> "Problem":
        moving, fixed = split(params, only)
        return cls(Objective.of(loss, fixed, data, batch_size), moving)

    @property
    def size(self) -> int:
        return sum(x.size * (1 + _tree.is_complex(x)) for x in jax.tree.leaves(self.params))

    @property
    def dtype(self) -> Any:
        return jnp.result_type(
            "float32", *(jnp.finfo(x).dtype for x in jax.tree.leaves(self.params))
        )

    @property
    def eps(self) -> float:
        """The rounding error of the coarsest type that the loss is known to compute in."""
        wide = each(_tree.widen, self.params)
        value = jax.eval_shape(lambda: self._wide.on(wide, self._wide.data))
        return max(float(jnp.finfo(x.dtype).eps) for x in [value, *jax.tree.leaves(wide)])

    @property
    def _wide(self) -> Objective:
        def widen(x: Any) -> Any:
            return _tree.widen(x) if _tree.is_array(x) and _tree.is_float(x) else x

        return jax.tree.map(widen, self.objective)

    @property
    def point(self) -> jax.Array:
        return self.flat(self.params)

    def flat(self, tree: Tree) -> jax.Array:
        return self._raveled(tree)[0]

    def tree(self, vector: jax.Array) -> Tree:
        """The tree with the given coordinates, and ``None`` for each leaf that is not analysed."""

        def restore(param: jax.Array, x: jax.Array) -> jax.Array:
            return jax.lax.complex(x[..., 0], x[..., 1]) if _tree.is_complex(param) else x

        return each(restore, self.params, self._raveled(self.params)[1](vector))

    def _raveled(self, tree: Tree) -> tuple[jax.Array, Callable[[jax.Array], Tree]]:
        def real(path: Path, param: Any, x: Any) -> jax.Array | None:
            if param is None:
                return None
            x = jnp.asarray(x)
            _tree.check_shape(path, "vector", x, param)
            if _tree.is_complex(x) and not _tree.is_complex(param):
                raise TypeError(f"leaf '{_tree.name_of(path)}' is real, but the vector is complex")
            x = _tree.cast(x, _tree.widen(param).dtype)
            return jnp.stack([x.real, x.imag], -1) if _tree.is_complex(x) else x

        return ravel_pytree(jax.tree.map_with_path(real, self.params, tree, is_leaf=_tree.is_none))

    def _on(self, batch: Tree) -> Callable[[jax.Array], jax.Array]:
        return lambda x: self._wide.on(self.tree(x), batch).astype(x.dtype)

    def value(self, x: jax.Array) -> jax.Array:
        return self._wide.mean(lambda batch: self._on(batch)(x), jnp.zeros((), x.dtype))

    def second_derivative(self, x: jax.Array, direction: jax.Array) -> jax.Array:
        """directionᵀ·H·direction at ``x``, without a backward pass."""

        def slope(x: jax.Array) -> jax.Array:
            return jax.jvp(self.value, (x,), (direction,))[1]

        return jax.jvp(slope, (x,), (direction,))[1]

    def at(self, x: jax.Array) -> Local:
        """The derivatives at ``x``. Where the loss is NaN or infinite, the products are NaN."""
        objective = self._wide

        def on_batch(batch: Tree) -> Local:
            (value, gradient), linear = jax.linearize(jax.value_and_grad(self._on(batch)), x)
            valid = jnp.where(jnp.isfinite(value), 1.0, jnp.nan)
            return Local(value, gradient, lambda v: linear(v)[1] * valid)

        # With one batch, the forward and backward passes are made once for all products.
        if objective.batch_size == _data.rows_in(objective.data):
            return on_batch(objective.data)
        zeros = jnp.zeros_like(x)
        value, gradient = objective.mean(lambda batch: on_batch(batch)[:2], (zeros[0], zeros))
        return Local(
            value, gradient, lambda v: objective.mean(lambda b: on_batch(b).product(v), zeros)
        )

    def check_dense_fits(self, max_bytes: float) -> None:
        needed = self.size**2 * self.dtype.itemsize
        if needed > max_bytes:
            raise ValueError(
                f"a dense matrix for {self.size:,} parameters takes {needed:.3g} bytes, and "
                f"max_bytes is {max_bytes:.3g}; eigenpairs(), density(), diagonal() and @ are "
                "matrix-free and need none, and only= chooses fewer leaves"
            )


def dense(product: Product, like: jax.Array) -> jax.Array:
    """The matrix of a product: what ``jax.hessian`` computes, but a block of rows at a time."""
    size, block = like.size, min(like.size, _ROWS_PER_BLOCK)

    def fill(index: jax.Array, matrix: jax.Array) -> jax.Array:
        start = jnp.minimum(index * block, size - block)
        units = jax.nn.one_hot(start + jnp.arange(block), size, dtype=like.dtype)
        return jax.lax.dynamic_update_slice_in_dim(matrix, jax.vmap(product)(units), start, 0)

    return jax.lax.fori_loop(0, -(-size // block), fill, jnp.zeros((size, size), like.dtype))
