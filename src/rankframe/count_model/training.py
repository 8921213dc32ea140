"""Variational training: alternating updates of the sites' posteriors and the global parameters."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Blocks, add_sums
from rankframe.count_model import latent_classes as classes
from rankframe.count_model.design import GlobalEffects, SiteDesign, Sites
from rankframe.count_model.global_effects import (
    GlobalEffectsPosterior,
    NormalEquations,
    build_normal_equations,
    update_global_effects,
)
from rankframe.count_model.hyperparameters import HYPERPARAMETERS
from rankframe.count_model.interaction import ScoreMoments, update_loadings
from rankframe.count_model.model import CountModel
from rankframe.count_model.posterior import SitePosterior
from rankframe.count_model.residuals import ResidualSums

MAX_ITERATIONS = HYPERPARAMETERS.max_iterations
# Up to this many observations, the posteriors are cached between iterations, at about 1 kB each.
MAX_CACHED_OBSERVATIONS = 500_000

type SiteReader = Callable[[Any], Sites]
"""Converts one of the caller's blocks, of whatever type, to its sites."""


class _TableSummary(NamedTuple):
    cell_count: int
    visit_counts: Array
    """By column."""
    root_sums: Array
    """By column, the sum of sqrt(count / exposure)."""
    feature_minima: list[Array]
    """One entry per block."""
    feature_maxima: list[Array]


class _IterationSums(NamedTuple):
    """The sums over sites from which the global parameters are updated."""

    normal_equations: NormalEquations
    score_moments: ScoreMoments
    class_products: Array
    """Of p p', for the visited sites' class probabilities p."""
    class_intercept_scores: Array
    class_intercept_information: Array
    mean_count_sum: float
    weighted_slope_sum: float
    """Of each site's mean count times the slope of the log prior at its intercept."""


def _summarize_block(block: Any, _: None, read_sites: SiteReader) -> tuple[None, _TableSummary]:
    sites = read_sites(block)
    observed_mask = sites.weights > 0
    features = [sites.features[observed_mask.any(axis=1)], sites.visit_features[observed_mask]]
    minima = np.concatenate([matrix.min(axis=0, initial=np.inf) for matrix in features])
    maxima = np.concatenate([matrix.max(axis=0, initial=-np.inf) for matrix in features])
    # Square roots keep one outlier, or one very large site, from determining the initial effects.
    exposure = np.exp(sites.offset) * observed_mask
    roots = np.sqrt(divide_or_default(sites.counts, exposure))
    return None, _TableSummary(
        observed_mask.size, observed_mask.sum(axis=0), roots.sum(axis=0), [minima], [maxima]
    )


def _initialize_model(
    design: SiteDesign, summary: _TableSummary, loadings: Array | None
) -> CountModel:
    design = design.clip_profiles(summary.visit_counts > 0)
    mean_root = (summary.root_sums.sum() + 0.5) / summary.visit_counts.sum()
    # On the log scale, each column starts halfway between its mean and the mean of all columns.
    pseudo_visits = HYPERPARAMETERS.initial_pseudo_visits
    root_sums = summary.root_sums + pseudo_visits * mean_root
    column_effects = np.log(mean_root * root_sums / (summary.visit_counts + pseudo_visits))
    return CountModel(
        design=design,
        effects_posterior=GlobalEffectsPosterior.from_column_effects(design, column_effects),
        feature_bounds=(
            np.min(summary.feature_minima, axis=0),
            np.max(summary.feature_maxima, axis=0),
        ),
        interaction_loadings=np.zeros((design.n_columns, 0)) if loadings is None else loadings,
        n_cells=summary.cell_count,
        class_logits=np.zeros(classes.N_CLASSES),
        class_intercepts=np.zeros(classes.N_CLASSES),
    )


def _compute_iteration_sums(posterior: SitePosterior) -> _IterationSums:
    sites = posterior.sites
    scores = posterior.to_table(posterior.average_over_classes(posterior.score))
    information = posterior.to_table(posterior.compute_linear_responses().scores)
    visit_counts = np.count_nonzero(sites.weights, axis=1)
    mean_counts = divide_or_default(sites.counts.sum(axis=1), visit_counts)
    probabilities = posterior.class_probabilities * (visit_counts > 0)[:, None]

    # These are sites x classes, for the cells that carry the intercepts' prior.
    prior_score = posterior.score[posterior.intercept_indices]
    prior_precision = posterior.precision[posterior.intercept_indices]
    prior_leverage = prior_precision * posterior.variance[posterior.intercept_indices]
    prior_information = prior_precision * (1 - prior_leverage)
    prior_slopes = (probabilities * (prior_score - prior_leverage)).sum(axis=1)
    return _IterationSums(
        normal_equations=build_normal_equations(posterior.model.design, sites, information, scores),
        score_moments=ScoreMoments.from_scores(scores.astype(float)),
        class_products=probabilities.T @ probabilities,
        class_intercept_scores=-(probabilities * prior_score).sum(axis=0),
        class_intercept_information=(probabilities * prior_information).sum(axis=0),
        mean_count_sum=mean_counts.sum(),
        weighted_slope_sum=mean_counts @ prior_slopes,
    )


def _iter_new_posteriors(
    sites: Sites, model: CountModel, iteration_count: int = HYPERPARAMETERS.posterior_iterations
) -> Iterator[SitePosterior]:
    for rows in sites.split_into_slices():
        posterior = SitePosterior(sites[rows], model)
        posterior.update(iteration_count)
        yield posterior


def _update_posteriors(posteriors: list[SitePosterior], model: CountModel) -> None:
    for posterior in posteriors:
        posterior.set_model(model)
        posterior.update()


