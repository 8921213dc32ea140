"""Per-species input: the groups of each species, and its threshold for important sites."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import pandas as pd

from rankframe._utils.labels import (
    find_column,
    is_unnamed_integer_index,
    normalize_name,
    require_column,
)
from rankframe._utils.messages import format_labels
from rankframe._utils.validation import check_option
from rankframe.errors import InputError
from rankframe.monitoring.survey.inputs import AuxiliaryInputs, SpeciesGroups, TableLike
from rankframe.preprocessing.conversion import to_pandas
from rankframe.preprocessing.table import get_single_column

TRUE_STRINGS = {"1", "1.0", "true", "x", "y", "yes"}
FALSE_STRINGS = {"", "0", "0.0", "false", "-", "n", "no"}


class SpeciesMetadata(NamedTuple):
    groups: dict[Hashable, list[Hashable]]
    """The species of each group."""
    thresholds: dict[Hashable, float]
    notes: list[str]


def parse_species_metadata(
    inputs: AuxiliaryInputs, species: Sequence[Hashable], survey_frame: pd.DataFrame
) -> SpeciesMetadata:
    """Parse the groups and thresholds.

    Args:
        inputs: Provides `groups` and `threshold`.
        species: The species of the survey.
        survey_frame: The table of counts, indexed by species, whose columns `inputs` may name.
    """
    notes = []
    groups = {}
    if inputs.groups is not None:
        if len(species) < 2:
            raise InputError("Groups are for indicators of many species, and the counts have one.")
        group_table = _convert_group_mapping(inputs.groups)
        groups = _parse_groups(_align_to_species(group_table, "group", species, survey_frame))
        grouped_species = set().union(*groups.values())
        ungrouped_species = [name for name in species if name not in grouped_species]
        if ungrouped_species:
            notes.append(f"In no group: {format_labels(ungrouped_species, 12)}.")

    thresholds = {}
    threshold = inputs.threshold
    if isinstance(threshold, Real):
        check_option("threshold", threshold, exclusive_minimum=0)
        thresholds = dict.fromkeys(species, float(threshold))
    elif threshold is not None:
        if None in species:
            raise InputError("The counts name no species, so the threshold must be one number.")
        source = pd.Series(threshold) if isinstance(threshold, Mapping) else threshold
        threshold_table = _align_to_species(source, "threshold", species, survey_frame)
        thresholds = _parse_thresholds(threshold_table)
        remaining_species = [name for name in species if name not in thresholds]
        if remaining_species:
            notes.append(f"Without a threshold: {format_labels(remaining_species, 12)}.")
    return SpeciesMetadata(groups, thresholds, notes)


def _convert_group_mapping(groups: SpeciesGroups) -> TableLike | str:
    """Convert `{group: [species, ...]}` or `{species: group}` to a table. Pass other input on."""
    if not isinstance(groups, Mapping):
        return groups
    pairs: list[tuple[Any, Any]] = []
    value: Any
    for key, value in groups.items():
        if pd.api.types.is_list_like(value):
            pairs.extend((species, key) for species in value)
        else:
            pairs.append((key, value))
    return pd.DataFrame(pairs, columns=["species", "group"])


def _align_to_species(
    source: TableLike | str, noun: str, species: Sequence[Hashable], survey_frame: pd.DataFrame
) -> pd.DataFrame:
    """Return the rows of `source` that belong to `species`, indexed by the survey's spelling."""
    if isinstance(source, str):
        source = survey_frame[[require_column(survey_frame, source)]]
    if isinstance(source, pd.Series):
        frame = source.to_frame(source.name or noun)
    else:
        frame = to_pandas(source, f"The {noun}s")
    species_by_name = {normalize_name(str(name)): name for name in species}

    def match_species(labels: pd.Index | pd.Series) -> pd.Series:
        """Return each label's species, or None."""
        codes, unique_labels = pd.factorize(pd.Index(labels), use_na_sentinel=False)
        matches = [species_by_name.get(normalize_name(str(label))) for label in unique_labels]
        return pd.Series(matches, dtype=object)[codes]

    if frame.shape[1] > 1 and is_unnamed_integer_index(frame.index):
        match_counts = {label: match_species(column).count() for label, column in frame.items()}
        if any(match_counts.values()):
            species_column = max(match_counts, key=match_counts.__getitem__)
        else:
            species_column = find_column(frame, "species") or frame.columns[0]
        frame = frame.set_index(species_column)
    row_species = match_species(frame.index)
    if not row_species.count():
        raise InputError(
            f"The {noun}s are for {format_labels(frame.index.unique())}, and the counts have "
            f"{format_labels(species)}. Use the same species names in both."
        )
    return frame.set_axis(pd.Index(row_species))[row_species.notna().to_numpy()]


def _parse_groups(frame: pd.DataFrame) -> dict[Hashable, list[Hashable]]:
    """A column of flags, such as x or yes, defines one group. In any other, each value does."""
    group_columns = [label for label in frame if normalize_name(label) in ("group", "groups")]
    if group_columns:
        frame = frame[group_columns]
    has_several_columns = frame.shape[1] > 1
    first_spellings: dict[str, Hashable] = {}
    groups: dict[Hashable, list[Hashable]] = {}
    for label, column in frame.items():
        group_names = column.dropna().astype(str).str.strip()
        flags = group_names.str.casefold()
        if flags.isin(TRUE_STRINGS | FALSE_STRINGS).all():
            group_names = pd.Series(str(label), group_names.index[flags.isin(TRUE_STRINGS)])
        elif not group_names.str.contains(r"[^\W\d]").any():
            if has_several_columns:
                continue  # A numeric column among others holds thresholds or similar values.
            group_names = f"{label} " + group_names.str.removesuffix(".0")
        if has_several_columns and 2 < group_names.nunique() == group_names.index.nunique():
            continue  # One value per species is an alternative name or code.
        for species, group_name in dict.fromkeys(group_names[group_names != ""].items()):
            group = first_spellings.setdefault(normalize_name(group_name), group_name)
            groups.setdefault(group, []).append(species)
    return {group: list(dict.fromkeys(members)) for group, members in groups.items()}


def _parse_thresholds(frame: pd.DataFrame) -> dict[Hashable, float]:
    numeric_columns = frame.select_dtypes("number").columns
    candidate_columns = numeric_columns if len(numeric_columns) else frame.columns
    values = frame[get_single_column(candidate_columns, "threshold")].dropna()
    thresholds = pd.to_numeric(values, errors="coerce").astype(float)
    is_conflicting = thresholds.groupby(level=0).transform("nunique") > 1
    is_invalid = ~(thresholds > 0) | is_conflicting
    if is_invalid.any():
        raise InputError(
            f"The threshold of {format_labels(values.index[is_invalid][:1])} is "
            f"{format_labels(values[is_invalid][:2])}. Give it one number above 0."
        )
    return thresholds.to_dict()
