"""Simulated problems and independent reference solutions for the regression tests."""

import numpy as np
import pandas as pd

import rankframe as rf

CONVEX_ESTIMATORS = [
    rf.SparseRegression,
    rf.RowSparseRegression,
    rf.NuclearNormRegression,
    rf.ConvexSparseLowRankRegression,
]
MISSING_Y_ESTIMATORS = [*CONVEX_ESTIMATORS, rf.SparseLowRankRegression]
TUNED_ESTIMATORS = [
    *MISSING_Y_ESTIMATORS,
    rf.ReducedRankRegression,
    rf.ExhaustiveSparseLowRankRegression,
]
ALL_ESTIMATORS = [rf.LeastSquaresRegression, *TUNED_ESTIMATORS]


def simulate_problem(
    n_rows=60,
    n_predictors=12,
    n_responses=6,
    n_active=4,
    rank=2,
    seed=0,
    correlation=0.5,
    noise=1.0,
):
    """Return uncentred X and Y, and the true A, whose first `n_active` rows have equal norms.

    The predictors are an AR(1) sequence with the lag-1 `correlation`.
    """
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n_rows, n_predictors))
    for column in range(1, n_predictors):
        x[:, column] = correlation * x[:, column - 1] + np.sqrt(1 - correlation**2) * x[:, column]
    left = rng.standard_normal((n_active, rank))
    left *= np.sqrt(n_responses) / np.linalg.norm(left, axis=1, keepdims=True)
    true_coef = np.zeros((n_predictors, n_responses))
    true_coef[:n_active] = left @ np.linalg.qr(rng.standard_normal((n_responses, rank))).Q.T
    y = x @ true_coef + noise * rng.standard_normal((n_rows, n_responses))
    x_means = rng.standard_normal(n_predictors)
    y_means = 3 * rng.standard_normal(n_responses)
    return x + x_means, y + y_means, true_coef


def simulate_strong_signal(n_rows=100, seed=0):
    """Return X and Y in which 3 of 12 independent predictors act through 2 components."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, 12))
    signal = x[:, :3] @ rng.normal(size=(3, 2)) @ rng.normal(size=(2, 6))
    return x, signal + rng.normal(size=(n_rows, 6))


def simulate_rank_one_signal(rng, n_rows=100):
    """Return X and Y in which 3 of 20 independent predictors act through their sum."""
    x = rng.normal(size=(n_rows, 20))
    signal = np.outer(x[:, :3].sum(axis=1), np.arange(1, 7) / 3)
    return x, signal + rng.normal(size=(n_rows, 6))


def simulate_clustered_noise():
    """Return X, Y and groups. X and Y are independent, but each is similar within a group."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(12), 10)
    x = rng.normal(size=(12, 12))[groups] + 0.3 * rng.normal(size=(120, 12))
    y = rng.normal(size=(12, 5))[groups] + 0.3 * rng.normal(size=(120, 5))
    return x, y, groups


def mask_at_random(y, fraction=0.25):
    return np.where(np.random.default_rng(0).random(y.shape) < fraction, np.nan, y)


def center(values):
    return values - values.mean(axis=0)


def solve_reduced_rank(x, y, rank):
    """Return A, shape (p, T), by the formula of Lemma 8.1."""
    pseudoinverse = np.linalg.pinv(center(x), rcond=1e-10)
    projected_y = center(x) @ pseudoinverse @ center(y)
    left, singular_values, right = np.linalg.svd(projected_y, full_matrices=False)
    return pseudoinverse @ (left[:, :rank] * singular_values[:rank]) @ right[:rank]


def compute_reduced_rank_loss(x, y, rank):
    return ((center(y) - center(x) @ solve_reduced_rank(x, y, rank)) ** 2).sum()


def solve_with_cvxpy(x, y, *, l1=0, group=0, nuclear=0, weights=None, fit_intercept=True):
    """Return the optimal objective and A, on the observed entries of `y`."""
    import cvxpy as cp

    coef = cp.Variable((x.shape[1], y.shape[1]))
    intercept = cp.Variable((1, y.shape[1]))
    intercept_column = np.full((len(x), 1), float(fit_intercept))
    sqrt_weights = ~np.isnan(y) * (1.0 if weights is None else np.sqrt(weights)[:, None])
    residuals = np.nan_to_num(y) - x @ coef - intercept_column @ intercept
    objective = cp.sum_squares(cp.multiply(sqrt_weights, residuals))
    objective += l1 * cp.sum(cp.abs(coef)) + group * cp.sum(cp.norm(coef, 2, axis=1))
    if nuclear:
        objective += nuclear * cp.normNuc(coef)
    return cp.Problem(cp.Minimize(objective)).solve(solver="CLARABEL"), coef.value


def simulate_frames(n_rows=80):
    """Return labelled X and Y. Two predictor names need escaping in HTML, plots and CSV."""
    x, y, _ = simulate_problem(n_rows, 6, 3, n_active=2)
    index = pd.Index([f"gene {row}" for row in range(n_rows)], name="gene")
    x = pd.DataFrame(x, index, ["<b>$a$", "=b", "c", "d", "e", "f"])
    return x, pd.DataFrame(y, index, ["early", "mid", "late"])
