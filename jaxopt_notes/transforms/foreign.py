"""optax's transformations as links."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.transforms.rules import Offset, Probe, Role, Rule, nodes_in, thawed, without_names

# Moving averages that are never subtracted from one another.
_COMPRESSIBLE = (
    optax.ScaleByAdamState
    | optax.ScaleByAmsgradState
    | optax.ScaleByAdaDeltaState
    | optax.ScaleByBeliefState
    | optax.ScaleByLionState
    | optax.ScaleByRmsState
    | optax.ScaleByRssState
    | optax.TraceState
)


def adopted(foreign: Any) -> Rule:
    """The rule of an optax transformation. It sees zeros for frozen leaves, which stay frozen."""
    if isinstance(foreign, optax.MultiSteps):
        foreign = optax.GradientTransformationExtraArgs(foreign.init, foreign.update)
    if not (hasattr(foreign, "init") and hasattr(foreign, "update")):
        hint = "; call it, as in adam(1e-3) or lbfgs()" if callable(foreign) else ""
        raise TypeError(f"expected a transformation with init and update, not {foreign!r}{hint}")
    foreign = optax.with_extra_args_support(foreign)

    def init(params: Tree) -> Any:
        state = foreign.init(params)
        if nodes_in(state, optax.LookaheadState):
            return Offset(each(jnp.zeros_like, params), state)
        return state

    def update(updates: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        if isinstance(extra.get("probe"), Probe):
            raise ValueError("no largest stable rate can be derived through a link of optax's")
        whole = updates if params is None else thawed(updates, params)
        step = functools.partial(foreign.update, **_as_expected(extra, state))
        step = functools.partial(_looking_ahead, step) if isinstance(state, Offset) else step
        whole, state = step(whole, state, params)
        return each(lambda _, new: new, updates, whole), state

    return Rule(
        init,
        update,
        Role.TURNING,
        obstacle=lambda leaves: "an optax transformation",
        compressible=lambda state: nodes_in(state, _COMPRESSIBLE),
    )


def _looking_ahead(update: Any, grads: Tree, state: Offset, params: Tree) -> Any:
    """optax's ``lookahead`` wants two sets of parameters. The slow ones live in our state."""
    both = optax.LookaheadParams(params, each(jnp.add, params, state.offset))
    (fast, slow), inner = update(grads, state.inner, both)
    return fast, Offset(each(lambda x, a, b: x + b - a, state.offset, fast, slow), inner)


def _as_expected(extra: dict[str, Any], state: Any) -> dict[str, Any]:
    """The extra arguments, with the loss under the name and in the form that optax asks for."""
    extra, loss = without_names(extra), extra.get("value_fn")
    if nodes_in(state, optax.contrib.SAMState):  # which refuses all others
        gradient = loss and (lambda params, _: each(jnp.conj, jax.grad(loss)(params)))
        return {"grad_fn": extra.get("grad_fn", gradient)}
    if loss and nodes_in(state, optax.contrib.SophiaState):
        return {"obj_fn": loss} | extra
    return extra
