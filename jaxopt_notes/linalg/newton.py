"""The one Newton step, in variables that are scaled to equal curvature."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.results import Status
from jaxopt_notes.linalg import cg
from jaxopt_notes.linalg.dense import ScaledEigh, column_lengths, matrix_of
from jaxopt_notes.linalg.eigen import ROUNDING
from jaxopt_notes.linalg.lanczos import Product, irregular

Purpose = Literal["step", "search", "damped"]
"""What is wanted besides the step: nothing, negative curvature, or the damped step."""

_NEWTON_PRODUCTS = 500
_SEARCH_PRODUCTS = 64  # for negative curvature
_DAMPED_PRODUCTS = 16
_SCALING_PROBES, _SCALING_ROUNDS = 4, 8
SCALING_PRODUCTS = _SCALING_PROBES * _SCALING_ROUNDS
EVEN = 1e3  # rows whose lengths differ by less gain little from scaling, and lose by its noise


class NewtonSystem(NamedTuple):
    """A quadratic model. Its step is ``offset + lift(w)``, where ``product(w) = −gradient``."""

    product: Product
    gradient: jax.Array
    point: jax.Array  # in the coordinates of w, and 0 where that cannot move
    lift: Product = lambda w: w
    offset: Any = 0.0
    offset_decrease: Any = 0.0  # how much the offset lowers the objective


class Newton(NamedTuple):
    """What the Hessian H and the gradient g say, in the coordinates of w."""

    step: jax.Array  # −|H|⁻¹·g, which leads downhill even where H is indefinite
    damped: jax.Array  # the same, held back where curvature is faint; by products, only if wanted
    curvature: jax.Array  # stepᵀ·H·step
    reliable: jax.Array  # whether the step is about right
    singular: jax.Array  # whether some curvature may be lost in rounding
    singular_decrease: jax.Array  # the part of its decrease from there, which may be far too little
    coordinate_steps: jax.Array  # |gᵢ / Hᵢᵢ|, for each variable alone; 0 by products
    curves_down: jax.Array
    lowest: jax.Array  # a direction of least curvature, of length 1 in the scaled variables
    scales: jax.Array  # about 1 / √Hᵢᵢ, and 0 for a row of zeros
    sensitivity: jax.Array  # |H|·|point|: how g responds to a relative change of the point
    products: jax.Array


def solve(system: NewtonSystem, eps: float, purpose: Purpose, dense: bool) -> Newton:
    """``eps`` is the error of the products."""
    found = _by_matrix(system, eps) if dense else _by_products(system, eps, purpose)
    return found._replace(curves_down=found.curves_down & (purpose == "search"))


def _by_matrix(system: NewtonSystem, eps: float) -> Newton:
    matrix = matrix_of(system.product, system.gradient)
    modes = ScaledEigh.of(matrix, eps)
    zero, used = ROUNDING * modes.rounding, matrix.any(1)
    # A mix of all the ways down breaks every symmetry at once.
    mix = jnp.where(modes.values <= jnp.maximum(modes.values[0], -zero), irregular(matrix[0]), 0)
    step, flat = -modes.solve_unsigned(system.gradient), abs(modes.values) <= zero
    slopes = flat * (modes.vectors @ system.gradient)
    return Newton(
        step=step,
        damped=-modes._replace(rounding=eps ** (1 / 3)).solve_unsigned(system.gradient),
        curvature=step @ (matrix @ step),
        reliable=jnp.isfinite(step).all(),
        singular=flat.sum() > (~used).sum(),
        singular_decrease=slopes @ (slopes / jnp.maximum(abs(modes.values), modes.rounding)) / 2,
        coordinate_steps=abs(system.gradient / jnp.diag(matrix)),
        curves_down=modes.values[0] < -zero,
        lowest=used * (mix / abs(mix).max() @ modes.vectors),
        scales=used * modes.scales,
        sensitivity=abs(matrix) @ abs(system.point),
        products=jnp.int32(step.size),
    )


def row_lengths(product: Product, weights: jax.Array, seed: Any = 0, dense: bool = False) -> Any:
    """The lengths of the rows of A·diag(weights): exactly, or roughly from a few products.

    Iterations must vary the ``seed``, or the error of each estimate compounds.
    """
    if dense:
        return column_lengths(jax.vmap(product)(jnp.diag(weights)))

    def add(probe: jax.Array, lengths: jax.Array) -> jax.Array:
        return jnp.hypot(lengths, product(weights * signs(weights, probe + _SCALING_PROBES * seed)))

    zeros = jnp.zeros(jax.eval_shape(product, weights).shape, weights.dtype)
    return jax.lax.fori_loop(0, _SCALING_PROBES, add, zeros) / _SCALING_PROBES**0.5


def signs(like: jax.Array, index: Any = 0) -> jax.Array:
    """Irregular numbers near ±1. Their sizes differ, so that no two cancel."""
    noise = irregular(like, index)
    return jnp.where(noise < 0, -0.75, 0.75) + noise / 2


def equilibrate_product(product: Product, like: jax.Array) -> tuple[jax.Array, ...]:
    """A diagonal D that evens the rows of D·A·D (Ruiz, 2001), their lengths, and the products.

    If the rows are about even as they are, D is a multiple of the identity.
    """

    def refine(carry: Any) -> Any:
        scales, _, rounds, _ = carry
        lengths = scales * row_lengths(product, scales, rounds)
        longest = trees.nonzero(lengths.max())
        uneven = ((lengths > 0) & (lengths < longest / EVEN)).any()
        divisors = jnp.where(uneven & (lengths > 0), lengths, longest)
        return scales * jax.lax.rsqrt(divisors), lengths / divisors, rounds + 1, uneven

    start = jnp.ones_like(like), like, jnp.int32(0), jnp.array(True)
    end = jax.lax.while_loop(lambda c: c[3] & (c[2] < _SCALING_ROUNDS), refine, start)
    return end[0], end[1], end[2] * _SCALING_PROBES


def _by_products(system: NewtonSystem, eps: float, purpose: Purpose) -> Newton:
    """Conjugate gradients for the step, and from an irregular vector for the search.

    Until it meets negative curvature, the residual keeps its component along any direction that
    has some. So a residual below what the start holds of each direction shows that there is none.
    """
    scales, lengths, products = equilibrate_product(system.product, system.gradient)
    gradient = scales * system.gradient

    def run(job: tuple[jax.Array, ...]) -> cg.Solution:
        b, damping, tolerance, most, unsigned = job

        def shifted(v: jax.Array) -> jax.Array:
            return scales * system.product(scales * v) + damping * v

        return cg.solve(shifted, b, tolerance, most, unsigned=unsigned)

    jobs: list[tuple[Any, ...]] = [(-gradient, eps, eps ** (1 / 3), _NEWTON_PRODUCTS, True)]
    if purpose == "search":
        jobs += [(irregular(gradient), eps, 1e-3 / gradient.size**0.5, _SEARCH_PRODUCTS, False)]
    if purpose == "damped":
        jobs += [(-gradient, eps ** (1 / 3), 0.01, _DAMPED_PRODUCTS, True)]
    found = jax.lax.map(run, jax.tree.map(lambda *parts: jnp.array(parts), *jobs))

    finite = (found.code != Status.NON_FINITE).all() & jnp.isfinite(scales).all()
    lowest = found.direction[-1] * (lengths > 0)
    return Newton(
        step=jnp.where(finite, scales * found.x[0], jnp.nan),
        damped=scales * found.x[-1 if purpose == "damped" else 0],
        curvature=found.bend[0],
        reliable=finite & (trees.norm(found.residual[0]) <= 0.1 * trees.norm(gradient)),
        singular=jnp.array(True),
        singular_decrease=jnp.zeros_like(found.bend[0]),
        coordinate_steps=jnp.zeros_like(gradient),
        curves_down=found.curvature[-1] < -ROUNDING * eps * found.scale.max(),
        lowest=scales * lowest / trees.nonzero(trees.norm(lowest)),
        scales=jnp.where(lengths > 0, scales * jax.lax.rsqrt(lengths), 0),
        sensitivity=row_lengths(system.product, system.point),
        products=products + _SCALING_PROBES + found.steps.sum(dtype=jnp.int32),
    )
