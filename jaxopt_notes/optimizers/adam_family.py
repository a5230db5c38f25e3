"""Adam and its relatives. Arguments and defaults are optax's wherever it has the optimizer.

Below, m and v are the moving averages of g and |g|², and a hat marks bias correction.
"""

from jaxopt_notes import transforms as t
from jaxopt_notes.optimizers._shared import adamax_direction, decay_weights, mean, rms, series
from jaxopt_notes.transforms.adaptive import Threshold
from jaxopt_notes.transforms.settings import Decay, DType, Mask, NonNegative, checked
from jaxopt_notes.transforms.value import Transformation


@checked
def adam(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType = None,
    *,
    nesterov: bool = False,
) -> Transformation:
    """Adam: step = −rate·m̂ / (√v̂ + ε) (Kingma and Ba, 2015).

    https://arxiv.org/abs/1412.6980

    >>> jn.adam(1e-3)
    chain(
        adam=ratio(
            chain(momentum(0.9), bias_correction(0.9)),
            chain(mean_square(0.999), bias_correction(0.999), root(eps=1e-08)),
        ),
        learning_rate=learning_rate(0.001),
    )
    """
    return adamw(learning_rate, b1, b2, eps, eps_root, mu_dtype, 0.0, nesterov=nesterov)


@checked
def adamw(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType = None,
    weight_decay: NonNegative = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
) -> Transformation:
    """AdamW: step = −rate·(m̂ / (√v̂ + ε) + λ·parameter) (Loshchilov and Hutter, 2019).

    https://arxiv.org/abs/1711.05101

    >>> optimizer = jn.adamw(0.1, weight_decay=0.5)
    >>> print(f"{optimizer.update(3.0, optimizer.init(2.0), 2.0)[0]:.4g}")
    -0.2
    """
    direction = t.ratio(mean(b1, nesterov, mu_dtype), rms(b2, eps, eps_root))
    return series(
        **{"nadam" if nesterov else "adam": direction},
        weight_decay=decay_weights(weight_decay, mask),
        learning_rate=t.learning_rate(learning_rate),
    )


def nadam(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType = None,
    *,
    nesterov: bool = True,
) -> Transformation:
    """Nadam: Adam with the look-ahead of ``nesterov`` in place of m̂ (Dozat, 2016).

    https://openreview.net/pdf?id=OM0jvwB8jIp57ZJjtNEZ

    >>> optimizer = jn.nadam(0.3, b1=0.5)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.4
    """
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


def nadamw(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType = None,
    weight_decay: NonNegative = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = True,
) -> Transformation:
    """NadamW: ``nadam`` with the weight decay of ``adamw``.

    https://openreview.net/pdf?id=OM0jvwB8jIp57ZJjtNEZ

    >>> optimizer = jn.nadamw(0.3, b1=0.5, weight_decay=0.5)
    >>> print(f"{optimizer.update(3.0, optimizer.init(2.0), 2.0)[0]:.4g}")
    -0.7
    """
    return adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov
    )


@checked
def amsgrad(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
) -> Transformation:
    """AMSGrad: step = −rate·m̂ / (√(largest v̂ so far) + ε) (Reddi, Kale and Kumar, 2018).

    The paper's form has neither bias correction.

    Args:
        bias_correction_mu: Whether to correct m.
        bias_correction_nu: Whether to correct v.

    https://openreview.net/forum?id=ryQu7f-RZ

    >>> optimizer = jn.amsgrad(0.1, b1=0.0)
    >>> _, state = optimizer.update(4.0, optimizer.init(0.0))
    >>> print(f"{optimizer.update(1.0, state)[0]:.4g}")
    -0.025
    """
    numerator = mean(b1, dtype=mu_dtype) if bias_correction_mu else t.momentum(b1, mu_dtype)
    correction = [t.bias_correction(b2)] if bias_correction_nu else []
    denominator = t.chain(t.mean_square(b2), *correction, t.running_max(), t.root(eps, eps_root))
    return series(
        amsgrad=t.ratio(numerator, denominator), learning_rate=t.learning_rate(learning_rate)
    )


@checked
def adamax(
    learning_rate: NonNegative, b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-8
) -> Transformation:
    """AdaMax: step = −rate·m̂ / u, with u ← max(β₂·u, |g| + ε) (Kingma and Ba, 2015).

    https://arxiv.org/abs/1412.6980

    >>> optimizer = jn.adamax(0.1, b1=0.0, b2=0.5)
    >>> _, state = optimizer.update(4.0, optimizer.init(0.0))
    >>> print(f"{optimizer.update(1.0, state)[0]:.4g}")
    -0.05
    """
    return series(
        adamax=adamax_direction(b1, b2, eps), learning_rate=t.learning_rate(learning_rate)
    )


