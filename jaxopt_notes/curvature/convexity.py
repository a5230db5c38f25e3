"""Looking for a point where a function is not convex."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxopt_notes._core import checks, inputs, trees
from jaxopt_notes._core.checks import Seed
from jaxopt_notes._core.results import result
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Path, Tree, each
from jaxopt_notes._objective.calling import Loss
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes._objective.parameters import as_parameters
from jaxopt_notes.curvature.products import InProgram
from jaxopt_notes.linalg import eigen, lanczos, stochastic
from jaxopt_notes.linalg.dense import is_dense

_PRODUCTS_PER_SAMPLE = 64


@result
class Convexity:
    """The outcome of ``check_convexity``.

    >>> found = jn.check_convexity(jnp.sin, -3.0, 3.0)
    >>> print(found.refuted, 0 < found.witness < 3)
    True True
    """

    refuted: jax.Array
    """Whether a point was found where convexity fails. If not, nothing is proven."""
    witness: Tree
    """That point; or else the one with the least curvature."""
    strong_convexity: jax.Array
    """The smallest eigenvalue seen. The true constant can only be lower."""
    smoothness: jax.Array
    """The largest absolute eigenvalue seen. The true constant can only be higher."""
    samples: jax.Array
    """How many points had a finite value and Hessian."""
    skipped: jax.Array
    """How many did not."""

    def _describe(self) -> str:
        skipped = f"\n  {self.skipped} samples were NaN or infinite." if self.skipped else ""
        if self.refuted:
            return f"Not convex: it curves down, or lies above a chord, at .witness.{skipped}"
        return (
            f"Convexity did not fail at {self.samples} samples, but samples prove nothing.\n"
            f"  strong convexity  at most {self.strong_convexity:.4g}\n"
            f"  smoothness        at least {self.smoothness:.4g}{skipped}"
        )


def check_convexity(
    f: Loss,
    lower: Tree,
    upper: Tree,
    data: Tree = None,
    batch_size: int | None = None,
    *,
    args: Any = (),
    only: Selection = None,
    mesh: Mesh | None = None,
    samples: int = 256,
    seed: Seed = 0,
) -> Convexity:
    """Test ``f`` at random points of the box between two trees shaped like its parameters.

    Each sample takes the extreme eigenvalues of the Hessian, and compares f with a chord through
    the point, which also finds kinks that bend the wrong way.

    Args:
        lower, upper: The corners of the box.
        samples: How many points to try.

    >>> print(jn.check_convexity(jnp.cos, 0, 4).refuted)
    True
    """

    def check(path: Path, low: Any, high: Any) -> None:
        trees.check_shape(path, "upper corner", high, low)
        if trees.is_float(low):
            checks.non_negative(f"upper − lower at leaf '{trees.name_of(path)}'", (high - low).real)

    inputs.check_labels(inputs.label_axes(lower, "lower") + inputs.label_axes(upper, "upper"))
    upper = as_parameters(upper)
    jax.tree.map_with_path(check, as_parameters(lower), upper)
    objective = Objective.of(f, lower, data, batch_size, args=args, only=only, mesh=mesh)
    count, key = checks.count("samples", samples), checks.as_key("seed", seed)
    refuted, witness, *rest = _sample(
        objective, each(lambda _, x: x, objective.params, upper), count, key
    )
    return Convexity(refuted, objective.whole(witness), *rest)


@analysis
def _sample(objective: Objective, upper: Tree, samples: int, key: jax.Array) -> tuple[Any, ...]:
    low, high, eps = objective.point, objective.flat(upper), objective.eps

    def chord(key: jax.Array) -> jax.Array:
        """Two random points with their midpoint between them."""
        a, b = low + (high - low) * jax.random.uniform(key, (2, low.size), low.dtype)
        return jnp.stack([a, (a + b) / 2, b])

    def examine(key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        points = chord(key)
        moved = objective.with_model(objective.tree(points[0]), objective.state)
        matrix = InProgram(moved, jax.random.fold_in(key, 1))
        if is_dense(low.size, _PRODUCTS_PER_SAMPLE):
            values, _ = eigen.eigh(matrix.dense())
        else:
            values, _ = stochastic.gauss_rules(
                stochastic.tridiagonals(matrix, _PRODUCTS_PER_SAMPLE, 1)
            )
        return values.min(), abs(values).max(), jax.lax.map(objective.value, points)

    keys = jax.random.split(key, samples)
    smallest, scales, heights = jax.lax.map(examine, keys)
    finite = jnp.isfinite(scales)
    bent = smallest < -4 * eigen.ROUNDING * lanczos.resolution(scales, eps)
    excess = heights[:, 1] - (heights[:, 0] + heights[:, 2]) / 2
    # The values' rounding is judged by the largest anywhere, and by that of the points themselves.
    reach = trees.norm(jnp.maximum(abs(low), abs(high)))
    spread = jnp.nanmax(jnp.where(jnp.isfinite(heights), abs(heights), 0))
    noise = eigen.ROUNDING * eps * spread * (4 + reach / trees.nonzero(trees.norm(high - low)))
    kinked = jnp.isfinite(excess) & (excess > noise)

    by_chord = kinked.any() & ~bent.any()
    flattest = jnp.where(finite & (bent | ~bent.any()), smallest, jnp.inf).argmin()
    chosen = jnp.where(by_chord, jnp.where(kinked, excess, 0).argmax(), flattest)
    witness = objective.tree(chord(keys[chosen])[by_chord.astype(int)])
    estimates = jnp.nanmin(smallest), jnp.nanmax(scales), finite.sum(), (~finite).sum()
    return bent.any() | kinked.any(), witness, *estimates
