"""Compilation of functions whose arguments mix numbers with functions and options."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax

from jaxopt_notes._core import jaxprs, xla_cpu
from jaxopt_notes._core.trees import Tree, is_array

P = ParamSpec("P")
R = TypeVar("R")

# A program's memory, and on a CPU its memory maps, grow with its equations: a solver has some 1,000
# and holds 300 of the 65,530 maps that Linux allows a process. Beyond this budget the programs
# that were used longest ago are dropped, but never the few that one call may alternate between.
_EQUATIONS_KEPT, _EQUATIONS_OF_ANY_PROGRAM, _FEWEST_KEPT = 40_000, 200, 8

_USUAL_MODES: list[tuple[Any, Any]] = [
    (jax.debug_nans, False),
    (jax.debug_infs, False),
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
]


class Skeleton(NamedTuple):
    """What is left of a pytree when its floats and arrays are taken out. It is hashable."""

    structure: Any
    statics: tuple[Any, ...]  # None where a number goes

    def fill(self, numbers: Sequence[Any]) -> Tree:
        supply = iter(numbers)
        return self.structure.unflatten(next(supply) if s is None else s for s in self.statics)


def separate(tree: Tree, also: type = float) -> tuple[list[Any], Skeleton]:
    """Split a pytree into its numbers and the rest. Python integers count as options."""
    leaves, structure = jax.tree.flatten(tree)
    kinds = float, complex, also
    statics = tuple(None if is_array(x) or isinstance(x, kinds) else x for x in leaves)
    numbers = [x for x, static in zip(leaves, statics, strict=True) if static is None]
    return numbers, Skeleton(structure, statics)


class _Programs:
    """The compiled programs of the whole process, the latest used last."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            try:
                self._kept.move_to_end(key)
            except KeyError:
                return None
            return next(reversed(self._kept.values()))[0]

    def add(self, key: Hashable, program: Any, equations: int) -> None:
        with self._lock:
            self._kept[key] = program, equations + _EQUATIONS_OF_ANY_PROGRAM
            total = sum(size for _, size in self._kept.values())
            while total > _EQUATIONS_KEPT and len(self._kept) > _FEWEST_KEPT:
                total -= self._kept.popitem(last=False)[1][1]


_programs = _Programs()


def lenient(fn: Callable[P, R]) -> Callable[P, R]:
    """``fn``, exempt from JAX's debugging modes, which are meant for the user's own code.

    Ours broadcasts, mixes integers with floats, and marks what is missing by NaN or infinity.
    """

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        changed = [(mode, usual) for mode, usual in _USUAL_MODES if mode.value != usual]
        if not changed:
            return fn(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for mode, usual in changed:
                stack.enter_context(mode(usual))
            return fn(*args, **kwargs)

    return run


def _program(
    fn: Callable[..., R], owner: Any, fixed: Tree, passed: tuple[Any, ...], options: Any = ()
) -> Any:
    """``fn(fixed, *passed)`` as a jitted function of the numbers in ``fixed`` and of ``passed``."""
    numbers, skeleton = separate(fixed)
    leaves, structure = jax.tree.flatten(passed)
    shapes = tuple(getattr(x, "shape", ()) for x in numbers + leaves)
    key = owner, skeleton, structure, shapes, options
    if (program := _programs.get(key)) is None:

        def jitted(fn: Callable[..., R]) -> Any:
            def run(numbers: list[Any], *passed: Any) -> R:
                return fn(skeleton.fill(numbers), *passed)

            run.__name__ = owner.__name__
            return jax.jit(run, donate_argnums=1 if passed else (), compiler_options=dict(options))

        program = jitted(fn)
        jaxpr = program.trace(numbers, *passed).jaxpr.jaxpr
        if xla_cpu.convolves_slowly(jaxpr):
            program = jitted(xla_cpu.with_fast_convolutions(fn))
        _programs.add(key, program, sum(1 for _ in jaxprs.equations(jaxpr)))
    return functools.partial(program, numbers)


def compiled(fn: Callable[P, R], options: Callable[[Tree], Any] = lambda _: ()) -> Callable[P, R]:
    """Like ``jax.jit``, with every leaf that is not a float or an array held static."""

    def run(arguments: tuple[Any, Any]) -> R:
        return fn(*arguments[0], **arguments[1])

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return _program(run, call, (args, kwargs), (), options((args, kwargs)))()

    return lenient(call)


def in_place(fn: Callable[..., R], *fixed: Any) -> Callable[..., R]:
    """``fn(*fixed, donated, *others)``, compiled for many calls that pass the same shapes.

    Only the first call reads ``fixed``. The other arguments hold nothing but arrays.
    """
    program = None

    @lenient
    def call(*passed: Any) -> R:
        nonlocal program
        program = program or _program(functools.partial(_spread, fn), fn, fixed, passed)
        return program(*passed)

    return call


def _spread(fn: Callable[..., R], fixed: tuple[Any, ...], *passed: Any) -> R:
    return fn(*fixed, *passed)


def with_full_precision(fn: Callable[P, R]) -> Callable[P, R]:
    """``fn``, with the precision in matrix products that accelerators would lower."""

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.default_matmul_precision("highest"):
            return fn(*args, **kwargs)

    return run


def precise(fn: Callable[P, R]) -> Callable[P, R]:
    """``fn``, compiled with full precision."""
    return compiled(with_full_precision(fn), xla_cpu.options_for_many_kernels)
