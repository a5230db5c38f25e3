"""Checks of settings. A concrete mistake raises an error; a traced one turns the value into NaN."""

import math
import numbers
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core.trees import is_array, is_complex, is_float, is_integer, is_traced

Seed = int | jax.Array

MAX_BYTES = 2.0**31
"""The default budget for a dense matrix, or for a Lanczos basis."""


class Range(NamedTuple):
    """The values that a real setting may take. Calling it checks a value and returns it."""

    low: float
    high: float
    brackets: str = "[)"

    def __call__(self, name: str, value: Any) -> Any:
        if not (is_float(value) or is_integer(value)) or is_complex(value):
            raise TypeError(f"{name} must be a real number, not {value!r}")
        if is_traced(value):
            return value * jnp.where(self._holds(value), 1.0, jnp.nan)
        given, value = value, np.asarray(value, float)
        if not self._holds(value).all():
            interval = f"{self.brackets[0]}{self.low:g}, {self.high:g}{self.brackets[1]}"
            raise ValueError(f"{name} must lie in {interval}, but is {value}")
        if isinstance(given, jax.Array) and not value.any():
            return given * 1.0  # it may be changed later, so it must not switch a link off
        return value if value.ndim else float(value)

    def _holds(self, value: Any) -> Any:
        above = value >= self.low if self.brackets[0] == "[" else value > self.low
        return above & (value <= self.high if self.brackets[1] == "]" else value < self.high)


finite = Range(-math.inf, math.inf, "()")
non_negative = Range(0, math.inf)
positive = Range(0, math.inf, "()")
fraction = Range(0, 1, "[]")


def count(name: str, value: Any, minimum: int = 1) -> int:
    """A whole number that fixes a shape or the length of a loop."""
    if is_array(value) and not is_traced(value) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        hint = "; make it static, as static_args does in inject_hyperparams" * is_traced(value)
        raise TypeError(f"{name} must be a concrete integer, not {value!r}{hint}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}")
    return int(value)


def one_of(name: str, value: Any, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")


def matrix_fits(rows: int, columns: int, dtype: Any, advice: str, limit: float = MAX_BYTES) -> None:
    needed = rows * columns * np.dtype(dtype).itemsize
    if needed > limit:
        raise ValueError(
            f"a dense {rows:,} × {columns:,} matrix takes {needed:.3g} bytes, and the limit is "
            f"{limit:.3g}; {advice}"
        )


def as_key(name: str, seed: Any) -> jax.Array:
    """A typed random key from an integer seed, a typed key or a raw ``PRNGKey``."""
    if is_array(seed) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return seed
    if not is_integer(seed):
        raise TypeError(f"{name} must be an integer or a random key, not {seed!r}")
    return jax.random.wrap_key_data(seed) if np.ndim(seed) else jax.random.key(seed)
