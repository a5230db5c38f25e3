"""Looking through the equations of a traced program, and running one of them."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core


def equations(jaxpr: Any) -> Iterator[Any]:
    """Those of nested programs too."""
    for equation in jaxpr.eqns:
        yield equation
        for nested in jax.tree.leaves(equation.params):
            if isinstance(nested, core.Jaxpr | core.ClosedJaxpr):
                yield from equations(nested)


def primitives(jaxpr: Any) -> set[str]:
    return {equation.primitive.name for equation in equations(jaxpr)}


def applied(equation: Any, operands: list[Any]) -> list[Any]:
    """The results of an equation for other operands."""
    inputs = [core.Var(atom.aval) for atom in equation.invars]
    only = [equation.replace(invars=inputs)]
    alone = _empty().replace(invars=inputs, outvars=equation.outvars, eqns=only)
    return jax.core.eval_jaxpr(alone, [], *operands, propagate_source_info=False)


@functools.cache
def _empty() -> Any:
    return jax.make_jaxpr(lambda: ())().jaxpr
