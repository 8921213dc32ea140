"""The Kalman smoother of each site's latent value f, with one latent class in each SIMD lane.

Site i has the cells from `site_starts[i]` up to `site_starts[i + 1]`. The first is not a visit:
it carries the prior of the site's intercept. Each cell's likelihood is approximated by a Gaussian
factor exp(shift * f - precision * f^2 / 2), so that the model is linear and Gaussian.

In the formulas, z is a cell's loadings, so that f = z' state, and D is the diagonal matrix of the
states' decays since the previous cell.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankframe._linalg.arrays import Array
from rankframe._linalg.simd import (
    allocate_scratch,
    as_vectors,
    broadcast_scalar,
    exp,
    log1p,
    maximum,
)
from rankframe._utils.compilation import compile_inline, compile_kernel

type LaneVector = Any
"""A single-precision SIMD vector. It exists only inside kernels, and has no Python class."""

# The first axis of the Gaussian factors.
PRECISION = 0
SHIFT = 1
# The first axis of the smoother's output.
MEAN = 0
VARIANCE = 1
SCORE = 2


def to_float32(values: ArrayLike) -> Array:
    """Copy `values` into the contiguous single-precision array that the kernels require."""
    return np.array(values, np.float32, order="C")


class LatentProcess(NamedTuple):
    """The prior of independent states. The last ones are Ornstein-Uhlenbeck, the rest constant."""

    times: Array
    """Each column's time in years."""
    loadings: Array
    """Columns x states."""
    variances: Array
    """Sites x states x lanes: the stationary variances. A single site is broadcast to all."""
    decay_rates: Array
    """Sites x Ornstein-Uhlenbeck states x lanes, per year."""


class _FilterHistory(NamedTuple):
    """What the backward pass needs from the forward pass, for each cell of one site."""

    cross_covariances: Array
    """Cells x states: P z, the predicted covariance of the state with f."""
    decays: Array
    """Cells x states: the diagonal of D."""
    variance_ratios: Array
    """1 / (1 + precision * z' P z): the filtered variance of f over the predicted one."""


@compile_kernel
def run_kalman_smoother(
    site_starts: Array,
    column_indices: Array,
    process: LatentProcess,
    gaussian_factors: Array,
    out: Array,
) -> Array:
    """Run the Kalman filter forwards and de Jong's smoother backwards along each site's cells.

    The cost is linear in the cells and quadratic in the states. No matrix is inverted.

    Args:
        site_starts: The index of each site's first cell, and then the number of cells.
        column_indices: Each cell's column of `process`.
        process: The prior.
        gaussian_factors: [PRECISION, SHIFT] x cells x lanes.
        out: Receives [MEAN, VARIANCE, SCORE] x cells x lanes: the posterior mean and variance of f,
            and K^-1 mean for the prior covariance K of the site's f.

    Returns:
        Sites x lanes of the posterior's Kullback-Leibler divergence from the prior.
    """
    site_count = len(site_starts) - 1
    column_count, state_count = process.loadings.shape
    variances = as_vectors(process.variances)
    decay_rates = as_vectors(process.decay_rates)
    factor_vectors = as_vectors(gaussian_factors)
    out_vectors = as_vectors(out)
    divergences = np.empty((site_count, out.shape[2]), np.float32)
    # `vector` and `matrix` hold the state's moments forwards, its score and information backwards.
    matrix = allocate_scratch((state_count, state_count))
    vector = allocate_scratch((state_count,))
    cross_terms = allocate_scratch((state_count,))
    history = _FilterHistory(
        allocate_scratch((column_count, state_count)),
        allocate_scratch((column_count, state_count)),
        allocate_scratch((column_count,)),
    )
    for t in range(column_count):
        for a in range(state_count):
            history.decays[t, a] = broadcast_scalar(1)
    for site in range(site_count):
        cells = range(site_starts[site], site_starts[site + 1])
        prior_index = site % len(variances)
        site_process = LatentProcess(
            process.times, process.loadings, variances[prior_index], decay_rates[prior_index]
        )
        log_determinant = _filter_forwards(
            cells,
            column_indices,
            site_process,
            factor_vectors,
            out_vectors,
            history,
            vector,
            matrix,
        )
        twice_divergence = _smooth_backwards(
            cells,
            column_indices,
            process.loadings,
            factor_vectors,
            out_vectors,
            history,
            vector,
            matrix,
            cross_terms,
            log_determinant,
        )
        as_vectors(divergences)[site] = 0.5 * twice_divergence
    return divergences


