"""The count model's variational updates against numerical quadrature of the exact posterior."""

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import betaln, logsumexp

from rankframe._linalg.simd import FLOAT32_WIDTH
from rankframe.count_model.kalman import (
    MEAN,
    VARIANCE,
    LatentProcess,
    run_kalman_smoother,
    to_float32,
)
from rankframe.count_model.variational_step import (
    CellCounts,
    ObservationModel,
    update_gaussian_factors,
)

LEFT_SLOPE = 1 / 3
RIGHT_SLOPE = 2.0
INTERCEPT_VARIANCE = 100.0
PROCESS_VARIANCE = 0.2
SIZES = np.geomspace(2, 100, FLOAT32_WIDTH)
LINEAR_PREDICTOR = 5.0


def fit_variational_posterior(count):
    """Fit one site with one visit. Each lane has a different negative binomial size."""
    site_starts = np.array([0, 2])
    column_indices = np.arange(2)
    ones = np.ones(FLOAT32_WIDTH)
    process = LatentProcess(
        times=to_float32([0, 0]),
        loadings=to_float32([[1, 0], [1, 1]]),
        variances=to_float32([[INTERCEPT_VARIANCE * ones, PROCESS_VARIANCE * ones]]),
        decay_rates=to_float32([[ones]]),
    )
    prior_normalizers = -betaln(LEFT_SLOPE, RIGHT_SLOPE) * ones
    count_normalizers = -betaln(count + 1, SIZES) - np.log(count + SIZES)
    counts = CellCounts(
        values=to_float32([LEFT_SLOPE, count]),
        weights=to_float32([1, 1]),
        linear_predictor=to_float32([0, LINEAR_PREDICTOR]),
        outlier_log_probabilities=to_float32([-1e6, -1e6]),
        normalizer_indices=np.arange(2),
        log_normalizers=to_float32([prior_normalizers, count_normalizers]),
    )
    model = ObservationModel(
        sizes=to_float32([RIGHT_SLOPE * ones, SIZES]),
        logit_offsets=to_float32([np.zeros(FLOAT32_WIDTH), np.log(SIZES)]),
        occupancy=to_float32([ones]),
        occupancy_decay_rates=to_float32([ones]),
    )
    factors = np.ones((2, 2, FLOAT32_WIDTH), np.float32)
    smoothed = np.empty((4, 2, FLOAT32_WIDTH), np.float32)
    for _ in range(100):
        divergence = run_kalman_smoother(site_starts, column_indices, process, factors, smoothed)
        log_likelihood = update_gaussian_factors(
            site_starts, column_indices, process.times, counts, model, 0.5, factors, smoothed
        )
    return smoothed[MEAN, 1], smoothed[VARIANCE, 1], (log_likelihood - divergence)[0]


def compute_log_joint(intercept, latent, count, size):
    log_f_prior = stats.betaprime.logpdf(np.exp(intercept), LEFT_SLOPE, RIGHT_SLOPE) + intercept
    return (
        log_f_prior
        + stats.norm.logpdf(intercept, scale=INTERCEPT_VARIANCE**0.5)
        + stats.norm.logpdf(latent - intercept, scale=PROCESS_VARIANCE**0.5)
        + stats.nbinom.logpmf(count, size, size / (size + np.exp(LINEAR_PREDICTOR + latent)))
    )


def maximize_lower_bound(count, size):
    """Return the optimal Gaussian's mean and variance of the latent value, and its lower bound."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    weights = np.outer(weights, weights) / (2 * np.pi)

    def compute_negative_bound(parameters):
        latent_mean, intercept_mean, log_latent_scale, log_intercept_scale, slope = parameters
        latent = latent_mean + np.exp(log_latent_scale) * nodes[:, None]
        intercept = intercept_mean + slope * nodes[:, None] + np.exp(log_intercept_scale) * nodes
        entropy = log_latent_scale + log_intercept_scale + np.log(2 * np.pi * np.e)
        return -np.sum(weights * compute_log_joint(intercept, latent, count, size)) - entropy

    initial_mean = np.log(count) - LINEAR_PREDICTOR
    optimum = optimize.minimize(compute_negative_bound, [initial_mean, initial_mean, -1, -1, 0])
    latent_mean, _, log_latent_scale, *_ = optimum.x
    return latent_mean, np.exp(2 * log_latent_scale), -optimum.fun


def integrate_log_evidence(count, size):
    grid, step = np.linspace(-10, 8, 601, retstep=True)
    return logsumexp(compute_log_joint(grid, grid[:, None], count, size)) + 2 * np.log(step)


# The intercept is at its prior's mode for a count of 25, and in the right tail for 5,000. There the
# update's lower limit on the curvature, which prevents overshooting, understates the variance.
@pytest.mark.parametrize(("count", "tolerance"), [(15, 0.01), (25, 0.01), (50, 0.01), (5000, 0.15)])
def test_variational_posterior_matches_quadrature(count, tolerance):
    means, variances, lower_bounds = fit_variational_posterior(count)
    for lane in (0, FLOAT32_WIDTH // 2, FLOAT32_WIDTH - 1):
        mean, variance, lower_bound = maximize_lower_bound(count, SIZES[lane])
        assert means[lane] == pytest.approx(mean, abs=tolerance / 2)
        assert variances[lane] == pytest.approx(variance, rel=tolerance)
        assert lower_bounds[lane] == pytest.approx(lower_bound, abs=tolerance / 2)
        assert 0 < integrate_log_evidence(count, SIZES[lane]) - lower_bound < 0.05
