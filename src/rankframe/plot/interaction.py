"""Plots of the low-rank interaction of a fitted `Loris`: its biplot and its scree plot."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from rankframe._linalg.arrays import Array
from rankframe._utils.labels import require_column
from rankframe.errors import InputError
from rankframe.plot.charts.marks import COLOURS, PALETTE
from rankframe.plot.labels import PointLabels, append_success_categories, label_points
from rankframe.plot.style import add_top_legend, draw_placeholder, ensure_axes, format_legend_label
from rankframe.plot.validation import require_fitted_loris
from rankframe.preprocessing.conversion import load_first_partition

if TYPE_CHECKING:
    from rankframe.loris.estimator import Loris
    from rankframe.preprocessing.dataset import Partition

BIPLOT_HEIGHT = 6.0
MAX_PLOTTED_ROWS = 3000
MAX_LABELLED_ROWS = 30
MAX_ARROWS_PER_KIND = 6
# From this number of rows, markers are smaller and more transparent.
MIN_CROWDED_ROWS = 300
NO_INTERACTION_MESSAGE = "There is no interaction"


class _RowGroup(NamedTuple):
    label: str
    colour: str
    selector: Array | slice
    """Selects the group's rows among the plotted rows."""


@require_fitted_loris
def biplot(
    model: Loris,
    /,
    ax: Axes | None = None,
    *,
    components: tuple[int, int] = (1, 2),
    covariates: bool = True,
    most: int = 30,
    groups: str | ArrayLike | None = None,
) -> Axes:
    """Plot the rows and columns on two components (latent factors) of the interaction.

    If a row and a column lie in the same direction from the origin, their cell is higher than the
    main effects predict. The axis label of a component that is not significant says "within the
    noise".

    Args:
        model: A fitted `Loris`.
        ax: The axes to draw on. By default, those of a new figure.
        components: The components on the x and the y axis, numbered from 1.
        covariates: Whether to draw each covariate's correlations with the components as an arrow.
            The dotted circle marks a correlation of 1.
        most: The maximum number of columns to label, starting with the farthest from the origin.
            Labels that would overlap are omitted.
        groups: What to colour the rows by: the name of a column, of a row covariate or of the row
            groups, or one value per row. By default the fit's first `row_groups`, if it has at
            most seven categories.

    Returns:
        The axes.
    """
    interaction = model.interaction_
    indices = np.array(components) - 1
    if indices.min() < 0 or indices.max() >= max(interaction.rank, 2):
        raise InputError(
            f"components must lie between 1 and the rank, {interaction.rank}; got {components}."
        )
    ax = ensure_axes(ax, BIPLOT_HEIGHT)
    if not interaction.rank:
        return draw_placeholder(ax, NO_INTERACTION_MESSAGE)

    values = np.r_[interaction.singular_values, 0][indices]
    # Each side gets the square root of the singular values, so that the inner products of rows and
    # columns are proportional to the interaction.
    columns = _select_components(interaction.column_loadings, indices) * np.sqrt(values)
    columns = _scale_to_unit_disc(columns).set_axis(append_success_categories(model, columns.index))
    ax.scatter(
        columns["x"], columns["y"], s=22, marker="^", color=COLOURS.main, label="columns", zorder=3
    )
    labels = [PointLabels(_select_outermost(columns, most), COLOURS.main)]
    if interaction.left is not None:
        scores = _select_components(_subsample_rows(interaction.row_scores), indices)
        rows = _scale_to_unit_disc(scores / np.sqrt(np.where(values, values, 1)))
        _draw_rows(ax, rows, _build_row_groups(model, groups))
        if len(rows) <= MAX_LABELLED_ROWS:
            labels.append(PointLabels(_select_outermost(rows, most), COLOURS.ink))
    if covariates:
        correlations = _select_components(model.axis_correlations(), indices)
        labels = _draw_covariate_arrows(ax, correlations) + labels
    _configure_biplot_axes(ax, model, indices, values)
    label_points(ax, labels)
    return ax


def _select_components(frame: pd.DataFrame, indices: Array) -> pd.DataFrame:
    """Return two components as the columns `x` and `y`. At rank 1, the second component is 0."""
    padded = np.c_[frame, np.zeros(len(frame))]
    return pd.DataFrame(padded[:, indices], frame.index, ["x", "y"])


def _subsample_rows(table: Any) -> pd.DataFrame:
    """Return evenly spaced rows of a table, or of the first partition of a Dask table."""
    frame = pd.DataFrame(load_first_partition(table))
    step = max(math.ceil(len(frame) / MAX_PLOTTED_ROWS), 1)
    return frame.iloc[::step]


def _compute_norms(points: pd.DataFrame) -> Array:
    return np.hypot(*points.to_numpy().T)


def _scale_to_unit_disc(points: pd.DataFrame) -> pd.DataFrame:
    return points / (_compute_norms(points).max() or 1)


def _select_outermost(points: pd.DataFrame, count: int) -> pd.DataFrame:
    return points.iloc[np.argsort(-_compute_norms(points), kind="stable")[:count]]


def _count_significant_components(model: Loris) -> int:
    """A stripped model cannot estimate the noise, so all its components count."""
    return model.rank_ if model.dataset_ is None else model.clear_rank()


