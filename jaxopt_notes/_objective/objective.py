"""A user's loss, parameters and data, brought into the form that the package computes with."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxopt_notes._core import _data, trees
from jaxopt_notes._core._data import Batches
from jaxopt_notes._core.select import Selection, chosen
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective import models
from jaxopt_notes._objective.devices import Layout
from jaxopt_notes._objective.models import State, Stateful

Loss = Callable[..., Any]
"""``loss(params, batch)``, a mean over the batch; or ``loss(params)`` where there is no data.

It also receives the arguments ``key`` and ``training`` if it names them.
"""


def as_parameters(params: Tree) -> Tree:
    """Turn Python numbers, lists of them and integer starts into float arrays.

    A callable node is a model, such as an Equinox module, whose Python numbers are its settings.
    """
    if isinstance(params, Stateful):
        state = jax.tree.map(jnp.asarray, _data.with_arrays(params.state))
        return Stateful(as_parameters(params.params), state)

    def convert(node: Any) -> Any:
        if _data.is_table(node):
            node = _data.as_numpy(node) * 1.0
        elif _data.is_number_list(node) or type(node) in (int, float, complex):
            return trees.widen(jnp.asarray(node) * 1.0)
        return node

    params = jax.tree.map(convert, params, is_leaf=lambda x: callable(x) or _data.is_number_list(x))
    arrays = each(lambda x: x if trees.is_array(x) else None, params)
    floats = each(lambda x: trees.cast(x, trees.float_dtype(x)), trees.movable(arrays))
    return trees.merge(floats, params)


def split(params: Tree, only: Selection = None) -> tuple[Tree, Tree]:
    """Two trees: the float arrays to differentiate by, and all other leaves."""
    params = as_parameters(params)
    moving = chosen(only, trees.float_arrays(models.trainable(params)))
    if not any(leaf.size for leaf in jax.tree.leaves(moving)):
        raise ValueError("the parameters hold no floating-point numbers to work on")
    return moving, trees.without(params, moving)


def checked_scalar(value: Any, name: str = "the function") -> jax.Array:
    if not trees.is_float(value) or trees.is_complex(value) or jnp.ndim(value):
        found = jax.tree.map(lambda x: jax.typeof(x).str_short(), value)
        raise TypeError(f"{name} must return one real floating-point scalar, not {found}")
    return jnp.asarray(value)


def as_pytree_function(fn: Any) -> Any:
    """A function that can be part of an argument of ``jax.jit``."""
    if not callable(fn):
        raise TypeError(f"expected a function, not {fn!r}")
    return jax.tree_util.Partial(fn) if jax.tree_util.all_leaves([fn]) else fn


def keywords_of(fn: Any, positional: int = 0) -> set[str]:
    """The names that ``fn`` takes after that many positional arguments, unless already bound."""
    try:
        signature = inspect.signature(fn)
        taken = signature.bind_partial(*range(positional)).arguments
    except (TypeError, ValueError):  # a builtin, or a function whose call will say what is wrong
        return set()
    return {*signature.parameters} - {*taken, *getattr(fn, "keywords", ())}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """A user's function of a model and perhaps a batch, and which other arguments it names."""

    fn: Any
    takes_key: bool = dataclasses.field(metadata={"static": True})
    takes_mode: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, fn: Any, has_data: bool) -> "Function":
        names = keywords_of(fn, 1 + has_data)
        return cls(as_pytree_function(fn), "key" in names, "training" in names)

    def _call(self, model: Tree, batch: Tree, key: jax.Array | None, training: bool) -> Any:
        extra = {"key": key} if self.takes_key else {}
        mode = {"training": training} if self.takes_mode else {}
        return self.fn(model, *(() if batch is None else (batch,)), **extra, **mode)

    def train(self, model: Tree, batch: Tree, key: jax.Array | None) -> tuple[Any, State]:
        """The output in training, and the model's state after it."""
        state = models.state_of(model)
        return models.after_call(model, self._call(model, batch, key, True), state)

    def evaluate(self, model: Tree, batch: Tree) -> Any:
        """The output without dropout, and always with the same key."""
        key = jax.random.key(0) if self.takes_key else None
        output = self._call(models.for_evaluation(model), batch, key, False)
        return output[0] if isinstance(model, Stateful) and type(output) is tuple else output


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A loss as a function of the moving leaves alone."""

    loss: Function
    fixed: Tree
    batches: Batches
    layout: Layout = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        loss: Loss,
        params: Tree,
        data: Tree = None,
        batch_size: int | None = None,
        only: Selection = None,
        mesh: Mesh | None = None,
        lengths: Collection[int] = (),
    ) -> tuple["Objective", Tree]:
        """The objective and its moving leaves, on the device or the mesh."""
        moving, fixed = split(models.untied(params), only)
        layout = Layout.of(mesh, trees.merge(moving, fixed))
        moving, fixed = layout.put((moving, fixed))
        data = None if data is None else _data.checked_rows(data)
        batches = placed(Batches.of(data, batch_size, lengths), layout)
        return cls(Function.of(loss, data is not None), fixed, batches, layout), moving

    def over(self, batches: Batches) -> "Objective":
        return dataclasses.replace(self, batches=batches)

    def with_state(self, state: State) -> "Objective":
        return dataclasses.replace(self, fixed=models.with_state(self.fixed, state))

    def whole(self, moving: Tree) -> Tree:
        """The parameters as the user wrote them."""
        return models.tied(trees.merge(moving, self.fixed))

    def handed_back(self, moving: Tree) -> Tree:
        """``whole``, for the user: on their mesh."""
        return models.tied(self.layout.handed_back(trees.merge(moving, self.fixed)))

    def on(self, moving: Tree, batch: Tree, name: str = "the function") -> jax.Array:
        """The loss on one batch, as in evaluation."""
        value = self.loss.evaluate(self.whole(moving), self.layout.by_rows(batch))
        return checked_scalar(value, name)

    def in_training(self, moving: Tree, batch: Tree, key: Any) -> tuple[jax.Array, State]:
        """The loss on one batch as in training, and the model's state after it."""
        value, state = self.loss.train(self.whole(moving), self.layout.by_rows(batch), key)
        once = {name: state[name] for name in models.state_of(self.fixed)}
        return checked_scalar(value, "the loss"), once

    def mean(self, per_batch: Callable[[Tree], Tree], zero: Tree) -> Tree:
        """The mean over all rows of a batch mean that is shaped as ``zero``."""
        return self.batches.mean(lambda _, batch: (None, per_batch(batch)), None, zero)[1]


def placed(batches: Batches, layout: Layout) -> Batches:
    """``batches`` on the device, so that no later call has to send them again."""
    return jax.device_put(batches) if layout.mesh is None else layout.put(batches)
