"""Published problems in other units, against SciPy. Both sides have their default settings.

Each variable, each constraint and f get a factor of their own from 1e-6 to 1e6, and the variables a
shift. SciPy gets exact derivatives, and chooses BFGS, L-BFGS-B or SLSQP. It works in float64 alone.
Arguments, if any, name the problems to run.
"""

import collections
import sys
import warnings

import jax
import numpy as np
import scipy.optimize

from benchmarks.timing import row, table
from tests.solvers import rescaled

SEEDS = range(60)


def scipy_outcomes(name):
    """For each seed: whether SciPy claims success, and whether its answer is right."""
    posed = rescaled.Rescaled(rescaled.PROBLEMS[name])
    both = jax.jit(jax.value_and_grad(posed.f))
    given = zip(("eq", "ineq"), posed.constraints.values(), strict=True)
    negated = {kind: lambda x, units, fn=fn: -fn(x, units) for kind, fn in given if fn}
    constraints = [
        {"type": kind, "fun": jax.jit(fn), "jac": jax.jit(jax.jacfwd(fn))}
        for kind, fn in negated.items()
    ]
    for seed in SEEDS:
        units = rescaled.Units.drawn(posed.problem, seed, np.float64)
        with warnings.catch_warnings(action="ignore"):
            found = scipy.optimize.minimize(
                lambda x, units: jax.tree.map(np.array, both(x, units)),
                units.x(posed.problem.start),
                args=(units,),
                jac=True,
                bounds=posed.problem.bounds and scipy.optimize.Bounds(*posed.bounds(units)),
                constraints=[constraint | {"args": (units,)} for constraint in constraints],
            )
            yield found.success, posed.is_solved(found.x, units)


def counts(outcomes):
    """Solved, false successes, right answers that were called failures, and other failures."""
    seen = collections.Counter((bool(success), right) for success, right in outcomes)
    return [seen[success, right] for success in (True, False) for right in (True, False)]


def main(names):
    outcomes, kinds, missed = {}, {}, {}
    for dtype in np.float64, np.float32:
        label = f"minimize, {dtype.__name__}"
        outcomes[label], kinds[dtype], missed[label] = [], [], collections.Counter()
        with jax.enable_x64(dtype == np.float64):
            for name in names:
                for found, right, pairs in rescaled.outcomes(name, SEEDS, dtype):
                    outcomes[label].append((found.success, right))
                    kinds[dtype] += pairs
                    if not (found.success and right):
                        missed[label][f"{name} {found.status.name}"] += 1
            for name in rescaled.LANDSCAPES:
                kinds[dtype] += rescaled.landscape_kinds(name, SEEDS, dtype)
        jax.clear_caches()
    with jax.enable_x64():
        outcomes["SciPy, float64"] = [pair for name in names for pair in scipy_outcomes(name)]

    columns = "Solved", "False successes", "Right, but called a failure", "Failed, and said so"
    table(f"{len(names) * len(SEEDS):,} rescaled problems", "Solver", *columns, "Missed")
    for label, pairs in outcomes.items():
        row(label, *counts(pairs), ", ".join(f"{k} {n}" for k, n in missed.get(label, {}).items()))
    table("Kinds by classify and check_kkt", "Precision", "Verdicts", "Wrong", "Could not tell")
    for dtype, pairs in kinds.items():
        wrong = sum(rescaled.is_wrong(*pair) for pair in pairs)
        row(dtype.__name__, len(pairs), wrong, sum(a is not b for a, b in pairs) - wrong)


if __name__ == "__main__":
    main(sys.argv[1:] or [*rescaled.PROBLEMS])
