"""The moment estimator of the negative binomial size, from Pearson's statistic."""

from dataclasses import replace

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe.loris.model_selection.hyperparameters import HYPERPARAMETERS
from rankframe.loris.objective.families import NegativeBinomial
from rankframe.loris.objective.likelihood import Likelihood
from rankframe.loris.objective.penalties import Penalty
from rankframe.loris.solvers.problem import (
    ColumnParameters,
    Iterate,
    Problem,
    build_column_parameters,
)
from rankframe.loris.solvers.rows import RowSolver, predict_link_scale

# One pass evaluates the statistic at all these sizes, and the root is interpolated between them.
SIZE_GRID = np.geomspace(1e-2, 1e4, 25)


def estimate_size(problem: Problem, penalty: Penalty, iterate: Iterate) -> float:
    """Find the size at which Pearson's statistic equals the residual degrees of freedom."""
    parameters = build_column_parameters(problem, penalty, iterate)
    _, (statistics, residual_df) = problem.blocks.map(
        _sum_pearson_statistics, iterate.row_parameters, parameters
    )
    # Every loading costs a full degree of freedom, since even a weak component was selected to fit
    # the noise.
    parameters_per_column = iterate.rank if penalty.columns is None else iterate.rank + 1
    column_df_fraction = problem.n_columns * parameters_per_column / problem.totals.cell_count
    residual_df *= max(1 - column_df_fraction, HYPERPARAMETERS.min_size_df_fraction)
    log_size = np.interp(np.log(residual_df + 1e-9), np.log(statistics + 1e-9), np.log(SIZE_GRID))
    return float(np.exp(log_size))


def replace_size(likelihood: Likelihood, size: float) -> Likelihood:
    family_slices = tuple(
        (family.from_parameters(size, None) if family.has_size else family, columns)
        for family, columns in likelihood.family_slices
    )
    return replace(likelihood, family_slices=family_slices)


def _sum_pearson_statistics(
    block: Block, row_parameters: Array | None, parameters: ColumnParameters
) -> tuple[None, tuple[Array, float]]:
    """Sum Pearson's statistic at each size of `SIZE_GRID`, and the residual degrees of freedom."""
    solver = RowSolver(block, row_parameters, parameters)
    has_size = parameters.likelihood.get_column_mask(lambda family: family.has_size)
    cell_mask = (block.weights > 0) & block.layout.broadcast_columns(has_size)
    link_values = predict_link_scale(block, solver.row_parameters, parameters)[cell_mask]
    means = np.maximum(NegativeBinomial().mean(link_values), 1e-9)
    poisson_statistics = (block.values[cell_mask] - means) ** 2 / means
    power = HYPERPARAMETERS.residual_variance_power if parameters.rank else 1
    residual_df = (1 - solver.compute_leverages()[cell_mask]) ** power
    is_informative = means > HYPERPARAMETERS.min_informative_mean
    statistics = [(poisson_statistics / (1 + means / size)) @ is_informative for size in SIZE_GRID]
    return None, (np.array(statistics), residual_df @ is_informative)
