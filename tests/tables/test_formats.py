"""Workbooks, Parquet, SPSS, Stata and unusual column types keep their values and types."""

import datetime
import time
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

import rankframe as rf
from rankframe.tables.reading import read_table
from tests.loris.samples import mask_at_random, simulate_measurements

NO_INTERACTION_FLAG = "--interaction-penalty=inf"
TABLE = mask_at_random(simulate_measurements(40, 3).round(2))
UNUSUAL_COLUMNS = {
    "price": pa.array([Decimal("19.99"), Decimal("0.10"), None, Decimal("7.00")] * 10),
    "patient_id": pa.array([None, *range(10**18 + 1, 10**18 + 40)]),
    "blob": pa.array([b"\xc8\x00", b"\xff", None, b"a"] * 10),
    "tags": pa.array([[1, 2], [], None, [3]] * 10),
    "point": pa.array([{"x": 1.5}, None] * 20),
    "day": pa.array([datetime.date(2020, 1, 2), None] * 20),
    "is_owner": pa.array([True, None, False, True] * 10),
}


def write_workbook(directory, cell_overrides=(), merged_range=None):
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.append(["site", "region", "year", "count"])
    for index in range(6):
        sheet.append([f"s{index}", "north" if index < 5 else "south", 2001, index])
    for cell, value in dict(cell_overrides).items():
        sheet[cell] = value
    if merged_range:
        sheet.merge_cells(merged_range)
    path = directory / "a.xlsx"
    workbook.save(path)
    return path


@pytest.mark.parametrize("merged_range", ["B2:B6", "C2:C7"])
def test_merged_cell_is_repeated_in_all_its_rows(tmp_path, merged_range):
    expected = read_table(write_workbook(tmp_path)).frame
    frame = read_table(write_workbook(tmp_path, merged_range=merged_range)).frame
    pd.testing.assert_frame_equal(frame, expected)


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!"])
def test_error_cell_is_missing_and_reported(tmp_path, error):
    table = read_table(write_workbook(tmp_path, {"D3": error}))
    assert np.isnan(table.frame["count"][1])
    assert f"Read as missing: '{error}'." in table.notes


@pytest.mark.parametrize(
    ("cell", "value", "message"),
    [
        ("D3", "=D2+1", "D3 .* formula with no stored value"),
        ("B7", "=B2", "B7 .* formula"),
        ("Z1048576", " ", "row 1048576 and column Z"),
        ("XFD900", "x", "column XFD"),
    ],
)
def test_uncalculated_or_sparse_workbook_is_rejected_quickly(tmp_path, cell, value, message):
    path = write_workbook(tmp_path, {cell: value})
    start_time = time.process_time()
    with pytest.raises(rf.InputError, match=message):
        read_table(path)
    assert time.process_time() - start_time < 2


@pytest.mark.parametrize("step", [1, 3])
def test_parquet_directory_keeps_named_range_index(tmp_path, step):
    table = TABLE.set_axis(pd.RangeIndex(101, 101 + 40 * step, step, name="site"))
    for index, start in enumerate(range(0, 40, 10)):
        table[start : start + 10].to_parquet(tmp_path / f"part.{index}.parquet", row_group_size=4)
    pd.testing.assert_frame_equal(read_table(tmp_path).frame, table.reset_index())


@pytest.mark.parametrize("sites", [["007", "7"], [7, 10], ["a b/c", None]])
def test_only_hive_directories_below_path_become_columns(tmp_path, sites):
    parent = tmp_path / "year=2024"
    parent.mkdir()
    TABLE.to_parquet(parent / "a.parquet")
    assert list(read_table(parent / "a.parquet").frame) == list(TABLE)

    table = TABLE.assign(site=sites * 20)
    pq.write_to_dataset(pa.Table.from_pandas(table), parent / "arrow", ["site"])
    pl.from_pandas(table).write_parquet(parent / "polars", partition_by="site")
    for name in ("arrow", "polars"):
        frame = read_table(parent / name).frame
        assert list(frame) == list(table)
        assert frame["site"].value_counts().to_dict() == table["site"].value_counts().to_dict()


@pytest.fixture
def unusual_types_path(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({**TABLE, **UNUSUAL_COLUMNS}), path, row_group_size=10)
    return path


def test_unusual_types_are_preserved_in_csv_output(command, unusual_types_path):
    command("impute", unusual_types_path, NO_INTERACTION_FLAG, "--fill-all")
    text = pd.read_csv("out/imputed.csv", dtype=str, keep_default_na=False)
    assert text["price"][[0, 1, 3]].tolist() == ["19.99", "0.10", "7.00"]
    patient_ids = UNUSUAL_COLUMNS["patient_id"].to_pylist()
    assert text["patient_id"].tolist() == ["", *map(str, patient_ids[1:])]
    assert text.loc[0, "blob":].tolist() == ["c800", "[1, 2]", "{'x': 1.5}", "2020-01-02", "True"]
    assert (text[["price", "is_owner"]] != "").all(axis=None)


def test_unusual_types_are_preserved_on_cluster(
    command, unusual_types_path, dask_client, monkeypatch
):
    monkeypatch.setattr("rankframe.distributed.files.PARTITION_CELLS", 100)
    scheduler_flag = f"--scheduler={dask_client.scheduler.address}"
    command("impute", unusual_types_path, NO_INTERACTION_FLAG, scheduler_flag)
    result = pq.read_table("out/imputed.parquet")
    for name in ("patient_id", "blob", "tags", "point", "day"):
        assert result[name].to_pylist() == UNUSUAL_COLUMNS[name].to_pylist()
    assert result["price"][0].as_py() == 19.99
    assert result["is_owner"].null_count == 0


