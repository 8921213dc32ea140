"""Yearly totals from TRIM's site + year model, with sampling errors as in rtrim."""

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe._utils.messages import Option
from rankframe.errors import InputError
from rankframe.monitoring.estimates import ImputationSampler, ModelEstimates
from rankframe.monitoring.survey.records import SpeciesCounts
from rankframe.monitoring.trim import TrimSettings, fit_trim_by_region


class TrimEstimates(ModelEstimates):
    """One `SiteYearFit` per region. The regions are independent, so their covariances add up."""

    def __init__(self, records: SpeciesCounts, region_codes: Array, settings: TrimSettings) -> None:
        if records.year_covariates is not None or records.visit_covariates is not None:
            raise InputError(
                "The site + year model takes no covariates. Leave them out, or use ",
                Option("model", "state-space"),
                ".",
            )
        super().__init__(records, region_codes)
        self._rows_by_region = [
            np.flatnonzero(region_codes == code) for code in range(region_codes.max() + 1)
        ]
        self._fits, self._dispersion = fit_trim_by_region(records, self._rows_by_region, settings)
        site_order = np.argsort(np.concatenate(self._rows_by_region))
        self.means = np.concatenate([fit.predictions for fit in self._fits])[site_order]
        covariances = [
            fit.compute_totals_covariance(self.site_weights[rows], self.aggregation_matrix)
            for fit, rows in zip(self._fits, self._rows_by_region, strict=True)
        ]
        self.sampling_covariance = self._dispersion * np.array([sum(covariances), *covariances])
        self.notes = []
        if records.site_covariates is not None:
            self.notes.append("The site + year model does not use the site covariates.")

    def get_sampler(self) -> ImputationSampler:
        return self

    def draw_table(self, rng: np.random.Generator) -> Array:
        """Return the counts with a draw for each missing one, or NaN if it is unidentified."""
        n_sites, n_columns = self.counts.shape
        draws = self.draw_subset(np.arange(n_sites), np.ones(n_columns, bool), rng, 1)[..., 0]
        draws = np.where(np.isfinite(self.imputed), draws, np.nan)
        return np.where(np.isnan(self.counts), draws, self.counts)

    def draw_subset(
        self, rows: Array, columns: Array, rng: np.random.Generator, count: int
    ) -> Array:
        draws = np.empty((len(rows), columns.sum(), count))
        row_regions = self.region_codes[rows]
        for code in np.unique(row_regions):
            is_in_region = row_regions == code
            region_rows = np.searchsorted(self._rows_by_region[code], rows[is_in_region])
            draws[is_in_region] = self._fits[code].draw_subset(
                self._dispersion, rng, region_rows, columns, count
            )
        return draws
