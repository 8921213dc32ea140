"""Complementary-pairs stability selection (Shah and Samworth, 2013).

If each half-sample selects q of p irrelevant predictors, the expected number of them whose
selection frequency reaches `stability_threshold` is at most `error_bound_factor * q^2 / p`.
"""

from dataclasses import replace

import numpy as np

from rankframe._utils.threads import map_in_threads
from rankframe.regression.adjustment import Adjustment
from rankframe.regression.hyperparameters import HYPERPARAMETERS
from rankframe.regression.solvers.design import compute_row_norms
from rankframe.regression.solvers.preparation import prepare_data
from rankframe.regression.solvers.sample import Sample
from rankframe.regression.solvers.stepwise import COLLINEARITY_TOL


def _select_forward(
    columns: np.ndarray, y: np.ndarray, max_count: int
) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Run forward selection by Gram-Schmidt. `columns` is X'.

    Returns the selected predictors, and R and Q'Y for their normalised columns QR.
    """
    columns = columns / np.maximum(compute_row_norms(columns), 1e-300)[:, None]
    correlations = columns @ y
    residual_variances = compute_row_norms(columns) ** 2
    projected_x = np.zeros((max_count, len(columns)))
    projected_y = np.zeros((max_count, y.shape[1]))
    selected: list[int] = []
    for step in range(max_count):
        can_enter = residual_variances > 100 * COLLINEARITY_TOL
        squared_correlations = np.einsum("jt,jt->j", correlations, correlations)
        gains = squared_correlations / np.where(can_enter, residual_variances, np.inf)
        best = int(gains.argmax())
        if not gains[best] > 0:
            break
        residual_norm = np.sqrt(residual_variances[best])
        residual_products = columns @ columns[best] - projected_x[:step, best] @ projected_x[:step]
        projected_x[step] = residual_products / residual_norm
        projected_y[step] = correlations[best] / residual_norm
        correlations -= np.outer(projected_x[step], projected_y[step])
        residual_variances -= projected_x[step] ** 2
        selected.append(best)
    return selected, projected_x[: len(selected), selected], projected_y[: len(selected)]


def _eliminate_backward(r_factor: np.ndarray, projected_y: np.ndarray) -> list[int]:
    """Return the columns of `r_factor` in the order in which backward elimination removes them."""
    inverse_factor = np.linalg.inv(r_factor)
    coef = inverse_factor @ projected_y
    inverse_gram = inverse_factor @ inverse_factor.T
    eliminated: list[int] = []
    for _ in range(len(r_factor)):
        squared_coef = np.einsum("jt,jt->j", coef, coef)
        loss_increases = squared_coef / np.maximum(inverse_gram.diagonal(), 1e-300)
        loss_increases[eliminated] = np.inf
        weakest = int(loss_increases.argmin())
        multipliers = inverse_gram[weakest] / inverse_gram[weakest, weakest]
        coef -= np.outer(multipliers, coef[weakest])
        inverse_gram -= np.outer(multipliers, inverse_gram[weakest])
        eliminated.append(weakest)
    return eliminated


def _rank_predictors(sample: Sample, max_count: int) -> np.ndarray:
    """Return the rank of each predictor, from 0 for the best, or `max_count` if it is unranked.

    Forward selection is followed by backward elimination. The lasso is unsuitable, because it
    consistently selects the correlated neighbours of a true predictor.
    """
    problem = prepare_data(sample, fit_intercept=True, standardize=True).problem
    selected, r_factor, projected_y = _select_forward(problem.design.columns, problem.y, max_count)
    ranking = [selected[index] for index in reversed(_eliminate_backward(r_factor, projected_y))]
    ranks = np.full(problem.n_predictors, max_count)
    ranks[ranking] = np.arange(len(ranking))
    return ranks


def compute_selection_frequencies(
    x: np.ndarray,
    y: np.ndarray,
    cluster_codes: np.ndarray,
    adjustment: Adjustment,
    false_selections: float,
    seed: int,
) -> np.ndarray:
    """Return for each predictor the fraction of half-samples that select it.

    Rows with the same value of `cluster_codes` are subsampled together. Each half-sample selects
    the largest number of predictors for which the error bound is at most `false_selections`.
    """
    n_rows, n_predictors = x.shape
    cluster_count = cluster_codes.max() + 1
    pair_count = HYPERPARAMETERS.subsample_pair_count
    bound_factor = HYPERPARAMETERS.error_bound_factor
    candidate_count = max(n_predictors, HYPERPARAMETERS.min_candidate_count)
    null_selection_count = int(np.sqrt(false_selections * candidate_count / bound_factor))
    max_selection_count = min(
        candidate_count // 2, n_rows // 4, null_selection_count + HYPERPARAMETERS.max_signal_count
    )
    rng = np.random.default_rng(seed)
    half_masks = []
    for _ in range(pair_count):
        mask = rng.permutation(cluster_count)[cluster_codes] < cluster_count / 2
        half_masks += [~mask, mask]

    def rank_half_sample(half_index: int) -> np.ndarray:
        rows = half_masks[half_index]
        (sample,) = adjustment.adjust_samples(Sample.from_arrays(x[rows], y[rows]))
        padding_rng = np.random.default_rng([seed, half_index])
        padding = padding_rng.standard_normal((cluster_count, candidate_count - n_predictors))
        padded_sample = replace(sample, x=np.c_[sample.x, padding[cluster_codes[rows]]])
        return _rank_predictors(padded_sample, max_selection_count)

    ranks = np.array(map_in_threads(rank_half_sample, range(len(half_masks))))
    for selection_count in range(max_selection_count, 0, -1):
        frequencies = (ranks < selection_count).mean(axis=0)
        # The candidates below the threshold are treated as the irrelevant ones, to give q and p.
        unstable = frequencies[frequencies < HYPERPARAMETERS.stability_threshold]
        if bound_factor * unstable.sum() ** 2 <= false_selections * len(unstable):
            return frequencies[:n_predictors]
    return np.zeros(n_predictors)
