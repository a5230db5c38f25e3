"""Reading checkpoints of format 1.

They know a run by its shapes and settings, and by what its loss and optimizer gave on made-up
parameters. So those trials are repeated here, and must stay as they are.
"""

import ast
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes._core import trees
from jaxopt_notes._core.compilation import precise
from jaxopt_notes._core.results import Status
from jaxopt_notes._core.trees import Tree, each
from jaxopt_notes._objective.calling import scalar
from jaxopt_notes._objective.devices import Layout
from jaxopt_notes._objective.objective import Objective
from jaxopt_notes.training.checkpoints import identity
from jaxopt_notes.training.checkpoints.contents import Named, Saved
from jaxopt_notes.training.plan import Plan
from jaxopt_notes.training.timetable import Position
from jaxopt_notes.transforms import Transformation, apply_updates, chain
from jaxopt_notes.transforms.captures import traced_link
from jaxopt_notes.transforms.compression import Compressed, laid_out_like
from jaxopt_notes.transforms.scaling import learning_rate_at

_KEY = re.compile(r"""\['(.*?)'\]|\["(.*?)"\]|\[<flat index (\d+)>\]|\[(.*?)\]|\.(\w+)""")
_SIZES = 1, 0.1, 3, 0.01  # of the gradients in the optimizer's trial
_GROUPS = {
    ".model.params": "params",
    ".model.state": "state",
    ".best.model.params": "best_params",
    ".best.model.state": "best_state",
    ".optimizer": "optimizer",
}


def migrated(about: dict[str, Any], arrays: Named) -> Saved:
    """In today's layout. Its identity, and so its ``format``, stay those of format 1."""
    texts = about["identity"]["texts"]
    groups: dict[str, Named] = {}
    is_wrapped = texts["optimizer"]["its recipe"].startswith("chain(")  # unless there was a penalty
    for prefix, group in _GROUPS.items():
        for label in (label for label in arrays if label.startswith(prefix)):
            keys = [*map("".join, _KEY.findall(label.removeprefix(prefix)))]
            name = "/".join(keys[is_wrapped and group == "optimizer" :]).replace("|", "/")
            groups.setdefault(group, {})[name or "(root)"] = np.asarray(arrays[label])
    small = {label: np.asarray(x).tolist() for label, x in arrays.items() if np.size(x) <= 2}
    steps, epochs, batches = about["steps"], about["epochs"], small[".batches"]
    if epochs:
        columns = ast.literal_eval(texts["kind of run"]["history"])
        groups["history"] = dict(zip(columns, np.asarray(arrays["history"]).T, strict=True))
        groups["history"]["step"] = np.linspace(0, steps - batches, epochs + 1, dtype=np.int32)[1:]
    # The sums of data in memory were in shares of all rows.
    rows = re.search(r"\[(\d+)", next(iter(texts["data set"].values()), ""))
    loss, weight = (x * (int(rows[1]) if rows else 1) for x in small[".losses"])
    squares, norms = small[".norms"]
    best = {"value": "loss", "entry": "epoch", "bar": "bar", "waited": "waited"}
    about = about | {
        "position": Position(steps, epochs, batches, batches, epochs)._asdict(),
        "tally": {"sums": [norms, weight, loss], "roundoff": [0, 0, 0], "squares": squares},
        "best": {k: small[f".best.{old}"] for k, old in best.items()}
        if ".best.loss" in small
        else None,
        "initial_loss": small[".initial_loss"],
        "dtypes": {name[1:-1]: text.partition("[")[0] for name, text in texts["model"].items()},
        "outcome": {
            "code": int(Status.INTERRUPTED if batches else Status.SUCCESS),
            "stopped_early": False,
            "validation_rows": 0,
            "every": 0,
        },
        "saves": [],
    }
    return Saved(about, groups)


def add_average(saved: Saved) -> None:
    """That of a schedule-free optimizer, which was not stored."""
    state, average = saved.group("optimizer"), dict(saved.group("params"))
    for place in (name.removesuffix("b1") for name in state if name.rpartition("/")[2] == "b1"):
        if any(re.search(r"(^|/)(joined/|switched$)", name) for name in state):
            raise ValueError("this checkpoint of format 1 must be resumed once by fit to be loaded")
        b1 = state[f"{place}b1"]
        for name, y in saved.group("params").items():
            lead, z = (
                state.get(f"{place}{x}/{name}".removesuffix("/(root)")) for x in ("lead", "z")
            )
            if lead is not None or z is not None:
                average[name] = y + (b1 - 1) * (lead if z is None else (z - y) / b1)
    saved.arrays["average"] = average


def adopted(saved: Saved, plan: Plan) -> str | None:
    """Drop the frozen leaves, which were stored too, and name the first thing that differs."""
    stored, trained, given = saved.about["identity"], plan.start.params, plan.objective.source.given
    frozen = {k: x for k, x in saved.group("params").items() if k not in trees.named(trained)}
    held = jax.tree.map_with_path(
        lambda path, x: x if trees.name_of(path) in frozen else None, given
    )
    state = jax.eval_shape(plan.job.optimizer.init, each(trees.widen, trained))
    is_rounded_anew = _round_anew(saved, state)
    if frozen:
        for group, like in {"params": trained, "best_params": trained, "optimizer": state}.items():
            wanted = trees.named(like)
            saved.arrays[group] = {k: x for k, x in saved.group(group).items() if k in wanted}

    is_wrapped = stored["texts"]["optimizer"]["its recipe"].startswith("chain(")
    optimizer: Any = chain(plan.optimizer) if is_wrapped else plan.optimizer
    params = trees.merge(trained, held)
    link = traced_link(optimizer, params)
    texts = _texts(plan, optimizer, link, params)
    if is_rounded_anew:
        texts["optimizer"] = stored["texts"]["optimizer"] | {
            "its recipe": identity.recipe(optimizer)
        }
    if difference := identity.text_difference(stored["texts"], texts):
        return difference
    if any(
        (np.asarray(x, frozen[k].dtype) != frozen[k]).any() for k, x in trees.named(held).items()
    ):
        return "frozen base: its content differs"
    for part, new in _trials(plan, link, params).items():
        same = np.isclose(stored["trials"][part], new, stored["tolerance"], 0, equal_nan=True)
        if not same[len(_SIZES) * (is_rounded_anew and part.startswith("optimizer")) :].all():
            return f"{part}: the shapes agree, but a trial gives other numbers"
    return None


