"""Reduction of a tall least-squares problem to p rows, by Cholesky QR or by tall-skinny QR."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import linalg

from rankframe._utils.memory import require_memory
from rankframe._utils.threads import map_in_threads, raise_if_cancelled
from rankframe.loris.objective.design import as_dense
from rankframe.regression.solvers.design import sum_products
from rankframe.regression.solvers.sample import Matrix

MAX_TASKS = 4
ENTRIES_PER_BLOCK = 250_000
# Forming X'X squares the condition number. Up to this condition number of X'X, Cholesky QR keeps
# about nine digits.
MAX_GRAM_CONDITION = 1e7
# A smaller residual sum of squares, relative to |Y|^2, is inaccurate when found by subtraction.
MIN_RELATIVE_RSS = 1e-6


class ReducedRows(NamedTuple):
    """The least-squares problem in terms of the centred X = QR."""

    r_factor: np.ndarray
    projected_y: np.ndarray
    """Q'Y."""
    rss: float
    """|Y - QQ'Y|^2."""
    gram: np.ndarray | None = None
    """X'X, if it is well conditioned."""


def is_constant(centred_norms: np.ndarray, means: np.ndarray, total_weight: float) -> np.ndarray:
    """Return for each column whether its variation is only the rounding error of its mean."""
    return centred_norms <= 1e-12 * np.abs(means) * np.sqrt(total_weight)


def center_columns(x: Matrix, intercept_column: np.ndarray, means: np.ndarray) -> np.ndarray:
    if (intercept_column == 1).all():
        return as_dense(x) - means
    return as_dense(x) - np.outer(intercept_column, means)


@dataclass(frozen=True)
class _RowBlocks:
    """The rows of one task. X is centred in blocks, so that it is never copied as a whole."""

    x: Matrix
    y: np.ndarray
    intercept_column: np.ndarray
    x_mean: np.ndarray
    edges: np.ndarray

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start, stop in pairwise(self.edges):
            raise_if_cancelled()
            rows = slice(start, stop)
            yield (
                center_columns(self.x[rows], self.intercept_column[rows], self.x_mean),
                self.y[rows],
            )


def reduce_rows(
    x: Matrix, y: np.ndarray, intercept_column: np.ndarray, x_mean: np.ndarray, total_weight: float
) -> ReducedRows:
    """Centre `x` and factorise it. `y` is already centred."""
    n_rows, n_predictors = x.shape
    require_memory(
        8 * (MAX_TASKS + 6) * (n_predictors + y.shape[1]) * n_predictors,
        "Reducing X",
        "Use fewer columns.",
    )
    block_size = max(ENTRIES_PER_BLOCK // n_predictors, min(2 * n_predictors, 2000))
    task_count = min(MAX_TASKS, (n_rows + block_size - 1) // block_size)
    tasks = []
    for start, stop in pairwise(np.linspace(0, n_rows, task_count + 1).astype(int)):
        block_count = max(1, (stop - start) // block_size)
        edges = np.linspace(start, stop, block_count + 1).astype(int)
        tasks.append(_RowBlocks(x, y, intercept_column, x_mean, edges))

    reduced = _reduce_by_cholesky(tasks, y, x_mean, total_weight)
    if reduced is not None:
        return reduced
    reduced, *other_results = map_in_threads(_reduce_by_householder, tasks)
    for result in other_results:
        reduced = reduced._replace(rss=reduced.rss + result.rss)
        reduced = _append_rows(reduced, result.r_factor, result.projected_y)
    return reduced


def _accumulate_products(blocks: _RowBlocks) -> tuple[np.ndarray, np.ndarray]:
    """Return X'X and X'Y."""
    products = ((x_block.T @ x_block, x_block.T @ y_block) for x_block, y_block in blocks)
    gram, xty = next(products)
    for block_gram, block_xty in products:
        gram += block_gram
        xty += block_xty
    return gram, xty


def _reduce_by_cholesky(
    tasks: list[_RowBlocks], y: np.ndarray, x_mean: np.ndarray, total_weight: float
) -> ReducedRows | None:
    """Factorise X'X, or return None if the result would be inaccurate."""
    grams, xtys = zip(*map_in_threads(_accumulate_products, tasks), strict=True)
    gram = sum(grams[1:], grams[0])
    xty = sum(xtys[1:], xtys[0])
    norms = np.sqrt(gram.diagonal())
    inverse_norms = 1 / np.where(is_constant(norms, x_mean, total_weight), np.inf, norms)
    correlation = gram * np.outer(inverse_norms, inverse_norms)
    np.fill_diagonal(correlation, 1)
    factor, error_code = linalg.lapack.dpotrf(correlation.T)
    if error_code:
        return None
    reciprocal_condition, _ = linalg.lapack.dpocon(factor, np.abs(correlation).sum(axis=0).max())
    if not reciprocal_condition * MAX_GRAM_CONDITION > 1:
        return None
    projected_y = linalg.solve_triangular(
        factor, xty * inverse_norms[:, None], trans="T", check_finite=False
    )
    total_squares = sum_products(y, y)
    rss = total_squares - sum_products(projected_y, projected_y)
    if not rss > MIN_RELATIVE_RSS * total_squares:
        return None
    return ReducedRows(factor * norms, projected_y, rss, gram)


def _reduce_by_householder(blocks: _RowBlocks) -> ReducedRows:
    reduced = ReducedRows(np.empty((0, blocks.x.shape[1])), blocks.y[:0], 0.0)
    for x_block, y_block in blocks:
        reduced = _append_rows(reduced, x_block, y_block)
    return reduced


def _append_rows(reduced: ReducedRows, x_block: np.ndarray, y_block: np.ndarray) -> ReducedRows:
    basis, r_factor = np.linalg.qr(np.vstack([reduced.r_factor, x_block]))
    y = np.vstack([reduced.projected_y, y_block])
    projected_y = basis.T @ y
    residuals = y - basis @ projected_y
    return ReducedRows(r_factor, projected_y, reduced.rss + sum_products(residuals, residuals))
