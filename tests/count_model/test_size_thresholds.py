"""Both sides of each size threshold of the count model, on the same input."""

from dataclasses import replace

import numpy as np
import pytest

import rankframe as rf
from rankframe._linalg.blocks import LocalBlocks
from rankframe._linalg.simd import FLOAT32_WIDTH
from rankframe.count_model.design import Sites, build_site_design
from rankframe.count_model.hyperparameters import HYPERPARAMETERS
from rankframe.count_model.posterior import SitePosterior
from rankframe.count_model.predictive import ChunkedPredictive, PosteriorPredictive
from rankframe.count_model.training import fit_count_model
from rankframe.loris.objective.timeline import Timeline


def simulate_sites(site_count=60, column_count=10):
    counts = rf.datasets.waterbirds(site_count, column_count).counts.to_numpy()
    design = build_site_design(Timeline(np.arange(float(column_count))), [], 1)
    sites = Sites(
        counts=np.nan_to_num(counts),
        weights=np.isfinite(counts).astype(float),
        offset=np.zeros(counts.shape),
        features=np.zeros((site_count, 0)),
        visit_features=np.zeros((*counts.shape, 0)),
        regions=np.zeros(site_count, int),
    )
    return design, design.add_mundlak_terms(sites)


def fit_model(design, sites):
    model, _ = fit_count_model(LocalBlocks([sites]), lambda block: block, design)
    return model


def predict_missing_counts(design, sites):
    predictive = PosteriorPredictive(sites, fit_model(design, sites), is_joint=False)
    return predictive.means * (sites.weights == 0)


def test_cached_and_recomputed_posteriors_give_similar_imputations(monkeypatch):
    design, sites = simulate_sites()
    cached = predict_missing_counts(design, sites)
    monkeypatch.setattr("rankframe.count_model.training.MAX_CACHED_OBSERVATIONS", 0)
    recomputed = predict_missing_counts(design, sites)

    # The two take different numbers of steps, so they agree to the tolerance of training only.
    assert not np.array_equal(recomputed, cached)
    np.testing.assert_allclose(recomputed.sum(axis=0), cached.sum(axis=0), rtol=0.03)
    np.testing.assert_allclose(recomputed, cached, rtol=0.08)


@pytest.mark.parametrize(
    ("name", "value"), [("CELLS_PER_CHUNK", 100), ("QUADRATIC_COST_MIN_COLUMNS", 0.1)]
)
def test_chunk_size_does_not_change_imputations(monkeypatch, name, value):
    design, sites = simulate_sites()
    assert len(sites.split_into_slices()) == 1
    expected = predict_missing_counts(design, sites)
    monkeypatch.setattr(f"rankframe.count_model.design.{name}", value)

    assert len(sites.split_into_slices()) >= 5
    np.testing.assert_allclose(predict_missing_counts(design, sites), expected, rtol=1e-3)


def test_cached_and_recomputed_predictives_give_equal_samples(monkeypatch):
    design, sites = simulate_sites()
    model = fit_model(design, sites)
    monkeypatch.setattr("rankframe.count_model.design.CELLS_PER_CHUNK", 200)
    cached = ChunkedPredictive(sites, model)
    monkeypatch.setattr("rankframe.count_model.predictive.MAX_CACHED_ENTRIES", 0)
    recomputed = ChunkedPredictive(sites, model)

    for seed in range(2):
        np.testing.assert_array_equal(
            recomputed.draw_completed_table(model.global_effects, np.random.default_rng(seed)),
            cached.draw_completed_table(model.global_effects, np.random.default_rng(seed)),
        )
    assert len(cached._cache) == 3
    assert not recomputed._cache


@pytest.mark.parametrize("column_count", [FLOAT32_WIDTH, FLOAT32_WIDTH + 1])
def test_information_matches_dense_algebra_in_one_and_two_simd_batches(column_count):
    design, sites = simulate_sites(20, column_count)
    model = fit_model(design, sites)
    # Only the last column is in the second batch, so the site must have observed it.
    site = sites[np.flatnonzero(sites.weights[:, -1])[:1]]
    posterior = SitePosterior(site, model)
    posterior.update(3)

    information = posterior.to_table(posterior.compute_linear_responses().scores)[0]

    process = model.process
    (probabilities,) = posterior.class_probabilities
    variances = np.exp(np.log(process.variances[0]) @ probabilities)
    decay_rates = np.zeros(len(variances))
    decay_rates[-1:] = np.exp(np.log(process.decay_rates[0]) @ probabilities)
    times = process.times[posterior.column_indices]
    loadings = process.loadings[posterior.column_indices]
    decays = np.exp(-np.abs(times[:, None] - times)[..., None] * decay_rates)
    prior = np.einsum("ia,ja,a,ija->ij", loadings, loadings, variances, decays)
    noise_variances = 1 / (posterior.precision @ probabilities)
    expected = np.linalg.inv(prior + np.diag(noise_variances))[1:, 1:]
    is_observed = site.weights[0] > 0
    np.testing.assert_allclose(
        information[np.ix_(is_observed, is_observed)], expected, atol=1e-3 * expected.max()
    )


def test_site_trends_are_omitted_beyond_max_trend_covariates(monkeypatch):
    survey = rf.datasets.waterbirds(60, 10)
    covariates = survey.sites[["log_area", "latitude"]]

    def fit_trends(max_trend_covariates):
        hyperparameters = replace(HYPERPARAMETERS, max_trend_covariates=max_trend_covariates)
        monkeypatch.setattr("rankframe.monitoring.design.HYPERPARAMETERS", hyperparameters)
        return rf.trends(survey.counts, site_covariates=covariates)

    with_trends = fit_trends(2)
    without_trends = fit_trends(1)

    assert with_trends.effects["kind"].tolist() == ["site", "site", "site trend", "site trend"]
    assert without_trends.effects["kind"].tolist() == ["site", "site"]
    differences = without_trends.totals["total"] - with_trends.totals["total"]
    assert (differences.abs() < with_trends.totals["se"]).all()


def test_dropping_weak_convex_components_does_not_increase_error(monkeypatch):
    rng = np.random.default_rng(0)
    log_means = 3 + 0.5 * rng.normal(size=(150, 2)) @ rng.normal(size=(2, 16))
    missing_mask = rng.random(log_means.shape) < 0.2
    counts = np.where(missing_mask, np.nan, rng.poisson(np.exp(log_means)))

    def compute_log_error(max_components):
        hyperparameters = replace(HYPERPARAMETERS, max_convex_components=max_components)
        monkeypatch.setattr("rankframe.impute.state_space.HYPERPARAMETERS", hyperparameters)
        model = rf.Loris("poisson").fit(counts)
        assert model.imputation_model_ == "state-space"
        assert model.rank_ > 2
        return np.std(np.log(model.impute()[missing_mask]) - log_means[missing_mask])

    full_error = compute_log_error(max_components=counts.shape[1])
    truncated_error = compute_log_error(max_components=2)

    # The true rank is 2, so the dropped components are noise.
    assert truncated_error < full_error < 0.3 * np.std(log_means)
