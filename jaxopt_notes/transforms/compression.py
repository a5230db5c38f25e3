"""Optimizer state in 16 bits a number, with rounding that is right on average."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Path, Tree, name_of
from jaxopt_notes.transforms.eigenbasis import Bases
from jaxopt_notes.transforms.evaluation import AVERAGES
from jaxopt_notes.transforms.probing import Snapshot
from jaxopt_notes.transforms.rules import Role, Rule, made_of
from jaxopt_notes.transforms.settings import Key
from jaxopt_notes.transforms.value import Link, piece, rule_of

_NEED_EVERY_DIGIT = AVERAGES | Bases | Snapshot
_HIGH_HALF = np.uint32(0xFFFF0000)
_GOLDEN = 0x9E3779B9  # 2³² over the golden ratio, whose multiples spread evenly

Named = dict[str, jax.Array]


class Compressed(NamedTuple):
    """The state of ``compressed``. Memories go by their paths in the optimizer's own state."""

    rest: Any  # that state, with None for each memory below
    pairs: dict[str, Named]  # pairs[a][b] holds two bfloat16 memories in one 32-bit word
    singles: Named
    seed: jax.Array


def _noise(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """32 random bits for each number: uniform, and independent from one seed to the next.

    Neighbours need not be independent for rounding to be unbiased, so one hash serves them all.
    """
    noise = trees.scrambled(seed)
    for axis in range(len(shape)):
        stride = np.uint32(pow(_GOLDEN, axis + 1, 2**32))
        noise = noise + stride * jax.lax.broadcasted_iota(np.uint32, shape, axis)
    return noise


def _rounded(x: jax.Array, noise: jax.Array) -> jax.Array:
    """The bits of x, whose high half has gone up by one with the chance that makes it exact."""
    bits = jax.lax.bitcast_convert_type(x.astype(np.float32), np.uint32)
    return jnp.where(jnp.isnan(x), np.uint32(0x7FC00000), bits + noise)


@jax.jit
def _to_pair(a: jax.Array, b: jax.Array, seed: jax.Array) -> jax.Array:
    """XLA's CPU backend writes one array in each pass, so one word for both saves a pass."""
    noise = _noise(seed, a.shape)
    return _rounded(a, noise >> 16) & _HIGH_HALF | _rounded(b, noise & ~_HIGH_HALF) >> 16


@jax.jit
def _from_pair(word: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(
        jax.lax.bitcast_convert_type(x, "float32") for x in (word & _HIGH_HALF, word << 16)
    )


@jax.jit
def _to_single(x: jax.Array, seed: jax.Array) -> jax.Array:
    bits = _rounded(x, _noise(seed, x.shape) >> 16) >> 16
    return jax.lax.bitcast_convert_type(bits.astype(np.uint16), jnp.bfloat16)


def _stored(state: Any, pairs: Any, singles: Any, seed: jax.Array) -> Compressed:
    """``state``, with the memories that ``pairs`` and ``singles`` name rounded and taken out."""
    leaves = {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
    pairs = {a: {b: _to_pair(leaves.pop(a), leaves.pop(b), seed) for b in pairs[a]} for a in pairs}
    singles = {name: _to_single(leaves.pop(name), seed) for name in singles}
    rest = jax.tree.map_with_path(lambda path, _: leaves.get(name_of(path)), state)
    return Compressed(rest, pairs, singles, seed + np.uint32(_GOLDEN))


def _memories(state: Compressed) -> Named:
    found = {name: x.astype(np.float32) for name, x in state.singles.items()}
    for a, partner in state.pairs.items():
        for b, word in partner.items():
            found[a], found[b] = _from_pair(word)
    return found


def _by_parameter(state: Any, params: Tree) -> list[list[str]]:
    """The names of each parameter's memories: real arrays of its shape, filed under its path."""
    shapes = {path: leaf.shape for path, leaf in jax.tree.leaves_with_path(params)}

    def owner(path: Path, shape: tuple[int, ...]) -> Path | None:
        if jax.tree_util.GetAttrKey("joined") in path:  # a vector of packed parameters
            return path[-2:]
        spans = (
            path[i : i + n] for n in range(len(path), -1, -1) for i in range(len(path) - n + 1)
        )
        return next((span for span in spans if shapes.get(span) == shape), None)

    groups = collections.defaultdict(list)
    for path, leaf in jax.tree.leaves_with_path(state, lambda x: isinstance(x, _NEED_EVERY_DIGIT)):
        if trees.is_float(leaf) and not trees.is_complex(leaf) and np.ndim(leaf):
            groups[owner(path, leaf.shape), leaf.shape].append(name_of(path))
    return [names for (path, _), names in groups.items() if path is not None]


def _revisable(step: Callable[[], Any]) -> tuple[Any, Callable[[Named], Tree]]:
    """Run ``updates, state = step()``. Return the state, and updates as a function of its leaves.

    A step that comes from the new memories as they are stored reads neither the gradient nor the
    old memories again. Otherwise XLA copies the old ones, and is slower than with float32.
    """
    program, shapes = jax.make_jaxpr(step, return_shape=True)()
    body = program.jaxpr
    structure: Any = jax.tree.structure(shapes)
    updates, state = structure.unflatten(core.jaxpr_as_fun(program)())

    def revised(memories: Named) -> Tree:
        if body.effects:  # they must happen once
            return updates
        alone = {e.outvars[0] for e in body.eqns if len(e.outvars) == 1}
        variables = jax.tree.leaves_with_path(structure.unflatten(body.outvars)[1])
        given = {
            variable: trees.straight_through(exact, memories[name_of(path)].astype(exact.dtype))
            for (path, variable), exact in zip(variables, jax.tree.leaves(state), strict=True)
            if name_of(path) in memories and isinstance(variable, core.Var) and variable in alone
        }
        others = [e for e in body.eqns if not any(v in given for v in e.outvars)]
        rest = program.replace(jaxpr=body.replace(invars=list(given), eqns=others))
        return structure.unflatten(core.jaxpr_as_fun(rest)(*given.values()))[0]

    return state, revised


@piece
def compressed(optimizer: Link, key: Key = None) -> Rule:
    """Keep the memories of ``optimizer``, ours or optax's, in bfloat16: half the bytes.

    Arithmetic stays float32. Rounding goes up or down at random, with the right mean, so that a
    slow average still moves (Gupta et al., 2015). ``key`` is a seed or a random key. Scalars,
    complex numbers, copies of the parameters and eigenbases keep their precision.

    >>> optimizer = jn.compressed(jn.adam(0.5))
    >>> updates, state = optimizer.update(jnp.ones(1000), optimizer.init(jnp.zeros(1000)))
    >>> print(updates.mean().round(3), max(leaf.nbytes for leaf in jax.tree.leaves(state)))
    -0.5 4000
    """
    inner = rule_of(optimizer)
    if Role.SEARCH in inner.role:
        raise ValueError("a method with a line search or a trust region cannot be compressed")

    def init(params: Tree) -> Compressed:
        state = inner.init(params)
        groups = _by_parameter(state, params)
        pairs = {a: [b] for names in groups for a, b in zip(names[::2], names[1::2], strict=False)}
        singles = [names[-1] for names in groups if len(names) % 2]
        seed = jax.random.bits(jax.random.key(0) if key is None else key, dtype=np.uint32)
        return _stored(state, pairs, singles, seed)

    def update(updates: Tree, state: Compressed, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        if not isinstance(state, Compressed):
            raise ValueError("this is not the state of a compressed optimizer")
        memories = _memories(state)
        whole = jax.tree.map_with_path(
            lambda path, leaf: memories.get(name_of(path), leaf), state.rest, is_leaf=trees.is_none
        )
        step = functools.partial(inner.update, updates, whole, params, **extra)
        if not trees.is_traced((updates, state)):  # tracing would compile its branches every time
            updates, exact = step()
            return updates, _stored(exact, state.pairs, state.singles, state.seed)
        exact, revised = _revisable(step)
        new = _stored(exact, state.pairs, state.singles, state.seed)
        return revised(_memories(new)), new

    return made_of([inner], init, update)._replace(role=inner.role | Role.ROUNDING)
