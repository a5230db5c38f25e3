"""What tells one run from another, so that a checkpoint is never resumed by the wrong one.

Arrays are known by their hashes, and functions by their traced form and the numbers in it. None of
this depends on the process or on the devices.
"""

import functools
import hashlib
import importlib.metadata
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.forms import Aside, Program, Step
from jaxopt_notes._core.tracing import Traced
from jaxopt_notes._core.trees import Tree
from jaxopt_notes.training.checkpoints.contents import Saved, plain
from jaxopt_notes.training.plan import Plan
from jaxopt_notes.transforms import Transformation
from jaxopt_notes.transforms.captures import Fingerprint

Identity = dict[str, Any]
Texts = dict[str, dict[str, str]]
"""The outer keys complete "the checkpoint is of another …"."""

_INCIDENTAL = re.compile("shard|mesh|layout|device|name|rules")  # settings that change no number
_CONTENT, _FORM = "its content", "its traced form"


def of(plan: Plan, stored: Identity | None = None) -> Identity:
    """A stream's loss is traced for the batch that any ``stored`` identity has used."""
    job, source, hashed = plan.job, plan.objective.source, _Hasher()
    objective, example, data = job.objective, None, {"its kind": "a stream"}
    if plan.stream is None:
        data = shapes(objective.batches.data) | {_CONTENT: hashed(objective.batches.data)}
    else:
        leaves, structure = jax.tree.flatten(plan.stream.example)
        example = [[[*x.shape], str(x.dtype)] for x in leaves]
        if stored and len(stored["example"] or ()) == len(example):
            example = stored["example"]
        objective = plan.stream.traced(
            [jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*x) for x in example])]
        )
    validation = {"its kind": "a stream" if "validation_loss" in plan.columns else "none"}
    if job.scores is not None and "validation_loss" in plan.columns:
        validation = shapes(job.scores.batches.data) | {_CONTENT: hashed(job.scores.batches.data)}
    stopping = job.stopping and f"on {job.stopping.column}, by sign {job.stopping.sign}"
    settings = {
        "batch_size": job.batch_size,
        "accumulate": plan.accumulate,
        "drop_last": job.drop_last,
        "every": plan.timetable.every,
        "seed": np.asarray(jax.random.key_data(job.key)).tolist(),
        "early stopping": stopping,
        "history": sorted(plan.columns),
        "precision": jnp.result_type(float),
    }
    texts = {
        "model": shapes(plan.start.params) | shapes(plan.start.state),
        "frozen base": {_CONTENT: hashed(frozen_part(source.fixed, plan.start.state))},
        "data set": data,
        "validation set": validation,
        "kind of run": {name: str(value) for name, value in settings.items()},
        "optimizer": {"its recipe": recipe(plan.optimizer)},
        "optimizer or schedule": hashed.code(job.optimizer),
        "loss": hashed.code(objective.function),
        "metric": hashed.code(job.scores and job.scores.function),
    }
    start = hashed((plain(plan.start.params), plain(plan.start.state)))
    versions = {name: importlib.metadata.version(name) for name in ("jax", "optax", "jaxopt_notes")}
    starts = [start + hashed(plan.optimizer_state)]
    return {
        "texts": texts,
        "start": start,
        "starts": starts,
        "example": example,
        "versions": versions,
    }


def frozen_part(fixed: Tree, state: dict[str, Any]) -> dict[str, Any]:
    return {
        k: x
        for k, x in trees.named(fixed).items()
        if trees.is_array(x) and x.size and k not in state
    }


def difference(saved: Saved, given: Identity) -> str | None:
    """The first thing that differs, in words."""
    stored = saved.about["identity"]
    found = text_difference(stored["texts"], given["texts"])
    if found and _FORM in found and stored["versions"] != given["versions"]:
        return f"{found}, perhaps only because it was saved with the versions {stored['versions']}"
    if found or given["starts"][0] in stored["starts"] or given["start"] == hash_of(saved.result):
        return found
    return "start: the parameters are neither those that it began with nor its result"


def text_difference(stored: Texts, given: Texts) -> str | None:
    for part, new in given.items():
        old = stored[part]
        for name in {**new, **old}:
            there, here = old.get(name, "missing"), new.get(name, "missing")
            if there != here and there.startswith("#") and here.startswith("#"):
                return f"{part}: {name} differs"
            if there != here:
                return f"{part}: {name} is {there} there, but {here} here"
    return None


def shapes(tree: Tree) -> dict[str, str]:
    return {
        f"'{trees.name_of(path)}'": f"{jax.dtypes.canonicalize_dtype(x.dtype, True)}{list(x.shape)}"
        for path, x in jax.tree.leaves_with_path(tree)
        if hasattr(x, "shape")
    }


def recipe(optimizer: Any) -> str:
    if not isinstance(optimizer, Transformation):
        return "one of optax's"
    return re.sub(r"\s+| at 0x\w+", " ", repr(optimizer))


def hash_of(tree: Tree) -> str:
    return _Hasher()(tree)


class _Hasher:
    """It reads each array once, however many functions have captured it."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, Any]] = {}
        self._form = functools.cache(self._form_anew)

    def __call__(self, tree: Tree) -> str:
        return _digest(" ".join(map(self._array, jax.tree.leaves(tree))).encode())

    def _array(self, x: Any) -> str:
        if id(x) not in self._known:
            values = _on_host(jax.random.key_data(x) if trees.is_key(x) else x)
            self._known[id(x)] = (
                f"{values.dtype}{values.shape}{_digest(values.reshape(-1).view(np.uint8))}",
                x,
            )
        return self._known[id(x)][0]

    def code(self, function: Any) -> dict[str, str]:
        parts = [*_parts(function)]
        traces = [x for x in parts if isinstance(x, Traced)]
        forms = [form for traced in traces for _, form in traced.forms]
        programs = [program for form in forms for program in (form.program, *form.derivatives)]
        return {
            _FORM: _digest(str([*map(self._form, programs)]).encode()),
            "a number in it": self(parts),
        }

    def _form_anew(self, program: Program) -> str:
        def text(x: Any) -> str:
            if isinstance(x, Program):
                return self._form(x)
            if isinstance(x, Step):
                settings = [item for item in x.settings if not _INCIDENTAL.search(item[0])]
                return text((x.name, x.operands, *settings, x.bodies))
            if isinstance(x, tuple):
                return f"({','.join(map(text, x))})"
            if isinstance(x, jax.core.ShapedArray):
                return f"{x.dtype}{x.shape}"
            if isinstance(x, Aside):
                return ""
            return (
                str(sorted(map(text, x)))
                if isinstance(x, frozenset)
                else re.sub(r" at 0x\w+", "", repr(x))
            )

        return _digest(
            text((program.constants, program.inputs, program.steps, program.outputs)).encode()
        )


def _parts(function: Any) -> Iterator[Any]:
    """The traces and the numbers in a loss, or in an optimizer and its settings."""
    for x in jax.tree.leaves(function, lambda x: isinstance(x, Traced | Transformation)):
        if isinstance(x, Transformation):
            yield from _parts([*x.settings.arguments.values()])
        elif isinstance(x, Fingerprint):
            yield from x.traces
        elif isinstance(x, Traced | float) or trees.is_array(x):
            yield x


def _on_host(x: Any) -> np.ndarray:
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(x, tiled=True)
    if isinstance(x, jax.Array) and any(device.platform != "cpu" for device in x.devices()):
        x = x.copy()  # JAX keeps the host's copy of an array for as long as that array lives
    x = np.asarray(x)
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)


def _digest(content: Any) -> str:
    return "#" + hashlib.sha256(content).hexdigest()
