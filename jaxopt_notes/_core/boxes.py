"""flax's ``nnx.Variable``s, which its optimizer shows to ``init`` but takes off for ``update``."""

import dataclasses
from typing import Any

import jax

from jaxopt_notes._core.inputs import is_instance
from jaxopt_notes._core.trees import Tree, is_array, is_none


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Crate:
    """It stands for a variable that would hold several arrays, which flax could not update."""

    value: Tree
    box: Any = dataclasses.field(metadata={"static": True})


def is_box(node: Any) -> bool:
    return is_instance(node, "flax.nnx", "Variable")


def _is_wrapper(node: Any) -> bool:
    return is_box(node) or isinstance(node, Crate)


def _opened(box: Any) -> tuple[Tree, Any]:
    (content,), structure = jax.tree.flatten(box, lambda node: node is not box)
    return content, structure


def crated(state: Tree) -> Tree:
    def crate(node: Any) -> Any:
        if not is_box(node) or is_none(content := _opened(node)[0]) or is_array(content):
            return node
        return Crate(*_opened(node))

    return jax.tree.map(crate, state, is_leaf=is_box)


def has_crates(state: Tree) -> bool:
    return any(isinstance(x, Crate) for x in jax.tree.leaves(state, lambda x: isinstance(x, Crate)))


def uncrated(state: Tree, params: Tree) -> Tree:
    """With variables if ``params`` have them, and else without."""
    if not any(map(is_box, jax.tree.leaves(params, is_box))):
        return unboxed(state)
    return jax.tree.map(
        lambda x: x.box.unflatten([x.value]) if isinstance(x, Crate) else x,
        state,
        is_leaf=_is_wrapper,
    )


def unboxed(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: _opened(x)[0] if _is_wrapper(x) else x, tree, is_leaf=_is_wrapper)


def boxed_like(tree: Tree, model: Tree) -> Tree:
    """``tree`` with the variables and the crates of ``model``."""
    structure: Any = jax.tree.structure(model, is_none)
    return structure.unflatten(jax.tree.leaves(tree, is_none))
