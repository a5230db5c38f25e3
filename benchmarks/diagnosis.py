"""How often ``diagnose`` names a cause that was planted in a run.

Each run has its own split, start and shuffling. ``diagnose`` gets the run, a simpler model's loss
and the test score, and is asked once without a target and once with one. Its thresholds were set on
the digits and breast-cancer data, and its rules with all the "seen" data in view. The "unseen" data
had no part in either.
"""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import entropy
from sklearn import datasets

import jaxopt_notes as jn
from benchmarks.problems import classifier_loss, digits, mlp_logits
from benchmarks.timing import row, table
from jaxopt_notes import Verdict

cross_entropy = classifier_loss(mlp_logits)


def squared_error(layers, batch):
    return jn.losses.mse(mlp_logits(layers, batch[0])[:, 0], batch[1])


class Task(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    nonlinear: np.ndarray
    """Labels that no linear model fits."""
    shift: Callable = lambda x: x + 1
    floor: float | None = None
    """The loss that the noise in the labels leaves to the true model, if there is noise."""

    @property
    def is_regression(self):
        return self.labels.dtype.kind == "f"


def standardized(x):
    return np.float32((x - x.mean(0)) / x.std(0))


def classification(inputs, labels):
    inputs = standardized(inputs)
    return Task(inputs, labels, (labels % 2) ^ (inputs[:, 1] > 0))


def flipped(inputs, labels, share):
    """Two classes, with a share of the labels wrong."""
    inputs, flips = standardized(inputs), np.random.default_rng(0).random(len(labels)) < share
    quadrants = np.int32(inputs[:, 0] * inputs[:, 1] > 0)
    return Task(inputs, labels ^ flips, quadrants ^ flips, floor=entropy([share, 1 - share]))


def regression(inputs, signal, offset, noise):
    """A signal of unit variance, with an offset and Gaussian noise."""
    inputs = standardized(inputs)
    rest = offset + noise * np.random.default_rng(0).standard_normal(len(inputs), "f")
    product = standardized(inputs[:, 0] * inputs[:, 1])
    return Task(inputs, standardized(signal) + rest, 2 * product + rest, floor=noise**2)


def diabetes():
    """The noise is not known here, so the residual variance of least squares stands for it."""
    inputs, labels = map(standardized, datasets.load_diabetes(return_X_y=True))
    residuals = labels - inputs @ np.linalg.lstsq(inputs, labels)[0]
    product = standardized(inputs[:, 0] * inputs[:, 1])
    return Task(inputs, labels, 2 * product + residuals, floor=residuals.var())


def groups():
    images, digit = digits()
    moved = functools.partial(np.roll, shift=1, axis=1)
    linear = datasets.make_regression(1000, 10, random_state=0)
    friedman = datasets.make_friedman1(1000, random_state=0)
    moons = datasets.make_moons(1000, noise=0.1, random_state=0)
    blobs = datasets.make_blobs(1000, 8, centers=2, cluster_std=4, random_state=0)
    shells = datasets.make_gaussian_quantiles(n_samples=1000, n_features=3, random_state=0)
    friedman2 = datasets.make_friedman2(1000, random_state=0)
    friedman3 = datasets.make_friedman3(1000, random_state=0)
    sparse = datasets.make_sparse_uncorrelated(1000, random_state=0)
    return {
        "Classification, seen": {
            "digits": Task(images, digit, (digit % 2) ^ (digit // 5), moved),
            "breast cancer": classification(*datasets.load_breast_cancer(return_X_y=True)),
            "wine": classification(*datasets.load_wine(return_X_y=True)),
            "iris": classification(*datasets.load_iris(return_X_y=True)),
        },
        "Regression, seen": {
            "linear, offset 20, noise 0.3": regression(*linear, 20, 0.3),
            "linear, noise 1": regression(*linear, 0, 1),
            "Friedman 1, offset 5, noise 0.5": regression(*friedman, 5, 0.5),
            "diabetes": diabetes(),
        },
        "Classification, unseen": {
            "moons, 5% flipped": flipped(*moons, 0.05),
            "blobs, 10% flipped": flipped(*blobs, 0.1),
            "shells": classification(*shells),
        },
        "Regression, unseen": {
            "Friedman 2, offset 100, noise 0.3": regression(*friedman2, 100, 0.3),
            "Friedman 3, offset −10, noise 0.5": regression(*friedman3, -10, 0.5),
            "sparse linear, offset 3, noise 1": regression(*sparse, 3, 1),
        },
    }


def baselines(task, labels):
    """The loss of the best constant, and a target: 1.5 times the floor, or a fifth of that loss."""
    constant = labels.var() if task.is_regression else entropy(np.bincount(labels))
    return constant, constant / 5 if task.floor is None else 1.5 * task.floor


def trained(loss, outputs, train, validation, seed, hidden, scale=1.0, optimizer=None, **options):
    rng, sizes = np.random.default_rng(seed), (train[0].shape[1], *hidden, outputs)
    layers = [
        {"w": scale * rng.standard_normal((m, n), "f") / m**0.5, "b": np.zeros(n, "f")}
        for m, n in itertools.pairwise(sizes)
    ]
    options = {"epochs": 200, "validation": validation, "seed": seed, "progress": False} | options
    return jn.fit(loss, layers, optimizer or jn.adam(1e-2), train, **options)


# For each planted cause, the right verdict and how the model is trained.
CAUSES = {
    "a linear model on a nonlinear task": (Verdict.MODEL_BIAS, {"hidden": ()}),
    "a deep net started with tiny weights": (
        Verdict.OPTIMIZATION,
        {"hidden": (32,) * 6, "scale": 0.1, "optimizer": jn.sgd(0.05), "epochs": 60},
    ),
    "far too large a rate": (
        Verdict.OPTIMIZATION,
        {"hidden": (32,), "optimizer": jn.adam(1e3), "epochs": 60},
    ),
    "a big net on 50 rows": (
        Verdict.OVERFITTING,
        {"hidden": (256, 256), "optimizer": jn.adam(3e-3)},
    ),
    "shifted test inputs": (Verdict.MISMATCH, {"hidden": (32,), "patience": 10}),
    "nothing": (Verdict.HEALTHY, {"hidden": (32,), "patience": 10}),
}


def diagnoses(task, cause, training, seed):
    """The verdict without a target and with one."""
    labels = task.nonlinear if cause is Verdict.MODEL_BIAS else task.labels
    train, validation, test = jn.split((task.inputs, labels), (0.2, 0.2), seed=seed)
    constant, target = baselines(task, train[1])
    if cause is Verdict.OVERFITTING:
        train = train[0][:50], train[1][:50]
    if cause is Verdict.MISMATCH:
        test = task.shift(test[0]), test[1]

    loss, outputs = (squared_error, 1) if task.is_regression else (cross_entropy, labels.max() + 1)
    model = functools.partial(trained, loss, outputs, train, validation, seed)
    run = model(**training)
    simpler = model(hidden=()) if training["hidden"] else constant
    score = jn.evaluate(loss, run.params, test)
    return [jn.diagnose(run, test=score, simpler=simpler, target=x).verdict for x in (None, target)]


def report(title, tasks, seeds):
    """Counts of verdicts without a target, and in brackets with one."""
    names = (verdict.name.lower().replace("_", " ") for verdict in Verdict)
    table(f"{title}: {'; '.join(tasks)}", "Planted", *names)
    totals = collections.defaultdict(lambda: np.zeros(2, int))
    for planted, (cause, training) in CAUSES.items():
        cases = itertools.product(tasks.values(), seeds)
        found = np.array([diagnoses(task, cause, training, seed) for task, seed in cases])
        counts = {verdict: (found == verdict).sum(0) for verdict in Verdict}
        row(planted, *("{} ({})".format(*pair) for pair in counts.values()))
        for verdict, pair in counts.items():
            outcome = "undetermined" if verdict is Verdict.UNDETERMINED else "wrong"
            totals["right" if verdict is cause else outcome] += pair
    print("\n" + ", ".join("{} {} ({})".format(name, *totals[name]) for name in sorted(totals)))


def main(seeds=range(100, 110)):
    print("Verdicts without a target, and in brackets with one.")
    for title, tasks in groups().items():
        report(title, tasks, seeds)


if __name__ == "__main__":
    main()
