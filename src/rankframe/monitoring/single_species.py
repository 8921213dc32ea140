"""The analysis of one species: fit and validate a model, then build its `Trends`."""

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._utils.messages import format_labels
from rankframe._utils.threads import map_in_threads, use_thread_pool
from rankframe.count_model.design import CELLS_PER_CHUNK
from rankframe.errors import InputError
from rankframe.monitoring.config import (
    BasePeriod,
    TrendConfig,
    compute_base_weights,
    format_base_period,
    format_period,
)
from rankframe.monitoring.estimates import ModelEstimates
from rankframe.monitoring.results import Trends
from rankframe.monitoring.site_deviance import compute_site_deviances
from rankframe.monitoring.site_importance import compute_site_importance
from rankframe.monitoring.site_year_fit import SiteYearFit
from rankframe.monitoring.state_space_estimates import StateSpaceEstimates, validate_state_space
from rankframe.monitoring.survey.records import SpeciesCounts
from rankframe.monitoring.totals import YearlyTotals
from rankframe.monitoring.trim_estimates import TrimEstimates
from rankframe.monitoring.validation import Validation
from rankframe.monitoring.years import mask_first_to_last

MAX_REGIONS = 2000
# A smaller fit is mostly Python, so running its validation in a second thread gains nothing.
MIN_CONCURRENT_CELLS = 1500
# A larger fit uses all threads by itself.
MAX_CONCURRENT_CELLS = 4 * CELLS_PER_CHUNK


def _encode_regions(records: SpeciesCounts) -> tuple[Array, list[str]]:
    """Return each site's region code, and the names. Without regions, every code is 0."""
    if records.regions is None:
        return np.zeros(len(records.counts), int), []
    # A missing value makes integer labels floats, which `convert_dtypes` reverses.
    labels = records.regions.convert_dtypes().astype(object).fillna("(none)").astype(str)
    codes, names = pd.factorize(labels, sort=True)
    if len(names) > MAX_REGIONS:
        raise InputError(
            f"There are {len(names):,} regions, and the limit is {MAX_REGIONS:,}. Merge some."
        )
    return codes, list(names)


def _fit_and_validate(
    records: SpeciesCounts, region_codes: Array, config: TrendConfig
) -> tuple[ModelEstimates, Validation | None]:
    if config.model == "trim":
        return TrimEstimates(records, region_codes, config.trim_settings), None
    if config.model == "loris":
        # This import loads scikit-learn, which the other models do not need.
        from rankframe.monitoring.loris_estimates import LorisEstimates, validate_loris

        loris_estimates = LorisEstimates(records, region_codes, config.seed)
        return loris_estimates, validate_loris(records, region_codes, config.seed)

    estimates = StateSpaceEstimates(records, region_codes)
    tasks: list[Callable[[], Validation | None]] = [
        estimates.fit,
        partial(validate_state_space, estimates, config.seed),
    ]
    if MIN_CONCURRENT_CELLS < estimates.counts.size < MAX_CONCURRENT_CELLS:
        _, validation = map_in_threads(lambda task: task(), tasks)
    else:
        _, validation = [task() for task in tasks]
    return estimates, validation


def _find_partial_years(records: SpeciesCounts) -> Array:
    """Return the years in which the survey starts after the first month or ends before the last."""
    is_surveyed = records.counts.notna().to_numpy().any(axis=0)
    truncated_years = records.years[~mask_first_to_last(is_surveyed)]
    return np.intersect1d(truncated_years, records.years[is_surveyed])


def _describe_missing_data(estimates: ModelEstimates, yearly_totals: YearlyTotals) -> list[str]:
    """Return notes on unsurveyed, unidentified and partial years, and on unvisited sites."""
    years = yearly_totals.detections.years
    is_surveyed = yearly_totals.detections.is_surveyed
    lacks_total = np.isnan(yearly_totals.moments.totals)
    notes = []
    if not is_surveyed.all():
        if lacks_total[~is_surveyed].any():
            treatment = "have no total"
        else:
            treatment = "are imputed from their neighbours"
        notes.append(
            f"Years without a survey {treatment}, and the slope leaves them out: "
            f"{format_labels(years[~is_surveyed], 12)}."
        )
    unidentified_years = years[is_surveyed & lacks_total]
    if len(unidentified_years):
        notes.append(
            "The site + year model has a total only for years that occupied sites connect to the "
            f"others, in every region. It has none for {format_labels(unidentified_years, 12)}."
        )
    partial_years = _find_partial_years(estimates.records)
    if len(partial_years):
        notes.append(
            f"Only partly counted, with the other months imputed: {format_labels(partial_years)}."
        )
    unvisited_sites = estimates.records.counts.index[np.isnan(estimates.counts).all(axis=1)]
    if len(unvisited_sites):
        if isinstance(estimates, TrimEstimates):
            treatment = "count as 0"
        else:
            treatment = "are imputed as average sites of their kind"
        notes.append(
            f"{len(unvisited_sites):,} never-visited site(s) {treatment}: "
            f"{format_labels(unvisited_sites)}."
        )
    return notes


