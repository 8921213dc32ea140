"""Replicates of the convex fit's column parameters, by the Bayesian bootstrap of its rows."""

from dataclasses import dataclass, replace

import numpy as np

from rankframe._linalg.arrays import Array, hash_to_uniform
from rankframe._linalg.blocks import Block
from rankframe._linalg.linear_systems import compute_covariance_root
from rankframe.impute.convex.hyperparameters import HYPERPARAMETERS
from rankframe.impute.convex.row_posterior import Dispersion
from rankframe.loris.model_selection.convex_fit import ConvexFit
from rankframe.loris.solvers import newton
from rankframe.loris.solvers.problem import ColumnParameters, Iterate, build_column_parameters


@dataclass(frozen=True)
class BootstrapReplicate:
    column_parameters: ColumnParameters
    alpha: Array
    """The effects under the l1 penalty."""


def fit_bootstrap_replicate(
    convex_fit: ConvexFit, dispersion: Dispersion, rng: np.random.Generator
) -> BootstrapReplicate:
    """Minimise the objective again with random row weights, starting from the optimum."""
    problem = convex_fit.problem
    penalty = convex_fit.penalty
    optimum = convex_fit.solution.iterate
    # The prior means enter as an offset, so the solver finds the effects' distance from them.
    prior_means = _draw_prior_means(convex_fit, dispersion, rng)
    blocks = problem.blocks.derive(_reweight_block, None, int(rng.integers(2**31)), prior_means)
    shift = np.zeros(problem.design.size)
    shift[problem.design.columns] = prior_means
    iterate = newton.solve_newton(
        replace(problem, blocks=blocks),
        penalty,
        Iterate(optimum.effects - shift, optimum.loadings),
        tol=HYPERPARAMETERS.tol,
        max_iter=HYPERPARAMETERS.max_iter,
        should_certify=False,
    ).iterate
    effects = iterate.effects + shift
    column_parameters = build_column_parameters(
        problem, penalty, Iterate(effects, iterate.loadings)
    )
    return BootstrapReplicate(column_parameters, effects[problem.design.alpha_slice])


def _reweight_block(block: Block, _: None, seed: int, prior_means: Array) -> Block:
    layout = block.layout
    row_indices = block.first_row + np.arange(layout.n_rows)
    exponential_weights = -np.log1p(-hash_to_uniform(row_indices, seed))
    offset = np.zeros(layout.shape) if block.offset is None else block.offset
    return replace(
        block,
        weights=block.weights * layout.broadcast_rows(exponential_weights),
        offset=offset + layout.broadcast_columns(prior_means),
    )


def _draw_prior_means(
    convex_fit: ConvexFit, dispersion: Dispersion, rng: np.random.Generator
) -> Array:
    """Draw column effects from the prior that their ridge penalty represents.

    Shrinking towards this draw, and not towards 0, gives a column with few or no observed cells
    its posterior variance, which no reweighting of rows would show.
    """
    penalty = convex_fit.penalty.columns
    column_count = convex_fit.problem.n_columns
    if penalty is None or not penalty.ridge:
        return np.zeros(column_count)
    normals = rng.standard_normal(column_count) * np.sqrt(dispersion.weighted_mean / penalty.ridge)
    timeline = convex_fit.config.timeline
    if penalty.precision is None or timeline is None:
        return normals
    # The level, the trend and the months' effects are practically unpenalised, and get no draw.
    return compute_covariance_root(timeline.build_covariance(1.0, 1.0, 0.0)) @ normals
