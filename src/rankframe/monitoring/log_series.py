"""A yearly series on the log scale, and the confidence interval of its least-squares slope."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.monitoring.hyperparameters import HYPERPARAMETERS
from rankframe.monitoring.slopes import Slope

# The probability below the upper limit of a 95% interval, and its standard normal quantile.
UPPER_PROBABILITY = 0.975
NORMAL_QUANTILE = 1.96
# With this many degrees of freedom, Student's t distribution is the normal one.
NORMAL_DF = 1e9


def compute_standard_errors(covariance: Array) -> Array:
    """Return the root of the diagonal, which rounding error can make slightly negative."""
    return np.sqrt(np.maximum(np.diag(covariance), 0))


def compute_log_covariance(totals: Array, covariance: Array) -> Array:
    """Return the covariance of the logs of lognormal `totals`, keeping their correlations."""
    variances = np.maximum(np.diag(covariance), 0)
    log_variances = np.log1p(divide_or_default(variances, totals**2))
    scales = np.sqrt(divide_or_default(log_variances, variances))
    return covariance * np.outer(scales, scales)


class LogSeries(NamedTuple):
    """The logs of a total or an index, with covariances on the log scale."""

    years: Array
    log_values: Array
    sampling_covariance: Array
    """The covariance around the expected values, shape `(n_years, n_years)`."""
    imputation_covariances: Array | None
    """A stack of three covariances: that between imputations; its process part, which excludes the
    observation noise of the missing counts; and that of Poisson counts. None for TRIM."""

    def apply_linear_map(self, matrix: Array, years: Array) -> LogSeries:
        """Return the series `matrix @ log_values`, labelled with `years`."""
        imputation_covariances = None
        if self.imputation_covariances is not None:
            imputation_covariances = matrix @ self.imputation_covariances @ matrix.T
        return LogSeries(
            years=years,
            log_values=matrix @ self.log_values,
            sampling_covariance=matrix @ self.sampling_covariance @ matrix.T,
            imputation_covariances=imputation_covariances,
        )

    def estimate_slope(self) -> Slope:
        """Return the least-squares slope with a Student's t interval."""
        centred_years = self.years - self.years.mean()
        contrast = centred_years / (centred_years @ centred_years)
        if self.imputation_covariances is None:
            variance = float(contrast @ self.sampling_covariance @ contrast)
            df = len(self.years) - 2.0
        else:
            variance, df = _pool_slope_variance(
                centred_years, contrast, self.log_values, self.imputation_covariances
            )
        log_slope = float(contrast @ self.log_values)
        standard_error = float(np.sqrt(max(variance, 0)))
        margin = float(stdtrit(df, UPPER_PROBABILITY)) * standard_error
        first_year, last_year = self.years[[0, -1]].tolist()
        return Slope(
            log_slope, standard_error, log_slope - margin, log_slope + margin, first_year, last_year
        )


def _pool_slope_variance(
    centred_years: Array, contrast: Array, log_values: Array, imputation_covariances: Array
) -> tuple[float, float]:
    """Return the variance of the expected trend's slope by Rubin's rules, and its df.

    The within-imputation variance comes from the years' residuals around the trend, and is at least
    that of Poisson counts. In a long series, curvature is part of the trend and not of the
    residuals. The residuals include the observation noise of the missing counts, so the
    between-imputation variance has only the process part.
    """
    total_covariance, process_covariance, poisson_covariance = imputation_covariances
    n_years = len(centred_years)
    n_coefficients = 3 if n_years >= HYPERPARAMETERS.min_quadratic_trend_years else 2
    trend_basis = np.linalg.qr(np.vander(centred_years, n_coefficients)).Q
    residual_df = n_years - trend_basis.shape[1]
    between_variance = contrast @ process_covariance @ contrast
    poisson_variance = contrast @ poisson_covariance @ contrast
    if residual_df == 0:
        # Two years cannot separate a trend from year effects.
        return poisson_variance + between_variance, 1

    residual_projection = np.eye(n_years) - trend_basis @ trend_basis.T
    observed_sum_of_squares = log_values @ residual_projection @ log_values
    imputation_sum_of_squares = np.vdot(residual_projection, total_covariance)
    expected_sum_of_squares = observed_sum_of_squares + imputation_sum_of_squares
    observed_variance = observed_sum_of_squares / residual_df * (contrast @ contrast)
    within_variance = expected_sum_of_squares / residual_df * (contrast @ contrast)
    t_quantile = stdtrit(residual_df, UPPER_PROBABILITY)
    if within_variance * t_quantile**2 < poisson_variance * NORMAL_QUANTILE**2:
        return poisson_variance + between_variance, NORMAL_DF

    # Satterthwaite's approximation, in which only `observed_variance` is random. If that is 0,
    # any large ratio gives the normal quantile.
    variance = within_variance + between_variance
    variance_ratio = float(divide_or_default(variance, observed_variance, 1e4))
    return variance, residual_df * variance_ratio**2
