"""The time and memory of ``fit`` at ten times the rows and ten times the epochs.

Each size runs in a process of its own. Its memory is the peak resident size, data included, above
that of a process that trains on 1,000 rows.
"""

import multiprocessing
import resource

import numpy as np

import jaxopt_notes as jn
from benchmarks.problems import classifier_loss, mlp, mlp_logits
from benchmarks.timing import duration, megabytes, race, row, table


def measure(rows, epochs):
    rng, loss, start = np.random.default_rng(0), classifier_loss(mlp_logits), mlp(64, 32, 10)
    data = rng.random((rows, 64), "f"), rng.integers(10, size=rows, dtype="i")
    (time,) = race(
        lambda: jn.fit(loss, start, jn.adam(1e-3), data, epochs, progress=False),
        rounds=2,
        warm_up=1,
    )
    return time, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main():
    sizes = [(1000, 3), (100_000, 3), (1_000_000, 3), (100_000, 30)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        (_, least), *found = pool.starmap(measure, sizes, chunksize=1)
    table("Growth of fit, MLP 64-32-10", "Rows", "Epochs", "Data", "Time", "Memory")
    for (rows, epochs), (time, peak) in zip(sizes[1:], found, strict=True):
        row(f"{rows:,}", epochs, megabytes(260 * rows), duration(time), megabytes(peak - least))


if __name__ == "__main__":
    main()
