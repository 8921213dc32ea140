"""How the rows of X are paired with the rows of Y.

Rows correspond by label if both tables have labels, and otherwise by position. The default index
0, 1, 2, ... is not a set of labels. The entry points differ in what they do when Y has the labels
of X in another order:

- An estimator never reorders rows, as in scikit-learn, so it raises `InputError`
  (`check_row_order`, and `check_dask_row_order` for a Dask X).
- `compare_regressions` joins the tables, and also finds labels in their columns (`join_tables`).
- `rankframe regress` first moves the labels that its files and options define into the index
  (`restore_source_indexes`, `index_by_shared_columns`), and then calls `compare_regressions`.

A default index beside a shuffled copy of itself is ambiguous: those may be row numbers to join by,
or the remains of a shuffle that both tables went through. An in-memory estimator pairs such rows
by position. The join raises `InputError`, and so does a Dask fit, because Dask sorts rows by label.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from rankframe._utils.labels import (
    find_column,
    index_by_label_column,
    is_default_index,
    is_unnamed_integer_index,
    require_column,
)
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError
from rankframe.preprocessing.alignment import (
    TableAxis,
    find_common_columns,
    locate_required_labels,
    to_covariate_frame,
)
from rankframe.preprocessing.conversion import is_dask

_GROUPS_COLUMN = "(groups)"


def get_row_labels(data: Any) -> pd.Index | None:
    return data.index if isinstance(data, pd.DataFrame | pd.Series) else None


def _is_subset(labels: pd.Index, other_labels: pd.Index) -> bool:
    return labels.nlevels == other_labels.nlevels and bool(labels.isin(other_labels).all())


def _is_reordered(x_labels: pd.Index, y_labels: pd.Index) -> bool:
    """Return whether Y has every label of X, but pairing by position would mismatch them."""
    return (
        len(x_labels) == len(y_labels)
        and not x_labels.equals(y_labels)
        and _is_subset(x_labels, y_labels)
    )


def check_row_counts(x_row_count: int, y_row_count: int) -> None:
    if x_row_count != y_row_count:
        raise InputError(
            f"X has {x_row_count:,} rows and Y has {y_row_count:,}. "
            "They must describe the same rows."
        )


def check_row_order(X: Any, Y: Any) -> None:
    """Raise `InputError` if the labels of in-memory tables contradict pairing by position."""
    x_labels = get_row_labels(X)
    y_labels = get_row_labels(Y)
    if x_labels is None or y_labels is None:
        return
    if is_default_index(x_labels) or is_default_index(y_labels):
        return
    if _is_reordered(x_labels, y_labels):
        raise InputError("X and Y list the same rows in different orders. Pass Y.loc[X.index].")


def check_dask_row_order(X: Any, other: Any, name: str) -> None:
    """Raise `InputError` unless the argument `name` can be paired with a Dask X by position.

    `from_pandas` sorts the rows of X by label, and leaves the in-memory `other` unsorted.
    """
    from rankframe.distributed.row_order import compute_row_labels, require_positional_match

    other_labels = get_row_labels(other)
    if hasattr(X, "columns") and other_labels is not None:
        x_labels = compute_row_labels(X)
        are_identifiers = other_labels.is_unique and not is_default_index(other_labels)
        if are_identifiers and x_labels.equals(other_labels):
            return
        # The index of a Dask frame often restarts at 0 in each partition. That is a subset of the
        # default index of `other`, and not a reordering of it.
        if _is_reordered(x_labels, other_labels) and _is_subset(other_labels, x_labels):
            raise InputError(
                f"X and {name} list the same rows in different orders. Dask sorts them by their "
                f"labels: pass {name}.sort_index()."
            )
    require_positional_match(X, other, name)


def to_frame(data: Any) -> pd.DataFrame:
    """Convert an in-memory, dense table or vector to a data frame."""
    if is_dask(data) or hasattr(data, "nnz"):
        raise InputError(
            "compare_regressions takes dense, in-memory arrays and data frames. "
            "For sparse or Dask input, fit an estimator instead."
        )
    if np.ndim(data) == 1 and not hasattr(data, "name"):
        return pd.DataFrame(np.asarray(data))
    return to_covariate_frame(data, "The table")


def join_tables(X: Any, Y: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return X and Y with the same index, without the rows that are empty in both."""
    x = to_frame(X)
    y = to_frame(Y)
    key_columns = _find_key_columns(x, y)
    if key_columns:
        x = x.set_index(list(key_columns.values()))
        y = y.set_index(list(key_columns))
    else:
        x = index_by_label_column(x)
        y = index_by_label_column(y)
    if len(x) != len(y):
        # With equal lengths, a blank row keeps the tables aligned. Otherwise it is a separator.
        x = _drop_blank_rows(x)
        y = _drop_blank_rows(y)
    if not x.index.equals(y.index):
        x, y = _align_indexes(x, y)
    has_values = x.notna().any(axis=1).to_numpy() | y.notna().any(axis=1).to_numpy()
    return x[has_values], y[has_values]


