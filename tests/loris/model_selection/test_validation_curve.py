"""`validation_` holds each penalty in the unit of the corresponding argument of `Loris`."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf


def simulate_table(row_count, column_count):
    """Return a Gaussian table with an interaction of rank 1, and its two row covariates."""
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(row_count, 2))
    interaction = np.outer(rng.normal(size=row_count), rng.normal(size=column_count))
    table = interaction + covariates[:, :1] + 0.5 * rng.normal(size=interaction.shape)
    return table, covariates


def assert_value_is_recorded(model, parameter, selected_value):
    values = model.validation_.loc[model.validation_["parameter"] == parameter, "value"]
    assert len(values) > 1
    assert pytest.approx(selected_value) in values.tolist()


def test_interaction_penalty_after_kernel_change_is_on_full_table_scale():
    # The loadings alternate in sign, so the search abandons the default time scale.
    rng = np.random.default_rng(0)
    table = np.outer(rng.normal(size=60), [1, -1] * 4) + 0.5 * rng.normal(size=(60, 8))
    model = rf.Loris("gaussian").fit(pd.DataFrame(table, columns=range(2001, 2009)))
    assert_value_is_recorded(
        model, "interaction_penalty, chosen kernel", model.interaction_penalty_
    )


def test_effect_penalty_excludes_penalty_factors():
    table, covariates = simulate_table(60, 8)
    model = rf.Loris("gaussian", penalty_factors=[1.0, 5.0], covariate_effects="common")
    model.fit(table, row_covariates=covariates)
    assert_value_is_recorded(model, "effect_penalty", model.effect_penalty_)


def test_effect_penalty_of_subsampled_table_is_on_full_table_scale():
    table, covariates = simulate_table(100_000, 5)
    model = rf.Loris("gaussian", interaction_penalty=np.inf)
    model.fit(table, row_covariates=covariates)
    assert_value_is_recorded(model, "effect_penalty", model.effect_penalty_)
