"""Number conversions that all file formats share."""

import math
import re

import numpy as np

# float64 represents every integer of smaller magnitude exactly.
EXACT_INTEGER_LIMIT = 2**53
_THOUSANDS_COMMA_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


def parse_number(text: str, *, has_decimal_comma: bool = False) -> float:
    """Parse a number with a decimal point or a decimal comma. Return NaN for other text.

    The ambiguous comma in "1,000" separates thousands, unless `has_decimal_comma` is set.
    """
    # float() accepts underscores between digits, but "1_2" is a label.
    if "_" in text:
        return math.nan
    if not has_decimal_comma and _THOUSANDS_COMMA_PATTERN.fullmatch(text):
        text = text.replace(",", "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def requires_decimal_comma(text: str) -> bool:
    """Return whether `text` is a number whose comma cannot separate thousands, such as "1,5"."""
    if "," not in text or _THOUSANDS_COMMA_PATTERN.fullmatch(text):
        return False
    return not math.isnan(parse_number(text))


def downcast_to_integer(values: np.ndarray) -> np.ndarray:
    """Return floats as int64 if all are exact integers, and unchanged otherwise."""
    if (np.abs(values) < EXACT_INTEGER_LIMIT).all() and (values == np.rint(values)).all():
        return values.astype(np.int64)
    return values
