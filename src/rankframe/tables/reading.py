"""`read_table`: reads any supported format, or raises an error with the location and the fix."""

import gzip
import os
import zlib
from collections.abc import Container, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rankframe._utils.labels import (
    index_by_label_column,
    is_possible_identifier_name,
    is_text,
    normalize_name,
)
from rankframe._utils.memory import require_memory
from rankframe._utils.messages import format_labels
from rankframe.errors import InputError
from rankframe.tables import parquet, workbooks
from rankframe.tables.columns import ColumnParser
from rankframe.tables.delimited import read_delimited
from rankframe.tables.error_context import prefix_errors_with_path
from rankframe.tables.grids import EMPTY_TOKEN_CODE, PEAK_BYTES_PER_CELL, Grid
from rankframe.tables.layout import extract_table, format_count
from rankframe.tables.selection import Selection
from rankframe.tables.summaries import find_summary_rows
from rankframe.tables.tokens import TokenType, is_numeric_string
from rankframe.tables.typed_files import apply_selection, read_spss, read_stata
from rankframe.tables.writing import build_text_frame, format_imputed_values, to_string_array

_TYPED_FILE_READERS = {".dta": read_stata, ".sav": read_spss, ".zsav": read_spss}
_PEAK_BYTES_PER_TYPED_FILE_BYTE = 25
_MORE_MEMORY_HINT = "Use a machine with more memory."
_UNSUPPORTED_FORMAT_SUFFIXES = {
    "an R data file": ".rds .rda .rdata",
    "a SAS file": ".sas7bdat .xpt",
    "an SPSS portable file": ".por",
    "a database": ".mdb .accdb .sqlite .sqlite3 .db .duckdb .dbf .gpkg",
    "an archive": ".zip .7z .rar .tar .bz2 .xz .zst",
    "an Arrow or Feather file": ".arrow .feather",
    "an HDF5 or NetCDF file": ".h5 .hdf5 .nc",
    "a MATLAB file": ".mat",
    "a Python or NumPy file": ".pkl .pickle .npy .npz",
    "a JSON file": ".json .jsonl .geojson",
    "a Numbers file": ".numbers",
    "a document": ".pdf .doc .docx .odt .html .xml",
}


@dataclass(frozen=True, eq=False)
class FileTable:
    """A table that was read from a file.

    Attributes:
        frame: The data, with string column names. From text files and workbooks, integer columns
            without missing values are int64, other numeric columns float64, and the rest text.
            Parquet, SPSS and Stata columns keep their stored types.
        path: The file.
        notes: Sentences on what was detected or left out.
        matched_options: The option values that matched a column or a cell of this file, in lower
            case and without spaces.
        source_index: Each row's label in the unnamed integer index of a Parquet file, or else its
            row number.
    """

    frame: pd.DataFrame = field(repr=False)
    path: Path
    notes: tuple[str, ...] = ()
    _source_text: dict[Hashable, pa.Array] = field(default_factory=dict, repr=False)
    matched_options: frozenset[str] = field(default=frozenset(), repr=False)
    source_index: pd.Index | None = field(default=None, repr=False)

    def get_column_text(self, name: Hashable) -> pa.Array:
        """Return a column's cells as they are spelt in the file, but with decimal points.

        Args:
            name: The name of a column or of the index.

        Returns:
            One string for each row. Missing values are empty strings.
        """
        column = self.frame.get(name, self.frame.index)
        if name not in self._source_text:
            return to_string_array(column)
        return pc.if_else(pa.array(column.isna()), "", self._source_text[name].cast(pa.string()))

    def filter_rows(self, row_mask: np.ndarray | pd.Series) -> FileTable:
        """Select rows.

        Args:
            row_mask: True for each row to keep.

        Returns:
            A table of those rows, with a default index.
        """
        row_mask = np.asarray(row_mask)
        return replace(
            self,
            frame=self.frame[row_mask].reset_index(drop=True),
            _source_text={name: text.filter(row_mask) for name, text in self._source_text.items()},
            source_index=None if self.source_index is None else self.source_index[row_mask],
        )

    def find_numeric_label_columns(self) -> list[Hashable]:
        """Find the columns whose numbers the parser or the `text` option turned into labels.

        Returns:
            Their names.
        """
        text_columns = [
            name
            for name, dtype in self.frame.dtypes.items()
            if dtype.kind == "O" and is_text(self.frame[name])
        ]
        return [
            name
            for name in text_columns
            if is_numeric_string(self.get_column_text(name).unique()).any()
            and (name in self._source_text or normalize_name(name) in self.matched_options)
        ]

    def with_label_index(self) -> FileTable:
        """Move the first column to the index if it contains distinct labels.

        Labels are text, or integers under a header that is empty or a name such as `site` or `id`.

        Returns:
            The indexed table, or an equal table if the first column is not one of labels.
        """
        return replace(self, frame=index_by_label_column(self.frame))

    def to_text_frame(
        self, imputed: pd.DataFrame, integer_columns: Container[Hashable] = ()
    ) -> pd.DataFrame:
        """Combine the observed cells, as they are spelt in the file, with imputed values.

        Args:
            imputed: The same rows as `frame`, and any of its columns. It supplies the values of
                the missing cells in those columns.
            integer_columns: The columns whose imputed values are rounded to integers.

        Returns:
            A frame of strings. A named index becomes its first column.
        """
        names = list(self.frame.columns)
        if self.frame.index.name is not None:
            names.insert(0, self.frame.index.name)
        columns = {name: self.get_column_text(name) for name in names}
        missing_masks = dict(zip(self.frame.columns, self.frame.isna().to_numpy().T, strict=True))
        for name, column in imputed.items():
            is_missing = missing_masks[name]
            if is_missing.any():
                text = format_imputed_values(column, is_missing, is_integer=name in integer_columns)
                columns[name] = pc.replace_with_mask(columns[name], is_missing, text)
        return build_text_frame(columns)

    def format_summary(self) -> str:
        """Describe the size of the table.

        Returns:
            Text such as "55 rows, 9 columns (8 numeric), 238 cells missing".
        """
        row_count, column_count = self.frame.shape
        numeric_count = sum(dtype.kind in "iuf" for dtype in self.frame.dtypes)
        missing_count = int(self.frame.isna().to_numpy().sum())
        return (
            f"{format_count(row_count, 'row')}, {format_count(column_count, 'column')} "
            f"({numeric_count:,} numeric), {format_count(missing_count, 'cell')} missing"
        )


