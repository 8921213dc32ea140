"""Detection of tables in long format, and of the columns that contain their keys and values."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from rankframe._utils.labels import find_column, normalize_name, require_column
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError
from rankframe.preprocessing.alignment import get_labels
from rankframe.preprocessing.cells import DuplicatePolicy, LongTable
from rankframe.preprocessing.conversion import load_into_memory
from rankframe.preprocessing.dates import is_date_column, parse_dates
from rankframe.preprocessing.time_labels import complete_occasions

ROLE_NAMES = ("site", "year", "count", "month", "species", "date")
# One column of dates may have all of these roles.
_TIME_ROLES = ("year", "month", "date")
# The roles that every long table needs, and the option that names the column of each.
_REQUIRED_ROLE_OPTIONS = {"site": "row", "year": "column", "count": "value"}

RoleColumns = dict[str, Hashable]
"""Maps a role to the name of its column."""


def find_role_columns(frame: pd.DataFrame, requested: Mapping[str, Hashable | None]) -> RoleColumns:
    """Assign roles: first as `requested`, then by column name, and dates by their values."""
    roles = _resolve_requested_roles(frame, requested)
    defaults = {
        role: _find_default_column(frame, role)
        for role in ROLE_NAMES
        if role != "date" and role not in roles
    }
    requested_columns = list(roles.values())
    for role, name in defaults.items():
        if name is not None and name not in requested_columns:
            roles[role] = name
    if "date" not in roles:
        date_column = _find_date_column(frame, roles)
        if date_column is None:
            return roles
        roles["date"] = date_column
    return roles | {"year": roles["date"]}


def _resolve_requested_roles(
    frame: pd.DataFrame, requested: Mapping[str, Hashable | None]
) -> RoleColumns:
    if unknown_roles := set(requested) - set(ROLE_NAMES):
        raise InputError(
            f"columns may name {format_labels(ROLE_NAMES)}, not {format_labels(unknown_roles)}."
        )
    roles = {
        role: require_column(frame, name) for role, name in requested.items() if name is not None
    }
    time_columns = {name for role, name in roles.items() if role in _TIME_ROLES}
    other_columns = [name for role, name in roles.items() if role not in _TIME_ROLES]
    if len({*other_columns, *time_columns}) < len(other_columns) + len(time_columns):
        raise InputError(f"One column cannot serve twice, as it does in {roles}. Name another.")
    return roles


def _find_default_column(frame: pd.DataFrame, role: str) -> Hashable | None:
    """Find the column named after `role`. For sites, a name such as SITE_ID is accepted too."""
    column = find_column(frame, role)
    if column is not None or role != "site":
        return column
    candidates = [
        name for name in frame if re.fullmatch(r"site[\W_]?(id|code)", normalize_name(name))
    ]
    return candidates[0] if len(candidates) == 1 else None


def _find_date_column(frame: pd.DataFrame, roles: RoleColumns) -> Hashable | None:
    """Return the year column if it contains dates, or in its absence the only column of dates."""
    if "year" in roles:
        return roles["year"] if is_date_column(frame[roles["year"]]) else None
    if "site" not in roles or "count" not in roles:
        return None
    candidates = [
        name
        for name in frame
        if name not in (roles["site"], roles["count"]) and is_date_column(frame[name])
    ]
    return candidates[0] if len(candidates) == 1 else None


def add_date_components(
    frame: pd.DataFrame, roles: RoleColumns, date_format: str | None
) -> tuple[pd.DataFrame, RoleColumns]:
    """Add a column of the dates' years and, if the dates have the month role, of their months."""
    if "date" not in roles:
        return frame, roles
    date_column = roles["date"]
    components = parse_dates(
        frame[date_column], date_format, should_parse_months=roles.get("month") == date_column
    )
    new_columns = {}
    new_roles = dict(roles)
    for role in map(str, components.columns):
        name = f"{role} of {date_column}" if role in frame else role
        new_columns[name] = components[role]
        new_roles[role] = name
    return frame.assign(**new_columns), new_roles


def detect_long_table(
    frame: pd.DataFrame,
    row: str | None,
    columns: Sequence[str],
    value: str | None,
    duplicates: DuplicatePolicy,
    date: str | None = None,
    date_format: str | None = None,
) -> LongTable | None:
    """Interpret `frame` as a long table, or return None if it is wide.

    It is long if `row`, `columns` or `value` names a column, or if it has the default columns.
    """
    first_column_key = columns[0] if columns else None
    roles = find_role_columns(
        frame, {"site": row, "year": first_column_key, "count": value, "date": date}
    )
    if not date and "date" in roles:
        # Without `date`, each date is a column of the wide table. Dates that were detected only
        # by their values are not a key.
        del roles["date"]
        if not columns and normalize_name(roles["year"]) != "year":
            del roles["year"]
    if not (row or columns or value or _has_long_layout(frame, roles)):
        return None
    for role, option_name in _REQUIRED_ROLE_OPTIONS.items():
        if role not in roles:
            raise InputError(
                f"The table has no column {role!r}. Name one of "
                f"{format_labels(frame.columns, 12)} with ",
                Option(option_name),
                ", or pass ",
                Option("wide"),
                " if it does not have one row for each cell.",
            )
    frame, roles = add_date_components(frame, roles, date_format)
    column_keys = [roles["year"], *(require_column(frame, name) for name in columns[1:])]
    if "month" in roles and not (columns or duplicates):
        has_repeat_visits = frame.dropna(how="all").duplicated([roles["site"], *column_keys]).any()
        if has_repeat_visits:
            column_keys.append(roles["month"])
    return LongTable(frame, roles["site"], tuple(column_keys), roles["count"], duplicates)


def _has_long_layout(frame: pd.DataFrame, roles: RoleColumns) -> bool:
    """Whether all required roles are assigned, or two of three columns are and a key repeats."""
    assigned_columns = [roles[role] for role in _REQUIRED_ROLE_OPTIONS if role in roles]
    if len(assigned_columns) == 2 and frame.shape[1] == 3:
        return bool(frame[assigned_columns[0]].duplicated().any())
    return len(assigned_columns) == 3


def drop_empty_records(frame: pd.DataFrame, keys: list[Hashable]) -> pd.DataFrame:
    """Drop entirely missing rows, and restore the integer `keys` that their NaN made floats."""
    if not frame[keys[0]].hasnans:
        return frame
    frame = frame.dropna(how="all", ignore_index=True)
    integer_keys = [
        key for key in keys if frame[key].dtype.kind == "f" and (frame[key] % 1 == 0).all()
    ]
    return frame.astype(dict.fromkeys(integer_keys, int))


def add_missing_occasions(long_table: LongTable) -> LongTable:
    """Give each absent year between the first and the last an entirely missing column."""
    column_keys = list(long_table.column_keys)
    distinct_keys = long_table.frame[column_keys].dropna().drop_duplicates()
    labels = get_labels(load_into_memory(distinct_keys), column_keys)
    return replace(long_table, column_labels=complete_occasions(labels))
