"""Heuristics that find a data frame's row labels and its columns by name.

Only file readers and preprocessing use them; the numerical layers do not import pandas.
"""

import math
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError

# `is_measurement_column` examines at most this many rows, and this many other columns.
MAX_SAMPLED_ROWS = 2000
MAX_SAMPLED_COLUMNS = 100
# A column with fewer observed values gives no usable autocorrelation.
MIN_AUTOCORRELATION_ROWS = 4
# The bound on the probability that an arbitrary identifier is classified as a measurement.
MEASUREMENT_FALSE_POSITIVE_RATE = 0.02
# The number of column names that an error suggests.
MAX_LISTED_COLUMNS = 12

_RECORD_ID_PATTERN = "|".join(
    [
        "",
        r"unnamed:? ?\d*",
        r"row[ _.]?names?",
        r"(.*[ _.-])?(id|uuid)",
        r".*[ _.-]key",
        # Case-sensitive, to match "patientId" and not "acid".
        r".*(?-i:[a-z]I[Dd])",
    ]
)
_ENTITY_CODE_PATTERN = (
    r"(site|plot|station|location|locality|subject|sample|row)[ _.-]?(id|code|name|no|nr|number)"
)
_IDENTIFIER_NAME = re.compile(
    rf"{_RECORD_ID_PATTERN}|{_ENTITY_CODE_PATTERN}|site|plot|station|subject|row|name",
    re.IGNORECASE,
)
# Columns with these names are row labels about as often as they are measurements.
_AMBIGUOUS_NAME = re.compile(r"index|sample|location|locality", re.IGNORECASE)
# Such as "2004", "X2004" or "2004/05".
_YEAR_HEADER_PATTERN = r"\D{0,7}(19|20)\d\d([/-]\d+)?"


def is_identifier_name(name: Hashable) -> bool:
    """Whether a column name implies row labels, as "site" and "id" do."""
    return isinstance(name, str) and bool(_IDENTIFIER_NAME.fullmatch(name))


def is_record_id_name(name: Hashable) -> bool:
    """Whether a column name implies serial numbers or keys of records, as "patient_id" does."""
    return isinstance(name, str) and bool(re.fullmatch(_RECORD_ID_PATTERN, name, re.IGNORECASE))


def is_possible_identifier_name(name: Hashable) -> bool:
    """Like `is_identifier_name`, but also true of ambiguous names such as "sample"."""
    if is_identifier_name(name):
        return True
    return isinstance(name, str) and bool(_AMBIGUOUS_NAME.fullmatch(name))


def is_measurement_column(frame: pd.DataFrame, position: int) -> bool:
    """Whether rows with adjacent values in a numeric column are similar, as consecutive days are.

    The rows are sorted by the column at `position`. If it is an arbitrary identifier, the lag-1
    rank autocorrelation of every other column is 0 with standard error 1 / sqrt(n). The largest
    z-score is compared with a union bound on the normal tail.
    """
    row_step = max(math.ceil(len(frame) / MAX_SAMPLED_ROWS), 1)
    sample = frame.iloc[::row_step]
    other_positions = [
        index
        for index, dtype in enumerate(sample.dtypes)
        if dtype.kind in "iuf" and index != position
    ]
    order = np.argsort(sample.iloc[:, position].to_numpy(float, na_value=np.nan), kind="stable")
    z_scores = []
    for other_position in other_positions[:MAX_SAMPLED_COLUMNS]:
        ranks = sample.iloc[order, other_position].dropna().rank().to_numpy(float)
        if len(ranks) < MIN_AUTOCORRELATION_ROWS:
            continue
        centred = ranks - ranks.mean()
        if centred.any():
            autocorrelation = centred[1:] @ centred[:-1] / (centred @ centred)
            z_scores.append(autocorrelation * np.sqrt(len(ranks)))
    if not z_scores:
        return False
    return max(z_scores) > np.sqrt(2 * np.log(len(z_scores) / MEASUREMENT_FALSE_POSITIVE_RATE))


