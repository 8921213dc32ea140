"""The dense and sparse layouts of a block's cells, which have the same operations.

A *cell array* holds one number for each stored cell, and has the layout's `shape`. It represents a
matrix of shape `(n_rows, n_columns)`, which the docstrings call M. Unstored entries of M are 0.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from rankframe._linalg.aligned_arrays import allocate_padded_zeros, to_simd_layout
from rankframe._linalg.arrays import Array
from rankframe._linalg.dense_kernels import multiply_thin
from rankframe._linalg.sparse_kernels import (
    add_lower_gram,
    add_sampled_product,
    multiply_csr,
    multiply_csr_transposed,
)


class DenseLayout:
    """Stores all cells in shape `(n_columns, n_rows)`, so that a family's columns are contiguous.

    Float sums are products with a vector of ones, which BLAS computes twice as fast as `np.sum`.
    """

    def __init__(self, n_rows: int, n_columns: int) -> None:
        self.n_rows = n_rows
        self.n_columns = n_columns
        self.shape: tuple[int, ...] = (n_columns, n_rows)

    def multiply_factors(self, left: Array, right: Array) -> Array:
        """Return the cell array of `left @ right.T`."""
        return np.ascontiguousarray(multiply_thin(right, left.T))

    def multiply(self, cells: Array, right: Array) -> Array:
        """Return `M @ right`, shape `(n_rows, k)`."""
        return multiply_thin(right.T, cells).T

    def multiply_transposed(self, cells: Array, left: Array) -> Array:
        """Return `M.T @ left`, shape `(n_columns, k)`."""
        return multiply_thin(cells, left)

    def sum_by_row(self, cells: Array) -> Array:
        if cells.dtype == float:
            return np.ones(self.n_columns) @ cells
        return cells.sum(axis=0)

    def sum_by_column(self, cells: Array) -> Array:
        if cells.dtype == float:
            return cells @ np.ones(self.n_rows)
        return cells.sum(axis=1)

    def broadcast_rows(self, values: Array) -> Array:
        """Arrange one value per row so that it broadcasts against a cell array."""
        return values[None, :]

    def broadcast_columns(self, values: Array) -> Array:
        """Arrange one value per column so that it broadcasts against a cell array."""
        return values[:, None]

    def get_column_indexer(self, columns: slice) -> slice:
        """Return the index that selects these columns from a cell array."""
        return columns

    def to_matrix(self, cells: Array) -> Array:
        """Return M as a dense array."""
        return cells.T

    def compute_gram(self, cells: Array) -> Array:
        """Return `M.T @ M`."""
        return cells @ cells.T


class SparseLayout:
    """Stores the listed cells in CSR order, in shape `(n_cells,)`. Methods are as in `DenseLayout`.

    `rows` and `columns` are the indices of the cells, and `rows` must be sorted.
    """

    def __init__(self, rows: Array, columns: Array, n_rows: int, n_columns: int) -> None:
        self.n_rows = n_rows
        self.n_columns = n_columns
        self.shape: tuple[int, ...] = (len(columns),)
        self._row_starts = np.searchsorted(rows, np.arange(n_rows + 1))
        # With unsigned indices, the kernels skip numba's check for negative ones.
        self._columns = columns.astype(np.uint32)

    def multiply_factors(self, left: Array, right: Array) -> Array:
        cells = np.zeros(self.shape)
        row_starts = self._row_starts.view(np.uint64)
        add_sampled_product(
            row_starts, self._columns, to_simd_layout(left), to_simd_layout(right), cells
        )
        return cells

    def multiply(self, cells: Array, right: Array) -> Array:
        return self._run_product_kernel(multiply_csr, cells, right, self.n_rows)

    def multiply_transposed(self, cells: Array, left: Array) -> Array:
        return self._run_product_kernel(multiply_csr_transposed, cells, left, self.n_columns)

    def _run_product_kernel(
        self, kernel: Callable[..., None], cells: Array, operand: Array, product_height: int
    ) -> Array:
        width = operand.shape[1]
        product = allocate_padded_zeros(product_height, width)
        if product.size:
            row_starts = self._row_starts.view(np.uint64)
            kernel(
                row_starts, self._columns, cells, to_simd_layout(operand), to_simd_layout(product)
            )
        return product[:, :width]

    def sum_by_row(self, cells: Array) -> Array:
        sums = np.zeros(self.n_rows)
        # For an empty row, `reduceat` would return the next cell instead of 0.
        has_cells = np.diff(self._row_starts) > 0
        sums[has_cells] = np.add.reduceat(cells, self._row_starts[:-1][has_cells], dtype=float)
        return sums

    def sum_by_column(self, cells: Array) -> Array:
        return np.bincount(self._columns, cells, self.n_columns).astype(float)

    def broadcast_rows(self, values: Array) -> Array:
        return np.repeat(values, np.diff(self._row_starts))

    def broadcast_columns(self, values: Array) -> Array:
        return values[self._columns]

    def get_column_indexer(self, columns: slice) -> Array:
        return np.flatnonzero((self._columns >= columns.start) & (self._columns < columns.stop))

    def to_matrix(self, cells: Array) -> Array:
        shape = (self.n_rows, self.n_columns)
        return sparse.csr_array((cells, self._columns, self._row_starts), shape).toarray()

    def compute_gram(self, cells: Array) -> Array:
        triangle = np.zeros((self.n_columns, self.n_columns))
        add_lower_gram(self._row_starts, self._columns, cells, triangle)
        return triangle + triangle.T - np.diag(np.diag(triangle))


type Layout = DenseLayout | SparseLayout


def get_cell_indices(layout: Layout) -> tuple[Array, Array]:
    """Return the row index and the column index of each cell, as cell arrays."""
    rows = layout.broadcast_rows(np.arange(layout.n_rows))
    columns = layout.broadcast_columns(np.arange(layout.n_columns))
    return np.broadcast_to(rows, layout.shape), np.broadcast_to(columns, layout.shape)
