"""The Newton step for the loadings and the effect of every column, at fixed row parameters."""

from dataclasses import replace

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.linear_systems import (
    BatchedCholesky,
    get_packed_indices,
    solve_conjugate_gradient,
)
from rankframe.loris.objective.penalties import DAMPING, ElasticNet
from rankframe.loris.solvers.passes import multiply_column_hessians
from rankframe.loris.solvers.rows import TRUST_REGION_RADIUS
from rankframe.loris.solvers.state import SolverState, Step

# A step aims to multiply a singular value by a factor between these.
MIN_SINGULAR_VALUE_RATIO = 0.2
MAX_SINGULAR_VALUE_RATIO = 4
# A component is dropped if its estimated factor is below this. The estimate holds the direction
# fixed, so it may drop only a component that is already negligible.
DROP_RATIO = -10
# The ridge of a dropped component, as a multiple of its largest curvature.
DROPPED_RIDGE_FACTOR = 1e8
# Up to this relative change of a ridge, a first-order expansion predicts its effect.
MAX_RELATIVE_RIDGE_CHANGE = 0.2
# The conjugate gradient limit where the Hessians are stored and only the penalty couples columns.
MAX_COUPLED_CG_STEPS = 30


def compute_column_step(state: SolverState, length: float) -> Step:
    """Compute the Newton step times `length`. Only a full step adapts the components' ridges."""
    problem = state.problem
    iterate = state.iterate
    rank = iterate.rank
    columns = problem.design.columns
    column_penalty = state.penalty.columns
    ridge = state.column_parameters.ridge
    is_full_step = length == 1

    diagonals = _get_hessian_diagonals(state)
    ridges = _compute_component_ridges(state, diagonals) if is_full_step else np.full(rank, ridge)
    is_dropped = np.isinf(ridges)
    max_curvatures = diagonals[:, :rank].max(axis=0)
    ridges[is_dropped] = DROPPED_RIDGE_FACTOR * (max_curvatures[is_dropped] + ridge)
    gradient, penalty_curvature = _linearize_objective(state, diagonals, ridges, is_full_step)
    step = length * _solve_newton_system(
        state, gradient, diagonals, penalty_curvature, ridges, is_dropped
    )

    effects = iterate.effects.copy()
    effect_curvature = np.zeros(len(effects))
    if column_penalty is not None:
        # A column whose prediction is far below its counts would overshoot exponentially.
        link_changes = np.abs(step[:, -1]) * problem.likelihood.is_nonquadratic_column
        step /= np.maximum(1, link_changes / TRUST_REGION_RADIUS)[:, None]
        effects[columns] = column_penalty.apply_step(effects[columns], step[:, -1])
        effect_curvature[columns] = diagonals[:, -1]
    loadings = np.where(is_dropped, 0, iterate.loadings + step[:, :rank])
    return Step(
        iterate=replace(iterate, effects=effects, loadings=loadings),
        effect_curvature=effect_curvature,
        loading_curvature=diagonals[:, :rank] + ridge,
    )


def _get_hessian_diagonals(state: SolverState) -> Array:
    """Return the diagonal of each column's Hessian of the loss, in the shape of the gradient."""
    sums = state.sums
    if state.pass_config.cg_steps:
        return sums.curvature
    return sums.curvature[:, np.diag(get_packed_indices(sums.gradient.shape[1]))]


def _compute_component_ridges(state: SolverState, diagonals: Array) -> Array:
    """Compute for each component the ridge that moves its singular value towards its optimum.

    With the constant ridge, a singular value near zero takes hundreds of sweeps to converge.
    The ridge is infinite for a component to drop.
    """
    loadings = state.iterate.loadings
    rank = state.iterate.rank
    ridge = state.column_parameters.ridge
    score_norms, loading_norms = (np.sqrt(np.diag(gram)) for gram in state.factor_grams)
    # A Newton step in the scale of each component.
    loss_slopes = (state.sums.gradient[:, :rank] * loadings).sum(axis=0)
    curvatures = (diagonals[:, :rank] * loadings**2).sum(axis=0)
    slopes = loss_slopes + ridge * score_norms * loading_norms
    ratios = 1 - divide_or_default(slopes, curvatures, 1.0)
    should_drop = (ratios < DROP_RATIO) | (curvatures <= 0)
    ratios = np.where(
        should_drop, 0, np.clip(ratios, MIN_SINGULAR_VALUE_RATIO, MAX_SINGULAR_VALUE_RATIO)
    )
    return divide_or_default(ridge * score_norms, ratios * loading_norms, np.inf)


