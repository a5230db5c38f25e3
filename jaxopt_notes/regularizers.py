"""Penalties on parameters, each with a value and an exact proximal operator.

Each covers all float leaves of a pytree, or those that ``only`` selects: a path pattern such as
``"*/kernel"``, a list of patterns, a tree of booleans, or a function that returns one.

>>> penalty = jn.regularizers.l1(0.5, only="w")
>>> params = {"w": jnp.array([0.25, -2.0]), "bias": 3.0}
>>> print(penalty(params), penalty.prox(params, 1.0)["w"])
1.125 [ 0.  -1.5]
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.groups import Block, ByAxis, ById
from jaxopt_notes._core.select import Selection, as_selection
from jaxopt_notes._core.trees import Tree, abs_square, each, magnitude
from jaxopt_notes._objective.parameters import split

__all__ = [
    "Penalty",
    "elastic_net",
    "exclusive_lasso",
    "group_lasso",
    "l0",
    "l1",
    "l2",
    "ridge",
]


class _Form(NamedTuple):
    """A penalty's formulas. ``value(tree, λ, **settings)``; ``prox(tree, step·λ, **settings)``."""

    name: str
    value: Callable[..., jax.Array]
    prox: Callable[..., Tree]
    convex: bool = True
    separable: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Penalty:
    """A regularizer. Call it for its value. Its strength is a pytree leaf, so it can be traced.

    >>> print(jax.grad(lambda strength: jn.regularizers.l1(strength)([1.0, -2.0]))(0.1))
    3.0
    """

    form: _Form = dataclasses.field(metadata={"static": True})
    strength: Any
    only: Selection
    settings: dict[str, Any]

    @property
    def convex(self) -> bool:
        return self.form.convex

    @property
    def separable(self) -> bool:
        """Whether it is a sum of convex terms in one number each, so that it goes with bounds."""
        return self.form.separable

    def __call__(self, params: Tree) -> jax.Array:
        return _value(self, split(params, self.only)[0])

    def prox(self, params: Tree, step: Any = 1.0) -> Tree:
        """The x that minimizes step·penalty(x) + ‖x − params‖² / 2.

        Args:
            step: A factor for the penalty, such as the learning rate.
        """
        moving, fixed = split(params, self.only)
        return trees.merge(_prox(self, moving, checks.non_negative("step", step)), fixed)

    def __repr__(self) -> str:
        given = {**self.settings, "only": self.only}
        options = [f"{name}={value!r}" for name, value in given.items() if value is not None]
        return f"{self.form.name}({', '.join([str(self.strength), *options])})"


@compiled
def _value(penalty: Penalty, params: Tree) -> jax.Array:
    return penalty.form.value(each(trees.widen, params), penalty.strength, **penalty.settings)


@compiled
def _prox(penalty: Penalty, params: Tree, step: Any) -> Tree:
    amount = step * penalty.strength
    moved = penalty.form.prox(each(trees.widen, params), amount, **penalty.settings)
    return each(lambda new, old: new.astype(old.dtype), moved, params)


def _penalty(form: _Form, strength: Any, only: Selection, **settings: Any) -> Penalty:
    strength = checks.non_negative("strength", strength)
    if jnp.ndim(strength):
        raise ValueError(f"strength must be one number, but has shape {jnp.shape(strength)}")
    return Penalty(form, strength, as_selection("only", only), settings)


def _soft_threshold(x: jax.Array, amount: Any) -> jax.Array:
    return jnp.where(abs(x) <= amount, 0, x - amount * jnp.sign(x))


def _shrink(x: jax.Array, length: jax.Array, amount: Any) -> jax.Array:
    """Shorten a vector by ``amount``, to no less than zero."""
    return jnp.where(length <= amount, 0, x * (1 - amount / trees.nonzero(length)))


