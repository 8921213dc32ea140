"""The Newton solver against a closed form, across its size switches, and on hard problems."""

import numpy as np
import pytest

import rankframe as rf
from rankframe.loris.objective import design
from rankframe.loris.solvers import alternating_descent, gradient_spectrum
from rankframe.preprocessing import encoder
from tests.loris.samples import simulate_survey
from tests.loris.solvers.low_rank import simulate_low_rank

INTERACTION_ONLY = {
    "row_effects": None,
    "column_effects": None,
    "fit_intercept": False,
    "standardize": False,
}
COUNT_SETTINGS = {
    "family": "poisson",
    "interaction_penalty": 25.0,
    "effect_penalty": 4.0,
    "row_penalty": 1.0,
    "column_penalty": 2.0,
    "tol": 1e-6,
}


@pytest.fixture(scope="module")
def counts_with_covariates():
    rng = np.random.default_rng(0)
    signal = simulate_low_rank(rng, (200, 70), rank=3)
    table = rng.poisson(np.exp(rng.normal(1, 1, (200, 1)) + 0.3 * signal)).astype(float)
    table[rng.random(table.shape) < 0.6] = np.nan
    fit_arguments = {
        "row_covariates": rng.normal(size=(200, 2)),
        "row_groups": np.arange(200) % 2,
        "cell_covariates": {"x": rng.normal(size=table.shape)},
    }
    return table, fit_arguments


@pytest.fixture(scope="module")
def default_model(counts_with_covariates):
    table, fit_arguments = counts_with_covariates
    return rf.Loris(**COUNT_SETTINGS).fit(table, **fit_arguments)


@pytest.mark.parametrize(
    ("shape", "penalty"),
    [((60, 20), 12.0), ((400, 330), 45.0), ((300, 400), 33.0), ((30, 900), 40.0)],
    ids=str,
)
def test_complete_gaussian_table_gives_soft_thresholded_svd(shape, penalty):
    rng = np.random.default_rng(0)
    table = simulate_low_rank(rng, shape, rank=4) + rng.normal(size=shape)
    singular_values = np.linalg.svd(table, compute_uv=False)
    expected_values = np.maximum(singular_values - penalty, 0)
    optimum = ((singular_values - expected_values) ** 2).sum() / 2 + penalty * expected_values.sum()
    model = rf.Loris("gaussian", interaction_penalty=penalty, **INTERACTION_ONLY).fit(table)
    assert 0 < model.interaction_.rank < min(shape)
    assert -1e-12 <= (model.objective_ - optimum) / model.objective_ <= model.gap_ + 1e-12 <= 1e-4
    np.testing.assert_allclose(
        model.interaction_.singular_values[:4], expected_values[:4], rtol=1e-3
    )


@pytest.mark.parametrize(
    ("module", "constant_name", "value"),
    [
        pytest.param(encoder, "MAX_SPARSE_DENSITY", 1.0, id="sparse storage"),
        pytest.param(encoder, "BLOCK_CELLS", 1, id="many blocks"),
        pytest.param(
            alternating_descent, "MAX_CHOLESKY_RANK_FOR_COUNTS", 0, id="conjugate gradients"
        ),
        pytest.param(gradient_spectrum, "MAX_ALWAYS_EXACT_COLUMNS", -1000, id="lanczos"),
        pytest.param(design, "MAX_DENSE_BASIS_SIZE", 0, id="sparse effects"),
        pytest.param(design, "MAX_EXACT_SCHUR_SIZE", 1000, id="exact elimination"),
    ],
)
def test_size_switch_does_not_change_optimum(
    counts_with_covariates, default_model, monkeypatch, module, constant_name, value
):
    table, fit_arguments = counts_with_covariates
    monkeypatch.setattr(module, constant_name, value)
    model = rf.Loris(**COUNT_SETTINGS).fit(table, **fit_arguments)
    # Another code path rounds differently, so identical values would mean that it did not run.
    assert not np.array_equal(model.fitted(), default_model.fitted())
    assert default_model.interaction_.rank > 1
    assert model.converged_
    assert model.objective_ == pytest.approx(default_model.objective_, rel=1e-6)


def test_permuting_rows_permutes_fit(counts_with_covariates):
    table, _ = counts_with_covariates
    permutation = np.random.default_rng(0).permutation(len(table))
    link = rf.Loris(**COUNT_SETTINGS).fit(table).fitted("link")
    permuted_link = rf.Loris(**COUNT_SETTINGS).fit(table[permutation]).fitted("link")
    np.testing.assert_allclose(permuted_link, link[permutation], atol=1e-3)


def test_counts_spanning_six_orders_of_magnitude_converge_quickly():
    rng = np.random.default_rng(0)
    signal = simulate_low_rank(rng, (500, 20), rank=2)
    table = rng.poisson(np.exp(rng.normal(4, 3, (500, 1)) + 0.3 * signal)).astype(float)
    table[rng.random(table.shape) < 0.5] = np.nan
    model = rf.Loris(
        "poisson", interaction_penalty=2000.0, row_effects="free", column_effects="free"
    ).fit(table)
    assert np.nanmax(table) > 1e5
    assert model.interaction_.rank >= 2
    assert model.converged_
    assert model.n_iter_ < 60


@pytest.mark.parametrize(("shape", "penalty"), [((600, 200), 28.0), ((60, 1500), 34.0)], ids=str)
def test_components_at_noise_level_converge_quickly(shape, penalty):
    rng = np.random.default_rng(0)
    signal = simulate_low_rank(rng, shape, rank=4)
    table = np.where(rng.random(shape) < 0.3, np.nan, signal + rng.normal(size=shape))
    model = rf.Loris("gaussian", interaction_penalty=penalty, **INTERACTION_ONLY).fit(table)
    assert 15 < model.rank_ < min(shape)
    assert model.converged_
    assert model.n_iter_ <= 15
    residuals = np.nan_to_num(table - model.fitted())
    assert np.linalg.norm(residuals, 2) == pytest.approx(penalty, rel=1e-3)


def test_component_at_penalty_threshold_does_not_delay_convergence():
    counts, sites, _ = simulate_survey(25)
    counts[2004] = np.nan
    model = rf.Loris().fit(counts, row_covariates=sites["area"])
    assert model.converged_
    assert model.n_iter_ < 30
