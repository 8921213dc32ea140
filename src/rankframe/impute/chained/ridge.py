"""Ridge regression, with its penalty selected by leave-one-out cross-validation."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from rankframe._linalg.arrays import Array
from rankframe.impute.chained.folds import iter_fold_masks
from rankframe.impute.chained.hyperparameters import HYPERPARAMETERS
from rankframe.loris.solvers.rows import append_ones_column

RIDGE_PENALTIES = np.array(HYPERPARAMETERS.ridge_penalties)


class RidgePrediction(NamedTuple):
    means: Array
    """Rows x outputs."""
    error_loadings: Array
    """Rows x standard normals: the means' posterior error, for a noise variance of 1."""
    leverage: Array
    """Rows x 1."""


class RidgeFit(NamedTuple):
    feature_means: Array
    coefficients: Array
    """Features x outputs."""
    intercept: Array
    """The mean of each output."""
    covariance_root: Array
    """Of the coefficients and, in the last row, the intercept, for a noise variance of 1."""

    def predict(self, features: Array) -> RidgePrediction:
        centred = features - self.feature_means
        error_loadings = append_ones_column(centred) @ self.covariance_root
        leverage = (error_loadings**2).sum(axis=1)[:, None]
        return RidgePrediction(
            centred @ self.coefficients + self.intercept, error_loadings, leverage
        )


def fit_ridge(features: Array, outputs: Array) -> tuple[RidgeFit, Array, Array]:
    """Return the fit, its leave-one-out predictions and its out-of-fold predictions.

    Trees must be trained on the last. They could recover a row's value from its leave-one-out
    prediction, as they could from the mean of all other rows.
    """
    row_count = len(features)
    feature_means = features.mean(axis=0)
    intercept = outputs.mean(axis=0)
    features = features - feature_means
    outputs = outputs - intercept
    # In the principal components of the standardised features, every penalty has a diagonal system.
    gram = features.T @ features
    scales = np.sqrt(np.diag(gram) / row_count)
    eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(scales, scales))
    directions = eigenvectors / scales[:, None]
    scores = features @ directions
    right_hand_sides = scores.T @ outputs
    # These two have one row per penalty.
    inverse_diagonals = 1 / (np.maximum(eigenvalues, 0) + row_count * RIDGE_PENALTIES[:, None])
    one_minus_leverage = np.maximum(1 - 1 / row_count - inverse_diagonals @ (scores**2).T, 1e-6)

    def compute_leave_one_out_residuals(penalty_index: int) -> Array:
        fitted = scores @ (right_hand_sides * inverse_diagonals[penalty_index, :, None])
        return (outputs - fitted) / one_minus_leverage[penalty_index, :, None]

    best_index = min(
        range(len(RIDGE_PENALTIES)),
        key=lambda index: (compute_leave_one_out_residuals(index) ** 2).sum(),
    )
    inverse_diagonal = inverse_diagonals[best_index]
    coefficients = directions @ (right_hand_sides * inverse_diagonal[:, None])
    covariance_root = block_diag(directions * np.sqrt(inverse_diagonal), row_count**-0.5)
    out_of_fold = _predict_out_of_fold(scores, outputs, 1 / inverse_diagonal, right_hand_sides)
    return (
        RidgeFit(feature_means, coefficients, intercept, covariance_root),
        outputs + intercept - compute_leave_one_out_residuals(best_index),
        out_of_fold + intercept,
    )


def _predict_out_of_fold(
    scores: Array, outputs: Array, diagonal: Array, right_hand_sides: Array
) -> Array:
    """Refit without each fold, by subtracting it from the diagonal normal equations of all rows."""
    row_count, output_count = outputs.shape
    design = append_ones_column(scores)
    full_matrix = np.diag(np.r_[diagonal, row_count])
    full_right_hand_sides = np.vstack([right_hand_sides, np.zeros(output_count)])
    predictions = np.empty(outputs.shape)
    for fold_mask in iter_fold_masks(row_count):
        fold_design = design[fold_mask]
        coefficients = np.linalg.solve(
            full_matrix - fold_design.T @ fold_design,
            full_right_hand_sides - fold_design.T @ outputs[fold_mask],
        )
        predictions[fold_mask] = fold_design @ coefficients
    return predictions
