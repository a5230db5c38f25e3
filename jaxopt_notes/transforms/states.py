"""The state of a chain, in a form that optax's tools do not mistake for settings."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

_NAMES_OF_SETTINGS = {"learning_rate", "weight_decay"}


@jax.tree_util.register_pytree_with_keys_class
class States(Mapping[str, Any]):
    """The links' states by name, with the paths that a dict would give them.

    In a dict, ``optax.tree.get`` and ``set`` would take the link "learning_rate" for the setting
    that ``inject_hyperparams`` keeps under the same name.
    """

    def __init__(self, states: Mapping[str, Any]) -> None:
        self._states = dict(sorted(states.items()))

    def __getitem__(self, name: str) -> Any:
        return self._states[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)

    def __repr__(self) -> str:
        return repr(self._states)

    def tree_flatten(self) -> tuple[Any, tuple[str, ...]]:
        return self._states.values(), tuple(self._states)

    def tree_flatten_with_keys(self) -> tuple[Any, tuple[str, ...]]:
        return [(jax.tree_util.DictKey(k), x) for k, x in self.items()], tuple(self._states)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], states: Any) -> "States":
        return cls(dict(zip(names, states, strict=True)))


def mapping_of(states: dict[str, Any]) -> Mapping[str, Any]:
    if _NAMES_OF_SETTINGS.isdisjoint(states):
        return states
    if flax := sys.modules.get("flax.serialization"):  # which does not read pytrees
        flax.register_serialization_state(
            States,
            lambda old: flax.to_state_dict(dict(old)),
            lambda old, stored: States(flax.from_state_dict(dict(old), stored)),
            override=True,
        )
    return States(states)
