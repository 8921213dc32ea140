"""The `Slope` result: a yearly change with its confidence interval, TRIM's class, and its text."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from rankframe._utils.validation import check_option

TREND_CATEGORIES = (
    "strong decrease",
    "moderate decrease",
    "uncertain",
    "stable",
    "moderate increase",
    "strong increase",
)
# TRIM's class boundaries for the yearly multiplier.
STRONG_DECREASE_MULTIPLIER = 0.95
STRONG_INCREASE_MULTIPLIER = 1.05
# Rounding error must not make an exactly constant series an increase or a decrease.
MULTIPLIER_TOLERANCE = 1e-9
# Logs are capped here before exponentiation, to avoid overflow.
MAX_LOG_VALUE = 50


@dataclass(frozen=True, repr=False)
class Slope:
    """The yearly change in the log of a total or an index, with its 95% confidence interval.

    Attributes:
        log_slope: The least-squares slope of the logs on the year.
        se: The standard error of `log_slope`.
        lower: The lower confidence limit of `log_slope`.
        upper: The upper confidence limit of `log_slope`.
        first_year: The first year of the regression.
        last_year: The last year of the regression.
        reason: Why the class is `"unknown"` and the estimates are NaN; otherwise empty.
    """

    log_slope: float
    se: float
    lower: float
    upper: float
    first_year: int
    last_year: int
    reason: str = ""

    @classmethod
    def create_unknown(cls, first_year: int, last_year: int, reason: str) -> Self:
        """Create the slope of a period for which none can be estimated.

        Args:
            first_year: The first year of the period.
            last_year: The last year of the period.
            reason: Why there is no estimate.

        Returns:
            A slope of class `"unknown"`.
        """
        return cls(np.nan, np.nan, np.nan, np.nan, first_year, last_year, reason)

    @property
    def multiplier(self) -> float:
        """The factor by which the total changes in a year."""
        return float(np.exp(self.log_slope))

    @property
    def total_change(self) -> float:
        """The trend's relative change over the whole period: -0.3 is a decrease of 30%."""
        return self._compute_total_change(self.log_slope)

    @property
    def total_lower(self) -> float:
        """The lower confidence limit of `total_change`."""
        return self._compute_total_change(self.lower)

    @property
    def total_upper(self) -> float:
        """The upper confidence limit of `total_change`."""
        return self._compute_total_change(self.upper)

    def _compute_total_change(self, log_slope: float) -> float:
        log_change = log_slope * (self.last_year - self.first_year)
        return float(np.expm1(np.minimum(log_change, MAX_LOG_VALUE)))

    @property
    def category(self) -> str:
        """TRIM's class, from the confidence interval of `multiplier`, or `"unknown"`."""
        return "unknown" if self.reason else _classify_interval(self.lower, self.upper)

    @property
    def rank(self) -> float:
        """The index of the class, from strong decrease (0) to strong increase (5), or NaN."""
        return np.nan if self.reason else TREND_CATEGORIES.index(self.category)

    @property
    def bordering(self) -> str | None:
        """The adjacent class that an interval 10% narrower or wider would give, if any."""
        if self.reason:
            return None
        # Each limit moves by 5% of the width.
        step = (self.upper - self.lower) / 20
        for shift in (-step, step):
            category = _classify_interval(self.lower - shift, self.upper + shift)
            if category != self.category:
                return category
        return None

    def as_dict(self) -> dict[str, str | float]:
        """Convert the slope to a row of a table.

        Returns:
            The class, the relative changes per year and over the period with their limits, the
            multiplier, and the attributes.
        """
        change, lower, upper = np.expm1([self.log_slope, self.lower, self.upper]).tolist()
        return {
            "category": self.category,
            "yearly_change": change,
            "yearly_lower": lower,
            "yearly_upper": upper,
            "total_change": self.total_change,
            "total_lower": self.total_lower,
            "total_upper": self.total_upper,
            "multiplier": self.multiplier,
            **vars(self),
        }

    def _format_estimate(self, formatted_values: Iterable[str]) -> str:
        """Join the text of an estimate and its two limits."""
        if self.reason:
            return ""
        estimate, lower, upper = formatted_values
        if np.isnan(self.lower):
            return f"{estimate}, no interval"
        return f"{estimate} ({lower} to {upper})"

    @property
    def yearly(self) -> str:
        """The change per year with its confidence interval, as text."""
        changes = np.expm1([self.log_slope, self.lower, self.upper])
        return self._format_estimate(f"{change:+z.1%}" for change in changes)

    @property
    def total(self) -> str:
        """The change over the period with its confidence interval, as text."""
        changes = [self.total_change, self.total_lower, self.total_upper]
        return self._format_estimate(map(_format_total_change, changes))

    def __repr__(self) -> str:
        period = f"from {self.first_year} to {self.last_year}"
        if self.reason:
            return f"Unknown {period}: {self.reason}."
        adjacent_class = f", bordering on {self.bordering}" if self.bordering else ""
        # Each unit goes between the estimate and its interval.
        yearly = re.sub(r"(?=,| \()", " a year", self.yearly, count=1)
        yearly = yearly.replace("(", "(95% interval ")
        total = re.sub(r"(?=, | \()", " in all", self.total, count=1)
        return f"{self.category.capitalize()} {period}{adjacent_class}: {yearly}, or {total}."


def _classify_interval(log_lower: float, log_upper: float) -> str:
    lower, upper = np.exp([log_lower, log_upper])
    if lower > STRONG_INCREASE_MULTIPLIER:
        return "strong increase"
    if lower > 1 + MULTIPLIER_TOLERANCE:
        return "moderate increase"
    if upper < STRONG_DECREASE_MULTIPLIER:
        return "strong decrease"
    if upper < 1 - MULTIPLIER_TOLERANCE:
        return "moderate decrease"
    if lower > STRONG_DECREASE_MULTIPLIER and upper < STRONG_INCREASE_MULTIPLIER:
        return "stable"
    return "uncertain"


def _format_total_change(change: float) -> str:
    """Format a relative change as a percentage, or from tenfold upwards as a factor."""
    if change >= 1e4:
        return "over 10,000-fold"
    if change >= 9:
        rounded_factor = float(f"{change + 1:.2g}")
        return f"{rounded_factor:,.0f}-fold"
    if change > -0.995:
        return f"{change:+z.0%}"
    # Rounding to -100% would suggest extinction.
    return f"{max(change, -0.999):+.1%}"


def validate_period(first_year: int, last_year: int) -> None:
    check_option("first_year", first_year, is_integer=True, minimum=0)
    check_option("last_year", last_year, is_integer=True, minimum=first_year + 1)


def format_slopes(slopes: Mapping[Any, Slope], label_name: str, max_rows: int | None = None) -> str:
    """Format labelled slopes as a text table, with a column of years if these differ."""
    rows = [(label, slope.category, slope.yearly, slope.total) for label, slope in slopes.items()]
    table = pd.DataFrame(rows, columns=[label_name, "trend", "a year", "in all"])
    year_ranges = [f"{slope.first_year}-{slope.last_year}" for slope in slopes.values()]
    if len(set(year_ranges)) > 1:
        table["years"] = year_ranges
    return table.to_string(index=False, max_rows=max_rows)


def build_slopes_table(
    slopes: Mapping[Any, Slope], index_name: str | tuple[str, ...]
) -> pd.DataFrame:
    rows = [slope.as_dict() for slope in slopes.values()]
    return pd.DataFrame(rows, pd.Index(list(slopes), name=index_name))
