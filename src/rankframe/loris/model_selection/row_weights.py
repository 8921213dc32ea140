"""Quasi-Poisson row weights, from each site's dispersion around the site + year model.

In a table of counts, the rows are sites and the columns are years.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Block
from rankframe.loris.model_selection.hyperparameters import HYPERPARAMETERS
from rankframe.loris.objective.families import Poisson
from rankframe.loris.objective.likelihood import Likelihood
from rankframe.loris.objective.penalties import ElasticNet, Penalty
from rankframe.loris.objective.timeline import Timeline
from rankframe.loris.solvers import newton
from rankframe.loris.solvers.problem import ColumnParameters, Problem, build_column_parameters
from rankframe.loris.solvers.rows import predict_link_scale

# The relative duality gap of the site + year model.
SITE_YEAR_TOL = 0.1


class SiteYearBlockFit:
    """The maximum likelihood fit of a block's site effects, at fixed year effects.

    Attributes:
        counts: The cell array of the counts, with 0 where they are missing.
        means: The cell array of the fitted counts.
        residual_df: Each site's residual degrees of freedom, which are 0 if all its counts are 0.
        dispersion_scales: Each site's prior dispersion, relative to that of a site with mean 0.
    """

    def __init__(self, block: Block, year_parameters: ColumnParameters) -> None:
        layout = block.layout
        observed_mask = block.weights > 0
        self._layout = layout
        self.counts = block.values * observed_mask
        zero_effects = np.zeros((layout.n_rows, 1))
        year_profile = Poisson().mean(predict_link_scale(block, zero_effects, year_parameters))
        visit_counts = layout.sum_by_row(observed_mask)
        site_totals = layout.sum_by_row(self.counts)
        profile_totals = layout.sum_by_row(year_profile * observed_mask)
        site_multipliers = divide_or_default(site_totals, profile_totals)
        self.means = year_profile * layout.broadcast_rows(site_multipliers)
        self.residual_df = np.maximum(visit_counts - 1, 0) * (site_totals > 0)
        mean_counts = (site_totals + 0.5) / np.maximum(visit_counts, 1)
        self.dispersion_scales = (1 + mean_counts) ** HYPERPARAMETERS.row_dispersion_power

    @cached_property
    def deviances(self) -> Array:
        """Each site's Poisson deviance."""
        # A site's fitted counts sum to its observed ones, so the linear terms cancel.
        log_ratios = Poisson().link(self.counts) - Poisson().link(self.means)
        return np.maximum(2 * self._layout.sum_by_row(self.counts * log_ratios), 0)

    def estimate_dispersions(self, base_dispersion: float) -> Array:
        """Shrink each site's deviance per degree of freedom towards its prior dispersion."""
        prior_df = HYPERPARAMETERS.row_dispersion_prior_df
        prior_deviances = prior_df * base_dispersion * self.dispersion_scales
        dispersions = (prior_deviances + self.deviances) / (prior_df + self.residual_df)
        return np.maximum(dispersions, HYPERPARAMETERS.min_row_dispersion)


@dataclass(frozen=True)
class RowDispersionModel:
    """The year effects of the site + year model, and the prior of the sites' dispersions."""

    column_parameters: ColumnParameters
    base_dispersion: float
    """The prior dispersion of a site with a mean count near 0."""
    mean_dispersion: float
    """A robust mean of the sites' dispersions."""
    should_weight_rows: bool
    """Whether each site's loss is divided by its dispersion, so that no site dominates the fit."""

    def weight_block(self, block: Block, _: None = None) -> Block:
        if not self.should_weight_rows:
            return block
        site_fit = SiteYearBlockFit(block, self.column_parameters)
        dispersions = site_fit.estimate_dispersions(self.base_dispersion)
        row_weights = block.layout.broadcast_rows(1 / dispersions)
        held_out_weights = None
        if block.held_out_weights is not None:
            held_out_weights = block.held_out_weights * row_weights
        return replace(
            block,
            weights=block.weights * row_weights,
            held_out_weights=held_out_weights,
            original_weights=block.weights,
        )

    def weight_problem(self, problem: Problem) -> Problem:
        if not self.should_weight_rows:
            return problem
        return replace(problem, blocks=problem.blocks.derive(self.weight_block, None))


def fit_row_dispersion_model(
    problem: Problem, timeline: Timeline | None, should_weight_rows: bool
) -> RowDispersionModel:
    year_parameters = _fit_year_effects(problem, timeline)
    _, (total_df, *log_sums) = problem.blocks.map(_sum_log_dispersions, None, year_parameters)
    geometric_mean, mean_scale = np.exp(divide_or_default(log_sums, total_df)).tolist()
    mean_dispersion = HYPERPARAMETERS.geometric_mean_correction * geometric_mean
    return RowDispersionModel(
        column_parameters=year_parameters,
        base_dispersion=mean_dispersion / mean_scale,
        mean_dispersion=mean_dispersion,
        should_weight_rows=should_weight_rows,
    )


def _fit_year_effects(problem: Problem, timeline: Timeline | None) -> ColumnParameters:
    """Fit the Poisson site + year model, and return its parameters without the site effects."""
    likelihood = Likelihood(((Poisson(), slice(0, problem.n_columns)),))
    # Replacing an equal likelihood would discard the problem's cached totals.
    if problem.likelihood != likelihood:
        problem = replace(problem, likelihood=likelihood)
    if timeline is None:
        year_penalty = ElasticNet(HYPERPARAMETERS.year_ridge)
    else:
        precision = timeline.build_precision()
        year_penalty = ElasticNet(HYPERPARAMETERS.smooth_year_ridge, precision=precision)
    # The huge finite alpha penalty holds the covariate effects at 0, where inf * 0 would be NaN.
    penalty = Penalty(
        interaction=np.inf,
        alpha=1e300,
        rows=ElasticNet(HYPERPARAMETERS.site_ridge),
        columns=year_penalty,
    )
    solution = newton.solve_newton(problem, penalty, tol=SITE_YEAR_TOL, should_certify=False)
    return replace(build_column_parameters(problem, penalty, solution.iterate), row_penalty=None)


def _sum_log_dispersions(
    block: Block, _: None, year_parameters: ColumnParameters
) -> tuple[None, Array]:
    """Sum the sites' df, and the df-weighted logs of their dispersions and of their scales."""
    site_fit = SiteYearBlockFit(block, year_parameters)
    residual_df = site_fit.residual_df
    dispersions = divide_or_default(site_fit.deviances, residual_df)
    log_dispersions = np.log(dispersions + HYPERPARAMETERS.log_dispersion_offset)
    log_scales = np.log(site_fit.dispersion_scales)
    return None, np.array(
        [residual_df.sum(), residual_df @ log_dispersions, residual_df @ log_scales]
    )
