"""Exact minimisation of the penalties along the directions that leave X unchanged.

The row parameters are stored with their blocks, so changes to them accumulate in a `transform` of
shape `(rank + 2, rank + 2)`: the new [U, a, 1] is the old [U, a, 1] @ `transform`.
"""

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.linear_systems import compute_balancing_transform
from rankframe.loris.objective.penalties import ElasticNet
from rankframe.loris.solvers.effect_newton import build_variable_effect_mask
from rankframe.loris.solvers.problem import Iterate
from rankframe.loris.solvers.state import SolverState

# Indices into [U, a, 1].
_SCORES = slice(0, -2)
_ROW_EFFECT = -2
_ONE = -1


def rebalance_iterate(
    state: SolverState, iterate: Iterate, *, effects_only: bool, is_joint_step: bool
) -> tuple[Iterate, Array]:
    """Centre the factors and the effects, then balance U against V.

    The means of V and U move into the row and column effects, and the means of those into the
    intercept. `is_joint_step` states that `iterate` comes from `compute_effect_step`.

    Returns:
        The new iterate, and the rotation applied to its loadings, shape `(rank, new_rank)`.
    """
    effects = iterate.effects.copy()
    loadings = iterate.loadings
    transform = np.eye(iterate.rank + 2)
    should_update_interaction = iterate.rank > 0 and not effects_only
    if should_update_interaction:
        loadings = _center_loadings(state, loadings, transform)
        _center_scores(state, loadings, effects, transform)
    _center_row_effects(state, effects, transform, is_joint_step)
    _center_column_effects(state, effects, transform)

    score_transform = transform[:, _SCORES]
    rotation = np.eye(iterate.rank)
    if should_update_interaction:
        whitened_loadings = state.penalty.kernel.apply_power(-0.5, loadings)
        balancing = compute_balancing_transform(
            score_transform.T @ state.sums.row_moments @ score_transform,
            whitened_loadings.T @ whitened_loadings,
        )
        loadings = loadings @ balancing.right
        score_transform = score_transform @ balancing.left
        # The orthogonal factor of the polar decomposition.
        svd = np.linalg.svd(balancing.right, full_matrices=False)
        rotation = svd.U @ svd.Vh
    row_transform = np.c_[score_transform, transform[:, _ROW_EFFECT]]
    return Iterate(effects, loadings, iterate.row_parameters, row_transform), rotation


def _get_quadratic_penalty(penalty: ElasticNet | None) -> ElasticNet | None:
    """Return `penalty`, or None if it has an l1 term, for which no shift has a closed form."""
    return None if penalty is None or penalty.l1 else penalty


def _center_loadings(state: SolverState, loadings: Array, transform: Array) -> Array:
    """Return V - shift, and record a + U @ shift in `transform`."""
    row_penalty = _get_quadratic_penalty(state.penalty.rows)
    if row_penalty is None:
        return loadings
    column_count, rank = loadings.shape
    moments = state.sums.row_moments
    ridge = state.column_parameters.ridge
    weights = ridge * state.penalty.kernel.apply_power(-1, np.ones(column_count))
    shift = np.linalg.solve(
        weights.sum() * np.eye(rank) + row_penalty.ridge * moments[_SCORES, _SCORES],
        weights @ loadings - row_penalty.ridge * moments[_SCORES, _ROW_EFFECT],
    )
    transform[_SCORES, _ROW_EFFECT] = shift
    return loadings - shift


def _center_scores(state: SolverState, loadings: Array, effects: Array, transform: Array) -> None:
    """Record U - shift in `transform`, and add V @ shift to the column effects in place."""
    column_penalty = _get_quadratic_penalty(state.penalty.columns)
    if column_penalty is None:
        return
    column_effects = effects[state.problem.design.columns]
    moments = state.sums.row_moments
    ridge = state.column_parameters.ridge
    score_hessian = ridge * moments[_ONE, _ONE] * np.eye(loadings.shape[1])
    effect_hessian = loadings.T @ column_penalty.compute_ridge_gradient(loadings)
    effect_gradient = column_penalty.compute_ridge_gradient(column_effects) @ loadings
    shift = np.linalg.solve(
        score_hessian + effect_hessian, ridge * moments[_SCORES, _ONE] - effect_gradient
    )
    column_effects += loadings @ shift
    transform[_ONE, _SCORES] = -shift


def _center_row_effects(
    state: SolverState, effects: Array, transform: Array, is_joint_step: bool
) -> None:
    """Move the mean row effect into the intercept or unpenalised column effects, in place."""
    penalty = state.penalty
    design = state.problem.design
    row_penalty = _get_quadratic_penalty(penalty.rows)
    has_unpenalised_columns = penalty.columns is not None and penalty.columns.is_unpenalized
    if row_penalty is None or not (penalty.has_intercept or has_unpenalised_columns):
        return
    if is_joint_step and not row_penalty.is_unpenalized:
        # A joint step has already moved the intercept by what the row effects will absorb.
        is_intercept_variable = build_variable_effect_mask(state.problem, penalty)[0]
        if is_intercept_variable or design.has_exact_schur_complement:
            return
    moments = state.sums.row_moments
    mean_effect = moments[_ONE] @ transform[:, _ROW_EFFECT] / moments[_ONE, _ONE]
    transform[_ONE, _ROW_EFFECT] -= mean_effect
    if penalty.has_intercept:
        effects[0] += mean_effect
    else:
        effects[design.columns] += mean_effect


def _center_column_effects(state: SolverState, effects: Array, transform: Array) -> None:
    """Move the mean column effect into the intercept or unpenalised row effects, in place."""
    penalty = state.penalty
    design = state.problem.design
    column_penalty = _get_quadratic_penalty(penalty.columns)
    has_unpenalised_rows = penalty.rows is not None and penalty.rows.is_unpenalized
    if column_penalty is None or not (penalty.has_intercept or has_unpenalised_rows):
        return
    weights = np.ones(design.n_columns)
    if column_penalty.precision is not None:
        weights = column_penalty.precision @ weights
    mean_effect = weights @ effects[design.columns] / weights.sum()
    effects[design.columns] -= mean_effect
    if penalty.has_intercept:
        effects[0] += mean_effect
    else:
        transform[_ONE, _ROW_EFFECT] += mean_effect
