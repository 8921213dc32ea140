"""One variable's model: a stacked ensemble of the factor model, a ridge regression and a forest."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.impute.chained.features import ColumnFeatures
from rankframe.impute.chained.folds import N_FOLDS
from rankframe.impute.chained.forest import Forest
from rankframe.impute.chained.hyperparameters import HYPERPARAMETERS
from rankframe.impute.chained.ridge import RidgeFit
from rankframe.impute.chained.stacking import IDENTITY_CALIBRATION, Calibration
from rankframe.impute.chained.target import Target

# The trees use only this many of the highest-ranked predictors.
MAX_TREE_PREDICTORS = 48


class ColumnPrediction(NamedTuple):
    """Predictions on the scale of `ColumnFeatures.transform`."""

    means: Array
    """Rows x outputs."""
    extrapolation: Array
    """The part of `means` that follows the regression out of the observed range."""
    leaves: Array
    """Trees x rows."""
    error_loadings: Array
    """Rows x standard normals: the regression's posterior error, for a noise variance of 1."""


@dataclass(frozen=True)
class ColumnModel:
    target: Target
    predictor_indices: Array
    """The selected predictors, from the highest-ranked down."""
    stacked_output_indices: Array
    """The outputs whose factor and ridge predictions are inputs of the trees."""
    ridge: RidgeFit
    output_bounds: tuple[Array, Array]
    """The minimum and the maximum of each output in training."""
    ridge_bounds: tuple[Array, Array]
    """Those of the regression's leave-one-out predictions."""
    quantization_step: float
    """The trees' inputs from the other estimators are rounded to multiples of this."""
    forest: Forest | None = None
    ensemble_weights: Array | None = None
    """Of the factor, the ridge and, if it was completed, the forest prediction. They apply to the
    predictions' deviations from the mean."""
    calibration: Calibration = IDENTITY_CALIBRATION
    r_squared: float = 0.0
    """On held-out cells."""
    extrapolation_weight: float = 1.0
    """The fraction of the regression's trend that is followed beyond the observed range."""

    @property
    def is_predictable(self) -> bool:
        return self.r_squared > HYPERPARAMETERS.min_predictable_r_squared

    def drop_unused_forest(self) -> ColumnModel:
        """Remove a forest that has no ensemble weight, and so serves only to find donors."""
        assert self.ensemble_weights is not None
        has_forest_weight = len(self.ensemble_weights) > 2
        return self if has_forest_weight else replace(self, forest=None)

    def clip_base_predictions(self, features: ColumnFeatures, ridge_means: Array) -> list[Array]:
        """Return the factor and the ridge prediction, within the observed range."""
        return list(np.clip([features.factor_prediction, ridge_means], *self.output_bounds))

    def build_tree_inputs(self, features: ColumnFeatures, base_predictions: list[Array]) -> Array:
        inputs = [features.predictors[:, self.predictor_indices[:MAX_TREE_PREDICTORS]]]
        for prediction in base_predictions:
            deviations = (prediction - self.ridge.intercept)[:, self.stacked_output_indices]
            inputs.append(np.round(deviations / self.quantization_step))
        # The clipping prevents an overflow of single precision.
        return np.ascontiguousarray(np.clip(np.hstack(inputs), -1e30, 1e30), np.float32)

    def combine_predictions(self, base_predictions: list[Array]) -> Array:
        """Return the weighted prediction, within the observed range or as valid probabilities."""
        assert self.ensemble_weights is not None
        mean = self.ridge.intercept
        weighted_predictions = zip(self.ensemble_weights, base_predictions, strict=False)
        combined = mean + sum(
            weight * (prediction - mean) for weight, prediction in weighted_predictions
        )
        if not self.target.family.has_categories:
            return np.clip(combined, *self.output_bounds)
        probabilities = np.clip(combined, 0, 1)
        if probabilities.shape[1] == 1:
            return probabilities
        return divide_or_default(probabilities, probabilities.sum(axis=1, keepdims=True), mean)

    def impute(self, features: ColumnFeatures) -> Array:
        """Return rows x outputs of calibrated point predictions, on the variable's scale."""
        means = self.predict(features).means
        calibrated = self.calibration.intercept + self.calibration.slope * means
        return features.inverse_transform(calibrated)

    def predict(
        self, features: ColumnFeatures, rng: np.random.Generator | None = None
    ) -> ColumnPrediction:
        """Predict from all trees or, with the `rng` of a draw, possibly from a random subset."""
        ridge = self.ridge.predict(features.predictors[:, self.predictor_indices])
        ridge_means = np.clip(ridge.means, *self.ridge_bounds)
        base_predictions = self.clip_base_predictions(features, ridge_means)
        _, clipped_ridge_means = base_predictions
        leaves = np.zeros((0, len(ridge_means)), int)
        if self.forest is not None:
            tree_inputs = self.build_tree_inputs(features, base_predictions)
            leaves = self.forest.find_leaves(tree_inputs, self._select_trees(self.forest, rng))
            base_predictions.append(self.forest.average_leaf_values(leaves))
        # No training row has a leverage above 1. Beyond that the regression is hardly informative.
        damping = 1 / np.maximum(ridge.leverage, 1)
        if self.target.family.has_categories:
            extrapolation = np.zeros_like(ridge_means)
        else:
            extrapolation = self.extrapolation_weight * (ridge.means - clipped_ridge_means)
            extrapolation *= damping**2
        means = self.combine_predictions(base_predictions) + extrapolation
        return ColumnPrediction(
            means, extrapolation, leaves, ridge.error_loadings * np.sqrt(damping)
        )

    def _select_trees(self, forest: Forest, rng: np.random.Generator | None) -> slice:
        """Select one tree of each fold where that is enough for a draw, and otherwise all."""
        # For a predictable numeric variable, the noise of a few trees would add to the draw's.
        if rng is None or (self.is_predictable and not self.target.family.has_categories):
            return slice(None)
        start = N_FOLDS * rng.integers(len(forest.root_indices) // N_FOLDS)
        return slice(start, start + N_FOLDS)
