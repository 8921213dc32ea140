"""A table with resolved labels, to whose rows, columns and cells side information is aligned."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._utils.labels import normalize_name, require_column
from rankframe._utils.messages import Placeholder, format_labels
from rankframe.errors import InputError
from rankframe.preprocessing.alignment import TableAxis, locate_column_labels, to_covariate_frame
from rankframe.preprocessing.cell_alignment import CellAligner, LongRecords
from rankframe.preprocessing.cell_values import CellValues
from rankframe.preprocessing.cells import Cells, DuplicatePolicy, LongTable
from rankframe.preprocessing.conversion import is_non_pandas_frame, to_pandas
from rankframe.preprocessing.seasons import CALENDAR_YEAR, SeasonConfig
from rankframe.preprocessing.time_labels import is_year_month_index


class InputSources(tuple[Any, ...]):
    """The items of one side-information argument: tables, and names of the table's columns."""

    @property
    def column_names(self) -> list[str]:
        return [source for source in self if isinstance(source, str)]


def parse_sources(argument: Any, length: int, table_columns: pd.Index) -> InputSources:
    """Split an argument into its sources.

    A list of tables and distinct names is several sources. Any other list is one vector of
    values, as is a list of `length` strings that are not all among `table_columns`.
    """
    if argument is None:
        return InputSources()
    if isinstance(argument, InputSources):
        return argument
    if isinstance(argument, list | tuple):
        names = [item for item in argument if isinstance(item, str)]
        n_tables = sum(isinstance(item, Mapping) or hasattr(item, "head") for item in argument)
        distinct_names = set(names)
        are_values = len(distinct_names) < len(names) or (
            len(names) == length and not distinct_names.issubset(table_columns)
        )
        if len(names) + n_tables == len(argument) and not are_values:
            return InputSources(argument)
    return InputSources([argument])


