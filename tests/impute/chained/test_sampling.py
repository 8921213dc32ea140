"""Imputations lie in their column's support, and pooled analyses recover the complete table's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings, strategies as st
from scipy import stats
from scipy.special import expit

import rankframe as rf
from tests.loris.samples import mask_at_random, simulate_measurements, simulate_people


def sample_missing_values(table, column, draw_count=5):
    missing_mask = table[column].isna()
    draws = rf.Loris().fit(table).sample(draw_count)
    return pd.concat([draw[column][missing_mask] for draw in draws])


def simulate_clinical_table(row_count=400):
    rng = np.random.default_rng(0)
    frailty = rng.normal(size=row_count)
    noise = rng.normal(size=(4, row_count))
    return pd.DataFrame(
        {
            "frailty": frailty,
            "cholesterol": np.round(120 + np.exp(5 + 0.3 * frailty + 0.7 * noise[0])),
            "creatinine": np.exp(0.6 * frailty + noise[1]),
            "help": np.clip(np.round(1.5 + 2 * frailty + noise[2]), 0, 7),
            "percent": np.round(np.minimum(90 - 9 * frailty + 6 * noise[3], 100), 1),
            "age": rng.integers(0, 90, row_count).astype(float),
        }
    )


def test_imputed_measurements_scales_and_ages_are_in_range():
    complete = simulate_clinical_table()
    table = mask_at_random(complete, 0.3)
    model = rf.Loris().fit(table)
    imputed = pd.concat([draw[table.isna()] for draw in (model.impute(), *model.sample(20))])

    assert imputed["cholesterol"].min() > 100
    assert imputed["creatinine"].min() > 0
    assert imputed["help"].dropna().between(0, 7).all()
    assert imputed["percent"].max() <= 100
    assert imputed["age"].max() < 95
    assert imputed["age"].std() == pytest.approx(complete["age"].std(), rel=0.1)


class ColumnType(NamedTuple):
    transform_latent: Callable
    is_in_support: Callable


COLUMN_TYPES = {
    "positive": ColumnType(lambda latent: np.exp(2 * latent), lambda values: values > 0),
    "zero_inflated": ColumnType(
        lambda latent: np.where(latent > 0, np.exp(latent), 0), lambda values: values >= 0
    ),
    "count": ColumnType(lambda latent: np.floor(np.exp(latent)), lambda values: values >= 0),
    "scale": ColumnType(
        lambda latent: np.clip(np.round(3 + 2 * latent), 1, 5), lambda values: values.between(1, 5)
    ),
    "proportion": ColumnType(
        lambda latent: np.minimum(expit(2 * latent + 2) + 0.1, 1),
        lambda values: values.between(0, 1),
    ),
    "category": ColumnType(
        lambda latent: np.array(["a", "b", "c"])[np.digitize(latent, [-1, 0])],
        lambda values: values.isin(["a", "b", "c"]),
    ),
}


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(list(COLUMN_TYPES)), min_size=2, unique=True),
    st.integers(120, 300),
    st.floats(0.05, 0.5),
    st.integers(0, 1000),
)
def test_imputations_stay_in_each_columns_support(names, row_count, missing_fraction, seed):
    rng = np.random.default_rng(seed)
    trait = rng.normal(size=row_count)
    columns = {
        name: COLUMN_TYPES[name].transform_latent(0.9 * trait + 0.4 * rng.normal(size=row_count))
        for name in names
    }
    # Values are missing mostly at one end of the range, which requires extrapolation.
    missing_probabilities = 2 * missing_fraction * expit(2 * trait)[:, None]
    missing_mask = rng.random((row_count, len(names))) < missing_probabilities
    model = rf.Loris().fit(pd.DataFrame(columns).mask(missing_mask).assign(trait=trait))

    for completed in (model.impute(), *model.sample(2)):
        for name in names:
            assert COLUMN_TYPES[name].is_in_support(completed[name]).all(), name


def test_bounds_limit_extrapolation_and_must_contain_observed_values():
    x = np.linspace(0, 10, 300)
    table = pd.DataFrame({"x": x, "y": np.where(x < 7, x + np.cos(50 * x) / 5, np.nan)})
    unbounded = rf.Loris().fit(table)
    bounded = rf.Loris(bounds={"y": (None, 8)}).fit(table)

    for completed in (unbounded.impute(), *unbounded.sample(1)):
        assert completed["y"].iloc[-10:].mean() == pytest.approx(9.85, abs=0.4)
    for completed in (bounded.impute(), *bounded.sample(1)):
        assert completed["y"].max() == 8
    with pytest.raises(rf.InputError, match=r"'y' has values from .* outside its bounds"):
        rf.Loris(bounds={"y": (0, 5)}).fit(table)


def test_slowly_changing_integers_are_sampled_near_their_neighbours():
    rng = np.random.default_rng(0)
    complete = np.round(rng.uniform(50, 80, (60, 1)) + rng.uniform(0, 0.4, (60, 1)) * np.arange(15))
    table = mask_at_random(pd.DataFrame(complete, columns=range(2000, 2015)), 0.3)
    (draw,) = rf.Loris().fit(table).sample(1)
    assert np.abs(draw - complete)[table.isna()].stack().mean() < 0.8


def test_empty_year_is_sampled_near_its_true_values():
    rng = np.random.default_rng(0)
    complete = rng.normal(25, 3, (60, 1)) + np.arange(10) + rng.normal(size=(60, 10))
    table = pd.DataFrame(complete, columns=range(2000, 2010))
    table[2004] = np.nan
    assert np.abs(sample_missing_values(table, 2004, 1) - complete[:, 4]).max() < 8


@pytest.mark.parametrize("missing_fraction", [0.95, 0.99])
def test_mostly_missing_columns_keep_their_standard_deviation(missing_fraction):
    table = mask_at_random(simulate_measurements(3000, 5, noise=1), missing_fraction)
    (draw,) = rf.Loris().fit(table).sample(1)
    assert (draw.std() / table.std()).between(0.65, 1.35).all()


def test_pooled_slope_is_independent_of_weight_scale():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    base_weights = rng.lognormal(0, 0.7, 1000)
    complete = pd.DataFrame(
        {"x": x, "y": 0.6 * x + 0.5 * rng.normal(size=1000), "z": x + rng.normal(size=1000)}
    )
    expected = fit_first_coefficient(complete["y"], complete["x"])

    for weights in (base_weights / base_weights.mean(), 3000 * base_weights, np.full(1000, 1e4)):
        draws = rf.Loris().fit(mask_at_random(complete, 0.3), weights=weights).sample(5)
        slope = np.mean([fit_first_coefficient(draw["y"], draw["x"]) for draw in draws])
        assert slope == pytest.approx(expected, rel=0.07)


def fit_first_coefficient(response, *predictors):
    design = np.column_stack([*predictors, np.ones(len(response))])
    coefficients, *_ = np.linalg.lstsq(design, response)
    return coefficients[0]


class Analysis(NamedTuple):
    simulate_response: Callable
    estimate_coefficient: Callable
    tolerance: float


ANALYSES = {
    "square": Analysis(
        lambda x, z, rng: 2 * x - 0.5 * x**2 + z + rng.normal(size=len(x)),
        lambda table: fit_first_coefficient(table.y, table.x**2, table.x, table.z),
        tolerance=0.15,
    ),
    "interaction": Analysis(
        lambda x, z, rng: x * z + rng.normal(size=len(x)),
        lambda table: fit_first_coefficient(table.y, table.x * table.z, table.x, table.z),
        tolerance=0.15,
    ),
    "logistic": Analysis(
        lambda x, z, rng: (x - 2 + z + rng.logistic(size=len(x)) > 0).astype(float),
        lambda table: sm.Logit(table.y, sm.add_constant(table[["x", "z"]])).fit(disp=0).params["x"],
        tolerance=0.1,
    ),
}


@pytest.mark.parametrize("analysis", ANALYSES.values(), ids=list(ANALYSES))
def test_pooled_coefficient_of_skewed_predictor_matches_complete_data(analysis):
    rng = np.random.default_rng(0)
    x = rng.gamma(2, 1, 4000)
    z = rng.normal(size=4000)
    complete = pd.DataFrame({"x": x, "z": z, "y": analysis.simulate_response(x, z, rng)})
    table = complete.assign(x=complete["x"].mask(rng.random(4000) < expit(z - 0.8)))
    draws = rf.Loris().fit(table).sample(5)

    pooled = np.mean([analysis.estimate_coefficient(draw) for draw in draws])
    assert pooled == pytest.approx(analysis.estimate_coefficient(complete), rel=analysis.tolerance)


def test_pooled_intervals_have_nominal_coverage():
    # Each table has independent pairs of columns, so one fit gives several independent intervals.
    table_count = 25
    pair_count = 4
    row_count = 150
    min_covered_count = 91
    interval_count = table_count * pair_count
    assert stats.binom.sf(min_covered_count - 1, interval_count, 0.85) < 0.06
    assert stats.binom.sf(min_covered_count - 1, interval_count, 0.95) > 0.97

    covered_count = 0
    for seed in range(table_count):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(row_count, pair_count))
        y = 0.6 * x + 0.8 * rng.normal(size=x.shape)
        y[rng.random(x.shape) < expit(x)] = np.nan
        model = rf.Loris().fit(np.hstack([x, y]))
        assert model.imputation_model_ == "chained"
        draws = np.array(model.sample(8, seed))[:, :, pair_count:]
        pooled = rf.pool(draws.mean(axis=1), draws.var(axis=1, ddof=1) / row_count)
        assert (pooled["se"] < 0.3).all()
        covered_count += ((pooled["lower"] < 0) & (pooled["upper"] > 0)).sum()
    assert covered_count >= min_covered_count


def test_exactly_collinear_columns_do_not_distort_another_column():
    rng = np.random.default_rng(0)
    school = rng.integers(8, 19, 500)
    work = rng.integers(0, 40, 500)
    wage = np.exp(0.08 * school + 0.01 * work + 0.4 * rng.normal(size=500))
    complete = pd.DataFrame(
        {"school": school, "work": work, "age": school + work + 6, "wage": wage}
    )
    samples = sample_missing_values(mask_at_random(complete), "wage")
    assert samples.std() == pytest.approx(wage.std(), rel=0.2)


def test_values_spanning_orders_of_magnitude_have_small_relative_errors():
    rng = np.random.default_rng(0)
    body = np.exp(rng.normal(0, 3, 150))
    brain = 0.01 * body**0.75 * rng.lognormal(0, 0.2, 150)
    missing_mask = rng.random(150) < 0.3
    table = pd.DataFrame({"body": body, "brain": np.where(missing_mask, np.nan, brain)})
    imputed = rf.Loris().fit_transform(table)
    assert np.median(np.abs(np.log(imputed["brain"] / brain))[missing_mask]) < 0.3


@pytest.mark.parametrize("row_count", [3, 4, 5])
def test_tiny_table_is_imputed_completely(row_count):
    complete = simulate_people()[["height", "income", "children", "sex"]][:row_count]
    model = rf.Loris().fit(complete.mask(np.eye(row_count, 4, dtype=bool)))
    for completed in (model.impute(), *model.sample(1)):
        assert completed.notna().all(axis=None)


def test_wide_count_table_recovers_its_rank_and_means():
    rng = np.random.default_rng(0)
    column_effects = rng.normal(size=150)
    means = np.exp(column_effects + 0.4 * rng.normal(size=(600, 4)) @ rng.normal(size=(4, 150)))
    table = mask_at_random(rng.poisson(means), 0.1)
    missing_mask = np.isnan(table)
    model = rf.Loris().fit(table)

    imputation_error = np.log(model.impute()[missing_mask] / means[missing_mask]).std()
    convex_error = np.log(model.fitted()[missing_mask] / means[missing_mask]).std()
    assert abs(model.rank_ - 4) <= 2
    assert imputation_error < min(0.2, convex_error)


@pytest.mark.parametrize("other_columns", [[], ["sex"], ["sex", "noise"]])
def test_value_does_not_leak_into_its_held_out_prediction(other_columns):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"sex": rng.choice(["F", "M"], 600), "noise": rng.normal(size=600)})
    missing_mask = rng.random(600) < 0.3
    y = np.where(missing_mask, np.nan, rng.normal(size=600))
    model = rf.Loris().fit(table[other_columns].assign(y=y))

    (draw,) = model.sample(1)
    assert draw["y"][missing_mask].std() == pytest.approx(1, abs=0.15)
    assert model.impute()["y"][missing_mask].std() < 0.25
    assert model.imputer_.predictor.columns[0].r_squared < 0.03


def test_new_rows_without_weights_get_the_mean_log_weight():
    rng = np.random.default_rng(0)
    weights = rng.uniform(1000, 5000, 500)
    table = mask_at_random(
        simulate_measurements(500, 3).assign(y=np.log(weights) + 0.1 * rng.normal(size=500))
    )
    imputed = rf.Loris().fit(table, weights=weights).transform(table.assign(y=np.nan))
    assert imputed["y"].mean() == pytest.approx(table["y"].mean(), abs=0.1)
