"""What ``fit`` is asked to measure for its history, and which of that may stop it early."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import checks
from jaxopt_notes._core.tracing import Traced
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.batches import Batches, rows_in
from jaxopt_notes._objective.calling import (
    Loss,
    Mode,
    any_tree,
    checked_function,
    evaluate,
    measured,
    scalar,
)
from jaxopt_notes._objective.objective import Objective, placed
from jaxopt_notes.curvature.stability import as_trained, checked_response
from jaxopt_notes.training.chunks import Columns
from jaxopt_notes.training.entries import Entry
from jaxopt_notes.training.history import METRIC
from jaxopt_notes.training.state import Stopping
from jaxopt_notes.transforms.value import Link

_PROBED_ROWS = 256
_SIGNS = {"min": 1, "max": -1}


def checked_metrics(metrics: Any) -> dict[str, Loss]:
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"metrics must be a dict from names to functions, not {metrics!r}")
    return {str(name): checked_function(fn) for name, fn in (metrics or {}).items()}


def scoring(
    objective: Objective,
    loss: Loss,
    metrics: dict[str, Loss],
    own: Collection[str],
    validates: bool,
) -> Objective | None:
    """The measurements that take a pass of their own. ``own`` names the loss's metrics."""
    for name in metrics.keys() & own:
        raise ValueError(f"the metric '{name}' is both in metrics and returned by the loss")
    if not validates and not metrics:
        return None
    fn = functools.partial(_scores, loss if validates else None, metrics)
    return objective.changed(fn=fn, output=any_tree, mode=Mode.EVALUATION)


def _scores(loss: Loss | None, metrics: dict[str, Loss], model: Tree, *rest: Any) -> Entry:
    """In one function, so that XLA finds the forward pass that they share."""

    def output(fn: Loss) -> Any:
        return evaluate(fn, jax.tree.map(lambda x: x, model), *rest)

    found = {}
    if loss is not None:
        found["validation_loss"], own = measured(output(loss))
        found |= {METRIC + name: x for name, x in own.items()}
    for name, fn in metrics.items():
        found[METRIC + name] = scalar(output(fn), f"the metric '{name}'")
    return {name: x.astype(float) for name, x in found.items()}


def probe(
    objective: Objective, first: Tree, rows: Any, optimizer: Link
) -> tuple[Objective, Traced]:
    """For stability, on rows from all over the data, or on the ``first`` batch of a stream."""
    rows = _PROBED_ROWS if rows is True else checks.count("stability", rows)
    data, size = (
        (objective.batches.data, objective.batches.size) if objective.batches else (first, None)
    )
    chosen = np.linspace(0, rows_in(data), min(rows, rows_in(data)), endpoint=False).astype(
        np.int32
    )
    with objective.layout.entered():
        batches = Batches.of(jax.tree.map(lambda x: x[chosen], data), size)
        response = checked_response(optimizer, objective.params)
    with jax.default_matmul_precision("highest"):
        traced = as_trained(objective).over(placed(batches, objective.layout)).traced()
    return traced.on_device().with_model(None, {}), objective.layout.put(response)


def columns(
    own: Collection[str],
    metrics: Collection[str],
    scores: Objective | None,
    validates: bool,
    eigenvalues: bool,
    stability: bool,
) -> Columns:
    names = ["train_loss", "gradient_norm", "learning_rate"]
    names += ["smallest_eigenvalue", "largest_eigenvalue"] * eigenvalues
    names += ["sharpness", "largest_rate"] * stability
    if validates and scores is not None:  # in evaluation, the loss may return other metrics
        names += scores.output_names
    else:
        names += ["validation_loss"] * validates + [METRIC + name for name in (*own, *metrics)]
    return {"step": np.dtype(np.int32)} | dict.fromkeys(names, jnp.result_type(float))


def stopping(
    columns: Columns, patience: Any, min_delta: Any, monitor: Any, mode: Any
) -> Stopping | None:
    if patience is None:
        if monitor is not None or mode is not None:
            raise ValueError("monitor and mode need patience, the number of entries to wait")
        return None
    if monitor is None and "validation_loss" not in columns:
        raise ValueError("patience needs validation data, whose loss it watches, or else monitor")
    known = {
        k.removeprefix(METRIC): k for k in columns if k.endswith("_loss") or k.startswith(METRIC)
    }
    monitor = "validation_loss" if monitor is None else monitor
    checks.one_of("monitor", monitor, known)
    if mode is None and known[monitor].startswith(METRIC):
        raise ValueError(f"say whether a higher '{monitor}' is better, with mode='max' or 'min'")
    checks.one_of("mode", "min" if mode is None else mode, _SIGNS)
    patience, min_delta = (
        checks.count("patience", patience),
        checks.non_negative("min_delta", min_delta),
    )
    return Stopping(np.int32(patience), min_delta, known[monitor], _SIGNS[mode or "min"])
