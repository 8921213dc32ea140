"""Which imputation model is selected, and that each implements the protocol alone."""

from dataclasses import replace

import numpy as np
import pytest

import rankframe as rf
from rankframe.impute.selection import IMPUTATION_MODELS, TableTraits, select_imputation_model
from tests.loris.samples import mask_at_random, simulate_measurements, simulate_survey

NARROW_TABLE = TableTraits(variable_count=10, column_count=14)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "chained"),
        ({"variable_count": 101, "column_count": 101}, "factor"),
        ({"column_count": 601}, "factor"),
        ({"has_offset": True}, "factor"),
        ({"is_dense": False}, "factor"),
        ({"is_common_scale_nonnegative": True}, "factor"),
        ({"is_dense": False, "is_factor_model_feasible": False}, "convex"),
        ({"is_counts": True}, "state-space"),
        ({"is_counts": True, "variable_count": 101, "column_count": 101}, "factor"),
        ({"is_counts": True, "column_count": 101, "has_times": True}, "state-space"),
    ],
)
def test_model_is_selected_from_table_traits(changes, expected):
    traits = replace(NARROW_TABLE, **changes)
    assert select_imputation_model(traits, "held-out") == expected
    assert select_imputation_model(traits, None) == "convex"


@pytest.mark.parametrize(
    ("table", "refine", "expected"),
    [
        (mask_at_random(simulate_measurements()), "auto", "chained"),
        (mask_at_random(simulate_measurements(40, 110)), "auto", "factor"),
        (simulate_survey()[0], "auto", "state-space"),
        (simulate_survey()[0], None, "convex"),
    ],
)
def test_estimator_reports_the_selected_model(table, refine, expected):
    model = rf.Loris(refine=refine).fit(table)
    assert model.imputation_model_ == expected
    assert f"{expected} model" in model.summary()
    assert model.strip().imputation_model_ == expected


@pytest.mark.parametrize("name", IMPUTATION_MODELS)
def test_each_model_predicts_and_samples_without_the_estimator(name):
    rng = np.random.default_rng(0)
    means = np.exp(rng.normal(3, 0.7, (80, 1)) + rng.normal(0, 0.3, 8))
    counts = mask_at_random(rng.poisson(means).astype(float))
    is_missing = np.isnan(counts)
    estimator = rf.Loris("poisson", refine=None).fit(counts)
    fit = estimator.convex_fit_
    (block,) = fit.problem.blocks.blocks

    model = IMPUTATION_MODELS[name].fit(fit, estimator.imputer_.encoder)
    prediction = model.fit_predictor(for_new_rows=False).predict(block, None, fit.column_parameters)
    predicted = prediction.compute_means(block.layout, fit.problem.likelihood).T
    sampler = model.fit_sampler(0)
    sampled = sampler.prepare_block(block)(sampler.draw_parameters(rng), rng).T

    assert model.name == name
    assert np.median(np.abs(predicted / means - 1)[is_missing]) < 0.15
    assert sampled[is_missing].sum() == pytest.approx(means[is_missing].sum(), rel=0.1)
    assert np.corrcoef(sampled[is_missing], means[is_missing])[0, 1] > 0.85
