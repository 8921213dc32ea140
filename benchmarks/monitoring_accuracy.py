"""Held-out error and coverage of `rf.trends` on real and simulated counts, with defaults.

python benchmarks/monitoring_accuracy.py [--shift N] [--others]

--shift adds N to every seed, to check on masks other than the yardstick's. --others takes simulated
colonies, the commonest species of Hubbard Brook and of the Everglades, and monthly oystercatchers.
"""

import argparse

import numpy as np
import pandas as pd
import yardstick
from common import list_available_tables
from joblib import Parallel, delayed

import rankframe as rf

DRAWS = 200


def simulate_colonies(seed, n_sites=200, n_years=25):
    """Very unequal colonies that drift, and are empty half the time, in runs."""
    rng = np.random.default_rng(seed)
    shape = (n_sites, n_years)
    uniforms = rng.random(shape)
    for year in range(1, n_years):
        uniforms[:, year] = np.where(
            rng.random(n_sites) < 0.4, uniforms[:, year - 1], uniforms[:, year]
        )
    logs = rng.normal(4, 1.3, (n_sites, 1)) + rng.normal(0, 0.1, shape).cumsum(axis=1)
    means = np.exp(logs + rng.normal(0, 0.2, n_years)) * (uniforms < rng.beta(2, 2, (n_sites, 1)))
    counts = pd.DataFrame(rng.poisson(means * rng.gamma(2, 0.5, shape)))
    return counts.where(rng.random(shape) < 0.7).rename(columns=lambda year: 2000 + year)


def load_other_tables():
    tables = {f"colonies {seed}": simulate_colonies(seed) for seed in range(2)}
    for name in list_available_tables("hubbard_brook", "everglades"):
        long = pd.read_csv(yardstick.DATA / f"{name}.csv").dropna(subset="count")
        counts = long.groupby(["site", "year", "species"])["count"].max().unstack(fill_value=0)
        for species in (counts > 0).sum().nlargest(4).index:
            tables[f"{name} {species}"] = counts[species].unstack().astype(float)
    if not list_available_tables("oystercatcher"):
        return tables
    long = pd.read_csv(yardstick.DATA / "oystercatcher.csv")
    monthly = long.pivot_table("count", "site", ["year", "month"])
    return tables | {"oystercatcher by month": monthly}


def score_held_out_counts(name, table, seed):
    counts = table.to_numpy()
    rules = yardstick
    held_out_mask = rules.hide_counts(counts, seed)
    truth = counts[held_out_mask]
    result = rf.trends(table.mask(held_out_mask))
    predictions = result.imputed.to_numpy()[held_out_mask]
    draws = np.array([draw.to_numpy() for draw in result.sample(DRAWS)])
    baseline = rules.site_year_means(np.where(held_out_mask, np.nan, counts))[held_out_mask]
    sums = np.where(held_out_mask, counts, 0).sum(axis=0)
    years = held_out_mask.any(axis=0)
    lower, upper = np.quantile(np.where(held_out_mask, draws, 0).sum(axis=1), [0.25, 0.75], axis=0)
    names = ("crps_cells", "crps_sums", "more_zeros", "cells_95", "sums_95")
    scores = (
        *rules.count_draw_scores(counts, held_out_mask, draws),
        *rules.coverage(counts, held_out_mask, draws),
    )
    return {
        "table": name,
        "deviance": rules.poisson_deviance(truth, predictions),
        "plain": rules.poisson_deviance(truth, baseline),
        **dict(zip(names, scores, strict=True)),
        "sums_50": np.mean(((lower <= sums) & (sums <= upper))[years]),
        "fills": predictions.sum(),
        "counted": truth.sum(),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--shift", type=int, default=0)
    parser.add_argument("--others", action="store_true")
    options = parser.parse_args()
    rules = yardstick
    names = (
        []
        if options.others
        else list_available_tables(*rules.COUNT_TABLES, *rules.HARD_COUNT_TABLES)
    )
    tables = (
        load_other_tables() if options.others else {name: rules.count_table(name) for name in names}
    )
    if not tables:
        return
    records = Parallel(-1)(
        delayed(score_held_out_counts)(name, table, seed + options.shift)
        for name, table in tables.items()
        for seed in rules.FRESH_SEEDS
    )
    means = pd.DataFrame(records).groupby("table", sort=False).mean()
    means["deviance"] /= means.pop("plain")
    means["fills"] /= means.pop("counted")
    print(means.round(4).to_string())
    print("geometric means", np.exp(np.log(means.iloc[:, :3]).mean()).round(4).to_dict())
    print("means", means[["sums_95", "sums_50"]].mean().round(3).to_dict())


if __name__ == "__main__":
    main()
