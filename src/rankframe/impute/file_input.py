"""Preparation of a file's table, wide or long, for imputation in memory or on a Dask cluster."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from rankframe._utils.labels import find_column
from rankframe._utils.messages import Option
from rankframe.errors import InputError
from rankframe.impute.file_output import (
    ImputedTableWriter,
    LongCsvWriter,
    ParquetWriter,
    WideCsvWriter,
)
from rankframe.preprocessing.cells import LongTable
from rankframe.preprocessing.column_settings import (
    Bounds,
    ColumnSetting,
    FamilySettings,
    resolve_bounds,
    resolve_families,
)
from rankframe.preprocessing.long_format import add_missing_occasions, drop_empty_records
from rankframe.tables.reading import FileTable


@dataclass(frozen=True, eq=False)
class PreparedTable:
    """The arguments of `Loris` that depend on the file, and the writer of its results."""

    data: Any
    """A `LongTable`, or a wide pandas or Dask frame."""
    family: str | dict[Hashable, str]
    bounds: Bounds | dict[Hashable, Bounds] | None
    writer: ImputedTableWriter


def prepare_table(
    file: FileTable,
    long_table: LongTable | None,
    lazy_frame: Any,
    *,
    family_settings: Iterable[ColumnSetting[str]],
    bounds_settings: Iterable[ColumnSetting[Bounds]],
    label_columns: Iterable[Hashable],
) -> PreparedTable:
    """Arrange a file's table for `Loris.fit`.

    Args:
        file: The table. With a `lazy_frame`, it may have only the first rows.
        long_table: The result of `detect_long_table` on the file, or None for a wide table.
        lazy_frame: The whole table as a Dask frame, or None to fit in memory.
        family_settings: The requested families.
        bounds_settings: The requested bounds of the imputed values.
        label_columns: Columns of a wide table that are passed through, and not modelled.
    """
    families = resolve_families(family_settings, file.frame, long_table)
    families.by_column.update(dict.fromkeys(label_columns, "passthrough"))
    bounds = resolve_bounds(bounds_settings, file.frame, long_table)
    if long_table is None:
        first_column_family = families.by_column.get(file.frame.columns[0])
        data, writer = _prepare_wide_table(file, lazy_frame, first_column_family)
        columns = data.columns
    else:
        data, writer = _prepare_long_table(file, long_table, lazy_frame)
        columns = data.column_labels
    return PreparedTable(data, _build_family_argument(families, columns, file), bounds, writer)


def _prepare_wide_table(
    file: FileTable, lazy_frame: Any, first_column_family: str | None
) -> tuple[Any, ImputedTableWriter]:
    """Make the first column the index if it labels the rows. Return the frame and its writer."""
    first_column = file.frame.iloc[:, 0]
    if not first_column_family:
        file = file.with_label_index()
    elif (
        first_column_family == "passthrough" and first_column.is_unique and not first_column.hasnans
    ):
        file = replace(file, frame=file.frame.set_index(first_column.name))
    if lazy_frame is None:
        return file.frame, WideCsvWriter(file)

    from rankframe.distributed.files import set_partition_index

    if file.frame.index.name is not None:
        lazy_frame = set_partition_index(lazy_frame, file.frame.index.name)
    return lazy_frame, ParquetWriter(None)


def _prepare_long_table(
    file: FileTable, long_table: LongTable, lazy_frame: Any
) -> tuple[LongTable, ImputedTableWriter]:
    """Add the years that have no record. Return the long table and its writer."""
    if lazy_frame is not None:
        # Years that were derived from dates exist only in the first rows.
        if not set(long_table.required_columns) <= set(lazy_frame.columns):
            raise InputError(
                "On a cluster, a long file needs a column of years instead of ", Option("date"), "."
            )
        long_table = add_missing_occasions(replace(long_table, frame=lazy_frame))
        return long_table, ParquetWriter(long_table)

    is_empty = file.frame.isna().all(axis=1)
    if is_empty.any():
        file = file.filter_rows(~is_empty)
        keys = [long_table.row_key, *long_table.column_keys]
        long_table = replace(long_table, frame=drop_empty_records(long_table.frame, keys))
    long_table = add_missing_occasions(long_table)
    return long_table, LongCsvWriter(file, long_table)


def _build_family_argument(
    families: FamilySettings, columns: Iterable[Hashable], file: FileTable
) -> str | dict[Hashable, str]:
    if not families.by_column:
        return families.default
    family_by_column = dict.fromkeys(columns, families.default)
    for column, family in families.by_column.items():
        # A column that became the index is omitted. An unknown one is kept, for `Loris` to report.
        if column in family_by_column or column not in file.frame:
            family_by_column[column] = family
    return family_by_column


def find_unused_columns(long_table: LongTable, covariate_names: Iterable[str]) -> list[Hashable]:
    """Return the columns of a long table that are neither keys, nor values, nor covariates."""
    used_columns = set(long_table.required_columns)
    used_columns.update(find_column(long_table.frame, name) for name in covariate_names)
    return [column for column in long_table.frame.columns if column not in used_columns]
