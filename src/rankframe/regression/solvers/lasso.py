"""One lasso for each response: batches of coordinate descent, with a Newton fallback."""

import numpy as np

from rankframe._utils.threads import map_in_threads, raise_if_cancelled
from rankframe.regression.solvers.penalties import Regulariser
from rankframe.regression.solvers.problem import LeastSquaresProblem
from rankframe.regression.solvers.projected_newton import MAX_NEWTON_ITERATIONS, solve_group_lasso

MIN_EPOCHS = 10
MAX_EPOCHS = 300
# Multiplications in one call of the kernel, which Ctrl-C cannot interrupt.
MAX_MULTIPLICATIONS_PER_CALL = 2e9
# From this many multiplications per epoch, the responses are split among at least 4 tasks.
MIN_THREADED_MULTIPLICATIONS = 1e5
# A zero coefficient joins the working set if its correlation exceeds this part of the threshold.
MIN_CANDIDATE_CORRELATION_RATIO = 0.9
MAX_FALLBACK_PREDICTORS = 400


def solve_lasso(
    problem: LeastSquaresProblem,
    penalty: Regulariser,
    coef: np.ndarray,
    correlations: np.ndarray,
    tol: float,
    max_iter: int,
) -> tuple[np.ndarray, int]:
    """Optimise the entries of `coef` that are non-zero or nearly violate optimality.

    Returns the coefficients and the largest number of epochs that a response took.
    """
    from rankframe.regression.solvers.coordinate_descent import solve_lasso_batch

    design = problem.design
    n_responses = problem.n_responses
    threshold = penalty.l1 / 2
    coefs = np.ascontiguousarray(coef.T)
    responses = np.ascontiguousarray(problem.y.T)
    is_candidate = np.abs(correlations) > MIN_CANDIDATE_CORRELATION_RATIO * threshold
    working_set_mask = np.ascontiguousarray(((coef != 0) | is_candidate).T)
    epoch_cost = 2 * design.n_rows * max(int(working_set_mask.sum(axis=1).max()), 1)
    epochs_per_call = max(int(MAX_MULTIPLICATIONS_PER_CALL / epoch_cost), MIN_EPOCHS)
    max_epochs = min(max_iter, MAX_EPOCHS, epochs_per_call)
    remaining_epochs = np.full(n_responses, max_epochs)
    squared_norms = design.column_norms**2

    def solve_batch(batch: slice) -> None:
        raise_if_cancelled()
        solve_lasso_batch(
            design.columns,
            squared_norms,
            working_set_mask[batch],
            coefs[batch],
            responses[batch],
            threshold,
            tol,
            remaining_epochs[batch],
        )

    batch_size = max(int(MAX_MULTIPLICATIONS_PER_CALL / (epoch_cost * max_epochs)), 1)
    if epoch_cost * n_responses > MIN_THREADED_MULTIPLICATIONS:
        batch_size = min(batch_size, (n_responses + 3) // 4)
    batches = [slice(start, start + batch_size) for start in range(0, n_responses, batch_size)]
    map_in_threads(solve_batch, batches)

    if max_epochs < max_iter:
        # Collinear predictors stall coordinate descent. For a single response the lasso is a
        # group lasso, so Newton's method applies.
        for response in np.flatnonzero(remaining_epochs == 0):
            working_set = np.flatnonzero(working_set_mask[response])
            if len(working_set) > MAX_FALLBACK_PREDICTORS:
                continue
            subproblem = LeastSquaresProblem(
                design.select_predictors(working_set), problem.y[:, [response]], problem.dof
            )
            start = coefs[response, working_set, None]
            newton_coef, _ = solve_group_lasso(
                subproblem, Regulariser(group=penalty.l1), start, tol, MAX_NEWTON_ITERATIONS
            )
            coefs[response, working_set] = newton_coef[:, 0]
    return coefs.T, max_epochs - int(remaining_epochs.min())
