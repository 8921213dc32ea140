"""Coverage of pooled 95% intervals on simulated mixed data.

python benchmarks/imputation_coverage.py [RUNS]

The data come from a chain of regressions, not from the low-rank model that imputes them.
"""

import sys

import numpy as np
import pandas as pd
import statsmodels.api as sm
from joblib import Parallel, delayed
from scipy.special import expit

import rankframe as rf

ROWS = 400
DRAWS = 10


def simulate_table(n, rng):
    age = rng.normal(size=n)
    score = 0.6 * age + 0.8 * rng.normal(size=n)
    owner = rng.random(n) < expit(age + 0.5 * score)
    grade = np.digitize(score + rng.logistic(size=n), [-1, 0, 1.2])
    region = np.argmax(np.c_[np.zeros(n), age, -0.7 * score] + rng.gumbel(size=(n, 3)), axis=1)
    return pd.DataFrame(
        {
            "age": age,
            "score": score,
            "owner": np.where(owner, "yes", "no"),
            "visits": rng.poisson(np.exp(0.3 + 0.4 * score)),
            "grade": pd.Categorical.from_codes(grade, ["d", "c", "b", "a"], ordered=True),
            "region": np.array(["east", "north", "west"])[region],
            "spending": np.exp(0.6 * age + 0.8 * rng.normal(size=n)),
            "outcome": 1 + 0.5 * score + 0.4 * age + 0.6 * owner + rng.normal(size=n),
        }
    )


def analyse_table(frame):
    """Estimates and variances of three means and two regression coefficients."""
    owner = (frame["owner"] == "yes").astype(float)
    fit = sm.OLS(
        frame["outcome"].to_numpy(), np.c_[np.ones(len(frame)), frame["score"], owner, frame["age"]]
    ).fit()
    means = np.c_[frame["outcome"], owner, frame["spending"]]
    return np.r_[means.mean(axis=0), fit.params[1:3]], np.r_[
        means.var(axis=0, ddof=1) / len(frame), fit.bse[1:3] ** 2
    ]


NAMES = ["mean outcome", "share of owners", "mean spending", "slope of score", "slope of owner"]


def run_replicate(mechanism, seed, truth):
    rng = np.random.default_rng(seed)
    frame = simulate_table(ROWS, rng)
    probability = (
        expit(-1.2 + frame["age"].to_numpy())[:, None] if mechanism == "at random" else 0.25
    )
    held_out_mask = rng.random(frame.shape) < probability
    held_out_mask[:, 0] = False
    estimates, variances = zip(
        *map(analyse_table, rf.Loris().fit(frame.mask(held_out_mask)).sample(DRAWS, seed)),
        strict=True,
    )
    pooled = rf.pool(np.array(estimates), np.array(variances))
    return pd.DataFrame(
        {
            "missing": mechanism,
            "estimand": NAMES,
            "covered": ((pooled["lower"] <= truth) & (truth <= pooled["upper"])).to_numpy(),
            "bias": pooled["estimate"].to_numpy() - truth,
            "se": pooled["se"].to_numpy(),
        }
    )


def main():
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    truth = analyse_table(simulate_table(2_000_000, np.random.default_rng(0)))[0]
    cases = [
        (mechanism, seed)
        for mechanism in ("completely at random", "at random")
        for seed in range(1, runs + 1)
    ]
    records = pd.concat(Parallel(-1)(delayed(run_replicate)(*case, truth) for case in cases))
    print(records.groupby(["missing", "estimand"], sort=False).mean().round(3))
    print(f"{runs} runs each, of {ROWS} rows and {DRAWS} imputations")


if __name__ == "__main__":
    main()
