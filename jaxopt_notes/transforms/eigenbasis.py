"""An adaptive method run along the principal axes of each leaf's gradients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees, xla_cpu
from jaxopt_notes._core.trees import each, matmul
from jaxopt_notes.transforms.algebra import recurrence, timed
from jaxopt_notes.transforms.rules import LAYERWISE, Rule, squarable, when
from jaxopt_notes.transforms.scaling import root_of
from jaxopt_notes.transforms.settings import Decay, Flag, Forgetting, Period
from jaxopt_notes.transforms.value import Link, piece, rule_of

ByAxis = tuple[Any, ...]
"""An entry for each axis of a leaf: ``None`` for an axis that is left as it is."""
Memory = dict[str, Any]

_DAMPING = 1e-6  # of the mean eigenvalue: less is rounding error in float32


class Bases(NamedTuple):
    """For each axis, the moving average of G·Gᴴ, and its eigenvectors as columns.

    Those of ``in_kl_basis`` hold that average in the coordinates of the eigenvectors.
    """

    grams: ByAxis
    vectors: ByAxis


def gram(x: jax.Array, axis: int) -> jax.Array:
    others = [i for i in range(x.ndim) if i != axis]
    return jnp.tensordot(x, x.conj(), (others, others), precision="highest")


def rotated(x: jax.Array, vectors: ByAxis, back: bool = False) -> jax.Array:
    """The coordinates of x in the bases, or with ``back`` the array that has coordinates x."""
    for axis, q in enumerate(vectors):
        if q is not None:
            q, side = (q, 1) if back else (q.conj(), 0)
            if axis == 0:  # either order gives the same numbers; this one needs no transpose
                x = jnp.tensordot(q, x, (side, 0), precision="highest")
            else:
                x = jnp.moveaxis(jnp.tensordot(x, q, (axis, side), precision="highest"), -1, axis)
    return x


def _power_step(image: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Eigenvectors after one step of the power method, and the old column that each comes from."""
    order = jnp.argsort(-values.real)
    return xla_cpu.orthonormalized(jax.lax.stop_gradient(image)[:, order]), order


def _moved(state: Any, shape: tuple[int, ...], move: Callable[[jax.Array], jax.Array]) -> Any:
    return jax.tree.map(lambda x: move(x).astype(x.dtype) if x.shape == shape else x, state)


def _reordered(x: jax.Array, orders: ByAxis) -> jax.Array:
    for axis, order in enumerate(orders):
        x = x if order is None else jnp.take(x, order, axis, mode="clip")
    return x


