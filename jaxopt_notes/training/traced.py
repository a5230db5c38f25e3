"""A whole run as one program, for ``fit`` under ``jit``, ``vmap`` and ``grad``."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core.compilation import compiled
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.trees import Tree
from jaxopt_notes.training import chunks
from jaxopt_notes.training.chunks import AtMost, Columns
from jaxopt_notes.training.divergence import has_diverged
from jaxopt_notes.training.history import with_gaps_marked
from jaxopt_notes.training.outcome import handed_back, run_of
from jaxopt_notes.training.plan import Plan
from jaxopt_notes.training.run import Run
from jaxopt_notes.training.state import Job, Model, start
from jaxopt_notes.training.timetable import Epoch, Position, Segment, Timetable

_MOST_UNROLLED = 4  # stretches of equal segments, each of which holds a copy of the step


def run_traced(plan: Plan) -> Run:
    assert plan.epoch is not None
    given = plan.start, plan.optimizer_state, plan.validation_rows
    run = _whole_run(
        plan.job._replace(is_small=True), plan.timetable, plan.epoch, plan.columns, *given
    )
    return handed_back(run, plan)


@compiled
def _whole_run(
    job: Job,
    timetable: Timetable,
    epoch: Epoch,
    columns: Columns,
    first: Model,
    optimizer_state: Tree,
    validation_rows: Any,
) -> Run:
    segments = [counts for counts, _ in timetable.segments(Position(), epoch)]
    stretches = [(counts, len([*alike])) for counts, alike in itertools.groupby(segments)]
    entries = sum(counts.records for counts in segments)
    carry = start(job, first, optimizer_state), chunks.empty_table(columns, entries)
    if len(stretches) <= _MOST_UNROLLED:
        for counts, times in stretches:
            carry = chunks.repeated(job, counts, times, *carry)
    else:
        carry = _irregular(job, np.array(segments, np.int32), carry)
    progress, table = carry
    run = run_of(job, first, progress, with_gaps_marked(table), validation_rows)
    final = progress.evaluated if progress.best is None else progress.best.model
    compared = job, job.objective.batches, *jax.lax.stop_gradient((first.params, final))
    diverged = (run.code == Status.SUCCESS) & has_diverged(*compared)
    return dataclasses.replace(run, code=jnp.where(diverged, np.int32(Status.DIVERGED), run.code))


def _irregular(job: Job, segments: np.ndarray, carry: Any) -> Any:
    def turn(carry: Any, counts: Any) -> tuple[Any, None]:
        ranges = zip(counts, segments.min(0).tolist(), segments.max(0).tolist(), strict=True)
        bounded = (most if least == most else AtMost(count, most) for count, least, most in ranges)
        return chunks.segment(job, Segment(*bounded), *carry), None

    return jax.lax.scan(turn, carry, segments)[0]
