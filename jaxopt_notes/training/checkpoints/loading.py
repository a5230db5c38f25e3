"""``load``."""

import contextlib
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import lenient
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective import models
from jaxopt_notes._objective.parameters import as_parameters
from jaxopt_notes.training.checkpoints import contents, format_1, identity
from jaxopt_notes.training.checkpoints.contents import Named, Saved
from jaxopt_notes.training.checkpoints.storage import Storage, location
from jaxopt_notes.training.history import History
from jaxopt_notes.training.run import Run


@lenient
def load(checkpoint: str | os.PathLike[str], like: Tree = None) -> Run:
    """The run that ``fit`` last saved in a directory, with no training.

    Args:
        checkpoint: The directory.
        like: The parameters that ``fit`` was given, or others of that structure. They supply the
            frozen leaves, which are not saved. Without them, ``params`` is a dict from paths to
            arrays. ``optimizer_state`` always is, and ``fit`` takes it so.

    >>> directory = getfixture("tmp_path")
    >>> run = jn.fit(jnp.square, 1.0, jn.sgd(0.25), epochs=3, checkpoint=directory)
    >>> print(jn.load(directory, like=1.0).params)
    0.125
    """
    storage = Storage(location(checkpoint), create=False)
    with contextlib.closing(storage.manager):
        if (number := storage.latest()) is None:
            raise FileNotFoundError(f"fit has saved nothing in {storage.directory}")
        saved = storage.read(number)
    if saved.about["format"] == 1:
        format_1.add_average(saved)
    position, outcome = saved.position, saved.about["outcome"]
    params, state = saved.result
    empty = {"step": np.zeros(0, np.int32), "train_loss": np.zeros(0)}
    return Run(
        epochs=np.int32(position.epochs),
        steps=np.int32(position.steps),
        params=jax.tree.map(jnp.asarray, params | state)
        if like is None
        else _filled(like, params | state, saved),
        history=History.of(saved.group("history") or empty),
        params_epoch=np.int32(position.entries - 1 if saved.best_entry < 0 else saved.best_entry),
        stopped_early=np.bool_(outcome["stopped_early"]),
        initial_loss=np.array(saved.about["initial_loss"], jnp.result_type(float))[()],
        validation_rows=np.int32(outcome["validation_rows"]),
        code=np.int32(outcome["code"]),
        optimizer_state=saved.group("optimizer"),
        every=np.int32(outcome["every"]),
    )


def _filled(like: Tree, stored: Named, saved: Saved) -> Tree:
    like = as_parameters(models.untied(like))
    leaves = trees.named(like)
    replaced = {name: x for name, x in leaves.items() if name in stored and trees.is_array(x)}
    found = contents.like(stored, replaced, "the checkpoint's model")
    frozen = identity.frozen_part(like, stored)
    expected = saved.about["identity"]["texts"].get("frozen base")  # format 1 stored it all
    if expected and [identity.hash_of(frozen)] != [*expected.values()]:
        raise ValueError("the leaves of like that were not trained are not those of the saved run")

    def placed(name: str, x: Any) -> Any:
        if name not in found:
            return x
        is_spread = isinstance(x, jax.Array) and len(x.devices()) > 1
        return jax.device_put(found[name], x.sharding if is_spread else None)

    return models.tied(
        jax.tree.unflatten(jax.tree.structure(like), (map(placed, leaves, leaves.values())))
    )
