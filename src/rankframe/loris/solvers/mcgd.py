"""Mixed coordinate gradient descent (Robin, Wai, Josse, Klopp and Moulines, 2018).

It minimises

    loss + penalties of the effects + interaction_penalty * R   subject to   |L|_* <= R

by alternating an exact step in the effects with a conditional gradient (Frank-Wolfe) step in
(L, R).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe._linalg.linear_systems import compute_balancing_transform
from rankframe.loris.objective.penalties import Penalty
from rankframe.loris.solvers.alternating_descent import optimize_effects
from rankframe.loris.solvers.duality_gap import certify_optimality, compute_duality_gap
from rankframe.loris.solvers.gradient_spectrum import compute_gradient_spectrum
from rankframe.loris.solvers.problem import ColumnParameters, Iterate, Problem, Solution
from rankframe.loris.solvers.rows import RowSolver, append_ones_column, predict_link_scale
from rankframe.loris.solvers.state import SolverState

# The relative tolerance of the exact step in the effects.
EFFECT_TOL = 1e-8
# Without a bound on the curvature, a step is halved until the loss exceeds its linear model by at
# most this fraction of the linear model's decrease of the objective (Armijo's condition).
MAX_LINEARISATION_ERROR = 0.6
MAX_HALVINGS = 60


class _DirectionSums(NamedTuple):
    """Sums along the direction D = Z - L, from the interaction L to the target Z."""

    squared_norm: float
    """The weighted sum of the squares of D."""
    curvature: float
    """The loss's second derivative along D."""
    slope: float
    """The loss's first derivative along D."""
    row_moments: Array
    """The Gram matrix of [U, the new score, a, 1]."""


def solve_mcgd(
    problem: Problem,
    penalty: Penalty,
    *,
    tol: float = 1e-4,
    max_iter: int = 500,
    on_iteration: Callable[[], object] | None = None,
) -> Solution:
    """Minimise the LORIS objective to a relative duality gap of `tol`.

    `objective_history` holds the paper's objective, which has R instead of the nuclear norm.
    """
    state, _ = optimize_effects(problem, penalty, None, EFFECT_TOL)
    radius = 0.0
    history: list[float] = []
    for _ in range(max_iter):
        radius = max(radius, state.nuclear_norm)
        objective = state.base_objective + penalty.interaction * radius
        history.append(objective)
        spectrum = compute_gradient_spectrum(state, 1, 0.0, should_deflate=False)
        if compute_duality_gap(state, spectrum.operator_norm) <= tol / 2:
            break
        if on_iteration is not None:
            on_iteration()
        # The target is -target_radius * u v' for the gradient's top singular pair (u, v), or 0 if
        # its singular value is below the penalty.
        top_value = spectrum.singular_values[0]
        target_radius = objective / penalty.interaction if top_value > penalty.interaction else 0.0
        target_scale = target_radius * top_value
        descent_rate = (
            state.gradient_inner_product
            + target_scale
            + penalty.interaction * (radius - target_radius)
        )
        probe = penalty.kernel.apply_power(0.5, spectrum.basis) / max(top_value, 1e-300)
        length, iterate = _take_frank_wolfe_step(state, probe, target_scale, descent_rate)
        radius += length * (target_radius - radius)
        state, _ = optimize_effects(problem, penalty, iterate, EFFECT_TOL)
    state, gap = certify_optimality(state, tol)
    return state.to_solution(gap, tol, history)


def _take_frank_wolfe_step(
    state: SolverState, probe: Array, target_scale: float, descent_rate: float
) -> tuple[float, Iterate]:
    """Move towards Z = -`target_scale` * (G `probe`) `probe`'.

    The objective initially decreases at `descent_rate` along that direction.

    Returns:
        The step length in [0, 1], and the new iterate.
    """
    problem = state.problem
    iterate = state.iterate
    row_parameters, sums = problem.blocks.map(
        _append_target_score, iterate.row_parameters, state.column_parameters, probe, target_scale
    )

    def interpolate_loadings(length: float) -> Array:
        return np.c_[(1 - length) * iterate.loadings, -length * target_scale * probe]

    curvature_bound = max(family.curvature_bound for family, _ in problem.likelihood.family_slices)
    is_bounded = np.isfinite(curvature_bound)
    curvature = curvature_bound * sums.squared_norm if is_bounded else sums.curvature
    length = float(np.clip(descent_rate / max(curvature, 1e-300), 0, 1))
    if not is_bounded:
        max_loss_slope = sums.slope + MAX_LINEARISATION_ERROR * descent_rate
        for _ in range(MAX_HALVINGS):
            parameters = replace(state.column_parameters, loadings=interpolate_loadings(length))
            _, loss = problem.blocks.map(_sum_loss, row_parameters, parameters)
            if loss - state.sums.loss <= length * max_loss_slope:
                break
            length /= 2

    loadings = interpolate_loadings(length)
    rank = iterate.rank + 1
    whitened_loadings = state.penalty.kernel.apply_power(-0.5, loadings)
    balancing = compute_balancing_transform(
        sums.row_moments[:rank, :rank], whitened_loadings.T @ whitened_loadings
    )
    row_transform = np.zeros((rank + 2, len(balancing.singular_values) + 1))
    row_transform[:rank, :-1] = balancing.left
    row_transform[rank, -1] = 1
    return length, Iterate(
        iterate.effects, loadings @ balancing.right, row_parameters, row_transform
    )


def _append_target_score(
    block: Block,
    row_parameters: Array | None,
    parameters: ColumnParameters,
    probe: Array,
    target_scale: float,
) -> tuple[Array, _DirectionSums]:
    """Append G `probe` to the block's scores, and sum the derivatives towards the target."""
    layout = block.layout
    solver = RowSolver(block, row_parameters, parameters)
    terms = solver.terms
    scores = np.c_[solver.row_parameters[:, :-1], layout.multiply(terms.gradient, probe)]
    direction = layout.multiply_factors(scores, -np.c_[parameters.loadings, target_scale * probe])
    squared_direction = direction**2
    augmented = append_ones_column(np.c_[scores, solver.row_parameters[:, -1]])
    return augmented[:, :-1], _DirectionSums(
        squared_norm=float(np.vdot(solver.weights, squared_direction)),
        curvature=float(np.vdot(terms.curvature, squared_direction)),
        slope=float(np.vdot(terms.gradient, direction)),
        row_moments=augmented.T @ augmented,
    )


def _sum_loss(
    block: Block, row_parameters: Array | None, parameters: ColumnParameters
) -> tuple[None, float]:
    # If a worker has lost the row parameters, the trial step cannot be evaluated and is rejected.
    if row_parameters is None:
        return None, np.inf
    likelihood = parameters.likelihood
    weights = likelihood.apply_column_weights(block.layout, block.weights)
    link_values = predict_link_scale(block, row_parameters, parameters)
    terms = likelihood.compute_terms(block.layout, block.values, link_values, weights)
    return None, terms.loss.sum()
