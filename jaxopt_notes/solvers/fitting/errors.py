"""Standard errors from a Hessian, to the digits that a design matrix would give."""

import jax
import jax.numpy as jnp

from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg.dense import ScaledEigh, matrix_of
from jaxopt_notes.linalg.eigen import ROUNDING, eigh
from jaxopt_notes.linalg.newton import signs
from jaxopt_notes.solvers.surface import Surface


def deviations(surface: Surface, x: jax.Array) -> jax.Array:
    """The roots of the diagonal of H⁻¹; infinite for a variable that H leaves open.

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

    step = first._replace(rounding=tolerances.degenerate).solve_unsigned(gradient)
    beside = x * (1 + 4 * jnp.finfo(x.dtype).eps * signs(x)) - step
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
    found = jnp.linalg.norm(jnp.sqrt(inverses)[:, None] * modes / first.scales, axis=0)
    return jnp.where(left_open, jnp.inf, found * first.scales) + 0 * values[0]
