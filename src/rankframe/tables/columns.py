"""Type inference for the columns of a grid: numbers or text, decimal marks and missing values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rankframe._utils.labels import is_possible_identifier_name
from rankframe._utils.messages import Message, Option
from rankframe.errors import InputError
from rankframe.tables.delimited import NO_SEPARATOR
from rankframe.tables.grids import EMPTY_TOKEN_CODE, Grid, match_pattern
from rankframe.tables.numeric_values import downcast_to_integer
from rankframe.tables.selection import parse_numbers
from rankframe.tables.tokens import (
    DECIMAL_MARKS,
    NUMERIC_TYPES,
    UNIT_SYMBOLS,
    TokenTable,
    TokenType,
    has_only_two_letter_codes,
)

# With these separators, and in a workbook (None), 1.234 has a decimal point.
_DECIMAL_POINT_SEPARATORS = (",", " ", NO_SEPARATOR, None)
_MAX_REPORTED_MISSING_TOKENS = 6
_MAX_QUOTED_CHARACTERS = 60
# A column that mixes numbers and text can be a categorical scale only within these limits.
_MIN_ROWS_PER_CATEGORY = 5
_MAX_SCALE_CATEGORIES = 20
# With more distinct numbers per distinct text value, a column is meant to be numeric.
_MAX_NUMBERS_PER_TEXT_VALUE = 3


@dataclass(frozen=True)
class ParsedColumn:
    """A column's values, and the text with which its observed cells are written back."""

    values: np.ndarray | pa.Array
    source_text: pa.DictionaryArray


class _Cell(NamedTuple):
    """A cell that a message refers to."""

    location: str
    text: str


