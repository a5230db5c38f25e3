"""Figures of results. Each function draws on ``ax``, or on a new figure, and returns the figure."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxopt_notes._core import checks, inputs, trees
from jaxopt_notes._core.select import Selection
from jaxopt_notes._core.trees import Tree
from jaxopt_notes._objective.calling import Loss
from jaxopt_notes._objective.objective import Objective, analysis
from jaxopt_notes.curvature import Density, Eigenpairs, Kind, Point, classify
from jaxopt_notes.training import Run, Sweep

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    error.add_note("jaxopt_notes.plots needs the 'plots' extra: pip install '.[plots]'")
    raise

__all__ = [
    "compare",
    "contour",
    "density",
    "edge_of_stability",
    "landscape",
    "learning_curves",
    "loss_against_size",
    "loss_slice",
    "spectrum",
]

_NEGATIVE, _POSITIVE = "tab:red", "tab:blue"
_MARKERS = {
    Kind.MINIMUM: "v",
    Kind.MAXIMUM: "^",
    Kind.SADDLE: "X",
    Kind.DEGENERATE: "s",
    Kind.NOT_STATIONARY: "o",
    Kind.UNDETERMINED: "D",
}


def _axes(ax: Axes | None, **labels: str) -> Axes:
    ax = ax or pyplot.subplots(layout="constrained")[1]
    ax.set(**labels)
    return ax


def _legend(ax: Axes, entries: Iterable[tuple[Any, str]]) -> None:
    """A legend whose labels stay plain text, whatever dollars or underscores they hold."""
    entries = list(entries)
    if entries:
        legend = ax.legend([handle for handle, _ in entries], ["label"] * len(entries))
        for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
            text.set(text=label, parse_math=False)


def _finite(name: str, values: Any) -> np.ndarray:
    values = np.asarray(values, float).ravel()
    if not len(values) or not np.isfinite(values).all():
        raise ValueError(f"there are no {name} to plot, or some are NaN or infinite")
    return values


def spectrum(*eigenvalues: Eigenpairs | Any, ax: Axes | None = None) -> Any:
    """Eigenvalues in ascending order, the negative ones in red.

    Takes arrays and results of ``eigenpairs``, such as one for each end of the spectrum.

    >>> H = jn.hessian(lambda w: (1 - w[0] * w[1]) ** 2, [0, 0])
    >>> figure = jn.plots.spectrum(H.eigenpairs())
    """
    parts = [np.ravel(x.values if isinstance(x, Eigenpairs) else x) for x in eigenvalues]
    values = np.sort(_finite("eigenvalues", np.concatenate([[], *parts])))
    ax = _axes(ax, xlabel="rank among those shown", ylabel="eigenvalue")
    ranks, colors = np.arange(1, len(values) + 1), np.where(values < 0, _NEGATIVE, _POSITIVE)
    ax.axhline(0, color="black", linewidth=0.8)
    ax.vlines(ranks, 0, values, colors=list(colors), linewidth=1)
    ax.scatter(ranks, values, c=colors, s=16, zorder=3)
    ax.locator_params(axis="x", integer=True)
    if any(isinstance(x, Eigenpairs) and not x.converged for x in eigenvalues):
        ax.set_title("not converged")
    return ax.figure


def density(density: Density, width: float | None = None, *, ax: Axes | None = None) -> Any:
    """The smoothed spectral density on a logarithmic axis, red where curvature is negative.

    >>> figure = jn.plots.density(jn.hessian(lambda x: jnp.cos(x).sum(), jnp.arange(200)).density())
    """
    nodes = _finite("eigenvalues", density.nodes)
    margin = 4 * width if width else 0.05 * max(np.ptp(nodes), abs(nodes).max() or 1)
    grid = np.linspace(nodes.min() - margin, nodes.max() + margin, 1000)
    heights = np.asarray(density(grid, width))
    ax = _axes(ax, xlabel="eigenvalue", ylabel="density", yscale="log")
    ax.plot(grid, heights, color="black", linewidth=0.8)
    for side, color in ((grid <= 0, _NEGATIVE), (grid >= 0, _POSITIVE)):
        ax.fill_between(grid, heights, where=side, color=color, alpha=0.6, linewidth=0)
    ax.set_ylim(heights.max() * 1e-7, heights.max() * 3)
    return ax.figure


@analysis
def _values_along(objective: Objective, direction: Tree, steps: jax.Array) -> jax.Array:
    return jax.lax.map(
        lambda t: objective.value(objective.point + t * objective.flat(direction)), steps
    )


def loss_slice(
    loss: Loss,
    params: Tree,
    directions: Eigenpairs | Point | Tree,
    data: Tree = None,
    batch_size: int | None = None,
    *,
    args: Any = (),
    radius: float = 1.0,
    ax: Axes | None = None,
) -> Any:
    """The loss along lines through ``params``: eigenvectors, a point's way down, or one tree.

    >>> f = lambda w: (1 - w[0] * w[1]) ** 2
    >>> figure = jn.plots.loss_slice(f, [0, 0], jn.hessian(f, [0, 0]).eigenpairs(), radius=2)
    """
    lines: list[tuple[Tree, Any]]
    if isinstance(directions, Eigenpairs):
        lines = [(directions.vector(i), value) for i, value in enumerate(directions.values)]
    elif isinstance(directions, Point):
        lines = [(directions.direction, directions.smallest)]
    else:
        lines = [(inputs.with_arrays(directions, "the direction", inputs.as_array), None)]
    moving = jax.tree.map(lambda x: x is not None, lines[0][0], is_leaf=trees.is_none)
    objective = Objective.of(loss, params, data, batch_size, args=args, only=moving)
    steps = jnp.linspace(-radius, radius, 101, dtype=objective.dtype)
    ax = _axes(ax, xlabel="distance along the direction", ylabel="loss")
    drawn = [
        (ax.plot(steps, _values_along(objective, line, steps))[0], value) for line, value in lines
    ]
    _legend(ax, [(curve, f"curvature {value:.3g}") for curve, value in drawn if value is not None])
    return ax.figure


@analysis
def _values_around(objective: Objective, directions: list[Tree], points: jax.Array) -> jax.Array:
    def value(point: jax.Array) -> jax.Array:
        moved = trees.each(
            lambda x, u, v: x + point[0] * u + point[1] * v, objective.params, *directions
        )
        return objective.mean(moved)[0]

    return jax.lax.map(value, points)


def _filter_normalized(params: Tree, rng: np.random.Generator, axis: int) -> Tree:
    """Each filter gets the length of the model's own. Beside filters, biases and scales get 0."""
    has_filters = any(x.ndim > 1 for x in jax.tree.leaves(params))

    def direction(x: Any) -> np.ndarray:
        lengths, draw = (
            abs(np.asarray(trees.widen(x))) ** 2,
            rng.standard_normal(x.shape, np.float32),
        )
        others = tuple(np.delete(np.arange(x.ndim), axis)) if x.ndim > 1 else None
        ratio = lengths.sum(others, keepdims=True) / (draw**2).sum(others, keepdims=True)
        return draw * np.sqrt(ratio) * (x.ndim > 1 or not has_filters)

    return jax.tree.map(direction, params)


