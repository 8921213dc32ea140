"""The base class of the models: from expected counts and their errors to yearly totals."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Protocol

import numpy as np
import pandas as pd
from scipy import sparse

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.linear_systems import compute_covariance_root
from rankframe._utils.memory import require_memory
from rankframe.monitoring.detections import DetectionSummary
from rankframe.monitoring.peaks import compute_peak_moments
from rankframe.monitoring.survey.records import SpeciesCounts
from rankframe.monitoring.totals import ImputationMoments, TotalMoments, YearlyTotals
from rankframe.monitoring.years import build_indicator_matrix

# Each draw of the global effects is reused for this many draws of the site-level effects.
DRAWS_PER_GLOBAL_SAMPLE = 25
# Peak memory per entry of the totals' covariances, including temporaries.
BYTES_PER_COVARIANCE_ENTRY = 120


class ImputationSampler(Protocol):
    """The part of a fitted model that a result keeps for multiple imputation."""

    @property
    def records(self) -> SpeciesCounts: ...

    def draw_table(self, rng: np.random.Generator) -> Array:
        """Return the counts with a draw for each missing one, shape `(n_sites, n_columns)`."""


class ModelEstimates(ABC):
    """One species' expected counts, and the moments of their totals over each set of sites.

    Set 0 is all sites, and set `k + 1` is region `k`. There is one total per year, except with
    `yearly="peak"`, which keeps one per column until `build_yearly_totals`.
    """

    means: Array
    """Expected counts, also of the observed cells, shape `(n_sites, n_columns)`."""
    aggregation_matrix: Array
    """Each column's weight in each total, shape `(n_columns, n_totals)`."""
    sampling_covariance: Array
    """Shape `(n_sets, n_totals, n_totals)`."""
    imputation: ImputationMoments | None = None
    """Every field has a leading dimension of `n_sets`."""
    effects: pd.DataFrame | None = None
    notes: list[str]

    def __init__(self, records: SpeciesCounts, region_codes: Array) -> None:
        n_sites = len(region_codes)
        self.records = records
        self.region_codes = region_codes
        self.counts = records.counts.to_numpy()
        self.site_weights = (
            np.ones(n_sites) if records.site_weights is None else records.site_weights
        )
        self.detections = DetectionSummary.from_counts(self.counts, records.years)
        self.aggregation_matrix = _build_aggregation_matrix(records)
        n_sets = region_codes.max() + 2
        n_totals = self.aggregation_matrix.shape[1]
        require_memory(
            BYTES_PER_COVARIANCE_ENTRY * n_sets * n_totals**2,
            f"A covariance of {n_totals:,} totals for each region",
            "Merge some regions.",
        )
        self._region_indicators = sparse.csr_array(
            (np.ones(n_sites), (region_codes, np.arange(n_sites)))
        )

    @property
    def is_scarce(self) -> bool:
        """Whether the species was detected too rarely for imputation."""
        all_years = np.ones(len(self.detections.years), bool)
        return bool(self.detections.describe_scarcity(all_years))

    def aggregate_cells(self, table: Array, power: int = 1) -> Array:
        """Sum `(n_sites, n_columns)` to `(n_sets, n_totals)`, with site and month weights.

        The weights are raised to `power`, which is 2 for variances.
        """
        site_totals = table @ self.aggregation_matrix**power * self.site_weights[:, None] ** power
        region_totals = self._region_indicators @ site_totals
        return np.vstack([region_totals.sum(axis=0), region_totals])

    @cached_property
    def imputed(self) -> Array:
        """The counts, with missing values replaced by their means, or by 0 for a scarce species."""
        is_missing = np.isnan(self.counts)
        imputed_values = self.means
        if self.is_scarce:
            is_unidentified = is_missing.all(axis=0) & np.isnan(self.means)
            imputed_values = np.where(is_unidentified, np.nan, 0)
        return np.where(is_missing, imputed_values, self.counts)

    def set_covariances(
        self, process_covariance: Array, cross_covariance: Array, cell_variances: Array
    ) -> None:
        """Combine the components of the totals' sampling and imputation errors.

        Args:
            process_covariance: The covariance of the missing counts' expected sums, shape
                `(n_sets, n_totals, n_totals)`.
            cross_covariance: The covariance of the observed counts' expected sums with those.
            cell_variances: Each count's variance around its mean, shape `(n_sites, n_columns)`.
        """
        is_missing = np.isnan(self.counts)
        identity = np.eye(self.aggregation_matrix.shape[1])
        residual_variance = self.aggregate_cells(cell_variances * is_missing, power=2)
        # As in TRIM, the observed counts add their variance and their covariance with the imputed.
        observed_variance = self.aggregate_cells(cell_variances * ~is_missing, power=2)
        self.sampling_covariance = _project_to_semidefinite(
            process_covariance
            + cross_covariance
            + cross_covariance.mT
            + observed_variance[:, None] * identity
        )
        self.imputation = ImputationMoments(
            missing_totals=self.aggregate_cells(self.means * is_missing),
            covariance=process_covariance + residual_variance[:, None] * identity,
            residual_variance=residual_variance,
            poisson_variance=self.aggregate_cells(self.imputed, power=2),
            unit_weight=divide_or_default(
                self.aggregate_cells(is_missing, power=2), self.aggregate_cells(is_missing)
            ),
        )

    def _summarize_detections(self, set_index: int) -> DetectionSummary:
        """Summarise the sites of one set that have a positive weight."""
        is_included = self.site_weights > 0
        if set_index > 0:
            is_included &= self.region_codes == set_index - 1
        if is_included.all():
            return self.detections
        return DetectionSummary.from_counts(self.counts[is_included], self.records.years)

    def build_yearly_totals(self) -> list[YearlyTotals]:
        """Return the totals of all sites, followed by each region's if there are regions."""
        observed = self.aggregate_cells(np.nan_to_num(self.counts))
        totals = self.aggregate_cells(np.nan_to_num(self.imputed))
        totals[self.aggregate_cells(np.isnan(self.imputed)) > 0] = np.nan
        n_sets = 1 if self.records.regions is None else len(totals)
        totals_by_set = []
        for index in range(n_sets):
            imputation = None
            if self.imputation is not None:
                imputation = ImputationMoments(*(moment[index] for moment in self.imputation))
            moments = TotalMoments(
                observed[index], totals[index], self.sampling_covariance[index], imputation
            )
            if self.records.seasons.yearly_aggregation == "peak":
                moments = compute_peak_moments(moments, len(self.detections.years))
            totals_by_set.append(YearlyTotals(moments, self._summarize_detections(index)))
        return totals_by_set

    @abstractmethod
    def get_sampler(self) -> ImputationSampler: ...

    @abstractmethod
    def draw_subset(
        self, rows: Array, columns: Array, rng: np.random.Generator, count: int
    ) -> Array:
        """Draw counts for the indices `rows` and the mask `columns`.

        Returns:
            Shape `(len(rows), columns.sum(), count)`. The entries of observed cells are undefined.
        """


def _build_aggregation_matrix(records: SpeciesCounts) -> Array:
    aggregation = records.seasons.yearly_aggregation
    if aggregation == "peak":
        return np.eye(len(records.years))
    year_indicators = build_indicator_matrix(records.years)
    if aggregation == "mean":
        return year_indicators / year_indicators.sum(axis=0)
    return year_indicators


def _project_to_semidefinite(covariances: Array) -> Array:
    """Clip the negative eigenvalues of a stack of matrices.

    It works on correlations, since unsurveyed years can have far larger variances than the others.
    """
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    scales = np.sqrt(np.maximum(variances, 0))[:, :, None]
    roots = scales * compute_covariance_root(divide_or_default(covariances, scales * scales.mT))
    return roots @ roots.mT
