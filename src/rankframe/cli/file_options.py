"""The options that control how input files are read, and the reading itself.

A command takes all of them through one parameter:

    @with_file_options
    def run_command(table_path: Path, output_path: OutputPathOption, *, files: FileOptions) -> None:
        frame = files.read_table(table_path).frame
"""

import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rankframe._utils.messages import Message, Option, format_labels
from rankframe.cli.console import print_message
from rankframe.cli.option_types import RepeatedStrings, create_option, expand_option_groups
from rankframe.errors import CodeWarning, InputError

if TYPE_CHECKING:
    import pandas as pd

    from rankframe.preprocessing.table import InputSources
    from rankframe.tables.reading import FileTable

# A value that matches is reported as a missing file, and not as an unknown column.
_FILE_NAME_PATTERN = re.compile(r"[/\\#]|\.(csv|tsv|txt|xls.?|ods|parquet|gz)$", re.IGNORECASE)


@dataclass
class FileOptions:
    """The reading options for all files of one run. Those that are None are detected per file."""

    na: Annotated[
        RepeatedStrings,
        create_option(
            "--na",
            "CODE",
            "A code for a missing value, such as -1, or COLUMN=CODE. May be repeated.",
        ),
    ] = None
    separator: Annotated[
        str | None,
        create_option(
            "--separator", "CHAR", "The column separator: a character, 'tab' or 'space'."
        ),
    ] = None
    decimal: Annotated[
        str | None, create_option("--decimal", "MARK", "The decimal mark: '.' or ','.")
    ] = None
    encoding: Annotated[
        str | None, create_option("--encoding", "NAME", "The text encoding, such as cp1250.")
    ] = None
    sheet: Annotated[
        str | None,
        create_option(
            "--sheet", "NAME", "A workbook's sheet, by name or number. Or write FILE.xlsx#NAME."
        ),
    ] = None
    header_line: Annotated[
        int | None,
        create_option("--header-line", "N", "The line with the column names; 0 if there is none."),
    ] = None
    text: Annotated[
        RepeatedStrings,
        create_option(
            "--text", "COLUMN", "A column to read as text, not as numbers. May be repeated."
        ),
    ] = None
    labels: Annotated[
        RepeatedStrings,
        create_option(
            "--labels",
            "COLUMN",
            "Columns that identify the rows, and are not modelled. May be repeated.",
        ),
    ] = None
    drop: Annotated[
        RepeatedStrings, create_option("--drop", "COLUMN", "Columns to exclude. May be repeated.")
    ] = None
    drop_rows: Annotated[
        RepeatedStrings,
        create_option(
            "--drop-rows",
            "[COLUMN=]VALUE",
            "Rows to exclude, by their value in the first column or in COLUMN. May be repeated.",
        ),
    ] = None
    keep: Annotated[
        RepeatedStrings,
        create_option(
            "--keep",
            "VALUE",
            "A number or a row that is data, although it looks like a missing-value code or a "
            "total.",
        ),
    ] = None
    date: Annotated[
        str | None,
        create_option(
            "--date", "COLUMN", "A column of dates. In a long table, it gives the years."
        ),
    ] = None
    date_format: Annotated[
        str | None,
        create_option("--date-format", "FORMAT", "The format of the dates, such as %d/%m/%Y."),
    ] = None

    def __post_init__(self) -> None:
        # The normalised option values that matched a column or a row of some file.
        self._matched_values: set[str] = set()

    def read_table(self, path: Path, text_columns: Sequence[str] = ()) -> FileTable:
        """Read a table, and print its size and the detected format.

        Args:
            path: The file. `FILE#SHEET` selects a sheet of a workbook.
            text_columns: Columns to read as text, in addition to those of `--text`.
        """
        from rankframe.tables.reading import read_table

        sheet = self.sheet
        workbook_name, _, sheet_name = str(path).rpartition("#")
        if not path.exists() and Path(workbook_name).is_file():
            path = Path(workbook_name)
            sheet = sheet_name
        table = read_table(
            path,
            na=self.na or (),
            separator=self.separator,
            decimal=self.decimal,
            encoding=self.encoding,
            sheet=sheet,
            header_line=self.header_line,
            text=[*(self.text or ()), *text_columns],
            drop=self.drop or (),
            drop_rows=self.drop_rows or (),
            keep=self.keep or (),
        )
        self._matched_values |= table.matched_options
        _print_with_notes(f"Read {path}: {table.format_summary()}.", table.notes)
        # These numbers were deliberately read as text, which a categorical dtype tells the library.
        dtypes = dict.fromkeys(table.find_numeric_label_columns(), "category")
        return replace(table, frame=table.frame.astype(dtypes)) if dtypes else table

    def read_table_lazily(self, path: Path) -> tuple[Any, FileTable]:
        """Return a Dask frame, and a table with at least its first rows.

        The workers read Parquet themselves. Other formats are read here and sent to them.
        """
        from rankframe.distributed.files import read_parquet_lazily, to_dask_frame
        from rankframe.tables.parquet import is_parquet
        from rankframe.tables.selection import Selection

        if not is_parquet(path):
            table = self.read_table(path)
            return to_dask_frame(table.frame), table
        selection = Selection.from_options(
            na=self.na, text=self.text, drop=self.drop, drop_rows=self.drop_rows, keep=self.keep
        )
        lazy_frame, head = read_parquet_lazily(path, selection)
        self._matched_values |= head.matched_options
        _print_with_notes(f"Opened {path}: {head.frame.shape[1]:,} columns.", head.notes)
        return lazy_frame, head

    def validate_drop_options(self) -> None:
        """Reject values of `--drop` and `--drop-rows` that matched nothing, as likely typos.

        Call it after all files have been read.
        """
        from rankframe._utils.labels import normalize_name

        unmatched = []
        for value in self.drop or ():
            name = normalize_name(value)
            is_matched_list = self._matched_values.issuperset(name.split(","))
            if name not in self._matched_values and not is_matched_list:
                unmatched.append(Option("drop", value))
        for value in self.drop_rows or ():
            if normalize_name(value) not in self._matched_values:
                unmatched.append(Option("drop_rows", value))
        if unmatched:
            raise InputError(unmatched[0], " matches nothing in the files. Correct it.")

    def find_label_columns(self, *frames: pd.DataFrame) -> list[list[Hashable]]:
        """Return, for each frame, its columns that `--labels` or `--date` names."""
        from rankframe._utils.labels import find_column

        def is_column(name: str) -> bool:
            return any(find_column(frame, name) is not None for frame in frames)

        values = list(self.labels or ())
        if self.date:
            values.append(self.date)
        names = []
        for value in values:
            names += [value] if is_column(value) else value.split(",")
        for name in names:
            if not is_column(name):
                raise InputError(
                    f"There is no column {name!r}. Choose from {format_labels(frames[0], 12)}."
                )
        label_columns = []
        for frame in frames:
            columns = [find_column(frame, name) for name in names]
            label_columns.append([column for column in columns if column is not None])
        return label_columns

    def resolve_sources(
        self,
        values: RepeatedStrings,
        table: pd.DataFrame,
        *,
        is_per_cell: bool = False,
        is_lazy: bool = False,
        names_only: bool = False,
    ) -> InputSources | None:
        """Resolve the values of a FILE|COLUMN option to column names and frames.

        Args:
            values: Each is a column of `table`, a comma-separated list of columns, or a file.
            table: The main table.
            is_per_cell: Whether a file holds cell covariates. If it has the shape of `table`, the
                covariate is named after the file.
            is_lazy: Whether to open a directory of Parquet files as a Dask frame.
            names_only: Whether every value is a name, even if a file of that name exists.

        Returns:
            The sources, or None if there are no values.
        """
        from rankframe.preprocessing.table import InputSources

        sources: list[Any] = []
        for value in values or ():
            path = Path(value)
            if column_names := _match_column_names(value, table):
                sources += column_names
            elif names_only or not (path.exists() or _FILE_NAME_PATTERN.search(value)):
                # It may be a column of another source. If it is not, the library reports it.
                sources.append(value)
            else:
                if is_lazy and path.is_dir():
                    frame, _ = self.read_table_lazily(path)
                else:
                    frame = self.read_table(path).frame
                sources.append({path.stem: frame} if is_per_cell else frame)
        return InputSources(sources) if sources else None


