"""The names of all output files.

Commands use the lists to validate the output directory before the fit, so this module imports no
numerical library.
"""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Literal

type TableFormat = Literal["csv", "parquet"]

REPORT = "report.html"

# Trends of one species or of several.
TOTALS = "totals.csv"
INDEX = "index.csv"
PERIODS = "periods.csv"
EXPECTED = "expected.csv"
SMOOTH = "smooth.csv"
SITE_IMPORTANCE = "site_importance.csv"

# Trends of one species.
SLOPE = "slope.csv"
EXPECTED_COVARIANCE = "expected_covariance.csv"
IMPUTED = "imputed.csv"
IMPUTED_FLAGS = "imputed_flags.csv"
DEPARTURES = "departures.csv"
EFFECTS = "effects.csv"
REGION_TOTALS = "region_totals.csv"
REGION_INDEX = "region_index.csv"
REGION_SLOPES = "region_slopes.csv"

# Trends of several species.
SUMMARY = "summary.csv"
INDICATOR = "indicator.csv"
INDICATOR_PERIODS = "indicator_periods.csv"
INDICATOR_SPECIES = "indicator_species.csv"

# Imputation, which also writes IMPUTED and EFFECTS.
COLUMNS = "columns.csv"
COLUMN_LOADINGS = "column_loadings.csv"
ROW_SCORES = "row_scores.csv"

# Regression.
COEFFICIENTS = "coefficients.csv"
PREDICTORS = "predictors.csv"
COMPARISON = "comparison.csv"
PREDICTIONS = "predictions.csv"
PREDICTIONS_LOWER = "predictions_lower.csv"
PREDICTIONS_UPPER = "predictions_upper.csv"

MAX_DIRECTORY_NAME_LENGTH = 50
# The empty name, and the device names that Windows reserves.
_INVALID_DIRECTORY_NAME = re.compile(r"|con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)


def list_common_trend_files() -> list[str]:
    """List the files of every run of `trends`, whatever the number of species."""
    return [TOTALS, INDEX, REPORT, PERIODS, EXPECTED, SMOOTH]


def list_species_files(*, has_effects: bool, has_regions: bool) -> list[str]:
    names = [
        *list_common_trend_files(),
        SLOPE,
        EXPECTED_COVARIANCE,
        SITE_IMPORTANCE,
        IMPUTED,
        IMPUTED_FLAGS,
        DEPARTURES,
    ]
    if has_effects:
        names.append(EFFECTS)
    if has_regions:
        names += [REGION_TOTALS, REGION_INDEX, REGION_SLOPES]
    return names


def list_scheme_files(
    species: Iterable[Hashable], species_files: list[str], *, has_threshold: bool
) -> list[str]:
    """List the files of a run on several species, with `species_files` in each one's directory."""
    names = [*list_common_trend_files(), SUMMARY, INDICATOR, INDICATOR_PERIODS, INDICATOR_SPECIES]
    if has_threshold:
        names.append(SITE_IMPORTANCE)
    for directory in assign_species_directories(species).values():
        names += [f"{directory}/{name}" for name in species_files]
    return names


def assign_species_directories(species: Iterable[Hashable]) -> dict[Hashable, str]:
    """Return each species' directory, relative to the output directory.

    A name that is invalid, or that collides with another on a case-insensitive file system, gets a
    checksum as a suffix. The result does not depend on the order of `species`.
    """
    slugs = {
        name: re.sub(r"\W+", "_", str(name))[:MAX_DIRECTORY_NAME_LENGTH].strip("_")
        for name in species
    }
    slug_counts = Counter(map(_normalize_file_name, slugs.values()))
    directories = {}
    for name, slug in slugs.items():
        if slug_counts[_normalize_file_name(slug)] > 1 or _INVALID_DIRECTORY_NAME.fullmatch(slug):
            slug = f"{slug}_{zlib.crc32(str(name).encode()):08x}"
        directories[name] = f"species/{slug}"
    return directories


def _normalize_file_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def replace_extension(name: str, table_format: TableFormat) -> str:
    return f"{name.removesuffix('.csv')}.{table_format}"


def list_draw_files(draw_count: int, table_format: TableFormat) -> list[str]:
    """List the multiple imputations, zero-padded so that they sort in numerical order."""
    digit_count = len(str(draw_count))
    return [
        f"draws/imputed_{number:0{digit_count}}.{table_format}"
        for number in range(1, draw_count + 1)
    ]


def list_imputation_files(draw_count: int, table_format: TableFormat) -> list[str]:
    """`table_format` applies to the tables that have a row for each row of the input."""
    return [
        replace_extension(IMPUTED, table_format),
        replace_extension(ROW_SCORES, table_format),
        COLUMNS,
        EFFECTS,
        COLUMN_LOADINGS,
        REPORT,
        *list_draw_files(draw_count, table_format),
    ]


def list_regression_files(*, has_predictions: bool) -> list[str]:
    names = [COEFFICIENTS, PREDICTORS, COMPARISON, REPORT]
    if has_predictions:
        names += [PREDICTIONS, PREDICTIONS_LOWER, PREDICTIONS_UPPER]
    return names
