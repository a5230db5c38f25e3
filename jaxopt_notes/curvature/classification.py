"""Is this point a minimum, a saddle, or neither?"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.checks import Seed
from jaxopt_notes._core.compilation import lenient
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.calling import Loss
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature import evidence, products
from jaxopt_notes.curvature.certify import certify
from jaxopt_notes.curvature.critical import Kind, Point
from jaxopt_notes.curvature.evidence import Extremes
from jaxopt_notes.curvature.memory import (
    FULL_BASIS,
    Method,
    Needs,
    Way,
    bytes_of,
    most_bytes,
    way_of,
)
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.curvature.spectra import MAX_PRODUCTS
from jaxopt_notes.curvature.tolerances import REMAINING_STEPS, STEEP, UNEVEN, Tolerances
from jaxopt_notes.linalg import newton, vectors
from jaxopt_notes.linalg.dense import QUICK, THOROUGH, matrix_of
from jaxopt_notes.linalg.lanczos import Product
from jaxopt_notes.linalg.newton import NewtonSystem

# In vectors of the parameters' size: for the certificate, and for that beside the shortest basis.
_CERTIFICATE, _IN_PROGRAM = 40, 60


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
    max_products: int = MAX_PRODUCTS,
    max_bytes: float | None = None,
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
        method: "dense" is exact and is used up to 1,024 parameters. "lanczos" and "lean" are
            matrix-free, as for ``eigenpairs``. They find both ends of the spectrum to 3%.

    >>> jn.classify(lambda w: (1 - w[0] * w[1]) ** 2, [0, 0])
    A saddle: the loss curves up in some directions and down in others.
      loss         1
      gradient     0
      eigenvalues  from -2 to 2; 1 negative, 50% positive
      Next: escape() steps down the negative curvature; then train on.
    """
    objective = Objective.of(loss, params, data, batch_size, args=args, only=only, mesh=mesh)
    given = {"gradient": gradient_tolerance, "curvature": curvature_tolerance}
    limits = {
        k: checks.non_negative(f"{k}_tolerance", x) for k, x in given.items() if x is not None
    }
    key, max_products = checks.as_key("seed", seed), checks.count("max_products", max_products)
    needs = Needs(lean=4, in_program=_IN_PROGRAM, fastest=FULL_BASIS + _CERTIFICATE)
    way = way_of(objective, method, THOROUGH, needs, max_bytes, (key, limits))
    most = most_bytes(max_bytes)
    if way is Way.LEAN:
        point, is_certain = _lean_report(objective, key, max_products, limits)
        has_room = (needed := bytes_of(objective, _IN_PROGRAM)) <= most
        if is_certain or (not has_room and ("gradient" in limits or point.gradient_norm == 0)):
            return point
        if not has_room:
            raise ValueError(
                f"the gradient is so small that judging it takes {needed:.3g} bytes, but max_bytes "
                f"is {most:.3g}; raise it, or give gradient_tolerance"
            )
    basis = int(most - bytes_of(objective, _CERTIFICATE))
    return report(objective, key, way is Way.DENSE, max_products, basis, **limits)


class _Slope(NamedTuple):
    """The sizes that show a point to be far from stationary, with no Newton step."""

    value: jax.Array
    norm: jax.Array
    change: jax.Array  # Σ |gᵢ·xᵢ|
    distance: jax.Array  # ‖x‖

    @classmethod
    def of(cls, x: Tree, value: jax.Array, gradient: Tree) -> "_Slope":
        change = trees.total(trees.each(lambda x, g: abs(x * g), x, gradient))
        return cls(value, trees.norm(gradient), change, trees.norm(x))

    def is_steep(self, tolerances: Tolerances, scale: jax.Array) -> jax.Array:
        """Newton's step gains over ‖g‖² / 2‖H‖, so it is not short, nor lost in rounding f or x."""
        if tolerances.gradient is not None:
            return self.norm > tolerances.gradient
        excused = tolerances.step * self.change + tolerances.decrease * abs(self.value)
        by_rounding = scale * tolerances.noise * self.distance
        return self.norm > STEEP * (jnp.sqrt(scale) * jnp.sqrt(excused) + by_rounding)


@analysis
def _slope(objective: Objective) -> tuple[_Slope, Tree]:
    value, gradient, *_ = objective.near_params()
    slope = _Slope.of(objective.coordinates.real(objective.params), value, gradient)
    return objective.layout.replicated(slope), objective.layout.like_params(gradient)


