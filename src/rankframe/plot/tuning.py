"""The plot of the cross-validation of a fitted `Loris`."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from rankframe._utils.messages import format_labels
from rankframe.errors import InputError
from rankframe.plot.charts.marks import COLOURS
from rankframe.plot.style import add_top_legend, ensure_axes, escape_label, set_log_x_axis
from rankframe.plot.validation import require_fitted_loris

if TYPE_CHECKING:
    from rankframe.loris.estimator import Loris


@require_fitted_loris
def validation_curve(
    model: Loris, /, ax: Axes | None = None, *, parameter: str = "interaction_penalty"
) -> Axes:
    """Plot the held-out deviance at each cross-validated value of a hyperparameter.

    For `interaction_penalty`, each point is labelled with the rank of its fit.

    Args:
        model: A fitted `Loris`.
        ax: The axes to draw on. By default, those of a new figure.
        parameter: A name in the `parameter` column of `model.validation_`.

    Returns:
        The axes.
    """
    parameters = model.validation_["parameter"]
    trials = model.validation_[parameters == parameter].sort_values("value")
    if trials.empty:
        raise InputError(
            f"parameter={parameter!r} was not cross-validated. "
            f"Cross-validated parameters: {format_labels(parameters.unique()) or 'none'}."
        )
    trials = trials[np.isfinite(trials["value"])]
    ax = ensure_axes(ax)
    ax.plot(trials["value"], trials["deviance"], "o-", color=COLOURS.main, label="candidates")
    if parameter == "interaction_penalty":
        baseline = model.effects_only_deviance_ or 0
        ax.axhline(baseline, color=COLOURS.muted, linestyle="--", label="main effects only")
        for trial in trials.itertuples():
            ax.annotate(
                f"rank {trial.rank}",
                (trial.value, trial.deviance),
                xytext=(0, 7),
                textcoords="offset points",
                ha="center",
                fontsize=8,
            )
    selected_value = getattr(model, f"{parameter}_") or 0
    if np.isfinite(selected_value):
        deviance = model.held_out_deviance_ or 0
        ax.plot(selected_value, deviance, "D", color=COLOURS.accent, label="selected")
    if len(trials) and trials["value"].min() > 0:
        set_log_x_axis(ax, trials["value"].min(), trials["value"].max())
    ax.set_xlabel(escape_label(parameter.replace("_", " ").capitalize()))
    ax.set_ylabel("Held-out deviance")
    ax.margins(0.08, 0.15)
    add_top_legend(ax, column_count=3)
    return ax
