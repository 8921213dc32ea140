"""Detection and parsing of dates written as text.

There are three tests, because they answer different questions. `is_date_column` requires that the
values parse, since their years are then used. `has_date_prefix` and `contains_numeric_date` only
rule out that text is categorical or sortable, so they also accept dates that do not parse.
"""

import re
from collections.abc import Hashable
from contextlib import suppress

import pandas as pd

from rankframe._utils.labels import require_non_missing
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError
from rankframe.preprocessing.conversion import ColumnDtype

# Each word is a sequence of strptime directives. Separators are normalised to "-" before parsing.
_FIELD_ORDERS = "Ymd dmY mdY dmy mdy ymd dbY dBY bdY BdY dby Ybd bY BY"
DATE_FORMATS = ["%" + "-%".join(order) for order in _FIELD_ORDERS.split()] + ["%Y%m%d"]
# A number is a date only in the format YYYYMMDD, which has eight digits.
MIN_NUMERIC_DATE = 1e7
# `is_date_column` parses at most this many values, for speed.
MAX_SAMPLED_DATES = 100

_TIME_OF_DAY_PATTERN = r"[T ]+\d\d?:\d\d.*$"
_NORMALIZED_DATE_PATTERN = r"\w+-\w+-\w+|\d{8}|[^\W\d]+-\d{4}"
_DATE_PREFIX_PATTERN = re.compile(
    r"\s*(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4})\b"
)


def is_temporal_dtype(dtype: ColumnDtype) -> bool:
    """Whether `dtype` stores timestamps or durations."""
    return dtype.kind in "mM"


def has_date_prefix(label: Hashable) -> bool:
    """Whether a label starts like "2005-04-03", "3/4/05" or "3 April 2005"."""
    return _DATE_PREFIX_PATTERN.match(str(label)) is not None


def contains_numeric_date(labels: pd.Index) -> bool:
    """Whether any label contains three numbers joined by date separators."""
    return bool(labels.astype(str).str.contains(r"\d[-/.]\d+[-/.]\d").any())


def is_date_column(column: pd.Series) -> bool:
    """Whether the first non-missing values all parse in one of `DATE_FORMATS`."""
    if column.dtype.kind in "iuf" and not (column >= MIN_NUMERIC_DATE).any():
        return False
    sample = column.dropna()[:MAX_SAMPLED_DATES].drop_duplicates()
    return len(sample) > 0 and bool(_parse_in_each_format(sample, None))


def _parse_in_each_format(labels: pd.Series, date_format: str | None) -> dict[str, pd.Series]:
    """Map each format that parses all `labels` to the dates. `date_format` restricts the search."""
    if labels.dtype.kind == "M":
        return {"": pd.to_datetime(labels)}
    text = labels.astype(str).str.strip().str.removesuffix(".0")
    if "%H" not in (date_format or ""):
        text = text.str.replace(_TIME_OF_DAY_PATTERN, "", regex=True)
    has_custom_separators = bool(date_format and re.search(r"[/., ]", date_format))
    if not has_custom_separators:
        text = text.str.replace(r"[-/., ]+", "-", regex=True)
    if date_format is None and not text.str.fullmatch(_NORMALIZED_DATE_PATTERN).all():
        return {}
    dates_by_format = {}
    for candidate_format in [date_format] if date_format else DATE_FORMATS:
        with suppress(ValueError):
            dates_by_format[candidate_format] = pd.to_datetime(text, format=candidate_format)
    return dates_by_format


def parse_dates(
    column: pd.Series, date_format: str | None, *, should_parse_months: bool
) -> pd.DataFrame:
    """Return the "year" of each date and, with `should_parse_months`, its "month".

    Several formats may parse the column. That is an error only if they differ in those fields.
    """
    require_non_missing(column, column.name)
    codes, unique_values = pd.factorize(column)
    labels = pd.Series(unique_values)
    dates_by_format = _parse_in_each_format(labels, date_format)
    if not dates_by_format:
        raise InputError(
            f"Column {column.name!r} does not contain dates in a single format: "
            f"{format_labels(labels, 3)}. Correct them, or specify their format, such as ",
            Option("date_format", "%d.%m.%Y"),
            ".",
        )
    (first_format, first_dates), *alternatives = dates_by_format.items()
    fields = _extract_date_fields(first_dates, should_parse_months)
    for other_format, other_dates in alternatives:
        other_fields = _extract_date_fields(other_dates, should_parse_months)
        if not other_fields.equals(fields):
            index = int((other_fields != fields).any(axis=1).argmax())
            raise InputError(
                f"In column {column.name!r}, {labels[index]!r} may be "
                f"{first_dates[index]:%d %B %Y} or {other_dates[index]:%d %B %Y}. Pass ",
                Option("date_format", first_format),
                " or ",
                Option("date_format", other_format),
                ".",
            )
    return fields.iloc[codes].set_axis(column.index).astype(int)


def _extract_date_fields(dates: pd.Series, should_include_month: bool) -> pd.DataFrame:
    fields = {"year": dates.dt.year}
    if should_include_month:
        fields["month"] = dates.dt.month
    return pd.DataFrame(fields)
