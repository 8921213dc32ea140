"""Detection of summary rows, such as totals, subtotals and means, from their values.

A row is a summary if it equals a statistic of other rows in so many columns that a coincidence is
implausible. Its label alone never decides, because "Somme" is also the name of a site.
"""

import re
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from rankframe._linalg.arrays import divide_or_default
from rankframe._utils.labels import normalize_name
from rankframe._utils.messages import Option, format_labels
from rankframe.errors import InputError

# A match is significant if its probability under coincidence is below exp(-MIN_LOG_EVIDENCE).
MIN_LOG_EVIDENCE = 9.0
# The number of summary rows that are searched for at the top and at the bottom of a table.
MAX_EDGE_ROWS = 5
MAX_TESTED_COLUMNS = 60
# A mean or count must match in this fraction of the non-zero columns. A data row of small counts
# often equals the rounded mean, but not in nearly all columns.
_MIN_MATCH_FRACTION = 0.8
# Columns are correlated, so a mean or count gains no evidence from those that match more easily.
_MAX_COINCIDENCE_PROBABILITY = 0.1
_MAX_DECIMAL_PLACES = 7
_TOTAL_LABEL_PATTERN = re.compile(
    r"(grand )?(totals?|totaal|totaux|totale|sum|summe|somme|gesamt):?", re.IGNORECASE
)


class _Detection(NamedTuple):
    """The row indices that a detector returns."""

    confirmed: list[int]
    suspected: list[int]
    """Rows that are excluded from a confirmed summary, but match no known statistic."""


def find_summary_rows(
    values: np.ndarray, labels: Sequence[Hashable], keep: Collection[Hashable] = ()
) -> np.ndarray:
    """Return the indices of the rows that summarise the others.

    Args:
        values: Shape `(row_count, column_count)`, with NaN for missing values.
        labels: The label of each row.
        keep: The labels of rows that are data, whatever their values.

    Raises:
        InputError: A row could be either data or a summary.
    """
    values = _select_tested_columns(values)
    non_empty_rows = np.flatnonzero(~np.isnan(values).all(axis=1))
    is_summary = np.zeros(len(values), bool)

    def run_on_remaining_rows(detect: Callable[[np.ndarray], _Detection]) -> _Detection:
        rows = non_empty_rows[~is_summary[non_empty_rows]]
        if len(rows) <= 2:
            return _Detection([], [])
        detection = detect(values[rows])
        return _Detection(rows[detection.confirmed].tolist(), rows[detection.suspected].tolist())

    table_summaries = run_on_remaining_rows(_detect_table_summaries)
    if not table_summaries.suspected:
        is_summary[table_summaries.confirmed] = True
    is_summary[run_on_remaining_rows(_detect_subtotals).confirmed] = True
    # Subtotals can make data rows appear to be excluded from a sum, so search again without them.
    if is_summary.any():
        table_summaries = run_on_remaining_rows(_detect_table_summaries)
    is_summary[table_summaries.confirmed] = True

    # A small table gives too little evidence, unless the label of a row supports it.
    labelled_totals = _detect_labelled_totals(
        values, labels, non_empty_rows[~is_summary[non_empty_rows]]
    )
    is_summary[labelled_totals.confirmed] = True

    kept_labels = {normalize_name(label) for label in keep}
    for row in [*table_summaries.suspected, *labelled_totals.suspected]:
        if not is_summary[row] and normalize_name(labels[row]) not in kept_labels:
            raise _build_ambiguous_row_error(
                labels[row], "by its position or label, but not by its values"
            )
    rows = np.flatnonzero(is_summary).tolist()
    return np.array([row for row in rows if normalize_name(labels[row]) not in kept_labels], int)


def reject_total_rows(partition: pd.DataFrame, keep: Collection[Hashable]) -> None:
    """Raise `InputError` for an edge row that has the label and the magnitude of a total.

    This replaces `find_summary_rows` for a partition, where the table's sums are unknown.
    """
    values = partition.select_dtypes("number").astype(float)
    kept_labels = {normalize_name(label) for label in keep}
    for row in _find_total_labels(partition.iloc[:, 0].array, range(len(partition))):
        label = str(partition.iloc[row, 0])
        is_largest = _is_largest_row(values.iloc[row].to_numpy(), values.max().to_numpy())
        if is_largest and normalize_name(label) not in kept_labels:
            raise _build_ambiguous_row_error(label, "by its label and magnitude")


def _build_ambiguous_row_error(label: Hashable, reason: str) -> InputError:
    return InputError(
        f"The row {format_labels([label])} is like a summary {reason}. If it is one, pass ",
        Option("drop_rows", str(label), python_equivalent="the table without it"),
        ". If it is data, pass ",
        Option("keep", str(label)),
        ".",
    )


