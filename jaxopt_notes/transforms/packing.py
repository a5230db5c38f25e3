"""Small leaves joined into one vector, so that an optimizer launches few kernels for them all."""

import collections
import functools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_notes._core import trees, xla_cpu
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.trees import Tree
from jaxopt_notes.transforms.rules import Leaves, Role, Rule, made_of, without_names
from jaxopt_notes.transforms.value import Link, piece, rule_of

_FEWEST_IN_A_LOOP = 16


class Bundle(NamedTuple):
    """What a packed optimizer sees in place of the parameter tree."""

    joined: dict[str, jax.Array]  # a vector for each dtype
    apart: Tree


class Packed(NamedTuple):
    """The state of ``packed``. It names the sharded leaves, since a traced step cannot see them."""

    inner: Any
    sharded: dict[str, tuple[()]]


class Packing:
    """Which leaves of a tree are joined, and in what order. Equal shapes lie side by side."""

    def __init__(self, tree: Tree, sharded: Collection[str]) -> None:
        found, structure = jax.tree.flatten_with_path(tree, is_leaf=trees.is_none)
        self.structure: Any = structure
        self.paths = [path for path, _ in found]
        self.shapes = [np.shape(leaf) for _, leaf in found]
        groups = collections.defaultdict(list)
        for index, (path, leaf) in enumerate(found):
            if _is_small(leaf) and not (sharded and trees.name_of(path) in sharded):
                groups[leaf.dtype.name].append(index)
        self.groups = {
            dtype: sorted(group, key=self.shapes.__getitem__)
            for dtype, group in groups.items()
            if len(group) > 1
        }

    def kinds(self) -> Leaves:
        """The types of the joined leaves and of their vectors, each once."""
        return [
            jax.ShapeDtypeStruct(shape, dtype)
            for dtype, group in self.groups.items()
            for shape in {self.shapes[i] for i in group}
            | {(sum(math.prod(self.shapes[i]) for i in group),)}
        ]

    def pack(self, tree: Tree) -> Bundle:
        leaves = self.structure.flatten_up_to(tree)

        def take(index: int) -> jax.Array:
            leaf, leaves[index] = leaves[index], None
            if leaf is None:
                raise ValueError(
                    f"leaf '{trees.name_of(self.paths[index])}' has no gradient, but is packed "
                    "with others; to freeze it, use packed inside a partition"
                )
            return jax.lax.reshape(leaf, (leaf.size,))

        joined = {
            k: jax.lax.concatenate([*map(take, group)], 0) for k, group in self.groups.items()
        }
        return Bundle(joined, self.structure.unflatten(leaves))

    def unpack(self, bundle: Bundle) -> Tree:
        leaves = self.structure.flatten_up_to(bundle.apart)
        for dtype, group in self.groups.items():
            parts = _split(bundle.joined[dtype], [self.shapes[i] for i in group])
            for index, part in zip(group, parts, strict=True):
                leaves[index] = part
        return self.structure.unflatten(leaves)


def _is_small(leaf: Any) -> bool:
    return leaf is not None and 0 < leaf.size <= trees.SMALL_LEAF


def _may_be_split(leaf: jax.Array) -> bool:
    if not trees.is_traced(leaf):
        return not leaf.sharding.is_fully_replicated
    sharding = jax.typeof(leaf).sharding
    return sharding.mesh.size > 1 and bool(sharding.mesh.auto_axes or any(sharding.spec))


def _sharded(params: Tree) -> dict[str, tuple[()]]:
    leaves = jax.tree.leaves_with_path(params)
    return {trees.name_of(path): () for path, x in leaves if _is_small(x) and _may_be_split(x)}


def _split(vector: jax.Array, shapes: list[tuple[int, ...]]) -> list[jax.Array]:
    """Cut a vector into arrays of the given shapes, of which equal ones are adjacent."""
    runs = collections.Counter(shapes)
    places = xla_cpu.hidden_range(max(runs.values()), vector)
    parts, start = [], 0
    for shape, copies in runs.items():
        parts += [_part(vector, place, start, shape) for place in places[:copies]]
        start += copies * math.prod(shape)
    return parts


