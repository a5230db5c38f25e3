"""Wall time to the validation loss that tuned AdamW reaches with every seed, for us and optax.

Every method runs in the same compiled loop, with a linear warm-up over 5% of the run and then a
linear decay to 0 (no decay for schedule-free), and gets the same number of tuning trials. Then each
of three seeds finds the shortest run that ends at or below the target; the median one is timed.

Arguments, if any, name the tasks. ``--tune`` searches again for whatever ``convergence.json``
lacks, which takes about five minutes for a whole task.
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
from benchmarks.timing import duration, race, row, seconds, table

RECORD = Path(__file__).with_suffix(".json")
TRIALS, SEEDS = 12, (1, 2, 3)  # tuning uses seed 0
RUNG = 2**0.25  # between the lengths of run that are tried

# Where each search starts. A "rest" is 1 − β.
STARTS = {
    "adamw": {"rate": 8e-3, "rest1": 0.1, "rest2": 0.01, "decay": 0.03},
    "soap": {"rate": 8e-3, "rest1": 0.1, "rest2": 0.01, "decay": 0.03},
    "muon": {"rate": 3e-2, "rest1": 0.1, "adam_rate": 8e-3, "decay": 0.03},
    "sophia": {"rate": 4e-3, "gamma": 0.05, "rest1": 0.1, "decay": 0.03},
    "schedule_free_adamw": {"rate": 1.6e-2, "rest1": 0.1, "rest2": 0.01, "decay": 0.03},
    "svrg": {"rate": 1e-2, "rest1": 0.1},
}
# Ours and optax's give the same numbers, so they share their tuning.
LIBRARIES = dict.fromkeys(STARTS, (optax.contrib, jn))
LIBRARIES |= {"adamw": (optax, jn), "soap": (jn,), "svrg": (jn,)}


def recorded():
    return json.loads(RECORD.read_text())


def hidden_matrices(params):
    """Muon's authors leave embeddings and the head of a language model to AdamW."""

    def sides(path, leaf):
        hidden = leaf.ndim == 2 and len(path) > 1
        return optax.contrib.MuonDimensionNumbers() if hidden else None

    return jax.tree.map_with_path(sides, params)


def build(library, method, knobs, task, steps):
    def falling(peak):
        return lambda t: peak * jnp.minimum((t + 1) / (0.05 * steps), (1 - t / steps) / 0.95)

    rate, b1, b2 = falling(knobs["rate"]), 1 - knobs["rest1"], 1 - knobs.get("rest2", 0.01)
    make, decay = getattr(library, method), knobs.get("decay")
    match method:
        case "adamw":
            return make(rate, b1, b2, weight_decay=decay)
        case "soap":
            return make(rate, b1, b2, weight_decay=decay, max_precond_dim=256)
        case "muon":
            return make(
                rate,
                beta=b1,
                weight_decay=decay,
                adam_learning_rate=falling(knobs["adam_rate"]),
                muon_weight_dimension_numbers=hidden_matrices,
            )
        case "sophia":
            return make(rate, b1, gamma=knobs["gamma"], weight_decay=decay)
        case "svrg":
            return make(rate, 2 * len(task.train) // task.batch_size, b1)

    def rising(t):
        return knobs["rate"] * jnp.minimum((t + 1) / (0.05 * steps), 1)

    if library is jn:
        return make(rising, b1=b1, b2=b2, weight_decay=decay)
    # optax's own recipe cannot take a traced warm-up, so these are its links.
    base = optax.chain(
        optax.scale_by_rms(b2, eps_in_sqrt=False, bias_correction=True),
        optax.add_decayed_weights(decay),
        optax.scale_by_learning_rate(rising),
    )
    return library.schedule_free(base, rising, b1)


def trainer(task, library, method, wrap=optax.with_extra_args_support):
    """``run(knobs, steps, seed)``, which gives the validation loss and compiles once."""

    @jax.jit
    def train(params, data, held_out, knobs, steps, key):
        optimizer = wrap(build(library, method, knobs, task, steps))

        def step(t, carry):
            rows = jax.random.randint(jax.random.fold_in(key, t), (task.batch_size,), 0, len(data))
            loss, whole = (lambda p, x=x: task.loss(p, x) for x in (data[rows], data))
            losses = {"obj_fn": loss, "value_fn": loss, "full_value_fn": whole}
            updates, state = optimizer.update(jax.grad(loss)(carry[0]), *carry[::-1], **losses)
            return optax.apply_updates(carry[0], updates), state

        params, state = jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))
        return task.loss(jn.evaluation_params(state, params), held_out)

    def run(knobs, steps, seed):
        params, key = task.start(np.random.default_rng(seed)), jax.random.key(seed)
        loss = float(train(params, task.train, task.validation, knobs, steps, key))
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


