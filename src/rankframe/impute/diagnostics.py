"""Checks of an imputation: scores on held-out cells, and imputed beside observed values."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Block
from rankframe._linalg.storage import DenseLayout
from rankframe._utils.threads import map_in_threads
from rankframe.impute.protocol import ImputationModel, Predictor, Sampler
from rankframe.impute.selection import Refine, fit_imputation_model
from rankframe.impute.table_imputer import TableImputer, decode_variable
from rankframe.loris.model_selection.convex_fit import ConvexFit
from rankframe.loris.objective.families import Family
from rankframe.loris.solvers.problem import ColumnParameters, Problem
from rankframe.preprocessing.encoder import Encoder
from rankframe.preprocessing.schema import Schema

# A value that is exchangeable with 19 draws lies between their extremes with probability 0.9.
COVERAGE_DRAW_COUNT = 19
DISPLAY_DRAW_COUNT = 3
MAX_DISPLAY_COLUMNS = 60
# The second fit has about this many rows, or more if the table is wide.
REFIT_ROW_COUNT = 5000
REFIT_ROWS_PER_COLUMN = 50
# Imputations are drawn for about this many cells, within these limits on the rows.
SAMPLED_CELL_BUDGET = 40_000
MIN_SAMPLED_ROWS = 250
MAX_SAMPLED_ROWS = 1000


@dataclass(frozen=True, repr=False)
class Diagnostics:
    """Checks of an imputation.

    Attributes:
        held_out: For each column: the number of `cells` that were held out from a second fit; the
            `error` of their imputed values, where 1 is that of the column's mean or mode; and, for
            numbers, the `coverage` of their 90% intervals. The error is the squared error, or the
            number of misclassified cells.
        observed: A sample of up to about 1,000 rows, in the 60 columns with most missing values.
        drawn: Three imputations of that sample's missing values, stacked, and NaN elsewhere.
    """

    held_out: pd.DataFrame
    observed: pd.DataFrame
    drawn: pd.DataFrame

    def __repr__(self) -> str:
        return repr(self.held_out.round(2))


def compute_diagnostics(
    fit: ConvexFit, imputation_model: ImputationModel, refine: Refine, imputer: TableImputer
) -> Diagnostics:
    observed, drawn = _build_display_frames(fit.problem, imputation_model, imputer)
    for pattern in imputer.structural_missingness:
        name = pattern.variable.name
        filter_name = pattern.filter_variable.name
        if name in observed and filter_name in observed:
            is_inapplicable = observed[filter_name].isin(pattern.categories)
            drawn.loc[np.tile(is_inapplicable, DISPLAY_DRAW_COUNT), name] = np.nan
    return Diagnostics(_score_held_out_cells(fit, refine, imputer.encoder), observed, drawn)


def _collect_row_sample(block: Block, _: None, fraction: float) -> tuple[None, list[Block]]:
    sample = block.sample_rows(fraction)
    return None, [] if sample is None else [sample]


def _draw_for_row_sample(problem: Problem, sampler: Sampler, count: int) -> tuple[Block, Array]:
    """Return a sample of the rows as one block, and `count` cell arrays of draws for it."""
    row_count = np.clip(SAMPLED_CELL_BUDGET / problem.n_columns, MIN_SAMPLED_ROWS, MAX_SAMPLED_ROWS)
    samples = problem.blocks.map(_collect_row_sample, None, row_count / problem.n_rows)[1]
    are_dense = all(isinstance(sample.layout, DenseLayout) for sample in samples)
    block = Block.concatenate(samples) if are_dense else samples[0]
    draw_block = sampler.prepare_block(block)

    def draw_cells(index: int) -> Array:
        parameters = sampler.draw_parameters(np.random.default_rng([0, index]))
        return draw_block(parameters, np.random.default_rng(index))

    return block, np.array(map_in_threads(draw_cells, range(count)))


def _sum_held_out(block: Block, *cell_arrays: Array) -> Array:
    """Return by column the number of held-out cells, and each array's sum over them."""
    assert block.held_out_weights is not None
    is_held_out = block.held_out_weights > 0
    summands = (is_held_out, *cell_arrays)
    return np.array([block.layout.sum_by_column(cells * is_held_out) for cells in summands])


def _compute_errors(family: Family, observed: Array, predicted: Array) -> Array:
    if family.is_one_hot:
        return observed * (predicted < predicted.max(axis=0))
    if family.has_categories:
        return (np.round(predicted) != observed).astype(float)
    return (predicted - observed) ** 2


def _sum_errors(
    block: Block, _: None, parameters: ColumnParameters, predictor: Predictor, baseline: Array
) -> tuple[None, Array]:
    """Sum by column of X: held-out cells, the predictor's errors, and the baseline's errors."""
    layout = block.layout
    likelihood = parameters.likelihood
    predictions = (
        predictor.predict(block, None, parameters).compute_point_estimates(layout, likelihood),
        np.broadcast_to(layout.broadcast_columns(baseline), layout.shape),
    )
    errors = [
        likelihood.apply(layout, _compute_errors, block.values, predicted)
        for predicted in predictions
    ]
    return None, _sum_held_out(block, *errors)


