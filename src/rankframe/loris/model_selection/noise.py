"""The noise level of a fit, and the number of components that exceed it."""

from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe.loris.model_selection.hyperparameters import HYPERPARAMETERS
from rankframe.loris.objective.penalties import Penalty
from rankframe.loris.solvers.passes import PassConfig
from rankframe.loris.solvers.problem import ColumnParameters, Iterate, Problem
from rankframe.loris.solvers.rows import RowSolver, predict_link_scale
from rankframe.loris.solvers.state import SolverState, evaluate_iterate


class _ComponentSums(NamedTuple):
    curvatures: Array
    """The loss's second derivative along each component, shape `(rank,)`."""
    column_variances: Array
    """The variance of the gradient's noise, summed over each column."""
    squared_row_variances: float
    """The sum of the squares of that variance's sums over each row."""


def estimate_column_dispersions(state: SolverState) -> Array:
    """Estimate each column's deviance per degree of freedom, shrunk towards the pooled ratio."""
    _, (deviances, residual_df) = state.problem.blocks.map(
        _sum_deviances, state.iterate.row_parameters, state.column_parameters
    )
    column_effect_df = 0 if state.penalty.columns is None else 1
    residual_df = np.maximum(residual_df - column_effect_df, 0)
    deviances = np.maximum(deviances, 0)
    prior_df = HYPERPARAMETERS.column_dispersion_prior_df
    prior_deviance = prior_df * deviances.sum() / max(residual_df.sum(), 1)
    return np.maximum((deviances + prior_deviance) / (residual_df + prior_df), 1e-300)


def count_significant_components(problem: Problem, penalty: Penalty, iterate: Iterate) -> int:
    """Count the components whose singular value exceeds the noise's Marchenko-Pastur edge."""
    singular_values, _ = _compute_spectrum_and_edge(problem, penalty, iterate)
    # The noise is the residual of the components accepted so far, so the edge decreases with each.
    rank = 0
    while rank < iterate.rank:
        truncated = Iterate(iterate.effects, iterate.loadings[:, :rank])
        _, edge = _compute_spectrum_and_edge(problem, penalty, truncated)
        significant_count = int(np.count_nonzero(singular_values > edge))
        if significant_count <= rank:
            break
        rank = significant_count
    return rank


def _compute_spectrum_and_edge(
    problem: Problem, penalty: Penalty, iterate: Iterate
) -> tuple[Array, float]:
    """Compute the components' singular values, and the Marchenko-Pastur edge of the residuals.

    A component's singular value is that which the gradient would have without the component.
    """
    state = evaluate_iterate(problem, penalty, iterate, PassConfig(row_tolerance=np.inf))
    _, sums = problem.blocks.map(
        _sum_components,
        state.iterate.row_parameters,
        state.column_parameters,
        estimate_column_dispersions(state),
    )
    row_gram, column_gram = state.factor_grams
    component_norms = np.sqrt(np.diag(row_gram) * np.diag(column_gram))
    singular_values = penalty.interaction + sums.curvatures / component_norms
    # For a constant variance s^2, this is s * (sqrt(n_rows) + sqrt(n_columns)).
    margin_norms = np.linalg.norm(sums.column_variances) + np.sqrt(sums.squared_row_variances)
    return singular_values, margin_norms / np.sqrt(sums.column_variances.sum())


def _sum_deviances(
    block: Block, row_parameters: Array | None, parameters: ColumnParameters
) -> tuple[None, tuple[Array, Array]]:
    """Sum each column's unweighted deviance, and its residual degrees of freedom."""
    layout = block.layout
    likelihood = parameters.likelihood
    solver = RowSolver(block, row_parameters, parameters)
    unit_weights = (block.weights > 0).astype(float)
    link_values = predict_link_scale(block, solver.row_parameters, parameters)
    loss = likelihood.compute_terms(layout, block.values, link_values, unit_weights).loss
    deviances = 2 * likelihood.compute_half_deviances(layout, block.values, loss, unit_weights)
    residual_df = layout.sum_by_column(unit_weights * (1 - solver.compute_leverages()))
    return None, (deviances, residual_df)


def _sum_components(
    block: Block, row_parameters: Array | None, parameters: ColumnParameters, dispersions: Array
) -> tuple[None, _ComponentSums]:
    layout = block.layout
    solver = RowSolver(block, row_parameters, parameters)
    curvature = solver.terms.curvature
    scores = solver.row_parameters[:, :-1]
    loading_curvatures = layout.multiply_transposed(curvature, scores**2)
    gradient_variances = curvature * solver.weights * layout.broadcast_columns(dispersions)
    return None, _ComponentSums(
        curvatures=(loading_curvatures * parameters.loadings**2).sum(axis=0),
        column_variances=layout.sum_by_column(gradient_variances),
        squared_row_variances=(layout.sum_by_row(gradient_variances) ** 2).sum(),
    )