@lenient
def _lean_report(
    objective: Objective, key: jax.Array, max_products: int, limits: dict[str, Any]
) -> tuple[Point, Any]:
    """By the gradient's size and the spectrum alone, and whether it needs no certificate."""
    slope = _slope(objective)[0]  # the gradient is found again later, to hold one vector less
    tolerances = Tolerances.for_judging(slope.norm, eps=objective.eps)._replace(**limits)
    is_steep, is_level = partial(slope.is_steep, tolerances), slope.norm == 0
    with products.lean(objective, key) as matrix:
        found = evidence.from_recurrence(matrix, tolerances, is_steep, is_level, max_products)
        uphill = vectors.dot(found.vectors[0], _slope(objective)[1]) > 0
        direction = matrix.tree(vectors.scale(found.vectors[0], jnp.where(uphill, -1.0, 1.0)))
    code, chance = evidence.verdict(found.ends, found.settled, found.zero, found.miss_probability)
    finite, moving = trees.all_finite((slope, found.ends)), is_steep(abs(found.ends).max())
    point = Point(
        code=jnp.select([~finite, moving], [Kind.UNDETERMINED, Kind.NOT_STATIONARY], code),
        value=slope.value,
        gradient_norm=slope.norm,
        smallest=found.ends[0],
        largest=found.ends[1],
        direction=direction,
        tolerance=found.zero,
        confidence=jnp.select([~finite, moving], [0, 1], 1 - chance),
        products=found.products,
        index=None,
        positive_share=None,
        accurate=found.accurate,
    )
    is_saddle = (code == Kind.SADDLE) & (is_level | ("gradient" in limits))
    return objective.layout.handed_back(point), ~finite | moving | is_saddle


class _Setting(NamedTuple):
    """A point, and the means of looking at its Hessian."""

    objective: Objective
    here: Sample
    product: Product
    matrix: jax.Array | None  # on the dense path
    tolerances: Tolerances
    budget: tuple[int, int, jax.Array]  # products, bytes and a random key


class _FirstOrder(NamedTuple):
    """What the certificate says."""

    stationary: jax.Array
    falls: jax.Array
    step: jax.Array
    scales: jax.Array
    products: jax.Array


class _SecondOrder(NamedTuple):
    """What one look at the spectrum shows, in the user's units."""

    code: jax.Array
    miss_probability: jax.Array
    ends: jax.Array
    accurate: jax.Array
    direction: jax.Array
    zero: jax.Array
    signs: jax.Array  # how many eigenvalues are negative, and how many positive
    products: jax.Array

    @property
    def is_decided(self) -> jax.Array:
        return self.code < Kind.DEGENERATE.value


@analysis
def report(
    objective: Objective,
    key: jax.Array,
    is_dense: bool = True,
    max_products: int = 0,
    max_bytes: int = 0,
    **limits: Any,
) -> Point:
    """``limits`` are the user's own tolerances."""
    x, (value, gradient, product, _) = objective.point, objective.at(objective.point)
    matrix = matrix_of(product, x) if is_dense else None
    product = product if matrix is None else lambda v: v @ matrix
    tolerances = Tolerances.for_judging(x, eps=objective.eps)._replace(**limits)
    budget = max_products, max_bytes, key
    setting = _Setting(objective, Sample(x, value, gradient), product, matrix, tolerances, budget)

    ones, slope = jnp.ones_like(x), trees.norm(gradient)
    plain = _extremes(setting, ones, partial(_Slope.of(x, value, gradient).is_steep, tolerances))
    first = _first_order(setting, plain)
    second = _second_order(setting, first, plain, ones)
    if tolerances.curvature is None and (is_dense or max_products > QUICK):
        second = _with_scaled_variables(setting, first, second)
    moving = ~first.stationary | (first.falls & (second.code == Kind.MINIMUM))  # as at a kink
    if tolerances.gradient is not None:
        moving = slope > tolerances.gradient

    finite = trees.all_finite((value, slope, second.ends))
    smallest, largest = jnp.where(finite, second.ends, jnp.nan)
    direction = jnp.where(second.direction @ gradient > 0, -1, 1) * second.direction
    return Point(
        code=jnp.select([~finite, moving], [Kind.UNDETERMINED, Kind.NOT_STATIONARY], second.code),
        value=value,
        gradient_norm=slope,
        smallest=smallest,
        largest=largest,
        direction=objective.tree(jnp.where(finite, direction, jnp.nan)),
        tolerance=second.zero,
        confidence=jnp.select([~finite, moving], [0, 1], 1 - second.miss_probability),
        products=jnp.int32(x.size) if is_dense else first.products + second.products,
        index=second.signs[0] if is_dense else None,
        positive_share=second.signs[1] / x.size if is_dense else None,
        accurate=second.accurate,
    )


def _extremes(setting: _Setting, units: jax.Array, is_steep: Any) -> Extremes:
    """Of the Hessian in those units of the variables."""
    _, here, product, matrix, tolerances, budget = setting
    if matrix is not None:
        return evidence.from_matrix(matrix * units * units[:, None], tolerances, budget[2])
    return evidence.from_products(
        lambda v: units * product(units * v), here.gradient, tolerances, is_steep, *budget
    )


