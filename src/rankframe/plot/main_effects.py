"""Plots of the main effects of a fitted `Loris`."""

import math
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from rankframe._linalg.arrays import Array
from rankframe._utils.messages import format_labels
from rankframe.errors import InputError
from rankframe.plot.charts.marks import COLOURS
from rankframe.plot.labels import append_success_categories
from rankframe.plot.style import add_top_legend, draw_placeholder, ensure_axes, format_label
from rankframe.plot.validation import require_fitted_loris
from rankframe.preprocessing.terms import ColumnSpecificSlopeTerm

if TYPE_CHECKING:
    from rankframe.loris.estimator import Loris

MAX_PLOTTED_EFFECTS = 25
MAX_COLUMN_LABELS = 45
# Intervals are cut off at this multiple of the largest estimate, so that one wide interval does
# not compress all the others.
MAX_LIMIT_RATIO = 3
# The colour scale saturates at this quantile of the absolute effects, so that a few extreme effects
# do not make all the others pale.
SATURATION_QUANTILE = 0.97


@require_fitted_loris
def effects(model: Loris, /, ax: Axes | None = None, *, kind: str | None = None) -> Axes:
    """Plot the main effects on the link scale.

    Args:
        model: A fitted `Loris`.
        ax: The axes to draw on. By default, those of a new figure.
        kind: "covariate" for bars of the largest covariate effects with 95% confidence intervals;
            "by_column" or "group" for a heat map of covariates or groups by columns, with a dot
            where the interval excludes 0; or "column" for the column effects. By default the first
            of these that the model has.

    Returns:
        The axes.
    """
    tables = split_effects_by_kind(model)
    if kind is None and not tables:
        return draw_placeholder(ensure_axes(ax), "There are no covariate or group effects")
    kind = kind or next(iter(tables))
    if kind not in tables:
        raise InputError(
            f"The model has no effects of kind={kind!r}. "
            f"Available kinds: {format_labels(tables) or 'none'}."
        )
    table = tables[kind]
    ax = ensure_axes(ax, compute_figure_height(table, kind))
    if kind == "covariate":
        _draw_covariate_effects(ax, table)
    elif kind == "column":
        _draw_column_effects(ax, table)
    else:
        _draw_heatmap(ax, table.assign(column=append_success_categories(model, table["column"])))
    return ax


def join_effect_intervals(model: Loris) -> pd.DataFrame:
    """Return `effects_` with the columns `unshrunk`, `se`, `lower`, `upper` and `scale_factor`.

    The first four are the unpenalised estimate and its confidence interval, or NaN where those are
    unavailable. Dividing them by `scale_factor` puts them on the scale of `standardised`.
    """
    columns = ["effect", "se", "lower", "upper"]
    try:
        intervals = model.effect_intervals()[columns]
    except InputError:
        # The model is stripped, or has too many effects.
        intervals = pd.DataFrame(columns=columns, dtype=float)
    scale_factors = model.imputer_.encoder.effect_metadata["scale_factor"].astype(float)
    table = model.effects_.join(intervals.rename(columns={"effect": "unshrunk"}))
    return table.assign(scale_factor=scale_factors)


def split_effects_by_kind(model: Loris) -> dict[str, pd.DataFrame]:
    """Return the rows of `join_effect_intervals` for each `kind` of plot that the model has."""
    table = join_effect_intervals(model)
    is_penalised = table["standardised"].notna()
    is_per_column = table["column"].notna()
    is_slope = table["kind"] == ColumnSpecificSlopeTerm.kind
    masks = {
        "covariate": is_penalised & ~is_per_column,
        "by_column": is_per_column & is_slope,
        "group": is_per_column & ~is_slope,
    }
    if model.shared_unit_:
        masks["column"] = table["kind"] == "column"
    return {kind: table[mask] for kind, mask in masks.items() if mask.any()}


