"""The convex estimators, against CVXPY, scikit-learn and their optimality conditions."""

from unittest.mock import Mock

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, MultiTaskLasso

import rankframe as rf
from rankframe.regression.solvers import projected_newton, sample, working_set
from rankframe.regression.solvers.penalties import Regulariser
from tests.regression.problems import (
    CONVEX_ESTIMATORS,
    MISSING_Y_ESTIMATORS,
    center,
    mask_at_random,
    simulate_problem,
    solve_with_cvxpy,
)

CASES = {
    "l1": (rf.SparseRegression, {"l1": 12}),
    "group": (rf.RowSparseRegression, {"group": 25}),
    "nuclear": (rf.NuclearNormRegression, {"nuclear": 45}),
    "group and nuclear": (rf.ConvexSparseLowRankRegression, {"group": 15, "nuclear": 20}),
}


def build_model(case, **options):
    estimator_class, penalties = CASES[case]
    return estimator_class(*penalties.values(), **options)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "variant", ["tall", "wide", "missing", "wide missing", "weights", "no intercept", "collinear"]
)
def test_solution_matches_cvxpy(case, variant):
    _, penalties = CASES[case]
    shape = (14, 22) if "wide" in variant else (40, 10)
    x, y, _ = simulate_problem(*shape, 4, correlation=0.9995 if variant == "collinear" else 0.5)
    if "missing" in variant:
        y = mask_at_random(y)
    weights = np.linspace(0, 2, len(x)) if variant in ("weights", "missing") else None
    fit_intercept = variant != "no intercept"
    model = build_model(case, standardize=False, fit_intercept=fit_intercept).fit(x, y, weights)
    optimum, coef = solve_with_cvxpy(
        x, y, weights=weights, fit_intercept=fit_intercept, **penalties
    )

    assert model.coef_.any()
    assert (model.coef_ == 0).any() or model.rank_ < 4 or not fit_intercept
    assert model.objective_ == pytest.approx(optimum, rel=1e-6)
    np.testing.assert_allclose(model.coef_.T, coef, atol=2e-2 if variant == "collinear" else 2e-3)
    row_errors = np.nansum((y - model.predict(x)) ** 2, axis=1)
    loss = row_errors.sum() if weights is None else weights @ row_errors
    penalty_value = Regulariser(**penalties).compute_value(model.coef_.T)
    assert loss + penalty_value == pytest.approx(optimum, rel=1e-6)


@pytest.mark.parametrize(("case", "reference_class"), [("l1", Lasso), ("group", MultiTaskLasso)])
@pytest.mark.parametrize("shape", [(80, 30), (30, 90)])
def test_solution_matches_scikit_learn_on_standardised_predictors(case, reference_class, shape):
    x, y, _ = simulate_problem(*shape)
    x *= np.geomspace(1e-3, 1e3, shape[1])
    model = build_model(case).fit(x, y)
    reference = reference_class(model.penalty / (2 * len(x)), tol=1e-12, max_iter=100_000)
    reference.fit(x / x.std(axis=0), y)
    assert 0 < np.count_nonzero(reference.coef_) < reference.coef_.size
    np.testing.assert_allclose(model.coef_ * x.std(axis=0), reference.coef_, atol=1e-5)
    np.testing.assert_allclose(model.intercept_, reference.intercept_, atol=1e-4)


@pytest.mark.parametrize("max_newton_predictors", [4000, 100])
def test_support_larger_than_sample_meets_kkt_conditions(max_newton_predictors, monkeypatch):
    monkeypatch.setattr(working_set, "MAX_NEWTON_PREDICTORS", max_newton_predictors)
    x, y, _ = simulate_problem(80, 900, 60)
    model = rf.RowSparseRegression(25, standardize=False).fit(x, y)
    negative_gradient = 2 * center(x).T @ (y - model.predict(x))
    support_coef = model.coef_.T[model.support_]
    assert 400 < len(support_coef) < 900
    assert np.linalg.norm(negative_gradient, axis=1).max() <= 25 * (1 + 1e-6)
    directions = support_coef / np.linalg.norm(support_coef, axis=1, keepdims=True)
    np.testing.assert_allclose(negative_gradient[model.support_], 25 * directions, atol=2e-2)


def test_newton_method_converges_if_its_active_set_fallback_fails(monkeypatch):
    x, y, _ = simulate_problem(40, 10, 4, correlation=0.9995)
    expected = build_model("group").fit(x, y).objective_
    fallback = Mock(side_effect=RuntimeError("Maximum number of iterations reached."))
    monkeypatch.setattr(projected_newton, "solve_nonnegative_quadratic", fallback)
    assert build_model("group").fit(x, y).objective_ == pytest.approx(expected, rel=1e-6)
    fallback.assert_called()


