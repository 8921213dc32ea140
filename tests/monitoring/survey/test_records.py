"""Input formats of counts, weights and effort. Most tests use TRIM, which is the fastest model."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import rankframe as rf

SURVEY = rf.datasets.waterbirds(12, 5, coverage=(0.8, 0.8))
WIDE = SURVEY.counts
SITES = SURVEY.sites
LONG = WIDE.reset_index().melt("site", value_name="count").infer_objects()
WEIGHTS = pd.Series(np.arange(12.0) + 1, WIDE.index, name="weight")
EFFORT = pd.DataFrame(np.random.default_rng(0).uniform(1, 3, WIDE.shape), WIDE.index, WIDE.columns)


def fit_trim(counts, **options):
    return rf.trends(counts, model="trim", **options)


def test_wide_table_may_have_site_attributes_and_total_column():
    table = SITES[["region"]].join(WIDE).join(WEIGHTS).assign(Total=WIDE.sum(axis=1))
    result = fit_trim(table.reset_index()[::-1], regions="region", site_weights="weight")
    expected = fit_trim(WIDE, regions=SITES["region"], site_weights=WEIGHTS)
    assert_frame_equal(result.region_totals, expected.region_totals)
    assert any("Unused columns: 'Total'." in note for note in result.notes)


@pytest.mark.parametrize(("year", "typo"), [(2022, "next"), (2024, "2O24"), (2020, "2020*")])
def test_mistyped_year_label_is_not_treated_as_site_attribute(year, typo):
    with pytest.raises(rf.InputError, match="cannot be read as one"):
        fit_trim(WIDE.rename(columns={year: typo}))


def test_site_labels_differing_in_case_are_noted():
    records = LONG.assign(site=["Site_01", *LONG["site"][1:]])
    assert "different sites: 'Site_01', 'site_01'." in str(fit_trim(records))


def test_transposed_table_is_rejected_with_hint():
    with pytest.raises(rf.InputError, match="transpose"):
        fit_trim(WIDE.T.reset_index())


def test_monthly_columns_may_have_year_month_labels():
    monthly = pd.concat({1: WIDE, 2: 2 * WIDE}, axis=1).swaplevel(axis=1)
    labels = [f"{year}-{month:02}" for year, month in monthly.columns]
    result = fit_trim(monthly.set_axis(labels, axis=1))
    np.testing.assert_allclose(result.totals["total"], 3 * fit_trim(WIDE).totals["total"])
    assert "sum of its 2 monthly totals" in str(result)


def test_wide_table_of_several_species_matches_separate_tables():
    table = pd.concat({"teal": WIDE, "coot": 2 * WIDE[:5]}, names=["Species"]).reset_index()
    result = fit_trim(table, absent="missing")
    assert_frame_equal(result["teal"].totals, fit_trim(WIDE).totals)
    assert_frame_equal(result["coot"].totals, fit_trim(2 * WIDE[:5]).totals)


def test_polars_input_matches_pandas_input():
    pl = pytest.importorskip("polars")
    weights = pl.from_pandas(WEIGHTS[::-1].reset_index())
    result = fit_trim(pl.from_pandas(LONG), site_weights=weights)
    assert_frame_equal(result.totals, fit_trim(WIDE, site_weights=WEIGHTS).totals)


def test_weight_column_is_selected_by_name():
    result = fit_trim(WIDE, site_weights=SITES[["latitude"]].join(WEIGHTS))
    assert_frame_equal(result.totals, fit_trim(WIDE, site_weights=WEIGHTS).totals)
    with pytest.raises(rf.InputError, match=r"Which of the columns 'latitude', .* the weight"):
        fit_trim(WIDE, site_weights=SITES[["latitude", "log_area"]])


def test_unlabelled_weights_follow_order_of_first_appearance():
    result = fit_trim(LONG[::-1], site_weights=WEIGHTS.tolist()[::-1])
    assert_frame_equal(result.totals, fit_trim(WIDE, site_weights=WEIGHTS).totals)


def test_all_effort_formats_give_same_totals():
    long_effort = EFFORT.reset_index().melt("site", value_name="hours")
    columns = {"site": "plot", "year": "winter"}
    renamed_effort = long_effort.rename(columns=columns)[::-1]
    expected = fit_trim(WIDE, effort=EFFORT).totals
    assert not np.allclose(expected["total"], fit_trim(WIDE).totals["total"])
    for result in (
        fit_trim(WIDE, effort=EFFORT.to_numpy()),
        fit_trim(LONG, effort=EFFORT.iloc[::-1, ::-1].add_prefix("X").reset_index()),
        fit_trim(LONG.assign(hours=long_effort["hours"]), effort="hours"),
        fit_trim(LONG.rename(columns=columns), effort=renamed_effort, columns=columns),
    ):
        assert_frame_equal(result.totals, expected)


@pytest.mark.parametrize(
    ("policy", "count", "hours"), [("sum", 40, 4), ("mean", 20, 2), ("max", 30, 3)]
)
def test_effort_of_duplicate_records_is_combined_like_counts(policy, count, hours):
    rows = [
        ("a", 1, 30, 3),
        ("a", 1, 10, 1),
        ("a", 1, None, 9),
        ("a", 2, None, 1),
        ("b", 1, 50, 1),
        ("b", 2, 50, 1),
    ]
    records = pd.DataFrame(rows, columns=["site", "year", "count", "hours"])
    imputed = fit_trim(records, effort="hours", duplicates=policy).imputed
    assert imputed.loc["a"].tolist() == pytest.approx([count, count / hours])


def test_conflicting_efforts_of_one_visit_are_rejected():
    effort = LONG[["site", "year"]].assign(hours=1.0)
    with pytest.raises(rf.InputError, match=r"'site_01', year 2020 has two rows"):
        fit_trim(LONG, effort=pd.concat([effort, effort[:1].assign(hours=2.0)]))


def test_negative_sentinel_is_rejected_before_duplicates_are_summed():
    with pytest.raises(rf.InputError, match="-1 is not a count"):
        fit_trim(pd.concat([LONG, LONG.dropna()[:1].assign(count=-1)]), duplicates="sum")


def test_missing_year_is_reported_with_record_number_in_whole_table():
    records = pd.concat(
        [LONG.assign(species="teal"), LONG.assign(species="coot")], ignore_index=True
    )
    with pytest.raises(rf.InputError, match="Record 71 has no year"):
        fit_trim(records.assign(year=records["year"].drop(70)))


@pytest.mark.parametrize("model", ["state-space", "loris", "trim"])
@pytest.mark.parametrize(("n_sites", "n_years"), [(12, 1), (12, 2), (1, 5)])
def test_minimal_surveys_have_totals_and_report(model, n_sites, n_years):
    counts = SURVEY.complete.iloc[:n_sites, :n_years]
    result = rf.trends(counts, model=model)
    np.testing.assert_array_equal(result.totals["total"], counts.sum())
    assert np.isnan(result.slope.log_slope) == (n_years == 1)
    assert "nan" not in str(result)
    assert str(result.slope) in rf.report.html(result)


@pytest.mark.parametrize("role", ["count", "species"])
def test_integer_column_label_gives_same_result_as_string_label(role):
    teal = LONG.dropna().assign(species="teal")
    coot = teal[::2].assign(species="coot")
    coot.iloc[0, coot.columns.get_loc("species")] = "Coot"
    records = pd.concat([teal, coot], ignore_index=True)
    result = fit_trim(records.rename(columns={role: 3}), columns={role: 3}, absent="zero")
    assert list(result) == ["teal", "coot"]
    assert result["coot"].totals["observed"].sum() == coot["count"].sum()
    assert_frame_equal(result.totals, fit_trim(records, absent="zero").totals)


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.Index])
def test_keep_accepts_any_collection_of_labels(container):
    table = pd.concat([WIDE, WIDE.sum().to_frame("Total").T])
    assert "Total" not in fit_trim(table).counts.index
    assert "Total" in fit_trim(table, keep=container(["Total", "site_01"])).counts.index