def sort_by_magnitude(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("standardised", key=abs, ascending=False, kind="stable")


def compute_figure_height(table: pd.DataFrame, kind: str) -> float:
    """Return the height in inches of the plot of one table of `split_effects_by_kind`."""
    if kind == "column":
        return 3.2
    row_count = min(table["name"].nunique(), MAX_PLOTTED_EFFECTS)
    if kind == "covariate":
        return 1.5 + 0.22 * row_count
    return 2.4 + 0.25 * row_count


def _draw_covariate_effects(ax: Axes, table: pd.DataFrame) -> None:
    table = sort_by_magnitude(table)[:MAX_PLOTTED_EFFECTS]
    y = range(len(table))
    penalised = table["standardised"].to_numpy(float)
    intervals = table[["unshrunk", "lower", "upper"]].to_numpy(float)
    unpenalised, lower, upper = intervals.T / table["scale_factor"].to_numpy()
    ax.barh(y, penalised, color=COLOURS.band, label="penalised")
    if np.isfinite(unpenalised).any():
        ax.errorbar(
            unpenalised,
            y,
            xerr=np.abs([lower - unpenalised, upper - unpenalised]),
            fmt="o",
            markersize=4,
            color=COLOURS.main,
            label="unpenalised, with 95% confidence interval",
        )
        add_top_legend(ax, column_count=2)
    ax.set_yticks(y, [format_label(name) for name in table["name"]])
    ax.axvline(0, color=COLOURS.ink, linewidth=0.8)
    max_limit = np.nanmax(np.abs([penalised, lower, upper]))
    max_estimate = np.nanmax(np.abs([penalised, unpenalised]))
    x_limit = 1.1 * min(max_limit, MAX_LIMIT_RATIO * max_estimate) or 1
    ax.set(xlabel="Standardised effect", xlim=(-x_limit, x_limit), ylim=(len(table) - 0.4, -0.6))


def _draw_heatmap(ax: Axes, table: pd.DataFrame) -> None:
    row_codes, row_labels = pd.factorize(table["name"])
    column_codes, column_labels = pd.factorize(table["column"])
    matrix = np.zeros((len(row_labels), len(column_labels)))
    matrix[row_codes, column_codes] = table["standardised"]
    is_significant = np.zeros(matrix.shape, bool)
    is_significant[row_codes, column_codes] = table["lower"] * table["upper"] > 0

    magnitudes = np.abs(matrix)
    row_indices = _select_largest(magnitudes.sum(axis=1), MAX_PLOTTED_EFFECTS)
    column_indices = _select_largest(magnitudes.sum(axis=0), MAX_COLUMN_LABELS)
    selection = np.ix_(row_indices, column_indices)
    if magnitudes.any():
        limit = np.quantile(magnitudes[magnitudes > 0], SATURATION_QUANTILE, method="higher")
    else:
        limit = 1
        ax.set_title("The penalty has set all these effects to 0", fontsize=9, color=COLOURS.muted)
    image = ax.imshow(matrix[selection], COLOURS.diverging, vmin=-limit, vmax=limit, aspect="auto")
    y, x = np.nonzero(is_significant[selection])
    ax.plot(
        x, y, "o", markersize=4, color=COLOURS.ink, markeredgecolor="white", markeredgewidth=0.6
    )
    ax.grid(False)
    ax.set_yticks(range(len(row_indices)), list(map(format_label, row_labels[row_indices])))
    _set_rotated_x_ticks(ax, np.arange(len(column_indices)), column_labels[column_indices])
    extend = "both" if magnitudes.max() > limit else "neither"
    ax.figure.colorbar(image, ax=ax, label="Standardised effect", extend=extend)


def _select_largest(values: Array, count: int) -> Array:
    """Return the indices of the `count` largest values, in ascending order of index."""
    return np.sort(np.argsort(-values, kind="stable")[:count])


def _draw_column_effects(ax: Axes, table: pd.DataFrame) -> None:
    x = np.arange(len(table))
    ax.plot(x, table["effect"].to_numpy(float), "o", markersize=4, color=COLOURS.main)
    step = math.ceil(len(table) / MAX_COLUMN_LABELS)
    _set_rotated_x_ticks(ax, x[::step], table["name"].iloc[::step])
    ax.set_ylabel("Column effect")


def _set_rotated_x_ticks(ax: Axes, x: Array, labels: Iterable[Hashable]) -> None:
    texts = [format_label(label) for label in labels]
    ax.set_xticks(x, texts, rotation=55, ha="right", rotation_mode="anchor", fontsize=8)