def _build_row_groups(model: Loris, groups: str | ArrayLike | None) -> list[_RowGroup]:
    """Assign a colour to each of the most frequent groups, and one to all remaining rows."""
    partition = model.dataset_.partition
    if groups is None and partition is not None and partition.groups is not None:
        first_grouping = partition.groups.iloc[:, 0]
        if first_grouping.nunique() <= len(PALETTE):
            groups = first_grouping
    if groups is None:
        return [_RowGroup("rows", COLOURS.muted, slice(None))]
    if partition is None:
        raise InputError("groups needs a table in memory, but the model was fitted with Dask.")
    row_values = _resolve_group_values(groups, partition)
    if np.shape(row_values) != (model.n_rows_,):
        raise InputError(
            f"groups must have a value for each of the {model.n_rows_:,} rows; "
            f"got shape {np.shape(row_values)}."
        )
    values = _subsample_rows(np.asarray(row_values, object)).iloc[:, 0]
    # The first colour of the palette is that of the columns.
    colours = PALETTE[:0:-1]
    categories = values.value_counts().index[: len(colours)]
    row_groups = [
        _RowGroup(format_legend_label(category), colour, (values == category).to_numpy())
        for category, colour in zip(categories, colours, strict=False)
    ]
    is_remaining = ~values.isin(categories).to_numpy()
    if is_remaining.any():
        row_groups.append(_RowGroup("other rows", COLOURS.muted, is_remaining))
    return row_groups


def _resolve_group_values(groups: str | ArrayLike, partition: Partition) -> ArrayLike:
    """Look up a column by name, or align a series with the rows if it has all their labels."""
    if isinstance(groups, str):
        return _find_row_variable(groups, partition)
    if isinstance(groups, pd.Series) and groups.index.is_unique:
        row_labels = partition.table.index
        if row_labels.isin(groups.index).all():
            return groups.loc[row_labels]
    return groups


def _find_row_variable(name: Hashable, partition: Partition) -> pd.Series:
    frames = [
        source.reset_index(drop=True)
        for source in (partition.groups, partition.row_covariates, partition.table)
        if isinstance(source, pd.DataFrame)
    ]
    variables = pd.concat(frames, axis=1) if frames else pd.DataFrame()
    variables = variables.loc[:, ~variables.columns.duplicated()]
    return variables[require_column(variables, name)]


def _draw_rows(ax: Axes, rows: pd.DataFrame, row_groups: list[_RowGroup]) -> None:
    is_crowded = len(rows) >= MIN_CROWDED_ROWS
    for group in row_groups:
        ax.scatter(
            rows["x"][group.selector],
            rows["y"][group.selector],
            s=5 if is_crowded else 14,
            alpha=0.3 if is_crowded else 0.8,
            linewidth=0,
            color=group.colour,
            label=group.label,
        )


def _draw_covariate_arrows(ax: Axes, correlations: pd.DataFrame) -> list[PointLabels]:
    """Draw the longest arrows of each kind of covariate, and return the labels of their tips."""
    labels = []
    kinds = correlations.groupby("kind")
    for (kind, kind_correlations), colour in zip(kinds, PALETTE[1:], strict=False):
        tips = _select_outermost(kind_correlations.droplevel("kind"), MAX_ARROWS_PER_KIND)
        arrow_style = {"arrowstyle": "->", "color": colour, "shrinkA": 0, "shrinkB": 0}
        for tip in tips.to_numpy():
            ax.annotate("", tip, xytext=(0, 0), arrowprops=arrow_style, zorder=4)
        # Annotations have no legend entry, so an empty line provides one.
        ax.plot([], [], color=colour, linewidth=1, label=f"{kind.removesuffix(' by column')}s")
        labels.append(PointLabels(tips, colour))
    if labels:
        angles = np.linspace(0, 2 * np.pi, 200)
        ax.plot(np.cos(angles), np.sin(angles), ":", color=COLOURS.muted, linewidth=0.8)
    return labels


def _configure_biplot_axes(ax: Axes, model: Loris, indices: Array, values: Array) -> None:
    """`indices` and `values` are the indices and singular values of the two plotted components."""
    variance_fractions = values**2 / (model.interaction_.singular_values**2).sum()
    significant_count = _count_significant_components(model)

    def format_axis_label(index: int, fraction: float) -> str:
        suffix = ", within the noise" if index >= significant_count else ""
        return f"Component {index + 1} ({fraction:.0%} of the interaction{suffix})"

    x_label, y_label = map(format_axis_label, indices, variance_fractions, strict=True)
    ax.set(xlabel=x_label, ylabel=y_label if values[1] else "", xticks=[0], yticks=[0])
    ax.grid(True, color=COLOURS.grid)
    ax.set_aspect("equal", adjustable="datalim")
    ax.margins(0.1)
    add_top_legend(ax, column_count=4)


@require_fitted_loris
def singular_values(model: Loris, /, ax: Axes | None = None) -> Axes:
    """Plot the singular value of each component of the interaction (a scree plot).

    Components that are not significant are grey.

    Args:
        model: A fitted `Loris`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    ax = ensure_axes(ax)
    values = model.interaction_.singular_values
    if not len(values):
        return draw_placeholder(ax, NO_INTERACTION_MESSAGE)
    x = np.arange(1, len(values) + 1)
    is_significant = x <= _count_significant_components(model)
    if is_significant.all():
        ax.bar(x, values, color=COLOURS.main)
    else:
        for mask, colour, label in (
            (is_significant, COLOURS.main, "above the noise"),
            (~is_significant, COLOURS.faint, "within the noise"),
        ):
            ax.bar(x[mask], values[mask], color=colour, label=label)
        ax.legend(frameon=False, fontsize=9)
    ax.set(xlabel="Component", ylabel="Singular value", xlim=(0.3, max(len(values), 5) + 0.7))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
