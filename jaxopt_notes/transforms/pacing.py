"""Links that run only now and then, or that start afresh."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.transforms.algebra import laid_out_like
from jaxopt_notes.transforms.rules import Role, Rule, counted, made_of, when
from jaxopt_notes.transforms.settings import as_period
from jaxopt_notes.transforms.value import Link, piece, rule_of


def _as_timing(name: str, value: Any) -> Any:
    if callable(value):
        return value
    is_flag = isinstance(value, bool) or getattr(value, "dtype", None) == np.bool_
    return jnp.asarray(value) if is_flag else as_period(name, value)


Timing = Annotated[Any, _as_timing]


def _at_times(timing: Any, build: Callable[[jax.Array], Rule]) -> Rule:
    def is_due(t: jax.Array) -> jax.Array:
        if callable(timing):
            return trees.cast(timing(t), bool)
        return timing if jnp.result_type(timing) == np.bool_ else t % timing == 0

    whole = counted(lambda t: build(is_due(t)))
    return whole._replace(role=whole.role | Role.IRREGULAR)


@piece
def every(timing: Timing, link: Link, otherwise: Link | None = None) -> Rule:
    """Run ``link`` at some steps only. At the others it costs nothing, and its state stands still.

    Args:
        timing: An interval k, for the steps 0, k, 2k, …; a function from the step to a boolean; or
            a boolean, such as one that ``feedback`` has computed.
        otherwise: The link for the other steps. By default, the last output is given again.

    >>> hold = jn.every(2, jn.identity())
    >>> _, state = hold.update(3.0, hold.init(0.0))
    >>> print(hold.update(5.0, state)[0])
    3.0
    """
    inner, other = rule_of(link), None if otherwise is None else rule_of(otherwise)

    def init(params: Tree) -> dict[str, Any]:
        state = inner.init(params)
        return {
            "due": state,
            "otherwise": other.init(params) if other else blank_output(inner, params),
        }

    def build(due: jax.Array) -> Rule:
        def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
            def run(rule: Rule, key: str) -> tuple[Tree, Any]:
                output, new = rule.update(updates, state[key], params, **extra)
                return output, state | {key: new}

            if other is not None:
                return when(due, lambda: run(inner, "due"), lambda: run(other, "otherwise"))

            def renewed() -> Any:
                output, new = run(inner, "due")
                return new | {"otherwise": trees.merge(output, state["otherwise"])}

            state = when(due, renewed, lambda: state)
            return each(lambda _, held: held, updates, state["otherwise"]), state

        whole = made_of([inner, other] if other else [inner], init, update)
        return whole._replace(compressible=lambda state: inner.compressible(state["due"]))

    return _at_times(timing, build)


def blank_output(rule: Rule, params: Tree) -> Tree:
    """Zeros in the shapes of what ``rule`` gives."""

    def output(params: Tree) -> Tree:
        return rule.update(params, rule.init(params), params)[0]

    def blank(param: jax.Array, shapes: Tree) -> Tree:
        return jax.tree.map(lambda x: laid_out_like(param, jnp.zeros(x.shape, x.dtype)), shapes)

    is_opaque = Role.OBJECTIVE in rule.role or Role.RECALLING in rule.role
    return each(blank, params, params if is_opaque else jax.eval_shape(output, params))


@piece
def restarted(timing: Timing, link: Link) -> Rule:
    """Run ``link`` at every step, from a fresh state at those that ``timing`` names for ``every``.

    >>> total = jn.restarted(2, jn.sum_of_squares())
    >>> state = total.init(0.0)
    >>> for _ in range(3):
    ...     output, state = total.update(1.0, state)
    ...     print(output)
    1.0
    2.0
    1.0
    """
    inner = rule_of(link)

    def build(due: jax.Array) -> Rule:
        def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
            fresh = inner.init(updates if params is None else params)
            return inner.update(updates, optax.tree.where(due, fresh, state), params, **extra)

        return inner._replace(update=update, rate=lambda step: None)

    return _at_times(timing, build)
