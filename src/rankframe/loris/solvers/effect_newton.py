"""The proximal Newton step for all effects jointly, at a fixed interaction."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from rankframe._linalg.arrays import Array
from rankframe.loris.objective.penalties import Penalty
from rankframe.loris.solvers.active_set import Hessian, add_diagonal, minimize_quadratic
from rankframe.loris.solvers.problem import Problem
from rankframe.loris.solvers.rows import TRUST_REGION_RADIUS
from rankframe.loris.solvers.state import SolverState, Step


def compute_effect_step(state: SolverState, length: float) -> Step:
    """Compute the proximal Newton step times `length`, from a pass with a `design`."""
    assert state.sums.effect_sums is not None
    problem = state.problem
    effects = state.iterate.effects.copy()
    variables = np.flatnonzero(build_variable_effect_mask(problem, state.penalty))
    curvature = np.zeros(len(effects))
    predicted_decrease = 0.0
    if len(variables):
        gradient, hessian = build_effect_quadratic(state)
        l1_weights = build_l1_weights(problem, state.penalty)
        curvature = np.abs(hessian.diagonal())
        min_curvature = _compute_min_curvature(problem, effects, gradient, l1_weights)
        hessian = add_diagonal(hessian, np.maximum(min_curvature - curvature, 0))
        minimiser, predicted_decrease = minimize_quadratic(
            hessian[variables][:, variables],
            gradient[variables],
            l1_weights[variables],
            problem.design.groups[variables],
            effects[variables],
        )
        if length == 1:
            effects[variables] = minimiser
        else:
            effects[variables] = length * minimiser + (1 - length) * effects[variables]
    return Step(
        iterate=replace(state.iterate, effects=effects),
        effect_curvature=curvature,
        loading_curvature=np.zeros_like(state.iterate.loadings),
        predicted_decrease=predicted_decrease + state.sums.effect_sums.row_gain,
    )


def build_variable_effect_mask(problem: Problem, penalty: Penalty) -> Array:
    """Mark the entries of `Iterate.effects` that are optimised.

    The intercept is not among them if unpenalised row or column effects absorb it.
    """
    is_intercept_absorbed = any(
        effect_penalty is not None and effect_penalty.is_unpenalized
        for effect_penalty in (penalty.rows, penalty.columns)
    )
    is_variable = np.ones(problem.design.size, dtype=bool)
    is_variable[0] = penalty.has_intercept and not is_intercept_absorbed
    is_variable[problem.design.columns] = penalty.columns is not None
    return is_variable


def build_l1_weights(problem: Problem, penalty: Penalty) -> Array:
    """Return the l1 or group lasso weight of each entry of `Iterate.effects`."""
    weights = np.zeros(problem.design.size)
    if penalty.columns is not None:
        weights[problem.design.columns] = penalty.columns.l1
    weights[problem.design.alpha_slice] = penalty.alpha
    return weights


def build_effect_quadratic(state: SolverState) -> tuple[Array, Hessian]:
    """Build the gradient and Hessian of the loss plus the ridge, with row effects eliminated."""
    assert state.sums.effect_sums is not None
    design = state.problem.design
    column_penalty = state.penalty.columns
    gradient, hessian = design.build_quadratic(state.sums.effect_sums)
    if column_penalty is not None and column_penalty.ridge:
        column_effects = state.iterate.effects[design.columns]
        gradient[design.columns] += column_penalty.compute_ridge_gradient(column_effects)
        if column_penalty.precision is None:
            ridges = np.zeros(design.size)
            ridges[design.columns] = column_penalty.ridge
            hessian = add_diagonal(hessian, ridges)
        elif sparse.issparse(hessian):
            diagonal_blocks = [
                sparse.csr_array((1, 1)),
                column_penalty.ridge * column_penalty.precision,
                sparse.csr_array((design.n_alpha, design.n_alpha)),
            ]
            hessian = hessian + sparse.block_diag(diagonal_blocks)
        else:
            hessian[design.columns, design.columns] += (
                column_penalty.ridge * column_penalty.precision
            )
    if sparse.issparse(hessian):
        hessian = sparse.csr_array(hessian)
    return gradient, hessian


def _compute_min_curvature(
    problem: Problem, effects: Array, gradient: Array, l1_weights: Array
) -> Array:
    """Compute the curvature that limits each effect's step to twice `TRUST_REGION_RADIUS`.

    A column or a group whose link is saturated on the wrong side has a gradient, but almost no
    curvature.
    """
    design = problem.design
    is_nonquadratic_column = problem.likelihood.is_nonquadratic_column
    is_nonquadratic = np.zeros(len(effects), dtype=bool)
    is_nonquadratic[design.columns] = is_nonquadratic_column
    if design.shifted_columns is not None:
        is_indicator = design.shifted_columns >= 0
        is_nonquadratic[design.alpha_slice] = (
            is_indicator & is_nonquadratic_column[design.shifted_columns]
        )
    subgradient_norms = np.where(
        effects == 0,
        np.maximum(np.abs(gradient) - l1_weights, 0),
        np.abs(gradient + l1_weights * np.sign(effects)),
    )
    return subgradient_norms * is_nonquadratic / (2 * TRUST_REGION_RADIUS)
