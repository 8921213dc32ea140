"""Conversion of columns to text, and a CSV writer that escapes spreadsheet formulas."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# Spreadsheets evaluate a cell with this prefix as a formula, unless an apostrophe precedes it.
# Text that already has an apostrophe gets another, so that the reader can always remove one.
FORMULA_PREFIX_PATTERN = r"'*\s*[=+\-@]"
# Signed numbers and signs alone have that prefix, but are not formulas.
_NON_FORMULA_PATTERN = r"^(?:[+-]+|[+-](?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|[+-][iI]nf)$"
_CELLS_PER_CHUNK = 4_000_000
_SIGNIFICANT_DIGITS = 4


def to_string_array(column: pd.Series | pd.Index) -> pa.Array:
    """Convert to Arrow strings: numbers in their shortest exact form, missing values as ""."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes = pd.Categorical(column).codes
        categories = to_string_array(column.dtype.categories)
        return categories.take(pa.array(codes, mask=codes < 0)).fill_null("")
    if column.dtype.kind not in "iuf" and not isinstance(column.dtype, pd.StringDtype):
        column = pd.Series(column.array)
        if column.dtype.kind == "O" or isinstance(column.dtype, pd.ArrowDtype):
            strings = pd.Series([_format_object(value) for value in column.tolist()], dtype=object)
        else:
            strings = column.astype(str)
        column = strings.where(column.notna(), "")
    return _cast_to_strings(column.values)