def is_unnamed_integer_index(labels: pd.Index) -> bool:
    """Whether `labels` could be pandas' default index, possibly after a shuffle or a split."""
    return labels.name is None and labels.dtype.kind in "iu"


def is_default_index(labels: pd.Index) -> bool:
    """Whether `labels` is pandas' default index 0, 1, ..., which identifies nothing."""
    return is_unnamed_integer_index(labels) and labels.equals(pd.RangeIndex(len(labels)))


def reset_unnamed_integer_index[T](data: T) -> T:
    """Renumber the rows from 0, so that they align by position with a table that has no index."""
    if isinstance(data, pd.DataFrame | pd.Series) and is_unnamed_integer_index(data.index):
        return data.reset_index(drop=True)
    return data


def is_text(values: pd.Series | pd.Index) -> bool:
    return pd.api.types.infer_dtype(values) in ("string", "categorical")


def has_label_column(frame: pd.DataFrame) -> bool:
    """Whether the row labels are in the first column, and not in the index.

    Labels are unique and non-missing. They are text, or else integers whose header is empty or an
    identifier name such as "site", or integers in a table whose other columns are all years.
    """
    if frame.shape[1] < 2 or not is_unnamed_integer_index(frame.index):
        return False
    first_column = frame.iloc[:, 0]
    name = frame.columns[0]
    is_integer = first_column.dtype.kind in "iu"
    if not (is_integer or is_text(first_column)):
        return False
    if not first_column.is_unique or first_column.hasnans:
        return False
    if not is_integer or is_identifier_name(name):
        return True
    if frame.columns[1:].astype(str).str.fullmatch(_YEAR_HEADER_PATTERN).all():
        # A header with two consecutive digits may be another year.
        return isinstance(name, str) and not re.search(r"\d\d", name)
    return is_possible_identifier_name(name) and not is_measurement_column(frame, 0)


def index_by_label_column(frame: pd.DataFrame) -> pd.DataFrame:
    """Move the first column to the index if it contains the row labels."""
    return frame.set_index(frame.columns[0]) if has_label_column(frame) else frame


def normalize_name(name: Hashable) -> str:
    """Remove whitespace and fold case."""
    return "".join(str(name).split()).casefold()


def find_column(frame: pd.DataFrame, name: Hashable) -> Hashable | None:
    """Return the label of the column that matches `name`, ignoring case and whitespace, or None."""
    if name is None or name in frame.columns:
        return name
    normalized_name = normalize_name(name)
    matches = [column for column in frame.columns if normalize_name(column) == normalized_name]
    if len(matches) > 1:
        raise InputError(
            f"Columns {matches[0]!r} and {matches[1]!r} could both be {name!r}. Rename one of them."
        )
    return matches[0] if matches else None


def require_column(frame: pd.DataFrame, name: Hashable) -> Hashable:
    """Like `find_column`, but raise `InputError` if no column matches."""
    column = find_column(frame, name)
    if column is not None:
        return column
    if len(frame.columns):
        hint = f"Choose from {format_labels(frame.columns, MAX_LISTED_COLUMNS)}."
    else:
        hint = "Add it."
    raise InputError(f"There is no column {name!r}. {hint}")


def require_non_missing(labels: Any, name: Hashable) -> None:
    """Raise `InputError` at the first missing entry of the array-like `labels`.

    `name` is the role of the labels in the message, such as "site".
    """
    is_missing = pd.isna(labels)
    if not is_missing.any():
        return
    record_number = int(np.argmax(is_missing)) + 1
    column_name = getattr(labels, "name", None) or name
    raise InputError(
        f"Record {record_number} has no {name}. Enter the value, or exclude such records with ",
        Option("drop_rows", f"{column_name}=", python_equivalent="dropna"),
        ".",
    )
