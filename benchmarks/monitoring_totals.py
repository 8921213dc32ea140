"""Error and coverage of yearly totals under structured missingness, for a model of `rf.trends`.

python benchmarks/monitoring_totals.py [--model NAME] [--seeds N ...] [TABLE ...]
"""

import argparse

import estimands
import numpy as np
import pandas as pd
import yardstick
from common import list_available_tables
from joblib import Parallel, delayed

import rankframe as rf

DRAW_COUNT = 200


def score_table(name, model, seeds):
    def impute_counts(counts):
        result = rf.trends(counts, model=model)
        return result.imputed.to_numpy(), np.array(result.sample(DRAW_COUNT))

    return estimands.score_count_imputer(impute_counts, {name: yardstick.count_table(name)}, seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--model", default="state-space")
    parser.add_argument("--seeds", nargs="+", type=int, default=estimands.SEEDS)
    options = parser.parse_args()
    names = options.tables or [*yardstick.COUNT_TABLES, *yardstick.HARD_COUNT_TABLES]
    jobs = [
        delayed(score_table)(name, options.model, options.seeds)
        for name in list_available_tables(*names)
    ]
    if not jobs:
        return
    scores = pd.concat(Parallel(-1)(jobs))
    print(scores.unstack().round(2).to_string())
    error_ratios = scores["error_ratio"]
    print(f"Error over TRIM's: geometric mean {np.exp(np.log(error_ratios).mean()):.3f}", end=", ")
    print(f"worst {error_ratios.max():.2f}")
    print("Coverage:", scores["coverage"].groupby("pattern").mean().round(3).to_dict())


if __name__ == "__main__":
    main()
