"""Coverage of a scheme's 95% intervals, on simulated schemes with a known truth.

python benchmarks/monitoring_scheme.py [RUNS]
"""

import sys

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import rankframe as rf

SCENARIOS = {
    "usual": {},
    "no year effects or drift": {"luck": 0, "drift": 0},
    "noisy, few visits": {"size": 1.5, "coverage": (0.25, 0.6), "luck": 0.15},
    "complete": {"coverage": (1, 1)},
}


def compute_coverage(truth, table, lower="lower", upper="upper"):
    """Without the base year, which is always right."""
    return (truth / truth.iloc[0]).between(table[lower], table[upper])[1:].mean()


def is_slope_covered(truth, slope):
    logs = np.log(truth.loc[slope.first_year : slope.last_year])
    return slope.lower <= np.polyfit(logs.index, logs, 1)[0] <= slope.upper


def run_replicate(name, seed):
    scheme = rf.datasets.scheme(6, 60, 20, random_state=seed, **SCENARIOS[name])
    by_species = rf.trends(scheme.counts)
    records = [
        {
            "expected index": compute_coverage(
                scheme.expected[key], result.expected, "index_lower", "index_upper"
            ),
            "smooth": compute_coverage(scheme.trend[key], result.smooth),
            "12-year change": is_slope_covered(scheme.trend[key], result.slope_over(2013, 2024)),
        }
        for key, result in by_species.items()
    ]
    indicator = by_species.indicator()
    expected, trend = (np.exp(np.log(x).mean(axis=1)) for x in (scheme.expected, scheme.trend))
    return dict(pd.DataFrame(records).mean()) | {
        "scenario": name,
        "indicator": compute_coverage(expected, indicator.index),
        "its smooth": compute_coverage(trend, indicator.smooth),
        "its slope": is_slope_covered(trend, indicator.slope),
    }


def main():
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    cases = [(name, 1000 * k + seed) for k, name in enumerate(SCENARIOS) for seed in range(runs)]
    records = pd.DataFrame(Parallel(-1)(delayed(run_replicate)(*case) for case in cases))
    print(records.groupby("scenario", sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
