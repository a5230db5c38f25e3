"""One step of any method, with f and the variables scaled to suit it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._core.coordinates import Coordinates
from jaxopt_notes.curvature.probing import Sample
from jaxopt_notes.linalg import newton
from jaxopt_notes.linalg.dense import equilibrate, is_dense, matrix_of
from jaxopt_notes.solvers.methods.line_search import HALVINGS, halve_until
from jaxopt_notes.solvers.surface import OverTrees, Surface
from jaxopt_notes.transforms.rules import Role, Rule, landing_in

_WORTH_A_RESTART = 32  # the factor by which the method's units must have become uneven
_FEW = 10  # among more variables, some curvatures at the start are accidents, as of touching atoms


class State(NamedTuple):
    memory: Any
    units: Any  # of the variables as the method sees them: 0 until chosen, None for the user's own


class Method(NamedTuple):
    """A rule on the trees of ``coordinates``, applied to flat samples."""

    rule: Rule
    coordinates: Coordinates
    equilibrate: bool

    @property
    def searches(self) -> bool:
        return Role.SEARCH in self.rule.role

    def init(self, x: jax.Array) -> State:
        units = jnp.zeros_like(x) if self.equilibrate else None
        return State(self.rule.init(self.coordinates.tree(x)), units)

    def step(self, surface: Surface, here: Sample, state: State) -> tuple[Sample, State, jax.Array]:
        """The next point and state, and how many evaluations they took."""
        memory, units = state
        if units is None:
            there, memory, evaluations = self._update(surface, here, memory)
            return there, State(memory, None), evaluations
        scaled = surface.in_units(units), here.in_units(units)
        there, memory, evaluations = self._update(*scaled, memory)
        return there.in_units(1 / units), State(memory, units), evaluations

    def _update(self, surface: Surface, here: Sample, old: Any) -> tuple[Sample, Any, jax.Array]:
        tree, flat = self.coordinates.tree, self.coordinates.flat
        f, grad = OverTrees(surface, self.coordinates), tree(here.gradient)
        extra = {"value": here.value, "grad": grad, "value_fn": f}
        updates, new = self.rule.update(grad, old, tree(here.x), **extra)
        f.check_whole(updates)
        before, after = landing_in(old), landing_in(new)
        searched = jnp.int32(0) if after is None else after.evaluations - before.evaluations
        if self.searches:
            return Sample(flat(after.params), after.value, flat(after.grad)), new, searched
        there, tries = halve_until(
            lambda _: jnp.array(True), surface, here, flat(updates), HALVINGS
        )
        return there, new, searched + tries

    def rescaled(self, surface: Surface, x: jax.Array, old: State, started: jax.Array) -> State:
        """The state, begun anew in variables of even curvature if its own are far from that."""
        if old.units is None:
            return old
        units = _even_units(surface, x)
        known = (units > 0) & (units < jnp.inf)
        change = jnp.where(known, units / old.units, jnp.nan)
        stale = ~old.units.any() | (jnp.nanmax(change) > _WORTH_A_RESTART * jnp.nanmin(change))
        units = jnp.where(known & (started | (x.size <= _FEW)), units, trees.nonzero(old.units))
        return optax.tree.where(stale, State(self.init(x / units).memory, units), old)


def _even_units(surface: Surface, x: jax.Array) -> jax.Array:
    """Units of equal curvature, in which a step of 1 is about Newton's; 0 where there is none."""
    gradient, product, _ = surface.derivatives(x)
    if is_dense(x.size, newton.SCALING_PRODUCTS):
        hessian = matrix_of(product, x)
        scales = equilibrate(hessian)[1] * hessian.any(1)
    else:
        scales, lengths, _ = newton.equilibrate_product(product, x)
        scales = jnp.where(lengths > 0, scales, 0)
    # Where f is nearly linear Newton's step is wild, and the size of x is the better guess.
    size = jnp.where(scales > 0, abs(x) / scales, 0).max()
    step = jnp.minimum(abs(scales * gradient).max(), jnp.where(size > 0, size, jnp.inf))
    return _power_of_two(scales * step)


def normalized(surface: Surface, start: Sample) -> tuple[Surface, Sample, jax.Array]:
    """f times a factor that keeps all products in range. A line search does not notice it."""
    size = jnp.maximum(abs(start.gradient).max(), jnp.finfo(start.x.dtype).eps * abs(start.value))
    root = _power_of_two(jnp.sqrt(jnp.where(start.finite, trees.reciprocal_scale(size), 1)))
    factor = root * root
    start = Sample(start.x, start.value * factor, start.gradient * factor)
    return surface.scaled(root), start, factor


def _power_of_two(x: jax.Array) -> jax.Array:
    """The nearest one. Scaling by it is exact."""
    return jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, 0)
