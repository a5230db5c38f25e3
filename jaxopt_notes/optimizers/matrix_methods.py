"""Optimizers that treat a layer's weights as a matrix, with axes as for ``on_matrices``."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes import transforms as t
from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import abs_square, each, matmul, nonzero
from jaxopt_notes.optimizers._shared import decay_weights, mean, rms, series
from jaxopt_notes.transforms.eigenbasis import gram, rotated
from jaxopt_notes.transforms.matrices import STACKS, USUAL, Axes
from jaxopt_notes.transforms.orthogonal import QUINTIC, Coefficients, Norm
from jaxopt_notes.transforms.rules import LAYERWISE
from jaxopt_notes.transforms.scaling import times
from jaxopt_notes.transforms.settings import (
    Count,
    Decay,
    DType,
    Mask,
    NonNegative,
    Period,
    Real,
    checked,
)
from jaxopt_notes.transforms.value import Link, Transformation, piece


def _on_named_axes(link: Link, axes: Any) -> Link:
    return link if axes is None else t.on_matrices(link, axes)


@checked
def soap(
    learning_rate: NonNegative = 3e-3,
    b1: Decay = 0.95,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
    mask: Mask = None,
    *,
    shampoo_beta: Decay = None,
    precondition_frequency: Period = 10,
    max_precond_dim: Period = 10_000,
    precondition_1d: bool = False,
    axes: Axes = None,
) -> Transformation:
    """SOAP: AdamW in the eigenbases of G·Gᵀ and Gᵀ·G, for each matrix G (Vyas et al., 2024).

    The defaults are the authors'. Those two averages decay by ``shampoo_beta``, or else by β₂, and
    their bases are renewed every ``precondition_frequency`` steps. An axis of length n costs 2n²
    numbers of state, and n³ time for each renewal; one over ``max_precond_dim`` is not rotated.
    Without ``axes``, each axis of a leaf has a basis.

    Args:
        precondition_1d: Whether vectors get a basis too.

    https://arxiv.org/abs/2409.11321

    >>> optimizer, g = jn.soap(1.0, weight_decay=0.0), jnp.array([[2.0, 1.0], [0.0, 0.0]])
    >>> _, state = optimizer.update(g, optimizer.init(g))  # the first step only finds the bases
    >>> print(f"{optimizer.update(g.at[1, 1].set(1.0), state)[0][1, 1]:.2f}")
    -1.34
    """
    decay = b2 if shampoo_beta is None else shampoo_beta
    settings = decay, precondition_frequency, max_precond_dim, precondition_1d, axes is not None
    return series(
        soap=_on_named_axes(t.in_eigenbasis(mean(b1), rms(b2, eps), *settings), axes),
        weight_decay=decay_weights(weight_decay, mask),
        learning_rate=t.learning_rate(learning_rate),
    )


@checked
def muon(
    learning_rate: NonNegative,
    ns_coeffs: Coefficients = QUINTIC,
    ns_steps: Period = 5,
    beta: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: DType = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Norm = "frobenius",
    adam_b1: Decay = 0.9,
    adam_b2: Decay = 0.999,
    adam_eps_root: NonNegative = 0.0,
    adam_weight_decay: NonNegative = 0.0,
    adam_learning_rate: NonNegative = None,
    muon_weight_dimension_numbers: Axes = None,
    consistent_rms: NonNegative = None,
) -> Transformation:
    """Muon: step = −rate·UVᵀ, for the momentum UΣVᵀ of each matrix (Jordan et al., 2024).

    See ``orthogonalize`` and ``scale_by_shape``. Other leaves get AdamW. The arguments are
    optax's; ``muon_weight_dimension_numbers`` also takes the ``axes`` of ``on_matrices``.

    Args:
        ns_coeffs: Those of the Newton–Schulz iteration, or the name of a preset.
        ns_steps: How many steps it takes.
        beta: The decay of the matrices' momentum.
        adaptive: Whether to multiply by the dual norm.
        preconditioning: The norm that scales a matrix first: "frobenius", "spectral", "aol" or
            "schatten".
        adam_b1, adam_b2, adam_eps_root, adam_weight_decay: The setting of AdamW, for the other
            leaves.
        adam_learning_rate: Their rate, if it differs.
        consistent_rms: The root mean square of every matrix's direction, whatever its shape.

    https://kellerjordan.github.io/posts/muon

    >>> optimizer, g = jn.muon(1.0), jnp.diag(jnp.array([100.0, 1.0]))
    >>> print(optimizer.update(g, optimizer.init(g))[0].diagonal().round(1))
    [-0.7 -0.7]
    """
    axes, shared = muon_weight_dimension_numbers, adam_learning_rate is None
    matrices = series(
        momentum=mean(beta, nesterov, mu_dtype),
        orthogonalize=t.orthogonalize(ns_coeffs, ns_steps, eps, preconditioning, adaptive, axes),
        scale_by_shape=t.scale_by_shape(axes, consistent_rms),
        weight_decay=decay_weights(weight_decay, weight_decay_mask),
        learning_rate=None if shared else t.learning_rate(learning_rate),
    )
    others = series(
        adam=t.ratio(mean(adam_b1, nesterov, mu_dtype), rms(adam_b2, eps, adam_eps_root)),
        weight_decay=decay_weights(adam_weight_decay),
        learning_rate=None if shared else t.learning_rate(adam_learning_rate),
    )
    return series(
        partition=t.partition({"muon": matrices, "adam": others}, axes or USUAL),
        learning_rate=t.learning_rate(learning_rate) if shared else None,
    )


def _times_rms_of(target: Any, x: jax.Array) -> jax.Array:
    """Each matrix of a stack, scaled to a root mean square."""
    return x * (target / nonzero(_rms_by_matrix(x)))


def _rms_by_matrix(x: jax.Array) -> jax.Array:
    return trees.sqrt(abs_square(x).mean((1, 2), keepdims=True))


@piece(LAYERWISE)
def by_neuron(decay: Decay, eps: NonNegative, size: NonNegative) -> Link:
    """Divide each output's weights by their running rms, and give each matrix the rms ``size``."""
    spread = t.in_space(
        t.chain(t.momentum(decay), t.root(eps)),
        lambda x, _: abs_square(x).mean(1, keepdims=True),
        lambda root, x: jnp.broadcast_to(root, x.shape),
    )
    return t.chain(t.ratio(t.identity(), spread), t.pointwise(lambda x: _times_rms_of(size, x)))


