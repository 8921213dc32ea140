"""The Matplotlib renderer of chart specifications."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from rankframe.plot.charts.marks import BAR_WIDTH, Band, Bars, Chart, Heatmap, Line, Mark, Scale
from rankframe.plot.style import ensure_axes, format_label, format_legend_label

MAX_CATEGORY_LABEL_LENGTH = 45
# Over a smaller range, percentages without decimals would repeat.
MIN_RANGE_FOR_INTEGER_PERCENTS = 0.08


def draw_chart(chart: Chart, ax: Axes | None) -> Axes:
    """Draw a chart. If `ax` already has data, its limits are only ever extended."""
    ax = ensure_axes(ax, chart.height)
    x_limits = chart.x.limits
    y_limits = chart.y.limits
    if ax.has_data():
        x_limits = _merge_limits(ax.get_xlim(), chart.x)
        y_limits = _merge_limits(ax.get_ylim(), chart.y)
    for mark in chart.marks:
        _draw_mark(ax, mark, chart)
    ax.set(xlim=x_limits, xlabel=chart.x.label)
    _set_ticks(ax.xaxis, chart.x)
    ax.set(ylim=y_limits, ylabel=chart.y.label)
    _set_ticks(ax.yaxis, chart.y)
    if any(mark.label for mark in chart.marks):
        ax.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=5,
            frameon=False,
            fontsize=9,
            borderaxespad=0.2,
            columnspacing=1,
            handletextpad=0.3,
        )
    return ax


def _merge_limits(limits: tuple[float, float], scale: Scale) -> tuple[float, float]:
    low, high = limits
    return np.fmin(low, scale.low), np.fmax(high, scale.high)


def _draw_mark(ax: Axes, mark: Mark, chart: Chart) -> None:
    label = format_legend_label(mark.label) if mark.label else None
    match mark:
        case Band():
            ax.fill_between(
                mark.x, mark.lower, mark.upper, color=mark.colour, linewidth=0, label=label
            )
        case Bars():
            ax.bar(mark.x, mark.y, BAR_WIDTH, color=mark.colour, label=label)
        case Line():
            line_style = "--" if mark.is_dashed else "-"
            ax.plot(
                mark.x,
                mark.y,
                color=mark.colour,
                linestyle=line_style if mark.width else "None",
                linewidth=mark.width,
                marker="o" if mark.marker_size else "None",
                markersize=mark.marker_size,
                markerfacecolor="white" if mark.has_hollow_markers else mark.colour,
                label=label,
            )
        case Heatmap():
            ax.imshow(
                mark.values,
                LinearSegmentedColormap.from_list("heatmap", ["white", mark.colour]),
                vmin=0,
                vmax=1,
                aspect="auto",
                interpolation="nearest",
                extent=(*chart.x.limits, *chart.y.limits),
            )
            ax.grid(False)


def _set_ticks(axis: Axis, scale: Scale) -> None:
    if scale.categories:
        centres = np.linspace(scale.low, scale.high, 2 * len(scale.categories) + 1)[1::2]
        labels = [format_label(name, MAX_CATEGORY_LABEL_LENGTH) for name in scale.categories]
        axis.set_ticks(centres, labels)
    elif scale.tick_format == "integer":
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(StrMethodFormatter("{x:.0f}"))
    elif scale.tick_format == "percent":
        is_wide = abs(scale.high - scale.low) > MIN_RANGE_FOR_INTEGER_PERCENTS
        axis.set_major_formatter(PercentFormatter(1, decimals=0 if is_wide else None))
    else:
        axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
