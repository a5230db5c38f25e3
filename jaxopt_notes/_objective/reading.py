"""Bringing a user's parameters and arguments into a ``Source``."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxopt_notes._core import inputs, trees
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Path, Tree
from jaxopt_notes._objective import models
from jaxopt_notes._objective.calling import Mode, Source
from jaxopt_notes._objective.derivatives import dependence
from jaxopt_notes._objective.devices import Layout
from jaxopt_notes._objective.parameters import plain_integers, split, with_floats_at


def arguments(args: Any) -> tuple[Any, ...]:
    """Anything but a tuple is one argument. Arrays become JAX's, which traced values can index."""
    args = args if type(args) is tuple else (args,)
    return tuple(_on_device(inputs.with_arrays(x, f"args[{i}]")) for i, x in enumerate(args))


def _on_device(tree: Tree) -> Tree:
    def placed(path: Path, x: Any) -> Any:
        if isinstance(x, jax.Array) or not trees.is_array(x) or x.dtype.kind in "OSUMm":
            return x
        if trees.is_integer(x):
            inputs.check_32_bits(x, f"the parameter '{trees.name_of(path)}'")
        return inputs.on_device(x)

    return jax.tree.map_with_path(placed, tree)


def parameters(
    source: Source, params: Tree, only: Selection, mesh: Mesh | None, example: Callable[[], Tree]
) -> tuple[Tree, Source, Layout]:
    """The moving leaves, the source with the others, and where they all live."""
    if source.mode is Mode.TRAINING and only is None:
        models.check_trainable(params)
    params = models.untied(params)
    moving, given = split(params, only)
    if only is None and any(
        trees.is_array(x) and trees.is_integer(x) for x in jax.tree.leaves(given)
    ):
        has_floats = any(map(trees.is_float, jax.tree.leaves(params)))
        names = plain_integers(trees.merge(moving, given), scalars=not has_floats)
        starts = [name for name in names if _has_slope(name, source, moving, given, example())]
        if starts and has_floats:
            raise TypeError(
                f"the parameter '{starts[0]}' holds integers, but the function computes with it; "
                "make it float to vary it, or hold it fixed by naming the others in only="
            )
        moving, given = split(with_floats_at(starts, params))
    layout = Layout.of(mesh, trees.merge(moving, given))
    moving, fixed, args = layout.put((moving, _on_device(given), source.args))
    dtypes = trees.each(lambda x: x.dtype, moving)
    return (
        moving,
        dataclasses.replace(source, dtypes=dtypes, given=given, fixed=fixed, args=args),
        layout,
    )


def _has_slope(name: str, source: Source, moving: Tree, given: Tree, batch: Tree) -> bool:
    """Whether the function would have one in an integer array, as it has not in an index."""

    def slope(tangent: jax.Array, batch: Tree) -> list[Tree]:
        def output(shift: jax.Array) -> Tree:
            fixed = jax.tree.map_with_path(
                lambda path, x: x + shift if trees.name_of(path) == name else x, _on_device(given)
            )
            changed = dataclasses.replace(source, fixed=fixed, mode=Mode.ANALYSIS)
            return trees.float_arrays(changed(moving, {}, batch, None)[0])

        return [jax.jvp(output, (jnp.zeros(()),), (tangent,))[1]]

    with contextlib.suppress(Exception):  # whatever the user's code says to a float
        return 0 in dependence(slope, jnp.zeros(()), batch)[0]
    return False
