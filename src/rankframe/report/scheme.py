"""The report on a monitoring scheme: the trends of several species, and their indicators."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import pandas as pd

from rankframe.monitoring.slopes import TREND_CATEGORIES, Slope
from rankframe.plot.charts import monitoring as charts
from rankframe.plot.charts.marks import Chart, Scale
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
    from rankframe.monitoring.indicator import Indicator
    from rankframe.monitoring.results import Trends
    from rankframe.monitoring.scheme import SpeciesTrends

# The page lists fewer sites than the CSV file: those that probably reach their threshold.
MIN_DISPLAYED_PROBABILITY = 0.5


def get_default_title(results: SpeciesTrends) -> str:
    return "Population trends"


def build_tables(results: SpeciesTrends) -> dict[str, pd.DataFrame]:
    """Return the tables by file name."""
    tables = {
        file_names.SUMMARY: results.slopes,
        file_names.PERIODS: results.periods,
        file_names.TOTALS: results.totals,
        file_names.INDEX: results.index,
        file_names.EXPECTED: results.expected,
        file_names.SMOOTH: results.smooth,
        file_names.SITE_IMPORTANCE: _select_important_sites(results, MIN_LISTED_PROBABILITY),
    }
    if results.indicators:
        tables |= _build_indicator_tables(results.indicators)
    return round_tables(tables)


def _build_indicator_tables(indicators: Mapping[Hashable, Indicator]) -> dict[str, pd.DataFrame]:
    indices = {}
    periods = {}
    members = []
    for group, indicator in indicators.items():
        indices[group] = indicator.index.join(indicator.smooth.add_prefix("smooth_"))
        periods[group] = indicator.periods
        members += [(group, species, True, "") for species in indicator.species]
        members += [(group, name, False, reason) for name, reason in indicator.left_out.items()]
    return {
        file_names.INDICATOR: pd.concat(indices, names=["group"]),
        file_names.INDICATOR_PERIODS: pd.concat(periods, names=["group"]),
        file_names.INDICATOR_SPECIES: pd.DataFrame(
            members, columns=["group", "species", "included", "reason"]
        ),
    }


def _select_important_sites(results: SpeciesTrends, min_probability: float) -> pd.DataFrame | None:
    """Return the sites that reach their species' threshold with at least `min_probability`.

    Species that were not surveyed in the scheme's recent years are skipped. The result is None if
    no other species has a threshold.
    """
    last_year = max(result.totals.index[-1] for result in results.values())
    sites_by_species = {}
    for species, result in results.items():
        is_recent = result.totals.index[-1] > last_year - result.recent_years
        if is_recent and "probability" in result.sites:
            sites_by_species[species] = result.sites[result.sites["probability"] >= min_probability]
    return pd.concat(sites_by_species, names=["species"]) if sites_by_species else None


def render_report(
    results: SpeciesTrends,
    *,
    title: str,
    subtitle: str,
    report_links: Mapping[Hashable, str] | None = None,
) -> str:
    """Render the page. `report_links` has the relative path of each species' page, if written."""
    links = report_links or {}
    slopes_by_period = results.slopes_by_period
    main_slopes = next(iter(slopes_by_period.values()))
    first_result = next(iter(results.values()))
    sites = _select_important_sites(results, MIN_DISPLAYED_PROBABILITY)
    indicators = results.indicators
    return render_page(
        "scheme.html",
        title=title,
        subtitle=subtitle,
        model_label=format_model_label(first_result.method),
        method=first_result.method,
        periods=list(slopes_by_period),
        indicator=next(iter(indicators.values()), None),
        indicator_cards=[
            TrendCard(group, indicator.slope, _build_indicator_chart(indicator))
            for group, indicator in indicators.items()
        ],
        indicator_rows=[
            SlopeRow(f"{group} ({len(indicator.species)})", [*indicator.slopes_by_period.values()])
            for group, indicator in indicators.items()
        ],
        category_counts=_count_categories(main_slopes),
        species_cards=_build_species_cards(results, main_slopes, links),
        species_rows=[
            SlopeRow(name, [slopes[name] for slopes in slopes_by_period.values()], links.get(name))
            for name in main_slopes
        ],
        sites=None if sites is None else format_site_table(sites),
        recent_years=first_result.recent_years,
        notes=results.notes,
    )


def _count_categories(slopes: Mapping[Hashable, Slope]) -> list[tuple[str, int]]:
    """Count the species in each trend class that occurs, from strong increase to unknown."""
    counts = Counter(slope.category for slope in slopes.values())
    categories = (*reversed(TREND_CATEGORIES), "unknown")
    return [(name.capitalize(), counts[name]) for name in categories if counts[name]]


def _build_indicator_chart(indicator: Indicator) -> Chart:
    if charts.has_smoothed_index(indicator):
        return charts.build_smoothed_index_chart(indicator)
    return charts.build_index_chart(indicator)


def _build_species_cards(
    results: SpeciesTrends, slopes: Mapping[Hashable, Slope], links: Mapping[Hashable, str]
) -> list[TrendCard]:
    """Build the cards on a common scale of years, with unknown trends last."""
    first_year = min(result.totals.index[0] for result in results.values())
    last_year = max(result.totals.index[-1] for result in results.values())
    year_scale = charts.build_year_scale([first_year, last_year])
    cards = []
    for species in sorted(slopes, key=lambda species: bool(slopes[species].reason)):
        chart = _build_species_chart(results[species], year_scale) if species in results else None
        cards.append(TrendCard(species, slopes[species], chart, links.get(species)))
    return cards


def _build_species_chart(result: Trends, year_scale: Scale) -> Chart:
    if charts.has_smoothed_index(result):
        chart = charts.build_smoothed_index_chart(result)
    else:
        chart = charts.build_observed_totals_chart(result)
    return chart._replace(x=year_scale)
