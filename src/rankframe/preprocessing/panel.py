"""Longitudinal (panel) data in long format: the rows are repeated measures of subjects.

Each cell gets features that interpolate or extrapolate its subject's values at other times.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array, divide_or_default
from rankframe._linalg.blocks import Subjects
from rankframe._utils.labels import normalize_name, require_column
from rankframe._utils.messages import Option
from rankframe.errors import InputError
from rankframe.preprocessing.cells import Cells
from rankframe.preprocessing.conversion import to_float_array
from rankframe.preprocessing.dataset import Partition
from rankframe.preprocessing.dates import contains_numeric_date
from rankframe.preprocessing.profile import TableProfile, has_natural_order, sort_categories
from rankframe.preprocessing.schema import Schema
from rankframe.preprocessing.terms import GroupTerm

# The default names of the time column, in order of precedence.
TIME_COLUMN_NAMES = ("date", "time", "year", "wave", "period", "visit", "month", "week", "day")
# Groups with fewer rows on average are subjects even without a time column. Chosen empirically.
MAX_MEAN_ROWS_PER_SUBJECT = 50


@dataclass(frozen=True)
class Panel:
    subject_term: GroupTerm
    time_position: int | None
    """The position of the time column in the table, if there is one."""
    is_time_explicit: bool
    """Whether the user named the time column."""

    @classmethod
    def from_groups(
        cls, group_terms: list[GroupTerm], profile: TableProfile, time_column: Hashable | None
    ) -> Self | None:
        """Take the finest grouping as the subjects, or return None if the table is no panel."""
        if not group_terms:
            if time_column:
                raise InputError(
                    "A column of times needs ", Option("row_groups"), ", to identify the subjects."
                )
            return None
        time_position = _find_time_position(profile, time_column)
        subject_term = max(group_terms, key=lambda term: len(term.categories))
        has_small_groups = profile.n_rows < MAX_MEAN_ROWS_PER_SUBJECT * len(subject_term.categories)
        if time_position is None and not has_small_groups:
            return None
        return cls(subject_term, time_position, is_time_explicit=bool(time_column))

    def build_subjects(
        self, partition: Partition, schema: Schema, numeric_table: Array | Cells
    ) -> Subjects:
        """`numeric_table` is the result of `Encoder.to_numeric(partition)`."""
        codes = self.subject_term.get_group_codes(partition)
        shape = (len(codes), 3, len(schema.variable_indices))
        if self.time_position is None:
            return Subjects(codes, np.broadcast_to(np.nan, shape))
        table = partition.table
        assert isinstance(table, pd.DataFrame)
        assert not isinstance(numeric_table, Cells)
        times = _parse_times(table.iloc[:, self.time_position], self.is_time_explicit)
        rows = np.flatnonzero((codes >= 0) & np.isfinite(times))
        rows = rows[np.lexsort([times[rows], codes[rows]])]
        values = schema.to_log_scale(schema.to_model_matrix(numeric_table[rows]).T)
        values[:, schema.table_positions == self.time_position] = np.nan
        features = np.full(shape, np.nan)
        features[rows] = _compute_neighbor_features(codes[rows, None], times[rows, None], values)
        return Subjects(codes, features)


def _find_time_position(profile: TableProfile, time_column: Hashable | None) -> int | None:
    """Locate `time_column`, or by default the first of `TIME_COLUMN_NAMES` that is usable."""
    names = [normalize_name(name) for name in profile.columns]
    if time_column:
        column = require_column(pd.DataFrame(columns=profile.columns), time_column)
        return names.index(normalize_name(column))
    for name in TIME_COLUMN_NAMES:
        if name in names:
            position = names.index(name)
            is_categorical = profile.category_counts.get(position) is not None
            if name == "date" or not is_categorical:
                return position
    return None


def _parse_times(column: pd.Series, is_explicit: bool) -> Array:
    """Convert numbers, ISO dates or ordered labels to floats, with NaN for a missing time.

    Other labels are an error if `is_explicit`, and are otherwise all NaN.
    """
    if column.dtype.kind in "iuf":
        return to_float_array(column)
    dates = pd.to_datetime(column.astype(object), errors="coerce", format="ISO8601", utc=True)
    if dates.count() == column.count():
        return to_float_array((dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds())
    # Labels such as "wave 2" or "2020 Q1" are ranked. The numbers in other dates do not sort.
    counts = column.value_counts(sort=False)
    if has_natural_order(counts.index, column.dtype) and not contains_numeric_date(counts.index):
        sorted_labels = pd.Index(sort_categories(counts, column.dtype), dtype=object)
        ranks = sorted_labels.get_indexer(column.astype(object))
        return np.where(ranks < 0, np.nan, ranks)
    if is_explicit:
        raise InputError(
            f"The order of the times in {column.name!r} is unknown. Give them as numbers, or as "
            "dates such as 2020-01-31."
        )
    return np.full(len(column), np.nan)


class _Neighbours(NamedTuple):
    """For each cell, its subject's nearest observation in one direction of time, or NaN."""

    values: Array
    distances: Array
    """The absolute difference in time."""
    slopes: Array
    """The change per unit of time from the second-nearest observation to the nearest, or 0."""


def _find_previous_observations(codes: Array, times: Array, values: Array) -> _Neighbours:
    """Carry the last observation forward, excluding each cell itself."""
    observed_rows = np.where(np.isnan(values), -1, np.arange(len(values))[:, None])
    lagged_rows = np.vstack([np.full_like(observed_rows[:1], -1), observed_rows[:-1]])
    previous_rows = np.maximum.accumulate(lagged_rows, axis=0)
    has_previous = (previous_rows >= 0) & (codes[previous_rows, 0] == codes)
    previous = np.where(has_previous, np.take_along_axis(values, previous_rows, axis=0), np.nan)
    distances = np.where(has_previous, np.abs(times - times[previous_rows, 0]), np.nan)
    slopes = divide_or_default(values - previous, distances)
    previous_slopes = np.take_along_axis(slopes, previous_rows, axis=0)
    return _Neighbours(previous, distances, np.where(has_previous, previous_slopes, np.nan))


def _compute_neighbor_features(codes: Array, times: Array, values: Array) -> Array:
    """Compute `Subjects.neighbour_features`, shape `(n_rows, 3, n_columns)`.

    The rows are sorted by subject and time. `codes` and `times` have shape `(n_rows, 1)`. With
    observations at distances a before and b after a cell, or at a on one side only, they are:

        feature       both sides              one side
        value         linear interpolation    the nearest value
        trend         0                       slope * a
        distance      a * b / (a + b)         a
    """
    before = _find_previous_observations(codes, times, values)
    reversed_after = _find_previous_observations(codes[::-1], times[::-1], values[::-1])
    after = _Neighbours(*(array[::-1] for array in reversed_after))
    fractions = divide_or_default(before.distances, before.distances + after.distances, 0.5)
    interpolated = [
        before.values + fractions * (after.values - before.values),
        np.zeros_like(fractions),
        after.distances * fractions,
    ]
    extrapolated = np.where(
        np.isnan(before.values),
        [after.values, after.slopes * after.distances, after.distances],
        [before.values, before.slopes * before.distances, before.distances],
    )
    is_one_sided = np.isnan(before.values + after.values)
    return np.where(is_one_sided, extrapolated, interpolated).transpose(1, 0, 2)
