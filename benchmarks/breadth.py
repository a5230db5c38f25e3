"""Every solver and analysis, eagerly and under jit, cold and warm, small and large, in float32.

It also measures the import. Arguments, if any, name the parts to run.
"""

import compileall
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_notes as jn
from benchmarks.timing import duration, race, row, seconds, table
from tests.calls import CALLS, SMALL
from tests.helpers import compilations


def calls():
    columns = "Cold", "Eager", "Under jit", "Large n", "Cold", "Eager"
    table("Eight parameters, and many", "Call", *columns)
    rng = np.random.default_rng(0)
    for name, call in CALLS.items():
        cells = []
        for size in 8, 500 if name in SMALL else 100_000:
            x = jnp.array(rng.uniform(-1, 1, size))
            eager = functools.partial(call, x)
            runs = [eager, functools.partial(jax.jit(call), x)] if size == 8 else [eager]
            cold = seconds(eager)
            with compilations() as compiled:
                first = seconds(eager)
            assert not compiled, f"{name} compiled again"
            warm = [first] if first > 0.5 else race(*runs, rounds=3, least=0.02)
            cells += [f"{size:,}", duration(cold), *map(duration, warm)]
        row(name, *cells[1:])
        jax.clear_caches()


def importing():
    compileall.compile_dir(jn.__path__[0], quiet=1)  # as an installer does
    code = "import optax, time; t = time.time(); import jaxopt_notes; print(time.time() - t)"
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    print(f"\nImporting the package after optax takes {duration(min(times))}.")


if __name__ == "__main__":
    for part in importing, calls:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
