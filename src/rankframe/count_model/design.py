"""The sites' data, and the linear map from the global effects to their log means."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.count_model.hyperparameters import HYPERPARAMETERS
from rankframe.loris.objective.timeline import Timeline

# A chunk's cells, times the latent classes, should fit in the CPU cache.
CELLS_PER_CHUNK = 12_000
# With more columns, a site's columns x columns matrices cost more than its latent classes.
QUADRATIC_COST_MIN_COLUMNS = 64

# The indices of the time profiles that every design has: 1, and the standardised time.
INTERCEPT_PROFILE = 0
TREND_PROFILE = 1
STANDARD_PROFILE_COUNT = 2
# Columns that are not times are placed this many years apart, so that no process correlates them.
UNORDERED_COLUMN_SPACING = 1e3


@dataclass(frozen=True)
class Sites:
    """The data of some sites. Columns are in chronological order.

    A missing observation has weight 0 and count 0.
    """

    counts: Array
    """Sites x columns, as are `weights` and `offset`."""
    weights: Array
    offset: Array
    features: Array
    """Sites x effects."""
    visit_features: Array
    """Sites x columns x visit features."""
    regions: Array
    """Each site's region index."""

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: slice | Array) -> Sites:
        return Sites(*(getattr(self, field.name)[rows] for field in fields(self)))

    def split_into_slices(self) -> list[slice]:
        """Split the rows into slices of about equal size, each of which fits in the CPU cache."""
        column_count = self.counts.shape[1]
        cost_per_cell = max(column_count / QUADRATIC_COST_MIN_COLUMNS, 1)
        chunk_count = max(math.ceil(self.counts.size * cost_per_cell / CELLS_PER_CHUNK), 1)
        chunk_size = max(math.ceil(len(self) / chunk_count), 1)
        return [slice(start, start + chunk_size) for start in range(0, len(self), chunk_size)]

    def split_into_chunks(self) -> list[Array]:
        """Split the row indices likewise, sorted by region so that a chunk has few regions."""
        order = np.argsort(self.regions, kind="stable")
        return [order[rows] for rows in self.split_into_slices()]


class GlobalEffects(NamedTuple):
    """Values of the effects that sites share."""

    common: Array
    """One for each column, then one for each effect of the design."""
    regional: Array
    """Regions x years. Without regions it is 1 x 0."""


