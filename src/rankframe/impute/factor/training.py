"""Training of the factor model by variational Bayes, starting from a convex fit.

The nuclear norm finds the interaction's subspace, but shrinks every component by the same amount.
Here each component has an estimated variance and each column an estimated dispersion, so strong
components are hardly shrunk and those of pure noise vanish.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Block, Task
from rankframe._utils.memory import require_memory
from rankframe.impute.factor.column_updates import (
    ColumnSums,
    estimate_dispersion,
    estimate_overdispersion,
    standardize_components,
    update_column_posteriors,
)
from rankframe.impute.factor.hyperparameters import HYPERPARAMETERS
from rankframe.impute.factor.posterior import COLUMN_EFFECT, FactorParameters, FactorPosterior
from rankframe.loris.objective.penalties import Penalty
from rankframe.loris.solvers.problem import (
    ColumnParameters,
    Iterate,
    Problem,
    build_column_parameters,
)
from rankframe.loris.solvers.rows import (
    append_ones_column,
    predict_link_scale,
    resolve_row_parameters,
)

# The factor model is selected only if the columns' packed covariances have at most this size.
MAX_COVARIANCE_ENTRIES = 15_000_000
# A sweep holds about this many unpacked copies of them.
COVARIANCE_COPY_COUNT = 5


def can_fit_factor_model(point: Iterate) -> bool:
    """Whether the columns' posterior covariances are small enough at this convex fit's rank."""
    return len(point.loadings) * point.rank**2 / 2 <= MAX_COVARIANCE_ENTRIES


def update_row_posterior(
    block: Block, means: Array | None, model: FactorParameters, rotation: Array
) -> FactorPosterior:
    """Take one Newton step from the previous `means`, which `rotation` maps to the current basis.

    Without `means`, solve from the prior.
    """
    if means is None:
        return FactorPosterior(block, model)
    posterior = FactorPosterior(block, model, means @ rotation)
    posterior.take_newton_step()
    return posterior


def _sweep_block(
    block: Block, means: Array | None, model: FactorParameters, rotation: Array
) -> tuple[Array, ColumnSums]:
    posterior = update_row_posterior(block, means, model, rotation)
    return posterior.means, ColumnSums.from_posterior(posterior)


class _ConvexSums(NamedTuple):
    row_moments: Array
    """The outer products of [u, a, 1], summed over the non-empty rows."""
    deviances: Array
    """By column, as is `cell_counts`."""
    cell_counts: Array
    weight_sum: float


def _summarize_convex_block(
    block: Block, rows: Array | None, model: ColumnParameters
) -> tuple[Array, _ConvexSums]:
    """Return the rows' [u, a, 1] in the convex fit, and the sums that initialise the model."""
    layout = block.layout
    likelihood = model.likelihood
    rows = resolve_row_parameters(block, rows, model)
    observed_mask = block.weights > 0
    weights = likelihood.apply_column_weights(layout, observed_mask)
    link = predict_link_scale(block, rows, model)
    loss = likelihood.compute_terms(layout, block.values, link, weights).loss
    half_deviances = likelihood.compute_half_deviances(layout, block.values, loss, weights)
    means = append_ones_column(rows)
    nonempty_means = means[~block.is_empty_row]
    return means, _ConvexSums(
        row_moments=nonempty_means.T @ nonempty_means,
        deviances=np.maximum(2 * half_deviances, 0),
        cell_counts=layout.sum_by_column(observed_mask),
        weight_sum=float(block.weights.sum()),
    )


