"""Month labels, and survey seasons: which months are used, and to which year each belongs."""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._utils.labels import normalize_name
from rankframe._utils.messages import format_labels
from rankframe.errors import InputError

MONTH_NAMES = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
]
# By month, the names in other European languages that have the English three-letter abbreviation.
_MONTH_NAME_VARIANTS = [
    "janeiro januari január janvier",
    "febbraio febrer febrero februari februarie február",
    "marec marco março mars martie marts marz marzo",
    "aprile aprilie aprill",
    "mayo",
    "junho junij junio juny",
    "julho julij julio juliol",
    "augusti augustus augusztus",
    "septembre septembrie septiembre",
    "octobre octombrie octubre",
    "novembre novembro noviembre",
    "decembre decembrie",
]
MIN_MONTH_ABBREVIATION_LENGTH = 3
# Maps each name and each of its abbreviations, in lower case, to the month number.
_MONTH_NUMBERS = {
    name[:length]: month_index + 1
    for month_index, variants in enumerate(_MONTH_NAME_VARIANTS)
    for name in [MONTH_NAMES[month_index].lower(), *variants.split()]
    for length in range(MIN_MONTH_ABBREVIATION_LENGTH, len(name) + 1)
}
# One word, and then only punctuation and digits, as in "Jan." or "Jan-05".
_MONTH_LABEL_PATTERN = re.compile(r"([^\W\d_]+)[\W\d_]*")
# Applies to years that are labelled as seasons, such as "2000/01", when no start month is set.
DEFAULT_SEASON_START_MONTH = 7
# The format of a column of years is inferred from this many values, for speed.
MAX_SAMPLED_YEARS = 100


def parse_month_labels(labels: pd.Index) -> Array:
    """Return the month number of each label, from 1 to 12, or NaN if it is not a month."""
    if isinstance(labels, pd.DatetimeIndex):
        return np.asarray(labels.month, dtype=float)
    texts = labels.astype(str).str.strip().str.lower().fillna("")
    months = pd.to_numeric(pd.Index(list(map(_replace_month_name, texts))), errors="coerce")
    return np.where(months.isin(range(1, 13)), months, np.nan)


def _replace_month_name(text: str) -> int | str:
    """Return the number of a lower-case month name or abbreviation, and other text unchanged."""
    match = _MONTH_LABEL_PATTERN.fullmatch(text)
    return text if match is None else _MONTH_NUMBERS.get(match[1], text)


def require_month_numbers(labels: pd.Index) -> Array:
    """Like `parse_month_labels`, but return integers and raise for an invalid label."""
    months = parse_month_labels(labels)
    is_invalid = np.isnan(months)
    if is_invalid.any():
        raise InputError(
            f"{format_labels(labels[is_invalid])} is not a month. Use 1 to 12, or English names."
        )
    return months.astype(int)


def _parse_month_selection(selection: Any) -> tuple[int, ...]:
    """Parse a month, a sequence of months, or text with ranges, such as "Nov-Feb" or "9,11-1"."""
    items = selection.split(",") if isinstance(selection, str) else np.ravel(selection)
    months: list[int] = []
    for item in items:
        endpoint_labels = re.split(r"\s*[-:\N{EN DASH}]\s*|\s+to\s+", str(item))
        endpoints = require_month_numbers(pd.Index(endpoint_labels)).tolist()
        n_months = (endpoints[-1] - endpoints[0]) % 12 + 1
        months += [(endpoints[0] + offset - 1) % 12 + 1 for offset in range(n_months)]
    return tuple(months)


class SeasonConfig(NamedTuple):
    """The definition of a survey year. A season is labelled with the year in which it starts."""

    start_month: int | None = None
    """None means January."""
    months: tuple[int, ...] | None = None
    """The months to use. None means all."""
    yearly_aggregation: str | None = None
    """How monthly totals are aggregated to a yearly total."""
    has_season_labels: bool = False
    """Whether the table's years already denote seasons rather than calendar years."""

    @classmethod
    def from_options(cls, season_start: Any, months: Any, yearly_aggregation: str | None) -> Self:
        """Without `season_start`, `months` that span New Year start the season with their first."""
        selected_months = None if months is None else _parse_month_selection(months)
        start_month = None
        if season_start is not None:
            start_month = int(require_month_numbers(pd.Index([season_start]))[0])
        elif selected_months and selected_months[-1] < selected_months[0]:
            start_month = selected_months[0]
        return cls(start_month, selected_months, yearly_aggregation)

    def adjust_to_year_column(self, name: Hashable, years: pd.Series) -> Self:
        """Detect season labels: values such as "2000/01", or a column "season" or "winter"."""
        has_year_ranges = (
            years.dtype.kind not in "iuf"
            and years[:MAX_SAMPLED_YEARS].astype(str).str.contains("[/-]").all()
        )
        if has_year_ranges:
            start_month = self.start_month or DEFAULT_SEASON_START_MONTH
            return self._replace(start_month=start_month, has_season_labels=True)
        return self._replace(has_season_labels=normalize_name(name) in ("season", "winter"))

    def compute_year_lag(self, months: Array) -> Array:
        """Return the table's year minus the season's year for each month: 0 or 1, as booleans."""
        if self.has_season_labels:
            return np.zeros(np.shape(months), bool)
        return months < (self.start_month or 1)

    def to_month_positions(self, months: Array) -> Array:
        """Renumber calendar months from 1 to 12, with 1 for the start of the season."""
        return (months - (self.start_month or 1)) % 12 + 1

    def is_selected_month(self, months: Array) -> Array:
        return np.isin(months, self.months or range(1, 13))

    def to_season_years(self, occasions: pd.Index) -> Array:
        """Return the season of each year or `(year, month)` pair."""
        years = occasions.get_level_values(0).to_numpy()
        if occasions.nlevels == 1 or self.start_month is None:
            return years
        return years - self.compute_year_lag(occasions.get_level_values(1).to_numpy())


CALENDAR_YEAR = SeasonConfig()
