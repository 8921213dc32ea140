"""Initial penalties for the effects, from the noise level of a pilot fit without interaction."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Block
from rankframe.loris.model_selection.hyperparameters import HYPERPARAMETERS
from rankframe.loris.objective.penalties import ElasticNet, Penalty
from rankframe.loris.solvers.alternating_descent import optimize_effects
from rankframe.loris.solvers.effect_newton import build_effect_quadratic, build_variable_effect_mask
from rankframe.loris.solvers.problem import ColumnParameters, Iterate, Problem
from rankframe.loris.solvers.rows import RowSolver
from rankframe.loris.solvers.state import SolverState

# The relative tolerance of a fit without interaction.
EFFECT_TOL = 1e-5


class _InformationSums(NamedTuple):
    """Sums of the Fisher information of the row and column effects."""

    row_df: float
    """The effective degrees of freedom of the row effects."""
    row_information_roots: float
    """The sum of the square roots of the rows' information."""
    column_information: Array


def fit_effects(problem: Problem, penalty: Penalty, start: Iterate | None = None) -> SolverState:
    """Fit the model without interaction."""
    state, _ = optimize_effects(problem, replace(penalty, interaction=np.inf), start, EFFECT_TOL)
    return state


def fit_pilot(
    problem: Problem,
    penalty: Penalty,
    tuned_fields: Collection[str],
    *,
    penalty_factors: Array | float | None,
    max_dispersion: float,
) -> SolverState:
    """Fit the model without interaction, at the penalties from which the search starts.

    Each of the `tuned_fields` is estimated. A ridge is the variance of the noise over that of the
    effects (empirical Bayes). An l1 penalty is a small multiple of the standard error of the
    gradient: the median one times `penalty_factors` or, if that is None, each effect's.
    """
    # The huge finite penalty holds alpha at 0, where inf * 0 would be NaN.
    initial_penalty = replace(penalty, alpha=1e300) if "alpha" in tuned_fields else penalty
    state = fit_effects(problem, initial_penalty)
    if not tuned_fields:
        return state
    for _ in range(HYPERPARAMETERS.pilot_iterations):
        _, sums = problem.blocks.map(
            _sum_information, state.iterate.row_parameters, state.column_parameters
        )
        column_df = _compute_column_df(sums.column_information, penalty.columns)
        dispersion = _estimate_dispersion(state, sums.row_df + column_df, max_dispersion)
        if "rows" in tuned_fields:
            penalty = replace(penalty, rows=_estimate_row_penalty(state, sums, dispersion))
        if "columns" in tuned_fields:
            column_penalty = _estimate_column_penalty(state, sums, column_df, dispersion)
            penalty = replace(penalty, columns=column_penalty)
        if "alpha" in tuned_fields:
            alpha_penalties = _estimate_alpha_penalties(
                replace(state, penalty=penalty), dispersion, penalty_factors
            )
            penalty = replace(penalty, alpha=alpha_penalties)
        state = fit_effects(problem, penalty, state.iterate)
    return state


def _sum_information(
    block: Block, row_parameters: Array | None, parameters: ColumnParameters
) -> tuple[None, _InformationSums]:
    curvature = RowSolver(block, row_parameters, parameters).terms.curvature
    row_information = block.layout.sum_by_row(curvature)
    row_df = 0.0
    if parameters.row_penalty is not None:
        row_precisions = row_information + parameters.row_penalty.ridge
        row_df = divide_or_default(row_information, row_precisions).sum()
    return None, _InformationSums(
        row_df, np.sqrt(row_information).sum(), block.layout.sum_by_column(curvature)
    )


def _compute_column_df(information: Array, column_penalty: ElasticNet | None) -> float:
    """Compute the effective degrees of freedom of the column effects, or 1 for an intercept."""
    if column_penalty is None:
        return 1
    ridge = column_penalty.ridge
    if column_penalty.precision is None or ridge == 0:
        return float(divide_or_default(information, information + ridge).sum())
    covariance = np.linalg.inv(np.diag(information) + ridge * column_penalty.precision)
    return float(np.diag(covariance) @ information)


