"""The algebra: series, fork, and four ways to make a link."""

import inspect
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Path, Tree, each, is_complex
from jaxopt_notes.transforms.elementwise import unless_elementwise
from jaxopt_notes.transforms.rules import (
    Probe,
    Role,
    Rule,
    compressible_in,
    counted,
    made_of,
    outdated,
    squarable,
)
from jaxopt_notes.transforms.states import States, mapping_of
from jaxopt_notes.transforms.value import Link, Transformation, piece, rule_of


def _named_rules(links: Sequence[Link], named: Mapping[str, Link]) -> dict[str, Rule]:
    """The rules of all links in order. An unnamed link takes its constructor's name."""
    found: dict[str, Link] = {}
    for link in links:
        stem = name = link.name if isinstance(link, Transformation) else "link"
        copies = 1
        while name in found or name in named:
            copies += 1
            name = f"{stem}_{copies}"
        found[name] = link
    return {name: rule_of(link) for name, link in {**found, **named}.items()}


def together(rules: Mapping[str, Rule], update: Callable[..., tuple[Tree, Any]]) -> Rule:
    """A rule whose state maps the names of ``rules`` to their states."""

    def init(params: Tree) -> Mapping[str, Any]:
        return mapping_of({name: rule.init(params) for name, rule in rules.items()})

    def checked_update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        if not isinstance(state, Mapping) or state.keys() != rules.keys():
            raise ValueError(f"this is not the state of these links: expected keys {list(rules)}")
        updates, new = update(updates, state, params, **extra)
        return updates, States(new) if isinstance(state, States) else new

    whole = made_of(rules.values(), init, checked_update)
    return whole._replace(compressible=compressible_in(rules))


def _check_order(rules: Mapping[str, Rule]) -> None:
    """Both mistakes are certain only if no link nearby may have reversed the sign on purpose."""
    stepping, averages = None, [name for name, rule in rules.items() if Role.AVERAGE in rule.role]
    if len(averages) > 1:
        raise ValueError(
            f"'{averages[0]}' and '{averages[1]}' both say which point to evaluate; keep one"
        )
    for name, rule in rules.items():
        if Role.TURNING in rule.role:
            stepping = None
            continue
        if stepping and Role.LEARNING_RATE in rule.role:
            raise ValueError(
                f"'{stepping}' and '{name}' both apply a learning rate, so the sign would flip "
                "twice and the step would go uphill; use scale() for a further factor, or put "
                "scale(-1.0) before an outer optimizer"
            )
        if stepping and Role.WEIGHT_DECAY in rule.role:
            raise ValueError(
                f"the weight decay in '{name}' comes after the learning rate in '{stepping}', "
                "so it would make the weights grow; put it before the learning rate"
            )
        if Role.LEARNING_RATE in rule.role:
            stepping = name


@piece
def chain(*links: Link, **named: Link) -> Rule:
    """Apply transformations one after another. Their names are the keys of the state.

    Two learning rates, or weight decay after the learning rate, are an error, unless a link such as
    ``scale(-1.0)`` may have turned the step back into a gradient.

    Args:
        links: In order. Each is named after its constructor.
        named: Further ones, under names of your own.

    >>> optimizer = jn.chain(smooth=jn.momentum(0.5), step=jn.learning_rate(0.1))
    >>> updates, state = optimizer.update(4.0, optimizer.init(0.0))
    >>> print(updates, state["smooth"])
    -0.2 2.0
    """
    rules = _named_rules(links, named)
    _check_order(rules)
    last = next(reversed(rules), None)

    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        new = {}
        for name, rule in rules.items():
            updates, new[name] = rule.update(updates, state[name], params, **extra)
            if Role.SEARCH in rule.role and name != last:
                new[name] = outdated(new[name])
        return updates, new

    whole = together(rules, update)
    return whole._replace(role=whole.role | rules[last].role) if last else whole


def _takes_by_name(join: Callable[..., Any], names: Collection[str]) -> bool:
    parameters = inspect.signature(join).parameters.values()
    return set(names) <= {p.name for p in parameters if p.kind is not p.POSITIONAL_ONLY}


