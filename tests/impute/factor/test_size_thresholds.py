"""Both sides of each size threshold of the factor model, on the same input."""

import numpy as np
import pytest

import rankframe as rf


@pytest.fixture(scope="module")
def complete():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(100, 2)) @ rng.normal(size=(2, 110))
    return signal + 0.5 * rng.normal(size=signal.shape)


@pytest.fixture(scope="module")
def table(complete):
    return np.where(np.random.default_rng(1).random(complete.shape) < 0.2, np.nan, complete)


def compute_rms_error(completed, complete, table):
    return np.sqrt(np.mean((completed - complete)[..., np.isnan(table)] ** 2))


def test_convex_model_imputes_beyond_max_covariance_entries(monkeypatch, complete, table):
    factor_model = rf.Loris().fit(table)
    monkeypatch.setattr("rankframe.impute.factor.training.MAX_COVARIANCE_ENTRIES", 0)
    convex_model = rf.Loris().fit(table)

    assert factor_model.imputation_model_ == "factor"
    assert convex_model.imputation_model_ == "convex"
    factor_error = compute_rms_error(factor_model.impute(), complete, table)
    convex_error = compute_rms_error(convex_model.impute(), complete, table)
    assert factor_error < convex_error < 1.15 * factor_error


def test_donor_subsample_preserves_variance_of_samples(monkeypatch, complete, table):
    expected = np.array(rf.Loris().fit(table).sample(3))
    monkeypatch.setattr("rankframe.impute.factor.sampling.MAX_DONOR_CELLS", 4000)
    draws = np.array(rf.Loris().fit(table).sample(3))

    assert not np.array_equal(draws, expected)
    expected_error = compute_rms_error(expected, complete, table)
    assert compute_rms_error(draws, complete, table) == pytest.approx(expected_error, rel=0.05)
