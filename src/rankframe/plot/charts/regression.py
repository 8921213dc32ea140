"""Charts of multivariate regressions."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from rankframe.plot.charts.marks import (
    COLOURS,
    Chart,
    Line,
    Scale,
    build_error_bars,
    build_markers,
)
from rankframe.preprocessing.alignment import locate_required_labels

if TYPE_CHECKING:
    from rankframe.regression.base import Regression
    from rankframe.regression.comparison import RegressionComparison
    from rankframe.regression.reduced_rank import ReducedRankRegression

# A model with a larger multiple of the smallest error is drawn at the edge of the chart.
MAX_ERROR_RATIO = 3
# If all errors are smaller, the baseline's error of 1 is left outside the chart.
MIN_ERROR_FOR_BASELINE = 0.5


def build_spectrum_chart(model: ReducedRankRegression) -> Chart:
    """Chart the singular values of PY, the threshold, and the Marchenko-Pastur quantiles."""
    from rankframe.random_matrix import marchenko_pastur

    values = model.projected_singular_values_
    threshold = np.sqrt(model.rank_penalty_)
    rank = int((values > threshold).sum())
    x = np.arange(1, len(values) + 1)
    x_scale = Scale(0.5, max(len(values), 1) + 0.5, "Component", "integer")
    marks = []
    # Removing the signal components reduces both dimensions of the noise matrix by `rank`.
    min_size, max_size = sorted([model.x_rank_ - rank, model.right_factor_.shape[1] - rank])
    if min_size:
        probabilities = (np.arange(min_size) + 0.5) / min_size
        eigenvalues = max_size * marchenko_pastur.isf(probabilities, min_size / max_size)
        noise_values = model.noise_level_ * np.sqrt(eigenvalues)
        marks.append(Line(x[rank:], noise_values, COLOURS.band, "expected from noise", width=4))
    x_limits = np.array(x_scale.limits)
    marks += [
        Line(x_limits, np.full(2, threshold), COLOURS.accent, "threshold", is_dashed=True),
        build_markers(x[:rank], values[:rank], COLOURS.main, "above it", size=6),
        build_markers(x[rank:], values[rank:], COLOURS.ink, "below it", size=3),
    ]
    y_high = 1.05 * values.max(initial=threshold) or 1
    y_scale = Scale(0, y_high, "Singular value of the least-squares fit")
    return Chart(marks, x_scale, y_scale, height=4)


def build_comparison_chart(comparison: RegressionComparison) -> Chart:
    """Chart each model's cross-validated error, plus and minus one standard error."""
    scores = comparison.scores[::-1]
    errors = scores["error"].to_numpy()
    lower = errors - scores["se"].to_numpy()
    upper = errors + scores["se"].to_numpy()
    max_error = min(upper.max(), MAX_ERROR_RATIO * errors.min())
    high = max(max_error, 1) if max_error > MIN_ERROR_FOR_BASELINE else max_error
    low = max(lower.min(), 0)
    # The last two terms keep the range non-empty when all errors are equal, or are all 0.
    margin = 0.03 * (high - low) + 1e-3 * high + 1e-12
    label = f"Held-out squared error (1 = that of {comparison.baseline})"
    x_scale = Scale(min(low, 1) - margin, high + margin, label)
    y_scale = Scale.from_categories(scores.index)
    y = np.arange(len(scores))
    marks = []
    # The SVG renderer would move a line that is out of range to the edge of the chart.
    if x_scale.high >= 1:
        marks.append(Line(np.ones(2), np.array(y_scale.limits), COLOURS.accent, is_dashed=True))
    marks.append(build_error_bars(lower, upper, y))
    marks.append(build_markers(errors.clip(max=max_error), y, size=6))
    return Chart(marks, x_scale, y_scale, height=1.2 + 0.3 * len(y))


def compute_standardized_coefficients(
    model: Regression, max_predictors: int, predictors: Sequence[Hashable] | None = None
) -> pd.DataFrame:
    """Return the coefficients per standard deviation of each predictor, predictors x responses.

    The rows are `predictors`, or by default the `max_predictors` non-zero rows of largest norm.
    """
    coefficients = model.coefficients().iloc[1:] * model.x_scale_[:, None]
    if predictors is not None:
        indices = locate_required_labels(pd.Index(predictors), coefficients.index, "The predictors")
        return coefficients.iloc[indices]
    order = np.argsort(-np.linalg.norm(coefficients, axis=1), kind="stable")
    return coefficients.iloc[order[: min(max_predictors, model.support_.sum())]]
