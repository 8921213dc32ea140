"""The design builder and the table of latent classes."""

from dataclasses import replace

import numpy as np
import pytest

from rankframe.count_model.design import (
    TREND_PROFILE,
    DesignEffect,
    GlobalEffects,
    Sites,
    build_site_design,
)
from rankframe.count_model.hyperparameters import HYPERPARAMETERS
from rankframe.count_model.latent_classes import build_class_table
from rankframe.loris.objective.timeline import Timeline


@pytest.mark.parametrize(("should_merge_profiles", "profile_count"), [(False, 5), (True, 4)])
def test_each_effect_multiplies_its_feature_and_profile(should_merge_profiles, profile_count):
    rng = np.random.default_rng(0)
    years = np.array([2000.0, 2001, 2003, 2007])
    rain, frost = rng.normal(size=(2, 4))
    effects = [
        DesignEffect("habitat"),
        DesignEffect("wind", visit_feature_index=1),
        DesignEffect("rain", time_profile=rain),
        DesignEffect("habitat", time_profile=TREND_PROFILE),
        DesignEffect("frost", time_profile=frost),
        DesignEffect("area x rain", time_profile=rain),
    ]
    design = build_site_design(
        Timeline(years), effects, 1, should_merge_profiles=should_merge_profiles
    )
    features = rng.normal(size=(3, len(effects)))
    visit_features = rng.normal(size=(3, 4, 2))
    ones = np.ones((3, 4))
    sites = Sites(ones, ones, np.zeros((3, 4)), features, visit_features, np.zeros(3, int))
    coefficients = rng.normal(size=len(effects))
    global_effects = GlobalEffects(np.r_[np.zeros(4), coefficients, 0, 0], np.zeros((1, 0)))

    predictor = design.compute_linear_predictor(design.add_mundlak_terms(sites), global_effects)

    trend = (years - years.mean()) / years.std()
    profiles = np.broadcast_arrays(1, visit_features[..., 1], rain, trend, frost, rain)
    expected = np.einsum("k,ik,kij->ij", coefficients, features, profiles)
    np.testing.assert_allclose(predictor, expected)
    assert design.profiles.shape[1] == profile_count
    assert design.variance_component_indices.tolist() == [0, 1, 2, 0, 3, 4, 5, 6]


def test_class_count_must_equal_simd_width():
    processes = HYPERPARAMETERS.resident_processes[:-1]
    with pytest.raises(ValueError, match="must equal the SIMD width, FLOAT32_WIDTH=32; got 26"):
        build_class_table(replace(HYPERPARAMETERS, resident_processes=processes))
