"""Estimation of the cells' variance around a convex fit, by Pearson's statistic."""

from dataclasses import replace

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Block
from rankframe.impute.convex.hyperparameters import HYPERPARAMETERS
from rankframe.impute.convex.row_posterior import (
    MIN_DISPERSION,
    Dispersion,
    RowPosterior,
    is_poisson,
)
from rankframe.loris.model_selection.convex_fit import ConvexFit
from rankframe.loris.model_selection.row_weights import fit_row_dispersion_model
from rankframe.loris.objective.families import MAX_LINK, Family, Poisson
from rankframe.loris.solvers.problem import ColumnParameters
from rankframe.loris.solvers.rows import RowSolver, predict_link_scale, resolve_row_parameters

OVERDISPERSION_GRID = np.r_[0, np.geomspace(1e-3, HYPERPARAMETERS.max_overdispersion, 17)]


def estimate_dispersion(convex_fit: ConvexFit) -> Dispersion:
    """Estimate each column's dispersion as Pearson's statistic over its degrees of freedom."""
    problem = convex_fit.problem
    likelihood = problem.likelihood
    row_model = None
    if likelihood.is_count_table and is_poisson(likelihood.family_slices[0][0]):
        row_model = convex_fit.dispersion_model
        if row_model is None:
            row_model = fit_row_dispersion_model(problem, convex_fit.config.timeline, False)
    squares, cell_counts, row_df, weighted_dispersions = problem.blocks.map(
        _sum_pearson_residuals,
        convex_fit.solution.iterate.row_parameters,
        convex_fit.column_parameters,
        Dispersion(np.ones(problem.n_columns), row_model),
    )[1]
    # A component is shrunk equally on both sides, so a column spends as many degrees of freedom on
    # its loadings as the average row does on its scores.
    column_df = row_df.sum() / problem.n_rows + (convex_fit.penalty.columns is not None)
    df = np.maximum(cell_counts - row_df - column_df, HYPERPARAMETERS.min_df_fraction * cell_counts)
    prior_df = HYPERPARAMETERS.prior_df
    by_column = np.ones(problem.n_columns)
    for family, columns in likelihood.family_slices:
        if family.has_dispersion or is_poisson(family):
            pooled = divide_or_default(squares[columns].sum(), df[columns].sum(), 1.0)
            by_column[columns] = (squares[columns] + prior_df * pooled) / (df[columns] + prior_df)
    # An exact fit has no residuals, and the gamma families divide by the dispersion.
    by_column = np.maximum(by_column, MIN_DISPERSION)
    weighted_mean = divide_or_default(weighted_dispersions @ by_column, cell_counts.sum(), 1.0)
    dispersion = Dispersion(by_column, row_model, float(weighted_mean))
    if row_model is None:
        return dispersion
    return replace(dispersion, overdispersion=_estimate_overdispersion(convex_fit, dispersion))


def _sum_pearson_residuals(
    block: Block,
    row_parameters: Array | None,
    column_parameters: ColumnParameters,
    dispersion: Dispersion,
) -> tuple[None, Array]:
    """Sum by column: squared Pearson residuals, cells, leverages, and weighted dispersions."""

    def get_expected_values(family: Family, values: Array, link: Array) -> Array:
        # Categories have no valid value at the mean, and their dispersion is not estimated.
        return values if family.has_categories else family.mean(link)

    layout = block.layout
    likelihood = column_parameters.likelihood
    solver = RowSolver(block, row_parameters, column_parameters)
    is_observed = block.weights > 0
    cell_dispersions = dispersion.compute_by_cell(block)
    precisions = is_observed / cell_dispersions
    link = predict_link_scale(block, solver.row_parameters, column_parameters)
    scores = likelihood.compute_terms(layout, block.values, link.copy(), precisions).gradient
    # The curvature at y = mean is the Fisher information.
    expected_values = likelihood.apply(layout, get_expected_values, block.values, link)
    information = likelihood.compute_terms(
        layout, expected_values, link.copy(), precisions
    ).curvature
    summands = (
        divide_or_default(scores**2, information),
        is_observed,
        solver.compute_leverages(),
        solver.weights * cell_dispersions,
    )
    return None, np.array([layout.sum_by_column(cells) for cells in summands])


def _estimate_overdispersion(convex_fit: ConvexFit, dispersion: Dispersion) -> float:
    """Find the k at which held-out counts have the variance that sampling gives them.

    The penalty removes much of each site's time series from the fit, so a missing count is
    further from its prediction than the residuals of the observed counts suggest.
    """
    fold = convex_fit.refit_first_fold(convex_fit.problem.n_rows)
    excess_variances = fold.problem.blocks.map(
        _sum_excess_variances,
        fold.solution.iterate.row_parameters,
        fold.column_parameters,
        dispersion,
    )[1]
    if not excess_variances[0] > 0:
        return 0.0
    return float(np.interp(0, -excess_variances, OVERDISPERSION_GRID))


def _sum_excess_variances(
    block: Block,
    row_parameters: Array | None,
    column_parameters: ColumnParameters,
    dispersion: Dispersion,
) -> tuple[None, Array]:
    """For each k of the grid, sum the held-out counts' squared Pearson residuals less 1.

    Each is weighted by its mean, because large counts determine the error of a total.
    """
    assert block.held_out_weights is not None
    is_held_out = block.held_out_weights > 0
    row_parameters = resolve_row_parameters(block, row_parameters, column_parameters)
    link = predict_link_scale(block, row_parameters, column_parameters)
    means = Poisson().mean(link)[is_held_out]
    link_variances = RowPosterior(block, column_parameters, dispersion).link_variances[is_held_out]
    variances = dispersion.compute_by_cell(block)[is_held_out] * means
    variances += np.expm1(np.minimum(link_variances, MAX_LINK)) * means**2
    squares = (block.values[is_held_out] - means) ** 2
    pearson_squares = [
        divide_or_default(squares, variances + k * means**2) for k in OVERDISPERSION_GRID
    ]
    return None, (np.array(pearson_squares) - 1) @ means
