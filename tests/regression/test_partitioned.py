"""The estimators on Dask input."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from tests.regression.problems import ALL_ESTIMATORS, simulate_problem

da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
pytestmark = pytest.mark.usefixtures("dask_client")


@pytest.mark.parametrize("estimator_class", ALL_ESTIMATORS)
def test_any_partitioning_gives_in_memory_fit(estimator_class):
    x, y, _ = simulate_problem(400, 8)
    weights = np.random.default_rng(0).random(400)
    expected = estimator_class().fit(x, y, weights)
    assert expected.coef_.any()
    for row_chunks in [(400,), (0, 3, 150, 0, 1, 200, 46)]:
        dask_x = da.from_array(x, chunks=(row_chunks, (5, 3)))
        model = estimator_class().fit(dask_x, da.from_array(y, chunks=170), da.from_array(weights))
        np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-5)
        if hasattr(expected, "validation_"):
            pd.testing.assert_frame_equal(model.validation_, expected.validation_, rtol=1e-4)


def test_frames_keep_column_names_and_predictions_stay_lazy():
    x, y, _ = simulate_problem(300, 5)
    names = list("abcde")
    frame = pd.DataFrame(x, columns=names).assign(y=y[:, 0], row=range(300))
    dask_frame = dd.from_pandas(frame, npartitions=6)
    # Filtering leaves empty partitions, and lengths that Dask does not know.
    dask_frame = dask_frame[dask_frame["row"] >= 120]
    frame = frame[120:]
    model = rf.SparseLowRankRegression().fit(dask_frame[names], dask_frame["y"])
    expected = rf.SparseLowRankRegression().fit(frame[names], frame["y"])
    assert model.feature_names_in_.tolist() == names
    predictions = model.predict(dask_frame[names])
    assert isinstance(predictions, da.Array)
    np.testing.assert_allclose(predictions.compute(), expected.predict(frame[names]))
    np.testing.assert_allclose(model.transform(dask_frame[names]), expected.transform(frame[names]))
    with pytest.raises(rf.InputError, match="feature names"):
        model.predict(dask_frame[names[::-1]])


def test_ill_conditioned_predictors_are_fitted_accurately():
    x = np.vander(np.linspace(1, 2, 20_000), 9, increasing=True)[:, 1:]
    assert np.linalg.cond(x) > 1e8
    dask_x = da.from_array(x, chunks=(3000, -1))
    model = rf.LeastSquaresRegression().fit(dask_x, dask_x.sum(axis=1))
    np.testing.assert_allclose(model.coef_, 1, atol=1e-5)


def test_missing_predictor_is_reported_with_global_row_index():
    x, y, _ = simulate_problem()
    x[47, 2] = np.nan
    with pytest.raises(rf.InputError, match="X, row 47, column 2 is missing"):
        rf.RowSparseRegression().fit(da.from_array(x, chunks=(20, -1)), y)


def test_rows_sorted_by_dask_are_rejected_and_columns_are_matched_by_label():
    rng = np.random.default_rng(0)
    labels = [f"s{row}" for row in range(50)]
    x = pd.DataFrame(rng.normal(size=(50, 4)), index=labels, columns=range(2000, 2004))
    y = x @ rng.normal(size=(4, 2))
    dask_x = dd.from_pandas(x, npartitions=3)
    with pytest.raises(rf.InputError, match="different orders"):
        rf.LeastSquaresRegression().fit(dask_x, y)
    model = rf.LeastSquaresRegression().fit(dask_x, y.sort_index())
    predictions = model.predict(dask_x[[2003, 2001, 2002, 2000]]).compute()
    np.testing.assert_allclose(predictions, y.sort_index(), atol=1e-9)


def test_responses_with_multiindex_are_paired_by_position():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)))
    y = (2 * x[0]).set_axis(pd.MultiIndex.from_product([range(10), list("abcd")]))
    model = rf.LeastSquaresRegression().fit(dd.from_pandas(x, npartitions=2), y)
    np.testing.assert_allclose(model.coef_, [2, 0, 0], atol=1e-9)


def test_index_that_restarts_in_each_partition_is_paired_by_position():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)))
    dask_x = dd.from_pandas(x, npartitions=2).reset_index(drop=True)
    assert dask_x.index.compute().has_duplicates
    model = rf.LeastSquaresRegression().fit(dask_x, 2 * x[0])
    np.testing.assert_allclose(model.coef_, [2, 0, 0], atol=1e-9)
