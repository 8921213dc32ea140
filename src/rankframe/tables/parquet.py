"""A Parquet file or directory as one table, which is read whole or in chunks of row groups."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rankframe.errors import InputError
from rankframe.tables.numeric_values import EXACT_INTEGER_LIMIT

if TYPE_CHECKING:
    from pyarrow.dataset import Dataset, ParquetFileFragment

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_MAX_INT64_DIGITS = 18
# No leading zeros: as integers, the keys 007 and 7 would be equal.
_INTEGER_KEY_PATTERN = re.compile(r"0|-?[1-9]\d{0,17}")
_NULLABLE_DTYPE_PATTERN = re.compile(r"(U?Int|Float)\d+")
# By default these types become Python objects, which cannot be written back unchanged.
_ARROW_BACKED_TYPE_CHECKS = (
    pa.types.is_nested,
    pa.types.is_date,
    pa.types.is_time,
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_fixed_size_binary,
)


class RowGroupData(NamedTuple):
    frame: pd.DataFrame
    decimal_text: dict[str, pa.Array]
    """The exact text of each decimal column, which `frame` stores as floats or integers."""


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq") or path.is_dir()


@contextmanager
def translate_arrow_errors() -> Iterator[None]:
    """Re-raise Arrow's read errors as `InputError`."""
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError, OSError) as error:
        raise InputError(f"it is not readable as Parquet ({error}). Save it again.") from error


def open_parquet(path: Path) -> Dataset:
    """Open a dataset with its files in natural order and a schema that fits all of them."""
    from pyarrow.dataset import FileSystemDataset, dataset

    # Raises OSError for a path that does not exist, like the other readers.
    path.stat()
    root = path.resolve()
    with translate_arrow_errors():
        discovered = dataset(root, format="parquet")
        files = sorted(discovered.get_fragments(), key=lambda file: _to_natural_sort_key(file.path))
        schemas = [discovered.schema, *(file.physical_schema for file in files)]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        relative_paths = [Path(file.path).relative_to(root) for file in files]
        partition_keys = _parse_partition_keys(relative_paths, schema.names)
        source = FileSystemDataset.from_paths(
            [file.path for file in files],
            pa.schema([*schema, *partition_keys.schema], schema.metadata),
            discovered.format,
            discovered.filesystem,
            [_build_partition_expression(partition_keys, index) for index in range(len(files))],
        )
        if not count_cells(source):
            raise InputError("it contains no Parquet rows. Pass the file that contains the table.")
    return source


def _to_natural_sort_key(name: str) -> list[int | str]:
    """Return a key under which part.2 sorts before part.10."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _parse_partition_keys(relative_paths: list[Path], stored_columns: list[str]) -> pa.Table:
    """Parse Hive directory names, such as `site=7`, into a table with one row for each file."""
    keys_by_file = [
        dict(part.split("=", 1) for part in path.parts[:-1] if "=" in part)
        for path in relative_paths
    ]
    names = dict.fromkeys(
        name for keys in keys_by_file for name in keys if name not in stored_columns
    )
    columns = {}
    for name in names:
        encoded_values = [keys.get(name, HIVE_NULL) for keys in keys_by_file]
        values = [None if value == HIVE_NULL else unquote(value) for value in encoded_values]
        is_integer = all(_INTEGER_KEY_PATTERN.fullmatch(value) for value in values if value)
        columns[name] = pa.array(values, pa.string()).cast(
            pa.int64() if is_integer else pa.string()
        )
    return pa.table(columns)


def _build_partition_expression(partition_keys: pa.Table, file_index: int) -> pc.Expression:
    """Return the predicate from which Arrow derives the partition columns of one file."""
    expression = pc.scalar(True)
    for name in partition_keys.column_names:
        value = partition_keys[name][file_index]
        if value.is_valid:
            expression &= pc.field(name) == value
        else:
            expression &= pc.field(name).is_null()
    return expression


def count_cells(source: Dataset) -> int:
    return source.count_rows() * len(source.schema)


def split_into_chunks(source: Dataset, max_cell_count: int) -> list[list[ParquetFileFragment]]:
    """Group consecutive non-empty row groups into chunks of at most `max_cell_count` cells.

    A row group is never split, so a larger one is a chunk by itself.
    """
    chunks: list[list[ParquetFileFragment]] = []
    chunk_cell_count = 0
    for file in source.get_fragments():
        for row_group in file.split_by_row_group():
            cell_count = row_group.row_groups[0].num_rows * len(source.schema)
            if cell_count == 0:
                continue
            if not chunks or chunk_cell_count + cell_count > max_cell_count:
                chunks.append([])
                chunk_cell_count = 0
            chunks[-1].append(row_group)
            chunk_cell_count += cell_count
    return chunks


def read_row_groups(row_groups: Iterable[ParquetFileFragment], schema: pa.Schema) -> RowGroupData:
    """Read row groups into one frame. A stored pandas index becomes its first columns."""
    tables = [_read_row_group(row_group, schema) for row_group in row_groups]
    table, decimal_text = _convert_decimals(pa.concat_tables(tables, promote_options="default"))
    frame = table.to_pandas(ignore_metadata=True, types_mapper=_map_arrow_type)

    pandas_metadata = schema.pandas_metadata or {"index_columns": [], "columns": []}
    column_metadata = {column["field_name"]: column for column in pandas_metadata["columns"]}
    for name, column in zip(table.column_names, table.columns, strict=True):
        stored_dtype = column_metadata.get(name, {}).get("numpy_type", "")
        if _NULLABLE_DTYPE_PATTERN.fullmatch(stored_dtype):
            frame[name] = pd.arrays.ArrowExtensionArray(column).astype(stored_dtype)
        elif pa.types.is_integer(column.type) and (frame[name].abs() >= EXACT_INTEGER_LIMIT).any():
            frame[name] = pd.arrays.ArrowExtensionArray(column)
    frame = _move_index_columns_first(frame, pandas_metadata["index_columns"], column_metadata)
    return RowGroupData(frame, decimal_text)


def _read_row_group(row_group: ParquetFileFragment, schema: pa.Schema) -> pa.Table:
    """Read one row group, and prepend its part of the file's RangeIndex as a column."""
    table = row_group.to_table(schema=schema)
    range_index = _read_range_index(row_group)
    if range_index is None:
        return table
    name, labels = range_index
    preceding_groups = range(row_group.row_groups[0].id)
    first_row = sum(row_group.metadata.row_group(index).num_rows for index in preceding_groups)
    return table.add_column(0, name, labels[first_row : first_row + len(table)])


