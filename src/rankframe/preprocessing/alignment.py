"""Left joins of side tables to the rows or columns of a table.

The join key is inferred first. Every required label must then have a match: once there is a key,
a join never falls back to matching by position.
"""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import Array
from rankframe._utils.labels import (
    find_column,
    has_label_column,
    is_default_index,
    is_possible_identifier_name,
    is_text,
    is_unnamed_integer_index,
    normalize_name,
)
from rankframe._utils.messages import format_labels
from rankframe.errors import InputError
from rankframe.preprocessing.conversion import to_pandas
from rankframe.preprocessing.time_labels import encode_occasions, parse_distinct_years

# In fewer rows, a categorical column is often unique by coincidence, so uniqueness does not
# identify a key.
MIN_ROWS_FOR_UNIQUE_KEY = 4
# Candidate key columns are compared on at most this many labels, for speed.
MAX_SAMPLED_LABELS = 1000


def get_labels(frame: pd.DataFrame, names: list[Any]) -> pd.Index:
    """Return the columns `names` as an index, with one level per column."""
    if len(names) > 1:
        return pd.MultiIndex.from_frame(frame[names])
    return pd.Index(frame[names[0]])


def normalize_labels(labels: pd.Index, index_names: list[Hashable]) -> pd.Index:
    """Convert labels to canonical strings for approximate matching.

    2008, 2008.0 and "X2008" become equal. So do 7, "007" and, if "site" is among `index_names`,
    "Site 7".
    """
    text = pd.Index(labels.to_flat_index().astype(str)).str.strip().str.casefold()
    name_prefixes = [re.escape(normalize_name(name)) for name in index_names if name]
    prefixes = "|".join(["x", "year", *name_prefixes])
    return text.str.replace(rf"^(?:(?:{prefixes})[ _.-]?)?0*(\d+?)(?:\.0)?$", r"\1", regex=True)


def _take_positions(positions: Array | pd.Index, indexer: Array) -> Array:
    """Return `positions[indexer]`, with -1 where `indexer` is -1."""
    return np.r_[positions, -1][indexer]


def locate_labels(requested: pd.Index, available: pd.Index, description: str) -> Array:
    """Return the position in `available` of each requested label, or -1.

    A label without an exact match is matched after `normalize_labels`, if that is unambiguous.
    `description` names the owner of `available` in error messages, as a plural subject.
    """
    if requested.equals(available):
        return np.arange(len(requested))
    if not available.is_unique:
        return _locate_among_duplicates(requested, available, description)
    positions = np.full(len(requested), -1)
    if requested.nlevels == available.nlevels:
        positions = available.get_indexer(requested)
    if (positions >= 0).all():
        return positions
    index_names = [requested.name, available.name]
    normalized = normalize_labels(available, index_names)
    candidates = np.flatnonzero(~normalized.duplicated(keep=False))
    # The exact match of one label must not also be the approximate match of another.
    candidates = np.setdiff1d(candidates, positions)
    indexer = normalized[candidates].get_indexer(normalize_labels(requested, index_names))
    return np.where(positions < 0, _take_positions(candidates, indexer), positions)


def _locate_among_duplicates(requested: pd.Index, available: pd.Index, description: str) -> Array:
    """Duplicate labels in `available` are an error only if they are requested."""
    is_duplicate = available.duplicated()
    duplicates = available[is_duplicate].unique()
    is_requested = locate_labels(duplicates, requested.unique(), description) >= 0
    if is_requested.any():
        raise InputError(
            f"{description} list {format_labels(duplicates[is_requested])} twice. "
            "Keep one row for each label."
        )
    first_positions = np.flatnonzero(~is_duplicate)
    indexer = locate_labels(requested, available[first_positions], description)
    return _take_positions(first_positions, indexer)


def locate_column_labels(requested: pd.Index, available: pd.Index, description: str) -> Array:
    """Like `locate_labels`, but also match different formats of the same year or year-month."""
    if available.is_unique and requested.nlevels == available.nlevels:
        positions = available.get_indexer(requested)
        if (positions >= 0).all():
            return positions
    codes, unique_labels = requested.factorize(use_na_sentinel=False)
    positions = locate_labels(unique_labels, available, description)
    if (positions < 0).any() and available.is_unique and not is_default_index(available):
        unmatched = pd.Series(encode_occasions(available)).drop(positions[positions >= 0])
        candidates = unmatched.dropna().drop_duplicates(keep=False)
        indexer = pd.Index(candidates).get_indexer(pd.Index(encode_occasions(unique_labels)))
        positions = np.where(positions < 0, _take_positions(candidates.index, indexer), positions)
    return positions[codes]


