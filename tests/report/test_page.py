"""Escaping, figures, tables and number formats."""

import re

import matplotlib
import numpy as np
import pandas as pd
import pytest

from rankframe.plot.style import create_detached_axes, ensure_axes, escape_label
from rankframe.report.number_format import MISSING_VALUE_TEXT, format_number
from rankframe.report.page import render_figure, render_page, render_table


def extract_cells(html):
    return re.findall(r"<td[^>]*>(.*?)</td>", html)


def test_labels_are_escaped_and_no_external_resource_is_linked():
    name = '"><script>alert(1)</script>'
    frame = pd.DataFrame({name: [name]}, index=pd.Index([name], name=name))
    content = render_table(frame, name) + render_figure(create_detached_axes((2, 1)), name, name)
    html = render_page("base.html", title=name, subtitle=name, content=content)
    assert "<script" not in html
    assert html.count("&lt;script&gt;") == 10
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', html)} == {"data:"}


def test_figure_escapes_mathtext_and_changes_no_global_state():
    original_settings = matplotlib.rcParams.copy()
    ax = create_detached_axes((2, 1))
    ax.set_title(escape_label(r"$\nonsense$"))
    assert ensure_axes(ax) is ax
    assert 'alt="A plot"' in render_figure(ax, "A plot")
    assert ax.figure.canvas.manager is None
    # Comparing through RcParams would resolve the backend, and so change it.
    assert dict.__eq__(matplotlib.rcParams, original_settings)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1234567.8, "1,234,568"),
        (0.012345, "0.0123"),
        (3, "3"),
        (2e-9, "2e-09"),
        (np.nan, MISSING_VALUE_TEXT),
    ],
)
def test_number_keeps_three_significant_digits(value, expected):
    assert format_number(value) == expected


def test_column_format_depends_on_its_values():
    frame = pd.DataFrame(
        {
            "year": [1999, 2000],
            "total": [12000.4, np.nan],
            "index": [1, 1.2345],
            "fraction": [0.5, 1],
        }
    )
    assert extract_cells(render_table(frame, formats={"fraction": ".0%"})) == [
        *["1999", "12,000", "1.00", "50%"],
        *["2000", MISSING_VALUE_TEXT, "1.23", "100%"],
    ]


def test_truncated_table_states_its_row_count():
    html = render_table(pd.DataFrame({"x": range(1500)}), max_rows=3)
    assert extract_cells(html) == ["0", "1", "2"]
    assert "first 3 of 1,500 rows" in html
