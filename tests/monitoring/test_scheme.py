"""Periods, sampling errors, the smoothing spline, indicators and site importance."""

import matplotlib
import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from rankframe.monitoring.log_series import LogSeries
from rankframe.monitoring.smooth import compute_smoothed_index

matplotlib.use("agg")
YEARS = np.arange(2000, 2016)


@pytest.fixture(scope="module")
def scheme():
    return rf.datasets.scheme(4, 30, 16)


@pytest.fixture(scope="module")
def scheme_results(scheme):
    return rf.trends(scheme.counts, groups=scheme.species, threshold=scheme.species)


def build_census(**counts_by_species):
    """Return a long table of ten identical sites. A count of NaN is an unsurveyed year."""
    records = [
        (site, year, species, count)
        for species, counts in counts_by_species.items()
        for year, count in zip(YEARS, np.round(counts), strict=True)
        for site in range(10)
    ]
    return pd.DataFrame(records, columns=["site", "year", "species", "count"])


def test_slope_of_period_equals_that_of_separate_run(scheme, scheme_results):
    counts = scheme.counts.query("species == 'Wader 1'")
    separate = rf.trends(counts, period=(2013, 2024), periods=[5, (2010, 2015)])
    wader = scheme_results["Wader 1"]
    assert wader.slope_over(2013, 2024) == separate.slope != wader.slope
    assert list(separate.periods.index) == ["2013 to 2024", "2020 to 2024", "2010 to 2015"]
    total_lower = scheme_results.periods.loc[("Wader 1", "2013 to 2024"), "total_lower"]
    assert total_lower == separate.slope.total_lower
    assert f"in all ({total_lower:+.0%} to" in str(separate.slope)
    with pytest.raises(rf.InputError, match=r"period \(1990, 1995\) must"):
        rf.trends(counts, periods=[(1990, 1995)])


def test_complete_table_has_zero_imputation_error_and_poisson_sampling_error():
    rng = np.random.default_rng(0)
    counts = pd.DataFrame(rng.poisson(rng.uniform(1, 9, (300, 1)), (300, 16)), columns=YEARS)
    result = rf.trends(counts)
    assert not result.totals["se"].any()
    np.testing.assert_allclose(result.expected["total"], counts.sum())
    np.testing.assert_allclose(result.expected["se"], np.sqrt(counts.sum()), rtol=0.12)
    np.testing.assert_allclose(np.diag(result.covariance), result.expected["se"] ** 2)


@pytest.mark.parametrize("model", ["state-space", "loris", "trim"])
def test_base_period_has_mean_index_of_one_and_delta_method_errors(scheme, model):
    counts = scheme.counts.query("species == 'Duck 1'")
    result = rf.trends(counts, base_year=(2010, 2013), model=model)
    totals = result.expected["total"]
    base_weights = totals.index.isin(range(2010, 2014)) / 4
    base_total = base_weights @ totals
    jacobian = (np.eye(16) - np.outer(totals / base_total, base_weights)) / base_total
    expected_errors = np.sqrt(np.diag(jacobian @ result.covariance.to_numpy() @ jacobian.T))
    np.testing.assert_allclose(result.expected["index_se"], expected_errors)
    for table in (result.index, result.expected, result.smooth):
        assert table["index"].loc[2010:2013].mean() == pytest.approx(1)
    assert (result.index["lower"] < result.index["index"]).all()
    with pytest.raises(rf.InputError, match="outside the survey"):
        rf.trends(counts, base_year=(2005, 2012))


def test_intervals_cover_expected_index_and_trend():
    scheme = rf.datasets.scheme(40, 40, 12, random_state=1)
    results = rf.trends(scheme.counts)
    for truth, lower, upper in (
        (scheme.expected, results.expected["index_lower"], results.expected["index_upper"]),
        (scheme.trend, results.smooth["lower"], results.smooth["upper"]),
    ):
        true_index = (truth / truth.iloc[0])[1:].unstack()
        is_covered = true_index.between(lower[true_index.index], upper[true_index.index])
        assert 0.9 < is_covered.mean() < 0.995


