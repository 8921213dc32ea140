"""How the estimators and `compare_regressions` pair the rows of X and Y."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from rankframe.regression.alignment import check_row_order, join_tables

DEFAULT_INDEX = pd.RangeIndex(4)
TWO_LEVELS = pd.MultiIndex.from_product([["a", "b"], [1, 2]])
X_VALUES = [0.5, 1.5, 2.5, 3.5]


def build_tables(x_index, y_index):
    x = pd.DataFrame({"x": X_VALUES}, index=x_index)
    y = pd.DataFrame({"y": np.arange(4) / 10}, index=y_index)
    return x, y


@pytest.mark.parametrize(
    ("x_index", "y_index"),
    [
        (list("abcd"), list("abcd")),
        (list("abab"), list("abab")),
        (DEFAULT_INDEX, list("dcba")),
        (list("dcba"), DEFAULT_INDEX),
        ([7, 5, 9, 8], list("abcd")),
        (TWO_LEVELS, [7, 5, 9, 8]),
        ([7, 5, 9, 8], TWO_LEVELS),
    ],
)
def test_rows_with_equal_or_one_sided_labels_are_paired_by_position(x_index, y_index):
    x, y = build_tables(x_index, y_index)
    check_row_order(x, y)
    joined_x, joined_y = join_tables(x, y)
    assert joined_x["x"].tolist() == X_VALUES
    assert joined_y["y"].tolist() == y["y"].tolist()


@pytest.mark.parametrize("index", [pd.Index(list("abcd")), pd.Index([7, 5, 9, 8]), TWO_LEVELS])
def test_reordered_labels_are_rejected_by_estimators_and_joined_by_comparison(index):
    x, y = build_tables(index, index[::-1])
    with pytest.raises(rf.InputError, match="different orders"):
        check_row_order(x, y)
    joined_x, joined_y = join_tables(x, y)
    assert joined_x["x"].tolist() == X_VALUES[::-1]
    assert joined_x.index.equals(joined_y.index)


def test_shuffled_default_index_is_positional_for_estimators_and_ambiguous_for_comparison():
    x, y = build_tables(DEFAULT_INDEX, [2, 0, 3, 1])
    check_row_order(x, y)
    with pytest.raises(rf.InputError, match="same row numbers in different orders"):
        join_tables(x, y)
