"""The option groups of `rankframe impute`, and the parsing of their values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.models import OptionInfo

from rankframe.cli.file_options import FileOptions
from rankframe.cli.option_types import (
    DuplicateAggregation,
    RepeatedStrings,
    create_option,
    get_enum_value,
)
from rankframe.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from rankframe.preprocessing.cells import LongTable
    from rankframe.preprocessing.column_settings import Bounds, ColumnSetting
    from rankframe.preprocessing.table import InputSources


def _create_covariates_option(flag: str, help_text: str) -> OptionInfo:
    return create_option(flag, "FILE|COLUMN", f"{help_text} May be repeated.")


def _create_penalty_option(flag: str, help_text: str) -> OptionInfo:
    return create_option(flag, "VALUE", f"{help_text} By default 'cv', for cross-validation.")


@dataclass(frozen=True)
class CovariateOptions:
    row_covariates: Annotated[
        RepeatedStrings,
        _create_covariates_option(
            "--row-covariates", "A file with one record per row of TABLE, or a column of TABLE."
        ),
    ] = None
    column_covariates: Annotated[
        RepeatedStrings,
        _create_covariates_option(
            "--column-covariates",
            "A file with one record per column of TABLE, or a column of a long TABLE.",
        ),
    ] = None
    cell_covariates: Annotated[
        RepeatedStrings,
        _create_covariates_option(
            "--cell-covariates",
            "A long file, a file with the shape of TABLE, or a column of a long TABLE.",
        ),
    ] = None
    row_groups: Annotated[
        RepeatedStrings,
        create_option(
            "--row-groups",
            "COLUMN",
            "A column of TABLE or of the row covariates. Each group gets an effect in each column.",
        ),
    ] = None

    @property
    def input_paths(self) -> list[str]:
        """The values that may name input files."""
        options = (self.row_covariates, self.column_covariates, self.cell_covariates)
        return [value for values in options for value in values or ()]

    def resolve_sources(
        self, files: FileOptions, table: pd.DataFrame, *, is_lazy: bool
    ) -> dict[str, InputSources | None]:
        """Read the covariate files, and return keyword arguments of `Loris.fit`."""
        return {
            "row_covariates": files.resolve_sources(self.row_covariates, table, is_lazy=is_lazy),
            "column_covariates": files.resolve_sources(self.column_covariates, table),
            "cell_covariates": files.resolve_sources(
                self.cell_covariates, table, is_per_cell=True, is_lazy=is_lazy
            ),
            "row_groups": files.resolve_sources(self.row_groups, table, names_only=True),
        }


@dataclass(frozen=True)
class ColumnOptions:
    """The distribution and the support of the columns."""

    family: Annotated[
        RepeatedStrings,
        create_option(
            "--family",
            "[COLUMN=]NAME",
            "gaussian, bernoulli, binomial, poisson, negative_binomial, gamma, tweedie, ordinal, "
            "categorical or passthrough. By default inferred for each column. May be repeated.",
        ),
    ] = None
    trials: Annotated[
        int | None, create_option("--trials", "N", "The number of trials of binomial columns.")
    ] = None
    bounds: Annotated[
        RepeatedStrings,
        create_option(
            "--bounds",
            "[COLUMN=]LOW:HIGH",
            "The limits of the imputed values. Either may be omitted. May be repeated.",
        ),
    ] = None

    def parse_families(self) -> list[ColumnSetting[str]]:
        from rankframe.preprocessing.column_settings import ColumnSetting

        settings = []
        for value in self.family or ():
            # A comma separates COLUMN=NAME pairs, but may also be part of a column name.
            pairs = value.split(",")
            if not all("=" in pair for pair in pairs):
                pairs = [value]
            for pair in pairs:
                column, _, family = pair.strip().rpartition("=")
                settings.append(ColumnSetting(column, family))
        return settings

    def parse_bounds(self) -> list[ColumnSetting[Bounds]]:
        from rankframe.preprocessing.column_settings import ColumnSetting

        settings = []
        for value in self.bounds or ():
            column, _, limits = value.rpartition("=")
            try:
                low, high = (float(limit) if limit.strip() else None for limit in limits.split(":"))
            except ValueError:
                raise InputError(
                    f"--bounds takes COLUMN=LOW:HIGH, as in age=0:110; got {value!r}."
                ) from None
            settings.append(ColumnSetting(column, (low, high)))
        return settings


@dataclass(frozen=True)
class LayoutOptions:
    """Whether the table is long or wide, and the key columns of a long one."""

    row: Annotated[
        str | None,
        create_option("--row", "COLUMN", "The row labels of a long table. By default 'site'."),
    ] = None
    column: Annotated[
        RepeatedStrings,
        create_option(
            "--column",
            "COLUMN",
            "The column labels of a long table. By default 'year', and 'month' if needed.",
        ),
    ] = None
    value: Annotated[
        str | None,
        create_option("--value", "COLUMN", "The values of a long table. By default 'count'."),
    ] = None
    wide: Annotated[
        bool,
        typer.Option("--wide", help="TABLE is wide, although it has columns site, year and count."),
    ] = False
    duplicates: Annotated[
        DuplicateAggregation | None,
        typer.Option(help="How to combine the records of a long table that have the same cell."),
    ] = None

    def __post_init__(self) -> None:
        if self.wide and (self.row or self.column or self.value):
            raise InputError("--row, --column and --value are for a long file. Remove --wide.")

    def detect_long_table(self, table: pd.DataFrame, files: FileOptions) -> LongTable | None:
        """Return None for a wide table."""
        from rankframe.preprocessing.long_format import detect_long_table

        long_table = None
        if not self.wide:
            duplicates = get_enum_value(self.duplicates)
            columns = self.column or ()
            long_table = detect_long_table(
                table, self.row, columns, self.value, duplicates, files.date, files.date_format
            )
        if self.duplicates and long_table is None:
            raise InputError("--duplicates is for a long file, with --row, --column and --value.")
        return long_table


@dataclass(frozen=True)
class ModelOptions:
    """The penalties and the kinds of main effect."""

    interaction_penalty: Annotated[
        str,
        _create_penalty_option(
            "--interaction-penalty",
            "A number, 'inf' for no interaction, or 'qut' for the quantile universal threshold.",
        ),
    ] = "cv"
    effect_penalty: Annotated[
        str,
        _create_penalty_option("--effect-penalty", "The penalty on covariate and group effects."),
    ] = "cv"
    covariate_effects: Annotated[
        str,
        create_option(
            "--covariate-effects",
            "KIND",
            "The effects of row covariates: auto (the default), common or by_column.",
        ),
    ] = "auto"
    row_effects: Annotated[
        str,
        create_option(
            "--row-effects",
            "KIND",
            "auto (the default), free (unpenalised), shrunk (ridge), sparse (lasso) or none.",
        ),
    ] = "auto"
    column_effects: Annotated[
        str,
        create_option("--column-effects", "KIND", "As for --row-effects, or smooth for years."),
    ] = "auto"
    row_penalty: Annotated[
        str,
        _create_penalty_option("--row-penalty", "The penalty on shrunk or sparse row effects."),
    ] = "cv"
    column_penalty: Annotated[
        str, _create_penalty_option("--column-penalty", "The penalty on the column effects.")
    ] = "cv"

    def to_parameters(self) -> dict[str, Any]:
        """Return keyword arguments of `Loris`."""
        return {
            "interaction_penalty": _parse_number_or_keyword(self.interaction_penalty),
            "effect_penalty": _parse_number_or_keyword(self.effect_penalty),
            "covariate_effects": self.covariate_effects.lower().replace("-", "_"),
            "row_effects": _parse_number_or_keyword(self.row_effects),
            "column_effects": _parse_number_or_keyword(self.column_effects),
            "row_penalty": _parse_number_or_keyword(self.row_penalty),
            "column_penalty": _parse_number_or_keyword(self.column_penalty),
        }


def _parse_number_or_keyword(text: str) -> float | str | None:
    try:
        return float(text)
    except ValueError:
        keyword = text.lower()
        return None if keyword == "none" else keyword
