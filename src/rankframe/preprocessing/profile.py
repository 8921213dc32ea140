"""Single-pass summary statistics of each column, which can be merged across partitions."""

import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array, as_read_only, divide_or_default
from rankframe._utils.threads import map_in_threads
from rankframe.loris.objective import summary_kernels
from rankframe.loris.objective.families import MarginalStatistics
from rankframe.preprocessing.cells import Cells
from rankframe.preprocessing.conversion import (
    NUMERIC_INFERRED_TYPES,
    ColumnDtype,
    is_decimal,
    reject_complex_dtypes,
    to_float_matrix,
)
from rankframe.preprocessing.dates import is_temporal_dtype

# The statistics of a column's observed values, in the order in which the kernels write them.
STATISTIC_NAMES = (
    "count",
    "origin",  # One of the values. Sums about it stay accurate when the mean is large.
    "sum1",  # The sums of (value - origin) ** k, for k = 1, 2, 3.
    "sum2",
    "sum3",
    "min",
    "n_at_min",
    "max",
    "n_at_max",
    "n_fractional",
    "n_negative",
)
# A column with more distinct labels is not treated as categorical.
MAX_CATEGORIES = 500
# The approximate number of cells that one thread summarises at a time.
CHUNK_CELLS = 500_000

# Prefixes of the results of `pandas.api.types.infer_dtype` whose values are not categories.
_NON_CATEGORICAL_TYPES = ("date", "time", "period", "bytes")
# A hyphen after a word character is a separator, as in "5-9", and not a sign.
_EMBEDDED_NUMBER_PATTERN = r"(?<!\w)-\d+(?:\.\d+)?|\d+(?:\.\d+)?"


def get_statistic(statistics: Array, name: str) -> Array:
    """Return a view of one statistic of an array of shape `(n_columns, len(STATISTIC_NAMES))`."""
    return statistics[:, STATISTIC_NAMES.index(name)]


@dataclass(frozen=True)
class TableProfile:
    """Summary statistics by column. `profile[name]` is one of `STATISTIC_NAMES` for all columns."""

    columns: pd.Index
    dtypes: Sequence[ColumnDtype]
    n_rows: int
    statistics: Array
    """Shape `(n_columns, len(STATISTIC_NAMES))`. A non-numeric column has only its count."""
    category_counts: dict[int, pd.Series | None]
    """The frequency table of each non-numeric column, by position. It is None for a column of
    dates, of other objects, or of more than `MAX_CATEGORIES` labels."""

    def __getitem__(self, name: str) -> Array:
        return self.statistics[:, STATISTIC_NAMES.index(name)]

    def _compute_moment(self, order: int) -> Array:
        """Compute the moment about the origin, which is 0 for an empty column."""
        return divide_or_default(self[f"sum{order}"], self["count"])

    @cached_property
    def mean(self) -> Array:
        return self["origin"] + self._compute_moment(1)

    @cached_property
    def variance(self) -> Array:
        """The variance with divisor n. It is exactly 0 for a constant column."""
        variance = self._compute_moment(2) - self._compute_moment(1) ** 2
        return np.where(self["max"] > self["min"], np.maximum(variance, 0), 0)

    @cached_property
    def skewness(self) -> Array:
        shift = self._compute_moment(1)
        third_central_moment = self._compute_moment(3) - 3 * shift * self.variance - shift**3
        return divide_or_default(third_central_moment, self.variance**1.5)

    @cached_property
    def is_binary(self) -> Array:
        """Whether each column has exactly two distinct values."""
        has_only_extremes = self["n_at_min"] + self["n_at_max"] == self["count"]
        return (self["max"] > self["min"]) & has_only_extremes

    def get_marginal_statistics(self, position: int) -> MarginalStatistics:
        is_integer = not self["n_fractional"][position]
        return MarginalStatistics(
            int(self["count"][position]),
            self.mean[position],
            self.variance[position],
            self["min"][position],
            self["max"][position],
            is_integer,
            self.skewness[position],
            int(self["n_at_min"][position]),
            int(self["n_at_max"][position]),
        )

    def pool_columns(self) -> TableProfile:
        """Return the profile of all values as a single column."""
        pooled_statistics = _merge_statistics(self.statistics[:, None])
        return TableProfile(pd.Index([0]), self.dtypes[:1], self.n_rows, pooled_statistics, {})


def _merge_statistics(statistics: Array) -> Array:
    """Merge an array of shape `(n_parts, n_columns, len(STATISTIC_NAMES))` over its first axis.

    The power sums are shifted to the origin of the largest part by the binomial theorem.
    """
    parts = dict(zip(STATISTIC_NAMES, np.moveaxis(statistics, 2, 0), strict=True))
    count = parts["count"]
    is_nonempty = count > 0
    merged = {name: parts[name].sum(axis=0) for name in ("count", "n_fractional", "n_negative")}
    has_values = merged["count"] > 0

    origin = np.take_along_axis(parts["origin"], count.argmax(axis=0)[None], axis=0)[0]
    merged["origin"] = np.where(has_values, origin, 0)
    sum1, sum2, sum3 = (parts[name] for name in ("sum1", "sum2", "sum3"))
    # Infinite values are reported later, with their location.
    with np.errstate(invalid="ignore", over="ignore"):
        shift = np.where(is_nonempty, parts["origin"] - merged["origin"], 0)
        shifted_sum3 = sum3 + 3 * shift * sum2 + 3 * shift**2 * sum1 + count * shift**3
        merged["sum3"] = shifted_sum3.sum(axis=0)
        merged["sum2"] = (sum2 + 2 * shift * sum1 + count * shift**2).sum(axis=0)
        merged["sum1"] = (sum1 + count * shift).sum(axis=0)

    for name, reduction, identity in (("min", np.min, np.inf), ("max", np.max, -np.inf)):
        part_extremes = np.where(is_nonempty, parts[name], identity)
        extreme = reduction(part_extremes, axis=0)
        merged[name] = np.where(has_values, extreme, 0)
        merged[f"n_at_{name}"] = (parts[f"n_at_{name}"] * (part_extremes == extreme)).sum(axis=0)
    return np.column_stack([merged[name] for name in STATISTIC_NAMES])


