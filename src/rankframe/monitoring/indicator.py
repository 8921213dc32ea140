"""The multi-species indicator: the geometric mean of species' indices, chained across years."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._utils.messages import build_summary, format_labels
from rankframe.errors import InputError
from rankframe.monitoring.config import (
    BasePeriod,
    Period,
    TrendConfig,
    compute_base_weights,
    format_period,
)
from rankframe.monitoring.detections import TOO_FEW_YEARS_REASON
from rankframe.monitoring.hyperparameters import HYPERPARAMETERS
from rankframe.monitoring.log_series import NORMAL_QUANTILE, LogSeries, compute_standard_errors
from rankframe.monitoring.slopes import Slope, build_slopes_table, validate_period
from rankframe.monitoring.smooth import compute_smoothed_index
from rankframe.monitoring.totals import YearlyTotals, build_year_table
from rankframe.monitoring.years import build_base_contrast, mask_first_to_last


@dataclass(frozen=True, repr=False)
class Indicator:
    """A multi-species indicator, with 95% confidence intervals from the species' sampling errors.

    Attributes:
        index: By year: `index`, `lower`, `upper`, and the number of `species` that contribute.
        smooth: The smoothed index, with the columns of `Trends.smooth`.
        base_year: The year whose index is 1, or the first and last year of a period whose mean
            index is 1.
        species: The included species.
        left_out: The reason for each excluded species.
        period_bounds: For reports and plots: the first and last year of each requested period.
        log_series: For reports and plots: the chained log index with its covariances.
    """

    index: pd.DataFrame
    smooth: pd.DataFrame
    base_year: BasePeriod
    species: tuple[Hashable, ...]
    left_out: Mapping[Hashable, str]
    period_bounds: Sequence[Period]
    log_series: LogSeries = field(compare=False)

    @property
    def slopes_by_period(self) -> dict[str, Slope]:
        """For reports and plots: the slopes of `periods`, by labels such as `"2005 to 2024"`."""
        return {
            format_period(period): self._estimate_slope(*period) for period in self.period_bounds
        }

    @property
    def slope(self) -> Slope:
        """The slope of the log index over the main period, with its interval and class."""
        return self._estimate_slope(*self.period_bounds[0])

    @property
    def periods(self) -> pd.DataFrame:
        """One row for `slope`, and one for each additional period."""
        return build_slopes_table(self.slopes_by_period, "period")

    def _estimate_slope(self, first_year: int, last_year: int) -> Slope:
        years = self.log_series.years
        is_in_period = (years >= first_year) & (years <= last_year)
        if is_in_period.sum() < 2:
            return Slope.create_unknown(first_year, last_year, TOO_FEW_YEARS_REASON)
        selection = np.eye(len(years))[is_in_period]
        return self.log_series.apply_linear_map(selection, years[is_in_period]).estimate_slope()

    def slope_over(self, first_year: int, last_year: int) -> Slope:
        """Estimate the slope of another period.

        Args:
            first_year: The first year of the period.
            last_year: The last year of the period.

        Returns:
            The slope, of class `"unknown"` if the period has fewer than two index values.
        """
        validate_period(first_year, last_year)
        return self._estimate_slope(first_year, last_year)

    def summary(self) -> str:
        """Describe the indicator.

        Returns:
            The number of species, the excluded ones, and the slope of each period, as text.
        """
        exclusions = f", without {format_labels(self.left_out)}" if self.left_out else ""
        heading = f"The indicator of {len(self.species):,} species{exclusions}:"
        return build_summary([heading, *map(str, self.slopes_by_period.values())])

    def __repr__(self) -> str:
        return self.summary()


def _clip_yearly_change(previous_log: float, current_log: float) -> float:
    """Clip a log value to within the limit of the previous clipped one.

    The excess carries over to the following years, so a one-year outlier leaves no permanent shift.
    """
    limit = HYPERPARAMETERS.max_yearly_log_change
    return min(max(current_log, previous_log - limit), previous_log + limit)


def _build_species_series(yearly_totals: YearlyTotals) -> LogSeries:
    """Return a species' log totals in its trend years, and in the years of zeros between them.

    Zeros after the last detection are included only if the species is locally extinct.
    """
    detections = yearly_totals.detections
    moments = yearly_totals.moments
    is_trend_year = yearly_totals.overall_trend.is_trend_year
    is_zero = detections.is_surveyed & ~detections.is_detected & np.isfinite(moments.totals)
    is_included = is_trend_year | (is_zero & mask_first_to_last(is_trend_year))
    zero_floor = HYPERPARAMETERS.zero_floor_fraction * moments.observed[is_trend_year].min()
    floors = np.full(len(detections.years), zero_floor)

    if detections.is_locally_extinct(detections.is_surveyed, is_trend_year):
        is_extinct = is_zero & (detections.years > detections.years[is_trend_year][-1])
        mean_total = moments.totals[is_trend_year].mean()
        floors[is_extinct] = min(zero_floor, HYPERPARAMETERS.extinction_floor_fraction * mean_total)
        is_included |= is_extinct

    series = yearly_totals.to_log_series(is_included, floors[is_included])
    clipped_logs = list(accumulate(series.log_values.tolist(), _clip_yearly_change))
    return series._replace(log_values=np.array(clipped_logs))


def _build_difference_matrix(species_years: Array, years: Array) -> Array:
    """Map a species' logs to its changes between `years`, shape `(n_years - 1, n_species_years)`.

    Gaps are interpolated linearly. Rows outside the range of `species_years` are NaN.
    """
    interpolation = [
        np.interp(years, species_years, unit_vector, np.nan, np.nan)
        for unit_vector in np.eye(len(species_years))
    ]
    return np.diff(np.transpose(interpolation), axis=0)


def _chain_series(species_series: Sequence[LogSeries]) -> LogSeries:
    """Cumulate the species' mean yearly changes, over the longest connected run of years."""
    years = np.unique(np.concatenate([series.years for series in species_series]))
    differences = [_build_difference_matrix(series.years, years) for series in species_series]
    species_per_step = np.isfinite([matrix[:, 0] for matrix in differences]).sum(axis=0)
    run_labels = np.r_[0, np.cumsum(species_per_step == 0)]
    is_in_run = run_labels == np.bincount(run_labels).argmax()
    cumulative_sum = np.tri(len(years), len(species_per_step), -1)
    cumulative_mean = (cumulative_sum * divide_or_default(1, species_per_step))[is_in_run]
    terms = [
        series.apply_linear_map(cumulative_mean @ np.nan_to_num(matrix), years[is_in_run])
        for series, matrix in zip(species_series, differences, strict=True)
    ]
    return _sum_independent_series(terms)