class FactorTrainer:
    """Coordinate ascent. Each sweep updates the rows, then the columns and their dispersions."""

    model: FactorParameters

    def __init__(self, problem: Problem, penalty: Penalty, point: Iterate) -> None:
        require_memory(
            COVARIANCE_COPY_COUNT * 8.0 * problem.n_columns * (point.rank + 2) ** 2,
            f"The factor model of {problem.n_columns:,} columns at rank {point.rank}",
            "Increase interaction_penalty to obtain a lower rank.",
        )
        self._problem = problem
        self._penalty = penalty
        likelihood = problem.likelihood
        self._has_dispersion = likelihood.get_column_mask(lambda family: family.has_dispersion)
        self._is_poisson = likelihood.get_column_mask(
            lambda family: family.is_count and not family.has_size
        )
        convex = build_column_parameters(problem, penalty, point)
        self._row_means, sums = problem.blocks.map(
            _summarize_convex_block, point.row_parameters, convex
        )
        dispersion = self._estimate_initial_dispersion(sums)
        self._min_dispersion = HYPERPARAMETERS.min_relative_dispersion * dispersion
        self._residual_sums = np.zeros(problem.n_columns)
        self.model = self._build_initial_model(convex, point, dispersion)

        # The penalties correspond to prior variances, which the shrunken row parameters understate.
        row_ridge = 0 if penalty.rows is None else penalty.rows.ridge
        ridges = np.r_[np.full(point.rank, convex.ridge), row_ridge, 0]
        cell_count = max(sums.cell_counts.sum(), 1)
        loss_scale = np.median(self.model.dispersion) * sums.weight_sum / cell_count
        row_count = sums.row_moments[COLUMN_EFFECT, COLUMN_EFFECT]
        prior_moments = np.diag(divide_or_default(loss_scale * row_count, ridges))
        self.model, self._rotation = standardize_components(
            self.model, penalty, sums.row_moments + prior_moments
        )

    def _estimate_initial_dispersion(self, sums: _ConvexSums) -> Array:
        """Return each column's mean deviance, shrunk towards the pooled one."""
        pooled = divide_or_default(
            sums.deviances @ self._has_dispersion, sums.cell_counts @ self._has_dispersion
        )
        prior_count = HYPERPARAMETERS.dispersion_prior_count
        return (sums.deviances + prior_count * (pooled or 1.0)) / (sums.cell_counts + prior_count)

    def _build_initial_model(
        self, convex: ColumnParameters, point: Iterate, dispersion: Array
    ) -> FactorParameters:
        # The column effects move from the fixed coefficients of the constant feature to [v, 1, b].
        column_effects = point.effects[self._problem.design.columns]
        by_column = convex.basis.by_column.copy()
        by_column[:, 0] -= column_effects
        column_count = len(column_effects)
        packed_size = (point.rank + 2) * (point.rank + 3) // 2
        return FactorParameters(
            likelihood=self._problem.likelihood,
            basis=replace(convex.basis, by_column=by_column),
            column_means=np.c_[point.loadings, np.ones(column_count), column_effects],
            column_covariances=np.zeros((column_count, packed_size)),
            row_effect_precision=np.inf,
            dispersion=np.where(self._has_dispersion, dispersion, 1),
            overdispersion=np.where(self._is_poisson, HYPERPARAMETERS.initial_overdispersion, 0),
        )

    def map_blocks[S](self, task: Task[S]) -> tuple[Any, S]:
        """Run `task` on every block, with the arguments of `update_row_posterior`."""
        return self._problem.blocks.map(task, self._row_means, self.model, self._rotation)

    def sweep(self) -> float:
        """Make one pass. Return the mean relative change of the columns' residual sums."""
        self._row_means, sums = self.map_blocks(_sweep_block)
        previous_sums = self._residual_sums
        self._residual_sums = sums.squared_residuals * self.model.dispersion + self._min_dispersion
        model = update_column_posteriors(self.model, self._penalty, sums)
        if self._has_dispersion.any():
            estimates = estimate_dispersion(model.dispersion, self._has_dispersion, sums)
            estimates = np.maximum(estimates, self._min_dispersion)
            model = replace(model, dispersion=np.where(self._has_dispersion, estimates, 1))
        if sums.overdispersion_sums is not None:
            overdispersion = estimate_overdispersion(model.overdispersion, self._is_poisson, sums)
            model = replace(model, overdispersion=overdispersion)
        self.model, self._rotation = standardize_components(
            model, self._penalty, model.unpack(sums.row_second_moments)
        )
        changes = np.abs(previous_sums / self._residual_sums - 1)
        return float(np.average(changes, weights=sums.residual_df + 1e-99))

    def fit(self, *, should_stop_early: bool) -> FactorParameters:
        """Sweep until convergence. Stopping early suffices where another model refines the fit."""
        max_sweeps = HYPERPARAMETERS.max_sweeps
        if should_stop_early:
            max_sweeps = HYPERPARAMETERS.early_stopping_sweeps
        for _ in range(max_sweeps):
            if self.sweep() < HYPERPARAMETERS.sweep_tolerance:
                break
        return self.model
