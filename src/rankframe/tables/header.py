"""Detection and validation of the header row of a grid."""

import re
from collections import Counter

import numpy as np

from rankframe._utils.labels import is_possible_identifier_name
from rankframe._utils.messages import Message, Option
from rankframe.errors import InputError
from rankframe.tables.grids import EMPTY_TOKEN_CODE, Grid
from rankframe.tables.numeric_values import parse_number

NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
# The number of leading data rows in which the heuristics look for numbers.
SAMPLE_ROW_COUNT = 5
_MAX_CANDIDATE_ROWS = 100
_MAX_COMPARED_ROWS = 1000
_COMMENT_PATTERN = re.compile(r"# |.*:$")
_YEAR_PATTERN = re.compile(r"(19|20)\d\d")
# Text with a letter, unless it spells a missing value or a number in scientific notation.
_NAME_PATTERN = re.compile(
    r"(?!(n[./]?a\.?|#n/a|nan|null|none|inf|[\d.,+-]+e[\d+-]+)$).*[^\W\d]", re.IGNORECASE
)


def find_row_at_line(grid: Grid, line_number: int) -> int:
    """Return the index of the non-empty row that starts on the user's `header_line`."""
    rows = np.flatnonzero((grid.line_numbers == line_number) & grid.codes.any(axis=1))
    if not rows.size:
        raise InputError(
            f"line {line_number} has no column names. Correct ", Option("header_line"), "."
        )
    return int(rows[0])


def detect_header_row(grid: Grid, non_empty_rows: np.ndarray) -> int:
    """Return the first row that names the columns in use. Skipping a row needs clear evidence."""
    rows = non_empty_rows[:_MAX_CANDIDATE_ROWS]
    is_non_empty = grid.codes[rows] != EMPTY_TOKEN_CODE
    cell_counts = is_non_empty.sum(axis=1)
    for index, row in enumerate(rows[:-1]):
        next_row = rows[index + 1]
        covers_columns = _can_name_all_columns(is_non_empty[index], is_non_empty[index + 1 :])
        # R omits the header field above its row labels.
        is_one_field_short = (
            cell_counts[index] == grid.field_counts[row] == grid.field_counts[next_row] - 1
        )
        if not covers_columns and not is_one_field_short:
            continue
        precedes_empty_row = next_row > row + 1
        may_be_title = (
            precedes_empty_row
            or _COMMENT_PATTERN.match(grid.get_cell(row, 0))
            or not covers_columns
        )
        if may_be_title and _is_header_of_numbers(grid, rows[index + 1 :]):
            continue
        if is_one_field_short and cell_counts[index] == 1 and _is_name_row(grid.get_row(next_row)):
            continue

        if index == 0 or _is_header_of_numbers(grid, rows[index:]):
            return int(row)
        max_cell_count_above = cell_counts[:index].max()
        if max_cell_count_above == 1:
            return int(row)
        follows_empty_row = row > rows[index - 1] + 1
        starts_table = follows_empty_row or 2 * max_cell_count_above <= cell_counts[index]
        if starts_table and _is_name_row(grid.get_row(row)):
            return int(row)
        break
    return int(rows[(cell_counts > 1).argmax()])


def _can_name_all_columns(is_non_empty: np.ndarray, is_non_empty_below: np.ndarray) -> bool:
    """Return whether a row has a non-empty cell above each column that the rows below use."""
    # An isolated cell beside the table is not a column.
    min_cell_count = 2 if is_non_empty.sum() > 1 and len(is_non_empty_below) > 1 else 1
    used_columns = np.flatnonzero(is_non_empty_below.sum(axis=0) >= min_cell_count)
    if len(used_columns) > 1:
        # The column of row labels may have no name.
        used_columns = used_columns[1:]
    return bool(is_non_empty[used_columns].all())


def _is_name_row(row: list[str]) -> bool:
    """Return whether the non-empty cells are distinct names, which may include sorted years."""
    cells = [cell for cell in row if cell]
    years = [cell for cell in cells if _YEAR_PATTERN.fullmatch(cell)]
    names = [cell for cell in cells if _NAME_PATTERN.match(cell)]
    if len(years) == 1 and not is_possible_identifier_name(cells[0]):
        return False
    return sorted(years) in (years, years[::-1]) and len({*years, *names}) == len(cells)


def _is_header_of_numbers(grid: Grid, rows: np.ndarray) -> bool:
    """Return whether the first of `rows` has a name above every number in the next few."""
    names = grid.get_row(rows[0])
    numeric_columns = {
        column
        for row in rows[1 : 1 + SAMPLE_ROW_COUNT]
        for column, cell in enumerate(grid.get_row(row))
        if NUMBER_PATTERN.fullmatch(cell)
    }
    if not numeric_columns:
        return False
    return all(names[column] for column in numeric_columns - {0}) and _is_name_row(names)


def validate_unique_names(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            positions = [str(number) for number, other in enumerate(names, 1) if other == name]
            raise InputError(
                f"columns {' and '.join(positions)} are each named {name!r}. Give each a "
                "different name or, if the names are on another line, pass ",
                Option("header_line"),
                ".",
            )


def validate_detected_header(
    names: list[str], body: Grid, line_number: int, notes: list[str]
) -> None:
    """Raise `InputError` if `names` look like a data row. Years, times and codes are valid."""
    numbers = [
        parse_number(name, has_decimal_comma=True)
        for name in names
        if NUMBER_PATTERN.fullmatch(name)
    ]
    if not numbers or _is_name_row(names) or is_possible_identifier_name(names[0]):
        return
    if len(numbers) == len(names):
        notes.append(
            Message(
                f"Line {line_number} is used as column names. If it is data, pass ",
                Option("header_line", 0),
                ".",
            )
        )
    has_measurements = any(number % 1 or number < 0 for number in numbers)
    sorted_distinct = sorted(set(numbers))
    is_increasing = numbers == sorted_distinct
    is_decreasing = numbers[::-1] == sorted_distinct
    if len(numbers) > 4 and (is_increasing or is_decreasing):
        return
    # Fewer numbers are often sorted by coincidence, so they must also be non-negative integers.
    if len(numbers) > 1 and is_increasing and not has_measurements:
        return
    sample = body.select(slice(_MAX_COMPARED_ROWS))
    recurring_name_count = sum(
        name in sample.get_column(column).to_pylist() for column, name in enumerate(names)
    )
    if 2 * recurring_name_count >= len(names) or has_measurements:
        raise InputError(
            f"line {line_number} looks like data, not column names: {', '.join(names[:5])}. Pass ",
            Option("header_line", 0),
            " if the file has no header, or ",
            Option("header_line", int(line_number)),
            " if these are the column names.",
        )