@functools.partial(jax.jit, static_argnums=(2, 3))
def _part(vector: jax.Array, place: jax.Array, start: int, shape: tuple[int, ...]) -> jax.Array:
    size = math.prod(shape)
    part = jax.lax.dynamic_slice(
        vector, [start + size * place], [size], allow_negative_indices=False
    )
    return jax.lax.reshape(part, shape)


@piece
def packed(optimizer: Link) -> Rule:
    """Run ``optimizer`` with all small leaves joined into one vector: the same steps, sooner.

    Leaves of over 1,024 numbers and sharded leaves stay apart. An optimizer that would notice the
    difference is refused: one with a norm for each leaf, a mask or a matrix method, or optax's.
    Functions of your own are traced at ``init`` to see that they are elementwise.

    >>> optimizer = jn.packed(jn.sgd(0.5, momentum=0.9))
    >>> params = {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}
    >>> updates, state = optimizer.update(params, optimizer.init(params))
    >>> print(updates["b"], state.inner["heavy_ball"].joined["float32"].shape)
    [-0.5 -0.5] (6,)
    """
    inner = rule_of(optimizer)

    def check(leaves: Leaves) -> None:
        if (name := inner.obstacle(leaves)) is not None:
            raise ValueError(
                f"packing could change the numbers of {name or 'this rule'}, which is not known to "
                "treat every number alike; pack only the other links of the chain, or the other "
                "branches of a partition"
            )

    def init(params: Tree) -> Packed:
        sharded = _sharded(params)
        layout = Packing(params, sharded)
        check(layout.kinds())
        return Packed(inner.init(layout.pack(params)), sharded)

    def update(updates: Tree, state: Packed, params: Tree, **extra: Any) -> tuple[Tree, Packed]:
        if not isinstance(state, Packed):
            raise ValueError("this is not the state of a packed optimizer")
        layout = Packing(updates if params is None else params, state.sharded)
        params = None if params is None else layout.pack(params)
        bundle, new = inner.update(
            layout.pack(updates), state.inner, params, **without_names(extra)
        )
        return layout.unpack(bundle), state._replace(inner=new)

    check(())
    return made_of([inner], init, update)._replace(
        obstacle=lambda leaves: "", compressible=lambda state: inner.compressible(state.inner)
    )


def packed_if_faster(optimizer: Link, params: Tree) -> Link:
    """``packed(optimizer)`` if that is exact and faster inside a compiled loop, else unchanged.

    It pays for many small leaves with several memories, and most of all in the time to compile.
    """
    arrays = trees.each(trees.widen, trees.float_arrays(params))
    layout = Packing(arrays, _sharded(arrays))
    sizes = [math.prod(layout.shapes[i]) for group in layout.groups.values() for i in group]
    if len(sizes) < _FEWEST_IN_A_LOOP:
        return optimizer
    return packed(optimizer) if "yes" in _gains(optimizer, layout.kinds()) else optimizer


@compiled
def unpacked(state: Packed, params: Tree) -> Any:
    """The state that the optimizer would have had without ``packed``."""
    layout = Packing(trees.each(trees.widen, params), state.sharded)

    def is_bundle(node: Any) -> bool:
        return isinstance(node, Bundle)

    return jax.tree.map(
        lambda x: layout.unpack(x) if is_bundle(x) else x, state.inner, is_leaf=is_bundle
    )


@compiled
def _gains(optimizer: Link, leaves: Leaves) -> dict[str, None]:
    """The answer is a key, so that it is static and is found once for each kind of optimizer."""
    rule = rule_of(optimizer)
    if Role.ROUNDING in rule.role or rule.obstacle(leaves) is not None:
        return {}
    state = jax.eval_shape(rule.init, jax.ShapeDtypeStruct((2,), leaves[0].dtype))
    memories = sum(
        x.shape == (2,)
        for x in jax.tree.leaves(state, lambda x: isinstance(x, Packed))
        if not isinstance(x, Packed)
    )
    return {"yes": None} if memories > 1 else {}
