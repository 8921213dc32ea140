"""`trends(model="loris")` is the convex Poisson estimator, with bootstrap errors."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf

SURVEY = rf.datasets.waterbirds(70, 12, random_state=1)


@pytest.fixture(scope="module")
def result():
    return rf.trends(
        SURVEY.counts,
        site_covariates=SURVEY.sites[["log_area", "latitude"]],
        year_covariates=SURVEY.years,
        model="loris",
    )


def test_imputed_values_are_those_of_the_convex_optimum(result):
    model = rf.Loris("poisson", refine=None).fit(
        SURVEY.counts,
        row_covariates=SURVEY.sites[["log_area", "latitude"]],
        column_covariates=SURVEY.years,
    )
    assert result.method == "loris"
    assert result.model.objective_ == pytest.approx(model.objective_)
    np.testing.assert_allclose(result.imputed, SURVEY.counts.fillna(model.fitted()))
    assert result.validation.index[0] == "loris"


def test_default_model_is_named_state_space():
    result = rf.trends(SURVEY.counts)
    assert result.method == "state-space"
    assert "state-space" in result.summary()
    assert "state-space" in rf.report.html(result)


def test_standard_errors_are_those_of_the_imputations_and_cover_the_truth(result):
    totals = result.totals
    sampled_totals = np.array([table.sum() for table in result.sample(60)])
    assert np.median(sampled_totals.std(axis=0) / totals["se"]) == pytest.approx(1, abs=0.2)
    assert SURVEY.complete.sum().between(totals["lower"], totals["upper"]).sum() >= 10


def test_true_covariate_is_selected_and_covered(result):
    effects = result.effects.set_index("name")
    assert effects["kind"].tolist() == ["site", "site", "year", "year"]
    assert effects.loc["log_area", "lower"] < 0.6 < effects.loc["log_area", "upper"]
    assert effects.loc["log_area", "selected"] > 0.95 > effects.loc["latitude", "selected"]


def test_effort_and_visit_covariates_are_used():
    rng = np.random.default_rng(0)
    index = pd.Index([f"s{number}" for number in range(30)])
    effort, wind = (
        pd.DataFrame(rng.uniform(1, 4, (30, 6)), index, range(2001, 2007)) for _ in "ab"
    )
    means = 20 * effort * np.exp(-0.3 * wind)
    is_missing = rng.random(means.shape) < 0.3
    counts = pd.DataFrame(rng.poisson(means), index, means.columns).mask(is_missing)
    result = rf.trends(counts, effort=effort, visit_covariates={"wind": wind}, model="loris")
    assert result.effects["effect"].item() == pytest.approx(-0.3, abs=0.05)
    np.testing.assert_allclose(
        result.imputed.to_numpy()[is_missing], means.to_numpy()[is_missing], rtol=0.2
    )
