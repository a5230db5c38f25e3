"""Training for every combination of some settings and seeds."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxopt_notes._core import checks
from jaxopt_notes._core.bars import progress_bar
from jaxopt_notes._core.results import HasStatus, Status, result
from jaxopt_notes._objective.calling import keywords_of
from jaxopt_notes.training.run import Run
from jaxopt_notes.training.selection.cross_validation import CrossValidation
from jaxopt_notes.training.selection.replay import replayed

Outcome = Run | CrossValidation


@result
class Sweep(HasStatus):
    """The outcome of ``sweep``. After Ctrl-C it holds the settings that were finished.

    >>> jn.sweep(lambda rate: jn.fit(jnp.square, 1.0, jn.sgd(rate), epochs=2), rate=[0.25, 1.0])
    Sweep over 2 settings, best first.
      rate=0.25  training loss 0.25
      rate=1     training loss 1
    """

    code: Any
    runs: tuple[tuple[Outcome, ...], ...]
    """``runs[i][j]`` is for ``settings[i]`` and the seed number j."""
    settings: tuple[dict[str, Any], ...] = dataclasses.field(metadata={"static": True})

    def _table(self, name: str) -> np.ndarray:
        rows = [[getattr(x, name) if x.success else np.nan for x in runs] for runs in self.runs]
        return np.array(rows, float)

    @property
    def train_loss(self) -> np.ndarray:
        """A row for each setting and a column for each seed. A run that failed has NaN."""
        return self._table("train_loss")

    @property
    def validation_loss(self) -> np.ndarray | None:
        """Likewise, or ``None`` without validation data."""
        validated = self.runs and self.runs[0][0].validation_loss is not None
        return self._table("validation_loss") if validated else None

    @property
    def labels(self) -> list[str]:
        """Each setting as text."""

        def text(value: Any) -> str:
            return f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())

        return [", ".join(f"{k}={text(v)}" for k, v in each.items()) for each in self.settings]

    @property
    def _losses(self) -> np.ndarray:
        validation = self.validation_loss
        return self.train_loss if validation is None else validation

    @property
    def best_index(self) -> int:
        """The setting with the lowest mean validation loss, or else training loss."""
        if not self.runs or np.isnan(self._losses.mean(1)).all():
            raise ValueError("no setting has a finite loss for all seeds, so none is the best")
        return int(np.nanargmin(self._losses.mean(1)))

    @property
    def best(self) -> dict[str, Any]:
        """That setting."""
        return self.settings[self.best_index]

    @property
    def best_run(self) -> Outcome:
        """The best of its runs."""
        return self.runs[self.best_index][self._losses[self.best_index].argmin()]

    def _describe(self) -> str:
        verb = "Interrupted after" if self.status == Status.INTERRUPTED else "Sweep over"
        lines = [f"{verb} {len(self.runs)} settings, best first."]
        if self.runs:
            losses, labels = self._losses, self.labels
            kind = "training" if self.validation_loss is None else "validation"
            for i in losses.mean(1).argsort(kind="stable"):
                text = f"{kind} loss {losses[i].mean():.4g}"
                text += f" ± {losses[i].std(ddof=1):.2g}" if losses.shape[1] > 1 else ""
                text = "met NaN or infinity" if np.isnan(losses[i]).any() else text
                text = "diverged" if any(x.code == Status.DIVERGED for x in self.runs[i]) else text
                lines.append(f"  {labels[i]:<{max(map(len, labels))}}  {text}")
        return "\n".join(lines)


def sweep(
    train: Callable[..., Outcome],
    *,
    seeds: int | Iterable[int] = 1,
    jit: bool = True,
    vectorize: bool = False,
    progress: bool | None = None,
    **settings: Iterable[Any],
) -> Sweep:
    """Call ``train``, which returns what ``fit`` or ``cross_validate`` does, for each combination.

    Floats, arrays and the seed are traced, so ``train`` is compiled once for all their values,
    even if it builds a new loss or schedule. Integers and other values each compile anew.

    Args:
        seeds: How many, or a list. ``train`` receives each as its argument ``seed``.
        jit: ``False`` passes plain Python values, for code that cannot be traced, and for
            streams, callbacks and checkpoints.
        vectorize: Whether to train side by side under ``vmap``, which suits an accelerator
            and takes memory for all runs. Otherwise small models share out the cores of a CPU.
        settings: The values of each argument of ``train``: a list, or a dict that names them.

    >>> def train(rate, seed):
    ...     return jn.fit(jnp.square, 1.0 + seed, jn.sgd(rate), epochs=3)
    >>> jn.sweep(train, rate=[0.1, 0.5, 2.0], seeds=2).best
    {'rate': 0.5}
    """
    if vectorize and not jit:
        raise ValueError("vectorize needs jit")
    axes = [[(name, *choice) for choice in _choices(name, x)] for name, x in settings.items()]
    grid = list(itertools.product(*axes))
    seeding = _seed_arguments(train, seeds, np.int32 if jit else int)
    calls = [{name: x for name, _, x in point} | seed for point in grid for seed in seeding]
    checked = functools.partial(_outcome_of, train)
    outcomes = replayed(checked, calls, vectorize) if jit else (checked(**call) for call in calls)

    done: list[Outcome] = []
    with progress_bar(progress, total=len(calls), unit="run") as display:
        try:
            for outcome in outcomes:
                if outcome.status is Status.INTERRUPTED:
                    break
                done.append(outcome)
                display.update()
        except KeyboardInterrupt:
            pass
    runs = tuple(zip(*[iter(done)] * len(seeding), strict=False))
    named = tuple({name: label for name, label, _ in point} for point in grid[: len(runs)])
    status = Status.SUCCESS if len(done) == len(calls) else Status.INTERRUPTED
    return Sweep(np.int32(status), runs, named)


def _choices(name: str, values: Any) -> list[tuple[Any, Any]]:
    """Each value with its label. Among floats, an integer is a float too."""
    if isinstance(values, str) or not np.iterable(values):
        raise TypeError(f"{name} must be a list of values to try, not {values!r}")
    if isinstance(values, Mapping):
        choices = list(values.items())
    else:
        plain = [x.item() if getattr(x, "ndim", None) == 0 else x for x in values]
        if {*map(type, plain)} == {int, float}:
            plain = [*map(float, plain)]
        choices = [(x, x) for x in plain]
    if not choices:
        raise ValueError(f"there are no values of {name} to try")
    return choices


def _seed_arguments(train: Any, seeds: Any, kind: type) -> list[dict[str, Any]]:
    seeds = seeds if np.iterable(seeds) else range(checks.count("seeds", seeds))
    numbers = [checks.count("a seed", seed, minimum=0) for _, seed in _choices("seeds", seeds)]
    if "seed" in keywords_of(train):
        return [{"seed": kind(number)} for number in numbers]
    if numbers != [0]:
        raise TypeError("with seeds, the function must have an argument named seed")
    return [{}]


def _outcome_of(train: Any, /, **arguments: Any) -> Outcome:
    outcome = train(**arguments)
    if not isinstance(outcome, Outcome):
        raise TypeError(
            f"the function must return the result of fit or cross_validate, not {type(outcome)}"
        )
    return (
        dataclasses.replace(outcome, optimizer_state=None) if isinstance(outcome, Run) else outcome
    )
