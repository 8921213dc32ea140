"""Prediction intervals from the quantiles of cross-validation residuals."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from rankframe.regression.tuning import Trial, Tuner

QUANTILE_PROBABILITIES = np.linspace(0, 1, 1001)
MIN_TAIL_PROBABILITY = QUANTILE_PROBABILITIES[1]


@dataclass(frozen=True)
class ResidualDistribution:
    """The distribution of each response's test residuals, in the units of the data."""

    quantiles: np.ndarray
    """At `QUANTILE_PROBABILITIES`, shape (1001, T)."""
    residual_counts: np.ndarray
    rmse: np.ndarray

    @classmethod
    def from_trial(cls, tuner: Tuner, trial: Trial, response_scale: np.ndarray) -> Self:
        tests = [fold.test for fold in tuner.folds]
        n_rows = sum(test.size.n_rows for test in tests)
        if sum(len(test.y) for test in tests) < n_rows:
            # The QR reduction of Dask input preserves only the sums of squares of the residuals.
            total_weight = sum(test.size.total_weight for test in tests)
            rmse = np.sqrt(trial.squared_errors.sum(axis=0) / total_weight)
            return cls.from_gaussian(rmse * response_scale, n_rows)
        weighted_residuals = np.concatenate(
            [
                tuner.compute_residuals(fold_index, estimate)
                for fold_index, estimate in enumerate(trial.estimates)
            ]
        )
        sqrt_weights = np.concatenate([test.sqrt_weights for test in tests])
        return cls.from_residuals(weighted_residuals / sqrt_weights[:, None], response_scale)

    @classmethod
    def from_gaussian(cls, rmse: np.ndarray, n_rows: int) -> Self:
        probabilities = QUANTILE_PROBABILITIES.clip(
            MIN_TAIL_PROBABILITY, QUANTILE_PROBABILITIES[-2]
        )
        quantiles = np.outer(special.ndtri(probabilities), rmse)
        return cls(quantiles, np.full(len(rmse), n_rows), rmse)

    @classmethod
    def from_residuals(cls, residuals: np.ndarray, response_scale: np.ndarray) -> Self:
        """Interpolate the order statistics of `residuals`, which are NaN where Y is missing."""
        ordered = np.sort(residuals, axis=0)
        counts = np.maximum((~np.isnan(ordered)).sum(axis=0), 1)
        # A new residual is below the k-th smallest of n with probability k / (n + 1).
        positions = np.clip(np.outer(QUANTILE_PROBABILITIES, counts + 1) - 1, 0, counts - 1)
        lower = np.take_along_axis(ordered, np.floor(positions).astype(int), axis=0)
        upper = np.take_along_axis(ordered, np.ceil(positions).astype(int), axis=0)
        quantiles = lower + (upper - lower) * (positions % 1)
        rmse = np.sqrt(np.nansum(ordered**2, axis=0) / counts)
        return cls(quantiles * response_scale, counts, rmse * response_scale)

    def compute_margins(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets from a prediction to its lower and its upper limit."""
        tail_probability = (1 - level) / 2
        index = int(tail_probability * (len(QUANTILE_PROBABILITIES) - 1) + 1e-9)
        # Beyond the extreme residuals, the quantiles are extrapolated by Student's t distribution.
        min_resolved = np.maximum(1 / (self.residual_counts + 1), MIN_TAIL_PROBABILITY)
        is_extrapolated = tail_probability < min_resolved - 1e-12
        t_margin = special.stdtrit(self.residual_counts, 1 - tail_probability) * self.rmse
        min_margin = np.where(is_extrapolated, t_margin, -np.inf)
        lower = np.minimum(self.quantiles[index], -min_margin)
        upper = np.maximum(self.quantiles[-1 - index], min_margin)
        return lower, upper
