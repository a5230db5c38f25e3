"""Recipes around another optimizer, ours or optax's."""

import jax
import jax.numpy as jnp

from jaxopt_notes import transforms as t
from jaxopt_notes.optimizers._shared import series
from jaxopt_notes.transforms.rules import Role, Rule
from jaxopt_notes.transforms.settings import Count, Fraction, Period, checked
from jaxopt_notes.transforms.value import Link, Transformation, piece, rule_of


@checked
def lookahead(
    fast_optimizer: Link, sync_period: Period, slow_step_size: Fraction, reset_state: bool = False
) -> Transformation:
    """Lookahead: after each ``sync_period`` steps, keep a share of their way (Zhang et al., 2019).

    The parameters are plain ones: optax's fast weights. ``evaluation_params`` gives the slow ones,
    and ``fit`` validates and returns those.

    Args:
        fast_optimizer: The one that takes the steps.

    https://arxiv.org/abs/1907.08610

    >>> print(jn.fit(lambda x: x, 0.0, jn.lookahead(jn.sgd(1.0), 5, 0.5), steps=10).params)
    -5.0
    """
    fast = t.restarted(sync_period, fast_optimizer) if reset_state else fast_optimizer
    return series(fast=fast, slow=t.slow_weights(sync_period, slow_step_size))


@checked
def sam(
    optimizer: Link,
    adv_optimizer: Link,
    sync_period: Count = 2,
    reset_state: bool = True,
    opaque_mode: bool = False,
    batch_axis_name: str | None = None,
) -> Transformation:
    """Sharpness-aware minimization: descend by the gradient a little uphill (Foret et al., 2021).

    As in optax, that point is ``sync_period`` − 1 reversed steps of ``adv_optimizer`` away; the
    paper's is ``chain(normalize(), sgd(ρ))``. With ``opaque_mode``, one update does it all on one
    batch, and needs ``value_fn``, which ``fit`` supplies, or optax's ``grad_fn``. Without, each of
    those steps is an update of its own.

    Args:
        batch_axis_name: A mapped axis over which the uphill gradients are averaged.

    https://arxiv.org/abs/2010.01412

    >>> flat = jn.sam(jn.sgd(0.25), jn.chain(jn.normalize(), jn.sgd(0.5)), opaque_mode=True)
    >>> print(flat.update(2.0, flat.init(1.0), 1.0, value_fn=jnp.square)[0])
    -0.75
    """
    uphill: Link = t.chain(adversary=adv_optimizer, reverse=t.scale(-1.0))
    if reset_state and sync_period > 1:
        uphill = t.restarted(sync_period - 1, uphill)
    if not opaque_mode:
        return t.excursion(uphill, optimizer, sync_period)
    shifted = t.gradient_at(uphill, sync_period - 1, batch_axis_name) if sync_period > 1 else None
    return series(sam=shifted, optimizer=optimizer)


def _agreeing(step: jax.Array, gradient: jax.Array) -> jax.Array:
    return (step.conj() * gradient).real


@piece
def cautious(optimizer: Link) -> Rule:
    """Keep only the parts of each step that lead down this gradient (Liang et al., 2024).

    Each leaf is scaled up by the share that is dropped. Wrap a direction such as Adam's ratio, and
    add weight decay and the rate after it, as the paper does; or wrap a whole optimizer. The first
    output tells which it is.

    https://arxiv.org/abs/2411.16085

    >>> careful, x = jn.cautious(jn.sgd(1.0, momentum=0.5)), jnp.zeros(2)
    >>> _, state = careful.update(jnp.array([4.0, 4.0]), careful.init(x))
    >>> print(abs(careful.update(jnp.array([1.0, -1.0]), state)[0]))
    [6. 0.]
    """

    def step(known: jax.Array, agreement: jax.Array) -> tuple[jax.Array, Link]:
        sign = jnp.where(known == 0, jnp.sign(agreement), known)

        def kept(step: jax.Array, gradient: jax.Array) -> jax.Array:
            mask = (sign * _agreeing(step, gradient) > 0).astype(step.real.dtype)
            return step * mask / jnp.maximum(mask.sum() / max(mask.size, 1), 1e-3)

        return sign, t.parallel(kept, t.recall("step"), t.identity())

    agreement = t.parallel(_agreeing, t.recall("step"), t.identity())
    whole, inner = (
        rule_of(t.let(t.feedback({"agreement": agreement}, step), step=optimizer)),
        rule_of(optimizer),
    )
    return whole._replace(role=inner.role & ~Role.SEARCH | Role.IRREGULAR)
