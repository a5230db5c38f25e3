"""Wall time to the validation loss that tuned AdamW reaches with every seed.

Every method runs in the same compiled loop, with a linear warm-up over 5% of the run and then a
linear decay to 0 (no decay for schedule-free). AdamW, Muon and SOAP get the same number of tuning
trials, and the others none. Then each of three seeds finds the shortest run that ends at or below
the target, up to twice AdamW's; the median one is timed.

Arguments, if any, name the tasks. ``--tune`` searches again for whatever ``convergence.json``
lacks, which takes some minutes for a task.
"""

import functools
import itertools
import json
import math
import statistics
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_notes as jn
from benchmarks.tasks import TASKS
from benchmarks.timing import Answering, duration, race, row, seconds, table
from jaxopt_notes._core import xla_cpu

RECORD = Path(__file__).with_suffix(".json")
TRIALS, SEEDS = 12, (1, 2, 3)  # tuning uses seed 0
RUNG = 2**0.25  # between the lengths of run that are tried

# Where each search starts. A "rest" is 1 − β.
STARTS = {
    "adamw": {"rate": 8e-3, "rest1": 0.1, "rest2": 0.01, "decay": 0.03},
    "soap": {"rate": 8e-3, "rest1": 0.1, "rest2": 0.01, "decay": 0.03},
    "muon": {"rate": 3e-2, "rest1": 0.1, "adam_rate": 8e-3, "decay": 0.03},
}
METHODS = "adamw", "auto", "muon", "soap", "prodigy", "schedule_free_adamw"
NAMES = {"auto": "jn.auto", "soap": "jn.soap"}  # the others are optax's


def recorded():
    return json.loads(RECORD.read_text())


def hidden_matrices(params):
    """Muon's authors leave embeddings and the head to AdamW, and flatten convolution kernels."""

    def sides(path, leaf):
        is_hidden = leaf.ndim > 1 and len(path) > 1 and "embeddings" not in str(path)
        inputs = tuple(range(leaf.ndim - 1))
        return optax.contrib.MuonDimensionNumbers(inputs, leaf.ndim - 1) if is_hidden else None

    return jax.tree.map_with_path(sides, params)


def build(method, knobs, steps):
    def falling(peak):
        return lambda t: peak * jnp.minimum((t + 1) / (0.05 * steps), (1 - t / steps) / 0.95)

    def rising(t):
        return 0.0025 * jnp.minimum((t + 1) / (0.05 * steps), 1)

    rate, decay = falling(knobs.get("rate", 1.0)), knobs.get("decay")
    b1, b2 = 1 - knobs.get("rest1", 0.1), 1 - knobs.get("rest2", 0.01)
    match method:
        case "auto":
            return jn.auto(steps)
        case "adamw":
            return optax.adamw(rate, b1, b2, weight_decay=decay)
        case "soap":
            return jn.soap(rate, b1, b2, weight_decay=decay, max_precond_dim=256)
        case "muon":
            return optax.contrib.muon(
                rate,
                beta=b1,
                weight_decay=decay,
                adam_learning_rate=falling(knobs["adam_rate"]),
                muon_weight_dimension_numbers=hidden_matrices,
            )
        case "prodigy":
            return optax.contrib.prodigy(rate)
    # optax's schedule_free_adamw cannot take a traced warm-up, so these are its links and defaults.
    scaled = optax.scale_by_rms(0.999, eps_in_sqrt=False, bias_correction=True)
    base = optax.chain(scaled, optax.scale_by_learning_rate(rising))
    return optax.contrib.schedule_free(base, rising)


def trainer(task, method, wrap=lambda optimizer: optimizer):
    """``run(knobs, steps, seed)``, which gives the validation loss and compiles once."""

    def train(params, data, held_out, knobs, steps, key):
        optimizer, count = wrap(build(method, knobs, steps)), len(jax.tree.leaves(data)[0])

        def step(t, carry):
            rows = jax.random.randint(jax.random.fold_in(key, t), (task.batch_size,), 0, count)
            grads = jax.grad(task.loss)(carry[0], jax.tree.map(lambda x: x[rows], data))
            updates, state = optimizer.update(grads, *carry[::-1])
            return optax.apply_updates(carry[0], updates), state

        params, state = jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))
        return task.loss(jn.evaluation_params(state, params), held_out)

    # Without this, XLA's CPU backend would be 50 times slower on convolutions, for every method.
    train = jax.jit(xla_cpu.with_fast_convolutions(train) if xla_cpu.is_in_use() else train)
    start = functools.cache(lambda seed: jax.device_put(task.start(np.random.default_rng(seed))))

    def run(knobs, steps, seed):
        key = jax.random.key(seed)
        loss = float(train(start(seed), task.train, task.validation, knobs, steps, key))
        return loss if math.isfinite(loss) else math.inf

    return run


