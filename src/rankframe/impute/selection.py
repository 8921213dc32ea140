"""Selection of the imputation model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from rankframe.impute.chained.model import ChainedModel
from rankframe.impute.convex.model import ConvexModel
from rankframe.impute.factor.model import FactorModel
from rankframe.impute.factor.training import can_fit_factor_model
from rankframe.impute.protocol import ImputationModel, ImputationModelName, Predictor
from rankframe.impute.state_space import StateSpaceModel
from rankframe.loris.model_selection.convex_fit import ConvexFit
from rankframe.preprocessing.encoder import Encoder
from rankframe.preprocessing.schema import Schema

type Refine = Literal["held-out"] | Callable[[ConvexFit], Predictor] | None
"""The `refine` argument of `Loris`, once "auto" is resolved."""

IMPUTATION_MODELS: dict[ImputationModelName, type[ImputationModel]] = {
    "chained": ChainedModel,
    "factor": FactorModel,
    "state-space": StateSpaceModel,
    "convex": ConvexModel,
}
# The chained model trains one model per variable, on all the others. A categorical variable has one
# column of X per category.
MAX_CHAINED_VARIABLES = 100
MAX_CHAINED_COLUMNS = 600
# The state-space model's cost per row is quadratic in the columns, and a wider table without times
# needs more components than that model has.
MAX_UNORDERED_COUNT_COLUMNS = 100


@dataclass(frozen=True)
class TableTraits:
    """The properties of a table that determine its imputation model."""

    variable_count: int
    column_count: int
    """The number of columns of X."""
    is_counts: bool = False
    """Whether all columns have one count family."""
    has_times: bool = False
    is_common_scale_nonnegative: bool = False
    """Whether all columns are gamma or Tweedie responses on one scale."""
    has_offset: bool = False
    is_dense: bool = True
    """Whether the missing cells are stored too, which they are not in a mostly missing table."""
    is_factor_model_feasible: bool = True
    """Whether the factor model's posterior covariances fit in memory at the convex fit's rank."""

    @classmethod
    def from_schema(cls, schema: Schema, *, has_times: bool) -> Self:
        """Build the traits that are known before the convex fit."""
        first_family = schema.likelihood.family_slices[0][0]
        return cls(
            len(schema.variables),
            len(schema.variable_indices),
            is_counts=schema.likelihood.is_count_table,
            has_times=has_times,
            is_common_scale_nonnegative=schema.has_common_scale
            and first_family.is_nonnegative_continuous,
        )

    @classmethod
    def from_fit(cls, convex_fit: ConvexFit, schema: Schema) -> Self:
        totals = convex_fit.problem.totals
        return replace(
            cls.from_schema(schema, has_times=convex_fit.config.timeline is not None),
            has_offset=np.ndim(totals.offset_sums) > 0,
            is_dense=totals.dense_row_count == totals.row_count,
            is_factor_model_feasible=can_fit_factor_model(convex_fit.solution.iterate),
        )


def select_imputation_model(traits: TableTraits, refine: Refine) -> ImputationModelName:
    """Return the name of the model that imputes a table with these traits."""
    if refine != "held-out":
        return "convex"
    if traits.is_counts and (
        traits.has_times or traits.column_count <= MAX_UNORDERED_COUNT_COLUMNS
    ):
        return "state-space"
    is_narrow = (
        traits.variable_count <= MAX_CHAINED_VARIABLES
        and traits.column_count <= MAX_CHAINED_COLUMNS
    )
    # Regressions on the other columns would not keep an offset's coefficient at 1, nor the
    # multiplicative row effects of amounts on a common scale.
    needs_link_scale = traits.has_offset or traits.is_common_scale_nonnegative
    if is_narrow and traits.is_dense and not needs_link_scale:
        return "chained"
    return "factor" if traits.is_factor_model_feasible else "convex"


def select_default_model(schema: Schema, *, has_times: bool) -> ImputationModelName:
    """Return the default model as far as it is known before the convex fit.

    An offset or sparse storage may still replace the chained model by the factor model.
    """
    return select_imputation_model(TableTraits.from_schema(schema, has_times=has_times), "held-out")


def fit_imputation_model(
    convex_fit: ConvexFit, encoder: Encoder, refine: Refine
) -> ImputationModel:
    """Select and train the imputation model. A callable `refine` replaces the convex predictor."""
    if callable(refine):
        return ConvexModel(convex_fit, refine(convex_fit))
    name = select_imputation_model(TableTraits.from_fit(convex_fit, encoder.schema), refine)
    return IMPUTATION_MODELS[name].fit(convex_fit, encoder)
