"""Trees of floats as single real vectors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Path, Tree, each


class Coordinates(NamedTuple):
    """The order of ``ravel_pytree`` for trees like ``model``, in float32 or wider.

    A complex number has two coordinates, side by side.
    """

    model: Tree

    @property
    def size(self) -> int:
        return sum(x.size * (1 + trees.is_complex(x)) for x in jax.tree.leaves(self.model))

    @property
    def dtype(self) -> Any:
        reals = (jnp.finfo(x.dtype).dtype for x in jax.tree.leaves(self.model))
        return np.result_type(np.float32, *(x for x in reals if x.itemsize > 4))

    def flat(self, tree: Tree) -> jax.Array:
        """The vector of a tree. Leaves that are ``None`` in the model are left out."""
        return ravel_pytree(self.real(tree))[0]

    def tree(self, vector: jax.Array) -> Tree:
        return self.complex(ravel_pytree(self.real(self.model))[1](vector))

    def twice(self, factors: Tree) -> Tree:
        """Real factors as a tree like the model, where each stands for both parts of a number."""
        return each(
            lambda param, x: x + 1j * x if trees.is_complex(param) else x, self.model, factors
        )

    def complex(self, real: Tree) -> Tree:
        """The inverse of ``real``."""

        def restore(param: jax.Array, x: jax.Array) -> jax.Array:
            return jax.lax.complex(x[..., 0], x[..., 1]) if trees.is_complex(param) else x

        return each(restore, self.model, real)

    def real(self, tree: Tree) -> Tree:
        """The coordinates, still as a tree."""

        def real(path: Path, param: jax.Array | None, x: jax.Array) -> jax.Array | None:
            if param is None:
                return None
            trees.check_shape(path, "vector", x, param)
            if trees.is_complex(x) and not trees.is_complex(param):
                raise TypeError(f"leaf '{trees.name_of(path)}' is real, but the vector is complex")
            x = trees.cast(x, trees.widen(param).dtype)
            return jnp.stack([x.real, x.imag], -1) if trees.is_complex(x) else x

        return jax.tree.map_with_path(real, self.model, tree, is_leaf=trees.is_none)
