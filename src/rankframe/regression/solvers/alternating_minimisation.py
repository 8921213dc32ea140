"""The rank-constrained group lasso of Bunea, She and Wegkamp, by alternating minimisation."""

import numpy as np

from rankframe.regression.solvers.design import compute_compact_svd, sum_products
from rankframe.regression.solvers.factored_fit import FactoredFit, build_null_fit
from rankframe.regression.solvers.penalties import Regulariser
from rankframe.regression.solvers.problem import Estimate, LeastSquaresProblem
from rankframe.regression.solvers.working_set import build_iterate, solve_problem

MAX_GROUP_LASSO_ITERATIONS = 1000


def solve_rank_constrained_group_lasso(
    problem: LeastSquaresProblem,
    start: Estimate,
    penalty: Regulariser,
    rank: int,
    tol: float,
    max_iter: int,
) -> FactoredFit:
    """Alternate a group lasso in U with an orthogonal Procrustes problem in V, for A = U V.

    `start` is the group lasso solution without a rank constraint. The iterations stop when the
    relative decrease of the objective is at most `tol`.
    """
    if not len(start.support) or not rank:
        return build_null_fit(problem)
    estimate = start
    objective = np.inf
    fitted = problem.design.multiply(start.coef, start.support)
    response_basis = compute_compact_svd(fitted).right[:, :rank]
    for iteration in range(1, max_iter + 1):
        complete_problem = problem.impute_responses(estimate)
        projected_y = complete_problem.y @ response_basis
        loss_offset = complete_problem.null_loss - sum_products(projected_y, projected_y)
        projected_problem = LeastSquaresProblem(
            complete_problem.design, projected_y, complete_problem.dof, loss_offset
        )
        projected_estimate = Estimate(estimate.support, estimate.coef @ response_basis)
        warm_start = build_iterate(projected_problem, projected_estimate)
        left_factor = solve_problem(
            projected_problem, penalty, warm_start, tol, MAX_GROUP_LASSO_ITERATIONS
        ).estimate
        if not len(left_factor.support):
            return build_null_fit(problem)

        cross_product = complete_problem.xty[left_factor.support].T @ left_factor.coef
        left_vectors, _, right_vectors = np.linalg.svd(cross_product, full_matrices=False)
        response_basis = left_vectors @ right_vectors
        estimate = Estimate(left_factor.support, left_factor.coef @ response_basis.T)

        loss = problem.compute_loss(estimate)
        previous_objective = objective
        objective = loss + penalty.compute_value(left_factor.coef)
        if previous_objective - objective <= tol * objective:
            return FactoredFit(estimate, response_basis, loss, iteration)
    return FactoredFit(estimate, response_basis, loss, max_iter, has_converged=False)
