"""Both sides of each size threshold of the chained model, on the same input.

A threshold that subsamples rows or predictors changes the imputations, but not their accuracy.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from rankframe.impute.chained.forest import Forest, fit_tree
from rankframe.impute.chained.hyperparameters import HYPERPARAMETERS

PACKAGE = "rankframe.impute.chained"
ROW_COUNT = 1200


@pytest.fixture(scope="module")
def complete():
    """A table in which only the trees can predict `product`. It has 6 irrelevant columns."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 8))).add_prefix("v")
    table["product"] = (1 + table["v0"]) * (1 + table["v1"]) + rng.normal(size=ROW_COUNT)
    return table


def impute_column(complete, column, **fit_options):
    """Mask every third value of `column`, and return its imputations."""
    missing_mask = np.arange(len(complete)) % 3 == 0
    table = complete.assign(**{column: complete[column].mask(missing_mask)})
    model = rf.Loris().fit(table, **fit_options)
    assert model.imputation_model_ == "chained"
    return model.impute()[column][missing_mask]


def compute_rms_error(imputed, complete):
    return np.sqrt(((imputed - complete[imputed.name]) ** 2).mean())


@pytest.fixture(scope="module")
def default_imputations(complete):
    return impute_column(complete, "product")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("training.MAX_TRAINING_ROWS", 900),
        ("training.MAX_ROWS_PER_TARGET", 600),
        ("column_training.MAX_ROWS_PER_TREE", 400),
        ("column_training.FOREST_ROW_BUDGET", 0),
        ("column_training.MAX_PREDICTORS", 4),
        ("column_model.MAX_TREE_PREDICTORS", 4),
    ],
)
def test_size_limit_preserves_accuracy(monkeypatch, complete, default_imputations, name, value):
    monkeypatch.setattr(f"{PACKAGE}.{name}", value)
    imputed = impute_column(complete, "product")

    assert not imputed.equals(default_imputations)
    expected_error = compute_rms_error(default_imputations, complete)
    # The best linear prediction has an error of sqrt(2).
    assert expected_error < 1.25
    assert compute_rms_error(imputed, complete) == pytest.approx(expected_error, rel=0.05)


def test_useful_forest_is_completed_in_high_dimension(monkeypatch, complete, default_imputations):
    monkeypatch.setattr(f"{PACKAGE}.column_training.HIGH_DIMENSION_THRESHOLD", 0)
    pd.testing.assert_series_equal(impute_column(complete, "product"), default_imputations)


def test_limit_of_stacked_outputs_preserves_accuracy(monkeypatch, complete):
    table = complete[["v0", "v1", "v2"]].assign(
        category=pd.qcut(complete["product"], 4, labels=list("abcd")).astype(str)
    )
    expected = impute_column(table, "category")
    monkeypatch.setattr(f"{PACKAGE}.column_training.MAX_STACKED_OUTPUTS", 2)
    imputed = impute_column(table, "category")

    categories = table["category"][imputed.index]
    expected_accuracy = (expected == categories).mean()
    assert not imputed.equals(expected)
    assert expected_accuracy > 0.4
    assert (imputed == categories).mean() == pytest.approx(expected_accuracy, abs=0.04)


def test_validation_subsample_selects_same_imputation_sources(monkeypatch):
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(60), 10)
    latent = rng.normal(size=600)
    table = pd.DataFrame(
        {
            "by_subject": 3 * rng.normal(size=60)[subjects] + rng.normal(size=600),
            "by_row": latent + 0.3 * rng.normal(size=600),
            "correlated": latent + 0.3 * rng.normal(size=600),
            "subject": subjects,
        }
    )
    expected = impute_column(table, "by_subject", row_groups="subject")
    monkeypatch.setattr(f"{PACKAGE}.subject_effects.MAX_VALIDATION_ROWS", 150)

    assert compute_rms_error(expected, table) < 1.2
    imputed = impute_column(table, "by_subject", row_groups="subject")
    pd.testing.assert_series_equal(imputed, expected)


def test_factor_model_imputes_below_min_observed_rows(monkeypatch):
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(200, 1))
    complete = latent + 0.3 * rng.normal(size=(200, 4))
    table = complete.copy()
    observed_count = HYPERPARAMETERS.min_observed_rows
    table[observed_count:, 0] = np.nan
    with_column_model = rf.Loris().fit(table)
    hyperparameters = replace(HYPERPARAMETERS, min_observed_rows=observed_count + 1)
    monkeypatch.setattr(f"{PACKAGE}.training.HYPERPARAMETERS", hyperparameters)
    without_column_model = rf.Loris().fit(table)

    assert len(with_column_model.imputer_.predictor.columns) == 1
    assert not without_column_model.imputer_.predictor.columns
    for model in (with_column_model, without_column_model):
        # The conditional standard deviation is 0.35, and the marginal one is 1.04.
        assert (model.impute() - complete)[observed_count:, 0].std() < 0.45


def test_classifier_and_regressor_fit_equally_accurate_forests(monkeypatch):
    rng = np.random.default_rng(0)
    features, new_features = rng.normal(size=(2, 400, 4)).astype(np.float32)
    indicators = np.eye(3, dtype=np.float32)[np.digitize(features[:, 0], [-0.5, 0.5])]

    def predict_probabilities():
        forest = Forest.from_trees([fit_tree(features, indicators, seed) for seed in range(40)])
        return forest.average_leaf_values(forest.find_leaves(new_features))

    from_classifier = predict_probabilities()
    monkeypatch.setattr(f"{PACKAGE}.forest.MAX_CLASSES_PER_ROW", 0)
    from_regressor = predict_probabilities()

    assert from_classifier.std() > 0.15
    assert np.abs(from_regressor - from_classifier).mean() < 0.04
