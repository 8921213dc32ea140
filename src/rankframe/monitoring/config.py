"""The settings of a trend analysis, and the validation of its periods against the survey."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError
from rankframe.monitoring.survey.records import SpeciesCounts
from rankframe.monitoring.trim import TrimSettings
from rankframe.preprocessing.time_labels import MAX_YEARS

type TrendModelName = Literal["state-space", "loris", "trim"]
type Period = tuple[int, int]
"""A first and a last year, both included."""
type BasePeriod = int | Period


@dataclass(frozen=True)
class TrendConfig:
    """Validated settings, shared by all species of a survey."""

    model: TrendModelName
    trim_settings: TrimSettings
    seed: int
    periods: tuple[Period, ...]
    """The period of the main slope is first."""
    base_period: BasePeriod | None
    """As requested. A species without a detection in it gets another."""
    recent_years: int

    def select_base_period(self, detection_years: Array, years: Array) -> BasePeriod:
        """Return the requested base if it has a detection, or else the first year that has one."""
        base = self.base_period
        if base is not None:
            is_within_years = years[0] <= np.min(base) <= np.max(base) <= years[-1]
            if is_within_years and compute_base_weights(base, detection_years).any():
                return base
        return int(detection_years[0] if len(detection_years) else years[0])


def format_period(period: Sequence[int]) -> str:
    return f"{period[0]} to {period[-1]}"


def format_base_period(base: BasePeriod) -> str:
    return format_period(base) if isinstance(base, tuple) else str(base)


def compute_base_weights(base: BasePeriod, years: Array) -> Array:
    """Return equal weights that sum to 1 over the `years` in `base`; all zero if there is none."""
    is_in_base = (years >= np.min(base)) & (years <= np.max(base))
    return divide_or_default(is_in_base, is_in_base.sum())


def _is_period(value: Any) -> bool:
    if not isinstance(value, Sequence | np.ndarray) or len(value) != 2:
        return False
    return all(isinstance(year, Integral) for year in value) and value[0] <= value[1]


def normalize_periods(periods: Any) -> list[Any]:
    """Wrap a single number of years, or a single pair of calendar years, in a list."""
    if not isinstance(periods, Iterable):
        return [periods]
    # A pair such as (5, 10) is two numbers of years, not a period.
    if _is_period(periods) and min(periods) > MAX_YEARS:
        return [periods]
    return list(periods)


def _get_survey_period(all_records: Sequence[SpeciesCounts]) -> Period:
    first_year = min(records.years[0] for records in all_records)
    last_year = max(records.years[-1] for records in all_records)
    return int(first_year), int(last_year)


def _find_years_with_count(all_records: Sequence[SpeciesCounts], min_count: int) -> Array:
    """Return the years in which any species reaches `min_count` at a site of positive weight."""
    years_by_species = []
    for records in all_records:
        counts = records.counts.to_numpy()
        if records.site_weights is not None:
            counts = counts[records.site_weights > 0]
        years_by_species.append(records.years[(counts >= min_count).any(axis=0)])
    return np.unique(np.concatenate(years_by_species))


def resolve_periods(
    requested_periods: Iterable[Any], all_records: Sequence[SpeciesCounts]
) -> tuple[Period, ...]:
    """Validate periods, clip them to the years of all species, and drop duplicates.

    Each is None for all years, a number of final years, or a first and a last year.
    """
    first_year, last_year = _get_survey_period(all_records)
    surveyed_years = _find_years_with_count(all_records, min_count=0)

    def count_surveyed_years(period: Period) -> int:
        return int(((surveyed_years >= period[0]) & (surveyed_years <= period[1])).sum())

    periods = []
    for period in requested_periods:
        if period is None:
            start, end = first_year, last_year
        elif isinstance(period, Integral) and 1 < int(period) <= MAX_YEARS:
            start, end = last_year - int(period) + 1, last_year
        elif _is_period(period) and count_surveyed_years(period) >= 2:
            start, end = map(int, period)
        else:
            raise InputError(
                f"The period {period!r} must be a number of years, or a first and a last year "
                f"that include two of the surveyed years, {format_labels(surveyed_years, 12)}."
            )
        periods.append((max(start, first_year), min(end, last_year)))
    return tuple(dict.fromkeys(periods))


def resolve_base_period(base_year: Any, all_records: Sequence[SpeciesCounts]) -> BasePeriod | None:
    """Check that the base lies within the survey, and that some species was detected in it."""
    if base_year is None:
        return None
    bounds: Any = (base_year, base_year) if isinstance(base_year, Integral) else base_year
    if not _is_period(bounds):
        raise InputError(
            Option("base_year", base_year), " must be a year, or a first and a last year."
        )
    start, end = map(int, bounds)
    base = start if start == end else (start, end)

    detection_years = _find_years_with_count(all_records, min_count=1)
    if not len(detection_years):
        return base
    first_year, last_year = _get_survey_period(all_records)
    if start < first_year or end > last_year:
        problem = "is outside the survey"
    elif not compute_base_weights(base, detection_years).any():
        problem = "has an observed total of 0, or no survey"
    else:
        return base
    noun = "year" if start == end else "period"
    raise InputError(
        f"The base {noun} {format_base_period(base)} {problem}. "
        f"Choose one with counts, from {detection_years[0]} to {detection_years[-1]}, with ",
        Option("base_year"),
        ".",
    )
