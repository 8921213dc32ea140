"""Check each bound and rate of `rankframe.random_matrix` by simulation, and plot them.

It ends with an error if a bound is broken more often than it allows.
"""

import sys

import numpy as np
from common import IMAGES
from matplotlib.figure import Figure

import rankframe as rf
from rankframe import random_matrix as rm
from rankframe.plot.charts.marks import COLOURS

RUNS = 100
AS_IN_THEORY = {"fit_intercept": False, "standardize": False}
rng = np.random.default_rng(0)


def draw_singular_values(m, n_responses):
    return np.linalg.svdvals(rng.standard_normal((RUNS, m, n_responses)))


def simulate_losses(model, m, p, n_responses, rank, n_active):
    """X, and over draws of the noise, |X(A-hat - A)|^2 and the operator norm of PE."""
    x = rng.standard_normal((m, p))
    truth = np.zeros((p, n_responses))
    left, right = (np.linalg.qr(rng.standard_normal((n, rank)))[0] for n in (n_active, n_responses))
    truth[:n_active] = 3 * np.sqrt(n_responses * n_active) * left @ right.T
    noises = rng.standard_normal((RUNS, m, n_responses))
    model = model.set_params(**AS_IN_THEORY)
    errors = [((x @ (model.fit(x, x @ truth + e).coef_.T - truth)) ** 2).sum() for e in noises]
    return x, np.array(errors), np.linalg.svdvals(np.linalg.qr(x)[0].T @ noises)[:, 0]


def check_davidson_szarek(n_responses):
    return draw_singular_values(100, n_responses)[:, 0].mean(), rm.davidson_szarek_bound(
        100, n_responses
    )


def check_concentration(n_responses):
    return np.quantile(draw_singular_values(100, n_responses)[:, 0], 0.95), rm.concentration_bound(
        100, n_responses
    )


def check_net(n_responses):
    return np.quantile(draw_singular_values(100, n_responses)[:, 0], 0.95), rm.net_bound(
        100, n_responses
    )


def check_net_gram(n_responses):
    distances = np.abs(draw_singular_values(100, n_responses) ** 2 - 100).max(axis=1)
    return np.quantile(distances, 0.95), rm.net_gram_bound(100, n_responses)


def check_projected_noise(n_responses):
    *_, norms = simulate_losses(rf.ReducedRankRegression(1), 100, 20, n_responses, 1, 20)
    return norms.mean(), rm.projected_noise_bound(20, n_responses)


def check_every_draw(n_responses):
    _, errors, norms = simulate_losses(rf.ReducedRankRegression(3), 100, 20, n_responses, 3, 20)
    worst = (errors / norms**2).argmax()
    return errors[worst], rm.fixed_rank_loss_bound(3, norms[worst])


def check_fixed_rank(n_responses):
    _, errors, _ = simulate_losses(rf.ReducedRankRegression(3), 100, 20, n_responses, 3, 20)
    return errors.mean(), rm.fixed_rank_risk_bound(3, 20, n_responses)


def check_nuclear_norm(n_responses):
    x, errors, _ = simulate_losses(
        rf.NuclearNormRegression("theory", noise_level=1), 100, 20, n_responses, 3, 20
    )
    return errors.max(), rm.nuclear_norm_loss_bound(3, np.linalg.cond(x), 20, n_responses)


def check_rank_selection(n_responses):
    _, errors, _ = simulate_losses(
        rf.ReducedRankRegression(noise_level=1), 100, 20, n_responses, 3, 20
    )
    return errors.mean(), rm.rank_selection_rate(3, 20, n_responses)


def check_group_lasso(n_responses):
    _, errors, _ = simulate_losses(
        rf.RowSparseRegression("theory", noise_level=1), 100, 200, n_responses, 3, 5
    )
    return errors.mean(), rm.row_sparse_rate(5, 200, n_responses)


def check_model_selection(n_responses):
    _, errors, _ = simulate_losses(
        rf.ExhaustiveSparseLowRankRegression(noise_level=1), 100, 10, n_responses, 3, 5
    )
    return errors.mean(), rm.sparse_low_rank_rate(3, 5, 10, n_responses)


BOUNDS = {
    "Davidson-Szarek: mean": check_davidson_szarek,
    "Concentration: 95% quantile": check_concentration,
    "Net: 95% quantile": check_net,
    "Net, W'W - mI: 95% quantile": check_net_gram,
    "Projected noise: mean": check_projected_noise,
    "8.2, fixed rank: worst draw": check_every_draw,
    "8.4, fixed rank: mean": check_fixed_rank,
    "8.8, nuclear norm: worst draw": check_nuclear_norm,
}
RATES = {
    "8.5, rank selection: mean": check_rank_selection,
    "8.6, group lasso: mean": check_group_lasso,
    "8.7, model selection: mean": check_model_selection,
}


def main():
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    first, *panels = figure.subplots(3, 4).flat
    squares = np.linalg.svdvals(rng.standard_normal((2000, 500))) ** 2 / 2000
    grid = np.linspace(0.1, 2.4, 300)
    first.hist(squares, 25, density=True, color=COLOURS.band)
    first.plot(grid, rm.marchenko_pastur.pdf(grid, 0.25), color=COLOURS.accent)
    first.set_title("Marchenko-Pastur, 2,000 x 500", fontsize=10)
    sizes = [5, 10, 20, 40, 80]
    broken = []
    for ax, (title, check) in zip(panels, (BOUNDS | RATES).items(), strict=True):
        simulated, claimed = np.transpose([check(size) for size in sizes])
        ax.semilogx(
            sizes, claimed, color=COLOURS.accent, label="bound" if title in BOUNDS else "rate"
        )
        ax.semilogx(sizes, simulated, "o", color=COLOURS.main, label="simulated")
        ax.set_xticks(sizes, map(str, sizes))
        ax.set_xticks([], minor=True)
        ax.set_title(title, fontsize=10)
        ax.set(xlabel="Responses, T", ylim=(0, None))
        ax.legend(frameon=False, fontsize=8)
        ratios = simulated / claimed
        print(f"{title:32} simulated / stated: {ratios.min():.2f} to {ratios.max():.2f}")
        # A rate has an unknown constant, so it is only held to staying level as T grows 16-fold.
        if ratios.max() > (1 if title in BOUNDS else 3 * ratios.min()):
            broken.append(title)
    figure.savefig(IMAGES / "regression-bounds.png", dpi=90)
    sys.exit(f"Broken: {broken}" if broken else 0)


if __name__ == "__main__":
    main()
