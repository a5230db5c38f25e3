"""Sources other than the input, and ways for branches and leaves to share what they compute."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.select import chosen
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.transforms.algebra import together
from jaxopt_notes.transforms.rules import (
    NAMED,
    Role,
    Rule,
    Traits,
    made_of,
    require_params,
    squarable,
)
from jaxopt_notes.transforms.settings import Mask
from jaxopt_notes.transforms.value import Link, piece, rule_of


@piece(Traits(elementwise=True))
def parameters() -> Rule:
    """Output the parameters, whatever the input.

    >>> relative = jn.parallel(jnp.multiply, jn.identity(), jn.parameters())
    >>> print(relative.update(2.0, relative.init(3.0), 3.0)[0])
    6.0
    """

    def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        require_params(updates, params)
        return each(lambda _, param: param, updates, params), state

    return Rule(lambda params: (), update)


@piece
def let(body: Link, /, **named: Link) -> Rule:
    """Run each named link once on the input, and then ``body``, which can ``recall`` their outputs.

    So one state serves several branches. A named link can recall the earlier ones.

    Args:
        named: The links whose outputs can be recalled.

    >>> square = jn.parallel(jnp.multiply, jn.recall("m"), jn.recall("m"))
    >>> shared = jn.let(square, m=jn.momentum(0.5))
    >>> print(shared.update(6.0, shared.init(0.0))[0])
    9.0
    """
    if "body" in named:
        raise ValueError("'body' is the name of the first argument's state; choose another")
    rules = {name: rule_of(link) for name, link in {**named, "body": body}.items()}

    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        outputs, new, updates = dict(extra.get(NAMED, {})), {}, squarable(updates, rules.values())
        for name, rule in rules.items():
            given = extra | {NAMED: dict(outputs)}
            outputs[name], new[name] = rule.update(updates, state[name], params, **given)
        return outputs["body"], new

    return together(rules, update)


@piece(Traits(elementwise=True))
def recall(name: str) -> Rule:
    """Output what the link of that name gave in the enclosing ``let``, whatever the input.

    Args:
        name: A keyword of that ``let``.

    >>> late = jn.let(jn.chain(jn.scale(0.0), jn.recall("g")), g=jn.identity())
    >>> print(late.update(3.0, late.init(0.0))[0])
    3.0
    """

    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        if name not in extra.get(NAMED, {}):
            raise ValueError(
                f"no let around recall('{name}') has computed that name; in_space, packed and "
                "the matrix methods hide the names outside them"
            )
        return each(lambda _, value: value, updates, extra[NAMED][name]), state

    return Rule(lambda params: (), update, Role.RECALLING)


@piece
def feedback(
    terms: Mapping[str, Link] | Callable[[Any], Mapping[str, Link]],
    step: Callable[..., tuple[Any, Link]],
    initial: Any = 0.0,
) -> Rule:
    """Add up the outputs of ``terms`` over the whole tree, and let the sums choose a link.

    ``memory, link = step(memory, **sums)``, and the link then runs on the input. The memory is a
    float or a pytree of floats that all leaves share. ``terms`` may be a function of it.

    >>> def unit_length(memory, squares):
    ...     return memory, jn.scale(squares**-0.5)
    >>> normalize, g = jn.feedback({"squares": jn.pointwise(jnp.square)}, unit_length), [3.0, 4.0]
    >>> print(jnp.array(normalize.update(g, normalize.init(g))[0]))
    [0.6 0.8]
    """

    def summed(memory: Any) -> dict[str, Rule]:
        return {k: rule_of(x) for k, x in (terms(memory) if callable(terms) else terms).items()}

    start = jax.tree.map(lambda x: jnp.array(x, float), initial)
    first = summed(start)
    chosen_first = rule_of(step(start, **dict.fromkeys(first, jnp.ones(())))[1])

    def init(params: Tree) -> dict[str, Any]:
        states = {name: rule.init(params) for name, rule in first.items()}
        memory = jax.tree.map(jnp.copy, start)
        return {"memory": memory, "terms": states, "inner": chosen_first.init(params)}

    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        sums, states = {}, {}
        for name, rule in summed(state["memory"]).items():
            output, states[name] = rule.update(updates, state["terms"][name], params, **extra)
            sums[name] = trees.total(trees.joined(output)).real
        memory, link = step(state["memory"], **sums)
        updates, inner = rule_of(link).update(updates, state["inner"], params, **extra)
        memory = jax.tree.map(trees.in_precision_of, memory, state["memory"])
        return updates, {"memory": memory, "terms": states, "inner": inner}

    whole = made_of([*first.values(), chosen_first], init, update)
    return whole._replace(
        role=whole.role | Role.IRREGULAR,
        rate=lambda step: None,
        obstacle=lambda leaves: "",
        compressible=lambda state: chosen_first.compressible(state["inner"]),
    )


@piece
def masked(link: Link, mask: Mask) -> Rule:
    """Run ``link`` on the leaves that ``mask`` selects, and pass the others on.

    >>> some = jn.masked(jn.scale(2.0), "w")
    >>> print(*some.update({"b": 1.0, "w": 1.0}, some.init({"b": 0.0, "w": 0.0}))[0].values())
    1.0 2.0
    """
    inner = rule_of(link)

    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        part = chosen(mask, updates if params is None else params)
        given = each(lambda x, _: x, updates, part)
        output, state = inner.update(given, state, None if params is None else part, **extra)
        return trees.merge(output, trees.without(updates, part)), state

    whole = made_of([inner], lambda params: inner.init(chosen(mask, params)), update)
    return whole._replace(obstacle=lambda leaves: "", compressible=inner.compressible)
