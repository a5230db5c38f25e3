"""Any optimizer made to handle a penalty that has kinks."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_notes._core import trees
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes.transforms.rules import Role, Rule, compressible_in, role_of
from jaxopt_notes.transforms.value import Link, piece, rule_of


@piece
def proximal(optimizer: Link, penalty: Any) -> Rule:
    """Make ``optimizer`` minimize loss + ``penalty``, given the gradient g of the loss alone.

    A prox after each step is only right for plain SGD, because other optimizers rescale g but not
    the penalty. So this keeps a subgradient s of the penalty and lets the optimizer work on g + s,
    which is 0 exactly at a solution. For the optimizer's step u:

        z = x + η·s + u,    x ← prox(z, η),    s ← (z − x) / η.

    Every η > 0 has the same solutions for a convex penalty. The ratio of steps to gradients so far
    makes this the proximal gradient method for SGD; √t times that, which is used here, also
    averages the noise of mini-batches out of s, so that zeros stay zeros. For ``l0``, η decides
    the threshold, and it is the plain ratio.

    >>> optimizer = jn.proximal(jn.sgd(0.5), jn.regularizers.l1(1.0))
    >>> x = jnp.array([0.25, 3.0])
    >>> print(x + optimizer.update(jnp.zeros(2), optimizer.init(x), x)[0])
    [0.  2.5]
    """
    if not hasattr(penalty, "prox"):
        raise TypeError(
            f"the penalty needs a prox, as those of jn.regularizers have, but is {penalty!r}; "
            "add a smooth penalty to the loss instead"
        )
    inner, convex = rule_of(optimizer), getattr(penalty, "convex", True)
    if Role.AVERAGE in inner.role:
        raise ValueError(
            "this optimizer returns an average that no prox has seen, so zeros and "
            "constraints would not hold; add a smooth penalty to the loss, or use another optimizer"
        )

    def init(params: Tree) -> dict[str, Any]:
        slope = jax.grad(penalty)(params) if convex else each(jnp.zeros_like, params)
        return {
            "inner": inner.init(params),
            "subgradient": each(jnp.conj, slope),
            **{name: jnp.zeros(()) for name in ("count", "steps", "gradients")},
        }

    def update(grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        if params is None:
            raise ValueError("a penalty needs the parameters: call update(grads, state, params)")
        slope = state["subgradient"]
        total = each(jnp.add, grads, slope)
        step, inner_state = inner.update(total, state["inner"], params, **extra)

        count = state["count"] + 1
        steps = jnp.hypot(state["steps"], trees.norm(step))
        gradients = jnp.hypot(state["gradients"], trees.norm(each(lambda _, g: g, step, total)))
        eta = steps / trees.nonzero(gradients) * (jnp.sqrt(count) if convex else 1)

        def ahead(x: jax.Array, s: jax.Array, u: jax.Array) -> jax.Array:
            return trees.cast(x + (eta * s + u), x.dtype)

        z = trees.merge(each(ahead, params, slope, step), params)
        moved = penalty.prox(z, eta)

        def unless_still(u: jax.Array, new: jax.Array, old: Any) -> jax.Array:
            return jnp.where(u.any(), trees.cast(new, u.dtype), old)

        new_slope = each(lambda z, x: (z - x) / trees.nonzero(eta), z, moved)
        return each(lambda u, new, x: unless_still(u, new - x, u), step, moved, params), {
            "inner": inner_state,
            "subgradient": trees.merge(each(unless_still, step, new_slope, slope), slope),
            "count": count,
            "steps": steps,
            "gradients": gradients,
        }

    return Rule(
        init, update, role_of([inner]), inner.rate, compressible=compressible_in({"inner": inner})
    )
