"""Stepwise selection with the sweep operator: add, drop or exchange predictors."""

import numpy as np
from scipy import linalg

from rankframe._utils.threads import raise_if_cancelled

# A predictor is collinear with the selected ones if they leave less than this part of its variance.
COLLINEARITY_TOL = 1e-10
MIN_ENTERING_VARIANCE = 10 * COLLINEARITY_TOL


def optimize_support(
    gram: np.ndarray, xty: np.ndarray, is_selected: np.ndarray, penalty: float, max_size: int
) -> np.ndarray:
    """Decrease least-squares loss + penalty * (support size) until no single move does.

    `gram` has a unit diagonal, and the predictors in the mask `is_selected` are linearly
    independent. After the sweeps, toggling predictor j changes the loss by
    -|swept_xty_j|^2 / swept_gram_jj, where the diagonal is negative for the selected predictors.
    Returns the new mask.
    """
    is_selected = is_selected.copy()
    swept_gram, swept_xty = _sweep_selected(gram, xty, is_selected)
    min_gain = 1e-6 * penalty
    for _ in range(10 * len(is_selected)):
        raise_if_cancelled()
        squared_norms = (swept_xty**2).sum(axis=1)
        diagonal = swept_gram.diagonal()
        can_enter = (diagonal > MIN_ENTERING_VARIANCE) & (is_selected.sum() < max_size)
        loss_decreases = squared_norms / np.where(is_selected | can_enter, diagonal, np.inf)
        gains = np.where(is_selected, penalty, -penalty) + loss_decreases
        best_predictor = int(gains.argmax())
        if gains[best_predictor] <= min_gain:
            toggled = _find_best_exchange(swept_gram, swept_xty, is_selected, min_gain)
        else:
            toggled = [best_predictor]
        if not toggled:
            break
        for predictor in toggled:
            swept_gram = _sweep_predictor(swept_gram, swept_xty, predictor)
            is_selected[predictor] = not is_selected[predictor]
    return is_selected


def _sweep_selected(
    gram: np.ndarray, xty: np.ndarray, is_selected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return copies of `gram` and `xty` that are swept on all the selected predictors at once."""
    swept_gram = np.array(gram, order="F")
    swept_xty = xty.copy()
    if is_selected.any():
        selected_block = np.ix_(is_selected, is_selected)
        inverse = np.linalg.inv(gram[selected_block])
        slopes = inverse @ gram[is_selected]
        swept_gram -= gram[:, is_selected] @ slopes
        swept_gram[is_selected] = slopes
        swept_gram[:, is_selected] = slopes.T
        swept_gram[selected_block] = -inverse
        swept_xty[~is_selected] -= slopes.T[~is_selected] @ swept_xty[is_selected]
        swept_xty[is_selected] = inverse @ swept_xty[is_selected]
    return swept_gram, swept_xty


def _sweep_predictor(swept_gram: np.ndarray, swept_xty: np.ndarray, predictor: int) -> np.ndarray:
    """Sweep `predictor` in or out, overwriting both arrays. Returns the new `swept_gram`."""
    pivot = swept_gram[predictor, predictor]
    gram_column = swept_gram[:, predictor].copy()
    xty_row = swept_xty[predictor].copy()
    swept_gram = linalg.blas.dger(
        -1 / pivot, gram_column, gram_column, a=swept_gram, overwrite_a=True
    )
    swept_gram[predictor] = swept_gram[:, predictor] = gram_column / abs(pivot)
    swept_gram[predictor, predictor] = -1 / pivot
    swept_xty -= np.outer(gram_column / pivot, xty_row)
    swept_xty[predictor] = xty_row / abs(pivot)
    return swept_gram


def _find_best_exchange(
    swept_gram: np.ndarray, swept_xty: np.ndarray, is_selected: np.ndarray, min_gain: float
) -> list[int]:
    """Return the predictors to drop and to add, or none if no exchange gains over `min_gain`."""
    selected = np.flatnonzero(is_selected)
    unselected = np.flatnonzero(~is_selected)
    if not len(selected) or not len(unselected):
        return []
    squared_norms = (swept_xty**2).sum(axis=1)
    diagonal = swept_gram.diagonal()
    # Entry (i, j) of each matrix describes unselected predictor j after dropping predictor i.
    cross_block = swept_gram[np.ix_(selected, unselected)]
    slopes = cross_block / -diagonal[selected, None]
    residual_variances = diagonal[unselected] + slopes * cross_block
    squared_correlations = squared_norms[unselected] + slopes * (
        2 * swept_xty[selected] @ swept_xty[unselected].T + slopes * squared_norms[selected, None]
    )
    can_enter = residual_variances > MIN_ENTERING_VARIANCE
    loss_decreases = squared_correlations / np.where(can_enter, residual_variances, np.inf)
    # The margin prevents exchanging a predictor for its duplicate to gain only rounding error.
    loss_increases = (1 + 1e-7) * squared_norms[selected, None] / -diagonal[selected, None]
    gains = loss_decreases - loss_increases
    dropped, added = np.unravel_index(gains.argmax(), gains.shape)
    if gains[dropped, added] > min_gain:
        return [int(selected[dropped]), int(unselected[added])]
    return []