def _select_tested_columns(values: np.ndarray) -> np.ndarray:
    """Return the columns with the most non-zero values, with NaN for infinities."""
    non_zero_counts = np.count_nonzero(np.nan_to_num(values), axis=0)
    columns = np.argsort(-non_zero_counts, kind="stable")[:MAX_TESTED_COLUMNS]
    values = values[:, columns]
    return np.where(np.isfinite(values), values, np.nan)


def _find_total_labels(labels: Sequence[Hashable], rows: np.ndarray | range) -> list[int]:
    """Return those of the first and the last few `rows` that have a label such as "Total"."""
    edge_rows = sorted({*rows[:1], *rows[-MAX_EDGE_ROWS:]})
    return [row for row in edge_rows if _TOTAL_LABEL_PATTERN.fullmatch(str(labels[row]))]


def _is_largest_row(row: np.ndarray, column_maxima: np.ndarray) -> bool:
    """Return whether `row` reaches the maximum in more than half of its observed columns."""
    return bool(2 * np.count_nonzero(row >= column_maxima) > np.count_nonzero(~np.isnan(row)))


def _detect_labelled_totals(
    values: np.ndarray, labels: Sequence[Hashable], rows: np.ndarray
) -> _Detection:
    """Confirm a row labelled "Total" if it is the sum of the other `rows`; suspect it if large."""
    detection = _Detection([], [])
    if len(rows) <= 2:
        return detection
    for row in _find_total_labels(labels, rows):
        other_values = np.nan_to_num(values[rows[rows != row]])
        is_observed = ~np.isnan(values[row])
        if _is_equal_after_rounding(values[row], other_values.sum(axis=0))[is_observed].all():
            detection.confirmed.append(row)
        elif _is_largest_row(values[row], other_values.max(axis=0)):
            detection.suspected.append(row)
    return detection


def _detect_table_summaries(values: np.ndarray) -> _Detection:
    """Find edge rows, or the largest row, of which one is the sum, count or mean of the rest."""
    zero_filled = np.nan_to_num(values)
    is_observed = ~np.isnan(values)
    column_sums = zero_filled.sum(axis=0)
    column_counts = is_observed.sum(axis=0)
    for candidates in _list_candidate_row_sets(zero_filled):
        sums = column_sums - zero_filled[candidates].sum(axis=0)
        counts = column_counts - is_observed[candidates].sum(axis=0)
        statistics = np.array([sums, counts, sums / np.maximum(counts, 1)])
        # Multiple testing: larger candidate sets offer more opportunities for a coincidence.
        min_log_evidence = MIN_LOG_EVIDENCE + len(candidates)
        is_match = _is_majority_equal(values[candidates, None], statistics)
        for candidate_index, statistic_index in np.argwhere(is_match):
            body = np.delete(values, candidates, axis=0)
            log_evidence = _compute_log_evidence(
                values[candidates[candidate_index]],
                statistics[statistic_index],
                body,
                is_sum=statistic_index == 0,
            )
            if log_evidence > min_log_evidence:
                return _classify_candidates(values, candidates, body)
    return _Detection([], [])


def _list_candidate_row_sets(values: np.ndarray) -> list[list[int]]:
    """List the combinations of top and bottom rows, smallest first, and then the largest row."""
    row_count = len(values)
    edge_sizes = sorted(product(range(MAX_EDGE_ROWS + 1), repeat=2), key=sum)
    edge_sets = [
        [*range(top_count), *range(row_count - bottom_count, row_count)]
        for top_count, bottom_count in edge_sizes
        if 0 < top_count + bottom_count < row_count - 1
    ]
    largest_row = int(np.bincount(values.argmax(axis=0)).argmax())
    return [*edge_sets, [largest_row]]


def _classify_candidates(values: np.ndarray, candidates: list[int], body: np.ndarray) -> _Detection:
    """Confirm the candidates that equal a statistic of `body`; suspect other non-zero ones."""
    frame = pd.DataFrame(body)
    statistics = [
        *frame.agg(["sum", "count", "mean", "median", "min", "max", "std", "sem"]).to_numpy(),
        (body > 0).sum(axis=0),
        np.isnan(body).sum(axis=0),
        frame.std(ddof=0).to_numpy(),
    ]
    detection = _Detection([], [])
    for row in candidates:
        if any(_is_majority_equal(values[row], statistic) for statistic in statistics):
            detection.confirmed.append(row)
        elif np.nan_to_num(values[row]).any():
            detection.suspected.append(row)
    return detection


