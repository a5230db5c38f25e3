"""SGD and the optimizers that came before Adam. Arguments and defaults are optax's."""

from jaxopt_notes import transforms as t
from jaxopt_notes.optimizers._shared import adadelta_direction, decay_weights, series, velocity
from jaxopt_notes.transforms.settings import Decay, DType, Mask, NonNegative, checked
from jaxopt_notes.transforms.value import Link, Transformation


@checked
def sgd(
    learning_rate: NonNegative,
    momentum: Decay = None,
    nesterov: bool = False,
    accumulator_dtype: DType = None,
) -> Transformation:
    """Gradient descent: step = −rate·g, or with momentum −rate·v for v ← β·v + g.

    Args:
        accumulator_dtype: The type in which v is stored.

    https://proceedings.mlr.press/v28/sutskever13.pdf

    >>> optimizer = jn.sgd(0.5, momentum=0.5, nesterov=True)
    >>> print(optimizer.update(1.0, optimizer.init(0.0))[0])
    -0.75
    """
    return series(
        heavy_ball=velocity(momentum, nesterov, dtype=accumulator_dtype),
        learning_rate=t.learning_rate(learning_rate),
    )


@checked
def adagrad(
    learning_rate: NonNegative,
    initial_accumulator_value: NonNegative = 0.1,
    eps: NonNegative = 1e-7,
) -> Transformation:
    """Adagrad: step = −rate·g / √(Σ|g|² + ε) (Duchi, Hazan and Singer, 2011).

    https://jmlr.org/papers/v12/duchi11a.html

    >>> optimizer = jn.adagrad(0.1, initial_accumulator_value=0.0)
    >>> _, state = optimizer.update(3.0, optimizer.init(0.0))
    >>> print(f"{optimizer.update(4.0, state)[0]:.4g}")
    -0.08
    """
    length = t.chain(t.sum_of_squares(initial_accumulator_value), t.root(eps_root=eps))
    return series(
        adagrad=t.ratio(t.identity(), length), learning_rate=t.learning_rate(learning_rate)
    )


@checked
def adadelta(
    learning_rate: NonNegative = None,
    rho: Decay = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask = None,
) -> Transformation:
    """Adadelta: step = −rate·g·rms(earlier steps) / rms(g) (Zeiler, 2012).

    With no learning rate, the rate is the paper's 1; optax then omits the sign and goes uphill.

    https://arxiv.org/abs/1212.5701

    >>> optimizer = jn.adadelta(rho=0.0)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.001
    """
    return series(
        weight_decay=decay_weights(weight_decay, weight_decay_mask),
        adadelta=adadelta_direction(rho, eps),
        learning_rate=t.learning_rate(1.0 if learning_rate is None else learning_rate),
    )


@checked
def rmsprop(
    learning_rate: NonNegative,
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Decay = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Transformation:
    """RMSprop: step = −rate·g / √(v + ε), with v the moving average of |g|².

    ``centered`` subtracts the squared mean from v (Graves, 2013). Momentum acts on the step.

    Args:
        initial_scale: The start of v.
        eps_in_sqrt: If false, the divisor is √v + ε.
        bias_correction: Whether to correct the averages for their start, as Adam does.

    https://arxiv.org/abs/1308.0850

    >>> optimizer = jn.rmsprop(0.1, decay=0.75)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.2
    """

    def corrected(moment: Link) -> Link:
        return t.chain(moment, t.bias_correction(decay)) if bias_correction else moment

    spread = corrected(t.mean_square(decay, initial_scale))
    if centered:
        spread = t.variance(spread, corrected(t.momentum(decay)))
    root = t.root(eps_root=eps) if eps_in_sqrt else t.root(eps)
    return series(
        rmsprop=t.ratio(t.identity(), t.chain(spread, root)),
        learning_rate=t.learning_rate(learning_rate),
        heavy_ball=velocity(momentum, nesterov),
    )
