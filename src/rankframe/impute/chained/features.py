"""The predictors of one variable: the other columns, imputed as if it had not been observed."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default, invert_log_transform, log_transform
from rankframe._linalg.storage import DenseLayout
from rankframe.impute.chained.hyperparameters import HYPERPARAMETERS
from rankframe.impute.chained.leave_one_out import IncrementalPosterior
from rankframe.impute.chained.row_data import LOG_WEIGHT_COVARIATE, RowData
from rankframe.impute.chained.subject_effects import SOURCE_ROW, SubjectFeatures, SubjectMeans
from rankframe.impute.chained.target import Target


def detect_point_masses(values: Array) -> Array:
    """Return the mask of the values that many rows share, such as 0 or a top code."""
    _, value_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    min_count = max(
        HYPERPARAMETERS.min_point_mass_fraction * len(values), HYPERPARAMETERS.min_point_mass_count
    )
    return counts[value_indices] >= min_count


class ColumnFeatures(NamedTuple):
    """The inputs of one variable's model, for some rows."""

    predictors: Array
    """Rows x predictors."""
    n_indicators: int
    """The number of leading predictors that indicate whether another variable was observed."""
    factor_prediction: Array
    """Rows x outputs, on the scale of `transform`: the factor model's prediction or, for a variable
    that its subject predicts better, the subject's mean."""
    variance_predictor: Array
    """By row, a quantity that the residual variance grows with: the factor model's posterior
    variance, or that of `SubjectFeatures`."""
    link: Array
    """Rows x all columns: the factor model's leave-one-out X."""
    baseline: Array | None
    """If set, the variable is predicted as its difference from this, after `log_transform`."""
    log_origin: float
    """The origin of that transform. It is NaN if the variable is not on the log scale."""

    def transform(self, values: Array) -> Array:
        """Convert values to the scale on which the variable is predicted."""
        if self.baseline is None:
            return values
        return log_transform(values, self.log_origin) - self.baseline

    def inverse_transform(self, values: Array) -> Array:
        if self.baseline is None:
            return values
        return invert_log_transform(values + self.baseline, self.log_origin)


def _find_log_scale_columns(rows: RowData, targets: list[Target], minima: Array) -> frozenset[int]:
    positive_columns = [
        target.first_column
        for target in targets
        if target.family.is_nonnegative_continuous and minima[target.first_column] > 0
    ]
    return frozenset(
        column
        for column in positive_columns
        if not detect_point_masses(rows.values[rows.observed_mask[:, column], column]).any()
    )