def l0(strength: float, *, only: Selection = None) -> Penalty:
    """λ times the number of nonzero entries. Its prox zeroes those up to √(2·step·λ).

    Its gradient is 0 wherever it exists, so differentiating it is an error: use ``fit(penalty=)``
    or the prox. It is not convex, and optimizers find a local minimum.

    >>> print(jn.regularizers.l0(0.5).prox(jnp.array([0.9, 1.1])))
    [0.  1.1]
    """
    return _penalty(_Form("l0", _l0_value, _l0_prox, convex=False), strength, only)


@jax.custom_jvp
def _is_nonzero(x: jax.Array) -> jax.Array:
    return jnp.sign(abs(x))


@_is_nonzero.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "l0 has no useful gradient, so adding it to a loss would do nothing; pass it to "
        "fit(penalty=...) or proximal(), or use stop_gradient(params) to report its value"
    )


def _l0_value(tree: Tree, strength: Any) -> jax.Array:
    return strength * trees.total(each(_is_nonzero, tree))


def _l0_prox(tree: Tree, amount: Any) -> Tree:
    threshold = jax.lax.stop_gradient(jnp.sqrt(2 * amount))
    return each(lambda x: x * jnp.sign(jnp.maximum(abs(x) - threshold, 0)), tree)


def l1(strength: float, *, only: Selection = None) -> Penalty:
    """The lasso: λ·Σ|x|.

    https://doi.org/10.1111/j.2517-6161.1996.tb02080.x

    >>> print(jn.regularizers.l1(0.5)([3.0, -4.0]))
    3.5
    """
    return _penalty(_Form("l1", _l1_value, _l1_prox, separable=True), strength, only)


def _l1_value(tree: Tree, strength: Any) -> jax.Array:
    return trees.total(each(lambda x: strength * magnitude(x), tree))


def _l1_prox(tree: Tree, amount: Any) -> Tree:
    return each(lambda x: _soft_threshold(x, amount), tree)


def l2(strength: float, *, only: Selection = None) -> Penalty:
    """λ·‖x‖, the norm itself, over all chosen leaves together. For its square, see ``ridge``.

    >>> print(jn.regularizers.l2(0.5)([3.0, -4.0]))
    2.5
    """
    return _penalty(_Form("l2", _l2_value, _l2_prox), strength, only)


def _l2_value(tree: Tree, strength: Any) -> jax.Array:
    length, unit = trees.norm_in_units(tree)
    return strength * length * unit


def _l2_prox(tree: Tree, amount: Any) -> Tree:
    length, unit = trees.norm_in_units(tree)
    return each(lambda x: _shrink(x, length, amount / unit), tree)


def ridge(strength: float, *, only: Selection = None) -> Penalty:
    """λ·‖x‖² / 2.

    >>> print(jn.regularizers.ridge(0.5)([3.0, -4.0]))
    6.25
    """
    return _penalty(_Form("ridge", _ridge_value, _ridge_prox, separable=True), strength, only)


def _ridge_value(tree: Tree, strength: Any) -> jax.Array:
    return trees.total(each(lambda x: (strength / 2 * x * x.conj()).real, tree))


def _ridge_prox(tree: Tree, amount: Any) -> Tree:
    return each(lambda x: x / (1 + amount), tree)


def elastic_net(strength: float, l1_ratio: float = 0.5, *, only: Selection = None) -> Penalty:
    """λ·(ρ·Σ|x| + (1 − ρ)·‖x‖² / 2), with ρ the ``l1_ratio``, as in scikit-learn.

    https://doi.org/10.1111/j.1467-9868.2005.00503.x

    >>> print(jn.regularizers.elastic_net(1.0)([3.0, -4.0]))
    9.75
    """
    form = _Form("elastic_net", _elastic_value, _elastic_prox, separable=True)
    return _penalty(form, strength, only, l1_ratio=checks.fraction("l1_ratio", l1_ratio))


def _elastic_value(tree: Tree, strength: Any, l1_ratio: Any) -> jax.Array:
    return _l1_value(tree, strength * l1_ratio) + _ridge_value(tree, strength * (1 - l1_ratio))


def _elastic_prox(tree: Tree, amount: Any, l1_ratio: Any) -> Tree:
    return _ridge_prox(_l1_prox(tree, amount * l1_ratio), amount * (1 - l1_ratio))


