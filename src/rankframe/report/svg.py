"""The SVG renderer of chart specifications.

Marks are drawn in a square view box that stretches to the width of the page. Ticks are positioned
in percent outside it, so the chart's height and text keep their size at any width.
"""

import base64
import io
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from rankframe._linalg.arrays import Array
from rankframe.plot.charts.marks import BAR_WIDTH, Band, Bars, Chart, Heatmap, Line, Mark, Scale

VIEW_BOX_SIZE = 1000
PIXELS_PER_POINT = 4 / 3
PIXELS_PER_Y_TICK = 36
HOLLOW_MARKER_BORDER_PIXELS = 1.5
HEATMAP_BACKGROUND = "#f3f5f7"

type LegendSymbol = Literal["area", "line", "dashes", "dot", "hollow"]
"""A CSS class in `base.html`."""


class SvgPath(NamedTuple):
    data: str
    colour: str
    stroke_width: float = 0
    """In pixels. A path with a width of 0 is filled."""
    is_dashed: bool = False


class Tick(NamedTuple):
    percent: float
    """The distance from the low end of the axis."""
    label: str


class LegendEntry(NamedTuple):
    symbol: LegendSymbol
    colour: str
    label: str


class SvgLayout(NamedTuple):
    """The input of the macro `render_chart`."""

    height: int
    """In pixels."""
    paths: list[SvgPath]
    images: list[str]
    """Base64-encoded PNG files."""
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    y_label_length: int
    """The length of the longest tick label, in characters."""
    legend: list[LegendEntry]
    view_box_size: int = VIEW_BOX_SIZE


def build_svg_layout(chart: Chart, height: int, max_x_ticks: int) -> SvgLayout:
    y_ticks = []
    if not chart.y.categories:
        y_ticks = _compute_ticks(chart.y, max(height // PIXELS_PER_Y_TICK, 3))
    return SvgLayout(
        height=height,
        paths=[path for mark in chart.marks for path in _iter_paths(mark, chart)],
        images=[_encode_heatmap(mark) for mark in chart.marks if isinstance(mark, Heatmap)],
        x_ticks=_compute_ticks(chart.x, max_x_ticks),
        y_ticks=y_ticks,
        y_label_length=max((len(tick.label) for tick in y_ticks), default=0),
        legend=[
            LegendEntry(_select_legend_symbol(mark), mark.colour, mark.label)
            for mark in chart.marks
            if mark.label
        ],
    )


def _iter_paths(mark: Mark, chart: Chart) -> Iterator[SvgPath]:
    match mark:
        case Bars():
            # Each bar is a band with two vertices, followed by NaN.
            x = np.add.outer(mark.x, np.array([-0.5, 0.5, np.nan]) * BAR_WIDTH).ravel()
            yield _build_band_path(Band(x, np.zeros_like(x), mark.y.repeat(3), mark.colour), chart)
        case Band():
            yield _build_band_path(mark, chart)
        case Line():
            yield from _iter_line_paths(mark, chart)


def _build_band_path(band: Band, chart: Chart) -> SvgPath:
    # Both edges must have their gaps at the same x.
    x = np.where(np.isnan(band.lower) | np.isnan(band.upper), np.nan, band.x)
    lower_segments = _split_into_segments(x, band.lower, chart)
    upper_segments = _split_into_segments(x, band.upper, chart)
    polygons = [
        f"M{' '.join(lower + upper[::-1])}z"
        for lower, upper in zip(lower_segments, upper_segments, strict=True)
    ]
    return SvgPath("".join(polygons), band.colour)


def _iter_line_paths(line: Line, chart: Chart) -> Iterator[SvgPath]:
    segments = _split_into_segments(line.x, line.y, chart)
    if line.width:
        data = "".join(f"M{' '.join(segment)}" for segment in segments)
        yield SvgPath(data, line.colour, line.width * PIXELS_PER_POINT, line.is_dashed)
    if line.marker_size:
        # Unlike a circle, the round cap of a zero-length line stays round when it is stretched.
        data = "".join(f"M{point}h0" for segment in segments for point in segment)
        diameter = line.marker_size * PIXELS_PER_POINT
        yield SvgPath(data, line.colour, diameter)
        if line.has_hollow_markers:
            yield SvgPath(data, "#fff", diameter - 2 * HOLLOW_MARKER_BORDER_PIXELS)


def _split_into_segments(x: Array, y: Array, chart: Chart) -> list[list[str]]:
    """Format points as "x,y" in the view box, split at NaN and without duplicates."""
    segments: list[list[str]] = [[]]
    view_xs = _to_view_box(x, chart.x).tolist()
    view_ys = _to_view_box(y, chart.y).tolist()
    for view_x, view_y in zip(view_xs, view_ys, strict=True):
        if math.isnan(view_x) or math.isnan(view_y):
            segments.append([])
        else:
            # The y axis of SVG points down.
            segments[-1].append(f"{view_x:.0f},{VIEW_BOX_SIZE - view_y:.0f}")
    return [list(dict.fromkeys(segment)) for segment in segments if segment]


def _to_view_box(values: Array, scale: Scale) -> Array:
    offsets = np.asarray(values, float) - scale.low
    return np.clip(VIEW_BOX_SIZE * offsets / (scale.high - scale.low), 0, VIEW_BOX_SIZE)


def _encode_heatmap(heatmap: Heatmap) -> str:
    from PIL import Image, ImageOps

    greyscale = Image.fromarray((255 * heatmap.values).astype(np.uint8))
    buffer = io.BytesIO()
    ImageOps.colorize(greyscale, HEATMAP_BACKGROUND, heatmap.colour).save(buffer, "png")
    return base64.b64encode(buffer.getvalue()).decode()


def _compute_ticks(scale: Scale, max_count: int) -> list[Tick]:
    """Put ticks at the multiples of 1, 2 or 5 times a power of 10."""
    low, high = sorted(scale.limits)
    min_step = (high - low) / max_count
    if scale.tick_format == "integer":
        min_step = max(min_step, 1)
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
    # The tolerance keeps a tick at `high` that rounding would drop.
    multiples = range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)
    ticks = []
    for multiple in multiples:
        value = multiple * step
        percent = round(100 * (value - scale.low) / (scale.high - scale.low), 1)
        ticks.append(Tick(percent, _format_tick(value, scale)))
    return ticks


def _format_tick(value: float, scale: Scale) -> str:
    if scale.tick_format == "integer":
        return f"{value:.0f}"
    if scale.tick_format == "percent":
        return f"{100 * value:,.10g}%"
    return f"{value:,.10g}"


def _select_legend_symbol(mark: Mark) -> LegendSymbol:
    if not isinstance(mark, Line):
        return "area"
    if mark.has_hollow_markers:
        return "hollow"
    if mark.is_dashed:
        return "dashes"
    return "line" if mark.width else "dot"
