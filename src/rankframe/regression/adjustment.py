"""Transformations that precede any penalty: scaling the responses and removing confounders."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from rankframe._utils.memory import require_memory
from rankframe._utils.messages import format_labels
from rankframe.errors import InputError
from rankframe.loris.objective.design import as_dense
from rankframe.regression.hyperparameters import HYPERPARAMETERS
from rankframe.regression.inputs import FoldFactory, TrainingData
from rankframe.regression.solvers.design import compute_compact_svd
from rankframe.regression.solvers.preparation import prepare_data
from rankframe.regression.solvers.projection import Projection
from rankframe.regression.solvers.sample import Sample


def compute_response_scale(sample: Sample, scale_responses: bool | str) -> np.ndarray:
    """Return the divisor of each response: its standard deviation, or 1."""
    unit_scale = np.ones(sample.y.shape[1])
    if not scale_responses:
        return unit_scale
    observed_mask = ~np.isnan(sample.y)
    y = np.nan_to_num(sample.y)
    observed_weights = sample.sqrt_weights**2 @ observed_mask
    means = sample.sqrt_weights @ y / observed_weights
    deviations = (y - np.outer(sample.sqrt_weights, means)) * observed_mask
    stds = np.sqrt((deviations**2).sum(axis=0) / observed_weights)
    is_varying = stds > 1e-12 * np.abs(means)
    if scale_responses == "auto":
        if not is_varying.any():
            return unit_scale
        if stds.max() <= HYPERPARAMETERS.max_response_std_ratio * stds[is_varying].min():
            return unit_scale
        has_ample_rows = sample.size.n_rows > 2 * sample.x.shape[1]
        if has_ample_rows and observed_mask.all() and not sparse.issparse(sample.x):
            problem = prepare_data(sample, fit_intercept=True, standardize=True).problem
            explained = (Projection(problem).projected_y ** 2).sum(axis=0)
            rss = (stds**2 * observed_weights - explained)[is_varying]
            if 0 < rss.max() <= HYPERPARAMETERS.max_noise_std_ratio**2 * rss.min():
                return unit_scale
    return np.where(is_varying, stds, 1)


def compute_predictor_moments(sample: Sample, fit_intercept: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and standard deviations. Without an intercept, the means are taken as 0."""
    total_weight = sample.sqrt_weights @ sample.sqrt_weights
    means = np.zeros(sample.x.shape[1])
    if fit_intercept:
        means = sample.sqrt_weights @ sample.x / total_weight
    deviations = as_dense(sample.x) - np.outer(sample.sqrt_weights, means)
    return means, np.linalg.norm(deviations, axis=0) / np.sqrt(total_weight)


def find_confounder_indices(
    unpenalized: Any, predictor_names: np.ndarray | None, n_predictors: int
) -> np.ndarray:
    """Convert labels, indices or a boolean mask to sorted indices. Labels take precedence."""
    if unpenalized is None:
        return np.empty(0, dtype=int)
    keys: list[Any] = [unpenalized] if np.isscalar(unpenalized) else list(unpenalized)
    if len(keys) == n_predictors and np.asarray(keys).dtype == bool:
        return np.flatnonzero(keys)
    index_by_key: dict[Hashable, int] = {index: index for index in range(n_predictors)}
    if predictor_names is not None:
        index_by_key |= {name: index for index, name in enumerate(predictor_names)}
    unknown_keys = [key for key in keys if key not in index_by_key]
    if unknown_keys:
        raise InputError(
            f"unpenalized names {format_labels(unknown_keys)}, which is not a column of X."
        )
    return np.unique([index_by_key[key] for key in keys]).astype(int)