def _match_column_names(value: str, table: pd.DataFrame) -> list[str]:
    """Return `value` if it is a column, else its comma-separated parts if all are, else nothing."""
    from rankframe._utils.labels import find_column

    for names in ([value], value.split(",")):
        if all(find_column(table, name) is not None for name in names):
            return names
    return []


def _print_with_notes(heading: str, notes: Sequence[str]) -> None:
    print_message(heading, *(Message("\n  ", note) for note in notes))


@contextmanager
def _reject_sentinels(kept_values: Sequence[str]) -> Iterator[None]:
    """Turn the library's warning about a suspected sentinel value into an error.

    The user must then declare the value as missing with `--na`, or as data with `--keep`.
    """
    from rankframe.tables.selection import parse_numbers

    show_other_warning = warnings.showwarning

    def show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if not isinstance(message, CodeWarning):
            show_other_warning(message, *args, **kwargs)
        elif message.sentinel_value not in parse_numbers(kept_values):
            keep_option = Option("keep", f"{message.sentinel_value:.12g}")
            raise InputError(message.message, " If it is a real value, pass ", keep_option, ".")

    with warnings.catch_warnings(action="always", category=CodeWarning):
        warnings.showwarning = show_warning
        yield


def with_file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command that has a parameter `files: FileOptions`.

    This expands all its option groups, and stops it at a suspected sentinel value.
    """

    @wraps(command)
    def run_command(*, files: FileOptions, **arguments: Any) -> None:
        with _reject_sentinels(files.keep or ()):
            command(**arguments, files=files)

    return expand_option_groups(run_command)
