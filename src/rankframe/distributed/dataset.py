"""The `Dataset` protocol for Dask input.

Results are lazy. Each of their partitions refits its row parameters from the column parameters.
"""

import math
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pandas as pd
from dask.delayed import Delayed

from rankframe._linalg.arrays import Array
from rankframe._linalg.blocks import Block, Blocks, LocalBlocks
from rankframe._utils.labels import find_column, require_column, reset_unnamed_integer_index
from rankframe._utils.memory import HEAP_RESERVE_BYTES, allocate_heap_reserve, require_memory
from rankframe._utils.threads import use_thread_pool
from rankframe.distributed import get_active_client
from rankframe.distributed.blocks import ClusterBlocks, PackedBlocks
from rankframe.distributed.joins import PartitionAligner, unpack_side_information
from rankframe.distributed.partitions import (
    FutureCache,
    PartitionedTable,
    build_dask_frame,
    build_task,
)
from rankframe.distributed.row_order import to_ordered_partitions
from rankframe.distributed.shuffles import shuffle_by_row
from rankframe.errors import InputError
from rankframe.preprocessing.alignment import locate_column_labels
from rankframe.preprocessing.cells import Cells, LongTable
from rankframe.preprocessing.conversion import is_dask
from rankframe.preprocessing.dataset import (
    ColumnRoles,
    Partition,
    PartitionFunction,
    SideInformation,
    align_column_covariates,
    build_partition,
    match_columns,
)
from rankframe.preprocessing.table import InputSources, LabelledTable, parse_sources

# The client receives the indices of at most this many empty rows.
MAX_REPORTED_EMPTY_ROWS = 1000
# The memory that blocks take.
_BYTES_PER_CELL = 16
_BYTES_PER_ROW = 200
_MAX_BLOCK_RESERVE_BYTES = 1e9


