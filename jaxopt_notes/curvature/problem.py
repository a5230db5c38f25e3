"""A loss near one point, as a function of one real vector."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.compilation import precise
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective.objective import Loss, Objective
from jaxopt_notes.linalg.lanczos import Product

R = TypeVar("R")


class Local(NamedTuple):
    """The value, the gradient and the product with the Hessian at one point."""

    value: jax.Array
    gradient: jax.Array
    product: Product


class Problem(NamedTuple):
    """An objective and a point. All is computed in float32 or wider."""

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
        mesh: Mesh | None = None,
    ) -> "Problem":
        return cls(*Objective.of(loss, params, data, batch_size, only, mesh))

    @property
    def size(self) -> int:
        return Coordinates(self.params).size

    @property
    def dtype(self) -> Any:
        return jnp.result_type(
            "float32", *(jnp.finfo(x).dtype for x in jax.tree.leaves(self.params))
        )

    @property
    def eps(self) -> float:
        """The rounding error of the coarsest type that the loss is known to compute in."""
        wide = each(trees.widen, self.params)
        value = jax.eval_shape(lambda: self._wide.on(wide, self._wide.batches.data))
        return max(float(jnp.finfo(x.dtype).eps) for x in [value, *jax.tree.leaves(wide)])

    @property
    def _wide(self) -> Objective:
        def widen(x: Any) -> Any:
            return trees.widen(x) if trees.is_array(x) and trees.is_float(x) else x

        return jax.tree.map(widen, self.objective)

    @property
    def point(self) -> jax.Array:
        return self.flat(self.params)

    def flat(self, tree: Tree) -> jax.Array:
        return self.objective.layout.replicated(Coordinates(self.params).flat(tree))

    def tree(self, vector: jax.Array) -> Tree:
        """The tree with the given coordinates, and ``None`` for each leaf that is not analysed."""
        layout = self.objective.layout
        return layout.like_params(Coordinates(self.params).tree(layout.replicated(vector)))

    def _on(self, batch: Tree) -> Callable[[jax.Array], jax.Array]:
        return lambda x: self._wide.on(self.tree(x), batch).astype(x.dtype)

    def value(self, x: jax.Array) -> jax.Array:
        return self._wide.mean(lambda batch: self._on(batch)(x), jnp.zeros((), x.dtype))

    def second_derivative(self, x: jax.Array, direction: jax.Array) -> jax.Array:
        """directionᵀ·H·direction at ``x``. Forward mode twice would refuse a ``custom_vjp``."""

        def on(batch: Tree) -> jax.Array:
            return direction @ jax.jvp(jax.grad(self._on(batch)), (x,), (direction,))[1]

        return self._wide.mean(on, jnp.zeros((), x.dtype))

    def at(self, x: jax.Array) -> Local:
        """The derivatives at ``x``. Where the loss is NaN or infinite, the products are NaN."""
        objective = self._wide

        def on_batch(batch: Tree) -> Local:
            (value, gradient), linear = jax.linearize(jax.value_and_grad(self._on(batch)), x)
            valid = jnp.where(jnp.isfinite(value), 1.0, jnp.nan)
            return Local(value, gradient, lambda v: linear(v)[1] * valid)

        # With one batch, the forward and backward passes are made once for all products.
        if objective.batches.is_single:
            return on_batch(objective.batches.data)
        zeros = jnp.zeros_like(x)
        value, gradient = objective.mean(lambda batch: on_batch(batch)[:2], (zeros[0], zeros))
        return Local(
            value, gradient, lambda v: objective.mean(lambda b: on_batch(b).product(v), zeros)
        )

    def check_dense_fits(self, max_bytes: float) -> None:
        advice = "eigenpairs(), density(), diagonal() and @ need none; only= chooses fewer leaves"
        checks.matrix_fits(self.size, self.size, self.dtype, advice, max_bytes)


def analysis(fn: Callable[..., R]) -> Callable[..., R]:
    """``precise`` for a function of a problem, whose arguments and results may be on a mesh."""
    program = precise(fn)

    @functools.wraps(fn)
    def run(problem: Problem, *args: Any, **kwargs: Any) -> R:
        layout = problem.objective.layout
        with layout.entered():
            found = program(problem, *layout.put(args), **kwargs)
        return layout.handed_back(found)

    return run
