"""Accelerated proximal gradient, for sparse X and for supports too large to factorise."""

import numpy as np

from rankframe._utils.threads import raise_if_cancelled
from rankframe.regression.solvers.design import sum_products
from rankframe.regression.solvers.momentum import RestartedMomentum
from rankframe.regression.solvers.penalties import Regulariser, compute_objective_and_gap
from rankframe.regression.solvers.problem import LeastSquaresProblem

# Iterations between evaluations of the duality gap, each of which costs one product with X'.
GAP_CHECK_INTERVAL = 5
# Backtracking sets the Lipschitz estimate to this multiple of the curvature of a rejected step.
BACKTRACKING_FACTOR = 1.2


def solve_with_fista(
    problem: LeastSquaresProblem, penalty: Regulariser, coef: np.ndarray, tol: float, max_iter: int
) -> tuple[np.ndarray, int]:
    """Run FISTA from `coef`, with backtracking, gradient restarts and the metric diag(X'X).

    Returns the coefficients and the number of iterations.
    """
    design = problem.design
    metric = np.maximum(design.column_norms, 1e-100)[:, None] ** 2
    residuals = problem.y - design.multiply(coef)
    extrapolated_coef = coef
    extrapolated_residuals = residuals
    lipschitz = 1.0
    momentum = RestartedMomentum()
    for iteration in range(1, max_iter + 1):
        raise_if_cancelled()
        correlations = design.multiply_transposed(extrapolated_residuals)
        while True:
            step_sizes = 1 / (lipschitz * metric)
            new_coef = penalty.apply_sparsity_prox(
                extrapolated_coef + step_sizes * correlations, step_sizes / 2
            )
            step = new_coef - extrapolated_coef
            fitted_change = design.multiply(step)
            squared_step_norm = max(sum_products(step, metric * step), 1e-300)
            curvature = sum_products(fitted_change, fitted_change) / squared_step_norm
            if curvature <= lipschitz:
                break
            lipschitz = BACKTRACKING_FACTOR * curvature
        new_residuals = extrapolated_residuals - fitted_change
        coef_change = new_coef - coef
        momentum.advance(should_restart=sum_products(step, metric * coef_change) < 0)
        extrapolated_coef = new_coef + momentum.weight * coef_change
        extrapolated_residuals = new_residuals + momentum.weight * (new_residuals - residuals)
        coef = new_coef
        residuals = new_residuals
        if iteration % GAP_CHECK_INTERVAL == 0:
            loss, correlations = problem.evaluate_residuals(residuals)
            _, duality_gap = compute_objective_and_gap(penalty, coef, loss, correlations)
            if duality_gap <= tol:
                break
    return coef, iteration
