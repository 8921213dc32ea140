"""The natural gradient step of the cells' Gaussian factors, with one latent class in each lane.

Cells and factors are laid out as in `kalman`. Occupancy is a two-state hidden Markov chain, whose
posterior comes from the forward-backward algorithm. The log-F prior of a site's intercept has the
form of a negative binomial likelihood, so the site's first cell is treated as a count too.
"""

from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.simd import (
    allocate_scratch,
    as_vectors,
    broadcast_scalar,
    exp,
    log1p,
    maximum,
    minimum,
    sqrt,
)
from rankframe._utils.compilation import compile_inline, compile_kernel
from rankframe.count_model.kalman import MEAN, PRECISION, SHIFT, VARIANCE, LaneVector

# The entry that follows the smoother's output, along its first axis.
OCCUPANCY_PROBABILITY = 3


class CellCounts(NamedTuple):
    """The observations. Each array but the last has one entry per cell."""

    values: Array
    weights: Array
    linear_predictor: Array
    """The offset plus the global effects."""
    outlier_log_probabilities: Array
    """The log probability of the count under the outlier component."""
    normalizer_indices: Array
    """The cell's row of `log_normalizers`."""
    log_normalizers: Array
    """Distinct counts x lanes: the part of the log likelihood that does not depend on f."""


class ObservationModel(NamedTuple):
    """The parameters of the likelihood, by lane."""

    sizes: Array
    """2 x lanes: the negative binomial size of the intercept's prior, and that of the visits."""
    logit_offsets: Array
    """2 x lanes, likewise: a cell's log mean minus this offset is the negative binomial's logit."""
    occupancy: Array
    """1 x lanes: the stationary probability that the site is occupied."""
    occupancy_decay_rates: Array
    """1 x lanes, per year."""


class _ForwardHistory(NamedTuple):
    """What the backward pass needs from the forward pass, for each cell of one site."""

    gradients: Array
    """Of the expected log likelihood in the mean of f, if the site is occupied."""
    curvatures: Array
    predicted_occupancy: Array
    """The probability that the site is occupied, given the earlier cells."""
    autocorrelations: Array
    """Of the occupancy with that of the previous cell."""


@compile_kernel
def update_gaussian_factors(
    site_starts: Array,
    column_indices: Array,
    times: Array,
    counts: CellCounts,
    model: ObservationModel,
    step_size: float,
    factors: Array,
    smoothed: Array,
) -> Array:
    """Take a natural gradient step on the evidence lower bound, updating `factors` in place.

    `smoothed` holds the output of `run_kalman_smoother`, and receives `OCCUPANCY_PROBABILITY`.

    Returns:
        Sites x lanes of the expected log likelihood.
    """
    site_count = len(site_starts) - 1
    factor_vectors = as_vectors(factors)
    smoothed_vectors = as_vectors(smoothed)
    log_likelihoods = np.empty((site_count, factors.shape[2]), np.float32)
    history = _ForwardHistory(
        allocate_scratch((len(times),)),
        allocate_scratch((len(times),)),
        allocate_scratch((len(times),)),
        allocate_scratch((len(times),)),
    )
    for site in range(site_count):
        cells = range(site_starts[site], site_starts[site + 1])
        as_vectors(log_likelihoods)[site] = _filter_occupancy(
            cells, column_indices, times, counts, model, smoothed_vectors, history
        )
        _smooth_occupancy_and_step(
            cells, model, step_size, factor_vectors, smoothed_vectors, history
        )
    return log_likelihoods


@compile_inline
def _integrate_negative_binomial(
    count: float, size: LaneVector, logit: LaneVector, variance: LaneVector
) -> tuple[LaneVector, LaneVector, LaneVector]:
    """Average over a normal logit by three-point Gauss-Hermite quadrature, with weights 4, 1, 1.

    With the odds size / mean = exp(-logit), p = odds / (1 + odds) and q = 1 - p, the results are
    the means of log(1 + odds), of the gradient count * p - size * q, and of the curvature
    (count + size) * p * q.
    """
    odds = exp(minimum(0 - logit, 30))
    node_ratio = exp(sqrt(3 * variance))
    low_odds = odds / node_ratio
    high_odds = odds * node_ratio
    q0, q1, q2 = 1 / (1 + odds), 1 / (1 + low_odds), 1 / (1 + high_odds)
    p0, p1, p2 = odds * q0, low_odds * q1, high_odds * q2
    gradient = (count * (4 * p0 + p1 + p2) - size * (4 * q0 + q1 + q2)) * (1 / 6)
    curvature = (count + size) * (4 * p0 * q0 + p1 * q1 + p2 * q2) * (1 / 6)
    # The outer nodes share one logarithm, because low_odds * high_odds = odds^2.
    softplus = (4 * log1p(odds) + log1p(low_odds + high_odds + odds * odds)) * (1 / 6)
    return softplus, gradient, curvature


