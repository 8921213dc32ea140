"""The group lasso by a projected Newton method on one variance for each predictor.

Because lambda |a| is the minimum of |a|^2 / v + v lambda^2 / 4 over v >= 0, the group lasso is a
ridge regression whose prior variances v minimise the smooth convex function

    f(v) = tr Y'(I + X diag(v) X')^-1 Y + sum(v) lambda^2 / 4.

That leaves p unknowns for any number of responses, and all the work is done by BLAS. With
C = X'(Y - XA), the gradient is lambda^2 / 4 - |C_j|^2, and the Hessian is twice the Hadamard
product of CC' and X'(I + X diag(v) X')^-1 X. In this module, `threshold` is lambda / 2.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from rankframe._linalg.nonnegative import solve_nonnegative_quadratic
from rankframe._utils.threads import map_in_threads, raise_if_cancelled
from rankframe.regression.solvers.design import (
    DesignMatrix,
    compute_row_norms,
    split_range,
    sum_products,
)
from rankframe.regression.solvers.penalties import Regulariser, compute_objective_and_gap
from rankframe.regression.solvers.problem import LeastSquaresProblem

# The iterations that callers allow before they update the working set.
MAX_NEWTON_ITERATIONS = 50
# A larger Hessian is stored in single precision. It affects only the search direction: the
# gradient and the duality gap remain in double precision.
MAX_FLOAT64_HESSIAN_SIZE = 400
HESSIAN_BLOCK_SIZE = 192
# The previous Hessian still gains about two digits, so it is reused once within this multiple of
# the tolerance.
HESSIAN_REUSE_GAP_RATIO = 50
# Coordinate descent on the quadratic model. Only double precision has an active-set fallback.
QP_TOL = 1e-2
MAX_FLOAT64_QP_EPOCHS = 30
MAX_FLOAT32_QP_EPOCHS = 100
# The line search: the fraction of the predicted decrease that a step must achieve, and the step
# lengths tried for the secular equation's step and for the plain Newton step.
ARMIJO_FRACTION = 1e-4
MAX_SECULAR_STEP_TRIALS = 2
MAX_NEWTON_STEP_TRIALS = 30


@dataclass(frozen=True)
class _RidgeFit:
    """The ridge regression for fixed `variances`."""

    variances: np.ndarray
    coef: np.ndarray
    correlations: np.ndarray
    loss: float
    objective: float
    """f(v)."""
    cholesky_factor: np.ndarray
    """Of I + X diag(v) X' for wide X, and otherwise of I + diag(v)^1/2 X'X diag(v)^1/2 on the
    support."""


def _factorize_plus_identity(matrix: np.ndarray) -> np.ndarray:
    """Return the upper triangular U with U'U = I + `matrix`, overwriting `matrix`."""
    matrix.flat[:: len(matrix) + 1] += 1
    return linalg.cholesky(matrix.T, overwrite_a=True, check_finite=False)


