"""Models that are more than their weights: they carry state, share weights or have two modes.

Neither flax nor Equinox is imported here. A tree can hold their modules only if the user has.
"""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import separate
from jaxopt_notes._core.inputs import is_instance
from jaxopt_notes._core.trees import Path, Tree, name_of

State = dict[str, jax.Array]
"""The arrays of a model that its forward pass changes, by path."""


class Stateful(NamedTuple):
    """Parameters, with state that the loss updates instead of the optimizer: batch statistics, say.

    Pass it in place of the parameters. The loss then returns its value and the new state.

    >>> def loss(model):
    ...     return (model.params - 3) ** 2, model.state + 1
    >>> params, calls = jn.fit(loss, jn.Stateful(0.0, 0), jn.sgd(0.5), epochs=4).params
    >>> print(params, calls)
    3.0 4
    """

    params: Tree
    state: Tree


def _is_variable(node: Any) -> bool:
    return is_instance(node, "flax.nnx", "Variable")


def _is_weight(node: Any) -> bool:
    return is_instance(node, "flax.nnx", "Param")


def _is_module(node: Any) -> bool:
    return is_instance(node, "flax.nnx", "Module")


def _is_train_state(node: Any) -> bool:
    return is_instance(node, "flax.training.train_state", "TrainState")


def _has_statistics(node: Any) -> bool:
    """Whether a node is the variables of a linen module with batch norm."""
    return isinstance(node, Mapping) and "params" in node and "batch_stats" in node


def _has_weights_apart(node: Any) -> bool:
    return isinstance(node, Stateful) or _is_train_state(node) or _has_statistics(node)


def trainable(model: Tree) -> Tree:
    """``model`` with ``None`` for all but its weights: the ``Param``s, or what ``params`` holds."""

    def blank(node: Any) -> Tree:
        return jax.tree.map(lambda _: None, node)

    def child(path: Path, node: Any) -> Tree:
        return trainable(node) if name_of(path) == "params" else blank(node)

    def keep_weights(node: Any) -> Tree:
        if _has_weights_apart(node):
            return jax.tree.map_with_path(child, node, is_leaf=lambda x: x is not node)
        if not (_is_module(node) or _is_variable(node)):
            return node
        return jax.tree.map(lambda x: x if _is_weight(x) else blank(x), node, is_leaf=_is_weight)

    return jax.tree.map(
        keep_weights,
        model,
        is_leaf=lambda x: _is_module(x) or _is_variable(x) or _has_weights_apart(x),
    )


def is_filter(only: Any) -> bool:
    """Whether a selection is one of nnx's, such as ``nnx.LoRAParam``."""
    if type(only) in (list, tuple):
        return any(map(is_filter, only))
    if isinstance(only, type):
        return issubclass(only, getattr(sys.modules.get("flax.nnx"), "Variable", ()))
    return type(only).__module__ == "flax.nnx.filterlib"


def filtered(model: Tree, only: Any) -> Tree:
    """``model`` with ``None`` in the variables that the filter leaves out."""
    passes = sys.modules["flax.nnx"].filterlib.to_predicate(only)

    def keep(path: Path, node: Any) -> Tree:
        names = [name_of((key,)) for key in path]
        chosen = passes(tuple(int(x) if x.isdigit() else x for x in names), node)
        return jax.tree.map(lambda x: x if chosen else None, node)

    return jax.tree.map_with_path(keep, model, is_leaf=_is_variable)


def check_trainable(model: Tree) -> None:
    """Refuse a model with state that training would have to update, but has no way to."""
    weights = model.params if isinstance(model, Stateful) else model
    for node in jax.tree.leaves(weights, _has_weights_apart):
        if _is_train_state(node):
            raise TypeError(
                "a TrainState holds a step and an optimizer of its own; pass state.params, with "
                "state.tx as the optimizer"
            )
        if _has_statistics(node):
            raise ValueError(
                "the variables hold 'batch_stats', which are not weights; pass jn.Stateful("
                "variables['params'], variables['batch_stats']) and return the new statistics "
                "from the loss, or keep them as they are with only='params'"
            )


def state_of(model: Tree) -> State:
    def is_state(path: Path, node: Any) -> bool:
        if isinstance(model, Stateful):
            return name_of(path[:1]) == "state"
        return _is_variable(node) and not _is_weight(node)

    return {
        name_of(path + inner): leaf
        for path, node in jax.tree.leaves_with_path(model, _is_variable)
        if is_state(path, node)
        for inner, leaf in jax.tree.leaves_with_path(node)
        if trees.is_array(leaf)
    }


def with_state(model: Tree, state: State) -> Tree:
    if not state:
        return model
    return jax.tree.map_with_path(lambda path, leaf: state.get(name_of(path), leaf), model)


def after_call(model: Tree, output: Any, before: State) -> tuple[Any, State]:
    """A loss's value, and the state that it returned or that it changed in place."""
    if isinstance(model, Stateful):
        if type(output) is not tuple or len(output) != 2:
            raise TypeError("the loss of a Stateful model must return (value, new state)")
        output, model = output[0], Stateful(None, jax.tree.map(jnp.asarray, output[1]))
    after = state_of(model)
    for name, old in before.items():
        if name not in after or after[name].shape != old.shape:
            found = f"has shape {after[name].shape}" if name in after else "is missing"
            raise ValueError(f"the new '{name}' {found}, but the old one has shape {old.shape}")
    return output, {name: after[name].astype(old.dtype) for name, old in before.items()}


def _is_equinox(node: Any) -> bool:
    return is_instance(node, "equinox", "Module")


def _has_modes(node: Any) -> bool:
    return _is_module(node) or _is_equinox(node)


def in_mode(model: Tree, training: bool) -> Tree:
    """Switch dropout and batch norm to training or to evaluation. ``model`` must be a copy."""

    def switch(node: Any) -> Any:
        if _is_module(node):
            (node.train if training else node.eval)()
        if _is_equinox(node):
            return sys.modules["equinox"].nn.inference_mode(node, not training)
        return node

    return jax.tree.map(switch, model, is_leaf=_has_modes)


def is_in_evaluation(model: Tree) -> bool:
    """Whether every layer with modes is. If only some are, the user means them to stay so."""
    if not any(map(_has_modes, jax.tree.leaves(model, _has_modes))):
        return False
    now, evaluating, training = (
        separate(x)[1]
        for x in (model, *(in_mode(jax.tree.map(lambda x: x, model), m) for m in (False, True)))
    )
    return now == evaluating != training


@dataclasses.dataclass(frozen=True)
class _Tie:
    """Stands for the variable at another path."""

    path: str


def untied(model: Tree) -> Tree:
    """``model`` with each shared nnx variable once, since as a pytree it would have two copies."""
    first: dict[int, Path] = {}

    def once(path: Path, node: Any) -> Any:
        if _is_variable(node) and first.setdefault(id(node), path) != path:
            return _Tie(name_of(first[id(node)]))
        return node

    return jax.tree.map_with_path(once, model, is_leaf=_is_variable)


def tied(model: Tree) -> Tree:
    """The inverse of ``untied``."""
    if not any(isinstance(leaf, _Tie) for leaf in jax.tree.leaves(model)):
        return model
    nodes = {name_of(path): x for path, x in jax.tree.leaves_with_path(model, _is_variable)}
    return jax.tree.map(
        lambda x: nodes[x.path] if isinstance(x, _Tie) else x, model, is_leaf=_is_variable
    )
