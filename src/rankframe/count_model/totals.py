"""The covariances of weighted yearly totals, by the delta method and without sampling."""

from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe.count_model.design import RegionSums, merge_region_sums, sum_by_region
from rankframe.count_model.global_effects import GlobalEffectsPosterior
from rankframe.count_model.model import CountModel
from rankframe.count_model.predictive import PosteriorPredictive


class YearSums(NamedTuple):
    """Sums by region, with one list entry per chunk, at the estimates of the global effects."""

    process_covariance: list[RegionSums]
    """Years x years, of the missing visits' expected totals."""
    cross_covariance: list[RegionSums]
    """Years x years, between the observed visits' expected totals and those."""
    missing_gradient: list[RegionSums]
    """Years x effects: the gradient of the missing visits' expected totals in the common effects,
    and then in the region's."""
    observed_gradient: list[RegionSums]
    """The same for the observed visits."""


def compute_year_sums(
    predictive: PosteriorPredictive, site_weights: Array, aggregation_matrix: Array
) -> YearSums:
    """Sum over one chunk. `aggregation_matrix` is columns x years: each column's weight."""
    sites = predictive.sites
    design = predictive.model.design
    missing_mask = sites.weights == 0

    def aggregate_covariances(covariances: Array) -> list[RegionSums]:
        regions, sums = sum_by_region(sites, covariances)
        return [RegionSums(regions, aggregation_matrix.T @ sums @ aggregation_matrix)]

    def compute_gradient(cell_mask: Array) -> list[RegionSums]:
        weighted_means = (site_weights[:, None] * cell_mask * predictive.means).astype(np.float32)
        jacobians = predictive.sensitivity * weighted_means[:, :, None]
        regions, by_column = sum_by_region(sites, jacobians)
        by_effect = sum_by_region(sites, design.multiply_by_design(sites, jacobians)).sums
        gradient = np.concatenate([by_column, by_effect, by_column @ design.regional_basis], axis=2)
        return [RegionSums(regions, aggregation_matrix.T @ gradient)]

    deviations = site_weights[:, None] * missing_mask * np.sqrt(predictive.process_variances)
    return YearSums(
        aggregate_covariances(
            predictive.correlations * deviations[:, :, None] * deviations[:, None]
        ),
        aggregate_covariances(predictive.cross_covariances * site_weights[:, None, None] ** 2),
        compute_gradient(missing_mask),
        compute_gradient(~missing_mask),
    )


def compute_total_covariances(model: CountModel, sums: YearSums) -> tuple[Array, Array]:
    """Return the process and the cross-covariance, including the global effects' uncertainty.

    Each is (1 + regions) x years x years: for all sites, and then for each region.
    """
    process_covariance, cross_covariance, missing_gradient, observed_gradient = (
        merge_region_sums(chunks, model.design.n_regions) for chunks in sums
    )
    posterior = model.effects_posterior
    return (
        _add_effect_covariance(posterior, process_covariance, missing_gradient, missing_gradient),
        _add_effect_covariance(posterior, cross_covariance, observed_gradient, missing_gradient),
    )


def _add_effect_covariance(
    posterior: GlobalEffectsPosterior,
    covariance: Array,
    left_gradient: Array,
    right_gradient: Array,
) -> Array:
    """Add left_gradient @ Cov(effects) @ right_gradient' to each region's and to their total."""
    common_count = len(posterior.covariance)
    left_common, left_regional = np.split(left_gradient, [common_count], axis=2)
    right_common, right_regional = np.split(right_gradient, [common_count], axis=2)
    # Given the common effects the regions are independent, so their covariances add.
    regional_covariance = left_regional @ posterior.regional_covariance @ right_regional.mT
    conditional_covariance = _prepend_total(covariance + regional_covariance)
    left = _prepend_total(left_common - left_regional @ posterior.regional_sensitivity)
    right = _prepend_total(right_common - right_regional @ posterior.regional_sensitivity)
    return conditional_covariance + left @ posterior.covariance @ right.mT


def _prepend_total(by_region: Array) -> Array:
    return np.concatenate([by_region.sum(axis=0, keepdims=True), by_region])
