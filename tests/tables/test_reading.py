"""Every variant of a file gives the same frame, or an error that says how to fix it."""

import datetime
import decimal
import gzip
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from rankframe import InputError
from rankframe._utils import memory
from rankframe._utils.labels import find_column
from rankframe.tables.reading import read_table

CLEAN_CSV = """\
site,1990,1991,area
Lac Ichkeul,,0,36.8310239
Séjoumi,12,3400,0.935
Merja Zerga,7,9,1200.5
El Kala,,2,-3
"""
EXPECTED_FRAME = pd.DataFrame(
    {
        "site": ["Lac Ichkeul", "Séjoumi", "Merja Zerga", "El Kala"],
        "1990": [np.nan, 12, 7, np.nan],
        "1991": [0, 3400, 9, 2],
        "area": [36.8310239, 0.935, 1200.5, -3],
    }
)
EUROPEAN_CSV = (
    CLEAN_CSV.replace(",,", ",NA,").replace(",", ";").replace(".", ",").replace("\n", "\r\n")
)
CLEAN_LINES = CLEAN_CSV.splitlines()


def transform_cells(transform, separator=","):
    return "".join(separator.join(map(transform, line.split(","))) + "\n" for line in CLEAN_LINES)


def get_row_text(table, row):
    """Return a row as it would be written to the output."""
    return list(table.to_text_frame(pd.DataFrame()).iloc[row])


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, **options)

    return write_and_read


FILE_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons, decimal commas, CRLF and NA": EUROPEAN_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "pipes": CLEAN_CSV.replace(",", "|"),
    "sep line": "sep=:\n" + CLEAN_CSV.replace(",", ":"),
    "byte-order mark": CLEAN_CSV.encode("utf-8-sig"),
    "UTF-16": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "Windows-1252": EUROPEAN_CSV.encode("cp1252"),
    "old Mac line ends": CLEAN_CSV.replace("\n", "\r"),
    "doubled carriage returns": CLEAN_CSV.replace("\n", "\r\r\n"),
    "no last line end": CLEAN_CSV.strip(),
    "all quoted": transform_cells('"{}"'.format),
    "quoted after a space": transform_cells('"{}"'.format, ", "),
    "quoted decimal commas": transform_cells(lambda cell: f'"{cell.replace(".", ",")}"'),
    "padding spaces": transform_cells(" {}\xa0".format),
    "thousands commas": CLEAN_CSV.replace("3400", '"3,400"').replace("1200.5", '"1,200.5"'),
    "thousands points": EUROPEAN_CSV.replace("3400", "3.400").replace("1200", "1.200"),
    "thousands spaces": EUROPEAN_CSV.replace("3400", "3\u202f400").replace("1200", "1 200"),
    "thousands apostrophes": CLEAN_CSV.replace("3400", "3'400"),
    "typographic minus": CLEAN_CSV.replace("-3", "\u22123"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN_CSV),
    "integers with a point": CLEAN_CSV.replace("3400", "3400.0"),
    "blank lines": "\n" + CLEAN_CSV.replace("\n", "\n\n"),
    "rows of separators": CLEAN_CSV.replace("Merja", ",,,\nMerja") + ",,,\n  \n",
    "empty columns": "".join(f",{line.replace(',', ',,', 1)},,\n" for line in CLEAN_LINES),
    "trailing separator on rows only": CLEAN_LINES[0] + "\n" + ",\n".join(CLEAN_LINES[1:]) + ",\n",
    "trailing separator on the header only": CLEAN_CSV.replace("area", "area,"),
    "title": "Waterbird counts\n" + CLEAN_CSV,
    "padded title": "Waterbird counts,,,\n,,,\n" + CLEAN_CSV,
    "title with commas": "Waterbirds, January, Tunisia\n" + EUROPEAN_CSV,
    "comments": "# Exported: 2024-02-04\n# By: the survey, all rights reserved\n" + CLEAN_CSV,
    "properties": "Species,Teal\nMonth,1\nRegion,North\n\n" + CLEAN_CSV,
    "two-row header": ",Counts,,Size\n" + CLEAN_CSV,
    "units": CLEAN_CSV.replace("area\n", "area\n,(n),(n),(km2)\n"),
    "notes": CLEAN_CSV + "\nCounts were made in January\nSource: the survey, 2024\n",
    "padded note": CLEAN_CSV + "Source: the survey,,,\n",
    "totals": CLEAN_CSV + "Total,19,3411,1235.3\n",
    **{
        f"missing as {token}": CLEAN_CSV.replace(",,", f",{token},")
        for token in ["NA", "N/A", "NaN", "#N/A", "null", "None", ".", "-", "?", "#DIV/0!"]
    },
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_every_variant_gives_same_frame(read_content, variant):
    assert_frame_equal(read_content(FILE_VARIANTS[variant]).frame, EXPECTED_FRAME)