@checked
def normuon(
    learning_rate: NonNegative,
    b1: Decay = 0.95,
    b2: Decay = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    mask: Mask = None,
    *,
    axes: Axes = None,
) -> Transformation:
    """NorMuon: Muon with steps of equal size for all neurons of a layer (Li et al., 2025).

    A matrix's direction has a root mean square of 0.2, so AdamW's rates suit it. The other leaves
    get Adam, with β₁ = 0.9.

    https://arxiv.org/abs/2510.05491

    >>> optimizer, g = jn.normuon(1.0), jnp.diag(jnp.array([100.0, 1.0]))
    >>> print(optimizer.update(g, optimizer.init(g))[0].diagonal().round(2))
    [-0.28 -0.28]
    """
    polar = t.chain(t.momentum(b1), t.orthogonalize(axes=STACKS), by_neuron(b2, eps, 0.2))
    branches = {"muon": t.on_matrices(polar, axes), "adam": t.ratio(mean(0.9), rms(b2, eps))}
    return series(
        normuon=t.partition(branches, axes or USUAL),
        weight_decay=decay_weights(weight_decay, mask),
        learning_rate=t.learning_rate(learning_rate),
    )


@piece(LAYERWISE)
def inverse_fourth_roots(eps: NonNegative) -> Link:
    """Of each matrix in a stack, over its largest eigenvalue and plus ε."""

    def inverse_root(matrix: jax.Array) -> jax.Array:
        values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(matrix))
        shares = jnp.maximum(values / nonzero(values[-1]), 0) + trees.in_precision_of(eps, values)
        return matmul(vectors * shares**-0.25, vectors.T.conj())

    return t.pointwise(jax.vmap(inverse_root))


@piece(LAYERWISE)
def grafted_shampoo(
    b1: Decay,
    b2: Decay,
    eps: NonNegative,
    matrix_eps: NonNegative,
    interval: Period,
    longest: Count,
) -> Link:
    """L^−¼·m̂·R^−¼ for each matrix, at the length of Adam's direction. Others get that itself."""

    def factors(g: jax.Array, _: Any) -> tuple[Any, ...]:
        fits = (g.ndim == 3 and g.shape[axis] <= longest for axis in (1, 2))
        return tuple(jax.vmap(gram, (0, None))(g, i) if ok else None for i, ok in enumerate(fits))

    def preconditioned(roots: tuple[Any, ...], m: jax.Array) -> jax.Array:
        """A factor that is alone does the work of both."""
        for _ in range(3 - len(jax.tree.leaves(roots)) if m.ndim == 3 else 0):
            m = jax.vmap(rotated)(m, roots)
        return m

    def grafted(shampoo: jax.Array, adam: jax.Array) -> jax.Array:
        has_factor = adam.ndim == 3 and min(adam.shape[1:]) <= longest
        return _times_rms_of(_rms_by_matrix(adam), shampoo) if has_factor else adam

    roots = t.chain(t.momentum(b2), t.every(interval, inverse_fourth_roots(matrix_eps)))
    shampoo = t.in_space(roots, factors, preconditioned, basis=t.recall("mean"))
    adam = t.ratio(t.recall("mean"), rms(b2, eps))
    return t.let(t.parallel(grafted, shampoo=shampoo, adam=adam), mean=mean(b1))


