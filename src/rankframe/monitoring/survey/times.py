"""The dates, years, months and seasons of a long table."""

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError
from rankframe.monitoring.survey.inputs import ParseOptions
from rankframe.monitoring.survey.roles import (
    assign_column,
    get_role_columns,
    validate_single_species,
)
from rankframe.preprocessing.long_format import RoleColumns, add_date_components
from rankframe.preprocessing.seasons import CALENDAR_YEAR, SeasonConfig
from rankframe.preprocessing.time_labels import to_month_numbers, to_year_numbers

# If a smaller fraction of the visited site-years has several months, the month may be metadata.
MIN_MULTI_MONTH_FRACTION = 0.2
# A month with less than this fraction of another month's visits may not belong to the scheme.
MIN_MONTH_VISIT_FRACTION = 0.05


def resolve_times(
    frame: pd.DataFrame, roles: RoleColumns, options: ParseOptions, notes: list[str]
) -> tuple[pd.DataFrame, RoleColumns, ParseOptions]:
    """Parse the years and dates, and select the requested months.

    Returns:
        The table with integer years; its roles, with a month only if months are separate survey
        occasions; and the options, with the seasons that the year labels imply.
    """
    seasons = options.seasons
    is_monthly_requested = "month" in options.columns or seasons.yearly_aggregation is not None
    may_be_monthly = "month" in roles or seasons.months is not None
    if seasons != CALENDAR_YEAR and "month" not in roles:
        if "date" not in roles:
            raise build_missing_months_error()
        roles = {"month": roles["date"]} | roles
    if "date" not in roles and not seasons.has_season_labels:
        seasons = seasons.adjust_to_year_column(roles["year"], frame[roles["year"]])
    frame, roles = add_date_components(frame, roles, options.date_format)
    frame = assign_column(frame, roles["year"], to_year_numbers(frame[roles["year"]]))

    if "month" in roles:
        frame_by_season = frame
        if seasons.start_month or seasons.months:
            frame = frame[select_months(to_month_numbers(frame[roles["month"]]), seasons, notes)]
            season_years = compute_season_years(frame, roles, seasons)
            frame_by_season = assign_column(frame, roles["year"], season_years)
        is_monthly = is_monthly_requested or (
            may_be_monthly and _has_monthly_occasions(frame_by_season, roles, notes)
        )
        if not is_monthly:
            frame = frame_by_season.drop(columns=roles["month"])
            roles = {role: label for role, label in roles.items() if role != "month"}
        elif seasons.months is None:
            months = to_month_numbers(frame[roles["month"]])
            _validate_month_frequencies(months[frame[roles["count"]].notna()])

    if not options.duplicates:
        _validate_unique_visits(frame, roles)
    return frame, roles, options._replace(seasons=seasons)


def compute_season_years(frame: pd.DataFrame, roles: RoleColumns, seasons: SeasonConfig) -> Array:
    """Return the year in which each record's season starts."""
    years = frame[roles["year"]].to_numpy()
    if "month" not in roles or seasons.start_month is None:
        return years
    return years - seasons.compute_year_lag(to_month_numbers(frame[roles["month"]]))


def select_months(months: Array, seasons: SeasonConfig, notes: list[str]) -> Array:
    """Return a mask of the requested entries of `months`, and note requested months without any."""
    is_selected = seasons.is_selected_month(months)
    if not is_selected.any():
        raise InputError(
            f"The table has only the months {format_labels(np.unique(months), 12)}. Choose with ",
            Option("months"),
            ".",
        )
    absent_months = sorted(set(seasons.months or ()) - set(months))
    if absent_months:
        notes.append(
            f"The table has no record for the requested months {format_labels(absent_months, 12)}."
        )
    return is_selected


def build_missing_months_error() -> InputError:
    return InputError(
        "Seasons need months or dates, and the table has neither. Name the column with ",
        Option("columns", {"month": "NAME"}),
        ".",
    )


def _has_monthly_occasions(frame: pd.DataFrame, roles: RoleColumns, notes: list[str]) -> bool:
    """Whether sites are surveyed in several months of a year. If not, the month is metadata."""
    month_column = roles["month"]
    key_columns = get_role_columns(roles, "site", "year", "species")
    observed_records = frame[frame[roles["count"]].notna()]
    month_counts = observed_records.groupby(key_columns, observed=True)[month_column].nunique()
    multi_month_fraction = (month_counts > 1).mean()
    if multi_month_fraction >= MIN_MULTI_MONTH_FRACTION or frame[month_column].nunique() == 1:
        return True
    if multi_month_fraction > 0:
        raise InputError(
            f"Only {multi_month_fraction:.1%} of the visited site-years have counts in several "
            "months. To impute every month and add them up, pass ",
            Option("columns", {"month": month_column}),
            ". To take one count a year, pass ",
            Option("drop", month_column, python_equivalent="the table without that column"),
            " and ",
            Option("duplicates", "max"),
            ".",
        )
    notes.append(f"No site has two months in a year, so {month_column!r} is not used.")
    return False


def _validate_month_frequencies(visit_months: Array) -> None:
    """Reject a month with very few visits, since it would be imputed for every site and year."""
    months, visit_counts = np.unique(visit_months, return_counts=True)
    is_rare = visit_counts < MIN_MONTH_VISIT_FRACTION * visit_counts.max(initial=0)
    if is_rare.any():
        raise InputError(
            f"Month {months[visit_counts.argmin()]} has {visit_counts.min():,} count(s), where "
            f"another has {visit_counts.max():,}. To leave such months out, pass ",
            Option("months", ",".join(map(str, months[~is_rare]))),
            ". To impute them for every site and year, pass ",
            Option("months", ",".join(map(str, months))),
            ".",
        )


def _validate_unique_visits(frame: pd.DataFrame, roles: RoleColumns) -> None:
    """Reject duplicate visits that an unrecognised species column or the dates would explain."""
    key_columns = [label for role, label in roles.items() if role not in ("count", "date")]
    if "species" not in roles:
        validate_single_species(frame, roles, key_columns)
    if "date" in roles and "month" not in roles and frame.duplicated(key_columns).any():
        raise InputError(
            "Some sites have several dates in a year. To take each month as a visit, pass ",
            Option("columns", {"month": roles["date"]}),
            ". To take one count a year, pass ",
            Option("duplicates", "max"),
            ", or 'mean' or 'sum'.",
        )
