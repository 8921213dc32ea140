"""The grids, tolerances and theoretical values of the convex penalties."""

from collections.abc import Iterator, Sequence

import numpy as np

from rankframe import random_matrix
from rankframe.regression.hyperparameters import HYPERPARAMETERS
from rankframe.regression.solvers.penalties import Regulariser
from rankframe.regression.solvers.preparation import PreparedData
from rankframe.regression.solvers.problem import Estimate, LeastSquaresProblem
from rankframe.regression.solvers.working_set import solve_path
from rankframe.regression.tuning import Tuner

# The default relative duality gaps of `fit`, of `path`, and of the fits in cross-validation.
FIT_TOL = 1e-7
PATH_TOL = 1e-4
SEARCH_TOL = 5e-3
MAX_SEARCH_ITERATIONS = 2000

# Decreasing fractions of the smallest penalty that gives A = 0.
PENALTY_RATIOS = 10 ** (
    -np.arange(1, HYPERPARAMETERS.penalty_count + 1) / HYPERPARAMETERS.penalties_per_decade
)


def solve_fold_path(
    tuner: Tuner, penalties: Sequence[Regulariser], data: PreparedData, tol: float = SEARCH_TOL
) -> Iterator[Estimate]:
    """Solve a path on `data`, with the penalties scaled like its loss, by its total weight."""
    weight_fraction = data.total_weight / tuner.full_data.total_weight
    scaled_penalties = [penalty * weight_fraction for penalty in penalties]
    solutions = solve_path(data.problem, scaled_penalties, tol, MAX_SEARCH_ITERATIONS)
    return (solution.estimate for solution in solutions)


def compute_theoretical_penalty(
    problem: LeastSquaresProblem, term: str, noise_level: float
) -> float:
    """Return the weight of the `Regulariser` field `term`, by Theorem 8.6 or 8.8."""
    if term == "nuclear":
        singular_values = problem.design.svd.values
        x_norm = singular_values.max(initial=0)
        x_rank = len(singular_values)
        return float(
            random_matrix.nuclear_norm_penalty(x_norm, x_rank, problem.n_responses, noise_level)
        )
    group_count = problem.n_predictors
    group_size = problem.n_responses
    if term == "l1":
        group_count *= group_size
        group_size = 1
    unit_penalty = random_matrix.row_sparse_penalty(group_count, group_size, noise_level)
    return float(unit_penalty * problem.design.column_norms.max())
