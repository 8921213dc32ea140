"""A Dask frame or array as delayed partitions of whole rows, with their row counts and labels."""

import math
import uuid
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.dataframe.dask_expr._collection import new_collection
from dask.dataframe.dask_expr.io._delayed import FromDelayed, identity
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.sizeof import sizeof
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Future, Worker
from distributed.system import MEMORY_LIMIT
from pandas.api.types import union_categoricals

from rankframe._utils.labels import is_default_index
from rankframe.distributed import get_active_client
from rankframe.distributed.scheduling import list_round_robin_workers
from rankframe.errors import InputError
from rankframe.preprocessing.cells import Cells
from rankframe.preprocessing.conversion import to_pandas

# A table is cached during preprocessing if it is below this fraction of the workers' memory.
MAX_CACHE_MEMORY_FRACTION = 0.15
# The size of the sample that the client receives, over all partitions.
SAMPLE_CELLS = 20_000
MAX_SAMPLE_ROWS = 1000
MIN_SAMPLE_ROWS_PER_PARTITION = 4


def build_task(function: Callable[..., Any], *arguments: Any, **constants: Any) -> Delayed:
    """Return a delayed call. Dask traverses `arguments`, dataclasses too, but not `constants`."""
    key = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
    return dask.delayed(partial(function, **constants), pure=False)(*arguments, dask_key_name=key)


class _FromPartitions(FromDelayed):
    """Without `verify_meta`, Dask aliases each partition under the wrong key.

    Converting such a frame to an array then fails with "Missing dependency".
    """

    def _filtered_task(self, name: Key, index: int) -> Task:
        return Task(name, identity, TaskRef((self.delayed_container._name, index)))


def build_dask_frame(
    partitions: Sequence[Delayed], meta: pd.DataFrame, divisions: tuple[Any, ...] | None = None
) -> Any:
    """Build a Dask frame without Dask's conversion of object columns, such as True, to strings."""
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_delayed(list(partitions), meta, divisions, verify_meta=False)
    return new_collection(_FromPartitions(*frame.expr.operands))


class FutureCache:
    """Keeps the results of delayed tasks on the cluster while preprocessing reads them repeatedly.

    The tasks themselves are not modified. After `clear`, they are computed from the caller's graph
    again, and so need neither the memory nor the same cluster. Without a Client, nothing is cached.
    """

    def __init__(self) -> None:
        self._futures: dict[Key, Future] = {}

    def persist(self, tasks: Sequence[Delayed], **placement: Any) -> None:
        """Start to compute the uncached tasks. `placement` is passed to `Client.compute`."""
        tasks = [task for task in tasks if task.key not in self._futures]
        if not tasks:
            return
        if client := get_active_client():
            futures = client.compute(self.prune_graph(tasks), **placement)
            for task, future in zip(tasks, futures, strict=True):
                self._futures[task.key] = future

    def persist_if_small(self, tasks: Sequence[Delayed]) -> None:
        """Persist a sample of the tasks, and the others if the extrapolated size is small.

        Reading a large table again costs less than spilling it.
        """
        client = get_active_client()
        if not tasks or client is None:
            return
        memory_limits = client.run(_get_memory_limit)
        workers = list_round_robin_workers(client.nthreads())
        stride = math.ceil(len(tasks) / max(len(memory_limits), 2))
        sampled_tasks = tasks[::stride]
        self._persist_round_robin(sampled_tasks, workers, first_index=0)
        sampled_sizes = self.compute([build_task(_estimate_bytes, task) for task in sampled_tasks])
        estimated_size = max(sampled_sizes) * len(tasks)
        if estimated_size < MAX_CACHE_MEMORY_FRACTION * sum(memory_limits.values()):
            other_tasks = [task for index, task in enumerate(tasks) if index % stride]
            self._persist_round_robin(other_tasks, workers, first_index=len(sampled_tasks))

    def clear(self) -> None:
        self._futures = {}

    def prune_graph(self, tasks: Sequence[Delayed]) -> list[Delayed]:
        """Replace cached keys by their futures, and cull their inputs, which may embed the data."""
        if not (self._futures and tasks):
            return list(tasks)
        keys = [task.key for task in tasks]
        full_graph = dict(HighLevelGraph.merge(*(task.dask for task in tasks)))
        culled_graph, _ = cull(full_graph | self._futures, keys)
        layer_name = uuid.uuid4().hex
        graph = HighLevelGraph.from_collections(layer_name, culled_graph)
        return [Delayed(key, graph, layer=layer_name) for key in keys]

    def compute(self, tasks: Sequence[Delayed]) -> list[Any]:
        return list(dask.compute(*self.prune_graph(tasks)))

    def _persist_round_robin(
        self, tasks: Sequence[Delayed], workers: list[str], first_index: int
    ) -> None:
        """Distribute the tasks evenly, so that the blocks encoded from them rarely have to move."""
        for address in dict.fromkeys(workers):
            assigned_tasks = [
                task
                for index, task in enumerate(tasks, first_index)
                if workers[index % len(workers)] == address
            ]
            self.persist(assigned_tasks, workers=[address], allow_other_workers=True)


