"""Formats with typed columns: the SPSS and Stata readers, and the options shared with Parquet."""

import struct
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd

from rankframe._utils.labels import is_possible_identifier_name, is_text
from rankframe.errors import InputError
from rankframe.tables.header import validate_unique_names
from rankframe.tables.numeric_values import downcast_to_integer
from rankframe.tables.selection import Selection, parse_numbers
from rankframe.tables.tokens import has_only_two_letter_codes, is_numeric_string
from rankframe.tables.writing import to_string_array

type ValueLabels = Mapping[Any, str]
"""The label of each code of one variable. Codes are numbers or strings."""


def read_stata(path: Path) -> pd.DataFrame:
    """Read a .dta file. Extended missing values, such as .a, become NaN."""
    try:
        frame = pd.read_stata(path, convert_categoricals=False)
        with pd.read_stata(path, iterator=True) as reader:
            label_sets = reader.value_labels()
            # pandas has no public mapping from a variable to the name of its label set.
            label_set_names = reader._lbllist  # type: ignore[attr-defined]
    except (ValueError, struct.error) as error:
        raise InputError(f"it is not readable as a Stata file ({error}). Save it again.") from error
    labels_by_column = {
        column_name: label_sets[set_name]
        for column_name, set_name in zip(frame.columns, label_set_names, strict=True)
        if set_name in label_sets
    }
    return _convert_column_types(frame, labels_by_column, ordinal_columns=())


def read_spss(path: Path) -> pd.DataFrame:
    """Read a .sav or .zsav file. User-defined missing values become NaN."""
    if find_spec("pyreadstat") is None:
        raise InputError(
            "SPSS files need an optional dependency. "
            "Install it with `pip install 'rankframe[spss]'`."
        )
    import pyreadstat

    # Raises OSError for a path that does not exist, like the other readers.
    path.stat()
    try:
        frame, metadata = pyreadstat.read_sav(str(path))
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise InputError(f"it is not readable as an SPSS file ({error}). Save it again.") from error
    ordinal_columns = [
        name for name, measure in metadata.variable_measure.items() if measure == "ordinal"
    ]
    return _convert_column_types(frame, metadata.variable_value_labels, ordinal_columns)


def _make_labels_distinct(value_labels: ValueLabels) -> dict[Any, str]:
    """Map each code to a distinct category name.

    A label that several codes share, such as "." on the middle points of a scale, is prefixed with
    the code, as in "2: .". A blank label is replaced by the code. Labels are compared without case
    and surrounding spaces, because a result file must read back with the same categories.
    """

    def format_with_code(code: Any) -> str:
        code_text = f"{code:.15g}" if isinstance(code, Real) else str(code)
        label = value_labels[code].strip()
        return f"{code_text}: {label}" if label else code_text

    categories = {
        code: label if label.strip() else format_with_code(code)
        for code, label in value_labels.items()
    }
    # A prefixed label may in turn equal the plain label of another code.
    for _ in value_labels:
        keys = {code: name.strip().casefold() for code, name in categories.items()}
        key_counts = Counter(keys.values())
        if len(key_counts) == len(keys):
            break
        categories |= {code: format_with_code(code) for code in keys if key_counts[keys[code]] > 1}
    return categories


def _convert_column_types(
    frame: pd.DataFrame,
    labels_by_column: Mapping[Any, ValueLabels],
    ordinal_columns: Collection[Hashable],
) -> pd.DataFrame:
    """Convert columns in place to categorical, text with missing values, or integer.

    A column is categorical if all of its values have labels. If only some do, it is a numeric
    scale with labelled points.
    """
    for name, column in frame.items():
        value_labels = dict(sorted(labels_by_column.get(name, {}).items()))
        if value_labels and column.dropna().isin(value_labels).all():
            categories = _make_labels_distinct(value_labels)
            frame[name] = pd.Categorical(
                column.map(categories), list(categories.values()), ordered=name in ordinal_columns
            )
        elif is_text(column):
            is_na_a_label = has_only_two_letter_codes(to_string_array(column))
            frame[name] = column.mask(column.isin([""] if is_na_a_label else ["", "NA"]))
        elif column.dtype.kind == "f":
            frame[name] = downcast_to_integer(column.to_numpy())
    return frame


def apply_selection(frame: pd.DataFrame, selection: Selection, notes: list[str]) -> pd.DataFrame:
    """Apply the user's options. The index of the result is each row's position in `frame`."""
    names = [str(name).strip() for name in frame.columns]
    validate_unique_names(names)
    frame = frame.set_axis(names, axis=1).reset_index(drop=True)
    filters = selection.resolve_filters(
        names, len(frame), lambda index: to_string_array(frame.iloc[:, index])
    )
    for match in filters.sentinel_cells:
        name = names[match.column]
        frame[name] = frame[name].mask(match.row_mask)

    verbatim_columns = selection.match_columns(selection.text, names)
    for index, name in enumerate(names):
        column = frame[name]
        is_string_column = pd.api.types.infer_dtype(column) == "string"
        is_numeric = column.dtype.kind in "iuf"
        if (
            selection.na
            and not is_possible_identifier_name(name)
            and (is_numeric or is_text(column))
        ):
            sentinels = parse_numbers(selection.na) if is_numeric else selection.na
            column = column.mask(column.isin(sentinels))
            frame[name] = column
        if index in verbatim_columns:
            frame[name] = to_string_array(column).to_pandas().mask(column.isna())
        elif is_string_column and _is_majority_numeric(column):
            notes.append(f"Column {name!r} is stored as text, so its numbers are read as labels.")

    if filters.kept_row_mask.all() and len(filters.kept_columns) == len(names):
        return frame
    return frame.iloc[filters.kept_row_mask, filters.kept_columns]


def _is_majority_numeric(strings: pd.Series) -> bool:
    return 2 * is_numeric_string(to_string_array(strings.dropna())).sum() > strings.count()
