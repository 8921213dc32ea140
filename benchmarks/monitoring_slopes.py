"""Coverage of the slope, totals and covariate effects on simulated surveys with a known truth.

python benchmarks/monitoring_slopes.py [RUNS]
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import rankframe as rf

EFFECTS = {"log_area": 0.6, "latitude": 0.0, "temperature": 0.1, "rainfall": 0.0}
EFFECTS["log_area x time"] = 0.0


def simulate_bundled_survey(seed, **design):
    survey = rf.datasets.waterbirds(100, 15, random_state=seed, **design)
    return survey.counts, survey.complete, survey.log_slope, None


def simulate_harsh_survey(seed, change, max_delay=0, has_habitat=False):
    """Very unequal sites, size-2 noise, no year effects. Half the sites join `later` years late."""
    rng = np.random.default_rng(seed)
    time = np.arange(15)
    kind = np.arange(100)[:, None] % 2
    means = np.exp(rng.normal(2, 1.5, (100, 1)) + np.where(kind, change, -change) * (time - 7))
    complete = pd.DataFrame(
        rng.poisson(means * rng.gamma(2, 0.5, means.shape)), columns=2000 + time
    )
    observed_mask = (rng.random(means.shape) < 0.6) & (
        time >= kind * rng.integers(max_delay + 1, size=(100, 1))
    )
    truth = np.polyfit(time, np.log(means.sum(axis=0)), 1)[0]
    return (
        complete.where(observed_mask),
        complete,
        truth,
        pd.DataFrame({"habitat": kind[:, 0]}) if has_habitat else None,
    )


SCENARIOS = {
    "stable, coverage 20% to 80%": partial(
        simulate_bundled_survey, trends=(0, 0), coverage=(0.2, 0.8), drift=0
    ),
    "decline": partial(simulate_bundled_survey, trends=(-0.03, -0.03), coverage=(0.5, 0.5)),
    "opposite habitats, coverage 20% to 80%": partial(
        simulate_bundled_survey, trends=(-0.06, 0.06), coverage=(0.2, 0.8)
    ),
    "harsh, stable": partial(simulate_harsh_survey, change=0),
    "harsh, opposite habitats": partial(simulate_harsh_survey, change=0.06),
    "harsh, opposite habitats, one joins late": partial(
        simulate_harsh_survey, change=0.06, max_delay=10
    ),
    "the same, habitat given": partial(
        simulate_harsh_survey, change=0.06, max_delay=10, has_habitat=True
    ),
}


def score_trend(name, seed):
    counts, complete, truth, sites = SCENARIOS[name](seed)
    result = rf.trends(counts, site_covariates=sites)
    totals = complete.sum()
    slope = result.slope
    classical = rf.trends(counts, model="trim").slope
    return {
        "scenario": name,
        "slope_covered": slope.lower <= truth <= slope.upper,
        "trim_covered": classical.lower <= truth <= classical.upper,
        "called_changing": "crease" in slope.category,
        "bias": slope.log_slope - truth,
        "se": slope.se,
        "squared_z": ((slope.log_slope - truth) / slope.se) ** 2,
        "totals_covered": totals.between(result.totals["lower"], result.totals["upper"]).mean(),
    }


def score_regions(seed):
    """Two regions move in opposite directions, and the northern sites join late."""
    counts, _, _, sites = simulate_harsh_survey(seed, 0.06, max_delay=6, has_habitat=True)
    slopes = rf.trends(counts, regions=sites["habitat"]).region_slopes
    truth = np.array([-0.06, 0.06])
    return slopes[["se"]].assign(
        bias=slopes["log_slope"] - truth,
        covered=(slopes["lower"] < truth) & (truth < slopes["upper"]),
    )


def score_effects(seed):
    survey = rf.datasets.waterbirds(100, 15, random_state=seed)
    result = rf.trends(survey.counts, site_covariates=survey.sites, year_covariates=survey.years)
    table = result.effects.set_index("name").loc[list(EFFECTS)]
    truth = pd.Series(EFFECTS)
    return table.assign(covered=truth.between(table["lower"], table["upper"]))


def main():
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    cases = [(name, 1000 * k + seed) for k, name in enumerate(SCENARIOS) for seed in range(runs)]
    records = pd.DataFrame(Parallel(-1)(delayed(score_trend)(*case) for case in cases))
    print(records.groupby("scenario", sort=False).mean().round(4).to_string())
    tables = pd.concat(Parallel(-1)(delayed(score_regions)(seed) for seed in range(runs)))
    print(tables.groupby("region").mean().round(4))
    tables = pd.concat(Parallel(-1)(delayed(score_effects)(seed) for seed in range(300, 600)))
    print(
        tables.groupby("name", sort=False)[["effect", "se", "covered", "selected"]].mean().round(3)
    )
    print(f"{runs} runs each; a coverage of 95% is known to {2 * np.sqrt(0.0475 / runs):.1%}")


if __name__ == "__main__":
    main()
