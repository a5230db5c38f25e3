"""Compilation of functions whose arguments mix numbers with functions and options."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax

from jaxopt_notes._core.trees import Tree, is_array
from jaxopt_notes._core.xla_cpu import with_fast_convolutions

P = ParamSpec("P")
R = TypeVar("R")

# Old programs are dropped, so that ever new closures or shapes do not fill the memory. On a CPU a
# solver holds some 600 memory maps, and Linux allows a process 65,530.
_PROGRAMS_KEPT = 32


class Skeleton(NamedTuple):
    """What is left of a pytree when its floats and arrays are taken out. It is hashable."""

    structure: Any
    statics: tuple[Any, ...]  # None where a number goes

    def fill(self, numbers: Sequence[Any]) -> Tree:
        supply = iter(numbers)
        return self.structure.unflatten(next(supply) if s is None else s for s in self.statics)


def separate(tree: Tree) -> tuple[list[Any], Skeleton]:
    """Split a pytree into its numbers and the rest. Python integers count as options."""
    leaves, structure = jax.tree.flatten(tree)
    statics = tuple(None if is_array(x) or isinstance(x, float | complex) else x for x in leaves)
    numbers = [x for x, static in zip(leaves, statics, strict=True) if static is None]
    return numbers, Skeleton(structure, statics)


def compiled(fn: Callable[P, R], *, donate_first: bool = False) -> Callable[P, R]:
    """Like ``jax.jit``, with every leaf that is not a float or an array held static.

    With ``donate_first``, the first argument holds only arrays, and its buffers are donated.
    """

    @functools.lru_cache(_PROGRAMS_KEPT)
    def program(skeleton: Skeleton, _shapes: tuple[Any, ...]) -> Callable[..., R]:
        def run(donated: tuple[Any, ...], numbers: list[Any]) -> R:
            args, kwargs = skeleton.fill(numbers)
            return fn(*donated, *args, **kwargs)

        run.__name__ = fn.__name__
        return jax.jit(run, donate_argnums=0 if donate_first else ())

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        numbers, skeleton = separate((args[donate_first:], kwargs))
        shapes = tuple(getattr(x, "shape", ()) for x in numbers)
        return program(skeleton, shapes)(args[:donate_first], numbers)

    return call


def precise(fn: Callable[P, R]) -> Callable[P, R]:
    """Compile ``fn`` with full precision in matrix products, which accelerators would lower."""

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.default_matmul_precision("highest"):
            return fn(*args, **kwargs)

    return compiled(with_fast_convolutions(run))
