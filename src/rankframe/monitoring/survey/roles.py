"""Which columns of a survey hold the site, year, month, species and count."""

import re
from collections.abc import Hashable, Mapping

import pandas as pd
from numpy.typing import ArrayLike

from rankframe._utils.labels import (
    find_column,
    is_default_index,
    is_text,
    normalize_name,
    require_column,
    require_non_missing,
)
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError
from rankframe.preprocessing.long_format import RoleColumns, drop_empty_records, find_role_columns
from rankframe.preprocessing.seasons import MONTH_NAMES
from rankframe.preprocessing.time_labels import parse_year_labels

LONG_TABLE_ROLES = ("site", "year", "count")


def get_role_columns(roles: RoleColumns, *role_names: str) -> list[Hashable]:
    """Return the column labels of those `role_names` that the table has."""
    return [roles[role] for role in role_names if role in roles]


def assign_column(frame: pd.DataFrame, label: Hashable, values: ArrayLike) -> pd.DataFrame:
    """Return a copy with one column set. `DataFrame.assign` accepts only string labels."""
    result = frame.copy(deep=False)
    result[label] = values
    return result


def resolve_roles(
    frame: pd.DataFrame, named_columns: Mapping[str, Hashable], notes: list[str]
) -> tuple[pd.DataFrame, RoleColumns]:
    """Identify the role columns, and check that no site, year or species is missing.

    Returns:
        The table, with month columns melted, empty records dropped and one spelling per species;
        and its roles. A wide table has neither a year nor a count role.
    """
    frame = _join_species_columns(frame, named_columns)
    if 0 in frame.shape:
        raise InputError("The table of counts is empty.")
    named_columns = _assign_season_role(frame, named_columns)
    frame = _melt_month_columns(frame, named_columns)
    roles = _find_survey_roles(frame, named_columns)

    key_columns = get_role_columns(roles, "site", "year", "species")
    if key_columns and is_default_index(frame.index):
        frame = drop_empty_records(frame, key_columns)
    for role in ("species", "site", "year"):
        if role in roles:
            require_non_missing(frame[roles[role]], role)
    if "species" in roles:
        species = _normalize_spellings(frame[roles["species"]], notes)
        frame = assign_column(frame, roles["species"], species)
        if "species" not in named_columns:
            _validate_unique_epithets(frame, roles)
    return frame, roles


def _join_species_columns(
    frame: pd.DataFrame, named_columns: Mapping[str, Hashable]
) -> pd.DataFrame:
    """Add the column for a species label such as "Genus+Species"."""
    label = named_columns.get("species", "")
    if "+" not in str(label) or label in frame:
        return frame
    genus, epithet = (frame[require_column(frame, part)] for part in str(label).split("+", 1))
    return assign_column(frame, label, genus.astype(str) + " " + epithet.astype(str))


def _assign_season_role(
    frame: pd.DataFrame, named_columns: Mapping[str, Hashable]
) -> Mapping[str, Hashable]:
    """Use a column of seasons as the year, unless there is a year column and no month column."""
    season_column = find_column(frame, "season") or find_column(frame, "winter")
    has_month = "month" in named_columns or find_column(frame, "month") is not None
    if season_column is None or {"year", "date"} & named_columns.keys():
        return named_columns
    if find_column(frame, "year") and not has_month:
        return named_columns
    # Such a column may instead hold names or numbers of seasons, such as "spring" or 1.
    labels = pd.Index(frame[season_column].dropna().unique())
    if len(labels) and (parse_year_labels(labels) > 1000).all():
        return {**named_columns, "year": season_column}
    return named_columns


def _melt_month_columns(frame: pd.DataFrame, named_columns: Mapping[str, Hashable]) -> pd.DataFrame:
    """Convert a table with one row per site and year, and one column per month, to long format."""
    spellings = {text.lower() for name in MONTH_NAMES for text in (name, name[:3], name[:4])}
    month_columns = [label for label in frame if normalize_name(label) in spellings]
    if len(month_columns) < 2:
        return frame
    if {"count", "month"} & find_role_columns(frame, named_columns).keys():
        return frame
    other_columns = [label for label in frame if label not in month_columns]
    return frame.melt(other_columns, month_columns, "month", "count")