def shortest(run, target, longest):
    """For each seed, the fewest steps on a ladder below ``longest`` that reach the target."""
    found, rung = [], 0
    for seed in SEEDS:
        reaches = functools.cache(lambda k, s=seed: run(round(longest / RUNG**k), s) <= target)
        while rung >= 0 and not reaches(rung):
            rung -= 1
        if rung < 0:
            return None
        for leap in (4, 2, 1) if seed == SEEDS[0] else (1,):
            while reaches(rung + leap):
                rung += leap
        found.append(round(longest / RUNG**rung))
    return found


def tune(name, task):
    for method in STARTS:
        record = recorded()
        entry = record.setdefault(name, {})
        if method in entry:
            continue
        run = trainer(task, LIBRARIES[method][0], method)
        steps = task.steps // (3 if method in ("soap", "muon") else 1)  # near where each will end
        knobs = tuned(lambda knobs, run=run, steps=steps: run(knobs, steps, 0), STARTS[method])
        if method == "adamw":
            entry["target"] = 1.0001 * max(run(knobs, task.steps, seed) for seed in SEEDS)
        found = shortest(functools.partial(run, knobs), entry["target"], task.steps)
        entry[method] = {"knobs": knobs, "steps": found}
        if found is None:
            entry[method]["loss"] = max(run(knobs, task.steps, seed) for seed in SEEDS)
        RECORD.write_text(json.dumps(record, indent=1) + "\n")


def report(name, task):
    entry, runs, compiling = recorded()[name], {}, {}
    methods = [method for method in STARTS if method in entry]
    for method in methods:
        knobs, lengths = entry[method]["knobs"], entry[method]["steps"]
        for library in LIBRARIES[method] if lengths else ():
            steps, seed = statistics.median_low(zip(lengths, SEEDS, strict=True))
            run = functools.partial(trainer(task, library, method), knobs)
            compiling[library, method] = seconds(functools.partial(run, 0, 0))
            runs[library, method] = functools.partial(run, steps, seed)
    times = race(*runs.values(), rounds=3, warm_up=1)

    columns = "Steps for each seed", "Time", "speed-up", "With compiling", "Loss"
    table(f"{name.capitalize()} to a validation loss of {entry['target']:.4g}", "Method", *columns)
    for (library, method), time in zip(runs, times, strict=True):
        row(
            f"{'jn' if library is jn else 'optax'} {method}",
            ", ".join(map(str, entry[method]["steps"])),
            duration(time),
            f"{times[0] / time:.2f}×",
            duration(time + compiling[library, method]),
            f"{runs[library, method]():.4g}",
        )
    for method in STARTS:
        if method not in entry:
            row(method, "not tuned", "", "", "", "")
        elif entry[method]["steps"] is None:
            row(method, f"not within {task.steps}", "", "", "", f"{entry[method]['loss']:.4g}")


if __name__ == "__main__":
    for name in [word for word in sys.argv[1:] if word != "--tune"] or TASKS:
        (tune if "--tune" in sys.argv else report)(name, TASKS[name]())
