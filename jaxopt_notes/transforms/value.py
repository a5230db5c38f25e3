"""Transformations as values: they print, compare, pickle and pass through ``jit`` and ``vmap``."""

import functools
import inspect
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeAlias, overload

import cloudpickle
import jax
import numpy as np
import optax

from jaxopt_notes._core import boxes, trees
from jaxopt_notes._core.compilation import Skeleton, compiled, lenient, separate
from jaxopt_notes._core.tracing import Traced, trace
from jaxopt_notes._core.trees import Tree
from jaxopt_notes.transforms import foreign, printing, rules
from jaxopt_notes.transforms.migration import Unpickler
from jaxopt_notes.transforms.rules import Role, Rule, Traits
from jaxopt_notes.transforms.settings import Schedulable, Signature

P = ParamSpec("P")
Link: TypeAlias = optax.GradientTransformation
"""One of our transformations, or one of optax's."""


class _Definition(NamedTuple):
    """A piece's undecorated constructor."""

    body: Callable[..., Any]
    signature: Signature
    traits: Traits = Traits()


class _Call(NamedTuple):
    """A constructor and its settings, of which the numbers are kept apart as pytree leaves."""

    constructor: Any
    skeleton: Skeleton
    role: Role
    numbers: Sequence[Any]

    def arguments(self) -> inspect.BoundArguments:
        args, named = self.skeleton.fill(self.numbers)
        return self.constructor.definition.signature.plain.bind(*args, **dict(named))

    def rule(self) -> Rule:
        body, signature, traits = self.constructor.definition
        bound = self.arguments()
        schedules = {
            name: (convert, bound.arguments[name])
            for name, convert in signature.converters.items()
            if isinstance(convert, Schedulable) and callable(bound.arguments[name])
        }

        def build(step: Any) -> Rule:
            for name, (convert, schedule) in schedules.items():
                bound.arguments[name] = convert.at(name, schedule, step)
            return traits.given_to(rule_of(body(*bound.args, **bound.kwargs)))

        return rules.counted(build) if schedules else build(None)

    @lenient
    def init(self, params: Tree) -> Any:
        """The state before the first step."""
        return boxes.crated(self.rule().init(trees.each(trees.widen, trees.movable(params))))

    def update(
        self, updates: Tree, state: Any, params: Tree | None = None, **extra: Any
    ) -> tuple[Tree, Any]:
        """Transform ``updates``, which start as gradients, and advance the state."""
        if Role.OBJECTIVE in self.role and params is not None:
            extra = rules.on_any_part(params, extra)
        params = trees.movable(params)
        grads = rules.movable_gradients(updates, params)
        # An eager call is compiled whole, unless it would run code that may have changed since: a
        # user's function among the settings, or among the extra arguments of any but a search.
        transformation, run = Transformation(self), _run
        if not trees.is_traced(grads) and (Role.SEARCH in self.role or not extra):
            transformation, is_whole = with_traced_schedules(transformation)
            if is_whole:
                run, wide = _run_compiled, trees.each(trees.widen, params)
                extra = {k: trace(x, (wide,)) if callable(x) else x for k, x in extra.items()}
        moved, state = run(transformation, grads, state, params, **extra)
        return trees.merge(moved, updates), state


@lenient
def _run(
    transformation: "Transformation", grads: Tree, state: Any, params: Tree, /, **extra: Any
) -> tuple[Tree, Any]:
    rule = rule_of(transformation)
    if not boxes.has_crates(state):
        return rules.run_wide(rule, grads, state, params, **extra)
    updates, new = rules.run_wide(rule, grads, boxes.uncrated(state, grads), params, **extra)
    return updates, boxes.boxed_like(new, state)


_run_compiled = compiled(_run)