def _round_anew(saved: Saved, state: Any) -> bool:
    """``compressed`` rounded all memories, not only the safe ones. Whether that differs here."""
    stored, differs = saved.group("optimizer"), False
    for path, node in jax.tree.leaves_with_path(state, lambda x: isinstance(x, Compressed)):
        place = f"{trees.name_of(path)}/" if path else ""
        old = {k.removeprefix(place): x for k, x in stored.items() if k.startswith(place)}
        if isinstance(node, Compressed) and "seed" in old and trees.named(node).keys() - old.keys():
            new, differs = trees.named(laid_out_like(node, old)), True
            for name in old:
                del stored[place + name]
            stored |= {place + name: np.asarray(x) for name, x in new.items()}
    return differs


def _trials(plan: Plan, link: Transformation, params: Tree) -> dict[str, jax.Array]:
    trials = {"optimizer or schedule": _optimizer_trial(plan.job.layout, link, params)}
    if plan.stream is None:
        objective = plan.objective.changed(output=scalar, dtypes=each(lambda x: x.dtype, params))
        with jax.default_matmul_precision("highest"):
            objective = objective.with_model(params, plan.start.state).traced()
        trials["model, loss or data set"] = _loss_trial(objective, plan.job.key)
    return trials


def _texts(
    plan: Plan, optimizer: Transformation, link: Transformation, params: Tree
) -> identity.Texts:
    job, wide = plan.job, jax.eval_shape(lambda: each(trees.widen, params))
    metrics = sorted(name for name in plan.columns if name.startswith("metrics/"))
    plain = [
        "train_loss",
        "gradient_norm",
        "learning_rate",
        "smallest_eigenvalue",
        "largest_eigenvalue",
        "validation_loss",
    ]
    settings = {
        "batch_size": job.batch_size,
        "accumulate": plan.accumulate,
        "seed": np.asarray(jax.random.key_data(job.key)).tolist(),
        "early stopping": job.stopping is not None,
        "history": [name for name in plain if name in plan.columns] + metrics,
        "precision": jnp.result_type(float),
    }
    return {
        "model": identity.shapes(trees.merge(plan.start.params, plan.objective.source.given)),
        "optimizer": {
            "its recipe": identity.recipe(optimizer),
            **identity.shapes(jax.eval_shape(link.init, wide)),
        },
        "data set": {"its kind": "a stream"}
        if plan.stream
        else identity.shapes(job.objective.batches.data),
        "kind of run": {name: str(value) for name, value in settings.items()},
    }


def _made_up(layout: Layout, params: Tree, salt: int) -> Tree:
    """Parameters that look random, of the size that a network would start with."""
    salts = iter(range(salt << 16, (salt + 1) << 16))

    def noise(x: jax.Array) -> jax.Array:
        bits = trees.scrambled(trees.scrambled(jnp.arange(x.size, dtype=np.uint32)) + next(salts))
        fan = x.size // max(x.shape[-1], 1) if x.ndim > 1 else 1
        values = (bits.reshape(x.shape) / 2.0**31 - 1) / max(fan, 1) ** 0.5
        return values.astype(trees.widen(x).dtype)

    return layout.like_params(each(noise, params))


@precise
def _loss_trial(objective: Objective, key: jax.Array) -> jax.Array:
    """The means over the batches of the loss, and of its gradient's norm."""
    params = _made_up(objective.layout, objective.params, 1)

    def loss(x: Tree, state: Any, batch: Tree) -> jax.Array:
        return objective.on(x, state, batch, key if objective.takes_key else None)[0][0]

    def on(state: Any, batch: Tree, _: None) -> tuple[jax.Array, Any]:
        value, grads = jax.value_and_grad(loss)(params, state, batch)
        return jnp.array([value, trees.norm(grads)], float), state

    return objective.layout.replicated(objective.average(on)[0])


@precise
def _optimizer_trial(layout: Layout, optimizer: Transformation, params: Tree) -> jax.Array:
    """The lengths of a few steps on a bowl, and the learning rate far ahead."""
    center = _made_up(layout, params, 2)

    def bowl(x: Tree) -> jax.Array:
        way = each(jnp.subtract, x, center)
        return trees.dot(way, way).astype(float) / 2

    def step(carry: tuple[Tree, Any], size: jax.Array) -> tuple[tuple[Tree, Any], jax.Array]:
        x, state = carry
        grads = each(lambda x, c: trees.in_precision_of(size, x) * (x - c), x, center)
        extras = {"value": bowl(x), "grad": grads, "value_fn": bowl, "full_value_fn": bowl}
        updates, state = optimizer.update(grads, state, x, **extras)
        return (apply_updates(x, updates), state), trees.norm(updates).astype(float)

    x = _made_up(layout, params, 1)
    lengths = jax.lax.scan(step, (x, optimizer.init(x)), jnp.array(_SIZES))[1]
    rates = jax.vmap(lambda t: learning_rate_at(optimizer, t))(4 ** jnp.arange(13))
    return layout.replicated(jnp.concatenate([lengths, rates + 1e-3 * rates.max()]))
