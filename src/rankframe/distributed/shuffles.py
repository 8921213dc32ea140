"""Shuffles that bring the records with the same row label into the same partition."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import dask
import numpy as np
import pandas as pd
from dask.delayed import Delayed

from rankframe.distributed.partitions import (
    PartitionedTable,
    build_dask_frame,
    build_task,
    get_row_labels,
)
from rankframe.errors import InputError
from rankframe.preprocessing.alignment import get_labels
from rankframe.preprocessing.cells import LongTable

# A task-based shuffle can recompute a single lost partition, and works on every scheduler.
SHUFFLE_METHOD = "tasks"
# Temporary columns. The data columns are renamed to their positions, so they cannot collide.
KEY_COLUMN = "key"
PARTITION_COLUMN = "partition"
LABEL_COLUMN = "label"


def shuffle_by_row(long_table: LongTable) -> tuple[list[Delayed], pd.Index]:
    """Shuffle a long Dask frame so that all records of a row are in one partition.

    Returns:
        A delayed `LongTable` for each partition, and the sorted column labels that occur.
    """
    frame = long_table.frame
    column_keys = list(long_table.column_keys)
    distinct_keys, missing_key_counts = dask.compute(
        frame[column_keys].dropna().drop_duplicates(split_out=1),
        frame[[long_table.row_key, *column_keys]].isna().sum(),
    )
    for name, count in missing_key_counts.items():
        if count > 0:
            raise InputError(f"{count:,} records have no {name}. Add it, or remove those records.")
    observed_labels = get_labels(distinct_keys, column_keys).sort_values()
    template = replace(long_table, frame=None)
    if template.column_labels is None:
        template = replace(template, column_labels=observed_labels)
    shuffled = frame.shuffle(long_table.row_key, shuffle_method=SHUFFLE_METHOD)
    partitions = [
        build_task(_sort_records, records, template=template) for records in shuffled.to_delayed()
    ]
    return partitions, observed_labels


def _sort_records(records: pd.DataFrame, template: LongTable) -> LongTable:
    """Sort by row label, so that a recomputed partition has the same row order."""
    row_codes, _ = pd.factorize(records[template.row_key], sort=True)
    return replace(template, frame=records.iloc[np.argsort(row_codes, kind="stable")])


def shuffle_to_partitions(
    partitions: Sequence[Delayed],
    meta: pd.DataFrame,
    key_column: Hashable | None,
    table: PartitionedTable,
    table_key_column: Hashable | None,
) -> list[Delayed]:
    """Return, for each partition of `table`, the records whose keys occur in it.

    Args:
        partitions: The delayed frames of the records.
        meta: An empty frame with the records' columns and index.
        key_column: The records' key column, or None for their index.
        table: The table whose partitioning the result has.
        table_key_column: The table's key column, or None for its index.
    """
    table_keys_meta = get_row_labels(table.meta, table_key_column)
    key_kinds = {table_keys_meta.dtype.kind, get_row_labels(meta, key_column).dtype.kind}
    as_strings = not (key_kinds <= set("iuf") or key_kinds == {"M"})

    route_tasks = [
        build_task(_build_routes, keys, partition_index=index, as_strings=as_strings)
        for index, keys in enumerate(table.get_partition_labels(table_key_column))
    ]
    routes = build_dask_frame(route_tasks, _build_routes(table_keys_meta, 0, as_strings))
    record_tasks = [
        build_task(_pack_records, partition, key_column=key_column, as_strings=as_strings)
        for partition in partitions
    ]
    records = build_dask_frame(record_tasks, _pack_records(meta, key_column, as_strings))

    joined = routes.merge(records, on=KEY_COLUMN, shuffle_method=SHUFFLE_METHOD)
    divisions = list(range(len(route_tasks) + 1))
    routed = joined.set_index(PARTITION_COLUMN, divisions=divisions, shuffle_method=SHUFFLE_METHOD)
    return [build_task(_unpack_records, partition, meta=meta) for partition in routed.to_delayed()]


def _to_join_keys(
    labels: pd.Index | pd.Series, as_strings: bool
) -> np.ndarray | pd.api.extensions.ExtensionArray:
    return pd.Index(labels).astype("string").array if as_strings else np.asarray(labels)


def _build_routes(labels: pd.Index, partition_index: int, as_strings: bool) -> pd.DataFrame:
    """Return a frame that maps each distinct label to the partition that needs its records."""
    keys = _to_join_keys(labels.unique(), as_strings)
    return pd.DataFrame({KEY_COLUMN: keys, PARTITION_COLUMN: partition_index})


def _pack_records(
    records: pd.DataFrame, key_column: Hashable | None, as_strings: bool
) -> pd.DataFrame:
    """Rename the columns to their positions, and add the join key and the index as columns."""
    keys = _to_join_keys(records.index if key_column is None else records[key_column], as_strings)
    renamed = records.set_axis([str(position) for position in range(records.shape[1])], axis=1)
    return renamed.reset_index(drop=True).assign(**{KEY_COLUMN: keys, LABEL_COLUMN: records.index})


def _unpack_records(packed: pd.DataFrame, meta: pd.DataFrame) -> pd.DataFrame:
    """Invert `_pack_records`."""
    records = packed.drop(columns=KEY_COLUMN).set_index(LABEL_COLUMN).rename_axis(meta.index.name)
    return records.set_axis(meta.columns, axis=1)
