"""Delimited text files: decompression, decoding, separator detection and splitting into fields."""

import codecs
import csv
import gzip
import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rankframe._utils.memory import require_memory
from rankframe._utils.messages import Message, Option
from rankframe.errors import InputError
from rankframe.tables.grids import FILE_TOO_LARGE_HINT, Grid, build_grid, match_pattern

if TYPE_CHECKING:
    from _csv import Reader

# In order of preference, for separators that fit a file equally well.
SEPARATOR_NAMES = {"\t": "tab", ";": "semicolon", "|": "pipe", ",": "comma", " ": "space"}
# The separator of a single-column file. Decoding rejects text that contains it.
NO_SEPARATOR = "\0"
# Measured on the densest files, which have one-digit cells.
_PEAK_BYTES_PER_TEXT_BYTE = 25
_MAX_DEFLATE_RATIO = 1032
# A table has too little text to tell the single-byte code pages apart, so only one is tried.
_DEFAULT_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_MAX_SAMPLE_CHARACTERS = 1_000_000
_MAX_SAMPLE_LINES = 200
_SEPARATOR_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
# A number with a decimal comma, or text without any separator.
_SINGLE_FIELD = re.compile(r"[+-]?[\d.]*,?\d+\s*|[^,;|\t ]*")


def read_delimited(
    path: Path, separator: str | None, encoding: str | None, notes: list[str]
) -> Grid:
    """Read a CSV, TSV or similar file, which may be gzip-compressed.

    A `separator` or `encoding` of None is detected, and the result is appended to `notes`.
    """
    text = _decode_text(_read_bytes(path), encoding, notes)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if declaration := _SEPARATOR_DECLARATION.match(text):
        text = text[declaration.end() :]
        separator = separator or declaration[1]
    if separator is None:
        separator = _detect_separator(text, allow_space=".csv" not in path.name.lower())
        if separator in SEPARATOR_NAMES and separator != ",":
            notes.append(f"Columns are separated by {SEPARATOR_NAMES[separator]}s.")
    else:
        separator = _parse_separator_option(separator)
    return _split_vectorized(text, separator) or _split_with_csv_reader(text, separator)


def _parse_separator_option(option: str) -> str:
    separators_by_name = {name: separator for separator, name in SEPARATOR_NAMES.items()}
    separators_by_name[r"\t"] = "\t"
    separator = separators_by_name.get(option.lower(), option)
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(f"The separator must be a character, 'tab' or 'space', not {separator!r}.")
    return separator


def _read_bytes(path: Path) -> bytes:
    """Return the uncompressed content, after checking that there is memory to parse it."""
    is_compressed = path.suffix.lower() == ".gz"
    size = _estimate_uncompressed_size(path) if is_compressed else path.stat().st_size
    require_memory(size * _PEAK_BYTES_PER_TEXT_BYTE, "Reading it", FILE_TOO_LARGE_HINT)
    content = path.read_bytes()
    return gzip.decompress(content) if is_compressed else content


def _estimate_uncompressed_size(path: Path) -> int:
    """Read the size from the last four bytes of a gzip file, and clip it to the possible range."""
    compressed_size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(0, compressed_size - 4))
        stored_size = int.from_bytes(file.read(), "little")
    return int(np.clip(stored_size, compressed_size, _MAX_DEFLATE_RATIO * compressed_size))


