"""Charts of totals, indices, visits, covariate effects and sites."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe.errors import InputError
from rankframe.monitoring.config import format_base_period
from rankframe.monitoring.slopes import Slope
from rankframe.plot.charts.marks import (
    COLOURS,
    PALETTE,
    Band,
    Bars,
    Chart,
    Heatmap,
    Line,
    Mark,
    Scale,
    build_error_bars,
    build_horizontal_reference,
    build_markers,
    build_vertical_reference,
)

if TYPE_CHECKING:
    from rankframe.monitoring.indicator import Indicator
    from rankframe.monitoring.results import Trends
    from rankframe.monitoring.scheme import SpeciesTrends

# With more sites, each row of the visits chart averages several.
MAX_HEATMAP_ROWS = 400
MAX_LABELLED_SITES = 25
# Intervals are cut off at this multiple of the largest estimate, so that one wide interval does
# not compress all the others.
MAX_LIMIT_RATIO = 2


def build_year_scale(years: Array | list[int]) -> Scale:
    return Scale(years[0] - 0.7, years[-1] + 0.7, tick_format="integer")


def _build_nonnegative_scale(label: str, values: ArrayLike, upper_limits: ArrayLike = ()) -> Scale:
    max_value = np.fmax.reduce(np.ravel(values), initial=0)
    max_limit = np.fmax.reduce(np.ravel(upper_limits), initial=0)
    if max_value > 0:
        high = 1.06 * np.clip(max_limit, max_value, MAX_LIMIT_RATIO * max_value)
    elif max_limit > 0:
        high = 5 * max_limit
    else:
        high = 1
    return Scale(0, high, label)


def _build_confidence_band(table: pd.DataFrame) -> Band:
    """Build the band between the columns `lower` and `upper` of a table indexed by year."""
    years = table.index.to_numpy()
    lower = table["lower"].to_numpy()
    upper = table["upper"].to_numpy()
    # A year without a neighbour would have no area, so it is widened.
    has_interval = np.r_[False, np.isfinite(lower), False]
    has_neighbour = has_interval[:-2] | has_interval[2:]
    half_widths = np.where(has_neighbour, 0, 0.2)
    edges = np.column_stack([years - half_widths, years + half_widths]).ravel()
    return Band(edges, lower.repeat(2), upper.repeat(2), label="95% interval")


def _build_trend_line(slope: Slope, years: Array, totals: Array) -> Line:
    """Build the exponential curve with the given slope through the mean log total."""
    is_used = (years >= slope.first_year) & (years <= slope.last_year) & (totals > 0)
    times = np.linspace(slope.first_year, slope.last_year, 20)
    log_totals = np.log(totals[is_used]).mean() + slope.log_slope * (times - years[is_used].mean())
    return Line(times, np.exp(log_totals), COLOURS.accent, "Trend", is_dashed=True)


def build_totals_chart(result: Trends, region: Hashable | None = None) -> Chart:
    if region is None:
        table = result.totals
        slope = result.slope
    else:
        table = result.get_yearly_totals(region).build_totals_table()
        slope = result.slopes_by_region[str(region)]
    years = table.index.to_numpy()
    observed = table["observed"].to_numpy()
    totals = table["total"].to_numpy()
    marks: list[Mark] = [
        _build_confidence_band(table),
        Bars(years, observed, label="Observed"),
        Line(years, totals, label="Total", marker_size=4),
    ]
    if "partial" in table and table["partial"].any():
        is_partial = table["partial"].to_numpy()
        marks.append(
            build_markers(
                years[is_partial],
                totals[is_partial],
                label="Partly counted",
                size=7,
                is_hollow=True,
            )
        )
    if not slope.reason:
        marks.append(_build_trend_line(slope, years[observed > 0], totals[observed > 0]))
    y_scale = _build_nonnegative_scale("Total count", totals, table["upper"].to_numpy())
    return Chart(marks, build_year_scale(years), y_scale, height=3.6)


def build_observed_totals_chart(result: Trends) -> Chart:
    years = result.totals.index.to_numpy()
    observed = result.totals["observed"].to_numpy()
    return Chart(
        [Bars(years, observed, COLOURS.muted)],
        build_year_scale(years),
        _build_nonnegative_scale("Observed", observed),
    )


def build_index_chart(result: Trends | Indicator) -> Chart:
    table = result.index
    years = table.index.to_numpy()
    values = table["index"].to_numpy()
    x_scale = build_year_scale(years)
    marks = (
        _build_confidence_band(table),
        build_horizontal_reference(1, x_scale),
        Line(years, values, label="Index", marker_size=4),
    )
    label = f"Index ({format_base_period(result.base_year)} = 1)"
    return Chart(marks, x_scale, _build_nonnegative_scale(label, values, table["upper"].to_numpy()))


def has_smoothed_index(result: Trends | Indicator) -> bool:
    return bool(result.smooth["index"].count())


def build_smoothed_index_chart(result: Trends | Indicator) -> Chart:
    if not has_smoothed_index(result):
        raise InputError("A smoothed index needs a known trend and at least four years.")
    table = result.smooth
    years = table.index.to_numpy()
    smoothed = table["index"].to_numpy()
    upper = table["upper"].to_numpy()
    # The yearly values are aligned with the whole curve and not with the base year, so that an
    # outlying base year shifts neither.
    series = result.log_series
    log_offset = np.mean(np.log(smoothed[series.years - years[0]]) - series.log_values)
    yearly_values = np.exp(series.log_values + log_offset)
    # One outlying year must not flatten the curve.
    capped_values = np.minimum(yearly_values, MAX_LIMIT_RATIO * np.nanmax(upper))
    label = f"Smoothed index ({format_base_period(result.base_year)} = 1)"
    x_scale = build_year_scale(years)
    y_scale = _build_nonnegative_scale(label, np.r_[smoothed, capped_values], upper)
    marks: list[Mark] = [
        _build_confidence_band(table),
        build_horizontal_reference(1, x_scale),
        Line(years, smoothed, label="Smoothed", width=2),
        *_build_significant_change_lines(years, smoothed, table["direction"].to_numpy()),
        *_build_yearly_markers(series.years, yearly_values, y_scale.high),
    ]
    return Chart(marks, x_scale, y_scale, height=3.6)


def _build_significant_change_lines(years: Array, smoothed: Array, directions: Array) -> list[Line]:
    """Highlight the curve within half a year of each year with a significant change."""
    half_years = np.linspace(years[0], years[-1], 2 * len(years) - 1)
    interpolated = np.interp(half_years, years, smoothed)
    lines = []
    for direction, colour, label in (
        ("rise", COLOURS.rise, "Significant increase"),
        ("fall", COLOURS.accent, "Significant decrease"),
    ):
        is_highlighted = np.interp(half_years, years, directions == direction) > 0
        if is_highlighted.any():
            values = np.where(is_highlighted, interpolated, np.nan)
            lines.append(Line(half_years, values, colour, label, width=3.5))
    return lines


def _build_yearly_markers(years: Array, values: Array, max_value: float) -> list[Line]:
    """Mark each year's value. Values above `max_value` get a hollow marker at `max_value`."""
    is_in_range = values <= max_value
    markers = [
        build_markers(years[is_in_range], values[is_in_range], COLOURS.ink, "Each year", size=3.5)
    ]
    if not is_in_range.all():
        x = years[~is_in_range]
        y = np.full(len(x), max_value)
        markers.append(build_markers(x, y, COLOURS.ink, "Above the scale", size=6, is_hollow=True))
    return markers