def landscape(
    loss: Loss,
    params: Tree,
    data: Tree = None,
    batch_size: int | None = None,
    *,
    args: Any = (),
    only: Selection = None,
    mesh: Mesh | None = None,
    radius: float = 1.0,
    resolution: int = 21,
    filter_axis: int = -1,
    seed: int = 0,
    ax: Axes | None = None,
) -> Any:
    """The loss on a random plane through ``params``, filter-normalized (Li et al., 2018).

    Each filter moves in proportion to its own length, so rescaling one changes nothing.
    ``filter_axis`` counts a weight's outputs: the last in flax, and 0 in Equinox and torch.

    https://arxiv.org/abs/1712.09913

    >>> figure = jn.plots.landscape(lambda w: jnp.cos(w).sum(), jnp.ones((3, 2)))
    """
    objective = Objective.of(loss, params, data, batch_size, args=args, only=only, mesh=mesh)
    rng, radius = np.random.default_rng(seed), checks.positive("radius", radius)
    directions = [_filter_normalized(objective.params, rng, filter_axis) for _ in range(2)]
    steps = np.linspace(-radius, radius, checks.count("resolution", resolution, minimum=2))
    points = np.stack(np.meshgrid(steps, steps), -1).astype(objective.dtype)
    heights = np.asarray(_values_around(objective, directions, points.reshape(-1, 2)), float)
    ax = _axes(ax, xlabel="first direction", ylabel="second direction")
    heights = np.ma.masked_invalid(heights.reshape(points.shape[:2]))
    positive = _finite("losses", heights.compressed()).min() > 0
    wide = positive and heights.max() > 10 * heights.min()
    shades = ax.pcolormesh(steps, steps, heights, norm="log" if wide else None, shading="gouraud")
    ax.contour(steps, steps, heights, colors="white", linewidths=0.5)
    ax.figure.colorbar(shades, ax=ax, label="loss")
    return ax.figure


