"""Each site's mean, peak and fraction of the total over the final years."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._utils.threads import map_in_threads
from rankframe.monitoring.estimates import ModelEstimates
from rankframe.monitoring.hyperparameters import HYPERPARAMETERS

# The number of cells drawn at a time. Each chunk has a separate seed, so it affects the draws.
CELLS_PER_CHUNK = 3000


def _average_yearly_peaks(counts: Array, n_years: int) -> Array:
    """Reduce `(n_sites, n_columns, ...)` to `(n_sites, ...)`, ignoring years that are all NaN."""
    counts_by_year = counts.reshape(len(counts), n_years, -1, *counts.shape[2:])
    peaks = np.fmax.reduce(counts_by_year, axis=2)
    return divide_or_default(np.nansum(peaks, axis=1), np.isfinite(peaks).sum(axis=1), np.nan)


class _RecentCounts:
    """The columns of the final `n_years` years. Their draws have fixed seeds."""

    def __init__(self, estimates: ModelEstimates, n_years: int) -> None:
        years = estimates.records.years
        self.estimates = estimates
        self.n_years = n_years
        self.column_mask = years > years[-1] - n_years
        self.imputed = estimates.imputed[:, self.column_mask]
        self.is_missing = np.isnan(estimates.counts[:, self.column_mask])
        # A missing count is 0 here, or NaN if the model cannot impute it.
        self.observed = self.imputed * ~self.is_missing
        self.missing_totals = np.nansum(self.imputed * self.is_missing, axis=1)

    def _estimate_expectation(
        self, rows: Array, draw_count: int, statistic: Callable[[Array], Array]
    ) -> Array:
        """Average a `statistic` of each site's mean peak over draws of its missing counts."""

        def average_chunk(chunk_rows: Array) -> Array:
            rng = np.random.default_rng(chunk_rows[0])
            draws = self.estimates.draw_subset(chunk_rows, self.column_mask, rng, draw_count)
            missing_counts = np.where(self.is_missing[chunk_rows, :, None], draws, 0)
            counts = missing_counts + self.observed[chunk_rows, :, None]
            return statistic(_average_yearly_peaks(counts, self.n_years)).mean(axis=1)

        chunk_size = max(CELLS_PER_CHUNK // len(self.column_mask), 1)
        chunks = [rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size)]
        if not chunks:
            return np.empty(0)
        return np.concatenate(map_in_threads(average_chunk, chunks))

    def estimate_mean_peaks(self) -> Array:
        """Use draws, since the peak of the expected counts is well below the expected peak."""
        mean_peaks = _average_yearly_peaks(self.observed, self.n_years)
        rows = np.flatnonzero(self.missing_totals)
        mean_peaks[rows] = self._estimate_expectation(
            rows, HYPERPARAMETERS.mean_peak_draw_count, lambda peaks: peaks
        )
        return mean_peaks

    def estimate_exceedance_probabilities(self, threshold: float) -> Array:
        """Return each site's probability that its mean peak is at least `threshold`."""
        draw_count = HYPERPARAMETERS.probability_draw_count
        shortfalls = threshold - _average_yearly_peaks(self.observed, self.n_years)
        probabilities = np.where(np.isfinite(shortfalls), shortfalls <= 0, np.nan)
        # By Markov's inequality, any other site is expected to pass in fewer than one draw.
        can_pass = self.missing_totals / self.n_years * draw_count > shortfalls
        rows = np.flatnonzero((shortfalls > 0) & can_pass)
        probabilities[rows] = self._estimate_expectation(
            rows, draw_count, lambda peaks: peaks >= threshold
        )
        return probabilities


def compute_site_importance(
    estimates: ModelEstimates, n_years: int, threshold: float | None
) -> pd.DataFrame:
    """Build `Trends.sites` from the final `n_years` years, by decreasing fraction of the total."""
    records = estimates.records
    recent = _RecentCounts(estimates, n_years)
    site_totals = np.nansum(recent.imputed, axis=1)
    peaks = np.fmax.reduce(recent.imputed, axis=1)
    has_value = np.isfinite(peaks)
    imputed_fractions = divide_or_default(recent.missing_totals, site_totals)
    total_fractions = divide_or_default(
        site_totals * estimates.site_weights, site_totals @ estimates.site_weights
    )
    visit_years = np.where(np.isnan(estimates.counts), np.nan, records.years)

    columns = {
        "mean": divide_or_default(site_totals, np.isfinite(recent.imputed).sum(axis=1), np.nan),
        "peak": peaks,
    }
    if records.months is not None:
        columns["mean_peak"] = recent.estimate_mean_peaks()
    columns["imputed_share"] = np.where(has_value, imputed_fractions, np.nan)
    columns["peak_imputed"] = peaks > np.fmax.reduce(recent.observed, axis=1)
    columns["share"] = np.where(has_value, total_fractions, np.nan)
    columns["last_counted"] = np.fmax.reduce(visit_years, axis=1)
    if threshold is not None:
        columns["threshold"] = np.full(len(site_totals), float(threshold))
        columns["probability"] = recent.estimate_exceedance_probabilities(threshold)

    order = np.argsort(-columns["share"], kind="stable")
    site_labels = records.counts.index[order].rename("site")
    return pd.DataFrame({name: column[order] for name, column in columns.items()}, site_labels)
