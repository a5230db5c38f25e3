"""Standard errors and covariances, from a Jacobian or from a Hessian."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg.dense import ScaledEigh, ScaledSVD, matrix_of
from jaxopt_notes.linalg.eigen import ROUNDING, eigh
from jaxopt_notes.linalg.newton import signs
from jaxopt_notes.solvers.surface import Surface


class Uncertainty(NamedTuple):
    """A covariance matrix in two parts, so that no square of a small error has to be formed."""

    errors: jax.Array  # infinite for a variable that the data leave open
    correlation: jax.Array

    @classmethod
    def of(cls, errors: jax.Array, root: jax.Array) -> "Uncertainty":
        """For any scaling of its columns, rootᵀ·root is the covariance."""
        root /= trees.nonzero(jnp.linalg.norm(root, axis=0))
        return cls(errors, root.T @ root)

    @property
    def covariance(self) -> jax.Array:
        products = self.errors * self.errors[:, None]
        return jnp.where(
            jnp.isinf(self.errors + self.errors[:, None]), jnp.inf, products * self.correlation
        )

    def if_solved(self, success: jax.Array) -> "Uncertainty":
        return self._replace(errors=jnp.where(success, self.errors, jnp.nan))


def from_jacobian(columns: ScaledSVD, spread: Any) -> Uncertainty:
    """spread²·(JᵀJ)⁻¹."""
    deviations = columns.deviations()
    errors = jnp.where(jnp.isinf(deviations), jnp.inf, spread * deviations)
    return Uncertainty.of(errors, columns.inverses[:, None] * columns.right)


def from_hessian(surface: Surface, x: jax.Array) -> Uncertainty:
    """H⁻¹, to the digits that a design matrix would give.

    Forming H squares the condition number of the model behind it. So the first H only supplies a
    basis in which it is about the identity, and the products are taken again along that. Taking
    them a third time, a rounding away, shows which curvatures are real.
    """
    gradient, product, eps = surface.derivatives(x)
    tolerances = Tolerances.for_judging(x, eps=eps)
    first = ScaledEigh.of(matrix_of(product, x), eps)
    basis = first.vectors * jax.lax.rsqrt(jnp.maximum(abs(first.values), first.rounding))[:, None]

    def whitened(job: tuple[jax.Array, jax.Array]) -> jax.Array:
        point, factor = job
        product = surface.derivatives(point)[1]
        return matrix_of(lambda v: basis @ product(factor * v @ basis), x) / factor

    gradient = surface.region.projected_gradient(x, gradient)
    step = first._replace(rounding=tolerances.degenerate).solve_unsigned(gradient)
    beside = surface.region.project(x * (1 + 4 * jnp.finfo(x.dtype).eps * signs(x)) - step)
    jobs = jnp.stack([x, beside]), jnp.array([1, 0.7], x.dtype)
    matrix, nearby = jax.lax.map(whitened, jobs)
    values, vectors = eigh(matrix)
    noise, modes = abs(vectors @ (nearby - matrix) @ vectors.T), vectors @ basis
    firm = values > ROUNDING * jnp.diag(noise) + tolerances.half_digits
    inverses = jnp.where(firm, 1 / values, 0)

    # An open mode may add any variance to a variable, unless only rounding has mixed it in.
    lengths = jnp.linalg.norm(modes / first.scales, axis=1)
    mixing = (noise + first.rounding * lengths * lengths[:, None]) * inverses @ abs(modes)
    left_open = (~firm[:, None] & (abs(modes) > 4 * mixing)).any(0)
    root = jnp.sqrt(inverses)[:, None] * modes / first.scales
    errors = jnp.where(left_open, jnp.inf, jnp.linalg.norm(root, axis=0) * first.scales)
    return Uncertainty.of(errors + 0 * values[0], root)
