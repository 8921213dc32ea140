"""Detection of sentinel values: numbers such as 999 or -99 that encode a missing value.

The thresholds in this module are heuristics that were chosen empirically.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import CodeWarning
from rankframe.preprocessing.cells import Cells
from rankframe.preprocessing.conversion import to_float_matrix
from rankframe.preprocessing.profile import TableProfile

# 96 to 99, 996 to 999, and so on.
_NEAR_POWERS_OF_TEN = [10**power - offset for power in range(2, 10) for offset in (1, 2, 3, 4)]
# 66, 777, 8888, and so on.
_REPDIGITS = [int(digit * n_digits) for digit in "678" for n_digits in range(2, 10)]
# 9.9, 99.99, 999.9, and so on.
_DECIMAL_NINES = [
    float("9" * n_digits + "." + "9" * n_decimals)
    for n_digits in range(1, 7)
    for n_decimals in (1, 2, 3)
]
_MAGNITUDES = [8, 9, *_NEAR_POWERS_OF_TEN, *_REPDIGITS, *_DECIMAL_NINES]
SENTINEL_VALUES = np.unique([-1.0, *_MAGNITUDES, *np.negative(_MAGNITUDES)])

# The range of fewer non-sentinel values is too uncertain to identify an outlier.
MIN_NON_SENTINEL_COUNT = 10
# A candidate this close to the range of the data is data, however narrow that range is.
MIN_SENTINEL_DISTANCE = 2
# Among non-negative data, a candidate of at most this is a sentinel, however close it is.
MAX_NEGATIVE_SENTINEL = -8
# A single occurrence is reported only from this magnitude, and this many ranges from the data.
MIN_SINGLE_SENTINEL_MAGNITUDE = 99
MIN_SINGLE_SENTINEL_RANGES = 10
# Within the range of counts, a candidate is reported if it occurs this often, and this many times
# as often as neighbouring values.
MIN_POINT_MASS_COUNT = 5
MIN_POINT_MASS_RATIO = 10


class SentinelCounts(NamedTuple):
    """Occurrences of candidate sentinels by column. The fields are additive over partitions."""

    counts: Array
    """Shape `(n_columns, len(SENTINEL_VALUES))`."""
    non_sentinel_statistics: list[Array]
    """For each partition, the count, minimum and maximum of the other values, `(n_columns, 3)`."""


def count_sentinels(table: pd.DataFrame | Cells, positions: Array) -> SentinelCounts:
    """Count the candidate sentinels in the numeric columns at `positions`."""
    if isinstance(table, Cells):
        _, cell_columns, values = table.between(0, len(table))
        columns = pd.Index(positions).get_indexer(pd.Index(cell_columns))
    else:
        values = to_float_matrix(table.iloc[:, positions]).ravel()
        columns = np.tile(np.arange(len(positions)), len(table))
    is_selected = (columns >= 0) & ~np.isnan(values)
    columns = columns[is_selected]
    values = values[is_selected]

    sentinel_indices = np.searchsorted(SENTINEL_VALUES, values).clip(max=len(SENTINEL_VALUES) - 1)
    is_candidate = SENTINEL_VALUES[sentinel_indices] == values
    counts = np.zeros((len(positions), len(SENTINEL_VALUES)))
    np.add.at(counts, (columns[is_candidate], sentinel_indices[is_candidate]), 1)
    other_values = pd.Series(values[~is_candidate]).groupby(columns[~is_candidate])
    statistics = other_values.agg(["count", "min", "max"]).reindex(range(len(positions)))
    return SentinelCounts(counts, [statistics.to_numpy(float)])


def _find_outlying_sentinels(counts: Array, non_sentinel_statistics: Array) -> Array:
    """Mark the `SENTINEL_VALUES` that are further from one column's data than the data's range.

    `non_sentinel_statistics` has shape `(n_partitions, 3)`, with NaN for an empty partition.
    """
    partition_counts, minima, maxima = non_sentinel_statistics.T
    minimum = np.fmin.reduce(minima)
    maximum = np.fmax.reduce(maxima)
    if np.nansum(partition_counts) < MIN_NON_SENTINEL_COUNT or minimum == maximum:
        return np.zeros(len(SENTINEL_VALUES), bool)

    def compute_distance(value: float) -> float:
        return max(minimum - value, value - maximum)

    # The candidates also occur as data, so those near the range extend it, the nearest first.
    for value in sorted(SENTINEL_VALUES[counts > 0], key=compute_distance):
        is_near = compute_distance(value) <= max(maximum - minimum, MIN_SENTINEL_DISTANCE)
        has_wrong_sign = value <= MAX_NEGATIVE_SENTINEL and minimum >= 0
        if is_near and not has_wrong_sign:
            minimum = min(minimum, value)
            maximum = max(maximum, value)
    distances = np.maximum(minimum - SENTINEL_VALUES, SENTINEL_VALUES - maximum)
    is_large = np.abs(SENTINEL_VALUES) >= MIN_SINGLE_SENTINEL_MAGNITUDE
    is_extreme = is_large & (distances > MIN_SINGLE_SENTINEL_RANGES * (maximum - minimum))
    return (distances > 0) & ((counts > 1) | ((counts > 0) & is_extreme))


def warn_about_sentinels(
    profile: TableProfile,
    count_in_columns: Callable[[Array], SentinelCounts],
    positions: Array | None = None,
    *,
    is_pooled: bool = False,
) -> None:
    """Issue a `CodeWarning` for each sentinel value in a table.

    Args:
        profile: The profile of the table.
        count_in_columns: Applies `count_sentinels` to the table, at the positions passed to it.
            It is called only for columns whose minimum or maximum is a candidate.
        positions: The columns to check. None means all.
        is_pooled: Whether the columns measure one quantity, and are checked as one column.
    """
    positions = _select_candidate_columns(profile, positions, is_pooled)
    if len(positions) == 0:
        return
    counts, statistics_by_partition = count_in_columns(positions)
    statistics = np.stack(statistics_by_partition, axis=1)
    if is_pooled:
        counts = counts.sum(axis=0, keepdims=True)
        statistics = statistics.reshape(1, -1, 3)
    is_sentinel = np.array(list(map(_find_outlying_sentinels, counts, statistics, strict=True)))
    for index in np.flatnonzero(is_sentinel.any(axis=0)):
        value = SENTINEL_VALUES[index]
        is_affected = is_sentinel[:, index]
        count = int(counts[is_affected, index].sum())
        if is_pooled:
            _emit_warning(value, count)
            continue
        names = profile.columns[positions[is_affected]]
        is_in_range = (profile["min"] <= value) & (value <= profile["max"])
        may_be_data_elsewhere = (is_in_range & ~profile.columns.isin(names)).any()
        restricted_columns = names if may_be_data_elsewhere else None
        _emit_warning(value, count, f" in {format_labels(names)}", restricted_columns)


def _select_candidate_columns(
    profile: TableProfile, positions: Array | None, is_pooled: bool
) -> Array:
    """Return the positions of the numeric columns whose minimum or maximum is a candidate."""
    if positions is None:
        positions = np.arange(len(profile.columns))
    positions = np.setdiff1d(positions, list(profile.category_counts))
    positions = positions[profile["count"][positions] > 0].astype(int)
    minima = profile["min"][positions]
    maxima = profile["max"][positions]
    if is_pooled and len(positions):
        minima = np.full(len(positions), minima.min())
        maxima = np.full(len(positions), maxima.max())
    return positions[np.isin(minima, SENTINEL_VALUES) | np.isin(maxima, SENTINEL_VALUES)]


def warn_about_sentinels_in_counts(values: Array) -> None:
    """Issue a `CodeWarning` for each sentinel value among survey counts.

    Counts can have any magnitude, so 99, 999 and so on are also detected inside their range, as
    point masses.
    """
    observed = pd.Series(values[~np.isnan(values)])
    (counts,), statistics = count_sentinels(observed.to_frame(), np.zeros(1, int))
    is_sentinel = _find_outlying_sentinels(counts, np.concatenate(statistics))
    ends_in_99 = (SENTINEL_VALUES >= 99) & ((SENTINEL_VALUES + 1) % 100 == 0)
    for index in np.flatnonzero(ends_in_99 & (counts >= MIN_POINT_MASS_COUNT)):
        is_sentinel[index] |= _is_point_mass(observed, SENTINEL_VALUES[index], counts[index])
    for index in np.flatnonzero(is_sentinel):
        _emit_warning(SENTINEL_VALUES[index], int(counts[index]), " among the counts")


def _is_point_mass(observed: pd.Series, value: float, count: float) -> bool:
    """Compare the `count` of `value` with the mean frequency of the other values within 10%."""
    # Multiples of 5 are excluded, since rounded estimates make them frequent too.
    is_neighbour = observed.between(0.9 * value, 1.1 * value) & (observed % 5 != 0)
    n_other_values = max(observed[is_neighbour].nunique() - 1, 1)
    mean_frequency = (is_neighbour.sum() - count) / n_other_values
    return count >= MIN_POINT_MASS_RATIO * max(mean_frequency, 0.5)


def _emit_warning(
    value: float, count: int, location: str = "", restricted_columns: pd.Index | None = None
) -> None:
    """The suggested `na` option applies to `restricted_columns`, or by default to all columns."""
    text = f"{value:.12g}"
    na_values = [text]
    if restricted_columns is not None:
        na_values = [f"{name}={text}" for name in restricted_columns]
    unit = "times" if count > 1 else "time"
    warning = CodeWarning(
        f"{text} occurs {count:,} {unit}{location}, apart from the other values, and looks like a "
        "code. If it marks a missing value, use ",
        Option("na", na_values, python_equivalent="NaN in its place"),
        ".",
    )
    warning.sentinel_value = value
    warnings.warn(warning, stacklevel=2)
