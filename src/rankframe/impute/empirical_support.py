"""The empirical support of observed values, to which sampled values are restricted.

A pool is a set of donors: the observed cells of one column, or of all columns on a common scale.
Arrays hold the pools consecutively, and pool k lies from `pool_starts[k]` to `pool_starts[k + 1]`.
"""

from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._utils.compilation import compile_kernel

# The margin grows this many times as fast as the extrapolation. Any factor well above 1 lets
# sampled values lie on both sides of their mean.
EXTRAPOLATION_MARGIN_FACTOR = 3


@compile_kernel
def _bisect_pools(
    sorted_values: Array, pool_starts: Array, pool_indices: Array, queries: Array, out: Array
) -> None:
    for index in range(len(queries)):
        low = pool_starts[pool_indices[index]]
        high = pool_starts[pool_indices[index] + 1]
        while low < high:
            middle = (low + high) // 2
            if sorted_values[middle] < queries[index]:
                low = middle + 1
            else:
                high = middle
        out[index] = low


def search_within_pools(
    sorted_values: Array, pool_starts: Array, pool_indices: Array | int, queries: Array
) -> Array:
    """Return the index in `sorted_values` at which each query would be inserted into its pool.

    The values are sorted within each pool. `pool_indices` may be 0 if there is only one.
    """
    if len(pool_starts) == 2:
        return np.searchsorted(sorted_values, queries)
    indices = np.empty(len(queries), np.intp)
    _bisect_pools(sorted_values, pool_starts, pool_indices, queries, indices)
    return indices


class EmpiricalSupport(NamedTuple):
    """The distinct observed values of each pool, in ascending order."""

    values: Array
    pool_starts: Array
    is_repeated: Array
    """Whether the value was observed more than once."""
    midpoints: Array
    """Between each value and the next. It is infinite for the last value of a pool."""
    minima: Array
    """By pool, as is `maxima`."""
    maxima: Array

    @classmethod
    def from_values(cls, values: Array, pool_starts: Array | None = None) -> Self:
        """Build the support of non-empty pools. By default, all values form one pool."""
        if pool_starts is None:
            pool_starts = np.array([0, len(values)])
        sorted_values = values.astype(float)
        for start, stop in pairwise(pool_starts):
            sorted_values[start:stop].sort()
        is_first = np.r_[True, sorted_values[1:] != sorted_values[:-1]]
        is_first[pool_starts[:-1]] = True
        first_indices = np.flatnonzero(is_first)
        distinct_values = sorted_values[first_indices]
        distinct_starts = np.searchsorted(first_indices, pool_starts)
        last_indices = distinct_starts[1:] - 1
        midpoints = (distinct_values + np.roll(distinct_values, -1)) / 2
        midpoints[last_indices] = np.inf
        return cls(
            values=distinct_values,
            pool_starts=distinct_starts,
            is_repeated=np.diff(first_indices, append=len(values)) > 1,
            midpoints=midpoints,
            minima=distinct_values[distinct_starts[:-1]],
            maxima=distinct_values[last_indices],
        )

    def clip_to_support(
        self, samples: Array, tolerances: Array, margins: Array, pool_indices: Array | int = 0
    ) -> Array:
        """Clip samples to the observed range, and round them to nearby repeated values.

        Args:
            samples: The values to restrict.
            tolerances: The largest distance by which each is moved to a repeated value.
            margins: For each, the extension of the range: downwards if negative, else upwards.
            pool_indices: Each sample's pool.
        """
        minima = self.minima[pool_indices]
        maxima = self.maxima[pool_indices]
        clipped = np.clip(samples, minima + np.minimum(margins, 0), maxima + np.maximum(margins, 0))
        nearest = search_within_pools(self.midpoints, self.pool_starts, pool_indices, clipped)
        # NumPy sorts NaN after the last midpoint.
        nearest = np.minimum(nearest, len(self.values) - 1)
        nearest_values = self.values[nearest]
        is_near = self.is_repeated[nearest] & (np.abs(nearest_values - clipped) <= tolerances)
        is_in_range = (clipped >= minima) & (clipped <= maxima)
        return np.where(is_near & is_in_range, nearest_values, clipped)


def compute_extrapolation_margin(extrapolation: Array, residual_std: Array) -> Array:
    """Return the signed distance by which a sample may leave the observed range.

    `extrapolation` is the signed distance of its mean from that range. A mean within one
    `residual_std` of the range may be due to noise, and has no margin. Further out the margin
    soon exceeds the distance, so that samples lie on both sides of their mean.
    """
    excess = np.maximum(np.abs(extrapolation) - residual_std, 0)
    return np.sign(extrapolation) * EXTRAPOLATION_MARGIN_FACTOR * excess
