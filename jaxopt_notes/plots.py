"""Figures of results. Each function draws on ``ax``, or on a new figure, and returns the figure."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_notes import _data, _tree
from jaxopt_notes._compile import precise
from jaxopt_notes._objective import Loss
from jaxopt_notes._tree import Tree
from jaxopt_notes.curvature import Density, Eigenpairs, Kind, Point, classify
from jaxopt_notes.curvature.problem import Problem

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
except ModuleNotFoundError as error:
    error.add_note("jaxopt_notes.plots needs the 'plots' extra: pip install '.[plots]'")
    raise

__all__ = ["contour", "density", "loss_slice", "spectrum"]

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


@precise
def _values_along(problem: Problem, direction: Tree, steps: jax.Array) -> jax.Array:
    return jax.lax.map(lambda t: problem.value(problem.point + t * problem.flat(direction)), steps)


def loss_slice(
    loss: Loss,
    params: Tree,
    directions: Eigenpairs | Point | Tree,
    data: Tree = None,
    batch_size: int | None = None,
    *,
    radius: float = 1.0,
    ax: Axes | None = None,
) -> Any:
    """The loss along lines through ``params``: eigenvectors, a point's way down, or one tree.

    >>> f = lambda w: (1 - w[0] * w[1]) ** 2
    >>> figure = jn.plots.loss_slice(f, [0, 0], jn.hessian(f, [0, 0]).eigenpairs(), radius=2)
    """
    if isinstance(directions, Eigenpairs):
        lines = [(directions.vector(i), value) for i, value in enumerate(directions.values)]
    elif isinstance(directions, Point):
        lines = [(directions.direction, directions.smallest)]
    else:
        lines = [(_data.with_arrays(directions), None)]
    moving = jax.tree.map(lambda x: x is not None, lines[0][0], is_leaf=_tree.is_none)
    problem = Problem.of(loss, params, data, batch_size, only=moving)
    steps = jnp.linspace(-radius, radius, 101, dtype=problem.dtype)
    ax = _axes(ax, xlabel="distance along the direction", ylabel="loss")
    drawn = [
        (ax.plot(steps, _values_along(problem, line, steps))[0], value) for line, value in lines
    ]
    _legend(ax, [(curve, f"curvature {value:.3g}") for curve, value in drawn if value is not None])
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