def _decode_text(content: bytes, encoding: str | None, notes: list[str]) -> str:
    candidates = _DEFAULT_ENCODINGS
    if encoding:
        try:
            candidates = [codecs.lookup(encoding).name.removesuffix("-sig")]
        except LookupError:
            raise InputError(
                Option("encoding", encoding), " is unknown. Try utf-8 or cp1250."
            ) from None
    # A table does not resemble prose. The minimal sample disables the language heuristics, so
    # that the encoding is chosen by whether it can decode the bytes.
    match = charset_normalizer.from_bytes(
        content,
        steps=1,
        chunk_size=1,
        threshold=np.inf,
        cp_isolation=candidates,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(
            f"it is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. "
            "Specify its encoding with ",
            Option("encoding"),
            ", or save it as CSV, .xlsx or .parquet.",
        )
    text = str(match)
    if match.encoding == "cp1252" and not encoding and not text.isascii():
        notes.append(
            Message(
                "The text was read as Windows-1252. If letters look wrong, pass ",
                Option("encoding"),
                ".",
            )
        )
    return text


def _create_csv_reader(text: str, separator: str) -> Reader:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def _detect_separator(text: str, *, allow_space: bool) -> str:
    """Return the separator that gives the most lines an equal field count, or `NO_SEPARATOR`."""
    lines = text[:_MAX_SAMPLE_CHARACTERS].split("\n", _MAX_SAMPLE_LINES)[:_MAX_SAMPLE_LINES]
    lines = [line.strip(" ") for line in lines if line.strip() and not line.startswith("# ")]
    if not lines:
        return NO_SEPARATOR
    are_commas_decimal = "," not in lines[0] and all(map(_SINGLE_FIELD.fullmatch, lines[1:]))
    sample = "\n".join(lines)
    best_separator = NO_SEPARATOR
    best_score = 0
    for separator in SEPARATOR_NAMES:
        if separator == " " and (best_score > 0 or not allow_space):
            continue
        if separator == "," and are_commas_decimal:
            continue
        score = _score_separator(sample, separator)
        if score > best_score:
            best_separator = separator
            best_score = score
    return best_separator


def _score_separator(sample: str, separator: str) -> int:
    """Count the rows that `separator` splits, and again those with the modal field count."""
    field_counts = []
    # An unclosed quote is reported later, with its line number.
    with suppress(csv.Error):
        for row in _create_csv_reader(sample, separator):
            field_counts.append(len(row))
    split_rows = [row for row, field_count in enumerate(field_counts) if field_count > 1]
    if not split_rows:
        return 0
    frequencies = Counter(field_counts[row] for row in split_rows)
    modal_field_count, modal_row_count = frequencies.most_common(1)[0]
    # A character that occurs in scattered cells of a single column is not a separator.
    is_scattered = (
        modal_field_count == 2
        and 2 * len(split_rows) <= len(field_counts)
        and (np.diff(split_rows) > 1).any()
    )
    splits_first_row = field_counts[0] > 1
    if splits_first_row or (len(split_rows) > 1 and not is_scattered):
        return modal_row_count + len(split_rows)
    return 0


def _split_vectorized(text: str, separator: str) -> Grid | None:
    """Split at all delimiters outside quotes. Return None if a quote does not enclose a field.

    The CSV readers of Arrow and pandas are unsuitable: they do not report each row's field count.
    """
    if separator == " " or not separator.isascii():
        return None
    data = np.frombuffer((text + "\n").encode(), np.uint8)
    is_newline = data == ord("\n")
    is_field_end = is_newline | (data == ord(separator))
    has_quotes = '"' in text
    if has_quotes:
        is_field_end &= ~np.logical_xor.accumulate(data == ord('"'))
        if not is_field_end[-1]:
            return None
    field_offsets = np.flatnonzero(np.r_[True, is_field_end]).astype(np.int64, copy=False)
    fields = pa.LargeStringArray.from_buffers(
        len(field_offsets) - 1, pa.py_buffer(field_offsets), pa.py_buffer(data)
    ).dictionary_encode()
    # Each field still ends in its delimiter.
    tokens = pc.utf8_slice_codeunits(fields.dictionary, 0, -1)
    if has_quotes:
        tokens = _strip_quotes(tokens)
        if tokens is None:
            return None

    first_field_indices = np.flatnonzero(np.r_[True, is_newline[is_field_end]])
    row_offsets = field_offsets[first_field_indices[:-1]]
    line_numbers = np.searchsorted(np.flatnonzero(is_newline), row_offsets) + 1
    cells = pa.DictionaryArray.from_arrays(fields.indices, tokens, safe=False)
    grid = build_grid(cells, np.diff(first_field_indices), line_numbers, separator)
    # As in `csv.reader`, a blank line has no fields.
    return replace(grid, field_counts=np.where(is_newline[row_offsets], 0, grid.field_counts))


def _strip_quotes(tokens: pa.Array) -> pa.Array | None:
    """Remove enclosing quotes and unescape doubled ones. Return None if there are other quotes."""
    tokens = pc.utf8_trim(tokens, " ")
    is_quoted = pc.match_substring(tokens, '"')
    if not match_pattern(tokens.filter(is_quoted), '"(?:[^"]|"")*"').all():
        return None
    unquoted = pc.replace_substring(pc.utf8_slice_codeunits(tokens, 1, -1), '""', '"')
    return pc.if_else(is_quoted, unquoted, tokens)


def _split_with_csv_reader(text: str, separator: str) -> Grid:
    """Split row by row, which allows repeated spaces and unpaired quotes, as in 5" (inches)."""
    fields: list[str] = []
    field_counts = []
    row_end_lines = [0]
    # The appended blank line gives a last row without fields, unless an open quote consumes it.
    reader = _create_csv_reader(text + "\n\n", separator)
    try:
        for row in reader:
            fields += row
            field_counts.append(len(row))
            row_end_lines.append(reader.line_num)
    except csv.Error:
        raise _build_unclosed_quote_error(row_end_lines[-1] + 1) from None
    line_numbers = np.array(row_end_lines[:-1]) + 1
    if field_counts[-1] > 0:
        raise _build_unclosed_quote_error(line_numbers[-1])
    cells = pa.array(fields, pa.large_string()).dictionary_encode()
    return build_grid(cells, np.array(field_counts), line_numbers, separator)


def _build_unclosed_quote_error(line_number: int) -> InputError:
    return InputError(
        f'line {line_number} opens a quote (") that is not closed. Close or remove it.'
    )