def build_imputed_fraction_chart(result: Trends) -> Chart:
    years = result.totals.index.to_numpy()
    bars = Bars(years, result.totals["imputed_share"].to_numpy(), COLOURS.main)
    return Chart([bars], build_year_scale(years), Scale(0, 1, "Imputed", "percent"), height=1.7)


def build_visits_chart(result: Trends) -> Chart:
    """Chart the observed mask, with sites sorted by visit count and then by first visit."""
    observed_mask = result.counts.notna().to_numpy()
    site_count = len(observed_mask)
    site_order = np.lexsort((observed_mask.argmax(axis=1), -observed_mask.sum(axis=1)))
    bin_count = min(site_count, MAX_HEATMAP_ROWS)
    bin_starts = np.linspace(0, site_count, bin_count, endpoint=False).astype(int)
    bin_sizes = np.diff(bin_starts, append=site_count)
    visit_counts = np.add.reduceat(observed_mask[site_order].astype(float), bin_starts)
    site_labels = []
    if site_count <= MAX_LABELLED_SITES:
        site_labels = list(map(str, result.counts.index[site_order[::-1]]))
    years = result.totals.index
    return Chart(
        [Heatmap(visit_counts / bin_sizes[:, None])],
        Scale(years[0] - 0.5, years[-1] + 0.5, tick_format="integer"),
        Scale(site_count + 0.5, 0.5, "Sites, most visited first", "integer", site_labels),
        height=max(2.8, 0.2 * len(site_labels)),
    )