@compile_inline
def _filter_forwards(
    cells: range,
    column_indices: Array,
    process: LatentProcess,
    gaussian_factors: Array,
    out: Array,
    history: _FilterHistory,
    state_mean: Array,
    state_covariance: Array,
) -> LaneVector:
    """Run the Kalman filter over one site, and return log det(I + K diag(precision)).

    With the state's mean m, its covariance P and its stationary covariance V, each cell has a time
    update and a measurement update:

        m <- D m                    P <- V + D (P - V) D
        g = P z                     c = 1 / (1 + precision * z' g)
        e = c * (shift - precision * z' m)
        m <- m + g e                P <- P - c * precision * g g'

    `out` receives z' m and z' g before the measurement update, and the innovation e.
    """
    times, loadings, variances, decay_rates = process
    cross_covariances, decays, variance_ratios = history
    state_count = loadings.shape[1]
    first_decaying = state_count - len(decay_rates)
    zero = broadcast_scalar(0)
    log_determinant = zero
    for a in range(state_count):
        state_mean[a] = zero
        state_covariance[a, a] = variances[a]
        for b in range(a):
            state_covariance[a, b] = state_covariance[b, a] = zero
    for t, cell in enumerate(cells):
        column = column_indices[cell]
        elapsed = times[column] - times[column_indices[cell - min(t, 1)]]
        for a in range(first_decaying, state_count):
            decay = decays[t, a] = exp(-elapsed * decay_rates[a - first_decaying])
            state_mean[a] *= decay
            for b in range(a):
                entry = state_covariance[a, b] * decay * decays[t, b]
                state_covariance[a, b] = state_covariance[b, a] = entry
            excess_variance = state_covariance[a, a] - variances[a]
            state_covariance[a, a] = variances[a] + excess_variance * decay * decay
        predicted_mean = predicted_variance = zero
        for a in range(state_count):
            cross_covariance = zero
            for b in range(state_count):
                cross_covariance += state_covariance[a, b] * loadings[column, b]
            cross_covariances[t, a] = cross_covariance
            predicted_mean += loadings[column, a] * state_mean[a]
            predicted_variance += loadings[column, a] * cross_covariance
        precision = gaussian_factors[PRECISION, cell]
        ratio = variance_ratios[t] = 1 / (1 + precision * predicted_variance)
        innovation = out[SCORE, cell] = (
            gaussian_factors[SHIFT, cell] - precision * predicted_mean
        ) * ratio
        out[MEAN, cell] = predicted_mean
        out[VARIANCE, cell] = predicted_variance
        log_determinant += log1p(gaussian_factors[PRECISION, cell] * predicted_variance)
        for a in range(state_count):
            state_mean[a] += cross_covariances[t, a] * innovation
            kalman_gain = cross_covariances[t, a] * (ratio * precision)
            for b in range(a + 1):
                entry = state_covariance[a, b] - kalman_gain * cross_covariances[t, b]
                state_covariance[a, b] = state_covariance[b, a] = entry
    return log_determinant


@compile_inline
def _smooth_backwards(
    cells: range,
    column_indices: Array,
    loadings: Array,
    gaussian_factors: Array,
    out: Array,
    history: _FilterHistory,
    state_score: Array,
    state_information: Array,
    cross_terms: Array,
    log_determinant: LaneVector,
) -> LaneVector:
    """Run de Jong's smoother over one filtered site, and return twice its KL divergence.

    The later cells' score r and information N on the state start at 0. With the filter's g, c and
    e, and with w = c * precision and L = I - w g z':

        score = e - w * g' r
        mean <- mean + variance * score + g' r
        variance <- c * (variance - c * g' N g)
        r <- D (r + z * score)      N <- D (w z z' + L' N L) D
    """
    cross_covariances, decays, variance_ratios = history
    state_count = loadings.shape[1]
    zero = broadcast_scalar(0)
    twice_divergence = log_determinant
    for a in range(state_count):
        state_score[a] = zero
        for b in range(state_count):
            state_information[a, b] = zero
    for cell in range(cells.stop - 1, cells.start - 1, -1):
        t = cell - cells.start
        column = column_indices[cell]
        precision = gaussian_factors[PRECISION, cell]
        ratio = variance_ratios[t]
        weight = ratio * precision
        later_score = later_information = zero
        for a in range(state_count):
            product = zero
            for b in range(state_count):
                product += state_information[a, b] * cross_covariances[t, b]
            cross_terms[a] = product * weight
            later_score += cross_covariances[t, a] * state_score[a]
            later_information += cross_covariances[t, a] * product
        score = out[SCORE, cell] = out[SCORE, cell] - weight * later_score
        out[MEAN, cell] += out[VARIANCE, cell] * score + later_score
        out[VARIANCE, cell] = maximum(ratio * (out[VARIANCE, cell] - ratio * later_information), 0)
        twice_divergence += out[MEAN, cell] * score - precision * out[VARIANCE, cell]
        # The update of N is the symmetric rank-2 term u z' + z u', with u in `cross_terms`.
        half_coefficient = 0.5 * weight * (1 + weight * later_information)
        for a in range(state_count):
            state_score[a] = (state_score[a] + loadings[column, a] * score) * decays[t, a]
            cross_terms[a] = half_coefficient * loadings[column, a] - cross_terms[a]
            for b in range(a + 1):
                entry = state_information[a, b] + cross_terms[a] * loadings[column, b]
                entry += cross_terms[b] * loadings[column, a]
                entry = entry * decays[t, a] * decays[t, b]
                state_information[a, b] = state_information[b, a] = entry
    return twice_divergence
