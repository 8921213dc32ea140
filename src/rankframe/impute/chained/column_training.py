"""Training of one variable's stacked model, with held-out predictions for its training rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.impute.chained.column_model import ColumnModel
from rankframe.impute.chained.features import ColumnFeatures
from rankframe.impute.chained.folds import N_FOLDS, assign_row_folds
from rankframe.impute.chained.forest import Forest, Tree, fit_tree
from rankframe.impute.chained.hyperparameters import HYPERPARAMETERS
from rankframe.impute.chained.ridge import fit_ridge
from rankframe.impute.chained.stacking import (
    compute_r_squared,
    fit_calibration,
    fit_ensemble_weights,
)
from rankframe.impute.chained.target import Target

# The regression uses only this many of the highest-ranked predictors.
MAX_PREDICTORS = 120
# The trees receive the other estimators' predictions of only this many of the commonest categories.
MAX_STACKED_OUTPUTS = 8
# A tree is fitted on a random subsample of at most this many rows.
MAX_ROWS_PER_TREE = 2500
# The number of trees is this over the number of rows, between `min_trees` and `max_trees`.
FOREST_ROW_BUDGET = 50_000
# With more predictors, trees are expensive and seldom help, so their gain must be significant.
HIGH_DIMENSION_THRESHOLD = 80


class HeldOutPrediction(NamedTuple):
    """The predictions for a model's training rows, each made as if the row had been left out."""

    means: Array
    """Rows x outputs."""
    leaves: Array
    """Trees x rows."""


def _screen_predictors(features: ColumnFeatures, outputs: Array) -> Array:
    """Return the indices of the non-constant predictors, ranked by correlation with the outputs."""
    predictors = features.predictors - features.predictors.mean(axis=0)
    outputs = outputs - outputs.mean(axis=0)
    norms = np.sqrt((predictors * predictors).sum(axis=0))
    root_row_count = np.sqrt(len(predictors))
    correlations = divide_or_default(
        np.linalg.norm(predictors.T @ outputs, axis=1), norms * np.linalg.norm(outputs)
    )
    is_eligible = norms > 1e-9 * root_row_count
    indicator_z_scores = correlations[: features.n_indicators] * root_row_count
    is_eligible[: features.n_indicators] &= (
        indicator_z_scores > HYPERPARAMETERS.min_indicator_z_score
    )
    # The mean absolute deviation over the standard deviation is near 0 for a rare indicator.
    densities = divide_or_default(np.abs(predictors).sum(axis=0), norms * root_row_count)
    priorities = correlations + HYPERPARAMETERS.density_bonus * densities
    order = np.argsort(-priorities[is_eligible], kind="stable")
    return np.flatnonzero(is_eligible)[order][:MAX_PREDICTORS]


def _fit_trees(
    inputs: Array, outputs: Array, tree_count: int, rng: np.random.Generator
) -> list[Tree]:
    """Fit trees of which the k-th leaves out fold k modulo `N_FOLDS`."""
    folds = assign_row_folds(len(outputs))
    trees = []
    for tree_index in range(tree_count):
        rows = np.flatnonzero(folds != tree_index % N_FOLDS)
        if len(rows) > MAX_ROWS_PER_TREE:
            rows = rng.choice(rows, MAX_ROWS_PER_TREE, replace=False)
        # In single precision, a change of unit does not break ties between splits differently.
        targets = outputs[rows].astype(np.float32)
        trees.append(fit_tree(inputs[rows], targets, int(rng.integers(2**31))))
    return trees


def _predict_out_of_bag(forest: Forest, leaves: Array) -> tuple[Array, float]:
    """Average the trees that left out each row's fold.

    Returns:
        Rows x outputs of means, and their excess sum of squares over the means of all trees.
    """
    tree_count, row_count = leaves.shape
    folds = assign_row_folds(row_count)
    out_of_bag_leaves = leaves.reshape(-1, N_FOLDS, row_count)[:, folds, np.arange(row_count)]
    out_of_bag_count = len(out_of_bag_leaves)
    means = forest.average_leaf_values(out_of_bag_leaves)
    sum_of_squares = sum(
        ((forest.nodes.values[tree_leaves] - means) ** 2).sum() for tree_leaves in out_of_bag_leaves
    )
    tree_variance = sum_of_squares / max(out_of_bag_count - 1, 1)
    return means, tree_variance * (1 / out_of_bag_count - 1 / tree_count)


