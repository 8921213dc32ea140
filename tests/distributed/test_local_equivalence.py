"""A Dask table gives the same fit as the same table in memory."""

import pickle
from dataclasses import replace

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from rankframe.errors import InputError
from rankframe.loris.model_selection import universal_threshold
from tests.distributed.sample_tables import (
    FIXED_SETTINGS,
    partition_frame,
    simulate_counts,
    simulate_measurements,
    simulate_mixed_table,
    to_long_format,
)

pytestmark = pytest.mark.usefixtures("dask_client")

COUNT_PENALTY = 55.0


def fit_model(table, interaction_penalty=8.0, settings=None, **side_information):
    model = rf.Loris(interaction_penalty=interaction_penalty, **FIXED_SETTINGS | (settings or {}))
    return model.fit(table, **side_information)


def assert_same_optimum(dask_model, local_model):
    assert 0 < local_model.interaction_.rank < local_model.n_features_in_
    assert dask_model.converged_
    assert dask_model.objective_ == pytest.approx(local_model.objective_, rel=2e-6)


@pytest.fixture(scope="module")
def mixed_table_fit():
    table = simulate_mixed_table()
    return table, fit_model(table)


@pytest.fixture(scope="module")
def count_table_fit():
    counts, sites = simulate_counts()
    return counts, sites, fit_model(counts, COUNT_PENALTY, row_covariates=sites)


@pytest.mark.parametrize(
    "boundaries",
    [(), (0, 1, 100, 100, 200, 300), range(15, 300, 15)],
    ids=["single", "empty and uneven", "many"],
)
def test_any_partitioning_gives_local_objective(mixed_table_fit, boundaries):
    table, local_model = mixed_table_fit
    assert "blue" not in set(table["colour"][:200])
    dask_model = fit_model(partition_frame(table, *boundaries))
    assert_same_optimum(dask_model, local_model)
    assert dask_model.columns_.equals(local_model.columns_)


def test_lazy_results_match_local_results_and_round_trip_parquet(mixed_table_fit, tmp_path):
    table, local_model = mixed_table_fit
    partition_frame(table, 100, 100, 200).to_parquet(tmp_path / "table")
    dask_model = fit_model(dd.read_parquet(tmp_path / "table"))
    dask_model.impute().to_parquet(tmp_path / "imputed")
    imputed = pd.read_parquet(tmp_path / "imputed")
    expected = local_model.impute()
    assert list(imputed.dtypes.astype(str)) == list(table.dtypes.astype(str))
    assert np.allclose(imputed[list("abcd")], expected[list("abcd")], atol=5e-3)
    assert (imputed["colour"].astype(str) == expected["colour"].astype(str)).mean() > 0.99

    new_rows = table[:50]
    for lazy, eager in (
        (dask_model.fitted("link"), local_model.fitted("link")),
        (dask_model.predict_levels("colour"), local_model.predict_levels("colour")),
        (dask_model.interaction_.row_scores, local_model.interaction_.row_scores),
        (
            dask_model.transform(partition_frame(new_rows, 20))[["a"]],
            local_model.transform(new_rows)[["a"]],
        ),
    ):
        assert list(lazy.columns) == list(eager.columns)
        pd.testing.assert_frame_equal(lazy.compute(), eager, atol=1e-2, check_index_type=False)

    cells = ([3, 250], ["a", "d"])
    expected_cells = local_model.predict_cells(*cells)
    assert np.allclose(dask_model.predict_cells(*cells), expected_cells, atol=5e-3)
    with pytest.raises(InputError, match="no row 300"):
        dask_model.predict_cells([300], ["a"])


