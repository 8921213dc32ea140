"""Plots of the totals, indices, visits, covariate effects and sites of monitored species."""

from typing import TYPE_CHECKING

from matplotlib.axes import Axes

from rankframe.errors import InputError
from rankframe.plot.charts import monitoring as charts
from rankframe.plot.charts.marks import COLOURS
from rankframe.plot.drawing import draw_chart
from rankframe.plot.style import ensure_axes
from rankframe.plot.validation import require_result

if TYPE_CHECKING:
    from rankframe.monitoring.indicator import Indicator
    from rankframe.monitoring.results import Trends
    from rankframe.monitoring.scheme import SpeciesTrends

_require_trends = require_result("departures", "the trends of one species")
_require_trends_or_indicator = require_result("slope", "the trends of one species, or an indicator")


@_require_trends
def totals(result: Trends, /, ax: Axes | None = None, *, region: str | None = None) -> Axes:
    """Plot the yearly totals with their 95% interval and trend, over bars of the observed totals.

    Args:
        result: The result of `trends` for one species.
        ax: The axes to draw on. By default, those of a new figure.
        region: The region to plot. By default, all sites.

    Returns:
        The axes.
    """
    return draw_chart(charts.build_totals_chart(result, region), ax)


@_require_trends_or_indicator
def index(result: Trends | Indicator, /, ax: Axes | None = None) -> Axes:
    """Plot the yearly index with its 95% interval.

    Args:
        result: The result of `trends` for one species, or a multi-species `Indicator`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    return draw_chart(charts.build_index_chart(result), ax)


@_require_trends_or_indicator
def smooth(result: Trends | Indicator, /, ax: Axes | None = None) -> Axes:
    """Plot the smoothed index with its 95% confidence band, and the yearly values.

    Years of significant increase or decrease are highlighted.

    Args:
        result: The result of `trends` for one species, or a multi-species `Indicator`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    return draw_chart(charts.build_smoothed_index_chart(result), ax)


@_require_trends
def imputed_share(result: Trends, /, ax: Axes | None = None) -> Axes:
    """Plot the fraction of each year's total that was imputed.

    Args:
        result: The result of `trends` for one species.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    return draw_chart(charts.build_imputed_fraction_chart(result), ax)


@_require_trends
def visits(result: Trends, /, ax: Axes | None = None) -> Axes:
    """Plot which counts are observed and which are missing, with the most visited sites first.

    With more than 400 sites, each row of the image averages several sites.

    Args:
        result: The result of `trends` for one species.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    return draw_chart(charts.build_visits_chart(result), ax)


@_require_trends
def covariate_effects(result: Trends, /, ax: Axes | None = None, *, most: int = 20) -> Axes:
    """Plot the covariate effects per standard deviation, with 95% confidence intervals.

    Args:
        result: The result of `trends` for one species, fitted with covariates.
        ax: The axes to draw on. By default, those of a new figure.
        most: The maximum number of effects. Those with the largest absolute z-scores are plotted.

    Returns:
        The axes.
    """
    return draw_chart(charts.build_covariate_effects_chart(result, most), ax)


@require_result("slopes", "the trends of many species")
def species_slopes(results: SpeciesTrends, /, ax: Axes | None = None, *, most: int = 60) -> Axes:
    """Plot each species' change per year, with its 95% confidence interval.

    Args:
        results: The result of `trends` for several species.
        ax: The axes to draw on. By default, those of a new figure.
        most: The maximum number of species. Those with the largest absolute z-scores are plotted.

    Returns:
        The axes.
    """
    return draw_chart(charts.build_species_slopes_chart(results, most), ax)


@_require_trends
def departures(result: Trends, /, ax: Axes | None = None, *, most: int = 5) -> Axes:
    """Plot the sites that deviate most from the common trend, as ratios of counts to that trend.

    Args:
        result: The result of `trends` for one species.
        ax: The axes to draw on. By default, those of a new figure.
        most: The number of sites, taken in descending order of scaled deviance.

    Returns:
        The axes.
    """
    return draw_chart(charts.build_site_deviation_chart(result, most), ax)


@_require_trends
def held_out_errors(result: Trends, /, ax: Axes | None = None) -> Axes:
    """Plot the held-out deviance of the model, of the site + year model and of the site mean.

    Args:
        result: The result of `trends` for one species, with `model` "state-space" or "loris".
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    if result.validation is None:
        raise InputError(
            "No counts were held out for validation. That needs model='state-space' or "
            "model='loris', some non-zero counts, and sites that were visited at least twice."
        )
    ax = ensure_axes(ax, height=1.7)
    deviances = result.validation["deviance"][::-1]
    colours = [COLOURS.muted, COLOURS.muted, COLOURS.main]
    bars = ax.barh(deviances.index, deviances, height=0.6, color=colours)
    ax.bar_label(bars, fmt="{:,.4g}", padding=3, fontsize=9)
    ax.set_xlabel("Mean Poisson deviance of held-out counts (lower is better)")
    ax.margins(x=0.08)
    ax.grid(False)
    return ax
