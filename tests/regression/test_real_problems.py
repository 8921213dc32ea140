"""Features of real data: weak effects, unequal scales, correlated noise, groups and confounders."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut

import rankframe as rf
from tests.regression.problems import (
    ALL_ESTIMATORS,
    TUNED_ESTIMATORS,
    mask_at_random,
    simulate_clustered_noise,
    simulate_rank_one_signal,
    simulate_strong_signal,
)


def compute_relative_test_error(model, x, y, train_count):
    """Fit the first rows, and return the error on the others relative to that of the means."""
    model.fit(x[:train_count], y[:train_count])
    residuals = y[train_count:] - model.predict(x[train_count:])
    baseline_residuals = y[train_count:] - y[:train_count].mean(axis=0)
    return (residuals**2).sum() / (baseline_residuals**2).sum()


def test_default_shrinks_weak_effects():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2100, 40))
    y = x @ rng.normal(0, 0.12, (40, 8)) + rng.normal(size=(2100, 8))
    ridge_error = compute_relative_test_error(RidgeCV(np.geomspace(1, 1e4, 30)), x, y, 100)
    model = rf.SparseLowRankRegression()
    hard_model = rf.SparseLowRankRegression(thresholding="hard")
    assert compute_relative_test_error(model, x, y, 100) < 1.02 * ridge_error
    assert compute_relative_test_error(hard_model, x, y, 100) > 1.1 * ridge_error
    assert model.shares_["hard thresholding"] < 0.3


def test_default_does_not_shrink_strong_effects():
    model = rf.SparseLowRankRegression().fit(*simulate_strong_signal(seed=1))
    assert model.shares_ == {"hard thresholding": 1}
    assert model.rank_ == 2
    assert np.flatnonzero(model.support_).tolist() == [0, 1, 2]


@pytest.mark.parametrize("estimator_class", TUNED_ESTIMATORS)
def test_large_noise_response_does_not_empty_model(estimator_class):
    x, y = simulate_strong_signal(1100)
    y[:, 0] = 1000 * np.random.default_rng(1).normal(size=1100)
    model = estimator_class().fit(x[:100], y[:100])
    assert ((y - model.predict(x))[100:, 1:] ** 2).mean() < 1.25
    np.testing.assert_allclose(model.response_scale_, y[:100].std(axis=0))


def test_numeric_penalty_disables_automatic_response_scaling():
    x, y = simulate_strong_signal()
    model = rf.RowSparseRegression(50).fit(x, y * np.geomspace(1, 1e4, 6))
    np.testing.assert_array_equal(model.response_scale_, 1)


def test_correlated_noise_does_not_inflate_automatic_rank():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(560, 145))
    y = rng.normal(size=(560, 15)) @ rng.normal(size=(15, 83)) + rng.normal(size=(560, 83))
    assert compute_relative_test_error(rf.ReducedRankRegression("theory"), x, y, 60) > 1.3
    assert compute_relative_test_error(rf.ReducedRankRegression(), x, y, 60) < 1.02


def test_score_ignores_missing_responses():
    x, y = simulate_strong_signal()
    incomplete_y = mask_at_random(y, 0.2)
    search = GridSearchCV(rf.RowSparseRegression(), {"penalty": [1e5, 20]}).fit(x, incomplete_y)
    assert search.best_params_ == {"penalty": 20}
    assert search.score(x, incomplete_y) == pytest.approx(search.score(x, y), abs=0.03)


def test_integer_column_labels_are_matched_in_predict():
    x, y = simulate_strong_signal()
    x = pd.DataFrame(x, columns=range(2000, 2012))
    model = rf.RowSparseRegression().fit(x, y)
    np.testing.assert_allclose(model.predict(x.iloc[:, ::-1]), model.predict(x))


@pytest.mark.parametrize("estimator_class", ALL_ESTIMATORS)
@pytest.mark.parametrize("cv", [5, LeaveOneGroupOut()])
def test_groups_prevent_leakage_between_folds(estimator_class, cv):
    x, y, groups = simulate_clustered_noise()
    ungrouped = estimator_class(validate=True).fit(x, y)
    grouped = estimator_class(validate=True, cv=cv).fit(x, y, groups=groups)
    assert (
        ungrouped.held_out_errors_.sum() < 0.7 * y.var() * y.size < grouped.held_out_errors_.sum()
    )


def test_integer_survey_weights_are_not_frequencies():
    rng = np.random.default_rng(0)
    x, y = simulate_rank_one_signal(rng)
    model = rf.SparseLowRankRegression().fit(x, y, rng.integers(50, 150, len(x)))
    assert np.flatnonzero(model.selected_).tolist() == [0, 1, 2]
    assert model.rank_ == 1


@pytest.mark.parametrize("estimator_class", ALL_ESTIMATORS)
def test_confounder_is_not_shrunk_and_does_not_bias_other_coefficients(estimator_class):
    rng = np.random.default_rng(0)
    age = rng.normal(50, 10, 200)
    genes = rng.normal(size=(200, 6)) + age[:, None] / 10
    x = pd.DataFrame(genes).add_prefix("gene").assign(age=age)
    y = np.outer(age, [0.1, -0.2, 0.3]) + genes[:, :1] + rng.normal(size=(200, 3))
    model = estimator_class(unpenalized=["age"]).fit(x, y)
    residuals = y - model.predict(x)
    np.testing.assert_allclose(np.c_[np.ones(200), age].T @ residuals, 0, atol=1e-7)
    np.testing.assert_allclose(model.coef_[:, 0], 1, atol=0.25)
    np.testing.assert_allclose(model.coef_[:, 1:6], 0, atol=0.25)


def test_unpenalised_columns_match_cvxpy():
    import cvxpy as cp

    x, y = simulate_strong_signal()
    model = rf.RowSparseRegression(60, standardize=False, unpenalized=[0, 5]).fit(x, y)
    coef = cp.Variable((12, 6))
    intercept = cp.Variable((1, 6))
    penalised = [predictor for predictor in range(12) if predictor not in (0, 5)]
    loss = cp.sum_squares(y - x @ coef - np.ones((100, 1)) @ intercept)
    cp.Problem(cp.Minimize(loss + 60 * cp.sum(cp.norm(coef[penalised], axis=1)))).solve()
    assert 2 < model.support_.sum() < 12
    np.testing.assert_allclose(model.coef_.T, coef.value, atol=1e-4)


def test_scores_are_uncorrelated_with_confounder_and_each_other():
    rng = np.random.default_rng(0)
    x, y = simulate_rank_one_signal(rng, 300)
    x[:, 1:] += x[:, :1]
    y += x[:, 3:5] @ rng.normal(size=(2, 6))
    scores = rf.ReducedRankRegression(2, unpenalized=[0]).fit(x, y).transform(x)
    np.testing.assert_allclose(np.corrcoef(np.c_[scores, x[:, 0]].T), np.eye(3), atol=1e-8)


@pytest.mark.parametrize(
    "estimator_class",
    [rf.SparseLowRankRegression, rf.RowSparseRegression, rf.LeastSquaresRegression],
)
def test_prediction_intervals_have_equal_tails_under_skewed_noise(estimator_class):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3300, 8))
    y = (x[:, :2] @ np.ones((2, 6)) + rng.exponential(size=(3300, 6))) * np.geomspace(1, 1e3, 6)
    model = estimator_class(validate=True).fit(x[:300], y[:300])
    lower, upper = model.predict_interval(x[300:], 0.9)
    assert np.mean(y[300:] < lower) == pytest.approx(0.05, abs=0.025)
    assert np.mean(y[300:] > upper) == pytest.approx(0.05, abs=0.025)


def test_prediction_intervals_extrapolate_beyond_few_residuals():
    x, y = simulate_rank_one_signal(np.random.default_rng(0), 20_030)
    model = rf.LeastSquaresRegression(validate=True).fit(x[:30, :3], y[:30])
    lower, upper = model.predict_interval(x[30:, :3], 0.999)
    assert ((lower < y[30:]) & (y[30:] < upper)).mean() > 0.997


def test_prediction_intervals_without_cross_validation_ask_for_validate():
    x, y = simulate_strong_signal()
    with pytest.raises(rf.InputError, match="validate=True"):
        rf.RowSparseRegression(10).fit(x, y).predict_interval(x)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_collinear_confounders_cost_their_rank_in_degrees_of_freedom(fit_intercept):
    x, y = simulate_strong_signal(40)
    indicators = np.tile(np.eye(4), (10, 1))
    x = np.c_[indicators, 3 * indicators[:, 0], x]
    model = rf.ReducedRankRegression(2, unpenalized=range(5), fit_intercept=fit_intercept).fit(x, y)
    # The indicators span the intercept, so both models have 4 + 12 free columns.
    rss = ((y - x @ np.linalg.lstsq(x, y)[0]) ** 2).sum()
    assert model.noise_level_ == pytest.approx(np.sqrt(rss / ((40 - 16) * 6)))


def test_weight_type_is_same_in_every_fold():
    x, y = simulate_strong_signal(30)
    rows = np.arange(30)
    # The only weight of 1 is absent from one of the two training sets.
    frequencies = np.where(rows == 0, 1, 4)

    def compute_held_out_errors(rows, weights):
        even = np.flatnonzero(rows % 2 == 0)
        odd = np.flatnonzero(rows % 2 == 1)
        model = rf.RowSparseRegression("theory", validate=True, cv=[(even, odd), (odd, even)])
        return model.fit(x[rows, :6], y[rows], weights).held_out_errors_

    expected = compute_held_out_errors(np.repeat(rows, frequencies), None)
    np.testing.assert_allclose(compute_held_out_errors(rows, frequencies), expected, rtol=1e-4)