@dataclass(frozen=True)
class FeatureBuilder:
    lower_bounds: Array
    """Each column's observed minimum. Initial imputations are clipped to the observed range."""
    upper_bounds: Array
    skewed_columns: Array
    """The columns that also enter as log(value - lower bound + shift)."""
    log_shifts: Array
    """One for each skewed column."""
    subject_means: SubjectMeans | None
    imputation_sources: Array | None
    """With subjects, the source of each column's initial imputations."""
    log_scale_columns: frozenset[int]
    """The columns that are predicted on the log scale: positive, continuous, with no point mass."""
    incomplete_columns: Array
    """The first column of each variable that has missing values."""
    mean_log_weight: float
    """The mean of the log weight covariate, which replaces it in rows that have no weight."""

    @classmethod
    def from_rows(
        cls,
        rows: RowData,
        targets: list[Target],
        subject_means: SubjectMeans | None,
        imputation_sources: Array | None,
    ) -> Self:
        values = rows.values
        observed_mask = rows.observed_mask
        counts = observed_mask.sum(axis=0)
        minima = np.where(counts, values.min(axis=0, where=observed_mask, initial=np.inf), 0)
        maxima = np.where(counts, values.max(axis=0, where=observed_mask, initial=-np.inf), 0)

        def average_observed(table: Array) -> Array:
            return divide_or_default((table * observed_mask).sum(axis=0), counts)

        means = average_observed(values)
        variances = average_observed((values - means) ** 2)
        third_moments = average_observed((values - means) ** 3)
        is_skewed = third_moments > HYPERPARAMETERS.skewness_threshold * variances**1.5
        is_numeric = np.repeat(
            [not target.family.has_categories for target in targets],
            [target.column_count for target in targets],
        )
        skewed_columns = np.flatnonzero(is_numeric & is_skewed & (maxima > minima))
        # With the minimum as its shift, a column that spans orders of magnitude has its plain log.
        shifts = (means - minima) / HYPERPARAMETERS.log_shift_divisor
        shifts = np.where(minima > 0, np.minimum(minima, shifts), shifts)

        log_weights = rows.covariates[:, LOG_WEIGHT_COVARIATE]
        mean_log_weight = divide_or_default(np.nansum(log_weights), np.isfinite(log_weights).sum())
        first_columns = np.array([target.first_column for target in targets])
        return cls(
            lower_bounds=minima,
            upper_bounds=maxima,
            skewed_columns=skewed_columns,
            log_shifts=shifts[skewed_columns],
            subject_means=subject_means,
            imputation_sources=imputation_sources,
            log_scale_columns=_find_log_scale_columns(rows, targets, minima),
            incomplete_columns=first_columns[counts[first_columns] < len(values)],
            mean_log_weight=float(mean_log_weight),
        )

    def build_features(
        self,
        posterior: IncrementalPosterior,
        target: Target,
        row_indices: Array,
        imputations: Array | None = None,
    ) -> ColumnFeatures:
        """Build the features of `target`. Among the predictors, its columns are 0.

        `imputations` is all rows x columns. Where it is not NaN, it replaces the initial
        imputations of the missing predictors.
        """
        columns = target.columns
        link, variance_predictor = posterior.predict_leave_one_out(target, row_indices)
        means = posterior.model.likelihood.mean(DenseLayout(*link.shape), link.T).T
        factor_prediction = target.compute_expectation(link[:, columns])
        baseline = None
        log_origin = np.nan
        subject_predictors = []
        if self.subject_means is not None and self.imputation_sources is not None:
            log_origins = self.subject_means.log_origins
            subject = SubjectFeatures.from_subject_means(
                self.subject_means, posterior, target, row_indices
            )
            means = subject.select_initial_imputations(means, self.imputation_sources, log_origins)
            subject_predictors = subject.predictors
            is_predicted_by_subject = self.imputation_sources[target.first_column] != SOURCE_ROW
            if is_predicted_by_subject and not target.family.has_categories:
                subject_predictors.append(factor_prediction)
                baseline = subject.neighbour_values[:, columns]
                log_origin = log_origins[target.first_column]
                variance_predictor = subject.variance_predictor
                factor_prediction = subject.subject_means[:, columns] - baseline
        if baseline is None and target.first_column in self.log_scale_columns:
            baseline = np.zeros_like(factor_prediction)
            log_origin = 0.0
            factor_prediction = link[:, columns]
        if imputations is not None:
            row_imputations = imputations[row_indices]
            means = np.where(np.isnan(row_imputations), means, row_imputations)
        row_predictors = self._build_row_predictors(posterior, target, row_indices, means)
        return ColumnFeatures(
            predictors=np.hstack([*row_predictors, *subject_predictors]),
            n_indicators=len(self.incomplete_columns),
            factor_prediction=factor_prediction,
            variance_predictor=variance_predictor,
            link=link,
            baseline=baseline,
            log_origin=log_origin,
        )

    def _build_row_predictors(
        self, posterior: IncrementalPosterior, target: Target, row_indices: Array, means: Array
    ) -> list[Array]:
        """Return the predictors from the row itself, with `means` in place of missing values."""
        rows = posterior.rows
        completed = np.where(
            posterior.observed_mask[row_indices],
            posterior.values[row_indices],
            np.clip(means, self.lower_bounds, self.upper_bounds),
        )
        completed[:, target.columns] = 0
        distances = completed[:, self.skewed_columns] - self.lower_bounds[self.skewed_columns]
        logs = np.log(np.maximum(distances, 0) + self.log_shifts)
        # A skipped question is informative of the answer that caused the skip.
        indicators = rows.observed_mask[row_indices][:, self.incomplete_columns]
        covariates = rows.covariates[row_indices]
        log_weights = covariates[:, LOG_WEIGHT_COVARIATE]
        log_weights[np.isnan(log_weights)] = self.mean_log_weight
        return [indicators, completed, logs, covariates, rows.offset[row_indices, target.columns]]
