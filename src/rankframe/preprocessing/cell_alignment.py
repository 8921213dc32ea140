"""Alignment of per-cell side information, in any of its input formats, to the cells of a table."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.extensions import take
from scipy import sparse

from rankframe._linalg.arrays import Array
from rankframe._utils.labels import is_default_index
from rankframe._utils.messages import format_labels
from rankframe.errors import InputError
from rankframe.preprocessing.alignment import (
    AlignedRows,
    TableAxis,
    get_labels,
    locate_column_labels,
    locate_labels,
)
from rankframe.preprocessing.cell_values import CellValues, build_sparse_cell_values
from rankframe.preprocessing.cells import Cells, DuplicatePolicy, format_cell_location
from rankframe.preprocessing.conversion import to_float_array, to_float_matrix


class LongRecords(NamedTuple):
    """The records of a long table, before duplicates are aggregated."""

    flat_indices: Array
    """The flat index of each record's cell."""
    values: Array | pd.Series
    duplicates: DuplicatePolicy

    def aggregate_column(self, column: pd.Series, *, is_additive: bool) -> CellValues:
        """Aggregate another column of the records by cell, consistently with `duplicates`.

        If the cell's values are summed or averaged, a numeric column is averaged. With
        `is_additive` it is aggregated like the values, and is missing if any record lacks it.
        In all other cases it is taken from the record with the largest value.
        """
        cells = pd.Series(self.flat_indices)
        column_values = pd.Series(_to_float_or_object_array(column))
        record_values = pd.to_numeric(pd.Series(self.values)).reset_index(drop=True)
        order = record_values.sort_values(ascending=False, kind="stable").index
        # A record with a missing value is used only if its cell has no other.
        is_used = record_values[order].notna() | ~cells[order].duplicated()
        order = order[is_used.to_numpy()]
        aggregation = "first"
        if column_values.dtype.kind == "f" and self.duplicates in ("sum", "mean"):
            aggregation = self.duplicates if is_additive else "mean"
        groups = column_values[order].groupby(cells[order])
        min_count = groups.size() if is_additive else 1
        aggregated = groups.agg(aggregation).where(groups.count() >= min_count)
        return build_sparse_cell_values(
            aggregated.index.to_numpy(), _to_float_or_object_array(aggregated)
        )