def test_spline_detects_rise_and_fall_and_interpolates_missing_year():
    years = np.arange(1990, 2020)
    true_logs = np.exp(-(((years - 2004) / 7) ** 2))
    noisy_logs = np.random.default_rng(0).normal(true_logs, 0.05)
    is_surveyed = years != 1999
    series = LogSeries(years[is_surveyed], noisy_logs[is_surveyed], np.eye(29) / 400, None)
    table = compute_smoothed_index(series, years, (years == 1990).astype(float))
    assert np.abs(np.log(table["index"]) - true_logs + true_logs[0]).max() < 0.12
    assert table["direction"][[1990, 1999, 2004, 2009]].tolist() == ["", "rise", "", "fall"]


def test_indicator_is_geometric_mean_with_independent_errors(scheme_results):
    indicator = scheme_results.indicator()
    species_index = scheme_results.expected["index"]
    log_indices = np.log(species_index).unstack()
    np.testing.assert_allclose(indicator.index["index"], np.exp(log_indices.mean()))
    relative_errors = (scheme_results.expected["index_se"] / species_index).unstack()
    expected_errors = np.sqrt((relative_errors**2).sum()) / 4
    log_margins = np.log(indicator.index["upper"] / indicator.index["index"])
    np.testing.assert_allclose(log_margins, 1.96 * expected_errors, rtol=0.03, atol=1e-7)
    assert indicator.slope.log_slope == pytest.approx(scheme_results.slopes["log_slope"].mean())


def test_indicator_accepts_group_name_and_rejects_unknown_name(scheme_results):
    assert scheme_results.groups["Ducks"] == ["Duck 1", "Duck 2"]
    assert scheme_results.indicator("Ducks").species == ("Duck 1", "Duck 2")
    with pytest.raises(rf.InputError, match="no species or group 'Duck 9'"):
        scheme_results.indicator(["Duck 9"])


@pytest.mark.parametrize("model", ["state-space", "trim"])
@pytest.mark.parametrize("count_before_arrival", [0, np.nan])
def test_indicator_is_continuous_when_species_enter_and_leave(model, count_before_arrival):
    true_index = 1.05 ** (YEARS - 2000)
    counts = build_census(
        always=200 * true_index,
        late=np.where(YEARS >= 2006, 9000 * true_index, count_before_arrival),
        early=np.where(YEARS <= 2010, 300 * true_index, np.nan),
        never=np.zeros(16),
    )
    indicator = rf.trends(counts, model=model).indicator()
    np.testing.assert_allclose(indicator.index["index"], true_index, rtol=0.01)
    assert indicator.left_out["never"] == "none was seen"
    assert indicator.index["species"][[2000, 2008, 2015]].tolist() == [2, 3, 2]


def test_indicator_clips_zero_and_outlier_without_permanent_shift():
    steady = np.full(16, 100.0)
    erratic = np.select([YEARS == 2003, YEARS == 2004, YEARS == 2010], [90000, 900, 0], steady)
    index = rf.trends(build_census(steady=steady, erratic=erratic)).indicator().index["index"]
    np.testing.assert_allclose(index[[2003, 2004, 2005, 2010, 2015]] ** 2, [10, 9, 1, 0.5, 1])


def test_species_undetected_in_base_year_gets_another_base_and_keeps_its_trend():
    counts = build_census(old=np.full(16, 50), new=np.where(YEARS > 2005, YEARS - 1990, 0))
    results = rf.trends(counts, base_year=2002)
    assert results.slopes["base_year"].to_dict() == {"old": "2002", "new": "2006"}
    assert "increase" in results["new"].slope.category
    assert results.indicator().index.loc[2002, "index"] == 1


@pytest.mark.parametrize(
    "groups",
    [
        {"Wet": ["duck 1", "Wader 2", "Dodo"]},
        {"Duck 1": "Wet", "Wader 2": "Wet"},
        pd.DataFrame({"Code": [7, 8], "Name": ["Duck 1", "Wader 2"], "Guild": ["Wet", "wet "]}),
        pd.DataFrame({"species": ["Duck 1", "Duck 2", "Wader 2"], "Wet": ["x", None, "X"]}),
        "habitat",
    ],
)
def test_groups_are_parsed_from_every_format(scheme, groups):
    habitats = scheme.counts["species"].map({"Duck 1": "Wet", "Wader 2": "Wet"})
    results = rf.trends(scheme.counts.assign(habitat=habitats), groups=groups, model="trim")
    assert results.groups == {"Wet": ["Duck 1", "Wader 2"]}
    assert "In no group: 'Wader 1', 'Duck 2'." in results.notes


