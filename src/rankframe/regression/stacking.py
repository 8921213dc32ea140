"""Stacked regression (Breiman, 1996) of hard thresholding, the group lasso and a ridge.

Real effects are often many and weak, and then need shrinkage. All three base learners are linear,
so their weighted mean is a linear model too.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rankframe._linalg.nonnegative import solve_nonnegative_quadratic
from rankframe.regression.hyperparameters import HYPERPARAMETERS
from rankframe.regression.reduced_rank import build_ridge_grid
from rankframe.regression.solvers.preparation import PreparedData
from rankframe.regression.solvers.problem import Estimate, LeastSquaresProblem, merge_indices
from rankframe.regression.solvers.projection import Projection
from rankframe.regression.tuning import Trial, Tuner, find_best_trial


class BaseLearner(NamedTuple):
    trial: Trial
    fit_full_data: Callable[[], Estimate]
    """Fits all rows at the setting of `trial`."""


def _fit_reduced_rank_ridge(problem: LeastSquaresProblem, ridge: float, rank: int) -> Estimate:
    estimate = problem.build_zero_estimate()
    n_iter = 1 if problem.missingness is None else HYPERPARAMETERS.ridge_imputation_iterations
    for _ in range(n_iter):
        factors = Projection(problem.impute_responses(estimate)).compute_factors(ridge)
        estimate = factors.truncate_to_rank(rank)
    return estimate


def _search_ridge_settings(tuner: Tuner, settings: Sequence[dict[str, Any]]) -> Trial:
    def solve_path(data: PreparedData) -> Iterator[Estimate]:
        return (_fit_reduced_rank_ridge(data.problem, **params) for params in settings)

    return tuner.search_path(settings, solve_path, HYPERPARAMETERS.stacked_ridge_stopping)


def tune_reduced_rank_ridge(tuner: Tuner) -> BaseLearner:
    """Cross-validate the ridge at full rank, and then the rank at a smaller ridge."""
    problem = tuner.full_data.problem
    max_rank = min(problem.n_responses, problem.n_predictors)
    settings = [{"ridge": ridge, "rank": max_rank} for ridge in build_ridge_grid(tuner.full_data)]
    best = _search_ridge_settings(tuner, settings)
    rank_grid = np.geomspace(1, max_rank, HYPERPARAMETERS.stacked_rank_count).round().astype(int)
    reduced_ranks = np.unique(rank_grid)[:-1].tolist()
    if reduced_ranks:
        ridge = HYPERPARAMETERS.reduced_rank_ridge_ratio * best.params["ridge"]
        settings = [{"ridge": ridge, "rank": rank} for rank in reduced_ranks]
        best = find_best_trial([best, _search_ridge_settings(tuner, settings)])
    return BaseLearner(best, partial(_fit_reduced_rank_ridge, problem, **best.params))


def average_estimates(estimates: Sequence[Estimate], weights: np.ndarray) -> Estimate:
    terms = [
        (weight, estimate) for weight, estimate in zip(weights, estimates, strict=True) if weight
    ]
    support = merge_indices(*(estimate.support for _, estimate in terms))
    coef = np.sum([weight * estimate.expand_coef(support) for weight, estimate in terms], axis=0)
    return Estimate(support, coef)


def _solve_ensemble_weights(residual_gram: np.ndarray, entry_count: float) -> np.ndarray:
    """Return the non-negative weights of sum 1 that minimise the test error plus a Gaussian prior.

    `residual_gram` holds the inner products of the base learners' test residuals, which have
    `entry_count` entries each.
    """
    learner_count = len(residual_gram)
    prior_mean = np.array(HYPERPARAMETERS.prior_ensemble_weights[:learner_count])
    prior_mean /= prior_mean.sum()
    # For weights w of sum 1, `prior_root @ w` is (w - prior_mean) / prior_std.
    prior_root = np.eye(learner_count) - prior_mean[:, None]
    prior_root /= HYPERPARAMETERS.prior_ensemble_weight_std
    min_error = max(residual_gram.diagonal().min(), 1e-300)
    gram = residual_gram / min_error + prior_root.T @ prior_root / entry_count
    # The minimiser of w' gram w + (sum(w) - 1)^2 is proportional to the constrained minimiser.
    weights = solve_nonnegative_quadratic(gram + 1, np.ones(learner_count))
    return weights / weights.sum()


def stack_trials(tuner: Tuner, trials: Sequence[Trial]) -> tuple[Trial, np.ndarray]:
    """Return the trial of the ensemble, and the ensemble weights from all folds.

    In that trial, each fold is scored with the weights that the other folds give.
    """
    estimates_by_fold = list(zip(*(trial.estimates for trial in trials), strict=True))
    fold_grams = []
    for fold_index, estimates in enumerate(estimates_by_fold):
        residuals = np.nan_to_num(
            [tuner.compute_residuals(fold_index, estimate).ravel() for estimate in estimates]
        )
        fold_grams.append(residuals @ residuals.T)
    total_gram = np.sum(fold_grams, axis=0)
    n_observations = sum(fold.test.size.n_observations for fold in tuner.folds)
    entry_count = n_observations * tuner.full_data.problem.n_responses
    ensemble_estimates = [
        average_estimates(estimates, _solve_ensemble_weights(total_gram - fold_gram, entry_count))
        for estimates, fold_gram in zip(estimates_by_fold, fold_grams, strict=True)
    ]
    ensemble_trial = tuner.score_estimates({}, ensemble_estimates)
    weights = _solve_ensemble_weights(total_gram, entry_count)
    ensemble_trial.optimism = sum(
        weight * trial.optimism for weight, trial in zip(weights, trials, strict=True)
    )
    return ensemble_trial, weights
