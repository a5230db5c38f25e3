"""Means over all rows, from a function that sees one batch at a time.

A mean of the batches' losses by rows is the loss on all rows only if each mean inside it divides
by the rows, and the loss is linear in those means. A masked or weighted mean divides by its
batch's weight instead, and a root or an exponential is not linear. ``jn.losses`` mark their means,
so that these can be pooled: summed over all batches, with their weights, before they are used.
"""

import contextlib
import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.replay import Mean, Replacement
from jaxopt_notes._core.tracing import UNSUPPORTED, Arguments, Form, Traced, trace
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.batches import resized, rows_in
from jaxopt_notes._objective.derivatives import dependence, has_reverse_mode


class Need(enum.IntEnum):
    """What a marked mean needs. Each is served by what serves the next."""

    NOTHING = 0  # it does not run over the batch: it is of the parameters, or within one row
    COUNTS = 1  # pooling only where batches differ in the shapes of their rows
    WEIGHTS = 2  # the total weight of all rows, which depends on the data alone
    VALUE = 3  # its value over all rows


class Structure(NamedTuple):
    """What a traced function's form implies."""

    needs: tuple[Need, ...] = ()
    shapes: tuple[tuple[int, ...] | None, ...] = ()  # of the means that need anything
    depth: int = 0  # the longest chain of means in which each is computed from the one before
    has_reverse_mode: bool = True

    def to_pool(self, ragged: bool, weighed: bool = False) -> tuple[bool, ...]:
        """Which means a plain average over the batches would get wrong."""
        least = Need.VALUE if weighed else Need.COUNTS if ragged else Need.WEIGHTS
        return tuple(need >= least for need in self.needs)


class Sums(NamedTuple):
    """A mean's numerator and its weight, for each row. These can be averaged by rows."""

    total: Any
    weight: Any

    @classmethod
    def of(cls, mean: Mean, rows: int) -> "Sums":
        weight = mean.weights / float(rows)
        return cls(mean.value * weight, weight)

    @property
    def mean(self) -> Any:
        return self.total / (self.weight + (self.weight == 0))


def pooled(
    average: Callable[[list[Replacement]], Sequence[Sums | None]], structure: Structure
) -> Sequence[Sums | None]:
    """The means over all rows. ``average`` makes one pass, with the means found so far."""
    replacements = [Replacement()] * len(structure.needs)
    for _ in range(max(structure.depth, 1)):
        sums = average(replacements)
        replacements = replacing(sums)
    return sums


def replacing(sums: Sequence[Sums | None]) -> list[Replacement]:
    return [Replacement(None if x is None else x.mean) for x in sums]


_known: weakref.WeakKeyDictionary[Form, Structure] = weakref.WeakKeyDictionary()


def structure_of(function: Traced, source: Any, calls: Sequence[Arguments]) -> Structure:
    """Of ``source(params, state, batch, key)``, which ``function`` has traced for those calls."""
    structure = _structure(function, source, calls[-1])
    if max(structure.needs, default=Need.NOTHING) >= Need.WEIGHTS:
        check_alike([_structure(function, source, args) for args in calls])
    elif len({function.form(*args).program.means for args in calls}) > 1:
        return structure._replace(needs=(), shapes=())
    return structure


def check_alike(structures: Sequence[Structure]) -> None:
    if len({structure.shapes for structure in structures}) > 1:
        raise ValueError(
            "the loss takes a different number of weighted means in different batches, so they "
            "cannot be combined; pad the batches to one length, or take one mean over all steps"
        )


def _structure(function: Traced, source: Any, args: Arguments) -> Structure:
    form = function.form(*args)
    if form not in _known:
        pooling = _pooling(function, source, args) if form.program.means else Structure()
        reverses = not form.loops or has_reverse_mode(
            lambda params: function(params, *_zeros(args[1:]))[0], args[0]
        )
        _known[form] = pooling._replace(has_reverse_mode=reverses)
    return _known[form]


def _zeros(tree: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, tree)


def shapes_of_means(function: Traced, args: Arguments) -> list[Mean]:
    return jax.eval_shape(
        lambda function, args: function.with_means(None, *args)[1], function, args
    )


def _pooling(function: Traced, source: Any, args: Arguments) -> Structure:
    """Read off which inputs each mean, each weight, and the slope in each mean depend on."""
    params, state, batch, key = args
    if batch is None:
        return Structure()
    shapes = shapes_of_means(function, args)
    plain = dependence(
        lambda batch, f, params, state, key: f.with_means(None, params, state, batch, key)[1],
        *(batch, function, params, state, key),
    )
    over_rows = [
        0 in used and across
        for used, across in zip(plain, _across_rows(source, args, shapes), strict=True)
    ]
    count, values = (
        len(shapes),
        [x.value if ok else None for x, ok in zip(shapes, over_rows, strict=True)],
    )

    def parts(*given: Any) -> list[Tree]:
        *values, batch, (params, state, key), function, scale = given

        def run(values: list[Any]) -> tuple[Tree, list[Mean]]:
            replacements = [*map(Replacement, values)]
            (output, _), means = function.with_means(replacements, params, state, batch, key)
            return trees.float_arrays((output, means)), means

        slopes = [batch] * count  # not linear, unless the derivative shows it
        with contextlib.suppress(*UNSUPPORTED):
            outputs, pull_back, _ = jax.vjp(run, values, has_aux=True)
            slopes = pull_back(jax.tree.map(lambda x: jnp.full_like(x, scale), outputs))[0]
        means = run(values)[1]
        return [*means, *(x.weight for x in means), *slopes]

    used = dependence(parts, *values, batch, (params, state, key), function, 1.0)
    of_means, of_batch, of_model = {*range(count)}, {count}, {count + 1}
    needs: list[Need] = []
    levels: list[int] = []
    for i, (mean, weight, slope) in enumerate(
        zip(*(used[j * count :][:count] for j in range(3)), strict=True)
    ):
        if not over_rows[i]:
            needs.append(Need.NOTHING)
        elif slope & (of_means | of_batch) or weight & (of_means | of_model):
            needs.append(Need.VALUE)
        elif weight & of_batch:
            needs.append(Need.WEIGHTS)
        else:
            needs.append(Need.NOTHING if shapes[i].value.ndim else Need.COUNTS)
        levels.append(over_rows[i] + max((levels[j] for j in mean if j < i), default=0))
    pooled_shapes = (x.value.shape if need else None for x, need in zip(shapes, needs, strict=True))
    return Structure(tuple(needs), tuple(pooled_shapes), max(levels))


def _across_rows(source: Any, args: Arguments, shapes: list[Mean]) -> list[bool]:
    """False for a mean of which there are more in a larger batch, as under a vmap over rows."""
    fits = [x.weight.shape == x.value.shape[: x.weight.ndim] for x in shapes]
    if len(shapes) == 1 and not shapes[0].value.ndim and rows_in(args[2]) > 1:
        return fits
    larger = *args[:2], resized(args[2], 2 * rows_in(args[2])), args[3]
    try:
        others = shapes_of_means(trace(source, larger), larger)
    except UNSUPPORTED:  # it takes one size only
        return fits
    if len(others) != len(shapes):
        return [False] * len(shapes)
    return [
        ok and x.value.shape == y.value.shape for ok, x, y in zip(fits, shapes, others, strict=True)
    ]
