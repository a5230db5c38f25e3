"""Is this point a minimum, a saddle, or neither?"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.checks import MAX_BYTES, Seed
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree, choose
from jaxopt_notes._objective.calling import Loss
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature import evidence
from jaxopt_notes.curvature.certify import certify
from jaxopt_notes.curvature.critical import Kind, Point
from jaxopt_notes.curvature.evidence import Extremes
from jaxopt_notes.curvature.operators import Method, takes_dense_path
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.tolerances import Tolerances
from jaxopt_notes.linalg import newton
from jaxopt_notes.linalg.dense import QUICK, THOROUGH, matrix_of
from jaxopt_notes.linalg.newton import NewtonSystem

_UNEVEN = 4  # a smaller ratio between the scales of variables can hide little


def classify(
    loss: Loss,
    params: Tree,
    data: Tree = None,
    batch_size: int | None = None,
    *,
    args: Any = (),
    only: Selection = None,
    mesh: Mesh | None = None,
    gradient_tolerance: float | None = None,
    curvature_tolerance: float | None = None,
    max_products: int = 3000,
    max_bytes: float = MAX_BYTES,
    method: Method = "auto",
    seed: Seed = 0,
) -> Point:
    """Tell a minimum from a saddle by the Hessian's eigenvalues. Arguments are as for ``hessian``.

    The verdict does not depend on the units of the loss, or of any parameter.

    Args:
        gradient_tolerance: The gradient norm up to which a point is stationary. By default the
            Newton step decides: it must be below 2e-5 of each parameter in float32, or 1e-6 in
            float64, or gain less than the rounding of the loss.
        curvature_tolerance: The size up to which an eigenvalue is 0. By default it covers the
            rounding error, and what the eigenvalue changes by along the Newton step.
        method: "dense" is exact and is used up to 1,024 parameters. "lanczos" is matrix-free,
            and stops as soon as it has a verdict.

    >>> jn.classify(lambda w: (1 - w[0] * w[1]) ** 2, [0, 0])
    A saddle: the loss curves up in some directions and down in others.
      loss         1
      gradient     0
      eigenvalues  from -2 to 2; 1 negative, 50% positive
      Next: escape() steps down the negative curvature; then train on.
    """
    objective = Objective.of(loss, params, data, batch_size, args=args, only=only, mesh=mesh)
    given = {"gradient_tolerance": gradient_tolerance, "curvature_tolerance": curvature_tolerance}
    return report(
        objective,
        checks.as_key("seed", seed),
        is_dense=takes_dense_path(objective, method, THOROUGH, max_bytes),
        max_products=checks.count("max_products", max_products),
        max_bytes=int(max_bytes),
        **{name: checks.non_negative(name, x) for name, x in given.items() if x is not None},
    )


@analysis
def report(
    objective: Objective,
    key: jax.Array,
    is_dense: bool = True,
    max_products: int = 0,
    max_bytes: int = 0,
    gradient_tolerance: Any = None,
    curvature_tolerance: Any = None,
) -> Point:
    x = objective.point
    local = objective.at(x)
    tolerances = Tolerances.for_judging(x, eps=objective.eps)._replace(
        curvature=curvature_tolerance
    )
    matrix = matrix_of(local.product, x) if is_dense else None
    product = local.product if matrix is None else lambda v: v @ matrix
    here, slope = Sample(x, local.value, local.gradient), trees.norm(local.gradient)

    def judge() -> _Judged:
        system = NewtonSystem(product, here.gradient, x)
        model = newton.solve(system, tolerances.eps, "cautious", is_dense)
        found = certify(lambda x: Sample(x, *objective.at(x)[:2]), here, system, model, tolerances)
        return _Judged(found.stationary, found.falls, model.cautious, model.scales, model.products)

    def look(units: jax.Array, plain: jax.Array) -> tuple[_View, _Judged]:
        """At the Hessian in those units of the variables."""

        def is_moving(scale: jax.Array) -> jax.Array:
            """Whether the gradient is too large for any Hessian of that norm."""
            largest = scale * tolerances.step * trees.norm(x)
            largest += jnp.sqrt(scale) * jnp.sqrt(tolerances.gain * abs(here.value))
            return plain & (
                slope > (16 * largest if gradient_tolerance is None else gradient_tolerance)
            )

        if matrix is None:
            scaled = lambda v: units * product(units * v)  # noqa: E731
            limits = max_products, max_bytes, key
            found = evidence.from_products(scaled, here.gradient, tolerances, is_moving, *limits)
        else:
            found = evidence.from_matrix(matrix * units * units[:, None], tolerances, key)
        # An exact saddle needs no more products, and nor does a steep slope.
        saddle = (found.ends[0] < -found.zero) & (found.ends[1] > found.zero)
        clear = is_moving(abs(found.ends).max()) | (saddle & (slope == 0) & (not is_dense))
        obvious = _Judged(slope == 0, jnp.array(False), 0 * x, units, jnp.int32(0))
        judged = jax.lax.cond(clear, lambda: obvious, judge)
        zero = jnp.full(2, found.zero)
        if curvature_tolerance is None:
            zero += jax.lax.cond(
                judged.stationary & (slope > 0),
                lambda: _drift(objective, here, judged.step, found, units),
                lambda: jnp.zeros_like(zero),
            )
        return _view(found, zero, units, judged.products), judged

    def look_again(carry: tuple[_View, _View, _Judged, jax.Array]) -> tuple[Any, ...]:
        first, _, old, looks = carry
        view, judged = look(jnp.where(looks == 0, 1, old.scales), looks == 0)
        return choose(looks == 0, view, first), view, judged, looks + 1

    def is_open(carry: tuple[_View, _View, _Judged, jax.Array]) -> jax.Array:
        """Curvature that is lost beside the largest may show once the variables are scaled."""
        first, _, judged, looks = carry
        uneven = (
            judged.scales.max()
            > _UNEVEN * jnp.where(judged.scales > 0, judged.scales, jnp.inf).min()
        )
        hidden = is_dense | ((max_products > QUICK) & ~first.is_decided)
        again = judged.stationary & uneven & hidden & (curvature_tolerance is None)
        return (looks == 0) | ((looks == 1) & again)

    shapes = jax.eval_shape(look, x, jnp.array(True))
    view, judged = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    plain, scaled, judged, looks = jax.lax.while_loop(is_open, look_again, (view, view, judged, 0))
    view = _combined(plain, scaled)
    stationary = judged.stationary if gradient_tolerance is None else slope <= gradient_tolerance
    kinked = judged.falls & (view.code == Kind.MINIMUM) & (gradient_tolerance is None)

    finite = trees.all_finite((local.value, slope, view.ends))
    smallest, largest = jnp.where(finite, view.ends, jnp.nan)
    direction = jnp.where(view.direction @ local.gradient > 0, -1, 1) * view.direction
    failures = [~finite, ~stationary | kinked]
    return Point(
        code=jnp.select(failures, [Kind.UNDETERMINED, Kind.NOT_STATIONARY], view.code),
        value=local.value,
        gradient_norm=slope,
        smallest=smallest,
        largest=largest,
        direction=objective.tree(jnp.where(finite, direction, jnp.nan)),
        tolerance=view.zero,
        confidence=jnp.select(failures, [0, 1], 1 - view.miss_probability),
        products=jnp.int32(x.size) if is_dense else plain.products + (looks > 1) * scaled.products,
        index=view.signs[0] if is_dense else None,
        positive_share=view.signs[1] / x.size if is_dense else None,
    )


class _Judged(NamedTuple):
    stationary: jax.Array
    falls: jax.Array
    step: jax.Array
    scales: jax.Array
    products: jax.Array


class _View(NamedTuple):
    """What one look at the spectrum shows, back in the user's units."""

    code: jax.Array
    miss_probability: jax.Array
    ends: jax.Array
    direction: jax.Array
    zero: jax.Array
    signs: jax.Array  # how many eigenvalues are negative, and how many positive
    products: jax.Array

    @property
    def is_decided(self) -> jax.Array:
        return self.code < Kind.DEGENERATE.value