@pytest.mark.parametrize("case", CASES)
def test_duality_gap_bounds_suboptimality_and_is_reported(case):
    x, y, _ = simulate_problem(30, 40, correlation=0.9)
    converged = build_model(case).fit(x, y)
    with pytest.warns(ConvergenceWarning, match="duality gap of"):
        unconverged = build_model(case, max_iter=2).fit(x, y)
    assert converged.converged_
    assert not unconverged.converged_
    suboptimality = unconverged.objective_ - converged.objective_
    assert 0 < suboptimality <= unconverged.gap_ * unconverged.objective_


@pytest.mark.parametrize("case", CASES)
def test_path_matches_cold_starts_for_unordered_penalties(case):
    x, y, _ = simulate_problem(30, 40)
    penalties = [20, 1e5, 5, 10, 80, 40]
    model = build_model(case, tol=1e-9)
    path = model.path(x, y, penalties)
    assert not hasattr(model, "n_features_in_")
    assert not path.coefs[1].any()
    for penalty, coef, intercept in zip(penalties, path.coefs, path.intercepts, strict=True):
        model.set_params(penalty=penalty).fit(x, y)
        np.testing.assert_allclose(coef, model.coef_, atol=1e-4)
        np.testing.assert_allclose(intercept, model.intercept_, atol=1e-3)


@pytest.mark.parametrize("scale", [1.0, 1e-40, 1e40])
def test_float32_warm_start_has_valid_float64_duality_gap(scale, monkeypatch):
    rng = np.random.default_rng(0)
    x = scale * rng.normal(size=(30, 400))
    y = scale * rng.normal(size=(30, 8))
    model = rf.RowSparseRegression(standardize=False)
    float32_path = model.path(x, y, 10)
    monkeypatch.setattr(working_set, "can_use_float32", lambda *_: False)
    float64_path = model.path(x, y, 10)
    exact_path = model.set_params(tol=1e-10).path(x, y, 10)
    assert not np.array_equal(float64_path.coefs, float32_path.coefs)
    suboptimality = 1 - exact_path.objectives / float32_path.objectives
    assert suboptimality.min() > -1e-10
    assert np.all(suboptimality <= float32_path.gaps + 1e-12)
    assert float32_path.gaps.max() <= 1e-4


def test_default_path_starts_where_first_predictor_enters():
    x, y, _ = simulate_problem()
    path = rf.RowSparseRegression().path(x, y)
    assert path.coefs.shape == (30, 6, 12)
    assert not path.coefs[0].any()
    assert rf.RowSparseRegression(0.999 * path.penalties[0]).fit(x, y).support_.sum() == 1


@pytest.mark.parametrize(
    "estimator_class", [rf.SparseRegression, rf.RowSparseRegression, rf.NuclearNormRegression]
)
@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_zero_penalty_gives_least_squares(estimator_class, missing_fraction):
    x, y, _ = simulate_problem()
    y = mask_at_random(y, missing_fraction)
    is_observed = ~np.isnan(y[:, 0])
    expected = np.linalg.lstsq(center(x[is_observed]), center(y[is_observed, 0]))[0]
    np.testing.assert_allclose(estimator_class(0).fit(x, y).coef_[0], expected, atol=1e-9)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("shape", "missing_fraction"), [((50, 80), 0), ((90, 20), 0), ((90, 20), 0.2)]
)
def test_sparse_predictors_give_dense_fit(case, shape, missing_fraction, monkeypatch):
    monkeypatch.setattr(sample, "MIN_SPARSE_SIZE", 0)
    x, y, _ = simulate_problem(*shape)
    x[np.abs(x) < 1] = 0
    x[:, -1] = 0
    x[:, -2] = 7
    y = mask_at_random(y, missing_fraction)
    weights = np.linspace(0.5, 2, len(x))
    sparse_x = sparse.csc_matrix(x)
    dense_model = build_model(case).fit(x, y, weights)
    sparse_model = build_model(case).fit(sparse_x, y, weights)
    assert dense_model.coef_.any()
    assert sparse_model.objective_ == pytest.approx(dense_model.objective_, rel=1e-6)
    np.testing.assert_allclose(sparse_model.predict(sparse_x), dense_model.predict(x), atol=2e-3)
    np.testing.assert_array_equal(sparse_x.toarray(), x)


