"""The ensemble weights of the base estimators, and the calibration of log-scale predictions."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.nonnegative import solve_nonnegative_quadratic
from rankframe.impute.chained.hyperparameters import HYPERPARAMETERS
from rankframe.loris.solvers.rows import append_ones_column


def compute_r_squared(outputs: Array, predictions: Array) -> float:
    """Return the fraction of the variance that is explained, or 0 for constant outputs."""
    residual_squares = ((outputs - predictions) ** 2).sum()
    total_squares = ((outputs - outputs.mean(axis=0)) ** 2).sum()
    return 1 - float(divide_or_default(residual_squares, total_squares, 1.0))


def fit_ensemble_weights(
    predictions: list[Array], outputs: Array, out_of_bag_noise: float = 0
) -> Array:
    """Stack by non-negative least squares, with a Gaussian prior around equal weights.

    Args:
        predictions: Each base estimator's held-out predictions, as rows x outputs.
        outputs: The observed values. The weights apply to deviations from their mean.
        out_of_bag_noise: The part of the last prediction's sum of squares that is due to its using
            only a few trees. An imputation uses all trees, so this part is removed.
    """
    mean = outputs.mean(axis=0)
    design = np.array([(prediction - mean).ravel() for prediction in predictions])
    response = (outputs - mean).ravel()
    gram = design @ design.T
    right_hand_side = design @ response
    least_squares_weights, *_ = np.linalg.lstsq(gram, right_hand_side)
    residual_variance = ((response - least_squares_weights @ design) ** 2).mean()
    prior_precision = residual_variance / HYPERPARAMETERS.ensemble_weight_prior_std**2
    # This is the last prediction's sum of squares after a regression on the others.
    unique_squares = divide_or_default(1, np.linalg.pinv(gram)[-1, -1])
    gram[-1, -1] -= min(out_of_bag_noise, HYPERPARAMETERS.max_noise_correction * unique_squares)
    estimator_count = len(predictions)
    return solve_nonnegative_quadratic(
        gram + prior_precision * np.eye(estimator_count),
        right_hand_side + prior_precision / estimator_count,
    )


class Calibration(NamedTuple):
    """The linear map from the predicted mean of a logarithm to the logarithm of the mean."""

    intercept: float
    slope: float


IDENTITY_CALIBRATION = Calibration(intercept=0.0, slope=1.0)


def fit_calibration(log_values: Array, log_predictions: Array) -> Calibration:
    """Fit a Poisson regression, after which the predictions have the observed values' total."""
    design = append_ones_column(log_predictions[:, None])[:, ::-1]
    max_deviation = HYPERPARAMETERS.max_calibration_slope_deviation
    values = np.exp(log_values)
    log_total = logsumexp(log_values)
    intercept, slope = IDENTITY_CALIBRATION
    for _ in range(HYPERPARAMETERS.calibration_iterations):
        intercept += log_total - logsumexp(design @ [intercept, slope])
        means = np.exp(design @ [intercept, slope])
        newton_step, *_ = np.linalg.lstsq(design.T * means @ design, design.T @ (values - means))
        _, slope_step = newton_step
        slope = np.clip(slope + slope_step, 1 - max_deviation, 1 + max_deviation)
    return Calibration(intercept + log_total - logsumexp(design @ [intercept, slope]), slope)