def _build_forest_chart(log_changes: pd.DataFrame, label: str) -> Chart:
    """Chart rows of (estimate, lower limit, upper limit) on the log scale as percent changes."""
    estimates, lower, upper = np.expm1(log_changes.to_numpy(float).T)
    y = np.arange(len(log_changes))
    y_scale = Scale.from_categories(log_changes.index)
    marks = [build_vertical_reference(0, y_scale)]
    is_significant = lower * upper > 0
    for mask, colour in ((is_significant, COLOURS.main), (~is_significant, COLOURS.muted)):
        marks.append(build_error_bars(lower[mask], upper[mask], y[mask], colour))
        marks.append(build_markers(estimates[mask], y[mask], colour, size=5))

    cutoff = max(0.5, MAX_LIMIT_RATIO * estimates.max(initial=0))
    high = min(np.fmax.reduce(np.r_[upper, estimates], initial=0), cutoff)
    low = np.fmin.reduce(np.r_[lower, estimates], initial=0)
    margin = (high - low) / 20 or 0.01
    x_scale = Scale(low - margin, high + margin, label, "percent")
    return Chart(marks, x_scale, y_scale, height=1 + 0.26 * len(y))


def build_covariate_effects_chart(result: Trends, max_effects: int = 20) -> Chart:
    """Chart the effects with the largest absolute z-scores, per standard deviation."""
    if result.effects is None:
        raise InputError(
            "These trends were fitted without covariates, so there are no effects to plot."
        )
    effects = result.effects.dropna(subset="se")
    z_scores = (effects["effect"] / effects["se"]).abs()
    effects = effects.loc[z_scores.sort_values().index[-max_effects:]]
    log_changes = effects[["effect", "lower", "upper"]].mul(effects["spread"], axis=0)
    return _build_forest_chart(
        log_changes.set_axis(effects["name"]), "Change in the count per standard deviation"
    )


def build_species_slopes_chart(results: SpeciesTrends, max_species: int) -> Chart:
    """Chart the slopes with the largest absolute z-scores."""
    slopes = results.slopes.dropna(subset="log_slope")
    z_scores = (slopes["log_slope"] / slopes["se"]).abs().fillna(0)
    slopes = slopes.loc[z_scores.nlargest(max_species).index].sort_values("log_slope")
    return _build_forest_chart(
        slopes[["log_slope", "lower", "upper"]], "Change in the total per year"
    )


def build_site_deviation_chart(result: Trends, max_sites: int = 5) -> Chart:
    """Chart the ratio of counts to the common trend, for the sites with the largest deviance."""
    years = result.totals.index.to_numpy()
    sites = result.departures.index[:max_sites]
    # Shape (n_sites, n_years, n_months).
    counts = result.counts.loc[sites].to_numpy().reshape(len(sites), len(years), -1)
    column_totals = result.imputed.sum().reindex(result.counts.columns, fill_value=0).to_numpy()
    site_totals = np.nansum(counts, axis=2)
    # The totals of all sites, over the months in which the site was visited.
    common_totals = (column_totals.reshape(counts.shape[1:]) * ~np.isnan(counts)).sum(axis=2)
    site_scales = divide_or_default(common_totals.sum(axis=1), site_totals.sum(axis=1))
    ratios = divide_or_default(site_totals, common_totals, np.nan) * site_scales[:, None]

    x_scale = build_year_scale(years)
    marks = [build_horizontal_reference(1, x_scale)]
    for index, (site, site_ratios) in enumerate(zip(sites, ratios, strict=True)):
        if (site_ratios > 0).any():
            is_visited = ~np.isnan(site_ratios)
            colour = PALETTE[index % len(PALETTE)]
            x = years[is_visited]
            y = site_ratios[is_visited]
            marks.append(Line(x, y, colour, str(site), width=1.2, marker_size=3.5))
    y_scale = _build_nonnegative_scale("Count / count expected from the common trend", ratios)
    return Chart(marks, x_scale, y_scale)