def _held(divisor: Rule) -> Callable[..., tuple[Tree, Any]]:
    """Under a probe, a divisor is a constant."""

    def update(
        updates: Tree, state: Any, params: Tree, probe: Probe, **extra: Any
    ) -> tuple[Tree, Any]:
        *given, extra = jax.lax.stop_gradient((updates, state, params, extra))
        output, _ = divisor.update(*given, probe=probe._replace(holds=True), **extra)
        return output if probe.divides else each(jnp.ones_like, output), given[1]

    return update


@piece
def parallel(join: Callable[..., Any], /, *branches: Link, **named: Link) -> Rule:
    """Give one input to every branch, and join their outputs leaf by leaf.

    ``join`` gets the outputs by name if its arguments have the branches' names, otherwise in order.

    Args:
        branches: The links. Each is named after its constructor.
        named: Further ones, under names of your own.

    >>> blend = jn.parallel(jnp.add, fast=jn.momentum(0.5), slow=jn.momentum(0.75))
    >>> print(blend.update(4.0, blend.init(0.0))[0])
    3.0
    """
    rules = _named_rules(branches, named)
    if not rules:
        raise ValueError("parallel needs at least one branch")
    takes_names = _takes_by_name(join, rules)

    def joined(*outputs: Any) -> Any:
        return join(**dict(zip(rules, outputs, strict=True))) if takes_names else join(*outputs)

    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        outputs, new = {}, {}
        for index, (name, rule) in enumerate(rules.items()):
            is_divisor = join is operator.truediv and index == 1
            run = (
                _held(rule) if is_divisor and isinstance(extra.get("probe"), Probe) else rule.update
            )
            given = squarable(updates, rules.values(), Role.SQUARING in rule.role)
            outputs[name], new[name] = run(given, state[name], params, **extra)
        return each(joined, *outputs.values()), new

    whole = together(rules, update)
    if join is operator.truediv:
        return whole
    of_join = unless_elementwise(joined, arity=len(rules))
    return whole._replace(
        role=whole.role | Role.TURNING,
        obstacle=lambda leaves: whole.obstacle(leaves) or of_join(leaves),
    )


@piece
def ratio(numerator: Link, denominator: Link) -> Link:
    """Divide what one transformation makes of the input by what another makes of it.

    Args:
        numerator, denominator: A transformation, which gets the input.

    >>> sign = jn.ratio(jn.identity(), jn.pointwise(jnp.abs))
    >>> print(sign.update(-3.0, sign.init(0.0))[0])
    -1.0
    """
    return parallel(operator.truediv, numerator=numerator, denominator=denominator)


@piece
def pointwise(fn: Callable[[Any], Any]) -> Rule:
    """Apply ``fn`` to every leaf. There is no state.

    >>> print(jn.pointwise(jnp.sign).update(-3.0, ())[0])
    -1.0
    """

    def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        return each(fn, updates), state

    return Rule(lambda params: (), update, Role.TURNING, obstacle=unless_elementwise(fn))


@jax.jit
def laid_out_like(param: jax.Array, memory: jax.Array) -> jax.Array:
    """A copy of ``memory`` that depends on ``param``, and so inherits its sharding under jit."""
    if memory.shape != param.shape:
        return jnp.copy(memory)
    return jnp.where(False, param.real.astype(memory.dtype), memory)


def _as_memory(x: Any, param: jax.Array) -> jax.Array:
    """A plain 0 stands for a float."""
    return jnp.asarray(x, param.real.dtype if type(x) in (int, float) else jnp.result_type(x))


