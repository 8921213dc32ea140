"""Extraction of the table from a grid, without titles, unit rows, footnotes and empty rows."""

import re
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from rankframe._utils.labels import is_possible_identifier_name
from rankframe._utils.messages import Option
from rankframe.errors import InputError
from rankframe.tables.grids import EMPTY_TOKEN_CODE, Grid, normalize_unicode
from rankframe.tables.header import (
    NUMBER_PATTERN,
    SAMPLE_ROW_COUNT,
    detect_header_row,
    find_row_at_line,
    validate_detected_header,
    validate_unique_names,
)

_MAX_FOOTNOTE_ROWS = 100
_MAX_SAMPLED_LABELS = 50
# Longer text directly below the table is a footnote, not a row label.
_MAX_LABEL_WORDS = 7
_MIN_ROWS_FOR_SUBHEADER = 20
_MIN_ROWS_PER_CATEGORY = 10
_FOOTNOTE_PATTERN = re.compile(
    r"[#*†©]+\s|\*+\w|```|(source|note|remark|bron|quelle)s?\b(.*:| ?\d*\.)|.*\w ?: ", re.IGNORECASE
)
_UNIT_PATTERN = re.compile(r"\(\D*\d?\)|\[\D*\d?\]|-|")


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 row" or "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def extract_table(grid: Grid, header_line: int | None, notes: list[str]) -> tuple[list[str], Grid]:
    """Return the column names and the grid of data cells.

    `header_line` is the line number of the header, 0 if there is none, or None to detect it.
    """
    names, first_body_row = _read_header(grid, header_line, notes)
    body = grid.select(slice(first_body_row, None))
    if sum(map(bool, names)) == 1 and np.count_nonzero(body.codes.any(axis=0)) <= 1:
        body = _drop_trailing_blank_lines(body)
    else:
        body = _drop_non_data_rows(body, names[0], notes)
    if not len(body.codes):
        raise InputError("it has column names but no rows. Check that the whole table was saved.")
    if _is_row_label_field_omitted(names, body):
        names = ["", *names]
        notes.append("The header is one name short, so the first column is used as row labels.")
    _validate_field_counts(names, body)
    names, body = _resolve_unnamed_columns(names, body, notes)
    if header_line is None:
        validate_detected_header(names, body, grid.line_numbers[first_body_row - 1], notes)
    validate_unique_names(names)
    return names, replace(body, codes=np.asfortranarray(body.codes))


def _read_header(grid: Grid, header_line: int | None, notes: list[str]) -> tuple[list[str], int]:
    """Return the column names and the index of the first row below them."""
    non_empty_rows = np.flatnonzero(grid.codes.any(axis=1))
    if not non_empty_rows.size:
        raise InputError("it is empty. Check that the table was saved.")
    if header_line == 0:
        is_used = np.trim_zeros(grid.codes.any(axis=0), "b")
        names = [
            f"column {column + 1}" if is_used[column] else "" for column in range(len(is_used))
        ]
        return names, non_empty_rows[0]
    if header_line is None:
        header_row = detect_header_row(grid, non_empty_rows)
    else:
        header_row = find_row_at_line(grid, header_line)
    if header_row > non_empty_rows[0]:
        notes.append(
            f"The column names are on line {grid.line_numbers[header_row]}; "
            "the lines above it were left out."
        )
    return [normalize_unicode(name) for name in grid.get_fields(header_row)], header_row + 1


def _resolve_unnamed_columns(
    names: list[str], body: Grid, notes: list[str]
) -> tuple[list[str], Grid]:
    """Drop the unnamed columns that are empty, and generate names for the others."""
    names = names + [""] * (body.codes.shape[1] - len(names))
    has_name = np.array([bool(name) for name in names])
    columns = np.flatnonzero(body.codes.any(axis=0) | has_name)
    # An unnamed first column contains row labels, and is written back without a name.
    for column in columns[1:]:
        if not names[column]:
            names[column] = f"column {column + 1}"
            notes.append(f"Column {column + 1} has no name, and is called {names[column]!r}.")
    return [names[column] for column in columns], body.select(columns=columns)


