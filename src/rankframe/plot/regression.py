"""Plots of multivariate regressions."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from rankframe._linalg.arrays import Array
from rankframe.plot.charts import regression as charts
from rankframe.plot.charts.marks import COLOURS, PALETTE
from rankframe.plot.drawing import draw_chart
from rankframe.plot.style import draw_placeholder, ensure_axes, format_label, set_log_x_axis
from rankframe.plot.validation import require_result

if TYPE_CHECKING:
    from rankframe.regression.base import Regression
    from rankframe.regression.comparison import RegressionComparison
    from rankframe.regression.convex import RegressionPath
    from rankframe.regression.reduced_rank import ReducedRankRegression

MAX_PATH_LINES = 300
MAX_RESPONSE_LABELS = 30


def _format_names(names: Sequence[Hashable] | Array | None, indices: Iterable[int]) -> list[str]:
    """Variables without names are labelled by their index."""
    return [format_label(index if names is None else names[index]) for index in indices]


@require_result("coefs", "the result of an estimator's path")
def regression_path(
    path: RegressionPath, /, ax: Axes | None = None, *, chosen: float | None = None
) -> Axes:
    """Plot the regularisation path: each predictor's effect as the penalty decreases.

    The effect is the root mean square, over the responses, of the coefficients per standard
    deviation of the predictor. The seven predictors with the largest effects are labelled.

    Args:
        path: The result of an estimator's `path` method.
        ax: The axes to draw on. By default, those of a new figure.
        chosen: A penalty to mark, such as the `penalty_` of a fitted estimator.

    Returns:
        The axes.
    """
    ax = ensure_axes(ax)
    order = np.argsort(path.penalties)
    penalties = path.penalties[order]
    squared_norms = np.einsum("ktp,ktp->kp", path.coefs, path.coefs)[order]
    # Shape (n_penalties, n_predictors).
    effects = np.sqrt(squared_norms / path.coefs.shape[1]) * path.x_scale
    active_count = effects.any(axis=0).sum()
    ranking = np.argsort(-effects.sum(axis=0), kind="stable")[:active_count]
    labelled = ranking[: len(PALETTE)]
    unlabelled = ranking[len(PALETTE) : MAX_PATH_LINES]
    if len(unlabelled):
        ax.plot(penalties, effects[:, unlabelled], color=COLOURS.muted, linewidth=0.6, alpha=0.5)
    lines = []
    for index, colour in zip(labelled, PALETTE, strict=False):
        lines += ax.plot(penalties, effects[:, index], color=colour)
    labels = _format_names(path.feature_names, labelled)
    if chosen is not None:
        lines.append(ax.axvline(chosen, color=COLOURS.ink, linestyle="--", linewidth=1))
        labels.append("chosen penalty")
    ax.set(xlabel="Penalty", ylabel="Effect per standard deviation")
    if penalties[0] > 0:
        set_log_x_axis(ax, penalties[0], penalties[-1])
    ax.invert_xaxis()
    if lines:
        ax.legend(lines, labels, frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


@require_result("projected_singular_values_", "a fitted ReducedRankRegression")
def regression_spectrum(model: ReducedRankRegression, /, ax: Axes | None = None) -> Axes:
    """Plot the singular values of the least-squares fit PY against the noise threshold.

    A pale curve shows the values expected from noise under the Marchenko-Pastur distribution.

    Args:
        model: A fitted `ReducedRankRegression`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    return draw_chart(charts.build_spectrum_chart(model), ax)


@require_result("coef_", "a fitted regression")
def regression_coefficients(
    model: Regression,
    /,
    ax: Axes | None = None,
    *,
    most: int = 25,
    predictors: Sequence[Hashable] | None = None,
) -> Axes:
    """Plot a heat map of the coefficients per standard deviation of each predictor.

    Args:
        model: A fitted regression estimator.
        ax: The axes to draw on. By default, those of a new figure.
        most: The maximum number of predictors. Those with the largest effects are plotted.
        predictors: The names of the predictors to plot. It overrides `most`.

    Returns:
        The axes.
    """
    coefficients = charts.compute_standardized_coefficients(model, most, predictors)
    predictor_count, response_count = coefficients.shape
    ax = ensure_axes(ax, height=1.8 + 0.18 * predictor_count)
    ax.grid(False)
    if not predictor_count:
        return draw_placeholder(ax, "No predictor was selected")
    limit = np.abs(coefficients.to_numpy()).max()
    image = ax.imshow(coefficients, COLOURS.diverging, vmin=-limit, vmax=limit, aspect="auto")
    ax.set_yticks(range(predictor_count), list(map(format_label, coefficients.index)))
    x_ticks = range(0, response_count, math.ceil(response_count / MAX_RESPONSE_LABELS))
    response_labels = _format_names(model.response_names_, x_ticks)
    ax.set_xticks(x_ticks, response_labels, rotation=45, ha="right", rotation_mode="anchor")
    ax.figure.colorbar(image, ax=ax, label="Effect per standard deviation")
    return ax


@require_result("shortlist", "the result of compare_regressions")
def regression_comparison(comparison: RegressionComparison, /, ax: Axes | None = None) -> Axes:
    """Plot each estimator's cross-validated error, plus and minus one standard error.

    Errors are relative to the baseline, which predicts from the means or the confounders alone.

    Args:
        comparison: The result of `compare_regressions`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    return draw_chart(charts.build_comparison_chart(comparison), ax)
