"""Coverage of `Loris.effect_intervals` for zero, weak and strong effects.

python benchmarks/effect_coverage.py [RUNS] [PROBLEM ...]

Every table has an interaction of rank 2 and missing values. Counts are overdispersed.
"""

import sys

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import rankframe as rf

SIZES = pd.Series({"zero": 0.0, "weak": 0.08, "strong": 0.5})


def simulate_covariates(rng, count, side):
    return pd.DataFrame(rng.normal(size=(count, 3)), columns=[f"{side} {x}" for x in SIZES.index])


def simulate_background(rng, n, p):
    """Row effects, column effects and the interaction."""
    interaction = 0.3 * rng.normal(size=(n, 2)) @ rng.normal(size=(2, p))
    return rng.normal(0, 0.7, (n, 1)) + rng.normal(0, 0.3, p) + interaction


def mask_at_random(rng, values, **labels):
    return pd.DataFrame(np.where(rng.random(values.shape) < 0.3, np.nan, values), **labels)


def draw_counts(rng, x):
    return rng.poisson(np.exp(1.5 + x) * rng.gamma(3, 1 / 3, x.shape))


def build_true_effects(prefixes):
    return {(f"{prefix} {name}", None): size for prefix in prefixes for name, size in SIZES.items()}


def simulate_common_effects(rng, observe, labels):
    """Row, column and cell covariates, and products."""
    rows = simulate_covariates(rng, 150, "row")
    columns = simulate_covariates(rng, 25, "column")
    cells = rng.normal(size=(3, 150, 25))
    x = simulate_background(rng, 150, 25) + (rows @ SIZES.to_numpy()).to_numpy()[:, None]
    x += columns.to_numpy() @ SIZES.to_numpy() + np.tensordot(SIZES.to_numpy(), cells, 1)
    x += (rows * SIZES.to_numpy() / 2).to_numpy() @ columns.to_numpy().T
    fit_arguments = {
        "row_covariates": rows,
        "column_covariates": columns.set_axis(labels),
        "cell_covariates": {
            f"cell {name}": values for name, values in zip(SIZES.index, cells, strict=True)
        },
        "products": list(zip(rows, columns, strict=True)),
    }
    truth = build_true_effects(["row", "column", "cell"]) | {
        (f"row {k} x column {k}", None): x / 2 for k, x in SIZES.items()
    }
    # Products are of centred covariates, which moves a part of each into the main effects.
    for k, size in SIZES.items():
        truth[f"row {k}", None] += size / 2 * columns[f"column {k}"].mean()
        truth[f"column {k}", None] += size / 2 * rows[f"row {k}"].mean()
    return mask_at_random(rng, observe(x), columns=labels), fit_arguments, truth


def simulate_counts(rng):
    return simulate_common_effects(rng, lambda x: draw_counts(rng, x), range(2000, 2025))


def simulate_measurements(rng):
    return simulate_common_effects(rng, lambda x: x + 0.7 * rng.standard_t(5, x.shape), range(25))


def simulate_groups(rng):
    """One of five groups has effects, on the first three columns."""
    members = rng.integers(5, size=200)
    x = simulate_background(rng, 200, 12)
    x[members == 0, :3] += 2 * SIZES.to_numpy()
    truth = {("group=0", j): 2 * size for j, size in enumerate(SIZES)}
    return mask_at_random(rng, draw_counts(rng, x)), {"row_groups": members}, truth


def simulate_mixed(rng):
    """An effect of each covariate on each column of a mixed frame."""
    rows = simulate_covariates(rng, 400, "row")
    x = (
        0.4 * rng.normal(size=(400, 2)) @ rng.normal(size=(2, 9))
        + (rows @ SIZES.to_numpy()).to_numpy()[:, None]
    )
    values = np.c_[
        x[:, :3] + rng.normal(size=(400, 3)),
        draw_counts(rng, x[:, 3:6] - 1),
        rng.logistic(size=(400, 3)) < x[:, 6:],
    ]
    names = [f"{kind}{k}" for kind in ("number", "count", "answer") for k in range(3)]
    truth = {(f"row {k}", j): size for j in names[::3] for k, size in SIZES.items()}
    return mask_at_random(rng, values, columns=names), {"row_covariates": rows}, truth


def run_replicate(problem, seed):
    table, fit_arguments, truth = problem(np.random.default_rng(seed))
    intervals = rf.Loris().fit(table, **fit_arguments).effect_intervals()
    intervals.index = list(zip(intervals["name"], intervals["column"], strict=True))
    intervals = intervals.loc[list(truth)].assign(truth=list(truth.values()))
    return intervals.assign(
        covered=intervals["truth"].between(intervals["lower"], intervals["upper"]),
        z=(intervals["effect"] - intervals["truth"]) / intervals["se"],
    )


if __name__ == "__main__":
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    for problem in (simulate_counts, simulate_measurements, simulate_groups, simulate_mixed):
        name = problem.__name__.removeprefix("simulate_")
        if name in sys.argv or len(sys.argv) < 3:
            records = pd.concat(
                Parallel(-1)(delayed(run_replicate)(problem, seed) for seed in range(runs))
            )
            summary = records.groupby(level=0, sort=False).agg(
                covered=("covered", "mean"),
                se=("se", "mean"),
                bias=("z", "mean"),
                spread=("z", "std"),
            )
            print(f"{name}, {runs} runs; bias and spread are of z-scores")
            print(summary.round(3).to_string(), flush=True)
