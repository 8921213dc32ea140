"""Predictive mean matching with local residual draws, for numeric variables.

A missing value's candidate donors are training rows from the same leaves of the forest. The donor
is a candidate whose held-out prediction is near the missing value's. If the two predictions match
within a caliper, the sample is the donor's prediction plus its residual, which is its observed
value, as in classical predictive mean matching. Otherwise it is the missing value's prediction plus
that residual. In both cases the residual is rescaled to the missing value's residual variance.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from rankframe._linalg.arrays import Array, hash_to_uniform
from rankframe.impute.chained.column_model import ColumnPrediction
from rankframe.impute.chained.features import ColumnFeatures, detect_point_masses
from rankframe.impute.chained.hyperparameters import HYPERPARAMETERS
from rankframe.impute.chained.training import ColumnFit
from rankframe.impute.empirical_support import EmpiricalSupport, compute_extrapolation_margin

# The search grid for the fraction of the mean residual variance that is constant, and so remains
# when the rest of the row is known.
CONSTANT_VARIANCE_FRACTIONS = np.r_[np.geomspace(1e-5, 0.1, 9), 0.2, 0.4, 0.6, 0.8, 1]


class VarianceFunction(NamedTuple):
    """The residual variance, as a linear function of `ColumnFeatures.variance_predictor`."""

    intercept: float
    slope: float

    @classmethod
    def from_residuals(cls, residuals: Array, variance_predictor: Array) -> Self:
        """Return the flattest function whose Gaussian likelihood is near the maximum."""
        intercepts = CONSTANT_VARIANCE_FRACTIONS
        slopes = (1 - intercepts) / (variance_predictor.mean() + 1e-300)
        relative_variances = intercepts[:, None] + slopes[:, None] * variance_predictor
        scales = (residuals**2 / relative_variances).mean(axis=1) + 1e-300
        deviances = len(residuals) * np.log(scales) + np.log(relative_variances).sum(axis=1)
        is_acceptable = deviances <= deviances.min() + HYPERPARAMETERS.variance_deviance_tolerance
        flattest = np.flatnonzero(is_acceptable)[-1]
        return cls(intercepts[flattest] * scales[flattest], slopes[flattest] * scales[flattest])

    def compute_std(self, variance_predictor: Array) -> Array:
        return np.sqrt(self.intercept + self.slope * variance_predictor)


@dataclass(frozen=True)
class PredictiveMeanMatcher:
    """The donors of one numeric variable, which are its model's training rows."""

    donor_means: Array
    """Their held-out predictions, on the scale of `ColumnFeatures.transform`."""
    standardized_residuals: Array
    """Their held-out residuals, over the standard deviation from `variance_function`."""
    donor_values: Array
    """Their observed values."""
    is_point_mass: Array
    """Whether many donors share the value, as with 0 or a top code."""
    donor_indices: Array
    """The donors, sorted by tree and leaf."""
    pool_ranges: Array
    """Nodes x (start, stop): each node's pool in `donor_indices`."""
    variance_function: VarianceFunction
    max_residual_std: float
    """The residual standard deviation of a row with no observed value."""
    support: EmpiricalSupport

    @classmethod
    def from_column_fit(cls, fit: ColumnFit) -> Self:
        forest = fit.model.forest
        assert forest is not None
        residuals = (fit.outputs - fit.held_out.means)[:, 0]
        variance_function = VarianceFunction.from_residuals(residuals, fit.variance_predictor)
        residual_stds = variance_function.compute_std(fit.variance_predictor)
        donor_indices, pool_ranges = forest.build_donor_pools(
            fit.held_out.leaves, HYPERPARAMETERS.min_pool_size
        )
        return cls(
            donor_means=fit.held_out.means[:, 0],
            standardized_residuals=residuals / residual_stds,
            donor_values=fit.values,
            is_point_mass=detect_point_masses(fit.values),
            donor_indices=donor_indices,
            pool_ranges=pool_ranges,
            variance_function=variance_function,
            max_residual_std=max(fit.outputs.std(), residual_stds.max()),
            support=EmpiricalSupport.from_values(fit.values),
        )

    def draw(
        self,
        features: ColumnFeatures,
        prediction: ColumnPrediction,
        coefficient_errors: Array,
        bootstrap_seed: int,
        rng: np.random.Generator,
    ) -> Array:
        """Draw rows x 1 of values by predictive mean matching.

        Args:
            features: Those of the rows to impute.
            prediction: The model's prediction from them.
            coefficient_errors: Rows x 1: the change of each mean under this imputation's draw of
                the regression coefficients, for a noise variance of 1.
            bootstrap_seed: Determines the donors' weights. All rows of an imputation share it.
            rng: The source of the rows' independent random numbers.
        """
        candidates = self._draw_candidates(prediction.leaves, rng)
        residual_std = self.variance_function.compute_std(features.variance_predictor)
        residual_std = np.minimum(residual_std, self.max_residual_std)
        candidate_variance = (self.standardized_residuals[candidates] ** 2).mean(axis=0)
        local_std = residual_std * np.sqrt(candidate_variance)
        mean_errors = local_std * coefficient_errors[:, 0]
        means = prediction.means[:, 0] + mean_errors

        # Donors lie within the observed range, so they are matched without the extrapolation.
        extrapolation = prediction.extrapolation[:, 0]
        caliper = HYPERPARAMETERS.matching_caliper * residual_std
        distances = self.donor_means[candidates] - (means - extrapolation)
        # Each imputation gives the donors new exponential weights: this is a Bayesian bootstrap.
        weights = -np.log1p(-hash_to_uniform(candidates, bootstrap_seed)) + 1e-12
        donor_scores = (np.abs(distances) + caliper) / weights
        selection = donor_scores.argmin(axis=0), np.arange(len(means))
        donors = candidates[selection]
        differences = distances[selection] + mean_errors
        matched_means = means + np.where(np.abs(differences) < caliper, differences, 0)
        samples = matched_means + residual_std * self.standardized_residuals[donors]

        margins = compute_extrapolation_margin(extrapolation, residual_std)
        return self._restrict_to_support(features, samples, local_std, margins, donors)[:, None]

    def _draw_candidates(self, leaves: Array, rng: np.random.Generator) -> Array:
        """Return candidates x rows of donors, each uniform in the row's pool of a random tree."""
        tree_count, row_count = leaves.shape
        trees = rng.integers(tree_count, size=(HYPERPARAMETERS.candidate_count, row_count))
        starts, stops = np.moveaxis(self.pool_ranges[leaves[trees, np.arange(row_count)]], 2, 0)
        offsets = (rng.random(starts.shape) * (stops - starts)).astype(int)
        return self.donor_indices[starts + offsets]

    def _restrict_to_support(
        self,
        features: ColumnFeatures,
        samples: Array,
        local_std: Array,
        margins: Array,
        donors: Array,
    ) -> Array:
        """Convert transformed samples to values that the variable can take."""

        def to_values(transformed: Array) -> Array:
            return features.inverse_transform(transformed[:, None])[:, 0]

        values = to_values(samples)
        tolerances = to_values(samples + local_std) - values
        minimum, maximum = self.support.values[[0, -1]]
        if features.baseline is not None:
            # On the log scale, or relative to a subject's other rows, any value is plausible.
            distances_from_range = values - np.clip(values, minimum, maximum)
            return self.support.clip_to_support(values, tolerances, distances_from_range)
        is_out_of_range = (values < minimum) | (values > maximum)
        takes_donor_value = (margins == 0) & (self.is_point_mass[donors] | is_out_of_range)
        clipped = self.support.clip_to_support(values, tolerances, margins)
        return np.where(takes_donor_value, self.donor_values[donors], clipped)