def compute_column_statistics(table: Array | Cells) -> Array:
    """Summarise the non-NaN values. Returns shape `(n_columns, len(STATISTIC_NAMES))`."""

    def summarize_chunk(row_slice: slice) -> Array:
        statistics = np.zeros((len(STATISTIC_NAMES), table.shape[1]))
        if isinstance(table, Cells):
            _, columns, values = table.between(row_slice.start, row_slice.stop)
            summary_kernels.summarize_cells(values, columns, statistics)
        else:
            summary_kernels.summarize_table(as_read_only(table[row_slice]), statistics)
        return statistics.T

    n_cells = len(table.values) if isinstance(table, Cells) else table.size
    n_chunks = 1 + n_cells // CHUNK_CELLS
    boundaries = np.linspace(0, len(table), n_chunks + 1).astype(int)
    row_slices = [slice(start, stop) for start, stop in pairwise(boundaries)]
    return _merge_statistics(np.array(map_in_threads(summarize_chunk, row_slices)))


def _is_numeric_column(column: pd.Series) -> bool:
    if column.dtype == object:
        return pd.api.types.infer_dtype(column) in NUMERIC_INFERRED_TYPES or column.isna().all()
    return column.dtype.kind in "iuf" or is_decimal(column.dtype)


def _count_categories(column: pd.Series) -> pd.Series | None:
    """Return the frequency table, or None if the column cannot be categorical."""
    if is_temporal_dtype(column.dtype):
        return None
    if pd.api.types.infer_dtype(column).startswith(_NON_CATEGORICAL_TYPES):
        return None
    first_value = next(iter(column.dropna()[:1]), None)
    if isinstance(first_value, list | dict | set | np.ndarray):
        return None
    try:
        counts = column.value_counts(sort=False)
    except TypeError, NotImplementedError:
        return None
    counts = counts[counts > 0]
    return counts.set_axis(counts.index.astype(object)) if len(counts) <= MAX_CATEGORIES else None


def compute_profile(
    table: pd.DataFrame | Cells, categorical_positions: Collection[int] = ()
) -> TableProfile:
    """Profile a table. The columns at `categorical_positions` are categorical even if numeric."""
    if isinstance(table, Cells):
        dtypes = [np.dtype(float)] * table.shape[1]
        return TableProfile(table.columns, dtypes, len(table), compute_column_statistics(table), {})
    dtypes = list(table.dtypes)
    reject_complex_dtypes(set(dtypes))
    category_counts = {}
    numeric_positions = []
    for position, dtype in enumerate(dtypes):
        # The dtype is tested first, since extracting every column of a wide table is slow.
        if position not in categorical_positions and (
            dtype.kind in "iuf" or _is_numeric_column(table.iloc[:, position])
        ):
            numeric_positions.append(position)
        else:
            category_counts[position] = _count_categories(table.iloc[:, position])
    statistics = np.zeros((len(dtypes), len(STATISTIC_NAMES)))
    if numeric_positions:
        numeric_table = table.iloc[:, numeric_positions] if category_counts else table
        statistics[numeric_positions] = compute_column_statistics(to_float_matrix(numeric_table))
    observed_counts = get_statistic(statistics, "count")
    for position in category_counts:
        observed_counts[position] = table.iloc[:, position].count()
    return TableProfile(table.columns, dtypes, len(table), statistics, category_counts)


def merge_profiles(parts: Sequence[TableProfile]) -> TableProfile:
    """Merge the profiles of a table's partitions. The dtypes are those of the largest."""
    if len(parts) == 1:
        return parts[0]
    categorical_positions = sorted(set().union(*(part.category_counts for part in parts)))
    category_counts = {
        position: _merge_category_counts(parts, position) for position in categorical_positions
    }
    statistics = _merge_statistics(np.array([part.statistics for part in parts]))
    largest = max(parts, key=lambda part: part.n_rows)
    n_rows = sum(part.n_rows for part in parts)
    return TableProfile(largest.columns, largest.dtypes, n_rows, statistics, category_counts)


def _merge_category_counts(parts: Sequence[TableProfile], position: int) -> pd.Series | None:
    part_counts = [
        part.category_counts[position] for part in parts if position in part.category_counts
    ]
    if any(counts is None for counts in part_counts):
        return None
    total_counts = pd.concat(part_counts).groupby(level=0, sort=False).sum()
    return total_counts if len(total_counts) <= MAX_CATEGORIES else None


def has_natural_order(categories: pd.Index, dtype: ColumnDtype) -> bool:
    """Whether `dtype` is an ordered categorical, or every category contains a number."""
    return getattr(dtype, "ordered", False) or all(map(_extract_numbers, categories))


def _extract_numbers(category: Hashable) -> list[float]:
    if isinstance(category, str):
        return [float(number) for number in re.findall(_EMBEDDED_NUMBER_PATTERN, category)]
    return [float(category)] if isinstance(category, Real | np.bool_) else []


def sort_categories(counts: pd.Series, dtype: ColumnDtype) -> list[Any]:
    """Sort the index of `counts`: in natural order ("5-9" before "10-14"), or else as strings."""
    if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
        return [category for category in dtype.categories if category in counts.index]
    categories = sorted(counts.index, key=str)
    if has_natural_order(counts.index, dtype):
        categories.sort(key=_extract_numbers)
    return categories
