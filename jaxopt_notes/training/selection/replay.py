"""Tracing a function once, and playing it back for many arguments.

Under ``jax.jit``, the data that it closes over would be compiled into the program, and a later use
would either compile again or miss that the data has changed. A recording holds that data apart,
and the compiled calls inside it find their programs in JAX's cache.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import Skeleton, separate
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective import models

Numbers = list[Any]

_SMALL = 250_000  # numbers in a result; XLA spreads the work of larger models over the cores itself
_MOST_THREADS = 8


def replayed(
    fn: Callable[..., Tree], calls: list[dict[str, Any]], vectorize: bool
) -> Iterator[Any]:
    """``fn(**call)`` for each call. Calls that differ only in their numbers share a recording."""
    parts = [separate(call) for call in calls]
    kinds = [(skeleton, *map(jax.typeof, numbers)) for numbers, skeleton in parts]
    running: dict[Any, Iterator[Tree]] = {}
    for kind in kinds:
        if kind not in running:
            alike = [part[0] for part, other in zip(parts, kinds, strict=True) if other == kind]
            running[kind] = _of_one_kind(fn, kind[0], alike, vectorize)
        yield next(running[kind])


def _of_one_kind(
    fn: Callable[..., Tree], skeleton: Skeleton, inputs: list[Numbers], vectorize: bool
) -> Iterator[Tree]:
    constant = None

    def varying(*numbers: Any) -> Tree:
        nonlocal constant
        output = models.untied(fn(**skeleton.fill(numbers)))
        traced = trees.each(lambda x: x if trees.is_traced(x) else None, output)
        constant = trees.without(output, traced)
        return traced

    try:
        program, shapes = jax.make_jaxpr(varying, return_shape=True)(*inputs[0])
    except (TypeError, ValueError) as error:
        error.add_note("sweep traces floats and the seed; jit=False passes Python values instead")
        raise
    play_all = _vectorized if vectorize and inputs[0] else _in_turn
    for leaves in play_all(jaxpr_as_fun(program), inputs):
        output = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
        yield models.tied(trees.merge(output, constant))


def _vectorized(play: Callable[..., Numbers], inputs: list[Numbers]) -> Iterator[Numbers]:
    stacked = jax.vmap(play)(*map(jnp.array, zip(*inputs, strict=True)))
    return (_lane(stacked, index) for index in range(len(inputs)))


@jax.jit
def _lane(stacked: Numbers, index: jax.Array) -> Numbers:
    return [x[index] for x in stacked]


def _in_turn(play: Callable[..., Numbers], inputs: list[Numbers]) -> Iterator[Numbers]:
    """The first call compiles. A small model keeps one core busy, so the rest may use threads."""
    first = play(*inputs[0])
    yield first
    devices = {device for x in first if isinstance(x, jax.Array) for device in x.devices()}
    if [device.platform for device in devices] != ["cpu"] or sum(map(jnp.size, first)) > _SMALL:
        yield from (play(*numbers) for numbers in inputs[1:])
        return
    is_wide, device = jax.enable_x64.value, jax.default_device.value

    def in_thread(numbers: Numbers) -> Numbers:
        with jax.enable_x64(is_wide), jax.default_device(device):  # each thread has its own
            return jax.block_until_ready(play(*numbers))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        yield from pool.map(in_thread, inputs[1:])
