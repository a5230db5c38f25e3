"""Solvers against optax, optimistix, jaxopt and SciPy, in float64, to the same accuracy.

Each method gets the loosest tolerance with which it comes within 1e-6 of the solution, and the
fastest of the peers' methods is shown. Ours is the default one, under jit as they are. A first call
is an eager one with default settings, against the quickest of optimistix's methods that solve the
problem. Arguments, if any, name the parts to run.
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
import scipy.signal
from scipy.stats import gmean
from sklearn.datasets import load_breast_cancer, load_diabetes, load_sample_image

import jaxopt_notes as jn
from benchmarks.problems import digits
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


def jaxopt_solver(solver, /, **settings):
    return lambda f, x, tolerance: solver(f, tol=tolerance, maxiter=2000, **settings).run(x).params


LEAN = {
    "optax L-BFGS": optax_lbfgs,
    "optimistix L-BFGS": optimistix_solver(optimistix.minimise, optimistix.LBFGS),
}
LARGE = LEAN | {"jaxopt L-BFGS": jaxopt_solver(jaxopt.LBFGS)}
SMALL = LARGE | {
    "optimistix BFGS": optimistix_solver(optimistix.minimise, optimistix.BFGS),
    "jaxopt BFGS": jaxopt_solver(jaxopt.BFGS),
}
FITTERS = {
    "optimistix LM": optimistix_solver(optimistix.least_squares, optimistix.LevenbergMarquardt),
    "optimistix dogleg": optimistix_solver(optimistix.least_squares, optimistix.Dogleg),
    "jaxopt LM": jaxopt_solver(jaxopt.LevenbergMarquardt, materialize_jac=True, solver="cholesky"),
}
ROOT_FINDERS = {"optimistix Newton": optimistix_solver(optimistix.root_find, optimistix.Newton)}


def compiled(solvers, f, wrap=lambda solve: solve):
    """Functions of (x0, tolerance)."""
    return {name: jax.jit(wrap(functools.partial(solve, f))) for name, solve in solvers.items()}


def with_scipy(solve, fun, **settings):
    """SciPy's solver, over jitted functions."""
    fun = jax.jit(fun)
    settings = {name: jax.jit(x) if callable(x) else x for name, x in settings.items()}
    return lambda x, tolerance: solve(fun, x, tol=tolerance, **settings).x


def minimizers(f, size):
    scipy_method = functools.partial(with_scipy, scipy.optimize.minimize, jax.value_and_grad(f))
    peers = {"SciPy L-BFGS-B": scipy_method(jac=True, method="L-BFGS-B", options={"ftol": 0})}
    if size > 100:
        return peers | compiled(LARGE, f)
    exact = scipy_method(jac=True, hess=jax.hessian(f), method="trust-exact")
    return peers | {"SciPy trust-exact": exact} | compiled(SMALL, f)


def compare(title, ours, peers, x0):
    """``ours`` takes the start and the tolerance. Returns the speed-up."""
    solution = np.asarray(ours(x0, None))

    def loosest(solve):
        tried = (functools.partial(solve, x0, tolerance) for tolerance in TOLERANCES)
        return next((run for run in tried if abs(run() - solution).max() < ACCURACY), None)

    runs = {name: run for name, solve in peers.items() if (run := loosest(solve))}
    warm, *times = race(loosest(jax.jit(ours)), *runs.values(), rounds=3, warm_up=1)
    best, name = min(zip(times, runs, strict=True))
    firsts = [run for name, run in runs.items() if name.startswith("optimistix")]
    cold, *others = cold_race(functools.partial(ours, x0, None), *firsts, rounds=1)
    first = versus(cold, min(others)) if others else (duration(cold), "falls short", "")
    row(title, duration(warm), f"{duration(best)} ({name})", f"{best / warm:.2f}×", *first)
    return best / warm


def minimizing(title, f, x0):
    def ours(x, tolerance):
        return jn.minimize(f, x, tolerance=tolerance).params

    return compare(title, ours, minimizers(f, x0.size), x0)


def logistic():
    x, y = load_breast_cancer(return_X_y=True)
    x, y = (x - x.mean(0)) / x.std(0), 2 * y - 1

    def f(w):
        return jnp.mean(jax.nn.softplus(-y * (x @ w))) + 5e-4 * w @ w

    return minimizing("Logistic regression, 30", f, jnp.zeros(30))


