"""The options that drop rows and columns or mark missing values, in any file format."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rankframe._utils.labels import normalize_name
from rankframe.errors import InputError
from rankframe.tables.numeric_values import parse_number, requires_decimal_comma

type ColumnTextGetter = Callable[[int], pa.Array]
"""Returns the cells of the column at an index, as strings."""


def parse_numbers(strings: Iterable[str], *, has_decimal_comma: bool = False) -> list[float]:
    """Return the values of the strings that are numbers, so that "999" also matches 999.0."""
    numbers = [parse_number(text, has_decimal_comma=has_decimal_comma) for text in strings]
    return [number for number in numbers if not math.isnan(number)]


class CellMatch(NamedTuple):
    """The cells of one column that match an option."""

    column: int
    row_mask: np.ndarray


class Filters(NamedTuple):
    """A `Selection` resolved against one table."""

    kept_row_mask: np.ndarray
    kept_columns: list[int]
    sentinel_cells: list[CellMatch]
    """The cells that match an `na` option of the form COLUMN=VALUE."""


@dataclass(frozen=True)
class Selection:
    """The format-independent options of `read_table`, which documents them."""

    na: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    drop_rows: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    matched_options: set[str] = field(default_factory=set)
    """The normalised option values that have matched a column or a cell. The methods add to it."""

    @classmethod
    def from_options(
        cls,
        *,
        na: Any = None,
        text: Any = None,
        drop: Any = None,
        drop_rows: Any = None,
        keep: Any = None,
    ) -> Selection:
        """Build a selection from options that are each None, a scalar or an iterable."""
        return cls(
            na=_to_strings(na),
            text=_to_strings(text),
            drop=_to_strings(drop),
            drop_rows=_to_strings(drop_rows),
            keep=_to_strings(keep),
        )

    def match_columns(self, options: Sequence[str], column_names: Sequence[str]) -> set[int]:
        """Return the indices of the columns that `options` name.

        An option is a comma-separated list of names, unless it equals a name that has commas.
        """
        indices_by_name = {normalize_name(name): index for index, name in enumerate(column_names)}
        columns = set()
        for option in map(normalize_name, options):
            names = [option] if option in indices_by_name else option.split(",")
            for name in names:
                if name in indices_by_name:
                    columns.add(indices_by_name[name])
                    self.matched_options.add(name)
        return columns

    def resolve_filters(
        self, column_names: Sequence[str], row_count: int, get_column_text: ColumnTextGetter
    ) -> Filters:
        dropped_columns = self.match_columns(self.drop, column_names)
        kept_row_mask = np.ones(row_count, bool)
        for match in self._match_cells(self.drop_rows, column_names, get_column_text, 0):
            kept_row_mask &= ~match.row_mask
        if len(dropped_columns) == len(column_names):
            raise InputError("the options drop all of its columns. Drop fewer.")
        return Filters(
            kept_row_mask,
            [column for column in range(len(column_names)) if column not in dropped_columns],
            list(self._match_cells(self.na, column_names, get_column_text, None)),
        )

    def _match_cells(
        self,
        options: Sequence[str],
        column_names: Sequence[str],
        get_column_text: ColumnTextGetter,
        default_column: int | None,
    ) -> Iterator[CellMatch]:
        """Match each COLUMN=VALUE. Other options are values of `default_column`, if it is set."""
        for option in options:
            column_name, equals_sign, value = option.partition("=")
            columns = self.match_columns([column_name], column_names) if equals_sign else set()
            if not columns and default_column is not None:
                columns = {default_column}
                value = option
            for column in columns:
                row_mask = _find_equal_cells(get_column_text(column), value)
                if row_mask.any():
                    self.matched_options.add(normalize_name(option))
                yield CellMatch(column, row_mask)


def _to_strings(option: Any) -> tuple[str, ...]:
    if option is None:
        return ()
    values = [option] if np.isscalar(option) else option
    return tuple(str(value).strip() for value in values)


def _find_equal_cells(cells: pa.Array, value: str) -> np.ndarray:
    """Return a mask of the cells that equal `value` as a normalised name or as a number."""
    encoded = cells.dictionary_encode()
    tokens = encoded.dictionary.to_pylist()
    name = normalize_name(value)
    is_equal = np.array([normalize_name(token) == name for token in tokens], bool)
    if not math.isnan(parse_number(value)):
        parse = partial(parse_number, has_decimal_comma=any(map(requires_decimal_comma, tokens)))
        is_equal |= np.array([parse(token) for token in tokens]) == parse(value)
    return is_equal[encoded.indices.to_numpy()]
