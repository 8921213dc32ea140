"""Multiple imputation from the factor model alone, for wide or mostly missing tables.

The columns' and the rows' parameters are drawn from their posteriors. Categories and counts are
then drawn from their families. No family has the shape of real continuous data, so a continuous
cell takes the residual of an observed cell with a similar mean: a local residual draw.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block
from rankframe._linalg.linear_systems import compute_covariance_root
from rankframe._linalg.storage import get_cell_indices
from rankframe.impute.empirical_support import (
    EmpiricalSupport,
    compute_extrapolation_margin,
    search_within_pools,
)
from rankframe.impute.factor.hyperparameters import HYPERPARAMETERS
from rankframe.impute.factor.posterior import FactorParameters, FactorPosterior
from rankframe.loris.objective.families import draw_poisson
from rankframe.loris.solvers.problem import Problem

# In a larger table, the donors are a random sample of about this many cells.
MAX_DONOR_CELLS = 1_000_000
NO_POOL = -1


class _DonorCells(NamedTuple):
    column_indices: Array
    means: Array
    """One posterior draw of each cell's mean."""
    values: Array


def _get_continuous_column_mask(model: FactorParameters) -> Array:
    return model.likelihood.get_column_mask(lambda family: family.has_dispersion)


def _sample_donor_cells(
    block: Block, _: None, model: FactorParameters, fraction: float, seed: int
) -> tuple[None, list[_DonorCells]]:
    """Sample `fraction` of the block's observed continuous cells."""
    layout = block.layout
    posterior = FactorPosterior(block, model)
    rng = np.random.default_rng([seed, block.first_row])
    deviations = np.sqrt(np.maximum(posterior.variances, 0))
    link = posterior.predict_link_scale() + deviations * rng.standard_normal(layout.shape)
    is_continuous = layout.broadcast_columns(_get_continuous_column_mask(model))
    is_donor = (block.weights > 0) & (rng.random(layout.shape) < fraction) & is_continuous
    column_indices = get_cell_indices(layout)[1]
    means = model.likelihood.mean(layout, link)
    return None, [_DonorCells(column_indices[is_donor], means[is_donor], block.values[is_donor])]


@dataclass(frozen=True)
class _DonorPools:
    """Observed cells, sorted by pool and then by mean."""

    means: Array
    residuals: Array
    pool_starts: Array
    residual_stds: Array
    """By pool."""
    support: EmpiricalSupport

    @classmethod
    def from_cells(cls, pool_indices: Array, means: Array, values: Array) -> Self:
        order = np.lexsort([means, pool_indices])
        pool_indices = pool_indices[order]
        means = means[order]
        values = values[order]
        residuals = values - means
        pool_sizes = np.bincount(pool_indices)
        pool_starts = np.r_[0, pool_sizes.cumsum()]
        mean_residuals = np.bincount(pool_indices, residuals) / pool_sizes
        centred = residuals - mean_residuals[pool_indices]
        residual_stds = np.sqrt(np.bincount(pool_indices, centred**2) / pool_sizes)
        support = EmpiricalSupport.from_values(values, pool_starts)
        return cls(means, residuals, pool_starts, residual_stds, support)

    def draw(self, pool_indices: Array, means: Array, rng: np.random.Generator) -> Array:
        """Add to each mean the residual of a random donor from a window of its pool around it."""
        starts = self.pool_starts[pool_indices]
        stops = self.pool_starts[pool_indices + 1]
        window_sizes = np.minimum(HYPERPARAMETERS.nearest_donor_count, stops - starts)
        centres = search_within_pools(self.means, self.pool_starts, pool_indices, means)
        window_starts = np.clip(centres - window_sizes // 2, starts, stops - window_sizes)
        samples = means + self.residuals[window_starts + rng.integers(window_sizes)]
        extrapolation = means - np.clip(means, self.means[starts], self.means[stops - 1])
        residual_stds = self.residual_stds[pool_indices]
        margins = compute_extrapolation_margin(extrapolation, residual_stds)
        return self.support.clip_to_support(samples, residual_stds, margins, pool_indices)


class FactorSampler:
    """Draws from the posterior predictive distribution, for the mask of `requested_columns`.

    Each continuous column has a separate donor pool, unless the columns have a common scale.
    """

    def __init__(
        self,
        problem: Problem,
        model: FactorParameters,
        has_common_scale: bool,
        requested_columns: Array,
        seed: int,
    ) -> None:
        self.model = model
        is_continuous = _get_continuous_column_mask(model)
        self._pools: _DonorPools | None = None
        self._pool_by_column = np.full(len(is_continuous), NO_POOL)
        if not (is_continuous & requested_columns).any():
            return
        fraction = MAX_DONOR_CELLS / problem.totals.cell_count
        _, samples = problem.blocks.map(_sample_donor_cells, None, model, fraction, seed)
        donors = _DonorCells(*map(np.concatenate, zip(*samples, strict=True)))
        if not len(donors.values):
            return
        if has_common_scale:
            pool_indices = np.zeros(len(donors.values), int)
            self._pool_by_column[is_continuous] = 0
        else:
            donor_columns, pool_indices = np.unique(donors.column_indices, return_inverse=True)
            self._pool_by_column[donor_columns] = np.arange(len(donor_columns))
        self._pools = _DonorPools.from_cells(pool_indices, donors.means, donors.values)

    @cached_property
    def _column_covariance_roots(self) -> Array:
        return compute_covariance_root(self.model.unpack(self.model.column_covariances))

    def draw_column_parameters(self, rng: np.random.Generator) -> Array:
        normals = rng.standard_normal((*self.model.column_means.shape, 1))
        return self.model.column_means + (self._column_covariance_roots @ normals)[..., 0]

    def draw_cells(
        self, posterior: FactorPosterior, column_parameters: Array, rng: np.random.Generator
    ) -> Array:
        """Draw the rows' parameters, and then the cell array. Only missing cells are meaningful."""
        model = self.model
        layout = posterior.layout
        normals = rng.standard_normal(posterior.means.shape)
        row_errors = posterior.precision_cholesky.solve(normals, forward=False)
        link = posterior.predict_link_scale(posterior.means + row_errors, column_parameters)
        samples = model.likelihood.draw(layout, link, model.dispersion, rng)
        means = model.likelihood.mean(layout, link)
        overdispersion = np.broadcast_to(layout.broadcast_columns(model.overdispersion), link.shape)
        is_overdispersed = overdispersion > 0
        if is_overdispersed.any():
            inverse_sizes = overdispersion[is_overdispersed]
            rates = rng.gamma(1 / inverse_sizes, means[is_overdispersed] * inverse_sizes)
            samples[is_overdispersed] = draw_poisson(rates, rng)
        if self._pools is not None:
            _, column_indices = get_cell_indices(layout)
            pool_indices = self._pool_by_column[column_indices]
            needs_donor = (posterior.block.weights == 0) & (pool_indices != NO_POOL)
            samples[needs_donor] = self._pools.draw(
                pool_indices[needs_donor], means[needs_donor], rng
            )
        return samples
