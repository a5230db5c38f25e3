import subprocess
import sys

import jax.numpy as jnp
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


def towards_eight(rate, seed=0, patience=None):
    return jn.fit(distance, 1.0 * seed, jn.sgd(rate), [8.0], 4, validation=[6.0], patience=patience)


def distance(x, batch):
    return ((x - batch) ** 2).mean()


def test_learning_curves_mark_the_best_epoch():
    (ax,) = jn.plots.learning_curves(towards_eight(0.25, patience=3)).axes
    assert [line.get_ydata().tolist() for line in ax.lines] == [[64, 16, 4, 1], [4, 0, 1, 2.25]]
    assert ax.collections[0].get_offsets().tolist() == [[2, 0]]


def test_comparisons_show_each_setting_with_its_name_as_text():
    runs = jn.sweep(towards_eight, rate={r"_$\oops$": 0.25, "still": 0.0}, seeds=3)
    (ax,) = jn.plots.compare(runs, validation=True).axes
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == runs.labels
    assert ax.lines[1].get_ydata().tolist() == [25] * 4


def test_loss_against_size_sorts_the_sizes_and_marks_the_best():
    (ax,) = jn.plots.loss_against_size(jn.sweep(towards_eight, rate=[0.5, 0.0, 0.25])).axes
    assert ax.lines[1].get_xydata().tolist() == [[0, 36], [0.25, 2.25], [0.5, 4]]
    assert ax.collections[0].get_offsets().tolist() == [[0.25, 2.25]]


def test_a_landscape_does_not_change_when_a_filter_is_rescaled():
    def heights(weights):
        def loss(w):
            return jnp.tanh(w / jnp.linalg.norm(w, axis=0)).sum()

        return jn.plots.landscape(loss, weights, resolution=5).axes[0].collections[0].get_array()

    weights = np.float32([[1, 2], [3, -1], [0.5, 1]])
    np.testing.assert_allclose(heights(weights * [100, 0.01]), heights(weights), atol=1e-5)
    assert heights(weights)[2, 2] == pytest.approx(
        np.tanh(weights / np.linalg.norm(weights, axis=0)).sum()
    )
    assert np.ptp(heights(weights)) > 0.1