def contour(
    f: Loss,
    x_range: tuple[float, float],
    y_range: tuple[float, float],
    *,
    paths: Mapping[str, Any] | None = None,
    points: Iterable[Any] = (),
    ax: Axes | None = None,
) -> Any:
    """Level lines of a function of two numbers, with optimizers' paths and classified points.

    ``paths`` maps names to arrays of shape (steps, 2). Each of ``points`` is a position, or a
    result with ``params``, and is marked with what ``classify`` says of it.

    >>> f = lambda w: (1 - w[0] * w[1]) ** 2
    >>> figure = jn.plots.contour(f, (-2, 2), (-2, 2), points=[(0, 0), (1, 1)])
    """
    x, y = np.meshgrid(np.linspace(*x_range, 200), np.linspace(*y_range, 200))
    heights = np.ma.masked_invalid(jax.vmap(jax.vmap(f))(jnp.stack([x, y], -1)))
    # Levels that enclose equal areas show a valley's floor as well as its walls.
    levels = np.unique(
        np.quantile(_finite("values", heights.compressed()), np.linspace(0, 1, 24) ** 1.5)
    )
    ax = _axes(ax, xlabel="first parameter", ylabel="second parameter")
    if len(levels) > 1:
        shades = pyplot.get_cmap("Greys")(np.linspace(0, 0.45, len(levels) - 1))
        ax.contourf(x, y, heights, levels, colors=shades)
        ax.contour(x, y, heights, levels, colors="grey", linewidths=0.4, linestyles="solid")

    entries: list[tuple[Any, str]] = []
    for name, path in (paths or {}).items():
        path = np.asarray(path)
        if path.ndim != 2 or path.shape[1] != 2:
            raise ValueError(f"the path '{name}' must have shape (steps, 2), not {path.shape}")
        entries.append((ax.plot(*path.T, marker="o", markevery=[0], markersize=4)[0], str(name)))
    marks = {}
    for point in points:
        position = np.asarray(getattr(point, "params", point), float)
        kind = classify(f, position).kind
        marks[kind] = ax.scatter(
            position[0], position[1], marker=_MARKERS[kind], s=70, c="gold", ec="black", zorder=3
        )
    _legend(
        ax, entries + [(mark, kind.name.lower().replace("_", " ")) for kind, mark in marks.items()]
    )
    ax.set(xlim=x_range, ylim=y_range)
    return ax.figure


def _scale_losses(ax: Axes) -> None:
    """A logarithmic axis if the losses are positive and span more than a factor of 10."""
    values = np.concatenate([np.asarray(line.get_ydata(), float) for line in ax.lines])
    values = _finite("losses", values[np.isfinite(values)])
    ax.set_yscale("log" if 0 < 10 * values.min() < values.max() else "linear")


def _curve(ax: Axes, values: Any, steps: Any = None) -> Any:
    """By epoch, or by the steps of a history."""
    ax.locator_params(axis="x", integer=True)
    x = np.arange(1, len(values) + 1) if steps is None else np.maximum.accumulate(steps)
    return ax.plot(x[: len(values)], values, marker="." if len(values) <= 30 else None)[0]


def learning_curves(run: Run, *, ax: Axes | None = None) -> Any:
    """The training and validation loss over time, with a mark if an earlier entry was the best.

    >>> figure = jn.plots.learning_curves(jn.fit(jnp.square, 1.0, jn.sgd(0.25), epochs=3))
    """
    steps = None if run.is_by_epoch else run.history.step
    ax = _axes(ax, xlabel="epoch" if steps is None else "step", ylabel="loss")
    curves = {"training": run.history.train_loss, "validation": run.history.validation_loss}
    entries = [(_curve(ax, y, steps), name) for name, y in curves.items() if y is not None]
    _scale_losses(ax)
    if run.params_epoch != run.entries - 1:
        x, y = entries[-1][0].get_xydata()[run.params_epoch]
        entries.append((ax.scatter(x, y, c="black", zorder=3), f"best {ax.get_xlabel()}"))
    _legend(ax, entries)
    return ax.figure


