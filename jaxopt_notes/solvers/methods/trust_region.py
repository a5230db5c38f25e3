"""Methods that trust a quadratic model within a ball, which adapts to how well it predicts."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import checks, trees
from jaxopt_notes._objective.derivatives import jacobian_of
from jaxopt_notes.linalg import cg
from jaxopt_notes.linalg.dense import ScaledSVD, column_lengths
from jaxopt_notes.solvers.surface import Sample, Surface, direction_rule, search_rule
from jaxopt_notes.transforms.rules import Rule
from jaxopt_notes.transforms.value import piece

_MOST_TRIALS = 30


class Proposal(NamedTuple):
    step: jax.Array
    length: jax.Array  # in the norm of the ball
    fall: jax.Array  # as the model predicts it


def trusted_step(
    surface: Surface, here: Sample, radius: jax.Array, propose: Callable[[jax.Array], Proposal]
) -> tuple[jax.Array, Sample, jax.Array]:
    """Shrink the ball until a step is good. Returns the next radius, the point and the trials."""

    def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        radius, _, trials, _ = carry
        step, length, predicted = propose(radius)
        there = surface.sample(here.x + step)
        fall = here.value - there.value
        by_slopes = -(here.gradient + there.gradient) @ step / 2
        quality = jnp.where(abs(fall) <= here.noise, by_slopes, fall) / predicted
        quality = jnp.where(there.finite | (fall == jnp.inf), quality, jnp.nan)
        radius = jnp.where(quality > 0.75, jnp.maximum(radius, 2 * length), radius)
        radius = jnp.where(quality > 0.25, radius, jnp.fmin(length, radius) / 4)
        return radius, there, trials + 1, (quality > 1e-4) | (there.x == here.x).all()

    start = radius, here, jnp.int32(0), ~here.gradient.any()
    end = jax.lax.while_loop(lambda c: ~c[3] & (c[2] < _MOST_TRIALS), attempt, start)
    moved = end[3] & (end[1].x != here.x).any()
    radius, there = optax.tree.where(moved, end[:2], (radius, here))
    return radius, there, end[2]


@piece
def newton_cg(max_products: Annotated[int, checks.count] = 250) -> Rule:
    """Newton's method without a matrix: conjugate gradients inside a trust region (Steihaug, 1983).

    Each step solves more exactly as the gradient falls, with at most ``max_products`` products.

    https://doi.org/10.1137/0720042

    >>> print(jn.minimize(lambda x: jnp.sum(jnp.cosh(x - 2)), [0, 0], jn.newton_cg()).params)
    [2. 2.]
    """

    def init(x: jax.Array) -> dict[str, jax.Array]:
        return {"radius": trees.nonzero(trees.norm(x)), "steepest": jnp.zeros((), x.dtype)}

    def search(old: Any, surface: Surface, here: Sample, _: jax.Array) -> Any:
        product = surface.curvature(here)[0]
        slope = trees.norm(here.gradient)
        steepest = jnp.maximum(old["steepest"], slope)
        accuracy = jnp.clip(jnp.sqrt(slope / steepest), 1e-4, 0.1)

        def propose(radius: jax.Array) -> Proposal:
            found = cg.solve(product, -here.gradient, accuracy, max_products, radius=radius)
            fall = found.x @ (found.residual - here.gradient) / 2
            return Proposal(found.x, trees.norm(found.x), fall)

        radius, there, trials = trusted_step(surface, here, old["radius"], propose)
        return {"radius": radius, "steepest": steepest}, there, trials

    return search_rule(init, search)


def _linearized(surface: Surface, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The residuals, and the Jacobian's columns for the variables that no bound holds."""
    assert surface.residuals is not None
    residuals, jacobian = jacobian_of(surface.residuals, x)
    return residuals, jnp.where(surface.region.free(x, residuals @ jacobian), jacobian, 0)


@piece
def gauss_newton_direction() -> Rule:
    """The least-squares solution of J·d = r."""

    def step(_: Any, surface: Surface, here: Sample) -> tuple[Any, jax.Array]:
        residuals, jacobian = _linearized(surface, here.x)
        return (), ScaledSVD.of(jacobian).solve(residuals)

    return direction_rule(lambda x: (), step)


@piece
def levenberg_marquardt() -> Rule:
    """Gauss–Newton in a trust region, whose shape follows the Jacobian's columns (Moré, 1978)."""

    def init(x: jax.Array) -> dict[str, jax.Array]:
        return {"radius": jnp.zeros((), x.dtype), "lengths": jnp.zeros_like(x)}

    def search(old: Any, surface: Surface, here: Sample, _: jax.Array) -> Any:
        residuals, jacobian = _linearized(surface, here.x)
        lengths = jnp.maximum(old["lengths"], column_lengths(jacobian))
        columns = ScaledSVD.of(jacobian, lengths)
        along, squares = residuals @ columns.left, columns.values**2

        def damped(damping: jax.Array) -> jax.Array:
            return -columns.values * along / trees.nonzero(squares + damping)

        def propose(radius: jax.Array) -> Proposal:
            def refine(_: Any, damping: jax.Array) -> jax.Array:
                """Newton's method on 1 / length, which is nearly linear in the damping."""
                step = damped(damping)
                length = jnp.linalg.norm(step)
                rate = ((step / length) ** 2 / trees.nonzero(squares + damping)).sum()
                return jnp.fmax(damping + (length / radius - 1) / rate, 0)

            zero = jnp.zeros_like(radius)
            refinements = 10 * (jnp.linalg.norm(damped(zero)) > radius)
            step = damped(jax.lax.fori_loop(0, refinements, refine, zero))
            change = columns.values * step
            fall = -change @ (along + change / 2)
            return Proposal(step @ columns.right / columns.lengths, jnp.linalg.norm(step), fall)

        first = trees.norm(lengths * here.x)
        first = jnp.where(first > 0, first, trees.norm(residuals))
        radius = jnp.where(old["radius"] > 0, old["radius"], first)
        radius, there, trials = trusted_step(surface, here, radius, propose)
        return {"radius": radius, "lengths": lengths}, there, trials

    return search_rule(init, search)
