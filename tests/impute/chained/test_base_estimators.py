"""The chained model's ridge regression and tree traversal against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import LeaveOneOut, PredefinedSplit, cross_val_predict
from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

from rankframe.impute.chained.folds import assign_row_folds
from rankframe.impute.chained.forest import Forest, fit_tree
from rankframe.impute.chained.hyperparameters import HYPERPARAMETERS
from rankframe.impute.chained.ridge import RIDGE_PENALTIES, fit_ridge
from rankframe.impute.chained.tree_kernels import BATCH_SIZE


@pytest.mark.parametrize("output_count", [1, 3])
def test_ridge_matches_ridge_cv(output_count):
    rng = np.random.default_rng(0)
    row_count = 60
    features = rng.normal(size=(row_count, 25)) * rng.lognormal(size=25) + 3
    standardized = features / features.std(axis=0)
    outputs = standardized @ rng.normal(size=(25, output_count))
    outputs += 3 * rng.normal(size=outputs.shape)
    ridge, leave_one_out, out_of_fold = fit_ridge(features, outputs)

    expected = RidgeCV(row_count * RIDGE_PENALTIES).fit(standardized, outputs)
    assert RIDGE_PENALTIES[0] < expected.alpha_ / row_count < RIDGE_PENALTIES[-1]
    expected_means = expected.predict(standardized).reshape(outputs.shape)
    np.testing.assert_allclose(ridge.predict(features).means, expected_means)
    for predictions, splitter in [
        (leave_one_out, LeaveOneOut()),
        (out_of_fold, PredefinedSplit(assign_row_folds(row_count))),
    ]:
        refitted = cross_val_predict(Ridge(expected.alpha_), standardized, outputs, cv=splitter)
        np.testing.assert_allclose(predictions, refitted.reshape(outputs.shape))


@pytest.mark.parametrize("new_row_count", [BATCH_SIZE - 1, 2 * BATCH_SIZE + 1])
@pytest.mark.parametrize("tree_class", [ExtraTreeRegressor, ExtraTreeClassifier])
def test_tree_traversal_matches_apply(tree_class, new_row_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 6)).astype(np.float32)
    new_features = rng.normal(size=(new_row_count, 6)).astype(np.float32)
    response = features[:, 0] * features[:, 1] + rng.normal(size=300)
    targets = response[:, None]
    if tree_class is ExtraTreeClassifier:
        response = np.digitize(response, [-0.5, 0.5])
        targets = np.eye(3)[response]
    forest = Forest.from_trees([fit_tree(features, targets, seed) for seed in range(4)])
    leaves = forest.find_leaves(new_features)

    options = {
        "min_samples_leaf": HYPERPARAMETERS.min_samples_leaf,
        "max_features": HYPERPARAMETERS.feature_fraction,
    }
    trees = [tree_class(**options, random_state=seed).fit(features, response) for seed in range(4)]
    assert min(tree.get_depth() for tree in trees) > 8
    expected_leaves = [tree.apply(new_features) for tree in trees]
    np.testing.assert_array_equal(leaves - forest.root_indices[:, None], expected_leaves)
    if tree_class is ExtraTreeClassifier:
        predictions = [tree.predict_proba(new_features) for tree in trees]
    else:
        predictions = [tree.predict(new_features)[:, None] for tree in trees]
    expected_means = np.mean(predictions, axis=0)
    np.testing.assert_allclose(forest.average_leaf_values(leaves), expected_means, atol=1e-6)
