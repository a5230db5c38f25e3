"""Optimizer state in 16 or 8 bits a number, with rounding that is right on average."""

import collections
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Path, Tree, name_of
from jaxopt_notes.transforms import quantization
from jaxopt_notes.transforms.quantization import Blocks
from jaxopt_notes.transforms.rules import Role, Rule, made_of
from jaxopt_notes.transforms.settings import Count, Key, key_of
from jaxopt_notes.transforms.value import Link, piece, rule_of

_HIGH_HALF = np.uint32(0xFFFF0000)
_GOLDEN = 0x9E3779B9  # 2³² over the golden ratio, whose multiples spread evenly

Named = dict[str, jax.Array]


class Compressed(NamedTuple):
    """The state of ``compressed``. Memories go by their paths in the optimizer's own state."""

    rest: Any  # that state, with None for each memory below
    pairs: dict[str, Named]  # pairs[a][b] holds two bfloat16 memories in one 32-bit word
    singles: dict[str, Any]  # in bfloat16, or as Blocks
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


@jax.jit
def _to_blocks(x: jax.Array, seed: jax.Array) -> Blocks:
    return quantization.quantized(x, _noise(seed, x.shape))


def _stored(state: Any, pairs: Any, singles: dict[str, bool], seed: jax.Array) -> Compressed:
    """``state``, with the memories that ``pairs`` and ``singles`` name rounded and taken out.

    ``singles`` says of each whether it goes into blocks.
    """
    leaves = {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
    pairs = {a: {b: _to_pair(leaves.pop(a), leaves.pop(b), seed) for b in pairs[a]} for a in pairs}
    singles = {
        name: (_to_blocks if singles[name] else _to_single)(leaves.pop(name), seed)
        for name in singles
    }
    rest = jax.tree.map_with_path(lambda path, _: leaves.get(name_of(path)), state)
    return Compressed(rest, pairs, singles, seed + np.uint32(_GOLDEN))


def _memories(state: Compressed) -> Named:
    found = {
        name: quantization.restored(x) if isinstance(x, Blocks) else x.astype(np.float32)
        for name, x in state.singles.items()
    }
    for a, partner in state.pairs.items():
        for b, word in partner.items():
            found[a], found[b] = _from_pair(word)
    return found


def _expanded(state: Compressed) -> Any:
    memories = _memories(state)
    return jax.tree.map_with_path(
        lambda path, leaf: memories.get(name_of(path), leaf), state.rest, is_leaf=trees.is_none
    )


def laid_out_like(model: Compressed, leaves: Named) -> Compressed:
    """The state that has these ``leaves``, by path, with the memories of ``model`` rounded."""
    exact = jax.eval_shape(_expanded, model)
    names, found = trees.named(exact), {}
    for name, x in leaves.items():
        field, _, path = name.partition("/")
        if field == "pairs":
            a = next(a for a in names if path.removeprefix(f"{a}/") in names.keys() - {path})
            found[a], found[path.removeprefix(f"{a}/")] = _from_pair(x)
        elif field != "seed":
            found[path or name_of(())] = x
    state = trees.by_name(found, exact, "the compressed state")
    singles, seed = dict.fromkeys(model.singles, False), jnp.asarray(leaves["seed"])
    return _stored(state, model.pairs, singles, seed)._replace(seed=seed)


def _renamed(state: Compressed) -> Compressed:
    """With the paths that it has now. flax's optimizer takes the "/value" of each variable off."""
    paths = {name_of(path) for path, _ in jax.tree.leaves_with_path(state.rest, trees.is_none)}

    def now(name: str) -> str:
        shorter = (name[: at.start()] + name[at.end() :] for at in re.finditer("/value", name))
        return next((path for path in (name, *shorter) if path in paths), name)

    pairs = {now(a): {now(b): x for b, x in partner.items()} for a, partner in state.pairs.items()}
    return state._replace(pairs=pairs, singles={now(name): x for name, x in state.singles.items()})


def _named_like(state: Compressed, renamed: Compressed, given: Compressed) -> Compressed:
    """The inverse of ``renamed = _renamed(given)``."""
    pairs = {
        a: {b: x for b in given.pairs[a] for x in state.pairs[now].values()}
        for a, now in zip(given.pairs, renamed.pairs, strict=True)
    }
    singles = {a: state.singles[now] for a, now in zip(given.singles, renamed.singles, strict=True)}
    return state._replace(pairs=pairs, singles=singles)


def _by_parameter(state: Any, safe: list[Any], params: Tree) -> list[dict[str, int]]:
    """For each parameter, the names and sizes of its real memories that are among ``safe``."""
    paths, allowed = (
        {path for path, _ in jax.tree.leaves_with_path(params)},
        {*map(id, jax.tree.leaves(safe))},
    )

    def owner(path: Path) -> Path | None:
        if jax.tree_util.GetAttrKey("joined") in path:  # a vector of packed parameters
            return path[-2:]
        spans = (
            path[i : i + n] for n in range(len(path), -1, -1) for i in range(len(path) - n + 1)
        )
        return next((span for span in spans if span in paths), None)

    groups: dict[Any, dict[str, int]] = collections.defaultdict(dict)
    for path, leaf in jax.tree.leaves_with_path(state):
        if (
            id(leaf) in allowed
            and trees.is_float(leaf)
            and not trees.is_complex(leaf)
            and np.ndim(leaf)
        ):
            groups[owner(path), leaf.shape][name_of(path)] = leaf.size
    return [*groups.values()]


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
def compressed(optimizer: Link, key: Key = None, bits: Count = 16) -> Rule:
    """Keep the memories of ``optimizer``, ours or optax's, in 16 or 8 ``bits`` a number.

    Arithmetic stays float32. Rounding goes up or down at random, with the right mean, so that a
    slow average still moves (Gupta et al., 2015). ``key`` is a seed or a random key. Only real
    memories that are known to be safe are rounded; ``Traits`` declares your own. 16 bits are
    bfloat16. With 8, leaves of over 1,024 numbers are cut into blocks (Dettmers et al., 2022).

    https://arxiv.org/abs/1502.02551

    >>> optimizer = jn.compressed(jn.adam(0.5))
    >>> updates, state = optimizer.update(jnp.ones(1000), optimizer.init(jnp.zeros(1000)))
    >>> print(updates.mean().round(3), max(leaf.nbytes for leaf in jax.tree.leaves(state)))
    -0.5 4000
    """
    inner = rule_of(optimizer)
    if bits not in (8, 16):
        raise ValueError(f"bits must be 8 or 16, not {bits}")
    if Role.SEARCH in inner.role:
        raise ValueError("a method with a line search or a trust region cannot be compressed")

    def init(params: Tree) -> Compressed:
        state = inner.init(params)
        pairs, singles = dict[str, list[str]](), dict[str, bool]()
        for group in _by_parameter(state, inner.compressible(state), params):
            names = [*group]
            if bits == 8 and group[names[0]] > trees.SMALL_LEAF:
                singles |= dict.fromkeys(names, True)
            else:
                pairs |= {a: [b] for a, b in zip(names[::2], names[1::2], strict=False)}
                singles |= dict.fromkeys(names[len(names) // 2 * 2 :], False)
        seed = jax.random.bits(key_of(key), dtype=np.uint32)
        return _stored(state, pairs, singles, seed)

    def update(updates: Tree, given: Compressed, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        if not isinstance(given, Compressed):
            raise ValueError("this is not the state of a compressed optimizer")
        state = _renamed(given)
        singles = {name: isinstance(x, Blocks) for name, x in state.singles.items()}
        step = functools.partial(inner.update, updates, _expanded(state), params, **extra)
        if not trees.is_traced((updates, state)):  # tracing would compile its branches every time
            updates, exact = step()
            return updates, _named_like(
                _stored(exact, state.pairs, singles, state.seed), state, given
            )
        exact, revised = _revisable(step)
        new = _stored(exact, state.pairs, singles, state.seed)
        return revised(_memories(new)), _named_like(new, state, given)

    return made_of([inner], init, update)._replace(role=inner.role | Role.ROUNDING)
