"""The edge of stability: how large a learning rate the curvature allows an optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.checks import Seed
from jaxopt_notes._core.compilation import compiled, lenient
from jaxopt_notes._core.results import HasStatus, Status, result
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.tracing import Traced, trace
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective.calling import Loss, Mode, scalar
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature import spectra
from jaxopt_notes.curvature.memory import most_bytes
from jaxopt_notes.curvature.products import InProgram, Rescaling
from jaxopt_notes.linalg import lanczos
from jaxopt_notes.transforms.captures import frozen_leaves
from jaxopt_notes.transforms.response import Response, refusal, response
from jaxopt_notes.transforms.value import Link, rule_of

_TOLERANCE = 1e-2  # of the residual; the eigenvalue's error is about its square

# For following the top eigenvector through a run. The fresh part lets another one take its place.
_ROWS, _FEWEST_PRODUCTS, _MOST_PRODUCTS, _FRESH = 8, 6, 100, 0.1


@result
class Stability(HasStatus):
    """The outcome of ``stability``.

    >>> optimizer = jn.sgd(0.25)
    >>> jn.stability(lambda x: 2 * x**2, 1.0, optimizer, optimizer.init(1.0))
    Stable: the rate 0.25 is 50% of the limit.
      sharpness     4
      largest rate  0.5
    """

    code: jax.Array
    sharpness: jax.Array
    """The top eigenvalue of P⁻¹·H, where P is what the optimizer divides the gradient by."""
    largest_rate: jax.Array
    """Above it, steps along the sharpest direction grow. It is infinite if nothing curves up."""
    rate: jax.Array
    """That of the next step. Of several it is the largest, and the others stay in proportion."""

    def _describe(self) -> str:
        if self.status == Status.NON_FINITE:
            return "No limit was found: the loss or the optimizer's answer is NaN or infinite."
        share = self.rate / self.largest_rate
        verdict = "NOT converged" if not self.success else "Stable" if share < 1 else "Unstable"
        return (
            f"{verdict}: the rate {self.rate:.4g} is {100 * share:.3g}% of the limit.\n"
            f"  sharpness     {self.sharpness:.4g}\n"
            f"  largest rate  {self.largest_rate:.4g}"
        )


@lenient
def stability(
    loss: Loss,
    params: Tree,
    optimizer: Link,
    state: Any,
    data: Tree = None,
    batch_size: int | None = None,
    *,
    args: Any = (),
    only: Selection = None,
    mesh: Mesh | None = None,
    seed: Seed = 0,
) -> Stability:
    """The sharpness as ``optimizer`` preconditions it, and the largest rate that it can bear.

    Both are derived from the optimizer's pieces, with the second moments in ``state`` held fixed.
    Their product is 2 for gradient descent, 2 + 2β for heavy ball, and (2 + 2β₁)/(1 − β₁) for Adam
    (Cohen et al., 2021 and 2022). A state that has seen no gradient is given this one first. Other
    arguments are as for ``hessian``.

    https://arxiv.org/abs/2103.00065

    >>> optimizer = jn.sgd(0.1, momentum=0.5)
    >>> limit = jn.stability(lambda x: x**2, 1.0, optimizer, optimizer.init(1.0))
    >>> print(f"{limit.sharpness:.3g} {limit.largest_rate:.3g}")
    2 1.5
    """
    objective = Objective.read(loss, params, data, batch_size, args=args, only=only, mesh=mesh)
    with objective.layout.entered():
        frozen = frozen_leaves(optimizer, objective.params)
        objective = as_trained(objective.holding(frozen) if jax.tree.leaves(frozen) else objective)
        with jax.default_matmul_precision("highest"):
            objective = objective.with_data(data)
        answers = traced_response(optimizer, objective.params)
        found = _answered(answers, _seasoned(optimizer, objective, state), objective.params)
    _check(optimizer, found)
    key = checks.as_key("seed", seed)

    def top(by: Rescaling) -> spectra.Eigenpairs:
        return spectra.eigenpairs(objective, 1, "largest", _TOLERANCE, key=key, by=by)

    sharpest = top(_rescaling(found.preconditioner, None))
    factor, shift, is_uniform = _proportions(found)
    if not trees.is_traced(is_uniform) and is_uniform:
        loop, growth = sharpest, factor * sharpest.values[0] + shift
    else:
        loop = top(_rescaling(found.gain, found.decay))
        growth = loop.values[0]
    valid = jnp.where(found.is_linear, 1, jnp.nan)
    cases = [jnp.isnan(valid * growth), sharpest.converged & loop.converged]
    code = jnp.select(cases, [Status.NON_FINITE, Status.SUCCESS], Status.OUT_OF_STEPS)
    return Stability(code, valid * sharpest.values[0], valid * _largest_rate(growth), found.rate)


def as_trained(objective: Objective) -> Objective:
    """For analysis; but a model with batch statistics is in training mode, with one fixed key.

    In evaluation, the loss curves along biases that batch norm cancels in training. Their second
    moments are next to 0, so they would set the limit.
    """
    has_statistics = any(map(trees.is_float, objective.state.values()))
    return objective.changed(
        mode=Mode.TRAINING if has_statistics else Mode.ANALYSIS,
        output=scalar,
        key=None,
        dtypes=each(lambda x: np.promote_types(x.dtype, np.float32), objective.params),
    )


def traced_response(optimizer: Link, params: Tree) -> Traced:
    """``response`` as a function of the state and the widened parameters."""
    wide = jax.eval_shape(lambda x: each(trees.widen, x), params)
    state = jax.eval_shape(rule_of(optimizer).init, wide)
    return trace(lambda *given: response(optimizer, *given), (state, wide))


@lenient
def checked_response(optimizer: Link, params: Tree) -> Traced:
    """Likewise, once it has proved linear after a made-up gradient."""
    answers, ones = traced_response(optimizer, params), each(jnp.ones_like, params)
    _, state = optimizer.update(ones, optimizer.init(params), params)
    _check(optimizer, _answered(answers, state, params))
    return answers


def _check(optimizer: Link, found: Response) -> None:
    if not trees.is_traced(found) and not found.is_linear:
        raise refusal(
            optimizer,
            "its step is not in proportion to the gradient, number by number, as with a sign or a "
            "matrix method",
        )


@compiled
def _answered(answers: Traced, state: Any, params: Tree) -> Response:
    return answers(state, each(trees.widen, params))


def _seasoned(optimizer: Link, objective: Objective, state: Any) -> Any:
    """``state`` for the trained leaves; after one step, if it is still at its start."""
    fresh = optimizer.init(objective.params)
    wanted = trees.named(fresh)
    ends = tuple(f"/{name}" for name in trees.named(objective.source.given))  # of held leaves
    given = {k: x for k, x in trees.named(state).items() if k in wanted or not k.endswith(ends)}
    state = objective.layout.put(trees.by_name(given, fresh, "state"))
    is_fresh = _are_equal(state, fresh)
    if not trees.is_traced(is_fresh) and not is_fresh:
        return state
    _, stepped = optimizer.update(_gradient(objective), fresh, objective.params)
    return optax.tree.where(is_fresh, stepped, state) if trees.is_traced(is_fresh) else stepped


@compiled
def _are_equal(first: Tree, second: Tree) -> jax.Array:
    return jnp.array(jax.tree.leaves(each(jnp.array_equal, first, second))).all()


@analysis
def _gradient(objective: Objective) -> Tree:
    return each(jnp.conj, objective.value_and_gradient(each(trees.widen, objective.params))[0][1])


@compiled
def _rescaling(factors: Tree, shift: Tree) -> Rescaling:
    """A symmetric matrix with the eigenvalues of factors·H + shift."""
    return Rescaling(
        each(jnp.sqrt, factors), each(jnp.zeros_like, factors) if shift is None else shift
    )


@compiled
def _proportions(found: Response) -> tuple[jax.Array, ...]:
    """The gain over the preconditioner, the decay, and whether each is the same for all numbers."""

    def extent(tree: Tree) -> jax.Array:
        ends = jnp.array([(x.min(initial=np.inf), x.max(initial=0)) for x in jax.tree.leaves(tree)])
        return jnp.stack([ends[:, 0].min(), ends[:, 1].max()])

    factors = each(lambda x, y: x / trees.nonzero(y), found.gain, found.preconditioner)
    lows, highs = jnp.stack([extent(factors), extent(found.decay)], 1)
    return *highs, jnp.allclose(lows, highs, _TOLERANCE**2, 0)


def _largest_rate(growth: jax.Array) -> jax.Array:
    return 2 / jnp.maximum(growth, 0)


def followed(
    objective: Objective, found: Response, last: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Under ``jit``: the sharpness, the largest rate, and the direction, starting from the last."""
    matrix = InProgram(objective, key, _rescaling(found.gain, found.decay))
    rows = lanczos.rows_within(most_bytes(None), _ROWS, _ROWS // 2, last)
    start = last + _FRESH * matrix.random(0) / matrix.size**0.5

    def is_settled(space: lanczos.Krylov) -> jax.Array:
        is_close = space.residuals[0] <= _TOLERANCE * space.scale
        return is_close & (space.products >= min(_FEWEST_PRODUCTS, matrix.size))

    space = lanczos.begin(start / trees.norm(start), rows, _MOST_PRODUCTS, key)
    keep = None if rows == matrix.size else rows // 2
    space = lanczos.run(matrix.product, space, lambda values: values, is_settled, keep)
    direction, growth = space.combine(space.vectors[0]), space.values[0]
    # Its Rayleigh quotient for P⁻¹·H is the top eigenvalue, if all leaves have one rate and decay.
    gain, decay, inverse = (objective.flat(objective.coordinates.twice(x)) for x in found[:3])
    weights = direction * direction
    sharpness = (growth - weights @ decay) / (weights @ (gain / trees.nonzero(inverse)))
    valid = jnp.where(found.is_linear & is_settled(space), 1, jnp.nan)
    return valid * sharpness, valid * _largest_rate(growth), jnp.nan_to_num(direction)