def _find_survey_roles(frame: pd.DataFrame, named_columns: Mapping[str, Hashable]) -> RoleColumns:
    roles = find_role_columns(frame, named_columns)
    missing_roles = [role for role in LONG_TABLE_ROLES if role not in roles]
    is_wide = "year" not in roles and "count" not in roles
    if is_wide or not missing_roles:
        return roles
    is_transposed = len(missing_roles) == 2 and "year" in roles and frame[roles["year"]].is_unique
    raise InputError(
        f"A long table needs a {missing_roles[0]} column, and the columns are "
        f"{format_labels(frame.columns, 40)}. Name it with ",
        Option("columns", {missing_roles[0]: "NAME"}),
        ". If these are sites, transpose the table." if is_transposed else ".",
    )


def _normalize_spellings(species: pd.Series, notes: list[str]) -> pd.Series:
    """Replace names that differ only in letter case or spaces by their most frequent spelling."""
    frequencies = species.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    names = frequencies.index
    spelling_groups = pd.Series(names, names).groupby(names.map(normalize_name), sort=False)
    canonical_names = spelling_groups.transform("first")
    variants = names[canonical_names.to_numpy() != names]
    if not len(variants):
        return species
    notes.append(f"Treated as other spellings of a species: {format_labels(variants)}.")
    return species.map(canonical_names)


def _list_unused_text_columns(frame: pd.DataFrame, roles: RoleColumns) -> list[Hashable]:
    return [label for label in frame if label not in roles.values() and is_text(frame[label])]


def _validate_unique_epithets(frame: pd.DataFrame, roles: RoleColumns) -> None:
    """Reject a species column whose values a genus or binomial column splits into several."""
    species_column = roles["species"]
    for label in _list_unused_text_columns(frame, roles):
        pairs = pd.DataFrame({"epithet": frame[species_column], "name": frame[label]})
        pairs = pairs.dropna().drop_duplicates()
        epithets = pairs["epithet"]
        if len(pairs) == epithets.nunique():
            continue
        is_binomial = all(
            str(epithet).casefold() in re.split(r"[\W_]+", str(name).casefold())[1:]
            for epithet, name in zip(epithets, pairs["name"], strict=True)
        )
        if not is_binomial and normalize_name(label) != "genus":
            continue
        shared_epithet = epithets[epithets.duplicated()].iloc[0]
        names = pairs["name"][epithets == shared_epithet]
        suggested_column = label if is_binomial else f"{label}+{species_column}"
        raise InputError(
            f"The species {format_labels([shared_epithet])} has {format_labels(names)} in column "
            f"{label!r}. If those are different species, pass ",
            Option("columns", {"species": suggested_column}),
            ". If they are one, pass ",
            Option("columns", {"species": species_column}),
            ".",
        )


def validate_single_species(
    frame: pd.DataFrame, roles: RoleColumns, key_columns: list[Hashable]
) -> None:
    """Reject a table whose duplicate records suggest an unrecognised species column.

    That is one with at least two records per visit, and a text column with at least two distinct
    values per visit.
    """
    visit_codes = frame.groupby(key_columns, sort=False, observed=True).ngroup()
    n_visits = visit_codes.nunique()
    if len(frame) < 2 * n_visits:
        return
    values_per_visit = {
        label: frame[label].groupby(visit_codes).nunique().sum() / n_visits
        for label in _list_unused_text_columns(frame, roles)
        # A column of mostly unique values identifies records, not species.
        if frame[label].nunique() < len(frame) / 2
    }
    if max(values_per_visit.values(), default=0) >= 2:
        label = max(values_per_visit, key=values_per_visit.__getitem__)
        raise InputError(
            f"A visit has several records, which differ in column {label!r}. If it names species, "
            "pass ",
            Option("columns", {"species": label}),
            ". To combine the records, pass ",
            Option("duplicates", "sum"),
            ", or 'max' or 'mean'.",
        )
