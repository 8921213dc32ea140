"""`rf.trends` beside its peers, on surveys that played no part in development.

python benchmarks/monitoring_peers.py [TABLE ...]

Each figure is held-out deviance as a fraction of the site + year model's, which is rtrim's.
"""

import sys

import numpy as np
import pandas as pd
import yardstick
from common import list_available_tables, run_r_with_arrays, time_call
from imputation_accuracy import impute_with_forests
from monitoring_accuracy import score_held_out_counts

import rankframe as rf

# Chosen before any was run, and never used to choose a method or a constant.
FRESH = (
    "goldcrest", "greenfinch", "green_woodpecker", "kestrel", "pacific_wren", "marbled_white",
    "harbor_seal",
)  # fmt: skip
# One mask is scattered, and the other in runs.
SEEDS = yardstick.FRESH_SEEDS[:2]
# A missed visit has weight 0, so that its site's autoregression still reaches it.
GLMM = """d <- data.frame(y = ifelse(is.na(c(Y)), 0, c(Y)),
        site = factor(row(Y)), year = factor(col(Y)))
    seconds <- system.time(f <- glmmTMB(y ~ year + (1 | site) + ar1(year + 0 | site),
        data = d, weights = as.numeric(!is.na(c(Y))), family = FAMILY))[[3]]
    out <- list(fills = predict(f, type = "response"))"""
# lori gets the best of four penalties, chosen on the held-out counts themselves.
LORI = """out <- list(); seconds <- 0
    top <- svd(ifelse(is.na(Y), 0, Y - matrix(plain, nrow(Y))))$d[1]
    for (share in c(0.9, 0.5, 0.25, 0.1)) out[[paste(share)]] <- exp(lori(Y, rank.max = 5,
        cov = matrix(0, length(Y), 1), lambda1 = share * top, lambda2 = 0, algo = "mcgd")$X)"""


def run_peers(counts):
    """For each peer, its seconds and its predictions at each setting tried."""
    read = f"Y <- matrix(y, {len(counts)}); Y[is.nan(Y)] <- NA;"
    arrays = {"y": counts, "plain": yardstick.site_year_means(counts)}
    seconds, imputed = time_call(lambda: impute_with_forests(pd.DataFrame(counts).add_prefix("y")))
    results = {"forests": (seconds, [imputed.to_numpy(float)])}
    for name, package, script in [
        ("glmmTMB, Poisson", "glmmTMB", GLMM.replace("FAMILY", "poisson")),
        ("glmmTMB, negative binomial", "glmmTMB", GLMM.replace("FAMILY", "nbinom2")),
        ("lori", "lori", LORI),
    ]:
        seconds, outputs = run_r_with_arrays(package, arrays, read + script)
        if outputs:
            predictions = [x.reshape(counts.shape, order="F") for x in outputs.values()]
            results[name] = seconds, predictions
    return results


def compare_methods(name, seed):
    table = yardstick.count_table(name)
    counts = table.to_numpy()
    scores = score_held_out_counts(name, table, seed)
    held_out_mask = yardstick.hide_counts(counts, seed)
    scores["rankframe"] = scores.pop("deviance")
    scores["rankframe, s"] = time_call(lambda: rf.trends(table.mask(held_out_mask)))[0]
    for peer, (seconds, candidates) in run_peers(np.where(held_out_mask, np.nan, counts)).items():
        deviances = [
            yardstick.poisson_deviance(counts[held_out_mask], x[held_out_mask]) for x in candidates
        ]
        scores[peer] = np.nanmin(deviances)
        if seconds:
            scores[f"{peer}, s"] = seconds
    return scores


def main():
    records = [
        compare_methods(name, seed)
        for name in list_available_tables(*sys.argv[1:] or FRESH)
        for seed in SEEDS
    ]
    if not records:
        return
    means = pd.DataFrame(records).groupby("table", sort=False).mean()
    methods = means.filter(regex="^(rankframe|forests|glmmTMB|lori)")
    seconds = methods.filter(regex=", s$")
    deviances = methods.drop(columns=seconds.columns).div(means["plain"], axis=0)
    for part in (deviances, seconds):
        print(part.T.assign(geometric_mean=np.exp(np.log(part).mean())).round(3).to_string())
    means["fills"] /= means["counted"]
    print(means[["cells_95", "sums_95", "fills", "more_zeros"]].round(3).to_string())


if __name__ == "__main__":
    main()