@checked
def radam(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    threshold: Threshold = 5.0,
    *,
    nesterov: bool = False,
) -> Transformation:
    """RAdam: momentum alone at first, then Adam scaled by ``rectification`` (Liu et al., 2020).

    Args:
        threshold: The effective length of v's average from which on v is used.

    https://arxiv.org/abs/1908.03265

    >>> optimizer = jn.radam(0.1)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.3
    """
    rectified = rms(b2, eps, eps_root, t.rectification(b2, threshold))
    return series(
        radam=t.ratio(mean(b1, nesterov), rectified), learning_rate=t.learning_rate(learning_rate)
    )


@checked
def adabelief(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-16,
    eps_root: NonNegative = 1e-16,
    weight_decay: NonNegative = None,
    weight_decay_mask: Mask = None,
    *,
    nesterov: bool = False,
) -> Transformation:
    """AdaBelief: Adam with v the moving average of |g − m|² (Zhuang et al., 2020).

    https://arxiv.org/abs/2010.07468

    >>> optimizer = jn.adabelief(0.1, b1=0.5)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.2
    """
    spread = t.chain(t.mean_square(b2, floor=eps_root), t.bias_correction(b2), t.root(eps))
    return series(
        adabelief=t.belief(b1, spread, nesterov),
        weight_decay=decay_weights(weight_decay, weight_decay_mask),
        learning_rate=t.learning_rate(learning_rate),
    )


@checked
def yogi(
    learning_rate: NonNegative, b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-3
) -> Transformation:
    """Yogi: Adam with v ← v − (1 − β₂)·sign(v − |g|²)·|g|² (Zaheer et al., 2018).

    https://proceedings.neurips.cc/paper/2018/file/90365351ccc7437a1309dc64e4db32a3-Paper.pdf

    >>> optimizer = jn.yogi(0.1, eps=1.0)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.075
    """
    spread = t.chain(t.additive_mean_square(b2, 1e-6), t.bias_correction(b2), t.root(eps))
    return series(yogi=t.ratio(mean(b1), spread), learning_rate=t.learning_rate(learning_rate))


@checked
def lion(
    learning_rate: NonNegative,
    b1: Decay = 0.9,
    b2: Decay = 0.99,
    mu_dtype: DType = None,
    weight_decay: NonNegative = 1e-3,
    mask: Mask = None,
) -> Transformation:
    """Lion: step = −rate·(sign(β₁·m + (1 − β₁)·g) + λ·parameter) (Chen et al., 2023).

    https://arxiv.org/abs/2302.06675

    >>> optimizer = jn.lion(0.1, weight_decay=0.0)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.1
    """
    return series(
        lion=t.sign_momentum(b1, b2, mu_dtype),
        weight_decay=decay_weights(weight_decay, mask),
        learning_rate=t.learning_rate(learning_rate),
    )


@checked
def laprop(
    learning_rate: NonNegative, b1: Decay = 0.9, b2: Decay = 0.999, eps: NonNegative = 1e-15
) -> Transformation:
    """LaProp: the corrected mean of g / (√v̂ + ε) (Ziyin, Wang and Ueda, 2020).

    It scales first and averages second; Adam does both to the raw gradient.

    https://arxiv.org/abs/2002.04839

    >>> optimizer = jn.laprop(0.3, b1=0.5, b2=0.0)
    >>> _, state = optimizer.update(100.0, optimizer.init(0.0))
    >>> print(f"{optimizer.update(-1.0, state)[0]:.4g}")
    0.1
    """
    return series(
        laprop=t.chain(normalized=t.ratio(t.identity(), rms(b2, eps)), mean=mean(b1)),
        learning_rate=t.learning_rate(learning_rate),
    )


@checked
def swats(
    learning_rate: NonNegative = 1e-3,
    b1: Decay = 0.9,
    b2: Decay = 0.999,
    eps: NonNegative = 1e-9,
    tolerance: NonNegative = 1e-5,
) -> Transformation:
    """Adam that hands over to SGD with momentum, at a step and a rate that it finds itself.

    See ``switch_when_settled`` for the rule (Keskar and Socher, 2017). The paper uses ε as the
    tolerance too, but 1e-9 is below what float32 resolves in a rate.

    Args:
        tolerance: How close the estimated rate must come to its average.

    https://arxiv.org/abs/1712.07628

    >>> optimizer = jn.swats(0.1)
    >>> print(f"{optimizer.update(3.0, optimizer.init(0.0))[0]:.4g}")
    -0.1
    """
    spread = t.chain(t.mean_square(b2), t.root(eps), t.bias_correction(b2, after_root=True))
    first = series(adam=t.ratio(mean(b1), spread), learning_rate=t.learning_rate(learning_rate))
    return t.switch_when_settled(first, t.momentum(b1), b2, tolerance)
