"""The effects of years, regions and covariates, and their variance components."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._linalg.linear_systems import compute_covariance_root
from rankframe.count_model.design import (
    TREND_PROFILE,
    GlobalEffects,
    RegionSums,
    SiteDesign,
    Sites,
    merge_region_sums,
    sum_by_region,
)
from rankframe.count_model.hyperparameters import HYPERPARAMETERS


class NormalEquations(NamedTuple):
    """Information matrices, summed over sites. The last column of each is the score."""

    common: Array
    """The common effects against themselves."""
    regional: list[RegionSums]
    """By region: its year effects against the common effects, and then against themselves."""


def build_normal_equations(
    design: SiteDesign, sites: Sites, information: Array, scores: Array
) -> NormalEquations:
    """Project the information and the scores of the sites' log means on the global effects.

    Args:
        design: The map from the global effects to the log means.
        sites: One chunk.
        information: Sites x columns x columns.
        scores: Sites x columns.
    """
    column_count = design.n_columns
    # The scores are an extra row of each site's matrix, so that one product projects both.
    augmented = np.concatenate([information, scores[:, None]], axis=1, dtype=np.float32)
    projected = design.multiply_by_design(sites, augmented)
    regions, column_sums = sum_by_region(sites, augmented)
    by_region = np.concatenate([column_sums, sum_by_region(sites, projected).sums], axis=2)

    by_profile = design.build_site_profiles(sites).transpose(0, 2, 1) @ projected[:, :-1]
    effect_count = len(design.profile_indices)
    effect_information = np.empty((effect_count, effect_count))
    for profile_index in np.unique(design.profile_indices):
        is_member = design.profile_indices == profile_index
        effect_information[is_member] = (
            sites.features[:, is_member].T @ by_profile[:, profile_index]
        )

    total = by_region.sum(axis=0)
    column_rows = total[:-1]
    effect_rows = np.hstack([column_rows[:, column_count:].T, effect_information])
    common = np.column_stack([np.vstack([column_rows, effect_rows]), total[-1]])

    basis = design.regional_basis
    regional_blocks = [
        by_region[:, :-1],
        by_region[:, :-1, :column_count] @ basis,
        column_sums[:, -1, :, None],
    ]
    regional = basis.T @ np.concatenate(regional_blocks, axis=2)
    return NormalEquations(common, [RegionSums(regions, regional)])


def _build_prior_variances(design: SiteDesign) -> Array:
    """Return the prior value of each of `GlobalEffectsPosterior.variance_components`."""
    effect_variance = HYPERPARAMETERS.effect_variance
    trend_variance = HYPERPARAMETERS.trend_variance
    year_variance = HYPERPARAMETERS.year_variance if design.is_ordered else effect_variance
    component_indices = design.variance_component_indices
    effect_variances = np.full(component_indices.max() + 1, effect_variance)
    effect_variances[component_indices[design.profile_indices == TREND_PROFILE]] = trend_variance
    year_variances = np.full(len(design.year_covariances), year_variance)
    region_variances = [effect_variance, trend_variance, year_variance, year_variance]
    return np.concatenate([year_variances, effect_variances, region_variances])


@dataclass(frozen=True)
class GlobalEffectsPosterior:
    """A Gaussian posterior. Given the common effects, the regions are independent."""

    mean: GlobalEffects
    variance_components: Array
    """Those of the design's `year_covariances`, of its effects, and of its `region_covariances`."""
    covariance: Array
    """Of the common effects."""
    regional_covariance: Array
    """Regions x years x years, given the common effects."""
    regional_sensitivity: Array
    """Regions x years x common effects: minus the derivative of the regional effects' mean."""
    information: Array
    """Of the common effects, with the regional ones integrated out. Its last column is the
    right-hand side of the normal equations."""

    @classmethod
    def from_column_effects(cls, design: SiteDesign, column_effects: Array) -> Self:
        """Build the initial value of training. Its matrices are empty until the first update."""
        mean = GlobalEffects(
            np.r_[column_effects, np.zeros(len(design.profile_indices))],
            np.zeros((design.n_regions, design.regional_basis.shape[1])),
        )
        empty = np.zeros(0)
        return cls(mean, _build_prior_variances(design), empty, empty, empty, empty)

    @cached_property
    def _covariance_root(self) -> Array:
        return compute_covariance_root(self.covariance)

    @cached_property
    def _regional_covariance_root(self) -> Array:
        return compute_covariance_root(self.regional_covariance)

    def draw(self, rng: np.random.Generator) -> GlobalEffects:
        common_error = _draw_centered_normal(self._covariance_root, rng)
        regional_error = _draw_centered_normal(self._regional_covariance_root, rng)
        return GlobalEffects(
            self.mean.common + common_error,
            self.mean.regional + regional_error - self.regional_sensitivity @ common_error,
        )


def _draw_centered_normal(covariance_root: Array, rng: np.random.Generator) -> Array:
    return (covariance_root @ rng.standard_normal((*covariance_root.shape[:-1], 1)))[..., 0]


