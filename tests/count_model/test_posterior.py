"""The count model's posterior moments and imputations against simulation."""

import numpy as np
import pytest

import rankframe as rf
from rankframe._linalg.simd import FLOAT32_WIDTH
from rankframe.count_model.linearized_exp import (
    compute_linearized_exp,
    compute_linearized_exp_moments,
)
from rankframe.impute.state_space import StateSpaceModel


def test_linearized_exp_moments_match_monte_carlo():
    deviations = np.linspace(0, 3, FLOAT32_WIDTH, dtype=np.float32)[None]
    moments = np.empty((2, 1, FLOAT32_WIDTH), np.float32)
    compute_linearized_exp_moments(deviations, moments)

    normals = np.random.default_rng(0).normal(size=(200_000, 1))
    samples = compute_linearized_exp(normals * deviations)
    expected = [samples.mean(axis=0), (samples**2).mean(axis=0)]
    np.testing.assert_allclose(moments[:, 0], expected, rtol=0.04)


def test_weighted_regional_totals_match_moments_of_samples():
    survey = rf.datasets.waterbirds(90, 8, random_state=3)
    weights = 1 + survey.sites["latitude"] % 2
    regions = survey.sites["region"]
    result = rf.trends(
        survey.counts,
        site_covariates=survey.sites[["log_area"]],
        regions=regions,
        site_weights=weights,
    )
    # Draws x regions x years.
    totals = np.array(
        [table.mul(weights, axis=0).groupby(regions).sum() for table in result.sample(600)]
    )

    mean_ratios = totals.mean(axis=0).ravel() / result.region_totals["total"]
    regional_se_ratios = totals.std(axis=0).ravel() / result.region_totals["se"]
    overall_se_ratios = totals.sum(axis=1).std(axis=0) / result.totals["se"]
    assert np.mean(mean_ratios) == pytest.approx(1, abs=0.015)
    assert np.median(regional_se_ratios) == pytest.approx(1, abs=0.07)
    assert np.median(overall_se_ratios) == pytest.approx(1, abs=0.07)


def test_low_rank_interaction_is_estimated(monkeypatch):
    fitted_models = []
    fit_model = StateSpaceModel.fit

    def record_fit(convex_fit, encoder):
        fitted_models.append(fit_model(convex_fit, encoder))
        return fitted_models[-1]

    monkeypatch.setattr(StateSpaceModel, "fit", record_fit)
    rng = np.random.default_rng(0)
    log_means = 5 + 0.5 * rng.normal(size=(400, 2)) @ rng.normal(size=(2, 14))
    counts = rng.poisson(np.exp(log_means))
    missing_mask = rng.random(counts.shape) < 0.3
    model = rf.Loris("poisson").fit(np.where(missing_mask, np.nan, counts), times=np.arange(14))

    assert fitted_models[0].count_model.interaction_loadings.shape[1] >= 2
    errors = (np.log(model.impute()) - log_means)[missing_mask]
    assert np.std(errors) < 0.3 * np.std(log_means)


def test_imputations_use_covariates_groups_and_dictionary():
    rng = np.random.default_rng(0)
    area = rng.normal(size=200)
    group = np.arange(200) % 2
    effort = rng.normal(size=(200, 10))
    is_storm = rng.random((200, 10)) < 0.2
    group_effects = rng.normal(0, 0.7, (2, 10))
    log_means = 4 + area[:, None] + group_effects[group] + 0.5 * effort - is_storm
    counts = np.where(rng.random(log_means.shape) < 0.5, np.nan, rng.poisson(np.exp(log_means)))
    counts[:10] = np.nan
    model = rf.Loris("poisson").fit(
        counts,
        row_covariates=area[:, None],
        row_groups=group,
        cell_covariates={"effort": effort},
        dictionary=[is_storm.astype(float)],
        times=np.arange(10)[::-1],
    )

    errors = np.abs(np.log(np.maximum(model.impute(), 0.5)) - log_means)
    assert errors[10:][np.isnan(counts[10:])].mean() < 0.12
    assert errors[:10].mean() < 0.2
