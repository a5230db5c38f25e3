"""Rules: the bare ``(init, update)`` pairs behind transformations, and the guard around them.

A rule sees only trees of floats, float32 or wider, with ``None`` for each leaf that it must leave
alone. A rule that returns ``None`` for a leaf freezes it: no later link can move it. Users' trees
are brought into this form and back once, however deep the composition is.
"""

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Path, Tree, each


class Role(enum.Flag):
    """What a rule does that constrains its place in a chain."""

    NONE = 0
    LEARNING_RATE = enum.auto()
    WEIGHT_DECAY = enum.auto()
    SEARCH = enum.auto()  # it ends in a search, so its Landing is where the step leads
    AVERAGE = enum.auto()  # its result is not the parameters; see evaluation_params
    OBJECTIVE = enum.auto()  # it differentiates the functions among the extra arguments
    ROUNDING = enum.auto()  # it rounds at random, so its numbers depend on their positions
    FREEZING = enum.auto()  # it returns None for some leaves
    GUARDED = enum.auto()  # it looks for NaN in what it is given, and may skip that step
    TURNING = enum.auto()  # it may reverse a sign, so that a second learning rate is right
    SQUARING = enum.auto()  # it remembers squares of its input
    IRREGULAR = enum.auto()  # it is no fixed linear filter, even for small gradients
    RECALLING = enum.auto()  # it reads an output of an enclosing let


class Traits(NamedTuple):
    """What ``piece`` may promise about a transformation. ``None`` leaves it to the links inside.

    >>> @jn.piece(jn.Traits(elementwise=True, compressible=True))
    ... def mean_size(decay):
    ...     return jn.recurrence(lambda m, g: 2 * (decay * m + (1 - decay) * abs(g),))
    >>> print(jn.compressed(mean_size(0.9)).init(jnp.ones(3)).singles["(root)"].dtype)
    bfloat16
    """

    elementwise: bool | None = None
    """Its numbers do not depend on how they are cut into leaves, so ``packed`` may join those."""
    compressible: bool | None = None
    """Its memories may be rounded by ``compressed``: none is subtracted from a nearly equal one."""
    keeps_sign: bool | None = None
    """It never reverses a step, so a learning rate on each side of it is a mistake."""

    def given_to(self, rule: "Rule") -> "Rule":
        if self.elementwise is not None:
            rule = rule._replace(obstacle=lambda leaves: None if self.elementwise else "")
        if self.compressible is not None:
            rule = rule._replace(compressible=lambda state: [state] if self.compressible else [])
        if self.keeps_sign is not None:
            rule = rule._replace(
                role=rule.role & ~Role.TURNING if self.keeps_sign else rule.role | Role.TURNING
            )
        return rule


ELEMENTWISE = Traits(elementwise=True, keeps_sign=True)
MOMENT = Traits(elementwise=True, compressible=True, keeps_sign=True)
LAYERWISE = Traits(elementwise=False, keeps_sign=True)

NAMED = "named_outputs"
"""The extra argument in which ``let`` hands its outputs to ``recall``."""


Leaves = Sequence[jax.ShapeDtypeStruct]


class Rule(NamedTuple):
    """An ``(init, update)`` pair, and what is known about it. The defaults promise nothing."""

    init: Callable[[Tree], Any]
    update: Callable[..., tuple[Tree, Any]]  # (updates, state, params, **extra)
    role: Role = Role.NONE
    rate: Callable[[Any], Any] = lambda step: None
    """The learning rate at a step count: ``None`` if it applies none, NaN if no single one."""
    obstacle: Callable[[Leaves], str | None] = lambda leaves: ""
    """The name of a link that would notice if such leaves were joined into one vector.

    It is empty until the piece fills its own in, and ``None`` if there is no such link.
    """
    compressible: Callable[[Any], list[Any]] = lambda state: []
    """The parts of its state that may be rounded."""


def role_of(rules: Iterable[Rule]) -> Role:
    role = Role.NONE
    for rule in rules:
        role |= rule.role
    return role & ~Role.SEARCH