def _format_object(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


def _cast_to_strings(values: np.ndarray | pd.api.extensions.ExtensionArray) -> pa.Array:
    array = pa.array(values, from_pandas=True)
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    strings = array.cast(pa.string())
    return strings.fill_null("") if strings.null_count else strings


def build_text_frame(columns: Mapping[Any, pa.Array]) -> pd.DataFrame:
    """Wrap Arrow strings in a frame without copying. Python strings need far more memory."""
    arrays = {name: pd.arrays.ArrowStringArray(strings) for name, strings in columns.items()}
    return pd.DataFrame(arrays, copy=False)


def format_imputed_values(
    column: pd.Series, is_imputed: np.ndarray, *, is_integer: bool = False
) -> pa.Array:
    """Return `column[is_imputed]` as text, rounded to integers or to a meaningful precision."""
    if column.dtype.kind != "f":
        return to_string_array(column[is_imputed])
    all_values = column.to_numpy(getattr(column.dtype, "numpy_dtype", None), na_value=np.nan)
    imputed = all_values[is_imputed].astype(float)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        scale = 1.0 if is_integer else 10.0 ** _choose_decimal_places(imputed, all_values)
        # Adding 0.0 turns -0.0 into 0.0.
        rounded = np.round(imputed * scale) / scale + 0.0
    # An imputed value that equals an observed one, as in a two-valued column, stays exact.
    observed = np.sort(np.append(all_values[~is_imputed], np.inf))
    equals_observed = observed.take(np.searchsorted(observed, imputed), mode="clip") == imputed
    result = np.where(~np.isfinite(rounded) | equals_observed, imputed, rounded)
    return _cast_to_strings(result.astype(all_values.dtype))


def _choose_decimal_places(values: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Keep four significant digits, or enough to resolve 1% of the column's standard deviation."""
    non_missing = column[~np.isnan(column)]
    standard_deviation = non_missing.std(dtype=float) if len(non_missing) else 0
    min_decimals = 2 - np.floor(np.log10(standard_deviation))
    # Without this limit, a value near zero would get arbitrarily many decimal places.
    max_decimals = max(min_decimals + 3, _SIGNIFICANT_DIGITS)
    decimals = _SIGNIFICANT_DIGITS - 1 - np.floor(np.log10(np.abs(values)))
    return np.maximum(np.minimum(decimals, max_decimals), max(min_decimals, 0))


def write_csv(frame: pd.DataFrame, path: Path, *, index: bool | None = None) -> None:
    """Write UTF-8 with commas and decimal points, escaping formulas such as `=1+1`.

    With `index=None`, the index is written if it has a name or a non-integer type.
    """
    if index is None:
        index = frame.index.name is not None or frame.index.dtype.kind not in "iu"
    index_level_count = frame.index.nlevels if index else 0
    names = [*frame.index.names[:index_level_count], *frame.columns]
    header = _format_header(tuple("" if name is None else str(name) for name in names))
    with open(path, "wb") as file:
        file.write(f"{header}\n".encode())
        if not names:
            return
        rows_per_chunk = max(1, _CELLS_PER_CHUNK // len(names))
        is_single_chunk = len(frame) <= rows_per_chunk
        for start in range(0, len(frame), rows_per_chunk):
            chunk = frame if is_single_chunk else frame.iloc[start : start + rows_per_chunk]
            file.write(_format_lines(chunk, index_level_count))
            file.write(b"\n")


@lru_cache(32)
def _format_header(names: tuple[str, ...]) -> str:
    return ",".join(_escape_fields(pa.array(names, pa.string())).to_pylist())


def _format_lines(frame: pd.DataFrame, index_level_count: int) -> pa.Buffer:
    """Return the CSV lines of all rows, without a final newline."""
    columns = _format_columns(frame, index_level_count)
    lines = pc.binary_join_element_wise(*columns, ",")
    if len(columns) == 1:
        # Readers skip blank lines, and would lose the missing values of a single column.
        lines = pc.if_else(pc.equal(lines, ""), '""', lines)
    all_lines = pa.ListArray.from_arrays([0, len(lines)], lines)
    return pc.binary_join(all_lines, "\n")[0].as_buffer()


def _format_columns(frame: pd.DataFrame, index_level_count: int) -> list[pa.Array]:
    """Return the CSV fields of each index level and column.

    A wide table has thousands of columns, so those of one NumPy dtype are converted in one call,
    and all text columns are escaped in one call.
    """
    # Keyed by column position. Index levels have negative positions, and so come first.
    other_columns: dict[int, pd.Series | pd.Index] = {
        level - index_level_count: frame.index.get_level_values(level)
        for level in range(index_level_count)
    }
    positions_by_dtype = defaultdict(list)
    for position, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
            positions_by_dtype[dtype].append(position)
        else:
            other_columns[position] = frame.iloc[:, position]

    fields = {position: to_string_array(column) for position, column in other_columns.items()}
    text_positions = [
        position for position, column in other_columns.items() if column.dtype.kind not in "iuf"
    ]
    batches = []
    if text_positions:
        text = pa.concat_arrays([fields.pop(position) for position in text_positions])
        batches.append((text_positions, _escape_fields(text)))
    for positions in positions_by_dtype.values():
        numbers = frame if len(positions) == frame.shape[1] else frame.take(positions, axis=1)
        batches.append((positions, _cast_to_strings(numbers.to_numpy().ravel("F"))))

    row_count = len(frame)
    for positions, strings in batches:
        for index, position in enumerate(positions):
            fields[position] = strings.slice(index * row_count, row_count)
    return [fields[position] for position in sorted(fields)]


def _escape_fields(strings: pa.Array) -> pa.Array:
    """Prefix formulas with an apostrophe, and quote fields that contain a delimiter."""
    encoded = strings.dictionary_encode()
    tokens = encoded.dictionary
    is_formula = pc.and_not(
        pc.match_substring_regex(tokens, f"^{FORMULA_PREFIX_PATTERN}"),
        pc.match_substring_regex(tokens, _NON_FORMULA_PATTERN),
    )
    tokens = pc.if_else(is_formula, pc.binary_join_element_wise("'", tokens, ""), tokens)
    # The separators of other CSV dialects are quoted too, so that no reader splits a label.
    needs_quotes = pc.match_substring_regex(tokens, r'[,;|"\t\r\n]')
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(tokens, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted, tokens).take(encoded.indices)