def _describe_zero_counts(estimates: ModelEstimates, yearly_totals: YearlyTotals) -> list[str]:
    """Return a note on a scarce species, or on years without a detection."""
    if estimates.is_scarce:
        return [
            "There are too few detections for imputation, so the totals are the observed ones. "
            "Their upper limits, and sampled tables, allow for individuals on the missed visits."
        ]
    detections = yearly_totals.detections
    is_zero = detections.is_surveyed & ~detections.is_detected
    zero_years = detections.years[is_zero & mask_first_to_last(detections.is_detected)]
    if not len(zero_years):
        return []
    return [f"The slope leaves out years with only zero counts: {format_labels(zero_years, 12)}."]


def _build_notes(
    estimates: ModelEstimates, yearly_totals: YearlyTotals, config: TrendConfig, base: BasePeriod
) -> list[str]:
    notes = [
        *estimates.records.notes,
        *_describe_missing_data(estimates, yearly_totals),
        *_describe_zero_counts(estimates, yearly_totals),
        *estimates.notes,
    ]
    requested_base = config.base_period
    has_detection = yearly_totals.detections.is_detected.any()
    if requested_base is not None and requested_base != base and has_detection:
        notes.append(
            f"The species was not detected in {format_base_period(requested_base)}, "
            f"so its base year is {base}."
        )
    return notes


def _build_imputed_table(estimates: ModelEstimates) -> pd.DataFrame:
    records = estimates.records
    columns = records.output_column_indices
    return pd.DataFrame(
        estimates.imputed[:, columns], records.counts.index, records.column_labels[columns]
    )


def analyse_single_species(
    species: Hashable, records: SpeciesCounts, config: TrendConfig, threshold: float | None
) -> Trends:
    if not records.counts.notna().to_numpy().any():
        raise InputError("The table has no count.")
    region_codes, region_names = _encode_regions(records)
    with use_thread_pool():
        estimates, validation = _fit_and_validate(records, region_codes, config)
        yearly_totals, *region_totals = estimates.build_yearly_totals()
        years = yearly_totals.detections.years
        base = config.select_base_period(years[yearly_totals.detections.is_detected], years)
        base_weights = compute_base_weights(base, years)
        notes = _build_notes(estimates, yearly_totals, config, base)
        totals_table = yearly_totals.build_totals_table()
        if records.months is not None:
            totals_table["partial"] = np.isin(years, _find_partial_years(records))
        recent_years = min(config.recent_years, len(years))
        common_fit = SiteYearFit.from_counts(
            estimates.counts, records.years, records.months, records.imputed_offset
        )
        # TRIM's means have no trend per site, so its site deviances use the counts.
        site_means = estimates.counts if config.model == "trim" else estimates.means
        return Trends(
            species=species,
            totals=totals_table,
            index=yearly_totals.build_index_table(base_weights),
            expected=yearly_totals.build_expected_table(base_weights),
            smooth=yearly_totals.build_smooth_table(base_weights),
            base_year=base,
            counts=records.counts.set_axis(records.column_labels, axis=1),
            imputed=_build_imputed_table(estimates),
            sites=compute_site_importance(estimates, recent_years, threshold),
            recent_years=recent_years,
            effects=estimates.effects,
            departures=compute_site_deviances(records, site_means, common_fit.means),
            validation=None if validation is None else validation.errors,
            coverage=None if validation is None else validation.coverage,
            method=config.model,
            notes=tuple(notes),
            seed=config.seed,
            slopes_by_period={
                format_period(period): yearly_totals.estimate_trend(*period).slope
                for period in config.periods
            },
            period_bounds=config.periods,
            seasons=records.seasons,
            yearly_totals=yearly_totals,
            yearly_totals_by_region=dict(zip(region_names, region_totals, strict=True)),
            sampler=estimates.get_sampler(),
        )
