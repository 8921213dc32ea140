"""Tables with hidden low-dimensional structure: imputation, trends and regression."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rankframe._utils.lazy_imports import import_attribute

if TYPE_CHECKING:
    from rankframe.errors import DataWarning as DataWarning, InputError as InputError
    from rankframe.impute.pooling import pool as pool
    from rankframe.loris.estimator import Loris as Loris
    from rankframe.loris.objective.families import Family as Family
    from rankframe.monitoring.api import trends as trends
    from rankframe.monitoring.indicator import Indicator as Indicator
    from rankframe.monitoring.results import Trends as Trends
    from rankframe.monitoring.scheme import SpeciesTrends as SpeciesTrends
    from rankframe.preprocessing.cells import Cells as Cells
    from rankframe.preprocessing.terms import Term as Term
    from rankframe.regression.comparison import compare_regressions as compare_regressions
    from rankframe.regression.convex import (
        ConvexSparseLowRankRegression as ConvexSparseLowRankRegression,
        NuclearNormRegression as NuclearNormRegression,
        RegressionPath as RegressionPath,
        RowSparseRegression as RowSparseRegression,
        SparseRegression as SparseRegression,
    )
    from rankframe.regression.exhaustive import (
        ExhaustiveSparseLowRankRegression as ExhaustiveSparseLowRankRegression,
    )
    from rankframe.regression.reduced_rank import (
        LeastSquaresRegression as LeastSquaresRegression,
        ReducedRankRegression as ReducedRankRegression,
    )
    from rankframe.regression.sparse_low_rank import (
        SparseLowRankRegression as SparseLowRankRegression,
    )

__version__ = "0.1.0"

# Names load on first use, so that `import rankframe` and `rankframe --help` stay quick.
_SUBMODULES = ("datasets", "plot", "random_matrix", "report")
_DEFINING_MODULES = {
    "Cells": "preprocessing.cells",
    "DataWarning": "errors",
    "InputError": "errors",
    "compare_regressions": "regression.comparison",
    "Family": "loris.objective.families",
    "Term": "preprocessing.terms",
    "Loris": "loris.estimator",
    "pool": "impute.pooling",
    "Indicator": "monitoring.indicator",
    "SpeciesTrends": "monitoring.scheme",
    "Trends": "monitoring.results",
    "trends": "monitoring.api",
    "ConvexSparseLowRankRegression": "regression.convex",
    "NuclearNormRegression": "regression.convex",
    "RegressionPath": "regression.convex",
    "RowSparseRegression": "regression.convex",
    "SparseRegression": "regression.convex",
    "ExhaustiveSparseLowRankRegression": "regression.exhaustive",
    "LeastSquaresRegression": "regression.reduced_rank",
    "ReducedRankRegression": "regression.reduced_rank",
    "SparseLowRankRegression": "regression.sparse_low_rank",
}
__all__ = [*_DEFINING_MODULES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"rankframe.{name}")
    return import_attribute(__name__, name, _DEFINING_MODULES)


def __dir__() -> list[str]:
    return sorted(__all__)
