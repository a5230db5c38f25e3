"""How a user's function is called: with which model, in which mode, and with what keywords."""

import contextlib
import dataclasses
import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective import models
from jaxopt_notes._objective.models import State, Stateful

Loss = Callable[..., Any]
"""``loss(params, batch, *args)``, a mean over the batch; without data, ``loss(params, *args)``.

It also receives a random ``key``, and a flag such as ``training``, if it names them. It may
return ``(value, {name: number})``.
"""

Output = Callable[[Any], Tree]
"""Checks what a function returned, and gives it the form that the caller needs."""

_JITTED: Any = type(jax.jit(abs))
_FLAGS = {
    **dict.fromkeys(["training", "train", "is_training"], True),
    **dict.fromkeys(["deterministic", "inference"], False),
}
"""The names that flax, Haiku and Equinox give to the mode, and their values in training."""


class Mode(enum.Enum):
    TRAINING = enum.auto()
    EVALUATION = enum.auto()  # without dropout, with the state held, and always the same key
    ANALYSIS = enum.auto()  # likewise, in float32 or wider and with full precision in products


class Measured(NamedTuple):
    """A loss's value, and the numbers that it returned beside it."""

    value: Any
    metrics: dict[str, Any]


def _apart(output: Any) -> Measured:
    has_metrics = type(output) is tuple and len(output) == 2 and isinstance(output[1], Mapping)
    return Measured(*output) if has_metrics else Measured(output, {})


def measured(output: Any) -> Measured:
    """A scalar, or ``(value, {name: number})``. Nothing is differentiated by the numbers."""

    def number(name: Any, x: Any) -> jax.Array:
        is_number = trees.is_array(x) or isinstance(x, int | float)
        if not is_number or jnp.ndim(x) or trees.is_complex(x):
            raise TypeError(f"the loss's metric '{name}' must be one real number, not {x!r}")
        return jax.lax.stop_gradient(jnp.asarray(x, float))

    metrics = {str(name): number(name, x) for name, x in _apart(output).metrics.items()}
    return Measured(scalar(output, "the loss"), metrics)


def scalar(output: Any, name: str = "the function") -> jax.Array:
    """The value alone."""
    value = _apart(output).value
    if not trees.is_float(value) or trees.is_complex(value) or jnp.ndim(value):
        found = jax.tree.map(lambda x: jax.typeof(x).str_short(), value)
        raise TypeError(f"{name} must return one real floating-point scalar, not {found}")
    return jnp.asarray(value)


def any_tree(value: Tree) -> Tree:
    return value


def checked_function(fn: Any) -> Loss:
    if not callable(fn):
        raise TypeError(f"expected a function, not {fn!r}")
    return fn


def keywords_of(fn: Any, positional: int = 0) -> dict[str, Any]:
    """The names that ``fn`` takes after that many arguments, unless bound, with their defaults."""
    try:
        signature = inspect.signature(fn)
        taken = {*signature.bind_partial(*range(positional)).arguments}
    except (TypeError, ValueError):  # a builtin, or a function whose call will say what is wrong
        return {}
    taken |= {*getattr(fn, "keywords", ())}
    return {
        name: None if parameter.default is parameter.empty else parameter.default
        for name, parameter in signature.parameters.items()
        if name not in taken
    }


def takes_key(fn: Loss, positional: int) -> bool:
    return "key" in keywords_of(fn, positional)


def call(fn: Loss, model: Tree, *args: Any, key: Any = None, training: bool = False) -> Any:
    """``fn(model, *args)``, with the keywords that it names."""
    named = keywords_of(fn, 1 + len(args))
    extra: dict[str, Any] = {
        name: value == training
        for name, value in _FLAGS.items()
        if name in named and isinstance(named[name], bool | None)  # not train=rows
    }
    if "key" in named and (key is not None or named["key"] is None):
        extra["key"] = jax.random.key(0) if key is None else key
    while isinstance(fn, _JITTED):  # its cache would hide a changed global, and is slow to pass by
        fn = fn.__wrapped__
    return fn(model, *args, **extra)


def evaluate(fn: Loss, model: Tree, *args: Any) -> Any:
    """The output in evaluation, without any new state. ``model`` must be a copy."""
    output = call(fn, models.in_mode(model, training=False), *args)
    has_state = isinstance(model, Stateful) and type(output) is tuple and len(output) == 2
    return output[0] if has_state else output


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A user's function, and all that it is given besides the moving leaves and the batch."""

    fn: Loss
    output: Output
    mode: Mode
    args: tuple[Any, ...]
    key: Any = None  # one of the kind that training passes
    dtypes: Tree = None  # of the moving leaves, which arrive in float32 or wider
    given: Tree = None  # the leaves that do not move, as the user holds them
    fixed: Tree = None  # and on the device

    def __call__(self, moving: Tree, state: State, batch: Tree, key: Any) -> tuple[Tree, State]:
        """The output, and the model's state after it."""
        if self.mode is not Mode.ANALYSIS:
            moving = trees.each(trees.cast, moving, self.dtypes)
        leaves = models.with_state(trees.merge(moving, self.fixed), state)
        rest = (() if batch is None else (batch,)) + jax.tree.map(lambda x: x, self.args)
        if self.mode is Mode.TRAINING:
            output, after = self._train(leaves, rest, key)
            return self.output(output), {name: after[name] for name in state}
        if self.mode is Mode.EVALUATION:
            return self.output(evaluate(self.fn, models.tied(leaves), *rest)), state
        leaves, rest = jax.tree.map(widened, (leaves, rest))
        with jax.default_matmul_precision("highest"):
            return self.output(evaluate(self.fn, models.tied(leaves), *rest)), state

    def _train(self, leaves: Tree, rest: tuple[Any, ...], key: Any) -> tuple[Any, State]:
        def run(model: Tree) -> tuple[Any, State]:
            before = models.state_of(model)
            output = call(self.fn, model, *rest, key=key, training=True)
            return models.after_call(model, output, before)

        if models.is_in_evaluation(leaves):
            # Dropout that was built switched off has no source of keys, and says so.
            with contextlib.suppress(RuntimeError, ValueError):
                copy = jax.tree.map(lambda x: x, leaves)
                return run(models.in_mode(models.tied(copy), training=True))
        return run(models.tied(leaves))


def widened(x: Any) -> Any:
    is_narrow = trees.is_array(x) and trees.is_float(x) and x.dtype.itemsize < 4
    return trees.widen(x) if is_narrow else x