@checked
def shampoo(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.99,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    mask: Mask = None,
    *,
    matrix_eps: NonNegative = 1e-6,
    precondition_frequency: Period = 10,
    max_precond_dim: Count = 2048,
    axes: Axes = None,
) -> Transformation:
    """Shampoo: momentum between the inverse fourth roots of G·Gᵀ and Gᵀ·G (Gupta et al., 2018).

    Each matrix's step is grafted to the length of Adam's, so AdamW's rates suit it (Agarwal et al.,
    2020). The roots are damped by ``matrix_eps`` of the largest eigenvalue, and renewed every
    ``precondition_frequency`` steps. An axis over ``max_precond_dim`` has none.

    https://arxiv.org/abs/1802.09568

    >>> optimizer, g = jn.shampoo(1.0), jnp.diag(jnp.array([10.0, 1.0]))
    >>> print(optimizer.update(g, optimizer.init(g))[0].diagonal().round(2))
    [-1. -1.]
    """
    direction = grafted_shampoo(b1, b2, eps, matrix_eps, precondition_frequency, max_precond_dim)
    return series(
        shampoo=t.on_matrices(direction, axes),
        weight_decay=decay_weights(weight_decay, mask),
        learning_rate=t.learning_rate(learning_rate),
    )


@checked
def kl_shampoo(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.95,
    weight_decay: NonNegative = 0.0,
    mask: Mask = None,
    *,
    precondition_frequency: Period = 10,
    max_precond_dim: Period = 10_000,
    axes: Axes = None,
) -> Transformation:
    """KL-Shampoo: momentum between L^−½ and R^−½ of ``in_kl_basis`` (Lin et al., 2025).

    It needs no grafting and no second moment. Without ``axes``, each axis of a leaf has a factor.

    https://arxiv.org/abs/2509.03378

    >>> optimizer, g = jn.kl_shampoo(0.1), jnp.full((2, 2), 5.0)
    >>> print(optimizer.update(g, optimizer.init(g))[0][0].round(3))
    [-0.1 -0.1]
    """
    direction = t.in_kl_basis(
        mean(b1), None, b2, precondition_frequency, max_precond_dim, stacked=axes is not None
    )
    return series(
        kl_shampoo=_on_named_axes(direction, axes),
        weight_decay=decay_weights(weight_decay, mask),
        learning_rate=t.learning_rate(learning_rate),
    )


@piece(LAYERWISE)
def in_top_subspace(link: Link, rank: Count, interval: Period, scale: Real) -> Link:
    """Run ``link`` on the leading singular vectors of each matrix's longer side, as optax does."""

    def leading(g: jax.Array) -> jax.Array:
        if g.ndim < 3:
            return jnp.zeros(0, g.dtype)
        left, _, right = jnp.linalg.svd(jax.lax.stop_gradient(g), full_matrices=False)
        return (left if g.shape[1] >= g.shape[2] else right.mT.conj())[..., :rank]

    def into(g: jax.Array, p: jax.Array) -> jax.Array:
        if g.ndim < 3:
            return g
        return matmul(p.mT.conj(), g if g.shape[1] >= g.shape[2] else g.mT.conj())

    def back(y: jax.Array, p: jax.Array) -> jax.Array:
        return y if y.ndim < 3 else times(scale)(matmul(p, y))

    def upright(x: jax.Array, like: jax.Array) -> jax.Array:
        return x if x.shape == like.shape else x.mT.conj()

    projected = t.in_space(link, into, back, basis=t.every(interval, t.pointwise(leading)))
    return t.parallel(upright, projected=projected, like=t.identity())


@checked
def galore(
    learning_rate: NonNegative,
    rank: Count = 128,
    update_proj_gap: Period = 200,
    scale: Real = 1.0,
    base_optimizer: Link | None = None,
    weight_decay: NonNegative = 0.0,
    mask: Mask = None,
    weight_dimension_numbers: Axes = None,
) -> Transformation:
    """GaLore: Adam's moments for a low-rank projection of each gradient (Zhao et al., 2024).

    The arguments are optax's. ``base_optimizer`` gives a direction, with no learning rate.

    Args:
        rank: Of the projection.
        update_proj_gap: Steps from one renewal of the projection to the next.
        scale: A factor for the steps of matrices.

    https://arxiv.org/abs/2403.03507

    >>> optimizer, g = jn.galore(0.1, rank=1), jnp.diag(jnp.array([3.0, 1.0]))
    >>> print(abs(optimizer.update(g, optimizer.init(g))[0]).diagonal().round(3))
    [0.1 0. ]
    """
    base = t.ratio(mean(0.9), rms(0.999, 1e-8)) if base_optimizer is None else base_optimizer
    direction = in_top_subspace(base, rank, update_proj_gap, scale)
    return series(
        galore=t.on_matrices(direction, weight_dimension_numbers or _two_axes),
        weight_decay=decay_weights(weight_decay, mask),
        learning_rate=t.learning_rate(learning_rate),
    )


def _two_axes(tree: Any) -> Any:
    """Other leaves only take more memory, so none has to be refused."""
    return each(lambda x: "io" if x.ndim == 2 else None, tree)
