"""Moments of each year's largest monthly total, allowing for uncertainty about its month."""

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.monitoring.hyperparameters import HYPERPARAMETERS
from rankframe.monitoring.log_series import compute_log_covariance
from rankframe.monitoring.totals import ImputationMoments, TotalMoments


def _draw_monthly_totals(monthly: TotalMoments, columns: Array) -> Array:
    """Draw the totals of one year's `columns`, shape `(n_months, n_draws)`.

    The sums of the missing counts are jointly lognormal. Without imputation moments, the only draw
    is the point estimate. The seed is fixed, so the draws act as the nodes of a quadrature rule.
    """
    if monthly.imputation is None:
        return monthly.totals[columns, None]
    missing_totals = monthly.imputation.missing_totals[columns]
    covariance = monthly.imputation.covariance[np.ix_(columns, columns)]
    # Unlike `compute_covariance_root`, the symmetric square root does not depend on the signs and
    # order of the eigenvectors, so neither do the draws.
    eigenvalues, eigenvectors = np.linalg.eigh(compute_log_covariance(missing_totals, covariance))
    root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T
    normals = np.random.default_rng(0).standard_normal((len(root), HYPERPARAMETERS.peak_draw_count))
    factors = np.exp(root @ normals)
    scales = missing_totals / factors.mean(axis=1)
    return monthly.observed[columns, None] + factors * scales[:, None]


def _compute_peak_covariance(
    monthly_covariance: Array, peak_probabilities: Array, peak_variances: Array
) -> Array:
    """Return the covariance of the yearly peaks, with a diagonal of at least `peak_variances`.

    By Stein's lemma, a peak's covariance with another variable is the mean of its months'
    covariances, weighted by each month's probability of being the peak.
    """
    linear_part = peak_probabilities.T @ monthly_covariance @ peak_probabilities
    return linear_part + np.diag(np.maximum(peak_variances - np.diag(linear_part), 0))


def compute_peak_moments(monthly: TotalMoments, n_years: int) -> TotalMoments:
    """Reduce the moments of every month of every year, in time order, to those of the peaks."""
    columns_by_year = np.arange(len(monthly.totals)).reshape(n_years, -1)
    observed_peaks = monthly.observed[columns_by_year].max(axis=1)
    probabilities = np.zeros((columns_by_year.size, n_years))
    excess_means = np.zeros(n_years)
    excess_variances = np.zeros(n_years)
    for year_index, columns in enumerate(columns_by_year):
        draws = _draw_monthly_totals(monthly, columns)
        peak_months = draws.argmax(axis=0)
        probabilities[columns, year_index] = np.bincount(peak_months, minlength=len(columns))
        excess = draws.max(axis=0) - observed_peaks[year_index]
        excess_means[year_index] = excess.mean()
        excess_variances[year_index] = excess.var()
    probabilities /= probabilities.sum(axis=0)

    sampling_variances = np.diag(monthly.sampling_covariance) @ probabilities
    sampling_covariance = _compute_peak_covariance(
        monthly.sampling_covariance, probabilities, sampling_variances
    )
    imputation = monthly.imputation
    if imputation is None:
        peaks = monthly.totals[columns_by_year].max(axis=1)
        return TotalMoments(observed_peaks, peaks, sampling_covariance, None)

    covariance = _compute_peak_covariance(imputation.covariance, probabilities, excess_variances)
    process_variances = np.diag(probabilities.T @ imputation.process_covariance @ probabilities)
    peak_imputation = ImputationMoments(
        missing_totals=excess_means,
        covariance=covariance,
        residual_variance=np.diag(covariance) - process_variances,
        poisson_variance=imputation.poisson_variance @ probabilities,
        unit_weight=divide_or_default(
            imputation.unit_weight @ probabilities, (imputation.unit_weight > 0) @ probabilities
        ),
    )
    # The totals of a scarce species are the observed ones, and so are its peaks.
    is_imputed = (monthly.totals > monthly.observed).any()
    peaks = observed_peaks + excess_means if is_imputed else observed_peaks
    return TotalMoments(observed_peaks, peaks, sampling_covariance, peak_imputation)
