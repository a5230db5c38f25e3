"""What all results share: they are immutable pytrees, carry a status and print readably."""

import dataclasses
import enum
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxopt_notes._core.compilation import lenient
from jaxopt_notes._core.trees import is_traced

T = TypeVar("T")


class Status(enum.IntEnum):
    """Why a computation stopped.

    >>> jn.conjugate_gradient([[1, 0], [0, -1]], [0, 1]).status
    <Status.NEGATIVE_CURVATURE: 5>
    """

    SUCCESS = 0
    """It did what was asked."""
    OUT_OF_STEPS = 1
    """The budget ran out first."""
    STALLED = 2
    """No step makes progress in this precision."""
    NON_FINITE = 3
    """A value or a derivative was NaN or infinite."""
    UNBOUNDED = 4
    """The function seems to fall without limit."""
    NEGATIVE_CURVATURE = 5
    """A matrix that had to be positive definite is not."""
    INFEASIBLE = 6
    """No point was found that meets the constraints, and no nearby point comes closer."""
    INTERRUPTED = 7
    """Ctrl-C was pressed."""
    PLATEAU = 8
    """The function levels off, so no minimum is singled out: it may lie elsewhere, or nowhere."""
    DIVERGED = 9
    """Training ended with a finite loss that is over a thousand times that of its start."""


class HasStatus:
    """A result whose ``code`` field is a ``Status``."""

    code: jax.Array

    @property
    def status(self) -> Status:
        return member(Status, self.code)

    @property
    def success(self) -> Any:
        return self.status == Status.SUCCESS


@dataclass_transform(frozen_default=True)
def result(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree that prints what its ``_describe`` returns.

    ``_describe`` sees one concrete result. A traced one, or a batch from ``vmap``, shows its
    fields instead; the first field must be a scalar in a single result.
    """
    cls = dataclasses.dataclass(frozen=True, eq=False)(cls)
    show_fields, first = cls.__repr__, next(iter(cls.__annotations__))

    def show(self: Any) -> str:
        single = getattr(getattr(self, first), "ndim", None) == 0
        return self._describe() if single and not is_traced(self) else show_fields(self)

    cls.__repr__ = lenient(show)  # type: ignore[method-assign]
    return jax.tree_util.register_dataclass(cls)


def member(kind: type[enum.IntEnum], code: Any) -> Any:
    """The enum member for a concrete code. A traced or batched code stays an array."""
    return code if is_traced(code) or np.ndim(code) else kind(int(code))
