"""The Kalman measurement update, which adds cells to rows' Gaussian posteriors or removes them."""

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._utils.compilation import compile_kernel


@compile_kernel
def apply_kalman_updates(
    means: Array,
    covariances: Array,
    row_indices: Array,
    loadings: Array,
    curvatures: Array,
    weighted_responses: Array,
    first_variances: Array,
) -> None:
    """Update some rows' posteriors in place, with one cell of each of some columns.

    For a row's mean m and covariance P, and a cell's loadings v, curvature h and weighted response
    y, the update is

        g = P v                     c = 1 / (1 + h v' g)
        m <- m + c (y - h v' m) g   P <- P - c h g g'

    Negating h and y removes a cell, which is a downdate. A cell with h = 0 changes nothing.

    Args:
        means: All rows x parameters.
        covariances: All rows x packed lower triangle.
        row_indices: The rows to update.
        loadings: Columns x parameters.
        curvatures: Columns x updated rows.
        weighted_responses: Likewise.
        first_variances: Receives each updated row's v' P v for the first column, before the update.
    """
    gain = np.empty(means.shape[1])
    for position, row_index in enumerate(row_indices):
        mean = means[row_index]
        packed = covariances[row_index]
        for column, v in enumerate(loadings):
            start = 0
            for a in range(len(v)):
                packed_row = packed[start : start + a + 1]
                total = 0.0
                for b in range(a):
                    total += packed_row[b] * v[b]
                    gain[b] += packed_row[b] * v[a]
                gain[a] = total + packed_row[a] * v[a]
                start += a + 1
            variance = prediction = 0.0
            for a in range(len(v)):
                variance += gain[a] * v[a]
                prediction += mean[a] * v[a]
            if column == 0:
                first_variances[position] = max(variance, 0.0)
            curvature = curvatures[column, position]
            if curvature == 0:
                continue
            weighted_response = weighted_responses[column, position]
            scale = 1 / max(1 + curvature * variance, 1e-12)
            start = 0
            for a in range(len(v)):
                mean[a] += gain[a] * (weighted_response - curvature * prediction) * scale
                packed_row = packed[start : start + a + 1]
                kalman_gain = gain[a] * curvature * scale
                for b in range(a + 1):
                    packed_row[b] -= kalman_gain * gain[b]
                start += a + 1
