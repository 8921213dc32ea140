"""Charts of the diagnostics of an imputation."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from rankframe.plot.charts.marks import (
    COLOURS,
    Band,
    Chart,
    Heatmap,
    Line,
    Scale,
    build_markers,
    build_vertical_reference,
)

if TYPE_CHECKING:
    from rankframe.impute.diagnostics import Diagnostics

HISTOGRAM_BIN_COUNT = 20
# Values beyond these quantiles are counted in the outermost bins.
HISTOGRAM_RANGE_QUANTILES = (0.002, 0.998)
MAX_CATEGORIES = 8
MAX_HELD_OUT_COLUMNS = 40
# Larger relative errors are drawn at this value.
MAX_RELATIVE_ERROR = 1.5
NOMINAL_COVERAGE = 0.9


def format_column_label(label: Hashable) -> str:
    parts = label if isinstance(label, tuple) else [label]
    return " ".join(f"{part:g}" if isinstance(part, float) else str(part) for part in parts)


def _build_top_down_scale(labels: Iterable[Hashable]) -> Scale:
    return Scale.from_categories([format_column_label(label) for label in labels][::-1])


def _compute_chart_height(row_count: int) -> float:
    return 1.1 + 0.19 * row_count


def build_missingness_chart(diagnostics: Diagnostics) -> Chart:
    """Chart the missingness mask, with rows of the same pattern next to each other.

    The column with the most missing values is the primary sort key.
    """
    missing_mask = diagnostics.observed.isna().to_numpy().T
    column_order = np.argsort(missing_mask.sum(axis=1), kind="stable")
    row_order = np.lexsort(missing_mask[column_order])
    return Chart(
        [Heatmap(missing_mask[:, row_order].astype(float), COLOURS.accent)],
        Scale(0, 1, "Rows, sorted by their pattern of missing values", "percent"),
        _build_top_down_scale(diagnostics.observed.columns),
        _compute_chart_height(len(missing_mask)),
    )


def find_imputed_columns(diagnostics: Diagnostics) -> dict[int, Hashable]:
    """Return the labels, by column index, of the columns with both observed and imputed values."""
    has_observed = diagnostics.observed.count().to_numpy() > 0
    has_imputed = diagnostics.drawn.count().to_numpy() > 0
    return {
        int(index): diagnostics.drawn.columns[index]
        for index in np.flatnonzero(has_observed & has_imputed)
    }


def build_distribution_chart(diagnostics: Diagnostics, column_index: int) -> Chart:
    """Chart the distributions of the observed and the multiply imputed values of one column."""
    observed = diagnostics.observed.iloc[:, column_index].dropna()
    imputed = diagnostics.drawn.iloc[:, column_index].dropna()
    if isinstance(observed.dtype, pd.CategoricalDtype):
        return _build_frequency_chart(observed, imputed)
    return _build_histogram_chart(observed, imputed)


def _build_histogram_chart(observed: pd.Series, imputed: pd.Series) -> Chart:
    low, high = np.quantile(np.r_[observed, imputed], HISTOGRAM_RANGE_QUANTILES, method="nearest")
    if (observed % 1).any():
        edges = np.linspace(low, high if high > low else low + 1, HISTOGRAM_BIN_COUNT + 1)
    else:
        # Every bin must cover the same number of integers.
        bin_width = np.ceil((high - low + 1) / HISTOGRAM_BIN_COUNT)
        edges = np.arange(low - 0.5, high + bin_width, bin_width)

    def compute_step_heights(values: pd.Series) -> np.ndarray:
        counts, _ = np.histogram(values.clip(low, high), edges)
        return counts.repeat(2) / len(values)

    x = edges.repeat(2)[1:-1]
    observed_heights = compute_step_heights(observed)
    imputed_heights = compute_step_heights(imputed)
    marks = (
        Band(x, np.zeros_like(x), observed_heights, label="observed"),
        Line(x, imputed_heights, COLOURS.accent, "imputed"),
    )
    max_height = max(observed_heights.max(), imputed_heights.max())
    return Chart(marks, Scale(x[0], x[-1]), Scale(0, 1.05 * max_height, tick_format="percent"))


def _build_frequency_chart(observed: pd.Series, imputed: pd.Series) -> Chart:
    frequencies = pd.concat(
        [values.value_counts(normalize=True, sort=False) for values in (observed, imputed)], axis=1
    )
    ranks = frequencies.sum(axis=1).rank(method="first", ascending=False)
    frequencies = frequencies[ranks <= MAX_CATEGORIES]
    observed_frequencies, imputed_frequencies = frequencies.to_numpy().T
    y = np.arange(len(frequencies))[::-1]
    marks = (
        build_markers(observed_frequencies, y, COLOURS.band, "observed", size=12),
        build_markers(imputed_frequencies, y, COLOURS.accent, "imputed", size=6),
    )
    x_scale = Scale(0, 1.1 * frequencies.to_numpy().max(), tick_format="percent")
    return Chart(marks, x_scale, _build_top_down_scale(frequencies.index))


def build_held_out_chart(diagnostics: Diagnostics) -> Chart:
    """Chart the relative error and the coverage of the columns with the most held-out values."""
    scores = diagnostics.held_out.nlargest(MAX_HELD_OUT_COLUMNS, "cells").sort_values("error")
    errors = scores["error"].to_numpy().clip(max=MAX_RELATIVE_ERROR)
    coverages = scores["coverage"].to_numpy()
    y = np.arange(len(scores))[::-1]
    y_scale = _build_top_down_scale(scores.index)
    marks = (
        build_vertical_reference(NOMINAL_COVERAGE, y_scale),
        build_vertical_reference(1, y_scale),
        build_markers(errors, y, COLOURS.main, "error, relative to mean imputation", size=6),
        build_markers(
            coverages, y, COLOURS.accent, "coverage of 90% intervals", size=6, is_hollow=True
        ),
    )
    x_scale = Scale(0, np.fmax.reduce(errors, initial=1) + 0.05, tick_format="percent")
    return Chart(marks, x_scale, y_scale, _compute_chart_height(len(scores)))