class _ParsedTable(NamedTuple):
    frame: pd.DataFrame
    source_text: dict[Hashable, pa.Array]
    """The original spelling of the columns whose values in `frame` do not preserve it."""


def read_table(
    path: str | os.PathLike[str],
    *,
    na: Iterable[str | float] | str | float = (),
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    header_line: int | None = None,
    text: Iterable[str] | str = (),
    drop: Iterable[str] | str = (),
    drop_rows: Iterable[str] | str = (),
    keep: Iterable[str] | str = (),
) -> FileTable:
    """Read delimited text (also as .gz), a workbook, Parquet, or an SPSS or Stata file.

    Options that are None are detected from the file.

    Args:
        path: The file, or a directory of Parquet files.
        na: Additional sentinel values for missing data, such as -1, or `COLUMN=VALUE` for one
            column. Numeric sentinels for all columns do not apply to identifier columns.
            "1,000" is a thousand, except in a column with decimal commas.
        separator: The field separator: a character, "tab" or "space".
        decimal: The decimal mark, "." or ",".
        encoding: The text encoding. Required unless it is UTF-8, UTF-16 or Windows-1252.
        sheet: The name of a worksheet, or its number counted from 1.
        header_line: The line number of the column names, counted from 1, or 0 if there are none.
        text: Columns to read as labels, whatever they contain.
        drop: Columns to exclude.
        drop_rows: Rows to exclude, by the value of their first cell or as `COLUMN=VALUE`.
        keep: The first cells of rows that are data, although they look like totals or other
            summaries.

    Returns:
        The table, with notes on what was detected or left out.

    Raises:
        InputError: The file is unreadable or ambiguous.
    """
    path = Path(path)
    selection = Selection.from_options(na=na, text=text, drop=drop, drop_rows=drop_rows, keep=keep)
    if decimal not in (None, ".", ","):
        raise InputError(f"The decimal mark must be '.' or ',', not {decimal!r}.")
    suffix = path.suffix.lower()
    notes: list[str] = []
    with prefix_errors_with_path(path), _translate_io_errors():
        _reject_unsupported_format(path)
        if parquet.is_parquet(path) or suffix in _TYPED_FILE_READERS:
            table = _read_typed_file(path, selection, notes)
        else:
            if suffix in workbooks.WORKBOOK_SUFFIXES:
                grid = workbooks.read_workbook(path, sheet, decimal or ".", notes)
            else:
                grid = read_delimited(path, separator, encoding, notes)
            table = _parse_grid(grid, header_line, decimal, selection, notes)
        if table.frame.empty:
            raise InputError("the options drop all of its rows. Drop fewer.")
    return FileTable(
        frame=table.frame.reset_index(drop=True),
        path=path,
        notes=tuple(notes),
        _source_text=table.source_text,
        matched_options=frozenset(selection.matched_options),
        source_index=table.frame.index,
    )


@contextmanager
def _translate_io_errors() -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError("it is not a complete gzip file. Compress it again.") from error
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else "it cannot be opened"
        raise InputError(f"{reason}. Check the name and the permissions.") from error


