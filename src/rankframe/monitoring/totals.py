"""The yearly totals of one set of sites, with their intervals, indices and slopes."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammaincinv

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.monitoring.detections import DetectionSummary
from rankframe.monitoring.hyperparameters import HYPERPARAMETERS
from rankframe.monitoring.log_series import (
    LogSeries,
    compute_log_covariance,
    compute_standard_errors,
)
from rankframe.monitoring.slopes import Slope
from rankframe.monitoring.smooth import compute_smoothed_index

INTERVAL_PROBABILITIES = np.array([[0.025], [0.975]])
# The shape used for a variance of 0.
MAX_GAMMA_SHAPE = 1e20


class ImputationMoments(NamedTuple):
    """The error of the totals relative to a complete census. Vectors have shape `(n_years,)`."""

    missing_totals: Array
    """The expected sums of the missing counts, even if the species is too scarce to impute them."""
    covariance: Array
    residual_variance: Array
    """The part of the covariance's diagonal that is observation noise of the missing counts."""
    poisson_variance: Array
    """The variances of the totals if all counts were Poisson."""
    unit_weight: Array
    """The increase of the weighted total per additional individual on a missed visit."""

    @property
    def process_covariance(self) -> Array:
        """The covariance without observation noise, for one set of sites."""
        return self.covariance - np.diag(self.residual_variance)


class TotalMoments(NamedTuple):
    observed: Array
    """The sums of the observed counts."""
    totals: Array
    """The sums of the observed and imputed counts, or NaN where the model cannot impute."""
    sampling_covariance: Array
    """The covariance of the totals around their expected values."""
    imputation: ImputationMoments | None
    """None for TRIM."""


class TrendEstimate(NamedTuple):
    slope: Slope
    is_trend_year: Array
    """The years of the regression, which all have a detection. All false for an unknown slope."""


class _IndexMoments(NamedTuple):
    """The ratios of the totals to the base total, with errors by the delta method."""

    values: Array
    standard_errors: Array
    base_relative_error: float
    base_correlations: Array
    """Each total's correlation with the base total."""


def _compute_gamma_limits(means: Array, standard_errors: Array) -> Array:
    """Return the 95% limits of gamma distributions with these moments, shape `(2, n_years)`."""
    shapes = divide_or_default(means**2, standard_errors**2, np.inf)
    shapes = np.clip(shapes, HYPERPARAMETERS.min_gamma_shape, MAX_GAMMA_SHAPE)
    return gammaincinv(shapes, INTERVAL_PROBABILITIES) * means / shapes


def build_year_table(years: Array, **columns: Array) -> pd.DataFrame:
    return pd.DataFrame(
        np.transpose(list(columns.values())), pd.Index(years, name="year"), list(columns)
    )


