"""The specification of a chart: marks in data coordinates, on an x and a y scale."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from rankframe._linalg.arrays import Array

# As a fraction of one unit of x.
BAR_WIDTH = 0.6


@dataclass(frozen=True)
class Colours:
    """Colours by role, distinguishable under the common kinds of colour blindness.

    Attributes:
        main: Estimates.
        band: Confidence bands.
        accent: Trend lines, thresholds, imputed values and decreases.
        muted: Reference lines and non-significant estimates.
        faint: Background bars.
        rise: Increases.
        grid: Grid lines.
        ink: Text and individual data points.
        diverging: The name of the Matplotlib colour map for signed effects.
    """

    main: str = "#0b6aa2"
    band: str = "#bcdcf0"
    accent: str = "#d55e00"
    muted: str = "#8a949e"
    faint: str = "#c9ced3"
    rise: str = "#009e73"
    grid: str = "#e4e8ec"
    ink: str = "#1f2933"
    diverging: str = "RdBu_r"


COLOURS = Colours()
"""The colours of the plots and reports, by role."""
PALETTE = (COLOURS.main, COLOURS.accent, COLOURS.rise, "#cc79a7", "#e69f00", "#56b4e9", "#6b5b95")
"""The colour cycle for categories."""


class Band(NamedTuple):
    """The area between two curves. NaN in any coordinate leaves a gap."""

    x: Array
    lower: Array
    upper: Array
    colour: str = COLOURS.band
    label: str = ""


class Bars(NamedTuple):
    """Vertical bars from 0."""

    x: Array
    y: Array
    colour: str = COLOURS.faint
    label: str = ""


class Line(NamedTuple):
    """A polyline with optional markers. NaN leaves a gap. Sizes are in points."""

    x: Array
    y: Array
    colour: str = COLOURS.main
    label: str = ""
    width: float = 1.5
    marker_size: float = 0
    is_dashed: bool = False
    has_hollow_markers: bool = False


class Heatmap(NamedTuple):
    """A matrix of values in [0, 1] that covers the plot area, with its first row at the top."""

    values: Array
    colour: str = COLOURS.main
    label: str = ""


type Mark = Band | Bars | Line | Heatmap


class Scale(NamedTuple):
    """One axis. It is reversed if `low` is greater than `high`."""

    low: float
    high: float
    label: str = ""
    tick_format: Literal["number", "integer", "percent"] = "number"
    categories: Sequence[str] = ()
    """Labels of equally high rows, from the bottom up. They replace the numeric ticks."""

    @classmethod
    def from_categories(cls, categories: Iterable[object]) -> Self:
        """Build a scale that has category k at coordinate k."""
        labels = list(map(str, categories))
        return cls(-0.5, max(len(labels), 1) - 0.5, categories=labels)

    @property
    def limits(self) -> tuple[float, float]:
        return self.low, self.high


class Chart(NamedTuple):
    marks: Sequence[Mark]
    x: Scale
    y: Scale
    height: float = 3.2
    """In inches, at a width of 7.5 inches."""


def build_markers(
    x: Array,
    y: Array,
    colour: str = COLOURS.main,
    label: str = "",
    *,
    size: float,
    is_hollow: bool = False,
) -> Line:
    return Line(x, y, colour, label, width=0, marker_size=size, has_hollow_markers=is_hollow)


def build_horizontal_reference(y: float, x_scale: Scale) -> Line:
    return Line(np.array(x_scale.limits), np.full(2, y), COLOURS.muted, width=0.8)


def build_vertical_reference(x: float, y_scale: Scale) -> Line:
    return Line(np.full(2, x), np.array(y_scale.limits), COLOURS.muted, width=0.8)


def build_error_bars(lower: Array, upper: Array, y: Array, colour: str = COLOURS.main) -> Line:
    """Build one horizontal segment from `lower` to `upper` at each `y`."""
    separators = np.full(len(y), np.nan)
    return Line(np.column_stack([lower, upper, separators]).ravel(), y.repeat(3), colour)