@dataclass(frozen=True)
class Adjustment:
    """Residualises X and the scaled Y on the controls: the intercept and the confounders.

    By the Frisch-Waugh-Lovell theorem, the residuals give the coefficients of the other predictors.
    """

    response_scale: np.ndarray
    confounder_indices: np.ndarray
    has_intercept: bool

    @property
    def has_confounders(self) -> bool:
        return len(self.confounder_indices) > 0

    def _build_controls(self, sample: Sample) -> np.ndarray:
        """Return the intercept column, which is zero without an intercept, and the confounders."""
        intercept_column = sample.sqrt_weights if self.has_intercept else np.zeros(len(sample.y))
        return np.c_[intercept_column, as_dense(sample.x[:, self.confounder_indices])]

    def _build_normalized_controls(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """Return the controls divided by their norms, and those norms."""
        controls = self._build_controls(sample)
        norms = np.maximum(np.linalg.norm(controls, axis=0), 1e-300)
        controls /= norms
        return controls, norms

    def _count_confounder_dof(self, sample: Sample) -> int:
        """Return the rank that the confounders add to the intercept."""
        controls, _ = self._build_normalized_controls(sample)
        return len(compute_compact_svd(controls).values) - self.has_intercept

    def fit_controls(self, sample: Sample, targets: np.ndarray) -> np.ndarray:
        """Regress each column of `targets` on the controls, over its observed rows.

        Returns one row of coefficients for the intercept, and one for each confounder.
        """
        controls, norms = self._build_normalized_controls(sample)
        observed_mask = ~np.isnan(targets)
        if observed_mask.all():
            return np.linalg.lstsq(controls, targets)[0] / norms[:, None]
        coefs = [
            np.linalg.lstsq(controls[is_observed], target[is_observed])[0] / norms
            for is_observed, target in zip(observed_mask.T, targets.T, strict=True)
        ]
        return np.array(coefs).T

    def adjust_samples(self, *samples: Sample) -> list[Sample]:
        """Fit the adjustment on the first sample, and apply it to all of them."""
        scaled_samples = list(samples)
        if (self.response_scale != 1).any():
            scaled_samples = [
                replace(sample, y=sample.y / self.response_scale) for sample in samples
            ]
        if not self.has_confounders:
            return scaled_samples
        train = scaled_samples[0]
        require_memory(
            24 * np.prod(train.x.shape, dtype=float),
            "Unpenalised columns",
            "They need X as a dense array: use fewer predictors.",
        )
        x_coef = self.fit_controls(train, as_dense(train.x))
        y_coef = self.fit_controls(train, train.y)

        def compute_residual_sample(sample: Sample) -> Sample:
            controls = self._build_controls(sample)
            x = as_dense(sample.x) - controls @ x_coef
            return replace(sample, x=x, y=sample.y - controls @ y_coef)

        adjusted = [compute_residual_sample(sample) for sample in scaled_samples]
        # The residuals of a confounder, or of a duplicate of one, are only rounding error.
        residual_squares = (adjusted[0].x ** 2).sum(axis=0)
        is_absorbed = residual_squares <= 1e-20 * (as_dense(train.x) ** 2).sum(axis=0)
        for sample in adjusted:
            sample.x[:, is_absorbed] = 0
        train_size = replace(train.size, absorbed_dof=self._count_confounder_dof(train))
        adjusted[0] = replace(adjusted[0], size=train_size)
        return adjusted

    def adjust_training_data(self, training: TrainingData) -> TrainingData:
        """Adjust the full sample, and each fold by the regressions on its training rows."""

        def build_adjusted_fold(build_fold: FoldFactory) -> tuple[Sample, Sample]:
            train, test = self.adjust_samples(*build_fold())
            return train, test

        def build_folds() -> list[FoldFactory]:
            return [partial(build_adjusted_fold, factory) for factory in training.build_folds()]

        (sample,) = self.adjust_samples(training.sample)
        return replace(training, sample=sample, build_folds=build_folds)

    def compute_baseline_errors(self, train: Sample, test: Sample) -> np.ndarray:
        """Return each response's sum of squared test errors, for the controls alone."""
        residuals = test.y - self._build_controls(test) @ self.fit_controls(train, train.y)
        return np.nansum(residuals**2, axis=0)

    def update_confounder_coef(self, sample: Sample, coef: np.ndarray) -> np.ndarray:
        """Write the confounders' coefficients into `coef`, shape (T, p). Returns the intercepts."""
        control_coef = self.fit_controls(sample, sample.y - sample.x @ coef.T)
        coef[:, self.confounder_indices] = control_coef[1:].T
        return control_coef[0]