def _grouping(axis: Any, groups: Tree) -> ByAxis | ById:
    if groups is None:
        return ByAxis(-1 if axis is None else axis)
    if axis is not None:
        raise ValueError("give either axis or groups, not both")
    return ById.of(groups)


def group_lasso(
    strength: float, axis: Any = None, *, groups: Tree = None, only: Selection = None
) -> Penalty:
    """The L2,1 norm: λ times the sum of the groups' norms. It zeroes whole groups.

    A group runs along ``axis`` of each leaf, by default the last, which makes it a matrix's row.
    Or ``groups`` holds an integer id for each number, in an array or a tree like the parameters.

    https://doi.org/10.1111/j.1467-9868.2005.00532.x

    >>> print(jn.regularizers.group_lasso(1.0, groups=[0, 0, 1])([3.0, -4.0, 2.0]))
    7.0
    """
    form = _Form("group_lasso", _group_value, _group_prox)
    return _penalty(form, strength, only, grouping=_grouping(axis, groups))


def _lengths(block: Block) -> tuple[jax.Array, jax.Array]:
    """The groups' norms times a factor that keeps their squares in range, and that factor."""
    factor = trees.reciprocal_scale(block.max(jax.lax.stop_gradient(abs(block.values))))
    return trees.sqrt(block.sum(abs_square(trees.rescaled(block.values, factor)))), factor


def _group_value(tree: Tree, strength: Any, grouping: ByAxis | ById) -> jax.Array:
    def value(block: Block) -> jax.Array:
        length, factor = _lengths(block)
        return block.total(strength * length / factor)

    return trees.total([value(block) for block in grouping.blocks(tree)[0]])


def _group_prox(tree: Tree, amount: Any, grouping: ByAxis | ById) -> Tree:
    def prox(block: Block) -> jax.Array:
        length, factor = _lengths(block)
        return _shrink(block.values, length, amount * factor)

    blocks, rebuild = grouping.blocks(tree)
    return rebuild([prox(block) for block in blocks])


def exclusive_lasso(
    strength: float, axis: Any = None, *, groups: Tree = None, only: Selection = None
) -> Penalty:
    """λ times the sum of the groups' squared L1 norms. It keeps few members of every group.

    Groups are given as for ``group_lasso``.

    >>> print(jn.regularizers.exclusive_lasso(1.0, groups=[0, 0, 1])([3.0, -4.0, 2.0]))
    53.0
    """
    form = _Form("exclusive_lasso", _exclusive_value, _exclusive_prox)
    return _penalty(form, strength, only, grouping=_grouping(axis, groups))


def _exclusive_value(tree: Tree, strength: Any, grouping: ByAxis | ById) -> jax.Array:
    def value(block: Block) -> jax.Array:
        size = block.sum(magnitude(block.values))
        return block.total(strength * size * size)

    return trees.total([value(block) for block in grouping.blocks(tree)[0]])


def _exclusive_prox(tree: Tree, amount: Any, grouping: ByAxis | ById) -> Tree:
    """Soft thresholding at θ = 2·amount·‖result‖₁, which depends on the members that survive.

    Dropping those below θ only raises θ, so repeating that ends at the exact set.
    """

    def prox(block: Block) -> jax.Array:
        sizes = magnitude(block.values)
        largest = block.max(sizes)

        def threshold(alive: jax.Array) -> jax.Array:
            members = block.sum(alive.astype(sizes.dtype))
            return block.sum(sizes * alive) * (2 * amount / (1 + 2 * amount * members))

        def thin(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            alive = carry[0] & ((sizes > threshold(carry[0])) | (sizes == largest))
            return alive, (alive != carry[0]).any()

        everyone = jnp.ones(sizes.shape, bool), jnp.array(True)
        alive, _ = jax.lax.while_loop(lambda carry: carry[1], thin, everyone)
        return _soft_threshold(block.values, threshold(alive))

    blocks, rebuild = grouping.blocks(tree)
    return rebuild([prox(block) for block in blocks])
