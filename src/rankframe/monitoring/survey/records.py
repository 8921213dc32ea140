"""One species' counts, aligned with their covariates, weights, effort and regions."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._utils.labels import find_column, normalize_name
from rankframe._utils.messages import format_labels
from rankframe.errors import InputError
from rankframe.monitoring.survey.counts import format_visit_label, to_float_array
from rankframe.monitoring.survey.inputs import AuxiliaryInputs, TableSource
from rankframe.preprocessing.seasons import CALENDAR_YEAR, MONTH_NAMES, SeasonConfig
from rankframe.preprocessing.table import LabelledTable, get_single_column

# The survey's equivalents of the generic terms in the messages of `preprocessing`.
SURVEY_TERMS = {
    "row": "site",
    "column": "year",
    "cell": "visit",
    "row covariate": "site covariate",
    "column covariate": "year covariate",
    "cell covariate": "visit covariate",
}


@dataclass(frozen=True)
class SpeciesCounts:
    """One species' validated counts, on every year from the first to the last."""

    counts: pd.DataFrame
    """Sites x years, or sites x (year, month), with NaN for missing observations."""
    column_labels: pd.Index
    """The labels of those columns in the input."""
    output_column_indices: Array
    """The columns of imputed tables: those of a wide input in its order, or all for a long one."""
    site_covariates: pd.DataFrame | None = None
    year_covariates: pd.DataFrame | None = None
    """One row for each column of `counts`."""
    visit_covariates: dict[Hashable, Array] | None = None
    """Each has the shape of `counts`."""
    site_weights: Array | None = None
    offset: Array | None = None
    """The log of the effort, with NaN where a missing observation has none."""
    regions: pd.Series | None = None
    seasons: SeasonConfig = CALENDAR_YEAR
    notes: tuple[str, ...] = ()

    @cached_property
    def years(self) -> Array:
        """Each column's year, or the year in which its season starts."""
        return self.seasons.to_season_years(self.counts.columns)

    @property
    def months(self) -> Array | None:
        """Each column's month, counted from the start of the season; None for yearly counts."""
        columns = self.counts.columns
        if columns.nlevels == 1:
            return None
        return self.seasons.to_month_positions(columns.get_level_values(1).to_numpy())

    @property
    def imputed_offset(self) -> Array:
        """`offset`, with NaN replaced by the site's mean, or else the overall mean. 0 if None."""
        if self.offset is None:
            return np.zeros(self.counts.shape)
        has_offset = ~np.isnan(self.offset)
        site_means = divide_or_default(
            np.nansum(self.offset, axis=1), has_offset.sum(axis=1), np.nanmean(self.offset)
        )
        return np.where(has_offset, self.offset, site_means[:, None])


def build_species_counts(
    table: LabelledTable, column_labels: pd.Index, inputs: AuxiliaryInputs, notes: Sequence[str]
) -> SpeciesCounts:
    """Align the auxiliary `inputs` with one species' counts, and validate them."""
    counts = table.values
    site_covariates = table.align_to_rows(inputs.site_covariates, "The site covariates")
    visit_covariates: dict[Hashable, Array] = {}
    for number, source in enumerate(table.parse_sources(inputs.visit_covariates), 1):
        visit_covariates |= _align_visit_values(table, source, f"visit covariate {number}")
    regions = _align_site_values(table, site_covariates, inputs.regions, "region")
    weights = _align_site_values(table, site_covariates, inputs.site_weights, "weight")
    # A column that is named as the weights is not a covariate as well.
    if site_covariates is not None and weights is not None and isinstance(inputs.site_weights, str):
        site_covariates = site_covariates.drop(columns=weights.name, errors="ignore")
    if site_covariates is not None and site_covariates.empty:
        site_covariates = None
    offset = None
    if inputs.effort is not None:
        efforts = _align_visit_values(table, inputs.effort, "effort", is_additive=True)
        offset = _compute_log_effort(efforts[get_single_column(efforts, "effort")], counts)

    output_column_indices = table.column_axis.unlabelled_positions
    if table.records is not None or output_column_indices is None:
        output_column_indices = np.arange(counts.shape[1])
    return SpeciesCounts(
        counts=counts,
        column_labels=column_labels,
        output_column_indices=output_column_indices,
        site_covariates=site_covariates,
        year_covariates=table.align_to_columns(inputs.year_covariates, "The year covariates"),
        visit_covariates=visit_covariates or None,
        site_weights=None if weights is None else _parse_weights(weights, counts.index),
        offset=offset,
        regions=regions,
        seasons=table.seasons,
        notes=(*notes, *_describe_seasons(table), *_describe_inputs(table, inputs)),
    )


