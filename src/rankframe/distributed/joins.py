"""Aligns covariates, groups, offsets and weights with the partitions of a Dask table.

Join keys are inferred from a sample of rows, by the same rules as for a table in memory.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from dask.delayed import Delayed

from rankframe._utils.labels import is_unnamed_integer_index
from rankframe.distributed.partitions import (
    FutureCache,
    PartitionedTable,
    build_task,
    ensure_known_chunks,
)
from rankframe.distributed.row_order import require_positional_match, to_ordered_partitions
from rankframe.distributed.shuffles import shuffle_to_partitions
from rankframe.errors import InputError
from rankframe.preprocessing.alignment import AlignedRows, JoinKey, TableAxis, to_covariate_frame
from rankframe.preprocessing.cell_values import CellValues
from rankframe.preprocessing.cells import Cells, LongTable
from rankframe.preprocessing.conversion import is_dask
from rankframe.preprocessing.dataset import ColumnRoles, SideInformation
from rankframe.preprocessing.table import InputSources, LabelledTable

_INDEX_JOIN_KEY = JoinKey(left_column=None, right_columns=[])

type PerPartition = list[Any]
"""One value, possibly delayed, for each non-empty partition of the table."""


class PartitionAligner:
    """Splits side information like the partitions of one table.

    In its methods, `description` names the input in error messages.

    Args:
        source: The caller's Dask frame, Dask array or `LongTable`.
        table: The partitions of `source`.
        cache: The cache in which shuffled input is persisted.
        roles: The column roles of the table.
    """

    def __init__(
        self, source: Any, table: PartitionedTable, cache: FutureCache, roles: ColumnRoles
    ) -> None:
        self._source = source
        self._table = table
        self._cache = cache
        self._is_long = isinstance(source, LongTable)
        self._partition_count = len(table.row_ranges)
        self._label_column = roles.label_column
        self._sample = LabelledTable.from_wide(table.sample, roles.label_column)

    def split_side_information(self, side_information: SideInformation) -> list[list[Any]]:
        """Return each partition's fields, as plain lists in which Dask finds the delayed values.

        `unpack_side_information` converts the computed fields back.
        """
        split_rows = self._split_row_input
        split_cells = self._split_cell_input
        fields = [
            self._split_sources(side_information.row_covariates, split_rows, "The row covariates"),
            self._split_sources(side_information.cell_covariates, split_cells, "cell covariates"),
            self._split_sources(side_information.row_groups, split_rows, "The row groups"),
            split_cells(side_information.dictionary, "dictionary's values"),
            split_cells(side_information.offset, "offsets"),
            split_cells(side_information.weights, "weights"),
        ]
        return [list(partition_fields) for partition_fields in zip(*fields, strict=True)]

    def _split_sources(
        self, sources: InputSources, split: Callable[[Any, str], PerPartition], description: str
    ) -> PerPartition:
        """Split each source. A string is a column name, which every partition resolves itself."""
        splits = [
            self._broadcast(source) if isinstance(source, str) else split(source, description)
            for source in sources
        ]
        return [[values[index] for values in splits] for index in range(self._partition_count)]

    def _broadcast(self, value: Any) -> PerPartition:
        return [value] * self._partition_count

    def _split_row_input(self, data: Any, description: str) -> PerPartition:
        """Split input that has one value per row."""
        if is_dask(data):
            partitions = self._align_dask_rows(data, description)
            return [build_task(AlignedRows, partition) for partition in partitions]
        table = self._table
        frame = to_covariate_frame(data, description)
        has_index = isinstance(data, pd.DataFrame | pd.Series)
        key = self._infer_join_key(frame, description, has_index=has_index)
        if key is None:
            require_positional_match(self._source, data, description)
        elif len(frame) != table.n_rows:
            # Send a lookup table to the workers, instead of fetching all row labels from them.
            lookups = [
                build_task(_look_up_rows, labels, frame=frame, key=key, description=description)
                for labels in table.get_partition_labels(key.left_column)
            ]
            return [build_task(AlignedRows, lookup) for lookup in lookups]
        row_axis = self._build_label_only_table(key).row_axis
        aligned = row_axis.align_frame(frame, key, description, has_index=has_index)
        return [AlignedRows(aligned.iloc[rows.start : rows.stop]) for rows in table.row_ranges]

    def _split_cell_input(self, data: Any, description: str, name: Hashable = "x0") -> PerPartition:
        """Split input that has one value per cell. Its `description` has no leading article."""
        if data is None or np.isscalar(data):
            return self._broadcast(data)
        if isinstance(data, Mapping):
            splits = {
                key: self._split_cell_input(values, f"values of {key!r}", key)
                for key, values in data.items()
            }
            return [
                {key: values[index] for key, values in splits.items()}
                for index in range(self._partition_count)
            ]
        if not is_dask(data):
            return self._split_local_cell_input(data, description, name)
        if not hasattr(data, "index"):
            return self._align_dask_array(data, f"The {description}")
        if data.ndim == 1 or not self._sample.is_long_format(data._meta):
            partitions = self._align_dask_frame(data, f"The {description}")
            return [build_task(AlignedRows, partition) for partition in partitions]
        key_column = self._sample.row_axis.find_label_columns(data._meta)[0] or data.columns[0]
        records = shuffle_to_partitions(
            data.to_delayed(), data._meta, key_column, self._table, self._label_column
        )
        self._cache.persist(records)
        return records

    def _split_local_cell_input(self, data: Any, description: str, name: Hashable) -> PerPartition:
        if self._is_long and not hasattr(data, "head"):
            self._require_row_order(f"The {description}")
        is_joined_by_label = (
            isinstance(data, pd.DataFrame | pd.Series)
            and self._sample.row_axis.infer_join_key(pd.DataFrame(data)) is not None
        )
        if not is_joined_by_label:
            require_positional_match(self._source, data, f"The {description}")
        cells_by_name = self._build_label_only_table(None).align_to_cells(data, name, description)
        column_count = self._table.meta.shape[1]
        return [
            {key: _slice_cells(cells, rows, column_count) for key, cells in cells_by_name.items()}
            for rows in self._table.row_ranges
        ]

    def _align_dask_rows(self, data: Any, description: str) -> PerPartition:
        if hasattr(data, "index"):
            return self._align_dask_frame(data, description)
        return self._align_dask_array(data, description)

    def _align_dask_array(self, array: Any, description: str) -> PerPartition:
        """Rechunk an array with one row for each row of the table."""
        self._require_row_order(description)
        require_positional_match(self._source, array, description)
        array = ensure_known_chunks(array)
        self._validate_row_count(array.shape[0], description)
        chunk_sizes: dict[int, Any] = dict.fromkeys(range(array.ndim), -1)
        chunk_sizes[0] = tuple(map(len, self._table.row_ranges))
        return list(array.rechunk(chunk_sizes).to_delayed().flat)

    def _align_dask_frame(self, data: Any, description: str) -> PerPartition:
        """Repartition a Dask frame or series like the table. Shuffle only if labels differ."""
        table = self._table
        frame = data.to_frame() if data.ndim == 1 else data
        other = PartitionedTable.from_partitions(to_ordered_partitions(frame), self._cache)
        key = self._infer_join_key(other.sample, description, has_index=other.has_global_index)
        if key is None:
            require_positional_match(self._source, data, description)
        has_equal_index = (
            other.row_ranges == table.row_ranges and other.index_hashes == table.index_hashes
        )
        if has_equal_index and key in (None, _INDEX_JOIN_KEY):
            return other.partitions
        if key is None and not _should_join_on_row_numbers(table, other):
            self._validate_row_count(other.n_rows, description)
            return [_slice_by_position(other, rows) for rows in table.row_ranges]

        key = key or _INDEX_JOIN_KEY
        key_column = key.right_columns[0] if key.right_columns else None
        shuffled = shuffle_to_partitions(
            other.partitions, other.meta, key_column, table, key.left_column
        )
        self._cache.persist(shuffled)
        labels_by_partition = table.get_partition_labels(key.left_column)
        return [
            build_task(_look_up_rows, labels, matching_rows, key=key, description=description)
            for labels, matching_rows in zip(labels_by_partition, shuffled, strict=True)
        ]

    def _infer_join_key(
        self, frame: pd.DataFrame, description: str, *, has_index: bool
    ) -> JoinKey | None:
        """Return the key on which `frame` joins the table, or None to pair rows by position."""
        key = self._sample.row_axis.infer_join_key(frame)
        if key is not None or not self._is_long:
            return key
        row_labels = self._table.meta.index
        if has_index and row_labels.dtype.kind in "iu":
            return _INDEX_JOIN_KEY
        raise InputError(
            f"The rows of a long Dask frame have no order. {description} need "
            f"{row_labels.name!r} as their index or as a column."
        )

    def _require_row_order(self, description: str) -> None:
        """Raise `InputError` for a long table, which cannot be paired with unlabelled input."""
        self._infer_join_key(pd.DataFrame(), description, has_index=False)

    def _validate_row_count(self, row_count: int, description: str) -> None:
        if row_count != self._table.n_rows:
            raise InputError(
                f"{description} have {row_count:,} rows, but the table has {self._table.n_rows:,}, "
                "and there are no labels to join by. Give them the table's labels as their index."
            )

    def _build_label_only_table(self, key: JoinKey | None) -> LabelledTable:
        """Fetch all row labels into a table without values, to which local input is joined."""
        table = self._table
        key_column = None if key is None else key.left_column
        column_names = list({self._label_column, key_column} - {None})
        if column_names or not table.has_default_index:
            tasks = [
                build_task(_select_columns, partition, column_names=column_names)
                for partition in table.partitions
            ]
            labels = pd.concat(self._cache.compute(tasks))
        else:
            labels = pd.DataFrame(index=pd.RangeIndex(table.n_rows))
        placeholder = np.broadcast_to(np.nan, (table.n_rows, table.meta.shape[1]))
        return replace(
            self._sample,
            values=pd.DataFrame(placeholder, labels.index, table.meta.columns, copy=False),
            row_axis=TableAxis(labels.index, labels, self._label_column),
        )


def unpack_side_information(fields: list[Any]) -> SideInformation:
    """Convert one partition's computed fields from `PartitionAligner.split_side_information`."""
    row_covariates, cell_covariates, row_groups, dictionary, offset, weights = fields
    return SideInformation(
        row_covariates=InputSources(row_covariates),
        cell_covariates=InputSources(cell_covariates),
        row_groups=InputSources(row_groups),
        dictionary=dictionary,
        offset=offset,
        weights=weights,
    )


