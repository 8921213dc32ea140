"""Classification and numeric parsing of tokens, the distinct strings of a file."""

from collections.abc import Sequence
from enum import IntFlag, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rankframe.tables.grids import match_pattern, normalize_unicode

UNIT_SYMBOLS = "%$€£¥"
_MISSING_PATTERN = r"NA|N/A|n/a|#N/A|#NA|<NA>|NaN|nan|NaT|NULL|null|\\N|\?|\."
_MISSING_IF_NUMERIC_PATTERN = (
    r"(?i:n[./]?a\.?|n[./]?d\.?|-?nan|null|none|missing|[-\x{2013}\x{2014}]+|\.+|\?+|\x{2026}"
    r"|#(?:n/[ab]|nv|div/0!|value!|ref!|num!|null!|name\?))"
)
_FLOAT_LITERAL_PATTERN = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?i:inf|infinity))"
_AMBIGUOUS_POINT_PATTERN = r"[+-]?[1-9]\d{0,2}\.\d{3}"
_DIGIT_STRING_PATTERN = r"0\d+|[+-]?\d{16,}"


def _build_number_pattern(decimal_mark: str, thousands_separator: str) -> str:
    grouped_digits = rf"[1-9]\d{{0,2}}(?:[{thousands_separator} ']\d{{3}})+"
    if thousands_separator == ",":
        # Indian digit grouping, as in 12,34,567.
        grouped_digits += r"|[1-9]\d?(?:,\d\d)+,\d{3}"
    mantissa = rf"(?:\d+|{grouped_digits})(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+"
    return rf"[+-]?(?:{mantissa})(?:[eE][+-]?\d+)?"


_DECIMAL_POINT_PATTERN = _build_number_pattern(".", ",")
_DECIMAL_COMMA_PATTERN = _build_number_pattern(",", ".")


class TokenType(IntFlag):
    """The lexical class of a token. A column's type is the union of its tokens' types."""

    EMPTY = auto()
    SENTINEL = auto()
    """A missing-value sentinel from the `na` option."""
    MISSING = auto()
    """A standard spelling of a missing value, such as NA."""
    MISSING_IF_NUMERIC = auto()
    """Missing in a numeric column and a label in any other, such as - or None."""
    TEXT = auto()
    INTEGER = auto()
    """A number under either decimal mark."""
    DECIMAL_POINT = auto()
    """A number only under a decimal point, such as 1.5 or 1,234.5."""
    DECIMAL_COMMA = auto()
    """A number only under a decimal comma."""
    AMBIGUOUS_MARK = auto()
    """A number whose value depends on the decimal mark, such as 1,234 or 1.234."""
    DIGIT_STRING = auto()
    """Digits that conversion to a float would lose: leading zeros, or more than 15 digits."""
    UNIT_SYMBOL = auto()
    """A number with a percent or currency symbol."""


DECIMAL_MARKS = TokenType.DECIMAL_POINT | TokenType.DECIMAL_COMMA
NUMERIC_TYPES = TokenType.INTEGER | DECIMAL_MARKS | TokenType.AMBIGUOUS_MARK


def is_numeric_string(strings: pa.Array) -> np.ndarray:
    """Return a mask of the strings that are numbers under either decimal mark."""
    return match_pattern(strings, f"{_DECIMAL_POINT_PATTERN}|{_DECIMAL_COMMA_PATTERN}")


def has_only_two_letter_codes(strings: pa.Array) -> bool:
    """Return whether "NA" would be one code among others, such as Namibia or North America."""
    return bool(match_pattern(strings, "[A-Z]{2}|").all())


class ParsedNumbers(NamedTuple):
    """All tokens, parsed under one decimal mark."""

    text: pa.Array
    """The tokens with a decimal point, and without thousands separators or unit symbols."""
    values: np.ndarray
    """The value of each token, or NaN."""