def join_tables_with_groups(
    X: Any, Y: Any, groups: Any
) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """Join X and Y, and also return the group of each joined row.

    `groups` is the name of a column or an index level of X, or has one value for each row of X.
    """
    name = groups
    if not isinstance(groups, str):
        name = _GROUPS_COLUMN
        X = to_covariate_frame(X, "The predictors").assign(**{name: np.asarray(groups)})
    x, y = join_tables(X, Y)
    if find_column(x, name) is None:
        index_levels = x.index.to_frame()
        level = find_column(index_levels, name)
        if level is not None:
            return x, y, index_levels[level].to_numpy()
    column = require_column(x, name)
    return x.drop(columns=column), y, x[column].to_numpy()


def _drop_blank_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows without a label or, in a table without labels, without any value."""
    if is_default_index(frame.index):
        return frame.dropna(how="all", ignore_index=True)
    return frame[frame.index.to_frame().notna().any(axis=1).to_numpy()]


def _has_fractional_values(column: pd.Series) -> bool:
    return column.dtype.kind == "f" and bool((column % 1 > 0).any())


def _find_key_columns(x: pd.DataFrame, y: pd.DataFrame) -> dict[Hashable, Hashable]:
    """Map each column of `y` that is a join key to its name in `x`."""
    common_columns = find_common_columns(x, y)
    duplicated = [
        y_name
        for y_name, x_name in common_columns.items()
        if x[x_name].equals(y[y_name]) and not x[x_name].isna().all()
    ]
    duplicated_measurements = [name for name in duplicated if _has_fractional_values(y[name])]
    if duplicated_measurements or len(duplicated) == y.shape[1]:
        raise InputError(
            f"{format_labels(duplicated_measurements or duplicated)} is among both the predictors "
            "and the responses. Remove it from one table, or pass a single table and name its "
            "responses with ",
            Option("responses", python_equivalent="Y"),
            ".",
        )
    if len(common_columns) >= min(x.shape[1], y.shape[1]):
        # Generated names such as V1, V2, ... coincide without being keys.
        return {}
    return {
        y_name: x_name
        for y_name, x_name in common_columns.items()
        if not _has_fractional_values(y[y_name])
    }


def _align_indexes(x: pd.DataFrame, y: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Pair the rows of tables whose indexes differ."""
    has_default_index = is_default_index(x.index) or is_default_index(y.index)
    x_has_row_numbers = is_unnamed_integer_index(x.index)
    y_has_row_numbers = is_unnamed_integer_index(y.index)
    if (
        has_default_index
        and x_has_row_numbers
        and y_has_row_numbers
        and _is_reordered(x.index, y.index)
    ):
        raise InputError(
            "X and Y have the same row numbers in different orders. To join by row number, pass "
            "Y.loc[X.index]. To pair by position, call reset_index(drop=True) on both."
        )
    has_row_numbers = x_has_row_numbers or y_has_row_numbers
    if has_default_index or (has_row_numbers and not _is_subset(y.index, x.index)):
        labels = x.index if y_has_row_numbers else y.index
        positions = TableAxis(pd.RangeIndex(len(y)))
        x = positions.align_frame(x.reset_index(drop=True), None, "The predictors")
        return x.set_axis(labels), y.set_axis(labels)
    if y.index.has_duplicates:
        duplicates = format_labels(y.index[y.index.duplicated()].unique())
        raise InputError(
            f"The responses list {duplicates} twice. "
            "Keep one row for each label, or put both tables in the same order."
        )
    x_rows = locate_required_labels(y.index, x.index, "The predictors")
    return x.iloc[x_rows].set_axis(y.index), y


def restore_source_indexes(
    frames: Sequence[pd.DataFrame], source_indexes: Sequence[pd.Index]
) -> list[pd.DataFrame]:
    """Index the tables of X and Y by the unnamed indexes of their files, if those can be joined."""
    x_index = source_indexes[0]
    y_index = source_indexes[-1]
    if not (x_index.is_unique and _is_subset(y_index, x_index)):
        return list(frames)
    return [frame.set_axis(index) for frame, index in zip(frames, source_indexes, strict=True)]


def index_by_shared_columns(
    frames: Sequence[pd.DataFrame], label_columns: Sequence[Sequence[Hashable]]
) -> list[pd.DataFrame]:
    """Index the tables by the label columns that all of them have, and drop the other ones.

    `label_columns` lists those of each table.
    """
    keys = [name for name in label_columns[0] if all(name in names for names in label_columns)]
    indexed_frames = []
    for frame, names in zip(frames, label_columns, strict=True):
        frame = frame.drop(columns=[name for name in names if name not in keys])
        indexed_frames.append(frame.set_index(keys) if keys else frame)
    return indexed_frames


def split_responses(
    predictor_table: pd.DataFrame, response_table: pd.DataFrame, response_names: Iterable[Hashable]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return X without the columns `response_names`, and Y with only those."""
    columns = [require_column(response_table, name) for name in response_names]
    return predictor_table.drop(columns=columns, errors="ignore"), response_table[columns]
