"""Conversion of one species' wide or long table to sites x occasions.

An occasion is a year, or a year and a month.
"""

import re
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._utils.labels import (
    has_label_column,
    is_default_index,
    is_unnamed_integer_index,
    require_non_missing,
)
from rankframe._utils.memory import require_memory
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError
from rankframe.monitoring.survey.roles import LONG_TABLE_ROLES, get_role_columns
from rankframe.monitoring.years import mask_first_to_last
from rankframe.preprocessing.alignment import TableAxis, locate_column_labels
from rankframe.preprocessing.cells import (
    Cells,
    DuplicatePolicy,
    build_invalid_cell_error,
    format_cell_location,
)
from rankframe.preprocessing.long_format import RoleColumns
from rankframe.preprocessing.seasons import SeasonConfig
from rankframe.preprocessing.table import LabelledTable
from rankframe.preprocessing.time_labels import (
    TABLE_LAYOUT_HINT,
    build_occasions,
    build_wide_occasions,
    parse_year_labels,
    restore_occasion_labels,
)

# Slightly above the peak memory of the site + year model, which is the smallest of the models'.
BYTES_PER_CELL = 120
# Below this, float64 represents every integer exactly.
MAX_COUNT = 1e15


def read_counts(
    frame: pd.DataFrame, roles: RoleColumns, duplicates: DuplicatePolicy, seasons: SeasonConfig
) -> tuple[LabelledTable, pd.Index]:
    """Return the table on every year from the first to the last, and its labels as in the input."""
    if "year" in roles:
        table, column_labels = _read_long_table(frame, roles, duplicates, seasons)
    else:
        table, column_labels = _read_wide_table(frame, roles, seasons)
    time_columns = tuple(get_role_columns(roles, "year", "month"))
    table = replace(
        table,
        row_axis=replace(table.row_axis, aliases=(roles.get("site", "site"),)),
        column_axis=replace(table.column_axis, aliases=time_columns),
        is_survey=True,
        seasons=seasons,
    )
    return table, column_labels


def _read_long_table(
    frame: pd.DataFrame, roles: RoleColumns, duplicates: DuplicatePolicy, seasons: SeasonConfig
) -> tuple[LabelledTable, pd.Index]:
    months = frame.get(roles.get("month"))
    occasions, occasion_indices = build_occasions(frame[roles["year"]], months, seasons)
    record_sites = pd.Index(frame[roles["site"]].array)
    # Sorting makes the result, including the folds, independent of the order of the records.
    site_indices, sites = pd.factorize(record_sites, sort=True)
    require_survey_memory(len(sites), len(occasions))
    counts = _parse_counts(frame[roles["count"]], record_sites, occasions, occasion_indices)
    cells = Cells(
        site_indices,
        occasion_indices,
        counts,
        duplicates=duplicates,
        row_labels=pd.Index(np.asarray(sites), name="site"),
        column_labels=occasions,
    )
    other_columns = frame.drop(columns=list(set(roles.values())))
    table = LabelledTable.from_records(cells, counts, duplicates, other_columns)
    # The mean of duplicate counts need not be an integer.
    return replace(table, values=cells.to_frame().round()), occasions


def _read_wide_table(
    frame: pd.DataFrame, roles: RoleColumns, seasons: SeasonConfig
) -> tuple[LabelledTable, pd.Index]:
    if "species" in roles:
        frame = frame.drop(columns=roles["species"])
    site_column = _find_site_column(frame, roles)
    if site_column is not None:
        require_non_missing(frame[site_column], "site")
        frame = frame.set_index(site_column)
    sites = frame.index
    if sites.has_duplicates:
        raise InputError(
            f"Site {format_labels(sites[sites.duplicated()].unique())} has two rows. Merge them, "
            "or say which column names the sites with ",
            Option("columns", {"site": "NAME"}),
            ".",
        )

    is_occasion = _find_occasion_columns(frame.columns)
    input_labels = frame.columns[is_occasion]
    occasions, occasion_indices = build_wide_occasions(input_labels, seasons)
    require_survey_memory(len(sites), len(occasions))
    counts = np.full((len(sites), len(occasions)), np.nan)
    for index, (_, column) in zip(occasion_indices, frame.loc[:, is_occasion].items(), strict=True):
        counts[:, index] = _parse_counts(column, sites, occasions, np.full(len(sites), index))
    column_axis = TableAxis(
        occasions,
        unlabelled_positions=occasion_indices,
        required_positions=np.flatnonzero(~np.isnan(counts).all(axis=0)),
        label_locator=locate_column_labels,
    )
    other_columns = frame.loc[:, ~is_occasion]
    table = LabelledTable(
        pd.DataFrame(counts, sites, occasions), TableAxis(sites), column_axis, other_columns
    )
    return table, restore_occasion_labels(input_labels, occasions, occasion_indices)