def test_gzip_file_is_decompressed(read_content):
    assert_frame_equal(
        read_content(gzip.compress(EUROPEAN_CSV.encode()), "t.csv.gz").frame, EXPECTED_FRAME
    )


def test_notes_report_what_was_detected(read_content):
    assert read_content(CLEAN_CSV).notes == ()
    content = ("Counts\n" + EUROPEAN_CSV + "Total;19;3411;1235,3").encode("cp1252")
    notes = " ".join(read_content(content).notes)
    for fragment in ["Windows-1252", "semicolons", "line 2", "totals", "decimal commas", "'NA'"]:
        assert fragment in notes


@pytest.mark.parametrize("label", ["a\u2212", "é", "Неме", "冬羚", "65 ℃", "“a”", "€"])
def test_utf8_is_not_detected_as_code_page(read_content, label):
    assert read_content(f'"a",b\n{label},1\n').frame["a"][0] == label


def test_unpaired_quote_is_part_of_label(read_content):
    frame = read_content('mesh,n\n5" net,1\n"a, b",2\n2" net,3\n').frame
    assert list(frame["mesh"]) == ['5" net', "a, b", '2" net']


def test_encoding_option_is_used(read_content):
    table = read_content("site,n\nŁódź,1\n".encode("cp1250"), encoding="windows-1250")
    assert table.frame["site"][0] == "Łódź"


@pytest.mark.parametrize(("name", "separator"), [("t.txt", " "), ("t.csv", ","), ("t.tsv", "\t")])
def test_r_header_without_row_label_field_is_accepted(read_content, name, separator):
    content = '"a"_"b"\n"Site 1"_1.5_NA\n"Site 2"_2_4\n'.replace("_", separator)
    frame = read_content(content, name).with_label_index().frame
    assert frame.fillna(-1).to_dict("index") == {
        "Site 1": {"a": 1.5, "b": -1},
        "Site 2": {"a": 2, "b": 4},
    }


@pytest.mark.parametrize("last_line", ["Lac de Tunis nord et sud,,", "\nEl Kala,,"])
def test_last_site_without_observations_is_not_dropped_as_footnote(read_content, last_line):
    assert len(read_content(f"site,1990,1991\nIchkeul,1,2\nTonga,3,4\n{last_line}\n").frame) == 3


def test_header_with_unnamed_column_is_not_skipped_as_title(read_content):
    frame = read_content("site,,habitat\nA,x,lake\nB,y,marsh\n").frame
    assert list(frame.columns) == ["site", "column 2", "habitat"]
    assert len(frame) == 2


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x\n1\n\n3\n\n", [1, np.nan, 3]),
        ('x\n\n1\n""\n', [np.nan, 1, np.nan]),
        ("x\n1,5\n2,25\nNA\n", [1.5, 2.25, np.nan]),
        ("Counts\n\nx\n1\n2\n", [1, 2]),
    ],
)
def test_single_column_keeps_empty_rows_as_missing_values(read_content, content, expected):
    assert_frame_equal(read_content(content).frame, pd.DataFrame({"x": expected}))


