"""Losses that resist outliers: a residual r costs C²·ρ(r²/C²) / 2, as in SciPy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks

# Each is ρ(z) / z, for z above rounding. At 0 that tends to 1.
_RATIOS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "soft_l1": lambda z: 2 / (1 + jnp.sqrt(1 + z)),
    "huber": lambda z: jnp.where(z <= 1, 1, (2 * jnp.sqrt(z) - 1) / z),
    "cauchy": lambda z: jnp.log1p(z) / z,
    "arctan": lambda z: jnp.arctan(z) / z,
}


class Robust(NamedTuple):
    name: str
    scale: Any

    @classmethod
    def of(cls, loss: str, f_scale: Any) -> "Robust | None":
        checks.one_of("loss", loss, ["linear", *_RATIOS])
        scale = checks.positive("f_scale", f_scale)
        return None if loss == "linear" else cls(loss, scale)

    def softened(self, r: jax.Array) -> jax.Array:
        """Residuals whose squares are the losses, so that least squares minimizes those."""
        z = jnp.square(r / self.scale)
        is_small = z < jnp.finfo(r.dtype).eps
        return r * jnp.where(is_small, 1, jnp.sqrt(_RATIOS[self.name](jnp.where(is_small, 1, z))))

    def influence(self, r: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The slope ψ of the loss at each residual, and the mean of ψ′ if that is positive."""
        slopes = jax.grad(lambda r: jnp.square(self.softened(r)).sum() / 2)
        psi, curvatures = jax.jvp(slopes, (r,), (jnp.ones_like(r),))
        return psi, jnp.maximum(curvatures.mean(), 0)
