"""The non-convex estimators, against enumeration and oracle fits."""

from itertools import combinations
from math import comb

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import rankframe as rf
from rankframe.regression.solvers.hard_thresholding import run_gradient_descent
from rankframe.regression.solvers.preparation import prepare_data
from rankframe.regression.solvers.problem import Estimate
from rankframe.regression.solvers.sample import Sample
from tests.regression.problems import (
    center,
    compute_reduced_rank_loss,
    mask_at_random,
    simulate_problem,
    solve_reduced_rank,
    solve_with_cvxpy,
)


def list_supports(n_predictors):
    sizes = range(1, n_predictors + 1)
    return [list(support) for size in sizes for support in combinations(range(n_predictors), size)]


@pytest.mark.parametrize("options", [{}, {"penalty": "theory"}, {"rank": "cv"}, {"rank": 8}])
def test_fit_matches_oracle_with_true_support_and_rank(options):
    x, y, true_coef = simulate_problem(50, 100, 50, n_active=10, rank=8, correlation=0, noise=0.3)
    model = rf.SparseLowRankRegression(**options).fit(x, y)
    np.testing.assert_array_equal(model.support_, true_coef.any(axis=1))
    assert model.rank_ == 8
    assert model.noise_level_ == pytest.approx(0.3, rel=0.05)
    np.testing.assert_allclose(model.coef_.T[:10], solve_reduced_rank(x[:, :10], y, 8), atol=1e-8)


def test_gradient_descent_removes_false_positives_and_bias_of_group_lasso():
    x, y, _ = simulate_problem(80, 40, 6, n_active=5, rank=2, correlation=0, noise=0.5)
    lasso = rf.RowSparseRegression(15, standardize=False).fit(x, y)
    start = Estimate(np.flatnonzero(lasso.support_), lasso.coef_.T[lasso.support_])
    data = prepare_data(Sample.from_arrays(x, y), fit_intercept=True, standardize=False)
    estimate, _ = run_gradient_descent(data.problem, start, rank=2, row_penalty=30.0)
    assert len(start.support) > 15
    assert estimate.support.tolist() == [0, 1, 2, 3, 4]
    oracle_coef = solve_reduced_rank(x[:, :5], y, 2)
    start_error = np.linalg.norm(start.coef[:5] - oracle_coef)
    assert np.linalg.norm(estimate.coef - oracle_coef) < 0.2 * start_error


@pytest.mark.parametrize("seed", range(3))
def test_objective_is_near_global_optimum_with_correlated_predictors(seed):
    x, y, _ = simulate_problem(40, 8, seed=seed, correlation=0.95)
    model = rf.SparseLowRankRegression(12, 2).fit(x, y)
    assert 0 < model.support_.sum() < 8
    optimum = min(
        compute_reduced_rank_loss(x[:, support], y, 2) + 12 * len(support)
        for support in list_supports(8)
    )
    assert optimum - 1e-9 <= model.objective_ <= 1.005 * optimum


def test_predictors_with_separate_components_are_recovered():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((100, 300))
    y = x[:, :6] * np.geomspace(2, 200, 6) + rng.standard_normal((100, 6))
    model = rf.SparseLowRankRegression().fit(x, y)
    assert np.flatnonzero(model.support_).tolist() == list(range(6))
    assert model.rank_ == 6


def test_noiseless_coefficients_are_recovered():
    x, y, true_coef = simulate_problem(40, 90, noise=0)
    model = rf.SparseLowRankRegression().fit(x, y)
    assert model.rank_ == 2
    assert model.support_.sum() == 4
    np.testing.assert_allclose(model.coef_.T, true_coef, atol=1e-8)