def _should_complete_forest(
    outputs: Array, linear_means: Array, tree_means: Array, predictor_count: int
) -> bool:
    """Whether the first trees explain enough of the residuals of the other two estimators."""
    residuals = outputs - linear_means
    gains = ((tree_means - linear_means) * residuals).sum(axis=1)
    standard_error = np.linalg.norm(gains)
    if predictor_count <= HIGH_DIMENSION_THRESHOLD:
        gain_bound = gains.sum() + standard_error
    else:
        gain_bound = gains.sum() - standard_error
    return gain_bound > HYPERPARAMETERS.min_forest_gain * (residuals**2).sum()


def _get_tree_count(row_count: int) -> int:
    """Return the size of a full forest, which is a multiple of `N_FOLDS`."""
    affordable_count = FOREST_ROW_BUDGET // row_count
    tree_count = min(max(affordable_count, HYPERPARAMETERS.min_trees), HYPERPARAMETERS.max_trees)
    return tree_count - tree_count % N_FOLDS


def _add_forest(
    model: ColumnModel,
    inputs: Array,
    outputs: Array,
    base_predictions: list[Array],
    rng: np.random.Generator,
) -> tuple[ColumnModel, HeldOutPrediction]:
    """Fit one tree per fold and, if those help, the full forest and its ensemble weight."""
    trees = _fit_trees(inputs, outputs, N_FOLDS, rng)
    forest = Forest.from_trees(trees)
    leaves = forest.find_leaves(inputs)
    linear_means = model.combine_predictions(base_predictions)
    tree_means, _ = _predict_out_of_bag(forest, leaves)
    if not _should_complete_forest(outputs, linear_means, tree_means, len(model.predictor_indices)):
        return replace(model, forest=forest), HeldOutPrediction(linear_means, leaves)

    trees += _fit_trees(inputs, outputs, _get_tree_count(len(outputs)) - N_FOLDS, rng)
    forest = Forest.from_trees(trees)
    leaves = forest.find_leaves(inputs)
    tree_means, out_of_bag_noise = _predict_out_of_bag(forest, leaves)
    predictions = [*base_predictions, tree_means]
    weights = fit_ensemble_weights(predictions, outputs, out_of_bag_noise)
    model = replace(model, forest=forest, ensemble_weights=weights)
    return model, HeldOutPrediction(model.combine_predictions(predictions), leaves)


def fit_column_model(
    target: Target, features: ColumnFeatures, outputs: Array, seed: list[int]
) -> tuple[ColumnModel, HeldOutPrediction]:
    """Fit the ensemble to rows x `outputs`, whose rows are in random order."""
    predictor_indices = _screen_predictors(features, outputs)
    ridge, leave_one_out, out_of_fold = fit_ridge(
        features.predictors[:, predictor_indices], outputs
    )
    residual_std = min(
        (outputs - leave_one_out).std(), (outputs - features.factor_prediction).std()
    )
    model = ColumnModel(
        target=target,
        predictor_indices=predictor_indices,
        stacked_output_indices=np.argsort(-ridge.intercept)[:MAX_STACKED_OUTPUTS],
        ridge=ridge,
        output_bounds=(outputs.min(axis=0), outputs.max(axis=0)),
        ridge_bounds=(leave_one_out.min(axis=0), leave_one_out.max(axis=0)),
        quantization_step=HYPERPARAMETERS.quantization_fraction * residual_std or 1.0,
    )
    base_predictions = model.clip_base_predictions(features, leave_one_out)
    model = replace(model, ensemble_weights=fit_ensemble_weights(base_predictions, outputs))
    inputs = model.build_tree_inputs(features, model.clip_base_predictions(features, out_of_fold))
    rng = np.random.default_rng(seed)
    model, held_out = _add_forest(model, inputs, outputs, base_predictions, rng)

    # A regression that misses part of the relation within the range is unreliable beyond it.
    r_squared = max(compute_r_squared(outputs, held_out.means), 0)
    ridge_r_squared = max(compute_r_squared(outputs, leave_one_out), 0)
    linear_fraction = min(float(divide_or_default(ridge_r_squared, r_squared)), 1)
    extrapolation_weight = linear_fraction**HYPERPARAMETERS.extrapolation_exponent
    model = replace(model, r_squared=r_squared, extrapolation_weight=extrapolation_weight)
    if not np.isnan(features.log_origin):
        model = replace(model, calibration=fit_calibration(outputs[:, 0], held_out.means[:, 0]))
    return model, held_out
