"""Parsing of year and month labels, and the regular grid of survey occasions that they span.

An occasion is a year, or a `(year, month)` pair, whether or not any site was visited in it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._utils.labels import normalize_name, require_non_missing
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError
from rankframe.preprocessing.conversion import to_float_array
from rankframe.preprocessing.seasons import (
    CALENDAR_YEAR,
    SeasonConfig,
    parse_month_labels,
    require_month_numbers,
)

# A number outside this range is a year only if the context says so.
MIN_CALENDAR_YEAR = 1500
MAX_CALENDAR_YEAR = 2200
MAX_CALENDAR_SPAN = MAX_CALENDAR_YEAR - MIN_CALENDAR_YEAR
# The maximum length of a survey. A longer span usually comes from a mistyped year.
MAX_YEARS = 300
# Two-digit years are assigned to two centuries only across a gap longer than this.
MIN_CENTURY_GAP = 30
TABLE_LAYOUT_HINT = (
    "A wide table has a row for each site and a column for each year; a long one has the "
    "columns site, year and count."
)

_DATE_INDEX_TYPES = (pd.DatetimeIndex, pd.PeriodIndex)
_YEAR_PATTERN = (
    r"(?i)^\s*(?:x|y|yr|year|winter|count)?[ _.]?(\d{4})(?:\.0|[/-]\d{2}|[/-]\d{4})?\s*$"
)
# Matches the season 98/99 and the year '98.
_TWO_DIGIT_YEAR_PATTERN = r"^'?(\d\d)[/-]\d\d$|^'(\d\d)$"
_YEAR_MONTH_PATTERN = r"^(?P<year>\d{4})-(?P<month>\d\d)(?:-01)?$"


def extract_calendar_years(labels: pd.Index) -> Array:
    """Return the four-digit year of each label such as 2001, "X2001" or "2001/02", or NaN."""
    if labels.dtype.kind in "iu":
        years = to_float_array(labels)
    else:
        years = to_float_array(labels.astype(str).str.extract(_YEAR_PATTERN)[0])
    return np.where((years >= MIN_CALENDAR_YEAR) & (years <= MAX_CALENDAR_YEAR), years, np.nan)


def parse_year_labels(labels: pd.Index) -> Array:
    """Parse labels that are known to denote years, with NaN for an invalid label.

    Unlike `extract_calendar_years`, this accepts dates, two-digit years, and any other integer as
    the sequence number of a season.
    """
    if isinstance(labels, _DATE_INDEX_TYPES):
        return np.asarray(labels.year, dtype=float)
    if labels.dtype.kind in "iu" and ((labels >= 1000) & (labels < 3000)).all():
        return np.asarray(labels, dtype=float)
    calendar_years = extract_calendar_years(labels)
    digits = labels.astype(str).str.replace(_TWO_DIGIT_YEAR_PATTERN, r"\1\2", regex=True)
    numbers = np.asarray(pd.to_numeric(digits, errors="coerce"), float)
    years = np.where(np.isnan(calendar_years), numbers, calendar_years)
    is_integer = np.isfinite(years) & (np.floor(years) == years)
    return _infer_centuries(np.where(is_integer, years, np.nan))


def _infer_centuries(years: Array) -> Array:
    """Expand two-digit years that are much closer across the year 2000, such as 98, 99, 00, 01."""
    sorted_years = np.unique(years[~np.isnan(years)])
    if len(sorted_years) < 2 or sorted_years[0] < 0 or sorted_years[-1] >= 100:
        return years
    gaps = np.diff(sorted_years)
    gap_across_century = sorted_years[0] + 100 - sorted_years[-1]
    if gaps.max() <= max(2 * gap_across_century, MIN_CENTURY_GAP):
        return years
    return years + np.where(years > sorted_years[gaps.argmax()], 1900, 2000)


def parse_distinct_years(labels: pd.Index) -> Array | None:
    """Return the years if every label is a different year, and otherwise None.

    In an index named "year", any integers are years.
    """
    if len(labels) > MAX_CALENDAR_SPAN or labels.nlevels > 1:
        return None
    if isinstance(labels, _DATE_INDEX_TYPES) or normalize_name(labels.name) == "year":
        years = parse_year_labels(labels)
    else:
        years = extract_calendar_years(labels)
    are_distinct = len(set(years)) == len(years) > 0
    # The range is NaN, which fails the comparison, if any label is not a year.
    return years if are_distinct and np.ptp(years) <= MAX_CALENDAR_SPAN else None


def is_year_month_index(labels: pd.Index) -> bool:
    return [str(name).lower() for name in labels.names] == ["year", "month"]


def is_time_index(labels: pd.Index) -> bool:
    return is_year_month_index(labels) or parse_distinct_years(labels) is not None


def _require_year_numbers(labels: pd.Index) -> Array:
    years = parse_year_labels(labels)
    is_invalid = np.isnan(years)
    if is_invalid.any():
        raise InputError(
            f"{format_labels(labels[is_invalid])} cannot be read as years. {TABLE_LAYOUT_HINT}"
        )
    return years.astype(int)


def _parse_values(values: Any, parse_labels: Callable[[pd.Index], Array], role: str) -> Array:
    """Apply `parse_labels` once per distinct value."""
    require_non_missing(values, role)
    codes, labels = pd.factorize(values)
    return parse_labels(pd.Index(np.asarray(labels)))[codes]


def to_year_numbers(values: Any) -> Array:
    """Convert year labels to integers. A missing or invalid label is an error."""
    array = np.asarray(values)
    if array.dtype.kind == "i" and (array >= 100).all():
        return array.astype(int)
    return _parse_values(values, _require_year_numbers, "year")


def to_month_numbers(values: Any) -> Array:
    """Convert month labels to integers from 1 to 12. A missing or invalid label is an error."""
    return _parse_values(values, require_month_numbers, "month")


def build_occasions(
    years: Any, months: Any = None, seasons: SeasonConfig = CALENDAR_YEAR
) -> tuple[pd.Index, Array]:
    """Return all occasions from the first season to the last, and the position of each input.

    With `months`, every season has each month that occurs in any season.
    """
    month_numbers = None if months is None else to_month_numbers(months)
    season_years = to_year_numbers(years)
    if month_numbers is not None:
        season_years = season_years - seasons.compute_year_lag(month_numbers)
    first_year = season_years.min()
    last_year = season_years.max()
    if last_year - first_year >= MAX_YEARS:
        raise InputError(
            f"The years range from {first_year} to {last_year}, which exceeds the limit of "
            f"{MAX_YEARS} years. Correct the mistyped year, or specify the survey's years with ",
            Option("years"),
            ".",
        )
    all_years = np.arange(first_year, last_year + 1)
    year_positions = season_years - first_year
    if month_numbers is None:
        return pd.Index(all_years, name="year"), year_positions
    _, first_occurrences, month_positions = np.unique(
        seasons.to_month_positions(month_numbers), return_index=True, return_inverse=True
    )
    season_months = month_numbers[first_occurrences]
    occasion_years = np.add.outer(all_years, seasons.compute_year_lag(season_months)).ravel()
    occasion_months = np.tile(season_months, len(all_years))
    occasions = pd.MultiIndex.from_arrays(
        [occasion_years, occasion_months], names=["year", "month"]
    )
    return occasions, year_positions * len(season_months) + month_positions


def _split_years_and_months(labels: pd.Index) -> tuple[pd.Index, pd.Index | pd.Series | None]:
    """Split distinct labels, which are years, `(year, month)` pairs, or text such as "2001-02"."""
    if labels.nlevels > 1:
        return labels.get_level_values(0), labels.get_level_values(1)
    # "2001-02" is a season unless another label has the same year.
    if len(set(parse_year_labels(labels))) == len(labels):
        return labels, None
    fields = labels.astype(str).str.extract(_YEAR_MONTH_PATTERN)
    years = pd.Index(fields["year"].fillna(pd.Series(labels)))
    months = fields["month"] if fields["month"].count() else None
    return years, months


def build_wide_occasions(
    labels: pd.Index, seasons: SeasonConfig = CALENDAR_YEAR
) -> tuple[pd.Index, Array]:
    """Like `build_occasions`, for the column labels of a wide table."""
    years, months = _split_years_and_months(labels)
    occasions, positions = build_occasions(years, months, seasons)
    is_duplicate = pd.Index(positions).duplicated()
    if is_duplicate.any():
        raise InputError(
            f"The year {format_labels(labels[is_duplicate])} has two columns. Merge them."
        )
    return occasions, positions


def encode_occasions(labels: pd.Index) -> Array:
    """Encode distinct labels of any format as `100 * year + month`, or NaN. No month is 0."""
    years, months = _split_years_and_months(labels)
    codes = 100 * parse_year_labels(years)
    if months is None:
        return codes
    return codes + parse_month_labels(pd.Index(months))


def restore_occasion_labels(
    input_labels: pd.Index, occasions: pd.Index, positions: Array
) -> pd.Index:
    """Return `occasions` with `input_labels` at `positions`.

    The other years become strings if the input labels are. `(year, month)` pairs are unchanged.
    """
    if occasions.nlevels > 1:
        return occasions
    if np.array_equal(positions, np.arange(len(occasions))):
        return input_labels
    if isinstance(input_labels[0], str):
        occasions = occasions.astype(str)
    labels = np.array(occasions, dtype=object)
    labels[positions] = input_labels
    return pd.Index(labels.tolist(), name=input_labels.name)


def complete_occasions(labels: pd.Index) -> pd.Index:
    """Sort distinct labels and, if they are occasions, insert the absent ones between them."""
    years = None if labels.dtype.kind == "M" else parse_distinct_years(labels)
    are_survey_years = years is not None and np.ptp(years) < MAX_YEARS
    if not (are_survey_years or is_year_month_index(labels)):
        return labels.sort_values()
    occasions, positions = build_occasions(*_split_years_and_months(labels))
    return restore_occasion_labels(labels, occasions, positions).set_names(labels.names)