class DaskDataset:
    """A Dask frame, a Dask array, or a `LongTable` of a Dask frame, with its side information.

    Args:
        data: The table.
        side_information: Covariates, groups, offsets and weights, in memory or as Dask collections.
        training_roles: For new rows, the column roles of the training table.
    """

    partition: Partition | None = None

    def __init__(
        self,
        data: Any,
        side_information: SideInformation,
        training_roles: ColumnRoles | None = None,
    ) -> None:
        self.is_cells = isinstance(data, LongTable)
        self._data = data
        self._is_array = not (self.is_cells or hasattr(data, "columns"))
        self._cache = FutureCache()
        self._empty_partition: Partition | None = None
        self._record_partitions: list[Delayed] = []
        if self.is_cells:
            long_table, side_information = _attach_record_columns(data, side_information)
            if training_roles is not None:
                long_table = replace(long_table, column_labels=training_roles.columns)
            self._record_partitions, self._observed_column_labels = shuffle_by_row(long_table)
            self._cache.persist(self._record_partitions)
            cells = [build_task(LongTable.to_cells, records) for records in self._record_partitions]
            table = PartitionedTable.from_partitions(cells, self._cache)
        elif self._is_array:
            table = PartitionedTable.from_array(data, self._cache)
            side_information = SideInformation(*map(reset_unnamed_integer_index, side_information))
        else:
            table = PartitionedTable.from_partitions(to_ordered_partitions(data), self._cache)
        shape = (table.n_rows, table.meta.shape[1])
        if 0 in shape:
            raise InputError(f"The table is empty: it has shape {shape}.")
        self._table = table

        side_information = side_information.normalize_sources(table.n_rows, table.meta.columns)
        self.roles = training_roles or ColumnRoles.from_table(
            table.sample, side_information, is_cells=self.is_cells
        )
        # Raises now, not in a lazy result, if new rows have other columns than the training table.
        match_columns(table.meta, self.roles.columns)
        aligner = PartitionAligner(data, table, self._cache, self.roles)
        self._side_information_by_partition = aligner.split_side_information(side_information)

    def align_to_columns(
        self, covariates: Any, description: str, used_columns: Array
    ) -> pd.DataFrame | None:
        table = LabelledTable.from_wide(self._table.meta)
        if self.is_cells:
            sources = parse_sources(covariates, len(used_columns), self._data.frame.columns)
            covariates = InputSources(
                self._compute_column_covariate(source) if isinstance(source, str) else source
                for source in sources
            )
            observed_columns = locate_column_labels(
                self._observed_column_labels, table.column_axis.index, description
            )
            used_columns = np.unique(observed_columns)
        return align_column_covariates(table, covariates, description, used_columns)

    def map_partitions[T](self, function: Callable[..., T], *arguments: Any) -> list[T]:
        return self._cache.compute(self._build_partition_tasks(function, *arguments))

    def build_blocks(self, encode: Callable[[Partition], list[Block]], cell_count: float) -> Blocks:
        tasks = self._build_partition_tasks(_encode_partition, encode)
        if client := get_active_client():
            tasks = self._cache.prune_graph(tasks)
            # This clears the cache. Once `tasks` is deleted too, nothing refers to the input
            # partitions, and Dask frees each as soon as it is encoded.
            self._get_empty_partition()
            futures = client.compute(tasks)
            del tasks
            return ClusterBlocks.from_futures(client, futures)
        row_count = self._table.n_rows
        require_memory(
            _BYTES_PER_CELL * cell_count + _BYTES_PER_ROW * row_count,
            f"Without a cluster, fitting {row_count:,} x {len(self.roles.columns):,} cells",
            "Start a dask.distributed.Client first: its workers spill to disk what does not fit.",
        )
        return LocalBlocks([block for layer in dask.compute(*tasks) for block in layer.items])

    def store_row_parameters(self, rows: Any) -> None:
        """Do nothing: row parameters are lost with their cluster, so results must not need them."""

    def build_numeric_table(self, compute: PartitionFunction) -> Any:
        meta = compute(self._get_empty_partition())
        if self._is_array:
            return self._build_lazy_array(compute, meta)
        return self._build_lazy_frame(compute, meta)

    build_imputed_table = build_numeric_table

    def find_empty_rows(self, blocks: Blocks) -> pd.Index:
        _, empty_rows = blocks.map(_find_empty_block_rows, None)
        row_ranges = self._table.row_ranges
        range_stops = [row_range.stop for row_range in row_ranges]
        partition_indices = np.searchsorted(range_stops, empty_rows.indices, side="right")
        labels_by_partition = self._table.get_partition_labels()
        tasks = []
        for index in np.unique(partition_indices):
            positions = empty_rows.indices[partition_indices == index] - row_ranges[index].start
            tasks.append(labels_by_partition[index][positions])
        if not tasks:
            return self._table.meta.index
        first, *others = dask.compute(*tasks)
        return first.append(others)

    def _compute_column_covariate(self, name: str) -> pd.DataFrame:
        """Return the distinct combinations of column keys and values in a long frame's column."""
        records = self._data.frame
        columns = [*self._data.column_keys, require_column(records, name)]
        return records[columns].dropna().drop_duplicates().compute()

    def _build_partition_tasks(
        self, function: Callable[..., Any], *arguments: Any
    ) -> list[Delayed]:
        """Return a delayed `function(partition, *arguments)` for each non-empty partition."""
        # As a shared dependency, the model is sent once per worker instead of once per task.
        pickled_call = build_task(bytes, cloudpickle.dumps((function, arguments)))
        table = self._table
        return [
            build_task(
                _run_on_partition,
                pickled_call,
                table.partitions[index],
                self._record_partitions[source_index] if self.is_cells else None,
                self._side_information_by_partition[index],
                roles=self.roles,
                first_row=table.row_ranges[index].start,
            )
            for index, source_index in enumerate(table.source_partition_indices)
        ]

    def _get_empty_partition(self) -> Partition:
        """Return a partition without rows, from which the column types of a result are inferred.

        It is the last use of the cached input partitions, so the first call clears the cache.
        """
        if self._empty_partition is None:
            first_task = self._build_partition_tasks(_drop_all_rows)[0]
            (self._empty_partition,) = self._cache.compute([first_task])
            self._cache.clear()
        return self._empty_partition

    def _build_lazy_array(self, compute: PartitionFunction, meta: pd.DataFrame) -> Any:
        dtype = meta.to_numpy().dtype
        tasks = self._build_partition_tasks(_compute_array, compute)
        chunks = [
            da.from_delayed(task, (len(row_range), meta.shape[1]), dtype)
            for task, row_range in zip(tasks, self._table.row_ranges, strict=True)
        ]
        return da.concatenate(chunks)

    def _build_lazy_frame(self, compute: PartitionFunction, meta: pd.DataFrame) -> Any:
        """Return a frame with the input's index and partitioning, empty partitions included."""
        table = self._table
        should_reset_index = table.has_default_index and not table.has_contiguous_index
        tasks = self._build_partition_tasks(_compute_frame, compute, should_reset_index)
        tasks_by_index = dict(zip(table.source_partition_indices, tasks, strict=True))
        partitions = [
            tasks_by_index[index] if index in tasks_by_index else build_task(meta.copy)
            for index in range(table.source_partition_count)
        ]
        divisions: tuple[Any, ...] = getattr(self._data, "divisions", (None,))
        has_known_divisions = divisions[0] is not None and len(divisions) == len(partitions) + 1
        return build_dask_frame(partitions, meta, divisions if has_known_divisions else None)