def _view(found: Extremes, zero: jax.Array, units: jax.Array, products: jax.Array) -> _View:
    code, chance = evidence.verdict(found.ends, found.settled, zero, found.miss_probability)
    lengths = trees.nonzero(jax.vmap(trees.norm)(found.vectors * units))
    values = found.ends if found.spectrum is None else found.spectrum
    return _View(
        code=code,
        miss_probability=chance,
        ends=found.ends / lengths / lengths,
        direction=found.vectors[0] * units / lengths[0],
        zero=zero[0] / lengths[0] / lengths[0],
        signs=jnp.stack([(values < -zero[0]).sum(), (values > zero[1]).sum()]),
        products=found.products + products,
    )


def _combined(plain: _View, scaled: _View) -> _View:
    """Scaling keeps the signs of the eigenvalues (Sylvester), so either look may reveal one."""
    reveals = ~plain.is_decided
    lost = (abs(plain.ends) <= plain.zero) | (jnp.sign(plain.ends) != jnp.sign(scaled.ends))
    lost &= reveals & scaled.is_decided
    view = choose(lost[0], scaled, plain)
    return view._replace(
        code=jnp.where(reveals, scaled.code, plain.code),
        miss_probability=jnp.where(reveals, scaled.miss_probability, plain.miss_probability),
        ends=jnp.where(lost, scaled.ends, plain.ends),
        signs=jnp.maximum(plain.signs, scaled.signs),
    )


def _drift(
    objective: Objective, here: Sample, step: jax.Array, found: Extremes, units: jax.Array
) -> jax.Array:
    """How far each extreme eigenvalue may be from its value at the critical point itself.

    Just beside the flat point of x³ the curvature is positive, yet there is no minimum. A Newton
    step shows that: it halves the curvature, and the steps after it would add as much again.
    """

    def curvature_there(end: tuple[jax.Array, jax.Array]) -> jax.Array:
        value, vector = end
        # The step is held back along faint curvature; here it has to go the whole way.
        missing = -(units * vector) @ here.gradient / value - vector @ (step / trees.nonzero(units))
        there = here.x + step + jnp.where(abs(value) > found.zero, missing, 0) * units * vector
        return units * vector @ objective.at(there).product(units * vector)

    change = abs(jax.lax.map(curvature_there, (found.ends, found.vectors)) - found.ends)
    return jnp.where(change > found.zero, 4 * change, 0)
