"""Different optimizers for different leaves."""

import functools
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Annotated, Any

import jax

from jaxopt_notes._core import trees
from jaxopt_notes._core.select import first_match, spread
from jaxopt_notes._core.trees import Path, Tree, each
from jaxopt_notes.transforms.matrices import Matrices
from jaxopt_notes.transforms.rules import Role, Rule, compressible_in, made_of
from jaxopt_notes.transforms.value import Link, piece, rule_of

# JAX sorts the keys of a plain dict, and here their order matters.
_Ordered = Annotated[Mapping[Any, Link], lambda name, value: OrderedDict(value)]


@piece
def frozen() -> Rule:
    """Keep leaves bit for bit as they are, even if weight decay or noise follows in the chain.

    >>> still = jn.chain(jn.frozen(), jn.weight_decay(0.1), jn.learning_rate(1.0))
    >>> print(jn.apply_updates(2.0, still.update(5.0, still.init(2.0), 2.0)[0]))
    2.0
    """

    def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        return each(lambda _: None, updates), state

    return Rule(lambda params: (), update, Role.FREEZING)


@piece
def partition(transforms: _Ordered, param_labels: Any = None) -> Rule:
    """Give each leaf to the transformation of the first pattern that matches its path.

    Paths read ``encoder/0/bias``. Patterns are shell-style, and one that matches a branch takes
    all its leaves. A leaf that no pattern covers, or a pattern that gets no leaf, is an error.
    With ``param_labels``, a tree of keys or a function giving one, the keys are labels as in optax.

    Args:
        transforms: A mapping from patterns to transformations.

    >>> tune_head = jn.partition({"body": jn.frozen(), "*": jn.sgd(0.5)})
    >>> params = {"body": {"w": 1.0}, "head": 1.0}
    >>> updates, _ = tune_head.update(params, tune_head.init(params), params)
    >>> jax.tree.map(float, jn.apply_updates(params, updates))
    {'body': {'w': 1.0}, 'head': 0.5}
    """
    rules = {key: rule_of(link) for key, link in transforms.items()}

    def labels_of(tree: Tree) -> Tree:
        if param_labels is None:
            return first_match(list(rules), tree)
        return spread(param_labels, tree)

    def share(key: Hashable, labels: Tree, tree: Tree) -> Tree:
        return each(lambda leaf, label: leaf if label == key else None, tree, labels)

    def check_covered(path: Path, leaf: Any, label: Hashable) -> None:
        if leaf is not None and label not in rules:
            raise ValueError(f"none of {list(rules)} covers leaf '{trees.name_of(path)}'")

    def init(params: Tree) -> dict[str, Any]:
        if isinstance(param_labels, Matrices):
            param_labels.check(params)
        labels = labels_of(params)
        jax.tree.map_with_path(check_covered, params, labels, is_leaf=trees.is_none)
        return {str(key): rule.init(share(key, labels, params)) for key, rule in rules.items()}

    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        labels = labels_of(updates if params is None else params)
        parts, new = [], {}
        for key, rule in rules.items():
            part, new[str(key)] = rule.update(
                share(key, labels, updates), state[str(key)], share(key, labels, params), **extra
            )
            parts.append(part)
        return functools.reduce(trees.merge, parts), new

    return made_of(rules.values(), init, update)._replace(
        obstacle=lambda leaves: "", compressible=compressible_in(rules)
    )