def compressible_in(rules: Mapping[Any, Rule]) -> Callable[[Any], list[Any]]:
    """For a state that holds each rule's under its name."""
    return lambda state: [
        x for name, rule in rules.items() for x in rule.compressible(state[str(name)])
    ]


def rate_of(rule: Rule, step: Any) -> Any:
    rate = rule.rate(step)
    return jnp.nan if rate is None else rate


def made_of(
    rules: Collection[Rule], init: Callable[[Tree], Any], update: Callable[..., tuple[Tree, Any]]
) -> Rule:
    """A rule that runs ``rules`` at every step, and adds nothing that tells leaves apart."""

    def rate(step: Any) -> Any:
        found = None
        for rule in rules:
            if Role.LEARNING_RATE in rule.role:
                own = rate_of(rule, step)
                found = own if found is None else jnp.where(found == own, own, jnp.nan)
        return found

    def obstacle(leaves: Leaves) -> str | None:
        names = (rule.obstacle(leaves) for rule in rules)
        return next((name for name in names if name is not None), None)

    return Rule(init, update, role_of(rules), rate, obstacle)


class Probe(NamedTuple):
    """The extra argument ``probe``, with which ``response`` asks for a step that is linear."""

    unit: Any = 1.0  # of learning rates
    divides: bool = True  # whether a ratio divides at all
    holds: bool = False  # inside a denominator, where memories are read but not changed


