"""The LORIS objective in CVXPY, written from its definition and independent of rankframe."""

import cvxpy as cp
import numpy as np
from scipy.special import xlogy

# Stands for the infinite outer thresholds of an ordinal column.
MAX_THRESHOLD = 30


def build_half_deviance(family, y, x):
    """Build half the deviance of one column's observed values `y` at the linear predictor `x`.

    `family` is a name, or a tuple of a name and the family's parameter.
    """
    name, parameter = family if isinstance(family, tuple) else (family, None)
    if name == "gaussian":
        return cp.square(y - x) / 2
    if name == "poisson":
        return cp.exp(x) - cp.multiply(y, x) + xlogy(y, y) - y
    if name in ("bernoulli", "binomial"):
        trials = parameter or 1
        saturated_log_likelihood = xlogy(y, y / trials) + xlogy(trials - y, 1 - y / trials)
        return trials * cp.logistic(x) - cp.multiply(y, x) + saturated_log_likelihood
    if name == "negative_binomial":
        size = parameter
        log_mean_plus_size = cp.logistic(x - np.log(size)) + np.log(size)
        loss = cp.multiply(y + size, log_mean_plus_size) - cp.multiply(y, x)
        return loss + xlogy(y, y) - (y + size) * np.log(y + size)
    if name == "gamma":
        return cp.multiply(y, cp.exp(-x)) + x - np.log(y) - 1
    if name == "tweedie":
        return 2 * cp.multiply(y, cp.exp(-x / 2)) + 2 * cp.exp(x / 2) - 4 * np.sqrt(y)
    categories = y.astype(int)
    if name == "categorical":
        return cp.log_sum_exp(x, axis=1) - x[np.arange(len(y)), categories]
    assert name == "ordinal"
    cumulative_fractions = np.cumsum(np.bincount(categories))[:-1] / len(y)
    logits = np.log(cumulative_fractions / (1 - cumulative_fractions))
    thresholds = np.r_[-MAX_THRESHOLD, logits, MAX_THRESHOLD]
    lower = thresholds[categories]
    upper = thresholds[categories + 1]
    is_interior = (lower > -MAX_THRESHOLD) & (upper < MAX_THRESHOLD)
    min_loss = np.where(is_interior, 2 * np.log1p(np.exp((lower - upper) / 2)), 0)
    return cp.logistic(x - upper) + cp.logistic(lower - x) - min_loss


def build_main_effects(kind, count, penalty):
    """Return the row or column effects of this `kind`, and their penalty term."""
    if kind is None:
        return np.zeros(count), 0
    effects = cp.Variable(count)
    norms = {"free": 0, "shrunk": cp.sum_squares(effects) / 2, "sparse": cp.norm1(effects)}
    return effects, penalty * norms[kind]


def build_link_and_penalty(shape, settings, matrices, offset, kernel):
    """Return the linear predictor X of this `shape`, and the sum of all penalty terms."""
    row_count, column_count = shape
    row_effects, row_penalty = build_main_effects(
        settings["row_effects"], row_count, settings.get("row_penalty", 0)
    )
    column_effects, column_penalty = build_main_effects(
        settings["column_effects"], column_count, settings.get("column_penalty", 0)
    )
    link = offset + cp.outer(row_effects, np.ones(column_count))
    link = link + cp.outer(np.ones(row_count), column_effects)
    interaction = cp.Variable(shape)
    if kernel is None:
        link = link + interaction
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(kernel)
        link = link + interaction @ (eigenvectors * np.sqrt(eigenvalues) @ eigenvectors.T)
    interaction_penalty = settings["interaction_penalty"] * cp.normNuc(interaction)
    penalty = interaction_penalty + row_penalty + column_penalty
    if settings.get("fit_intercept", True):
        link = link + cp.Variable()
    if len(matrices):
        alpha = cp.Variable(len(matrices))
        design = np.array([np.broadcast_to(matrix, shape).ravel() for matrix in matrices]).T
        link = link + cp.reshape(design @ alpha, shape, order="C")
        penalty += settings["effect_penalty"] * cp.norm1(alpha)
    return link, penalty


def solve_with_cvxpy(
    table, families, settings, *, matrices=(), offset=0.0, weights=None, kernel=None
):
    """Return the optimal objective and linear predictor. `settings` are arguments of `Loris`."""
    widths = [
        int(np.nanmax(values)) + 1 if family == "categorical" else 1
        for family, values in zip(families, table.T, strict=True)
    ]
    shape = (len(table), sum(widths))
    link, objective = build_link_and_penalty(shape, settings, matrices, offset, kernel)
    if weights is None:
        weights = np.ones(table.shape)
    start = 0
    for column, (family, width) in enumerate(zip(families, widths, strict=True)):
        observed_rows = np.flatnonzero(~np.isnan(table[:, column]))
        link_columns = slice(start, start + width) if width > 1 else start
        half_deviance = build_half_deviance(
            family, table[observed_rows, column], link[observed_rows, link_columns]
        )
        objective += weights[observed_rows, column] @ half_deviance
        start += width
    problem = cp.Problem(cp.Minimize(objective))
    problem.solve(solver="CLARABEL")
    return problem.value, link.value
