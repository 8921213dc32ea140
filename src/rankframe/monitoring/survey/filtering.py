"""Removal of summary rows, and of years outside the survey."""

from collections.abc import Collection, Hashable
from typing import cast

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._utils.labels import is_default_index
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError
from rankframe.monitoring.survey.counts import extract_wide_counts, require_survey_memory
from rankframe.monitoring.survey.inputs import ParseOptions
from rankframe.monitoring.survey.times import (
    build_missing_months_error,
    compute_season_years,
    select_months,
)
from rankframe.preprocessing.long_format import RoleColumns
from rankframe.preprocessing.seasons import CALENDAR_YEAR, SeasonConfig
from rankframe.tables.summaries import find_summary_rows

# A first or last year up to this far from the next one is never a typo.
MAX_REGULAR_YEAR_GAP = 4
# An isolated year further away than this is rejected, whatever its digits.
MAX_PLAUSIBLE_YEAR_GAP = 50
# A year with one site, or at most this fraction of the median number, is sparse.
MAX_SPARSE_SITE_FRACTION = 0.05


def filter_wide_table(
    frame: pd.DataFrame, roles: RoleColumns, options: ParseOptions, notes: list[str]
) -> pd.DataFrame:
    """Drop summary rows, and the columns of unrequested months and of years outside the survey."""
    counts, column_indices = extract_wide_counts(frame, roles)
    is_data_row = _find_data_rows(counts, options, notes)
    if counts.columns.nlevels > 1:
        months = counts.columns.get_level_values(1).to_numpy()
        is_selected = select_months(months, options.seasons, notes)
    elif options.seasons != CALENDAR_YEAR:
        raise build_missing_months_error()
    else:
        is_selected = np.ones(len(column_indices), bool)

    years = options.seasons.to_season_years(counts.columns)
    selected_counts = counts.iloc[is_data_row, is_selected]
    yearly_sums = selected_counts.T.groupby(years[is_selected]).sum(min_count=1).T
    first_year, last_year = _resolve_year_range(yearly_sums, options.years, notes)
    dropped_columns = column_indices[(years < first_year) | (years > last_year) | ~is_selected]
    result = frame.iloc[is_data_row, np.delete(np.arange(frame.shape[1]), dropped_columns)]
    # If every column holds counts, even a default index labels the sites and must be kept.
    has_other_columns = frame.shape[1] > len(column_indices)
    if has_other_columns and is_default_index(frame.index):
        return result.reset_index(drop=True)
    return result


def filter_long_table(
    frame: pd.DataFrame, roles: RoleColumns, options: ParseOptions, notes: list[str]
) -> pd.DataFrame:
    """Drop species and sites that summarise the others, and years outside the survey."""
    if "species" in roles:
        frame, _ = _drop_summary_labels(frame, roles, "species", options, notes)
    frame, site_sums = _drop_summary_labels(frame, roles, "site", options, notes)
    first_year, last_year = _resolve_year_range(site_sums, options.years, notes)
    years = compute_season_years(frame, roles, options.seasons)
    return frame[(years >= first_year) & (years <= last_year)]


def restrict_to_observed_years(
    frame: pd.DataFrame, roles: RoleColumns, seasons: SeasonConfig
) -> pd.DataFrame:
    """Keep one species' records from its first year with an observed count to its last."""
    years = compute_season_years(frame, roles, seasons)
    is_observed = frame[roles["count"]].notna().to_numpy()
    if is_observed.all() or not is_observed.any():
        return frame
    observed_years = years[is_observed]
    return frame[(years >= observed_years.min()) & (years <= observed_years.max())]


def _find_data_rows(counts: pd.DataFrame, options: ParseOptions, notes: list[str]) -> Array:
    """Return a mask of the rows that are not totals or other summaries of the rest."""
    if options.keep is None:
        kept_labels: Collection[Hashable] = ()
    elif np.isscalar(options.keep):
        kept_labels = [options.keep]
    else:
        kept_labels = cast("Collection[Hashable]", options.keep)
    summary_rows = find_summary_rows(counts.to_numpy(float), counts.index.tolist(), kept_labels)
    if len(summary_rows):
        notes.append(
            f"Left out as totals or other summaries: {format_labels(counts.index[summary_rows])}."
        )
    return ~np.isin(np.arange(len(counts)), summary_rows)


