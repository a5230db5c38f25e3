"""Optimizers that quiet the noise of mini-batches without a decaying learning rate."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from jaxopt_notes import transforms as t
from jaxopt_notes._core import checks
from jaxopt_notes.optimizers._shared import decay_weights, rms, series, velocity
from jaxopt_notes.transforms.settings import Decay, DType, NonNegative, Period, checked
from jaxopt_notes.transforms.value import Link, Transformation

Share = Annotated[Any, checks.fraction]
Steps = Annotated[Any, checks.non_negative]


def _next_rate(schedule: Any, step: jax.Array) -> Any:
    """optax weights each iterate by the rate of the step after it."""
    return schedule(optax.safe_increment(step))


def _ramp(peak: Any, length: Any, step: jax.Array) -> jax.Array:
    return peak * jnp.where(step < length, step / jnp.where(length > 0, length, 1), 1)


def _warmed_up(rate: Any, steps: Any) -> Any:
    if steps is not None and callable(rate):
        raise ValueError("warmup_steps needs a constant learning rate; put it in the schedule")
    return rate if steps is None else Partial(_ramp, rate, steps)


@checked
def schedule_free(
    base_optimizer: Link,
    learning_rate: NonNegative,
    b1: Share = 0.9,
    weight_lr_power: NonNegative = 2.0,
    state_dtype: DType = None,
) -> Transformation:
    """Schedule-free learning: ``base_optimizer``, then ``averaging`` (Defazio et al., 2024).

    The base has no momentum, and its own learning rate, which may warm up but need not decay.
    ``learning_rate`` repeats it, to weight the average. Evaluate ``evaluation_params``, as ``fit``
    does, and not the parameters themselves.

    Args:
        b1: The average's share in the point at which gradients are taken.

    https://arxiv.org/abs/2405.15682

    >>> optimizer = jn.schedule_free(jn.rmsprop(0.1), 0.1)
    >>> print(jn.fit(lambda x: (x - 3) ** 2, 0.0, optimizer, epochs=500).params.round(1))
    3.0
    """
    if callable(learning_rate):
        is_leaf = jax.tree_util.all_leaves([learning_rate])
        learning_rate = Partial(_next_rate, Partial(learning_rate) if is_leaf else learning_rate)
    average = t.averaging(learning_rate, b1, weight_lr_power, state_dtype)
    return t.chain(base=base_optimizer, averaging=average)


@checked
def schedule_free_sgd(
    learning_rate: NonNegative = 1.0,
    warmup_steps: Steps = None,
    b1: Share = 0.9,
    weight_decay: NonNegative = None,
    weight_lr_power: NonNegative = 2.0,
    state_dtype: DType = None,
) -> Transformation:
    """``schedule_free`` over the step −rate·(g + λ·parameter), with a linear warm-up.

    Args:
        b1: As for ``schedule_free``.

    https://arxiv.org/abs/2405.15682

    >>> optimizer = jn.schedule_free_sgd(0.25, warmup_steps=10)
    >>> print(jn.fit(lambda x: (x - 3) ** 2, 0.0, optimizer, epochs=200).params.round(1))
    3.0
    """
    rate = _warmed_up(learning_rate, warmup_steps)
    base = series(weight_decay=decay_weights(weight_decay), learning_rate=t.learning_rate(rate))
    return schedule_free(base, rate, b1, weight_lr_power, state_dtype)


@checked
def schedule_free_adamw(
    learning_rate: NonNegative = 0.0025,
    warmup_steps: Steps = None,
    b1: Share = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    weight_lr_power: NonNegative = 2.0,
    state_dtype: DType = None,
) -> Transformation:
    """``schedule_free`` over the step −rate·(g / (√v̂ + ε) + λ·parameter), with a linear warm-up.

    Args:
        b1: As for ``schedule_free``.

    https://arxiv.org/abs/2405.15682

    >>> optimizer = jn.schedule_free_adamw(0.5)
    >>> print(jn.fit(lambda x: (x - 3) ** 2, 0.0, optimizer, epochs=300).params.round(1))
    3.0
    """
    rate = _warmed_up(learning_rate, warmup_steps)
    base = series(
        rmsprop=t.ratio(t.identity(), rms(b2, eps)),
        weight_decay=decay_weights(weight_decay),
        learning_rate=t.learning_rate(rate),
    )
    return schedule_free(base, rate, b1, weight_lr_power, state_dtype)


@checked
def svrg(
    learning_rate: NonNegative,
    snapshot_interval: Period = 100,
    momentum: Decay = None,
    nesterov: bool = False,
) -> Transformation:
    """SVRG: ``sgd`` on the gradient of ``variance_reduction`` (Johnson and Zhang, 2013).

    On a strongly convex loss it converges linearly at a constant rate. A step costs two gradients,
    and a snapshot a pass over the data, so let the interval be the steps of one or two epochs.
    ``update`` needs ``value_fn`` and ``full_value_fn``, which ``fit`` supplies.

    Args:
        snapshot_interval: Steps from one snapshot to the next.

    https://papers.nips.cc/paper/4937-accelerating-stochastic-gradient-descent-using-predictive-variance-reduction

    >>> optimizer, batch, full = jn.svrg(0.25), lambda x: (x - 9) ** 2, lambda x: (x - 4) ** 2
    >>> losses = {"value_fn": batch, "full_value_fn": full}
    >>> print(optimizer.update(jax.grad(batch)(0.0), optimizer.init(0.0), 0.0, **losses)[0])
    2.0
    """
    return series(
        svrg=t.variance_reduction(snapshot_interval),
        heavy_ball=velocity(momentum, nesterov),
        learning_rate=t.learning_rate(learning_rate),
    )
