"""Data parallelism: batches are split over a mesh, and parameters stay where they were put."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Path, Tree

_BATCH_AXES = ("data", "batch")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where arrays live. Without a mesh, every method returns its argument."""

    mesh: Mesh | None = None
    split: tuple[tuple[Path, tuple[int, ...], PartitionSpec], ...] = ()  # the sharded parameters

    @classmethod
    def of(cls, mesh: Mesh | None, params: Tree) -> "Layout":
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not {mesh!r}")
        leaves = jax.tree.leaves_with_path(params)
        split = [(path, x.shape, spec) for path, x in leaves if any(spec := _spec(path, x, mesh))]
        return cls(mesh, tuple(sorted(split, key=lambda entry: -len(entry[0]))))

    @property
    def spans_processes(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def _automatic(self) -> Mesh:
        """With automatic axes, so that a loss written for one device needs no annotations."""
        assert self.mesh is not None
        names = self.mesh.axis_names
        return Mesh(self.mesh.devices, names, (AxisType.Auto,) * len(names))

    def _sharding(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(self._automatic, spec)

    def _map(self, fn: Any, tree: Tree) -> Tree:
        if self.mesh is None:
            return tree
        return jax.tree.map_with_path(lambda p, x: fn(p, x) if trees.is_array(x) else x, tree)

    def _inherited(self, path: Path, leaf: Any) -> PartitionSpec:
        """The spec of the parameter whose shape the leaf has and whose path ends the leaf's."""
        for ending, shape, spec in self.split:
            if leaf.shape == shape and path[len(path) - len(ending) :] == ending:
                return spec
        return PartitionSpec()

    def put(self, tree: Tree) -> Tree:
        """Move arrays to the mesh. Those that are split over it stay so; others are replicated."""
        return self._map(lambda p, x: moved(x, self._sharding(_spec(p, x, self.mesh))), tree)

    def put_like_param(self, path: Path, x: np.ndarray) -> jax.Array:
        if self.mesh is None:
            return jax.device_put(x)
        return moved(x, self._sharding(self._inherited(path, x)))

    def share_of(self, params: Tree) -> float:
        """The part of the parameters that one device holds."""
        if not self.split:
            return 1.0
        leaves = jax.tree.leaves_with_path(params)
        shards = (self._sharding(self._inherited(*x)).shard_shape(x[1].shape) for x in leaves)
        return sum(map(math.prod, shards)) / sum(x.size for _, x in leaves)

    def by_rows(self, batch: Tree) -> Tree:
        """Under ``jit``: split a batch over the axis named data or batch, or else the first."""
        if self.mesh is None:
            return batch
        names = self.mesh.axis_names
        axis = next((name for name in names if name in _BATCH_AXES), names[0])
        return jax.lax.with_sharding_constraint(batch, self._sharding(PartitionSpec(axis)))

    def replicated(self, tree: Tree) -> Tree:
        """Under ``jit``: give every device the whole of each array."""
        return dataclasses.replace(self, split=()).like_params(tree)

    def like_params(self, tree: Tree) -> Tree:
        """Under ``jit``: split what mirrors a parameter as that is, and replicate the rest."""

        def constrain(path: Path, x: Any) -> Any:
            return jax.lax.with_sharding_constraint(x, self._sharding(self._inherited(path, x)))

        return self._map(constrain, tree)

    def shares(self, fn: Callable[[Tree], jax.Array], tree: Tree) -> jax.Array:
        """Under ``jit``: a sum over all entries of a tree like the parameters, still in parts.

        Each device adds up what it holds, so none waits for another.
        """
        if not self.split:
            return fn(tree)
        mesh = self._automatic
        specs = jax.tree.map_with_path(self._inherited, tree)

        def own(part: Tree) -> jax.Array:
            pairs = zip(jax.tree.leaves(part), jax.tree.leaves(tree), strict=True)
            shares = [fn(x) * (whole.size / max(x.size, 1) / mesh.size) for x, whole in pairs]
            return jnp.stack(shares).sum(keepdims=True)

        parts = PartitionSpec(mesh.axis_names)
        return jax.shard_map(own, mesh=mesh, in_specs=(specs,), out_specs=parts, check_vma=False)(
            tree
        )

    def as_shares(self, total: jax.Array) -> jax.Array:
        """Under ``jit``: a sum in the form that ``shares`` gives."""
        if not self.split:
            return self.replicated(total)
        mesh = self._automatic
        parts = jnp.broadcast_to(total / mesh.size, mesh.size) if not total.ndim else total
        return jax.lax.with_sharding_constraint(
            parts, self._sharding(PartitionSpec(mesh.axis_names))
        )

    def handed_back(self, tree: Tree) -> Tree:
        """Results on the user's own mesh, whose axes may be explicit."""
        mesh: Any = self.mesh
        return self._map(lambda p, x: moved(x, NamedSharding(mesh, _spec(p, x, mesh))), tree)

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """Where the user has called ``jax.set_mesh``, make its axes automatic for a while."""
        if self.mesh is None or not jax.sharding.get_abstract_mesh().explicit_axes:
            return contextlib.nullcontext()
        return jax.set_mesh(self._automatic)

    def agreed(self, *numbers: int) -> list[int]:
        """The largest of each number over all processes, which must take the same decisions."""
        if not self.spans_processes:
            return list(numbers)
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(np.array(numbers, np.int32)).max(0).tolist()


def _spec(path: Path, leaf: Any, mesh: Any) -> PartitionSpec:
    if not isinstance(leaf, jax.Array):
        return PartitionSpec()
    sharding: Any = jax.typeof(leaf).sharding if trees.is_traced(leaf) else leaf.sharding
    if not any(getattr(sharding, "spec", ())):
        return PartitionSpec()
    if sharding.mesh.shape != mesh.shape:
        raise ValueError(
            f"'{trees.name_of(path)}' is split over a mesh of shape {dict(sharding.mesh.shape)}, "
            f"but mesh has shape {dict(mesh.shape)}"
        )
    return sharding.spec


def moved(x: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    if trees.is_traced(x):
        return x
    if trees.is_key(x):  # JAX does not send keys to other processes
        data = moved(jax.random.key_data(x), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    if not isinstance(x, jax.Array):  # processes compare their copies after JAX has rounded them
        x = np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype))
    return jax.device_put(x, sharding)