def _by_leaf(
    step: Callable[[jax.Array, Memory, jax.Array], tuple[Memory, jax.Array]],
    start: Callable[[jax.Array], Memory],
    branches: dict[str, Rule],
    stacked: bool,
) -> Rule:
    def mapped(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: (jax.vmap(fn) if stacked and args[-1].ndim == 3 else fn)(*args)

    def compressible(state: Any) -> list[Any]:
        memories = jax.tree.leaves(
            state, lambda x: isinstance(x, dict) and isinstance(x.get("bases"), Bases)
        )
        found = (
            (rule, x[name])
            for x in memories
            if isinstance(x, dict)
            for name, rule in branches.items()
        )
        return [part for rule, memory in found for part in rule.compressible(memory)]

    rule = rule_of(timed(lambda t: recurrence(mapped(functools.partial(step, t)), mapped(start))))
    return rule._replace(
        update=lambda g, *rest, **extra: rule.update(
            squarable(g, branches.values()), *rest, **extra
        ),
        compressible=compressible,
    )


@piece(LAYERWISE)
def in_eigenbasis(
    mean: Link,
    spread: Link,
    decay: Decay = 0.95,
    interval: Period = 10,
    longest: Period = 10_000,
    vectors: Flag = False,
    stacked: Flag = False,
) -> Rule:
    """Q_L·(mean(G′) / spread(G′))·Q_Rᵀ for G′ = Q_Lᵀ·G·Q_R: the heart of SOAP (Vyas et al., 2024).

    Q_L and Q_R hold the eigenvectors of moving averages of G·Gᵀ and Gᵀ·G. The first gradient only
    sets them, and gives 0; then a step of the power method renews them every ``interval`` steps.
    Each axis of a leaf has such a basis, unless it is longer than ``longest``, or is the only one
    and ``vectors`` is false. ``mean`` must be linear, as momentum is: its memory turns with them.
    With ``stacked``, a leaf with three axes is a stack of matrices, as ``on_matrices`` gives it.

    Args:
        mean: The link for the numerator.
        spread: The link for the denominator.

    https://arxiv.org/abs/2409.11321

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
        grams = tuple(x if x is None else decay.average(x, gram(g, i)) for i, x in enumerate(grams))
        turned, outputs, new = rotated(g, q), {}, {"bases": Bases(grams, q)}
        for name, rule in branches.items():
            outputs[name], new[name] = rule.update(turned, old[name], None)

        def first() -> Memory:
            return fresh(
                g,
                Bases(
                    grams,
                    each(lambda x: jnp.linalg.eigh(x)[1][:, ::-1], jax.lax.stop_gradient(grams)),
                ),
            )

        def renew() -> Memory:
            return jax.lax.cond(t == 0, first, lambda: _renewed(new, g.shape))

        memory = when(t % interval == 0, renew, lambda: new) if jax.tree.leaves(q) else new
        return memory, rotated(outputs["mean"] / outputs["spread"], q, back=True)

    return _by_leaf(step, start, branches, stacked)


def _renewed(memory: Memory, shape: tuple[int, ...]) -> Memory:
    """A leaf's memory in better bases. Means turn; magnitudes can only follow their columns."""
    grams, old = memory["bases"]
    found = [
        (None, None) if q is None else _power_step(image, (q.conj() * image).sum(0))
        for q, image in zip(old, each(matmul, grams, old), strict=True)
    ]
    new, orders = zip(*found, strict=True)

    return {
        "bases": Bases(grams, new),
        "mean": _moved(memory["mean"], shape, lambda x: rotated(rotated(x, old, back=True), new)),
        "spread": _moved(memory["spread"], shape, lambda x: _reordered(x, orders)),
    }


@piece(LAYERWISE)
def in_kl_basis(
    mean: Link,
    spread: Link | None = None,
    decay: Decay = 0.95,
    interval: Period = 10,
    longest: Period = 10_000,
    stacked: Flag = False,
) -> Rule:
    """``in_eigenbasis``, with factors that fit the gradients' covariance best (Lin et al., 2025).

    They average G·R⁻¹·Gᵀ and Gᵀ·L⁻¹·G, which minimizes a Kullback–Leibler divergence. Without a
    ``spread``, the divisor is the root of their eigenvalues' products: KL-Shampoo. With one it is
    KL-SOAP.

    Args:
        mean: The link for the numerator.

    https://arxiv.org/abs/2509.03378

    >>> whiten, g = jn.in_kl_basis(jn.identity()), jnp.full((2, 2), 5.0)
    >>> print(whiten.update(g, whiten.init(g))[0][0].round(3))
    [1. 1.]
    """
    branches = {"mean": rule_of(mean)} | ({} if spread is None else {"spread": rule_of(spread)})

    def start(param: jax.Array) -> Memory:
        turns = (param.ndim > 1 and 1 < n <= longest for n in param.shape)
        eyes = tuple(
            jnp.eye(n, dtype=param.dtype) if ok else None
            for n, ok in zip(param.shape, turns, strict=True)
        )
        memory: Memory = {"bases": Bases(each(jnp.zeros_like, eyes), eyes)}
        if spread is None:
            memory["square"] = jnp.zeros(
                () if any(x is not None for x in eyes) else param.shape, param.real.dtype
            )
        return memory | {name: rule.init(param) for name, rule in branches.items()}

    def step(t: jax.Array, old: Memory, g: jax.Array) -> tuple[Memory, jax.Array]:
        grams, q = old["bases"]
        turned, outputs = rotated(g, q), {}
        grams = tuple(
            x if x is None else decay.average(x, gram(turned * _whitening(grams, skip=i), i))
            for i, x in enumerate(grams)
        )
        new: Memory = {"bases": Bases(grams, q)}
        for name, rule in branches.items():
            outputs[name], new[name] = rule.update(turned, old[name], None)
        if spread is None:
            new["square"], outputs["spread"] = _kronecker_spread(
                old["square"], turned, grams, decay, t
            )
        memory = new
        if jax.tree.leaves(q):
            memory = when(t % interval == 0, lambda: _turned(new, g.shape), lambda: new)
        return memory, rotated(outputs["mean"] / outputs["spread"], q, back=True)

    return _by_leaf(step, start, branches, stacked)


def _whitening(grams: ByAxis, skip: int | None = None) -> Any:
    """The inverse roots of the eigenvalues, each over their mean, multiplied along the axes."""
    factor: Any = 1.0
    for axis, x in enumerate(grams):
        if x is not None and axis != skip:
            values = abs(jnp.diag(x).real)
            shares = jnp.where(values.any(), values / trees.nonzero(values.mean()) + _DAMPING, 1)
            factor *= jax.lax.rsqrt(shares).reshape(-1, *[1] * (len(grams) - axis - 1))
    return factor


def _kronecker_spread(
    old: jax.Array, turned: jax.Array, grams: ByAxis, decay: Forgetting, t: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The mean square of the whitened gradients, and the divisor. Without bases that is Adam's."""
    whitening = _whitening(grams)
    squares = trees.abs_square(turned * whitening)
    new = decay.average(old, squares if old.shape == squares.shape else squares.mean())
    weight = -jnp.expm1((t.astype(new.dtype) + 1) * jnp.log1p(-decay.rest))
    return new, root_of(new / trees.in_precision_of(weight, new), 0.0) / whitening


def _turned(memory: Memory, shape: tuple[int, ...]) -> Memory:
    """``_renewed``, for factors in the coordinates of their bases."""
    grams, old = memory["bases"]
    found = [(None, None) if x is None else _power_step(x, jnp.diag(x)) for x in grams]
    turns, orders = zip(*found, strict=True)
    bases = Bases(
        each(lambda x, turn: matmul(turn.T.conj(), matmul(x, turn)), grams, turns),
        each(matmul, old, turns),
    )
    new = memory | {
        "bases": bases,
        "mean": _moved(memory["mean"], shape, lambda x: rotated(x, turns)),
    }
    if "spread" in memory:
        new["spread"] = _moved(memory["spread"], shape, lambda x: _reordered(x, orders))
    return new
