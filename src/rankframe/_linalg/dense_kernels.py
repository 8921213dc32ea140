"""Products of a dense block's cells with thin matrices, by register-tiled SIMD kernels.

BLAS first packs its operands into buffers, which at these shapes takes longer than the arithmetic.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankframe._linalg.aligned_arrays import allocate_padded_zeros, pad_matrix
from rankframe._linalg.arrays import Array, as_read_only
from rankframe._linalg.simd import FLOAT64_WIDTH, Vector, load, make_zero_vector, store
from rankframe._utils.compilation import compile_inline, compile_nonallocating_kernel, has_avx512

# If all three dimensions of a product reach this size, BLAS's packing is worth its cost.
MIN_BLAS_DIMENSION = 64
# A tile's accumulators stay in registers: six rows of one vector, or of up to four with AVX-512.
# `_multiply_tile` is unrolled for this height.
TILE_HEIGHT = 6
MAX_TILE_WIDTH = 4 * FLOAT64_WIDTH
HAS_AVX512 = has_avx512()
# A panel is a few consecutive columns of the table, with about this many cells.
PANEL_CELLS = 4096
# Every panel updates the sums of all rows, so it needs enough columns to amortise that.
MIN_PANEL_HEIGHT = 4 * TILE_HEIGHT

type _StridedMatrix = tuple[Array, int | np.int64, int | np.int64]
"""`(flat_values, row_stride, column_stride)`, with the strides in elements."""
type _CellData = tuple[Array, Array, Array, Array]
"""`(y, weights, column_weights, cell_offset)`. An offset without rows means none."""
type _PanelBuffers = tuple[Array, Array, Array]
"""`(gradients, curvatures, row_losses)`. The last has one row, and accumulates over panels."""


class FactoredLink(NamedTuple):
    """The link-scale matrix X = `left @ right.T`, plus the cell array `cell_offset` if present."""

    left: Array
    right: Array
    cell_offset: Array | None


@compile_inline
def _multiply_tile(
    left: _StridedMatrix,
    right: Array,
    out: Array,
    row0: int,
    column: int,
    zero: Vector,
    should_accumulate: bool | np.bool_,
) -> None:
    """Compute the tile of `left @ right` that starts at `(row0, column)` and is as wide as `zero`.

    A tile that extends past the last row repeats that row.
    """
    left_values, row_stride, column_stride = left
    last_row = len(out) - 1
    row1 = min(row0 + 1, last_row)
    row2 = min(row0 + 2, last_row)
    row3 = min(row0 + 3, last_row)
    row4 = min(row0 + 4, last_row)
    row5 = min(row0 + 5, last_row)
    left0 = left_values[row0 * row_stride :]
    left1 = left_values[row1 * row_stride :]
    left2 = left_values[row2 * row_stride :]
    left3 = left_values[row3 * row_stride :]
    left4 = left_values[row4 * row_stride :]
    left5 = left_values[row5 * row_stride :]
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = zero
    if should_accumulate:
        sum0 = load(out, row0, column, zero)
        sum1 = load(out, row1, column, zero)
        sum2 = load(out, row2, column, zero)
        sum3 = load(out, row3, column, zero)
        sum4 = load(out, row4, column, zero)
        sum5 = load(out, row5, column, zero)
    for inner_index in range(len(right)):
        right_vector = load(right, inner_index, column, zero)
        offset = np.uint64(inner_index * column_stride)
        sum0 += left0[offset] * right_vector
        sum1 += left1[offset] * right_vector
        sum2 += left2[offset] * right_vector
        sum3 += left3[offset] * right_vector
        sum4 += left4[offset] * right_vector
        sum5 += left5[offset] * right_vector
    store(out, row0, column, sum0)
    store(out, row1, column, sum1)
    store(out, row2, column, sum2)
    store(out, row3, column, sum3)
    store(out, row4, column, sum4)
    store(out, row5, column, sum5)


@compile_nonallocating_kernel
def _multiply_tiled(
    left: _StridedMatrix, right: Array, out: Array, should_accumulate: bool | np.bool_
) -> None:
    """Write `left @ right` to `out`, or add it if `should_accumulate`.

    A tile that would extend past the last column is shifted left, and overlaps its neighbour. So
    the width must be a multiple of `FLOAT64_WIDTH`, unless it is at least `MAX_TILE_WIDTH` and
    `should_accumulate` is false.
    """
    height, width = out.shape
    for row in range(0, height, TILE_HEIGHT):
        column = 0
        # The width of a vector is part of its type, so each branch needs a literal.
        while column < width:
            if HAS_AVX512 and width - column > 24:
                start = min(column, width - 32)
                _multiply_tile(
                    left, right, out, row, start, make_zero_vector(32), should_accumulate
                )
                column += 32
            elif HAS_AVX512 and width - column > 8:
                start = min(column, width - 16)
                _multiply_tile(
                    left, right, out, row, start, make_zero_vector(16), should_accumulate
                )
                column += 16
            else:
                start = min(column, width - 8)
                _multiply_tile(left, right, out, row, start, make_zero_vector(8), should_accumulate)
                column += 8


def _as_writable(matrix: Array) -> Array:
    """Return a writable, C-contiguous float array, so that a kernel compiles for one signature."""
    if matrix.flags.carray and matrix.dtype == float:
        return matrix
    return matrix.astype(float, "C")


def multiply_thin(left: Array, right: Array) -> Array:
    """Return `left @ right`. This is fastest if the larger operand is C-contiguous."""
    height, depth = left.shape
    width = right.shape[1]
    if not 1 < min(height, depth, width) < MIN_BLAS_DIMENSION:
        return left @ right
    if width < MAX_TILE_WIDTH and width % FLOAT64_WIDTH:
        right = pad_matrix(right)
    else:
        right = _as_writable(right)
    out = np.empty((height, right.shape[1]))
    if left.flags.f_contiguous:
        strided_left = (_as_writable(left.T).ravel(), 1, height)
    else:
        strided_left = (_as_writable(left).ravel(), depth, 1)
    _multiply_tiled(strided_left, right, out, False)
    return out[:, :width]


@compile_inline
def _evaluate_squared_loss(
    cells: _CellData, buffers: _PanelBuffers, column: int, panel_index: int, row: int, like: Vector
) -> None:
    """Replace one vector of X in the gradient buffer by its gradient; store curvature, add loss.

    The vector starts at the table's `row` and `column`, which is at `panel_index` in the panel.
    """
    y, weights, column_weights, cell_offset = cells
    gradients, curvatures, row_losses = buffers
    residual = load(gradients, panel_index, row, like) - load(y, column, row, like)
    if len(cell_offset):
        residual += load(cell_offset, column, row, like)
    weight = load(weights, column, row, like) * column_weights[column]
    store(gradients, panel_index, row, weight * residual)
    store(curvatures, panel_index, row, weight)
    store(row_losses, 0, row, load(row_losses, 0, row, like) + weight * residual * residual * 0.5)


@compile_nonallocating_kernel
def _stream_panels(
    column_factors: Array,
    transposed_row_factors: Array,
    cells: _CellData,
    operands: tuple[Array, Array],
    buffers: _PanelBuffers,
    products: tuple[Array, Array],
    by_rows: bool,
) -> None:
    """For each panel, form X, then its two derivatives, then their products with `operands`."""
    y, _, _, _ = cells
    gradients, curvatures, _ = buffers
    derivatives = (gradients, curvatures)
    column_count, row_count = y.shape
    max_height, padded_row_count = gradients.shape
    rank = len(transposed_row_factors)
    vectorised_row_count = row_count - row_count % FLOAT64_WIDTH
    # Numba would compile `_multiply_tiled` again for each literal argument.
    unit_stride = np.int64(1)
    overwrite = np.bool_(False)
    for start in range(0, column_count, max_height):
        height = min(max_height, column_count - start)
        left: _StridedMatrix = (column_factors.reshape(-1)[start * rank :], rank, unit_stride)
        _multiply_tiled(left, transposed_row_factors, gradients[:height], overwrite)
        for index in range(height):
            for row in range(0, vectorised_row_count, FLOAT64_WIDTH):
                vector = make_zero_vector(FLOAT64_WIDTH)
                _evaluate_squared_loss(cells, buffers, start + index, index, row, vector)
            for row in range(vectorised_row_count, row_count):
                single_lane = make_zero_vector(1)
                _evaluate_squared_loss(cells, buffers, start + index, index, row, single_lane)
        for order in range(2):
            derivative = derivatives[order][:height]
            operand = operands[order]
            if by_rows:
                # product += operand[panel].T @ derivative
                width = operand.shape[1]
                left = (operand.reshape(-1)[start * width :], unit_stride, width)
                _multiply_tiled(left, derivative, products[order], by_rows)
            else:
                # product[panel] = derivative @ operand
                left = (derivative.reshape(-1), padded_row_count, unit_stride)
                _multiply_tiled(left, operand, products[order][start : start + height], by_rows)


def compute_least_squares_products(
    link: FactoredLink,
    y: Array,
    weights: Array,
    column_weights: Array | None,
    operands: Sequence[Array],
    by_rows: bool,
) -> tuple[Array, Array, Array]:
    """Compute the loss weights * (X - y)^2 / 2 and two products with its derivatives, in one pass.

    X is formed one panel at a time, which stays in the L1 and L2 caches, so no array of the
    block's size is written.

    Args:
        link: The factors of X.
        y: The values, shape `(n_columns, n_rows)`.
        weights: Float or boolean cell weights, of the same shape.
        column_weights: A further factor for each column's weights, or None.
        operands: The matrices that multiply the gradient and the curvature. They have `n_columns`
            rows if `by_rows`, and otherwise `n_rows`.
        by_rows: Whether the products have a row for each row of the table, or for each column.

    Returns:
        The loss of each row, the gradient's product and the curvature's product.
    """
    column_count, row_count = y.shape
    gradient_operand, curvature_operand = operands
    gradient_width = gradient_operand.shape[1]
    curvature_width = curvature_operand.shape[1]
    transposed_row_factors = pad_matrix(link.left.T)
    padded_row_count = transposed_row_factors.shape[1]
    height = max(PANEL_CELLS // padded_row_count // TILE_HEIGHT * TILE_HEIGHT, MIN_PANEL_HEIGHT)

    # One allocation holds two panels, the transposed products if `by_rows`, and the row losses.
    if by_rows:
        gradient_operand = _as_writable(gradient_operand)
        curvature_operand = _as_writable(curvature_operand)
        workspace_height = 2 * height + gradient_width + curvature_width + 1
        workspace = allocate_padded_zeros(workspace_height, padded_row_count)
        gradient_product = workspace[2 * height : 2 * height + gradient_width]
        curvature_product = workspace[2 * height + gradient_width : -1]
    else:
        gradient_operand = pad_matrix(gradient_operand)
        curvature_operand = pad_matrix(curvature_operand)
        workspace = allocate_padded_zeros(2 * height + 1, padded_row_count)
        gradient_product = np.empty((column_count, gradient_operand.shape[1]))
        curvature_product = np.empty((column_count, curvature_operand.shape[1]))
    _stream_panels(
        _as_writable(link.right),
        transposed_row_factors,
        _pack_cell_data(y, weights, column_weights, link.cell_offset),
        (gradient_operand, curvature_operand),
        (workspace[:height], workspace[height : 2 * height], workspace[-1:]),
        (gradient_product, curvature_product),
        by_rows,
    )
    row_losses = workspace[-1, :row_count]
    if by_rows:
        return row_losses, gradient_product.T[:row_count], curvature_product.T[:row_count]
    return row_losses, gradient_product[:, :gradient_width], curvature_product[:, :curvature_width]


def _pack_cell_data(
    y: Array, weights: Array, column_weights: Array | None, cell_offset: Array | None
) -> _CellData:
    """Replace None by an array, so that the kernel needs no further signature."""
    if column_weights is None:
        column_weights = np.ones(len(y))
    if cell_offset is None:
        cell_offset = y[:0]
    return (
        as_read_only(y),
        np.ascontiguousarray(weights),
        as_read_only(column_weights),
        as_read_only(cell_offset),
    )