def tuned(score, start):
    """The best of ``TRIALS`` settings: each knob in turn is moved for as long as that helps."""
    best, tried, least = start, [start], score(start)
    strides = (
        (knob, (2 if knob == "rate" else 3) ** (sign / sweep))
        for sweep in itertools.count(1)
        for knob in start
        for sign in (-1, 1)
    )
    while len(tried) < TRIALS:
        knob, factor = next(strides)
        while len(tried) < TRIALS:
            trial = best | {knob: float(f"{best[knob] * factor:.4g}")}
            known = any(np.allclose([*trial.values()], [*x.values()], 0.01, 0) for x in tried)
            if known or ("rest" in knob and trial[knob] >= 1):
                break
            tried.append(trial)
            if (loss := score(trial)) >= least and least < math.inf:
                break
            best, least = trial, loss
    return best


def shortest(run, target, usual):
    """For each seed, the fewest steps on a ladder around ``usual`` that reach the target."""
    found, rung = [], 0
    for seed in SEEDS:
        reaches = functools.cache(lambda k, s=seed: run(round(usual / RUNG**k), s) <= target)
        while rung >= -4 and not reaches(rung):
            rung -= 1 if rung > -2 else 2
        if rung < -4:
            return None
        for leap in (4, 2, 1) if seed == SEEDS[0] else (1,):
            while reaches(rung + leap):
                rung += leap
        found.append(round(usual / RUNG**rung))
    return found


def first_knobs(name, method):
    """A pretrained model needs a rate that is some thirty times lower."""
    factor = 1 / 32 if name == "fine_tuning" else 1
    return {k: x * factor if "rate" in k else x for k, x in STARTS[method].items()}


def tune(name, task, method):
    entry, run = recorded().get(name, {}), trainer(task, method)
    knobs = entry.get(method, {}).get("knobs")
    if knobs is None:
        steps = task.steps // (1 if method == "adamw" else 2)  # near where each will end
        knobs = (
            tuned(lambda k: run(k, steps, 0), first_knobs(name, method)) if method in STARTS else {}
        )
    if method == "adamw":
        entry["target"] = 1.0001 * max(run(knobs, task.steps, seed) for seed in SEEDS)
    found = shortest(functools.partial(run, knobs), entry["target"], task.steps)
    entry[method] = {"knobs": knobs, "steps": found}
    RECORD.write_text(json.dumps(recorded() | {name: entry}, indent=1) + "\n")


def report(name, task):
    """A row of speed-ups over AdamW, each with the median steps."""
    entry, runs, lengths = recorded()[name], {}, {}
    for method in METHODS:
        if entry.get(method, {}).get("steps"):
            lengths[method], seed = statistics.median_low(
                zip(entry[method]["steps"], SEEDS, strict=True)
            )
            runs[method] = functools.partial(
                trainer(task, method), entry[method]["knobs"], lengths[method], seed
            )
    compiling = {
        k: seconds(functools.partial(run.func, run.args[0], 1, run.args[2]))
        for k, run in runs.items()
    }
    timed = [*map(Answering, runs.values())]
    times = dict(zip(runs, race(*timed, rounds=2, warm_up=1), strict=True))
    cells = {k: f"{times['adamw'] / time:.2f}× ({lengths[k]:,})" for k, time in times.items()}
    cells["adamw"] = f"{duration(times['adamw'])} ({lengths['adamw']:,})"
    for k, run in zip(runs, timed, strict=True):  # the lengths are stored, and may have gone stale
        if run.answer > entry["target"]:
            cells[k] += f", {run.answer / entry['target'] - 1:.1%} above the target"
    cold = (duration(compiling[k]) if k in runs else "" for k in ("auto", "adamw"))
    row(name, *(cells.get(k, "falls short" if k in entry else "") for k in METHODS), *cold)


if __name__ == "__main__":
    columns = [NAMES.get(method, method) for method in METHODS]
    table("Speed-up to AdamW's loss (steps)", "Task", *columns, "Compiling auto", "and AdamW")
    for name in [word for word in sys.argv[1:] if word != "--tune"] or TASKS:
        task = TASKS[name]()
        for method in METHODS if "--tune" in sys.argv else ():
            if "steps" not in recorded().get(name, {}).get(method, {}):
                tune(name, task, method)
        report(name, task)
