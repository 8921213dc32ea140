"""Plots of results. Each takes an optional `ax` and returns the `Axes` that it drew on."""

from typing import TYPE_CHECKING, Any

from rankframe._utils.lazy_imports import import_attribute

if TYPE_CHECKING:
    from rankframe.plot.charts.marks import COLOURS as COLOURS, PALETTE as PALETTE
    from rankframe.plot.imputation import (
        held_out as held_out,
        holes as holes,
        observed_and_drawn as observed_and_drawn,
    )
    from rankframe.plot.interaction import biplot as biplot, singular_values as singular_values
    from rankframe.plot.main_effects import effects as effects
    from rankframe.plot.monitoring import (
        covariate_effects as covariate_effects,
        departures as departures,
        held_out_errors as held_out_errors,
        imputed_share as imputed_share,
        index as index,
        smooth as smooth,
        species_slopes as species_slopes,
        totals as totals,
        visits as visits,
    )
    from rankframe.plot.regression import (
        regression_coefficients as regression_coefficients,
        regression_comparison as regression_comparison,
        regression_path as regression_path,
        regression_spectrum as regression_spectrum,
    )
    from rankframe.plot.tuning import validation_curve as validation_curve

# Names are imported on first use, because reports import `plot.charts` without Matplotlib.
_DEFINING_MODULES = {
    "COLOURS": "charts.marks",
    "PALETTE": "charts.marks",
    "held_out": "imputation",
    "holes": "imputation",
    "observed_and_drawn": "imputation",
    "biplot": "interaction",
    "singular_values": "interaction",
    "validation_curve": "tuning",
    "effects": "main_effects",
    "covariate_effects": "monitoring",
    "departures": "monitoring",
    "held_out_errors": "monitoring",
    "imputed_share": "monitoring",
    "index": "monitoring",
    "smooth": "monitoring",
    "species_slopes": "monitoring",
    "totals": "monitoring",
    "visits": "monitoring",
    "regression_coefficients": "regression",
    "regression_comparison": "regression",
    "regression_path": "regression",
    "regression_spectrum": "regression",
}
__all__ = [*_DEFINING_MODULES]


def __getattr__(name: str) -> Any:
    return import_attribute(__name__, name, _DEFINING_MODULES)


def __dir__() -> list[str]:
    return sorted(__all__)
