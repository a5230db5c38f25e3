"""Alternating timings, printed as Markdown tables.

Other load on a machine only ever adds time, so each figure is the best of its rounds.
"""

import gc
import time
from pathlib import Path

import jax


def seconds(run, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        result = run()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


class Answering:
    """A run that keeps its latest answer, so that what is checked is what was timed."""

    def __init__(self, run):
        self.run, self.answer = run, None

    def __call__(self):
        self.answer = jax.block_until_ready(self.run())
        return self.answer


def race(*runs, rounds=7, least=0.05, warm_up=2):
    """The best warm time of each run. They take turns, each turn lasting ``least`` or more."""
    calls = [max(1, round(least / min(seconds(run) for _ in range(warm_up)))) for run in runs]
    return _alternate(
        [lambda r=r, n=n: seconds(r, n) for r, n in zip(runs, calls, strict=True)], rounds
    )


def cold_race(*runs, rounds=3):
    """The best time of each run when it starts with none of JAX's caches."""

    def cold(run):
        jax.clear_caches()
        gc.collect()
        return seconds(run)

    return _alternate([lambda r=r: cold(r) for r in runs], rounds)


def _alternate(timers, rounds):
    times = [[] for _ in timers]
    turns = list(zip(timers, times, strict=True))
    for _ in range(rounds):
        for timer, samples in turns:
            samples.append(timer())
        turns.reverse()
    return [min(samples) for samples in times]


def table(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def duration(time):
    unit, name = (1, "s") if time >= 1 else (1e-3, "ms") if time >= 1e-3 else (1e-6, "µs")
    return f"{time / unit:.3g} {name}"


def versus(ours, peer):
    """Three cells: our time, the peer's, and how many times faster ours is."""
    time, ratio = against(ours, peer)
    return time, duration(peer), ratio


def against(ours, *peers):
    """Our time, and for each peer how many times faster ours is."""
    return duration(ours), *(f"{peer / ours:.2f}×" for peer in peers)


def megabytes(size):
    return f"{size / 1e6:.1f} MB"


def memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])
