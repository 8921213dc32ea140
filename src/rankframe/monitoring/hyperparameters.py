"""Hyperparameters of the trend statistics, shared by all three models."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TrendHyperparameters:
    """Detection limits, interval limits, smoothing grids, indicator caps and validation."""

    # Detection limits.
    max_scarce_detection_fraction: float = 0.5
    """A species can be scarce only if at most this fraction of visits has a positive count.
    Chosen empirically."""
    min_detections: int = 10
    """Such a species needs this many positive counts for a trend. Chosen empirically."""
    min_individuals_per_year: int = 3
    """It also needs this mean number of individuals per surveyed year. Chosen empirically."""
    min_usable_year_fraction: float = 0.5
    """A slope needs detections in more than this fraction of the surveyed years from the first
    detection to the last, and totals in more than this fraction of those. Chosen empirically."""
    min_connected_fraction: float = 0.75
    """The largest set of years that occupied sites connect must hold this fraction of the years
    with a detection. Chosen empirically."""
    min_extinction_years: int = 2
    """Local extinction needs this many surveyed years after the last detection. Chosen
    empirically."""
    min_extinction_expected_count: float = 3.0
    """It also needs an expected count above this in those years. A Poisson count of mean 3 is
    zero with probability 0.05."""

    # Intervals of totals and slopes.
    min_gamma_shape: float = 0.05
    """Lower limit of the shape of a total's gamma distribution. Below it, the upper quantile
    would fall as the variance grows."""
    max_log_interval_width: float = float(2 * np.log(1000))
    """An interval from a thousandth to a thousand times the estimate is uninformative. A slope
    with a wider one is unknown, and the limits that make up an index's are truncated to it.
    Chosen empirically."""
    min_quadratic_trend_years: int = 10
    """From this number of years, the residual variance for a slope is measured around a quadratic
    instead of a line. Chosen empirically."""
    peak_draw_count: int = 2000
    """Monte Carlo draws for a year's peak. The error of their mean is 2% of the peak's standard
    deviation."""

    # Smoothing spline. The grids are relative to the standard deviation of the detrended logs.
    spline_std_grid: tuple[float, ...] = tuple(np.geomspace(0.03, 4, 10).tolist())
    """Standard deviations of the spline around its linear part. The weights in `smooth.py` assume
    geometric spacing. Chosen empirically."""
    year_effect_std_grid: tuple[float, ...] = tuple(np.geomspace(0.03, 1.5, 7).tolist())
    """Standard deviations of the year random effect, also geometric. Chosen empirically."""
    min_smoothing_years: int = 4
    """Two years determine the linear part, and each of the two variances needs one more."""

    # Multi-species indicator.
    max_yearly_log_change: float = float(np.log(10))
    """No species contributes more than a tenfold change in a year, as in the MSI tool."""
    zero_floor_fraction: float = 0.5
    """Zero has no logarithm, so a total is at least this fraction of the species' smallest
    observed total. Chosen empirically."""
    extinction_floor_fraction: float = 0.01
    """For a locally extinct species, that floor is at most this fraction of its mean total.
    Chosen empirically."""

    # Site importance.
    probability_draw_count: int = 500
    """Draws for the probability of reaching a threshold. Its standard error is at most 0.023."""
    mean_peak_draw_count: int = 100
    """Draws for a site's mean peak. Their error is a tenth of its standard deviation."""

    # Validation and site deviance.
    held_out_fraction: float = 0.2
    """The fraction of a site's visits, or of the years, that is held out. Chosen empirically."""
    scattered_site_fraction: float = 0.5
    """The fraction of sites at which single visits are held out. At the others a run of years is,
    since surveys miss visits in both ways. Chosen empirically."""
    max_validation_visits: int = 20_000
    """A larger survey is validated on a sample of sites with about this many visits. Chosen
    empirically."""
    min_predicted_mean: float = 0.1
    """Keeps one predicted zero from dominating a Poisson deviance. Chosen empirically."""
    log_ratio_pseudocount: float = 0.5
    """Added to both means in a log ratio: the standard continuity correction."""


HYPERPARAMETERS = TrendHyperparameters()