@jax.tree_util.register_pytree_node_class
class Transformation(optax.GradientTransformationExtraArgs):
    """An optax ``(init, update)`` pair that remembers how it was made.

    It is a pytree whose leaves are its numeric settings, so it can be an argument of a jitted
    function, and other numbers cause no retrace.

    >>> jn.sgd(0.1, momentum=0.9)
    chain(heavy_ball=heavy_ball(0.9), learning_rate=learning_rate(0.1))
    """

    _call: _Call

    def __new__(cls, call: _Call) -> "Transformation":
        self = super().__new__(cls, call.init, call.update)
        self._call = call
        return self

    @property
    def name(self) -> str:
        """The name of the constructor."""
        return self._call.constructor.__name__

    @property
    def settings(self) -> inspect.BoundArguments:
        """The arguments of the constructor."""
        return self._call.arguments()

    def tree_flatten(self) -> tuple[Sequence[Any], tuple[Any, ...]]:
        return self._call.numbers, self._call[:-1]

    @classmethod
    def tree_unflatten(cls, made: tuple[Any, ...], numbers: Sequence[Any]) -> "Transformation":
        return cls(_Call._make((*made, numbers)))

    def _identity(self) -> tuple[Any, ...]:
        numbers, made = self.tree_flatten()
        return made, tuple(x if isinstance(x, float) else id(x) for x in numbers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transformation) and self._identity() == other._identity()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return printing.render(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # Lambdas and optax's schedules are local functions, which pickle alone refuses.
        bound = self.settings
        make = functools.partial(self._call.constructor, *bound.args, **bound.kwargs)
        return _unpickle, (cloudpickle.dumps(make),)


def _unpickle(payload: bytes) -> Transformation:
    return Unpickler(io.BytesIO(payload)).load()()


def _is_code(node: Any) -> bool:
    return callable(node) or isinstance(node, Transformation)


def _is_ours(x: Any) -> bool:
    """Whether a setting is plain data, or code that reads nothing which a user can change."""
    if isinstance(x, functools.partial):
        return all(map(_is_ours, jax.tree.leaves((x.func, x.args, x.keywords), callable)))
    if not callable(x):
        return not hasattr(x, "init") and not hasattr(x, "prox")
    home = str(getattr(x, "__module__", "")).partition(".")[0]
    is_local = "<locals>" in getattr(x, "__qualname__", "")
    parts = (part for part in jax.tree.leaves(x) if part is not x)
    return home in ("jax", "jaxopt_notes") and not is_local and all(map(_is_ours, parts))


_without_functions: set[Any] = set()  # forms of transformations; they hold nothing of a user's


def with_traced_schedules(link: Transformation) -> tuple[Transformation, bool]:
    """``link`` with its schedules as they are now, and whether it has no other code of a user's."""
    call = link._call
    if call[:-1] in _without_functions:
        return link, True
    body, signature, _ = call.constructor.definition
    bound, known = call.arguments(), [_is_ours(body)]

    def traced(node: Any) -> Any:
        node, is_whole = (
            with_traced_schedules(node)
            if isinstance(node, Transformation)
            else (node, _is_ours(node))
        )
        known.append(is_whole)
        return node

    for name, x in bound.arguments.items():
        if isinstance(signature.converters.get(name), Schedulable) and not _is_ours(x):
            bound.arguments[name] = jax.tree_util.Partial(_at_step, trace(x, (np.int32(0),)))
    settings = bound.args, tuple(bound.kwargs.items())
    numbers, skeleton = separate(jax.tree.map(traced, settings, is_leaf=_is_code))
    if all(known) and skeleton == call.skeleton:
        _without_functions.add(call[:-1])
    return Transformation(call._replace(skeleton=skeleton, numbers=numbers)), all(known)


def _at_step(schedule: Traced, step: Any) -> Any:
    return schedule(trees.cast(step, np.int32))


def rule_of(link: Link | Rule) -> Rule:
    if not isinstance(link, Transformation):
        return link if isinstance(link, Rule) else foreign.adopted(link)
    call = link._call  # built only when it runs, so that composing is cheap

    def obstacle(leaves: rules.Leaves) -> str | None:
        name = call.rule().obstacle(leaves)
        return link.name if name == "" else name

    return Rule(
        lambda params: call.rule().init(params),
        lambda *args, **extra: call.rule().update(*args, **extra),
        call.role,
        lambda step: call.rule().rate(step),
        obstacle,
        lambda state: call.rule().compressible(state),
    )


@overload
def piece(body: Callable[P, Link | Rule]) -> Callable[P, Transformation]: ...
@overload
def piece(body: Traits) -> Callable[[Callable[P, Link | Rule]], Callable[P, Transformation]]: ...
def piece(body: Any) -> Any:
    """Decorate a function that returns a transformation, so that its results are values.

    They print as the call that made them, and its float and array arguments become pytree leaves.
    The body runs again whenever it is traced, so it must not branch in Python on those.
    ``@piece(Traits(...))`` also declares what the transformation can be trusted with.

    Args:
        body: The function; or the ``Traits``, to make the decorator.

    Returns:
        A function with the body's arguments that returns a ``Transformation``.

    >>> @jn.piece
    ... def soft_sign(width):
    ...     return jn.pointwise(lambda g: jnp.tanh(g / width))
    >>> soft_sign(0.5), jax.tree.leaves(soft_sign(0.5))
    (soft_sign(0.5), [0.5])
    """
    if isinstance(body, Traits):
        return functools.partial(_constructor, traits=body)
    return _constructor(body, Traits())


def _constructor(body: Callable[P, Link | Rule], traits: Traits) -> Callable[P, Transformation]:
    signature = Signature(body)

    @functools.wraps(body)
    def constructor(*args: P.args, **kwargs: P.kwargs) -> Transformation:
        bound = signature.bind(*args, **kwargs)
        numbers, skeleton = separate((bound.args, tuple(bound.kwargs.items())))
        call = _Call(constructor, skeleton, Role.NONE, numbers)
        return Transformation(call._replace(role=call.rule().role))

    constructor.definition = _Definition(body, signature, traits)  # type: ignore[attr-defined]
    return constructor
