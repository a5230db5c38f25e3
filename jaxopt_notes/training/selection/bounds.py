"""How far a training loss in [0, 1] can be from the true loss, for a finite set of hypotheses.

The rows must be independent draws. All is computed from log |H|, so |H| may be any Python integer;
with ``in_bits=True`` the first argument is log₂ |H|, such as 32 times the number of parameters.
Each argument may also be an array.
"""

import math
from typing import Any

import numpy as np

from jaxopt_notes._core import checks

_probability = checks.Range(0, 1, "(]")


def _log_twice(hypotheses: Any, in_bits: bool) -> Any:
    """ln 2|H|."""

    def log(size: Any) -> float:
        if not isinstance(size, int | float) or not 1 - in_bits <= size < math.inf:
            raise ValueError(
                f"hypotheses must be a finite number from {1 - in_bits} up, not {size}"
            )
        return float(size) * math.log(2) if in_bits else math.log(size)

    return math.log(2) + np.vectorize(log, [float])(np.asarray(hypotheses).astype(object))


def _checked(check: checks.Range, name: str, value: Any) -> Any:
    return check(name, np.asarray(value, float))


def hoeffding_bound(hypotheses: Any, samples: Any, epsilon: Any, *, in_bits: bool = False) -> Any:
    """min(1, 2|H|·exp(−2Nε²)): the chance, at most, that N samples misjudge any hypothesis by ε.

    https://doi.org/10.1080/01621459.1963.10500830

    >>> print(jn.hoeffding_bound(10_000, [100, 500, 1000], 0.1).round(4))
    [1.    0.908 0.   ]
    """
    samples = _checked(checks.non_negative, "samples", samples)
    epsilon = _checked(checks.non_negative, "epsilon", epsilon)
    return np.exp(np.minimum(0, _log_twice(hypotheses, in_bits) - 2 * samples * epsilon**2))


def samples_needed(hypotheses: Any, epsilon: Any, delta: Any, *, in_bits: bool = False) -> Any:
    """⌈ln(2|H|/δ) / 2ε²⌉: the fewest samples for which ``hoeffding_bound`` is at most δ.

    >>> jn.samples_needed(10_000, 0.1, 0.1)
    611
    """
    at_one = hoeffding_epsilon(hypotheses, 1, delta, in_bits=in_bits)
    needed = np.ceil((at_one / _checked(checks.positive, "epsilon", epsilon)) ** 2)
    return needed if np.ndim(needed) else int(needed)


def hoeffding_epsilon(hypotheses: Any, samples: Any, delta: Any, *, in_bits: bool = False) -> Any:
    """√(ln(2|H|/δ) / 2N): the error that N samples stay within, except with a chance of δ.

    The hypothesis with the lowest training loss is then within 2ε of the truly best one.

    >>> print(round(jn.hoeffding_epsilon(10_000, 611, 0.1), 4))
    0.0999
    """
    surprise = _log_twice(hypotheses, in_bits) - np.log(_checked(_probability, "delta", delta))
    return np.sqrt(surprise / (2 * _checked(checks.positive, "samples", samples)))
