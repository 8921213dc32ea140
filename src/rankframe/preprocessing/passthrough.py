"""Detection of passthrough columns, which are not modelled: identifiers, dates and free text.

A reason is a predicate, such as "holds dates". It is printed after the column's name, and written
to the `note` column of the output.
"""

import re
import warnings
from collections.abc import Hashable

import numpy as np
import pandas as pd

from rankframe._utils.labels import is_identifier_name, is_record_id_name
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import DataWarning, InputError
from rankframe.loris.objective.families import FAMILIES
from rankframe.preprocessing.dates import has_date_prefix, is_temporal_dtype
from rankframe.preprocessing.hyperparameters import HYPERPARAMETERS
from rankframe.preprocessing.profile import MAX_CATEGORIES, TableProfile

IDENTIFIER_REASON = "is an identifier"
SENTINEL_OPTION = Option("na", "CODE", python_equivalent="NaN")
# Accepts any decimal and thousands separators. A leading zero, as in "007", indicates a label.
_NUMBER_PATTERN = re.compile(r"\s*[+-]?(?!0\d)\d[\d.,' ]*([eE][+-]?\d+)?\s*%?$")


def find_passthrough_reason(
    profile: TableProfile, position: int, family_name: str, may_be_row_number: bool
) -> str | None:
    """Return why a column is not modelled, or None if it is.

    A numeric column is an identifier only if `may_be_row_number`. Raises `InputError` if the
    column cannot have the requested family.
    """
    if family_name == "passthrough":
        return "was set to pass through"
    if position not in profile.category_counts:
        if family_name == "auto" and may_be_row_number and _is_numeric_id(profile, position):
            return IDENTIFIER_REASON
        return None
    name = profile.columns[position]
    counts = profile.category_counts[position]
    dtype = profile.dtypes[position]
    if counts is None:
        if family_name != "auto":
            raise InputError(
                f"Column {name!r} holds dates or over {MAX_CATEGORIES} labels, so it cannot be "
                f"{family_name}. Set its family to 'passthrough'."
            )
        if is_temporal_dtype(dtype):
            return "holds dates"
        return "holds dates, identifiers or free text"
    if len(counts) == 0:
        return "is empty"
    if family_name != "auto":
        if not FAMILIES[family_name].has_categories and dtype.kind != "b":
            raise _build_text_column_error(name, counts, family_name)
        return None
    if is_record_id_name(name):
        return IDENTIFIER_REASON
    if isinstance(dtype, pd.CategoricalDtype) and counts.max() > 1:
        return None
    if all(map(has_date_prefix, counts.index)):
        return "holds dates"
    check_numeric_strings(name, counts)
    if _has_high_cardinality(counts.index, profile["count"][position]):
        return "holds identifiers or free text"
    return None


def _is_numeric_string(label: Hashable) -> bool:
    return _NUMBER_PATTERN.match(str(label)) is not None


def _build_text_column_error(name: Hashable, counts: pd.Series, family_name: str) -> InputError:
    non_numeric_labels = [label for label in counts.index if not _is_numeric_string(label)]
    examples = format_labels(non_numeric_labels or counts.index, 2)
    return InputError(
        f"Column {name!r} holds text, such as {examples}, but the {family_name} family needs "
        "numbers. Convert it, using ",
        SENTINEL_OPTION,
        " for a missing value, or name the family of each column.",
    )


def _has_high_cardinality(labels: pd.Index, n_observed: float) -> bool:
    """Whether there are too many distinct labels, for their frequency, to be categories."""
    n_labels = len(labels)
    if n_labels == n_observed >= HYPERPARAMETERS.min_unique_labels:
        return True
    if n_labels > max(HYPERPARAMETERS.low_cardinality, n_observed / 2):
        return True
    if n_labels <= HYPERPARAMETERS.high_cardinality:
        return False
    # The identifiers of subjects with several rows each differ only in a serial number.
    templates = {re.sub(r"\d+", "0", str(label)) for label in labels}
    are_serial_ids = len(templates) == 1 and not _is_numeric_string(labels[0])
    return are_serial_ids or HYPERPARAMETERS.min_rows_per_category * n_labels > n_observed


def _is_numeric_id(profile: TableProfile, position: int) -> bool:
    """Whether an integer column is named like an identifier, or numbers the rows consecutively."""
    name = profile.columns[position]
    count = profile["count"][position]
    if profile["n_fractional"][position] or not count:
        return False
    if is_identifier_name(name):
        return True
    span = profile["max"][position] - profile["min"][position] + 1
    has_one_integer_per_row = span == count == profile.n_rows >= HYPERPARAMETERS.min_numbered_rows
    if not (isinstance(name, str) and has_one_integer_per_row):
        return False
    # A permutation of n consecutive integers has the variance (n^2 - 1) / 12.
    return bool(np.isclose(profile.variance[position], (count**2 - 1) / 12, rtol=1e-9))


def check_numeric_strings(name: Hashable, counts: pd.Series) -> None:
    """Prevent numbers stored as text from silently becoming categories.

    A few integers may be category codes, and only cause a warning. Other numbers are an error.
    """
    numeric_labels = [
        label
        for label in counts.index
        if not isinstance(label, bool | np.bool_) and _is_numeric_string(label)
    ]
    is_mostly_numeric = len(numeric_labels) >= HYPERPARAMETERS.min_numeric_fraction * len(counts)
    if len(counts) <= 2 or not is_mostly_numeric or is_identifier_name(name):
        return
    message = f"Column {name!r} holds numbers as text, such as {format_labels(numeric_labels, 2)}"
    if other_labels := [label for label in counts.index if label not in numeric_labels]:
        message += f", beside {format_labels(other_labels, 2)}"
    are_integers = all(str(label).strip().isdigit() for label in numeric_labels)
    if len(counts) > HYPERPARAMETERS.max_category_codes or not are_integers:
        raise InputError(
            f"{message}. If they are quantities, convert them, using ",
            SENTINEL_OPTION,
            " for a missing value. If they are labels, use ",
            Option("text", name, python_equivalent="the category type"),
            ".",
        )
    warnings.warn(
        f"{message}. They are taken as labels; convert them if they are quantities.",
        DataWarning,
        stacklevel=2,
    )
