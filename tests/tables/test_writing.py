"""The CSV writer escapes formulas, and its output reads back unchanged."""

import csv

import numpy as np
import pandas as pd
from pandas.testing import assert_frame_equal

from rankframe.tables.reading import read_table
from rankframe.tables.writing import write_csv


def test_formulas_are_escaped_and_round_trip(tmp_path):
    formulas = ["=1+1", "+A1", "-1+2", "@SUM(A1)", "'=1"]
    non_formulas = ["-5", "-1.5e-3", "-", "a-b", "O'Neil", "NA", 'a,"b"']
    labels = formulas + non_formulas
    frame = pd.DataFrame({"=x": labels, "n": -1}, index=pd.Index(labels, name="@site"))
    path = tmp_path / "t.csv"
    write_csv(frame, path)
    header, *rows = csv.reader(path.read_text().splitlines())
    assert header == ["'@site", "'=x", "n"]
    expected_cells = [f"'{formula}" for formula in formulas] + non_formulas
    assert rows == [[cell, cell, "-1"] for cell in expected_cells]
    assert_frame_equal(read_table(path, text="=x").with_label_index().frame, frame)


def test_all_column_types_and_multiindex_are_written(tmp_path):
    frame = pd.DataFrame(
        {
            1990: pd.array([1, None], dtype="Int64"),
            "flag": [True, False],
            "category": pd.Categorical([None, 3]),
            "day": pd.to_datetime(["2020-01-02", None]),
            "mixed": ["a", 1.5],
        },
        index=pd.MultiIndex.from_tuples([("A", 1), ("A", 2)], names=["site", "month"]),
    )
    path = tmp_path / "t.csv"
    write_csv(frame, path)
    assert path.read_text().splitlines() == [
        "site,month,1990,flag,category,day,mixed",
        "A,1,1,True,,2020-01-02,a",
        "A,2,,False,3,,1.5",
    ]


def test_single_column_keeps_trailing_missing_value(tmp_path):
    frame = pd.DataFrame({"x": [1.5, np.nan]})
    write_csv(frame, tmp_path / "t.csv")
    assert_frame_equal(read_table(tmp_path / "t.csv").frame, frame)
