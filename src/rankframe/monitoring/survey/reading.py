"""The steps from one table of counts to the validated records of each species."""

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd

from rankframe._utils.messages import Placeholder
from rankframe.errors import InputError
from rankframe.monitoring.survey.absences import split_by_species
from rankframe.monitoring.survey.counts import melt_year_columns, read_counts
from rankframe.monitoring.survey.filtering import (
    filter_long_table,
    filter_wide_table,
    restrict_to_observed_years,
)
from rankframe.monitoring.survey.inputs import AuxiliaryInputs, ParseOptions, TableLike
from rankframe.monitoring.survey.records import SURVEY_TERMS, SpeciesCounts, build_species_counts
from rankframe.monitoring.survey.roles import resolve_roles
from rankframe.monitoring.survey.species import SpeciesMetadata, parse_species_metadata
from rankframe.monitoring.survey.times import resolve_times
from rankframe.preprocessing.cells import Cells
from rankframe.preprocessing.conversion import to_pandas
from rankframe.preprocessing.long_format import RoleColumns
from rankframe.preprocessing.sentinels import warn_about_sentinels_in_counts


def read_survey(
    counts: TableLike | Cells, auxiliary_inputs: AuxiliaryInputs, options: ParseOptions
) -> tuple[dict[Hashable, SpeciesCounts], SpeciesMetadata]:
    """Return the records by species, and the species' groups and thresholds.

    A table without a species column has the single key None.
    """
    frame = counts.to_frame() if isinstance(counts, Cells) else to_pandas(counts, "The counts")
    notes: list[str] = []
    frame, roles = resolve_roles(frame, options.columns, notes)
    is_wide_input = "year" not in roles
    if not is_wide_input:
        frame, roles, options = resolve_times(frame, roles, options, notes)
    is_multi_species = _has_multiple_species(frame, roles)
    if is_wide_input and (is_multi_species or _has_monthly_rows(frame, roles)):
        frame, roles, options = _convert_to_long(frame, roles, options, notes)
    filter_table = filter_long_table if "year" in roles else filter_wide_table
    frame = filter_table(frame, roles, options, notes)

    row_species = frame[roles["species"]] if "species" in roles else [None] * len(frame)
    species_frames: Iterable[tuple[Hashable, pd.DataFrame]]
    # Dropping a total of all species may have left only one.
    if is_multi_species and _has_multiple_species(frame, roles):
        species_frames = split_by_species(
            frame, roles, options.absent, notes, is_melted=is_wide_input
        )
    else:
        only_species = frame[roles["species"]].iloc[0] if "species" in roles else None
        species_frames = [(only_species, frame)]

    records_by_species = {}
    for species, species_frame in species_frames:
        if is_multi_species and options.years is None:
            species_frame = restrict_to_observed_years(species_frame, roles, options.seasons)
        try:
            table, labels = read_counts(species_frame, roles, options.duplicates, options.seasons)
            records = build_species_counts(table, labels, auxiliary_inputs, notes)
        except InputError as error:
            prefix = f"Species {species!r}: " if is_multi_species else ""
            message = error.message.format_parts(Placeholder, lambda term: SURVEY_TERMS[term.name])
            raise InputError(prefix, message) from None
        records_by_species[species] = records

    all_counts = [records.counts.to_numpy().ravel() for records in records_by_species.values()]
    warn_about_sentinels_in_counts(np.concatenate(all_counts))
    metadata = parse_species_metadata(
        auxiliary_inputs, list(records_by_species), frame.set_axis(row_species)
    )
    return records_by_species, metadata


def _has_multiple_species(frame: pd.DataFrame, roles: RoleColumns) -> bool:
    return "species" in roles and frame[roles["species"]].nunique() > 1


def _has_monthly_rows(frame: pd.DataFrame, roles: RoleColumns) -> bool:
    """Whether a wide table has one row per site and month."""
    return "month" in roles and "site" in roles and frame[roles["site"]].duplicated().any()


def _convert_to_long(
    frame: pd.DataFrame, roles: RoleColumns, options: ParseOptions, notes: list[str]
) -> tuple[pd.DataFrame, RoleColumns, ParseOptions]:
    """Melt a wide table that has several rows per site, and resolve its times."""
    if _has_monthly_rows(frame, roles):
        # The last column labels show whether the years are seasons, such as "2000/01".
        labels = pd.Series(frame.columns.to_flat_index().drop(list(roles.values())))
        options = options._replace(seasons=options.seasons.adjust_to_year_column(None, labels[-2:]))
    frame, roles = melt_year_columns(frame, roles)
    return resolve_times(frame, roles, options, notes)
