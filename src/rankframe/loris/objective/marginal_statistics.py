"""Summary statistics of one column, and the bounds on its values that they suggest."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class BoundsHyperparameters:
    """Thresholds for inferring a column's bounds. All were chosen empirically."""

    max_rating_range: int = 10
    """An integer column whose range is at most this is a rating scale, bounded at both ends."""
    min_rating_observations: int = 50
    """With fewer observations, the ends of a rating scale may not have occurred yet."""
    min_point_mass_count: int = 3
    """An extreme value is a floor or a ceiling only if it occurs at least this many times."""
    min_point_mass_fraction: float = 0.02
    """A floor or a ceiling must also make up at least this fraction of the observations."""
    lower_bound_divisor: float = 10
    """Without a floor, a non-negative column's lower bound is its minimum divided by this."""
    proportion_maxima: tuple[int, ...] = (1, 100)
    """The upper bounds of proportions and of percentages."""
    proportion_proximity: float = 0.95
    """A non-negative, left-skewed column has such a bound if it exceeds this fraction of it."""


HYPERPARAMETERS = BoundsHyperparameters()


class MarginalStatistics(NamedTuple):
    """Statistics of a column's observed values, in their original units."""

    n_observed: int
    mean: float
    variance: float
    low: float
    """The minimum."""
    high: float
    """The maximum."""
    is_integer: bool
    skewness: float
    n_low: int
    """The number of values equal to the minimum."""
    n_high: int
    """The number of values equal to the maximum."""

    @property
    def inferred_bounds(self) -> tuple[float, float]:
        """The lower and upper bound that the observed values suggest. Either may be infinite."""
        is_rating_scale = (
            self.is_integer
            and 0 < self.high - self.low <= HYPERPARAMETERS.max_rating_range
            and self.n_observed >= HYPERPARAMETERS.min_rating_observations
        )
        if is_rating_scale:
            return self.low, self.high
        return self._infer_lower_bound(), self._infer_upper_bound()

    def _is_point_mass(self, frequency: int) -> bool:
        return (
            frequency >= HYPERPARAMETERS.min_point_mass_count
            and frequency >= HYPERPARAMETERS.min_point_mass_fraction * self.n_observed
        )

    def _infer_lower_bound(self) -> float:
        if self._is_point_mass(self.n_low):
            return self.low
        if self.low < 0:
            return -np.inf
        bound = self.low / HYPERPARAMETERS.lower_bound_divisor
        if self.is_integer:
            # Positive integers must not round to 0.
            return max(bound, min(self.low, 1))
        return bound

    def _infer_upper_bound(self) -> float:
        if self._is_point_mass(self.n_high):
            return self.high
        if self.low >= 0 and self.skewness < 0:
            for maximum in HYPERPARAMETERS.proportion_maxima:
                if HYPERPARAMETERS.proportion_proximity * maximum < self.high <= maximum:
                    return maximum
        return np.inf
