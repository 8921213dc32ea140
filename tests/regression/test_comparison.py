"""`compare_regressions`: its scores and its stability selection."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import toeplitz
from sklearn.model_selection import PredefinedSplit, TimeSeriesSplit, cross_val_predict

import rankframe as rf
from rankframe.regression.folds import assign_folds, derive_fold_seed
from tests.regression.problems import (
    mask_at_random,
    simulate_clustered_noise,
    simulate_frames,
    simulate_rank_one_signal,
)


def test_score_matches_scikit_learn_cross_validation():
    x, y = simulate_frames()
    comparison = rf.compare_regressions(x, y, ["least-squares"])
    folds = assign_folds(np.arange(80), 5, derive_fold_seed(0))
    assert np.bincount(folds).tolist() == [16] * 5
    residuals = y - cross_val_predict(rf.LeastSquaresRegression(), x, y, cv=PredefinedSplit(folds))
    baseline_error = sum(
        ((y[folds == fold] - y[folds != fold].mean()) ** 2).sum(axis=None) for fold in range(5)
    )
    expected = (residuals**2).sum(axis=None) / baseline_error
    assert comparison.scores["error"].item() == pytest.approx(expected)


def test_incomplete_responses_on_different_scales_are_standardised():
    x, y = simulate_frames(200)
    scales = np.array([1e6, 1, 1e-3])
    y[:] = mask_at_random(y.to_numpy(), 0.2)
    comparison = rf.compare_regressions(x, y * scales, ["row-sparse"], cv=2)
    expected = rf.RowSparseRegression().fit(x, y)
    assert comparison.scaled
    np.testing.assert_allclose(comparison.coefficients()[1:] / scales, expected.coef_.T, atol=0.1)
    np.testing.assert_allclose(comparison.predict(x) / scales, expected.predict(x), atol=0.5)


def test_groups_and_time_series_splitter_prevent_leakage():
    x, y, groups = simulate_clustered_noise()
    assert rf.compare_regressions(x, y, "row-sparse").scores["error"].item() < 0.5
    for options in ({"groups": groups}, {"cv": TimeSeriesSplit(3)}):
        comparison = rf.compare_regressions(x, y, "row-sparse", **options)
        assert comparison.scores["error"].item() > 0.95
        assert comparison.shortlist.empty


def test_baseline_includes_confounders():
    x, y = simulate_rank_one_signal(np.random.default_rng(0), 200)
    comparison = rf.compare_regressions(x[:, :8], y, "row-sparse", unpenalized=[0, 1, 2])
    assert comparison.scores["error"].item() == pytest.approx(1, abs=0.02)
    assert "better than the confounders alone" in comparison.summary()


def test_shortlist_meets_error_bound_with_correlated_predictors():
    correlation_root = np.linalg.cholesky(toeplitz(0.8 ** np.arange(60)))
    true_positive_counts = []
    false_positive_counts = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(150, 60)) @ correlation_root.T
        y = x[:, ::10] @ rng.normal(0, 0.6, (6, 5)) + rng.normal(size=(150, 5))
        shortlist = rf.compare_regressions(x, y, "least-squares").shortlist.index.to_numpy()
        true_positive_counts.append(np.sum(shortlist % 10 == 0))
        false_positive_counts.append(np.sum(shortlist % 10 > 0))
    assert np.mean(true_positive_counts) > 5
    assert np.mean(false_positive_counts) <= 1


def test_binary_column_is_one_predictor_and_row_names_are_none():
    x, y = simulate_rank_one_signal(np.random.default_rng(0), 200)
    frame = pd.DataFrame(x[:, :6]).add_prefix("v").assign(v0=np.where(x[:, 0] > 0, "m", "f"))
    frame.insert(0, "rownames", frame.index + 1)
    comparison = rf.compare_regressions(frame, y, "sparse")
    assert set(comparison.shortlist.index) == {"v0=m", "v1", "v2"}
    assert "rownames" not in comparison.predictors.index
