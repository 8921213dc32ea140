"""Whether the counts of a set of sites identify a trend, and in which years."""

from typing import NamedTuple, Self

import numpy as np
from scipy.sparse.csgraph import connected_components

from rankframe._linalg.arrays import Array
from rankframe.monitoring.hyperparameters import HYPERPARAMETERS
from rankframe.monitoring.years import build_indicator_matrix, mask_first_to_last

TOO_FEW_YEARS_REASON = "a trend needs two surveyed years"


class DetectionSummary(NamedTuple):
    """Unweighted sums over sites. Every field and every mask has shape `(n_years,)`."""

    years: Array
    visit_counts: Array
    detection_counts: Array
    """The number of visits with a positive count."""
    total_counts: Array
    component_labels: Array
    """Connected components of the years. Two are adjacent if an occupied site, which is one with
    any positive count, was visited in both."""

    @classmethod
    def from_counts(cls, counts: Array, column_years: Array) -> Self:
        """Summarise counts of shape `(n_sites, n_columns)`, with NaN for missing observations."""
        year_indicators = build_indicator_matrix(column_years)
        site_visits = ~np.isnan(counts) @ year_indicators
        site_totals = np.nan_to_num(counts) @ year_indicators
        occupied_site_visits = site_visits[site_totals.any(axis=1)]
        adjacency = occupied_site_visits.T @ occupied_site_visits > 0
        _, component_labels = connected_components(adjacency, directed=False)
        return cls(
            years=np.unique(column_years),
            visit_counts=site_visits.sum(axis=0),
            detection_counts=((counts > 0) @ year_indicators).sum(axis=0),
            total_counts=site_totals.sum(axis=0),
            component_labels=component_labels,
        )

    @property
    def is_surveyed(self) -> Array:
        return self.visit_counts > 0

    @property
    def is_detected(self) -> Array:
        return self.total_counts > 0

    def describe_scarcity(self, year_mask: Array) -> str:
        """Return why the species is too scarce for a trend, or "" if it is not.

        Only the years of `year_mask` from their first detection to their last are considered.
        """
        is_included = (
            year_mask & self.is_surveyed & mask_first_to_last(year_mask & self.is_detected)
        )
        visit_count = self.visit_counts[is_included].sum()
        detection_count = self.detection_counts[is_included].sum()
        total_count = self.total_counts[is_included].sum()
        if detection_count > HYPERPARAMETERS.max_scarce_detection_fraction * visit_count:
            return ""
        min_total_count = HYPERPARAMETERS.min_individuals_per_year * is_included.sum()
        if detection_count >= HYPERPARAMETERS.min_detections and total_count >= min_total_count:
            return ""
        return (
            f"too few were seen: {total_count:,.0f}, "
            f"on {detection_count:,.0f} of {visit_count:,.0f} visits"
        )

    def select_trend_years(self, is_candidate: Array, has_total: Array) -> tuple[Array, str]:
        """Select the years of a slope.

        Args:
            is_candidate: The surveyed years of the period.
            has_total: The years for which the model has a total.

        Returns:
            A mask of years, and the reason why no slope can be estimated, or "" if one can.
        """
        is_detected = is_candidate & self.is_detected
        detected_count = is_detected.sum()
        if is_candidate.sum() < 2:
            return is_detected, TOO_FEW_YEARS_REASON
        if detected_count == 0:
            return is_detected, "none was seen"
        if detected_count == 1:
            return is_detected, f"it was seen in {self.years[is_detected][0]} only"
        if reason := self.describe_scarcity(is_candidate):
            return is_detected, reason
        span_count = (is_candidate & mask_first_to_last(is_detected)).sum()
        if detected_count <= HYPERPARAMETERS.min_usable_year_fraction * span_count:
            return is_detected, f"it was seen in only {detected_count} of {span_count} years"

        largest_component = np.bincount(self.component_labels[is_detected]).argmax()
        is_connected = is_detected & (self.component_labels == largest_component)
        if is_connected.sum() < max(HYPERPARAMETERS.min_connected_fraction * detected_count, 2):
            connected_year = self.years[is_connected][0]
            disconnected_year = self.years[is_detected & ~is_connected][0]
            earlier_year, later_year = sorted([connected_year, disconnected_year])
            return is_detected, f"no site with birds links {earlier_year} to {later_year}"

        is_usable = is_connected & has_total
        usable_count = is_usable.sum()
        required_count = HYPERPARAMETERS.min_usable_year_fraction * is_connected.sum()
        if usable_count < 2 or usable_count <= required_count:
            return is_usable, "most years have no total"
        return is_usable, ""

    def is_locally_extinct(self, is_candidate: Array, is_trend_year: Array) -> bool:
        """Whether the zeros after the last trend year are unlikely even at the lowest density."""
        is_later_zero = (
            is_candidate & (self.years > self.years[is_trend_year][-1]) & ~self.is_detected
        )
        counts_per_visit = self.total_counts[is_trend_year] / self.visit_counts[is_trend_year]
        expected_count = counts_per_visit.min() * self.visit_counts[is_later_zero].sum()
        return bool(
            is_later_zero.sum() >= HYPERPARAMETERS.min_extinction_years
            and expected_count > HYPERPARAMETERS.min_extinction_expected_count
        )