def test_fit_with_missing_responses_is_stationary_on_observed_entries():
    x, y, true_coef = simulate_problem(100, 30, 8)
    y = mask_at_random(y, 0.4)
    model = rf.SparseLowRankRegression(tol=1e-12).fit(x, y)
    np.testing.assert_array_equal(model.support_, true_coef.any(axis=1))
    assert model.rank_ == 2
    residuals = np.nan_to_num(y - model.predict(x))
    np.testing.assert_allclose(residuals.sum(axis=0), 0, atol=1e-8)
    np.testing.assert_allclose(model.transform(x).T @ residuals, 0, atol=1e-2)
    np.testing.assert_allclose(x[:, :4].T @ residuals @ model.right_factor_.T, 0, atol=1e-2)
    with pytest.warns(ConvergenceWarning):
        assert not rf.SparseLowRankRegression(tol=1e-12, max_iter=1).fit(x, y).converged_


def test_soft_thresholding_is_group_lasso_on_its_components():
    x, y, _ = simulate_problem(40, 10, 4)
    options = {"thresholding": "soft", "standardize": False, "tol": 1e-10}
    full_rank_model = rf.SparseLowRankRegression(25, 4, **options).fit(x, y)
    optimum, _ = solve_with_cvxpy(x, y, group=25)
    assert full_rank_model.objective_ == pytest.approx(optimum, rel=1e-6)

    model = rf.SparseLowRankRegression(25, 1, **options).fit(x, y)
    assert model.rank_ == 1
    assert model.objective_ > full_rank_model.objective_
    _, expected_left = solve_with_cvxpy(x, y @ model.right_factor_.T, group=25)
    np.testing.assert_allclose(model.left_factor_, expected_left, atol=1e-3)
    cross_product = center(y).T @ model.transform(x)
    expected_right = cross_product / np.linalg.norm(cross_product)
    np.testing.assert_allclose(model.right_factor_.T, expected_right, atol=1e-4)


def test_tuned_soft_thresholding_recovers_rank_and_support():
    x, y, _ = simulate_problem(100, 30)
    model = rf.SparseLowRankRegression(thresholding="soft").fit(x, y)
    assert model.rank_ == 2
    assert model.support_[:4].all()


@pytest.mark.parametrize("penalty", [0.1, 1.0, 4.0])
def test_exhaustive_search_matches_plain_enumeration(penalty):
    x, y, _ = simulate_problem(40, 6, 3, n_active=3)
    x[:, 5] = x[:, 4]
    normaliser = np.exp(-np.arange(7)).sum()

    def compute_penalty(rank, size):
        prior = np.exp(-size) / comb(6, size) / normaliser
        return penalty * (rank**0.5 * (3**0.5 + size**0.5) + np.sqrt(-2 * np.log(prior))) ** 2

    criteria = [
        compute_reduced_rank_loss(x[:, support], y, rank) + compute_penalty(rank, len(support))
        for support in list_supports(6)
        for rank in range(1, min(len(support), 3) + 1)
    ]
    model = rf.ExhaustiveSparseLowRankRegression(penalty).fit(x, y)
    assert model.rank_ > 0
    assert model.objective_ == pytest.approx(min(criteria))


@pytest.mark.parametrize("penalty", ["theory", "cv"])
def test_exhaustive_search_recovers_support_and_rank(penalty):
    x, y, true_coef = simulate_problem(200, 9)
    model = rf.ExhaustiveSparseLowRankRegression(penalty).fit(x, y)
    np.testing.assert_array_equal(model.support_, true_coef.any(axis=1))
    assert model.rank_ == 2


def test_exhaustive_search_rejects_many_predictors_before_enumerating():
    too_large_to_copy = np.broadcast_to(0.0, (10**9, 31))
    large_support_x, large_support_y, _ = simulate_problem(200, 28, n_active=14)
    for x, y in [(too_large_to_copy, too_large_to_copy), (large_support_x, large_support_y)]:
        with pytest.raises(rf.InputError, match=r"at most 20.* use SparseLowRankRegression"):
            rf.ExhaustiveSparseLowRankRegression().fit(x, y)
