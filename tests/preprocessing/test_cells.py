"""Tables stored as their observed cells, and predictions for selected cells."""

import tracemalloc

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import rankframe as rf
from rankframe.preprocessing.cells import to_dense_rows
from tests.loris.samples import (
    create_untuned_model,
    mask_at_random,
    simulate_measurements,
    simulate_people,
    simulate_survey,
)

COUNTS, SITES, _ = simulate_survey()
RECORDS = COUNTS.rename_axis(columns="year").stack().dropna().rename("count").reset_index()


def build_cells(records, **options):
    return rf.Cells.from_long(records, "site", "year", "count", **options)


@pytest.mark.parametrize("convert_frame", [pd.DataFrame, pl.from_pandas])
def test_long_and_wide_formats_give_the_same_imputation(convert_frame):
    shuffled_records = RECORDS.sample(frac=1, random_state=0)
    weights = pd.Series(np.linspace(1, 2, len(RECORDS)))
    wide_weights = RECORDS.assign(weight=weights).pivot(
        index="site", columns="year", values="weight"
    )
    model = create_untuned_model(tol=1e-8)
    expected = model.fit_transform(COUNTS, row_covariates=SITES, weights=wide_weights)
    imputed = model.fit_transform(
        build_cells(convert_frame(shuffled_records)),
        row_covariates=SITES,
        weights=weights[shuffled_records.index],
    )
    np.testing.assert_allclose(imputed.loc[COUNTS.index], expected, rtol=1e-3)


@pytest.mark.parametrize(("duplicates", "expected"), [("sum", 10), ("mean", 5), ("max", 7)])
def test_duplicate_cells_are_rejected_unless_aggregated(duplicates, expected):
    records = pd.DataFrame(
        {"site": "a", "year": [2001, 2002, 2001, 2002], "count": [3, 1, 7, None]}
    )
    with pytest.raises(rf.InputError, match="Site 'a', year 2001 is given more than once"):
        build_cells(records)
    table = build_cells(records, duplicates=duplicates).to_frame()
    assert table.loc["a"].tolist() == [expected, 1]


@pytest.mark.parametrize("rows", [[0, 1], [1, 0], [0, 0]], ids=["sorted", "unsorted", "duplicate"])
def test_invalid_duplicates_option_is_rejected_for_any_cells(rows):
    with pytest.raises(rf.InputError, match=r"duplicates must be .*, not 'bogus'"):
        rf.Cells(rows, [0, 0], [1, 2], duplicates="bogus")


def test_invalid_duplicates_option_is_rejected_for_a_dask_frame():
    with pytest.raises(rf.InputError, match=r"duplicates must be .*, not 'bogus'"):
        build_cells(dd.from_pandas(RECORDS), duplicates="bogus")


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1), 3, (-1, 2), (2.5, 2), ("2", "2")])
def test_invalid_shape_raises_input_error(shape):
    with pytest.raises(rf.InputError, match="shape must be two non-negative integers"):
        rf.Cells([0], [0], [1], shape=shape)


@pytest.mark.parametrize("shape", [[2, 3], np.array([2, 3]), (2.0, 3.0), (None, 3)])
def test_shape_may_be_any_pair_of_lengths(shape):
    assert rf.Cells([1], [0], [1], shape=shape).shape == (2, 3)


def test_stored_zeros_of_a_sparse_matrix_are_observed():
    matrix = sparse.csr_array(([0.0, 2.0], ([0, 1], [1, 0])), shape=(3, 2))
    expected = [[np.nan, 0], [2, np.nan], [np.nan, np.nan]]
    np.testing.assert_array_equal(rf.Cells.from_sparse(matrix).to_frame(), expected)


@pytest.mark.parametrize("row_slice", [slice(0, 40), slice(7, 19), slice(39, 40), slice(5, 5)])
def test_dense_rows_equal_the_rows_of_the_wide_table(row_slice):
    matrix = to_dense_rows(build_cells(RECORDS), row_slice)
    np.testing.assert_array_equal(matrix, COUNTS.to_numpy()[row_slice])


@pytest.mark.parametrize(
    ("construct_cells", "message"),
    [
        (lambda: rf.Cells([0, 5], [0, 1], [1, 2], shape=(3, 3)), "no row 5"),
        (lambda: rf.Cells([0], [0, 1], [1, 2]), "equally long"),
        (lambda: rf.Cells(["a"], [0], [1]), "from_long"),
        (lambda: build_cells(RECORDS.rename(columns={"count": "n"})), "no column 'count'"),
        (lambda: build_cells(RECORDS.assign(count="many")), "Site 's00', year 2001: 'many' is not"),
        (lambda: build_cells(RECORDS.assign(site=None)), "Record 1 has no site"),
    ],
)
def test_invalid_cells_raise_input_error(construct_cells, message):
    with pytest.raises(rf.InputError, match=message):
        construct_cells()


@pytest.mark.parametrize("table", [COUNTS, COUNTS.reset_index(), build_cells(RECORDS)])
def test_predict_cells_agrees_with_impute(table):
    model = rf.Loris().fit(table)
    rows, columns = np.nonzero(COUNTS.isna().to_numpy())
    expected = model.impute()[COUNTS.columns].to_numpy()[rows, columns]
    predicted = model.predict_cells(COUNTS.index[rows[::-1]], COUNTS.columns[columns[::-1]])
    np.testing.assert_allclose(predicted[::-1], expected, rtol=1e-9)
    assert model.predict_cells("s01", "2003", "link") == model.fitted("link")[2003].iloc[1]
    with pytest.raises(rf.InputError, match="no row 'zz'"):
        model.predict_cells(["zz"], [2001])
    with pytest.raises(rf.InputError, match="no column 3"):
        model.predict_cells(["s01"], [3])


def test_predict_cells_of_a_mixed_table_needs_a_numeric_column():
    table = mask_at_random(simulate_people())
    model = create_untuned_model().fit(table)
    missing_rows = table.index[table["income"].isna()]
    expected = model.impute()["income"][missing_rows]
    np.testing.assert_allclose(model.predict_cells(missing_rows, "income"), expected)
    with pytest.raises(rf.InputError, match="'region' has no single number"):
        model.predict_cells([0], ["region"])


def test_binary_cells_keep_their_original_values():
    responses = mask_at_random((simulate_measurements() > 0) + 1.0).to_numpy()
    is_observed = ~np.isnan(responses)
    cells = rf.Cells(*np.nonzero(is_observed), responses[is_observed], shape=responses.shape)
    model = create_untuned_model(family="bernoulli", column_effects="free")
    np.testing.assert_array_equal(model.fit_transform(responses), model.fit_transform(cells))
    np.testing.assert_allclose(model.predict_cells(np.arange(60), 0), model.fitted("fill")[:, 0])


def test_peak_memory_is_below_one_byte_per_dense_cell():
    rng = np.random.default_rng(0)
    n_rows = 30_000
    n_columns = 5_000
    n_observed = 60_000
    column_means = rng.normal(size=n_columns)
    rows, columns = np.divmod(rng.choice(n_rows * n_columns, n_observed, replace=False), n_columns)
    values = column_means[columns] + 0.1 * rng.normal(size=n_observed)
    cells = rf.Cells(rows, columns, values, shape=(n_rows, n_columns))
    tracemalloc.start()
    try:
        model = create_untuned_model(interaction_penalty=50.0).fit(cells)
        predicted = model.predict_cells(np.arange(n_columns), np.arange(n_columns))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.corrcoef(predicted, column_means)[0, 1] > 0.95
    assert peak_bytes < n_rows * n_columns
