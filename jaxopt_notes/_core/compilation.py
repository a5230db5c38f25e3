"""Compilation of functions whose arguments mix numbers with functions and options."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
from jax.extend.core import subjaxprs

from jaxopt_notes._core.trees import Tree, is_array
from jaxopt_notes._core.xla_cpu import with_fast_convolutions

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


def _equations(jaxpr: Any) -> int:
    return len(jaxpr.eqns) + sum(map(_equations, subjaxprs(jaxpr)))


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


def compiled(fn: Callable[P, R], *, donate_first: bool = False) -> Callable[P, R]:
    """Like ``jax.jit``, with every leaf that is not a float or an array held static.

    With ``donate_first``, the first argument holds only arrays, and its buffers are donated.
    """

    def jitted(skeleton: Skeleton) -> Any:
        def run(donated: tuple[Any, ...], numbers: list[Any]) -> R:
            args, kwargs = skeleton.fill(numbers)
            return fn(*donated, *args, **kwargs)

        run.__name__ = fn.__name__
        return jax.jit(run, donate_argnums=0 if donate_first else ())

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        numbers, skeleton = separate((args[donate_first:], kwargs))
        key = call, skeleton, tuple(getattr(x, "shape", ()) for x in numbers)
        if (program := _programs.get(key)) is None:
            program = jitted(skeleton)
            traced = program.trace(args[:donate_first], numbers)
            _programs.add(key, program, _equations(traced.jaxpr.jaxpr))
        return program(args[:donate_first], numbers)

    return lenient(call)


def precise(fn: Callable[P, R]) -> Callable[P, R]:
    """Compile ``fn`` with full precision in matrix products, which accelerators would lower."""

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.default_matmul_precision("highest"):
            return fn(*args, **kwargs)

    return compiled(with_fast_convolutions(run))
