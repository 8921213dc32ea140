"""Formatting of numbers for display."""

import math
from collections.abc import Callable
from numbers import Integral, Real

import numpy as np

from rankframe._linalg.arrays import Array

MISSING_VALUE_TEXT = "\N{EN DASH}"
SIGNIFICANT_DIGITS = 3
# Magnitudes outside this range are written in scientific notation.
MIN_FIXED_POINT_MAGNITUDE = 1e-4
MAX_FIXED_POINT_MAGNITUDE = 1e15
MAX_COLUMN_DECIMALS = 6
# A column of integers in this range is taken to hold years, and gets no thousands separator.
MIN_YEAR = 1500
MAX_YEAR = 2200


def format_number(value: object) -> str:
    """Format with thousands separators, and only the decimals needed for three significant digits.

    A value that is not a number is converted with `str`.
    """
    if value is None:
        return MISSING_VALUE_TEXT
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    magnitude = abs(float(value))
    if math.isnan(magnitude):
        return MISSING_VALUE_TEXT
    if isinstance(value, Integral) or magnitude == 0:
        return f"{int(float(value)):,}"
    if not MIN_FIXED_POINT_MAGNITUDE <= magnitude < MAX_FIXED_POINT_MAGNITUDE:
        return f"{value:.{SIGNIFICANT_DIGITS}g}"
    return f"{value:,.{_count_decimals(magnitude)}f}"


def select_column_formatter(values: Array) -> Callable[[object], str]:
    """Use one number of decimals, so that the column aligns, unless its magnitudes vary widely."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    if not len(magnitudes) or magnitudes.max() >= MAX_FIXED_POINT_MAGNITUDE:
        return format_number
    if (magnitudes % 1 == 0).all():
        are_years = magnitudes.min() >= MIN_YEAR and magnitudes.max() <= MAX_YEAR
        return "{:.0f}".format if are_years else "{:,.0f}".format
    decimals = _count_decimals(float(np.median(magnitudes)))
    if decimals > MAX_COLUMN_DECIMALS or magnitudes.min() < 10.0**-decimals:
        return format_number
    return f"{{:,.{decimals}f}}".format


def _count_decimals(magnitude: float) -> int:
    return max(0, SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(magnitude)))
