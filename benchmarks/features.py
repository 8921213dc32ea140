"""Time and peak memory of each public feature, on a tiny, a usual and a ten-times-usual input.

python benchmarks/features.py [WORD ...] [--sizes tiny usual large]

Each case runs in its own process, with default settings. A Python case is timed after a warm-up;
a command from the start of its process to its end. Words select the cases whose name has them.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import time_call

import rankframe as rf

SIZES = {"tiny": 0.05, "usual": 1, "large": 10}
RNG = np.random.default_rng(7)


def simulate_numbers(n, p, rank=4, missing=0.3):
    n = int(n)
    p = int(p)
    table = RNG.normal(size=(n, rank)) @ RNG.normal(size=(rank, p)) / np.sqrt(
        rank / 4
    ) + RNG.normal(size=(n, p))
    return np.where(RNG.random((n, p)) < missing, np.nan, table)


def simulate_mixed_table(n, levels=5):
    x = simulate_numbers(n, 12, missing=0)
    columns = {f"x{j}": x[:, j] for j in range(6)} | {
        f"b{j}": np.where(x[:, j] > 0, "yes", "no") for j in range(6, 10)
    }
    columns |= {
        "amount": np.exp(x[:, 10] / 2),
        "kind": pd.qcut(x[:, 11], min(levels, len(x) // 3), labels=False),
    }
    frame = pd.DataFrame(columns).astype({"kind": "category"})
    return frame.assign(kind=frame["kind"].cat.rename_categories("k{}".format)).mask(
        RNG.random(frame.shape) < 0.2
    )


def simulate_survey(n):
    return rf.datasets.waterbirds(int(n), 20)


def simulate_species(count):
    tables = (
        rf.datasets.waterbirds(60, 12, random_state=k).counts.stack().dropna()
        for k in range(max(int(count), 2))
    )
    return pd.concat(dict(enumerate(tables)), names=["species"]).rename("count").reset_index()


def simulate_labels(n, count):
    return pd.Series(RNG.integers(max(int(count), 2), size=int(n))).map("l{}".format)


def simulate_panel(subject_count):
    walks = RNG.normal(size=(int(subject_count), 10, 6)).cumsum(axis=1).reshape(-1, 6)
    table = pd.DataFrame(walks).add_prefix("v").mask(RNG.random(walks.shape) < 0.2)
    return table.assign(unit=(table.index // 10).map("u{}".format), year=2000 + table.index % 10)


def simulate_long_counts(n_sites, years=30, months=(1,), missing=0.5):
    """With a region for every four sites, and a habitat of 300 levels."""
    cells = pd.MultiIndex.from_product(
        [range(int(n_sites)), range(2024 - years, 2024), months], names=["site", "year", "month"]
    )
    table = cells.to_frame(index=False)
    levels = RNG.normal(2, 1, int(n_sites))
    site = table["site"]
    table["count"] = RNG.poisson(np.exp(levels[site] + 0.4 * RNG.normal(size=len(table))))
    table["region"] = site // 4
    table["habitat"] = simulate_labels(n_sites, min(300, n_sites / 3))[site].array
    table = table[RNG.random(len(table)) > missing]
    return table if len(months) > 1 else table.drop(columns="month")


def simulate_regression(m, p, responses=20):
    x = RNG.normal(size=(int(m), int(p)))
    return x, x[:, :8] @ RNG.normal(size=(8, 2)) @ RNG.normal(size=(2, responses)) + RNG.normal(
        size=(len(x), responses)
    )


def prepare_fit(table, **options):
    return lambda: rf.Loris().fit_transform(table, **options)


def prepare_cells_fit(scale):
    table = simulate_numbers(4000 * scale, 400, missing=0.95)
    return lambda: rf.Loris().fit(
        rf.Cells(*np.nonzero(table == table), table[table == table], table.shape)
    )


def simulate_covariates(scale):
    counts = simulate_survey(600 * scale).counts
    return counts, pd.DataFrame(RNG.normal(size=(len(counts), 500)), counts.index).add_prefix("c")


def prepare_fit_with_covariates(scale):
    counts, sites = simulate_covariates(scale)
    return prepare_fit(counts, row_covariates=sites)


def prepare_method_call(method):
    def prepare_case(scale):
        table = simulate_mixed_table(2000 * scale)
        model = rf.Loris().fit(table)
        return lambda: method(model, table)

    return prepare_case


def prepare_trends(table, **options):
    return lambda: rf.trends(table, **options)


def prepare_trends_with_covariates(scale):
    data = simulate_survey(500 * scale)
    return prepare_trends(
        data.counts, site_covariates=data.sites, year_covariates=data.years, regions="region"
    )


def prepare_regression_fit(name, wide):
    def prepare_case(scale):
        x, y = (
            simulate_regression(100, 1000 * scale)
            if wide
            else simulate_regression(1000 * scale, 40)
        )
        return lambda: getattr(rf, name)().fit(x, y)

    return prepare_case


def prepare_exhaustive_fit(scale):
    x, y = simulate_regression(1000 * scale, 14)
    return lambda: rf.ExhaustiveSparseLowRankRegression().fit(x, y)


def prepare_regression_call(function):
    def prepare_case(scale):
        x, y = simulate_regression(1000 * scale, 40)
        return lambda: function(x, y)

    return prepare_case


def simulate_regression_with_text(scale):
    """A predictor of 150 levels, and groups of five rows."""
    x, y = simulate_regression(1000 * scale, 40)
    x = pd.DataFrame(x).add_prefix("v").assign(kind=simulate_labels(len(x), min(150, len(x) / 4)))
    return x.assign(farm=x.index // 5), y


def fit_and_predict_intervals(x, y):
    return rf.SparseLowRankRegression(unpenalized=[0, 1]).fit(x, y).predict_interval(x)


def prepare_method_call_with_covariates(method):
    def prepare_case(scale):
        data = simulate_survey(500 * scale)
        model = rf.Loris().fit(data.counts, row_covariates=data.sites, column_covariates=data.years)
        return lambda: method(model)

    return prepare_case


def prepare_pooling(scale):
    return partial(
        rf.pool, RNG.normal(size=(20, int(200 * scale))), np.ones((20, int(200 * scale)))
    )


def simulate_long_cells(scale):
    table = simulate_numbers(4000 * scale, 400, missing=0.95)
    rows, columns = np.nonzero(table == table)
    return pd.DataFrame({"user": rows, "item": columns, "value": table[rows, columns]})


def prepare_command(*arguments):
    """Tables among the arguments become files."""
    directory = tempfile.TemporaryDirectory()
    command_line = []
    for k, options in enumerate(arguments):
        command_line.append(
            options if isinstance(options, str) else Path(directory.name) / f"{k}.csv"
        )
        if not isinstance(options, str):
            frame = (
                pd.DataFrame(options).add_prefix("v")
                if isinstance(options, np.ndarray)
                else options
            )
            frame.to_csv(command_line[-1], index=frame.index.name is not None)
    return lambda: subprocess.run(
        [sys.executable, "-m", "rankframe", *command_line, "--out", f"{directory.name}/out"],
        check=True,
        stdout=subprocess.DEVNULL,
    )


def prepare_command_with_covariates(scale):
    counts, sites = simulate_covariates(scale)
    return prepare_command("trends", counts, "--site-covariates", sites)


# The name gives the usual size. The first number in it is the one that is scaled.
CASES = {
    "Loris, 2,000 x 40 numbers": lambda scale: prepare_fit(simulate_numbers(2000 * scale, 40)),
    "Loris, wide: 2,000 columns x 40 rows": lambda scale: prepare_fit(
        simulate_numbers(40, 2000 * scale)
    ),
    "Loris, 4,000 x 400 cells, 95% missing": prepare_cells_fit,
    "Loris, 1,000 x 100 of rank 40": lambda scale: prepare_fit(
        simulate_numbers(1000 * scale, 100, rank=40)
    ),
    "Loris, 600 x 20 counts, 500 covariates": prepare_fit_with_covariates,
    "Loris, 2,000 x 12 mixed": lambda scale: prepare_fit(simulate_mixed_table(2000 * scale)),
    "Loris, 2,000 x 12 mixed, 200 levels": lambda scale: prepare_fit(
        simulate_mixed_table(2000 * scale, 200)
    ),
    "Loris, 2,000 x 40, 20 row groups": lambda scale: prepare_fit(
        simulate_numbers(2000 * scale, 40), row_groups=np.arange(int(2000 * scale)) % 20
    ),
    "Loris, 2,000 x 12 mixed, a covariate of 300 levels": lambda scale: prepare_fit(
        simulate_mixed_table(2000 * scale),
        row_covariates=simulate_labels(2000 * scale, min(300, 600 * scale)).to_frame("job"),
    ),
    "Loris, 2,000 x 12 mixed, a group for every 4 rows": lambda scale: prepare_fit(
        simulate_mixed_table(2000 * scale), row_groups=np.arange(int(2000 * scale)) // 4
    ),
    "Loris, a panel of 300 units x 10 years": lambda scale: prepare_fit(
        simulate_panel(300 * scale), row_groups="unit"
    ),
    "Loris qut, 500 x 20 counts": lambda scale: partial(
        rf.Loris(interaction_penalty="qut").fit, simulate_survey(500 * scale).counts
    ),
    "transform, 2,000 x 12 mixed": prepare_method_call(lambda model, table: model.transform(table)),
    "sample(20), 2,000 x 12 mixed": prepare_method_call(lambda model, _: list(model.sample(20))),
    "diagnostics, 2,000 x 12 mixed": prepare_method_call(lambda model, _: model.diagnostics()),
    "report, 2,000 x 12 mixed": prepare_method_call(lambda model, _: rf.report.html(model)),
    "effect_intervals, 500 x 20 counts": prepare_method_call_with_covariates(
        rf.Loris.effect_intervals
    ),
    "clear_rank, 500 x 20 counts": prepare_method_call_with_covariates(rf.Loris.clear_rank),
    "pool, 200 terms x 20 draws": prepare_pooling,
    "trends, 500 x 20": lambda scale: prepare_trends(simulate_survey(500 * scale).counts),
    "trends, 500 x 20, covariates and regions": prepare_trends_with_covariates,
    "trends, 500 x 20, trim": lambda scale: prepare_trends(
        simulate_survey(500 * scale).counts, model="trim"
    ),
    "trends, 2,500 x 30, 95% missing": lambda scale: prepare_trends(
        simulate_long_counts(2500 * scale, missing=0.95)
    ),
    "trends, 800 x 30, a covariate of 300 levels": lambda scale: prepare_trends(
        simulate_long_counts(800 * scale), site_covariates="habitat"
    ),
    "trends, 800 x 30, a region for every 4 sites, threshold": lambda scale: prepare_trends(
        simulate_long_counts(800 * scale), regions="region", threshold=30
    ),
    "trends, 200 x 20 x 6 months, peaks": lambda scale: prepare_trends(
        simulate_long_counts(200 * scale, 20, range(1, 7)), yearly="peak"
    ),
    "trends, 100 species of 60 x 12, indicator": lambda scale: partial(
        lambda table: rf.trends(table, n_jobs=-1).indicator(), simulate_species(100 * scale)
    ),
    **{
        f"{name}Regression, {shape}": prepare_regression_fit(f"{name}Regression", "wide" in shape)
        for name in (
            "LeastSquares",
            "Sparse",
            "RowSparse",
            "ReducedRank",
            "NuclearNorm",
            "ConvexSparseLowRank",
            "SparseLowRank",
        )
        for shape in ("1,000 x 40", "wide: 1,000 predictors x 100 rows")
    },
    "ExhaustiveSparseLowRankRegression, 1,000 x 14": prepare_exhaustive_fit,
    "RowSparseRegression.path, 1,000 x 40": prepare_regression_call(rf.RowSparseRegression().path),
    "compare_regressions, 1,000 x 40": prepare_regression_call(rf.compare_regressions),
    "compare_regressions, 1,000 x 40, 150 levels, groups of 5": lambda scale: partial(
        rf.compare_regressions, *simulate_regression_with_text(scale), groups="farm"
    ),
    "Regression with confounders and intervals, 1,000 x 40": prepare_regression_call(
        fit_and_predict_intervals
    ),
    "rankframe impute, 2,000 x 12 mixed": lambda scale: prepare_command(
        "impute", simulate_mixed_table(2000 * scale)
    ),
    "rankframe impute, 2,000 x 12, 200 levels": lambda scale: prepare_command(
        "impute", simulate_mixed_table(2000 * scale, 200)
    ),
    "rankframe impute, wide: 2,000 columns x 40 rows": lambda scale: prepare_command(
        "impute", simulate_numbers(40, 2000 * scale)
    ),
    "rankframe impute, 1,000 x 100 of rank 40": lambda scale: prepare_command(
        "impute", simulate_numbers(1000 * scale, 100, rank=40)
    ),
    "rankframe impute, long: 4,000 x 400, 95% missing": lambda scale: prepare_command(
        "impute",
        simulate_long_cells(scale),
        "--row",
        "user",
        "--column",
        "item",
        "--value",
        "value",
    ),
    "rankframe impute, a panel of 300 units x 10 years": lambda scale: prepare_command(
        "impute", simulate_panel(300 * scale), "--row-groups", "unit"
    ),
    "rankframe impute --draws 20, 2,000 x 12 mixed": lambda scale: prepare_command(
        "impute", simulate_mixed_table(2000 * scale), "--draws", "20"
    ),
    "rankframe trends, 500 x 20": lambda scale: prepare_command(
        "trends", simulate_survey(500 * scale).counts
    ),
    "rankframe trends, 600 x 20, 500 covariates": prepare_command_with_covariates,
    "rankframe trends, 2,500 x 30, 95% missing": lambda scale: prepare_command(
        "trends", simulate_long_counts(2500 * scale, missing=0.95)
    ),
    "rankframe trends, 800 x 30, a region for every 4 sites": lambda scale: prepare_command(
        "trends", simulate_long_counts(800 * scale), "--regions", "region", "--threshold", "30"
    ),
    "rankframe trends, 100 species of 60 x 12": lambda scale: prepare_command(
        "trends", simulate_species(100 * scale)
    ),
    "rankframe regress, 1,000 x 40": lambda scale: prepare_command(
        "regress", *simulate_regression(1000 * scale, 40)
    ),
    "rankframe regress, 1,000 x 40, 150 levels, groups of 5": lambda scale: prepare_command(
        "regress", *simulate_regression_with_text(scale), "--groups", "farm"
    ),
    "rankframe regress, wide: 1,000 predictors x 100 rows": lambda scale: prepare_command(
        "regress", *simulate_regression(100, 1000 * scale)
    ),
}


def measure_case(name, size):
    """Runs in the child process."""
    if "egression" in name:
        rf.SparseRegression().fit(*simulate_regression(30, 10))
    elif not name.startswith("rankframe"):
        rf.Loris().fit(simulate_mixed_table(40))
    seconds, _ = time_call(CASES[name](SIZES[size]))
    peak = max(
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(f"{seconds:.2f} s, {peak / 1024:,.0f} MB")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*")
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    start = time.perf_counter()
    if options.child:
        measure_case(options.words[0], options.sizes[0])
        return
    print(
        "| Case, at the usual size | "
        + " | ".join(options.sizes)
        + " |\n|"
        + "---|" * (1 + len(options.sizes))
    )
    for name in CASES:
        if not options.words or any(word in name for word in options.words):
            runs = (
                [sys.executable, __file__, name, "--child", "--sizes", size]
                for size in options.sizes
            )
            results = [
                subprocess.run(run, stdout=subprocess.PIPE, text=True).stdout.strip() or "failed"
                for run in runs
            ]
            print(f"| {name} | " + " | ".join(results) + " |", flush=True)
    print(f"{time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    main()