def _compute_cross_ridges(state: SolverState, diagonals: Array, ridges: Array) -> Array:
    """Compute the off-diagonal ridges, shape `(rank, rank)`, that give U'U = V'V to first order.

    The duality gap is of first order in U'U - V'V, so that difference is the last to converge.
    """
    row_gram, column_gram = state.factor_grams
    ridge = state.column_parameters.ridge
    singular_values = np.sqrt(row_gram.diagonal() * column_gram.diagonal())
    curvatures = diagonals[:, : state.iterate.rank].T @ state.iterate.loadings**2
    inverse_pair_sums = divide_or_default(1, singular_values + singular_values[:, None])
    sensitivities = inverse_pair_sums - divide_or_default(ridge, curvatures + curvatures.T)
    is_linear = np.abs(ridges - ridge) <= MAX_RELATIVE_RIDGE_CHANGE * ridge
    relative_changes = (row_gram - column_gram) * sensitivities * np.outer(is_linear, is_linear)
    np.fill_diagonal(relative_changes, 0)
    damping = max(np.abs(relative_changes).max() / MAX_RELATIVE_RIDGE_CHANGE, 1)
    return ridge * relative_changes / damping


def _linearize_objective(
    state: SolverState, diagonals: Array, ridges: Array, is_full_step: bool
) -> tuple[Array, Array]:
    """Return each column's gradient including the penalties, and their diagonal curvature."""
    problem = state.problem
    iterate = state.iterate
    rank = iterate.rank
    kernel = state.penalty.kernel
    gradient = state.sums.gradient.copy()
    unit_ridge_gradient = kernel.apply_power(-1, iterate.loadings)
    gradient[:, :rank] += ridges * unit_ridge_gradient
    if is_full_step and rank > 1:
        gradient[:, :rank] += unit_ridge_gradient @ _compute_cross_ridges(state, diagonals, ridges)
    penalty_curvature = np.empty_like(diagonals)
    penalty_curvature[:, :rank] = np.outer(kernel.get_inverse_diagonal(problem.n_columns), ridges)
    if state.penalty.columns is not None:
        gradient[:, -1], penalty_curvature[:, -1] = state.penalty.columns.linearize(
            iterate.effects[problem.design.columns], gradient[:, -1]
        )
    return gradient, penalty_curvature


def _solve_newton_system(
    state: SolverState,
    gradient: Array,
    diagonals: Array,
    penalty_curvature: Array,
    ridges: Array,
    is_dropped: Array,
) -> Array:
    """Solve by Cholesky factorisation or, where that does not apply, by conjugate gradients.

    Conjugate gradients are needed if the pass stored no Hessians, or if the time kernel or smooth
    column effects couple the columns.
    """
    column_penalty = state.penalty.columns
    cg_steps = state.pass_config.cg_steps
    are_columns_independent = state.penalty.kernel.matrix is None and (
        column_penalty is None or column_penalty.precision is None
    )
    if are_columns_independent and not cg_steps:
        cholesky = BatchedCholesky(state.sums.curvature, penalty_curvature)
        column_effects = state.iterate.effects[state.problem.design.columns]
        return (column_penalty or ElasticNet()).compute_orthant_step(
            column_effects, gradient, cholesky.solve
        )

    # Dropped components are set to zero directly, so that they do not dominate the few iterations.
    right_hand_sides = -gradient
    right_hand_sides[:, : state.iterate.rank][:, is_dropped] = 0
    if cg_steps:

        def multiply_by_pass(directions: Array) -> Array:
            _, loss_product = state.problem.blocks.map(
                multiply_column_hessians,
                state.iterate.row_parameters,
                state.column_parameters,
                directions,
            )
            return _multiply_penalty_hessian(state, ridges, directions) + loss_product

        return solve_conjugate_gradient(
            multiply_by_pass,
            lambda residuals: residuals / (diagonals + penalty_curvature),
            right_hand_sides,
            max(cg_steps // 2, 1),
            is_batched=are_columns_independent,
        )

    hessians = state.sums.curvature[:, get_packed_indices(gradient.shape[1])]

    def multiply_stored_hessians(directions: Array) -> Array:
        loss_product = (hessians @ directions[:, :, None])[:, :, 0]
        return _multiply_penalty_hessian(state, ridges, directions) + loss_product

    return solve_conjugate_gradient(
        multiply_stored_hessians,
        BatchedCholesky(state.sums.curvature, penalty_curvature).solve,
        right_hand_sides,
        MAX_COUPLED_CG_STEPS,
        is_batched=False,
    )


def _multiply_penalty_hessian(state: SolverState, ridges: Array, directions: Array) -> Array:
    penalty = state.penalty
    loading_product = ridges * penalty.kernel.apply_power(-1, directions[:, : len(ridges)])
    if penalty.columns is None:
        return loading_product
    effect_directions = directions[:, -1]
    ridge_product = penalty.columns.compute_ridge_gradient(effect_directions)
    return np.c_[loading_product, ridge_product + DAMPING * effect_directions]