def _should_join_on_row_numbers(*tables: PartitionedTable) -> bool:
    """Return whether all tables have pandas' row numbers, and any was filtered or shuffled."""
    have_row_numbers = all(
        is_unnamed_integer_index(table.meta.index) and table.has_global_index for table in tables
    )
    return have_row_numbers and not all(table.has_default_index for table in tables)


def _select_columns(partition: pd.DataFrame | Cells, column_names: list[Hashable]) -> pd.DataFrame:
    if isinstance(partition, Cells) or not column_names:
        return pd.DataFrame(index=partition.index)
    return partition[column_names]


def _look_up_rows(
    labels: pd.Index, frame: pd.DataFrame, key: JoinKey, description: str
) -> pd.DataFrame:
    return TableAxis(labels).align_frame(frame, key, description)


def _slice_cells(cells: CellValues, rows: range, column_count: int) -> CellValues:
    """Return the cell values of a range of rows, with indices relative to its start."""
    if cells.flat_indices is None:
        return replace(cells, values=cells.values[rows.start : rows.stop])
    first_cell = rows.start * column_count
    start, stop = np.searchsorted(cells.flat_indices, [first_cell, rows.stop * column_count])
    return replace(
        cells,
        values=cells.values[start:stop],
        flat_indices=cells.flat_indices[start:stop] - first_cell,
    )


def _slice_by_position(table: PartitionedTable, requested: range) -> Delayed:
    """Return a delayed frame of a range of rows, which may span several partitions."""
    slices = [
        partition.iloc[max(requested.start - rows.start, 0) : requested.stop - rows.start]
        for partition, rows in zip(table.partitions, table.row_ranges, strict=True)
        if rows.start < requested.stop and requested.start < rows.stop
    ]
    return build_task(pd.concat, slices)