def test_mcgd_on_dask_array_follows_local_iterates():
    table = simulate_measurements().to_numpy(copy=True)
    table[7] = np.nan
    settings = {"solver": "mcgd", "tol": 3e-2}
    local_model = fit_model(table, 14.0, settings)
    dask_model = fit_model(da.from_array(table, chunks=(70, 4)), 14.0, settings)
    assert local_model.n_iter_ > 3
    assert dask_model.objective_history_ == pytest.approx(local_model.objective_history_, rel=1e-6)
    assert list(dask_model.empty_rows_) == [7]
    lazy_imputed = dask_model.impute()
    assert isinstance(lazy_imputed, da.Array)
    imputed = lazy_imputed.compute()
    is_observed = ~np.isnan(table)
    assert np.array_equal(imputed[is_observed], table[is_observed])
    assert np.isfinite(imputed).all()


@pytest.mark.parametrize("layout", ["co-partitioned", "shuffled", "in memory", "lookup table"])
def test_row_covariates_are_joined_by_label(count_table_fit, layout):
    counts, sites, local_model = count_table_fit
    boundaries = (50, 50, 90)
    shuffled = sites.sample(frac=1, random_state=0)
    covariates = {
        "co-partitioned": partition_frame(sites, *boundaries),
        "shuffled": partition_frame(shuffled.reset_index(), 30),
        "in memory": shuffled,
        "lookup table": pd.concat([shuffled, sites[:1].set_axis(["unused site"])]).rename_axis(
            "site"
        ),
    }[layout]
    dask_model = fit_model(
        partition_frame(counts, *boundaries), COUNT_PENALTY, row_covariates=covariates
    )
    assert_same_optimum(dask_model, local_model)
    effects = dask_model.effects_.set_index("name")["effect"]
    assert effects["area"] == pytest.approx(0.6, abs=0.1)


def test_unlabelled_parquet_is_paired_with_side_information_by_position(tmp_path):
    table = simulate_measurements()
    rng = np.random.default_rng(0)
    row_covariates = pd.DataFrame({"age": rng.normal(size=300), "arm": list("xyz") * 100})
    offset = rng.normal(size=300) / 3
    weights = rng.uniform(0.5, 2, table.shape)
    rain = table.fillna(0) + rng.normal(size=table.shape)
    local_model = fit_model(
        table,
        interaction_penalty=12.0,
        row_covariates=row_covariates,
        row_groups="arm",
        offset=offset,
        weights=weights,
        cell_covariates={"rain": rain},
    )
    partition_frame(table, 100, 180).to_parquet(tmp_path, write_index=False)
    dask_table = dd.read_parquet(tmp_path)
    dask_model = fit_model(
        dask_table,
        interaction_penalty=12.0,
        row_covariates=partition_frame(row_covariates, 77),
        row_groups="arm",
        offset=offset,
        weights=da.from_array(weights, chunks=(64, 5)),
        cell_covariates={"rain": partition_frame(rain, 100, 180)},
    )
    assert_same_optimum(dask_model, local_model)
    assert dask_model.impute().compute().index.equals(dask_table.compute().index)


def test_long_frame_gives_local_objective(count_table_fit):
    counts, sites, _ = count_table_fit
    records = to_long_format(counts).sample(frac=1, random_state=0)
    records["effort"] = np.random.default_rng(0).normal(size=len(records)) / 5
    local_model = fit_model(
        rf.Cells.from_long(records, "site", "year", "count"),
        COUNT_PENALTY,
        row_covariates=sites,
        offset=records["effort"].to_numpy(),
    )
    dask_records = partition_frame(records, 200, 200)
    dask_cells = rf.Cells.from_long(dask_records, "site", "year", "count")
    dask_model = fit_model(
        dask_cells,
        COUNT_PENALTY,
        row_covariates=partition_frame(sites, 60),
        offset=dask_records["effort"],
    )
    assert_same_optimum(dask_model, local_model)
    imputed = dask_model.impute().compute().sort_index()
    assert imputed.shape == counts.shape
    assert imputed.where(counts.notna()).equals(counts)
    with pytest.raises(InputError, match="have no order"):
        fit_model(dask_cells, row_covariates=sites[["area"]].to_numpy())


