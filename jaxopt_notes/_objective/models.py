"""Models that are more than their weights: they carry state, share weights or have two modes.

Neither flax nor Equinox is imported here. A tree can hold their modules only if the user has.
"""

import dataclasses
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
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


def _is(node: Any, library: str, name: str) -> bool:
    return isinstance(node, getattr(sys.modules.get(library), name, ()))


def _is_variable(node: Any) -> bool:
    return _is(node, "flax.nnx", "Variable")


def _is_weight(node: Any) -> bool:
    return _is(node, "flax.nnx", "Param")


def _is_module(node: Any) -> bool:
    return _is(node, "flax.nnx", "Module")


def trainable(model: Tree) -> Tree:
    """``model`` with ``None`` for its state. Of an nnx module, only the ``Param``s are trained."""

    def blank(node: Any) -> Tree:
        return jax.tree.map(lambda _: None, node)

    def keep_weights(node: Any) -> Tree:
        if not (_is_module(node) or _is_variable(node)):
            return node
        return jax.tree.map(lambda x: x if _is_weight(x) else blank(x), node, is_leaf=_is_weight)

    if isinstance(model, Stateful):
        return Stateful(trainable(model.params), blank(model.state))
    return jax.tree.map(keep_weights, model, is_leaf=lambda x: _is_module(x) or _is_variable(x))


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


def for_evaluation(model: Tree) -> Tree:
    """Switch dropout off and batch norm to its running statistics. ``model`` must be a copy."""

    def is_equinox(node: Any) -> bool:
        return _is(node, "equinox", "Module")

    def switch(node: Any) -> Any:
        if _is_module(node):
            node.eval()
        return sys.modules["equinox"].nn.inference_mode(node) if is_equinox(node) else node

    return jax.tree.map(switch, model, is_leaf=lambda x: _is_module(x) or is_equinox(x))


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