def _sum_independent_series(terms: Sequence[LogSeries]) -> LogSeries:
    """The terms have the same years, and either all or none have imputation covariances."""
    imputation_covariances = [
        term.imputation_covariances for term in terms if term.imputation_covariances is not None
    ]
    return LogSeries(
        years=terms[0].years,
        log_values=reduce(np.add, (term.log_values for term in terms)),
        sampling_covariance=reduce(np.add, (term.sampling_covariance for term in terms)),
        imputation_covariances=(
            reduce(np.add, imputation_covariances) if imputation_covariances else None
        ),
    )


def _build_index_table(series: LogSeries, base: BasePeriod) -> pd.DataFrame:
    """Tabulate the index in the years of `series`, with lognormal limits."""
    values = np.exp(series.log_values)
    weighted_values = compute_base_weights(base, series.years) * values
    index = values / weighted_values.sum()
    contrast = build_base_contrast(weighted_values)
    log_errors = compute_standard_errors(contrast @ series.sampling_covariance @ contrast.T)
    factors = np.exp(NORMAL_QUANTILE * log_errors)
    return build_year_table(series.years, index=index, lower=index / factors, upper=index * factors)


def build_indicator(
    totals_by_species: Mapping[Hashable, YearlyTotals | str], config: TrendConfig
) -> Indicator:
    """Combine the species that have a known trend.

    Args:
        totals_by_species: Each species' totals, or the error message if it could not be fitted.
        config: Provides the base and the periods.
    """
    exclusion_reasons = {}
    series_by_species = {}
    for species, totals in totals_by_species.items():
        if isinstance(totals, str):
            exclusion_reasons[species] = totals
            continue
        exclusion_reasons[species] = totals.overall_trend.slope.reason
        if not exclusion_reasons[species]:
            series_by_species[species] = _build_species_series(totals)
    if not series_by_species:
        raise InputError(
            "An indicator needs a known trend, and none of "
            f"{format_labels(totals_by_species)} has one."
        )

    chained = _chain_series(list(series_by_species.values()))
    species_counts = np.zeros(len(chained.years), int)
    for species, series in series_by_species.items():
        first_year, last_year = series.years[[0, -1]]
        species_counts += (chained.years >= first_year) & (chained.years <= last_year)
        if last_year <= chained.years[0] or first_year >= chained.years[-1]:
            exclusion_reasons[species] = "no other species links its years to the indicator's"

    years = np.arange(chained.years[0], chained.years[-1] + 1)
    base = config.select_base_period(chained.years, chained.years)
    index_table = _build_index_table(chained, base).assign(species=species_counts)
    index_table = index_table.reindex(pd.Index(years, name="year"))
    return Indicator(
        index=index_table.fillna({"species": 0}).astype({"species": int}),
        smooth=compute_smoothed_index(chained, years, compute_base_weights(base, years)),
        base_year=base,
        species=tuple(species for species, reason in exclusion_reasons.items() if not reason),
        left_out={species: reason for species, reason in exclusion_reasons.items() if reason},
        period_bounds=config.periods,
        log_series=chained,
    )
