"""Solvers against published answers.

``python -m benchmarks.accuracy`` runs every method on the Moré–Garbow–Hillstrom problems, without
polishing, so that only the method moves the point; and then ``minimize`` with its defaults.
``python -m benchmarks.accuracy DIR`` runs NIST's regression files, from DIR/nonlinear/*.dat and
DIR/linear/*.dat (https://www.itl.nist.gov/div898/strd/).
"""

import functools
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import jaxopt_notes as jn
from benchmarks.timing import row, table
from tests.solvers.problems import PROBLEMS, at_a_minimum, sum_of_squares

METHODS = {
    "newton": jn.newton(),
    "bfgs": jn.bfgs(),
    "lbfgs": jn.lbfgs(),
    "saddle_free_newton": jn.saddle_free_newton(),
    "newton_cg": jn.newton_cg(),
    "dfp": jn.dfp(),
    "nonlinear_cg": jn.nonlinear_cg(),
    "steepest_descent": jn.steepest_descent(),
    "sgd(0.0)": jn.sgd(0.0),
    "default, with polishing": None,
}


def solve(residuals, start, method):
    """Problems of one size are branches of one function, so that they compile once."""
    alike = [fn for fn, (other, _) in PROBLEMS.items() if len(other) == len(start)]
    branches = [functools.partial(sum_of_squares, residuals=fn) for fn in alike]
    index = np.int32(alike.index(residuals))
    return jn.minimize(
        lambda x, i: jax.lax.switch(i, branches, x), start, method, (index,), polish=method is None
    )


def more_garbow_hillstrom(methods=METHODS, dtypes=(np.float64, np.float32)):
    title = f"{len(PROBLEMS)} problems of Moré, Garbow and Hillstrom"
    table(title, "Method", "Precision", "Solved", "False successes", "Not solved")
    for name, method in methods.items():
        for dtype in dtypes:
            false, failed = [], []
            for residuals, (start, _) in PROBLEMS.items():
                with jax.enable_x64(dtype == np.float64):
                    found = solve(residuals, start, method)
                if not found.success:
                    failed.append(f"{residuals.__name__} ({found.status.name}, {found.value:.3g})")
                elif not at_a_minimum(found.value, residuals, dtype):
                    false.append(f"{residuals.__name__} ({found.value:.3g})")
            solved = len(PROBLEMS) - len(false) - len(failed)
            row(name, dtype.__name__, solved, ", ".join(false) or 0, ", ".join(failed))


def digits(found, certified):
    error = abs(np.asarray(found) - certified) / np.where(certified == 0, 1, abs(certified))
    return -np.log10(max(error.max(), 1e-15))


def read(file):
    """The text, the numbers on each parameter's line, and the observations."""
    text = file.read_text()
    lines = re.findall(r"^\s*[bB]\d+\s+=?\s*([-\d].*)$", text, re.MULTILINE)
    numbers = np.array([line.split() for line in lines], float)
    return text, numbers.T, np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:]).T


def nonlinear(file):
    text, (*starts, certified, deviations), (y, *x) = read(file)
    left, formula = re.search(
        r"(log\[y\]|y)\s+=(.*?)\+\s+e\s", text.partition("Model:")[2], re.DOTALL
    ).groups()
    formula = " ".join(formula.translate(str.maketrans("[]", "()")).split())
    y = y if left == "y" else np.log(y)

    def residuals(b):
        names = {f"b{i + 1}": b[i] for i in range(len(b))} | {"x": x[0], "x1": x[0], "x2": x[-1]}
        return eval(formula, vars(jnp) | names) - y

    for start in starts:
        found = jn.least_squares(residuals, start)
        yield (
            found.success,
            digits(found.params, certified),
            digits(found.standard_errors, deviations),
        )


def linear(file):
    text, (certified, _), (y, *x) = read(file)
    if len(x) > 1:
        A = np.column_stack([np.ones_like(y), *x])
    else:
        A = x[0][:, None] ** (np.arange(len(certified)) + (re.search(r"\bB0\b", text) is None))
    answers = jn.linear_least_squares(A, y).params, scipy.linalg.lstsq(A, y)[0]
    return [f"{digits(answer, certified):.1f}" for answer in answers]


def nist(directory):
    table("NIST nonlinear regression", "Problem", "Start", "Success", "Digits", "Of the errors")
    for file in sorted(directory.glob("nonlinear/*.dat")):
        for start, (success, *counts) in enumerate(nonlinear(file), 1):
            row(file.stem, start, success, *(f"{count:.1f}" for count in counts))
    table("NIST linear regression", "Problem", "Digits", "SciPy")
    for file in sorted(directory.glob("linear/*.dat")):
        row(file.stem, *linear(file))


if __name__ == "__main__":
    if sys.argv[1:]:
        with jax.enable_x64():
            nist(Path(sys.argv[1]))
    else:
        more_garbow_hillstrom()
