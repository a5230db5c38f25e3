"""Fragments that several recipes have in common."""

from typing import Any

from jaxopt_notes import transforms as t
from jaxopt_notes.transforms.settings import Forgetting
from jaxopt_notes.transforms.value import Link, Transformation


def series(**links: Link | None) -> Transformation:
    """A chain of the links that are not ``None``."""
    return t.chain(**{name: link for name, link in links.items() if link is not None})


def is_off(setting: Any) -> bool:
    """Whether a setting is absent or a concrete zero. A traced or scheduled one counts as on."""
    if isinstance(setting, Forgetting):
        setting = setting.keep
    return setting is None or (isinstance(setting, float) and setting == 0)


def decay_weights(strength: Any, mask: Any = None) -> Link | None:
    return None if is_off(strength) else t.weight_decay(strength, mask)


def velocity(momentum: Any, nesterov: bool = False, **options: Any) -> Link | None:
    """Heavy-ball momentum, if there is any."""
    if not is_off(momentum):
        return t.heavy_ball(momentum, nesterov, **options)
    if nesterov:
        raise ValueError("nesterov=True needs a momentum above 0")
    return None


def mean(b1: Any, nesterov: bool = False, dtype: Any = None) -> Link:
    """The numerator of Adam: the corrected mean of the gradient, or Nadam's look-ahead."""
    if nesterov:
        return t.nesterov(b1, dtype=dtype)
    return t.chain(t.momentum(b1, dtype), t.bias_correction(b1))


def rms(b2: Any, eps: Any, eps_root: Any = 0.0, *then: Link) -> Link:
    """The denominator of Adam: the corrected root mean square of the gradient."""
    return t.chain(t.mean_square(b2), t.bias_correction(b2), t.root(eps, eps_root), *then)


def adadelta_direction(rho: Any, eps: Any) -> Link:
    return t.chain(t.rms_scale(rho, eps=0.0, eps_root=eps), t.restore_units(rho, eps))


def adamax_direction(b1: Any, b2: Any, eps: Any) -> Link:
    return t.ratio(mean(b1), t.decaying_max(b2, eps))
