"""The regression plots show the numbers of the fitted models."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import rankframe as rf
from tests.regression.problems import simulate_frames


@pytest.fixture
def axes():
    return Figure().add_subplot()


def test_spectrum_separates_singular_values_at_threshold(axes):
    model = rf.ReducedRankRegression().fit(*simulate_frames())
    _, threshold, above, below = rf.plot.regression_spectrum(model, axes).lines
    assert below.get_ydata().max() < threshold.get_ydata()[0] < above.get_ydata().min()
    np.testing.assert_allclose(above.get_ydata(), model.singular_values_)


def test_heat_map_shows_largest_standardised_coefficients(axes):
    x, y = simulate_frames()
    model = rf.ReducedRankRegression().fit(x, y)
    image = rf.plot.regression_coefficients(model, axes, most=2).images[0].get_array()
    expected = (model.coef_ * x.std(ddof=0).to_numpy()).T[:2]
    np.testing.assert_allclose(np.sort(image, axis=0), np.sort(expected, axis=0))


def test_path_legend_names_strongest_predictors_and_escapes_mathtext(axes):
    path = rf.RowSparseRegression().path(*simulate_frames(), 8)
    legend = rf.plot.regression_path(path, axes).get_legend()
    assert {text.get_text() for text in legend.texts[:2]} == {r"<b>\$a\$", "=b"}
