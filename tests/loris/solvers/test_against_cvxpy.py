"""The Newton solver reaches CVXPY's optimum, and its duality gap bounds the distance from it."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

import rankframe as rf
from tests.loris.solvers.convex_oracle import solve_with_cvxpy

ROW_COUNT = 16
COLUMN_COUNT = 6
SHAPE = (ROW_COUNT, COLUMN_COUNT)
FAMILIES = [
    "gaussian",
    "poisson",
    "bernoulli",
    ("binomial", 5),
    ("negative_binomial", 3.0),
    "gamma",
    "tweedie",
]
DEFAULT_SETTINGS = {
    "interaction_penalty": 1.2,
    "row_effects": "shrunk",
    "column_effects": "free",
    "row_penalty": 1.5,
    "column_penalty": 0.7,
    "effect_penalty": 0.8,
}

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def get_family_name(family):
    return family[0] if isinstance(family, tuple) else family


def simulate_table(families):
    rng = np.random.default_rng(0)
    interaction = rng.normal(size=(ROW_COUNT, 2)) @ rng.normal(size=(2, COLUMN_COUNT)) * 0.7
    link = interaction + rng.normal(0, 0.5, (ROW_COUNT, 1))

    def add_noise(x):
        return x + rng.normal(0, 0.5, ROW_COUNT)

    samplers = {
        "gaussian": add_noise,
        "poisson": lambda x: rng.poisson(np.exp(1 + x)),
        "bernoulli": lambda x: rng.binomial(1, expit(2 * x)),
        "binomial": lambda x: rng.binomial(5, expit(x)),
        "negative_binomial": lambda x: rng.poisson(
            np.exp(1.5 + x) * rng.gamma(3, 1 / 3, ROW_COUNT)
        ),
        "gamma": lambda x: np.exp(x) * rng.gamma(4, 0.25, ROW_COUNT),
        "tweedie": lambda x: np.exp(x) * rng.gamma(rng.poisson(2, ROW_COUNT)) / 2,
        "ordinal": lambda x: np.argsort(np.argsort(add_noise(x))) // 4,
        "categorical": lambda x: np.argsort(np.argsort(add_noise(x))) // 6,
    }
    columns = [
        samplers[get_family_name(family)](x) for family, x in zip(families, link.T, strict=True)
    ]
    table = np.column_stack(columns).astype(float)
    table[rng.random(SHAPE) < 0.15] = np.nan
    return table


def assert_matches_cvxpy(families, settings, fit_arguments=None, table=None, **oracle_arguments):
    """Check the optimum, and the gap after early stops. Return the model and CVXPY's predictor."""
    if table is None:
        table = simulate_table(families)
    fit_arguments = fit_arguments or {}
    settings = DEFAULT_SETTINGS | settings
    if set(families) == {"poisson"}:
        # Counts have the largest gradients, and would have full rank at the others' penalty.
        settings["interaction_penalty"] *= 3
    optimum, expected_link = solve_with_cvxpy(table, families, settings, **oracle_arguments)
    family_by_column = dict(enumerate(map(get_family_name, families)))
    model = rf.Loris(family_by_column, standardize=False, size=3.0, trials=5, tol=1e-6, **settings)
    model.fit(table, **fit_arguments)
    assert 0 < model.interaction_.rank < expected_link.shape[1]
    assert model.converged_
    assert model.objective_ == pytest.approx(optimum, rel=1e-5)
    for max_iter in (1, 2, 4):
        unconverged = rf.Loris(**model.get_params() | {"max_iter": max_iter, "tol": 1e-12})
        with pytest.warns(ConvergenceWarning, match="gap of"):
            unconverged.fit(table, **fit_arguments)
        suboptimality = (unconverged.objective_ - optimum) / unconverged.objective_
        assert unconverged.gap_ >= suboptimality - 1e-7
    return model, expected_link


@pytest.mark.parametrize("family", FAMILIES, ids=get_family_name)
def test_single_family_matches_cvxpy(family):
    model, expected_link = assert_matches_cvxpy([family] * COLUMN_COUNT, {})
    np.testing.assert_allclose(model.fitted("link"), expected_link, atol=0.02)


def test_mixed_families_match_cvxpy():
    assert_matches_cvxpy(FAMILIES[:COLUMN_COUNT], {})


