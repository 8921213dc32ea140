"""The option groups of `rankframe trends`, and the parsing of their values."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from enum import StrEnum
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

DEFAULT_PERIOD = "12"
_NUMBER_PATTERN = re.compile(r"[-+]?\d+(\.\d+)?")
_YEARS_PATTERN = re.compile(r"\s*(?P<first>\d+)(?:\s*(?:[-:\N{EN DASH} ]|to)\s*(?P<last>\d+))?\s*")


class TrendModel(StrEnum):
    STATE_SPACE = "state-space"
    LORIS = "loris"
    TRIM = "trim"


class AbsentRecordPolicy(StrEnum):
    MISSING = "missing"
    ZERO = "zero"


class YearlyAggregation(StrEnum):
    SUM = "sum"
    MEAN = "mean"
    PEAK = "peak"


def _create_source_option(flag: str, help_text: str) -> OptionInfo:
    return create_option(flag, "FILE|COLUMN", help_text)


def _create_role_option(role: str) -> OptionInfo:
    return create_option(f"--{role}", "COLUMN", f"The {role} column, if it has another name.")


@dataclass(frozen=True)
class AuxiliaryOptions:
    """The inputs other than the counts. Each is a file, or columns of the counts."""

    site_covariates: Annotated[
        RepeatedStrings,
        _create_source_option(
            "--site-covariates",
            "A file with one row per site, or columns of COUNTS such as habitat,area. "
            "May be repeated.",
        ),
    ] = None
    year_covariates: Annotated[
        RepeatedStrings, _create_source_option("--year-covariates", "The same for years.")
    ] = None
    visit_covariates: Annotated[
        RepeatedStrings,
        _create_source_option(
            "--visit-covariates", "The same for visits. The file may be wide or long."
        ),
    ] = None
    site_weights: Annotated[
        str | None,
        _create_source_option("--site-weights", "The weight of each site in the totals."),
    ] = None
    effort: Annotated[
        str | None,
        _create_source_option(
            "--effort", "What each visit's expected count is proportional to, such as hours."
        ),
    ] = None
    regions: Annotated[
        str | None,
        _create_source_option("--regions", "Each site's region, for totals and trends by region."),
    ] = None
    groups: Annotated[
        str | None,
        _create_source_option("--groups", "Each species' groups, for an indicator per group."),
    ] = None
    threshold: Annotated[
        str | None,
        create_option(
            "--threshold",
            "NUMBER|FILE|COLUMN",
            "The count from which a site is important: one number, or one per species.",
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.threshold and self.threshold.endswith("%"):
            raise InputError(
                f"--threshold takes a number of individuals; got {self.threshold!r}. "
                f"Pass the number that is {self.threshold} of the flyway population."
            )

    @property
    def _numeric_threshold(self) -> float | None:
        if self.threshold and _NUMBER_PATTERN.fullmatch(self.threshold):
            return float(self.threshold)
        return None

    @property
    def _single_sources(self) -> dict[str, str | None]:
        """The options that take exactly one file or column, by argument of `trends`."""
        return {
            "site_weights": self.site_weights,
            "effort": self.effort,
            "regions": self.regions,
            "groups": self.groups,
            "threshold": self.threshold if self._numeric_threshold is None else None,
        }

    @property
    def input_paths(self) -> list[str]:
        """The values that may name input files."""
        paths = [value for value in self._single_sources.values() if value]
        for values in (self.site_covariates, self.year_covariates, self.visit_covariates):
            paths += values or ()
        return paths

    def resolve_sources(self, files: FileOptions, counts: pd.DataFrame) -> dict[str, Any]:
        """Read the files, and return keyword arguments of `trends`."""
        arguments: dict[str, Any] = {
            "site_covariates": files.resolve_sources(self.site_covariates, counts),
            "year_covariates": files.resolve_sources(self.year_covariates, counts),
            "visit_covariates": files.resolve_sources(
                self.visit_covariates, counts, is_per_cell=True
            ),
            "threshold": self._numeric_threshold,
        }
        for name, value in self._single_sources.items():
            sources = files.resolve_sources([value], counts) if value else None
            if sources is None:
                continue
            if len(sources) > 1:
                raise InputError(f"--{name.replace('_', '-')} takes one column; got {value!r}.")
            arguments[name] = sources[0]
        return arguments


@dataclass(frozen=True)
class PeriodOptions:
    """The years and months of the survey, of the index and of the slopes."""

    recent_years: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="The number of final years over which sites are compared."
        ),
    ] = 5
    base_year: Annotated[
        str | None,
        create_option(
            "--base-year",
            "YEAR[-YEAR]",
            "The year or period whose index is 1. By default the first year.",
        ),
    ] = None
    period: Annotated[
        tuple[int, int] | None,
        create_option("--period", "FIRST LAST", "The years of the main slope. By default all."),
    ] = None
    periods: Annotated[
        RepeatedStrings,
        create_option(
            "--periods",
            "N|FIRST-LAST",
            "The periods of further slopes, such as 10,2005-2020. "
            f"By default the last {DEFAULT_PERIOD} years.",
        ),
    ] = None
    season_start: Annotated[
        str | None,
        create_option("--season-start", "MONTH", "The month in which a survey year starts."),
    ] = None
    months: Annotated[
        str | None,
        create_option("--months", "MONTHS", "The months to use, such as Nov-Feb or 1,3."),
    ] = None
    yearly: Annotated[
        YearlyAggregation | None,
        typer.Option(help="How to combine the monthly totals of a year. By default the sum."),
    ] = None
    years: Annotated[
        tuple[int, int] | None,
        create_option(
            "--years", "FIRST LAST", "The years of the survey. By default those with a count."
        ),
    ] = None

    def to_arguments(self) -> dict[str, Any]:
        """Return keyword arguments of `trends`."""
        period_texts = ",".join(self.periods or [DEFAULT_PERIOD]).split(",")
        return {
            "recent_years": self.recent_years,
            "base_year": _parse_years(self.base_year, "--base-year") if self.base_year else None,
            "period": self.period,
            "periods": [_parse_years(text, "--periods") for text in period_texts],
            "season_start": self.season_start,
            "months": self.months,
            "yearly": get_enum_value(self.yearly),
            "years": self.years,
        }


def _parse_years(text: str, flag: str) -> int | tuple[int, int]:
    """Parse one integer, or a first and a last year."""
    match = _YEARS_PATTERN.fullmatch(text)
    if match is None:
        raise InputError(f"{flag} takes a number, or years such as 2005-2020; got {text!r}.")
    if match["last"] is None:
        return int(match["first"])
    return int(match["first"]), int(match["last"])


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        TrendModel,
        typer.Option(
            help="'state-space' gives each site a time series around the common trend; 'loris' is "
            "the penalised low-rank Poisson model with bootstrap errors; 'trim' is the classical "
            "site + year model."
        ),
    ] = TrendModel.STATE_SPACE
    serial_correlation: Annotated[
        bool,
        typer.Option(
            "--serial-correlation", help="With trim: allow correlation between consecutive years."
        ),
    ] = False
    changepoints: Annotated[
        list[int] | None,
        create_option(
            "--changepoint",
            "YEAR",
            "With trim: a year in which the slope may change. May be repeated.",
        ),
    ] = None

    def to_arguments(self) -> dict[str, Any]:
        """Return keyword arguments of `trends`."""
        return {
            "model": self.model.value,
            "serial_correlation": self.serial_correlation,
            "changepoints": self.changepoints or None,
        }


@dataclass(frozen=True)
class RecordOptions:
    """The columns of the counts, and the meaning of duplicate and absent records."""

    site: Annotated[str | None, _create_role_option("site")] = None
    year: Annotated[str | None, _create_role_option("year")] = None
    count: Annotated[str | None, _create_role_option("count")] = None
    month: Annotated[str | None, _create_role_option("month")] = None
    species: Annotated[str | None, _create_role_option("species")] = None
    duplicates: Annotated[
        DuplicateAggregation | None,
        typer.Option(help="How to combine several records of the same visit."),
    ] = None
    absent: Annotated[
        AbsentRecordPolicy | None,
        typer.Option(
            help="With several species: the count of a species that has no record at a visit on "
            "which others were counted. By default zero, if the file lists hardly any zeros."
        ),
    ] = None

    def to_arguments(self, files: FileOptions, counts: pd.DataFrame) -> dict[str, Any]:
        """Return keyword arguments of `trends`."""
        columns = {
            "site": self._find_site_column(files, counts),
            "year": self.year,
            "count": self.count,
            "month": self.month,
            "species": self.species,
            "date": files.date,
        }
        return {
            "columns": {role: name for role, name in columns.items() if name},
            "duplicates": get_enum_value(self.duplicates),
            "absent": get_enum_value(self.absent),
            "date_format": files.date_format,
            "keep": files.keep,
        }

    def _find_site_column(self, files: FileOptions, counts: pd.DataFrame) -> Hashable | None:
        """Without `--site` or a column of that name, the first of `--labels` identifies sites."""
        from rankframe._utils.labels import find_column

        (label_columns,) = files.find_label_columns(counts)
        if self.site or find_column(counts, "site"):
            return self.site
        date_column = find_column(counts, files.date)
        return next((column for column in label_columns if column != date_column), None)

    def list_species(self, counts: pd.DataFrame) -> list[Hashable]:
        """List the distinct species. The list is empty if there is no species column."""
        from rankframe._utils.labels import find_column

        column = find_column(counts, self.species or "species")
        return [] if column is None else list(counts[column].dropna().unique())
