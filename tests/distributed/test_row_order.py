"""Columns of a merged, shuffled or sorted Dask frame stay paired with each other."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import rankframe as rf

ROW_COUNT = 1200
RESPONSES = ["y0", "y1", "y2"]
# A disk shuffle needs many partitions to reorder rows reliably. On a cluster each costs more time.
PARTITION_COUNTS = {"disk": 8, "p2p": 3}


@pytest.fixture(params=["disk", "p2p"])
def shuffle_method(request):
    """Dask's default shuffle without a Client, and its default with one."""
    if request.param == "p2p":
        request.getfixturevalue("dask_client")
        yield request.param
    else:
        with dask.config.set({"dataframe.shuffle.method": "disk", "scheduler": "threads"}):
            yield request.param


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    responses = {name: 2 * x + 0.1 * rng.normal(size=ROW_COUNT) for name in RESPONSES}
    columns = {
        "id": rng.permutation(ROW_COUNT),
        "tied_key": rng.integers(7, size=ROW_COUNT),
        "x": x,
    }
    return pd.DataFrame(columns | responses)


def reorder_rows(table, operation, partition_count):
    frame = dd.from_pandas(table, npartitions=partition_count)
    match operation:
        case "merge":
            responses = dd.from_pandas(
                table[["id", *RESPONSES]], npartitions=3 * partition_count // 4
            )
            return frame[["id", "x"]].merge(responses, on="id", broadcast=False)
        case "shuffle":
            return frame.shuffle("id", ignore_index=True)
        case "sort":
            return frame.sort_values("tied_key")
        case "set_index":
            return frame.set_index("tied_key")


@pytest.mark.parametrize("operation", ["merge", "shuffle", "sort", "set_index"])
def test_columns_of_reordered_frame_are_paired(table, shuffle_method, operation):
    reordered = reorder_rows(table, operation, PARTITION_COUNTS[shuffle_method])
    regression = rf.LeastSquaresRegression().fit(reordered[["x"]], reordered[RESPONSES])
    np.testing.assert_allclose(regression.coef_, 2, atol=0.02)
    model = rf.Loris(
        "gaussian",
        interaction_penalty=np.inf,
        effect_penalty=0.0,
        covariate_effects="common",
        row_effects=None,
        standardize=False,
    ).fit(reordered[RESPONSES], row_covariates=reordered[["x"]])
    assert model.effects_.set_index("name").loc["x", "effect"] == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("shuffle_method", ["disk"], indirect=True)
@pytest.mark.usefixtures("shuffle_method")
def test_positional_pairing_with_disk_shuffle_is_rejected_until_persisted(table):
    reordered = reorder_rows(table, "merge", PARTITION_COUNTS["disk"])

    def fit_in_memory_response(frame):
        return rf.LeastSquaresRegression().fit(frame[["x"]], frame["y0"].compute().to_numpy())

    def fit_arrays(frame):
        return rf.LeastSquaresRegression().fit(frame[["x"]].values, frame["y0"].values)

    for fit in (fit_in_memory_response, fit_arrays):
        with pytest.raises(rf.InputError, match="persist"):
            fit(reordered)
        np.testing.assert_allclose(fit(reordered.persist()).coef_, 2, atol=0.02)
    for argument in ("row_covariates", "offset"):
        with pytest.raises(rf.InputError, match="persist"):
            rf.Loris().fit(reordered[RESPONSES], **{argument: reordered["x"].compute().to_numpy()})


@pytest.mark.usefixtures("shuffle_method")
def test_in_memory_response_with_unique_labels_is_accepted(table):
    frame = dd.from_pandas(table, npartitions=3).set_index("id")
    model = rf.LeastSquaresRegression().fit(frame[["x"]], table.set_index("id").sort_index()["y0"])
    np.testing.assert_allclose(model.coef_, 2, atol=0.02)


def test_lazy_imputation_converts_to_array_and_feeds_a_regression(table):
    incomplete = table[["x", *RESPONSES]].mask(np.eye(ROW_COUNT, 4, dtype=bool))
    model = rf.Loris(interaction_penalty=5.0).fit(dd.from_pandas(incomplete, npartitions=3))
    imputed = model.impute()
    np.testing.assert_array_equal(imputed.values.compute(), imputed.compute().to_numpy())
    regression = rf.LeastSquaresRegression().fit(imputed[["x"]], imputed["y0"])
    np.testing.assert_allclose(regression.coef_, 2, atol=0.02)
