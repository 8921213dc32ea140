"""K-fold cross-validation over held-out cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default, hash_to_uniform
from rankframe._linalg.blocks import Block, LocalBlocks, add_sums
from rankframe._utils.threads import map_in_threads
from rankframe.loris.model_selection.hyperparameters import HYPERPARAMETERS
from rankframe.loris.model_selection.row_weights import RowDispersionModel, fit_row_dispersion_model
from rankframe.loris.objective.likelihood import Likelihood
from rankframe.loris.objective.penalties import Penalty
from rankframe.loris.objective.timeline import Timeline
from rankframe.loris.solvers import newton
from rankframe.loris.solvers.problem import (
    ColumnParameters,
    Iterate,
    Problem,
    build_column_parameters,
)
from rankframe.loris.solvers.rows import predict_link_scale, resolve_row_parameters

# In a smaller fit, threads mostly wait for the global interpreter lock.
MIN_PARALLEL_CELLS = 12_000
# A loose tolerance suffices, because the suboptimality is about the square of the duality gap.
FOLD_TOL = 3e-2
FOLD_MAX_ITER = 60
INVERSE_GOLDEN_RATIO = 0.618033988749895

type FoldScorer = Callable[[Problem, Penalty, Iterate], Array]
"""Maps a fold's convex fit to the total of `sum_held_out_losses` over its blocks."""


@dataclass(frozen=True)
class Fold:
    problem: Problem
    """The training cells. The blocks' `held_out_weights` mark the validation cells."""
    dispersion_model: RowDispersionModel | None


@dataclass(frozen=True)
class Trial:
    """One setting of the penalties, fitted on each fold of the search."""

    penalty: Penalty
    """On the scale of a fold. See the scale factors of `Folds`."""
    iterates: Sequence[Iterate]
    deviance: float
    """The mean deviance of the held-out cells."""
    held_out_count: int
    column_losses: Array
    """Half the deviance of each column's held-out cells, shape `(n_columns,)`."""

    @property
    def rank(self) -> int:
        return max(iterate.rank for iterate in self.iterates)


class Folds:
    """The folds of a problem, each built on first use."""

    def __init__(
        self,
        full_problem: Problem,
        timeline: Timeline | None,
        seed: int,
        should_weight_rows: bool,
        scorer: FoldScorer,
    ) -> None:
        self.full_problem = full_problem
        self.timeline = timeline
        self.scorer = scorer
        # If the convex fit only initialises another model, its penalties matter less.
        self.is_warm_start = scorer is not score_convex_fit
        self._seed = seed
        self._should_weight_rows = should_weight_rows
        self._folds: dict[int, Fold] = {}

    def __getitem__(self, index: int) -> Fold:
        if index not in self._folds:
            self._folds[index] = self._build_fold(index)
        return self._folds[index]

    @cached_property
    def subsampled_problem(self) -> Problem:
        """The problem that the folds partition: a sample of the blocks, if the table is tall."""
        problem = self.full_problem
        if self.is_warm_start:
            cell_count = HYPERPARAMETERS.warm_start_subsample_cells
        else:
            cell_count = HYPERPARAMETERS.subsample_cells
        min_row_count = HYPERPARAMETERS.min_subsample_rows_per_column * problem.n_columns
        fraction = max(cell_count / problem.totals.cell_count, min_row_count / problem.n_rows)
        if fraction >= HYPERPARAMETERS.max_subsample_fraction:
            return problem
        return replace(problem, blocks=problem.blocks.derive(_sample_block, None, fraction))

    @property
    def search_fold_count(self) -> int:
        """The number of folds that a trial fits."""
        if self.is_warm_start:
            target_cells = HYPERPARAMETERS.warm_start_target_held_out_cells
        else:
            target_cells = HYPERPARAMETERS.target_held_out_cells
        fold_count = HYPERPARAMETERS.fold_count
        required_count = np.ceil(fold_count * target_cells / self.full_problem.totals.cell_count)
        return int(min(fold_count, required_count))

    @property
    def subsample_scale_factor(self) -> float:
        """The ratio of the noise in the full table's sums to that in the subsample's."""
        return float(np.sqrt(self.full_problem.n_rows / self.subsampled_problem.n_rows))

    @property
    def interaction_scale_factor(self) -> float:
        """The ratio of the full table's best interaction penalty to a fold's.

        The singular values of the noise grow with the square root of the number of cells. On
        counts the penalty acts more as a prior, so it is not scaled for the held-out cells.
        """
        if self.subsampled_problem.likelihood.is_count_table:
            return self.subsample_scale_factor
        fold_count = HYPERPARAMETERS.fold_count
        return self.subsample_scale_factor * (fold_count / (fold_count - 1)) ** 0.5

    @cached_property
    def _year_quantiles(self) -> Array | None:
        """The rank of each column's year among the distinct years, scaled to [0, 1)."""
        if self.timeline is None:
            return None
        years, year_ranks = np.unique(self.timeline.years, return_inverse=True)
        return year_ranks / len(years)

    def _build_fold(self, index: int) -> Fold:
        problem = self.subsampled_problem
        variable_ids = problem.likelihood.get_variable_ids()
        blocks = problem.blocks.derive(
            _mask_held_out_cells, None, index, self._seed, variable_ids, self._year_quantiles
        )
        problem = replace(problem, blocks=blocks)
        if not problem.likelihood.is_count_table:
            return Fold(problem, None)
        # Each fold fits its dispersion model, or the held-out counts would leak into the weights.
        dispersion_model = fit_row_dispersion_model(
            problem, self.timeline, self._should_weight_rows
        )
        return Fold(dispersion_model.weight_problem(problem), dispersion_model)

    def run_trial(self, penalty: Penalty, warm_start: Trial | None, scorer: FoldScorer) -> Trial:
        starts = () if warm_start is None else warm_start.iterates
        iterates = self.fit_folds(penalty, starts, self.search_fold_count)
        return self.score_iterates(penalty, iterates, scorer)

    def fit_folds(
        self, penalty: Penalty, starts: Sequence[Iterate], fold_count: int
    ) -> list[Iterate]:
        """Fit the first `fold_count` folds. `starts` holds their warm starts, or is empty."""

        def fit_fold(index: int) -> Iterate:
            solution = newton.solve_newton(
                self[index].problem,
                penalty,
                starts[index] if starts else None,
                tol=FOLD_TOL,
                max_iter=FOLD_MAX_ITER,
                should_certify=False,
            )
            return solution.iterate

        return self._map_folds(fit_fold, fold_count)

    def score_iterates(
        self, penalty: Penalty, iterates: Sequence[Iterate], scorer: FoldScorer
    ) -> Trial:
        """Score one iterate for each fold on that fold's held-out cells."""

        def score_fold(index: int) -> Array:
            return scorer(self[index].problem, penalty, iterates[index])

        column_losses, column_counts = add_sums(self._map_folds(score_fold, len(iterates)))
        # The one-hot columns of a categorical variable count as one cell.
        variable_ids = np.unique(self.subsampled_problem.likelihood.get_variable_ids())
        held_out_count = int(column_counts[variable_ids].sum())
        deviance = float(divide_or_default(2 * max(column_losses.sum(), 0), held_out_count))
        return Trial(penalty, iterates, deviance, held_out_count, column_losses)

    def _map_folds[T](self, function: Callable[[int], T], fold_count: int) -> list[T]:
        """Call `function(fold_index)`, in parallel if a fold has too few blocks for the threads."""
        problem = self.subsampled_problem
        # A row feature costs about a tenth of a cell.
        cost = problem.totals.cell_count + problem.n_rows * problem.design.n_row_features / 10
        has_few_blocks = (
            isinstance(problem.blocks, LocalBlocks) and len(problem.blocks.blocks) <= fold_count
        )
        if has_few_blocks and cost > MIN_PARALLEL_CELLS:
            return map_in_threads(function, range(fold_count))
        return [function(index) for index in range(fold_count)]


