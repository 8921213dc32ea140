"""Side tables are joined by label whenever both sides have labels."""

import numpy as np
import pandas as pd
import pytest

import rankframe as rf
from rankframe.preprocessing.alignment import TableAxis, locate_labels
from rankframe.preprocessing.time_labels import parse_distinct_years


def join_column_x(covariates, labels, table=None):
    axis = TableAxis(pd.Index(labels), table)
    return axis.align_input(covariates, "The covariates")["x"].tolist()


@pytest.mark.parametrize(
    ("requested", "available", "expected"),
    [
        ([2009, 2008], ["2008", "X2009"], [1, 0]),
        (["007", "Lake "], ["lake", 7], [1, 0]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["7", "007"], ["7"], [0, -1]),
        (["b"], ["a", "a", "b"], [2]),
        (["site 2", "plot 1"], pd.Index([1, 2], name="Site"), [1, -1]),
    ],
)
def test_labels_match_exactly_and_then_approximately(requested, available, expected):
    assert locate_labels(pd.Index(requested), pd.Index(available), "").tolist() == expected


@pytest.mark.parametrize(
    ("columns", "labels", "expected"),
    [
        ({"x": [1, 2], "lake": ["b", "a"]}, ["a", "b"], [2, 1]),
        ({"lake": [30, 10], "x": [1, 2]}, [10, 30], [2, 1]),
        ({"lake": [2, 3, 1], "x": [1, 2, 3]}, [1, 2, 3], [3, 1, 2]),
    ],
)
def test_key_column_is_inferred_from_its_values(columns, labels, expected):
    assert join_column_x(pd.DataFrame(columns), labels) == expected


@pytest.mark.parametrize(
    ("covariate_labels", "table_labels"),
    [
        (list("wxyz"), list("abcd")),
        (list("axyz"), list("abcd")),
        ([1991, 1992, 1993, 1994], [2001, 2002, 2003, 2004]),
        ([40, 30, 20, 99], [10, 20, 30, 40]),
    ],
)
def test_unmatched_labels_are_not_joined_by_position(covariate_labels, table_labels):
    covariates = pd.DataFrame({"label": covariate_labels, "x": [1, 2, 3, 4]})
    with pytest.raises(rf.InputError, match="no row for"):
        join_column_x(covariates, table_labels)


def test_split_or_shuffled_rows_are_joined_by_row_number():
    covariates = pd.DataFrame({"age": [2, 0, 1, 3], "x": [10, 11, 12, 13]})
    assert join_column_x(covariates, [3, 1]) == [13, 11]
    assert join_column_x(covariates, [3, 1, 0, 2]) == [13, 11, 10, 12]
    assert join_column_x(covariates[::-1], pd.RangeIndex(4)) == [10, 11, 12, 13]


def test_covariates_of_an_array_are_joined_by_position():
    table = np.add.outer([0.5, 1.5, 2.5, 3.5], [0, 0.1])
    covariate = pd.Series([0, 1, 2, 3], index=[3, 9, 0, 1])
    model = rf.Loris(interaction_penalty=np.inf, effect_penalty=0)
    model.fit(table, row_covariates=covariate)
    assert model.effects_["effect"][0] == pytest.approx(1, rel=1e-3)


def test_common_column_gives_a_many_to_one_join():
    table = pd.DataFrame({"y": [0.5, 1.5, 2.5], "region": ["n", "s", "n"]})
    covariates = pd.DataFrame({"region": ["s", "n"], "x": [1, 2]})
    assert join_column_x(covariates, table.index, table) == [2, 1, 2]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (pd.Index(["2001/02", "X2003", "year 2004"]), [2001, 2003, 2004]),
        (pd.Index([1, 2, 4], name="Year"), [1, 2, 4]),
        (pd.Index([1, 2, 4]), None),
        (pd.Index(["2001", "total"]), None),
        (pd.Index(["2001", "X2001"]), None),
    ],
)
def test_labels_are_years_only_if_all_are_distinct_years(labels, expected):
    np.testing.assert_array_equal(parse_distinct_years(labels), expected)
