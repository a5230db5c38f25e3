"""Solvers against optax, optimistix, jaxopt and SciPy, in float64, to the same accuracy.

Each solver gets the loosest tolerance with which it comes within 1e-6 of the solution, and the
fastest peer is shown. Ours is under jit, as they are; it is also timed without its probe for
saddles, and eagerly with its defaults. Arguments, if any, name the parts to run.
"""

import functools
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize
from sklearn.datasets import load_breast_cancer

import jaxopt_notes as jn
from benchmarks.timing import cold_race, duration, race, row, table, versus

with warnings.catch_warnings(action="ignore"):
    import jaxopt

ACCURACY = 1e-6
TOLERANCES = 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-10, 1e-12


def rosenbrock(x):
    return jnp.sum(100 * (x[1::2] - x[::2] ** 2) ** 2 + (1 - x[::2]) ** 2)


def optax_lbfgs(f, x, tolerance):
    method, both = optax.lbfgs(), optax.value_and_grad_from_state(f)

    def step(carry):
        x, state = carry
        value, grad = both(x, state=state)
        updates, state = method.update(grad, state, x, value=value, grad=grad, value_fn=f)
        return x + updates, state

    def unfinished(carry):
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 2000) & (abs(grad).max() > tolerance))

    return jax.lax.while_loop(unfinished, step, (x, method.init(x)))[0]


def optimistix_solver(entry, solver):
    def solve(f, x, tolerance):
        method = solver(tolerance, tolerance)
        return entry(lambda x, _: f(x), method, x, max_steps=2000, throw=False).value

    return solve


MINIMIZERS = {
    "optax": optax_lbfgs,
    "optimistix": optimistix_solver(optimistix.minimise, optimistix.LBFGS),
    "jaxopt": lambda f, x, tolerance: jaxopt.LBFGS(f, tol=tolerance, maxiter=2000).run(x).params,
}
# On the largest jobs jaxopt would take minutes: it is 10 to 100 times slower than these.
QUICK = {name: MINIMIZERS[name] for name in ("optax", "optimistix")}
FITTERS = {"optimistix": optimistix_solver(optimistix.least_squares, optimistix.LevenbergMarquardt)}


def compiled(solvers, f, wrap=lambda solve: solve):
    """Functions of (x0, tolerance)."""
    return {name: jax.jit(wrap(functools.partial(solve, f))) for name, solve in solvers.items()}


def with_scipy(f):
    both = jax.jit(jax.value_and_grad(f))

    def solve(x, tolerance):
        options = {"gtol": tolerance, "ftol": 0}
        return scipy.optimize.minimize(both, x, jac=True, method="L-BFGS-B", options=options).x

    return {**compiled(MINIMIZERS, f), "SciPy": solve}


def compare(title, ours, peers, x0, solution):
    """``ours`` takes the start, the tolerance and whether to probe for saddles."""

    def loosest(solve):
        tried = (functools.partial(solve, x0, tolerance) for tolerance in TOLERANCES)
        return next((run for run in tried if abs(run() - solution).max() < ACCURACY), None)

    runs = {name: run for name, solve in peers.items() if (run := loosest(solve))}
    mine = [loosest(jax.jit(functools.partial(ours, probe=probe))) for probe in (True, False)]
    mine.append(functools.partial(ours, x0, None, True))
    warm, *times = race(*mine, *runs.values(), rounds=3)
    best, name = min(zip(times[2:], runs, strict=True))
    first = "optax" if "optax" in runs else name
    cold = [duration(time) for time in cold_race(mine[0], runs[first], rounds=1)]
    warm, best, ratio = versus(warm, best)
    others = map(duration, times[:2])
    row(title, warm, f"{best} ({name})", ratio, *others, cold[0], f"{cold[1]} ({first})")


def minimizing(f):
    def solve(x, tolerance, probe):
        return jn.minimize(f, x, tolerance=tolerance, escape_saddles=probe).params

    return solve


def sizes():
    for n in 2, 100, 10_000, 1_000_000:
        peers = with_scipy(rosenbrock) if n < 1e6 else compiled(QUICK, rosenbrock)
        x0 = jnp.tile(jnp.array([-1.2, 1]), n // 2)
        compare(f"Rosenbrock, n = {n:,}", minimizing(rosenbrock), peers, x0, 1)


def logistic():
    x, y = load_breast_cancer(return_X_y=True)
    x, y = (x - x.mean(0)) / x.std(0), 2 * y - 1

    def f(w):
        return jnp.mean(jax.nn.softplus(-y * (x @ w))) + 5e-4 * w @ w

    x0, peers = jnp.zeros(30), with_scipy(f)
    compare("Logistic regression", minimizing(f), peers, x0, np.asarray(peers["optax"](x0, 1e-12)))


def curve():
    t = np.linspace(0, 5, 200)

    def residuals(p):
        return p[0] * jnp.exp(-p[1] * t) * jnp.cos(p[2] * t) + p[3] - y

    y = 2 * np.exp(-t / 2) * np.cos(3 * t) + 0.05 * np.random.default_rng(0).standard_normal(200)
    values, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))

    def with_minpack(x, tolerance):
        return scipy.optimize.least_squares(values, x, jacobian, method="lm", ftol=tolerance).x

    def ours(x, tolerance, probe):
        return jn.least_squares(residuals, x, tolerance=tolerance).params

    x0, peers = jnp.array([1, 1, 2.5, 0.1]), {**compiled(FITTERS, residuals), "SciPy": with_minpack}
    compare("Curve fit", ours, peers, x0, with_minpack(x0, 1e-15))


def batch():
    starts = jnp.array(np.random.default_rng(0).uniform(-2, 2, (10_000, 2)))

    def ours(starts, tolerance, probe):
        return jax.vmap(lambda x: minimizing(rosenbrock)(x, tolerance, probe))(starts)

    peers = compiled(QUICK, rosenbrock, lambda solve: jax.vmap(solve, (0, None)))
    compare("10,000 × Rosenbrock under vmap", ours, peers, starts, 1)


def annealing():
    def rastrigin(x, xp=jnp):
        return xp.sum(x * x + 10 - 10 * xp.cos(2 * np.pi * x))

    def ackley(x, xp=jnp):
        bowl = 20 - 20 * xp.exp(-0.2 * xp.sqrt(xp.mean(x * x)))
        return bowl + np.e - xp.exp(xp.mean(xp.cos(2 * np.pi * x)))

    def ours(f, limit, seed=0):
        return jn.anneal(f, np.full(10, 0.8 * limit), bounds=(-limit, limit), seed=seed).value

    def theirs(f, limit, seed=0):
        return scipy.optimize.dual_annealing(f, [(-limit, limit)] * 10, (np,), rng=seed).fun

    table("Annealing, 10-D", "Function", "Found", "SciPy", "Warm", "SciPy", "speed-up", "Cold")
    for job in (rastrigin, 5.12), (ackley, 32.768):
        found = [sum(run(*job, seed) < 1e-4 for seed in range(10)) for run in (ours, theirs)]
        runs = [functools.partial(run, *job) for run in (ours, theirs)]
        times = versus(*race(*runs, rounds=3, warm_up=1))
        row(
            job[0].__name__,
            *(f"{n} of 10" for n in found),
            *times,
            duration(*cold_race(runs[0], rounds=1)),
        )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    columns = "Warm", "Best peer", "speed-up", "No probe", "Defaults", "Cold", "Peer"
    table("Solvers", "Problem", *columns)
    for part in sizes, logistic, curve, batch, annealing:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