@pytest.mark.parametrize("model", ["state-space", "trim"])
def test_site_importance_agrees_with_imputed_table_and_draws(model):
    counts = rf.datasets.waterbirds(40, 10).counts
    result = rf.trends(counts, threshold=40, recent_years=4, model=model)
    sites = result.sites.loc[counts.index]
    recent = result.imputed.iloc[:, -4:]
    pd.testing.assert_frame_equal(result.is_imputed, counts.isna())
    np.testing.assert_allclose(sites[["mean", "peak"]], recent.agg(["mean", "max"], axis=1))
    np.testing.assert_allclose(sites["share"], recent.sum(axis=1) / recent.sum(axis=None))
    observed_fractions = counts.iloc[:, -4:].sum(axis=1) / recent.sum(axis=1)
    np.testing.assert_allclose(
        sites["imputed_share"], (1 - observed_fractions).fillna(0), atol=1e-9
    )
    exceedances = [table.iloc[:, -4:].mean(axis=1) >= 40 for table in result.sample(300)]
    assert sites["probability"].between(0.1, 0.9).sum() > 2
    np.testing.assert_allclose(sites["probability"], np.mean(exceedances, axis=0), atol=0.12)


@pytest.mark.parametrize(
    ("threshold", "message"), [(-1, "above 0"), ({"Duck 1": "many"}, "'many'"), ({"x": 1}, "'x'")]
)
def test_invalid_threshold_is_rejected(scheme, threshold, message):
    with pytest.raises(rf.InputError, match=message):
        rf.trends(scheme.counts, threshold=threshold)


def test_plots_show_values_of_result_tables(scheme_results):
    duck = scheme_results["Duck 1"]
    for result in (duck, scheme_results.indicator()):
        for plot, table in ((rf.plot.smooth, result.smooth), (rf.plot.index, result.index)):
            plotted_values = [line.get_ydata().tolist() for line in plot(result).lines]
            assert table["index"].tolist() in plotted_values
    bars = rf.plot.totals(duck).patches
    assert [bar.get_height() for bar in bars] == duck.totals["observed"].tolist()
    assert len(rf.plot.species_slopes(scheme_results).get_yticklabels()) == 4
    assert rf.plot.visits(duck).images[0].get_array().sum() == duck.counts.count().sum()
    assert len(rf.plot.departures(duck).lines) == 6
    matplotlib.pyplot.close("all")


def test_years_are_clipped_to_species_and_periods_to_survey():
    counts = build_census(discontinued=np.where(YEARS < 2008, 50, np.nan), ongoing=np.full(16, 5))
    results = rf.trends(counts, threshold=20, periods=(2005, 2030))
    assert results["discontinued"].totals.index[-1] == 2007
    assert list(results["ongoing"].periods.index) == ["2000 to 2015", "2005 to 2015"]
    assert "No site is likely" in rf.report.html(results)
    with pytest.raises(rf.InputError, match="period 2010 must"):
        rf.trends(counts, periods=2010)


def test_extinct_species_stays_in_indicator_at_floor():
    declining = np.where(YEARS < 2010, 100 * 0.9 ** (YEARS - 2000), 0)
    counts = build_census(steady=np.full(16, 100.0), extinct=declining)
    index = rf.trends(counts).indicator().index
    assert index["species"][2015] == 2
    assert index["index"][2015] ** 2 == pytest.approx(0.01 * declining[:10].mean() / 100, rel=0.02)


def test_numeric_species_and_region_labels_match_numbers_and_strings():
    table = build_census(a=np.full(16, 100.0), b=np.full(16, 9.0))
    table["species"] = table["species"].map({"a": 1840, "b": 1860})
    table["region"] = (table["site"] % 2 + 1).where(table["site"] > 0)
    results = rf.trends(table, regions="region")
    assert results["1840"] is results[1840]
    assert results[1840].slope_over(2000, 2010, region=1).category == "stable"
