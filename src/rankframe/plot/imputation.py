"""Plots of the diagnostics of an imputation."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING

from matplotlib.axes import Axes

from rankframe._utils.messages import format_labels
from rankframe.errors import InputError
from rankframe.plot.charts import imputation as charts
from rankframe.plot.drawing import draw_chart
from rankframe.plot.style import apply_style, draw_placeholder, ensure_axes, format_label
from rankframe.plot.validation import require_fitted_loris

if TYPE_CHECKING:
    from rankframe.loris.estimator import Loris

PANELS_PER_ROW = 3
MAX_PANELS = 24


@require_fitted_loris
def holes(model: Loris, /, ax: Axes | None = None) -> Axes:
    """Plot the pattern of missing values, which shows the columns that are missing together.

    Args:
        model: A fitted `Loris` that still has its training table.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    return draw_chart(charts.build_missingness_chart(model.diagnostics()), ax)


@require_fitted_loris
def held_out(model: Loris, /, ax: Axes | None = None) -> Axes:
    """Plot each column's imputation error and interval coverage on held-out values.

    Args:
        model: A fitted `Loris` that still has its training table.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    return draw_chart(charts.build_held_out_chart(model.diagnostics()), ax)


@require_fitted_loris
def observed_and_drawn(
    model: Loris, /, ax: Axes | None = None, *, column: Hashable | None = None
) -> Axes:
    """Plot the distributions of the observed values and of their multiple imputations.

    Args:
        model: A fitted `Loris` that still has its training table.
        ax: The axes to draw on. By default, those of a new figure.
        column: The column to plot. By default, one panel for each of the first 24 columns with
            missing values.

    Returns:
        The axes. Several panels are its inset axes.
    """
    diagnostics = model.diagnostics()
    imputed_columns = charts.find_imputed_columns(diagnostics)
    column_indices = [
        index for index, label in imputed_columns.items() if column is None or label == column
    ][:MAX_PANELS]
    if column is not None and not column_indices:
        raise InputError(
            f"column={column!r} has no imputed values. "
            f"Choose from {format_labels(imputed_columns.values(), 20)}."
        )
    if not column_indices:
        return draw_placeholder(ensure_axes(ax), "There are no imputed values to show")

    row_count = math.ceil(len(column_indices) / PANELS_PER_ROW)
    ax = ensure_axes(ax, height=1.2 + 1.7 * row_count)
    panels = _create_panels(ax, len(column_indices), row_count)
    for panel, index in zip(panels, column_indices, strict=True):
        draw_chart(charts.build_distribution_chart(diagnostics, index), panel)
        panel.set_title(format_label(imputed_columns[index]), fontsize=9)
        panel.locator_params(axis="x", nbins=3 if len(panels) > 1 else 7)
        if legend := panel.get_legend():
            legend.remove()
    handles, labels = panels[-1].get_legend_handles_labels()
    ax.legend(handles, labels, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    return ax


def _create_panels(ax: Axes, panel_count: int, row_count: int) -> list[Axes]:
    """Divide `ax` into a grid of inset axes. A single panel is `ax` itself."""
    if panel_count == 1:
        return [ax]
    ax.set_axis_off()
    column_count = min(panel_count, PANELS_PER_ROW)
    # The rest of each grid cell is left for the title and the tick labels.
    width = 0.68 / column_count
    height = 0.62 / row_count
    panels = []
    for index in range(panel_count):
        row, column = divmod(index, column_count)
        left = (column + 0.28) / column_count
        bottom = 1 - (row + 0.8) / row_count
        panels.append(apply_style(ax.inset_axes((left, bottom, width, height))))
    return panels
