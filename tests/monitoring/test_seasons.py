"""Years that start in another month, and the aggregation of months to yearly totals."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf

WINTER = "Nov-Feb"
WINTER_MONTHS = [11, 12, 1, 2]


@pytest.fixture(scope="module")
def complete():
    """Monthly counts from July 2000 to December 2008, with a peak in midwinter."""
    rng = np.random.default_rng(0)
    months = pd.period_range("2000-07", periods=102, freq="M")
    occasions = pd.DataFrame({"year": months.year, "month": months.month})
    sites = pd.DataFrame({"site": range(15), "intercept": rng.normal(3, 0.7, 15)})
    records = occasions.merge(sites, "cross")
    means = np.exp(records.pop("intercept") + np.cos((records["month"] - 0.5) * np.pi / 6))
    return records.assign(count=rng.poisson(means * rng.gamma(5, 0.2, len(records))))


def compute_season_years(records):
    """Seasons start in July."""
    return records["year"] - (records["month"] < 7)


def sum_winter_months(records):
    """Return the totals as seasons x months."""
    records = records[records["month"].isin(WINTER_MONTHS)]
    return records.groupby([compute_season_years(records), "month"])["count"].sum().unstack()


@pytest.mark.parametrize("model", ["state-space", "loris", "trim"])
@pytest.mark.parametrize(
    ("yearly", "aggregation"), [(None, "sum"), ("mean", "mean"), ("peak", "max")]
)
def test_months_are_aggregated_and_partial_season_is_imputed(complete, model, yearly, aggregation):
    totals = rf.trends(complete, months=WINTER, yearly=yearly, model=model).totals
    expected = sum_winter_months(complete).agg(aggregation, axis=1)
    np.testing.assert_allclose(totals["total"][:-1], expected[:-1])
    assert totals.index[totals["partial"]].tolist() == [2008]
    assert totals.loc[2008, "total"] == pytest.approx(totals["total"].mean(), rel=0.2)


def test_all_time_formats_give_same_seasons(complete):
    records = complete.sample(frac=0.7, random_state=0)
    expected = rf.trends(records, months=WINTER).totals
    seasons = compute_season_years(records)
    season_labels = seasons.astype(str) + "/" + (seasons - 1999).astype(str).str.zfill(2)
    with_season_column = records.drop(columns="year").assign(Winter=seasons)
    wide = records.pivot(index="site", columns=["year", "month"], values="count")
    dates = pd.to_datetime(records[["year", "month"]].assign(day=9))
    for table, options in (
        (records, {"season_start": "July", "months": [1, 2, 11, 12]}),
        (records.assign(year=season_labels), {"months": "1,2,11-12"}),
        (with_season_column, {"months": WINTER, "columns": {"year": "Winter"}}),
        (wide, {"months": WINTER}),
        (records[["site", "count"]].assign(date=dates), {"months": WINTER}),
    ):
        pd.testing.assert_frame_equal(rf.trends(table, **options).totals, expected, rtol=1e-3)


def test_single_visit_in_december_or_january_belongs_to_same_season(complete):
    visit_months = np.where((complete["site"] + compute_season_years(complete)) % 2, 12, 1)
    records = complete[complete["month"] == visit_months]
    totals = rf.trends(records, season_start=7).totals
    np.testing.assert_array_equal(totals["observed"], sum_winter_months(records).sum(axis=1))
    assert not totals["imputed_share"][:-1].any()


def test_year_covariates_join_by_season_and_effort_by_calendar_year(complete):
    years = pd.RangeIndex(2001, 2008, name="year")
    weather = pd.DataFrame({"cold": [0, 1, 0, 0, 1, 1, 0.0]}, years)
    effort = complete.drop(columns="count").assign(hours=1 + complete["year"] % 2)
    factors = 3 ** weather["cold"].reindex(compute_season_years(complete), fill_value=0).to_numpy()
    records = complete.assign(count=complete["count"] * effort["hours"] * factors)
    result = rf.trends(
        records, months=WINTER, years=(2001, 2007), year_covariates=weather, effort=effort
    )
    assert result.effects.loc[0, "effect"] == pytest.approx(np.log(3), abs=0.15)
    assert list(result.imputed.columns[[0, -1]]) == [(2001, 11), (2008, 2)]


def test_peak_intervals_cover_true_peaks(complete):
    records = complete.sample(frac=0.5, random_state=1)
    result = rf.trends(records, months=WINTER, yearly="peak", years=(2000, 2007), threshold=100)
    true_peaks = sum_winter_months(complete).max(axis=1)[:-1]
    assert true_peaks.between(result.totals["lower"], result.totals["upper"]).sum() >= 7
    assert result.totals["total"].sum() == pytest.approx(true_peaks.sum(), rel=0.1)


def test_threshold_applies_to_mean_peak_of_each_site(complete):
    sites = rf.trends(complete, months=WINTER, years=(2000, 2007), threshold=100).sites
    assert 0 < sites["probability"].mean() < 1
    assert (sites["probability"] == (sites["mean_peak"] >= 100)).all()


def test_season_options_without_matching_months_are_rejected(complete):
    january = complete.query("month == 1")
    yearly = january.drop(columns="month")
    for table in (yearly, yearly.pivot(index="site", columns="year", values="count")):
        with pytest.raises(rf.InputError, match="need months or dates"):
            rf.trends(table, season_start=7)
    with pytest.raises(rf.InputError, match="only the months 1"):
        rf.trends(january, months=[5])
    with pytest.raises(rf.InputError, match="'Frost' is not a month"):
        rf.trends(complete, months="Frost")


def test_season_labels_are_recognised_in_long_and_wide_layouts(complete):
    records = complete[complete["month"].isin(WINTER_MONTHS)].sample(frac=0.8, random_state=0)
    expected = rf.trends(records, months=WINTER).totals
    seasons = compute_season_years(records)
    records = records.assign(season=seasons.astype(str) + "/" + (seasons + 1).astype(str))
    named_months = records.replace({"month": {11: "Nov", 12: "Dec", 1: "Jan", 2: "Feb"}})
    for table in (
        records,
        records.drop(columns="year"),
        records.pivot(index=["site", "month"], columns="season", values="count").reset_index(),
        named_months.pivot(index=["site", "season"], columns="month", values="count").reset_index(),
    ):
        pd.testing.assert_frame_equal(rf.trends(table).totals, expected, rtol=1e-3)


def test_rarely_surveyed_month_is_rejected(complete):
    records = complete[complete["month"].isin([1, 2, 3])].sample(frac=0.5, random_state=0)
    with pytest.raises(rf.InputError, match=r"Month 7 has 1 count.*months='1,2,3'"):
        rf.trends(pd.concat([records, complete[:1]]))


def test_mean_peak_agrees_with_sampled_tables(complete):
    records = complete[complete["month"].isin([1, 2, 3])].sample(frac=0.5, random_state=0)
    result = rf.trends(records, recent_years=4)
    peaks = [table.loc[:, 2005:].T.groupby("year").max().mean() for table in result.sample(100)]
    assert result.sites["mean_peak"].mean() == pytest.approx(np.mean(peaks), rel=0.03)