@compile_inline
def _filter_occupancy(
    cells: range,
    column_indices: Array,
    times: Array,
    counts: CellCounts,
    model: ObservationModel,
    smoothed: Array,
    history: _ForwardHistory,
) -> LaneVector:
    """Run the forward pass over one site, and return its expected log likelihood."""
    sizes = as_vectors(model.sizes)
    logit_offsets = as_vectors(model.logit_offsets)
    log_normalizers = as_vectors(counts.log_normalizers)
    stationary = as_vectors(model.occupancy)[0]
    decay_rate = as_vectors(model.occupancy_decay_rates)[0]
    total = broadcast_scalar(0)
    occupancy = stationary
    for t, cell in enumerate(cells):
        count = counts.values[cell]
        size = sizes[min(t, 1)]
        logit = smoothed[MEAN, cell] + counts.linear_predictor[cell] - logit_offsets[min(t, 1)]
        softplus, gradient, curvature = _integrate_negative_binomial(
            count, size, logit, smoothed[VARIANCE, cell]
        )
        weight = broadcast_scalar(counts.weights[cell])
        log_normalizer = log_normalizers[counts.normalizer_indices[cell]]
        log_likelihood = weight * (log_normalizer - size * logit - (count + size) * softplus)
        if t > 0:
            negative_elapsed = times[column_indices[cell - 1]] - times[column_indices[cell]]
            history.autocorrelations[t] = exp(negative_elapsed * decay_rate)
            occupancy = stationary + (occupancy - stationary) * history.autocorrelations[t]
            history.predicted_occupancy[t] = occupancy
            if count > 0:
                log_outlier = counts.outlier_log_probabilities[cell] * counts.weights[cell]
                outlier_odds = exp(log_outlier - log_likelihood)
                # `exp` clips its argument at 60, and the maximum restores what that removes.
                log_mixture = maximum(log_likelihood, log_outlier - 60) + log1p(outlier_odds)
                log_likelihood = log_mixture - log1p((1 - occupancy) / occupancy)
                weight = weight / (1 + outlier_odds)
                occupancy = broadcast_scalar(1)
            else:
                occupied_probability = occupancy * exp(log_likelihood)
                zero_probability = occupied_probability + (1 - occupancy)
                log_likelihood = 0 - log1p(1 / zero_probability - 1)
                occupancy = occupied_probability / zero_probability
            smoothed[OCCUPANCY_PROBABILITY, cell] = occupancy
        total += log_likelihood
        # Far out in a tail the curvature vanishes, and a Newton step would overshoot.
        curvature = maximum(curvature, 0.5 * maximum(gradient, 0 - gradient))
        history.gradients[t] = gradient * weight
        history.curvatures[t] = curvature * weight
    return total


@compile_inline
def _smooth_occupancy_and_step(
    cells: range,
    model: ObservationModel,
    step_size: float,
    factors: Array,
    smoothed: Array,
    history: _ForwardHistory,
) -> None:
    """Run the backward pass over one site, and move each factor towards its quadratic model."""
    stationary = as_vectors(model.occupancy)[0]
    occupancy = smoothed[OCCUPANCY_PROBABILITY]
    for cell in range(cells.stop - 1, cells.start - 1, -1):
        t = cell - cells.start
        if t == 0:
            occupancy[cell] = broadcast_scalar(1)
        elif cell + 1 < cells.stop:
            persistence = stationary + (1 - stationary) * history.autocorrelations[t + 1]
            next_smoothed = occupancy[cell + 1]
            next_predicted = history.predicted_occupancy[t + 1]
            extinction_term = (
                (1 - persistence) * (1 - next_smoothed) / maximum(1 - next_predicted, 1e-7)
            )
            persistence_term = persistence * next_smoothed / next_predicted
            occupancy[cell] = minimum(occupancy[cell] * (persistence_term + extinction_term), 1)
        curvature = history.curvatures[t]
        target_shift = occupancy[cell] * (history.gradients[t] + curvature * smoothed[MEAN, cell])
        target_precision = occupancy[cell] * curvature
        factors[PRECISION, cell] += step_size * (target_precision - factors[PRECISION, cell])
        factors[SHIFT, cell] += step_size * (target_shift - factors[SHIFT, cell])
