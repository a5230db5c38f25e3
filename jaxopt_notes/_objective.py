"""A user's loss, parameters and data, brought into the form that the package computes with."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes import _data, _tree
from jaxopt_notes._select import Selection, chosen
from jaxopt_notes._tree import Tree, each

Loss = Callable[..., Any]
"""``loss(params, batch)``, a mean over the batch; or ``loss(params)`` where there is no data."""


def as_parameters(params: Tree) -> Tree:
    """Turn Python numbers, lists of them and integer starts into float arrays.

    A callable node is a model, such as an Equinox module, whose Python numbers are its settings.
    """

    def convert(node: Any) -> Any:
        if _data.is_number_list(node) or type(node) in (int, float, complex):
            return _tree.widen(jnp.asarray(node) * 1.0)
        return node

    params = jax.tree.map(convert, params, is_leaf=lambda x: callable(x) or _data.is_number_list(x))
    arrays = each(lambda x: x if _tree.is_array(x) else None, params)
    floats = each(lambda x: _tree.cast(x, _tree.float_dtype(x)), _tree.movable(arrays))
    return _tree.merge(floats, params)


def split(params: Tree, only: Selection = None) -> tuple[Tree, Tree]:
    """Two trees: the float arrays to differentiate by, and all other leaves."""
    params = as_parameters(params)
    moving = chosen(only, _tree.float_arrays(params))
    if not any(leaf.size for leaf in jax.tree.leaves(moving)):
        raise ValueError("the parameters hold no floating-point numbers to work on")
    return moving, _tree.without(params, moving)


def checked_scalar(value: Any) -> jax.Array:
    if not _tree.is_float(value) or _tree.is_complex(value) or jnp.ndim(value):
        found = jax.tree.map(lambda x: jax.typeof(x).str_short(), value)
        raise TypeError(f"the function must return one real floating-point scalar, not {found}")
    return jnp.asarray(value)


def as_pytree_function(fn: Any) -> Any:
    """A function that can be part of an argument of ``jax.jit``."""
    if not callable(fn):
        raise TypeError(f"expected a function, not {fn!r}")
    return jax.tree_util.Partial(fn) if jax.tree_util.all_leaves([fn]) else fn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A loss as a function of the moving leaves alone."""

    loss: Loss
    fixed: Tree
    data: Tree
    batch_size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, loss: Loss, fixed: Tree, data: Tree, batch_size: int | None) -> "Objective":
        data = None if data is None else _data.as_rows(data)
        return cls(as_pytree_function(loss), fixed, data, _data.rows_per_batch(batch_size, data))

    def whole(self, moving: Tree) -> Tree:
        """The parameters as the user wrote them."""
        return _tree.merge(moving, self.fixed)

    def on(self, moving: Tree, batch: Tree) -> jax.Array:
        """The loss on one batch."""
        params = self.whole(moving)
        return checked_scalar(self.loss(params) if self.data is None else self.loss(params, batch))

    def mean(self, per_batch: Callable[[Tree], Tree], zero: Tree) -> Tree:
        """The mean over all rows of a batch mean that is shaped as ``zero``."""

        def add(total: Tree, batch: Tree, share: float) -> Tree:
            return each(lambda a, b: a + share * b.astype(a.dtype), total, per_batch(batch))

        return _data.fold_batches(add, zero, self.data, self.batch_size)
