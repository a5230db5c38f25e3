"""Finding out, from its traced program, whether a user's function treats every number alike."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxopt_notes._core.trees import is_traced
from jaxopt_notes.transforms.rules import Leaves

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_ELEMENTWISE = {
    *["abs", "add", "clamp", "div", "max", "min", "mul", "neg", "rem", "sign", "square", "sub"],
    *["cbrt", "exp", "exp2", "expm1", "integer_pow", "log", "log1p", "pow", "rsqrt", "sqrt"],
    *["acos", "asin", "atan", "atan2", "cos", "sin", "tan", "erf", "erf_inv", "erfc", "logistic"],
    *["acosh", "asinh", "atanh", "cosh", "sinh", "tanh", "ceil", "floor", "nextafter", "round"],
    *["and", "eq", "ge", "gt", "is_finite", "le", "lt", "ne", "not", "or", "select_n", "xor"],
    *["complex", "conj", "imag", "real", "convert_element_type", "copy", "stop_gradient"],
}


def unless_elementwise(fn: Callable[..., Any], arity: int = 1) -> Callable[[Leaves], str | None]:
    """The ``obstacle`` of a rule that applies ``fn`` to each leaf.

    There is none if, whatever the leaf, ``fn`` traces to the same formula of elementwise
    operations. That also catches a function which reads a leaf's size or rank in Python.
    """

    def formula(leaf: jax.ShapeDtypeStruct) -> list[Hashable]:
        program = jax.make_jaxpr(lambda *xs: fn(*xs))(*[leaf] * arity)
        return _outputs(program, range(arity))

    def obstacle(leaves: Leaves) -> str | None:
        try:
            formulas = {(leaf.dtype, *formula(leaf)) for leaf in leaves}
        except (TypeError, ValueError, IndexError):  # also if it refuses one of the shapes
            return ""
        return None if len(formulas) == len({leaf.dtype for leaf in leaves}) else ""

    return obstacle


def _outputs(program: Any, inputs: Sequence[Hashable]) -> list[Hashable]:
    """For each output, a fingerprint of how it is computed, in which shapes play no part."""
    body = program.jaxpr
    known = dict(zip(body.invars, inputs, strict=True))
    known.update(zip(body.constvars, map(_constant, program.consts), strict=True))

    def read(atom: Any) -> Hashable:
        return _constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for equation in body.eqns:
        results = _results(equation, tuple(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in body.outvars]


def _results(equation: Any, inputs: tuple[Hashable, ...]) -> Sequence[Hashable]:
    name, settings = equation.primitive.name, equation.params
    of_scalars = all(atom.aval.shape == () for atom in equation.invars)
    if name in _CALLS:
        return _outputs(settings.get("jaxpr") or settings["call_jaxpr"], inputs)
    if name == "broadcast_in_dim" and of_scalars:
        return inputs
    if name == "convert_element_type" and equation.invars[0].aval.dtype == settings["new_dtype"]:
        return inputs
    if name in _ELEMENTWISE or (of_scalars and all(v.aval.shape == () for v in equation.outvars)):
        return [hash((name, repr(settings), inputs, i)) for i in range(len(equation.outvars))]
    raise ValueError(f"{name} is not elementwise")


def _constant(value: Any) -> Hashable:
    if np.ndim(value):
        raise ValueError("an array of constants differs from place to place")
    return f"traced {id(value)}" if is_traced(value) else repr(np.asarray(value).item())
