"""What a save holds: plain arrays by name, and a description that JSON can hold."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import lenient
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.devices import moved
from jaxopt_notes.training.state import Job, Model, Progress, Tally
from jaxopt_notes.training.timetable import Position
from jaxopt_notes.transforms.evaluation import has_average

FORMAT = 2
"""Raised whenever what is stored changes its meaning."""

Named = dict[str, Any]


class Saved(NamedTuple):
    """Frozen leaves are not in it, and neither are empty arrays, which Orbax refuses."""

    about: dict[str, Any]
    arrays: dict[str, Named]  # by group

    @property
    def position(self) -> Position:
        return Position(**self.about["position"])

    @property
    def best_entry(self) -> int:
        return -1 if self.about["best"] is None else self.about["best"]["entry"]

    def group(self, *names: str) -> Named:
        """The first of these that there is."""
        return next((self.arrays[name] for name in names if name in self.arrays), {})

    @property
    def result(self) -> tuple[Named, Named]:
        """The trained leaves and the state that ``fit`` returned, or would have."""
        best = self.best_entry >= 0
        params = self.group("best_params") if best else self.group("average", "params")
        state = self.group("best_state") if best else self.group("average_state", "state")
        return {k: x.astype(jnp.dtype(self.about["dtypes"][k])) for k, x in params.items()}, state


def plain(tree: Tree) -> Named:
    leaves = trees.named(tree).items()
    return {k: jax.random.key_data(x) if trees.is_key(x) else x for k, x in leaves if x.size}


def _groups(progress: Progress) -> dict[str, Tree]:
    best = progress.best.model if progress.best else Model(None, {})
    groups = progress.model._asdict() | {
        "optimizer": progress.optimizer,
        "sharpest": progress.sharpest,
    }
    return groups | {"best_params": best.params, "best_state": best.state}


@lenient
def saved_of(job: Job, progress: Progress, history: Named) -> Saved:
    def numbers(record: Any, *left_out: str) -> Named:
        fields = record._asdict().items()
        return {name: np.array(x).tolist() for name, x in fields if name not in left_out}

    groups = _groups(progress) | {"history": history}
    if has_average(progress.optimizer):  # so that it can be loaded without the optimizer
        groups["average"] = progress.evaluated.params
    about = {
        "format": FORMAT,
        "position": numbers(progress.position),
        "tally": numbers(progress.tally._replace(squares=progress.tally.squares.sum())),
        "best": progress.best and numbers(progress.best, "model"),
        "initial_loss": float(progress.initial_loss),
        "dtypes": {name: dtype.name for name, dtype in trees.named(job.dtypes).items()},
    }
    return Saved(about, {name: found for name, x in groups.items() if (found := plain(x))})


def like(stored: Named, tree: Tree, what: str) -> Tree:
    """``tree`` with the stored values. It supplies the empty arrays, and the kinds of the keys."""
    leaves = dict(stored)
    for name, x in trees.named(tree).items():
        if not x.size:
            leaves[name] = np.zeros(x.shape, x.dtype)
        elif trees.is_key(x) and name in leaves:
            leaves[name] = jax.random.wrap_key_data(leaves[name], impl=jax.random.key_impl(x))
    return trees.by_name(leaves, tree, what)


@lenient
def progress_of(saved: Saved, fresh: Progress) -> Progress:
    """On the devices of ``fresh``, which also gives a best and a tally that were not saved."""
    about, wanted = saved.about, _groups(fresh)

    def group(name: str, *others: str) -> Tree:
        what = f"the checkpoint's {'optimizer state' if name == 'optimizer' else 'model'}"
        return (
            None if wanted[name] is None else like(saved.group(name, *others), wanted[name], what)
        )

    model = Model(group("params"), group("state"), group("average_state", "state"))
    progress = fresh._replace(
        model=model,
        previous=model,
        optimizer=group("optimizer"),
        position=saved.position,
        initial_loss=about["initial_loss"],
    )
    if "sharpest" in saved.arrays:
        progress = progress._replace(sharpest=group("sharpest"))
    if about["tally"] is not None:
        sums, roundoff, squares = (np.array(about["tally"][name]) for name in Tally._fields)
        shares = np.full(fresh.tally.squares.shape, squares / fresh.tally.squares.size)
        progress = progress._replace(tally=Tally(sums, roundoff, shares))  # type: ignore[arg-type]
    if fresh.best is not None and about["best"] is not None:
        best = Model(group("best_params"), group("best_state"))
        progress = progress._replace(best=fresh.best._replace(model=best, **about["best"]))

    def placed(x: Any, fresh: jax.Array) -> jax.Array:
        if x is fresh:
            return x
        return moved(x.copy() if trees.is_key(x) else np.array(x, fresh.dtype), fresh.sharding)

    return jax.tree.map(placed, progress, fresh)
