"""Transformations written out as the calls that make them."""

import functools
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import optax

from jaxopt_notes.transforms.settings import Forgetting

_WIDTH = 80


def render(value: Any) -> str:
    if isinstance(getattr(value, "settings", None), inspect.BoundArguments):
        return _bracket(f"{value.name}(", list(_arguments(value.settings)), ")")
    if isinstance(value, optax.GradientTransformation):
        return f"<optax {value.update.__qualname__.partition('.')[0]}>"
    if isinstance(value, Forgetting) and isinstance(value.rest, float):
        return repr(round(value.keep, 15))
    if isinstance(value, Mapping):
        return _bracket("{", [f"{key!r}: {render(item)}" for key, item in value.items()], "}")
    if isinstance(value, functools.partial):
        return _bracket("partial(", [render(item) for item in (value.func, *value.args)], ")")
    if callable(value) and hasattr(value, "__qualname__"):
        return value.__qualname__.removesuffix(".<locals>.schedule").rpartition(".")[2]
    return repr(value)


def _arguments(bound: inspect.BoundArguments) -> Iterator[str]:
    """Required settings by position, and optional ones by name unless they are the default."""
    for name, value in bound.arguments.items():
        parameter = bound.signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield from map(render, value)
        elif parameter.kind is parameter.VAR_KEYWORD:
            yield from (f"{key}={render(item)}" for key, item in value.items())
        elif parameter.default is parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY:
            yield render(value)
        elif render(value) != render(parameter.default):
            yield f"{name}={render(value)}"


def _bracket(opening: str, items: list[str], closing: str) -> str:
    line = opening + ", ".join(items) + closing
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    body = textwrap.indent("".join(f"{item},\n" for item in items), "    ")
    return f"{opening}\n{body}{closing}"