@pytest.mark.parametrize("types_mapper", [None, pd.ArrowDtype])
def test_unusual_types_are_preserved_in_frame(types_mapper):
    arrow_table = pa.table({**TABLE, **UNUSUAL_COLUMNS}).drop_columns("patient_id")
    table = arrow_table.to_pandas(types_mapper=types_mapper)
    imputed = rf.Loris(interaction_penalty=np.inf).fit_transform(table)
    assert imputed.dtypes.equals(table.dtypes)
    assert imputed["price"][0] == Decimal("19.99")
    assert imputed[[*TABLE, "price", "is_owner"]].notna().all(axis=None)
    assert imputed["blob"].equals(table["blob"])


def test_nan_in_nullable_column_is_imputed():
    values = TABLE["v0"].to_numpy()
    expected = rf.Loris().fit_transform(TABLE)["v0"]
    for column in (
        pd.arrays.FloatingArray(values, mask=np.zeros(len(values), bool)),
        pd.arrays.ArrowExtensionArray(pa.array(values)),
    ):
        imputed = rf.Loris().fit_transform(TABLE.assign(v0=column))
        np.testing.assert_allclose(imputed["v0"].astype(float), expected)


@pytest.mark.parametrize(
    "index", [pd.Index([f"s{number}" for number in range(40)], name="lake"), np.arange(40) ** 2]
)
def test_arrow_table_keeps_its_index(index):
    table = TABLE.set_axis(index)
    imputed = rf.Loris().fit_transform(pa.Table.from_pandas(table))
    pd.testing.assert_frame_equal(imputed.to_pandas(), rf.Loris().fit_transform(table))


def test_xarray_is_rejected_with_conversion_hint():
    with pytest.raises(rf.InputError, match="to_pandas"):
        rf.Loris().fit(TABLE.to_xarray().to_dataarray())


@pytest.mark.parametrize("file_name", ["a.sav", "a.dta"])
def test_value_labels_and_declared_missing_values_are_applied(tmp_path, file_name):
    path = tmp_path / file_name
    answers = pd.DataFrame(
        {"vote": [1.0, 2, 9, 2], "trust": [1.0, 3, 5, 9], "income": [0.1, 2.5, 9, 7]}
    )
    value_labels = {"vote": {1: "left", 2: "right"}, "trust": {1: "none", 5: "full"}}
    if file_name == "a.sav":
        pyreadstat.write_sav(
            answers,
            str(path),
            missing_ranges={"vote": [9], "trust": [9]},
            variable_value_labels=value_labels,
        )
    else:
        pyreadstat.write_dta(
            answers.assign(vote=[1, 2, "a", 2], trust=[1, 3, 5, "b"]),
            str(path),
            missing_user_values={"vote": ["a"], "trust": ["b"]},
            variable_value_labels=value_labels,
        )
    frame = read_table(path).frame.astype(object)
    assert frame.where(frame.notna(), None).to_dict("list") == {
        "vote": ["left", "right", None, "right"],
        "trust": [1, 3, 5, None],
        "income": [0.1, 2.5, 9, 7],
    }


@pytest.mark.parametrize("file_name", ["a.sav", "a.dta"])
def test_typed_file_has_integer_downcast_and_na_among_two_letter_codes(tmp_path, file_name):
    write_file = pyreadstat.write_sav if file_name == "a.sav" else pyreadstat.write_dta
    table = pd.DataFrame({"country": ["NA", "ZA", ""], "sex": ["NA", "F", "M"], "n": [1.0, 5, 2]})
    write_file(table, str(tmp_path / file_name))
    frame = read_table(tmp_path / file_name).frame
    assert frame["country"].isna().tolist() == [False, False, True]
    assert frame["sex"].isna().tolist() == [True, False, False]
    assert frame["n"].dtype == np.int64


@pytest.mark.parametrize("file_name", ["a.sav", "a.dta"])
def test_corrupt_typed_file_is_rejected(tmp_path, file_name):
    (tmp_path / file_name).write_bytes(b"\x00 not that")
    with pytest.raises(rf.InputError, match="not readable as"):
        read_table(tmp_path / file_name)


@pytest.mark.parametrize(
    ("file_name", "description"),
    [("a.RData", "an R data"), ("a.rds", "an R data"), ("a.sas7bdat", "a SAS")],
)
def test_unsupported_format_is_named_in_error(tmp_path, file_name, description):
    (tmp_path / file_name).write_bytes(b"\x1f\x8b\x00")
    with pytest.raises(rf.InputError, match=f"it is {description} file"):
        read_table(tmp_path / file_name)


@pytest.mark.parametrize("file_name", ["a.sav", "a.dta"])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["low", ".", ".", "high"], ["low", "2: .", "3: .", "high"]),
        (["low", " ", " ", "high"], ["low", "2", "3", "high"]),
        (["Other", "other", "1: Other", "no"], ["1: Other", "2: other", "3: 1: Other", "no"]),
    ],
)
def test_codes_that_share_a_label_stay_distinct(tmp_path, file_name, labels, expected):
    write_file = pyreadstat.write_sav if file_name == "a.sav" else pyreadstat.write_dta
    table = pd.DataFrame({"trust": [1, 2, 3, 4, 3, 2], "age": [20, 31, 45, 52, 38, 60]})
    value_labels = {"trust": dict(enumerate(labels, 1))}
    write_file(table, str(tmp_path / file_name), variable_value_labels=value_labels)
    column = read_table(tmp_path / file_name).frame["trust"]
    assert column.cat.categories.tolist() == expected
    assert (column.cat.codes + 1).tolist() == table["trust"].tolist()
