"""Which way an analysis takes, for the memory that it may use."""

import enum
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import psutil

from jaxopt_notes._core import checks, trees
from jaxopt_notes._core.checks import MAX_BYTES
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.linalg.dense import is_dense

Method = Literal["auto", "dense", "lanczos", "lean"]

FULL_BASIS = 120
"""The vectors of a full Lanczos basis. For a model too large for it, a call costs little."""

_FOR_ANALYSIS = 1 / 2  # of a device's memory; the model and its activations need the rest
_FOR_SPEED = 1 / 8  # of it, for vectors that only save products


class Way(enum.Enum):
    DENSE = enum.auto()
    IN_PROGRAM = enum.auto()
    LEAN = enum.auto()


class Needs(NamedTuple):
    """In vectors of the parameters' size."""

    lean: float
    in_program: float
    fastest: float = FULL_BASIS


@functools.cache
def device_memory() -> int:
    stats = jax.local_devices()[0].memory_stats() or {}  # a CPU has none
    return stats.get("bytes_limit") or psutil.virtual_memory().total


def most_bytes(max_bytes: float | None) -> int:
    """The user's limit, or else the device's."""
    if max_bytes is None:
        return int(_FOR_ANALYSIS * device_memory())
    return int(checks.positive("max_bytes", max_bytes))


def bytes_of(objective: Objective, vectors: float) -> float:
    return vectors * objective.size * objective.dtype.itemsize


def are_spare(objective: Objective, vectors: float, max_bytes: float | None = None) -> bool:
    """Whether that many vectors may be spent on speed."""
    spare = min(_FOR_SPEED * device_memory(), MAX_BYTES) if max_bytes is None else max_bytes
    return bytes_of(objective, vectors) <= spare


def check_dense_fits(objective: Objective, max_bytes: float | None) -> None:
    advice = "eigenpairs(), density(), diagonal() and @ need none; only= chooses fewer leaves"
    limit = MAX_BYTES if max_bytes is None else max_bytes
    checks.matrix_fits(objective.size, objective.size, objective.dtype, advice, limit)


def way_of(
    objective: Objective,
    method: Method,
    products: int,
    needs: Needs,
    max_bytes: float | None,
    given: Any = None,
) -> Way:
    """``products`` is about how many iteration would take, and ``given`` the other arguments."""
    checks.one_of("method", method, ("auto", "dense", "lanczos", "lean"))
    if method == "dense" or (method == "auto" and is_dense(objective.size, products)):
        check_dense_fits(objective, max_bytes)
        return Way.DENSE
    most = most_bytes(max_bytes)
    is_better_lean = objective.layout.split or not are_spare(objective, needs.fastest, max_bytes)
    if method != "lean" and not is_better_lean:
        return Way.IN_PROGRAM
    if trees.is_traced((objective, given, jnp.zeros(()))):  # inside jit, even that is
        if method == "lean":
            raise TypeError("method='lean' runs in Python, and so not under jit, vmap or grad")
        way, vectors = Way.IN_PROGRAM, min(needs.in_program, needs.fastest)
    else:
        way, vectors = Way.LEAN, needs.lean * objective.layout.share_of(objective.params)
    if bytes_of(objective, vectors) > most:
        raise ValueError(
            f"vectors of {objective.size:,} numbers need {bytes_of(objective, vectors):.3g} bytes "
            f"here, but max_bytes is {most:.3g}; raise it, or choose fewer leaves with only="
        )
    return way
