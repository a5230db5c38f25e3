"""``packed`` and ``compressed`` Adam against optax's and torch's, and what compressing costs."""

import statistics

import optax
import torch

import jaxopt_notes as jn
from benchmarks import convergence
from benchmarks.optimizers import TREES, Stepper, random_tree
from benchmarks.tasks import TASKS
from benchmarks.timing import against, cold_race, duration, megabytes, race, row, table

ADAM = jn.adam(1e-3)


def steppers(shapes, *optimizers):
    params, grads = random_tree(shapes, 0), random_tree(shapes, 1)
    return [Stepper(optimizer, params, grads) for optimizer in optimizers]


def fused_torch_step(shapes):
    weights = [torch.randn(shape) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn(weight.shape)
    return torch.optim.Adam(weights, 1e-3, fused=True).step


def packing():
    peers = {"optax": optax.adam(1e-3), "optax.flatten": optax.flatten(optax.adam(1e-3))}
    table("Packed Adam, donated", "Tree", "Step", *peers, "Compile", *peers)
    others = {
        "4 small leaves": [(64, 32), (32,), (32, 10), (10,)],
        "100 leaves, each of its own shape": [(n, 8) for n in range(1, 101)],
    }
    for title, shapes in (TREES | others).items():
        runs = steppers(shapes, jn.packed(ADAM), *peers.values())
        compiles = cold_race(*(run.compile for run in runs), rounds=2)
        row(title, *against(*race(*(run.step for run in runs), rounds=15)), *against(*compiles))


def compressing(title):
    adams = {
        "optax": optax.adam(1e-3),
        "optax, mean in bfloat16": optax.adam(1e-3, mu_dtype="bfloat16"),
        "jn": ADAM,
        "jn, compressed": jn.compressed(ADAM),
    }
    runs = steppers(TREES[title], *adams.values())
    for run in runs:
        run.compile()
    times = race(*(run.step for run in runs), fused_torch_step(TREES[title]), rounds=21)
    sizes = [run.state_bytes() for run in (*runs, runs[0])]  # torch keeps what optax does
    table(f"Compressed Adam, donated: {title}", "Adam", "Step", "speed-up", "State")
    for name, time, size in zip([*adams, "torch, fused"], times, sizes, strict=True):
        row(name, duration(time), f"{times[0] / time:.2f}×", megabytes(size))


def final_losses():
    table("Validation loss of tuned AdamW: mean ± deviation of seeds", "Task", "Float32", "16 bits")
    for name in "autoencoder", "transformer":
        task, knobs = TASKS[name](), convergence.recorded()[name]["adamw"]["knobs"]
        cells = []
        for wrap in jn.chain, jn.compressed:
            run = convergence.trainer(task, "adamw", wrap)
            losses = [run(knobs, task.steps, seed) for seed in range(1, 6)]
            cells.append(f"{statistics.mean(losses):.4g} ± {statistics.stdev(losses):.2g}")
        row(name, *cells)


if __name__ == "__main__":
    packing()
    for title in list(TREES)[1:]:
        compressing(title)
    final_losses()