def require_matches(
    positions: Array, requested: pd.Index, available: pd.Index, description: str
) -> Array:
    """Return `positions`, or raise an `InputError` that lists the labels at position -1."""
    is_unmatched = positions < 0
    if is_unmatched.any():
        raise InputError(
            f"{description} have no row for {requested.name or 'the label'} "
            f"{format_labels(requested[is_unmatched].unique())}; their labels are "
            f"{format_labels(available, 3)}. Add one, with empty values if they are unknown."
        )
    return positions


def locate_required_labels(requested: pd.Index, available: pd.Index, description: str) -> Array:
    """Like `locate_labels`, but a label without a match is an error."""
    positions = locate_labels(requested, available, description)
    return require_matches(positions, requested, available, description)


def to_covariate_frame(covariates: Any, description: str) -> pd.DataFrame:
    """Convert a frame, a series, a `{name: values}` mapping, a matrix or a vector to a frame."""
    if isinstance(covariates, pd.Series | Mapping):
        return pd.DataFrame(covariates).copy()
    if not hasattr(covariates, "columns") and np.ndim(covariates) == 1:
        name = getattr(covariates, "name", None) or 0
        return pd.DataFrame({name: list(covariates)})
    return to_pandas(covariates, description).infer_objects()


class AlignedRows(NamedTuple):
    """Side information that is already joined: one row per table row, in the same order."""

    rows: Any


class JoinKey(NamedTuple):
    left_column: Hashable | None
    """The key column of the main table, or None for its index."""
    right_columns: list[Hashable]
    """The key columns of the side table, or an empty list for its index."""


@dataclass(frozen=True)
class TableAxis:
    """The rows or the columns of a table, as the left side of a join."""

    index: pd.Index
    source_frame: pd.DataFrame | None = None
    """For the rows of a wide table, the table itself: any of its columns may be a key."""
    label_column: Hashable | None = None
    """The column of `source_frame` that labels the rows, if the index does not."""
    aliases: tuple[Hashable, ...] = ()
    """For each level of `index`, the name of its column in the input table."""
    unlabelled_positions: Array | None = None
    """The positions to which the rows of an unlabelled side table of this length correspond."""
    required_positions: Array | None = None
    """The positions that must have a match. None means all."""
    label_locator: Callable[[pd.Index, pd.Index, str], Array] = locate_labels

    def get_labels(self, column: Hashable | None = None) -> pd.Index:
        """Return a column of `source_frame` as an index, or by default `index` itself."""
        if column is None or self.source_frame is None:
            return self.index
        return pd.Index(self.source_frame[column])

    def find_label_columns(self, right: pd.DataFrame) -> list[Hashable | None]:
        """For each level of the labels, find the column of `right` with its alias or its name."""
        level_names = self.get_labels(self.label_column).names
        return [
            find_column(right, alias) or find_column(right, name)
            for alias, name in zip_longest(self.aliases, level_names)
        ]

    def infer_join_key(self, right: pd.DataFrame) -> JoinKey | None:
        """Return None if either side has no labels other than pandas' row numbers."""
        if self.source_frame is not None and is_unnamed_integer_index(self.index):
            key = _find_common_key(self.source_frame, right)
            if key is not None:
                return key
        label_columns = self.find_label_columns(right)
        if None not in label_columns:
            return JoinKey(self.label_column, label_columns)
        labels = self.get_labels(self.label_column)
        if is_default_index(labels):
            return None
        if not is_unnamed_integer_index(right.index):
            return JoinKey(self.label_column, [])
        key_column = self._infer_key_column(labels, right)
        return None if key_column is None else JoinKey(self.label_column, [key_column])

    def _infer_key_column(self, labels: pd.Index, right: pd.DataFrame) -> Hashable | None:
        """Find the column of `right` that contains `labels` under another name.

        It is the unique column with the most matches, or else a first column of labels.
        """
        if right.shape[1] < 2:
            return None
        first_column = right.columns[0]
        are_years = parse_distinct_years(labels) is not None
        are_row_numbers = (
            is_unnamed_integer_index(labels) and not are_years and labels.isin(right.index).all()
        )
        if are_row_numbers and not is_possible_identifier_name(first_column):
            return None
        match_counts = self._count_label_matches(labels, right)
        if any(match_counts.values()):
            return max(match_counts, key=lambda name: match_counts[name])
        if are_years and parse_distinct_years(pd.Index(right[first_column])) is not None:
            return first_column
        if has_label_column(right) and len(right) >= MIN_ROWS_FOR_UNIQUE_KEY:
            return first_column
        return None

    def _count_label_matches(self, labels: pd.Index, right: pd.DataFrame) -> dict[Hashable, int]:
        """Count the matches in each candidate key. Numeric keys must be the first column."""
        candidates = right if is_text(labels) else right.iloc[:, :1]
        match_counts = {}
        for name, column in candidates.items():
            is_discrete = column.dtype.kind != "f" or (column % 1 == 0).all()
            if column.is_unique and is_discrete and (is_text(column) or name == right.columns[0]):
                positions = self.label_locator(labels[:MAX_SAMPLED_LABELS], pd.Index(column), "")
                match_counts[name] = int(np.count_nonzero(positions >= 0))
        return match_counts

    def align_input(self, source: Any, description: str) -> pd.DataFrame:
        """Convert `source` to a frame, infer the key, and return one row per position."""
        if isinstance(source, AlignedRows):
            return to_covariate_frame(source.rows, description).reset_index(drop=True)
        right = to_covariate_frame(source, description)
        has_index = isinstance(source, pd.DataFrame | pd.Series)
        return self.align_frame(right, self.infer_join_key(right), description, has_index=has_index)

    def align_frame(
        self, right: pd.DataFrame, key: JoinKey | None, description: str, *, has_index: bool = True
    ) -> pd.DataFrame:
        """Return one row of `right` per position: by `key`, by row number, or else by position.

        `has_index` is False if `right` was converted from a type without an index.
        """
        labels = self.get_labels(None if key is None else key.left_column)
        if key is not None and key.right_columns:
            # Columns selected from a long table repeat each row.
            if right.duplicated(key.right_columns).any():
                right = right.drop_duplicates()
            right = right.set_index(key.right_columns)
        if key is not None or _can_join_by_row_number(labels, right.index, has_index):
            positions = self.label_locator(labels, right.index, description)
            required = slice(None) if self.required_positions is None else self.required_positions
            require_matches(positions[required], labels[required], right.index, description)
        elif self.unlabelled_positions is not None and len(right) == len(self.unlabelled_positions):
            positions = np.full(len(labels), -1)
            positions[self.unlabelled_positions] = np.arange(len(right))
        elif len(right) == len(labels):
            return right.reset_index(drop=True)
        else:
            raise InputError(
                f"{description} have {len(right):,} rows for {len(labels):,}, and no labels to "
                "join by. Give them the table's labels as their index or first column."
            )
        return right.reset_index(drop=True).reindex(positions).reset_index(drop=True)


