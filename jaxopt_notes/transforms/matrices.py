"""Which leaves are matrices, and along which axes."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import Skeleton, separate
from jaxopt_notes._core.select import first_match, spread
from jaxopt_notes._core.trees import Path, Tree, each
from jaxopt_notes.transforms import printing
from jaxopt_notes.transforms.rules import Rule, made_of, without_names
from jaxopt_notes.transforms.value import Link, piece, rule_of


@dataclasses.dataclass(frozen=True)
class Sides:
    """The axes of a leaf that are its matrices' inputs and outputs. The others stack them."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, path: Path, leaf: Any, given: Any) -> "Sides | None":
        """From letters or optax's numbers. A leaf with too few axes for the letters is a bias."""
        axes, fits = given, True
        if isinstance(given, str):
            if leaf.ndim < len(given):
                return None
            axes = [[i for i, x in enumerate(given) if x == side] for side in "io"]
            fits = leaf.ndim == len(given) and {"i", "o"} <= {*given} <= {*"ios"}
        sides = [[int(axis) for axis in np.ravel(side)] for side in axes]
        both = [
            axis % leaf.ndim for side in sides for axis in side if -leaf.ndim <= axis < leaf.ndim
        ]
        if not fits or len({*both}) != sum(map(len, sides)):
            raise ValueError(
                f"leaf '{trees.name_of(path)}' of shape {leaf.shape} cannot have the axes "
                f"{given!r}; give each axis a letter: i for inputs, o for outputs, s for a stack"
            )
        return cls(tuple(both[: len(sides[0])]), tuple(both[len(sides[0]) :]))

    def _order(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        stack = (i for i in range(len(shape)) if i not in self.inputs + self.outputs)
        return [tuple(stack), self.inputs, self.outputs]

    def stacked(self, x: jax.Array) -> jax.Array:
        """``x`` with the shape (matrices, inputs, outputs)."""
        groups = self._order(x.shape)
        sizes = [math.prod(x.shape[i] for i in group) for group in groups]
        return x.transpose(sum(groups, ())).reshape(sizes)

    def restored(self, stack: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        order = sum(self._order(shape), ())
        return stack.reshape([shape[i] for i in order]).transpose(np.argsort(order))


def _is_numbers(node: Any) -> bool:
    return hasattr(node, "reduction_axis")  # optax's dimension numbers


def _is_equinox_layer(node: Any) -> bool:
    homes = (kind.__module__ for kind in type(node).__mro__)
    return any(
        home.startswith(("equinox.nn._linear", "equinox.nn._conv", "equinox.nn._rnn"))
        for home in homes
    )


def _layouts_of_equinox(tree: Tree) -> Tree:
    """Its layers store (outputs, inputs), after any stack. "" marks a leaf that is no matrix."""

    def of_layer(layer: Any) -> Tree:
        def letters(path: Path, leaf: Any) -> str:
            own = "oi" + "i" * getattr(layer, "num_spatial_dims", 0)
            return own.rjust(leaf.ndim, "s") * trees.name_of(path).startswith("weight")

        return jax.tree.map_with_path(letters, layer) if _is_equinox_layer(layer) else None

    return spread(jax.tree.map(of_layer, tree, is_leaf=_is_equinox_layer), tree)


@dataclasses.dataclass(frozen=True, repr=False)
class Matrices:
    """A user's ``axes``, in a hashable form. Called, it labels leaves for ``partition``."""

    numbers: Skeleton

    @classmethod
    def of(cls, name: str, numbers: Any) -> "Matrices":
        if isinstance(numbers, Matrices):
            return numbers
        if isinstance(numbers, Mapping) and any(
            isinstance(x, str) or "*" in str(k) for k, x in numbers.items()
        ):
            numbers = OrderedDict(numbers)  # of patterns, whose order matters
        arrays, skeleton = separate(numbers)
        if arrays:
            raise TypeError(f"{name} must give its axes as letters or Python integers")
        return cls(skeleton)

    def _named(self, tree: Tree) -> Tree:
        """For each leaf its axes, "" if it is no matrix, or ``None`` if nothing says."""
        given = self.numbers.fill(())
        if given is None or isinstance(given, OrderedDict):
            winners = first_match([*(given or ())], tree)
            named = each(lambda _, pattern: given[pattern] or "", tree, winners)
            return jax.tree.map(
                lambda _, a, b: b if a is None else a,
                tree,
                named,
                _layouts_of_equinox(tree),
                is_leaf=trees.is_none,
            )
        if jax.tree.leaves(given) == [given] and callable(given):
            given = given(tree)
        boxed = jax.tree.map(
            lambda x: lambda: x or "", given, is_leaf=lambda x: x is None or _is_numbers(x)
        )
        return each(lambda box, branch: jax.tree.map(lambda _: box(), branch), boxed, tree)

    def sides(self, tree: Tree) -> Tree:
        """``Sides`` for each matrix. By default those are the leaves with two axes."""

        def of(path: Path, leaf: Any, given: Any) -> Sides | None:
            if leaf is None or given == "" or not leaf.size or (given is None and leaf.ndim != 2):
                return None
            return Sides.of(path, leaf, given or "io")

        return jax.tree.map_with_path(of, tree, self._named(tree), is_leaf=trees.is_none)

    def check(self, tree: Tree) -> None:
        """Refuse a leaf that could be read in several ways, unless its axes are named."""
        found: list[Any] = []
        jax.tree.map_with_path(lambda *leaf: found.append(leaf), tree, self._named(tree))
        stacks = {
            x.shape[0] for _, x, given in found if isinstance(given, str) and given[:1] == "s"
        }
        for path, x, given in found:
            is_tensor = sum(n > 1 for n in x.shape) > 1 and x.ndim > 2
            if given is None and (is_tensor or (x.ndim == 2 and x.shape[0] in stacks)):
                raise ValueError(
                    f"the axes of leaf '{trees.name_of(path)}' of shape {x.shape} are "
                    "ambiguous; name them by pattern, as in {'*conv*': 'iiio', 'blocks': 'sio', "
                    "'table': None}: i for inputs, o for outputs, s for a stack of layers, and "
                    "None for no matrix"
                )

    def __call__(self, tree: Tree) -> Tree:
        labels = each(lambda _: "muon", self.sides(tree))
        return trees.merge(labels, each(lambda _: "adam", tree))

    def __repr__(self) -> str:
        return f"Matrices({printing.render(self.numbers.fill(()))})"


Axes = Annotated[Any, Matrices.of]
USUAL = Matrices.of("axes", None)
STACKS = Matrices.of("axes", {"*": "sio"})
"""The axes as ``on_matrices`` presents them."""


@piece
def on_matrices(link: Link, axes: Axes = None) -> Rule:
    """Run ``link`` with each matrix leaf as (matrices, inputs, outputs), and the others as vectors.

    ``axes`` maps path patterns to a letter for each axis: i for inputs, o for outputs and s for a
    stack of layers. So flax's kernels are "iiio", torch's "oiii", and scanned layers "sio".
    ``None``, or too few axes for the letters, means no matrix. Leaves with two axes and Equinox's
    layers need no pattern; others are refused without one. optax's dimension numbers work too.

    >>> shapes = jn.on_matrices(jn.momentum(0.9), {"kernel": "iiio"})
    >>> print(shapes.init({"kernel": jnp.ones((3, 3, 2, 8))})["kernel"].shape)
    (1, 18, 8)
    """
    inner, axes = rule_of(link), axes or USUAL

    def reshaped(tree: Tree, sides: Tree) -> Tree:
        stacks = each(lambda x, side: side.stacked(x), tree, sides)
        return trees.merge(stacks, each(lambda x: x.ravel() if x.ndim > 1 else x, tree))

    def init(params: Tree) -> Any:
        axes.check(params)
        return inner.init(reshaped(params, axes.sides(params)))

    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        sides = axes.sides(updates if params is None else params)
        params = None if params is None else reshaped(params, sides)
        output, state = inner.update(
            reshaped(updates, sides), state, params, **without_names(extra)
        )
        stacks = each(lambda y, x, side: side.restored(y, x.shape), output, updates, sides)
        return trees.merge(stacks, each(lambda y, x: y.reshape(x.shape), output, updates)), state

    whole = made_of([inner], init, update)
    return whole._replace(obstacle=lambda leaves: "", compressible=inner.compressible)