def _drop_trailing_blank_lines(body: Grid) -> Grid:
    """Trim a single-column table, in which other empty rows are missing values."""
    is_data_row = body.codes.any(axis=1)
    if body.separator:
        # A line with an empty field, such as "", is not blank.
        is_data_row |= body.field_counts == 1
    data_rows = np.flatnonzero(is_data_row)
    row_count = data_rows[-1] + 1 if data_rows.size else 0
    return body.select(slice(row_count))


def _drop_non_data_rows(body: Grid, first_column_name: str, notes: list[str]) -> Grid:
    """Drop footnotes, a row of units, a subheader and empty rows."""
    cell_counts = np.count_nonzero(body.codes, axis=1)
    rows = np.flatnonzero(cell_counts)
    if not rows.size:
        return body.select(rows)
    label_column = int(body.codes.any(axis=0).argmax())
    if footnote_count := _count_footnote_rows(body, rows, cell_counts, label_column):
        first_footnote_row = rows[-footnote_count]
        line_number = body.line_numbers[first_footnote_row]
        text = body.get_cell(first_footnote_row, label_column)
        notes.append(f"Left out the notes from line {line_number} on: {text[:40]!r}.")
        rows = rows[:-footnote_count]
    if _has_unit_row(body, rows, label_column):
        notes.append(f"Left out the units on line {body.line_numbers[rows[0]]}.")
        rows = rows[1:]
    if _has_subheader(body.codes[rows], label_column):
        notes.append(f"Left out line {body.line_numbers[rows[0]]}, a second line of headings.")
        rows = rows[1:]

    has_only_separators = (cell_counts == 0) & (body.field_counts > 1)
    if not _has_row_labels(body, rows, label_column, first_column_name):
        # Unlabelled rows are identified by position, so the empty ones between them must stay.
        empty_rows = np.flatnonzero(has_only_separators)
        rows = np.union1d(rows, empty_rows[(rows[0] < empty_rows) & (empty_rows < rows[-1])])
    if dropped_count := int(np.count_nonzero(np.delete(has_only_separators, rows))):
        notes.append(f"Left out {format_count(dropped_count, 'empty row')}.")
    return body.select(rows)


def _has_row_labels(body: Grid, rows: np.ndarray, label_column: int, column_name: str) -> bool:
    """Return whether `label_column` is complete, and an identifier by name or distinct text."""
    label_codes = body.codes[rows, label_column]
    if not label_codes.all():
        return False
    if is_possible_identifier_name(column_name):
        return True
    sample = [body.get_cell(row, label_column) for row in rows[:SAMPLE_ROW_COUNT]]
    is_numeric = all(map(NUMBER_PATTERN.fullmatch, sample))
    return not is_numeric and len(np.unique(label_codes)) == len(rows)


def _has_unit_row(body: Grid, rows: np.ndarray, label_column: int) -> bool:
    """Return whether the first of `rows` contains only units, such as "(kg)", above numbers."""
    cells = body.get_row(rows[0])
    if not (all(map(_UNIT_PATTERN.fullmatch, cells)) and _has_numbers(body, rows[1:])):
        return False
    is_only_unlabelled_row = not cells[label_column] and body.codes[rows[1:], label_column].all()
    return is_only_unlabelled_row or any(len(cell) > 1 for cell in cells)


def _has_numbers(body: Grid, rows: np.ndarray) -> bool:
    """Return whether the first few of `rows` contain a number other than a row label."""
    first_value_column = 1 if body.codes.shape[1] > 1 else 0
    return any(
        NUMBER_PATTERN.fullmatch(cell)
        for row in rows[:SAMPLE_ROW_COUNT]
        for cell in body.get_row(row)[first_value_column:]
    )


