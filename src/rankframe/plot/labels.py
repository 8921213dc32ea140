"""Labels of the columns of a fitted `Loris`, and their placement next to points."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from rankframe.plot.style import format_label

if TYPE_CHECKING:
    from rankframe.loris.estimator import Loris

# For these categories, the column's name alone implies the sign of an effect.
IMPLICIT_SUCCESS_CATEGORIES = ("1", "1.0", "true", "yes")


class PointLabels(NamedTuple):
    points: pd.DataFrame
    """Columns `x` and `y`, indexed by label, in descending order of priority."""
    colour: str


def append_success_categories(model: Loris, labels: Iterable[Hashable]) -> pd.Index:
    """Append the modelled category to the labels of binary columns, as in `sex=M`."""
    replacements = {
        column: f"{column}={category:g}" if isinstance(category, float) else f"{column}={category}"
        for column, category in model.columns_["success"].dropna().items()
        if str(category).lower() not in IMPLICIT_SUCCESS_CATEGORIES
    }
    return pd.Index([replacements.get(label, label) for label in labels], tupleize_cols=False)


def label_points(ax: Axes, label_groups: Iterable[PointLabels]) -> None:
    """Label points greedily, in order. A label that fits at no corner of its point is omitted."""
    figure: Any = ax.figure
    # The extents of text are valid only after the layout has been computed.
    figure.draw_without_rendering()
    axes_box = ax.get_window_extent()
    occupied_boxes: list[Bbox] = []
    for points, colour in label_groups:
        for label, (x, y) in zip(points.index, points.to_numpy(), strict=True):
            text = ax.annotate(
                format_label(label),
                (x, y),
                xytext=(0, 0),
                textcoords="offset points",
                color=colour,
                fontsize=8,
                in_layout=False,
                zorder=5,
            )
            for x_sign, y_sign in _list_corners(x, y):
                text.set(
                    position=(3 * x_sign, 2 * y_sign),
                    ha="left" if x_sign > 0 else "right",
                    va="bottom" if y_sign > 0 else "top",
                )
                box = text.get_window_extent()
                is_inside = axes_box.x0 < box.x0 and box.x1 < axes_box.x1
                if is_inside and not box.count_overlaps(occupied_boxes):
                    occupied_boxes.append(box)
                    break
            else:
                text.remove()


def _list_corners(x: float, y: float) -> list[tuple[int, int]]:
    """List the signs of the four diagonal offsets, starting with the one away from the origin."""
    x_sign = 1 if x >= 0 else -1
    y_sign = 1 if y >= 0 else -1
    return [(x_sign, y_sign), (x_sign, -y_sign), (-x_sign, y_sign), (-x_sign, -y_sign)]