class ColumnParser:
    """Parser for all columns of one file, which share their tokens and usually a decimal mark.

    Args:
        column_names: One name for each column of `body`.
        body: The cells below the header.
        sentinels: The user's spellings of a missing value.
        decimal: The user's decimal mark, or None to detect it.
        notes: The list to which notes for the user are appended.

    Attributes:
        column_types: The union of each column's token types.
        fallback_decimal_marks: The decimal marks to assume if no numeric column shows one. The
            caller sets them from rows that it has removed.
    """

    def __init__(
        self,
        column_names: list[str],
        body: Grid,
        sentinels: Sequence[str],
        decimal: str | None,
        notes: list[str],
    ) -> None:
        self._column_names = column_names
        self._body = body
        self._decimal = decimal
        self._notes = notes
        is_point_decimal = decimal is None and body.separator in _DECIMAL_POINT_SEPARATORS
        self._tokens = TokenTable(body.tokens, sentinels, is_point_decimal)
        self._sentinels = sentinels
        self._sentinel_values = self._parse_sentinels()
        self._is_missing_token = np.zeros(len(body.tokens), bool)
        self._cell_types = self._tokens.types[body.codes]
        if self._tokens.is_sentinel.any():
            # A sentinel such as -1 must not make a text column look numeric.
            is_identifier = np.array([is_possible_identifier_name(name) for name in column_names])
            is_sentinel_cell = self._tokens.is_sentinel[body.codes] & ~is_identifier
            self._cell_types[is_sentinel_cell] = TokenType.SENTINEL
        type_unions = np.bitwise_or.reduce(self._cell_types, axis=0)
        self.column_types = [TokenType(int(union)) for union in type_unions]
        self.fallback_decimal_marks = TokenType(0)

    def detect_decimal_marks(self, columns: Iterable[int]) -> TokenType:
        """Return the decimal marks that occur unambiguously in these columns."""
        union = TokenType(0)
        for column in columns:
            union |= self.column_types[column]
        return union & DECIMAL_MARKS

    def parse_columns(self, verbatim_columns: set[int]) -> list[ParsedColumn]:
        """Parse every column. Those in `verbatim_columns` are text, whatever they contain."""
        is_numeric = [
            column not in verbatim_columns and self._is_numeric_column(column)
            for column in range(len(self._column_names))
        ]
        file_marks = self.detect_decimal_marks(np.flatnonzero(is_numeric))
        if not file_marks:
            file_marks = self.fallback_decimal_marks
        if TokenType.DECIMAL_COMMA in file_marks and self._decimal is None:
            self._notes.append("Numbers have decimal commas.")
        parsed_columns = [
            self._parse_numeric_column(column, file_marks)
            if is_numeric[column]
            else self._parse_text_column(column, is_verbatim=column in verbatim_columns)
            for column in range(len(self._column_names))
        ]
        self._report_missing_tokens()
        return parsed_columns

    def to_float_matrix(self, decimal_mark: TokenType) -> np.ndarray:
        """Parse every cell under `decimal_mark`, with NaN for text and sentinels."""
        values = self._tokens.get_numbers(decimal_mark).values
        is_sentinel = self._tokens.is_sentinel | np.isin(
            values, self._sentinel_values[decimal_mark]
        )
        return np.where(is_sentinel, np.nan, values)[self._body.codes]

    def _parse_sentinels(self) -> dict[TokenType, list[float]]:
        """Return the sentinels' values by a column's decimal mark, with key 0 for an unknown one.

        A sentinel such as 1.000 that occurs in the file may be a thousand. Unless the column has
        decimal points, it then matches only by spelling, so that the value 1 stays observed.
        """
        is_ambiguous = (self._tokens.types & int(TokenType.AMBIGUOUS_MARK)) > 0
        ambiguous = self._body.tokens.filter(self._tokens.is_sentinel & is_ambiguous).to_pylist()
        comparable = [text for text in self._sentinels if "," in text or text not in ambiguous]
        return {
            TokenType.DECIMAL_POINT: parse_numbers(self._sentinels),
            TokenType.DECIMAL_COMMA: parse_numbers(comparable, has_decimal_comma=True),
            TokenType(0): parse_numbers(comparable),
        }

    def _is_numeric_column(self, column: int) -> bool:
        """Infer the column's type, and add a note if it has numbers that are read as labels."""
        name = self._column_names[column]
        column_type = self.column_types[column]
        if not column_type & NUMERIC_TYPES:
            self._report_quantities(column)
            return self._is_all_missing(column)
        if TokenType.DIGIT_STRING in column_type and not column_type & DECIMAL_MARKS:
            self._report_text_column(column, TokenType.DIGIT_STRING)
            return False
        if TokenType.TEXT in column_type:
            if not is_possible_identifier_name(name):
                self._validate_mixed_column(column)
                self._report_text_column(column, NUMERIC_TYPES)
            return False
        if name and is_possible_identifier_name(name):
            # As numbers, the plots 1.1 and 1.10 would be equal.
            has_fraction = match_pattern(self._get_distinct_tokens(column), r"\d+\.0*[1-9]\d*")
            if has_fraction.any():
                self._report_text_column(column, NUMERIC_TYPES)
                return False
        return True

    def _is_all_missing(self, column: int) -> bool:
        """Return whether a column without numbers consists of missing values, not of labels."""
        column_type = self.column_types[column]
        if TokenType.TEXT in column_type:
            return False
        is_identifier = is_possible_identifier_name(self._column_names[column])
        if is_identifier and TokenType.EMPTY not in column_type:
            return False
        return not match_pattern(self._get_distinct_tokens(column), "(?i:none)").any()

    def _validate_mixed_column(self, column: int) -> None:
        """Raise `InputError` if a column of numbers and text is mostly numeric."""
        codes = self._body.codes[:, column]
        number_codes = codes[self._find_cells(column, NUMERIC_TYPES)]
        text_codes = codes[self._cell_types[:, column] == TokenType.TEXT]
        distinct_number_count = len(np.unique(number_codes))
        distinct_text_count = len(np.unique(text_codes))

        if _MIN_ROWS_PER_CATEGORY * (distinct_number_count + distinct_text_count) < len(codes):
            text_cells = self._body.tokens.take(text_codes)
            # Hierarchical codes, such as 48.1 and 58.4.1.
            is_hierarchy = match_pattern(text_cells, r"\d+(\.\d+){2,}").all()
            # A scale with an open top category, such as 3, 4 and 5+.
            is_top_coded = (
                distinct_text_count == 1
                and distinct_number_count < _MAX_SCALE_CATEGORIES
                and match_pattern(text_cells, r"\d+ ?\+").all()
            )
            if is_hierarchy or is_top_coded:
                return
        if (
            len(number_codes) >= len(text_codes)
            or distinct_number_count > _MAX_NUMBERS_PER_TEXT_VALUE * distinct_text_count
        ):
            text_cell = self._find_first_cell(column, TokenType.TEXT)
            number_cell = self._find_first_cell(column, NUMERIC_TYPES)
            text = text_cell.text[:_MAX_QUOTED_CHARACTERS]
            raise InputError(
                f"{text_cell.location}: {text!r} is not a number, unlike {number_cell.text!r} in "
                "the same column. Correct it; or if it marks a missing value, pass ",
                Option("na", text),
                "; or if the column contains labels, pass ",
                Option("text", self._column_names[column]),
                ".",
            )

    def _parse_numeric_column(self, column: int, file_marks: TokenType) -> ParsedColumn:
        codes = self._body.codes[:, column]
        decimal_mark = self._resolve_decimal_mark(column, file_marks)
        numbers = self._tokens.get_numbers(decimal_mark or TokenType.DECIMAL_POINT)
        values = numbers.values[codes]
        if TokenType.UNIT_SYMBOL in self.column_types[column]:
            self._validate_unit_symbols(column)
        # Site 999 is a valid identifier, even where a count of 999 marks a missing observation.
        if self._sentinels and not is_possible_identifier_name(self._column_names[column]):
            has_sentinel_value = np.isin(values, self._sentinel_values[decimal_mark])
            values[has_sentinel_value | self._tokens.is_sentinel[codes]] = np.nan
        is_missing = np.isnan(values)
        self._is_missing_token[codes[is_missing]] = True
        source_text = pa.DictionaryArray.from_arrays(pa.array(codes, mask=is_missing), numbers.text)
        return ParsedColumn(downcast_to_integer(values), source_text)

    def _resolve_decimal_mark(self, column: int, file_marks: TokenType) -> TokenType:
        """Return the user's decimal mark, else the column's, else that of the other columns.

        The result is 0 for a column of integers, which needs none.
        """
        column_marks = self.column_types[column] & DECIMAL_MARKS
        if self._decimal is not None:
            mark = TokenType.DECIMAL_POINT if self._decimal == "." else TokenType.DECIMAL_COMMA
            if conflicting_mark := column_marks & ~mark:
                cell = self._find_first_cell(column, conflicting_mark)
                raise InputError(
                    f"{cell.location}: {cell.text!r} is not a number with ",
                    Option("decimal", self._decimal),
                    ". Correct the cell or the option.",
                )
            return mark
        if column_marks == DECIMAL_MARKS:
            comma_cell = self._find_first_cell(column, TokenType.DECIMAL_COMMA)
            point_cell = self._find_first_cell(column, TokenType.DECIMAL_POINT)
            raise InputError(
                f"{comma_cell.location}: {comma_cell.text!r} has a decimal comma, but "
                f"{point_cell.text!r} ({point_cell.location}) has a decimal point. "
                "Use one decimal mark in the column; or pass ",
                Option("decimal", ","),
                " if the points separate thousands, or ",
                Option("text", self._column_names[column]),
                " if these are labels.",
            )
        if column_marks:
            return column_marks
        if TokenType.AMBIGUOUS_MARK not in self.column_types[column]:
            return TokenType(0)
        if file_marks in (TokenType.DECIMAL_POINT, TokenType.DECIMAL_COMMA):
            return file_marks
        cell = self._find_first_cell(column, TokenType.AMBIGUOUS_MARK)
        raise InputError(
            f"{cell.location}: {cell.text!r} may have a decimal mark or a thousands separator. "
            "Specify the decimal mark with ",
            Option("decimal", "."),
            " or ",
            Option("decimal", ","),
            ".",
        )

    def _validate_unit_symbols(self, column: int) -> None:
        """Raise `InputError` unless all numbers have the same symbol, which can then be dropped."""
        name = self._column_names[column]
        rows = np.flatnonzero(self._find_cells(column, NUMERIC_TYPES))
        cells = pc.utf8_normalize(self._body.tokens.take(self._body.codes[rows, column]), "NFKC")
        symbols = pc.replace_substring_regex(cells, f"[^{UNIT_SYMBOLS}]", "")
        mismatch_index = pc.index(pc.not_equal(symbols, symbols[0]), True).as_py()
        if mismatch_index >= 0:
            raise InputError(
                f"{self._format_location(rows[mismatch_index], column)}: "
                f"{cells[mismatch_index].as_py()!r} and {cells[0].as_py()!r} are in different "
                "units. Use one unit; or exclude the row with ",
                Option("drop_rows"),
                "; or pass ",
                Option("text", name),
                " if these are labels.",
            )
        self._notes.append(f"Column {name!r} is read as numbers without {symbols[0]}.")

    def _parse_text_column(self, column: int, *, is_verbatim: bool) -> ParsedColumn:
        name = self._column_names[column]
        codes = self._body.codes[:, column]
        missing_types = TokenType.EMPTY | TokenType.SENTINEL
        if not is_verbatim:
            missing_types |= TokenType.MISSING
        is_missing = self._find_cells(column, missing_types)
        if not is_verbatim and self._is_na_a_label(column):
            is_missing &= codes != pc.index(self._body.tokens, "NA").as_py()
            self._notes.append(
                Message(
                    f"In column {name!r}, 'NA' is a label. If not, pass ", Option("na", "NA"), "."
                )
            )
        self._is_missing_token[codes[is_missing]] = True
        masked_codes = pa.array(codes, mask=is_missing)
        labels = self._tokens.labels.take(masked_codes)
        self._report_near_duplicates(name, labels.unique().drop_null())
        return ParsedColumn(labels, pa.DictionaryArray.from_arrays(masked_codes, self._body.tokens))

    def _is_na_a_label(self, column: int) -> bool:
        """Return whether the column has "NA" among two-letter codes or among row labels."""
        if TokenType.MISSING not in self.column_types[column] or "NA" in self._sentinels:
            return False
        tokens = self._get_distinct_tokens(column)
        if not match_pattern(tokens, "NA").any():
            return False
        if len(tokens) > 2 and has_only_two_letter_codes(tokens):
            return True
        if column > 0:
            return False
        has_unique_labels = len(self._column_names) > 1 and len(tokens) == len(self._body.codes)
        return has_unique_labels or is_possible_identifier_name(self._column_names[column])

    def _report_missing_tokens(self) -> None:
        codes = np.flatnonzero(self._is_missing_token)
        codes = codes[codes != EMPTY_TOKEN_CODE][:_MAX_REPORTED_MISSING_TOKENS]
        if spellings := self._body.tokens.take(codes).to_pylist():
            self._notes.append(f"Read as missing: {', '.join(map(repr, spellings))}.")

    def _report_quantities(self, column: int) -> None:
        """Add a note if every non-empty cell is a number with a unit, such as "12 kg"."""
        if match_pattern(self._get_distinct_tokens(column), r"[\d.,]+ \pL{1,3}|").all():
            self._report_text_column(column, TokenType.TEXT)

    def _report_text_column(self, column: int, example_type: TokenType) -> None:
        if self.column_types[column] & example_type:
            example = self._find_first_cell(column, example_type).text
            self._notes.append(
                f"Column {self._column_names[column]!r} is read as labels, {example!r} among them."
            )

    def _report_near_duplicates(self, column_name: str, labels: pa.Array) -> None:
        """Add a note if two labels differ only in case, Unicode form or a trailing point."""
        keys = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(labels, "NFKC")), ".")
        frequencies = keys.value_counts()
        is_repeated = pc.greater(frequencies.field("counts"), 1)
        repeated_keys = frequencies.field("values").filter(is_repeated)
        if len(repeated_keys):
            first, second = labels.filter(pc.equal(keys, repeated_keys[0]))[:2].to_pylist()
            self._notes.append(
                f"In column {column_name!r}, {first!r} and {second!r} are spelt almost alike."
            )

    def _get_distinct_tokens(self, column: int) -> pa.Array:
        return self._body.tokens.take(np.unique(self._body.codes[:, column]))

    def _find_cells(self, column: int, token_types: TokenType) -> np.ndarray:
        """Return a mask of the column's cells that have any of `token_types`."""
        return (self._cell_types[:, column] & int(token_types)) > 0

    def _find_first_cell(self, column: int, token_types: TokenType) -> _Cell:
        row = int(self._find_cells(column, token_types).argmax())
        return _Cell(self._format_location(row, column), self._body.get_cell(row, column))

    def _format_location(self, row: int, column: int) -> str:
        return f"line {self._body.line_numbers[row]}, column {self._column_names[column]!r}"
