"""How often ``diagnose`` names a cause that was planted in a run on real data.

Each run has its own split, start and shuffling. ``diagnose`` gets the run, a simpler model's run
and the test score. It is asked once with no target, and once with a fifth of the loss of the best
constant prediction. Seeds below 100 were used to set the thresholds and the runs; these were not.
"""

import collections
import itertools

import numpy as np
from sklearn.datasets import load_breast_cancer

import jaxopt_notes as jn
from benchmarks.problems import classifier_loss, digits, mlp_logits
from benchmarks.timing import row, table
from jaxopt_notes import Verdict

loss = classifier_loss(mlp_logits)


def tasks():
    """Inputs, labels, labels that are not linear in the inputs, and a shift of the inputs."""
    images, digit = digits()
    features, benign = load_breast_cancer(return_X_y=True)
    features = np.float32((features - features.mean(0)) / features.std(0))
    return {
        "digits": (images, digit, (digit % 2) ^ (digit // 5), lambda x: np.roll(x, 1, axis=1)),
        "breast cancer": (features, benign, benign ^ (features[:, 1] > 0), lambda x: x + 1),
    }


def trained(hidden, classes, train, validation, seed, scale=1.0, optimizer=None, **options):
    rng, sizes = np.random.default_rng(seed), (train[0].shape[1], *hidden, classes)
    layers = [
        {"w": scale * rng.standard_normal((m, n), "f") / m**0.5, "b": np.zeros(n, "f")}
        for m, n in itertools.pairwise(sizes)
    ]
    options = {"epochs": 60, "validation": validation, "seed": seed, "progress": False} | options
    return jn.fit(loss, layers, optimizer or jn.adam(3e-3), train, **options)


def diagnoses(cause, inputs, labels, nonlinear, shift, seed):
    """Without a target and with one."""
    labels = nonlinear if cause is Verdict.MODEL_BIAS else labels
    train, validation, test = jn.split((inputs, labels), (0.2, 0.2), seed=seed)
    setting = int(labels.max()) + 1, train, validation, seed
    shares = np.bincount(train[1]) / len(train[1])
    constant = -shares @ np.log(shares)  # the loss of the best constant prediction

    if cause is Verdict.MODEL_BIAS:
        run, simpler = trained((), *setting, optimizer=jn.adam(1e-2), epochs=200), constant
    elif cause is Verdict.OPTIMIZATION:
        run = trained((32,) * 6, *setting, scale=0.1, optimizer=jn.sgd(0.05))
        simpler = trained((), *setting)
    elif cause is Verdict.OVERFITTING:
        setting = setting[0], (train[0][:50], train[1][:50]), *setting[2:]
        run, simpler = trained((256, 256), *setting, epochs=200), trained((), *setting)
    else:
        run, simpler = trained((32,), *setting, patience=10), trained((), *setting)
    if cause is Verdict.MISMATCH:
        test = shift(test[0]), test[1]
    score = jn.evaluate(loss, run.params, test)
    return [jn.diagnose(run, test=score, simpler=simpler, target=x) for x in (None, constant / 5)]


CAUSES = {
    Verdict.MODEL_BIAS: "a linear model on a nonlinear task",
    Verdict.OPTIMIZATION: "a deep net started with tiny weights",
    Verdict.OVERFITTING: "a big net on 50 rows",
    Verdict.MISMATCH: "shifted test inputs",
    Verdict.HEALTHY: "nothing",
}


def main(seeds=range(100, 120)):
    columns = [*CAUSES, Verdict.UNDETERMINED]
    found = {
        (name, cause): [diagnoses(cause, *task, seed) for seed in seeds]
        for (name, task), cause in itertools.product(tasks().items(), CAUSES)
    }
    for index, title in enumerate(["Diagnosis without a target", "Diagnosis with a target"]):
        table(title, "Data", "Planted", *(x.name.lower().replace("_", " ") for x in columns))
        right = 0
        for (name, cause), runs in found.items():
            counts = collections.Counter(pair[index].verdict for pair in runs)
            row(name, CAUSES[cause], *(counts[verdict] for verdict in columns))
            right += counts[cause]
        print(f"\nRight in {right} of {len(found) * len(seeds)} runs.")


if __name__ == "__main__":
    main()