def _compute_baseline(problem: Problem) -> Array:
    """Return the mean of each column of X, or the mode of an ordinal one."""
    baseline = divide_or_default(problem.totals.value_sums, problem.totals.weight_sums)
    for family, columns in problem.likelihood.family_slices:
        if family.is_multinomial and not family.is_one_hot:
            baseline[columns] = family.predict_values(np.zeros(1))
    return baseline


def _sum_coverage(block: Block, draws: Array) -> Array:
    """Sum by column: held-out cells, and the probability that each is inside the draws' range.

    That is 0 or 1, unless the value ties with some draws, among which its rank is then random.
    """
    is_tied = np.isclose(draws, block.values, rtol=1e-9, atol=1e-12)
    has_smaller = ((draws < block.values) & ~is_tied).any(axis=0)
    has_larger = ((draws > block.values) & ~is_tied).any(axis=0)
    extreme_rank_count = 2.0 - has_smaller - has_larger
    return _sum_held_out(block, 1 - extreme_rank_count / (1 + is_tied.sum(axis=0)))


def _score_held_out_cells(fit: ConvexFit, refine: Refine, encoder: Encoder) -> pd.DataFrame:
    """Train the imputation model again without the first fold, and score it on that fold."""
    schema = encoder.schema
    fold = fit.refit_first_fold(max(REFIT_ROW_COUNT, REFIT_ROWS_PER_COLUMN * fit.problem.n_columns))
    problem = fold.problem
    imputation_model = fit_imputation_model(fold, encoder, refine)
    predictor = imputation_model.fit_predictor(for_new_rows=False)
    error_sums = problem.blocks.map(
        _sum_errors, None, fold.column_parameters, predictor, _compute_baseline(problem)
    )[1]
    block, draws = _draw_for_row_sample(
        problem, imputation_model.fit_sampler(0), COVERAGE_DRAW_COUNT
    )
    cell_counts, errors, baseline_errors, sampled_counts, covered_counts = (
        np.bincount(schema.variable_indices, by_column)
        for by_column in (*error_sums, *_sum_coverage(block, draws))
    )
    is_numeric = np.array([variable.categories is None for variable in schema.variables])
    scores = {
        "cells": (cell_counts / schema.gather_attribute("width")).astype(int),
        "error": divide_or_default(errors, baseline_errors, np.nan),
        "coverage": divide_or_default(covered_counts, sampled_counts * is_numeric, np.nan),
    }
    positions = schema.gather_attribute("position")
    return pd.DataFrame(scores, schema.columns[positions]).iloc[np.argsort(positions)]


def _select_display_variables(schema: Schema) -> Array:
    """Return the indices of the variables with most missing values, empty ones last, in order."""
    positions = schema.gather_attribute("position")
    observed_counts = schema.gather_attribute("n_observed")
    selected = np.lexsort([positions, observed_counts, observed_counts == 0])[:MAX_DISPLAY_COLUMNS]
    return selected[np.argsort(positions[selected])]


def _build_display_frames(
    problem: Problem, imputation_model: ImputationModel, imputer: TableImputer
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `Diagnostics.observed` and `Diagnostics.drawn`."""
    schema = imputer.encoder.schema
    variable_indices = _select_display_variables(schema)
    columns = np.flatnonzero(np.isin(schema.variable_indices, variable_indices))
    block, draws = _draw_for_row_sample(
        problem, imputation_model.fit_sampler(0), DISPLAY_DRAW_COUNT
    )

    def to_matrix(cells: Array) -> Array:
        return block.layout.to_matrix(cells.astype(float))[:, columns]

    def select_values(cells: Array, mask: Array) -> Array:
        values = imputer.unscale_to_support(block.layout, cells)
        return np.where(to_matrix(mask), to_matrix(values), np.nan)

    def build_frame(matrix: Array) -> pd.DataFrame:
        decoded = {}
        for index in variable_indices:
            variable = schema.variables[index]
            values = decode_variable(
                variable, matrix[:, schema.variable_indices[columns] == index].T
            )
            if variable.categories:
                values = pd.Categorical(values, pd.Index(variable.categories, dtype=object))
            decoded[index] = values
        positions = schema.gather_attribute("position")[variable_indices]
        return pd.DataFrame(decoded).set_axis(schema.columns[positions], axis=1)

    observed = select_values(block.values, block.weights > 0)
    # A mostly missing table does not store its missing cells, and so has no draws of them.
    drawn = np.concatenate([select_values(cells, block.weights == 0) for cells in draws])
    return build_frame(observed), build_frame(drawn)
