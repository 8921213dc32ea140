"""Splitting a long table by species, and whether a species without a record is zero or missing."""

from collections.abc import Hashable, Iterator

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._utils.messages import Message, Option, format_labels
from rankframe.errors import InputError
from rankframe.monitoring.survey.roles import assign_column, get_role_columns
from rankframe.preprocessing.long_format import RoleColumns

# A table that lists at most this fraction of its possible zeros is taken to omit zeros.
MAX_LISTED_ZERO_FRACTION = 0.1
# Fewer unlisted visits than this are no evidence that zeros are omitted.
MIN_UNLISTED_VISITS = 5
# A species without zeros may omit them if more than this fraction of its visits is unlisted.
MIN_UNLISTED_FRACTION = 0.1


def split_by_species(
    frame: pd.DataFrame,
    roles: RoleColumns,
    absent: str | None,
    notes: list[str],
    *,
    is_melted: bool,
) -> Iterator[tuple[Hashable, pd.DataFrame]]:
    """Yield each species' records, with the zeros that `absent` implies.

    A visit is a site and occasion at which any species has a count.

    Args:
        frame: A long table.
        roles: Its role columns.
        absent: "zero", "missing", or None to infer it from the zeros that the table lists.
        notes: A list to append notes to.
        is_melted: Whether the input was wide, so that an empty cell may stand for a zero.
    """
    species_column = roles["species"]
    count_column = roles["count"]
    key_columns = get_role_columns(roles, "site", "year", "month")
    occasion_codes = frame.groupby(key_columns, sort=False, observed=True).ngroup().to_numpy()
    observed_rows = np.flatnonzero(frame[count_column].notna().to_numpy())
    visit_codes, first_indices = np.unique(occasion_codes[observed_rows], return_index=True)
    visit_rows = observed_rows[first_indices]
    rows_by_species = frame.groupby(species_column, sort=False, observed=True).indices
    is_zero = frame[count_column] == 0
    zero_counts = is_zero.groupby(frame[species_column], sort=False, observed=True).sum()

    if is_melted and absent != "missing":
        is_blank = np.isin(occasion_codes, visit_codes) & frame[count_column].isna().to_numpy()
        frame = _replace_blanks_with_zeros(frame, roles, is_blank, zero_counts.sum(), absent)
    unlisted_masks = {
        species: ~np.isin(visit_codes, occasion_codes[rows_by_species[species]])
        for species in zero_counts.index
    }
    if absent is None and any(is_unlisted.any() for is_unlisted in unlisted_masks.values()):
        site_codes, _ = pd.factorize(frame[roles["site"]])
        visit_sites = site_codes[visit_rows]
        relevant_masks = {
            species: np.isin(visit_sites, site_codes[rows_by_species[species]])
            for species in unlisted_masks
        }
        absent = _infer_absent_option(zero_counts, unlisted_masks, relevant_masks)
        notes.append(_describe_inferred_option(absent))
    if absent == "zero" and not zero_counts.sum():
        possible_visit_count = frame[key_columns].nunique().prod()
        if len(visit_codes) < possible_visit_count / 2:
            notes.append(
                "Most visits have no record, and are imputed as missed. If sites were instead left "
                "out for being empty, the totals are too high: list those visits with a count of 0."
            )

    zero_records = assign_column(frame.iloc[visit_rows], count_column, 0)
    for species, is_unlisted in unlisted_masks.items():
        records = frame.iloc[rows_by_species[species]]
        if absent == "zero":
            records = pd.concat([records, zero_records[is_unlisted]])
        yield species, records


def _replace_blanks_with_zeros(
    frame: pd.DataFrame, roles: RoleColumns, is_blank: Array, zero_count: int, absent: str | None
) -> pd.DataFrame:
    """Set the empty cells of visits to 0 if the table omits zeros. That needs `absent="zero"`."""
    if not is_blank.any() or zero_count > MAX_LISTED_ZERO_FRACTION * is_blank.sum():
        return frame
    if absent is None:
        species = format_labels(frame[roles["species"]][is_blank][:1])
        raise _build_ambiguous_absence_error(
            f"The table has almost no zeros, and {species} is blank where others were counted."
        )
    return assign_column(frame, roles["count"], frame[roles["count"]].mask(is_blank, 0))


def _infer_absent_option(
    zero_counts: pd.Series,
    unlisted_masks: dict[Hashable, Array],
    relevant_masks: dict[Hashable, Array],
) -> str:
    """Return "zero" if the table omits zeros, or "missing" if it lists them for every species.

    Args:
        zero_counts: The number of listed zeros, by species.
        unlisted_masks: By species, the visits at which it has no record.
        relevant_masks: By species, the visits to sites at which it has any record.

    Raises:
        InputError: Neither holds.
    """
    unlisted_counts = pd.Series(
        {
            species: np.sum(unlisted_masks[species] & is_relevant)
            for species, is_relevant in relevant_masks.items()
        }
    )
    zero_total = zero_counts.sum()
    unlisted_total = unlisted_counts.sum()
    max_listed_zeros = MAX_LISTED_ZERO_FRACTION * (zero_total + unlisted_total)
    if unlisted_total >= MIN_UNLISTED_VISITS:
        # Even a small table that omits zeros may list a single one.
        max_listed_zeros = max(max_listed_zeros, 1)
    if zero_total <= max_listed_zeros:
        return "zero"

    visit_counts = pd.Series(relevant_masks).map(np.sum)
    omits_zeros = (
        (zero_counts == 0)
        & (unlisted_counts >= MIN_UNLISTED_VISITS)
        & (unlisted_counts > MIN_UNLISTED_FRACTION * visit_counts)
    )
    if zero_total >= unlisted_total and not omits_zeros.any():
        return "missing"
    candidates = unlisted_counts[omits_zeros] if omits_zeros.any() else unlisted_counts
    species = candidates.idxmax()
    raise _build_ambiguous_absence_error(
        f"The table lists {zero_total:,} zeros, but {format_labels([species])} has no record for "
        f"{unlisted_counts[species]:,} visits on which other species were counted."
    )


def _describe_inferred_option(absent: str) -> Message:
    treatment = "counts as 0" if absent == "zero" else "is treated as missing"
    alternative = "missing" if absent == "zero" else "zero"
    return Message(
        f"A species that is not listed on a visit {treatment}. If that is wrong, pass ",
        Option("absent", alternative),
        ".",
    )


def _build_ambiguous_absence_error(evidence: str) -> InputError:
    return InputError(
        f"{evidence} If it was not detected there, pass ",
        Option("absent", "zero"),
        ". If it was not surveyed, pass ",
        Option("absent", "missing"),
        ".",
    )