def when_probed(rule: Rule, update: Callable[[Tree, Any, Probe], tuple[Tree, Any] | None]) -> Rule:
    """``rule``, with another ``update`` for a probe. If that gives ``None``, the usual one runs."""

    def either(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        answer = (
            update(updates, state, extra["probe"])
            if isinstance(extra.get("probe"), Probe)
            else None
        )
        return answer or rule.update(updates, state, params, **extra)

    return rule._replace(update=either)


class Landing(NamedTuple):
    """The state of a search: the point that it chose, and the gradient and the value there.

    An infinite value marks them as out of date, as ``optax.value_and_grad_from_state`` expects.
    """

    params: Tree
    grad: Tree
    value: jax.Array
    evaluations: jax.Array
    memory: Any


class Offset(NamedTuple):
    """A state that says which point to evaluate: the parameters plus ``offset``."""

    offset: Tree
    inner: Any = ()


def nodes_in(state: Any, kinds: Any) -> list[Any]:
    found = jax.tree.leaves(state, lambda node: isinstance(node, kinds))
    return [node for node in found if isinstance(node, kinds)]


def _is_landing(node: Any) -> bool:
    return isinstance(node, Landing)


def landing_in(state: Any) -> Any:
    return next(iter(nodes_in(state, Landing)), None)


def outdated(state: Any) -> Any:
    """The state of a search whose step a later link has changed."""

    def forget(node: Any) -> Any:
        return (
            node._replace(value=jnp.full_like(node.value, jnp.inf)) if _is_landing(node) else node
        )

    return jax.tree.map(forget, state, is_leaf=_is_landing)


def counted(build: Callable[[jax.Array], Rule]) -> Rule:
    """The rule that ``build`` gives for the number of steps taken so far."""
    first = build(jnp.zeros((), jnp.int32))

    def init(params: Tree) -> dict[str, Any]:
        return {"count": jnp.zeros((), jnp.int32), "inner": first.init(params)}

    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        updates, inner = build(state["count"]).update(updates, state["inner"], params, **extra)
        return updates, {"count": optax.safe_increment(state["count"]), "inner": inner}

    return first._replace(
        init=init,
        update=update,
        rate=lambda step: build(step).rate(step),
        compressible=lambda state: first.compressible(state["inner"]),
    )


def when(due: jax.Array, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    """``jax.lax.cond``, which would compile at every eager call."""
    if trees.is_traced(due):
        return jax.lax.cond(due, yes, no)
    return yes() if due else no()


def squarable(updates: Tree, rules: Iterable[Rule], shows_infinity: bool = True) -> Tree:
    """The input for some branches. If one of them squares it, none sees a number that overflows.

    A second moment would stay infinite, and its parameter would never move again. An infinite
    gradient becomes NaN; if it does so for one branch alone, XLA needs no copy of the gradient.
    """

    def limited(x: Any) -> Any:
        if not trees.is_array(x):
            return x
        if trees.is_complex(x):
            return jax.lax.complex(limited(x.real), limited(x.imag))
        limit = x.dtype.type(float(jnp.finfo(x.dtype).max) ** 0.5 / 16)
        within = jax.lax.clamp(-limit, x, limit)
        return within + 0 * x if shows_infinity else within

    return each(limited, updates) if Role.SQUARING in role_of(rules) else updates


def require_params(updates: Tree, params: Tree, what: str = "this link") -> None:
    """A branch of a partition that has no leaves needs none."""
    if params is None and updates is not None:
        raise ValueError(f"{what} needs the parameters: call update(grads, state, params)")


def without_names(extra: dict[str, Any]) -> dict[str, Any]:
    """For a link that sees other shapes, in which the outputs of a ``let`` would not fit."""
    return {name: x for name, x in extra.items() if name != NAMED}


def thawed(updates: Tree, model: Tree) -> Tree:
    """``updates`` in the precision of ``model``, with zeros for the frozen leaves."""
    # x + (−0) is x bit for bit, whereas (−0) + 0 is +0.
    zeros = each(lambda x: -jnp.zeros_like(x), trees.without(model, updates))
    return each(trees.in_precision_of, trees.merge(updates, zeros), model)


def movable_gradients(grads: Tree, params: Tree | None) -> Tree:
    """The gradients that a rule should see, checked against the movable parameters."""
    if params is None:
        return trees.movable(grads)

    def check(path: Path, grad: Any, param: Any) -> Any:
        if param is None or not (trees.is_float(grad) or trees.is_integer(grad)):
            return None
        trees.check_shape(path, "gradient or update", grad, param)
        if trees.is_complex(grad) and not trees.is_complex(param):
            raise TypeError(f"leaf '{trees.name_of(path)}' is real, but its gradient is complex")
        return grad

    return jax.tree.map_with_path(check, grads, params, is_leaf=trees.is_none)


def on_any_part(params: Tree, extra: dict[str, Any]) -> dict[str, Any]:
    """``extra``, with losses that take a rule's leaves and find the other leaves in ``params``."""

    def completed(loss: Callable[[Tree], Any]) -> Callable[[Tree], Any]:
        def whole(part: Tree) -> Tree:
            narrow = each(lambda x, p: trees.cast(x, trees.float_dtype(p)), part, params)
            return trees.merge(narrow, params)

        return functools.wraps(loss)(lambda part, **named: loss(whole(part), **named))

    losses = ("value_fn", "full_value_fn", "obj_fn")
    return extra | {name: completed(extra[name]) for name in losses if extra.get(name) is not None}


def run_wide(
    rule: Rule, grads: Tree, state: Any, params: Tree | None, **extra: Any
) -> tuple[Tree, Any]:
    """Run a rule in at least float32. A finished step comes back in its parameter's dtype."""
    wide = each(trees.widen, params)
    grads = each(trees.widen, grads)
    if params is not None:
        grads = each(lambda g, p: trees.cast(g, p.dtype), grads, wide)
    updates, state = rule.update(grads, state, wide, **extra)
    updates = thawed(updates, grads)
    if params is not None and Role.LEARNING_RATE in rule.role:
        updates = each(lambda u, p: trees.cast(u, trees.float_dtype(p)), updates, params)
    return updates, state


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Add updates to parameters, keeping each parameter's dtype.

    Leaves that are not floats, and leaves whose update is ``None``, come back as they are.

    Args:
        updates: The steps that an optimizer returned.

    Returns:
        The new parameters.

    >>> jn.apply_updates({"w": jnp.ones(2), "step": 7}, {"w": jnp.array([1.0, 2.0]), "step": None})
    {'step': 7, 'w': Array([2., 3.], dtype=float32)}
    """
    moving = trees.movable(params)
    moved = each(
        lambda update, param: trees.cast(jnp.add(param, update), trees.float_dtype(param)),
        movable_gradients(updates, moving),
        moving,
    )
    return trees.merge(moved, params)
