"""The arguments of `trends` that describe the survey, as the caller passed them."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from numpy.typing import ArrayLike

from rankframe.preprocessing.cells import DuplicatePolicy
from rankframe.preprocessing.seasons import SeasonConfig

if TYPE_CHECKING:
    from narwhals.typing import IntoDataFrame

type TableLike = pd.DataFrame | pd.Series | IntoDataFrame | ArrayLike
"""A pandas, Polars or Arrow table, or an array."""
type TableSource = TableLike | Mapping[Any, Any] | str
"""A table, a mapping of labels to values or of names to tables, or the name of a column."""
type SpeciesGroups = TableLike | Mapping[Any, Hashable | Collection[Hashable]] | str
type SpeciesThreshold = float | TableLike | Mapping[Any, float] | str


class AuxiliaryInputs(NamedTuple):
    """Data that accompanies the counts."""

    site_covariates: TableSource | Sequence[TableSource] | None
    year_covariates: TableSource | Sequence[TableSource] | None
    visit_covariates: TableSource | Sequence[TableSource] | None
    site_weights: TableSource | None
    effort: TableSource | None
    regions: TableSource | None
    groups: SpeciesGroups | None
    threshold: SpeciesThreshold | None


class ParseOptions(NamedTuple):
    """How to interpret the table of counts."""

    columns: Mapping[str, Hashable]
    duplicates: DuplicatePolicy
    absent: str | None
    years: tuple[int, int] | None
    date_format: str | None
    keep: Hashable | Collection[Hashable] | None
    seasons: SeasonConfig
