"""Consensus ADMM for the nuclear norm, alone or together with the group penalty.

The proximal operator of a sum of two norms is not the composition of their operators, so each norm
has a separate copy of A. The least-squares step is exact, which makes the method robust to
collinear predictors.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rankframe._utils.threads import raise_if_cancelled
from rankframe.regression.solvers.design import DesignMatrix, compute_row_norms, sum_products
from rankframe.regression.solvers.penalties import (
    Regulariser,
    compute_objective_and_gap,
    compute_operator_norm,
)
from rankframe.regression.solvers.problem import LeastSquaresProblem

OVER_RELAXATION = 1.7
GAP_CHECK_INTERVAL = 5
# The iterations at which rho is adapted grow by this factor. Increasingly rare changes of rho
# preserve the convergence guarantee of ADMM.
RHO_UPDATE_SPACING = 1.3
MAX_RHO_FACTOR = 10


@dataclass(frozen=True)
class AdmmState:
    coef: np.ndarray
    nuclear_dual: np.ndarray
    """The unscaled dual variable of the nuclear norm: its part of the correlations."""
    rho: float
    """The weight of the augmented Lagrangian, or 0 to choose an initial value."""


def bound_dual_norm(
    penalty: Regulariser, correlations: np.ndarray, nuclear_dual: np.ndarray
) -> float:
    """Bound the dual norm of a two-term penalty, by splitting `correlations` between the terms.

    Two splits are tried: the one that `nuclear_dual` defines, and the one that moves the
    infeasible part of the group term to the nuclear term.
    """
    group_dual = correlations - nuclear_dual
    group_ratios = 2 * compute_row_norms(group_dual) / penalty.group
    nuclear_ratio = 2 * compute_operator_norm(nuclear_dual) / penalty.nuclear
    feasible_group_dual = group_dual / np.maximum(group_ratios, 1)[:, None]
    remainder_ratio = (
        2 * compute_operator_norm(correlations - feasible_group_dual) / penalty.nuclear
    )
    return min(max(group_ratios.max(), nuclear_ratio), max(remainder_ratio, 1.0))


def solve_nuclear_norm(
    problem: LeastSquaresProblem, penalty: Regulariser, start: AdmmState, tol: float, max_iter: int
) -> tuple[AdmmState, int]:
    """Solve for the nuclear norm alone, in the singular basis of X, where the loss is diagonal.

    Returns the final state and the number of iterations.
    """
    svd = problem.design.svd
    singular_values = svd.values[:, None]
    rotated_y = svd.left.T @ problem.y
    orthogonal_y = problem.y - svd.left @ rotated_y
    loss_offset = problem.loss_offset + sum_products(orthogonal_y, orthogonal_y)

    def evaluate_loss(coef: np.ndarray) -> tuple[float, np.ndarray]:
        residuals = rotated_y - singular_values * coef
        return sum_products(residuals, residuals) + loss_offset, singular_values * residuals

    def solve_ridge(centre: np.ndarray, weight: float) -> np.ndarray:
        return (singular_values * rotated_y + weight * centre) / (singular_values**2 + weight)

    rho = start.rho or float(np.median(singular_values**2))
    rotated_start = AdmmState(svd.right.T @ start.coef, svd.right.T @ start.nuclear_dual, rho)
    state, n_iter = _run_admm(evaluate_loss, solve_ridge, penalty, rotated_start, tol, max_iter)
    return AdmmState(svd.right @ state.coef, svd.right @ state.nuclear_dual, state.rho), n_iter


def solve_group_and_nuclear(
    problem: LeastSquaresProblem, penalty: Regulariser, start: AdmmState, tol: float, max_iter: int
) -> tuple[AdmmState, int]:
    """Solve for both terms. Returns the final state and the number of iterations."""
    design = problem.design
    eigenvalues, eigenvectors = _decompose_gram(design)
    rotated_xty = eigenvectors.T @ problem.xty

    def evaluate_loss(coef: np.ndarray) -> tuple[float, np.ndarray]:
        return problem.evaluate_residuals(problem.y - design.multiply(coef))

    def solve_ridge(centre: np.ndarray, weight: float) -> np.ndarray:
        rotated_correlations = rotated_xty - eigenvalues[:, None] * (eigenvectors.T @ centre)
        return centre + eigenvectors @ (rotated_correlations / (eigenvalues[:, None] + weight))

    rho = start.rho or float(np.median(design.column_norms**2))
    return _run_admm(evaluate_loss, solve_ridge, penalty, replace(start, rho=rho), tol, max_iter)


def _decompose_gram(design: DesignMatrix) -> tuple[np.ndarray, np.ndarray]:
    """Return eigenvalues and eigenvectors of X'X. For wide X, only the non-zero ones, from XX'."""
    if not design.is_wide:
        eigenvalues, eigenvectors = np.linalg.eigh(design.gram)
        return np.maximum(eigenvalues, 0), eigenvectors
    eigenvalues, left_vectors = np.linalg.eigh(design.columns.T @ design.columns)
    is_nonzero = eigenvalues > 1e-14 * eigenvalues[-1]
    eigenvalues = eigenvalues[is_nonzero]
    return eigenvalues, design.columns @ (left_vectors[:, is_nonzero] / np.sqrt(eigenvalues))


def _run_admm(
    evaluate_loss: Callable[[np.ndarray], tuple[float, np.ndarray]],
    solve_ridge: Callable[[np.ndarray, float], np.ndarray],
    penalty: Regulariser,
    start: AdmmState,
    tol: float,
    max_iter: int,
) -> tuple[AdmmState, int]:
    """Iterate until the relative duality gap is at most `tol`.

    `evaluate_loss(coef)` returns the loss and the correlations. `solve_ridge(centre, weight)`
    minimises the loss plus weight * |A - centre|^2.
    """
    rho = start.rho
    coef = start.coef
    # Each list has the nuclear term first, and then the group term if there is one.
    prox_operators = [penalty.apply_nuclear_prox]
    scaled_duals = [start.nuclear_dual / rho]
    if penalty.group:
        _, correlations = evaluate_loss(coef)
        group_dual = correlations - start.nuclear_dual
        prox_operators.append(penalty.apply_sparsity_prox)
        scaled_duals.append((group_dual - penalty.apply_sparsity_prox(group_dual, 0.5)) / rho)
    term_count = len(prox_operators)
    copies = [coef] * term_count
    next_rho_update = GAP_CHECK_INTERVAL
    for iteration in range(1, max_iter + 1):
        raise_if_cancelled()
        centre = (sum(copies[1:], copies[0]) - sum(scaled_duals[1:], scaled_duals[0])) / term_count
        ridge_coef = solve_ridge(centre, term_count * rho)
        previous_copies = list(copies)
        for term, apply_prox in enumerate(prox_operators):
            prox_input = (
                OVER_RELAXATION * ridge_coef
                + (1 - OVER_RELAXATION) * copies[term]
                + scaled_duals[term]
            )
            copies[term] = apply_prox(prox_input, 0.5 / rho)
            scaled_duals[term] = prox_input - copies[term]
        if iteration % GAP_CHECK_INTERVAL and iteration < max_iter:
            continue
        # Zeroing rows cannot raise the rank, so this is exactly sparse and exactly of low rank.
        coef = copies[0] * copies[-1].any(axis=1, keepdims=True)
        loss, correlations = evaluate_loss(coef)
        dual_norm = None
        if penalty.group:
            dual_norm = bound_dual_norm(penalty, correlations, rho * scaled_duals[0])
        _, duality_gap = compute_objective_and_gap(penalty, coef, loss, correlations, dual_norm)
        if duality_gap <= tol:
            break
        if iteration >= next_rho_update:
            next_rho_update = int(RHO_UPDATE_SPACING * iteration)
            rho_factor = _balance_residuals(ridge_coef, copies, previous_copies, scaled_duals)
            rho *= rho_factor
            scaled_duals = [dual / rho_factor for dual in scaled_duals]
    return AdmmState(coef, rho * scaled_duals[0], rho), iteration


def _balance_residuals(
    ridge_coef: np.ndarray,
    copies: list[np.ndarray],
    previous_copies: list[np.ndarray],
    scaled_duals: list[np.ndarray],
) -> float:
    """Return the factor on rho that would equalise the relative primal and dual residuals."""

    def sum_squares(matrices: list[np.ndarray]) -> float:
        return sum(sum_products(matrix, matrix) for matrix in matrices) + 1e-150

    primal_residuals = [ridge_coef - copy for copy in copies]
    dual_residuals = [new - old for new, old in zip(copies, previous_copies, strict=True)]
    relative_primal = sum_squares(primal_residuals) / sum_squares([ridge_coef])
    squared_ratio = relative_primal * sum_squares(scaled_duals) / sum_squares(dual_residuals)
    return float(np.clip(squared_ratio**0.25, 1 / MAX_RHO_FACTOR, MAX_RHO_FACTOR))