def test_sentinels_match_numerically_except_in_identifier_columns(read_content):
    table = read_content("site,count,kind\n999,999.0,-1\n2,-1,a\n3,4,x\n", na=[999, "-1", "x"])
    assert list(table.frame["site"]) == [999, 2, 3]
    assert list(table.frame["count"].isna()) == [True, True, False]
    assert list(table.frame["kind"].isna()) == [True, False, True]
    assert table.get_column_text("count").to_pylist() == ["", "", "4"]


def test_na_and_none_can_be_labels(read_content):
    content = "site,country,cover,sex\nNA,NA,None,NA\nB,ZA,Some,F\nB,BW,None,M\n"
    table = read_content(content)
    assert get_row_text(table, 0) == ["NA", "NA", "None", ""]
    assert get_row_text(read_content(content, na="NA"), 0) == ["", "", "None", ""]
    assert read_content(content, text="Sex").frame["sex"][0] == "NA"


@pytest.mark.parametrize(
    ("cells", "na", "expected"),
    [
        ("1 1,000 1000 7", "1,000", [1, np.nan, np.nan, 7]),
        ("1 1,000 2.5", "1,000", [1, np.nan, 2.5]),
        ("1 1,000 7", "x=1,000", [1, np.nan, 7]),
        ("1 1,000 2.5", "x=1", [np.nan, 1000, 2.5]),
        ("1 1,000,000 7", "1,000,000", [1, np.nan, 7]),
        ("1 1.000 7", "1.000", [1, np.nan, 7]),
        ("1 1.000 2,5", "1.000", [1, np.nan, 2.5]),
        ("1,5 -9,9990 7", "-9,999", [1.5, np.nan, 7]),
        ("1,5 -9,999 7", "-9.999", [1.5, np.nan, 7]),
        ("1,5 -9,999 7", "x=-9.999", [1.5, np.nan, 7]),
        ("1.5 -9.999 -9.9990", "-9.999", [1.5, np.nan, np.nan]),
    ],
)
def test_sentinel_follows_decimal_mark_of_column(read_content, cells, na, expected):
    lines = [f"s{row};{cell}\n" for row, cell in enumerate(cells.split())]
    frame = read_content("site;x\n" + "".join(lines), na=na).frame
    np.testing.assert_array_equal(frame["x"], expected)


def test_sentinel_with_thousands_separator_matches_thousand_in_parquet(tmp_path):
    pd.DataFrame({"x": [1, 1000, 7]}).to_parquet(tmp_path / "t.parquet")
    frame = read_table(tmp_path / "t.parquet", na="1,000").frame
    np.testing.assert_array_equal(frame["x"], [1, np.nan, 7])


def test_na_option_overrides_na_label_beside_other_missing_token(read_content):
    table = read_content("site,x\nNA,1\nN/A,2\nB,4\n", na="NA")
    assert table.frame["site"].isna().tolist() == [True, True, False]
    assert not any("is a label" in note for note in table.notes)


@pytest.mark.parametrize("container", [pd.Index, pd.Series, np.array])
def test_options_accept_array_like_values(read_content, container):
    table = read_content(CLEAN_CSV, drop=container(["1990", "area"]), na=container([0, 2]))
    assert list(table.frame) == ["site", "1991"]
    assert table.frame["1991"].isna().tolist() == [True, False, False, True]


