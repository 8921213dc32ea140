"""Tables with mostly missing values, stored as their observed cells in coordinate format."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from rankframe._linalg.arrays import Array
from rankframe._utils.labels import require_non_missing
from rankframe._utils.memory import require_memory
from rankframe._utils.messages import Message, Option, format_labels
from rankframe._utils.validation import check_option
from rankframe.errors import InputError
from rankframe.preprocessing.alignment import get_labels, locate_column_labels, require_matches
from rankframe.preprocessing.conversion import is_dask, to_float_array, to_pandas

DuplicatePolicy = Literal["sum", "mean", "max"] | None
DUPLICATE_POLICIES = (None, "sum", "mean", "max")


class Cells:
    """A table stored as its observed cells, in coordinate (COO) format.

    Time and memory are proportional to the number of cells, not to rows x columns, which suits
    matrix completion. A cell that is not listed is missing, not zero.

    Args:
        rows: The zero-based row index of each cell, shape `(n_cells,)`.
        columns: The zero-based column index of each cell, shape `(n_cells,)`.
        values: The value of each cell, shape `(n_cells,)`. NaN is a missing value.
        shape: `(n_rows, n_columns)`. By default, the number of labels, or else the smallest
            shape that contains every cell.
        row_labels: One label per row, by which covariates are joined.
        column_labels: One label per column, by which covariates are joined.
        duplicates: How to aggregate a cell that is listed more than once: "sum", "mean" or
            "max". With None, duplicates are an error.

    Attributes:
        shape: `(n_rows, n_columns)`.
        index: The row labels.
        columns: The column labels.
        flat_indices: `row * n_columns + column` for each distinct cell, in increasing order.
        values: The value at each of `flat_indices`.
        input_flat_indices: The flat index of each input cell, in input order.
    """

    def __init__(
        self,
        rows: ArrayLike,
        columns: ArrayLike,
        values: ArrayLike,
        shape: tuple[int, int] | None = None,
        *,
        row_labels: ArrayLike | None = None,
        column_labels: ArrayLike | None = None,
        duplicates: DuplicatePolicy = None,
    ) -> None:
        check_option("duplicates", duplicates, DUPLICATE_POLICIES)
        try:
            values = np.array(values, dtype=float)
        except (TypeError, ValueError) as error:
            raise InputError(f"The cells' values must be numbers: {error}.") from error
        rows = np.asarray(rows)
        columns = np.asarray(columns)
        if not rows.shape == columns.shape == values.shape == (values.size,):
            raise InputError(
                "rows, columns and values must be one-dimensional and equally long, but have "
                f"shapes {rows.shape}, {columns.shape} and {values.shape}."
            )
        n_rows, n_columns = _parse_shape(shape)
        self.index = _build_axis_labels(rows, n_rows, row_labels, "row")
        self.columns = _build_axis_labels(columns, n_columns, column_labels, "column")
        self.shape = (len(self.index), len(self.columns))
        self.input_flat_indices = rows.astype(np.int64) * self.shape[1] + columns.astype(np.int64)
        self.flat_indices = self.input_flat_indices
        self.values = values
        if not _is_strictly_increasing(self.flat_indices):
            order = np.argsort(self.flat_indices, kind="stable")
            self.flat_indices = self.flat_indices[order]
            self.values = values[order]
            self._aggregate_duplicates(duplicates)

    def _aggregate_duplicates(self, duplicates: DuplicatePolicy) -> None:
        """Make the sorted cells unique. A missing value does not count as a duplicate."""
        if _is_strictly_increasing(self.flat_indices):
            return
        groups = pd.Series(self.values).groupby(self.flat_indices)
        counts = groups.count()
        if duplicates is None and counts.max() > 1:
            row, column = divmod(counts.index[counts > 1][0], self.shape[1])
            location = format_cell_location(self.index, self.columns, row, column)
            raise InputError(
                f"{location} is given more than once. To take the largest value, pass ",
                Option("duplicates", "max"),
                "; or 'sum' or 'mean'.",
            )
        aggregated = groups.agg(duplicates or "max").where(counts > 0)
        self.flat_indices = aggregated.index.to_numpy()
        self.values = aggregated.to_numpy()

    @classmethod
    def from_long(
        cls,
        frame: Any,
        row: Hashable,
        column: Hashable | list[Hashable],
        value: Hashable,
        *,
        duplicates: DuplicatePolicy = None,
        column_labels: ArrayLike | None = None,
    ) -> Cells | LongTable:
        """Build cells from a frame in long format, which has one record per cell.

        Args:
            frame: A pandas, Polars, Arrow or Dask frame.
            row: The name of the column of row labels. Rows are ordered by first appearance.
            column: The name of the column of column labels, or a list of names such as
                `["year", "month"]`.
            value: The name of the column of values.
            duplicates: How to aggregate several records of one cell: "sum", "mean" or "max".
                With None, duplicates are an error.
            column_labels: The table's columns, in order. By default, the sorted labels that
                occur in `frame`.

        Returns:
            The cells. For a Dask frame, a lazy equivalent that `Loris.fit` accepts, and whose
                data stay on the cluster.
        """
        # The cells of a Dask frame are built later, on the workers.
        check_option("duplicates", duplicates, DUPLICATE_POLICIES)
        if not is_dask(frame):
            frame = to_pandas(frame)
        column_keys = column if isinstance(column, list) else [column]
        for name in (row, *column_keys, value):
            if name not in frame.columns:
                raise InputError(
                    f"There is no column {name!r}. The columns are {format_labels(frame.columns)}."
                )
        long_table = LongTable(frame, row, tuple(column_keys), value, duplicates, column_labels)
        return long_table if is_dask(frame) else long_table.to_cells()

    @classmethod
    def from_sparse(cls, matrix: sparse.sparray | sparse.spmatrix) -> Cells:
        """Build cells from the stored entries of a SciPy sparse matrix.

        Args:
            matrix: A sparse matrix or array. Absent entries are missing, and explicitly stored
                zeros are observed.

        Returns:
            Cells with the shape of `matrix`.
        """
        entries = sparse.coo_array(matrix)
        return cls(entries.row, entries.col, entries.data, entries.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __sizeof__(self) -> int:
        arrays = (self.input_flat_indices, self.flat_indices, self.values, self.index)
        return sum(array.nbytes for array in arrays)

    def __repr__(self) -> str:
        n_observed = np.count_nonzero(~np.isnan(self.values))
        return f"Cells({self.shape[0]:,} x {self.shape[1]:,}, {n_observed:,} observed)"

    def between(self, start: int, stop: int) -> tuple[Array, Array, Array]:
        """Return the stored cells of a range of rows, in row-major order.

        Args:
            start: The index of the first row.
            stop: The index after the last row.

        Returns:
            The row indices relative to `start`, the column indices, and the values.
        """
        cell_slice = _find_cell_slice(self, start, stop)
        flat_indices = self.flat_indices[cell_slice]
        rows = flat_indices // self.shape[1]
        columns = flat_indices - rows * self.shape[1]
        return rows - start, columns, self.values[cell_slice]

    def are_imputed(self, filled: Array) -> Array:
        """Mark the cells that are missing here and have a value in an imputed table.

        Args:
            filled: The imputed table, flattened by rows, shape `(n_rows * n_columns,)`.

        Returns:
            A boolean mask with the shape of `filled`.
        """
        is_imputed = ~pd.isna(filled)
        is_imputed[self.flat_indices[~np.isnan(self.values)]] = False
        return is_imputed

    def to_frame(self) -> pd.DataFrame:
        """Convert to a dense table in wide format.

        Returns:
            A labelled frame of shape `(n_rows, n_columns)`, with NaN in the missing cells.
        """
        n_rows, n_columns = self.shape
        require_memory(
            40.0 * n_rows * n_columns,
            f"A dense table of {n_rows:,} x {n_columns:,} cells",
            "Request selected cells with predict_cells(rows, columns), or use a Dask frame.",
        )
        table = to_dense_rows(self, slice(0, n_rows))
        return pd.DataFrame(table, index=self.index, columns=self.columns, copy=False)


def to_dense_rows(cells: Cells, row_slice: slice) -> Array:
    """Return a range of rows as a dense matrix, with NaN in the missing cells."""
    n_columns = cells.shape[1]
    cell_slice = _find_cell_slice(cells, row_slice.start, row_slice.stop)
    flat_indices = cells.flat_indices[cell_slice] - row_slice.start * n_columns
    matrix = np.full((row_slice.stop - row_slice.start, n_columns), np.nan)
    matrix.ravel()[flat_indices] = cells.values[cell_slice]
    return matrix


def _find_cell_slice(cells: Cells, start_row: int, stop_row: int) -> slice:
    flat_bounds = np.array([start_row, stop_row]) * cells.shape[1]
    return slice(*np.searchsorted(cells.flat_indices, flat_bounds))


def _is_strictly_increasing(values: Array) -> bool:
    return bool((values[1:] > values[:-1]).all())


def _parse_shape(shape: Any) -> tuple[int | None, int | None]:
    """Return the numbers of rows and columns, with None for one that is to be inferred."""
    if shape is None:
        return None, None
    lengths = list(shape) if np.iterable(shape) else []
    if len(lengths) != 2 or not all(length is None or _is_length(length) for length in lengths):
        raise InputError(
            f"shape must be two non-negative integers, (n_rows, n_columns), not {shape!r}."
        )
    n_rows, n_columns = (None if length is None else int(length) for length in lengths)
    return n_rows, n_columns


def _is_length(value: object) -> bool:
    return isinstance(value, Real) and float(value).is_integer() and float(value) >= 0


def _build_axis_labels(
    indices: Array, length: int | None, labels: ArrayLike | None, axis_name: str
) -> pd.Index:
    """Return the labels of one axis, and validate the cells' indices along it."""
    min_index = 0
    max_index = -1
    if indices.size:
        if indices.dtype.kind not in "iu":
            raise InputError(
                f"The {axis_name}s must be integer indices from 0, not {indices.dtype}. "
                "For labels, use Cells.from_long(frame, row, column, value)."
            )
        min_index = int(indices.min())
        max_index = int(indices.max())
    axis_labels: pd.Index
    if labels is None:
        axis_labels = pd.RangeIndex(max_index + 1 if length is None else length)
    else:
        axis_labels = labels if isinstance(labels, pd.Index) else pd.Index(labels)
    if length is not None and len(axis_labels) != length:
        raise InputError(
            f"There are {len(axis_labels)} {axis_name} labels for {length} {axis_name}s."
        )
    if min_index < 0 or max_index >= len(axis_labels):
        invalid_index = min_index if min_index < 0 else max_index
        raise InputError(
            f"There is no {axis_name} {invalid_index}: the {axis_name} indices range from 0 to "
            f"{len(axis_labels) - 1}."
        )
    return axis_labels


