"""Rare, extinct and colonising species, outlier counts, and weakly identified trends."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from rankframe.monitoring import state_space_estimates

ALL_MODELS = pytest.mark.parametrize("model", ["state-space", "loris", "trim"])


def simulate_counts(profile, n_sites=40, seed=0, log_mean=3.0, observed_fraction=0.7, size=8):
    """Return negative binomial counts with missing values, and the complete counts.

    `profile` multiplies the site means, by year or by cell.
    """
    rng = np.random.default_rng(seed)
    means = np.exp(rng.normal(log_mean, 0.7, (n_sites, 1))) * profile
    complete = pd.DataFrame(
        rng.poisson(means * rng.gamma(size, 1 / size, means.shape)), dtype=float
    )
    complete.columns += 2000
    return complete.where(rng.random(means.shape) < observed_fraction), complete


def simulate_zero_inflated_counts(seed, n_sites=150, n_years=20):
    """Half of the counts are zeros, in runs of consecutive years."""
    rng = np.random.default_rng(seed)
    uniforms = rng.random((n_sites, n_years))
    for year in range(1, n_years):
        is_repeated = rng.random(n_sites) < 0.4
        uniforms[is_repeated, year] = uniforms[is_repeated, year - 1]
    is_occupied = uniforms < rng.beta(1.5, 1.5, (n_sites, 1))
    return simulate_counts(is_occupied, n_sites, seed, log_mean=5, size=1.5)


def build_exponential_trend(log_slope, n_years=12):
    return np.exp(np.multiply.outer(log_slope, np.arange(n_years)))


def assert_no_infinite_values(result):
    for table in (result.totals, result.index, result.imputed, result.sample(1)[0]):
        assert not np.isinf(table).any(axis=None)


@ALL_MODELS
def test_regions_have_separate_trends(model):
    is_north = np.arange(40) < 14
    counts, _ = simulate_counts(build_exponential_trend(np.where(is_north, 0.07, -0.08)))
    counts.iloc[2:14, :5] = np.nan
    counts.iloc[:2], _ = simulate_counts(
        build_exponential_trend(0.07), 2, observed_fraction=1, size=200
    )
    regions = pd.Series(np.where(is_north, "north", "south"))
    result = rf.trends(counts, regions=regions, model=model)
    north_slope = rf.trends(counts[is_north], model=model).slope
    slopes = result.region_slopes["log_slope"]
    tolerance = 1e-9 if model == "trim" else 0.02
    assert slopes["north"] == pytest.approx(north_slope.log_slope, abs=tolerance)
    assert slopes.tolist() == pytest.approx([0.07, -0.08], abs=0.025)
    totals = result.region_totals.loc["south", "total"]
    np.testing.assert_allclose(result.region_index.loc["south", "index"], totals / totals[2000])


@pytest.mark.parametrize("factor", [1 / 3, 3])
def test_single_count_does_not_determine_yearly_total(factor):
    counts, complete = simulate_counts(build_exponential_trend(0), 80, size=3)
    baseline = rf.trends(counts).totals
    site = complete.sum(axis=1).sort_values().index[30]
    counts[2006] = np.nan
    counts.loc[site, 2006] = round(factor * complete.loc[site].mean())
    sparse_year = rf.trends(counts).totals.loc[2006]
    assert sparse_year["total"] == pytest.approx(baseline["total"].mean(), rel=0.1)
    assert sparse_year["se"] > 1.5 * baseline.loc[2006, "se"]


@ALL_MODELS
@pytest.mark.parametrize("detection_count", [0, 1, 3])
@pytest.mark.parametrize("months", [[1], [11, 12, 1]])
def test_scarce_species_has_unknown_trend_and_is_not_imputed(model, detection_count, months):
    counts, _ = simulate_counts(np.zeros(12 * len(months)), observed_fraction=0.4)
    counts.columns = pd.MultiIndex.from_product(
        [range(2000, 2012), months], names=["year", "month"]
    )
    for index in range(detection_count):
        counts.iloc[5 * index, 4 * index + 1] = 1
    result = rf.trends(counts, model=model)
    assert result.slope.category == "unknown"
    assert "seen" in result.slope.reason
    assert result.slope.reason in str(result.slope)
    assert result.totals["total"].sum() <= detection_count
    assert result.totals["upper"].max() < 30
    assert_no_infinite_values(result)
    assert "Unknown" in rf.report.html(result)


@ALL_MODELS
def test_extinct_species_has_trend_only_if_it_declined_first(model):
    is_extant = np.arange(20) < 12
    declining_counts, _ = simulate_counts(build_exponential_trend(-0.2, 20) * is_extant)
    overall_slope = rf.trends(declining_counts, model=model).slope
    assert (overall_slope.category, overall_slope.last_year) == ("strong decrease", 2011)
    late_slope = rf.trends(declining_counts, model=model, period=(2012, 2019)).slope
    assert (late_slope.category, late_slope.reason) == ("unknown", "none was seen")
    stable_counts, _ = simulate_counts(is_extant)
    assert rf.trends(stable_counts, model=model).slope.reason == "none has been seen since 2011"


@ALL_MODELS
def test_region_without_detections_has_no_index_or_trend(model):
    counts, _ = simulate_counts(np.outer(np.arange(40) < 30, np.ones(12)))
    result = rf.trends(counts, regions=pd.Series(["wet"] * 30 + ["dry"] * 10), model=model)
    assert result.region_slopes["category"].tolist() == ["unknown", "stable"]
    assert result.region_totals.loc["dry", "total"].max() < 1
    assert result.region_index.loc["dry"].isna().all(axis=None)


@ALL_MODELS
def test_trend_of_colonising_species_starts_at_first_detection(model):
    counts, _ = simulate_counts(np.r_[np.zeros(10), build_exponential_trend(0.3, 14)], log_mean=0)
    result = rf.trends(counts, model=model)
    assert result.slope.first_year == result.base_year == 2010
    assert result.slope.log_slope == pytest.approx(0.3, abs=0.03)
    assert result.totals.loc[:2009, "total"].max() < 2


@pytest.mark.parametrize(("outlier", "year"), [(10_000, 2005), (250_000, 2010)])
def test_outlier_count_does_not_affect_other_years(outlier, year):
    counts, complete = simulate_counts(build_exponential_trend(0))
    counts.loc[3, [year - 3, year + 1]] = np.nan
    counts.loc[3, year] = complete.loc[3, year]
    baseline = rf.trends(counts).totals["total"]
    counts.loc[3, year] = outlier
    totals = rf.trends(counts).totals["total"]
    assert totals[year] > outlier
    np.testing.assert_allclose(totals.drop(year), baseline.drop(year), rtol=0.05)


@pytest.mark.parametrize("argument", ["site_covariates", "visit_covariates"])
def test_covariate_is_not_extrapolated_beyond_observed_range(argument):
    area = pd.Series(np.exp(np.random.default_rng(0).normal(0, 1, 40)), name="area")
    counts, complete = simulate_counts(np.outer(area, np.ones(12)))
    counts.loc[0] = np.nan
    area[0] = 30 * area.max()
    covariates = {
        "site_covariates": area,
        "visit_covariates": {"area": pd.DataFrame(dict.fromkeys(counts.columns, area))},
    }
    imputed_mean = rf.trends(counts, **{argument: covariates[argument]}).imputed.loc[0].mean()
    assert complete.mean(axis=1).median() < imputed_mean < 3 * complete.max(axis=None)


@ALL_MODELS
def test_trend_across_disconnected_periods_is_unknown(model):
    profile = np.repeat([1, 5], 20)[:, None] * build_exponential_trend(-0.03)
    counts, _ = simulate_counts(profile, observed_fraction=1)
    counts.iloc[:20, 6:] = np.nan
    counts.iloc[20:, :6] = np.nan
    result = rf.trends(counts, model=model)
    assert result.slope.reason == "no site with birds links 2000 to 2006"
    assert_no_infinite_values(result)
    assert rf.trends(counts, period=(2006, 2011)).slope.log_slope == pytest.approx(-0.03, abs=0.04)


@pytest.mark.parametrize("weight", [1 / 267, 1000])
def test_constant_site_weight_changes_neither_slope_nor_index(weight):
    counts, _ = simulate_counts(build_exponential_trend(0.02), log_mean=0)
    unweighted = rf.trends(counts)
    weighted = rf.trends(counts, site_weights=np.full(40, weight))
    assert weighted.slope.as_dict() == pytest.approx(unweighted.slope.as_dict())
    pd.testing.assert_frame_equal(weighted.index, unweighted.index)


def test_unoccupied_sites_rank_last_in_departures():
    counts, _ = simulate_counts(build_exponential_trend(np.r_[-0.3, np.zeros(39)]), log_mean=6)
    counts.iloc[30:] = np.where(np.eye(10, 12), 0, np.nan)
    result = rf.trends(counts)
    assert result.departures.index[0] == 0
    assert set(result.departures.index[-10:]) == set(range(30, 40))


def test_category_effects_are_pooled_and_predict_unvisited_sites():
    town_codes = np.arange(600) % 150
    effects = np.random.default_rng(1).normal(0, 2, 150)[town_codes]
    counts, _ = simulate_counts(np.outer(np.exp(effects), np.ones(6)), 600)
    counts.iloc[:150] = np.nan
    towns = pd.Series(town_codes, name="town").map("town {}".format)
    imputed_means = rf.trends(counts, site_covariates=towns).imputed[:150].mean(axis=1)
    assert np.corrcoef(np.log(imputed_means), effects[:150])[0, 1] > 0.9


def test_draws_of_zero_inflated_counts_match_zero_fraction_and_sum():
    counts, complete = simulate_zero_inflated_counts(0)
    result = rf.trends(counts)
    is_missing = counts.isna().to_numpy()
    truth = complete.to_numpy()[is_missing]
    draws = np.array(result.sample(200))[:, is_missing]
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=0)
    assert np.mean(draws == 0) == pytest.approx(np.mean(truth == 0), abs=0.04)
    assert result.imputed.to_numpy()[is_missing].sum() == pytest.approx(truth.sum(), rel=0.12)
    assert 0.94 < np.mean((lower <= truth) & (truth <= upper)) < 0.99


def test_draws_of_underdispersed_counts_have_fewer_zeros_than_poisson():
    complete = pd.DataFrame(
        np.random.default_rng(0).binomial(2, 0.7, (200, 12)), columns=range(2000, 2012)
    )
    counts = complete.mask(np.random.default_rng(1).random(complete.shape) < 0.2)
    draws = np.array(rf.trends(counts).sample(10))[:, counts.isna()]
    # Poisson counts of this mean would be 0 in a quarter of the visits.
    assert np.mean(draws == 0) == pytest.approx(0.09, abs=0.07)


def test_estimates_are_invariant_to_seed_and_site_order():
    counts, _ = simulate_zero_inflated_counts(1, 60, 12)
    original = rf.trends(counts)
    shuffled = rf.trends(counts.sample(frac=1, random_state=0), random_state=5)
    pd.testing.assert_frame_equal(original.totals, shuffled.totals, rtol=1e-3)
    assert original.slope.as_dict() == pytest.approx(shuffled.slope.as_dict(), abs=1e-4)
    assert original.coverage != shuffled.coverage


def test_held_out_counts_do_not_leak_into_validation_fit(monkeypatch):
    fit_sites = state_space_estimates.fit_sites
    training_sets = []

    def record_training_sites(design, sites):
        training_sets.append(sites)
        return fit_sites(design, sites)

    monkeypatch.setattr(state_space_estimates, "fit_sites", record_training_sites)
    counts, _ = simulate_counts(build_exponential_trend(0))
    result = rf.trends(counts)
    validation_sites = min(training_sets, key=lambda sites: sites.weights.sum())
    is_held_out = counts.notna().to_numpy() & (validation_sites.weights == 0)
    assert is_held_out.sum() > 30
    assert not validation_sites.counts[is_held_out].any()
    errors = np.abs(rf.trends(counts.mask(is_held_out)).imputed - counts).to_numpy()[is_held_out]
    reported_error = result.validation.loc["state-space", "mean_absolute_error"]
    assert reported_error == pytest.approx(errors.mean())


def test_loris_estimator_imputes_yearly_counts_like_trends():
    counts, _ = simulate_zero_inflated_counts(2, 50, 10)
    imputed = rf.Loris("poisson").fit(counts.iloc[:, ::-1]).impute()
    pd.testing.assert_frame_equal(
        imputed.iloc[:, ::-1], rf.trends(counts).imputed, rtol=1e-3, check_column_type=False
    )
