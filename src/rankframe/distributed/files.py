"""Reads Parquet as a Dask frame, and writes lazy results as a directory of Parquet files."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa

from rankframe.distributed.partitions import build_dask_frame, build_task
from rankframe.distributed.shuffles import shuffle_by_row
from rankframe.errors import InputError
from rankframe.preprocessing.cells import LongTable
from rankframe.tables import parquet
from rankframe.tables.error_context import prefix_errors_with_path
from rankframe.tables.reading import FileTable
from rankframe.tables.selection import Selection
from rankframe.tables.summaries import reject_total_rows
from rankframe.tables.typed_files import apply_selection

if TYPE_CHECKING:
    from pyarrow.dataset import ParquetFileFragment

PARTITION_CELLS = 3_000_000
HEAD_ROW_COUNT = 1000


def to_dask_frame(frame: pd.DataFrame) -> Any:
    return dd.from_pandas(frame, npartitions=math.ceil(frame.size / PARTITION_CELLS))


def read_parquet_lazily(path: Path, selection: Selection) -> tuple[Any, FileTable]:
    """Return a Dask frame whose partitions the workers read, and its first rows."""
    with prefix_errors_with_path(path):
        source = parquet.open_parquet(path)
        with parquet.translate_arrow_errors():
            chunks = parquet.split_into_chunks(source, PARTITION_CELLS)
        options = {"schema": source.schema, "selection": selection}
        partitions = [build_task(_read_partition, row_groups=chunk, **options) for chunk in chunks]
        head = partitions[0].head(HEAD_ROW_COUNT).compute()

        # A total row can only be at an edge, but `drop_rows` can match in any partition.
        edge_indices = {0, len(chunks) - 1}
        inspected_indices = range(len(chunks)) if selection.drop_rows else edge_indices
        inspections = [
            build_task(
                _inspect_partition,
                row_groups=chunks[index],
                is_edge=index in edge_indices,
                **options,
            )
            for index in inspected_indices
        ]
        selection.matched_options.update(*dask.compute(*inspections))
    selection.match_columns(selection.drop, source.schema.names)

    # The workers discard their notes, so they are derived from the first rows.
    notes: list[str] = []
    apply_selection(head, Selection(), notes)
    matched_options = frozenset(selection.matched_options)
    head_table = FileTable(head, path, tuple(notes), matched_options=matched_options)
    return build_dask_frame(partitions, head.iloc[:0]), head_table


def _read_partition(
    row_groups: list[ParquetFileFragment], schema: pa.Schema, selection: Selection
) -> pd.DataFrame:
    with parquet.translate_arrow_errors():
        frame = parquet.read_row_groups(row_groups, schema).frame
        return apply_selection(frame, selection, notes=[]).reset_index(drop=True)


def _inspect_partition(
    row_groups: list[ParquetFileFragment], schema: pa.Schema, selection: Selection, is_edge: bool
) -> set[str]:
    """Return the options that match in a partition, and reject a total row in an edge partition."""
    partition = _read_partition(row_groups, schema, selection)
    if is_edge:
        reject_total_rows(partition, selection.keep)
    return selection.matched_options


def set_partition_index(frame: Any, name: Hashable) -> Any:
    """Make a column the index within each partition, without sorting or shuffling."""
    return _map_partitions(lambda partition: partition.set_index(name), frame)


def _map_partitions(function: Callable[[pd.DataFrame], pd.DataFrame], frame: Any) -> Any:
    """Like Dask's `map_partitions`, but without enforcing column types or order."""
    partitions = [build_task(function, partition) for partition in frame.to_delayed()]
    return build_dask_frame(partitions, function(frame._meta))


def write_parquet(table: Any, path: Path, long_table: LongTable | None = None) -> None:
    """Write a Dask frame, with a named index as its first column.

    If the input was a `long_table`, the output is in long format too, with one row for each cell.
    """
    if long_table is not None:
        names = long_table.required_columns
        input_partitions, _ = shuffle_by_row(replace(long_table, frame=long_table.frame[names]))
        partitions = [
            build_task(_to_long_format, imputed, records, column_names=names)
            for imputed, records in zip(table.to_delayed(), input_partitions, strict=True)
        ]
        table = build_dask_frame(partitions, _to_long_format(table._meta, None, names))
    if table.index.name is not None:
        table = _map_partitions(pd.DataFrame.reset_index, table)
    table.to_parquet(path.resolve(), write_index=False)
    if not any(path.glob("*.parquet")):
        raise InputError(
            "The workers do not share the output directory. Choose one on a shared file system."
        )


def _to_long_format(
    imputed: pd.DataFrame, records: LongTable | None, column_names: Sequence[Hashable]
) -> pd.DataFrame:
    """Return the row label, column labels and value of each cell, and whether it was imputed.

    `records` are the input records of the same rows, or None for a frame without rows.
    """
    row_count, column_count = imputed.shape
    values = imputed.to_numpy(float).ravel()
    is_imputed = ~np.isnan(values) if records is None else records.to_cells().are_imputed(values)
    row_labels = imputed.index.repeat(column_count)
    column_labels = imputed.columns[np.tile(np.arange(column_count), row_count)]
    column_levels = map(column_labels.get_level_values, range(column_labels.nlevels))
    columns = dict(zip(column_names, (row_labels, *column_levels, values), strict=True))
    flag_name = "imputed_" if "imputed" in column_names else "imputed"
    return pd.DataFrame(columns | {flag_name: is_imputed})
