"""The LORIS problem, its iterates, and the result of a solver."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Block, Blocks
from rankframe._linalg.storage import DenseLayout
from rankframe.loris.objective.design import BasisCoefficients, Design
from rankframe.loris.objective.likelihood import Likelihood
from rankframe.loris.objective.penalties import ElasticNet, Penalty

# An initial column mean is shrunk towards its family's mean with the weight of this many cells.
INITIAL_PRIOR_CELLS = 0.1
# Unpenalised effects start at the observed mean. This weight only keeps its link finite.
NEGLIGIBLE_PRIOR_WEIGHT = 1e-13


class ObservedTotals(NamedTuple):
    """Totals over the observed cells. The arrays are weighted sums, shape `(n_columns,)`."""

    row_count: int
    cell_count: int
    dense_row_count: int
    """The number of rows in blocks with dense storage."""
    loss_constant: float
    """The part of the loss that does not depend on X."""
    loss_resolution: float
    """The loss below which rounding error dominates."""
    weight_sums: Array
    value_sums: Array
    offset_sums: Array | float


@dataclass(frozen=True)
class Problem:
    """The data, their families and the design of the effects."""

    blocks: Blocks
    likelihood: Likelihood
    design: Design

    @cached_property
    def totals(self) -> ObservedTotals:
        _, totals = self.blocks.map(_sum_observed_cells, None, self.likelihood)
        return totals

    @property
    def n_rows(self) -> int:
        return self.totals.row_count

    @property
    def n_columns(self) -> int:
        return self.design.n_columns

    def compute_objective_scale(self, objective: float) -> float:
        """Return the denominator of a relative gap: `objective`, floored at the rounding level."""
        return max(objective, self.totals.loss_resolution, 1e-300)


def _sum_observed_cells(
    block: Block, _: None, likelihood: Likelihood
) -> tuple[None, ObservedTotals]:
    layout = block.layout
    weights = likelihood.apply_column_weights(layout, block.weights)
    resolutions = likelihood.apply(
        layout, lambda family, values: family.compute_loss_resolution(values), block.values
    )
    loss_constant = 0.0
    if not likelihood.is_quadratic:
        loss_constant = float(np.vdot(weights, likelihood.compute_constant(layout, block.values)))
    return None, ObservedTotals(
        row_count=layout.n_rows,
        cell_count=int(np.count_nonzero(block.weights)),
        dense_row_count=layout.n_rows if isinstance(layout, DenseLayout) else 0,
        loss_constant=loss_constant,
        loss_resolution=float(np.vdot(weights, resolutions)),
        weight_sums=layout.sum_by_column(weights),
        value_sums=layout.sum_by_column(weights * block.values),
        offset_sums=0.0 if block.offset is None else layout.sum_by_column(weights * block.offset),
    )


@dataclass(frozen=True)
class Iterate:
    """The values of all parameters. The row parameters [U, a] are stored with their blocks."""

    effects: Array
    """[intercept, column effects, alpha], shape `(design.size,)`."""
    loadings: Array
    """The loadings V, shape `(n_columns, rank)`."""
    row_parameters: Any = None
    """The opaque handle to [U, a] that `Blocks.map` returns. None makes each block fit its rows."""
    row_transform: Array | None = None
    """A pending linear map: the current row parameters are [U, a, 1] @ `row_transform`."""

    @property
    def rank(self) -> int:
        return self.loadings.shape[1]


@dataclass(frozen=True)
class ColumnParameters:
    """Everything that a block needs to fit its rows, including rows outside the training data."""

    likelihood: Likelihood
    basis: BasisCoefficients
    loadings: Array
    """The loadings V, shape `(n_columns, rank)`."""
    ridge: float
    """The l2 penalty on the row scores U, which equals the interaction penalty."""
    row_penalty: ElasticNet | None
    """The penalty on the row effects, or None if the model has none."""
    row_transform: Array | None = None
    """As in `Iterate`."""

    @property
    def rank(self) -> int:
        return self.loadings.shape[1]


@dataclass(frozen=True)
class Solution:
    iterate: Iterate
    objective: float
    duality_gap: float
    """An upper bound on (objective - optimum) / objective."""
    converged: bool
    row_moments: Array
    """The Gram matrix of [U, a, 1], shape `(rank + 2, rank + 2)`."""
    objective_history: list[float] = field(default_factory=list)
    """The objective at the start of each iteration."""


def build_column_parameters(
    problem: Problem, penalty: Penalty, iterate: Iterate
) -> ColumnParameters:
    return ColumnParameters(
        likelihood=problem.likelihood,
        basis=problem.design.expand_effects(iterate.effects),
        loadings=iterate.loadings,
        ridge=penalty.interaction if iterate.rank else 0.0,
        row_penalty=penalty.rows,
        row_transform=iterate.row_transform,
    )


def build_initial_iterate(problem: Problem, penalty: Penalty) -> Iterate:
    """Build the iterate of rank 0 whose intercept and column effects match the observed means."""
    column_intercepts = _estimate_column_intercepts(problem, penalty.columns)
    effects = np.zeros(problem.design.size)
    if penalty.has_intercept:
        effects[0] = np.median(column_intercepts)
    if penalty.columns is not None:
        effects[problem.design.columns] = column_intercepts - effects[0]
    return Iterate(effects, np.zeros((problem.n_columns, 0)))


def _estimate_column_intercepts(problem: Problem, column_penalty: ElasticNet | None) -> Array:
    """Return the link of each column's mean, minus its mean offset.

    Without column effects, all columns of a family use the family's mean.
    """
    totals = problem.totals
    is_unpenalized = column_penalty is not None and column_penalty.is_unpenalized
    prior_cells = NEGLIGIBLE_PRIOR_WEIGHT if is_unpenalized else INITIAL_PRIOR_CELLS
    prior_weight = prior_cells * divide_or_default(totals.weight_sums.sum(), totals.cell_count, 1.0)
    intercepts = np.zeros(problem.n_columns)
    for family, columns in problem.likelihood.family_slices:
        value_sums = totals.value_sums[columns]
        weight_sums = totals.weight_sums[columns]
        family_mean = divide_or_default(value_sums.sum(), weight_sums.sum(), 0.5)
        if column_penalty is None:
            means = np.full(len(weight_sums), family_mean)
        else:
            means = (value_sums + prior_weight * family_mean) / (weight_sums + prior_weight)
        intercepts[columns] = family.link(means)
    return intercepts - divide_or_default(totals.offset_sums, totals.weight_sums)