def _find_common_key(left: pd.DataFrame, right: pd.DataFrame) -> JoinKey | None:
    """Find the column of `left` that is named like the labels of `right`, or like its key."""
    is_labelled_by_column = has_label_column(right)
    label_name = right.columns[0] if is_labelled_by_column else right.index.name
    left_column = find_column(left, label_name)
    if left_column is not None:
        return JoinKey(left_column, [label_name] if is_labelled_by_column else [])
    common_columns = find_common_columns(left, right)
    for right_column, left_column in common_columns.items():
        if left[left_column].dtype.kind == "f":
            continue
        is_only_candidate = (
            len(common_columns) == 1
            and right.shape[1] > 1
            and right[right_column].is_unique
            and len(right) >= MIN_ROWS_FOR_UNIQUE_KEY
        )
        if is_only_candidate or (
            is_possible_identifier_name(right_column) and left[left_column].is_unique
        ):
            return JoinKey(left_column, [right_column])
    return None


def find_common_columns(left: pd.DataFrame, right: pd.DataFrame) -> dict[Hashable, Hashable]:
    """Map string column names of `right` to those of `left`, ignoring case and spaces."""
    left_names = {normalize_name(name): name for name in left.columns if isinstance(name, str)}
    return {
        name: left_names[normalize_name(name)]
        for name in right
        if isinstance(name, str) and normalize_name(name) in left_names
    }


def _can_join_by_row_number(left_index: pd.Index, right_index: pd.Index, has_index: bool) -> bool:
    """pandas' row numbers are labels too, since splitting and shuffling preserve them."""
    if not is_default_index(right_index):
        if is_unnamed_integer_index(right_index):
            return True
        return right_index.dtype.kind in "iu" and bool(left_index.isin(right_index).all())
    is_left_subset = is_unnamed_integer_index(left_index) and not is_default_index(left_index)
    return has_index and is_left_subset and bool(left_index.isin(right_index).all())
