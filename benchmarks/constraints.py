"""Constrained and sparse problems against SciPy and jaxopt, in float64, to the same accuracy.

Each peer gets jitted derivatives and the loosest tolerance with which the value is within 1e-6 of
the optimum and the violation below 1e-8; from many starts, the loosest with which it solves the
most. On the large problems, each side gets the loosest with which the solution is within 1e-6.
Arguments, if any, name the parts to run.
"""

import functools
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
from scipy.stats import gmean

import jaxopt_notes as jn
from benchmarks.timing import cold_race, duration, race, row, seconds, table, versus
from tests.solvers.constrained_problems import PROBLEMS, double_integrator

with warnings.catch_warnings(action="ignore"):
    import jaxopt

TOLERANCES = 10.0 ** -np.arange(3, 15)


def ours(problem, x0):
    return jn.minimize(problem.f, x0, **problem.constraints)


def slsqp(problem):
    """A function of (x0, tolerance). One jitted call gives all values, and one all derivatives."""
    parts = {"f": problem.f, "eq": problem.equalities, "ineq": problem.inequalities}
    parts = {kind: fn for kind, fn in parts.items() if fn}

    def values(x):
        return {kind: (-1 if kind == "ineq" else 1) * fn(x) for kind, fn in parts.items()}

    def shared(fn):
        fn = jax.jit(fn)
        at = functools.lru_cache(1)(
            lambda raw: {k: np.array(v) for k, v in fn(np.frombuffer(raw)).items()}
        )
        return {kind: lambda x, kind=kind: at(x.tobytes())[kind] for kind in parts}

    fun, jac = shared(values), shared(jax.jacfwd(values))
    constraints = [{"type": k, "fun": fun[k], "jac": jac[k]} for k in parts if k != "f"]
    bounds = problem.bounds and scipy.optimize.Bounds(*problem.bounds)
    settings = {"method": "SLSQP", "jac": jac["f"], "bounds": bounds, "constraints": constraints}
    return lambda x0, tolerance: scipy.optimize.minimize(fun["f"], x0, tol=tolerance, **settings).x


def solved(problem, x):
    equal, below = (fn(x) if fn else 0.0 for fn in (problem.equalities, problem.inequalities))
    return (
        abs(problem.f(x) - problem.optimum) < 1e-6 and max(np.max(abs(equal)), np.max(below)) < 1e-8
    )


def loosest(solve, good):
    return next(tolerance for tolerance in TOLERANCES if good(solve(tolerance)))


def published():
    columns = "Under jit", "SLSQP", "speed-up", "Eager", "Cold", "SLSQP"
    table("Hock–Schittkowski problems", "Problem", *columns)
    ratios = []
    for number, problem in PROBLEMS.items():
        x0 = np.array(problem.start, float)
        mine, peer = functools.partial(ours, problem, x0), functools.partial(slsqp(problem), x0)
        cold = seconds(mine), seconds(functools.partial(peer, 1e-6))
        assert solved(problem, mine().params)
        tolerance = loosest(peer, functools.partial(solved, problem))
        jitted = functools.partial(jax.jit(functools.partial(ours, problem)), x0)
        warm, other, eager = race(jitted, functools.partial(peer, tolerance), mine, rounds=5)
        ratios.append([other / warm, other / eager])
        row(number, *versus(warm, other), *map(duration, [eager, *cold]))
    row("Geometric mean", "", "", *(f"{x:.2f}×" for x in gmean(ratios)), "", "")


def trust_constr(problem, x0):
    """With a sparse Jacobian and the exact Hessian, for a problem whose equalities are linear."""
    matrix = scipy.sparse.csr_array(np.asarray(jax.jacfwd(problem.equalities)(x0)))
    side = -np.asarray(problem.equalities(0 * x0))
    hessian = scipy.sparse.csr_array(np.asarray(jax.hessian(problem.f)(x0)))
    settings = {"method": "trust-constr", "jac": True, "hess": lambda x: hessian}
    settings["constraints"] = scipy.optimize.LinearConstraint(matrix, side, side)
    both = jax.jit(jax.value_and_grad(problem.f))
    return lambda x0, tolerance: scipy.optimize.minimize(both, x0, tol=tolerance, **settings).x


