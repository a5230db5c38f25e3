"""An adaptive method run along the principal axes of each leaf's gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core.trees import each
from jaxopt_notes.transforms.algebra import recurrence, timed
from jaxopt_notes.transforms.rules import Rule, when
from jaxopt_notes.transforms.settings import Count, Decay, Flag
from jaxopt_notes.transforms.value import Link, piece, rule_of

ByAxis = tuple[Any, ...]
"""An entry for each axis of a leaf: ``None`` for an axis that is left as it is."""
Memory = dict[str, Any]


class Bases(NamedTuple):
    """For each axis, the moving average of G·Gᴴ, and its eigenvectors as columns."""

    grams: ByAxis
    vectors: ByAxis


def _gram(x: jax.Array, axis: int) -> jax.Array:
    others = [i for i in range(x.ndim) if i != axis]
    return jnp.tensordot(x, x.conj(), (others, others), precision="highest")


def _rotated(x: jax.Array, vectors: ByAxis, back: bool = False) -> jax.Array:
    """The coordinates of x in the bases, or with ``back`` the array that has coordinates x."""
    for axis, q in enumerate(vectors):
        if q is not None:
            q, side = (q, 1) if back else (q.conj(), 0)
            if axis == 0:  # either order gives the same numbers; this one needs no transpose
                x = jnp.tensordot(q, x, (side, 0), precision="highest")
            else:
                x = jnp.moveaxis(jnp.tensordot(x, q, (axis, side), precision="highest"), -1, axis)
    return x


def _reordered(x: jax.Array, orders: ByAxis) -> jax.Array:
    for axis, order in enumerate(orders):
        x = x if order is None else jnp.take(x, order, axis, mode="clip")
    return x


def _improved(gram: jax.Array, q: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Eigenvectors after one step of the power method, and the old column that each comes from."""
    image = jnp.matmul(gram, q, precision="highest")
    order = jnp.argsort(-(q.conj() * image).real.sum(0))
    return jnp.linalg.qr(image[:, order])[0], order


def _renewed(memory: Memory, shape: tuple[int, ...]) -> Memory:
    """A leaf's memory in better bases. Means turn; magnitudes can only follow their columns."""
    grams, old = memory["bases"]
    found = [
        (None, None) if q is None else _improved(jax.lax.stop_gradient(gram), q)
        for gram, q in zip(grams, old, strict=True)
    ]
    new, orders = zip(*found, strict=True)

    def moved(state: Any, move: Callable[[jax.Array], jax.Array]) -> Any:
        return jax.tree.map(lambda x: move(x).astype(x.dtype) if x.shape == shape else x, state)

    return {
        "bases": Bases(grams, new),
        "mean": moved(memory["mean"], lambda x: _rotated(_rotated(x, old, back=True), new)),
        "spread": moved(memory["spread"], lambda x: _reordered(x, orders)),
    }


def _exact(grams: ByAxis) -> Bases:
    vectors = each(lambda gram: jnp.linalg.eigh(gram)[1][:, ::-1], jax.lax.stop_gradient(grams))
    return Bases(grams, vectors)


@piece
def in_eigenbasis(
    mean: Link,
    spread: Link,
    decay: Decay = 0.95,
    interval: Count = 10,
    longest: Count = 10_000,
    vectors: Flag = False,
) -> Rule:
    """Q_L·(mean(G′) / spread(G′))·Q_Rᵀ for G′ = Q_Lᵀ·G·Q_R: the heart of SOAP (Vyas et al., 2024).

    Q_L and Q_R hold the eigenvectors of moving averages of G·Gᵀ and Gᵀ·G. The first gradient only
    sets them, and gives 0; then a step of the power method renews them every ``interval`` steps.
    Each axis of a leaf has such a basis, unless it is longer than ``longest``, or is the only one
    and ``vectors`` is false. ``mean`` must be linear, as momentum is: its memory turns with them.

    >>> whiten = jn.in_eigenbasis(jn.identity(), jn.chain(jn.mean_square(0.0), jn.root(0.01)))
    >>> g = jnp.array([[30.0, 0.0], [40.0, 0.0]])
    >>> _, state = whiten.update(g, whiten.init(g))
    >>> print(f"{whiten.update(g, state)[0][1, 0]:.2f}")
    0.80
    """
    branches = {"mean": rule_of(mean), "spread": rule_of(spread)}

    def fresh(leaf: jax.Array, bases: Bases) -> Memory:
        return {"bases": bases, **{name: rule.init(leaf) for name, rule in branches.items()}}

    def start(param: jax.Array) -> Memory:
        turns = param.ndim > 1 or vectors
        zeros = tuple(
            jnp.zeros((n, n), param.dtype) if turns and 1 < n <= longest else None
            for n in param.shape
        )
        return fresh(param, Bases(zeros, zeros))  # bases of zeros make the first output 0

    def step(t: jax.Array, old: Memory, g: jax.Array) -> tuple[Memory, jax.Array]:
        grams, q = old["bases"]
        grams = tuple(
            None if gram is None else decay.average(gram, _gram(g, axis))
            for axis, gram in enumerate(grams)
        )
        turned, outputs, new = _rotated(g, q), {}, {"bases": Bases(grams, q)}
        for name, rule in branches.items():
            outputs[name], new[name] = rule.update(turned, old[name], None)

        def renew() -> Memory:
            first, later = lambda: fresh(g, _exact(grams)), lambda: _renewed(new, g.shape)
            return jax.lax.cond(t == 0, first, later)

        memory = when(t % interval == 0, renew, new) if jax.tree.leaves(q) else new
        return memory, _rotated(outputs["mean"] / outputs["spread"], q, back=True)

    whole = timed(lambda t: recurrence(lambda memory, g: step(t, memory, g), start))
    return rule_of(whole)._replace(obstacle=lambda leaves: "")
