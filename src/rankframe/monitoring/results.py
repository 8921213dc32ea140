"""`Trends`, the result for one species."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from rankframe._utils.messages import build_summary, format_labels
from rankframe._utils.threads import use_thread_pool
from rankframe._utils.validation import check_option, derive_seed
from rankframe.errors import InputError
from rankframe.impute.multiple_imputation import Imputations
from rankframe.monitoring.config import BasePeriod, Period, TrendModelName, compute_base_weights
from rankframe.monitoring.estimates import ImputationSampler
from rankframe.monitoring.log_series import LogSeries
from rankframe.monitoring.slopes import Slope, build_slopes_table, format_slopes, validate_period
from rankframe.monitoring.totals import YearlyTotals
from rankframe.preprocessing.seasons import SeasonConfig

if TYPE_CHECKING:
    from rankframe.loris.estimator import Loris

MAX_SUMMARY_REGIONS = 30


@dataclass(frozen=True, repr=False)
class Trends:
    """Totals, index and trend of one species, with 95% intervals.

    With `"state-space"` and `"loris"`, the errors in `totals` and `index` are imputation errors, as
    for a census: they are zero in a year without missing values. Those in `expected` are sampling
    errors. With `"trim"`, all are sampling errors, as in rtrim.

    Attributes:
        species: The name of the species, or None if the table has no species column.
        totals: By year: `observed`, `total`, `se`, `lower`, `upper`, and `imputed_share`, the
            imputed fraction of the total. With months, `partial` marks a first or last year that
            was only partly surveyed.
        index: By year, relative to `base_year`: `index`, `se`, `lower` and `upper`.
        expected: By year: `total`, `se`, `index`, `index_se`, `index_lower` and `index_upper`,
            with sampling errors around the sites' expected totals.
        smooth: By year: the smoothing spline's `index` with `lower` and `upper`, its
            `yearly_change`, and the `direction`, `"rise"` or `"fall"`, where that change is
            significant. It is 1 at the base, and NaN for an unknown trend or fewer than four years.
        base_year: The year whose index is 1, or the first and last year of a period whose mean
            index is 1.
        counts: The counts as a wide table, with NaN for missing observations.
        imputed: `counts` with expected counts for the missing observations. For wide input it has
            the input's columns, in their order.
        sites: By site, over the final `recent_years`: its `mean` and `peak` count, the imputed
            fraction of the mean (`imputed_share`), whether the peak is imputed (`peak_imputed`),
            its fraction of the total (`share`), and the year `last_counted`. With months,
            `mean_peak` is the expected mean of its yearly peaks. With a threshold, `probability` is
            the probability that this mean reaches it.
        recent_years: The number of years that `sites` covers.
        effects: Each covariate's `effect` on the log count, with `se`, `lower` and `upper`.
            `selected` is the fraction of replicate surveys in which it would be selected: by
            Akaike's criterion, or with `"loris"` by the lasso. `spread` is the covariate's standard
            deviation. None without covariate effects.
        departures: The sites by decreasing lack of fit to the common trend. `departure` is the
            scaled site deviance, and `extra_yearly_change` the site's trend relative to the common
            one.
        validation: The held-out Poisson `deviance` and `mean_absolute_error` of the model and of
            two baselines. None with `"trim"`, or with too few counts.
        coverage: The fraction of held-out counts inside their prediction intervals.
        method: The model that produced the estimates: `"state-space"`, `"loris"` or `"trim"`.
        notes: Messages on unused input, missing data and assumptions.
        seed: The seed of the validation, and with `"loris"` of its folds and bootstrap. Nothing
            else depends on it.
        slopes_by_period: For reports and plots: the slopes of `periods`, by labels such as
            `"2005 to 2024"`.
        period_bounds: For reports and plots: the first and last year of each requested period.
        seasons: For reports and plots: how months are assigned to years and aggregated.
        yearly_totals: For reports and plots: the moments of the totals of all sites.
        yearly_totals_by_region: For reports and plots: the same for each region.
        sampler: Internal: the fitted model behind `sample`, or None after `without_model`.
    """

    species: Hashable
    totals: pd.DataFrame
    index: pd.DataFrame
    expected: pd.DataFrame
    smooth: pd.DataFrame
    base_year: BasePeriod
    counts: pd.DataFrame
    imputed: pd.DataFrame
    sites: pd.DataFrame
    recent_years: int
    effects: pd.DataFrame | None
    departures: pd.DataFrame
    validation: pd.DataFrame | None
    coverage: float | None
    method: TrendModelName
    notes: tuple[str, ...]
    seed: int
    slopes_by_period: Mapping[str, Slope]
    period_bounds: Sequence[Period]
    seasons: SeasonConfig
    yearly_totals: YearlyTotals = field(compare=False)
    yearly_totals_by_region: Mapping[str, YearlyTotals] = field(compare=False)
    sampler: ImputationSampler | None = field(compare=False)

    @property
    def slope(self) -> Slope:
        """The slope of the log totals over the main period, with its interval and class."""
        return next(iter(self.slopes_by_period.values()))

    @cached_property
    def periods(self) -> pd.DataFrame:
        """One row for `slope`, and one for each additional period."""
        return build_slopes_table(self.slopes_by_period, "period")

    @property
    def log_series(self) -> LogSeries:
        """For reports and plots: the log totals to which `smooth` is fitted."""
        return self.yearly_totals.to_log_series(self.yearly_totals.overall_trend.is_trend_year)

    @cached_property
    def covariance(self) -> pd.DataFrame:
        """The sampling covariance of the `expected` totals, years x years."""
        return self.yearly_totals.build_covariance_table()

    @property
    def is_imputed(self) -> pd.DataFrame:
        """A mask of the imputed cells, labelled like `imputed`."""
        is_missing = np.isnan(self.counts[self.imputed.columns].to_numpy())
        return self.imputed.notna() & is_missing

    def _stack_region_tables(
        self, build_table: Callable[[YearlyTotals], pd.DataFrame]
    ) -> pd.DataFrame | None:
        tables = {
            region: build_table(totals) for region, totals in self.yearly_totals_by_region.items()
        }
        return pd.concat(tables, names=["region"]) if tables else None

    @cached_property
    def region_totals(self) -> pd.DataFrame | None:
        """`totals` by region and year, or None without regions."""
        return self._stack_region_tables(YearlyTotals.build_totals_table)

    @cached_property
    def region_index(self) -> pd.DataFrame | None:
        """`index` by region and year. It is NaN for a region with no detection at the base."""
        base_weights = compute_base_weights(self.base_year, self.yearly_totals.detections.years)
        return self._stack_region_tables(lambda totals: totals.build_index_table(base_weights))

    @cached_property
    def slopes_by_region(self) -> dict[str, Slope]:
        """For reports and plots: the slopes of `region_slopes`, by region."""
        return {
            region: totals.estimate_trend(*self.period_bounds[0]).slope
            for region, totals in self.yearly_totals_by_region.items()
        }

    @cached_property
    def region_slopes(self) -> pd.DataFrame | None:
        """One row for each region's `slope`, or None without regions."""
        if not self.yearly_totals_by_region:
            return None
        return build_slopes_table(self.slopes_by_region, "region")

    @cached_property
    def model(self) -> Loris | None:
        """A `Loris` fitted to the same counts and covariates, for its latent components.

        With `method` `"loris"`, it is the fit behind the estimates. With `"state-space"`, it is
        fitted on first use, and the estimates do not come from it. It is None with `"trim"` and
        after `without_model`.
        """
        if self.sampler is None or self.method == "trim":
            return None
        from rankframe.monitoring.loris_estimates import LorisBootstrap, fit_loris

        if isinstance(self.sampler, LorisBootstrap):
            return self.sampler.loris
        return fit_loris(self.sampler.records, self.seed, refine="auto")

    def get_yearly_totals(self, region: Hashable | None) -> YearlyTotals:
        """For reports and plots: look up the moments of a region's totals.

        Args:
            region: A region's label, or None for all sites.

        Returns:
            `yearly_totals`, or an entry of `yearly_totals_by_region`.
        """
        if region is None:
            return self.yearly_totals
        regions = self.yearly_totals_by_region
        if str(region) not in regions:
            hint = f"Choose from {format_labels(regions)}" if regions else "Pass regions="
            raise InputError(f"There is no region {region!r}. {hint}.")
        return regions[str(region)]

    def slope_over(self, first_year: int, last_year: int, region: Hashable | None = None) -> Slope:
        """Estimate the slope of another period from the same fit.

        Args:
            first_year: The first year of the period.
            last_year: The last year of the period.
            region: A region's label. By default all sites.

        Returns:
            The slope, of class `"unknown"` if the period's counts do not identify one.
        """
        validate_period(first_year, last_year)
        return self.get_yearly_totals(region).estimate_trend(first_year, last_year).slope

    def sample(
        self,
        n: int = 20,
        random_state: int | np.random.Generator | np.random.RandomState | None = 0,
    ) -> Sequence[pd.DataFrame]:
        """Draw multiple imputations of the missing counts.

        Args:
            n: The number of completed tables.
            random_state: A seed or a NumPy generator.

        Returns:
            A lazy sequence of tables, labelled like `imputed`.
        """
        check_option("n", n, minimum=1, is_integer=True)
        sampler = self.sampler
        if sampler is None:
            raise InputError(
                "These results no longer hold their model. Call trends again to draw tables."
            )
        seed = derive_seed(random_state)
        imputed = self.imputed

        def draw_table(table_index: int) -> pd.DataFrame:
            with use_thread_pool():
                counts = sampler.draw_table(np.random.default_rng([seed, table_index]))
            counts = counts[:, sampler.records.output_column_indices]
            return pd.DataFrame(counts, imputed.index, imputed.columns)

        return Imputations(int(n), draw_table)

    def without_model(self) -> Trends:
        """Drop the fitted model, to save memory.

        Returns:
            A much smaller copy that has every table, but cannot `sample`.
        """
        return replace(self, sampler=None)

    def summary(self) -> str:
        """Describe the result.

        Returns:
            The slopes, totals, validation scores and notes, as text.
        """
        missing_fraction = self.counts.isna().to_numpy().mean()
        count_columns = ["observed", "total", "se", "lower", "upper"]
        formatters = dict.fromkeys(count_columns, "{:,.0f}".format)
        formatters["imputed_share"] = "{:.0%}".format
        lines = [
            *map(str, self.slopes_by_period.values()),
            f"{_format_count(len(self.counts), 'site')}, "
            f"{_format_count(len(self.totals), 'year')}, "
            f"{missing_fraction:.0%} of visits missed. Model: {self.method}.",
            self.totals.reset_index().to_string(formatters=formatters, na_rep="-", index=False),
        ]
        if self.yearly_totals_by_region:
            lines.append(format_slopes(self.slopes_by_region, "region", MAX_SUMMARY_REGIONS))
        if self.validation is not None and self.coverage is not None:
            deviances = self.validation["deviance"]
            lines.append(
                f"Held-out Poisson deviance is {deviances[self.method]:.4g}, against "
                f"{deviances['site + year']:.4g} for the site + year model; 95% intervals covered "
                f"{self.coverage:.0%} of those counts."
            )
        return build_summary(lines, self.notes)

    def __repr__(self) -> str:
        return self.summary()


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