@dataclass(frozen=True)
class CellAligner:
    table: pd.DataFrame | Cells
    row_axis: TableAxis
    column_axis: TableAxis
    allows_absent_columns: bool
    """Whether a wide frame of values may omit columns of the table."""
    absent_column_value: float
    """The value in the columns outside `column_axis.unlabelled_positions`."""

    def is_long_format(self, frame: pd.DataFrame) -> bool:
        """Whether `frame` has one record per cell, rather than the layout of the table."""
        if is_default_index(frame.columns):
            return False
        columns = self.column_axis.index
        if is_default_index(columns):
            return frame.shape[1] > 2 and frame.shape != self.table.shape
        has_keys = frame.shape[1] > 2 or frame.index.nlevels > self.row_axis.index.nlevels
        if self.row_axis.label_column is not None:
            columns = columns[1:]
        is_matched = locate_column_labels(columns, frame.columns.unique(), "") >= 0
        has_column_key = self.column_axis.find_label_columns(frame)[0] is not None
        return has_keys and not is_matched.all() and (has_column_key or not is_matched.any())

    def align_values(self, source: Any, description: str) -> CellValues:
        """Align a scalar, a matrix, a wide frame, or one value per row, column or input cell."""
        table = self.table
        if isinstance(source, CellValues):
            return source
        if sparse.issparse(source):
            return self._align_sparse_matrix(source, description)
        if isinstance(table, Cells) and _has_one_value_per_cell(source, table):
            return build_sparse_cell_values(table.input_flat_indices, source)
        if isinstance(source, pd.Series) and _is_indexed_by_columns(source, self.column_axis.index):
            source = self.column_axis.align_input(source, description).to_numpy().T
        elif isinstance(source, pd.Series | pd.DataFrame | AlignedRows):
            frame = self._match_columns(self.row_axis.align_input(source, description), description)
            is_numeric = all(dtype.kind in "iuf" for dtype in set(frame.dtypes))
            source = to_float_matrix(frame) if is_numeric else frame.to_numpy(object)
        array = np.array(source)
        if array.shape == (len(table),):
            array = array[:, None]
        array = self._insert_absent_columns(array)
        try:
            return CellValues(np.broadcast_to(array, table.shape))
        except ValueError:
            raise InputError(
                f"{description} have shape {np.shape(source)}. Give a number, one for each row, "
                f"or a table of shape {table.shape}."
            ) from None

    def _align_sparse_matrix(self, matrix: sparse.sparray, description: str) -> CellValues:
        shape = self.table.shape
        if matrix.shape != shape:
            raise InputError(f"{description} have shape {matrix.shape}, and the table {shape}.")
        entries = sparse.coo_array(matrix, copy=True)
        entries.sum_duplicates()
        flat_indices = entries.row.astype(np.int64) * shape[1] + entries.col
        return build_sparse_cell_values(flat_indices, entries.data.astype(float), default=0.0)

    def _insert_absent_columns(self, array: Array) -> Array:
        """Expand an array with one column per unlabelled position to the width of the table."""
        positions = self.column_axis.unlabelled_positions
        if array.ndim == 0 or positions is None or not 1 < array.shape[-1] == len(positions):
            return array
        indexer = pd.Index(positions).get_indexer(pd.RangeIndex(self.table.shape[1]))
        return take(
            array, indexer, array.ndim - 1, allow_fill=True, fill_value=self.absent_column_value
        )

    def _match_columns(self, frame: pd.DataFrame, description: str) -> pd.DataFrame:
        """Reorder labelled columns like the table's. A single unmatched column applies to all."""
        axis = self.column_axis
        if is_default_index(frame.columns) or is_default_index(axis.index):
            return frame
        positions = locate_column_labels(axis.index, frame.columns, description)
        is_matched = positions >= 0
        if frame.shape[1] <= 1 and not is_matched.any():
            return frame
        required = slice(None) if axis.required_positions is None else axis.required_positions
        is_complete = self.allows_absent_columns or is_matched[required].all()
        if not (is_matched.any() and is_complete):
            absent_labels = axis.index[required][~is_matched[required]]
            raise InputError(
                f"{description} have no column {format_labels(absent_labels)}. "
                "Give them the table's columns."
            )
        frame = frame.set_axis(range(frame.shape[1]), axis=1).reindex(columns=positions)
        if axis.unlabelled_positions is None:
            return frame
        return frame.iloc[:, axis.unlabelled_positions]

    def align_long_frame(self, frame: pd.DataFrame) -> dict[Hashable, CellValues]:
        """Align each non-key column of a long frame. Records outside the table are ignored."""
        if frame.index.nlevels > 1:
            frame = frame.reset_index()
        frame = frame.drop_duplicates()
        keys = self._find_key_columns(frame)
        n_row_keys = self.row_axis.index.nlevels
        row_labels = self.row_axis.get_labels(self.row_axis.label_column)
        column_labels = self.column_axis.index
        description = "The table's labels"
        rows = locate_labels(get_labels(frame, keys[:n_row_keys]), row_labels, description)
        columns = locate_column_labels(
            get_labels(frame, keys[n_row_keys:]), column_labels, description
        )
        is_in_table = (rows >= 0) & (columns >= 0)
        if not is_in_table.any():
            raise InputError(
                f"The columns {format_labels(keys)} match no row and column of the table."
            )
        frame = frame[is_in_table].drop(columns=keys)
        flat_indices = (rows * len(column_labels) + columns)[is_in_table]
        is_duplicate = pd.Index(flat_indices).duplicated()
        if is_duplicate.any():
            row, column = divmod(flat_indices[is_duplicate][0], len(column_labels))
            location = format_cell_location(row_labels, column_labels, row, column)
            raise InputError(
                f"{location} has two rows of {format_labels(frame.columns)}. Keep one."
            )
        return {
            name: build_sparse_cell_values(flat_indices, _to_float_or_object_array(values))
            for name, values in frame.items()
        }

    def _find_key_columns(self, frame: pd.DataFrame) -> list[Hashable]:
        """Return the row keys, then the column keys: by name, or else the first other columns."""
        named_keys = [
            *self.row_axis.find_label_columns(frame),
            *self.column_axis.find_label_columns(frame),
        ]
        if frame.shape[1] <= len(named_keys):
            raise InputError(
                "A long frame of values for the cells needs a column of row labels, one of column "
                "labels, and the values. Or pass {name: table}."
            )
        other_columns = (name for name in frame.columns if name not in set(named_keys))
        return [next(other_columns) if key is None else key for key in named_keys]


def _to_float_or_object_array(column: pd.Series) -> Array:
    return to_float_array(column) if column.dtype.kind in "iuf" else column.to_numpy(object)


def _has_one_value_per_cell(source: Any, table: Cells) -> bool:
    if np.shape(source) != table.input_flat_indices.shape:
        return False
    # With as many cells as rows, only its index distinguishes a series by row from one by cell.
    is_indexed_by_rows = (
        isinstance(source, pd.Series)
        and not is_default_index(source.index)
        and not is_default_index(table.index)
        and table.index.isin(source.index).all()
    )
    return not is_indexed_by_rows


def _is_indexed_by_columns(series: pd.Series, columns: pd.Index) -> bool:
    if is_default_index(series.index) or is_default_index(columns):
        return False
    return bool((locate_labels(columns, series.index.unique(), "") >= 0).all())