def edge_of_stability(run: Run, *, ax: Axes | None = None) -> Any:
    """The sharpness over a run, beside the sharpness at which its rate becomes unstable.

    >>> run = jn.fit(jnp.cos, 1.0, jn.sgd(0.5), stability=True)
    >>> figure = jn.plots.edge_of_stability(run)
    """
    history, steps = run.history, None if run.is_by_epoch else run.history.step
    if history.sharpness is None:
        raise ValueError("the run has recorded no sharpness; call fit with stability=True")
    ax = _axes(ax, xlabel="epoch" if steps is None else "step", ylabel="sharpness")
    with np.errstate(all="ignore"):
        edge = history.sharpness * history.largest_rate / history.learning_rate
    lines = (
        _curve(ax, history.sharpness, steps),
        _curve(ax, np.where(edge > 0, edge, np.nan), steps),
    )
    lines[1].set(color="black", linestyle="dashed", marker="")
    _legend(ax, zip(lines, ("sharpness", "limit at this rate"), strict=True))
    return ax.figure


def compare(
    runs: Mapping[str, Run] | Sweep, *, validation: bool = False, ax: Axes | None = None
) -> Any:
    """The training or validation loss over time, for named runs or for each setting of a sweep.

    With several seeds, the line is their median and the band their range.

    >>> optimizers = {"SGD": jn.sgd(0.25), "Adam": jn.adam(0.25)}
    >>> runs = {name: jn.fit(jnp.square, 1.0, o, epochs=3) for name, o in optimizers.items()}
    >>> figure = jn.plots.compare(runs)
    """
    groups: list[tuple[str, Any]]
    if isinstance(runs, Sweep):
        groups = list(zip(runs.labels, runs.runs, strict=True))
    else:
        groups = [(str(name), [run]) for name, run in runs.items()]
    if not groups or not all(isinstance(group[0], Run) for _, group in groups):
        raise TypeError("compare needs results of fit, in a dict or from a sweep")
    by_epoch = all(run.is_by_epoch for _, group in groups for run in group)
    kind = "validation" if validation else "training"
    ax = _axes(ax, xlabel="epoch" if by_epoch else "step", ylabel=f"{kind} loss")
    entries = []
    for name, group in groups:
        curves = [x.history.validation_loss if validation else x.history.train_loss for x in group]
        if curves[0] is None:
            raise ValueError(f"the run '{name}' had no validation data")
        table = np.array([curve[: min(map(len, curves))] for curve in curves])
        line = _curve(ax, np.median(table, 0), None if by_epoch else group[0].history.step)
        if len(table) > 1:
            band = line.get_xdata(), table.min(0), table.max(0)
            ax.fill_between(*band, color=line.get_color(), alpha=0.2, linewidth=0)
        entries.append((line, name if all(x.success for x in group) else f"{name} (unfinished)"))
    _scale_losses(ax)
    _legend(ax, entries)
    return ax.figure


def loss_against_size(runs: Mapping[float, Any] | Sweep, *, ax: Axes | None = None) -> Any:
    """Training and validation loss against the size of the model, with the best size marked.

    ``runs`` is a sweep over one setting, or maps each size to a result of ``fit`` or of
    ``cross_validate``, or to a pair of losses.

    >>> figure = jn.plots.loss_against_size({1: (0.9, 1.0), 4: (0.3, 0.5), 16: (0.1, 0.8)})
    """
    name = "model size"
    if isinstance(runs, Sweep):
        if runs.validation_loss is None or len(runs.settings[0]) != 1:
            raise ValueError("the sweep must be over one setting, and have validation data")
        (name,) = runs.settings[0]
        means = zip(runs.train_loss.mean(1), runs.validation_loss.mean(1), strict=True)
        runs = dict(zip([each[name] for each in runs.settings], means, strict=True))

    def losses(x: Any) -> Any:
        if not hasattr(x, "train_loss"):
            return x
        return (x.train_loss, x.validation_loss) if x.success else (np.nan, np.nan)

    sizes = np.array(sorted(runs))
    table = np.array([losses(runs[size]) for size in sorted(runs)], float).reshape(len(sizes), 2)
    _finite("validation losses", table[np.isfinite(table[:, 1]), 1])
    wide = 0 < 20 * sizes[0] < sizes[-1]
    ax = _axes(ax, ylabel="loss", xscale="log" if wide else "linear")
    ax.set_xlabel(name, parse_math=False)
    lines, best = ax.plot(sizes, table, marker="."), np.nanargmin(table[:, 1])
    _scale_losses(ax)
    mark = ax.scatter(sizes[best], table[best, 1], c="black", zorder=3)
    _legend(ax, zip([*lines, mark], ["training", "validation", "best"], strict=True))
    return ax.figure