def _run_block_iteration(
    block: Any,
    cached_posteriors: list[SitePosterior] | None,
    read_sites: SiteReader,
    model: CountModel,
    should_cache: bool,
) -> tuple[list[SitePosterior] | None, _IterationSums]:
    if not should_cache:
        posteriors = _iter_new_posteriors(read_sites(block), model)
        return None, add_sums(map(_compute_iteration_sums, posteriors))
    if cached_posteriors is None:
        iteration_count = HYPERPARAMETERS.initial_posterior_iterations
        cached_posteriors = list(_iter_new_posteriors(read_sites(block), model, iteration_count))
    else:
        _update_posteriors(cached_posteriors, model)
    return cached_posteriors, add_sums(map(_compute_iteration_sums, cached_posteriors))


def _sum_block_residuals(
    block: Any,
    cached_posteriors: list[SitePosterior] | None,
    read_sites: SiteReader,
    model: CountModel,
) -> tuple[None, ResidualSums]:
    if cached_posteriors is None:
        posteriors = _iter_new_posteriors(read_sites(block), model)
        return None, add_sums(map(ResidualSums.from_posterior, posteriors))
    _update_posteriors(cached_posteriors, model)
    return None, add_sums(map(ResidualSums.from_posterior, cached_posteriors))


def _update_effects(
    model: CountModel, equations: NormalEquations
) -> tuple[GlobalEffectsPosterior, bool]:
    """Take a Newton step of limited length. Also return whether the effects have converged."""
    previous = model.global_effects
    posterior = update_global_effects(model.design, model.effects_posterior, equations)
    common_step = posterior.mean.common - previous.common
    regional_step = posterior.mean.regional - previous.regional
    step_length = max(np.abs(common_step).max(), np.abs(regional_step).max(initial=0))
    step_divisor = max(step_length / HYPERPARAMETERS.max_effect_step, 1)
    mean = GlobalEffects(
        previous.common + common_step / step_divisor,
        previous.regional + regional_step / step_divisor,
    )

    # The mean of the column effects is barely identified, and it changes no imputation.
    column_count = model.design.n_columns
    centring = np.eye(column_count) - 1 / column_count
    covariance = centring @ posterior.covariance[:column_count, :column_count] @ centring
    standard_errors = np.sqrt(np.abs(np.diag(covariance)))
    tolerances = (
        HYPERPARAMETERS.relative_tolerance * standard_errors + HYPERPARAMETERS.absolute_tolerance
    )
    is_within_tolerance = np.abs(centring @ common_step[:column_count]) < tolerances
    has_converged = bool(is_within_tolerance.all() and step_divisor == 1)
    return replace(posterior, mean=mean), has_converged


def _update_prior_concentration(concentration: float, sums: _IterationSums) -> float:
    """Take a damped step towards the concentration at which imputed totals are unbiased.

    By Stein's identity, that holds if the log prior's slope, weighted by mean count, averages -1.
    """
    max_ratio = HYPERPARAMETERS.max_concentration_ratio
    default_ratio = max_ratio if sums.mean_count_sum else 1
    ratio = divide_or_default(sums.mean_count_sum, -sums.weighted_slope_sum, default_ratio)
    damped_ratio = np.clip(ratio, 1 / max_ratio, max_ratio) ** HYPERPARAMETERS.concentration_damping
    return float(np.clip(concentration * damped_ratio, *HYPERPARAMETERS.prior_concentration_bounds))


def _update_model(
    model: CountModel, sums: _IterationSums, iteration: int, should_fit_loadings: bool
) -> CountModel:
    posterior, has_converged = _update_effects(model, sums.normal_equations)
    # The concentration needs one iteration's estimates of the intercepts, and the loadings need a
    # second iteration's estimates of the noise.
    concentration = model.prior_concentration
    if iteration >= 1:
        concentration = _update_prior_concentration(concentration, sums)
    loadings = model.interaction_loadings
    if should_fit_loadings and iteration >= 2:
        column_count = model.design.n_columns
        information = sums.normal_equations.common[:column_count, :column_count]
        loadings = update_loadings(
            loadings, model.design.timeline, (information + information.T) / 2, sums.score_moments
        )
    return replace(
        model,
        effects_posterior=posterior,
        interaction_loadings=loadings,
        class_logits=classes.update_logits(model.class_logits, sums.class_products),
        class_intercepts=classes.update_intercepts(
            model.class_intercepts, sums.class_intercept_scores, sums.class_intercept_information
        ),
        prior_concentration=concentration,
        has_converged=has_converged,
    )


def fit_count_model(
    blocks: Blocks, read_sites: SiteReader, design: SiteDesign, loadings: Array | None = None
) -> tuple[CountModel, ResidualSums]:
    """Fit the count model, and return it with its residual sums.

    Args:
        blocks: The table, on this machine or on a cluster.
        read_sites: Converts a block to its sites, with their Mundlak terms.
        design: The design of the global effects.
        loadings: Columns x rank of fixed interaction loadings. By default they are estimated.
    """
    _, summary = blocks.map(_summarize_block, None, read_sites)
    model = _initialize_model(design, summary, loadings)
    should_cache = bool(summary.visit_counts.sum() <= MAX_CACHED_OBSERVATIONS)
    posteriors = None
    for iteration in range(MAX_ITERATIONS):
        posteriors, sums = blocks.map(
            _run_block_iteration, posteriors, read_sites, model, should_cache
        )
        model = _update_model(model, sums, iteration, should_fit_loadings=loadings is None)
        if model.has_converged and iteration + 1 >= HYPERPARAMETERS.min_iterations:
            break
    _, residual_sums = blocks.map(_sum_block_residuals, posteriors, read_sites, model)
    model = replace(
        model,
        dispersion=residual_sums.dispersion,
        intercept_moments=residual_sums.intercept_moments,
    )
    return model, residual_sums
