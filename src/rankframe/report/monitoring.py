"""The report on the trend of one species."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import divide_or_default
from rankframe.plot.charts import monitoring as charts
from rankframe.plot.charts.marks import Chart
from rankframe.preprocessing.seasons import MONTH_NAMES
from rankframe.report import file_names
from rankframe.report.page import render_page
from rankframe.report.trend_components import (
    MIN_LISTED_PROBABILITY,
    SlopeRow,
    TrendCard,
    format_model_label,
    format_site_table,
    round_tables,
)

if TYPE_CHECKING:
    from rankframe.monitoring.results import Trends

MAX_LISTED_SITES = 10
MAX_REGION_CARDS = 60


def get_default_title(result: Trends) -> str:
    return "Population trend" if result.species is None else str(result.species)


def build_tables(result: Trends) -> dict[str, pd.DataFrame]:
    """Return the tables by file name."""
    rounded_tables = round_tables(
        {
            file_names.TOTALS: result.totals,
            file_names.INDEX: result.index,
            file_names.SLOPE: result.periods[:1].reset_index(drop=True),
            file_names.PERIODS: result.periods,
            file_names.EXPECTED: result.expected,
            file_names.SMOOTH: result.smooth,
            file_names.SITE_IMPORTANCE: result.sites,
            file_names.DEPARTURES: result.departures,
            file_names.EFFECTS: result.effects,
            file_names.REGION_TOTALS: result.region_totals,
            file_names.REGION_INDEX: result.region_index,
            file_names.REGION_SLOPES: result.region_slopes,
        }
    )
    return {
        file_names.IMPUTED: _flatten_labels(result.imputed.round(2)),
        file_names.IMPUTED_FLAGS: _flatten_labels(result.is_imputed.astype(int)),
        file_names.EXPECTED_COVARIANCE: result.covariance.astype(np.float32),
        **rounded_tables,
    }


def _flatten_labels(table: pd.DataFrame) -> pd.DataFrame:
    """Name the index of a table of sites, and join (year, month) labels as in 2020-01."""
    table = table.rename_axis(table.index.name or "site")
    if table.columns.nlevels > 1:
        table.columns = pd.Index([f"{year}-{month:02}" for year, month in table.columns])
    return table


def render_report(result: Trends, *, title: str, subtitle: str) -> str:
    moments = result.yearly_totals.moments
    imputed_sum = np.nansum(moments.totals - moments.observed)
    effects = result.effects
    if effects is not None:
        effects = effects.drop(columns="spread").dropna(axis=1, how="all")
    return render_page(
        "trends.html",
        title=title,
        subtitle=subtitle,
        model_label=format_model_label(result.method),
        result=result,
        charts=_build_charts(result),
        aggregation_note=_describe_yearly_aggregation(result),
        missing_fraction=np.isnan(result.counts.to_numpy()).mean(),
        imputed_fraction=divide_or_default(imputed_sum, np.nansum(moments.totals)).item(),
        totals=_build_totals_table(result),
        sites=_build_site_table(result.sites),
        threshold=result.sites["threshold"].iloc[0] if "threshold" in result.sites else None,
        departures=_format_headings(result.departures.head(MAX_LISTED_SITES)),
        effects=effects,
        region_rows=_build_region_rows(result),
        region_cards=_build_region_cards(result),
        validation=None if result.validation is None else _format_headings(result.validation),
    )


def _build_charts(result: Trends) -> dict[str, Chart]:
    """Build the full-width charts that would not be empty."""
    charts_by_name = {
        "totals": charts.build_totals_chart(result),
        "imputed_fraction": charts.build_imputed_fraction_chart(result),
        "visits": charts.build_visits_chart(result),
    }
    if charts.has_smoothed_index(result):
        charts_by_name["smoothed_index"] = charts.build_smoothed_index_chart(result)
    if len(result.totals) > 1 and len(result.counts) > 1 and result.departures["departure"].any():
        charts_by_name["site_deviations"] = charts.build_site_deviation_chart(result)
    if result.effects is not None and result.effects["se"].count():
        charts_by_name["effects"] = charts.build_covariate_effects_chart(result)
    return charts_by_name


def _describe_yearly_aggregation(result: Trends) -> str:
    """Say how months are combined into a year's total. Empty if there is one count per year."""
    columns = result.counts.columns
    month_count = len(columns) // len(result.totals)
    if month_count == 1:
        return ""
    _, first_month = columns[0]
    _, last_month = columns[-1]
    aggregation = result.seasons.yearly_aggregation or "sum"
    return (
        f"A year's total is the {aggregation} of {month_count} monthly totals, "
        f"from {MONTH_NAMES[first_month - 1]} of that year to {MONTH_NAMES[last_month - 1]}."
    )


def _build_totals_table(result: Trends) -> pd.DataFrame:
    table = result.totals.drop(columns="se").rename(columns={"imputed_share": "imputed"})
    table["index"] = result.index["index"]
    table["sampling error of index"] = result.expected["index_se"]
    return table


def _build_site_table(sites: pd.DataFrame) -> pd.DataFrame:
    """List the largest sites, and any others that may reach the threshold."""
    is_listed = (np.arange(len(sites)) < MAX_LISTED_SITES) & (sites["mean"].to_numpy() > 0)
    if "threshold" in sites:
        is_listed |= sites["probability"].to_numpy() >= MIN_LISTED_PROBABILITY
        sites = sites.drop(columns="threshold")
    return format_site_table(sites[is_listed])


def _build_region_rows(result: Trends) -> list[SlopeRow]:
    return [
        SlopeRow(region, [totals.estimate_trend(*period)[0] for period in result.period_bounds])
        for region, totals in result.yearly_totals_by_region.items()
    ]


def _build_region_cards(result: Trends) -> list[TrendCard]:
    """Build a card for each of the regions with the largest observed totals, in label order."""
    totals = result.yearly_totals_by_region
    regions = sorted(totals, key=lambda region: -totals[region].moments.observed.sum())
    return [
        TrendCard(
            region, result.slopes_by_region[region], charts.build_totals_chart(result, region)
        )
        for region in sorted(regions[:MAX_REGION_CARDS])
    ]


def _format_headings(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis([name.replace("_", " ") for name in frame], axis=1)
