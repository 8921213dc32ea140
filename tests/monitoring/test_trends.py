"""Totals, indices, slopes and imputations of one species."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.special import kl_div

import rankframe as rf
from rankframe.monitoring.slopes import Slope


@pytest.fixture(scope="module")
def survey():
    return rf.datasets.waterbirds(60, 10, trends=(-0.08, -0.02), random_state=1)


@pytest.fixture(scope="module")
def result(survey):
    return rf.trends(survey.counts)


@pytest.fixture(scope="module")
def long_table(survey):
    records = survey.counts.reset_index().melt("site", value_name="count").infer_objects()
    return records.join(survey.sites, on="site").join(survey.years, on="year")


def assert_limits_ordered(result):
    """Check 0 <= observed <= lower <= total <= upper, and a positive width where imputed."""
    totals = result.totals
    differences = np.diff(totals[["observed", "lower", "total", "upper"]], prepend=0)
    assert (differences >= -1e-9).all()
    has_missing = result.counts.isna().any().to_numpy().reshape(len(totals), -1).any(axis=1)
    assert (totals["lower"] < totals["upper"]).to_numpy()[has_missing].all()


def test_totals_index_and_slope_recover_simulated_truth(survey, result):
    totals = result.totals
    assert_limits_ordered(result)
    assert totals["imputed_share"].between(0.2, 0.8).all()
    np.testing.assert_allclose(totals["observed"], survey.counts.sum())
    np.testing.assert_allclose(totals["total"], result.imputed.sum())
    assert (totals["upper"] / totals["lower"]).max() < 2
    np.testing.assert_allclose(result.index["index"], totals["total"] / totals["total"].iloc[0])
    expected_slope, _ = np.polyfit(totals.index, np.log(totals["total"]), 1)
    assert result.slope.log_slope == pytest.approx(expected_slope)
    assert result.slope.lower < survey.log_slope < result.slope.upper


def test_multiple_imputations_keep_observed_cells_and_match_totals(survey, result):
    tables = result.sample(10)
    assert len(tables) == 10
    for table in tables:
        pd.testing.assert_frame_equal(table.where(survey.counts.notna()), survey.counts)
        assert ((table % 1 == 0) & (table >= 0)).all(axis=None)
    assert not tables[0].equals(tables[1])
    assert tables[3].equals(result.sample(10)[3])
    sums = np.array([table.sum() for table in result.sample(300)])
    np.testing.assert_allclose(sums.mean(axis=0), result.totals["total"], rtol=0.04)
    np.testing.assert_allclose(sums.std(axis=0), result.totals["se"], rtol=0.3)


def test_long_table_with_uppercase_columns_matches_wide_table(result, long_table):
    long_result = rf.trends(long_table.rename(columns=str.upper))
    pd.testing.assert_frame_equal(long_result.totals, result.totals)
    assert "'HABITAT'" in long_result.notes[0]


def test_covariates_by_column_name_match_reordered_tables(survey, long_table):
    from_names = rf.trends(
        long_table, site_covariates=["habitat", "log_area"], year_covariates="temperature"
    )
    from_tables = rf.trends(
        survey.counts.rename(columns=str),
        site_covariates=survey.sites[["habitat", "log_area"]][::-1],
        year_covariates=survey.years[["temperature"]].reset_index()[::-1],
    )
    pd.testing.assert_frame_equal(from_names.totals, from_tables.totals)
    area_effect = from_names.effects.set_index("name").loc["log_area"]
    assert 0 < area_effect["lower"] < 0.6 < area_effect["upper"]
    assert area_effect["selected"] > 0.9


def test_unvisited_site_is_imputed_from_covariates(survey):
    counts = survey.counts.copy()
    sites = survey.sites[["log_area"]].copy()
    for site, log_area in {"small": -1, "large": 3}.items():
        counts.loc[site] = np.nan
        sites.loc[site] = log_area
    result = rf.trends(counts, site_covariates=sites)
    assert 4 < result.imputed.loc["large"].mean() / result.imputed.loc["small"].mean() < 30
    assert any("never-visited" in note for note in result.notes)
    assert_limits_ordered(result)


def test_unvisited_site_without_covariates_is_imputed_as_average_site(survey):
    counts = survey.counts.copy()
    counts.loc["new"] = np.nan
    imputed = rf.trends(counts).imputed
    assert imputed.loc["new"].mean() == pytest.approx(imputed.drop("new").mean(axis=None), rel=0.25)


def test_year_without_records_is_unsurveyed_and_slope_uses_true_spacing():
    rows = [
        (site, year, round(1000 * site * 1.2 ** (year - 2001)))
        for site in (1, 2, 3)
        for year in (2001, 2003, 2004)
    ]
    records = pd.DataFrame(rows, columns=["site", "year", "count"])
    result = rf.trends(records)
    assert list(result.totals.index) == [2001, 2002, 2003, 2004]
    assert result.totals.loc[2002, ["observed", "imputed_share"]].tolist() == [0, 1]
    assert result.totals.loc[2002, "total"] == pytest.approx(7200, rel=0.03)
    assert result.slope.multiplier == pytest.approx(1.2, rel=1e-3)
    assert_limits_ordered(result)
    trim_result = rf.trends(records, model="trim")
    assert np.isnan(trim_result.totals.loc[2002, "total"])
    assert trim_result.slope.multiplier == pytest.approx(1.2, rel=1e-3)


def test_complete_table_has_exact_totals_but_uncertain_slope(survey):
    result = rf.trends(survey.complete)
    np.testing.assert_array_equal(result.totals["lower"], result.totals["upper"])
    assert result.slope.upper - result.slope.lower > 0.01


@pytest.mark.parametrize("seed", range(4))
def test_sparse_counts_with_all_zero_site_have_ordered_limits(seed):
    rng = np.random.default_rng(seed)
    sites = list("abcdefgh")
    counts = pd.DataFrame(rng.poisson(0.3, (8, 5)), sites, range(2000, 2005), dtype=float)
    counts.loc["a"] = 0
    counts.loc["b", 2000] = 1
    counts = counts.mask((rng.random(counts.shape) < 0.4) & (counts.index != "b")[:, None])
    result = rf.trends(counts)
    assert list(result.imputed.index) == sites
    assert_limits_ordered(result)


def test_duplicate_visit_is_rejected_without_duplicates_option():
    records = pd.DataFrame(
        {"site": list("aaabb"), "year": [2001, 2001, 2002, 2001, 2002], "count": [3, 8, 4, 10, 20]}
    )
    with pytest.raises(rf.InputError, match=r"Site 'a', year 2001.*duplicates='max'"):
        rf.trends(records)
    for policy, expected in {"sum": 21, "mean": 16, "max": 18}.items():
        assert rf.trends(records, duplicates=policy).totals.loc[2001, "observed"] == expected


@pytest.mark.parametrize("value", [-1, 2.5, np.inf, "many"])
def test_invalid_count_is_reported_with_site_and_year(survey, value):
    counts = survey.counts.astype(object)
    counts.loc["site_03", 2017] = value
    with pytest.raises(
        rf.InputError, match=r"'site_03', year 2017: .* is not a count.*NaN in its place"
    ):
        rf.trends(counts)


def test_base_year_and_period_are_validated_and_applied(survey):
    counts = survey.counts.copy()
    counts[2015] *= 0
    with pytest.raises(rf.InputError, match="base year 2015 has an observed total of 0"):
        rf.trends(counts, base_year=2015)
    with pytest.raises(rf.InputError, match="two of the surveyed years"):
        rf.trends(counts, period=(1990, 2015))
    result = rf.trends(counts, base_year=2020, period=(2018, 2022))
    assert result.index.loc[2020].tolist() == [1, 0, 1, 1]
    assert rf.trends(counts).slope_over(2018, 2022) == result.slope
    log_totals = np.log(result.totals.loc[2018:2022, "total"])
    expected_slope, _ = np.polyfit(log_totals.index, log_totals, 1)
    assert result.slope.log_slope == pytest.approx(expected_slope)


@pytest.mark.parametrize("model", ["state-space", "trim"])
def test_overall_and_region_totals_are_weighted_sums(survey, model):
    weights = pd.Series(np.arange(60) % 3 + 0.5, survey.counts.index)
    regions = survey.sites["region"]
    result = rf.trends(survey.counts, site_weights=weights[::-1], regions=regions, model=model)
    np.testing.assert_allclose(result.totals["total"], weights @ result.imputed)
    expected = result.imputed.mul(weights, axis=0).groupby(regions).sum()
    np.testing.assert_allclose(result.region_totals["total"].unstack(), expected)
    assert list(result.region_slopes.index) == ["east", "north", "west"]


@pytest.mark.parametrize("model", ["state-space", "loris", "trim"])
def test_imputed_values_are_proportional_to_effort(model):
    rng = np.random.default_rng(0)
    effort = pd.DataFrame(rng.choice([1.0, 4.0], (30, 6)), columns=range(2000, 2006))
    counts = (100 * effort).mask(rng.random(effort.shape) < 0.2)
    imputed = rf.trends(counts, effort=effort, model=model).imputed
    np.testing.assert_allclose(imputed, 100 * effort, rtol=0.02)


def test_monthly_counts_are_summed_to_yearly_totals():
    rng = np.random.default_rng(0)
    month_factors = {"Dec": 1, "Jan": 6, "Feb": 2}
    rows = [
        (site, year, month, rng.poisson(20 * (1 + site) * factor))
        for site in range(12)
        for year in range(2000, 2006)
        for month, factor in month_factors.items()
    ]
    records = pd.DataFrame(rows, columns=["site", "year", "month", "count"])
    result = rf.trends(records.sample(frac=0.6, random_state=0))
    expected = records.groupby("year")["count"].sum()
    np.testing.assert_allclose(result.totals["total"], expected, rtol=0.03)
    assert result.imputed.shape == (12, 18)
    assert_limits_ordered(result)


def test_multiple_species_match_separate_runs_despite_undetected_species(long_table, result):
    teal = long_table[["site", "year", "count"]].assign(species="teal")
    smew = teal.assign(species="smew", count=teal["count"].clip(upper=0))
    coot = teal[::7].assign(species="coot")
    records = pd.concat([teal, smew, coot])
    with_missing = rf.trends(records, absent="missing", n_jobs=2)
    pd.testing.assert_frame_equal(with_missing["teal"].totals, result.totals)
    assert with_missing.slopes["category"].tolist()[:2] == [result.slope.category, "unknown"]
    assert "none was seen" in with_missing.slopes.loc["smew", "note"]
    with_zeros = rf.trends(records, absent="zero", model="trim")
    visit_count = teal["count"].count()
    assert with_zeros["coot"].counts.count().sum() == visit_count
    assert with_missing["coot"].counts.count().sum() < visit_count


@pytest.mark.parametrize(
    ("lower", "upper", "category"),
    [
        (1.06, 1.1, "strong increase"),
        (1.01, 1.1, "moderate increase"),
        (0.96, 1.04, "stable"),
        (0.94, 1.04, "uncertain"),
        (0.9, 0.99, "moderate decrease"),
        (0.9, 0.94, "strong decrease"),
    ],
)
def test_category_follows_interval_of_multiplier(lower, upper, category):
    assert Slope(0.0, 0.0, np.log(lower), np.log(upper), 2000, 2010).category == category


def test_imputations_have_lower_deviance_than_trim_and_calibrated_intervals():
    is_covered = []
    z_scores = []
    deviances = []
    trim_deviances = []
    for seed in range(8):
        survey = rf.datasets.waterbirds(80, 12, random_state=seed)
        result = rf.trends(survey.counts)
        is_missing = survey.counts.isna().to_numpy()
        truth = survey.complete.to_numpy()[is_missing]
        draws = np.array(result.sample(100))[:, is_missing]
        lower, upper = np.quantile(draws, [0.025, 0.975], axis=0)
        is_covered.extend((lower <= truth) & (truth <= upper))
        z_scores.extend((survey.complete.sum() - result.totals["total"]) / result.totals["se"])
        deviances.append(kl_div(truth, result.imputed.to_numpy()[is_missing]).mean())
        trim_imputed = rf.trends(survey.counts, model="trim").imputed
        trim_deviances.append(kl_div(truth, trim_imputed.to_numpy()[is_missing]).mean())
    assert np.mean(deviances) < 0.97 * np.mean(trim_deviances)
    assert 0.93 < np.mean(is_covered) < 0.97
    # Over 96 yearly totals, intervals that are a third too narrow or too wide fail this.
    assert 0.8 < np.sqrt(np.mean(np.square(z_scores))) < 1.25


def test_imputed_tables_keep_columns_of_wide_input(survey):
    counts = survey.counts.drop(columns=2018).iloc[:, ::-1]
    result = rf.trends(counts)
    assert 2018 in result.totals.index
    for table in (result.imputed, result.sample(1)[0]):
        pd.testing.assert_frame_equal(table.where(counts.notna()), counts, check_column_type=False)


def test_sites_that_join_late_get_separate_trend():
    rng = np.random.default_rng(0)
    times = np.arange(15)
    is_late = np.arange(120)[:, None] % 2 == 1
    means = np.exp(rng.normal(3, 0.5, (120, 1)) + np.where(is_late, 0.08, -0.08) * (times - 7))
    complete = rng.poisson(means * rng.gamma(4, 0.25, means.shape))
    start_times = np.where(is_late, rng.integers(6, 10, (120, 1)), 0)
    counts = pd.DataFrame(complete, columns=2000 + times).where(times >= start_times)
    true_slope, _ = np.polyfit(times, np.log(means.sum(axis=0)), 1)
    result = rf.trends(counts)
    trim_slope = rf.trends(counts, model="trim").slope
    assert result.effects is None
    assert abs(result.slope.log_slope - true_slope) < abs(trim_slope.log_slope - true_slope) / 2

    # A covariate named "time" must not collide with the model's terms in the time of visits.
    covariates = pd.DataFrame({"time": rng.normal(size=15)}, counts.columns)
    scaled_counts = (counts * np.exp(0.5 * covariates["time"])).round()
    effects = rf.trends(scaled_counts, year_covariates=covariates).effects
    assert effects.set_index("name").loc["time", "effect"] == pytest.approx(0.5, abs=0.1)


def test_departures_are_scaled_by_site_size():
    times = np.arange(12)
    means = np.full((20, 12), 40.0)
    means[0] = 1e5 * np.exp(0.01 * times)
    means[1] *= np.exp(-0.2 * times)
    means[2:5] = 1e5
    counts = pd.DataFrame(np.random.default_rng(0).poisson(means), columns=2000 + times)
    assert rf.trends(counts, model="trim").departures.index[0] == 1


def test_slope_text_has_total_change_and_adjacent_class():
    slope = Slope(-0.02, 0.01, -0.0405, 0.0005, 2000, 2020)
    assert repr(slope).startswith("Stable from 2000 to 2020, bordering on moderate decrease: -2.0%")
    assert repr(slope).endswith("or -33% in all (-56% to +1%).")
    assert slope.as_dict()["yearly_lower"] == pytest.approx(np.exp(-0.0405) - 1)
    assert Slope(-0.01, 0.01, -0.03, 0.01, 2000, 2020).bordering is None


def test_importing_trends_does_not_load_scikit_learn():
    code = "import sys, rankframe as rf; rf.trends; print(*sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    modules = output.stdout.split()
    assert "rankframe.monitoring.api" in modules
    assert "sklearn" not in modules
