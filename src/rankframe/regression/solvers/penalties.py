"""The convex penalties: their values, proximal operators and duality gaps."""

from dataclasses import dataclass

import numpy as np

from rankframe.regression.solvers.design import compute_row_norms, sum_products

# The Gram matrix cannot resolve squared singular values below this fraction of the largest.
MIN_RELATIVE_GRAM_EIGENVALUE = 1e-7


@dataclass(frozen=True)
class Regulariser:
    """The penalty l1 * sum_jk |A_jk|, or group * sum_j |A_j| + nuclear * |A|_*."""

    l1: float = 0.0
    group: float = 0.0
    nuclear: float = 0.0

    @property
    def sparsity_weight(self) -> float:
        """The weight of the l1 or the group term, whichever is present."""
        return self.l1 or self.group

    def __mul__(self, factor: float) -> Regulariser:
        return Regulariser(self.l1 * factor, self.group * factor, self.nuclear * factor)

    def compute_value(self, coef: np.ndarray) -> float:
        value = self.l1 * np.abs(coef).sum() if self.l1 else 0.0
        if self.group:
            value += self.group * compute_row_norms(coef).sum()
        if self.nuclear and coef.size:
            value += self.nuclear * np.linalg.svd(coef, compute_uv=False).sum()
        return float(value)

    def compute_row_scores(self, correlations: np.ndarray) -> np.ndarray:
        """Return for each predictor the `sparsity_weight` below which zero is not optimal."""
        if self.l1:
            return 2 * np.maximum(correlations.max(axis=1), -correlations.min(axis=1))
        return 2 * compute_row_norms(correlations)

    def compute_dual_norm(self, correlations: np.ndarray) -> float:
        """Return the factor on the penalty that makes `correlations` dual feasible.

        For a penalty with two terms it is an upper bound.
        """
        max_score = self.compute_row_scores(correlations).max(initial=0)
        if not max_score:
            return 0.0
        feasible_scale = self.sparsity_weight / max_score
        if self.nuclear:
            feasible_scale += self.nuclear / (2 * compute_operator_norm(correlations))
        return 1 / feasible_scale if feasible_scale else np.inf

    def apply_sparsity_prox(self, coef: np.ndarray, step_size: float | np.ndarray) -> np.ndarray:
        """Soft-threshold the entries or the rows. `step_size` is a scalar or has shape (p, 1)."""
        if self.l1:
            return coef - np.clip(coef, -step_size * self.l1, step_size * self.l1)
        row_norms = np.maximum(compute_row_norms(coef), 1e-150)[:, None]
        return coef * np.maximum(1 - step_size * self.group / row_norms, 0)

    def apply_nuclear_prox(self, coef: np.ndarray, step_size: float) -> np.ndarray:
        return shrink_singular_values(coef, step_size * self.nuclear)


def compute_smaller_gram(matrix: np.ndarray) -> np.ndarray:
    return matrix.T @ matrix if len(matrix) >= matrix.shape[1] else matrix @ matrix.T


def compute_operator_norm(matrix: np.ndarray) -> float:
    return float(np.sqrt(np.linalg.eigvalsh(compute_smaller_gram(matrix)).max(initial=0)))


def shrink_singular_values(matrix: np.ndarray, threshold: float) -> np.ndarray:
    """Soft-threshold the singular values, through the faster Gram matrix where that is accurate."""
    if len(matrix) < matrix.shape[1]:
        return shrink_singular_values(matrix.T, threshold).T
    eigenvalues, eigenvectors = np.linalg.eigh(compute_smaller_gram(matrix))
    if threshold**2 < MIN_RELATIVE_GRAM_EIGENVALUE * eigenvalues[-1]:
        left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
        return (left * np.maximum(singular_values - threshold, 0)) @ right
    is_retained = eigenvalues > threshold**2
    basis = eigenvectors[:, is_retained]
    shrinkage = 1 - threshold / np.sqrt(eigenvalues[is_retained])
    return (matrix @ basis * shrinkage) @ basis.T


def compute_objective_and_gap(
    penalty: Regulariser,
    coef: np.ndarray,
    loss: float,
    correlations: np.ndarray,
    dual_norm: float | None = None,
) -> tuple[float, float]:
    """Return the objective and its relative duality gap.

    `correlations` has the same rows as `coef`. The dual point is the residual matrix, divided by
    `dual_norm` if that exceeds 1. By default `dual_norm` is computed from `correlations`.
    """
    penalty_value = penalty.compute_value(coef)
    if dual_norm is None:
        dual_norm = penalty.compute_dual_norm(correlations)
    dual_scale = 1 / max(dual_norm, 1.0)
    duality_gap = (
        (1 - dual_scale) ** 2 * loss
        + penalty_value
        - 2 * dual_scale * sum_products(coef, correlations)
    )
    objective = loss + penalty_value
    relative_gap = max(duality_gap, 0.0) / objective if objective > 0 else 0.0
    return objective, relative_gap
