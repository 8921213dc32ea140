"""Row-sparse, low-rank regression by gradient descent with hard thresholding, then local search.

With A = U V, the objective is

    |Y - XUV|^2 + |U'U - VV'|^2 / 2 + row_penalty * (number of non-zero rows of U).

The gradient descent with thresholding of Yu, Gupta and Kolar finds an approximate support. Exact
steps follow, for two reasons: on a fixed support the limit of gradient descent is reduced-rank
regression, and correlated predictors need exchanges that no short step can make.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from rankframe import random_matrix
from rankframe._utils.threads import raise_if_cancelled
from rankframe.regression.hyperparameters import HYPERPARAMETERS
from rankframe.regression.solvers.design import compute_compact_svd, compute_row_norms, sum_products
from rankframe.regression.solvers.factored_fit import FactoredFit, build_null_fit
from rankframe.regression.solvers.momentum import RestartedMomentum
from rankframe.regression.solvers.problem import Estimate, LeastSquaresProblem, merge_indices
from rankframe.regression.solvers.stepwise import COLLINEARITY_TOL, optimize_support

MAX_GRADIENT_ITERATIONS = 60
# Gradient descent stops once the support has not changed for this many accepted steps.
STABLE_SUPPORT_ITERATIONS = 10
STEP_SIZE_GROWTH = 1.2
# Local search considers the predictors with the largest correlations inside the current row space
# of A, and those with the largest correlations orthogonal to it.
IN_SPACE_CANDIDATE_COUNT = 100
ORTHOGONAL_CANDIDATE_COUNT = 50
# With missing responses, supports are compared after an approximate fit.
APPROXIMATE_FIT_TOL = 1e-3
MAX_APPROXIMATE_FIT_ITERATIONS = 40
MAX_SUPPORT_PROPOSALS = 40


@dataclass(frozen=True)
class ComplexityPenalty:
    """The l0 penalties on the support size and, unless it is `fixed_rank`, on the rank."""

    row_penalty: float
    noise_level: float
    fixed_rank: int | None = None

    def compute_rank_penalty(self, support_size: int, n_responses: int) -> float:
        """Return the penalty for each component, by Theorem 8.5 on `support_size` predictors."""
        if self.fixed_rank is not None:
            return 0.0
        return float(
            random_matrix.rank_penalty(max(support_size, 1), n_responses, self.noise_level)
        )

    def compute_objective(self, fit: FactoredFit, rank_penalty: float) -> float:
        return fit.loss + self.row_penalty * fit.support_size + rank_penalty * fit.rank


def compute_row_penalty(noise_level: float, rank: int, n_predictors: int) -> float:
    """Return the Bonferroni threshold for the decrease of the loss by an irrelevant predictor."""
    tail_probability = HYPERPARAMETERS.familywise_error_rate / n_predictors
    return noise_level**2 * float(special.chdtri(max(rank, 1), tail_probability))


class _NormalEquations(NamedTuple):
    """X'X and X'Y for predictors that were divided by their `norms`."""

    gram: np.ndarray
    xty: np.ndarray
    norms: np.ndarray


def _build_normal_equations(problem: LeastSquaresProblem, support: np.ndarray) -> _NormalEquations:
    norms = problem.design.column_norms[support]
    gram = problem.design.select_predictors(support).gram / np.outer(norms, norms)
    return _NormalEquations(gram, problem.xty[support] / norms[:, None], norms)


def _fit_reduced_rank(
    problem: LeastSquaresProblem, support: np.ndarray, rank: int | None, rank_penalty: float
) -> FactoredFit:
    """Fit on a linearly independent subset of `support`, found by pivoted Cholesky.

    If `rank` is None, the components whose squared singular values exceed `rank_penalty` are kept,
    and at least one.
    """
    if not len(support):
        return build_null_fit(problem)
    gram, xty, norms = _build_normal_equations(problem, support)
    factor, pivots, gram_rank, _ = linalg.lapack.dpstrf(gram, tol=COLLINEARITY_TOL)
    independent = pivots[:gram_rank] - 1
    factor = factor[:gram_rank, :gram_rank]
    projected_y = linalg.solve_triangular(factor, xty[independent], trans="T", check_finite=False)
    svd = compute_compact_svd(projected_y)
    if rank is None:
        rank = max(int((svd.values**2 > rank_penalty).sum()), 1)
    singular_values = svd.values[:rank]
    response_basis = svd.right[:, :rank]
    left = linalg.solve_triangular(factor, svd.left[:, :rank] * singular_values, check_finite=False)
    order = np.argsort(independent)
    coef = (left / norms[independent, None])[order] @ response_basis.T
    loss = max(problem.null_loss - float(singular_values @ singular_values), 0.0)
    return FactoredFit(Estimate(support[independent[order]], coef), response_basis, loss)


def _truncate_support(problem: LeastSquaresProblem, estimate: Estimate) -> np.ndarray:
    """Return the support, limited to as many of the largest rows as least squares can refit."""
    if problem.n_predictors < problem.dof:
        max_size = problem.n_predictors
    else:
        max_size = int(HYPERPARAMETERS.max_refit_dof_fraction * problem.dof)
    effects = compute_row_norms(estimate.coef) * problem.design.column_norms[estimate.support]
    return np.sort(estimate.support[np.argsort(-effects, kind="stable")[:max_size]])


class _FactorPoint(NamedTuple):
    """The factors U and V, with the smooth part of the objective, up to a constant."""

    left: np.ndarray
    right: np.ndarray
    objective: float
    left_gradient: np.ndarray
    right_gradient: np.ndarray


def _evaluate_factors(
    equations: _NormalEquations, left: np.ndarray, right: np.ndarray
) -> _FactorPoint:
    gram_left = equations.gram @ left
    xty_right = equations.xty @ right.T
    right_gram = right @ right.T
    score_gram = left.T @ gram_left
    imbalance = left.T @ left - right_gram
    objective = (
        sum_products(score_gram, right_gram)
        - 2 * sum_products(left, xty_right)
        + sum_products(imbalance, imbalance) / 2
    )
    left_gradient = 2 * (gram_left @ right_gram - xty_right + left @ imbalance)
    right_gradient = 2 * (score_gram @ right - left.T @ equations.xty - imbalance @ right)
    return _FactorPoint(left, right, objective, left_gradient, right_gradient)


def _has_sufficient_decrease(point: _FactorPoint, trial: _FactorPoint, step_size: float) -> bool:
    """Return whether `trial` is not above the quadratic model at `point` for `step_size`."""
    left_step = trial.left - point.left
    right_step = trial.right - point.right
    left_change = sum_products(left_step, left_step / (2 * step_size) + point.left_gradient)
    right_change = sum_products(right_step, right_step / (2 * step_size) + point.right_gradient)
    return not trial.objective > point.objective + (left_change + right_change)


def run_gradient_descent(
    problem: LeastSquaresProblem, start: Estimate, rank: int, row_penalty: float
) -> tuple[Estimate, int]:
    """Run gradient descent with group hard thresholding on the support of `start`.

    Returns the estimate and the number of iterations.
    """
    equations = _build_normal_equations(problem, start.support)
    svd = compute_compact_svd(start.coef * equations.norms[:, None])
    root_values = np.sqrt(svd.values[:rank])
    point = _evaluate_factors(
        equations, svd.left[:, :rank] * root_values, (svd.right[:, :rank] * root_values).T
    )
    step_size = 1 / svd.values[0]
    stable_count = 0
    n_iter = 0
    while n_iter < MAX_GRADIENT_ITERATIONS and stable_count < STABLE_SUPPORT_ITERATIONS:
        raise_if_cancelled()
        n_iter += 1
        left = point.left - step_size * point.left_gradient
        right = point.right - step_size * point.right_gradient
        is_retained = compute_row_norms(left) ** 2 > 2 * step_size * row_penalty
        left *= is_retained[:, None]
        trial = _evaluate_factors(equations, left, right)
        if not _has_sufficient_decrease(point, trial, step_size):
            step_size /= 2
            continue
        is_same_support = (is_retained == point.left.any(axis=1)).all()
        stable_count = stable_count + 1 if is_same_support else 0
        point = trial
        step_size *= STEP_SIZE_GROWTH
    coef = point.left @ point.right / equations.norms[:, None]
    return Estimate(start.support, coef).drop_zero_rows(), n_iter


def _build_complete_problem(
    problem: LeastSquaresProblem, estimate: Estimate, penalty: ComplexityPenalty
) -> tuple[LeastSquaresProblem, ComplexityPenalty]:
    """Impute the missing responses such that changes of the support have about their true effect.

    Plain imputation from `estimate` would favour the predictors in its support. Dividing the
    residuals by the observed fraction removes that bias. It also inflates the decreases of the
    loss and the noise variance by the same factor, so the penalty is rescaled.
    """
    if problem.missingness is None:
        return problem, penalty
    inflation = 1 / problem.missingness.observed_mask.mean()
    rescaled_penalty = replace(
        penalty,
        row_penalty=penalty.row_penalty * inflation,
        noise_level=penalty.noise_level * np.sqrt(inflation),
    )
    return problem.impute_responses(estimate, inflation), rescaled_penalty


def initialize_from_group_lasso(
    problem: LeastSquaresProblem, start: Estimate, penalty: ComplexityPenalty
) -> FactoredFit:
    """Run gradient descent from the group lasso solution `start`, and refit on its support."""
    problem, penalty = _build_complete_problem(problem, start, penalty)
    support = _truncate_support(problem, start)
    rank_penalty = penalty.compute_rank_penalty(len(support), problem.n_responses)
    initial_fit = _fit_reduced_rank(problem, support, penalty.fixed_rank, rank_penalty)
    if not initial_fit.rank:
        return initial_fit
    estimate, n_iter = run_gradient_descent(problem, start, initial_fit.rank, penalty.row_penalty)
    support = _truncate_support(problem, estimate)
    fit = _fit_reduced_rank(problem, support, initial_fit.rank, rank_penalty)
    return replace(fit, n_iter=n_iter)


def _find_better_support(
    problem: LeastSquaresProblem, fit: FactoredFit, penalty: ComplexityPenalty, rank_penalty: float
) -> FactoredFit | None:
    """Run stepwise selection on the current components, and then with one additional component.

    Returns the first fit with a smaller objective, or None.
    """
    norms = problem.design.column_norms
    _, correlations = problem.compute_loss_and_correlations(fit.estimate)
    correlations = correlations / np.where(norms > 0, norms, np.inf)[:, None]
    in_space = correlations @ fit.response_basis
    orthogonal = correlations - in_space @ fit.response_basis.T
    in_space_count = max(IN_SPACE_CANDIDATE_COUNT, fit.support_size)
    top_in_space = _find_largest_rows(in_space, in_space_count)
    top_orthogonal = _find_largest_rows(orthogonal, ORTHOGONAL_CANDIDATE_COUNT)
    candidates = merge_indices(fit.estimate.support, top_in_space, top_orthogonal)
    candidates = candidates[norms[candidates] > 0]
    if not len(candidates):
        return None

    equations = _build_normal_equations(problem, candidates)
    is_selected = np.isin(candidates, fit.estimate.support)
    max_size = int(min(problem.dof, problem.design.n_rows))
    objective = penalty.compute_objective(fit, rank_penalty)
    # The additional component is the leading right singular vector of the largest orthogonal
    # correlations: of none of them, of the first, and of all.
    row_counts = (0, 1, len(top_orthogonal)) if fit.rank < problem.n_responses else (0,)
    for row_count in row_counts:
        leading_rows = orthogonal[top_orthogonal[:row_count]]
        new_component = np.linalg.svd(leading_rows, full_matrices=False).Vh[:1].T
        projected_xty = equations.xty @ np.hstack([fit.response_basis, new_component])
        new_selection = optimize_support(
            equations.gram, projected_xty, is_selected, penalty.row_penalty, max_size
        )
        if (new_selection != is_selected).any():
            support = candidates[new_selection]
            trial = _fit_reduced_rank(problem, support, penalty.fixed_rank, rank_penalty)
            trial_objective = penalty.compute_objective(trial, rank_penalty)
            if trial_objective < objective - 1e-13 * problem.null_loss:
                return trial
    return build_null_fit(problem) if problem.null_loss < objective else None


def _find_largest_rows(matrix: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-compute_row_norms(matrix), kind="stable")[:count]


def solve_hard_thresholding(
    problem: LeastSquaresProblem,
    start: FactoredFit,
    penalty: ComplexityPenalty,
    tol: float,
    max_iter: int,
) -> FactoredFit:
    """Search locally until no predictor, exchange or component decreases the objective."""
    if penalty.fixed_rank == 0:
        return build_null_fit(problem)
    if problem.missingness is not None:
        return _solve_with_missing_responses(problem, start, penalty, tol, max_iter)
    fit = start
    # The rank penalty grows with the support size. Using each size only once prevents cycles.
    visited_sizes = [start.support_size]
    for iteration in range(1, max_iter + 1):
        raise_if_cancelled()
        rank_penalty = penalty.compute_rank_penalty(visited_sizes[-1], problem.n_responses)
        fit = _fit_reduced_rank(problem, fit.estimate.support, penalty.fixed_rank, rank_penalty)
        better_fit = _find_better_support(problem, fit, penalty, rank_penalty)
        if better_fit is not None:
            fit = better_fit
        elif fit.support_size not in visited_sizes and penalty.fixed_rank is None:
            visited_sizes.append(fit.support_size)
        else:
            loss = problem.compute_loss(fit.estimate)
            return replace(fit, loss=loss, n_iter=start.n_iter + iteration)
    loss = problem.compute_loss(fit.estimate)
    return replace(fit, loss=loss, n_iter=max_iter, has_converged=False)


def _refit_by_majorisation(
    problem: LeastSquaresProblem, fit: FactoredFit, tol: float, max_iter: int
) -> FactoredFit:
    """Fit the observed responses at the support and rank of `fit`, by imputing and refitting."""
    support = fit.estimate.support
    rank = fit.rank
    if not rank:
        return build_null_fit(problem)
    subproblem = problem.select_predictors(support)
    local_support = np.arange(len(support))
    current = previous = Estimate(local_support, fit.estimate.coef)
    loss = subproblem.compute_loss(current)
    momentum = RestartedMomentum()
    n_iter = 0
    has_converged = False
    while not has_converged and n_iter < max_iter:
        raise_if_cancelled()
        extrapolated = current.extrapolate_from(previous, momentum.weight)
        fit = _fit_reduced_rank(subproblem.impute_responses(extrapolated), local_support, rank, 0.0)
        previous = current
        current = fit.estimate
        previous_loss = loss
        loss = subproblem.compute_loss(current)
        has_stalled = previous_loss - loss <= tol * loss + 1e-15 * problem.null_loss
        # Only a step without momentum shows that the loss cannot decrease further.
        has_converged = has_stalled and not momentum.step_count
        momentum.advance(should_restart=has_stalled)
        n_iter += 1
    estimate = Estimate(support[current.support], current.coef)
    return FactoredFit(estimate, fit.response_basis, loss, n_iter, has_converged)


def _solve_with_missing_responses(
    problem: LeastSquaresProblem,
    start: FactoredFit,
    penalty: ComplexityPenalty,
    tol: float,
    max_iter: int,
) -> FactoredFit:
    """Propose supports and ranks on imputed data, and accept them on the observed responses."""
    initial_max_iter = min(max_iter, MAX_APPROXIMATE_FIT_ITERATIONS)
    fit = _refit_by_majorisation(problem, start, APPROXIMATE_FIT_TOL, initial_max_iter)
    for _ in range(min(max_iter, MAX_SUPPORT_PROPOSALS)):
        complete_problem, rescaled_penalty = _build_complete_problem(problem, fit.estimate, penalty)
        proposal = solve_hard_thresholding(complete_problem, fit, rescaled_penalty, tol, max_iter)
        is_same_support = np.array_equal(proposal.estimate.support, fit.estimate.support)
        if is_same_support and proposal.rank == fit.rank:
            break
        trial = _refit_by_majorisation(
            problem, proposal, APPROXIMATE_FIT_TOL, MAX_APPROXIMATE_FIT_ITERATIONS
        )
        support_size = min(fit.support_size, trial.support_size)
        rank_penalty = penalty.compute_rank_penalty(support_size, problem.n_responses)
        trial_objective = penalty.compute_objective(trial, rank_penalty)
        if trial_objective >= penalty.compute_objective(fit, rank_penalty):
            break
        fit = trial
    return _refit_by_majorisation(problem, fit, tol, max_iter)