@dataclass(frozen=True)
class LabelledTable:
    """A wide or long input table. Each `description` is the plural subject of error messages."""

    values: Any
    """A frame, or `Cells`, which it always is if there are `records`."""
    row_axis: TableAxis
    column_axis: TableAxis
    source_frame: pd.DataFrame
    """The columns that arguments may refer to by name, with one row per table row or record."""
    records: LongRecords | None = None
    """None for a wide table."""
    is_survey: bool = False
    """If so, a wide frame of per-cell values may omit columns."""
    seasons: SeasonConfig = CALENDAR_YEAR

    @classmethod
    def from_wide(cls, values: pd.DataFrame | Cells, label_column: Hashable | None = None) -> Self:
        """`label_column` is the name of the first column, if that labels the rows."""
        frame = values if isinstance(values, pd.DataFrame) else None
        data_positions = None if label_column is None else np.arange(1, values.shape[1])
        row_axis = TableAxis(values.index, frame, label_column)
        column_axis = TableAxis(
            values.columns,
            unlabelled_positions=data_positions,
            required_positions=data_positions,
            label_locator=locate_column_labels,
        )
        return cls(values, row_axis, column_axis, pd.DataFrame() if frame is None else frame)

    @classmethod
    def from_long(cls, long_table: LongTable, cells: Cells) -> Self:
        """`cells` is the result of `long_table.to_cells()`."""
        record_values = long_table.frame[long_table.value_column]
        source_frame = long_table.frame.drop(columns=long_table.required_columns)
        return cls.from_records(cells, record_values, long_table.duplicates, source_frame)

    @classmethod
    def from_records(
        cls,
        cells: Cells,
        record_values: Array | pd.Series,
        duplicates: DuplicatePolicy,
        source_frame: pd.DataFrame,
    ) -> Self:
        """`record_values` and `source_frame` are in the order of `cells.input_flat_indices`."""
        n_columns = cells.shape[1]
        # Unlabelled values for the rows are in the order of the rows' first appearance.
        rows_in_input_order = pd.unique(cells.input_flat_indices // n_columns)
        row_axis = TableAxis(cells.index, unlabelled_positions=rows_in_input_order)
        cell_columns = cells.flat_indices % n_columns
        column_axis = TableAxis(
            cells.columns,
            unlabelled_positions=np.unique(cell_columns),
            required_positions=np.unique(cell_columns[~np.isnan(cells.values)]),
            label_locator=locate_column_labels,
        )
        records = LongRecords(cells.input_flat_indices, record_values, duplicates)
        return cls(cells, row_axis, column_axis, source_frame, records)

    def parse_sources(self, argument: Any) -> InputSources:
        """Split an argument that has one value per row into its sources."""
        return parse_sources(argument, len(self.values), self.source_frame.columns)

    def _select_source_column(self, name: str) -> pd.DataFrame:
        return self.source_frame[[require_column(self.source_frame, name)]].reset_index(drop=True)

    def _require_records(self, column_name: str, dimension: str) -> LongRecords:
        """Only a long table can have a column with one value per "column" or per "cell"."""
        if self.records is None:
            raise InputError(
                f"{column_name!r} cannot be taken from the columns of this wide table. "
                "Give a table that has it for each ",
                Placeholder(dimension),
                ".",
            )
        return self.records

    def align_to_rows(self, argument: Any, description: str) -> pd.DataFrame | None:
        """Return a frame with one row per table row, or None if `argument` has no sources."""
        sources = self.parse_sources(argument)
        frames = [self._align_source_to_rows(source, description) for source in sources]
        return _concatenate_columns(frames, description)

    def _align_source_to_rows(self, source: Any, description: str) -> pd.DataFrame:
        if not isinstance(source, str):
            return self.row_axis.align_input(source, description)
        frame = self._select_source_column(source)
        if self.records is None:
            return frame
        record_rows = self.records.flat_indices // len(self.column_axis.index)
        return _collapse_records(frame, record_rows, self.row_axis.index)

    def align_to_columns(self, argument: Any, description: str) -> pd.DataFrame | None:
        """Return a frame with one row per table column, or None if `argument` has no sources.

        If the columns are `(year, month)` pairs, a source may have one row per season instead.
        """
        sources = parse_sources(argument, len(self.column_axis.index), self.source_frame.columns)
        frames = [self._align_source_to_columns(source, description) for source in sources]
        return _concatenate_columns(frames, description)

    def _align_source_to_columns(self, source: Any, description: str) -> pd.DataFrame:
        n_columns = len(self.column_axis.index)
        season_axis, season_codes = self._group_columns_by_season()
        if isinstance(source, str):
            record_columns = self._require_records(source, "column").flat_indices % n_columns
            record_seasons = season_codes[record_columns]
            frame = self._select_source_column(source)
            varies_within_season = frame.groupby(record_seasons).nunique().max(axis=None) > 1
            if varies_within_season:
                return _collapse_records(frame, record_columns, self.column_axis.index)
            season_frame = _collapse_records(frame, record_seasons, season_axis.index)
        else:
            frame = to_covariate_frame(source, description)
            has_row_per_column = (
                frame.index.nlevels > 1
                or None not in self.column_axis.find_label_columns(frame)
                or (len(frame) == n_columns and season_axis.infer_join_key(frame) is None)
            )
            if has_row_per_column:
                return self.column_axis.align_input(source, description)
            season_frame = season_axis.align_input(source, description)
        return season_frame.iloc[season_codes].reset_index(drop=True)

    def _group_columns_by_season(self) -> tuple[TableAxis, Array]:
        """Return the axis of seasons, and each column's position on it.

        Unless the columns are `(year, month)` pairs, each is a season by itself.
        """
        axis = self.column_axis
        if not is_year_month_index(axis.index):
            return axis, np.arange(len(axis.index))
        season_codes, years = pd.Index(self.seasons.to_season_years(axis.index)).factorize()

        def to_season_positions(positions: Array | None) -> Array | None:
            return None if positions is None else pd.unique(season_codes[positions])

        season_axis = replace(
            axis,
            index=years.rename(axis.index.names[0]),
            unlabelled_positions=to_season_positions(axis.unlabelled_positions),
            required_positions=to_season_positions(axis.required_positions),
            aliases=axis.aliases[:1],
        )
        return season_axis, season_codes

    def align_to_cells(
        self, source: Any, default_name: Hashable, noun: str = "", *, is_additive: bool = False
    ) -> dict[Hashable, CellValues]:
        """Return per-cell values by name.

        Args:
            source: A long frame, the name of a column of a long table, anything that
                `CellAligner.align_values` accepts, or a mapping from names to those.
            default_name: The name of values that have none.
            noun: What error messages call the values, in the plural, such as "weights".
            is_additive: Whether the values of duplicate records are summed with the records.
        """
        if isinstance(source, Mapping):
            values_by_name: dict[Hashable, CellValues] = {}
            for name, item in source.items():
                aligned = self.align_to_cells(item, name, noun, is_additive=is_additive)
                if isinstance(item, str):
                    # The key of the mapping replaces the name of the column.
                    (values_by_name[name],) = aligned.values()
                else:
                    values_by_name |= aligned
            return values_by_name
        if isinstance(source, str):
            records = self._require_records(source, "cell")
            column = self._select_source_column(source).iloc[:, 0]
            return {column.name: records.aggregate_column(column, is_additive=is_additive)}
        if is_non_pandas_frame(source):
            source = to_pandas(source)
        aligner = self._build_cell_aligner()
        if isinstance(source, pd.DataFrame) and aligner.is_long_format(source):
            return aligner.align_long_frame(source)
        noun = noun or f"values of {default_name!r}"
        return {default_name: aligner.align_values(source, f"The {noun}")}

    def is_long_format(self, frame: pd.DataFrame) -> bool:
        """Whether `frame` has one record per cell, rather than the layout of this table."""
        return self._build_cell_aligner().is_long_format(frame)

    def _build_cell_aligner(self) -> CellAligner:
        # In any other table, the only absent column is the label column, which is not modelled.
        has_unsurveyed_columns = self.is_survey or self.records is not None
        return CellAligner(
            self.values,
            self.row_axis,
            self.column_axis,
            allows_absent_columns=self.is_survey,
            absent_column_value=np.nan if has_unsurveyed_columns else 0,
        )


def _concatenate_columns(frames: list[pd.DataFrame], description: str) -> pd.DataFrame | None:
    if not frames:
        return None
    result = pd.concat(frames, axis=1)
    is_duplicate = result.columns.duplicated()
    if is_duplicate.any():
        raise InputError(
            f"{description} have {format_labels(result.columns[is_duplicate])} twice. "
            "Keep one of each."
        )
    return result


def _collapse_records(frame: pd.DataFrame, positions: Array, labels: pd.Index) -> pd.DataFrame:
    """Reduce a one-column frame of records to one row per label.

    `positions` is the position in `labels` of each record. The records of a label must agree.
    """
    groups = frame.groupby(positions)
    distinct_counts = groups.nunique().iloc[:, 0]
    conflicting_positions = distinct_counts.index[distinct_counts > 1]
    if len(conflicting_positions):
        axis_name = " and ".join(map(str, labels.names))
        label = labels[conflicting_positions[0]]
        raise InputError(
            f"Column {frame.columns[0]!r} has several values for {axis_name} "
            f"{format_labels([label])}. Keep one, or make it a ",
            Placeholder("cell covariate"),
            ".",
        )
    return groups.first().reindex(range(len(labels))).reset_index(drop=True)


def get_single_column(names: Iterable[Hashable], role: str) -> Hashable:
    """Return the only one of `names`, or else the one that is `role` or its plural."""
    names = list(names)
    if len(names) == 1:
        return names[0]
    matches = [name for name in names if normalize_name(name) in (role, f"{role}s")]
    if len(matches) != 1:
        raise InputError(
            f"Which of the columns {format_labels(names, 12)} holds the {role}? "
            f"Call it {role!r}, or leave out the others."
        )
    return matches[0]
