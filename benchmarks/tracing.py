"""What tracing at every call buys and costs. Arguments, if any, name the parts to run."""

import itertools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxopt_notes as jn
from benchmarks.timing import against, megabytes, race, row, table
from tests.helpers import compilations


def logistic(w, x, y, strength):
    return jnp.logaddexp(0, -y * (x @ w)).mean() + strength * w @ w


def drawn(rng, rows, columns):
    """The inputs, the labels and the strength."""
    x = rng.standard_normal((rows, columns), "float32")
    return x, np.sign(x[:, 0] + rng.standard_normal(rows, "float32")), rng.uniform(0.01, 0.02)


def by_scipy(both, x0, *args):
    def on_host(x):
        value, gradient = both(x.astype("float32"), *args)
        return float(value), np.asarray(gradient, float)

    return scipy.optimize.minimize(on_host, x0, jac=True, method="L-BFGS-B").x


def closure_race(rows, columns, nested):
    rng, x0 = np.random.default_rng(0), np.zeros(columns, "float32")
    problems = itertools.cycle([drawn(rng, rows, columns) for _ in range(8)])
    kept = jax.jit(jax.value_and_grad(logistic))

    def closure(problem):
        def f(w):
            return logistic(w, *problem)

        inner = jax.jit(f) if nested else f
        return lambda w: inner(w)

    problem = next(problems)
    found = jn.minimize(closure(problem), x0)
    assert found.success
    assert found.value <= logistic(by_scipy(kept, x0, *problem), *problem) + 1e-6
    runs = (
        lambda: jn.minimize(closure(next(problems)), x0).params,
        lambda: by_scipy(jax.jit(jax.value_and_grad(closure(next(problems)))), x0),
        lambda: by_scipy(kept, x0, *jax.device_put(next(problems))),
    )
    with compilations() as compiled:
        runs[0]()
    assert not compiled
    return against(*race(*runs))


def closures():
    """SciPy runs at its default tolerance, which is looser than ours.

    It gets each closure jitted, or else one jitted function that takes the data as arguments.
    """
    peers = "SciPy, closure", "SciPy, arguments"
    table("A new logistic regression at each call", "Data", "Function", "Ours", *peers)
    for (rows, columns), nested in itertools.product([(200, 5), (1000, 20), (20_000, 100)], (0, 1)):
        function = "calls a jitted one" if nested else "plain"
        row(f"{rows:,} × {columns}", function, *closure_race(rows, columns, nested))


def structures(count=500):
    """Each function applies its own sequence of five operations, so no two share a program."""
    table("Structurally different functions in one process", "Calls", "Memory", "Memory maps")
    calls = [
        lambda f, x: jn.minimize(f, x),
        lambda f, x: jn.least_squares(lambda x: jnp.append(x, f(x)), x),
        lambda f, x: jn.minimize(f, x, inequalities=lambda x: 1 - x.sum()),
        lambda f, x: jn.classify(f, x),
        lambda f, x: jn.fit(f, x, jn.adam(0.1)),
    ]
    sequences = itertools.product([jnp.sin, jnp.tanh, jnp.arctan, jnp.arcsinh], repeat=5)
    for number, sequence in enumerate(itertools.islice(sequences, count), 1):

        def f(x, sequence=sequence):
            y = x
            for operation in sequence:
                y = operation(y)
            return x @ x + y.sum()

        jax.block_until_ready(calls[number % len(calls)](f, np.ones(4)))
        if number % (count // 5) == 0:
            resident = 4096 * int(Path("/proc/self/statm").read_text().split()[1])
            maps = len(Path("/proc/self/maps").read_text().splitlines())
            row(number, megabytes(resident), f"{maps:,}")


if __name__ == "__main__":
    for part in closures, structures:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
