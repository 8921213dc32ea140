"""The LORIS paper's Table 1 and Theorem 1, on a stated design. Writes docs/images/loris-theory.png.

Gaussian noise of standard deviation 1; a rank-4 interaction whose cells have variance 1; five
equal row groups; 15 non-zero group effects of size 2 at every table size. Both methods get the
penalties that the noise level calls for. The two-step method takes group means, then fits the
nuclear norm to what is left, as softImpute does.
"""

import numpy as np
import pandas as pd
import yardstick
from common import IMAGES, list_available_tables, time_call
from matplotlib.figure import Figure

import rankframe as rf

SIZES = {(150, 30): 10, (1500, 300): 3, (15000, 300): 1, (15000, 3000): 1}
MISSING = (0.2, 0.4, 0.6, 0.8)
GROUPS = 5
RANK = 4
NON_ZERO = 15


def run_replicate(n, p, missing, seed):
    rng = np.random.default_rng(seed)
    fraction = 1 - missing
    groups = np.arange(n) % GROUPS
    effects = np.zeros((GROUPS, p))
    effects.flat[rng.choice(effects.size, NON_ZERO, replace=False)] = rng.choice([-2, 2], NON_ZERO)
    left = rng.normal(size=(n, RANK)) / np.sqrt(RANK)
    right = rng.normal(size=(p, RANK))
    table = left @ right.T + effects[groups] + rng.standard_normal((n, p), dtype=np.float32)
    table[rng.random((n, p), dtype=np.float32) < missing] = np.nan
    model = rf.Loris(
        "gaussian",
        interaction_penalty=np.sqrt(fraction) * (np.sqrt(n) + np.sqrt(p)),
        effect_penalty=np.sqrt(2 * np.log(effects.size) * fraction * n / GROUPS),
        row_effects=None,
        column_effects=None,
        fit_intercept=False,
        standardize=False,
    )

    def compute_interaction_error():
        estimate = model.interaction_
        lefts = np.c_[estimate.left * estimate.singular_values, -left]
        rights = np.c_[estimate.right, right]
        return np.sum((lefts.T @ lefts) * (rights.T @ rights)) / (RANK * max(n, p) / fraction)

    def fit_in_two_steps():
        means = pd.DataFrame(table, copy=False).groupby(groups).mean().fillna(0).to_numpy()
        model.fit(table - means[groups])
        return means

    seconds, _ = time_call(lambda: model.fit(table, row_groups=groups))
    estimate = model.effects_["effect"].to_numpy().reshape(GROUPS, p)
    record = {"size": f"{n:,} x {p:,}", "missing": missing, "seconds": seconds}
    record |= {
        "effects": np.sum((estimate - effects) ** 2),
        "interaction_over_rate": compute_interaction_error(),
    }
    record["two_step_seconds"], means = time_call(fit_in_two_steps)
    return record | {
        "two_step_effects": np.sum((means - effects) ** 2),
        "two_step_over_rate": compute_interaction_error(),
    }


def main():
    records = [
        run_replicate(*size, missing, seed)
        for size, runs in SIZES.items()
        for missing in MISSING
        for seed in range(runs)
    ]
    table = pd.DataFrame(records).groupby(["size", "missing"], sort=False).mean()
    print(table.round(2).to_string())
    plot_errors(table)
    if list_available_tables("aravo_counts"):
        compare_aravo()


def compare_aravo():
    """The published coefficients are those without interaction, and barely move up to rank 2."""
    counts, sites, species = (
        pd.read_csv(yardstick.DATA / f"aravo_{name}.csv", index_col=0)
        for name in ("counts", "sites", "species")
    )
    sites = sites[["Aspect", "Slope", "PhysD", "Snow"]]
    deviations = pd.concat([sites.std(), species.std()])
    published = [0.04, 0.07, -0.02, -0.07, 0.09, -0.24, -0.18, -0.20, -0.11, -0.17, 0.18, -0.12]
    for penalty in (np.inf, 20.0):
        model = rf.Loris("poisson", interaction_penalty=penalty, effect_penalty=0)
        model.set_params(row_effects=None, column_effects=None)
        model.fit(counts, row_covariates=sites, column_covariates=species)
        effects = model.effects_.set_index("name")["effect"][deviations.index] * deviations
        print(
            f"Aravo at rank {model.rank_}: within {abs(effects - published).max():.3f} of the paper"
        )


def plot_errors(table):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    effects, interaction = figure.subplots(1, 2)
    for colour, (size, part) in zip(
        rf.plot.PALETTE, table.groupby("size", sort=False), strict=False
    ):
        effects.semilogy(MISSING, part["effects"], "o-", color=colour, label=size)
        effects.semilogy(MISSING, part["two_step_effects"], "x--", color=colour)
        interaction.plot(MISSING, part["interaction_over_rate"], "o-", color=colour)
    effects.set(title="Squared error of the effects (dashed: two steps)", xlabel="Share missing")
    interaction.set(
        title="Squared error of the interaction, over the rate",
        xlabel="Share missing",
        ylim=(0, None),
    )
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(IMAGES / "loris-theory.png", dpi=90)


if __name__ == "__main__":
    main()
