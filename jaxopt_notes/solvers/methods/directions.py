"""Pieces that turn a gradient into a better direction. Like the gradient, it points uphill.

They learn from the points and gradients that they are given, so any link may come after them.
Below, s and y are the latest changes in the point and in the gradient.
"""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees
from jaxopt_notes.linalg.dense import ScaledEigh, equilibrate, matrix_of
from jaxopt_notes.solvers.surface import Sample, Surface, direction_rule
from jaxopt_notes.transforms.rules import Rule
from jaxopt_notes.transforms.settings import Flag
from jaxopt_notes.transforms.value import piece

_Arrays = dict[str, jax.Array]


def _secant(
    init: Callable[[jax.Array], _Arrays],
    step: Callable[[_Arrays, jax.Array, jax.Array, jax.Array], tuple[_Arrays, jax.Array]],
) -> Rule:
    """The rule of ``memory, direction = step(memory, g, s, y)``. At first, s is 0."""

    def start(x: jax.Array) -> dict[str, Any]:
        last = {"x": jnp.zeros_like(x), "gradient": jnp.zeros_like(x)}
        return {**last, "started": jnp.zeros((), bool), "memory": init(x)}

    def advance(old: dict[str, Any], _: Surface, here: Sample) -> tuple[Any, jax.Array]:
        s, y = jnp.where(old["started"], here.x - old["x"], 0), here.gradient - old["gradient"]
        memory, direction = step(old["memory"], here.gradient, s, y)
        last = {"x": here.x, "gradient": here.gradient}
        return {**last, "started": jnp.ones((), bool), "memory": memory}, direction

    return direction_rule(start, advance)


def _informative(sy: jax.Array, yy: jax.Array) -> jax.Array:
    """Whether a pair shows positive curvature, which keeps the estimate positive definite."""
    return (sy > 0) & jnp.isfinite(sy / yy) & jnp.isfinite(1 / sy)


def _first_scale(g: jax.Array) -> jax.Array:
    """Before there is any curvature, the direction's largest entry is 1."""
    return trees.reciprocal_scale(abs(g).max())


def _check_square_fits(x: jax.Array) -> None:
    checks.matrix_fits(x.size, x.size, x.dtype, "lbfgs() and newton_cg() need none")


_FIRST_SCALES: dict[str, Callable[[jax.Array], Any]] = {
    "scale_free": _first_scale,
    "capped": lambda g: 1 / jnp.maximum(trees.norm(g), 1),
    "identity": lambda g: 1.0,
}