def _first_order(setting: _Setting, plain: Extremes) -> _FirstOrder:
    objective, here, product, matrix, tolerances, _ = setting

    def certified() -> _FirstOrder:
        system = NewtonSystem(product, here.gradient, here.x)
        model = newton.solve(system, tolerances.eps, "damped", dense=matrix is not None)
        found = certify(lambda x: Sample(x, *objective.at(x)[:2]), here, system, model, tolerances)
        return _FirstOrder(
            found.stationary, found.falls, model.damped, model.scales, model.products
        )

    # A steep slope needs no more products, and nor does an exact saddle.
    level, zeros = ~here.gradient.any(), jnp.zeros_like(here.x)
    saddle = (plain.ends[0] < -plain.zero) & (plain.ends[1] > plain.zero)
    clear = _Slope.of(*here).is_steep(tolerances, abs(plain.ends).max()) | (
        level & saddle & (matrix is None)
    )
    obvious = _FirstOrder(level, jnp.array(False), zeros, zeros, jnp.int32(0))
    return jax.lax.cond(clear, lambda: obvious, certified)


def _second_order(
    setting: _Setting, first: _FirstOrder, found: Extremes, units: jax.Array
) -> _SecondOrder:
    zero = jnp.full(2, found.zero)
    if setting.tolerances.curvature is None:
        zero += jax.lax.cond(
            first.stationary & setting.here.gradient.any(),
            lambda: _drift(setting, first.step, found, units),
            lambda: jnp.zeros_like(zero),
        )
    code, chance = evidence.verdict(found.ends, found.settled, zero, found.miss_probability)
    lengths = trees.nonzero(jax.vmap(trees.norm)(found.vectors * units))
    values = found.ends if found.spectrum is None else found.spectrum
    return _SecondOrder(
        code=code,
        miss_probability=chance,
        ends=found.ends / lengths / lengths,
        accurate=found.accurate,
        direction=found.vectors[0] * units / lengths[0],
        zero=zero[0] / lengths[0] / lengths[0],
        signs=jnp.stack([(values < -zero[0]).sum(), (values > zero[1]).sum()]),
        products=found.products,
    )


def _with_scaled_variables(setting: _Setting, first: _FirstOrder, plain: _SecondOrder) -> Any:
    """Curvature that is lost beside the largest may show once the variables are scaled.

    Scaling keeps the signs of the eigenvalues (Sylvester), so either look may reveal one.
    """
    scales = first.scales

    def combined() -> _SecondOrder:
        scaled = _second_order(setting, first, _extremes(setting, scales, lambda _: False), scales)
        # Scaling also magnifies the curvature beside a flat point, where a probe finds a way down.
        undecided = ~plain.is_decided & ~(first.falls & (scaled.code == Kind.MINIMUM))
        doubtful = (abs(plain.ends) <= plain.zero) | (jnp.sign(plain.ends) != jnp.sign(scaled.ends))
        corrected = doubtful & undecided & scaled.is_decided
        return optax.tree.where(corrected[0], scaled, plain)._replace(
            code=jnp.where(undecided, scaled.code, plain.code),
            miss_probability=jnp.where(undecided, scaled.miss_probability, plain.miss_probability),
            ends=jnp.where(corrected, scaled.ends, plain.ends),
            accurate=plain.accurate & ~corrected,
            signs=jnp.maximum(plain.signs, scaled.signs),
            products=plain.products + scaled.products,
        )

    uneven = scales.max() > UNEVEN * jnp.where(scales > 0, scales, jnp.inf).min()
    wanted = ~plain.is_decided | (setting.matrix is not None)  # which also counts the signs
    return jax.lax.cond(first.stationary & uneven & wanted, combined, lambda: plain)


def _drift(setting: _Setting, step: jax.Array, found: Extremes, units: jax.Array) -> jax.Array:
    """How far each extreme eigenvalue may be from its value at the critical point itself.

    Just beside the flat point of x³ the curvature is positive, yet there is no minimum. A Newton
    step shows that: it halves the curvature, and the steps after it would add as much again.
    """
    x, _, gradient = setting.here

    def curvature_there(end: tuple[jax.Array, jax.Array]) -> jax.Array:
        value, vector = end
        # The step is damped along faint curvature; here it has to go the whole way.
        missing = -(units * vector) @ gradient / value - vector @ (step / trees.nonzero(units))
        there = x + step + jnp.where(abs(value) > found.zero, missing, 0) * units * vector
        return units * vector @ setting.objective.at(there).product(units * vector)

    change = abs(jax.lax.map(curvature_there, (found.ends, found.vectors)) - found.ends)
    return jnp.where(change > found.zero, REMAINING_STEPS * change, 0)
