"""From the arguments of `Loris.fit` to a labelled dataset and its encoder."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rankframe._utils.labels import is_text
from rankframe.impute.selection import select_default_model
from rankframe.preprocessing.cells import LongTable
from rankframe.preprocessing.conversion import is_dask
from rankframe.preprocessing.covariates import COLUMN_COVARIATE, ROW_COVARIATE
from rankframe.preprocessing.dataset import ColumnRoles, Dataset, LocalDataset, SideInformation
from rankframe.preprocessing.encoder import Encoder
from rankframe.preprocessing.encoding import fit_encoder
from rankframe.preprocessing.family_inference import SchemaOptions
from rankframe.preprocessing.profile import TableProfile
from rankframe.preprocessing.terms import Term
from rankframe.preprocessing.time_labels import is_year_month_index


def open_dataset(
    table: Any, side_information: SideInformation, fitted_roles: ColumnRoles | None = None
) -> Dataset:
    """Join the side information to the table. New rows take the `fitted_roles` of the columns."""
    if is_dask(table.frame if isinstance(table, LongTable) else table):
        from rankframe.distributed.dataset import DaskDataset

        return DaskDataset(table, side_information, fitted_roles)
    return LocalDataset(table, side_information, fitted_roles)


def _has_common_effects(
    parameters: dict[str, Any],
    roles: ColumnRoles,
    side_information: SideInformation,
    column_covariates: Any,
) -> bool:
    """Return whether some effect acts on all columns alike, which suggests a common scale."""
    if parameters["row_effects"] not in ("auto", None):
        return True
    inputs = [
        column_covariates,
        side_information.cell_covariates,
        side_information.dictionary,
        side_information.offset,
    ]
    rule = parameters["covariate_effects"]
    # Named columns need not measure the same quantity, however similar their variances.
    if rule == "common" or (rule == "auto" and not is_text(roles.columns)):
        inputs.append(side_information.row_covariates)
    return any(values is not None for values in inputs)


def fit_table_encoder(
    parameters: dict[str, Any],
    dataset: Dataset,
    side_information: SideInformation,
    *,
    column_covariates: Any,
    products: Any,
    terms: Iterable[Term],
    time_column: str | None,
    has_column_times: bool,
) -> tuple[Encoder, TableProfile]:
    """Infer each column's family and scale, and build the model's terms."""
    roles = dataset.roles
    options = SchemaOptions(
        parameters["family"],
        parameters["size"],
        parameters["trials"],
        parameters["standardize"],
        parameters["fit_intercept"],
        parameters["bounds"],
        exclusion_reasons=roles.exclusion_reasons,
        label_column=roles.label_column,
        measurement_columns=roles.measurement_columns,
        has_offset=side_information.offset is not None,
        has_years=has_column_times or is_year_month_index(roles.columns),
        has_common_effects=_has_common_effects(
            parameters, roles, side_information, column_covariates
        ),
    )
    # Unpenalised row or column effects absorb every covariate of their dimension.
    arguments = {ROW_COVARIATE: "row_effects", COLUMN_COVARIATE: "column_effects"}
    absorbed_kinds = frozenset(kind for kind in arguments if parameters[arguments[kind]] == "free")
    encoder, profile = fit_encoder(
        dataset,
        options,
        column_covariates=column_covariates,
        products=products,
        terms=terms,
        has_groups=side_information.row_groups is not None,
        time_column=time_column,
        covariate_effects=parameters["covariate_effects"],
        absorbed_kinds=absorbed_kinds,
    )
    if select_default_model(encoder.schema, has_times=False) != "chained":
        # No other model uses a subject's neighbouring times, which are costly to encode.
        encoder = replace(encoder, panel=None)
    return encoder, profile