@pytest.fixture(scope="module")
def default_fits():
    """The table, and the local and Dask fits with default settings, which take the longest."""
    table = simulate_measurements(400, 8)
    table["age"] = np.random.default_rng(1).normal(size=len(table))
    local_model = rf.Loris().fit(table, row_covariates="age")
    dask_model = rf.Loris().fit(partition_frame(table, 150, 150), row_covariates="age")
    return table, local_model, dask_model


def test_cross_validation_selects_local_penalty(default_fits):
    _, local_model, dask_model = default_fits
    expected_penalty = local_model.interaction_penalty_
    assert dask_model.interaction_penalty_ == pytest.approx(expected_penalty, rel=1e-3)
    assert dask_model.held_out_deviance_ == pytest.approx(local_model.held_out_deviance_, rel=1e-2)


def test_multiple_imputations_are_reproducible_and_centred(default_fits):
    table, _, dask_model = default_fits
    imputations = dask_model.sample(2)
    first = imputations[0].compute()
    second = imputations[1].compute()
    assert first.equals(imputations[0].compute())
    assert first.where(table.notna()).equals(table)
    is_missing = table.isna().to_numpy()
    assert 0.3 < (first - second).to_numpy()[is_missing].std() < 1.5
    point_imputation = dask_model.impute().compute()
    assert abs((first - point_imputation).to_numpy()[is_missing].mean()) < 0.1


def test_default_imputation_intervals_and_diagnostics_match_local_results(default_fits):
    _, local_model, dask_model = default_fits
    np.testing.assert_allclose(dask_model.impute().compute(), local_model.impute(), atol=0.2)
    np.testing.assert_allclose(
        dask_model.effect_intervals()[["effect", "se"]],
        local_model.effect_intervals()[["effect", "se"]],
        atol=1e-3,
    )
    np.testing.assert_allclose(
        dask_model.diagnostics().held_out["error"],
        local_model.diagnostics().held_out["error"],
        atol=0.02,
    )


def test_fit_without_client_uses_default_scheduler(mixed_table_fit):
    table, local_model = mixed_table_fit
    with dask.config.set(scheduler="threads"):
        dask_model = fit_model(partition_frame(table, 100, 100))
        assert_same_optimum(dask_model, local_model)
        assert dask_model.impute().compute().notna().all(axis=None)


def test_errors_refer_to_rows_of_whole_table(tmp_path):
    table = simulate_measurements()
    with pytest.raises(InputError, match="200 rows, but the table has 300"):
        fit_model(partition_frame(table, 100), row_covariates=partition_frame(table[:200], 50))
    with pytest.raises(InputError, match="empty"):
        fit_model(partition_frame(table[:0]))
    table.loc[250, "v3"] = np.inf
    partition_frame(table, 100, 200).to_parquet(tmp_path, write_index=False)
    with pytest.raises(InputError, match=r"Row 250, column 'v3'"):
        fit_model(dd.read_parquet(tmp_path))


def test_pickled_model_transforms_without_cluster_but_cannot_sample():
    table = simulate_measurements()
    dask_model = fit_model(partition_frame(table, 100))
    restored_model = pickle.loads(pickle.dumps(dask_model))
    assert restored_model.transform(table).equals(dask_model.transform(table))
    with pytest.raises(InputError, match="needs the cluster"):
        restored_model.sample(1)[0]


def test_universal_threshold_matches_local_result(monkeypatch):
    # Each bootstrap sample costs several passes over the cluster, however small the table is.
    hyperparameters = replace(universal_threshold.HYPERPARAMETERS, bootstrap_sample_count=19)
    monkeypatch.setattr(universal_threshold, "HYPERPARAMETERS", hyperparameters)
    counts, _ = simulate_counts()
    local_model = fit_model(counts[:60], "qut")
    dask_model = fit_model(partition_frame(counts[:60], 30), "qut")
    expected_statistic = local_model.interaction_test_.statistic
    assert dask_model.interaction_test_.statistic == pytest.approx(expected_statistic, rel=1e-2)
    expected_penalty = local_model.interaction_penalty_
    assert dask_model.interaction_penalty_ == pytest.approx(expected_penalty, rel=0.2)