@dataclass(frozen=True)
class SiteDesign:
    """The design of the global effects. `build_site_design` constructs it.

    Effect k adds its coefficient times `features[i, k]` times a profile to the log means of site i.
    A profile has one value per column, and is either a time profile or one of the site's visit
    features.
    """

    timeline: Timeline
    profiles: Array
    """Columns x time profiles, starting with `INTERCEPT_PROFILE` and `TREND_PROFILE`."""
    profile_indices: Array
    """Each effect's index among the time profiles followed by the visit features."""
    variance_component_indices: Array
    """Effects with the same index, such as a covariate's categories, share a prior variance."""
    n_regions: int
    is_ordered: bool = True
    """Whether the columns are times."""

    def add_mundlak_terms(self, sites: Sites) -> Sites:
        """Append the features of the last two effects: the mean time of each site's visits.

        With them, a site's intercept and trend may depend on when it was visited. Without them,
        small sites that joined a scheme late would be mistaken for a decline.
        """
        observed_mask = sites.weights > 0
        mean_times = divide_or_default(
            observed_mask @ self.trend_profile, observed_mask.sum(axis=1)
        )
        return replace(sites, features=np.column_stack([sites.features, mean_times, mean_times]))

    def to_unordered(self) -> SiteDesign:
        """Return the design for columns such as species, which have no trend and no neighbours."""
        profiles = self.profiles.copy()
        profiles[:, TREND_PROFILE] = 0
        timeline = Timeline(UNORDERED_COLUMN_SPACING * np.arange(self.n_columns))
        return replace(self, timeline=timeline, profiles=profiles, is_ordered=False)

    def clip_profiles(self, is_observed_column: Array) -> SiteDesign:
        """Clip the covariates' time profiles to their range over the observed columns."""
        standard_profiles, covariate_profiles = np.hsplit(self.profiles, [STANDARD_PROFILE_COUNT])
        observed = covariate_profiles[is_observed_column]
        clipped = np.clip(covariate_profiles, observed.min(axis=0), observed.max(axis=0))
        return replace(self, profiles=np.hstack([standard_profiles, clipped]))

    @property
    def has_covariates(self) -> bool:
        """Whether there are effects other than the Mundlak terms."""
        return len(self.profile_indices) > len(_MUNDLAK_EFFECTS)

    @property
    def n_columns(self) -> int:
        return len(self.profiles)

    @property
    def trend_profile(self) -> Array:
        return self.profiles[:, TREND_PROFILE]

    @cached_property
    def years(self) -> Array:
        """The distinct years."""
        return np.unique(self.timeline.years)

    @cached_property
    def year_indicators(self) -> Array:
        """Columns x years."""
        return np.equal.outer(self.timeline.years, self.years).astype(float)

    @property
    def regional_basis(self) -> Array:
        """Columns x the effects of one region: one for each year, or none without regions."""
        return self.year_indicators if self.n_regions > 1 else self.year_indicators[:, :0]

    @cached_property
    def fixed_column_covariance(self) -> Array:
        """The prior covariance of the columns' intercept, trend and month effects.

        Their variances are wide and are not estimated.
        """
        trend_covariance = np.outer(self.trend_profile, self.trend_profile)
        covariance = HYPERPARAMETERS.unpenalized_variance + trend_covariance
        if self.timeline.months is not None:
            covariance += HYPERPARAMETERS.month_variance * self.timeline.month_effect_covariance
        return covariance

    @cached_property
    def year_covariances(self) -> Array:
        """Components x columns x columns: the columns' random effects, at unit variance.

        They are a random walk, independent year effects and, with months, independent columns.
        """
        components = [
            self._get_random_walk_covariance(self.timeline),
            self.timeline.year_effect_covariance,
        ]
        if self.timeline.months is not None:
            components.append(np.eye(self.n_columns))
        return np.array(components)

    @cached_property
    def region_covariances(self) -> Array:
        """Components x years x years: a region's random effects, at unit variance.

        They are an intercept, a trend, a random walk and independent year effects.
        """
        basis = self.regional_basis
        if not basis.size:
            return np.zeros((4, 0, 0))
        trend = basis.T @ self.trend_profile / basis.sum(axis=0)
        yearly_timeline = Timeline(self.years)
        return np.array(
            [
                np.ones((len(trend), len(trend))),
                np.outer(trend, trend),
                self._get_random_walk_covariance(yearly_timeline),
                yearly_timeline.year_effect_covariance,
            ]
        )

    def _get_random_walk_covariance(self, timeline: Timeline) -> Array:
        covariance = timeline.random_walk_covariance
        return covariance if self.is_ordered else np.zeros_like(covariance)

    def build_site_profiles(self, sites: Sites) -> Array:
        """Return sites x columns x profiles: the time profiles, then the visit features."""
        time_profiles = np.broadcast_to(self.profiles, (len(sites), *self.profiles.shape))
        return np.concatenate([time_profiles, sites.visit_features], axis=2, dtype=np.float32)

    def compute_linear_predictor(self, sites: Sites, effects: GlobalEffects) -> Array:
        """Return sites x columns of the global effects' contribution, without the offset."""
        column_effects, coefficients = np.split(effects.common, [self.n_columns])
        time_profile_count = self.profiles.shape[1]
        profile_count = time_profile_count + sites.visit_features.shape[2]
        uses_profile = np.equal.outer(self.profile_indices, np.arange(profile_count))
        loadings = sites.features @ (coefficients[:, None] * uses_profile)
        predictor = column_effects + loadings[:, :time_profile_count] @ self.profiles.T
        predictor += np.einsum("ijk,ik->ij", sites.visit_features, loadings[:, time_profile_count:])
        return predictor + effects.regional[sites.regions] @ self.regional_basis.T

    def multiply_by_design(self, sites: Sites, matrices: Array) -> Array:
        """Multiply each site's matrix, of any rows x columns, by its columns x effects design."""
        by_profile = matrices @ self.build_site_profiles(sites)
        features = sites.features[:, None, :].astype(np.float32)
        return by_profile[:, :, self.profile_indices] * features