def build_prior_covariance(design: SiteDesign, variance_components: Array) -> Array:
    """Return the prior covariance of the common effects."""
    column_count = design.n_columns
    year_variances, other_variances = np.split(variance_components, [len(design.year_covariances)])
    effect_variances = other_variances[design.variance_component_indices]
    prior = np.diag(np.r_[np.zeros(column_count), effect_variances])
    year_covariance = np.tensordot(year_variances, design.year_covariances, 1)
    prior[:column_count, :column_count] = design.fixed_column_covariance + year_covariance
    return prior


class _RegionalSystems(NamedTuple):
    """Each region's normal equations, with the information H and the prior covariance P."""

    prior: Array
    """P, years x years."""
    information: Array
    """H, regions x years x years."""
    cross_information: Array
    """Regions x years x common effects."""
    inverse: Array
    """(I + H P)^-1."""
    solved: Array
    """`inverse` times `cross_information` and, in the last column, the right-hand side."""


def _solve_regional_systems(
    design: SiteDesign, posterior: GlobalEffectsPosterior, equations: NormalEquations
) -> _RegionalSystems:
    common, regional = posterior.mean
    blocks = merge_region_sums(equations.regional, design.n_regions)
    cross_information = blocks[..., : len(common)]
    information = blocks[..., len(common) : -1]
    scores = blocks[..., -1]
    right_hand_sides = (
        scores + cross_information @ common + np.einsum("gyz,gz->gy", information, regional)
    )
    variances = posterior.variance_components[-len(design.region_covariances) :]
    prior = np.tensordot(variances, design.region_covariances, 1)
    inverse = np.linalg.inv(np.eye(len(prior)) + information @ prior)
    solved = inverse @ np.concatenate([cross_information, right_hand_sides[..., None]], axis=2)
    return _RegionalSystems(prior, information, cross_information, inverse, solved)


def _compute_component_traces(
    design: SiteDesign, column_block: Array, effect_diagonal: Array, regional_block: Array
) -> Array:
    """Return trace(S_k M) for each variance component's covariance S_k, from the blocks of M."""
    return np.r_[
        np.tensordot(design.year_covariances, column_block),
        np.bincount(design.variance_component_indices, effect_diagonal),
        np.tensordot(design.region_covariances, regional_block),
    ]


def _compute_information_traces(
    design: SiteDesign,
    regions: _RegionalSystems,
    information: Array,
    inverse: Array,
    covariance: Array,
) -> Array:
    """Return trace(S_k (I + H P)^-1 H). Times the k-th variance, it is that component's df."""
    column_count = design.n_columns
    column_block = inverse[:column_count] @ information[:, :column_count]
    effect_diagonal = np.einsum("ij,ji->i", inverse[column_count:], information[:, column_count:-1])
    coupling = regions.solved[..., :-1]
    regional_block = (regions.inverse @ regions.information).sum(axis=0)
    regional_block -= np.tensordot(coupling @ covariance, coupling, ([0, 2], [0, 2]))
    return _compute_component_traces(design, column_block, effect_diagonal, regional_block)


def update_global_effects(
    design: SiteDesign, posterior: GlobalEffectsPosterior, equations: NormalEquations
) -> GlobalEffectsPosterior:
    """Take a Newton step for the effects, and a Fellner-Schall step for their variances.

    With the information H, the prior covariance P and the right-hand side b, the effects are P d
    for the dual solution d = (I + H P)^-1 b. This form never inverts P, so a variance may shrink
    to 0. The regional effects are eliminated first, by their Schur complement.
    """
    common, regional = posterior.mean
    regions = _solve_regional_systems(design, posterior, equations)
    hessian = (equations.common[:, :-1] + equations.common[:, :-1].T) / 2
    right_hand_side = equations.common[:, -1] + hessian @ common
    right_hand_side += np.einsum("gyp,gy->p", regions.cross_information, regional)
    sensitivity = regions.prior @ regions.solved
    information = np.column_stack([hessian, right_hand_side])
    information -= np.tensordot(regions.cross_information, sensitivity, ([0, 1], [0, 1]))

    prior = build_prior_covariance(design, posterior.variance_components)
    inverse = np.linalg.inv(np.eye(len(common)) + information[:, :-1] @ prior)
    covariance = prior @ inverse
    dual = inverse @ information[:, -1]
    common_mean = prior @ dual
    regional_duals = regions.solved[..., -1] - regions.solved[..., :-1] @ common_mean

    # Each variance becomes its effects' sum of squares over their effective degrees of freedom.
    column_dual, effect_dual = np.split(dual, [design.n_columns])
    dual_squares = _compute_component_traces(
        design,
        np.outer(column_dual, column_dual),
        effect_dual**2,
        regional_duals.T @ regional_duals,
    )
    traces = _compute_information_traces(design, regions, information, inverse, covariance)
    sums_of_squares = posterior.variance_components**2 * dual_squares
    effective_df = posterior.variance_components * np.maximum(traces, 0)
    return GlobalEffectsPosterior(
        mean=GlobalEffects(common_mean, regional_duals @ regions.prior),
        variance_components=(sums_of_squares + _build_prior_variances(design)) / (effective_df + 1),
        covariance=(covariance + covariance.T) / 2,
        regional_covariance=regions.prior @ regions.inverse,
        regional_sensitivity=sensitivity[..., :-1],
        information=information,
    )
