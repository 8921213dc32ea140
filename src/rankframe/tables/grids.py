"""A text file or worksheet as a grid of strings, before header detection and type inference."""

import unicodedata
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rankframe._utils.memory import require_memory
from rankframe.tables.writing import FORMULA_PREFIX_PATTERN

FILE_TOO_LARGE_HINT = (
    "Save it as Parquet, which `rankframe impute` processes in partitions with Dask."
)
# Peak memory of a table that has been read.
PEAK_BYTES_PER_CELL = 24
EMPTY_TOKEN_CODE = 0
_PADDING_CHARACTERS = " \t\r\n\xa0\u2007\u2009\u202f\u3000\u200b\ufeff\x1a"

type Selector = slice | np.ndarray | list[int]


@dataclass(frozen=True)
class Grid:
    """Dictionary-encoded cells, so that each distinct string is examined only once.

    Attributes:
        tokens: The distinct strings. The empty string is at index `EMPTY_TOKEN_CODE`.
        codes: Each cell's index into `tokens`, shape `(row_count, column_count)`.
        field_counts: The number of fields that each row has in the file.
        line_numbers: The line on which each row starts, counted from 1.
        separator: The field separator, or None for a worksheet.
    """

    tokens: pa.Array
    codes: np.ndarray
    field_counts: np.ndarray
    line_numbers: np.ndarray
    separator: str | None = None

    def get_cell(self, row: int, column: int) -> str:
        return self.tokens[int(self.codes[row, column])].as_py()

    def get_row(self, row: int) -> list[str]:
        """Return the row's cells, padded with empty strings to the width of the grid."""
        return self.tokens.take(self.codes[row]).to_pylist()

    def get_fields(self, row: int) -> list[str]:
        """Return the row's cells without padding."""
        return self.get_row(row)[: self.field_counts[row]]

    def get_column(self, column: int) -> pa.Array:
        return self.tokens.take(self.codes[:, column])

    def select(self, rows: Selector = slice(None), columns: Selector = slice(None)) -> Grid:
        return replace(
            self,
            codes=self.codes[rows][:, columns],
            field_counts=self.field_counts[rows],
            line_numbers=self.line_numbers[rows],
        )


def build_grid(
    cells: pa.DictionaryArray,
    field_counts: np.ndarray,
    line_numbers: np.ndarray,
    separator: str | None,
) -> Grid:
    """Arrange row-major `cells` in a grid, trimming whitespace and undoing formula escapes."""
    tokens = pc.utf8_trim(cells.dictionary, _PADDING_CHARACTERS)
    if pc.any(pc.starts_with(tokens, "'")).as_py():
        tokens = pc.replace_substring_regex(tokens, f"^'({FORMULA_PREFIX_PATTERN})", r"\1")
    # Trimming can make tokens equal, so they are encoded again, with the empty token first.
    encoded = pa.concat_arrays([pa.array([""], tokens.type), tokens]).dictionary_encode()
    new_codes = encoded.indices.to_numpy()[1:]

    row_count = len(field_counts)
    column_count = max(1, int(field_counts.max()))
    require_memory(
        row_count * column_count * PEAK_BYTES_PER_CELL,
        f"A table of {row_count:,} x {column_count:,}",
        FILE_TOO_LARGE_HINT,
    )
    codes = np.zeros((row_count, column_count), np.int32)
    has_field = np.arange(column_count) < field_counts[:, None]
    codes[has_field] = new_codes[cells.indices.to_numpy()]
    return Grid(encoded.dictionary, codes, field_counts, line_numbers, separator)


def match_pattern(strings: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the strings that fully match an RE2 regular expression."""
    return pc.match_substring_regex(strings, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def normalize_unicode(label: str) -> str:
    """Compose accents (NFC) and replace no-break spaces, so that labels that look equal are."""
    return unicodedata.normalize("NFC", label).replace("\xa0", " ")
