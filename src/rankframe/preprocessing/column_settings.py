"""Families and bounds that are given by column name, resolved against the table of a file."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import pandas as pd

from rankframe._utils.labels import find_column, normalize_name
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError
from rankframe.preprocessing.cells import LongTable

type Bounds = tuple[float | None, float | None]


class ColumnSetting[Value](NamedTuple):
    column: str
    """The name as the user wrote it, or "" for all columns."""
    value: Value


class FamilySettings(NamedTuple):
    default: str
    by_column: dict[Hashable, str]


def resolve_families(
    settings: Iterable[ColumnSetting[str]], frame: pd.DataFrame, long_table: LongTable | None
) -> FamilySettings:
    """Separate the default family from those of single columns.

    The family of a long table's value column is the default.
    """
    defaults = set()
    by_column = {}
    for column, family in settings:
        if not column or _is_value_column(column, long_table):
            defaults.add(family)
        else:
            by_column[_resolve_column(column, frame, long_table)] = family
    if len(defaults) > 1:
        raise InputError(
            Option("family"),
            f" names several families for all columns: {format_labels(sorted(defaults))}. "
            "To set the family of one column, write COLUMN=NAME.",
        )
    return FamilySettings(defaults.pop() if defaults else "auto", by_column)


def resolve_bounds(
    settings: Iterable[ColumnSetting[Bounds]], frame: pd.DataFrame, long_table: LongTable | None
) -> Bounds | dict[Hashable, Bounds] | None:
    """Return the `bounds` argument of `Loris`.

    The bounds of a long table's value column apply to all columns.
    """
    common_bounds = None
    by_column = {}
    for column, bounds in settings:
        if not column or _is_value_column(column, long_table):
            common_bounds = bounds
        else:
            by_column[_resolve_column(column, frame, long_table)] = bounds
    if common_bounds and by_column:
        raise InputError(
            "Give ",
            Option("bounds"),
            " either for all columns or for some by name, but not both. "
            f"It names {format_labels(by_column)}.",
        )
    return common_bounds or by_column or None


def _is_value_column(name: str, long_table: LongTable | None) -> bool:
    if long_table is None:
        return False
    return normalize_name(name) == normalize_name(long_table.value_column)


def _resolve_column(name: str, frame: pd.DataFrame, long_table: LongTable | None) -> Hashable:
    """Return the file's spelling of `name`. An unknown name is kept, for `Loris` to report."""
    if long_table is not None:
        # The name is a column label of the pivoted table, such as a year.
        return name
    return find_column(frame, name) or name
