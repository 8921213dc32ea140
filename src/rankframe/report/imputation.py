"""The report on an imputation."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.utils.validation import check_is_fitted

from rankframe._linalg.arrays import Array
from rankframe._utils.labels import is_unnamed_integer_index
from rankframe.plot import main_effects
from rankframe.plot.charts import imputation as charts
from rankframe.plot.charts.marks import Chart
from rankframe.plot.interaction import BIPLOT_HEIGHT, biplot, singular_values
from rankframe.plot.style import FIGURE_WIDTH, create_detached_axes
from rankframe.plot.tuning import validation_curve
from rankframe.report import file_names
from rankframe.report.page import render_page

if TYPE_CHECKING:
    from rankframe.loris.estimator import Loris

SHORT_FIGURE_SIZE = (FIGURE_WIDTH, 3.0)
EFFECT_COLUMNS = ["name", "kind", "effect", "unshrunk", "se", "lower", "upper", "reference"]
COLUMN_HEADINGS = {
    "levels": "categories",
    "missing_share": "missing",
    "success": "modelled category",
    "held_out_error": "held-out error",
    "held_out_coverage": "held-out coverage",
}


class DiagnosticsSection(NamedTuple):
    missingness_chart: Chart
    held_out_chart: Chart
    distribution_charts: list[tuple[str, Chart]]
    """Pairs of a column's label and its chart."""
    mean_error: float | None
    mean_coverage: float | None


def get_default_title(model: Loris) -> str:
    return "Imputation"


def build_tables(model: Loris) -> dict[str, pd.DataFrame]:
    """Return the tables by file name.

    The row scores of a Dask table are omitted, because they are too many for one file.
    """
    check_is_fitted(model)
    interaction = model.interaction_
    tables = {
        file_names.COLUMNS: _ensure_index_name(_build_columns_table(model), "column"),
        file_names.EFFECTS: main_effects.join_effect_intervals(model).drop(columns="scale_factor"),
        file_names.COLUMN_LOADINGS: _ensure_index_name(interaction.column_loadings, "column"),
    }
    if isinstance(scores := interaction.row_scores, pd.DataFrame):
        if is_unnamed_integer_index(scores.index):
            # Rows without labels are numbered from 1.
            scores = scores.set_axis(scores.index + 1)
        tables[file_names.ROW_SCORES] = _ensure_index_name(scores, "row")
    return tables


def render_report(model: Loris, *, title: str, subtitle: str) -> str:
    check_is_fitted(model)
    effect_tables = main_effects.split_effects_by_kind(model)
    figures = _draw_figures(model, effect_tables)
    covariate_effects = None
    if "covariate" in effect_tables:
        covariate_effects = main_effects.sort_by_magnitude(effect_tables["covariate"])
        covariate_effects = _drop_empty_columns(covariate_effects[EFFECT_COLUMNS])
    columns = _build_columns_table(model).drop(columns="explained").rename(columns=COLUMN_HEADINGS)
    return render_page(
        "imputation.html",
        title=title,
        subtitle=subtitle,
        model_label=f"Imputation model: {model.imputation_model_}",
        model=model,
        diagnostics=_build_diagnostics_section(model),
        missing_fraction=columns["missing"].mean(),
        columns=_drop_empty_columns(columns).set_axis(columns.index.to_flat_index()),
        effect_kinds=set(effect_tables),
        covariate_effects=covariate_effects,
        figures=figures,
    )


def _draw_figures(model: Loris, effect_tables: dict[str, pd.DataFrame]) -> dict[str, Axes]:
    """Draw the Matplotlib figures that would not be empty."""
    figures = {}
    for kind, table in effect_tables.items():
        if table["effect"].any() or table["se"].notna().any():
            ax = create_detached_axes(
                (FIGURE_WIDTH, main_effects.compute_figure_height(table, kind))
            )
            figures[kind] = main_effects.effects(model, ax, kind=kind)
    if model.interaction_.rank > 0:
        figures["biplot"] = biplot(model, create_detached_axes((FIGURE_WIDTH, BIPLOT_HEIGHT)))
    if model.interaction_.rank > 1:
        figures["singular_values"] = singular_values(model, create_detached_axes(SHORT_FIGURE_SIZE))
    trials = model.validation_.query("parameter == 'interaction_penalty'")
    if np.isfinite(trials["value"].to_numpy(float)).sum() > 1:
        figures["validation_curve"] = validation_curve(
            model, create_detached_axes(SHORT_FIGURE_SIZE)
        )
    return figures


def _build_columns_table(model: Loris) -> pd.DataFrame:
    """Return `columns_` with the held-out scores, which a stripped model cannot compute."""
    if model.dataset_ is None:
        return model.columns_
    scores = np.full((len(model.columns_), 2), np.nan)
    is_modelled = (model.columns_["family"] != "passthrough").to_numpy()
    scores[is_modelled] = model.diagnostics().held_out[["error", "coverage"]]
    errors, coverages = scores.T
    return model.columns_.assign(held_out_error=errors, held_out_coverage=coverages)


def _build_diagnostics_section(model: Loris) -> DiagnosticsSection | None:
    if model.dataset_ is None:
        return None
    diagnostics = model.diagnostics()
    # Columns are weighted by their missing fraction, or equally if the table is complete.
    weights = model.columns_["missing_share"].dropna().to_numpy()
    if not weights.any():
        weights = np.ones_like(weights)
    distribution_charts = [
        (charts.format_column_label(label), charts.build_distribution_chart(diagnostics, index))
        for index, label in charts.find_imputed_columns(diagnostics).items()
    ]
    return DiagnosticsSection(
        missingness_chart=charts.build_missingness_chart(diagnostics),
        held_out_chart=charts.build_held_out_chart(diagnostics),
        distribution_charts=distribution_charts,
        mean_error=_average_finite_values(diagnostics.held_out["error"].to_numpy(), weights),
        mean_coverage=_average_finite_values(diagnostics.held_out["coverage"].to_numpy(), weights),
    )


def _average_finite_values(values: Array, weights: Array) -> float | None:
    is_finite = np.isfinite(values)
    if not weights[is_finite].any():
        return None
    return np.average(values[is_finite], weights=weights[is_finite])


def _ensure_index_name(frame: pd.DataFrame, default: str) -> pd.DataFrame:
    if frame.index.nlevels > 1:
        return frame
    return frame.rename_axis(frame.index.name or default)


def _drop_empty_columns(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.loc[:, (frame.notna() & (frame != "")).any()]
