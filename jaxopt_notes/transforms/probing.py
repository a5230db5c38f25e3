"""Pieces that differentiate the loss themselves: for its curvature, or at an earlier point.

They take the loss, as a function of the parameters, from the extra arguments of ``update``.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.transforms.algebra import recurrence, timed, zeros_for
from jaxopt_notes.transforms.noise import with_fresh_keys
from jaxopt_notes.transforms.rules import Role, Rule, when
from jaxopt_notes.transforms.settings import Count, Decay, Key, Period
from jaxopt_notes.transforms.value import Link, piece, rule_of

_LOSSES = {
    "value_fn": "the loss on this batch, which fit supplies",
    "full_value_fn": "the mean loss over all rows, which fit supplies unless the data is streamed",
}


def _gradient(name: str, params: Tree, extra: dict[str, Any]) -> Callable[[Tree], Tree]:
    """The direction of steepest ascent of the extra argument ``name``."""
    if params is None or extra.get(name) is None:
        raise TypeError(
            f"this optimizer needs update(grads, state, params, {name}=f), "
            f"where f(params) is {_LOSSES[name]}"
        )
    return lambda point: each(jnp.conj, jax.grad(extra[name])(point))


def _signs(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        return jax.random.rademacher(key, shape, dtype)
    return jax.lax.complex(*jax.random.rademacher(key, (2, *shape), jnp.finfo(dtype).dtype))


@piece
def hutchinson(key: Key = None) -> Rule:
    """Replace the input by u ⊙ Hu for random signs u, whose mean is the Hessian's diagonal.

    H is that of ``value_fn`` (Bekas et al., 2007). A complex number gets the mean of its two parts.

    https://doi.org/10.1016/j.apnum.2007.01.003

    >>> probe, x = jn.hutchinson(), jnp.ones(2)
    >>> print(probe.update(x, probe.init(x), x, value_fn=lambda x: x[0] ** 2 + 3 * x[1] ** 2)[0])
    [2. 6.]
    """

    def draw(now: jax.Array, updates: Tree, params: Tree, extra: dict[str, Any]) -> Tree:
        gradient = _gradient("value_fn", params, extra)
        moving = each(lambda _, p: p, updates, params)
        signs = optax.tree.random_like(now, moving, _signs)
        product = jax.jvp(gradient, (moving,), (signs,))[1]
        return each(lambda u, hu: (hu / u).real, signs, product)

    return with_fresh_keys(draw, key, Role.OBJECTIVE)


@piece
def running_curvature(decay: Decay, interval: Period = 10, estimator: Link | None = None) -> Rule:
    """Sophia's h: every ``interval`` steps, h ← β·h + (1 − β)·estimate (Liu et al., 2023).

    The estimator is ``hutchinson()`` unless one is given. As in optax, the output is h from before
    this step, and the loss may be passed as ``obj_fn``.

    https://arxiv.org/abs/2305.14342

    >>> h, loss = jn.running_curvature(0.5), lambda x: 2 * x**2
    >>> _, state = h.update(4.0, h.init(1.0), 1.0, value_fn=loss)
    >>> print(h.update(4.0, state, 1.0, value_fn=loss)[0])
    2.0
    """
    probe = rule_of(hutchinson() if estimator is None else estimator)
    average = rule_of(
        recurrence(lambda h, x: (decay.average(h, x.real), x), lambda p: jnp.zeros_like(p.real))
    )

    def init(params: Tree) -> dict[str, Any]:
        return {"diagonal": average.init(params), "estimator": probe.init(params)}

    def at(t: jax.Array) -> Rule:
        def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
            loss = extra.get("obj_fn") or extra.get("value_fn")
            extra |= {"value_fn": loss, "obj_fn": loss}

            def refresh() -> dict[str, Any]:
                estimate, inner = probe.update(updates, state["estimator"], params, **extra)
                _, diagonal = average.update(estimate, state["diagonal"], params)
                return {"diagonal": diagonal, "estimator": inner}

            earlier = each(lambda _, h: h, updates, state["diagonal"])
            return earlier, when(t % interval == 0, refresh, lambda: state)

        return Rule(init, update, Role.OBJECTIVE, compressible=lambda state: [state["diagonal"]])

    return rule_of(timed(at))._replace(obstacle=lambda leaves: "")


@piece
def gradient_at(shift: Link, times: Count = 1, axis_name: str | None = None) -> Rule:
    """Replace the input by the gradient of ``value_fn`` at the parameters plus ``shift``'s output.

    With more ``times``, each new gradient shifts the point further. In place of ``value_fn`` it
    takes optax's ``grad_fn(params, index)``. Gradients are averaged over any mapped ``axis_name``.

    >>> ahead = jn.gradient_at(jn.scale(0.5))
    >>> print(ahead.update(2.0, ahead.init(1.0), 1.0, value_fn=jnp.square)[0])
    4.0
    """
    inner = rule_of(shift)

    def update(grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        for index in range(times):
            step, state = inner.update(grads, state, params, **extra)
            params = trees.merge(each(jnp.add, params, step), params)
            given = extra.get("grad_fn")
            found = given(params, index) if given else _gradient("value_fn", params, extra)(params)
            found = found if axis_name is None else jax.lax.pmean(found, axis_name)
            grads = each(lambda old, new: trees.cast(new, old.dtype), grads, found)
        return grads, state

    return Rule(inner.init, update, Role.OBJECTIVE, compressible=inner.compressible)


class Snapshot(NamedTuple):
    """The state of ``variance_reduction``: an earlier point, and the full gradient there."""

    params: Tree
    gradient: Tree


@piece
def variance_reduction(interval: Period) -> Rule:
    """SVRG's gradient g − ∇f(w̃) + ∇F(w̃), with w̃ ← parameters every ``interval`` steps.

    f is ``value_fn`` and F is ``full_value_fn``. The mean is that of g, but the noise vanishes
    as the parameters and w̃ approach a minimum (Johnson and Zhang, 2013).

    https://papers.nips.cc/paper/4937-accelerating-stochastic-gradient-descent-using-predictive-variance-reduction

    >>> quiet, batch, full = jn.variance_reduction(10), lambda x: 5 * x, lambda x: 2 * x
    >>> print(quiet.update(5.0, quiet.init(1.0), 1.0, value_fn=batch, full_value_fn=full)[0])
    2.0
    """

    def at(t: jax.Array) -> Rule:
        def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
            of_all, of_batch = (_gradient(f, params, extra) for f in ("full_value_fn", "value_fn"))

            def refresh() -> Snapshot:
                return Snapshot(each(jnp.copy, params), of_all(params))

            then = when(t % interval == 0, refresh, lambda: state)
            noise = each(jnp.subtract, of_batch(then.params), then.gradient)
            return each(jnp.subtract, updates, noise), then

        return Rule(
            lambda params: Snapshot(zeros_for(params), zeros_for(params)), update, Role.OBJECTIVE
        )

    return rule_of(timed(at))._replace(obstacle=lambda leaves: "")
