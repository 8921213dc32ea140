"""`trends`, the entry point of species monitoring."""

from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from rankframe._utils.messages import Option
from rankframe._utils.validation import check_n_jobs, check_option, derive_seed
from rankframe.errors import InputError
from rankframe.monitoring.config import (
    BasePeriod,
    Period,
    TrendConfig,
    TrendModelName,
    normalize_periods,
    resolve_base_period,
    resolve_periods,
)
from rankframe.monitoring.multiple_species import analyse_multiple_species
from rankframe.monitoring.results import Trends
from rankframe.monitoring.scheme import SpeciesTrends
from rankframe.monitoring.single_species import analyse_single_species
from rankframe.monitoring.survey.inputs import (
    AuxiliaryInputs,
    ParseOptions,
    SpeciesGroups,
    SpeciesThreshold,
    TableLike,
    TableSource,
)
from rankframe.monitoring.survey.reading import read_survey
from rankframe.monitoring.trim import TrimSettings
from rankframe.preprocessing.cells import Cells, DuplicatePolicy
from rankframe.preprocessing.seasons import SeasonConfig


def trends(
    counts: TableLike | Cells,
    *,
    site_covariates: TableSource | Sequence[TableSource] | None = None,
    year_covariates: TableSource | Sequence[TableSource] | None = None,
    visit_covariates: TableSource | Sequence[TableSource] | None = None,
    site_weights: TableSource | None = None,
    effort: TableSource | None = None,
    regions: TableSource | None = None,
    groups: SpeciesGroups | None = None,
    threshold: SpeciesThreshold | None = None,
    recent_years: int = 5,
    base_year: BasePeriod | None = None,
    period: Period | None = None,
    periods: int | Sequence[int | Period] = (12,),
    season_start: int | str | None = None,
    months: int | str | Sequence[int | str] | None = None,
    yearly: str | None = None,
    model: TrendModelName = "state-space",
    serial_correlation: bool = False,
    changepoints: int | Sequence[int] | None = None,
    columns: Mapping[str, Hashable] | None = None,
    duplicates: DuplicatePolicy = None,
    absent: str | None = None,
    years: Period | None = None,
    date_format: str | None = None,
    keep: Hashable | Collection[Hashable] | None = None,
    n_jobs: int | None = None,
    random_state: int | np.random.Generator | np.random.RandomState | None = 0,
) -> Trends | SpeciesTrends:
    """Estimate yearly totals, an index and a trend from counts with missing values.

    The covariates, weights, effort and regions may each be a table or names of columns of `counts`.

    Args:
        counts: A wide table of sites x years, with NaN for a missing observation; or a long table
            with the columns site, year, count and optionally month. Either may have a species
            column.
        site_covariates: A frame with one row per site, joined by label.
        year_covariates: A frame with one row per year, joined by label.
        visit_covariates: `{name: wide table}`, or a long frame with site and year columns.
        site_weights: Each site's weight in the totals. The fit ignores them.
        effort: A wide table to which the expected counts are proportional. A missing observation
            without an effort gets the geometric mean of its site's.
        regions: A label for each site, or the name of a site covariate, for totals by region.
        groups: Groups of species for indicators: `{group: species}`, or a frame of species and
            groups.
        threshold: The count that makes a site important: one number, or one per species.
        recent_years: The number of final years over which sites are compared.
        base_year: The year whose index is 1, or the first and last year of a period whose mean
            index is 1. By default the first year with a positive count.
        period: The first and last year of the main slope. By default all years.
        periods: The periods of additional slopes. Each is a first and a last year, or a number of
            final years.
        season_start: The month in which a year starts. The year is labelled with that month's
            calendar year.
        months: The months to use, as a list or as text such as `"Nov-Feb"`.
        yearly: Whether a year's total is the `"sum"` (the default), `"mean"` or `"peak"` of its
            monthly totals.
        model: `"state-space"` for the latent-class state-space model; `"loris"` for the convex
            Poisson estimator of Robin et al., with bootstrap errors; or `"trim"` for the classical
            site + year model.
        serial_correlation: With `"trim"`, whether a site's counts in consecutive years are
            correlated.
        changepoints: With `"trim"`, the years at which the slope may change, as in TRIM's model 2.
            The slope is zero before the first. By default each year has a separate effect.
        columns: The labels of a long table's columns by role, such as `{"count": "number"}`. Years
            are taken from a `"date"`; for monthly visits, name that column as the `"month"` too.
        duplicates: How to combine records of one visit: `"sum"`, `"mean"` or `"max"`.
        absent: With several species, whether one that has no record at a visit where others do is
            `"missing"` or `"zero"`. By default zero if the table lists almost no zeros.
        years: The first and last year of the survey. By default the range of years with a count.
        date_format: The format of the dates, such as `"%d/%m/%Y"`, if they are ambiguous.
        keep: Sites to treat as data although they look like a summary of the others.
        n_jobs: The number of processes for several species, or -1 for all cores. By default the
            species are fitted in this process, or on the active Dask client.
        random_state: Selects the counts that validation holds out. With `"loris"` it also seeds the
            cross-validation folds and the bootstrap.

    Returns:
        `Trends` for one species, or `SpeciesTrends` if the species column holds several.

    Examples:
        >>> import rankframe as rf
        >>> survey = rf.datasets.waterbirds()
        >>> result = rf.trends(survey.counts, site_covariates=survey.sites, regions="region")
        >>> result.slope.category
        'moderate decrease'
    """
    check_option("model", model, ("state-space", "loris", "trim"))
    check_option("absent", absent, (None, "missing", "zero"))
    check_option("duplicates", duplicates, (None, "sum", "mean", "max"))
    check_option("yearly", yearly, (None, "sum", "mean", "peak"))
    check_option("recent_years", recent_years, minimum=1, is_integer=True)
    check_n_jobs(n_jobs)
    if model != "trim" and (serial_correlation or changepoints is not None):
        raise InputError(
            "Serial correlation and change points are settings of ", Option("model", "trim"), "."
        )

    auxiliary_inputs = AuxiliaryInputs(
        site_covariates=site_covariates,
        year_covariates=year_covariates,
        visit_covariates=visit_covariates,
        site_weights=site_weights,
        effort=effort,
        regions=regions,
        groups=groups,
        threshold=threshold,
    )
    parse_options = ParseOptions(
        columns=columns or {},
        duplicates=duplicates,
        absent=absent,
        years=years,
        date_format=date_format,
        keep=keep,
        seasons=SeasonConfig.from_options(season_start, months, yearly),
    )
    records_by_species, metadata = read_survey(counts, auxiliary_inputs, parse_options)

    all_records = list(records_by_species.values())
    config = TrendConfig(
        model=model,
        trim_settings=TrimSettings(bool(serial_correlation), changepoints),
        seed=derive_seed(random_state),
        periods=resolve_periods([period, *normalize_periods(periods)], all_records),
        base_period=resolve_base_period(base_year, all_records),
        recent_years=recent_years,
    )
    if len(records_by_species) > 1:
        return analyse_multiple_species(records_by_species, metadata, config, n_jobs)
    ((species, records),) = records_by_species.items()
    return analyse_single_species(species, records, config, metadata.thresholds.get(species))