def _detect_subtotals(values: np.ndarray) -> _Detection:
    """Find rows that are the exact sum of two or more rows directly above or below them."""
    zero_filled = np.nan_to_num(values)
    is_count_column = ((zero_filled >= 0) & (zero_filled % 1 == 0)).all(axis=0)
    all_counts = zero_filled[:, is_count_column]
    row_count = len(values)
    row_indices = np.arange(row_count)
    # Bonferroni correction for about row_count ** 2 ranges of rows.
    min_log_evidence = MIN_LOG_EVIDENCE + 2 * np.log(row_count)
    subtotal_rows = []
    for order in (row_indices, row_indices[::-1]):
        counts = all_counts[order]
        prefix_sums = np.cumsum(counts, axis=0) - counts
        # Prefix sums of counts are sorted, so bisection finds the only possible start of a range.
        starts = np.searchsorted(prefix_sums.sum(axis=1), (prefix_sums - counts).sum(axis=1))
        starts = np.minimum(starts, row_count - 1)
        is_range_sum = (prefix_sums - prefix_sums[starts] == counts).all(axis=1)
        is_large_enough = np.log1p(counts).sum(axis=1) > min_log_evidence
        for row in np.flatnonzero(is_range_sum & is_large_enough & (starts < row_indices - 1)):
            body = counts[starts[row] : row]
            log_evidence = _compute_log_evidence(counts[row], counts[row], body, is_sum=True)
            if log_evidence > min_log_evidence:
                subtotal_rows.append(int(order[row]))
    return _Detection(subtotal_rows, [])


def _compute_log_evidence(
    row: np.ndarray, statistic: np.ndarray, body: np.ndarray, *, is_sum: bool
) -> float:
    """Return the negative log probability that a data row would match `statistic` as well.

    `statistic` was computed from the columns of `body`. A column matches by coincidence with the
    larger of two probabilities: the value's frequency in `body`, and that of a uniform draw from
    the column's range at the row's precision. A sum's range is wider by its number of terms.
    """
    is_match = _is_equal_after_rounding(row, statistic)
    is_non_zero = np.abs(row) > 0
    min_match_count = max(_MIN_MATCH_FRACTION * is_non_zero.sum(), 2)
    if not is_sum and is_match[is_non_zero].sum() < min_match_count:
        return 0.0
    if not _is_majority_equal(row, statistic):
        return 0.0

    matched_values = row[is_match]
    body = body[:, is_match]
    zero_filled = np.nan_to_num(body)
    if len(body) == 2 and len(matched_values) > 1:
        # Rows in fixed proportions, such as 1 : 2 : 3, match in all columns or in none.
        proportions = divide_or_default(zero_filled, matched_values)
        if np.ptp(proportions, axis=1).max() < 1e-3:
            return 0.0

    column_ranges = np.ptp(np.where(np.isnan(body), matched_values, body), axis=0)
    uniform_probabilities = 1 / (1 + column_ranges / _infer_precision(row))
    probabilities = np.maximum((body == matched_values).mean(axis=0), uniform_probabilities)
    term_counts = np.count_nonzero(zero_filled, axis=0)
    log_evidence = -np.log(probabilities)
    if is_sum:
        log_evidence += np.log(np.maximum(term_counts, 1))
    max_probability = 1 if is_sum else _MAX_COINCIDENCE_PROBABILITY
    is_informative = (term_counts > 1) & (probabilities < max_probability)
    return float(log_evidence[is_informative].sum())


def _infer_precision(rows: np.ndarray) -> np.ndarray:
    """Return the unit of each row's last decimal place, such as 0.01, with shape `(..., 1)`."""
    units = 10.0 ** -np.arange(_MAX_DECIMAL_PLACES + 1)
    scaled = rows[..., None] / units
    needs_more_digits = (np.abs(scaled - np.round(scaled)) >= 1e-6).any(axis=-2)
    decimal_places = needs_more_digits.sum(axis=-1, keepdims=True)
    return units[np.minimum(decimal_places, _MAX_DECIMAL_PLACES)]


def _is_equal_after_rounding(rows: np.ndarray, statistic: np.ndarray) -> np.ndarray:
    """Compare cell by cell, to half a unit of the row's last decimal place."""
    tolerance = 0.5001 * _infer_precision(rows) + 1e-9 * np.abs(statistic)
    return np.abs(rows - statistic) <= tolerance


def _is_majority_equal(rows: np.ndarray, statistic: np.ndarray) -> np.ndarray:
    """Return whether more than half of each row's non-zero cells equal `statistic`.

    A total may be out of date in some columns, and meaningless in others.
    """
    is_non_zero = np.abs(rows) > 0
    match_counts = (_is_equal_after_rounding(rows, statistic) & is_non_zero).sum(axis=-1)
    return 2 * match_counts > is_non_zero.sum(axis=-1)
