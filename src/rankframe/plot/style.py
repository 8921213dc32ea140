"""Axes, labels and styles shared by the plots. Matplotlib's global settings are never changed."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from rankframe.plot.charts.marks import COLOURS, PALETTE

# In inches.
FIGURE_WIDTH = 7.5
DEFAULT_FIGURE_HEIGHT = 4.0
DEFAULT_FIGURE_SIZE = (FIGURE_WIDTH, DEFAULT_FIGURE_HEIGHT)
# A logarithmic axis with a larger ratio of its limits has ticks only at powers of 10.
MAX_RATIO_FOR_DENSE_TICKS = 300


def ensure_axes(ax: Axes | None = None, height: float = DEFAULT_FIGURE_HEIGHT) -> Axes:
    """Return `ax` unchanged, or styled axes on a new pyplot figure, which notebooks display."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(FIGURE_WIDTH, height), layout="constrained")
    return apply_style(figure.add_subplot())


def create_detached_axes(size: tuple[float, float] = DEFAULT_FIGURE_SIZE) -> Axes:
    """Create styled axes on a figure that pyplot does not manage, for reports and threads."""
    return apply_style(Figure(figsize=size, layout="constrained").add_subplot())


def apply_style(ax: Axes) -> Axes:
    ax.set_prop_cycle(color=PALETTE)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(COLOURS.muted)
    ax.tick_params(color=COLOURS.muted, labelcolor=COLOURS.ink, labelsize=9)
    ax.grid(axis="y", color=COLOURS.grid)
    ax.set_axisbelow(True)
    return ax


def escape_label(label: object) -> str:
    """Escape dollar signs, so that Matplotlib does not parse `$x$` as mathtext."""
    return str(label).replace("$", r"\$")


def format_label(label: object, max_length: int = 30) -> str:
    """Truncate and escape a label from the user's data. A tuple is joined with spaces."""
    text = " ".join(map(str, label)) if isinstance(label, tuple) else str(label)
    if len(text) > max_length:
        text = f"{text[:max_length]}…"
    return escape_label(text)


def format_legend_label(label: object) -> str:
    # Matplotlib omits a label that starts with an underscore from the legend.
    return f" {format_label(label)}"


def add_top_legend(ax: Axes, column_count: int) -> None:
    ax.legend(
        frameon=False, fontsize=9, ncols=column_count, loc="lower center", bbox_to_anchor=(0.5, 1)
    )


def draw_placeholder(ax: Axes, message: str) -> Axes:
    """Replace the plot by a message that says why there is nothing to draw."""
    ax.text(0.5, 0.5, message, ha="center", transform=ax.transAxes)
    ax.set_axis_off()
    return ax


def set_log_x_axis(ax: Axes, min_value: float, max_value: float) -> None:
    """Make the x axis logarithmic, with tick labels in decimal notation."""
    is_wide = max_value > MAX_RATIO_FOR_DENSE_TICKS * min_value
    ax.set_xscale("log")
    ax.xaxis.set_major_locator(LogLocator(subs=(1,) if is_wide else (1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