def test_categorical_and_ordinal_columns_match_cvxpy():
    families = ["categorical", "gaussian", "ordinal", "categorical", "bernoulli", "ordinal"]
    assert_matches_cvxpy(families, {"row_effects": None})


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(
    ("row_effects", "column_effects", "fit_intercept"),
    [
        ("free", "free", True),
        ("free", None, False),
        ("sparse", "shrunk", True),
        ("shrunk", "sparse", False),
        ("sparse", "sparse", True),
        ("shrunk", "shrunk", True),
        (None, None, True),
        (None, None, False),
    ],
)
def test_row_and_column_effects_match_cvxpy(family, row_effects, column_effects, fit_intercept):
    settings = {
        "row_effects": row_effects,
        "column_effects": column_effects,
        "fit_intercept": fit_intercept,
        "row_penalty": 0.6,
        "interaction_penalty": 1.8,
    }
    assert_matches_cvxpy([family] * COLUMN_COUNT, settings)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("main_effects", ["shrunk", "sparse", "free", None])
@pytest.mark.parametrize("effect_penalty", [0.0, 0.4])
def test_covariates_and_products_match_cvxpy(family, main_effects, effect_penalty):
    rng = np.random.default_rng(1)
    row_covariates = rng.normal(size=(ROW_COUNT, 2))
    column_covariate = rng.normal(size=(COLUMN_COUNT, 1))
    cell_covariate = rng.normal(size=SHAPE)
    fit_arguments = {
        "row_covariates": pd.DataFrame(row_covariates, columns=["a", "b"]),
        "column_covariates": pd.DataFrame(column_covariate, columns=["c"]),
        "cell_covariates": {"d": cell_covariate},
        "products": [("a", "c")],
    }
    matrices = [
        row_covariates[:, :1],
        row_covariates[:, 1:],
        column_covariate.T,
        cell_covariate,
        row_covariates[:, :1] * column_covariate.T,
    ]
    settings = {
        "row_effects": main_effects,
        "column_effects": main_effects,
        "effect_penalty": effect_penalty,
        "interaction_penalty": 1.8,
    }
    model, _ = assert_matches_cvxpy(
        [family] * COLUMN_COUNT, settings, fit_arguments, matrices=matrices
    )
    assert model.effects_.query("kind in ['product', 'cell covariate']")["effect"].any()


@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
@pytest.mark.parametrize("row_effects", ["free", None])
def test_group_effects_match_cvxpy(family, row_effects):
    groups = np.arange(ROW_COUNT) % 3
    matrices = [
        np.outer(groups == group, np.arange(COLUMN_COUNT) == column)
        for group in range(3)
        for column in range(COLUMN_COUNT)
    ]
    settings = {"row_effects": row_effects, "effect_penalty": 0.5, "interaction_penalty": 0.9}
    model, _ = assert_matches_cvxpy(
        [family] * COLUMN_COUNT, settings, {"row_groups": groups}, matrices=matrices
    )
    assert 0 < np.count_nonzero(model.effects_.query("kind == 'group'")["effect"]) < len(matrices)


def test_dictionary_of_dense_and_sparse_matrices_matches_cvxpy():
    rng = np.random.default_rng(2)
    matrices = [
        rng.normal(size=SHAPE) * (rng.random(SHAPE) < density) for density in (1, 0.1, 0.3, 0.05)
    ]
    fit_arguments = {"dictionary": [matrices[0], *map(sparse.csr_array, matrices[1:])]}
    model, _ = assert_matches_cvxpy(
        ["poisson"] * COLUMN_COUNT, {"effect_penalty": 0.3}, fit_arguments, matrices=matrices
    )
    assert model.effects_.query("kind == 'dictionary'")["effect"].any()


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_offsets_and_weights_match_cvxpy(family):
    rng = np.random.default_rng(3)
    arguments = {"offset": rng.normal(0, 0.5, SHAPE), "weights": rng.choice([0, 0.5, 1, 2], SHAPE)}
    assert_matches_cvxpy([family] * COLUMN_COUNT, {}, arguments, **arguments)


def test_time_kernel_matches_cvxpy():
    times = np.array([0, 1, 2, 5, 6, 9.0])
    correlations = 0.8 * np.exp(-np.abs(times[:, None] - times) / 4) + 0.2 * np.eye(COLUMN_COUNT)
    centring = np.eye(COLUMN_COUNT) - 1 / COLUMN_COUNT
    kernel = centring @ correlations @ centring + 1 / COLUMN_COUNT
    assert_matches_cvxpy(
        ["poisson"] * COLUMN_COUNT, {"time_scale": 4.0}, {"times": times}, kernel=kernel
    )


def test_unpenalised_effects_of_zero_and_empty_rows_and_columns_match_cvxpy():
    families = ["poisson"] * COLUMN_COUNT
    table = simulate_table(families)
    table[0] = 0
    table[1] = np.nan
    table[2:, 0] = 0
    assert_matches_cvxpy(families, {"row_effects": "free"}, table=table)
