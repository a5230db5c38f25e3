"""The 32-bit copies that JAX makes of the 64-bit NumPy arrays which a function captures.

JAX reuses such a copy for as long as any trace holds it, as that of a user's jitted function does,
and does not notice when the original is changed in place.
"""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxopt_notes._core import inputs

_originals: dict[int, Any] = {}  # for the id of each living copy, a weak reference or None


def refresh(references: Iterable[weakref.ref[np.ndarray]]) -> bool:
    """Bring the copies that have outlived their trace up to date. Returns whether any was not."""
    living = [copy for reference in references if (copy := reference()) is not None]
    _find_originals([copy for copy in living if id(copy) not in _originals])
    changed = False
    for copy in living:
        if (original := _originals[id(copy)]()) is not None:
            inputs.check_32_bits(original, inputs.captured_name(original))
            now = original.astype(copy.dtype)
            if now.tobytes() != copy.tobytes():
                copy.setflags(write=True)
                copy[...], changed = now, True
    return changed


def _find_originals(copies: list[np.ndarray]) -> None:
    """JAX refers weakly to each original, so the garbage collector knows of them all."""
    if not copies:
        return
    for copy in copies:
        _originals[id(copy)] = lambda: None
        weakref.finalize(copy, _originals.pop, id(copy), None)
    kinds = {(copy.shape, 2 * copy.itemsize) for copy in copies}
    for reference in gc.get_objects():
        x = reference() if type(reference) is weakref.ref else None
        if type(x) is np.ndarray and (x.shape, x.itemsize) in kinds and x.dtype.kind in "iufc":
            for copy in jax.make_jaxpr(lambda x=x: x)().consts:
                if id(copy) in _originals:
                    _originals[id(copy)] = weakref.ref(x)
