"""Map and reduce over Dask arrays whose chunks contain whole rows."""

from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np

from rankframe.distributed.partitions import build_task, ensure_known_chunks
from rankframe.distributed.row_order import is_dask_frame, to_ordered_partitions
from rankframe.distributed.scheduling import reduce_in_tree
from rankframe.preprocessing.conversion import is_dask

_FAN_IN = 4


def to_dask_array(data: Any) -> Any:
    """Convert to a Dask array of floats whose chunks have known sizes and contain whole rows."""
    if not is_dask(data):
        array = da.from_array(np.asarray(data, dtype=float))
    elif is_dask_frame(data):
        partitions = to_ordered_partitions(data.astype(float))
        row_counts = dask.compute(*(build_task(len, partition) for partition in partitions))
        chunks = [
            da.from_delayed(build_task(np.asarray, partition), (row_count, *data.shape[1:]), float)
            for partition, row_count in zip(partitions, row_counts, strict=True)
        ]
        array = da.concatenate(chunks)
    else:
        array = ensure_known_chunks(data.astype(float))
    return array.rechunk({1: -1}) if array.ndim == 2 else array


def reduce_row_chunks[T](summarise: Callable[..., T], combine: Callable[..., T], *arrays: Any) -> T:
    """Compute `summarise(first_row, *chunks)` for each row chunk, and `combine` them in a tree.

    All arrays are rechunked like the first.
    """
    row_counts = arrays[0].chunks[0]
    chunks_by_array = [array.rechunk({0: row_counts}).to_delayed().ravel() for array in arrays]
    first_rows = np.cumsum([0, *row_counts[:-1]]).tolist()
    summaries = [
        dask.delayed(summarise)(first_row, *chunks)
        for first_row, *chunks in zip(first_rows, *chunks_by_array, strict=True)
    ]
    (total,) = reduce_in_tree(
        summaries,
        lambda groups: [dask.delayed(combine)(*group) for group in groups],
        fan_in=_FAN_IN,
        max_result_count=1,
    )
    return total.compute()


def map_row_chunks(
    function: Callable[[np.ndarray], np.ndarray], array: Any, column_count: int
) -> Any:
    """Lazily apply a function that maps each chunk to shape `(len(chunk), column_count)`."""
    chunk_sizes = (array.chunks[0], (column_count,))
    return array.map_blocks(function, chunks=chunk_sizes, meta=np.empty((0, 0)))