def _get_memory_limit(dask_worker: Worker) -> float:
    return dask_worker.memory_manager.memory_limit or MEMORY_LIMIT


def _estimate_bytes(value: object) -> int:
    """Call the worker's `sizeof`. As a task, the dispatcher itself would be pickled by value."""
    return sizeof(value)


@dataclass(frozen=True)
class PartitionMetadata:
    """What the client needs to know about one partition."""

    row_count: int
    range_start: int | None
    """The first label, if the index is unnamed consecutive integers."""
    index_hash: int
    """An order-dependent hash of the index."""
    sample: pd.DataFrame
    """The first rows, from which column roles and join keys are inferred."""


class PartitionedTable:
    """The non-empty partitions of a table, as delayed pandas frames or `Cells`.

    Attributes:
        source_partition_count: The number of input partitions, empty ones included.
        source_partition_indices: Each partition's index among the input partitions.
        row_ranges: Each partition's row positions in the whole table.
        n_rows: The total number of rows.
        index_hashes: A hash of each partition's index.
        meta: A frame without rows that has the common column types.
        sample: The first rows of each partition.
        has_default_index: Whether the input's labels are only pandas' row numbers. They may restart
            in each partition, as they do when read from Parquet.
        has_contiguous_index: Whether those numbers continue from one input partition to the next.
    """

    def __init__(
        self, partitions: Sequence[Delayed], metadata: Sequence[PartitionMetadata]
    ) -> None:
        indices = [index for index, entry in enumerate(metadata) if entry.row_count]
        non_empty = [metadata[index] for index in indices]
        self.source_partition_count = len(partitions)
        self.source_partition_indices = indices
        self._source_partitions = [partitions[index] for index in indices]
        self.index_hashes = [entry.index_hash for entry in non_empty]

        boundaries = list(accumulate((entry.row_count for entry in non_empty), initial=0))
        self.row_ranges = [range(start, stop) for start, stop in pairwise(boundaries)]
        self.n_rows = boundaries[-1]
        entries_with_rows = list(zip(non_empty, self.row_ranges, strict=True))
        self.has_default_index = all(
            entry.range_start in (0, rows.start) for entry, rows in entries_with_rows
        )
        self.has_contiguous_index = all(
            entry.range_start == rows.start for entry, rows in entries_with_rows
        )

        samples = [entry.sample for entry in non_empty or metadata]
        self.meta = _unify_dtypes([sample[:0] for sample in samples])
        self.sample = pd.concat(samples, ignore_index=self.has_default_index)

    @classmethod
    def from_partitions(cls, partitions: Sequence[Delayed], cache: FutureCache) -> PartitionedTable:
        cache.persist_if_small(partitions)
        tasks = [
            build_task(_inspect_partition, partition, sample_fraction=1 / len(partitions))
            for partition in partitions
        ]
        return cls(partitions, cache.compute(tasks))

    @classmethod
    def from_array(cls, array: Any, cache: FutureCache) -> PartitionedTable:
        if array.ndim != 2:
            raise InputError(f"The table must have rows and columns, but has shape {array.shape}.")
        array = ensure_known_chunks(array).rechunk({1: -1})
        meta = to_pandas(np.zeros((0, array.shape[1]), array.dtype))
        chunks = list(array.to_delayed().flat)
        cache.persist_if_small(chunks)
        # An array has no index. No real hash is negative, so it matches no frame's.
        metadata = [
            PartitionMetadata(row_count, range_start=0, index_hash=-1, sample=meta)
            for row_count in array.chunks[0]
        ]
        return cls([build_task(to_pandas, chunk) for chunk in chunks], metadata)

    @property
    def has_global_index(self) -> bool:
        """False if the input's index is row numbers that restart in each partition."""
        return self.has_contiguous_index or not self.has_default_index

    @cached_property
    def partitions(self) -> list[Delayed]:
        """The partitions with the types of `meta`. A default index is made contiguous."""
        return [
            build_task(
                _normalize_partition,
                partition,
                meta=self.meta,
                rows=rows,
                should_renumber=self.has_default_index,
            )
            for partition, rows in zip(self._source_partitions, self.row_ranges, strict=True)
        ]

    def get_partition_labels(self, column: Hashable | None = None) -> list[Delayed]:
        """Return each partition's index, or one of its columns as an index."""
        return [
            build_task(get_row_labels, partition, column=column) for partition in self.partitions
        ]