class DesignEffect(NamedTuple):
    """One coefficient of the design. It multiplies the matching column of `Sites.features`."""

    variance_component: Hashable
    """Effects with equal keys share a prior variance."""
    time_profile: int | Array = INTERCEPT_PROFILE
    """`INTERCEPT_PROFILE`, `TREND_PROFILE`, or one value per column in chronological order."""
    visit_feature_index: int | None = None
    """In place of a time profile: the index of a feature in `Sites.visit_features`."""


_MUNDLAK_EFFECTS = (
    DesignEffect("Mundlak intercept", INTERCEPT_PROFILE),
    DesignEffect("Mundlak trend", TREND_PROFILE),
)


def build_site_design(
    timeline: Timeline,
    effects: Sequence[DesignEffect],
    n_regions: int,
    *,
    should_merge_profiles: bool = False,
) -> SiteDesign:
    """Build the design of `effects` in their order, followed by the two Mundlak terms.

    Args:
        timeline: The columns' times, in chronological order.
        effects: One record for each column of `Sites.features`, before `add_mundlak_terms`.
        n_regions: The number of region indices. With 1, there are no regional effects.
        should_merge_profiles: Sort the effects' arrays of `time_profile` and store equal ones once.
            The cost of a fit grows with the number of stored profiles.
    """
    effects = [*effects, *_MUNDLAK_EFFECTS]
    column_count = len(timeline.years)
    centred_years = timeline.years - timeline.years.mean()
    standard_profiles = [np.ones(column_count), centred_years / (centred_years.std() or 1)]
    arrays = [
        effect.time_profile for effect in effects if isinstance(effect.time_profile, np.ndarray)
    ]
    covariate_profiles = np.reshape(arrays, (-1, column_count))
    array_indices = np.arange(len(arrays))
    if should_merge_profiles:
        covariate_profiles, array_indices = np.unique(
            covariate_profiles, axis=0, return_inverse=True
        )
    profiles = np.hstack([np.column_stack(standard_profiles), covariate_profiles.T])

    profile_indices: list[int] = []
    remaining_array_indices = iter(array_indices.tolist())
    for effect in effects:
        if isinstance(effect.time_profile, np.ndarray):
            profile_indices.append(STANDARD_PROFILE_COUNT + next(remaining_array_indices))
        elif effect.visit_feature_index is not None:
            profile_indices.append(profiles.shape[1] + effect.visit_feature_index)
        else:
            profile_indices.append(effect.time_profile)

    components = dict.fromkeys(effect.variance_component for effect in effects)
    index_by_component = {component: index for index, component in enumerate(components)}
    component_indices = [index_by_component[effect.variance_component] for effect in effects]
    return SiteDesign(
        timeline, profiles, np.array(profile_indices), np.array(component_indices), n_regions
    )


class RegionSums(NamedTuple):
    """Sums over the sites of each region that occurs in a chunk."""

    regions: Array
    sums: Array
    """Its first axis corresponds to `regions`."""


def sum_by_region(sites: Sites, values: Array) -> RegionSums:
    """Sum `values`, whose first axis is the sites, within each region."""
    regions = np.unique(sites.regions)
    indicators = np.equal.outer(regions, sites.regions).astype(values.dtype)
    sums = indicators @ values.reshape(len(sites), -1)
    return RegionSums(regions, sums.reshape(len(regions), *values.shape[1:]).astype(float))


def merge_region_sums(chunks: list[RegionSums], n_regions: int) -> Array:
    """Add the chunks' sums into one array, whose first axis is all regions."""
    total = np.zeros((n_regions, *chunks[0].sums.shape[1:]))
    for regions, sums in chunks:
        total[regions] += sums
    return total