@piece
def recurrence(step: Callable[[Any, Any], tuple[Any, Any]], initial: Any = 0.0) -> Rule:
    """Run ``memory, y = step(memory, x)`` on every leaf.

    ``initial`` is a number that fills the memory, a pytree of such numbers, or a function from a
    parameter to its memory. The memory keeps the shapes and dtypes that it starts with.

    >>> running_sum = jn.recurrence(lambda total, g: (total + g, total + g), initial=10.0)
    >>> print(running_sum.update(1.0, running_sum.init(0.0))[0])
    11.0
    """

    def wide_step(memory: Any, x: jax.Array) -> tuple[Any, Any]:
        return step(jax.tree.map(lambda m: trees.widen(m) if trees.is_float(m) else m, memory), x)

    def start(param: jax.Array) -> Any:
        if callable(initial):
            memory = jax.tree.map(lambda x: _as_memory(x, param), initial(param))
        else:
            memory = jax.tree.map(lambda x: jnp.full_like(param, x), initial)
        return jax.tree.map(lambda x: laid_out_like(param, x), memory)

    def advance(step: Callable[..., Any], path: Path, x: Any, memory: Any) -> tuple[Any, Any]:
        if x is None or memory is None:
            return memory, None

        def store(old: jax.Array, new: Any) -> jax.Array:
            loses = [kind(new) and not kind(old) for kind in (is_complex, trees.is_float)]
            if jnp.shape(new) != old.shape or any(loses):
                raise ValueError(
                    f"the gradient for leaf '{trees.name_of(path)}' is {jax.typeof(x)}, which "
                    f"would turn its state from {jax.typeof(old)} into {jax.typeof(new)}"
                )
            return trees.cast(new, old.dtype)

        try:
            new, y = step(memory, x)
        except (TypeError, ValueError) as error:
            error.add_note(f"while updating leaf '{trees.name_of(path)}'")
            raise
        new = jax.tree.map(store, memory, new)
        trees.check_shape(path, "gradient", x, y)
        return new, y

    def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        structure: Any
        inputs, structure = jax.tree.flatten_with_path(updates, is_leaf=trees.is_none)
        memories = structure.flatten_up_to(state)
        # Traced for each shape, not for each leaf. An eager call would compile it every time.
        by_shape = jax.jit(wide_step, inline=True) if trees.is_traced(updates) else wide_step
        pairs = [advance(by_shape, *leaf, m) for leaf, m in zip(inputs, memories, strict=True)]
        return structure.unflatten(y for _, y in pairs), structure.unflatten(m for m, _ in pairs)

    def any_step(param: jax.Array, x: jax.Array) -> Any:
        return wide_step(start(param), x)

    obstacle = unless_elementwise(any_step, arity=2)
    return Rule(lambda params: each(start, params), update, Role.TURNING, obstacle=obstacle)


def zeros_for(params: Tree) -> Tree:
    """A memory like the parameters, and laid out as they are."""
    return each(lambda param: laid_out_like(param, jnp.zeros_like(param)), params)


@piece
def modulated(step: Callable[[Any], tuple[Any, Callable[[Any], Any]]], initial: Any = 0.0) -> Rule:
    """Run ``memory, fn = step(memory)`` once for the whole tree, then apply ``fn`` to every leaf.

    The memory is a float, or a pytree of floats, that all leaves share.

    >>> fading = jn.modulated(lambda gain: (gain / 2, lambda g: gain * g), initial=8.0)
    >>> print(*fading.update(1.0, fading.init(0.0)))
    8.0 4.0
    """

    def init(params: Tree) -> Any:
        return jax.tree.map(lambda x: jnp.array(x, float), initial)

    def update(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        memory, fn = step(state)
        return each(fn, updates), jax.tree.map(trees.in_precision_of, memory, state)

    return Rule(
        init, update, Role.TURNING, obstacle=unless_elementwise(lambda x: step(init(x))[1](x))
    )


@piece
def timed(build: Callable[[jax.Array], Link]) -> Rule:
    """At each step, use the transformation ``build(t)``, where t counts the steps before it.

    The count starts at 0, as in optax's schedules, and stops at 2³¹ − 1 instead of wrapping.

    >>> harmonic = jn.timed(lambda t: jn.scale(1 / (t + 1)))
    >>> _, state = harmonic.update(1.0, harmonic.init(0.0))
    >>> print(harmonic.update(1.0, state)[0])
    0.5
    """
    return counted(lambda t: rule_of(build(t)))