@dataclass(frozen=True)
class YearlyTotals:
    """Builds the tables of `Trends`. `base_weights` has one entry per year, and sums to 1."""

    moments: TotalMoments
    detections: DetectionSummary

    @property
    def _reported_covariance(self) -> Array:
        """The imputation covariance, or for TRIM the sampling covariance."""
        if self.moments.imputation is None:
            return self.moments.sampling_covariance
        return self.moments.imputation.covariance

    @property
    def _has_total(self) -> Array:
        return np.isfinite(self.moments.totals)

    def _compute_total_errors(self, covariance: Array) -> Array:
        return np.where(self._has_total, compute_standard_errors(covariance), np.nan)

    @cached_property
    def _limits(self) -> Array:
        """The lower and upper limits of the totals, shape `(2, n_years)`.

        For TRIM, the whole total is gamma distributed. Otherwise the missing part is, and its
        limits are rounded outwards to whole individuals.
        """
        observed, totals, _, imputation = self.moments
        standard_errors = self._compute_total_errors(self._reported_covariance)
        if imputation is None:
            return _compute_gamma_limits(totals, standard_errors)
        missing_limits = _compute_gamma_limits(imputation.missing_totals, standard_errors)
        unit_weight = imputation.unit_weight
        lower_counts, upper_counts = np.floor(divide_or_default(missing_limits, unit_weight))
        lower = np.minimum(observed + unit_weight * lower_counts, totals)
        upper = observed + unit_weight * (upper_counts + 1)
        return np.array([lower, upper])

    def build_totals_table(self) -> pd.DataFrame:
        observed = self.moments.observed
        totals = self.moments.totals
        lower, upper = self._limits
        imputed_fractions = np.clip(divide_or_default(totals - observed, totals), 0, 1)
        return build_year_table(
            self.detections.years,
            observed=observed,
            total=totals,
            se=self._compute_total_errors(self._reported_covariance),
            lower=lower,
            upper=upper,
            imputed_share=np.where(self._has_total, imputed_fractions, np.nan),
        )

    def _compute_index_moments(self, base_weights: Array, covariance: Array) -> _IndexMoments:
        """The index is NaN if the base period has no detection."""
        # Years outside the base may be NaN, so they are dropped and not multiplied by 0.
        is_base = base_weights > 0
        weights = base_weights[is_base]
        totals = self.moments.totals
        base_total = weights @ totals[is_base] if base_weights @ self.moments.observed else np.nan
        index = totals / base_total
        total_errors = self._compute_total_errors(covariance)
        base_covariances = covariance[:, is_base] @ weights
        base_error = np.sqrt(max(base_covariances[is_base] @ weights, 0))
        variances = total_errors**2 + (index * base_error) ** 2 - 2 * index * base_covariances
        index_errors = np.sqrt(np.maximum(variances, 0)) / base_total
        return _IndexMoments(
            values=index,
            standard_errors=_zero_base_year(index_errors, base_weights),
            base_relative_error=base_error / base_total,
            base_correlations=divide_or_default(base_covariances, total_errors * base_error),
        )

    def build_index_table(self, base_weights: Array) -> pd.DataFrame:
        """Tabulate the index, with limits by Zou and Donner's MOVER method on the log scale.

        Each limit of the index combines the same limit of the total with the opposite limit of the
        base total.
        """
        index = self._compute_index_moments(base_weights, self._reported_covariance)
        totals = self.moments.totals
        is_base = base_weights > 0
        weights = base_weights[is_base]
        base_total = weights @ totals[is_base]
        total_margins = _compute_log_margins(self._limits, totals)
        base_margins = _compute_log_margins(self._limits[:, is_base] @ weights, base_total)
        # The errors of a base period's years partly cancel, so its mean limits are too wide.
        mean_error = weights @ self._compute_total_errors(self._reported_covariance)[is_base]
        shrinkage = divide_or_default(index.base_relative_error * base_total, mean_error, 1)
        opposite_margins = shrinkage * base_margins[::-1, None]

        squared_margins = (
            total_margins**2
            + opposite_margins**2
            - 2 * index.base_correlations * total_margins * opposite_margins
        )
        margins = np.sqrt(np.maximum(squared_margins, 0))
        lower_margins, upper_margins = _zero_base_year(margins, base_weights)
        # A total of 0 has no multiplicative margin.
        _, upper_totals = self._limits
        additive_upper = divide_or_default(upper_totals, base_total) + index.values
        return build_year_table(
            self.detections.years,
            index=index.values,
            se=index.standard_errors,
            lower=index.values * np.exp(-lower_margins),
            upper=np.where(totals > 0, index.values * np.exp(upper_margins), additive_upper),
        )

    def build_expected_table(self, base_weights: Array) -> pd.DataFrame:
        """Tabulate the totals and the index with their sampling errors."""
        covariance = self.moments.sampling_covariance
        index = self._compute_index_moments(base_weights, covariance)
        lower, upper = _compute_gamma_limits(index.values, index.standard_errors)
        has_error = index.standard_errors > 0
        return build_year_table(
            self.detections.years,
            total=self.moments.totals,
            se=self._compute_total_errors(covariance),
            index=index.values,
            index_se=index.standard_errors,
            index_lower=np.where(has_error, lower, index.values),
            index_upper=np.where(has_error, upper, index.values),
        )

    def build_covariance_table(self) -> pd.DataFrame:
        years = pd.Index(self.detections.years, name="year")
        has_both_totals = np.outer(self._has_total, self._has_total)
        covariance = np.where(has_both_totals, self.moments.sampling_covariance, np.nan)
        return pd.DataFrame(covariance, years, years)

    def build_smooth_table(self, base_weights: Array) -> pd.DataFrame:
        series = self.to_log_series(self.overall_trend.is_trend_year)
        return compute_smoothed_index(series, self.detections.years, base_weights)

    def to_log_series(self, year_mask: Array, min_totals: Array | float = 0) -> LogSeries:
        """Return the logs of the totals in `year_mask`, after raising them to `min_totals`."""
        years = self.detections.years[year_mask]
        totals = np.maximum(self.moments.totals[year_mask], min_totals)
        submatrix = np.ix_(year_mask, year_mask)
        sampling_covariance = self.moments.sampling_covariance[submatrix]
        imputation = self.moments.imputation
        if imputation is None:
            # The delta method, as in rtrim.
            log_covariance = sampling_covariance / np.outer(totals, totals)
            return LogSeries(years, np.log(totals), log_covariance, None)
        imputation_covariances = [
            compute_log_covariance(totals, imputation.covariance[submatrix]),
            compute_log_covariance(totals, imputation.process_covariance[submatrix]),
            np.diag(imputation.poisson_variance[year_mask] / totals**2),
        ]
        log_covariance = compute_log_covariance(totals, sampling_covariance)
        return LogSeries(years, np.log(totals), log_covariance, np.array(imputation_covariances))

    def estimate_trend(self, first_year: int, last_year: int) -> TrendEstimate:
        """Estimate the slope of a period, or return an unknown slope with the reason."""
        detections = self.detections
        is_in_period = (detections.years >= first_year) & (detections.years <= last_year)
        is_candidate = is_in_period & detections.is_surveyed
        is_trend_year, reason = detections.select_trend_years(is_candidate, self._has_total)
        if not reason:
            slope = self.to_log_series(is_trend_year).estimate_slope()
            is_decrease = "decrease" in slope.category
            if slope.upper - slope.lower > HYPERPARAMETERS.max_log_interval_width:
                reason = "the counts set no bound to it"
            elif not is_decrease and detections.is_locally_extinct(is_candidate, is_trend_year):
                reason = f"none has been seen since {slope.last_year}"
            else:
                return TrendEstimate(slope, is_trend_year)
        unknown_slope = Slope.create_unknown(int(first_year), int(last_year), reason)
        return TrendEstimate(unknown_slope, np.zeros_like(is_trend_year))

    @cached_property
    def overall_trend(self) -> TrendEstimate:
        """The trend over all years."""
        years = self.detections.years
        return self.estimate_trend(years[0], years[-1])


def _compute_log_margins(limits: Array, estimates: Array) -> Array:
    """Return the distances of `limits` from `estimates` on the log scale, with an upper cap."""
    with np.errstate(divide="ignore", invalid="ignore"):
        margins = np.abs(np.log(divide_or_default(limits, estimates, 1)))
    return np.minimum(margins, HYPERPARAMETERS.max_log_interval_width / 2)


def _zero_base_year(errors: Array, base_weights: Array) -> Array:
    """Set the errors of a single base year, whose index is exactly 1, to 0. NaN is kept."""
    return np.where((base_weights == 1) & np.isfinite(errors), 0.0, errors)