def sum_held_out_losses(block: Block, likelihood: Likelihood, link_values: Array) -> Array:
    """Return each column's half deviance and number of held-out cells, shape `(2, n_columns)`."""
    assert block.held_out_weights is not None
    layout = block.layout
    weights = likelihood.apply_column_weights(layout, block.held_out_weights)
    loss = likelihood.compute_terms(layout, block.values, link_values, weights).loss
    half_deviances = likelihood.compute_half_deviances(layout, block.values, loss, weights)
    return np.array([half_deviances, layout.sum_by_column(block.held_out_weights > 0)])


def score_convex_fit(problem: Problem, penalty: Penalty, iterate: Iterate) -> Array:
    """The `FoldScorer` that scores the predictions of the convex fit itself."""
    parameters = build_column_parameters(problem, penalty, iterate)
    _, sums = problem.blocks.map(_score_block, iterate.row_parameters, parameters)
    return sums


def _score_block(
    block: Block, row_parameters: Array | None, parameters: ColumnParameters
) -> tuple[None, Array]:
    row_parameters = resolve_row_parameters(block, row_parameters, parameters)
    link_values = predict_link_scale(block, row_parameters, parameters)
    return None, sum_held_out_losses(block, parameters.likelihood, link_values)


def _mask_held_out_cells(
    block: Block,
    _: None,
    fold_index: int,
    seed: int,
    variable_ids: Array,
    year_quantiles: Array | None,
) -> Block:
    """Hold out one fold: random cells or, for some rows of a time series, consecutive years.

    The assignment hashes the row and variable indices, so it does not depend on the blocks.
    """
    layout = block.layout
    row_indices = np.arange(layout.n_rows) + block.first_row
    row_keys = layout.broadcast_rows(row_indices * len(variable_ids))
    uniforms = hash_to_uniform(row_keys + layout.broadcast_columns(variable_ids), seed)
    if year_quantiles is not None:
        row_shifts = layout.broadcast_rows(hash_to_uniform(row_indices, seed + 1))
        shifted_quantiles = (layout.broadcast_columns(year_quantiles) + row_shifts) % 1
        has_gap = hash_to_uniform(row_indices, seed + 2) < HYPERPARAMETERS.gap_row_fraction
        uniforms = np.where(layout.broadcast_rows(has_gap), shifted_quantiles, uniforms)
    is_held_out = (uniforms * HYPERPARAMETERS.fold_count).astype(np.int8) == fold_index
    # A row without training cells would test a prediction that the full fit never has to make.
    has_training_cells = layout.sum_by_row(block.weights * ~is_held_out) > 0
    is_held_out &= layout.broadcast_rows(has_training_cells)
    return replace(
        block, weights=block.weights * ~is_held_out, held_out_weights=block.weights * is_held_out
    )


def _sample_block(block: Block, _: None, fraction: float) -> Block | None:
    # The golden ratio's low-discrepancy sequence distributes the sample evenly over the table.
    block_index = block.first_row / block.layout.n_rows
    return block if block_index * INVERSE_GOLDEN_RATIO % 1 < fraction else None
