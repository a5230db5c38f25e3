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
        return jnp.array(x)

    return jax.tree.map_with_path(placed, tree)


def parameters(
    source: Source, params: Tree, only: Selection, mesh: Mesh | None, example: Callable[[], Tree]
) -> tuple[Tree, Source, Layout]:
    """The moving leaves, the source with the others, and where they all live."""
    if source.mode is Mode.TRAINING and only is None:
        models.check_trainable(params)
    params = models.untied(params)
    moving, given = split(params, only)
    if only is None and (starts := _integer_starts(source, moving, given, example)):
        if any(map(trees.is_float, jax.tree.leaves(params))):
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


def _integer_starts(
    source: Source, moving: Tree, fixed: Tree, example: Callable[[], Tree]
) -> list[str]:
    """The integer arrays in which the function would have a slope, unlike indices and counts."""
    if not any(trees.is_array(x) and trees.is_integer(x) for x in jax.tree.leaves(fixed)):
        return []
    fixed, starts = _on_device(fixed), []

    def slope(name: str, tangent: jax.Array, batch: Tree) -> list[Tree]:
        def output(shift: jax.Array) -> Tree:
            shifted = jax.tree.map_with_path(
                lambda path, x: x + shift if trees.name_of(path) == name else x, fixed
            )
            changed = dataclasses.replace(source, fixed=shifted, mode=Mode.ANALYSIS)
            return trees.float_arrays(changed(moving, {}, batch, None)[0])

        return [jax.jvp(output, (jnp.zeros(()),), (tangent,))[1]]

    for name in plain_integers(trees.merge(moving, fixed)):
        batch = example()
        with contextlib.suppress(Exception):  # whatever the user's code says to a float
            if 0 in dependence(lambda *x, name=name: slope(name, *x), jnp.zeros(()), batch)[0]:
                starts.append(name)
    return starts
