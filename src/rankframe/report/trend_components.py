"""What the report on one species and the report on several have in common."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from rankframe.monitoring.slopes import Slope
from rankframe.plot.charts.marks import Chart

CSV_DECIMALS = 6
# A site is listed if it reaches the threshold with at least this probability.
MIN_LISTED_PROBABILITY = 0.05
MODEL_NAMES = {"state-space": "state-space", "loris": "LORIS", "trim": "TRIM"}
SITE_HEADINGS = {
    "mean_peak": "mean peak",
    "imputed_share": "imputed",
    "share": "proportion of total",
    "last_counted": "last counted",
    "probability": "probability of reaching threshold",
}


class SlopeRow(NamedTuple):
    """A species, region or group in a table of trends."""

    label: Hashable
    slopes: Sequence[Slope]
    """One for each period."""
    link: str | None = None


class TrendCard(NamedTuple):
    """A species, region or group in a grid of small charts."""

    label: Hashable
    slope: Slope
    chart: Chart | None
    link: str | None = None


def format_model_label(method: str) -> str:
    return f"Model: {MODEL_NAMES[method]}"


def round_tables(tables: Mapping[str, pd.DataFrame | None]) -> dict[str, pd.DataFrame]:
    """Round the tables for CSV output, and omit those that are None."""
    return {name: table.round(CSV_DECIMALS) for name, table in tables.items() if table is not None}


def format_site_table(sites: pd.DataFrame) -> pd.DataFrame:
    """Select and rename the columns of `Trends.sites` for display."""
    sites = sites.drop(columns="peak_imputed")
    if "mean_peak" in sites:
        sites = sites.drop(columns="peak")
    return sites.rename(columns=SITE_HEADINGS)
