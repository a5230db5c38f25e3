"""An optimizer with all that its functions capture read now, for use in a compiled program."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import lenient, separate
from jaxopt_notes._core.forms import Program, digest
from jaxopt_notes._core.tracing import Traced, trace
from jaxopt_notes._core.trees import Tree
from jaxopt_notes.transforms.rules import Role, Rule
from jaxopt_notes.transforms.value import (
    Link,
    Transformation,
    piece,
    rule_of,
    with_traced_schedules,
)


@lenient
def traced_link(link: Link, params: Tree) -> Link:
    """``link`` for parameters like these, known by its form and not by its functions' identity."""
    if isinstance(link, Transformation):
        link, is_whole = with_traced_schedules(link)
        if is_whole:
            return link
    role, (numbers, skeleton), asked = rule_of(link).role, separate(link), []

    def bowl(params: Tree, full_value_fn: Any = None) -> jax.Array:
        asked.append(True)
        return _bowl(params)

    def init(params: Tree, numbers: list[Any]) -> Any:
        return jax.tree.map(jnp.asarray, rule_of(skeleton.fill(numbers)).init(params))

    def update(grads: Tree, state: Any, params: Tree, value: Any, numbers: list[Any]) -> Any:
        losses = {"value_fn": bowl, "full_value_fn": bowl}
        rule = rule_of(skeleton.fill(numbers))
        found = rule.update(grads, state, params, value=value, grad=grads, **losses)
        return jax.tree.map(jnp.asarray, found)

    def rate(step: jax.Array, numbers: list[Any]) -> Any:
        return rule_of(skeleton.fill(numbers)).rate(step)

    wide = jax.eval_shape(lambda params: trees.each(trees.widen, params), params)
    start = trace(init, (wide, numbers))
    state = jax.eval_shape(Traced.__call__, start, wide, numbers)
    step = trace(update, (wide, state, wide, 0.0, numbers))
    if any(_looks_for_nan(form.program) for _, form in step.forms):
        role |= Role.GUARDED
    if asked:
        return _unchanged(link, Fingerprint(start, step), role | Role.OBJECTIVE)
    return _replayed(start, step, trace(rate, (np.int32(0), numbers)), numbers, role)


def _looks_for_nan(program: Program) -> bool:
    return any(
        step.name == "is_finite" or (step.name == "ne" and len({*step.operands}) == 1)
        for step in program.all_steps()
    )


@lenient
def frozen_leaves(link: Link, params: Tree) -> Tree:
    """``params`` with ``None`` for every leaf that ``link`` may move."""
    rule = rule_of(link)

    def updates(params: Tree) -> Tree:
        params = trees.each(trees.widen, params)
        losses = {"value_fn": _bowl, "full_value_fn": _bowl, "value": _bowl(params)}
        return rule.update(params, rule.init(params), params, grad=params, **losses)[0]

    moving = jax.eval_shape(updates, params) if Role.FREEZING in rule.role else params
    return trees.without(params, moving)


def _bowl(params: Tree, full_value_fn: Any = None) -> jax.Array:
    return trees.dot(params, params).astype(float)


@piece
def _replayed(init: Traced, update: Traced, rate: Traced, numbers: list[Any], role: Role) -> Rule:
    def step(grads: Tree, state: Any, params: Tree, value: Any, **_: Any) -> tuple[Tree, Any]:
        return update(grads, state, params, trees.cast(value, float), numbers)

    return Rule(
        lambda params: init(params, numbers),
        step,
        role,
        lambda count: rate(trees.cast(count, np.int32), numbers),
    )


class Fingerprint:
    """The forms and the captured values of some traces, compared by value."""

    def __init__(self, *traces: Traced) -> None:
        self.traces, values = traces, jax.tree.leaves(traces)
        self._key = (
            tuple(form.program for traced in traces for _, form in traced.forms),
            tuple(id(x) if trees.is_traced(x) else digest(x) for x in values),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@piece
def _unchanged(link: Link, fingerprint: Fingerprint, role: Role) -> Rule:
    """A link that calls the loss cannot be replayed. It is compiled anew if its trace changes."""
    return rule_of(link)._replace(role=role)