@pytest.mark.parametrize(
    "estimator_class", [rf.SparseRegression, rf.RowSparseRegression, rf.SparseLowRankRegression]
)
def test_sparse_predictors_too_large_to_densify_are_fitted(estimator_class):
    relevant = sparse.random_array((60_000, 2), density=0.05, rng=1)
    irrelevant = sparse.random_array((60_000, 80_000), density=5e-5, rng=0, format="csc")
    x = sparse.hstack([relevant, irrelevant], format="csc")
    y = x[:, :2] @ np.full((2, 2), 9.0) + np.random.default_rng(0).standard_normal((60_000, 2))
    model = estimator_class("theory", noise_level=1, cv=2).fit(x, y)
    assert np.flatnonzero(model.support_).tolist() == [0, 1]


def test_theoretical_penalties_match_theorems():
    x, y, _ = simulate_problem(200, 12, 6)
    nuclear = rf.NuclearNormRegression("theory", noise_level=2, standardize=False).fit(x, y)
    x_norm = np.linalg.norm(center(x), 2)
    assert nuclear.penalty_ == pytest.approx(2 * 1.1 * x_norm * (6**0.5 + 12**0.5) * 2)
    group = rf.RowSparseRegression("theory", noise_level=2).fit(x, y)
    assert group.penalty_ == pytest.approx(3 * 2 * (6**0.5 + np.sqrt(2 * np.log(240))) * 200**0.5)


@pytest.mark.parametrize("estimator_class", CONVEX_ESTIMATORS)
@pytest.mark.parametrize(
    ("shape", "missing_fraction"), [((150, 20), 0), ((80, 120), 0), ((150, 20), 0.3)]
)
def test_theoretical_penalty_estimates_noise_level(estimator_class, shape, missing_fraction):
    x, y, _ = simulate_problem(*shape, n_responses=8, noise=0.5)
    model = estimator_class("theory").fit(x, mask_at_random(y, missing_fraction))
    assert model.noise_level_ == pytest.approx(0.5, rel=0.2)


def test_validation_error_matches_refits_on_folds():
    x, y, _ = simulate_problem()
    splits = [(np.arange(40), np.arange(40, 60)), (np.arange(20, 60), np.arange(20))]
    model = rf.RowSparseRegression(cv=splits).fit(x, y)
    chosen = model.validation_.query("chosen").iloc[0]
    fold_model = rf.RowSparseRegression(model.penalty_ * 40 / 60)
    squared_errors = [
        (y[test] - fold_model.fit(x[train], y[train]).predict(x[test])) ** 2
        for train, test in splits
    ]
    assert chosen["penalty"] == model.penalty_
    assert chosen["error"] == model.validation_["error"].min()
    assert chosen["error"] == pytest.approx(np.mean(squared_errors), rel=2e-3)


@pytest.mark.parametrize("estimator_class", MISSING_Y_ESTIMATORS)
def test_search_finds_predictors_that_help_only_jointly(estimator_class):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((400, 6))
    x[:, 1] = x[:, 0] + 0.02 * x[:, 1]
    y = np.outer(x[:, 0] - x[:, 1], [100, -100, 50]) + rng.standard_normal((400, 3))
    assert estimator_class().fit(x, y).score(x, y) > 0.6


def test_path_x_scale_is_not_residualised_on_confounders():
    x, y, _ = simulate_problem()
    path = rf.RowSparseRegression(unpenalized=[0]).path(x, y, 2)
    np.testing.assert_allclose(path.x_scale, x.std(axis=0))


def test_path_validates_and_applies_scale_responses_like_fit():
    x, y, _ = simulate_problem()
    with pytest.raises(rf.InputError, match="scale_responses must be"):
        rf.RowSparseRegression(scale_responses="yes").path(x, y)
    for scale_responses in ("auto", False, True, np.True_):
        model = build_model("group", scale_responses=scale_responses, tol=1e-9)
        path = model.path(x, y, [model.penalty])
        np.testing.assert_allclose(path.coefs[0], model.fit(x, y).coef_, atol=1e-6)


@pytest.mark.parametrize("method_name", ["fit", "path"])
def test_convergence_warning_points_at_caller(method_name):
    x, y, _ = simulate_problem(30, 40, correlation=0.9)
    model = build_model("nuclear", max_iter=1)
    with pytest.warns(ConvergenceWarning) as records:
        getattr(model, method_name)(x, y)
    assert [record.filename for record in records] == [__file__]
