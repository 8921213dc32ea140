"""Coordinate descent kernels, which cannot be expressed in BLAS. Importing this loads numba."""

import numpy as np

from rankframe._utils.compilation import compile_kernel

# The number of epochs that one Anderson extrapolation combines.
ANDERSON_DEPTH = 5
# The active set may still be wrong, so its epochs stop once the violation of the optimality
# conditions has fallen to the first fraction of its initial value, or the second of the tolerance.
ACTIVE_SET_VIOLATION_RATIO = 0.05
ACTIVE_SET_TOL_RATIO = 0.7


@compile_kernel
def _compute_dot(first: np.ndarray, second: np.ndarray) -> float:
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@compile_kernel
def _subtract_scaled(target: np.ndarray, factor: float, source: np.ndarray) -> None:
    for index in range(len(target)):
        target[index] -= factor * source[index]


@compile_kernel
def solve_nonnegative_qp(
    hessian: np.ndarray,
    negative_gradient: np.ndarray,
    start: np.ndarray,
    step: np.ndarray,
    tol: float,
    max_epochs: int,
) -> bool:
    """Minimise step' H step / 2 - negative_gradient' step subject to start + step >= 0.

    `step` is zero on entry and is updated in place. H has a unit diagonal, and only its strict
    lower triangle is read. Returns whether the change per epoch fell by the factor `tol`.
    """
    initial_squared_change = 0.0
    upper_products = np.zeros_like(step)  # The strict upper triangle of H, times `step`.
    for epoch in range(max_epochs):
        squared_change = 0.0
        for row in range(len(step)):
            off_diagonal_product = upper_products[row]
            for column in range(row):
                off_diagonal_product += hessian[row, column] * step[column]
            old_value = step[row]
            step[row] = max(negative_gradient[row] - off_diagonal_product, -start[row])
            change = step[row] - old_value
            if change != 0:
                squared_change += change * change
                for column in range(row):
                    upper_products[column] += change * hessian[row, column]
        if epoch == 0:
            initial_squared_change = squared_change
        if squared_change <= tol * tol * initial_squared_change:
            return True
    return False


@compile_kernel
def _run_epoch(
    columns: np.ndarray,
    squared_norms: np.ndarray,
    predictors: np.ndarray,
    coef: np.ndarray,
    residuals: np.ndarray,
    threshold: float,
) -> float:
    """Update each of `predictors` once. Returns the largest violation of optimality."""
    max_violation = 0.0
    for predictor in predictors:
        squared_norm = squared_norms[predictor]
        correlation = _compute_dot(columns[predictor], residuals) + squared_norm * coef[predictor]
        new_value = (correlation - min(max(correlation, -threshold), threshold)) / squared_norm
        if new_value != coef[predictor]:
            change = new_value - coef[predictor]
            max_violation = max(max_violation, abs(change) * squared_norm)
            _subtract_scaled(residuals, change, columns[predictor])
            coef[predictor] = new_value
    return max_violation


@compile_kernel
def _compute_anderson_weights(residual_history: np.ndarray) -> np.ndarray:
    """Return the weights, of sum 1, that minimise the combined change of the residuals."""
    system = np.empty((ANDERSON_DEPTH, ANDERSON_DEPTH + 1))
    for row in range(ANDERSON_DEPTH):
        for column in range(row + 1):
            total = 0.0
            for index in range(residual_history.shape[1]):
                row_change = residual_history[row + 1, index] - residual_history[row, index]
                column_change = (
                    residual_history[column + 1, index] - residual_history[column, index]
                )
                total += row_change * column_change
            system[row, column] = system[column, row] = total
        system[row, row] *= 1 + 1e-10
        system[row, ANDERSON_DEPTH] = 1.0
    # Explicit Gauss-Jordan elimination saves seconds of compiling numba's LAPACK bindings.
    for pivot in range(ANDERSON_DEPTH):
        for row in range(ANDERSON_DEPTH):
            if row != pivot:
                multiplier = system[row, pivot] / system[pivot, pivot]
                _subtract_scaled(system[row], multiplier, system[pivot])
    weights = np.empty(ANDERSON_DEPTH)
    total = 0.0
    for row in range(ANDERSON_DEPTH):
        weights[row] = system[row, ANDERSON_DEPTH] / system[row, row]
        total += weights[row]
    for row in range(ANDERSON_DEPTH):
        weights[row] /= total
    return weights


