"""The report on a comparison of regressions."""

import math
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from rankframe.plot.charts import regression as charts
from rankframe.report import file_names
from rankframe.report.page import render_page

if TYPE_CHECKING:
    from rankframe.regression.comparison import RegressionComparison
    from rankframe.regression.reduced_rank import ReducedRankRegression

MAX_HEATMAP_PREDICTORS = 25
MAX_HEATMAP_RESPONSES = 30


def get_default_title(comparison: RegressionComparison) -> str:
    return "Multivariate regression"


def build_tables(comparison: RegressionComparison) -> dict[str, pd.DataFrame]:
    """Return the tables by file name."""
    return {
        file_names.COEFFICIENTS: comparison.coefficients(),
        file_names.PREDICTORS: comparison.predictors,
        file_names.COMPARISON: comparison.scores,
    }


def render_report(comparison: RegressionComparison, *, title: str, subtitle: str) -> str:
    shortlist = list(comparison.shortlist.index[:MAX_HEATMAP_PREDICTORS])
    effects = charts.compute_standardized_coefficients(
        comparison.models[comparison.best], MAX_HEATMAP_PREDICTORS, shortlist or None
    )
    response_step = math.ceil(effects.shape[1] / MAX_HEATMAP_RESPONSES)
    effects = effects.iloc[:, ::response_step]
    spectrum_chart = None
    if "reduced-rank" in comparison.models:
        model = cast("ReducedRankRegression", comparison.models["reduced-rank"])
        spectrum_chart = charts.build_spectrum_chart(model)
    return render_page(
        "regression.html",
        title=title,
        subtitle=subtitle,
        model_label=f"Best model: {comparison.best}",
        result=comparison,
        best=comparison.scores.to_dict("records")[0],
        effects=effects,
        # The template divides by it, so it must not be 0.
        max_effect=np.abs(effects.to_numpy()).max(initial=1e-300),
        comparison_chart=charts.build_comparison_chart(comparison),
        spectrum_chart=spectrum_chart,
    )