@piece
def limited_inverse_hessian(
    memory: Annotated[int, checks.count] = 10, start: str = "scale_free"
) -> Rule:
    """Multiply by the BFGS inverse Hessian of the last ``memory`` pairs (s, y).

    This is the compact form (Byrd, Nocedal and Schnabel, 1994), which reads the history twice
    where the two-loop recursion reads it four times: H·g = γg + Sp − γYu, with u = R⁻¹Sᵀg,
    p = R⁻ᵀ((D + γYᵀY)u − γYᵀg), R the upper triangle of SᵀY and D its diagonal.

    γ is the latest sᵀy / yᵀy. Before there is a pair, it makes the largest entry 1 if ``start`` is
    "scale_free", and the length at most 1 if "capped". With "identity" it is always 1.

    https://doi.org/10.1007/BF01582063

    >>> direction, x = jn.limited_inverse_hessian(), jnp.array(4.0)  # on f = x²
    >>> _, state = direction.update(2 * x, direction.init(x), x)
    >>> print(direction.update(2 * (x - 1), state, x - 1)[0])
    3.0
    """
    checks.one_of("start", start, _FIRST_SCALES)
    first_scale = _FIRST_SCALES[start]

    def init(x: jax.Array) -> _Arrays:
        shapes = {
            "history": (2 * memory, x.size),
            "with_gradient": (memory, 2),
            "r_inverse": (memory, memory),
            "yy": (memory, memory),
            "sy": (memory,),
            "gamma": (),
        }
        return {"slot": jnp.int32(0)} | {
            k: jnp.zeros(shape, x.dtype) for k, shape in shapes.items()
        }

    def step(old: _Arrays, g: jax.Array, s: jax.Array, y: jax.Array) -> tuple[_Arrays, jax.Array]:
        sy, yy = s @ y, y @ y
        good, slot = _informative(sy, yy), old["slot"]
        pair = jnp.where(good, jnp.stack([s, y]), 0)
        history = jax.lax.dynamic_update_slice_in_dim(old["history"], pair, 2 * slot, 0)
        with_gradient = (history @ g).reshape(memory, 2)

        # The history is a ring, whose oldest pair gives up its row and column to the newest.
        # Products with y are differences of products with the gradient, which saves a pass.
        new = jnp.arange(memory) == slot
        older = ~new & ~new[:, None]
        s_y, y_y = jnp.where(good & ~new[:, None], with_gradient - old["with_gradient"], 0).T
        r_inverse = jnp.where(older, old["r_inverse"], 0)
        column = (new - (r_inverse * s_y).sum(1)) * jnp.where(good, 1 / sy, 0)
        r_inverse = jnp.where(new, column[:, None], r_inverse)
        y_y = jnp.where(new & good, yy, y_y)
        all_yy = jnp.where(older, old["yy"], jnp.where(new, y_y[:, None], y_y))
        all_sy = jnp.where(new, jnp.where(good, sy, 0), old["sy"])
        gamma = jnp.where(good, 1 if start == "identity" else sy / yy, old["gamma"])

        u = (r_inverse * with_gradient[:, 0]).sum(1)
        middle = all_sy * u + gamma * ((all_yy * u).sum(1) - with_gradient[:, 1])
        weights = jnp.stack([(r_inverse.T * middle).sum(1), -gamma * u], axis=1)
        direction = jnp.where(gamma > 0, gamma, first_scale(g)) * g + weights.ravel() @ history
        return {
            "slot": (slot + good) % memory,
            "history": history,
            "with_gradient": with_gradient,
            "r_inverse": r_inverse,
            "yy": all_yy,
            "sy": all_sy,
            "gamma": gamma,
        }, direction

    return _secant(init, step)


@piece
def inverse_hessian(dfp: Flag = False) -> Rule:
    """Multiply by a dense estimate H of the inverse Hessian that satisfies H·y = s.

    The DFP update is H + ssᵀ/sᵀy − HyyᵀH/yᵀHy. BFGS adds yᵀHy·vvᵀ, with v = s/sᵀy − Hy/yᵀHy.

    Args:
        dfp: Whether to use the DFP update, and not BFGS.

    Nocedal and Wright, chapter 6: https://doi.org/10.1007/978-0-387-40065-5

    >>> direction, x = jn.inverse_hessian(), jnp.array(4.0)  # on f = x²
    >>> _, state = direction.update(2 * x, direction.init(x), x)
    >>> print(direction.update(2 * (x - 1), state, x - 1)[0])
    3.0
    """

    def init(x: jax.Array) -> _Arrays:
        _check_square_fits(x)
        return {"matrix": jnp.zeros((x.size, x.size), x.dtype)}

    def step(old: _Arrays, g: jax.Array, s: jax.Array, y: jax.Array) -> tuple[_Arrays, jax.Array]:
        # The updates depend only on the ratio of s to y, whose squares might underflow.
        s, y = (trees.rescaled(v, trees.reciprocal_scale(abs(y).max())) for v in (s, y))
        sy, yy, known = s @ y, y @ y, old["matrix"][0, 0] != 0
        matrix = jnp.where(known, old["matrix"], sy / yy * jnp.eye(g.size, dtype=g.dtype))
        hy = matrix @ y
        yhy = y @ hy
        matrix += jnp.outer(s / sy, s) - jnp.outer(hy / yhy, hy)
        if not dfp:
            v = s / sy - hy / yhy
            matrix += jnp.outer(yhy * v, v)
        good = _informative(sy, yy) & _informative(yhy, yy)
        matrix = jnp.where(good, matrix, old["matrix"])
        return {"matrix": matrix}, jnp.where(known | good, matrix @ g, _first_scale(g) * g)

    return _secant(init, step)