@dataclass(frozen=True, eq=False)
class LongTable:
    """A frame with one record per cell, and the names of its key and value columns."""

    frame: Any
    """A pandas or Dask frame."""
    row_key: Hashable
    column_keys: tuple[Hashable, ...]
    """Several if the column labels have several levels, such as year and month."""
    value_column: Hashable
    duplicates: DuplicatePolicy = None
    column_labels: Any = None
    """The columns of the wide table. None means the sorted labels that occur."""

    @property
    def required_columns(self) -> list[Hashable]:
        return [self.row_key, *self.column_keys, self.value_column]

    def __sizeof__(self) -> int:
        # Dask workers use this size to decide when to spill to disk.
        return sys.getsizeof(self.frame)

    def to_cells(self) -> Cells:
        for name in (self.row_key, *self.column_keys):
            require_non_missing(self.frame[name], name)
        rows, unique_row_keys = pd.factorize(self.frame[self.row_key])
        row_labels = pd.Index(np.asarray(unique_row_keys), name=self.row_key)
        columns, column_labels = self._factorize_columns()
        raw_values = self.frame[self.value_column]
        values = to_float_array(pd.to_numeric(raw_values, errors="coerce"))
        invalid_records = np.flatnonzero(np.isnan(values) & raw_values.notna())
        if len(invalid_records):
            record = invalid_records[0]
            location = format_cell_location(
                row_labels, column_labels, rows[record], columns[record]
            )
            raise build_invalid_cell_error(location, raw_values.iloc[record], "a number")
        return Cells(
            rows,
            columns,
            values,
            row_labels=row_labels,
            column_labels=column_labels,
            duplicates=self.duplicates,
        )

    def _factorize_columns(self) -> tuple[Array, pd.Index]:
        """Return the column index of each record, and the column labels."""
        record_labels = get_labels(self.frame, list(self.column_keys))
        labels = self.column_labels
        if labels is None:
            labels = record_labels.unique().sort_values()
        if len(self.column_keys) == 1:
            labels = pd.Index(np.asarray(labels), name=self.column_keys[0])
        description = "The column labels"
        columns = locate_column_labels(record_labels, labels, description)
        return require_matches(columns, record_labels, labels, description), labels


def build_invalid_cell_error(
    location: str, value: object, expected: str, *hint: str | Option
) -> InputError:
    """Build the error for a cell whose `value` is not `expected`, such as "a count"."""
    text = f"{value:.15g}" if isinstance(value, float) else str(value)
    displayed_value = repr(text) if isinstance(value, str) else text
    return InputError(
        Message(f"{location}: {displayed_value} is not ", expected),
        ". If it marks a missing value, use ",
        Option("na", text, python_equivalent="NaN in its place"),
        ".",
        *hint,
    )


def format_cell_location(
    row_labels: pd.Index, column_labels: pd.Index, row: int, column: int
) -> str:
    """Describe a cell for the start of a sentence, such as "Site 'Ichkeul', year 2009"."""
    row_text = _format_axis_label(row_labels, row, "row")
    column_text = _format_axis_label(column_labels, column, "column")
    return f"{row_text[0].upper()}{row_text[1:]}, {column_text}"


def _format_axis_label(labels: pd.Index, position: int, default_name: str) -> str:
    axis_name = " and ".join(str(name) for name in labels.names if name)
    return f"{axis_name or default_name} {format_labels(labels[position : position + 1])}"
