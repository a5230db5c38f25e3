"""What tracing at every call buys and costs. Arguments, if any, name the parts to run."""

import itertools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxopt_notes as jn
from benchmarks.timing import megabytes, race, row, table, versus
from tests.helpers import compilations


def logistic(rng, rows, columns):
    """A new closure, over new data and a new strength."""
    x, strength = rng.standard_normal((rows, columns), "float32"), rng.uniform(0.01, 0.02)
    y = np.sign(x[:, 0] + rng.standard_normal(rows, "float32"))
    return lambda w: jnp.logaddexp(0, -y * (x @ w)).mean() + strength * w @ w


def by_scipy(f, x0):
    both = jax.jit(jax.value_and_grad(f))

    def on_host(x):
        value, gradient = both(x.astype("float32"))
        return float(value), np.asarray(gradient, float)

    return scipy.optimize.minimize(on_host, x0, jac=True, method="L-BFGS-B").x


def closures():
    """SciPy runs at its default tolerance, which is looser than ours."""
    table("A new logistic regression at each call", "Data", "Function", "Ours", "SciPy", "speed-up")
    for (rows, columns), nested in itertools.product([(200, 5), (1000, 20), (20_000, 100)], (0, 1)):
        rng, x0 = np.random.default_rng(0), np.zeros(columns, "float32")
        problems = [logistic(rng, rows, columns) for _ in range(8)]
        found = jn.minimize(problems[0], x0)
        assert found.success
        assert found.value <= problems[0](by_scipy(problems[0], x0)) + 1e-6

        def fresh(supply=itertools.cycle(problems), nested=nested):  # noqa: B008
            f = next(supply)
            inner = jax.jit(lambda w: f(w)) if nested else f
            return lambda w: inner(w)

        def ours(x0=x0, fresh=fresh):
            return jn.minimize(fresh(), x0).params

        ours()
        with compilations() as compiled:
            ours()
        assert not compiled
        times = race(ours, lambda x0=x0, fresh=fresh: by_scipy(fresh(), x0))
        row(f"{rows:,} × {columns}", "calls a jitted one" if nested else "plain", *versus(*times))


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
