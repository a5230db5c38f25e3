"""The report on a point: its kind, the evidence, and what to do next."""

import enum

import jax
import jax.numpy as jnp

from jaxopt_notes._core.results import Status, member, result
from jaxopt_notes._core.trees import Tree


class Kind(enum.IntEnum):
    """What a point is.

    >>> [jn.classify(jnp.cos, x).kind.name for x in (0.0, 1.0, jnp.pi)]
    ['MAXIMUM', 'NOT_STATIONARY', 'MINIMUM']
    """

    MINIMUM = 0
    """Stationary, and all eigenvalues of the Hessian are positive."""
    MAXIMUM = 1
    """Stationary, and all are negative."""
    SADDLE = 2
    """Stationary, with eigenvalues of both signs."""
    DEGENERATE = 3
    """Stationary; some are zero and the others have one sign, so second derivatives cannot tell."""
    NOT_STATIONARY = 4
    """The gradient is not small."""
    UNDETERMINED = 5
    """The budget ran out, or the loss is not finite."""


_VERDICTS = {
    Kind.MINIMUM: "A local minimum: the loss curves up in every direction.",
    Kind.MAXIMUM: "A local maximum: the loss curves down in every direction.",
    Kind.SADDLE: "A saddle: the loss curves up in some directions and down in others.",
    Kind.DEGENERATE: "Degenerate: the loss is flat in some direction, so curvature cannot tell.",
    Kind.NOT_STATIONARY: "Not stationary: the gradient is not small.",
    Kind.UNDETERMINED: "Undetermined: the eigenvalues have not converged.",
}
_NEXT_STEPS = {
    Kind.MINIMUM: "for a lower loss, start elsewhere or change the model.",
    Kind.DEGENERATE: "look at the loss along .direction with plots.loss_slice.",
    Kind.NOT_STATIONARY: "train on; if the loss only jitters, lower the rate or enlarge the batch.",
    Kind.UNDETERMINED: "raise max_products, or use method='dense' or float64.",
}


@result
class Point:
    """The outcome of ``classify``.

    >>> point = jn.classify(jnp.cos, 0.0)
    >>> print(point.smallest, point.gradient_norm, point.index)
    -1.0 0.0 1
    """

    code: jax.Array
    value: jax.Array
    """The loss."""
    gradient_norm: jax.Array
    smallest: jax.Array
    """The smallest eigenvalue."""
    largest: jax.Array
    """The largest eigenvalue."""
    direction: Tree
    """A unit vector with curvature ``smallest`` that does not point uphill."""
    tolerance: jax.Array
    """If ``smallest`` is within this of 0, it counts as 0."""
    confidence: jax.Array
    """One minus the chance that the random start hid an eigenvalue that changes the verdict."""
    products: jax.Array
    index: jax.Array | None
    """On the dense path, the number of negative eigenvalues."""
    positive_share: jax.Array | None
    """On the dense path, the fraction of the eigenvalues that are positive."""
    accurate: jax.Array
    """For each of the two, whether it is right to 3%. If not, the true one may lie farther out."""

    @property
    def kind(self) -> Kind:
        return member(Kind, self.code)

    @property
    def status(self) -> Status:
        """``SUCCESS`` if there is a verdict, else ``NON_FINITE`` or ``OUT_OF_STEPS``."""
        failure = jnp.where(jnp.isnan(self.smallest), Status.NON_FINITE, Status.OUT_OF_STEPS)
        return member(Status, jnp.where(self.code == Kind.UNDETERMINED, failure, Status.SUCCESS))

    def _describe(self) -> str:
        if jnp.isnan(self.smallest):
            return (
                f"Undetermined: the loss ({self.value:.6g}) or a derivative is NaN or infinite.\n"
                "  Next: check the data and the parameters for NaN, and the loss for log(0) or √0."
            )
        low, high = f"{self.smallest:.4g}", f"{self.largest:.4g}"
        if self.index is None:
            low, high = "≤ " * int(~self.accurate[0]) + low, "≥ " * int(~self.accurate[1]) + high
            spectrum = f"from {low} to {high}, after {self.products} products"
        else:
            spectrum = (
                f"from {low} to {high}; {self.index} negative, {self.positive_share:.0%} positive"
            )
        lines = [
            _VERDICTS[self.kind],
            f"  loss         {self.value:.6g}",
            f"  gradient     {self.gradient_norm:.3g}",
            f"  eigenvalues  {spectrum}",
        ]
        if self.index is None and self.kind in (Kind.MINIMUM, Kind.MAXIMUM, Kind.DEGENERATE):
            lines.append(f"  confidence   {self.confidence:.4%}, over the random start")
        advice = _NEXT_STEPS.get(self.kind, "")
        if self.smallest < -self.tolerance:
            way_down = "escape() steps down the negative curvature"
            advice = f"{advice} Or: {way_down}." if advice else f"{way_down}; then train on."
        return "\n".join([*lines, f"  Next: {advice}"])