def _attach_record_columns(
    long_table: LongTable, side_information: SideInformation
) -> tuple[LongTable, SideInformation]:
    """Reduce a long frame to the columns in use, before it is shuffled.

    A Dask series with one value per record becomes a column, so that it is shuffled with the
    records. The returned side information refers to it by name.
    """
    frame = long_table.frame
    attached_columns: dict[str, Any] = {}

    def attach_source(source: Any) -> Any:
        if isinstance(source, Mapping):
            return {name: attach_source(value) for name, value in source.items()}
        if isinstance(source, InputSources):
            return InputSources(map(attach_source, source))
        if isinstance(source, str):
            column_name = find_column(frame, source)
            if column_name is not None:
                attached_columns[str(column_name)] = frame[column_name]
            return source
        is_dask_series = is_dask(source) and source.ndim == 1 and hasattr(source, "index")
        if is_dask_series and source.index.name != long_table.row_key:
            generated_name = f"given {len(attached_columns)}"
            attached_columns[generated_name] = source
            return generated_name
        return source

    # The row count is not known before the shuffle.
    normalized = side_information.normalize_sources(-1, frame.columns)
    side_information = SideInformation(*map(attach_source, normalized))
    reduced_frame = frame[long_table.required_columns].assign(**attached_columns)
    return replace(long_table, frame=reduced_frame), side_information


def _run_on_partition(
    pickled_call: bytes,
    values: pd.DataFrame | Cells,
    records: LongTable | None,
    side_information_fields: list[Any],
    *,
    roles: ColumnRoles,
    first_row: int,
) -> Any:
    """Build a `Partition` on the worker, and call the pickled function on it."""
    matched_values, _ = match_columns(values, roles.columns)
    if records is None:
        table = LabelledTable.from_wide(matched_values, roles.label_column)
    else:
        table = LabelledTable.from_long(records, matched_values)
    function, arguments = pickle.loads(pickled_call)
    side_information = unpack_side_information(side_information_fields)
    with use_thread_pool():
        return function(build_partition(table, side_information, first_row), *arguments)


def _encode_partition(
    partition: Partition, encode: Callable[[Partition], list[Block]]
) -> PackedBlocks:
    return PackedBlocks(encode(partition))


def _drop_all_rows(partition: Partition) -> Partition:
    """Return only the column types of the table, its row covariates and its groups."""

    def copy_schema(frame: pd.DataFrame | None) -> pd.DataFrame | None:
        return None if frame is None else frame.iloc[:0].copy()

    table = partition.table
    if isinstance(table, Cells):
        table = pd.DataFrame(np.zeros((0, table.shape[1])), table.index[:0], table.columns)
    return Partition(
        table=table.iloc[:0].copy(),
        row_labels=partition.row_labels[:0],
        row_covariates=copy_schema(partition.row_covariates),
        groups=copy_schema(partition.groups),
    )


def _compute_array(partition: Partition, compute: PartitionFunction) -> Array:
    return _compute_frame(partition, compute, should_reset_index=False).to_numpy()


def _compute_frame(
    partition: Partition, compute: PartitionFunction, should_reset_index: bool
) -> pd.DataFrame:
    # The reserve must hold the partition's blocks, and after them the arrays of the imputation.
    block_bytes = min(_BYTES_PER_CELL * math.prod(partition.table.shape), _MAX_BLOCK_RESERVE_BYTES)
    heap_reserve = allocate_heap_reserve(block_bytes + 2 * HEAP_RESERVE_BYTES)
    frame = compute(partition)
    del heap_reserve
    return frame.reset_index(drop=True) if should_reset_index else frame


@dataclass(frozen=True)
class _TruncatedRowIndices:
    """Row indices whose sum is their concatenation, truncated to `MAX_REPORTED_EMPTY_ROWS`."""

    indices: Array

    def __add__(self, other: _TruncatedRowIndices) -> _TruncatedRowIndices:
        indices = np.concatenate([self.indices, other.indices])
        return _TruncatedRowIndices(indices[:MAX_REPORTED_EMPTY_ROWS])


def _find_empty_block_rows(block: Block, _: None) -> tuple[None, _TruncatedRowIndices]:
    positions = np.flatnonzero(block.is_empty_row)[:MAX_REPORTED_EMPTY_ROWS]
    return None, _TruncatedRowIndices(block.first_row + positions)
