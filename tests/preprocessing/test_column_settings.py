"""Families and bounds by column name."""

import pandas as pd
import pytest

from rankframe.preprocessing.cells import LongTable
from rankframe.preprocessing.column_settings import ColumnSetting, resolve_bounds, resolve_families

RECORDS = pd.DataFrame({"SITE": ["a"], "YEAR": [2001], "COUNT": [3]})
LONG_TABLE = LongTable(RECORDS, "SITE", ("YEAR",), "COUNT")


@pytest.mark.parametrize("name", ["", "COUNT", "count"])
def test_setting_of_value_column_applies_to_all_columns(name):
    assert resolve_bounds([ColumnSetting(name, (0, 9))], RECORDS, LONG_TABLE) == (0, 9)
    assert resolve_families([ColumnSetting(name, "gamma")], RECORDS, LONG_TABLE) == ("gamma", {})


def test_column_of_wide_table_gets_its_spelling_in_the_file():
    assert resolve_bounds([ColumnSetting("count", (0, 9))], RECORDS, None) == {"COUNT": (0, 9)}
