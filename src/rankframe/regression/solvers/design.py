"""The centred and scaled design matrix, dense or sparse, and the products that solvers need."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from rankframe._utils.memory import require_memory
from rankframe._utils.threads import map_in_threads

# Multiplications from which a product is split into 2 tasks, and into 8.
MIN_MULTIPLICATIONS_FOR_2_TASKS = 1e7
MIN_MULTIPLICATIONS_FOR_8_TASKS = 1e9


def split_range(length: int, multiplication_count: float) -> list[slice]:
    """Split `range(length)` into one slice per task.

    The slices depend on the amount of work and not on the number of threads, so that the order
    of summation does not either.
    """
    if multiplication_count < MIN_MULTIPLICATIONS_FOR_2_TASKS:
        task_count = 1
    elif multiplication_count < MIN_MULTIPLICATIONS_FOR_8_TASKS:
        task_count = 2
    else:
        task_count = 8
    return [
        slice(task * length // task_count, (task + 1) * length // task_count)
        for task in range(task_count)
    ]


@dataclass(frozen=True)
class Svd:
    """A compact singular value decomposition, `left @ diag(values) @ right.T`."""

    left: np.ndarray
    values: np.ndarray
    right: np.ndarray


def compute_compact_svd(matrix: np.ndarray) -> Svd:
    """Decompose `matrix`, without the singular values that are rounding error."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    is_nonzero = values > values[:1] * max(*matrix.shape, 100) * 4 * np.finfo(float).eps
    return Svd(left[:, is_nonzero], values[is_nonzero], right[is_nonzero].T)


def compute_row_norms(matrix: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(matrix, matrix))


