"""Running a program's form on other captured values, and with its means replaced."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import jaxprs
from jaxopt_notes._core.forms import Captured, Constant, Operand, Program, Slot, Step

Values = list[Any]


class Mean(NamedTuple):
    """A marked mean and its total weight. Within a ``scan``, each has an axis for the turns."""

    value: Any
    weight: Any

    @property
    def weights(self) -> jax.Array:
        """One for each value. The axes of a ``vmap``, which the weight may lack, come last."""
        lacking = (1,) * (self.value.ndim - self.weight.ndim)
        return jnp.broadcast_to(self.weight.reshape(self.weight.shape + lacking), self.value.shape)


class Replacement(NamedTuple):
    """What stands in for a marked mean: a ``value``, or its sum over another total ``weight``."""

    value: Any = None
    weight: Any = None

    def of(self, mean: Mean) -> jax.Array:
        if self.value is not None:
            return jnp.asarray(self.value, mean.value.dtype)
        if self.weight is not None:
            return mean.value * (mean.weights / self.weight).astype(mean.value.dtype)
        return mean.value


Replacements = Sequence[Replacement]
_Body = Callable[[Values, Replacements], tuple[Values, list[Mean]]]


def replay(
    program: Program, captured: Captured, inputs: Values, replacements: Replacements
) -> tuple[Values, list[Mean]]:
    """The outputs, and the means that were met. There is one replacement for each of those."""

    def read(operand: Operand) -> Any:
        if isinstance(operand, Slot):
            return captured.at(operand)
        return operand.held.value if isinstance(operand, Constant) else values[operand]

    values: Values = [*map(read, program.constants), *inputs]
    means: list[Mean] = []
    for step in program.steps:
        operands = [*map(read, step.operands)]
        ahead = replacements[len(means) :] if program.means else ()
        if step.bodies:
            bodies = [functools.partial(replay, body, captured) for body in step.bodies]
            count = sum(body.means for body in step.bodies)
            results, met = _ENTERED[step.name](step, bodies, operands, ahead[:count])
        elif step.name == "mean":
            met = [Mean(*map(jnp.asarray, operands))]
            results = [ahead[0].of(met[0]) if ahead else operands[0]]
        else:
            results, met = jaxprs.applied(step.equation.value, operands), []
        values += results
        means += met
    return [*map(read, program.outputs)], means


def _jit(step: Step, bodies: Sequence[_Body], operands: Values, given: Replacements) -> Any:
    return bodies[0](operands, given)


def _checkpoint(step: Step, bodies: Sequence[_Body], operands: Values, given: Replacements) -> Any:
    params = step.equation.value
    prevent_cse = params["prevent_cse"] is not False
    return jax.checkpoint(
        lambda operands: bodies[0](operands, given),
        policy=params["policy"],
        prevent_cse=prevent_cse,
    )(operands)


def _scan(step: Step, bodies: Sequence[_Body], operands: Values, given: Replacements) -> Any:
    params = step.equation.value
    fixed, carried = params["counts"]

    def turn(carry: Values, sliced: tuple[Values, Replacements]) -> Any:
        results, means = bodies[0]([*operands[:fixed], *carry, *sliced[0]], sliced[1])
        return results[:carried], (results[carried:], means)

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    start, sliced = operands[fixed : fixed + carried], operands[fixed + carried :]
    carry, (stacked, means) = jax.lax.scan(turn, start, (sliced, given), **options)
    return carry + stacked, means


def _while(step: Step, bodies: Sequence[_Body], operands: Values, given: Replacements) -> Any:
    first = step.equation.value["cond_nconsts"]
    second = first + step.equation.value["body_nconsts"]
    return jax.lax.while_loop(
        lambda carry: bodies[0](operands[:first] + carry, ())[0][0],
        lambda carry: bodies[1](operands[first:second] + carry, ())[0],
        operands[second:],
    ), []


def _cond(step: Step, bodies: Sequence[_Body], operands: Values, given: Replacements) -> Any:
    """The means of a branch that is not taken have no weight."""
    supply = iter(given)
    branches = [
        functools.partial(body, operands[1:], [*itertools.islice(supply, program.means)])
        for body, program in zip(bodies, step.bodies, strict=True)
    ]
    absent: list[list[Mean]] = [
        jax.tree.map(jnp.zeros_like, jax.eval_shape(branch)[1]) if program.means else []
        for branch, program in zip(branches, step.bodies, strict=True)
    ]

    def taken(index: int) -> tuple[Values, list[Mean]]:
        results, means = branches[index]()
        return results, [*itertools.chain(*absent[:index], means, *absent[index + 1 :])]

    return jax.lax.switch(operands[0], [functools.partial(taken, i) for i in range(len(bodies))])


_ENTERED = {"jit": _jit, "remat2": _checkpoint, "scan": _scan, "while": _while, "cond": _cond}
