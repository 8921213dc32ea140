"""Selection of the penalties, the time scale and the negative binomial size."""

import numpy as np
import pytest

import rankframe as rf
from tests.loris.samples import mask_at_random, simulate_measurements, simulate_people


def simulate_counts(interaction_scale, *, size=None, shape=(120, 15)):
    """Return Poisson or negative binomial counts with 25% missing, and their means."""
    row_count, column_count = shape
    rng = np.random.default_rng(0)
    scores = interaction_scale * rng.normal(size=(row_count, 2))
    interaction = scores @ rng.normal(size=(2, column_count))
    row_effects = rng.normal(2.5, 0.7, (row_count, 1))
    column_effects = rng.normal(0, 0.3, column_count)
    means = np.exp(row_effects + column_effects + interaction)
    rates = means if size is None else means * rng.gamma(size, 1 / size, shape)
    counts = rng.poisson(rates)
    return np.where(rng.random(shape) < 0.25, np.nan, counts), means


def test_cross_validation_is_near_best_penalty_at_any_noise_level():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(150, 3)) @ rng.normal(size=(3, 25))
    is_missing = rng.random(signal.shape) < 0.3

    def compute_error(imputed):
        return np.mean((imputed - signal)[is_missing] ** 2)

    for noise_level in (0.01, 1.0):
        table = np.where(is_missing, np.nan, signal + noise_level * rng.normal(size=signal.shape))
        model = rf.Loris().fit(table)
        fixed_penalty_errors = [
            compute_error(rf.Loris(interaction_penalty=noise_level * factor).fit_transform(table))
            for factor in (2, 5, 12)
        ]
        assert compute_error(model.impute()) < 1.15 * min(fixed_penalty_errors)
        assert model.held_out_deviance_ < 0.6 * model.effects_only_deviance_


def test_pure_noise_gains_little_from_interaction():
    table, means = simulate_counts(0.0)
    model = rf.Loris().fit(table)
    assert model.held_out_deviance_ > 0.95 * model.effects_only_deviance_
    assert np.median(np.abs(model.impute() / means - 1)[np.isnan(table)]) < 0.09


def test_universal_threshold_distinguishes_interaction_from_noise():
    settings = {"interaction_penalty": "qut", "row_effects": "free", "column_effects": "free"}
    null_table, _ = simulate_counts(0)
    null_model = rf.Loris("poisson", **settings).fit(null_table)
    assert null_model.interaction_test_.p_value > 0.05
    assert null_model.interaction_.rank == 0

    table, _ = simulate_counts(0.25)
    model = rf.Loris("poisson", **settings).fit(table)
    assert model.interaction_test_.p_value <= 0.01
    assert model.interaction_.rank in (2, 3)
    assert model.interaction_penalty_ == model.interaction_test_.threshold


@pytest.mark.parametrize("size", [1.5, 10])
@pytest.mark.parametrize(("interaction_scale", "penalty"), [(0.4, "cv"), (0.0, 25.0)])
def test_negative_binomial_size_is_recovered(size, interaction_scale, penalty):
    table, _ = simulate_counts(interaction_scale, size=size, shape=(200, 15))
    model = rf.Loris("negative_binomial", interaction_penalty=penalty).fit(table)
    assert model.size_ == pytest.approx(size, rel=0.25)


def test_time_kernel_is_selected_and_reduces_error_when_sites_drift():
    survey = rf.datasets.waterbirds(150, 20, drift=0.3)
    is_missing = survey.counts.isna().to_numpy()

    def compute_error(model):
        residuals = np.sqrt(model.fitted()) - np.sqrt(survey.complete)
        return np.mean(residuals.to_numpy()[is_missing] ** 2)

    with_kernel = rf.Loris(time_scale="auto").fit(survey.counts)
    without_kernel = rf.Loris(time_scale=None).fit(survey.counts)
    assert with_kernel.time_scale_ is not None
    assert compute_error(with_kernel) < compute_error(without_kernel)


def build_tuning_cases():
    """Return the settings of `Loris`, the table and the arguments of `fit`, by case name."""
    survey = rf.datasets.waterbirds(80, 12, drift=0.2)
    covariates = {"row_covariates": survey.sites, "column_covariates": survey.years}
    wide_table, _ = simulate_counts(0.3, shape=(60, 150))
    return {
        "counts": ({}, survey.counts, {}),
        "covariates": ({}, survey.counts, covariates | {"products": True}),
        "size": ({"family": "negative_binomial"}, survey.counts, covariates),
        "threshold": ({"interaction_penalty": "qut", "row_effects": "sparse"}, survey.counts, {}),
        "mixed": ({}, mask_at_random(simulate_people(300)), {"row_groups": "region"}),
        "wide": ({}, wide_table, {}),
    }


@pytest.mark.parametrize("case_name", build_tuning_cases())
def test_tuned_settings_reproduce_fit_without_tuning(case_name):
    settings, table, fit_arguments = build_tuning_cases()[case_name]
    model = rf.Loris(tol=1e-7, **settings).fit(table, **fit_arguments)
    expected_settings = {
        name: getattr(model, f"{name}_", value) for name, value in model.get_params().items()
    }
    assert model.settings_ == expected_settings
    refit = rf.Loris(**model.settings_).fit(table, **fit_arguments)
    assert refit.validation_.empty
    assert refit.rank_ == model.rank_ > 0
    assert refit.objective_ == pytest.approx(model.objective_, rel=2e-7)
    np.testing.assert_allclose(refit.fitted("link"), model.fitted("link"), rtol=1e-3, atol=3e-3)


@pytest.mark.parametrize("family", ["poisson", "gaussian"])
def test_refine_changes_imputations_but_not_convex_fit(family):
    if family == "poisson":
        table, _ = simulate_counts(0.3)
    else:
        table = mask_at_random(simulate_measurements(200)).to_numpy()
    is_missing = np.isnan(table)
    refined = rf.Loris().fit(table)
    convex = rf.Loris(refine=None).fit(table)
    np.testing.assert_array_equal(refined.fitted(), convex.fitted())
    np.testing.assert_allclose(convex.impute()[is_missing], convex.fitted()[is_missing])
    refinement_change = np.abs(refined.impute() - convex.impute()).mean()
    refit = rf.Loris(**refined.settings_).fit(table)
    assert np.abs(refit.impute() - refined.impute()).mean() < refinement_change / 3