class TokenTable:
    """The tokens of a file, with their types and their values under either decimal mark.

    Args:
        tokens: Distinct strings.
        sentinels: The user's spellings of a missing value.
        is_point_decimal: Whether a token such as 1.234 is known to have a decimal point.

    Attributes:
        types: The `TokenType` of each token, as uint16. A numeric sentinel keeps its numeric type.
        is_sentinel: A mask of the tokens that are in `sentinels`.
    """

    def __init__(self, tokens: pa.Array, sentinels: Sequence[str], is_point_decimal: bool) -> None:
        self._tokens = tokens
        has_point = pc.match_substring(tokens, ".").to_numpy(zero_copy_only=False)
        types = np.where(has_point, TokenType.DECIMAL_POINT, TokenType.INTEGER).astype(np.uint16)
        if not is_point_decimal:
            types[match_pattern(tokens, _AMBIGUOUS_POINT_PATTERN)] = TokenType.AMBIGUOUS_MARK
        types[match_pattern(tokens, _DIGIT_STRING_PATTERN)] |= np.uint16(TokenType.DIGIT_STRING)

        # Most tokens are float literals. Only the others need the slower classification.
        self._is_non_literal = ~match_pattern(tokens, _FLOAT_LITERAL_PATTERN)
        non_literals = _normalize_number_characters(tokens.filter(self._is_non_literal))
        self._unitless_non_literals = pc.replace_substring_regex(
            non_literals, f"^([+-]?)[{UNIT_SYMBOLS}] ?| ?[{UNIT_SYMBOLS}]$", r"\1"
        )
        types[self._is_non_literal] = _classify_non_literals(
            non_literals, self._unitless_non_literals, is_point_decimal
        )

        sentinel_array = pa.array(sentinels, tokens.type)
        self.is_sentinel = pc.is_in(tokens, sentinel_array).to_numpy(zero_copy_only=False)
        is_numeric = (types & int(NUMERIC_TYPES)) > 0
        types[self.is_sentinel & ~is_numeric] = TokenType.SENTINEL
        self.types = types

    @cached_property
    def labels(self) -> pa.Array:
        """The tokens after Unicode normalisation."""
        is_non_ascii = pc.invert(pc.string_is_ascii(self._tokens))
        non_ascii = self._tokens.filter(is_non_ascii).to_pylist()
        normalized = pa.array([normalize_unicode(token) for token in non_ascii], self._tokens.type)
        return pc.replace_with_mask(self._tokens, is_non_ascii, normalized)

    def get_numbers(self, decimal_mark: TokenType) -> ParsedNumbers:
        if decimal_mark == TokenType.DECIMAL_POINT:
            return self._decimal_point_numbers
        return self._decimal_comma_numbers

    @cached_property
    def _decimal_point_numbers(self) -> ParsedNumbers:
        text = self._remove_separators("[, ']")
        return self._parse_floats(text, excluded_type=TokenType.DECIMAL_COMMA)

    @cached_property
    def _decimal_comma_numbers(self) -> ParsedNumbers:
        text = pc.replace_substring(self._remove_separators("[ ']"), ".", "")
        text = pc.replace_substring(text, ",", ".")
        return self._parse_floats(text, excluded_type=TokenType.DECIMAL_POINT)

    def _remove_separators(self, separator_pattern: str) -> pa.Array:
        """Return all tokens, the non-literals without unit symbols and thousands separators."""
        stripped = pc.replace_substring_regex(self._unitless_non_literals, separator_pattern, "")
        return pc.replace_with_mask(self._tokens, self._is_non_literal, stripped)

    def _parse_floats(self, text: pa.Array, excluded_type: TokenType) -> ParsedNumbers:
        is_parsable = (self.types & int(NUMERIC_TYPES & ~excluded_type)) > 0
        values = pc.if_else(is_parsable, text, None).cast(pa.float64())
        return ParsedNumbers(text, values.to_numpy(zero_copy_only=False))


def _normalize_number_characters(tokens: pa.Array) -> pa.Array:
    """Convert full-width digits, no-break spaces and typographic minus and apostrophe to ASCII."""
    tokens = pc.utf8_normalize(tokens, "NFKC")
    tokens = pc.replace_substring(tokens, "\u2212", "-")
    return pc.replace_substring(tokens, "\u2019", "'")


def _classify_non_literals(
    tokens: pa.Array, unitless: pa.Array, is_point_decimal: bool
) -> np.ndarray:
    """Return the `TokenType` of each token. `unitless` is `tokens` without unit symbols."""
    parses_with_point = match_pattern(unitless, _DECIMAL_POINT_PATTERN)
    parses_with_comma = match_pattern(unitless, _DECIMAL_COMMA_PATTERN)
    requires_point = parses_with_point & ~parses_with_comma
    if is_point_decimal:
        requires_point |= parses_with_point & match_pattern(unitless, "[^,]*")
    # The first condition that holds determines the type.
    conditions = {
        TokenType.EMPTY: match_pattern(tokens, ""),
        TokenType.MISSING: match_pattern(tokens, _MISSING_PATTERN),
        TokenType.MISSING_IF_NUMERIC: match_pattern(tokens, _MISSING_IF_NUMERIC_PATTERN),
        TokenType.INTEGER: parses_with_point & match_pattern(unitless, "[^.,]*"),
        TokenType.DECIMAL_POINT: requires_point,
        TokenType.AMBIGUOUS_MARK: parses_with_point & parses_with_comma,
        TokenType.DECIMAL_COMMA: parses_with_comma,
    }
    types = np.select(list(conditions.values()), list(conditions), TokenType.TEXT).astype(np.uint16)
    has_symbol = pc.not_equal(tokens, unitless).to_numpy(zero_copy_only=False)
    types[(parses_with_point | parses_with_comma) & has_symbol] |= np.uint16(TokenType.UNIT_SYMBOL)
    return types
