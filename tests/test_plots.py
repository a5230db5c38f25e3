import subprocess
import sys

import numpy as np
import pytest
from matplotlib import pyplot

import jaxopt_notes as jn
from tests.curvature.test_classification import himmelblau, product


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_spectrum_shows_the_sorted_values():
    (ax,) = jn.plots.spectrum(jn.hessian(product, [0, 0]).eigenpairs(), [0.5]).axes
    np.testing.assert_allclose(
        ax.collections[-1].get_offsets(), [[1, -2], [2, 0.5], [3, 2]], rtol=1e-6
    )
    with pytest.raises(ValueError, match="NaN"):
        jn.plots.spectrum([1, np.nan])


def test_density_peaks_at_the_eigenvalues():
    (ax,) = jn.plots.density(jn.hessian(lambda x: x @ x, np.zeros(3)).density()).axes
    grid, heights = ax.lines[0].get_data()
    assert grid[heights.argmax()] == pytest.approx(2, abs=1e-2)


def test_a_slice_is_the_loss_along_the_direction():
    (ax,) = jn.plots.loss_slice(product, [0, 0], jn.classify(product, [0, 0]), radius=2).axes
    steps, values = map(np.asarray, ax.lines[0].get_data())
    np.testing.assert_allclose(values, (1 - steps**2 / 2) ** 2, atol=1e-5)


def test_contour_classifies_points_and_keeps_names_as_text():
    paths = {r"_cost $\oops$": [[0, 0], [3, 2]]}
    figure = jn.plots.contour(himmelblau, (-5, 5), (-5, 5), paths=paths, points=[(3, 2), (0, 0)])
    figure.canvas.draw()
    labels = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert labels == [*paths, "minimum", "not stationary"]


def test_without_matplotlib_only_plots_fail_and_name_the_extra():
    hide = "import sys; sys.modules['matplotlib'] = None"
    code = f"{hide}; import jaxopt_notes as jn; print('ok'); jn.plots"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "ok\n"
    assert "'plots' extra" in done.stderr
