"""Loris as a scikit-learn transformer: new rows, pipelines and shipped models."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import rankframe as rf
from tests.loris.samples import (
    assert_observed_preserved,
    create_untuned_model,
    mask_at_random,
    simulate_measurements,
    simulate_people,
    simulate_survey,
)

COUNTS, SITES, _ = simulate_survey()


@estimator_checks.parametrize_with_checks([rf.Loris()])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_polars,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
    ],
)
def test_scikit_learn_output_checks(check):
    """Its check of pandas output assumes that a frame comes back as an array by default."""
    check("Loris", create_untuned_model())


@pytest.mark.parametrize("table", [COUNTS, mask_at_random(simulate_people())])
def test_set_output_keeps_labels_and_types(table):
    model = create_untuned_model().set_output(transform="pandas")
    assert_observed_preserved(table, model.fit_transform(table))
    assert_observed_preserved(table, model.transform(table.iloc[:, ::-1]))
    imputed = model.set_output(transform="polars").transform(table)
    assert imputed.columns == list(map(str, table.columns))
    assert imputed.null_count().sum_horizontal().item() == 0


def test_polars_columns_are_matched_by_name():
    table = pl.from_pandas(mask_at_random(simulate_people()))
    model = create_untuned_model().fit(table)
    assert model.transform(table.select(table.columns[::-1])).equals(model.transform(table))


@pytest.mark.parametrize("table", [COUNTS, mask_at_random(simulate_measurements())])
def test_transform_of_training_rows_matches_impute(table):
    model = rf.Loris(tol=1e-7).fit(table)
    assert model.interaction_.rank
    np.testing.assert_allclose(model.transform(table), model.impute(), rtol=0.02, atol=0.01)
    np.testing.assert_allclose(model.transform(table[3:4]), model.transform(table)[3:4], rtol=1e-3)


def test_column_that_was_complete_is_predicted_in_new_rows():
    truth = simulate_people(400)
    model = rf.Loris().fit(truth[:300])
    new = truth[300:]
    imputed = model.transform(new.assign(height=np.nan, sex=None))
    assert np.corrcoef(imputed["height"], new["height"])[0, 1] > 0.75
    assert (imputed["sex"] == new["sex"]).mean() > 0.75


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("missing_value", [None, np.nan])
def test_single_record_without_dtypes_is_imputed(frame_class, missing_value):
    model = create_untuned_model().fit(simulate_people())
    record = dict.fromkeys(simulate_people().columns, missing_value) | {"height": 195}
    imputed = model.transform(frame_class([record]))
    assert [imputed[name][0] for name in ("sex", "grade", "smokes")] == ["M", "high", True]
    assert missing_value is not None or imputed["children"][0] % 1 == 0
    assert imputed["income"][0] > simulate_people()["income"].median()


def test_category_absent_from_new_rows_can_be_imputed():
    model = create_untuned_model().fit(simulate_people())
    new = simulate_people().nlargest(2, "height").assign(region=pd.Categorical([None, "west"]))
    assert model.transform(new)["region"].tolist() == ["east", "west"]


def test_invalid_new_rows_raise_input_error():
    table = simulate_people()
    model = create_untuned_model().fit(table)
    for new, message in (
        (table.assign(height="tall"), "column 'height': 'tall' is not a number"),
        (table.drop(columns="sex"), "Missing: 'sex'"),
    ):
        with pytest.raises(rf.InputError, match=message):
            model.transform(new)


def test_unknown_category_is_kept_and_treated_as_missing():
    table = simulate_people()
    model = rf.Loris().fit(table)
    new = table.assign(height=np.nan)[:5]
    unseen, unknown = (model.transform(new.assign(sex=level)) for level in ("X", None))
    assert (unseen["sex"] == "X").all()
    np.testing.assert_allclose(unseen["height"], unknown["height"])
    model = create_untuned_model().fit(COUNTS[:30], row_covariates=SITES)
    unseen, unknown = (
        model.transform(COUNTS[30:], row_covariates=SITES.assign(habitat=x)) for x in ("bog", None)
    )
    pd.testing.assert_frame_equal(unseen, unknown)


def test_new_rows_require_training_side_information():
    model = create_untuned_model().fit(COUNTS[:30], row_covariates=SITES, offset=1.0)
    blank = COUNTS[30:] * np.nan
    imputed = model.transform(blank, row_covariates=SITES, offset=1.0)
    assert np.corrcoef(np.log(imputed[2001]), SITES["area"][30:])[0, 1] > 0.9
    for fit_arguments, message in (
        ({"offset": 1.0}, "row covariates 'area', 'habitat'. Pass them"),
        ({"row_covariates": SITES}, "fitted with an offset"),
    ):
        with pytest.raises(rf.InputError, match=message):
            model.transform(blank, **fit_arguments)


def test_group_column_name_applies_to_new_rows():
    table = mask_at_random(simulate_people())
    model = create_untuned_model(tol=1e-7).fit(table, row_groups="grade")
    np.testing.assert_allclose(model.transform(table)["height"], model.impute()["height"], atol=0.1)


def test_category_probabilities_agree_with_imputed_values():
    table = mask_at_random(simulate_people())
    model = rf.Loris().fit(table)
    for name in ("sex", "region", "grade"):
        probabilities = model.predict_levels(name)
        missing_mask = table[name].isna()
        np.testing.assert_allclose(probabilities.sum(axis=1), 1)
        assert list(probabilities[missing_mask].idxmax(axis=1)) == list(
            model.impute()[name][missing_mask]
        )


@pytest.mark.parametrize("table", [COUNTS, mask_at_random(simulate_people())])
def test_pickled_or_cloned_model_gives_identical_results(table):
    model = rf.Loris().fit(table)
    draw = model.sample(1)[0]
    for other in (pickle.loads(pickle.dumps(model)), clone(model).fit(table)):
        pd.testing.assert_frame_equal(other.impute(), model.impute())
        pd.testing.assert_frame_equal(other.sample(1)[0], draw)


@pytest.mark.parametrize("is_counts", [True, False])
def test_stripped_model_holds_no_training_rows(is_counts):
    counts, sites, _ = simulate_survey(1500)
    table = counts if is_counts else mask_at_random(simulate_people(1500)).set_axis(sites.index)
    table.loc["s777"] = np.nan
    model = rf.Loris().fit(table, row_covariates=sites)
    stored = pickle.dumps(model.strip())
    assert b"s777" not in stored
    if is_counts:
        assert len(stored) < 25_000
    else:
        schema = model.imputer_.encoder.schema
        heights = table["height"].dropna().sort_values().to_numpy()[1:-1]
        (variable,) = (v for v in schema.variables if v.name == "height")
        for values in (heights, (heights - variable.centre) / variable.scale):
            assert not any(value.tobytes() in stored for value in values)
    stripped = pickle.loads(stored)
    pd.testing.assert_frame_equal(
        stripped.transform(table[:9], row_covariates=sites),
        model.transform(table[:9], row_covariates=sites),
    )
    assert "1,500 rows" in stripped.summary()
    with pytest.raises(rf.InputError, match="stripped"):
        stripped.impute()
    assert model.impute().shape == table.shape


def test_parallel_grid_search_selects_the_interaction():
    truth = simulate_measurements(120)
    search = GridSearchCV(
        make_pipeline(rf.Loris(), LinearRegression()),
        {"loris__interaction_penalty": [np.inf, 2.0]},
        cv=3,
        n_jobs=2,
        error_score="raise",
    ).fit(mask_at_random(truth, 0.4), truth.sum(axis=1))
    assert search.best_params_ == {"loris__interaction_penalty": 2.0}