@compile_kernel
def _apply_anderson_extrapolation(
    columns: np.ndarray,
    active_set: np.ndarray,
    coef_history: np.ndarray,
    residual_history: np.ndarray,
    coef: np.ndarray,
    residuals: np.ndarray,
    threshold: float,
) -> None:
    """Overwrite `coef` and `residuals` with the extrapolation, if it decreases the objective."""
    weights = _compute_anderson_weights(residual_history)
    # The oldest entry of each history is no longer needed, so it is zeroed to hold the result.
    new_coef = coef_history[0]
    new_residuals = residual_history[0]
    _subtract_scaled(new_coef, 1.0, new_coef)
    _subtract_scaled(new_residuals, 1.0, new_residuals)
    for epoch in range(ANDERSON_DEPTH):
        _subtract_scaled(new_coef, -weights[epoch], coef_history[epoch + 1])
        _subtract_scaled(new_residuals, -weights[epoch], residual_history[epoch + 1])
    penalty_change = 0.0
    for index, predictor in enumerate(active_set):
        if new_coef[index] * coef[predictor] <= 0 and new_coef[index] != 0:
            # A coefficient that would change sign is set to zero.
            _subtract_scaled(new_residuals, -new_coef[index], columns[predictor])
            new_coef[index] = 0.0
        penalty_change += 2 * threshold * (abs(new_coef[index]) - abs(coef[predictor]))
    new_loss = _compute_dot(new_residuals, new_residuals)
    if penalty_change + new_loss < _compute_dot(residuals, residuals):
        for index, predictor in enumerate(active_set):
            coef[predictor] = new_coef[index]
        for row in range(len(residuals)):
            residuals[row] = new_residuals[row]


@compile_kernel
def solve_lasso_batch(
    columns: np.ndarray,
    squared_norms: np.ndarray,
    working_set_mask: np.ndarray,
    coefs: np.ndarray,
    responses: np.ndarray,
    threshold: float,
    tol: float,
    remaining_epochs: np.ndarray,
) -> None:
    """Solve one lasso for each response, by coordinate descent with Anderson acceleration.

    Args:
        columns: X', shape (p, m).
        squared_norms: The squared norm of each predictor.
        working_set_mask: The coefficients that may change, shape (T, p).
        coefs: The starting point, shape (T, p). Updated in place.
        responses: Y', shape (T, m).
        threshold: Half of the l1 penalty.
        tol: A response has converged when no violation of optimality exceeds `tol * threshold`.
        remaining_epochs: The maximum number of epochs of each response. Decremented in place.
    """
    n_predictors, n_rows = columns.shape
    working_buffer = np.empty(n_predictors, np.int64)
    active_buffer = np.empty(n_predictors, np.int64)
    residuals = np.empty(n_rows)
    residual_history = np.empty((ANDERSON_DEPTH + 1, n_rows))
    for response in range(len(responses)):
        coef = coefs[response]
        for row in range(n_rows):
            residuals[row] = responses[response, row]
        working_count = 0
        for predictor in range(n_predictors):
            if working_set_mask[response, predictor]:
                working_buffer[working_count] = predictor
                working_count += 1
                if coef[predictor] != 0:
                    _subtract_scaled(residuals, coef[predictor], columns[predictor])
        working_set = working_buffer[:working_count]

        while remaining_epochs[response] > 0:
            violation = _run_epoch(columns, squared_norms, working_set, coef, residuals, threshold)
            remaining_epochs[response] -= 1
            if violation <= tol * threshold:
                break
            active_count = 0
            for predictor in working_set:
                if coef[predictor] != 0:
                    active_buffer[active_count] = predictor
                    active_count += 1
            active_set = active_buffer[:active_count]

            coef_history = np.zeros((ANDERSON_DEPTH + 1, active_count))
            history_length = 0
            target_violation = max(
                ACTIVE_SET_TOL_RATIO * tol * threshold, ACTIVE_SET_VIOLATION_RATIO * violation
            )
            while remaining_epochs[response] > 0 and violation > target_violation:
                violation = _run_epoch(
                    columns, squared_norms, active_set, coef, residuals, threshold
                )
                remaining_epochs[response] -= 1
                for index in range(active_count):
                    coef_history[history_length, index] = coef[active_set[index]]
                for row in range(n_rows):
                    residual_history[history_length, row] = residuals[row]
                history_length += 1
                if history_length > ANDERSON_DEPTH:
                    _apply_anderson_extrapolation(
                        columns,
                        active_set,
                        coef_history,
                        residual_history,
                        coef,
                        residuals,
                        threshold,
                    )
                    history_length = 0
