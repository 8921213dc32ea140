"""Reads one worksheet of an Excel or OpenDocument workbook as a grid."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetVisibleEnum,
)

from rankframe._utils.memory import require_memory
from rankframe._utils.messages import Option
from rankframe.errors import InputError
from rankframe.tables.grids import FILE_TOO_LARGE_HINT, Grid, build_grid

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# Measured on the densest files.
_PEAK_BYTES_PER_FILE_BYTE = 60
_PEAK_BYTES_PER_XML_BYTE = 4
# calamine allocates a sheet's whole bounding rectangle. Above this many cells, it may have at most
# `_MAX_SPARSITY_RATIO` cells for each non-empty one.
_MAX_SPARSE_SHEET_CELLS = 1_000_000
_MAX_SPARSITY_RATIO = 100
_NON_EMPTY_CELL_PATTERN = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"[^>]*(?<!/)>')
# A formula whose result is the empty string has the type "str", and does have a value.
_UNCALCULATED_FORMULA_PATTERN = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


def read_workbook(path: Path, sheet: str | int | None, decimal: str, notes: list[str]) -> Grid:
    """Read one sheet, formatting its numbers with the decimal mark `decimal`.

    `sheet` is a name, a number counted from 1, or None for the only visible sheet with a table.
    """
    required_bytes = path.stat().st_size * _PEAK_BYTES_PER_FILE_BYTE
    require_memory(required_bytes, "Reading it", FILE_TOO_LARGE_HINT)
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet_names = _list_candidate_sheets(workbook, sheet)
            for name, xml in _iter_sheet_xml(path, sheet_names):
                _validate_formulas(name, xml)
                _validate_density(name, xml)
            worksheet = _load_table_sheet(workbook, sheet_names, notes)
            rows = [[""]] if worksheet is None else _read_rows(worksheet)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"it is not a readable workbook ({error}). Save it again.") from error
    strings = [_format_cell(cell, decimal) for row in rows for cell in row]
    return build_grid(
        pa.array(strings, pa.large_string()).dictionary_encode(),
        field_counts=np.array([len(row) for row in rows]),
        line_numbers=np.arange(len(rows)) + 1,
        separator=None,
    )


def _list_candidate_sheets(workbook: CalamineWorkbook, sheet: str | int | None) -> list[str]:
    """Return the name of the requested sheet, or the names of all visible ones."""
    if sheet is None:
        return [
            metadata.name
            for metadata in workbook.sheets_metadata
            if metadata.visible == SheetVisibleEnum.Visible
        ]
    names = workbook.sheet_names
    names_by_key = {str(number): name for number, name in enumerate(names, 1)}
    names_by_key |= {name.strip().casefold(): name for name in names}
    key = str(sheet).strip().casefold()
    if key not in names_by_key:
        raise InputError(
            f"there is no sheet {str(sheet)!r}. Choose one of {', '.join(map(repr, names))} with ",
            Option("sheet"),
            ".",
        )
    return [names_by_key[key]]


def _load_table_sheet(
    workbook: CalamineWorkbook, sheet_names: list[str], notes: list[str]
) -> CalamineSheet | None:
    """Return the only sheet among `sheet_names` that has a table, or None if all are empty."""
    sheets = [_load_sheet(workbook, name) for name in sheet_names]
    sheets = [sheet for sheet in sheets if sheet.height]
    if not sheets:
        return None
    # A cover sheet with a few lines of text is not a table.
    sheets = [sheet for sheet in sheets if sheet.width > 1] or sheets
    if len(sheets) > 1:
        names = ", ".join(repr(sheet.name) for sheet in sheets)
        raise InputError(
            f"several sheets contain data: {names}. Choose one with ", Option("sheet"), "."
        )
    if len(workbook.sheet_names) > 1:
        notes.append(f"The table is on the sheet {sheets[0].name!r}.")
    return sheets[0]


def _load_sheet(workbook: CalamineWorkbook, name: str) -> CalamineSheet:
    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _read_rows(sheet: CalamineSheet) -> list[list[Any]]:
    """Return the cell values, repeating a vertically merged cell in each of its rows."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        if left == right < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows


def _iter_sheet_xml(path: Path, sheet_names: list[str]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and XML of each listed sheet of an .xlsx file; nothing for other formats.

    calamine hides uncalculated formulas and exhausts memory on sparse sheets, so the XML is
    validated first.
    """
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive, suppress(KeyError):
        relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets_by_id = {element.get("Id"): element.get("Target", "") for element in relationships}
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        for sheet in workbook.iterfind(".//{*}sheet"):
            if sheet.get("name") not in sheet_names:
                continue
            relationship_id = next(value for key, value in sheet.items() if key.endswith("}id"))
            target = targets_by_id[relationship_id]
            member = archive.getinfo(target[1:] if target.startswith("/") else f"xl/{target}")
            required_bytes = member.file_size * _PEAK_BYTES_PER_XML_BYTE
            require_memory(required_bytes, "Reading it", FILE_TOO_LARGE_HINT)
            yield sheet.attrib["name"], archive.read(member)


def _validate_formulas(sheet_name: str, xml: bytes) -> None:
    if b"<f" not in xml:
        return
    if match := _UNCALCULATED_FORMULA_PATTERN.search(xml):
        raise InputError(
            f"cell {match[1].decode()} of the sheet {sheet_name!r} has a formula with no stored "
            "value. Open the workbook in a spreadsheet program, and save it."
        )


def _validate_density(sheet_name: str, xml: bytes) -> None:
    cell_references = _NON_EMPTY_CELL_PATTERN.findall(xml)
    if not cell_references:
        return
    columns = {column for column, _ in cell_references}
    last_column = max(columns, key=_parse_column_letters)
    _, last_row = cell_references[-1]
    area = int(last_row) * _parse_column_letters(last_column)
    if area > max(_MAX_SPARSE_SHEET_CELLS, _MAX_SPARSITY_RATIO * len(cell_references)):
        raise InputError(
            f"the sheet {sheet_name!r} extends to row {int(last_row)} and column "
            f"{last_column.decode()}, but is nearly empty. Clear the cells outside the table, "
            "which may contain only a space."
        )


def _parse_column_letters(letters: bytes) -> int:
    """Return the number of a spreadsheet column: 1 for A, and 27 for AA."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def _format_cell(cell: object, decimal: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    if isinstance(cell, CellError):
        return cell.value
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell)