def _solve_cholesky(factor: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    if not factor.size:
        return right_hand_side
    solution, _ = linalg.get_lapack_funcs("potrs", [factor])(factor, right_hand_side)
    return solution


def _invert_triangular(factor: np.ndarray) -> np.ndarray:
    if not factor.size:
        return factor
    inverse, _ = linalg.get_lapack_funcs("trtri", [factor])(factor)
    return inverse


def _fit_ridge(problem: LeastSquaresProblem, variances: np.ndarray, threshold: float) -> _RidgeFit:
    design = problem.design
    support = np.flatnonzero(variances)
    prior_stds = np.sqrt(variances[support])[:, None]
    if design.is_wide:

        def compute_covariance(chunk: slice) -> np.ndarray:
            scaled_columns = design.columns.take(support[chunk], axis=0)
            scaled_columns *= prior_stds[chunk].astype(scaled_columns.dtype)
            return scaled_columns.T @ scaled_columns

        chunks = split_range(len(support), len(support) * design.n_rows**2)
        first_covariance, *other_covariances = map_in_threads(compute_covariance, chunks)
        factor = _factorize_plus_identity(sum(other_covariances, first_covariance))
        residuals = _solve_cholesky(factor, problem.y)
        correlations = design.multiply_transposed(residuals)
        coef = variances[:, None] * correlations
        residuals = residuals.astype(float)
        loss = sum_products(residuals, residuals) + problem.loss_offset
    else:
        gram_rows = design.gram[support]
        factor = _factorize_plus_identity(prior_stds * gram_rows[:, support] * prior_stds.T)
        support_coef = prior_stds * _solve_cholesky(factor, prior_stds * problem.xty[support])
        coef = np.zeros_like(problem.xty)
        coef[support] = support_coef
        correlations = problem.xty - gram_rows.T @ support_coef
        correlations[support] = support_coef / prior_stds**2
        loss = max(problem.null_loss - sum_products(coef, problem.xty + correlations), 0.0)
    objective = loss + sum_products(coef, correlations) + threshold**2 * variances.sum()
    return _RidgeFit(variances, coef, correlations, loss, objective, factor)


def _whiten_columns(
    design: DesignMatrix, ridge: _RidgeFit, indices: np.ndarray, dtype: type[np.floating]
) -> tuple[np.ndarray, np.ndarray]:
    """For wide X, return the rows `indices` of X' U^-1 scaled to unit norm, and their norms."""
    whitened = np.empty((len(indices), design.n_rows), dtype)
    norms = np.empty(len(indices))
    inverse_factor = _invert_triangular(ridge.cholesky_factor).astype(dtype)

    def whiten_chunk(chunk: slice) -> None:
        block = design.columns[indices[chunk]].astype(dtype, copy=False) @ inverse_factor
        block_norms = compute_row_norms(block)
        norms[chunk] = block_norms
        np.divide(block, block_norms[:, None], out=whitened[chunk])

    map_in_threads(whiten_chunk, split_range(len(indices), len(indices) * inverse_factor.size))
    return whitened, norms


def _compute_whitened_gram(
    design: DesignMatrix, ridge: _RidgeFit, indices: np.ndarray, dtype: type[np.floating]
) -> tuple[np.ndarray, np.ndarray]:
    """For tall X, compute X'(I + X diag(v) X')^-1 X on `indices` by the Woodbury identity.

    Returns it scaled to a unit diagonal, and the square roots of its diagonal.
    """
    gram = design.gram[:, indices]
    support = np.flatnonzero(ridge.variances)
    inverse_factor = _invert_triangular(ridge.cholesky_factor)
    correction_root = inverse_factor.T * np.sqrt(ridge.variances[support]) @ gram[support]
    whitened_gram = gram[indices] - correction_root.T @ correction_root
    norms = np.sqrt(np.maximum(whitened_gram.diagonal(), 1e-15 * gram[indices].diagonal()))
    return np.ascontiguousarray(whitened_gram / np.outer(norms, norms), dtype), norms


class _QuadraticModel:
    """The Hessian of f in the variances `free_indices`.

    `hessian` is scaled to a unit diagonal by `scales`, and only its lower triangle is valid.
    """

    def __init__(self, design: DesignMatrix, ridge: _RidgeFit, free_indices: np.ndarray) -> None:
        self.free_indices = free_indices
        size = len(free_indices)
        dtype = np.float32 if size > MAX_FLOAT64_HESSIAN_SIZE else np.float64
        correlations = ridge.correlations[free_indices]
        correlation_norms = np.maximum(compute_row_norms(correlations), 1e-150)
        directions = (correlations / correlation_norms[:, None]).astype(dtype)
        if design.is_wide:
            whitened, whitened_norms = _whiten_columns(design, ridge, free_indices, dtype)
            self.hessian = np.empty((size, size), dtype)
        else:
            self.hessian, whitened_norms = _compute_whitened_gram(
                design, ridge, free_indices, dtype
            )

        def compute_block(start: int) -> None:
            stop = start + HESSIAN_BLOCK_SIZE
            block = self.hessian[start:stop, :stop]
            if design.is_wide:
                np.matmul(whitened[start:stop], whitened[:stop].T, out=block)
            block *= directions[start:stop] @ directions[:stop].T

        # The largest blocks go first, which balances the threads.
        map_in_threads(compute_block, range(0, size, HESSIAN_BLOCK_SIZE)[::-1])
        np.fill_diagonal(self.hessian, 1)
        self.scales = np.sqrt(2) * whitened_norms * correlation_norms

    def compute_step(self, variances: np.ndarray, negative_gradient: np.ndarray) -> np.ndarray:
        """Return the step that minimises the model subject to `variances + step >= 0`."""
        free = self.free_indices
        scaled_step = self._solve_scaled(
            variances[free] * self.scales, negative_gradient[free] / self.scales
        )
        step = np.zeros_like(variances)
        step[free] = np.maximum(scaled_step / self.scales, -variances[free])
        return step

    def _solve_scaled(self, start: np.ndarray, negative_gradient: np.ndarray) -> np.ndarray:
        """Return the scaled step. It is -inf at active bounds, which unscales to exact zeros."""
        from rankframe.regression.solvers.coordinate_descent import solve_nonnegative_qp

        dtype = self.hessian.dtype
        is_float64 = dtype == np.float64
        gradient_scale = max(np.abs(negative_gradient).max(), 1e-300)
        normalised_start = (start / gradient_scale).astype(dtype)
        step = np.zeros(len(start), dtype)
        has_converged = solve_nonnegative_qp(
            self.hessian,
            (negative_gradient / gradient_scale).astype(dtype),
            normalised_start,
            step,
            QP_TOL,
            MAX_FLOAT64_QP_EPOCHS if is_float64 else MAX_FLOAT32_QP_EPOCHS,
        )
        if is_float64 and not has_converged:
            # Collinear predictors stall coordinate descent, but not an active-set method.
            hessian = np.tril(self.hessian) + np.tril(self.hessian, -1).T
            right_hand_side = hessian @ start + negative_gradient
            # If that reaches its iteration limit, the unconverged step still decreases the model.
            with suppress(RuntimeError):
                minimiser = solve_nonnegative_quadratic(hessian, right_hand_side)
                return np.where(minimiser == 0, -np.inf, minimiser - start)
        return np.where(step <= -normalised_start, -np.inf, gradient_scale * step.astype(float))


def solve_group_lasso(
    problem: LeastSquaresProblem, penalty: Regulariser, coef: np.ndarray, tol: float, max_iter: int
) -> tuple[np.ndarray, int]:
    """Iterate from `coef` to a relative duality gap of `tol`. Also returns the iterations."""
    threshold = penalty.group / 2
    ridge = _fit_ridge(problem, compute_row_norms(coef) / threshold, threshold)
    model = None
    for iteration in range(max_iter):
        raise_if_cancelled()
        _, gap = compute_objective_and_gap(penalty, ridge.coef, ridge.loss, ridge.correlations)
        if gap <= tol:
            return ridge.coef, iteration
        norms = compute_row_norms(ridge.correlations)
        is_free = (ridge.variances > 0) | (norms > threshold * (1 + tol / 2))
        if (
            model is None
            or iteration % 2 == 0
            or gap > HESSIAN_REUSE_GAP_RATIO * tol
            or is_free[model.free_indices].sum() < is_free.sum()
        ):
            free_indices = np.flatnonzero(is_free | (norms > threshold))
            model = _QuadraticModel(problem.design, ridge, free_indices)
        negative_gradient = norms**2 - threshold**2
        # 1 / |C_j| is nearly linear in v_j, so Newton's step for the secular equation
        # 1 / |C_j| = 1 / threshold ends much closer to the solution.
        step = model.compute_step(ridge.variances, 2 * norms**2 * (norms / threshold - 1))
        new_ridge = _backtrack(
            problem, ridge, step, negative_gradient, threshold, MAX_SECULAR_STEP_TRIALS
        )
        if new_ridge is None:
            step = model.compute_step(ridge.variances, negative_gradient)
            new_ridge = _backtrack(
                problem, ridge, step, negative_gradient, threshold, MAX_NEWTON_STEP_TRIALS
            )
        if new_ridge is None:
            return ridge.coef, iteration + 1
        has_stalled = np.abs(step).max() <= 1e-13 * ridge.variances.max()
        ridge = new_ridge
        if has_stalled:
            return ridge.coef, iteration + 1
    return ridge.coef, max_iter


def _backtrack(
    problem: LeastSquaresProblem,
    ridge: _RidgeFit,
    step: np.ndarray,
    negative_gradient: np.ndarray,
    threshold: float,
    max_trials: int,
) -> _RidgeFit | None:
    """Halve `step` until it meets the Armijo condition. Returns None if it never does."""
    predicted_decrease = float(negative_gradient @ step)
    if not predicted_decrease > 0:
        return None
    epsilon = float(np.finfo(ridge.cholesky_factor.dtype).eps)
    rounding_error = max(1e-13, 10 * epsilon) * problem.null_loss
    for step_size in 0.5 ** np.arange(max_trials):
        trial = _fit_ridge(problem, np.maximum(ridge.variances + step_size * step, 0), threshold)
        required_decrease = ARMIJO_FRACTION * step_size * predicted_decrease
        if trial.objective <= ridge.objective - required_decrease + rounding_error:
            return trial
    return None


def can_use_float32(problem: LeastSquaresProblem, penalty: Regulariser, tol: float) -> bool:
    """Return whether X is wide, and its ridge system conditioned well enough for float32."""
    design = problem.design
    if not design.is_wide or design.is_sparse:
        return False
    # This bounds the trace of the system wherever the objective is below the null loss. The
    # largest eigenvalue, which amplifies the rounding error, is typically tens to hundreds of
    # times smaller.
    trace_bound = 2 * problem.null_loss * (design.column_norms.max() / penalty.group) ** 2
    return float(np.finfo(np.float32).eps) * (1 + trace_bound) < min(100 * tol, 0.1)


def solve_group_lasso_float32(
    problem: LeastSquaresProblem, penalty: Regulariser, coef: np.ndarray, tol: float, max_iter: int
) -> tuple[np.ndarray, int]:
    """Run `solve_group_lasso` in single precision, on data scaled into its range.

    The result is a warm start: the caller must compute the duality gap in double precision.
    """

    def scale_to_float32(values: np.ndarray, scale: float) -> np.ndarray:
        return np.multiply(values, 1 / scale, out=np.empty(values.shape, np.float32))

    x_scale = problem.design.column_norms.max()
    y_scale = np.sqrt(problem.null_loss)
    scaled_problem = LeastSquaresProblem(
        DesignMatrix(scale_to_float32(problem.design.columns, x_scale)),
        scale_to_float32(problem.y, y_scale),
        problem.dof,
        problem.loss_offset / y_scale**2,
    )
    scaled_penalty = penalty * (1 / (x_scale * y_scale))
    scaled_coef, n_iter = solve_group_lasso(
        scaled_problem, scaled_penalty, coef * (x_scale / y_scale), tol, max_iter
    )
    return scaled_coef * (y_scale / x_scale), n_iter
