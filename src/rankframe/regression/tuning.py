"""Cross-validation along regularisation paths. The folds advance together, to stop early."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rankframe._utils.memory import require_memory
from rankframe._utils.threads import create_progress_bar, map_in_threads
from rankframe.regression.hyperparameters import HYPERPARAMETERS, StoppingRule
from rankframe.regression.inputs import FoldFactory, TrainingData
from rankframe.regression.solvers.design import sum_products
from rankframe.regression.solvers.penalties import compute_smaller_gram
from rankframe.regression.solvers.preparation import PreparedData, prepare_data
from rankframe.regression.solvers.problem import Estimate
from rankframe.regression.solvers.sample import Sample

# With fewer multiplications in X A, threads mostly wait for the interpreter lock.
MIN_THREADED_MULTIPLICATIONS = 1e6


class Fold(NamedTuple):
    train: PreparedData
    test: Sample


@dataclass(eq=False)
class Trial:
    """The cross-validation result of one setting of the hyperparameters."""

    params: Mapping[str, Any]
    squared_errors: np.ndarray
    """The sums of squared test errors, shape (n_folds, T)."""
    estimates: Sequence[Estimate] = ()
    """One for each fold. On a path, only the first and the best trial keep them."""
    optimism: np.ndarray | float = 0.0
    """The increase of `squared_errors` if the other folds choose the setting for each fold."""

    @property
    def fold_errors(self) -> np.ndarray:
        return self.squared_errors.sum(axis=1)

    @property
    def total_error(self) -> float:
        return float(self.squared_errors.sum())


def find_best_trial(trials: Iterable[Trial]) -> Trial:
    """Return the first of the trials with the smallest error."""
    return min(trials, key=lambda trial: trial.total_error)


def _compute_optimism(trials: list[Trial], best: Trial) -> np.ndarray:
    if len(best.squared_errors) < 2:
        return np.zeros_like(best.squared_errors)
    fold_errors = np.array([trial.fold_errors for trial in trials])
    other_fold_errors = fold_errors.sum(axis=1, keepdims=True) - fold_errors
    nested_errors = [
        trials[trial_index].squared_errors[fold_index]
        for fold_index, trial_index in enumerate(other_fold_errors.argmin(axis=0))
    ]
    return np.array(nested_errors) - best.squared_errors


def _should_stop(rule: StoppingRule, stalled_count: int, error: float, best_error: float) -> bool:
    if error > (1 + rule.min_relative_increase) * best_error:
        return stalled_count >= rule.n_iter_no_change
    return stalled_count >= HYPERPARAMETERS.plateau_length_factor * rule.n_iter_no_change


def _sum_observed_weights(sample: Sample) -> float:
    return float((sample.sqrt_weights**2 @ ~np.isnan(sample.y)).sum())


class Tuner:
    """The prepared data and folds, and the record of all trials.

    Attributes:
        full_data: The data that the final model is fitted on.
        weight_fraction: The weight of `full_data` over that of all rows. It is below 1 after
            `restrict_to_fold`.
        trials: The trials so far, which become `validation_`.
        selected_trial: The trial of the final model, if cross-validation chose it.
    """

    def __init__(self, training: TrainingData, *, fit_intercept: bool, standardize: bool) -> None:
        self._training = training
        self._prepare = partial(prepare_data, fit_intercept=fit_intercept, standardize=standardize)
        self._folds: list[Fold] | None = None
        self.full_data = self._prepare(training.sample)
        self.weight_fraction = 1.0
        self.trials: list[Trial] = []
        self.selected_trial: Trial | None = None

    @property
    def folds(self) -> list[Fold]:
        if self._folds is None:
            factories = self._training.build_folds()
            problem = self.full_data.problem
            dense_column_count = problem.n_responses
            if not problem.design.is_sparse:
                dense_column_count += problem.n_predictors
            require_memory(
                16.0 * len(factories) * problem.design.n_rows * dense_column_count,
                f"Cross-validation in {len(factories):,} folds",
                "Use fewer folds: an integer cv also keeps the rows of a group together.",
            )
            self._folds = map_in_threads(self._prepare_fold, factories)
        return self._folds

    def _prepare_fold(self, build_fold: FoldFactory) -> Fold:
        train, test = build_fold()
        full_sample = self._training.sample
        train = train.with_weight_type_of(full_sample)
        test = test.with_weight_type_of(full_sample)
        return Fold(self._prepare(train), test)

    def restrict_to_fold(self, train: PreparedData) -> Tuner:
        """Return a tuner whose `full_data` is `train`, for settings that need no search."""
        restricted = copy.copy(self)
        restricted.full_data = train
        restricted.weight_fraction = train.total_weight / self.full_data.total_weight
        restricted.trials = []
        return restricted

    def compute_residuals(self, fold_index: int, estimate: Estimate) -> np.ndarray:
        """Return a fold's test residuals times the square roots of the weights, NaN if missing."""
        train, test = self.folds[fold_index]
        return test.compute_residuals(*train.unscale_estimate(estimate))

    def _compute_squared_errors(self, fold_index: int, estimate: Estimate) -> np.ndarray:
        return np.nansum(self.compute_residuals(fold_index, estimate) ** 2, axis=0)

    def _record_trial(
        self, params: Mapping[str, Any], errors: list[np.ndarray], estimates: Sequence[Estimate]
    ) -> Trial:
        # The shape is explicit because a single row gives no folds.
        squared_errors = np.reshape(errors, (-1, self.full_data.problem.n_responses))
        trial = Trial(params, squared_errors, estimates)
        self.trials.append(trial)
        return trial

    def score_estimates(self, params: Mapping[str, Any], estimates: Sequence[Estimate]) -> Trial:
        """Record a trial, from one estimate for each fold."""
        errors = [
            self._compute_squared_errors(fold_index, estimate)
            for fold_index, estimate in enumerate(estimates)
        ]
        return self._record_trial(params, errors, estimates)

    def score_null_model(self, **params: float) -> Trial:
        """Record the trial of A = 0, under `params` that give that solution."""
        zero_estimate = self.full_data.problem.build_zero_estimate()
        return self.score_estimates(params, [zero_estimate] * len(self.folds))

    def search_path(
        self,
        settings: Iterable[Mapping[str, Any]],
        solve_path: Callable[[PreparedData], Iterator[Estimate]],
        stopping: StoppingRule = HYPERPARAMETERS.default_stopping,
    ) -> Trial:
        """Try `settings` in order until `stopping` applies, and return the best trial.

        `solve_path` yields the estimate of one fold for each setting, and may end early.
        """
        paths = [solve_path(fold.train) for fold in self.folds]

        def advance_path(fold_index: int) -> tuple[Estimate, np.ndarray] | None:
            estimate = next(paths[fold_index], None)
            if estimate is None:
                return None
            return estimate, self._compute_squared_errors(fold_index, estimate)

        problem = self.full_data.problem
        multiplication_count = problem.design.n_rows * problem.n_predictors * problem.n_responses
        map_folds = map_in_threads if multiplication_count > MIN_THREADED_MULTIPLICATIONS else map
        first_trial_index = len(self.trials)
        best: Trial | None = None
        best_estimates: list[Estimate] = []
        stalled_count = 0
        with create_progress_bar("Cross-validating") as progress_bar:
            for params in settings:
                results = list(filter(None, map_folds(advance_path, range(len(paths)))))
                if len(results) < len(paths):
                    break
                estimates = [estimate for estimate, _ in results]
                errors = [fold_errors for _, fold_errors in results]
                trial = self._record_trial(params, errors, estimates if best is None else ())
                progress_bar.update(len(paths))
                best_error = np.inf if best is None else best.total_error
                if trial.total_error < best_error * (1 - HYPERPARAMETERS.min_relative_improvement):
                    stalled_count = 0
                else:
                    stalled_count += 1
                if best is None or trial.total_error < best_error * (1 - 1e-9):
                    best = trial
                    best_estimates = estimates
                if _should_stop(stopping, stalled_count, trial.total_error, best.total_error):
                    break
        assert best is not None
        best.estimates = best_estimates
        best.optimism = _compute_optimism(self.trials[first_trial_index:], best)
        return best

    @cached_property
    def _test_weights(self) -> np.ndarray:
        """The total weight of the observed test entries of each fold."""
        return np.array([_sum_observed_weights(fold.test) for fold in self.folds])

    @cached_property
    def _null_error(self) -> float:
        zero_estimate = self.full_data.problem.build_zero_estimate()
        fold_errors = (
            self._compute_squared_errors(fold_index, zero_estimate).sum()
            for fold_index in range(len(self.folds))
        )
        return float(sum(fold_errors))

    @cached_property
    def _dominant_variance(self) -> float:
        """tr(S^2) / tr(S) for the covariance S of the responses.

        It is the mean variance of their principal components, weighted by those variances.
        """
        sample = self._training.sample
        centred = np.nan_to_num(sample.y - np.outer(sample.sqrt_weights, self.full_data.y_mean))
        total_squares = max(sum_products(centred, centred), 1e-300)
        gram = compute_smaller_gram(centred) / total_squares
        return sum_products(gram, gram) * total_squares / sample.size.n_observations

    def choose_parsimonious_trial(
        self, simple: Trial, alternative: Trial, search_count: int = 1
    ) -> Trial:
        """Return `simple`, unless `alternative` has a significantly smaller error.

        The minimum of many noisy errors is biased downwards, so pure noise would otherwise get a
        model. The bias grows with `search_count`, the number of searches behind `alternative`.
        """
        unexplained_fraction = alternative.total_error / max(self._null_error, 1e-300)
        min_decrease = (
            HYPERPARAMETERS.min_error_decrease
            * np.sqrt(search_count)
            * self._dominant_variance
            * unexplained_fraction
        )
        is_significant = simple.total_error - alternative.total_error > min_decrease
        return alternative if is_significant else simple

    def estimate_noise_level(self, trial: Trial, training_loss: float) -> float:
        """Estimate sigma from the test error of `trial` and its `training_loss` on all rows.

        A fit that uses a fraction d of the degrees of freedom has a training error of
        sigma^2 (1 - d) and a test error near sigma^2 / (1 - d). Their geometric mean is free of d.
        """
        sample = self._training.sample
        mean_weight = self.full_data.total_weight / sample.size.n_observations
        training_error = training_loss / _sum_observed_weights(sample)
        error_product = training_error * trial.total_error / max(self._test_weights.sum(), 1e-300)
        return float(np.sqrt(mean_weight * np.sqrt(error_product)))

    def select_trial(self, selected: Trial) -> pd.DataFrame:
        """Set `selected_trial`. Returns each trial's setting, mean squared error and its se."""
        self.selected_trial = selected
        has_test_data = self._test_weights > 0
        fold_count = int(has_test_data.sum())
        errors = np.array([trial.fold_errors[has_test_data] for trial in self.trials])
        curve = pd.DataFrame([dict(trial.params) for trial in self.trials])
        curve["error"] = errors.sum(axis=1) / self._test_weights.sum() if fold_count else np.nan
        if fold_count > 1:
            mean_errors = errors / self._test_weights[has_test_data]
            curve["se"] = np.std(mean_errors, axis=1, ddof=1) / np.sqrt(fold_count)
        else:
            curve["se"] = np.nan
        curve["chosen"] = [trial is selected for trial in self.trials]
        return curve