def test_filter_rows_filters_source_index(tmp_path):
    pd.DataFrame({"x": [1.5, 2.5, 7.0]}, index=[30, 10, 25]).to_parquet(tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet")
    filtered = table.filter_rows(table.frame["x"] > 2)
    assert filtered.frame["x"].tolist() == [2.5, 7.0]
    assert filtered.source_index.tolist() == [10, 25]


def test_option_value_nan_does_not_match_other_text(read_content):
    table = read_content("site,x\nA,1\nNan,5\nB,2\n", drop_rows="Nan")
    assert table.frame["site"].tolist() == ["A", "B"]


def test_source_text_keeps_original_digits(read_content):
    table = read_content("code;x;serial\n007;1,50;12345678901234567890\n12;1.200,0;2\n3;NA;3\n")
    assert list(table.frame["code"]) == ["007", "12", "3"]
    assert table.frame["serial"][0] == "12345678901234567890"
    assert table.get_column_text("x").to_pylist() == ["1.50", "1200.0", ""]


def test_common_unit_symbol_is_dropped(read_content):
    frame = read_content('cover,price\n12%,"$1,200.50"\n0.5 %,-$3\n').frame
    assert frame.to_dict("list") == {"cover": [12, 0.5], "price": [1200.5, -3]}


@pytest.mark.parametrize("cells", ["007 012 100", "12_kg 3.5_kg", "a b c 4", "heath Heath"])
def test_suspicious_labels_are_reported(read_content, cells):
    table = read_content("x\n" + cells.replace(" ", "\n").replace("_", " "))
    assert not pd.api.types.is_numeric_dtype(table.frame["x"])
    assert "'x'" in table.notes[0]


@pytest.mark.parametrize(
    ("content", "message", "options", "expected_last_cell"),
    [
        (
            "a;b\nx;12\ny;1,234\n",
            r"line 3, column 'b': '1,234'.*decimal=",
            {"decimal": ","},
            1.234,
        ),
        ("a;b\nx;12\ny;1.234\n", r"line 3.*'1.234'.*decimal=", {"decimal": ","}, 1234),
        ('a,b\nx,12\ny,"1,234"\n', r"line 3.*'1,234'.*decimal=", {"decimal": "."}, 1234),
        ("a,b\nx,ice\ny,1\nz,2\n", r"line 2, column 'b': 'ice'.*na='ice'", {"na": "ice"}, 2),
        ("a,b\nx,1\ny,2\nz,3+\n", r"line 4.*'3\+'.*text='b'", {"text": ["b"]}, "3+"),
        ("a;b\nx;1.5\ny;2,5\n", r"line 3.*'2,5'.*'1.5'", {"text": "b"}, "2,5"),
        ("a,b\nx,5%\ny,0.2\n", r"line 3.*different units", {"text": "b"}, "0.2"),
        ("0.2,0.5\n0.1,0.7\n", r"line 1 looks like data.*header_line=0", {"header_line": 0}, 0.7),
        ("A,2001,3\nA,2002,4\nB,2001,5\n", "looks like data", {"header_line": 0}, 5),
        ("a,a\nb,c\nx,y\n", r"columns 1 and 2 .* 'a'.*header_line", {"header_line": 2}, "y"),
    ],
)
def test_ambiguity_error_names_option_that_resolves_it(
    read_content, content, message, options, expected_last_cell
):
    with pytest.raises(InputError, match=message):
        read_content(content)
    assert read_content(content, **options).frame.iloc[-1, -1] == expected_last_cell


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "empty"),
        ("t.csv", "a,b\n", "no rows"),
        ("t.csv", "a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3 has 2 fields and the header has 3"),
        ("t.csv", "a,b\n1,2\n4,5,6\n7,8\n", "line 3 has 3 fields and the header has 2"),
        ("t.csv", 'a,b\n"x\ny",1\nz,2\nw,oops\n', "line 5, column 'b'"),
        ("t.csv", "site,area\nA,1,5\nB,2,5\n", "line 2 has 3 fields and the header has 2"),
        ("t.csv", 'a,b\nx,1\n"y,2\nz,3\n', "line 3 opens a quote"),
        ("t.csv", b"\x00\x01\x02binary", "argument encoding"),
        ("t.csv.gz", gzip.compress(CLEAN_CSV.encode())[:-12] + bytes(4), "gzip"),
        ("t.xlsx", CLEAN_CSV, "not a readable workbook"),
        ("t.parquet", CLEAN_CSV, "not readable as Parquet"),
    ],
)
def test_malformed_file_error_has_path_and_cause(read_content, name, content, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_content(content, name)


@pytest.mark.parametrize("name", ["absent.csv", "absent.xlsx", "absent.parquet"])
def test_nonexistent_file_is_rejected(tmp_path, name):
    with pytest.raises(InputError, match="No such file"):
        read_table(tmp_path / name)


def test_file_exceeding_memory_is_rejected(read_content, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 100_000)
    with pytest.raises(InputError, match=r"memory.*Parquet"):
        read_content(gzip.compress(b"a,b\n" + b"1,2\n" * 10_000), "t.csv.gz")


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_workbook_title_and_cover_sheet_are_skipped(tmp_path):
    cells = EXPECTED_FRAME.astype(object).where(EXPECTED_FRAME.notna(), None).to_numpy().tolist()
    indented_rows = [[None, *row] for row in [["site", 1990, 1991, "area"], *cells]]
    rows = [["Counts"], [], *indented_rows]
    path = write_workbook(tmp_path / "b.xlsx", About=[["Read me"]], Counts=rows)
    assert_frame_equal(read_table(path).frame, EXPECTED_FRAME)


def test_point_in_workbook_number_is_never_thousands_separator(tmp_path):
    rows = [["x", "y", "day"], [1.234, "2,5", datetime.datetime(2020, 1, 2)]]
    path = write_workbook(tmp_path / "b.xlsx", Data=rows)
    for mark in [None, ","]:
        assert list(read_table(path, decimal=mark).frame.iloc[0]) == [1.234, 2.5, "2020-01-02"]


def test_multiple_sheets_require_sheet_option(tmp_path):
    path = write_workbook(tmp_path / "b.xlsx", One=[["a", "b"], [1, 2]], Two=[["c", "d"], [3, 4]])
    for sheet in [None, "Three"]:
        with pytest.raises(InputError, match=r"'One', 'Two'.*argument sheet"):
            read_table(path, sheet=sheet)
    assert list(read_table(path, sheet="two").frame.columns) == ["c", "d"]


def test_parquet_keeps_types_and_its_index(tmp_path):
    frame = pd.DataFrame(
        {
            "n": pd.array([1, None, 999], dtype="Int64"),
            "size": pd.Categorical(["s", "l", None], ["s", "l"], ordered=True),
            "price": [decimal.Decimal("1.5")] * 3,
        },
        index=pd.Index(["a", "b", "c"], name="site"),
    )
    frame.to_parquet(tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet", na=999).with_label_index()
    expected = frame.assign(n=pd.array([1, None, None], dtype="Int64"), price=1.5)
    assert_frame_equal(table.frame, expected)
    assert get_row_text(table, 0) == ["a", "1", "s", "1.5"]
    assert get_row_text(table, 2) == ["c", "", "", "1.5"]


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("species,x\nteal,1\ncoot,2\n", ["teal", "coot"]),
        ("Site ID,x\n7,1\n9,2\n", [7, 9]),
        (",x\n7,1\n9,2\n", [7, 9]),
        ("code,x\n007,1\n7,2\n", ["007", "7"]),
        ("site,x\n1.1,1\n1.10,2\n", ["1.1", "1.10"]),
        ("age,x\n7,1\n9,2\n", None),
        ("acid,x\n7,1\n9,2\n", None),
        ("site,x\nA,1\nA,2\n", None),
        ("site,x\nA,1\n,2\n", None),
    ],
)
def test_first_column_of_distinct_labels_becomes_index(read_content, content, labels):
    table = read_content(content).with_label_index()
    assert list(table.frame.index) == (labels or [0, 1])
    assert table.frame.shape == (2, 1 if labels else 2)
    assert len(get_row_text(table, 0)) == 2


def test_find_column_ignores_case_and_spaces():
    frame = pd.DataFrame(columns=["Site Name", "COUNT", "Count", 1990])
    assert find_column(frame, "sitename") == "Site Name"
    assert find_column(frame, "1990") == 1990
    assert find_column(frame, "Count") == "Count"
    assert find_column(frame, "year") is None
    with pytest.raises(InputError, match="'COUNT' and 'Count'"):
        find_column(frame, "count")
