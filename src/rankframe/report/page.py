"""Rendering of self-contained HTML pages, and of the figures, charts and tables in them.

A report is a template in `templates/` that extends `base.html` and defines its block `content`.
Templates can call `render_figure`, `render_chart`, `render_table` and the filter `format_number`.
All other values are escaped.
"""

import base64
import hashlib
import io
import warnings
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rankframe import __version__
from rankframe.plot.charts.marks import Chart
from rankframe.report.number_format import (
    MISSING_VALUE_TEXT,
    format_number,
    select_column_formatter,
)
from rankframe.report.svg import build_svg_layout

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Figures are rasterised at a higher resolution than they are displayed, to stay sharp when zoomed.
RASTER_DPI = 160
DISPLAY_DPI = 104
# The height of a chart's plot area in pixels, from the height of the whole chart in inches.
CHART_PIXELS_PER_INCH = 90
CHART_MARGIN_PIXELS = 60

type ColumnKind = Literal["label", "number", "text"]


class TableColumn(NamedTuple):
    heading: str
    kind: ColumnKind
    cells: list[str]


def render_page(
    template_name: str, *, title: str, subtitle: str = "", model_label: str = "", **context: Any
) -> str:
    """Render a template. The header shows `title`, followed by `subtitle` and `model_label`."""
    template = _get_environment().get_template(template_name)
    return template.render(title=title, subtitle=subtitle, model_label=model_label, **context)


def render_figure(artist: Figure | Axes, alt_text: str, caption: str = "") -> Markup:
    """Embed a Matplotlib figure, or the figure of some axes, as a PNG image.

    Unlike SVG, its size does not grow with the data, and no label can become markup.
    """
    figure: Any = artist.figure
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # A label in a script that the font lacks is still readable in the page's tables.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format="png", dpi=RASTER_DPI, metadata={"Software": None})
    png_base64 = base64.b64encode(buffer.getvalue()).decode()
    width = round(figure.get_figwidth() * DISPLAY_DPI)
    return _get_macros().render_figure(png_base64, width, alt_text, caption)


def render_chart(
    chart: Chart, alt_text: str, caption: str = "", *, compact_height: int | None = None
) -> Markup:
    """Embed a chart as SVG. With a `compact_height` in pixels, it has no legend and no y label."""
    if compact_height is None:
        height = round(CHART_PIXELS_PER_INCH * chart.height) - CHART_MARGIN_PIXELS
        layout = build_svg_layout(chart, height, max_x_ticks=7)
    else:
        layout = build_svg_layout(chart, compact_height, max_x_ticks=4)
    is_compact = compact_height is not None
    return _get_macros().render_chart(chart, layout, alt_text, caption, is_compact)


def render_table(
    frame: pd.DataFrame,
    caption: str = "",
    *,
    formats: Mapping[str, str] | None = None,
    index: bool | None = None,
    max_rows: int = 200,
) -> Markup:
    """Render a frame as an HTML table.

    Args:
        frame: The table.
        caption: Text above the table.
        formats: A format specification such as ".0%", by column name.
        index: Whether to show the index. By default it is shown unless it is unnamed integers.
        max_rows: Further rows are replaced by a note that gives their number.
    """
    if index is None:
        index = frame.index.name is not None or frame.index.dtype.kind not in "iu"
    row_labels = frame.index[:max_rows]
    columns = []
    if index:
        for level in map(row_labels.get_level_values, range(row_labels.nlevels)):
            columns.append(_format_column(level.name, level, str, "label"))
    formats = formats or {}
    for name, column in frame.items():
        values = column.array[:max_rows]
        is_numeric = column.dtype.kind in "iuf"
        formatter: Callable[[object], str] = format_number
        if name in formats:
            formatter = f"{{:{formats[name]}}}".format
        elif is_numeric:
            formatter = select_column_formatter(values.to_numpy(float, na_value=np.nan))
        columns.append(_format_column(name, values, formatter, "number" if is_numeric else "text"))
    return _get_macros().render_table(columns, len(row_labels), len(frame), caption)


def _format_column(
    name: Hashable,
    values: pd.Index | pd.api.extensions.ExtensionArray,
    formatter: Callable[[object], str],
    kind: ColumnKind,
) -> TableColumn:
    cells = [
        MISSING_VALUE_TEXT if is_missing else formatter(value)
        for value, is_missing in zip(values.tolist(), pd.isna(values).tolist(), strict=True)
    ]
    return TableColumn("" if name is None else str(name), kind, cells)


def _get_macros() -> Any:
    return _get_environment().get_template("components.html").module


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("rankframe.report"),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sort_script = (resources.files("rankframe.report") / "templates/sort.js").read_text("utf-8")
    # The page's Content Security Policy allows only the script with this digest.
    sort_script_digest = base64.b64encode(hashlib.sha256(sort_script.encode()).digest()).decode()
    environment.globals.update(
        render_figure=render_figure,
        render_chart=render_chart,
        render_table=render_table,
        version=__version__,
        sort_script=Markup(sort_script),
        sort_script_digest=sort_script_digest,
    )
    environment.filters["format_number"] = format_number
    return environment