def get_row_labels(frame: pd.DataFrame, column: Hashable | None) -> pd.Index:
    return frame.index if column is None else pd.Index(frame[column])


def ensure_known_chunks(array: Any) -> Any:
    """Compute unknown chunk sizes on a copy, because `compute_chunk_sizes` works in place."""
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def _inspect_partition(
    partition: pd.DataFrame | Cells, sample_fraction: float
) -> PartitionMetadata:
    """`sample_fraction` is this partition's fraction of the table's sample."""
    labels = partition.index
    range_start = None
    if len(labels) and labels.dtype.kind in "iu" and is_default_index(labels - labels[0]):
        range_start = int(labels[0])
    label_hashes = pd.util.hash_pandas_object(labels, index=False).to_numpy()
    index_hash = int(label_hashes @ np.arange(1, len(labels) + 1, dtype=np.uint64))

    cells_per_row = max(partition.shape[1], SAMPLE_CELLS // MAX_SAMPLE_ROWS)
    sample_size = int(sample_fraction * SAMPLE_CELLS / cells_per_row)
    sample_size = max(sample_size, MIN_SAMPLE_ROWS_PER_PARTITION)
    if isinstance(partition, Cells):
        sample = pd.DataFrame(np.nan, labels[:sample_size], partition.columns)
    else:
        sample = partition.iloc[:sample_size].copy()
    return PartitionMetadata(len(labels), range_start, index_hash, sample)


def _unify_dtypes(empty_frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return an empty frame whose column types can represent those of all partitions.

    A Parquet partition has only the categories that occur in it, and its integer columns are
    floats if they have missing values.
    """
    meta = empty_frames[0].copy()
    dtypes_by_column = zip(*(frame.dtypes for frame in empty_frames), strict=True)
    for position, dtypes in enumerate(dtypes_by_column):
        if all(dtype == dtypes[0] for dtype in dtypes):
            continue
        columns = [frame.iloc[:, position] for frame in empty_frames]
        if all(isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes):
            columns = [column for column in columns if len(column.cat.categories)]
            meta.isetitem(position, union_categoricals(columns, ignore_order=True))
        else:
            meta.isetitem(position, pd.concat(columns).array)
    return meta


def _normalize_partition(
    partition: pd.DataFrame | Cells, meta: pd.DataFrame, rows: range, should_renumber: bool
) -> pd.DataFrame | Cells:
    if len(partition) != len(rows):
        raise InputError(
            f"A partition had {len(rows):,} rows, and has {len(partition):,} when it is computed "
            "again. If the table is random or its files are changing, persist() it first."
        )
    if isinstance(partition, Cells):
        return partition
    frame = partition.copy(deep=False)
    for position, (dtype, common_dtype) in enumerate(zip(frame.dtypes, meta.dtypes, strict=True)):
        if dtype != common_dtype:
            frame.isetitem(position, frame.iloc[:, position].astype(common_dtype))
    return frame.set_axis(pd.RangeIndex(rows.start, rows.stop)) if should_renumber else frame
