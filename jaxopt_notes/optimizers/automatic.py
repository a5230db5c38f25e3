"""The optimizer that needs no tuning."""

import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxopt_notes import transforms as t
from jaxopt_notes._core import checks
from jaxopt_notes._core.trees import Tree, each, nonzero, root_mean_square
from jaxopt_notes.optimizers._shared import mean, rms, series
from jaxopt_notes.transforms.orthogonal import PRESETS, QUINTIC
from jaxopt_notes.transforms.settings import checked
from jaxopt_notes.transforms.value import Transformation

# These were chosen on the first five tasks of benchmarks/tasks.py.
_B1, _B2, _EPS = 0.9, 0.97, 1e-15
_RATE = 1.4  # times 1/√steps, so that noise moves the weights equally far in a run of any length
_WARM_UP = 0.05
_MATRIX_GAIN, _LEARNT = 1.5, 0.15
_LONGEST_STEP = 0.5  # of the weights, however far they have to grow
_THREE_STEPS = *PRESETS["dion"][:2], QUINTIC

_THINNEST, _MOST_OBLONG = 16, 20  # of a matrix; a table of embeddings is more oblong
_LARGEST_ROTATED = 64  # up to here, bases cost less than the rest of a step
_ROOM_FOR_BASES = 3.9  # numbers for each parameter: with the moments, three times Adam's state


def _letters(x: jax.Array) -> str | None:
    """A leaf's axes as the most nearly square matrix, or as a stack of large ones."""
    stack = int(x.ndim == 3 and min(x.shape[1:]) >= max(32, 4 * x.shape[0]))
    splits = [
        (sorted([math.prod(x.shape[stack:at]), math.prod(x.shape[at:])]), at)
        for at in range(stack + 1, x.ndim)
    ]
    (short, long), at = max(splits, default=([0, 0], 0))
    is_matrix = short >= _THINNEST and long <= _MOST_OBLONG * short
    return "s" * stack + "i" * (at - stack) + "o" * (x.ndim - at) if is_matrix else None


def _matrices(params: Tree) -> Tree:
    return each(_letters, params)


def _by_size(params: Tree) -> Tree:
    """Small matrices get bases, for as long as the state has room for them."""
    room = _ROOM_FOR_BASES * sum(x.size for x in jax.tree.leaves(params))

    def label(x: jax.Array) -> str:
        nonlocal room
        cost = sum(2 * n * n for n in x.shape)
        if x.ndim != 2 or not _letters(x) or max(x.shape) > _LARGEST_ROTATED or cost > room:
            return "adam"
        room -= cost
        return "soap"

    return each(label, params)


def _grafted(polar: jax.Array, adam: jax.Array) -> jax.Array:
    if not _letters(adam):
        return adam
    return polar * (_MATRIX_GAIN * root_mean_square(adam) / nonzero(root_mean_square(polar)))


def _triangle(peak: Any, steps: Any, step: jax.Array) -> jax.Array:
    done = step.astype(float)
    share = jnp.minimum((done + 1) / (_WARM_UP * steps), (1 - done / steps) / (1 - _WARM_UP))
    return peak * jnp.clip(share, 1 / steps, 1)


@checked
def auto(steps: Annotated[Any, checks.positive]) -> Transformation:
    """An optimizer with nothing to tune, for a run of that many ``steps``.

    It takes Nadam's direction, for small matrices in SOAP's bases, and orthogonalizes each matrix
    as Muon does. Each leaf then moves by a share of its own size, which rises for 5% of the run
    and falls linearly to about 0. Pretrained weights, which ``scale_by_weights`` recognizes, move
    less. Neither the scale of the loss nor that of a layer matters. There is no weight decay.

    >>> print(jn.fit(lambda x: (x - 1000) ** 2, 0.0, jn.auto(1000), steps=1000).params.round())
    1000.0
    """
    b1 = _B1 - 8 / (steps + 20)  # a short run has no time for momentum to die down
    peak, moments = _RATE * steps**-0.5, (mean(b1, nesterov=True), rms(_B2, _EPS))
    direction = {"adam": t.ratio(*moments), "soap": t.in_eigenbasis(*moments)}
    polar = t.orthogonalize(_THREE_STEPS, norm="schatten", axes=_matrices)
    return series(
        direction=t.partition(direction, _by_size),
        orthogonalize=t.parallel(_grafted, polar=polar, adam=t.identity()),
        relative=t.scale_by_weights(learnt=_LEARNT, boost=(1 + (_LONGEST_STEP / peak) ** 2) ** 0.5),
        learning_rate=t.learning_rate(Partial(_triangle, peak, steps)),
    )
