"""Writers of an imputed table in the layout of its input file.

The CSV writers copy observed values as text, so that they keep their original spelling.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rankframe._linalg.arrays import Array
from rankframe.preprocessing.cells import Cells, LongTable
from rankframe.preprocessing.conversion import to_float_matrix
from rankframe.tables.reading import FileTable
from rankframe.tables.writing import (
    build_text_frame,
    format_imputed_values,
    to_string_array,
    write_csv,
)

FLAG_COLUMN_NAME = "imputed"
NO_RECORD = -1


class ImputedTableWriter(Protocol):
    def write(self, imputed: Any, path: Path, *, round_integer_columns: bool = False) -> None:
        """Write the result of `Loris.impute`, or one table of `Loris.sample`.

        Args:
            imputed: A pandas or a Dask frame.
            path: The file, or the directory of Parquet files.
            round_integer_columns: In a wide CSV file, whether to round the imputed values of
                columns whose observed values are all integers.
        """


@dataclass(frozen=True, eq=False)
class WideCsvWriter:
    file: FileTable

    def write(
        self, imputed: pd.DataFrame, path: Path, *, round_integer_columns: bool = False
    ) -> None:
        integer_columns = self._find_integer_columns() if round_integer_columns else set()
        write_csv(self.file.to_text_frame(imputed, integer_columns), path)

    def _find_integer_columns(self) -> set[Hashable]:
        # An integer column with missing values was read as float.
        floats = self.file.frame.select_dtypes("float")
        has_fractions = (to_float_matrix(floats) % 1 > 0).any(axis=0)
        return set(floats.columns[~has_fractions])


class LongCsvWriter:
    """Writes one record per cell in row-major order, and a column that flags the imputed ones.

    The text of the input is arranged once, and reused for every table that is written.
    """

    def __init__(self, file: FileTable, long_table: LongTable) -> None:
        self._value_column = long_table.value_column
        self._cells = long_table.to_cells()
        self._text_columns = _build_text_columns(file, long_table, self._cells)

    def write(
        self, imputed: pd.DataFrame, path: Path, *, round_integer_columns: bool = False
    ) -> None:
        values = np.asarray(imputed).ravel()
        is_imputed = self._cells.are_imputed(values)
        imputed_text = format_imputed_values(pd.Series(values), is_imputed)
        columns = dict(self._text_columns)
        columns[self._value_column] = pc.replace_with_mask(
            columns[self._value_column], is_imputed, imputed_text
        )
        flag_column = FLAG_COLUMN_NAME
        while flag_column in columns:
            flag_column += "_"
        columns[flag_column] = pc.if_else(is_imputed, "true", "false")
        write_csv(build_text_frame(columns), path)


@dataclass(frozen=True, eq=False)
class ParquetWriter:
    """Writes a Dask frame as a directory of Parquet files, in long layout if the input was."""

    long_table: LongTable | None

    def write(self, imputed: Any, path: Path, *, round_integer_columns: bool = False) -> None:
        from rankframe.distributed.files import write_parquet

        write_parquet(imputed, path, self.long_table)


def _build_text_columns(
    file: FileTable, long_table: LongTable, cells: Cells
) -> dict[Hashable, pa.Array]:
    """Return each column of the long table as text, with one element per cell.

    A cell without a record gets its row and column labels, and is empty in the other columns.
    """
    frame = long_table.frame
    record_indices = _find_cell_records(long_table, cells)
    row_indices, column_indices = np.divmod(np.arange(len(record_indices)), cells.shape[1])
    columns = {}
    for name in frame.columns:
        label_indices: Array | int
        if name == long_table.row_key:
            labels = cells.index
            label_indices = row_indices
        elif name in long_table.column_keys:
            labels = _get_original_column_labels(long_table, cells, name)
            label_indices = column_indices
        else:
            labels = pd.Index([""])
            label_indices = 0
        # A column that was derived from dates is not in the file.
        text = file.get_column_text(name) if name in file.frame else to_string_array(frame[name])
        indices = np.where(record_indices == NO_RECORD, len(frame) + label_indices, record_indices)
        columns[name] = pa.concat_arrays([text, to_string_array(labels)]).take(indices)
    value_column = long_table.value_column
    columns[value_column] = _insert_aggregated_values(
        columns[value_column], frame[value_column], cells, record_indices
    )
    return columns


def _find_cell_records(long_table: LongTable, cells: Cells) -> Array:
    """Return the index of one record for each cell in row-major order, or `NO_RECORD`."""
    record_indices = np.full(np.prod(cells.shape), NO_RECORD)
    # The last assignment to a cell wins, so records that have a value come last.
    has_value = long_table.frame[long_table.value_column].notna().to_numpy()
    order = np.argsort(has_value, kind="stable")
    record_indices[cells.input_flat_indices[order]] = order
    return record_indices


def _get_original_column_labels(long_table: LongTable, cells: Cells, key: Hashable) -> pd.Index:
    """Return one level of the column labels as the file spells it, such as "Jan" for month 1."""
    labels = cells.columns.get_level_values(long_table.column_keys.index(key))
    spellings = {}
    if len(long_table.column_keys) > 1:
        record_labels = labels[cells.input_flat_indices % len(labels)]
        spellings = dict(zip(record_labels, long_table.frame[key], strict=True))
    return pd.Index([spellings.get(label, label) for label in labels])


def _insert_aggregated_values(
    text: pa.Array, record_values: pd.Series, cells: Cells, record_indices: Array
) -> pa.Array:
    """Replace the text of the cells whose duplicate records were combined into another value."""
    copied_values = record_values.to_numpy(float, na_value=np.nan)[
        record_indices[cells.flat_indices]
    ]
    is_changed = ~np.isnan(cells.values) & (copied_values != cells.values)
    mask = np.zeros(len(record_indices), bool)
    mask[cells.flat_indices[is_changed]] = True
    return pc.replace_with_mask(text, mask, to_string_array(pd.Series(cells.values[is_changed])))