def _describe_seasons(table: LabelledTable) -> list[str]:
    columns = table.values.columns
    seasons = table.seasons
    n_months = columns.levshape[1] if columns.nlevels > 1 else 1
    start_month = seasons.start_month or 1
    notes = []
    if n_months > 1:
        aggregation = seasons.yearly_aggregation or "sum"
        notes.append(f"A year's total is the {aggregation} of its {n_months} monthly totals.")
    if start_month > 1 and (n_months > 1 or not seasons.has_season_labels):
        month_name = MONTH_NAMES[start_month - 1]
        notes.append(f"A year starts in {month_name}, and is named after that month's year.")
    return notes


def _describe_inputs(table: LabelledTable, inputs: AuxiliaryInputs) -> list[str]:
    """Return notes on the weights, on nearly identical site labels, and on unused columns."""
    notes = []
    if inputs.site_weights is not None:
        notes.append("The totals and their observed parts count each site by its weight.")
    sites = table.values.index
    is_near_duplicate = sites.to_flat_index().map(normalize_name).duplicated(keep=False)
    if is_near_duplicate.any():
        near_duplicates = sorted(sites[is_near_duplicate], key=normalize_name)
        notes.append(
            f"Treated as different sites: {format_labels(near_duplicates)}. "
            "If they are one site, use one spelling."
        )
    used_columns = {
        find_column(table.source_frame, name)
        for source in inputs
        for name in table.parse_sources(source).column_names
    }
    unused_columns = [label for label in table.source_frame if label not in used_columns]
    if unused_columns:
        notes.append(
            f"Unused columns: {format_labels(unused_columns, 12)}. "
            "An option can name them as covariates, weights, effort or regions."
        )
    return notes


def _align_visit_values(
    table: LabelledTable, source: TableSource, name: str, *, is_additive: bool = False
) -> dict[Hashable, Array]:
    """Return each variable of `source` as an array of shape `(n_sites, n_columns)`."""
    variables = table.align_to_cells(source, name, is_additive=is_additive)
    shape = table.values.shape
    rows, columns = np.indices(shape)
    return {key: values.get_values(rows, columns, shape[1]) for key, values in variables.items()}


def _align_site_values(
    table: LabelledTable,
    site_covariates: pd.DataFrame | None,
    source: TableSource | None,
    role: str,
) -> pd.Series | None:
    """Return one value per site, from a table or a column of the covariates or of the counts."""
    if source is None:
        return None
    if isinstance(source, str) and site_covariates is not None:
        covariate_name = find_column(site_covariates, source)
        if covariate_name:
            return site_covariates[covariate_name]
    if isinstance(source, dict):
        source = pd.Series(source)
    frame: pd.DataFrame = table.align_to_rows(source, f"The {role}s")
    return frame[get_single_column(frame.columns, role)]


def _parse_weights(values: pd.Series, sites: pd.Index) -> Array:
    weights = to_float_array(values)
    is_invalid = ~((weights >= 0) & (weights < np.inf))
    if is_invalid.any():
        raise InputError(
            f"Site {format_labels(sites[is_invalid][:1])} has the weight "
            f"{format_labels(values[is_invalid][:1])}. Give each site a number, 0 or more."
        )
    return weights


def _compute_log_effort(values: Array, counts: pd.DataFrame) -> Array:
    """Every observed count needs a positive, finite effort. Other invalid efforts become NaN."""
    effort = np.asarray(pd.to_numeric(values.ravel(), errors="coerce"), float).reshape(counts.shape)
    is_valid = (effort > 0) & (effort < np.inf)
    invalid_cells = np.argwhere(counts.notna().to_numpy() & ~is_valid)
    if len(invalid_cells):
        row, column = invalid_cells[0]
        raise InputError(
            f"{format_visit_label(counts.index, counts.columns, row, column)}: the effort is "
            f"{format_labels([values[row, column]])}. Give every counted visit an effort above 0."
        )
    return np.log(np.where(is_valid, effort, np.nan))