def _hager_zhang(g: jax.Array, y: jax.Array, d: jax.Array, old: jax.Array) -> jax.Array:
    dy = d @ y
    beta = (y @ g - 2 * (y @ y) / dy * (d @ g)) / dy
    # The paper's lower bound has a constant with units; Dai and Kou's (2013) has none.
    return jnp.maximum(beta, 0.4 * (d @ old) / (d @ d))


# Each gives β from the gradient g, its change y, the last way down d and the last gradient.
_BETAS = {
    "fletcher_reeves": lambda g, y, d, old: (g @ g) / (old @ old) * (abs(g @ old) < 0.2 * (g @ g)),
    "polak_ribiere": lambda g, y, d, old: jnp.maximum((g @ y) / (old @ old), 0),
    "hager_zhang": _hager_zhang,
}


@piece
def conjugate_direction(formula: str = "hager_zhang") -> Rule:
    """d ← g + β·d, with β by "fletcher_reeves", "polak_ribiere" (clipped at 0) or "hager_zhang".

    It restarts from the gradient whenever d would not lead down. Fletcher–Reeves also restarts
    when successive gradients are far from orthogonal (Powell, 1977).

    https://doi.org/10.1137/030601880

    >>> direction, x = jn.conjugate_direction("polak_ribiere"), jnp.zeros(2)
    >>> _, state = direction.update(jnp.array([1.0, 0.0]), direction.init(x), x)
    >>> print(direction.update(jnp.array([0.0, 2.0]), state, x - 1)[0])  # β = 4
    [4. 2.]
    """
    checks.one_of("formula", formula, _BETAS)

    def step(old: _Arrays, g: jax.Array, s: jax.Array, y: jax.Array) -> tuple[_Arrays, jax.Array]:
        direction = g + _BETAS[formula](g, y, -old["direction"], g - y) * old["direction"]
        slope = direction @ g
        direction = jnp.where((slope > 0) & jnp.isfinite(slope) & s.any(), direction, g)
        return {"direction": direction}, direction

    return _secant(lambda x: {"direction": jnp.zeros_like(x)}, step)


@piece
def newton_direction(saddle_free: Flag = False) -> Rule:
    """Solve with the dense Hessian, plus the multiple of its diagonal that makes it definite.

    With ``saddle_free``, its eigenvalues are replaced by their absolute values instead (Dauphin
    et al., 2014). Either way it first scales the variables to equal curvature.

    https://arxiv.org/abs/1406.2572

    >>> direction, x = jn.newton_direction(), jnp.array(4.0)
    >>> print(direction.update(2 * x, direction.init(x), x, value_fn=jnp.square)[0].round(4))
    4.0
    """

    def step(_: Any, surface: Surface, here: Sample) -> tuple[Any, jax.Array]:
        _check_square_fits(here.x)
        product, eps = surface.curvature(here)
        hessian = matrix_of(product, here.x)
        if saddle_free:
            modes = ScaledEigh.of(hessian, eps)
            direction, exact = modes.solve_unsigned(here.gradient), modes.values[0] > modes.rounding
        else:
            direction, exact = _solve_shifted(hessian, here.gradient)
        reach = 10 * trees.nonzero(abs(here.x).max())
        return (), direction * jnp.where(exact, 1, jnp.minimum(1, reach / abs(direction).max()))

    return direction_rule(lambda x: (), step)


def _solve_shifted(matrix: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Try Cholesky with growing shifts. Also returns whether none was needed."""
    matrix, scales = equilibrate(matrix)
    least = jnp.maximum(-2 * jnp.diag(matrix).min(), jnp.finfo(b.dtype).eps ** 0.5)

    def attempt(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        shift = carry[1]
        factor = jnp.linalg.cholesky(matrix + shift * jnp.eye(b.size, dtype=b.dtype))
        return factor, jnp.maximum(4 * shift, least)

    def failed(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jnp.isnan(carry[0][-1, -1]) & (carry[1] <= 16 * b.size)

    start = jnp.full_like(matrix, jnp.nan), jnp.zeros_like(least)
    factor, following = jax.lax.while_loop(failed, attempt, start)
    return scales * jax.scipy.linalg.cho_solve((factor, True), scales * b), following == least
