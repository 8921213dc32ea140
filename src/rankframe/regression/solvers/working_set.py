"""The working-set method for the convex penalties, and its regularisation paths.

Each outer iteration solves the problem on a subset of the predictors with the fastest applicable
solver. The duality gap of the full problem is the stopping criterion.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rankframe._utils.threads import raise_if_cancelled
from rankframe.regression.solvers.admm import (
    AdmmState,
    bound_dual_norm,
    solve_group_and_nuclear,
    solve_nuclear_norm,
)
from rankframe.regression.solvers.design import DesignMatrix, sum_products
from rankframe.regression.solvers.lasso import solve_lasso
from rankframe.regression.solvers.momentum import RestartedMomentum
from rankframe.regression.solvers.penalties import Regulariser, compute_objective_and_gap
from rankframe.regression.solvers.problem import (
    Estimate,
    LeastSquaresProblem,
    MissingnessMask,
    merge_indices,
)
from rankframe.regression.solvers.projected_newton import (
    MAX_NEWTON_ITERATIONS,
    can_use_float32,
    solve_group_lasso,
    solve_group_lasso_float32,
)
from rankframe.regression.solvers.projection import Projection
from rankframe.regression.solvers.proximal_gradient import solve_with_fista

# Above this size of the working set, the Hessian is too large for Newton's method.
MAX_NEWTON_PREDICTORS = 4000
# FISTA hands over to Newton's method after this many iterations.
MAX_FISTA_TRIAL_ITERATIONS = 500
MAX_FLOAT32_ITERATIONS = 10

# Continuation divides the penalty by the first ratio while it exceeds the target by the second.
CONTINUATION_RATIO = 3.0
MIN_CONTINUATION_FACTOR = 1.5
CONTINUATION_TOL = 1e-2

# A zero row is a candidate for the working set if its score exceeds this fraction of the penalty.
MIN_CANDIDATE_SCORE_RATIO = 0.97
# The working set may double, or grow by this many predictors if that is more.
MIN_WORKING_SET_GROWTH = 300

# Rounding error can put a very small `tol` out of range. The solver stops after this many outer
# iterations without progress.
MAX_STALLED_ITERATIONS = 8

# Each majorisation step is solved to this fraction of the current duality gap.
MAJORISATION_GAP_RATIO = 0.3
MAX_MAJORISATION_STEP_ITERATIONS = 200


@dataclass(frozen=True)
class Iterate:
    """An estimate, its relative duality gap, and the state that warm-starts the next solve."""

    estimate: Estimate
    loss: float
    correlations: np.ndarray
    objective: float = np.inf
    duality_gap: float = np.inf
    n_iter: int = 0
    nuclear_dual: np.ndarray | None = None
    rho: float = 0.0


class _PathPoint(NamedTuple):
    sparsity_weight: float
    solution: Iterate


def build_iterate(
    problem: LeastSquaresProblem, estimate: Estimate, template: Iterate | None = None
) -> Iterate:
    """Evaluate the loss and the correlations. All other fields are copied from `template`."""
    loss, correlations = problem.compute_loss_and_correlations(estimate)
    if template is None:
        return Iterate(estimate, loss, correlations)
    return replace(template, estimate=estimate, loss=loss, correlations=correlations)


def solve_path(
    problem: LeastSquaresProblem, penalties: Sequence[Regulariser], tol: float, max_iter: int
) -> Iterator[Iterate]:
    """Yield the solution for each of the decreasing `penalties`, with warm starts."""
    is_rotation_invariant = problem.missingness is None and not any(
        penalty.l1 for penalty in penalties
    )
    if not is_rotation_invariant or problem.n_responses <= 2 * problem.design.n_rows:
        yield from _solve_with_warm_starts(problem, penalties, tol, max_iter)
        return
    # A rotation reduces the number of responses to the number of rows.
    basis, factor = np.linalg.qr(problem.y.T)
    rotated_problem = replace(problem, y=factor.T)
    for solution in _solve_with_warm_starts(rotated_problem, penalties, tol, max_iter):
        estimate = Estimate(solution.estimate.support, solution.estimate.coef @ basis.T)
        correlations = solution.correlations @ basis.T
        yield replace(solution, estimate=estimate, correlations=correlations, nuclear_dual=None)


def _solve_with_warm_starts(
    problem: LeastSquaresProblem, penalties: Sequence[Regulariser], tol: float, max_iter: int
) -> Iterator[Iterate]:
    solution = build_iterate(problem, problem.build_zero_estimate())
    last_points: list[_PathPoint] = []
    for penalty in penalties:
        if not (penalty.sparsity_weight or penalty.nuclear):
            yield _solve_unpenalized(problem)
            continue
        n_iter = 0
        if penalty.sparsity_weight:
            solution, n_iter = _run_continuation(problem, penalty, solution, tol, max_iter - 1)
        prediction = None
        if len(last_points) == 2 and not n_iter and not penalty.nuclear:
            prediction = _extrapolate_path(problem, penalty, *last_points)
        solution = solve_problem(problem, penalty, solution, tol, max_iter - n_iter, prediction)
        last_points = [*last_points[-1:], _PathPoint(penalty.sparsity_weight, solution)]
        yield replace(solution, n_iter=solution.n_iter + n_iter)


def _run_continuation(
    problem: LeastSquaresProblem, penalty: Regulariser, solution: Iterate, tol: float, max_iter: int
) -> tuple[Iterate, int]:
    """Approach a much smaller `penalty` through intermediate ones. Also returns the iterations.

    The support grows gradually along a path, so several short steps are faster than a long one.
    """
    tol = max(tol, CONTINUATION_TOL)
    n_iter = 0
    factor = penalty.compute_dual_norm(solution.correlations) / CONTINUATION_RATIO
    while factor > MIN_CONTINUATION_FACTOR and n_iter < max_iter:
        solution = solve_problem(problem, penalty * factor, solution, tol, max_iter - n_iter)
        n_iter += solution.n_iter
        factor /= CONTINUATION_RATIO
    return solution, n_iter


def _solve_unpenalized(problem: LeastSquaresProblem) -> Iterate:
    """Solve least squares in closed form. Without a penalty, no duality gap could certify it."""
    missingness = problem.missingness
    if missingness is None:
        coef = Projection(problem).ols_coef
    else:
        coef = np.zeros_like(problem.xty)
        for response, observed_mask in enumerate(missingness.observed_mask.T):
            response_mask = MissingnessMask(observed_mask[:, None], missingness.intercept_column)
            design = DesignMatrix(response_mask.project(problem.design.columns.T).T)
            response_problem = LeastSquaresProblem(design, problem.y[:, [response]], dof=0)
            coef[:, [response]] = Projection(response_problem).ols_coef
    solution = build_iterate(problem, Estimate(np.arange(len(coef)), coef).drop_zero_rows())
    return replace(solution, objective=solution.loss, duality_gap=0.0)


def _extrapolate_path(
    problem: LeastSquaresProblem, penalty: Regulariser, older: _PathPoint, newer: _PathPoint
) -> Iterate | None:
    """Predict the solution for `penalty` linearly, or return None if the weights do not decrease.

    One proximal gradient step adds the predictors that are about to enter the support.
    """
    if not older.sparsity_weight > newer.sparsity_weight > penalty.sparsity_weight:
        return None
    next_decrease = newer.sparsity_weight - penalty.sparsity_weight
    last_decrease = older.sparsity_weight - newer.sparsity_weight
    weight = min(next_decrease / last_decrease, 1.0)
    correlations = newer.solution.correlations - older.solution.correlations
    correlations *= weight
    correlations += newer.solution.correlations
    estimate = newer.solution.estimate.extrapolate_from(older.solution.estimate, weight)
    violators = np.flatnonzero(penalty.compute_row_scores(correlations) > penalty.sparsity_weight)
    support = merge_indices(estimate.support, violators)
    step_sizes = 1 / problem.design.column_norms[support, None] ** 2
    coef = penalty.apply_sparsity_prox(
        estimate.expand_coef(support) + step_sizes * correlations[support], step_sizes / 2
    )
    return Iterate(Estimate(support, coef).drop_zero_rows(), np.nan, correlations)


def solve_problem(
    problem: LeastSquaresProblem,
    penalty: Regulariser,
    start: Iterate,
    tol: float,
    max_iter: int,
    prediction: Iterate | None = None,
) -> Iterate:
    """Minimise loss plus penalty to a relative duality gap of `tol`.

    `prediction` is a better starting point than `start`, but its correlations are approximate.
    """
    solution = _update_duality_gap(penalty, replace(start, n_iter=0))
    if problem.missingness is not None:
        return _solve_by_majorisation(problem, penalty, solution, tol, max_iter)
    best_solution = solution
    stalled_count = 0
    subproblem_tol = 0.99 * tol
    # Near interpolation, one estimate meets `tol` for many penalties. A stricter test before the
    # first iteration makes the solution change along the path.
    current_tol = min(tol, 1e-10) if len(solution.estimate.support) else tol
    while (
        solution.duality_gap > current_tol
        and solution.n_iter < max_iter
        and stalled_count < MAX_STALLED_ITERATIONS
    ):
        raise_if_cancelled()
        previous_gap = solution.duality_gap
        solution = _solve_subproblem(
            problem, penalty, prediction or solution, subproblem_tol, max_iter
        )
        solution = _update_duality_gap(penalty, solution)
        prediction = None
        current_tol = tol
        is_slow = solution.duality_gap > 0.3 * previous_gap
        is_nearly_converged = solution.duality_gap < 3 * tol
        if is_slow or is_nearly_converged:
            subproblem_tol /= 2
        has_smaller_gap = solution.duality_gap < 0.9 * best_solution.duality_gap
        if has_smaller_gap or solution.objective < best_solution.objective * (1 - 1e-12):
            best_solution = solution
            stalled_count = 0
        else:
            stalled_count += 1
    return solution


def _update_duality_gap(penalty: Regulariser, solution: Iterate) -> Iterate:
    estimate = solution.estimate
    correlations = solution.correlations
    if penalty.group and penalty.nuclear and solution.nuclear_dual is not None:
        dual_norm = bound_dual_norm(penalty, correlations, solution.nuclear_dual)
    else:
        dual_norm = penalty.compute_dual_norm(correlations)
    objective, duality_gap = compute_objective_and_gap(
        penalty, estimate.coef, solution.loss, correlations[estimate.support], dual_norm
    )
    return replace(solution, objective=objective, duality_gap=duality_gap)


def _select_working_set(penalty: Regulariser, solution: Iterate) -> np.ndarray:
    """Return the support, plus the predictors that violate the optimality conditions furthest."""
    scores = penalty.compute_row_scores(solution.correlations)
    if not penalty.sparsity_weight:
        return np.arange(len(scores))
    is_selected = np.zeros(len(scores), dtype=bool)
    is_selected[solution.estimate.support] = True
    if penalty.nuclear and solution.nuclear_dual is not None:
        # A row may be zero only because of the nuclear norm, so the subproblem must include it.
        is_selected |= solution.nuclear_dual.any(axis=1) & (scores > penalty.group)
    min_score = MIN_CANDIDATE_SCORE_RATIO * penalty.sparsity_weight
    candidates = np.flatnonzero(~is_selected & (scores > min_score))
    max_growth = max(int(is_selected.sum()), MIN_WORKING_SET_GROWTH)
    if len(candidates) > max_growth:
        candidates = candidates[np.argsort(-scores[candidates], kind="stable")[:max_growth]]
    is_selected[candidates] = True
    return np.flatnonzero(is_selected)


def _is_fista_faster(problem: LeastSquaresProblem) -> bool:
    """Return whether some dozens of FISTA iterations cost less than a few of Newton's method.

    That many suffice unless X is collinear.
    """
    n_predictors = problem.n_predictors
    n_rows = problem.design.n_rows
    if problem.design.is_sparse:
        return n_predictors > 300
    newton_cost = n_predictors * min(n_predictors, n_rows)
    fista_cost = 100 * n_rows * problem.n_responses
    return n_predictors > 600 and newton_cost > fista_cost


def _solve_subproblem(
    problem: LeastSquaresProblem, penalty: Regulariser, start: Iterate, tol: float, max_iter: int
) -> Iterate:
    """Select a working set, and solve the problem restricted to it."""
    uses_coordinate_descent = penalty.l1 and not problem.design.is_sparse
    if uses_coordinate_descent:
        # This solver keeps a separate working set for each response.
        working_set = np.arange(problem.n_predictors)
    else:
        working_set = _select_working_set(penalty, start)
    subproblem = problem.select_predictors(working_set)
    coef = start.estimate.expand_coef(working_set)
    budget = max_iter - start.n_iter
    if penalty.nuclear:
        nuclear_dual = np.zeros_like(start.correlations)
        start_dual = nuclear_dual if start.nuclear_dual is None else start.nuclear_dual
        solve_admm = solve_group_and_nuclear if penalty.group else solve_nuclear_norm
        state = AdmmState(coef, start_dual[working_set], start.rho)
        state, n_iter = solve_admm(subproblem, penalty, state, tol, budget)
        coef = state.coef
        nuclear_dual[working_set] = state.nuclear_dual
        start = replace(start, nuclear_dual=nuclear_dual, rho=state.rho)
    elif uses_coordinate_descent:
        coef, n_iter = solve_lasso(subproblem, penalty, coef, start.correlations, tol, budget)
    elif penalty.l1 or len(working_set) > MAX_NEWTON_PREDICTORS:
        coef, n_iter = solve_with_fista(subproblem, penalty, coef, tol, budget)
    elif start.n_iter < MAX_FISTA_TRIAL_ITERATIONS and _is_fista_faster(subproblem):
        budget = min(budget, MAX_FISTA_TRIAL_ITERATIONS)
        coef, n_iter = solve_with_fista(subproblem, penalty, coef, tol, budget)
    elif not start.n_iter and can_use_float32(subproblem, penalty, tol):
        budget = min(budget, MAX_FLOAT32_ITERATIONS)
        coef, n_iter = solve_group_lasso_float32(subproblem, penalty, coef, tol, budget)
    else:
        budget = min(budget, MAX_NEWTON_ITERATIONS)
        coef, n_iter = solve_group_lasso(subproblem, penalty, coef, tol, budget)
    template = replace(start, n_iter=start.n_iter + max(n_iter, 1))
    return build_iterate(problem, Estimate(working_set, coef).drop_zero_rows(), template)


def _solve_by_majorisation(
    problem: LeastSquaresProblem, penalty: Regulariser, solution: Iterate, tol: float, max_iter: int
) -> Iterate:
    """Alternately impute the missing responses and solve the complete problem, with momentum."""
    previous = solution.estimate
    momentum = RestartedMomentum()
    n_iter = 0
    while solution.duality_gap > tol and n_iter < max_iter:
        current = solution.estimate
        extrapolated = current
        if momentum.step_count:
            extrapolated = current.extrapolate_from(previous, momentum.weight)
        complete_problem = problem.impute_responses(extrapolated)
        start = build_iterate(complete_problem, current, solution)
        start_gap = _update_duality_gap(penalty, start).duality_gap
        step_tol = MAJORISATION_GAP_RATIO * min(start_gap, solution.duality_gap)
        step = solve_problem(
            complete_problem, penalty, start, step_tol, MAX_MAJORISATION_STEP_ITERATIONS
        )
        new_solution = _update_duality_gap(penalty, build_iterate(problem, step.estimate, step))
        has_increased = new_solution.objective > solution.objective
        has_overshot = _has_overshot(current, extrapolated, step.estimate)
        momentum.advance(should_restart=has_increased or has_overshot)
        previous = current
        solution = new_solution
        n_iter += 1
    return replace(solution, n_iter=n_iter)


def _has_overshot(current: Estimate, extrapolated: Estimate, new: Estimate) -> bool:
    """Return whether the step from `extrapolated` opposes the momentum: the gradient restart."""
    support = merge_indices(extrapolated.support, new.support)
    new_coef = new.expand_coef(support)
    reverse_step = extrapolated.expand_coef(support) - new_coef
    return sum_products(reverse_step, new_coef - current.expand_coef(support)) > 0
