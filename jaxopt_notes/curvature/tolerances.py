"""What counts as negligible, and why. No default has units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes.linalg.eigen import ROUNDING
from jaxopt_notes.linalg.lanczos import resolution

MISS_PROBABILITY = 1e-6
"""The largest chance with which a random start may have hidden an eigenvalue from a verdict."""

SETTLED = 1e-2
"""The relative residual at which an extreme eigenvalue has its sign and two digits."""

ACCURATE = 0.03
"""Of an end of the spectrum: how far beyond the reported value it may lie."""

REMAINING_STEPS = 4
"""In Newton steps, how far a critical point may be: that of x⁴ is three away."""

STEEP = 4
"""Times the largest gradient that a stationary point can have: ‖H‖ may be underestimated."""

PROBE_MARGIN = 64
"""A probe changes f by this many predicted decreases, so it is 8 Newton steps long: well beyond
the critical point, where no error in x explains what it finds."""

ONE_SIDED = 3
"""By how many of a probe's steps f must stay level for longer on one side: 64 times as far."""

VISIBLE = 1e-3
"""Of f: a change in its third digit, which a variable that matters can make."""

DRIFT = 0.01
"""Of a variable's travel: no run that converges covers this much without lowering f."""

FAR = 4
"""Times an earlier distance: more than overshooting and coming back explains."""

UNEVEN = 4
"""A smaller ratio between the scales of the variables hides little more than rounding does."""


class Tolerances(NamedTuple):
    """For one precision. Each is a share of something that the problem itself supplies."""

    eps: float  # one rounding error
    step: Any
    """Of a Newton step, relative to each variable."""
    curvature: Any = None
    """The user's own limit for an eigenvalue that counts as 0."""
    gradient: Any = None
    """The user's own limit for the gradient's norm at a stationary point."""

    @classmethod
    def for_solving(cls, x: jax.Array, step: Any = None) -> "Tolerances":
        """A solver takes the Newton step that it has judged, which doubles the digits."""
        given = cls.for_judging(x)
        return cls(given.eps, min(given.half_digits, given.step) if step is None else step)

    @classmethod
    def for_judging(cls, x: jax.Array, step: Any = None, eps: float | None = None) -> "Tolerances":
        """A given point may come from print: six digits pass, or two thirds of float32's."""
        eps = eps or float(jnp.finfo(x.dtype).eps)
        return cls(eps, max(eps ** (2 / 3), 1e-6) if step is None else step)

    @property
    def extreme(self) -> float:
        """A rounding of a rounding: where shrinking toward 0 ends, and inversely, growing."""
        return self.eps**2

    @property
    def vanishing(self) -> float:
        """Of a value, relative to a larger one: far below its rounding, yet visible in slopes."""
        return self.eps**1.5

    @property
    def noise(self) -> float:
        """Of a value: a smaller change may be rounding error."""
        return 8 * self.eps

    @property
    def rounding(self) -> float:
        """Of a sum, relative to its terms: a few operations, each with an error of its own."""
        return ROUNDING * self.eps

    @property
    def decrease(self) -> Any:
        """Of a value: the most that a negligible step, or rounding, changes it by."""
        return self.noise + self.step**2

    @property
    def residual(self) -> float:
        """Of a linear system: about what iteration reaches with a moderate condition number."""
        return self.eps**0.75

    @property
    def cancellation(self) -> float:
        """Of a value, if terms cancel inside the function and take a third of the digits."""
        return self.eps ** (2 / 3)

    @property
    def first_order(self) -> float:
        """Of the residuals of a method that gains digits at a steady rate, without Newton steps."""
        return self.eps**0.6

    @property
    def half_digits(self) -> float:
        """Of anything whose square matters: below this, the square is lost in rounding."""
        return self.eps**0.5

    @property
    def degenerate(self) -> float:
        """Of the way to a minimum like that of x⁴: its curvature is lost in rounding this close."""
        return self.eps ** (1 / 3)

    @property
    def feasibility(self) -> Any:
        """Of a constraint, relative to its terms. The value errs in first order with it."""
        return jnp.minimum(self.step**1.5, 1e-6) + self.rounding

    @property
    def conflict(self) -> float:
        """In allowed violations: one that losing a quarter of the digits would not explain."""
        return self.eps**-0.25

    def is_visible(self, change: jax.Array, value: jax.Array, rounding: jax.Array) -> jax.Array:
        """Whether a change of f shows in its leading digits, unless it takes f all the way to 0.

        A point that is right to six digits does not leave the third digit of its value wrong.
        """
        least = self.step**0.5 * abs(value) + rounding
        return (change > least) & (abs(value) - change > least)

    def zero_eigenvalue(self, scale: jax.Array, asymmetry: jax.Array) -> jax.Array:
        """The size below which one may be rounding error, or the noise that asymmetry reveals."""
        if self.curvature is not None:
            return jnp.maximum(self.curvature, resolution(scale, self.eps))
        return ROUNDING * resolution(scale, self.eps) + 4 * asymmetry