def poisson():
    """The progression of diabetes, by five of its raw measurements."""
    x, y = load_diabetes(return_X_y=True, scaled=False)
    x = np.c_[np.ones(len(y)), x[:, :5]]

    def f(w):
        return jnp.mean(jnp.exp(x @ w) - y * (x @ w))

    return minimizing("Poisson regression, 6", f, jnp.zeros(6))


def arma():
    """The conditional likelihood of an ARMA(1, 1) series, which is a loop over time."""
    y = scipy.signal.lfilter([1, 0.4], [1, -0.7], np.random.default_rng(0).standard_normal(500))

    def f(p):
        def step(error, pair):
            return 2 * (pair[1] - p[0] - p[1] * pair[0] - p[2] * error,)

        errors = jax.lax.scan(step, 0.0, (y[:-1], y[1:]))[1]
        return p[3] + jnp.mean(errors**2) * jnp.exp(-2 * p[3]) / 2

    return minimizing("ARMA likelihood, 4", f, jnp.zeros(4))


def softmax():
    x, y = digits()

    def f(w):
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ w.reshape(64, 10), y)
        return losses.mean() + 5e-4 * w @ w

    return minimizing("Softmax regression, 640", f, jnp.zeros(640))


def denoising():
    """A photograph, with a smoothed total variation."""
    image = load_sample_image("china.jpg")[:200, :300].mean(-1) / 255

    def f(x):
        x = x.reshape(image.shape)
        edges = (jnp.sqrt(jnp.diff(x, axis=axis) ** 2 + 1e-3).sum() for axis in (0, 1))
        return jnp.square(x - image).sum() + 0.2 * sum(edges)

    return minimizing("Denoising, 60,000", f, jnp.array(image.ravel()))


def curve():
    t = np.linspace(0, 5, 200)
    y = 2 * np.exp(-t / 2) * np.cos(3 * t) + 0.05 * np.random.default_rng(0).standard_normal(200)

    def residuals(p):
        return p[0] * jnp.exp(-p[1] * t) * jnp.cos(p[2] * t) + p[3] - y

    def ours(x, tolerance):
        return jn.least_squares(residuals, x, tolerance=tolerance).params

    jacobian = jax.jacfwd(residuals)
    peers = {"SciPy LM": with_scipy(scipy.optimize.root, residuals, jac=jacobian, method="lm")}
    x0 = jnp.array([1, 1, 2.5, 0.1])
    return compare("Curve fit, 4", ours, peers | compiled(FITTERS, residuals), x0)


def root():
    """Bratu's equation u″ + exp u = 0, on a grid."""

    def equations(u):
        return jnp.diff(jnp.pad(u, 1), 2) * 101**2 + jnp.exp(u)

    def ours(x, tolerance):
        return jn.find_root(equations, x, tolerance=tolerance).params

    peers = {"SciPy hybr": with_scipy(scipy.optimize.root, equations, jac=jax.jacfwd(equations))}
    return compare("Roots, 100", ours, peers | compiled(ROOT_FINDERS, equations), jnp.zeros(100))


def batch():
    starts = jnp.array(np.random.default_rng(0).uniform(-2, 2, (10_000, 2)))

    def ours(starts, tolerance):
        return jax.vmap(lambda x: jn.minimize(rosenbrock, x, tolerance=tolerance).params)(starts)

    solvers = LEAN | {"optimistix BFGS": SMALL["optimistix BFGS"]}  # jaxopt would take minutes
    peers = compiled(solvers, rosenbrock, lambda solve: jax.vmap(solve, (0, None)))
    return compare("10,000 × Rosenbrock under vmap", ours, peers, starts)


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
    columns = "Warm", "Best peer", "speed-up", "First call", "optimistix", "speed-up"
    table("Solvers", "Problem, variables", *columns)
    parts = logistic, poisson, arma, softmax, denoising, curve, root, batch
    ratios = [part() for part in parts if part.__name__ in (sys.argv[1:] or [part.__name__])]
    row("Geometric mean", "", "", f"{gmean(ratios):.2f}×", "", "", "")
    if "annealing" in (sys.argv[1:] or ["annealing"]):
        annealing()