def _has_subheader(codes: np.ndarray, label_column: int) -> bool:
    """Return whether only the first row has no label, and its cells recur in no other row."""
    if len(codes) < _MIN_ROWS_FOR_SUBHEADER:
        return False
    if codes[0, label_column] != EMPTY_TOKEN_CODE or not codes[1:, label_column].all():
        return False
    headed_codes = codes[:, codes[0] != EMPTY_TOKEN_CODE]
    categorical_column_count = sum(
        _MIN_ROWS_PER_CATEGORY * len(np.unique(column)) < len(codes) for column in headed_codes.T
    )
    return categorical_column_count > 1 and not (headed_codes[1:] == headed_codes[0]).any()


def _count_footnote_rows(
    body: Grid, rows: np.ndarray, cell_counts: np.ndarray, label_column: int
) -> int:
    """Return how many of the last `rows` are footnotes.

    A site without observations also has text in its first cell only, so a footnote must differ
    from the row labels in length or form.
    """
    is_short = body.field_counts < body.field_counts[rows[0]]

    def is_candidate(row: int) -> bool:
        text = body.get_cell(row, label_column)
        if not text:
            return False
        is_key_and_value = cell_counts[row] == 2 and text.endswith(":")
        is_split_by_separator = is_short[row] and _FOOTNOTE_PATTERN.match(text)
        return bool(cell_counts[row] == 1 or is_key_and_value or is_split_by_separator)

    first_candidate = len(rows)
    min_index = max(1, len(rows) - _MAX_FOOTNOTE_ROWS)
    while first_candidate > min_index and is_candidate(rows[first_candidate - 1]):
        first_candidate -= 1
    if first_candidate == len(rows):
        return 0

    labels = body.tokens.take(np.unique(body.codes[rows[:first_candidate], label_column]))
    max_label_length = pc.max(pc.utf8_length(labels)).as_py()
    labels_resemble_footnotes = any(
        _FOOTNOTE_PATTERN.match(label + " ") for label in labels[:_MAX_SAMPLED_LABELS].to_pylist()
    )
    for index in range(first_candidate, len(rows)):
        row = rows[index]
        text = body.get_cell(row, label_column)
        is_detached = row > rows[index - 1] + 1 or is_short[row]
        max_word_count = 1 if is_detached else _MAX_LABEL_WORDS
        is_sentence = len(text) > max_label_length and len(text.split()) > max_word_count
        if is_sentence or (_FOOTNOTE_PATTERN.match(text + " ") and not labels_resemble_footnotes):
            return len(rows) - index
    return 0


def _is_row_label_field_omitted(names: list[str], body: Grid) -> bool:
    """Return whether the header has no field above distinct row labels, as R writes it."""
    has_named_labels = is_possible_identifier_name(names[0]) and not body.get_cell(0, 0).isdigit()
    if body.separator == "," and has_named_labels:
        # The extra field more likely comes from an unquoted decimal comma.
        return False
    return bool(
        (body.field_counts == len(names) + 1).all()
        and body.codes[:, len(names)].any()
        and len(np.unique(body.codes[:, 0])) == len(body.codes)
    )


def _validate_field_counts(names: list[str], body: Grid) -> None:
    required_field_count = max(number for number, name in enumerate(names, 1) if name)
    is_too_short = (body.field_counts < required_field_count) & body.codes.any(axis=1)
    is_too_long = body.codes[:, len(names) :].any(axis=1)
    invalid_rows = np.flatnonzero(is_too_short | is_too_long)
    if invalid_rows.size:
        row = int(invalid_rows[0])
        text = (body.separator or ",").join(body.get_fields(row))
        raise InputError(
            f"line {body.line_numbers[row]} has {format_count(body.field_counts[row], 'field')} "
            f"and the header has {len(names):,}: {text[:60]!r}. Give it one field for each "
            "column, with quotes around text that contains the separator; or pass ",
            Option("separator"),
            " or ",
            Option("header_line"),
            " if those were detected incorrectly.",
        )