def _estimate_dispersion(state: SolverState, model_df: float, max_dispersion: float) -> float:
    """Estimate the deviance per residual degree of freedom, well above the rounding error."""
    problem = state.problem
    cell_count = problem.totals.cell_count
    deviance = max(2 * (state.sums.loss + problem.totals.loss_constant), 0)
    dispersion = deviance / max(cell_count - model_df, 1)
    min_dispersion = 1e3 * problem.compute_objective_scale(0) / cell_count
    return max(min(dispersion, max_dispersion), min_dispersion)


def _estimate_row_penalty(
    state: SolverState, sums: _InformationSums, dispersion: float
) -> ElasticNet:
    penalty = state.penalty.rows
    assert penalty is not None
    information_root = sums.row_information_roots / state.problem.n_rows
    if penalty.l1:
        return ElasticNet(l1=np.sqrt(dispersion) * information_root)
    # At rank 0 the row moments are the Gram matrix of [a, 1].
    sum_of_squares = state.sums.row_moments[0, 0]
    ridge = _estimate_ridge(sum_of_squares, sums.row_df, information_root, dispersion)
    return replace(penalty, ridge=ridge)


def _estimate_column_penalty(
    state: SolverState, sums: _InformationSums, column_df: float, dispersion: float
) -> ElasticNet:
    penalty = state.penalty.columns
    assert penalty is not None
    information_root = np.sqrt(sums.column_information).mean()
    if penalty.l1:
        return ElasticNet(l1=np.sqrt(dispersion) * information_root)
    effects = state.iterate.effects[state.problem.design.columns]
    sum_of_squares = effects @ penalty.compute_ridge_gradient(effects) / penalty.ridge
    ridge = _estimate_ridge(sum_of_squares, column_df, information_root, dispersion)
    return replace(penalty, ridge=ridge)


def _estimate_ridge(
    sum_of_squares: float, effect_df: float, information_root: float, dispersion: float
) -> float:
    """Estimate the dispersion over the variance of the effects, `sum_of_squares` / `effect_df`.

    `information_root` is the mean square root of an effect's information. The sum of squares
    includes one more effect as large as its standard error, which keeps the ridge finite.
    """
    information = max(information_root, 1e-6) ** 2
    ridge = dispersion * (effect_df + 1e-3) / (sum_of_squares + dispersion / information)
    return max(ridge, 1e-9 * information)


def _estimate_alpha_penalties(
    state: SolverState, dispersion: float, penalty_factors: Array | float | None
) -> Array:
    """Estimate the l1 or group lasso weight of each alpha, shape `(n_alpha,)`."""
    standard_errors = np.sqrt(dispersion * _compute_alpha_information(state))
    median_error = np.median(standard_errors[standard_errors > 0]) if standard_errors.any() else 1.0
    scales: Array | float
    if penalty_factors is None:
        scales = np.maximum(standard_errors, 1e-6 * median_error)
    else:
        scales = median_error * penalty_factors
    design = state.problem.design
    groups = design.groups[design.alpha_slice]
    group_sizes = np.bincount(groups)[groups]
    # Under pure noise, the norm of a group's standardised gradient is the square root of its size.
    squared_thresholds = np.maximum(np.log(1 + design.n_alpha), group_sizes / 2)
    return np.sqrt(squared_thresholds) * scales


def _compute_alpha_information(state: SolverState) -> Array:
    """Compute each alpha's curvature after eliminating the other effects (Schur complement)."""
    alpha = state.problem.design.alpha_slice
    _, hessian = build_effect_quadratic(state)
    is_variable = build_variable_effect_mask(state.problem, state.penalty)
    nuisance_indices = np.flatnonzero(is_variable[: alpha.start])
    diagonal = hessian.diagonal()
    cross_hessian = hessian[nuisance_indices][:, alpha]
    if isinstance(cross_hessian, np.ndarray):
        nuisance_hessian = hessian[np.ix_(nuisance_indices, nuisance_indices)]
        inverse = np.linalg.pinv(nuisance_hessian, rcond=1e-12, hermitian=True)
        explained = (cross_hessian * (inverse @ cross_hessian)).sum(axis=0)
    else:
        # A large design uses only the diagonal of the column effects' Hessian.
        is_column_effect = nuisance_indices > 0
        inverse_diagonal = divide_or_default(is_column_effect, diagonal[nuisance_indices])
        explained = cross_hessian.power(2).T @ inverse_diagonal
    return np.maximum(diagonal[alpha] - explained, 0)
