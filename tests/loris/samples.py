"""Small seeded tables with known structure."""

import numpy as np
import pandas as pd

import rankframe as rf

YEARS = list(range(2001, 2009))


def create_untuned_model(**settings):
    """A model at given penalties, for tests that are not about tuning."""
    fixed = {"interaction_penalty": 3.0, "effect_penalty": 0.1, "row_penalty": 1.0}
    return rf.Loris(**{**fixed, "column_penalty": 1.0, **settings})


def mask_at_random(frame, missing_fraction=0.2, seed=0):
    missing_mask = np.random.default_rng(seed).random(frame.shape) < missing_fraction
    return (
        frame.mask(missing_mask)
        if isinstance(frame, pd.DataFrame)
        else np.where(missing_mask, np.nan, frame)
    )


def simulate_survey(row_count=40, seed=0):
    """Counts by site and year with missing values, and the sites' and years' covariates."""
    rng = np.random.default_rng(seed)
    names = pd.Index([f"s{i:02}" for i in range(row_count)], name="site")
    habitat = rng.choice(["lake", "marsh", "coast"], row_count)
    sites = pd.DataFrame({"area": rng.normal(50, 10, row_count), "habitat": habitat}, names)
    years = pd.DataFrame({"rain": rng.normal(600, 100, 8)}, pd.Index(YEARS, name="year"))
    x = 0.06 * sites[["area"]].to_numpy() + 0.002 * (years["rain"].to_numpy() - 600)
    x = x + 0.3 * np.outer(rng.normal(size=row_count), rng.normal(size=8))
    return (
        mask_at_random(pd.DataFrame(rng.poisson(np.exp(x)), names, YEARS), seed=seed),
        sites,
        years,
    )


def simulate_measurements(row_count=60, column_count=6, seed=0, noise=0.2):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(row_count, 2)) @ rng.normal(
        size=(2, column_count)
    ) + noise * rng.normal(size=(row_count, column_count))
    return pd.DataFrame(values, columns=[f"v{j}" for j in range(column_count)])


def simulate_people(row_count=150, seed=0):
    """A complete mixed frame, in which one latent trait drives every column."""
    rng = np.random.default_rng(seed)
    trait = rng.normal(size=row_count)

    def draw_noisy_trait():
        return trait + 0.4 * rng.normal(size=row_count)

    return pd.DataFrame(
        {
            "height": 170 + 10 * draw_noisy_trait(),
            "income": np.exp(10 + draw_noisy_trait()),
            "children": pd.array(rng.poisson(np.exp(0.5 * trait)), "Int64"),
            "smokes": pd.array(draw_noisy_trait() > 0, "boolean"),
            "sex": np.where(draw_noisy_trait() > 0, "M", "F"),
            "owner": np.where(draw_noisy_trait() > 0, 2.0, 1.0),
            "region": pd.cut(
                draw_noisy_trait(),
                [-9, -0.5, 0.5, 9],
                labels=["west", "north", "east"],
                ordered=False,
            ),
            "grade": pd.cut(draw_noisy_trait(), [-9, -0.5, 0.5, 9], labels=["low", "mid", "high"]),
        }
    )


def assert_observed_preserved(before, after):
    """Labels, order, types and observed cells are as they were."""
    pd.testing.assert_index_equal(after.index, before.index)
    pd.testing.assert_index_equal(after.columns, before.columns)
    for j in range(before.shape[1]):
        observed_mask = before.iloc[:, j].notna().to_numpy()
        pd.testing.assert_series_equal(
            after.iloc[observed_mask, j], before.iloc[observed_mask, j], check_exact=True
        )
