"""Least squares and reduced-rank regression, against closed forms and scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, Ridge

import rankframe as rf
from tests.regression.problems import (
    center,
    compute_reduced_rank_loss,
    simulate_problem,
    solve_reduced_rank,
)

for_tall_and_wide = pytest.mark.parametrize("shape", [(60, 12), (15, 40)])


@for_tall_and_wide
def test_least_squares_has_minimum_norm(shape):
    x, y, _ = simulate_problem(*shape)
    x *= np.geomspace(0.01, 100, shape[1])
    x[:, -1] = 3 * x[:, 0]
    x[:, -2] = 5
    model = rf.LeastSquaresRegression().fit(x, y)
    assert model.x_rank_ == np.linalg.matrix_rank(center(x)) < shape[1]
    np.testing.assert_allclose(model.coef_.T, solve_reduced_rank(x, y, 6), atol=1e-7)


def test_weighted_least_squares_matches_scikit_learn():
    x, y, _ = simulate_problem(3000, 200)
    weights = np.random.default_rng(0).random(3000)
    model = rf.LeastSquaresRegression().fit(x, y, weights)
    expected = LinearRegression().fit(x, y, weights)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-10)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, atol=1e-10)


def test_least_squares_is_accurate_where_normal_equations_are_not():
    x = np.vander(np.linspace(1, 2, 50_000), 9, increasing=True)[:, 1:]
    assert np.linalg.cond(center(x) / x.std(axis=0)) > 1e8
    model = rf.LeastSquaresRegression().fit(x, x.sum(axis=1))
    np.testing.assert_allclose(model.coef_, 1, atol=1e-5)


@for_tall_and_wide
@pytest.mark.parametrize("rank", [0, 1, 3, 50])
def test_fixed_rank_matches_closed_form(shape, rank):
    x, y, _ = simulate_problem(*shape)
    model = rf.ReducedRankRegression(rank).fit(x, y)
    assert model.rank_ == min(rank, 6)
    np.testing.assert_allclose(model.coef_.T, solve_reduced_rank(x, y, rank), atol=1e-9)


def test_objective_matches_best_of_alternating_least_squares_restarts():
    x, y, _ = simulate_problem(rank=4)
    model = rf.ReducedRankRegression(2).fit(x, y)
    rng = np.random.default_rng(0)
    losses = []
    for _ in range(10):
        right = rng.standard_normal((2, 6))
        for _ in range(50):
            scores = center(x) @ np.linalg.lstsq(center(x), y @ np.linalg.pinv(right))[0]
            right = np.linalg.lstsq(scores, y)[0]
        losses.append(((center(y) - scores @ right) ** 2).sum())
    assert model.objective_ <= min(losses) * (1 + 1e-12)
    assert model.objective_ == pytest.approx(min(losses))


@for_tall_and_wide
def test_ridge_equals_reduced_rank_regression_on_augmented_data(shape):
    x, y, _ = simulate_problem(*shape)
    full_rank_model = rf.ReducedRankRegression(6, ridge=9, standardize=False).fit(x, y)
    np.testing.assert_allclose(full_rank_model.coef_, Ridge(9).fit(x, y).coef_, atol=1e-9)
    augmented_x = np.vstack([center(x) / x.std(axis=0), 3 * np.eye(shape[1])])
    augmented_y = np.vstack([center(y), np.zeros((shape[1], 6))])
    expected = rf.ReducedRankRegression(2, fit_intercept=False).fit(augmented_x, augmented_y).coef_
    model = rf.ReducedRankRegression(2, ridge=9).fit(x, y)
    np.testing.assert_allclose(model.coef_ * x.std(axis=0), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("n_rows", "n_predictors", "n_responses"),
    [(100, 25, 25), (30, 30, 30), (30, 90, 12), (22, 20, 8)],
)
@pytest.mark.parametrize("rank", [0, 5])
def test_default_recovers_rank_of_strong_signal_and_of_noise(
    n_rows, n_predictors, n_responses, rank
):
    rng = np.random.default_rng(1)
    selected_ranks = []
    for _ in range(60):
        x = rng.standard_normal((n_rows, n_predictors))
        left = 3 * rng.standard_normal((n_predictors, rank))
        true_coef = left @ rng.standard_normal((rank, n_responses))
        y = x @ true_coef + rng.standard_normal((n_rows, n_responses))
        selected_ranks.append(rf.ReducedRankRegression().fit(x, y).rank_)
    assert selected_ranks.count(rank) >= 57


def test_known_noise_level_gives_theoretical_threshold():
    x, y, _ = simulate_problem(rank=4)
    model = rf.ReducedRankRegression(noise_level=1.5, constant=2).fit(x, y)
    assert model.rank_penalty_ == pytest.approx(2 * (6**0.5 + 12**0.5) ** 2 * 1.5**2)
    criteria = [
        compute_reduced_rank_loss(x, y, rank) + model.rank_penalty_ * rank for rank in range(7)
    ]
    assert 0 < model.rank_ == np.argmin(criteria) < 4


@pytest.mark.parametrize("ridge", [0, "cv"])
def test_cross_validation_recovers_rank(ridge):
    x, y, _ = simulate_problem(200)
    model = rf.ReducedRankRegression("cv", ridge=ridge).fit(x, y)
    assert model.rank_ == 2 == model.validation_.query("chosen")["rank"].item()


@for_tall_and_wide
def test_noiseless_data_gives_exact_rank(shape):
    x, y, _ = simulate_problem(*shape, noise=0)
    assert rf.ReducedRankRegression().fit(x, y).rank_ == 2
