"""Settings of transformations. An argument's annotation says how it is checked and stored."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.select import as_selection

P = ParamSpec("P")
R = TypeVar("R")
Converter = Callable[[str, Any], Any]


class Forgetting(NamedTuple):
    """A decay β, held as 1 − β so that a β close to 1 survives rounding to float32."""

    rest: Any

    @property
    def keep(self) -> Any:
        return 1 - self.rest

    def average(self, old: Any, new: Any) -> Any:
        """One step of the moving average: β·old + (1 − β)·new."""
        return self.keep * old + self.rest * new


def _as_decay(name: str, value: Any) -> Forgetting:
    if isinstance(value, Forgetting):
        return value
    return Forgetting(1 - checks.Range(0, 1)(name, value))


class Schedulable(NamedTuple):
    """The converter of a number, in whose place a function of the step count may stand."""

    convert: Converter

    def __call__(self, name: str, value: Any) -> Any:
        return value if callable(value) else self.convert(name, value)

    def at(self, name: str, schedule: Callable[[jax.Array], Any], step: jax.Array) -> Any:
        value = schedule(step)
        if isinstance(value, jax.Array) and self.convert is not checks.finite:
            # A compiled schedule that ends at 0 can overshoot it by a rounding error.
            value = jnp.where((value < 0) & (value > -1e-5), 0, value)
        return self.convert(name, value)


def _as_pair_of_decays(name: str, pair: Any) -> tuple[Any, Any]:
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise TypeError(f"{name} must be a pair of decays, not {pair!r}")
    convert = Schedulable(_as_decay)
    return convert(f"{name}[0]", pair[0]), convert(f"{name}[1]", pair[1])


def as_period(name: str, value: Any) -> Any:
    """A count that fixes no shape, so that ``optax.inject_hyperparams`` may trace it."""
    return value if trees.is_traced(value) else checks.count(name, value)


class _Seed(int):
    """It prints as its key, which is how checkpoints name it."""

    def __repr__(self) -> str:
        return repr(jax.random.key(int(self)))


def _as_seed_or_key(name: str, value: Any) -> Any:
    """An integer stays one, since flax's optimizer refuses a transformation that holds an array."""
    return _Seed(value) if isinstance(value, int) else checks.as_key(name, value)


def key_of(setting: Any) -> jax.Array:
    """The random key of a ``Key``. ``None`` is the seed 0."""
    return jax.random.key(int(setting or 0)) if isinstance(setting, int | None) else setting


def _as_limit(name: str, value: Any) -> Any:
    return checks.Range(0, math.inf, "[]")(name, value)


def _as_limit_or_none(name: str, value: Any) -> Any:
    return None if value is None else _as_limit(name, value)


Decay = Annotated[Any, Schedulable(_as_decay)]
Decays = Annotated[Any, _as_pair_of_decays]
Real = Annotated[Any, Schedulable(checks.finite)]
NonNegative = Annotated[Any, Schedulable(checks.non_negative)]
Fraction = Annotated[Any, Schedulable(checks.fraction)]
Limit = Annotated[Any, Schedulable(_as_limit)]
LimitOrNone = Annotated[Any, Schedulable(_as_limit_or_none)]
Count = Annotated[int, checks.count]
Period = Annotated[Any, as_period]
Key = Annotated[Any, _as_seed_or_key]
Mask = Annotated[Any, as_selection]
Flag = Annotated[bool, lambda name, value: bool(value)]
DType = Annotated[Any, lambda name, value: jnp.dtype(value).name]


class Signature:
    """A function's arguments, with the converters that their annotations name."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.plain = inspect.signature(fn)
        self.converters: dict[str, Converter] = {
            name: parameter.annotation.__metadata__[0]
            for name, parameter in self.plain.parameters.items()
            if hasattr(parameter.annotation, "__metadata__")
        }

    def bind(self, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        """Check and convert every setting. ``None`` passes where it is the default."""
        bound = self.plain.bind(*args, **kwargs)
        bound.apply_defaults()
        for name, convert in self.converters.items():
            value = bound.arguments[name]
            if value is not None or self.plain.parameters[name].default is not None:
                bound.arguments[name] = convert(name, value)
        return bound


def checked(recipe: Callable[P, R]) -> Callable[P, R]:
    """Check a recipe's settings under the names that its caller used."""
    signature = Signature(recipe)

    @functools.wraps(recipe)
    def construct(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        return recipe(*bound.args, **bound.kwargs)

    return construct