def extract_wide_counts(frame: pd.DataFrame, roles: RoleColumns) -> tuple[pd.DataFrame, Array]:
    """Return a wide table's unvalidated numbers by site and occasion, and their column indices."""
    column_indices = np.flatnonzero(_find_occasion_columns(frame.columns))
    site_column = _find_site_column(frame, roles)
    occasions, occasion_indices = build_wide_occasions(frame.columns[column_indices])
    columns = [to_float_array(frame.iloc[:, index]) for index in column_indices]
    sites = frame.index if site_column is None else pd.Index(frame[site_column])
    return pd.DataFrame(np.transpose(columns), sites, occasions[occasion_indices]), column_indices


def melt_year_columns(frame: pd.DataFrame, roles: RoleColumns) -> tuple[pd.DataFrame, RoleColumns]:
    """Convert a wide table to long format, with one record per cell, including empty ones."""
    site_column = _find_site_column(frame, roles)
    if site_column is None:
        site_column = "site"
        frame = frame.rename_axis(site_column).reset_index()
    is_occasion = _find_occasion_columns(frame.columns)
    occasions, occasion_indices = build_wide_occasions(frame.columns[is_occasion])
    record_times = occasions[np.repeat(occasion_indices, len(frame))].to_frame(index=False)
    records = frame.melt(list(frame.columns[~is_occasion]), var_name="year", value_name="count")
    new_roles: RoleColumns = {str(name): name for name in (*occasions.names, "count")}
    return records.assign(**record_times), roles | new_roles | {"site": site_column}


def require_survey_memory(n_sites: int, n_occasions: int) -> None:
    require_memory(
        BYTES_PER_CELL * n_sites * n_occasions,
        f"A survey of {n_sites:,} sites x {n_occasions:,} occasions",
        "Check the site and year columns, or take one region or period at a time.",
    )


def to_float_array(values: pd.Series) -> Array:
    """Convert to floats, with NaN for anything that is not a number."""
    return pd.to_numeric(values, errors="coerce").to_numpy(float, na_value=np.nan)


def format_visit_label(
    sites: pd.Index, occasions: pd.Index, site_index: int, occasion_index: int
) -> str:
    site_labels = sites.to_flat_index().rename("site")
    return format_cell_location(site_labels, occasions, site_index, occasion_index)


def _parse_counts(
    values: pd.Series, sites: pd.Index, occasions: pd.Index, occasion_indices: Array
) -> Array:
    """Convert to floats, and reject anything but non-negative integers and missing values.

    `sites` and `occasion_indices` have one entry per value, and locate it in the error message.
    """
    numbers = to_float_array(values)
    is_count = (numbers >= 0) & (numbers < MAX_COUNT) & (np.floor(numbers) == numbers)
    invalid_indices = np.flatnonzero(values.notna().to_numpy() & ~is_count)
    if not len(invalid_indices):
        return numbers
    index = invalid_indices[0]
    number = numbers[index]
    hint = ""
    if 0 < number < MAX_COUNT:
        hint = " If it is scaled, give the raw count and its effort or site weight."
    raise build_invalid_cell_error(
        format_visit_label(sites, occasions, index, occasion_indices[index]),
        str(values.iloc[index]) if np.isnan(number) else number,
        "a count",
        hint,
    )


def _find_occasion_columns(labels: pd.Index) -> Array:
    """Return a mask of a wide table's occasions. Reject a label that may be a mistyped year."""
    names = labels.get_level_values(0)
    is_year = ~np.isnan(parse_year_labels(names))
    if not is_year.any():
        raise InputError(
            f"None of the columns {format_labels(labels, 8)} is a year. {TABLE_LAYOUT_HINT} "
            "If those have other names, give them with ",
            Option("columns", dict.fromkeys(LONG_TABLE_ROLES, "NAME")),
            ".",
        )
    resembles_year = [bool(re.match(r"\W*[12]\w?\d\d", str(name))) for name in names]
    is_occasion = mask_first_to_last(is_year) | resembles_year
    is_first_of_month = names.astype(str).str.fullmatch(r"\d{4}-\d\d-01")
    invalid_names = names[is_occasion & ~is_year & ~is_first_of_month]
    if len(invalid_names):
        raise InputError(
            f"The column {format_labels(invalid_names)} is among the years, but cannot be read as "
            "one. Correct it; or if it is not a year, pass ",
            Option(
                "drop", ",".join(map(str, invalid_names)), python_equivalent="the table without it"
            ),
            ".",
        )
    return is_occasion


def _find_site_column(frame: pd.DataFrame, roles: RoleColumns) -> Hashable | None:
    """Return the column of a wide table that labels the sites, or None if its index does."""
    if "site" in roles:
        return roles["site"]
    other_labels = frame.columns[~_find_occasion_columns(frame.columns)]
    candidates = [label for label in other_labels if label not in roles.values()]
    if not candidates or not is_unnamed_integer_index(frame.index):
        return None
    candidate = candidates[0]
    is_leading = frame.columns.get_loc(candidate) <= len(roles)
    if is_leading and is_default_index(frame.index):
        return candidate
    return candidate if has_label_column(frame[[candidate, frame.columns[-1]]]) else None
