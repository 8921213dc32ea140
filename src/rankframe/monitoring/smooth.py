"""A Bayesian smoothing spline through a log index, with a band that allows for its smoothness.

Each log value is the spline, plus a year random effect, plus its sampling error. The spline is an
integrated random walk plus an unpenalised line. The result is averaged over a grid of the
variances of the walk and of the year effect, weighted by their restricted likelihood.
"""

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe.monitoring.hyperparameters import HYPERPARAMETERS
from rankframe.monitoring.log_series import NORMAL_QUANTILE, LogSeries
from rankframe.monitoring.slopes import MAX_LOG_VALUE
from rankframe.monitoring.years import build_base_contrast


def _build_spline_covariance(times: Array) -> Array:
    """Return the covariance of a detrended integrated random walk, with a mean variance of 1."""
    earlier = np.minimum.outer(times, times)
    later = np.maximum.outer(times, times)
    linear_basis = np.linalg.qr(np.vander(times, 2)).Q
    detrending = np.eye(len(times)) - linear_basis @ linear_basis.T
    covariance = detrending @ (earlier**2 * (3 * later - earlier)) @ detrending
    return covariance / covariance.diagonal().mean()


def _build_variance_grid(residuals: Array, residual_covariance: Array) -> tuple[Array, Array]:
    """Return the variances of the spline and of the year effect, each of shape `(n_grid, 1, 1)`."""
    scale = max(np.mean(residuals**2), np.median(np.diag(residual_covariance)), 1e-12)
    spline_stds, year_effect_stds = np.meshgrid(
        HYPERPARAMETERS.spline_std_grid, HYPERPARAMETERS.year_effect_std_grid
    )
    spline_variances = scale * spline_stds.reshape(-1, 1, 1) ** 2
    year_effect_variances = scale * year_effect_stds.reshape(-1, 1, 1) ** 2
    return spline_variances, year_effect_variances


def _compute_spline_posterior(series: LogSeries, years: Array) -> tuple[Array, Array]:
    """Return the posterior mean and covariance of the spline in all `years`."""
    times = (years - years[0]) / np.ptp(years)
    observed = np.searchsorted(years, series.years)
    prior = _build_spline_covariance(times)
    sampling = series.sampling_covariance
    linear_design = np.vander(times, 2)
    # REML's error contrasts, which are orthogonal to the line; and the line's hat matrix.
    contrasts = np.linalg.qr(linear_design[observed], "complete").Q[:, 2:]
    hat_matrix = linear_design @ np.linalg.pinv(linear_design[observed])
    residuals = contrasts.T @ series.log_values
    residual_sampling = contrasts.T @ sampling @ contrasts
    spline_variances, year_variances = _build_variance_grid(residuals, residual_sampling)

    # The spline minus the least-squares line through the logs, and its covariance with `residuals`.
    detrending = np.eye(len(years)) - hat_matrix @ np.eye(len(years))[observed]
    cross_covariances = spline_variances * (detrending @ prior[:, observed] @ contrasts)
    cross_covariances -= hat_matrix @ sampling @ contrasts
    residual_prior = contrasts.T @ prior[np.ix_(observed, observed)] @ contrasts
    residual_covariances = spline_variances * residual_prior + residual_sampling
    residual_covariances += year_variances * np.eye(len(residuals))
    precisions = np.linalg.inv(residual_covariances)

    # The prior is flat in both standard deviations. The first term allows for the geometric grid.
    twice_log_weights = (
        np.log(spline_variances * year_variances).ravel()
        - np.linalg.slogdet(residual_covariances).logabsdet
        - precisions @ residuals @ residuals
    )
    weights = np.exp((twice_log_weights - twice_log_weights.max()) / 2)
    weights /= weights.sum()

    gains = cross_covariances @ precisions
    conditional_means = gains @ residuals
    mean = weights @ conditional_means
    deviations = conditional_means - mean
    noise_covariance = sampling + weights @ year_variances.ravel() * np.eye(len(observed))
    # The law of total covariance, over the grid.
    covariance = (
        weights @ spline_variances.ravel() * (detrending @ prior @ detrending.T)
        + hat_matrix @ noise_covariance @ hat_matrix.T
        - np.tensordot(weights[:, None, None] * gains, cross_covariances, ([0, 2], [0, 2]))
        + deviations.T * weights @ deviations
    )
    return hat_matrix @ series.log_values + mean, covariance


def _compute_margins(contrasts: Array, covariance: Array) -> Array:
    """Return the 95% margin of error of each row of `contrasts`."""
    variances = (contrasts @ covariance * contrasts).sum(axis=1)
    return NORMAL_QUANTILE * np.sqrt(np.maximum(variances, 0))


def compute_smoothed_index(series: LogSeries, years: Array, base_weights: Array) -> pd.DataFrame:
    """Tabulate the spline by year, relative to its weighted mean over the base period.

    Years outside the range of `series` are NaN. So are all years if the series is too short, or if
    the base lies outside that range.
    """
    values = np.full((4, len(years)), np.nan)
    direction = np.full(len(years), "", object)
    is_in_range = np.zeros(len(years), bool)
    if len(series.years) >= HYPERPARAMETERS.min_smoothing_years:
        is_in_range = (years >= series.years.min()) & (years <= series.years.max())
    base_weights = base_weights[is_in_range]

    if base_weights.any():
        log_values, covariance = _compute_spline_posterior(series, years[is_in_range])
        relative_logs = log_values - log_values.max()
        weighted_values = base_weights * np.exp(relative_logs)
        log_index = relative_logs - np.log(weighted_values.sum() / base_weights.sum())
        index_margins = _compute_margins(build_base_contrast(weighted_values), covariance)
        differences = np.asarray(np.gradient(np.eye(len(log_values)), axis=0))
        slopes = differences @ log_values
        slope_margins = _compute_margins(differences, covariance)
        log_columns = [log_index, log_index - index_margins, log_index + index_margins, slopes]
        values[:, is_in_range] = np.exp(np.minimum(log_columns, MAX_LOG_VALUE))
        direction[is_in_range] = np.select(
            [slopes > slope_margins, slopes < -slope_margins], ["rise", "fall"], ""
        )

    index, lower, upper, multipliers = values
    columns = {
        "index": index,
        "lower": lower,
        "upper": upper,
        "yearly_change": multipliers - 1,
        "direction": direction,
    }
    return pd.DataFrame(columns, pd.Index(years, name="year"))