def control():
    """The peers' derivatives are prepared outside the timing. SLSQP runs only at the first size."""
    table("A double integrator", "Equalities", "Warm", "Cold", "Peer", "Time", "speed-up")
    for steps in 250, 1000:
        problem = double_integrator(steps)
        x0, good = problem.start, functools.partial(solved, problem)
        mine = functools.partial(ours, problem, x0)
        cold = seconds(mine)
        assert good(mine().params)
        peers = {"trust-constr, sparse": trust_constr(problem, x0)}
        for name, solve in (peers | ({"SLSQP": slsqp(problem)} if steps == 250 else {})).items():
            peer = functools.partial(solve, x0)
            warm, other, ratio = versus(
                *race(mine, functools.partial(peer, loosest(peer, good)), rounds=1, warm_up=1)
            )
            row(f"{2 * steps + 4:,}", warm, duration(cold), name, other, ratio)


def solving_most(solve, good, starts):
    """The loosest of the tolerances with which the most starts are solved."""
    return max(TOLERANCES, key=lambda tolerance: sum(good(solve(x, tolerance)) for x in starts))


def batch():
    """A hundred starts near the published one, for each of the ten problems."""
    totals, counts = np.zeros(3), np.zeros(2, int)
    for problem in PROBLEMS.values():
        x0 = np.array(problem.start, float)
        starts = x0 + 0.1 * np.random.default_rng(0).standard_normal((100, x0.size))
        mine = functools.partial(jax.jit(jax.vmap(lambda x, p=problem: ours(p, x).params)), starts)
        solve, good = slsqp(problem), functools.partial(solved, problem)
        tolerance = solving_most(solve, good, starts)

        def peer(solve=solve, tolerance=tolerance, starts=starts):
            return [solve(x, tolerance) for x in starts]

        cold = seconds(mine)
        totals += *race(mine, peer, rounds=2, warm_up=1), cold
        counts += [sum(map(good, np.asarray(run()))) for run in (mine, peer)]
    table("1,000 problems under vmap", "Solved", "SLSQP", "Warm", "SLSQP", "speed-up", "Cold")
    row(*counts, *versus(*totals[:2]), duration(totals[2]))


def _large(title, mine, peer):
    solution = np.asarray(peer(1e-12))

    def matched(solve):
        return functools.partial(solve, loosest(solve, lambda x: abs(x - solution).max() < 1e-6))

    runs = matched(lambda tolerance: mine(tolerance=tolerance).params), matched(peer)
    *warm, default = race(*runs, mine, rounds=3, warm_up=1)
    row(title, *versus(*warm), *map(duration, [default, *cold_race(*runs, rounds=1)]))


def large(size=10_000):
    table("10,000 variables", "Problem", "Warm", "jaxopt", "speed-up", "Defaults", "Cold", "jaxopt")
    rng, x0 = np.random.default_rng(0), jnp.zeros(size)
    matrix = jnp.array(rng.standard_normal((500, size)))
    data = matrix, matrix[:, :30] @ rng.standard_normal(30) + 0.1 * rng.standard_normal(500)

    def squares(w, data):
        return jnp.square(data[0] @ w - data[1]).mean() / 2

    def logistic(w, data):
        return jax.nn.softplus(-jnp.sign(data[1]) * (data[0] @ w)).mean()

    def denoising(x, signal):
        return jnp.square(x - signal).sum() + 25 * jnp.square(jnp.diff(x)).sum()

    def rosenbrock(x, centre):
        return jnp.sum(100 * (x[1::2] - x[::2] ** 2) ** 2 + (centre - x[::2]) ** 2)

    for title, f, strength in ("Lasso", squares, 0.03), ("Sparse logistic", logistic, 0.03):

        @jax.jit
        def fista(data, tolerance, f=f, strength=strength):
            solver = jaxopt.ProximalGradient(f, jaxopt.prox.prox_lasso, tol=tolerance, maxiter=5000)
            return solver.run(x0, strength, data).params

        penalty = jn.regularizers.l1(strength)
        mine = functools.partial(jn.minimize, f, x0, args=(data,), penalty=penalty)
        _large(title, mine, functools.partial(fista, data))

    boxed = [
        ("Denoising in a box", denoising, np.sin(np.arange(size) / 50) + rng.standard_normal(size)),
        ("Rosenbrock in a box", rosenbrock, rng.uniform(0, 1, size // 2)),
    ]
    for title, f, argument in boxed:

        @jax.jit
        def lbfgsb(argument, tolerance, f=f):
            solver = jaxopt.LBFGSB(f, tol=tolerance, maxiter=1000)
            return solver.run(x0, (x0 - 0.5, x0 + 0.5), argument).params

        mine = functools.partial(jn.minimize, f, x0, args=(argument,), bounds=(-0.5, 0.5))
        _large(title, mine, functools.partial(lbfgsb, argument))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for part in published, control, batch, large:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