def _reject_unsupported_format(path: Path) -> None:
    for description, suffixes in _UNSUPPORTED_FORMAT_SUFFIXES.items():
        if path.suffix.lower() in suffixes.split() and path.is_file():
            raise InputError(
                f"it is {description}, which is not supported. Save the table as CSV or Parquet."
            )


def _parse_grid(
    grid: Grid, header_line: int | None, decimal: str | None, selection: Selection, notes: list[str]
) -> _ParsedTable:
    names, body = extract_table(grid, header_line, notes)
    filters = selection.resolve_filters(names, len(body.codes), body.get_column)
    for match in filters.sentinel_cells:
        body.codes[match.row_mask, match.column] = EMPTY_TOKEN_CODE
    if not filters.kept_row_mask.all() or len(filters.kept_columns) < len(names):
        names = [names[column] for column in filters.kept_columns]
        body = body.select(filters.kept_row_mask, filters.kept_columns)

    parser = ColumnParser(names, body, selection.na, decimal, notes)
    has_labels = TokenType.TEXT in parser.column_types[0] or is_possible_identifier_name(names[0])
    if has_labels and len(names) > 1:
        summary_rows = _detect_summary_rows(
            _iter_value_matrices(parser), body.get_column(0), selection, notes
        )
        if len(summary_rows):
            parser_with_summaries = parser
            body = body.select(np.delete(np.arange(len(body.codes)), summary_rows))
            parser = ColumnParser(names, body, selection.na, decimal, notes)
            # A total of 1,235,490 shows that the comma in 1,310 separates thousands.
            parser.fallback_decimal_marks = parser_with_summaries.detect_decimal_marks(
                column
                for column, column_type in enumerate(parser.column_types)
                if TokenType.AMBIGUOUS_MARK in column_type
            )

    columns = parser.parse_columns(selection.match_columns(selection.text, names))
    frame = pa.table([column.values for column in columns], names=names).to_pandas()
    return _ParsedTable(
        frame, {name: column.source_text for name, column in zip(names, columns, strict=True)}
    )


def _iter_value_matrices(parser: ColumnParser) -> Iterator[np.ndarray]:
    """Yield the values beside the label column, under each decimal mark that is possible."""
    comma_types = TokenType.DECIMAL_COMMA | TokenType.AMBIGUOUS_MARK
    if any(column_type & comma_types for column_type in parser.column_types):
        yield parser.to_float_matrix(TokenType.DECIMAL_COMMA)[:, 1:]
    yield parser.to_float_matrix(TokenType.DECIMAL_POINT)[:, 1:]


def _detect_summary_rows(
    value_matrices: Iterable[np.ndarray], labels: pa.Array, selection: Selection, notes: list[str]
) -> np.ndarray:
    """Return the summary rows of the first matrix that has any, and list them in `notes`."""
    label_list = labels.to_pylist()
    for values in value_matrices:
        rows = find_summary_rows(values, label_list, selection.keep)
        if len(rows):
            summary_labels = format_labels(label_list[row] for row in rows)
            notes.append(f"Left out as totals or other summaries: {summary_labels}.")
            return rows
    return np.zeros(0, int)


def _read_typed_file(path: Path, selection: Selection, notes: list[str]) -> _ParsedTable:
    """Read Parquet, SPSS or Stata. The result has the file's index, less the dropped rows."""
    decimal_text: dict[str, pa.Array] = {}
    if parquet.is_parquet(path):
        frame, decimal_text = _read_parquet(path)
    else:
        required_bytes = _PEAK_BYTES_PER_TYPED_FILE_BYTE * path.stat().st_size
        require_memory(required_bytes, "Reading it", _MORE_MEMORY_HINT)
        frame = _TYPED_FILE_READERS[path.suffix.lower()](path)
    source_index = frame.index
    frame = apply_selection(frame, selection, notes)

    labels = frame.iloc[:, 0]
    numeric_columns = [name for name in frame.columns[1:] if frame[name].dtype.kind in "iuf"]
    if numeric_columns and (is_text(labels) or is_possible_identifier_name(labels.name)):
        values = frame[numeric_columns].to_numpy(float, na_value=np.nan)
        summary_rows = _detect_summary_rows([values], to_string_array(labels), selection, notes)
        frame = frame.drop(frame.index[summary_rows])

    kept_rows = frame.index
    return _ParsedTable(
        frame.set_axis(source_index[kept_rows]),
        {
            name: text.take(kept_rows.to_numpy())
            for name, text in decimal_text.items()
            if name in frame
        },
    )


def _read_parquet(path: Path) -> parquet.RowGroupData:
    source = parquet.open_parquet(path)
    required_bytes = PEAK_BYTES_PER_CELL * parquet.count_cells(source)
    require_memory(required_bytes, "Reading it", _MORE_MEMORY_HINT)
    with parquet.translate_arrow_errors():
        row_groups = chain.from_iterable(parquet.split_into_chunks(source, max_cell_count=1))
        return parquet.read_row_groups(row_groups, source.schema)