def sum_products(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Frobenius inner product of two matrices."""
    return float(np.einsum("ij,ij->", first, second))


class DesignMatrix:
    """A dense X, stored transposed so that each predictor is contiguous.

    Args:
        columns: X', shape (p, m).
        gram: X'X, if the caller has it already.
        is_triangular: Whether X is known to be upper triangular and well conditioned.
    """

    is_sparse = False

    def __init__(
        self, columns: np.ndarray, gram: np.ndarray | None = None, *, is_triangular: bool = False
    ) -> None:
        self.columns = np.ascontiguousarray(columns)
        self.n_predictors, self.n_rows = columns.shape
        self.cached_gram = gram
        self.is_triangular = is_triangular
        self._gram_row_cache: dict[int, np.ndarray] = {}

    @property
    def is_wide(self) -> bool:
        return self.n_predictors > self.n_rows

    def multiply(self, coef: np.ndarray, support: np.ndarray | None = None) -> np.ndarray:
        """Return X A, where `coef` holds the rows `support` of A, or by default all of them."""
        if support is not None and len(support) == self.n_predictors:
            support = None

        def multiply_chunk(chunk: slice) -> np.ndarray:
            predictors = chunk if support is None else support[chunk]
            return self.columns[predictors].T @ coef[chunk]

        chunks = split_range(len(coef), coef.size * self.n_rows)
        first_product, *other_products = map_in_threads(multiply_chunk, chunks)
        return sum(other_products, first_product)

    def multiply_transposed(self, residuals: np.ndarray) -> np.ndarray:
        """Return X' `residuals`."""
        product = np.empty((self.n_predictors, residuals.shape[1]))

        def multiply_chunk(chunk: slice) -> None:
            np.matmul(self.columns[chunk], residuals, out=product[chunk])

        chunks = split_range(self.n_predictors, self.columns.size * residuals.shape[1])
        map_in_threads(multiply_chunk, chunks)
        return product

    def select_predictors(self, indices: np.ndarray) -> DesignMatrix:
        """Return the design of the predictors `indices`, which are in increasing order."""
        if len(indices) == self.n_predictors:
            return self
        gram = None if self.cached_gram is None else self.cached_gram[indices][:, indices]
        subset = DesignMatrix(self.columns.take(indices, axis=0), gram)
        subset.column_norms = self.column_norms[indices]
        return subset

    @property
    def gram(self) -> np.ndarray:
        if self.cached_gram is None:
            self.cached_gram = self._compute_gram()
        return self.cached_gram

    def _compute_gram(self) -> np.ndarray:
        return self.columns @ self.columns.T

    def get_gram_rows(self, support: np.ndarray, n_responses: int) -> np.ndarray | None:
        """Return the rows `support` of X'X, or None if X'(XA) is faster than (X'X)A.

        The support changes little along a path, so without a full Gram matrix the rows are cached.
        """
        if self.is_sparse or (self.is_wide and 2 * len(support) > self.n_rows):
            return None
        if self.cached_gram is not None:
            return self.cached_gram[support]
        cache = self._gram_row_cache
        indices = support.tolist()
        uncached = [index for index in indices if index not in cache]
        if len(uncached) > n_responses / 2 or len(indices) > 2 * n_responses:
            return None
        if len(cache) > self.n_rows:
            cache = {index: cache[index] for index in indices if index in cache}
            self._gram_row_cache = cache
        if uncached:
            new_rows = self.multiply_transposed(self.columns[uncached].T).T.copy()
            cache.update(zip(uncached, new_rows, strict=True))
        return np.array([cache[index] for index in indices])

    @cached_property
    def column_norms(self) -> np.ndarray:
        return compute_row_norms(self.columns)

    @cached_property
    def svd(self) -> Svd:
        return compute_compact_svd(self.columns.T)

    @cached_property
    def qr(self) -> tuple[np.ndarray, DesignMatrix]:
        """The orthonormal Q of X = QR, and R as a design of at most p rows."""
        basis, factor = linalg.qr(self.columns.T, mode="economic", check_finite=False)
        return basis, DesignMatrix(factor.T, factor.T @ factor)


class SparseDesignMatrix(DesignMatrix):
    """X = matrix - outer(intercept_column, column_means): centred without being densified."""

    is_sparse = True

    def __init__(
        self, matrix: sparse.csc_array, intercept_column: np.ndarray, column_means: np.ndarray
    ) -> None:
        self.matrix = matrix
        self.intercept_column = intercept_column
        self.column_means = column_means
        self.n_rows, self.n_predictors = matrix.shape
        self.cached_gram = None
        self.is_triangular = False

    def multiply(self, coef: np.ndarray, support: np.ndarray | None = None) -> np.ndarray:
        if support is not None:
            return self.select_predictors(support).multiply(coef)
        return self.matrix @ coef - np.outer(self.intercept_column, self.column_means @ coef)

    def multiply_transposed(self, residuals: np.ndarray) -> np.ndarray:
        residual_sums = self.intercept_column @ residuals
        return self.matrix.T @ residuals - np.outer(self.column_means, residual_sums)

    def select_predictors(self, indices: np.ndarray) -> DesignMatrix:
        if len(indices) == self.n_predictors:
            return self
        return SparseDesignMatrix(
            self.matrix[:, indices], self.intercept_column, self.column_means[indices]
        )

    def _compute_gram(self) -> np.ndarray:
        total_weight = self.intercept_column @ self.intercept_column
        centring = total_weight * np.outer(self.column_means, self.column_means)
        return (self.matrix.T @ self.matrix).toarray() - centring

    @cached_property
    def columns(self) -> np.ndarray:  # type: ignore[override]
        require_memory(
            32 * self.n_rows * self.n_predictors,
            f"A dense copy of {self.n_predictors:,} sparse predictors",
            "SparseRegression and RowSparseRegression work without one.",
        )
        return self.matrix.T.toarray() - np.outer(self.column_means, self.intercept_column)

    @cached_property
    def column_norms(self) -> np.ndarray:
        total_weight = self.intercept_column @ self.intercept_column
        squared_norms = self.matrix.power(2).sum(axis=0) - total_weight * self.column_means**2
        return np.sqrt(np.maximum(squared_norms, 0))