def _drop_summary_labels(
    frame: pd.DataFrame, roles: RoleColumns, role: str, options: ParseOptions, notes: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Drop the sites or species, according to `role`, that summarise the others.

    Returns:
        The remaining records, and their sums by label and year.
    """
    labels = frame[roles[role]].to_numpy()
    years = compute_season_years(frame, roles, options.seasons)
    counts = pd.to_numeric(frame[roles["count"]], errors="coerce").astype(float)
    sums = counts.groupby([labels, years]).sum(min_count=1)
    require_survey_memory(*cast("pd.MultiIndex", sums.index).levshape)
    # A summary is recognised partly by its position, so keep the order of first appearance.
    yearly_sums = sums.unstack().reindex(pd.unique(labels))
    is_data_row = _find_data_rows(yearly_sums, options, notes)
    if not is_data_row.all():
        frame = frame[frame[roles[role]].isin(yearly_sums.index[is_data_row])]
    return frame, yearly_sums[is_data_row]


def _resolve_year_range(
    counts: pd.DataFrame, requested_range: tuple[int, int] | None, notes: list[str]
) -> tuple[int, int]:
    """Return the survey's first and last year, from sites x years of counts with NaN."""
    years = counts.columns.to_numpy()
    is_observed = counts.notna().to_numpy()
    is_surveyed = is_observed.any(axis=0)
    surveyed_years = years[is_surveyed]
    if requested_range is not None:
        if np.shape(requested_range) == (2,):
            first_year, last_year = requested_range
            if ((surveyed_years >= first_year) & (surveyed_years <= last_year)).any():
                return int(first_year), int(last_year)
        raise InputError(
            Option("years", requested_range),
            " must be a first and a last year, with counts between them.",
        )
    if not len(surveyed_years):
        return years.min(), years.max()

    _reject_mistyped_years(surveyed_years, is_observed[:, is_surveyed])
    first_year, last_year = surveyed_years[[0, -1]]
    excluded_years = years[(years < first_year) | (years > last_year)]
    if len(excluded_years):
        notes.append(
            f"The survey runs from {first_year} to {last_year}: "
            f"{format_labels(excluded_years)} had no count."
        )
    return first_year, last_year


def _is_typo(typed_year: int, intended_year: int) -> bool:
    """Whether two four-digit years differ in one digit, or by a transposition of two."""
    typed = str(typed_year)
    intended = str(intended_year)
    if len(typed) != 4 or len(intended) != 4:
        return False
    mismatch_count = sum(left != right for left, right in zip(typed, intended, strict=True))
    return mismatch_count == 1 or (mismatch_count == 2 and sorted(typed) == sorted(intended))


def _reject_mistyped_years(years: Array, is_observed: Array) -> None:
    """Reject an isolated first or last year, if its sites all lack a year that is a typo away.

    Args:
        years: The surveyed years, ascending.
        is_observed: Shape `(n_sites, n_years)`.
    """
    if len(years) <= 3:
        return
    median_site_count = np.median(is_observed.sum(axis=0))
    max_sparse_site_count = max(MAX_SPARSE_SITE_FRACTION * median_site_count, 1)
    for index in (0, -1):
        year = years[index]
        other_years = np.delete(years, index)
        gap = np.abs(other_years - year).min()
        if gap <= max(MAX_REGULAR_YEAR_GAP, 2 * np.diff(other_years).max()):
            continue
        is_visited_site = is_observed[:, index]
        is_sparse = is_visited_site.sum() <= max_sparse_site_count < median_site_count
        if not is_sparse and gap <= np.ptp(other_years):
            continue
        visited_years = years[is_observed[is_visited_site].any(axis=0)]
        candidate_years = set(range(other_years[0] - 1, other_years[-1] + 2)) - set(visited_years)
        has_typo_candidate = any(_is_typo(year, candidate) for candidate in candidate_years)
        if gap > MAX_PLAUSIBLE_YEAR_GAP or has_typo_candidate:
            raise InputError(
                f"The year {year} lies {gap} years from all others, and may be mistyped. "
                "Correct it; or leave it out with ",
                Option("years", (int(other_years[0]), int(other_years[-1]))),
                "; or if it is right, pass ",
                Option("years", (int(years[0]), int(years[-1]))),
                ".",
            )