def _read_range_index(fragment: ParquetFileFragment) -> tuple[str, pa.Array] | None:
    """Return the name and labels of a RangeIndex, which pandas stores only in file metadata."""
    pandas_metadata = fragment.physical_schema.pandas_metadata or {}
    for index in pandas_metadata.get("index_columns", ()):
        if isinstance(index, dict):
            labels = pa.array(np.arange(index["start"], index["stop"], index["step"]))
            if len(labels) != fragment.metadata.num_rows:
                return None
            name = "" if index["name"] is None else str(index["name"])
            return name, labels
    return None


def _convert_decimals(table: pa.Table) -> tuple[pa.Table, dict[str, pa.Array]]:
    """Convert decimal columns to float64 or int64, and return their exact text too.

    Integers that are too long for int64 stay text.
    """
    decimal_text = {}
    for index, field in enumerate(table.schema):
        if not pa.types.is_decimal(field.type):
            continue
        text = table[index].cast(pa.string()).combine_chunks()
        decimal_text[field.name] = text
        if field.type.scale != 0:
            values = text.cast(pa.float64())
        elif pc.any(pc.greater(pc.utf8_length(text), _MAX_INT64_DIGITS)).as_py():
            values = text
        else:
            values = text.cast(pa.int64())
        table = table.set_column(index, field.name, values)
    return table, decimal_text


def _map_arrow_type(arrow_type: pa.DataType) -> pd.api.extensions.ExtensionDtype | None:
    """Return the pandas dtype for an Arrow type, or None for Arrow's default conversion."""
    if any(has_type(arrow_type) for has_type in _ARROW_BACKED_TYPE_CHECKS):
        return pd.ArrowDtype(arrow_type)
    return pd.BooleanDtype() if pa.types.is_boolean(arrow_type) else None


def _move_index_columns_first(
    frame: pd.DataFrame,
    index_columns: list[str | dict[str, Any]],
    column_metadata: dict[str, dict[str, Any]],
) -> pd.DataFrame:
    index_names = [name for name in index_columns if isinstance(name, str) and name in frame]
    unnamed = [
        name
        for name in index_names
        if column_metadata[name]["name"] in (None, "__null_dask_index__")
    ]
    frame = frame[[*index_names, *frame.columns.drop(index_names)]]
    frame = frame.rename(columns=dict.fromkeys(unnamed, ""))
    # Unnamed integers may be just pandas' default row numbers, so they stay an index.
    if frame.columns[0] == "" and frame.iloc[:, 0].dtype.kind in "iu":
        return frame.set_index("").rename_axis(None)
    return frame
