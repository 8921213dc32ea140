"""One suite of properties for every built-in family."""

import numpy as np
import pytest

from rankframe.loris.objective import families

FAMILIES = [
    families.Gaussian(),
    families.Binomial(trials=4),
    families.Poisson(),
    families.NegativeBinomial(size=2.5),
    families.Gamma(),
    families.Tweedie(),
    families.Ordinal(thresholds=(-1.0, 0.3, 2.0)),
    families.Categorical(),
]
pytestmark = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)


def simulate_cells(family, sample_size):
    """Return y and x, shape `(3, sample_size)`. For a one-hot family, the rows are categories."""
    rng = np.random.default_rng(0)
    x = np.repeat([[-1.0], [0.2], [1.3]], sample_size, axis=1)
    dispersion = np.full(x.shape, 0.5)
    return family.draw(x, dispersion, rng), x


def test_derivatives_match_finite_differences(family):
    y, x = simulate_cells(family, 50)
    weight = 1.7
    weights = np.full(x.shape, weight)
    step_length = 1e-4
    step = np.array([[step_length], [0], [0]])
    below = family.terms(y, x - step, weights)
    above = family.terms(y, x + step, weights)
    terms = family.terms(y, x, weights)

    expected_gradient = (above.loss - below.loss).sum(axis=0) / (2 * step_length)
    expected_curvature = (above.gradient - below.gradient)[0] / (2 * step_length)
    np.testing.assert_allclose(terms.gradient[0], expected_gradient, atol=1e-6)
    if family.is_one_hot:
        assert np.all(terms.curvature[0] >= expected_curvature)
        assert np.all(terms.curvature[0] <= 2 * expected_curvature + 1e-6)
    else:
        np.testing.assert_allclose(terms.curvature[0], expected_curvature, atol=1e-6)
    assert np.all(expected_curvature <= weight * family.curvature_bound + 1e-6)


def test_minimum_half_deviance_of_each_cell_is_zero(family):
    y, _ = simulate_cells(family, 20)
    weights = np.ones(y.shape)
    half_deviances = []
    for link_value in np.r_[np.linspace(-5, 5, 501), -40, 40]:
        x = link_value * y if family.is_one_hot else np.full(y.shape, link_value)
        half_deviances.append(family.terms(y, x, weights).loss + family.constant(y))
    minima = np.min(half_deviances, axis=0)
    assert minima.min() > -1e-9
    assert minima.max() < 2e-3


def test_samples_have_expected_mean_and_zero_mean_gradient(family):
    y, x = simulate_cells(family, 40_000)
    np.testing.assert_allclose(y.mean(axis=1), family.mean(x)[:, 0], atol=0.05)
    gradient = family.terms(y, x, np.ones(x.shape)).gradient
    np.testing.assert_allclose(gradient.mean(axis=1), 0, atol=0.04)
