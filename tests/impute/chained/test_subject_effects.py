"""Tables with many groups, and long panels in which a subject's neighbouring times matter."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from tests.loris.samples import mask_at_random


def simulate_country_panel(country_count=60, year_count=12):
    rng = np.random.default_rng(0)
    steps = rng.normal(0.03, 0.03, (2, country_count, year_count))
    life_walks, population_walks = steps.cumsum(axis=2) + rng.normal(size=(2, country_count, 1))
    return pd.DataFrame(
        {
            "country": np.repeat([f"c{index}" for index in range(country_count)], year_count),
            "year": np.tile(1950 + 5 * np.arange(year_count), country_count),
            "life": 60 + 8 * life_walks.ravel(),
            "people": np.exp(15 + population_walks.ravel()),
        }
    ).sample(frac=1, random_state=0)


@pytest.mark.parametrize(("time_column", "times"), [("year", None), ("when", "when")])
def test_long_panel_is_imputed_as_accurately_as_by_interpolation(time_column, times):
    complete = simulate_country_panel()
    measures = ["life", "people"]
    table = complete.assign(**mask_at_random(complete[measures]))
    by_country = table.sort_values("year").groupby("country")[measures]
    interpolated = by_country.transform(lambda series: series.interpolate(limit_direction="both"))
    if times is not None:
        table = table.assign(year="wave " + table["year"].astype(str))
    table = table.rename(columns={"year": time_column})
    model = rf.Loris().fit(table, row_groups="country", times=times)

    def sum_relative_errors(completed):
        return (completed[measures] / complete[measures] - 1).abs().sum()

    assert (sum_relative_errors(model.impute()) < 1.05 * sum_relative_errors(interpolated)).all()


def test_small_group_means_are_shrunk_and_new_group_has_no_effect():
    rng = np.random.default_rng(0)
    schools = np.repeat(np.arange(1000), 4)
    complete = pd.DataFrame(rng.normal(size=(1000, 3))[schools] + rng.normal(size=(4000, 3)))
    table = mask_at_random(complete.add_prefix("v")).assign(school=schools)
    model = rf.Loris().fit(table, row_groups="school")

    errors = model.impute().iloc[:, :3].to_numpy() - complete.to_numpy()
    # The column's mean would give 2, and the unshrunk mean of the group's other rows about 1.5.
    assert np.mean(errors[table.iloc[:, :3].isna()] ** 2) < 1.4
    new_row = table[:1].assign(school=-1, v0=np.nan)
    assert model.transform(new_row)["v0"].abs().item() < 0.5


def test_fit_converges_with_rare_category_that_is_constant_within_groups():
    rng = np.random.default_rng(0)
    workers = np.repeat(np.arange(100), 8)
    trades = rng.choice(list("abcdef"), 100, p=[0.5, 0.2, 0.2, 0.06, 0.02, 0.02])[workers]
    table = mask_at_random(pd.DataFrame({"trade": trades, "wage": rng.normal(size=800)}))
    model = rf.Loris().fit(table.assign(worker=workers), row_groups="worker")

    assert model.converged_
    assert (model.impute()["trade"] == trades).mean() > 0.99


@pytest.mark.parametrize("group_count", [2, 40])
def test_uninformative_groups_and_times_do_not_increase_error(group_count):
    rng = np.random.default_rng(0)
    complete = rng.normal(size=(800, 2)) @ rng.normal(size=(2, 8)) + 0.5 * rng.normal(size=(800, 8))
    table = pd.DataFrame(complete).add_prefix("v").mask(rng.random(complete.shape) < 0.3)
    table["time"] = rng.exponential(size=800)
    groups = rng.integers(group_count, size=800)

    def compute_squared_error(row_groups):
        imputed = rf.Loris().fit(table, row_groups=row_groups).impute()
        return ((imputed.iloc[:, :8].to_numpy() - complete) ** 2).sum()

    assert compute_squared_error(groups) < 1.08 * compute_squared_error(None)


def test_mostly_missing_column_is_imputed_beside_many_small_categories():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(600, 3))).add_prefix("v")
    table["job"] = pd.Categorical(rng.integers(60, size=600))
    table.loc[rng.random(600) < 0.95, "v0"] = np.nan
    assert rf.Loris(interaction_penalty=np.inf).fit(table).impute()["v0"].notna().all()


def test_covariate_with_many_categories_is_fitted_as_row_groups():
    rng = np.random.default_rng(0)
    job_indices = np.arange(900) % 150
    complete = rng.normal(size=(150, 3))[job_indices] + rng.normal(size=(900, 3))
    table = mask_at_random(pd.DataFrame(complete * [1, 10, 100]).add_prefix("v"))
    table["job"] = [f"j{index}" for index in job_indices]
    model = rf.Loris().fit(table, row_covariates="job")
    expected = rf.Loris().fit(table, row_groups="job")

    pd.testing.assert_frame_equal(model.impute(), expected.impute())
    pd.testing.assert_frame_equal(model.transform(table[:9]), expected.transform(table[:9]))
    assert "150 levels" in model.summary()
