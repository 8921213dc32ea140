"""Property tests: for any input, the reader returns the correct table or raises InputError."""

import csv
import io
from contextlib import suppress

import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from rankframe import InputError
from rankframe.tables.reading import read_table
from rankframe.tables.writing import write_csv

FUZZ_SETTINGS = settings(max_examples=100, derandomize=True, deadline=None, database=None)

LABELS = ["lake", "Séjoumi", "a, b", "x;y", 'the "big" one', "two\nlines", "=1+1", "None", "l'île"]
CELL_STRATEGIES = [
    st.integers(-5000, 5_000_000),
    st.integers(-(10**7), 10**7).map(lambda number: number / 100),
    st.sampled_from(LABELS),
]
TEXT_FRAGMENTS = [
    *',,,;;\t|\n\n\n\r""\' .-+#%$=0019e',
    *["NA", "site", "Total", "1,234", "1.5", "007", "inf", "é", "\u2212", "\uff11", "²", "(kg)"],
    *["sep=;\n", "Note: x", "1990", "\ufeff", "a,b\n", "1,2\n"],
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "table.csv"


@st.composite
def generate_table(draw):
    row_count = draw(st.integers(1, 6))
    table = {"site": [f"Site {row}" for row in range(row_count)]}
    has_year_names = draw(st.booleans())
    strategies = draw(st.lists(st.sampled_from(CELL_STRATEGIES), min_size=1, max_size=4))
    for index, strategy in enumerate(strategies):
        name = str(1990 + index) if has_year_names else f"x{index}"
        table[name] = draw(st.lists(st.none() | strategy, min_size=row_count, max_size=row_count))
    return table


def to_column_lists(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


@FUZZ_SETTINGS
@given(
    table=generate_table(),
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    missing_token=st.sampled_from(["", "NA", "#N/A"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["Waterbird counts"]], [["Counts"], []]]),
    footnotes=st.sampled_from([[], [[], ["Source: a survey"]]]),
)
def test_any_csv_dialect_round_trips(
    path, table, separator, decimal, missing_token, encoding, line_ending, quoting, title, footnotes
):
    def format_cell(cell):
        if isinstance(cell, float):
            return str(cell).replace(".", decimal)
        return missing_token if cell is None else cell

    rows = [map(format_cell, row) for row in zip(*table.values(), strict=True)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_ending, quoting=quoting)
    writer.writerows([*title, list(table), *rows, *footnotes])
    path.write_bytes(text.getvalue().encode(encoding))
    assert to_column_lists(read_table(path).frame) == table


@FUZZ_SETTINGS
@given(table=generate_table())
def test_write_csv_round_trips(path, table):
    write_csv(pd.DataFrame(table), path)
    assert to_column_lists(read_table(path).frame) == table


@FUZZ_SETTINGS
@given(
    content=st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=40).map("".join).map(str.encode)
    | st.binary(max_size=60),
    options=st.fixed_dictionaries(
        {},
        optional={
            "na": st.sampled_from(["1", "a", ""]),
            "decimal": st.sampled_from(".,"),
            "separator": st.sampled_from([";", "space", "é"]),
            "header_line": st.integers(0, 2),
        },
    ),
)
def test_arbitrary_bytes_give_consistent_table_or_input_error(path, content, options):
    path.write_bytes(content)
    with suppress(InputError):
        table = read_table(path, **options).with_label_index()
        assert table.frame.size
        is_empty_text = table.to_text_frame(pd.DataFrame())[table.frame.columns] == ""
        assert (table.frame.isna().to_numpy() == is_empty_text.to_numpy()).all()
        for name, values in table.frame.select_dtypes("number").items():
            cells = table.get_column_text(name).to_pylist()
            assert [float(cell) for cell in cells if cell] == list(values.dropna())
