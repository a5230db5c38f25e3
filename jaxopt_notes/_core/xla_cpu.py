"""Keeping convolutions fast inside compiled loops on a CPU.

XLA has a fast CPU kernel only for channels-last convolutions, and it converts the others only
outside loops. The backward pass of any convolution has another layout, so a training step in a
loop runs 50 to 100 times slower. This does the conversion on the traced program instead.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

P = ParamSpec("P")
R = TypeVar("R")

_CONVOLUTION = core.primitives.conv_general_dilated_p


def with_fast_convolutions(fn: Callable[P, R]) -> Callable[P, R]:
    """``fn``, with every convolution that it traces made channels-last. For use under ``jit``."""

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if jax.default_backend() != "cpu":
            return fn(*args, **kwargs)
        program, shapes = jax.make_jaxpr(lambda: fn(*args, **kwargs), return_shape=True)()
        if _convolves(program.jaxpr):
            program = _converted(program)
        return jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(program)())

    return run


def _convolves(program: Any) -> bool:
    own = (equation.primitive is _CONVOLUTION for equation in program.eqns)
    return any(own) or any(map(_convolves, core.subjaxprs(program)))


def _converted(node: Any) -> Any:
    """A program, or any parameter of an equation, with the programs in it converted."""
    if isinstance(node, core.Jaxpr):
        return node.replace(eqns=[_converted_equation(equation) for equation in node.eqns])
    if isinstance(node, core.ClosedJaxpr):
        return node.replace(jaxpr=_converted(node.jaxpr))
    return tuple(map(_converted, node)) if type(node) is tuple else node


def _converted_equation(equation: Any) -> Any:
    if equation.primitive is not _CONVOLUTION:
        return equation.replace(params={key: _converted(x) for key, x in equation.params.items()})
    convolve = jax.jit(functools.partial(_channels_last, equation.params))
    (call,) = jax.make_jaxpr(convolve)(*(operand.aval for operand in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _channels_last(params: dict[str, Any], image: jax.Array, kernel: jax.Array) -> jax.Array:
    # A spec lists the positions of the batch or output axis, the input axis, then the spatial ones.
    old, last = params["dimension_numbers"], image.ndim - 1
    images = (0, last, *range(1, last))
    new = jax.lax.ConvDimensionNumbers(images, (last, last - 1, *range(last - 1)), images)
    output = _CONVOLUTION.bind(
        jnp.moveaxis(image, old.lhs_spec, new.lhs_spec),
        jnp.moveaxis(kernel, old.rhs_spec, new.rhs_spec),
        **{**params, "dimension_numbers": new, "out_sharding": None},
    )
    return jnp.moveaxis(output, new.out_spec, old.out_spec)
